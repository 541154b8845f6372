"""SQLite as a ledger: its journal, its locks, and its limits on a network file system."""

import contextlib
import os
import shutil
import socket
import sqlite3
import time
from pathlib import Path
from typing import Any

import psutil
from sqlalchemy import URL, Connection, Engine, StaticPool, create_engine, event
from sqlalchemy.exc import DBAPIError

from ..common.errors import InputError

_SHARED_FILE_SYSTEMS = (
    *("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "afs", "panfs", "wekafs"),
    *("fuse", "9p", "virtiofs", "fakeowner"),  # Docker Desktop's bind mounts among them.
)
_OLDEST = (3, 35)  # For RETURNING.
_WAL_FIX, _WAL_FIX_BACKPORTS = (3, 51, 3), [(3, 44, 6), (3, 50, 7)]
_BUSY_SECONDS = 5
_LEAST_ROOM = 1 << 20
_LOG_BYTES = 64 << 20
_HOST_SILENT_SECONDS = 60
_HOST_RENEWAL_SECONDS = 5


def open_engine(url: URL, create: bool) -> Engine:
    if sqlite3.sqlite_version_info < _OLDEST:
        raise InputError(
            f"This Python has SQLite {sqlite3.sqlite_version}, and a ledger needs 3.35 or later. "
            "Use a Python with a newer one, or pass --ledger postgresql://user@host/database."
        )
    file = Path(url.database or "")
    if not (create or file.exists()):
        return create_engine(
            "sqlite://", poolclass=StaticPool, connect_args={"check_same_thread": False}
        )
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):  # It holds the input's cells.
            file.touch(0o600, exist_ok=False)
    except OSError as error:
        raise InputError(
            f"Cannot make the ledger {file}: {error.strerror}. Choose another with --ledger."
        ) from error
    host = _HostClaim(file) if is_shared(file.parent) else None
    engine = create_engine(url, connect_args={"timeout": _BUSY_SECONDS, "isolation_level": None})

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: Any) -> None:
        connection.execute("PRAGMA page_size = 16384")  # Of a new file. Most of it is blobs.
        # WAL needs shared memory, which a network file system does not give.
        _set_journal(connection, "delete" if host else "wal")
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA cache_size = -4096")  # Blobs would fill any, and are read once.
        (page_size,) = connection.execute("PRAGMA page_size").fetchone()
        connection.execute(f"PRAGMA wal_autocheckpoint = {_LOG_BYTES // page_size}")

    @event.listens_for(engine, "begin")
    def begin(db: Connection) -> None:
        writes = db.get_execution_options().get("writes")
        if host:
            host.renew()
        # A transaction that reads and then writes would fail at once, whatever the timeout.
        db.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")

    return engine


def _set_journal(connection: sqlite3.Connection, mode: str) -> None:
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            connection.execute(f"PRAGMA journal_mode = {mode}")
            return
        except sqlite3.OperationalError as error:  # This change ignores the busy timeout.
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def vacuum_if_hollow(engine: Engine) -> None:
    """It holds the lock while it copies what is left, so only when that is the smaller part."""
    with contextlib.closing(engine.raw_connection()) as connection:
        db: Any = connection.driver_connection
        (free,) = db.execute("PRAGMA freelist_count").fetchone()
        (pages,) = db.execute("PRAGMA page_count").fetchone()
        if 2 * free > pages:
            with contextlib.suppress(sqlite3.OperationalError):  # Others are using it.
                db.execute("VACUUM")
                db.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def has_wal_fix() -> bool:
    """Without it, a write that meets another process's checkpoint can corrupt the file."""
    version = sqlite3.sqlite_version_info
    backported = (version[:2] == fix[:2] and version >= fix for fix in _WAL_FIX_BACKPORTS)
    return version >= _WAL_FIX or any(backported)


def is_lasting(error: DBAPIError) -> bool:
    """Whether trying again cannot help."""
    code = getattr(error.orig, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN)


def is_full(error: DBAPIError, url: URL) -> bool:
    """Without room for its shared memory or its journal, SQLite reports a mere I/O error."""
    code = getattr(error.orig, "sqlite_errorcode", 0) & 0xFF
    if code in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN):
        with contextlib.suppress(OSError):
            return shutil.disk_usage(Path(url.database or "").parent).free < _LEAST_ROOM
    return code == sqlite3.SQLITE_FULL


def is_shared(folder: Path) -> bool:
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype.startswith(_SHARED_FILE_SYSTEMS)


class _HostClaim:
    """A file beside the ledger that names the one host which uses it."""

    def __init__(self, ledger: Path) -> None:
        self._ledger = ledger
        self._file = ledger.with_name(ledger.name + "-host")
        self._renewed = float("-inf")

    def renew(self) -> None:
        if time.monotonic() - self._renewed < _HOST_RENEWAL_SECONDS:
            return
        here = socket.gethostname()
        with contextlib.suppress(OSError):
            host = self._file.read_text()
            if host != here and time.time() - self._file.stat().st_mtime < _HOST_SILENT_SECONDS:
                raise InputError(
                    f"The SQLite ledger {self._ledger} is on a network file system, and {host} "
                    "used it within the last minute. For several hosts, pass --ledger "
                    "postgresql://user@host/database."
                )
        draft = self._file.with_name(f"{self._file.name}.{here}.{os.getpid()}")
        with contextlib.suppress(OSError):
            draft.write_text(here)
            draft.replace(self._file)
        self._renewed = time.monotonic()
