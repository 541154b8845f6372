"""A per-record file is its own result. When it leaves its output, it goes into the store."""

import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import orjson

from ..common.errors import was_replaced
from ..common.parallel import fan_out
from ..db import Ledger, scans, stored_files
from ..db.rows import ArtifactRow
from ..db.stored_files import Described
from ..storage.digests import checksum
from ..storage.paths import remap
from ..storage.places import open_place
from ..storage.places.place import Place
from .store import open_store


class Copy(NamedTuple):
    """One file of a result that exists already."""

    path: str
    """Where it is to go in the output."""
    location: str
    name: str
    """Its path within that location."""
    checksum: str | None


class Origin(NamedTuple):
    """Where a worker finds a record's files, in place of computing them."""

    files: Sequence[Copy]
    result: str | None
    is_moved: bool
    """Whether the originals are then deleted."""
    may_overwrite: bool = False
    twin: tuple[str, str] | None = None
    """The key and digest of an equal record, whose file may be yet to come."""

    def text(self) -> str:
        return orjson.dumps([list(map(list, self.files)), *self[1:]]).decode()

    @classmethod
    def of(cls, text: str) -> "Origin":
        files, *rest = orjson.loads(text)
        return cls(list(map(Copy._make, files)), *rest)


def looks_as_written(file: str, size: int, mtime: int | None) -> bool:
    """By its size and time, for a file on a disk. A folder's own say nothing, so it passes."""
    try:
        status = os.stat(file)
    except OSError:
        return False
    is_same = status.st_size == size and mtime in (None, status.st_mtime_ns)
    return is_same or os.path.isdir(file)


def is_as_written(root: Path, artifact: ArtifactRow) -> bool | None:
    """None if the file has gone. It is hashed unless its size and time settle the matter."""
    file = root / artifact.path
    is_timed = isinstance(file, Path) and artifact.mtime is not None
    if is_timed and looks_as_written(str(file), artifact.size, artifact.mtime):
        return True
    try:
        return checksum(file).digest == artifact.checksum
    except OSError as error:
        if not was_replaced(error):
            raise
        return None


def copy_to_store(
    ledger: Ledger,
    root: Path,
    leaving: Sequence[ArtifactRow],
    is_wanted: Callable[[ArtifactRow], bool] = lambda _: True,
) -> tuple[list[ArtifactRow], list[ArtifactRow]]:
    """Gives the files that the store now has, for the caller to list, and the edited ones."""
    trusted = [artifact for artifact in leaving if artifact.checksum]
    verdicts = fan_out(lambda artifact: is_as_written(root, artifact), trusted)
    intact = [a for a, verdict in zip(trusted, verdicts, strict=True) if verdict and is_wanted(a)]
    edited = [a for a, verdict in zip(trusted, verdicts, strict=True) if verdict is False]
    # A job that an earlier release has enqueued gets its store at its next scan.
    if not (intact and (location := ledger.read(scans.store_of, intact[0].root_id))):
        return [], edited
    store = open_store(location)

    def copy(artifact: ArtifactRow) -> None:
        with contextlib.suppress(FileNotFoundError):  # Another job was quicker.
            store_once(store, artifact, root / artifact.path)

    fan_out(copy, intact)
    return intact, edited


def store_once(store: Place, file: ArtifactRow | Described, original: Path) -> None:
    """A good copy stays, since whoever made it may have replaced or removed the original."""
    name = stored_files.name_for(file)
    try:
        if checksum(store.root / name).digest == file.checksum:
            return
        store.delete([name])
    except OSError as error:
        if not was_replaced(error):
            raise
    with contextlib.suppress(FileExistsError):
        store.take_copy(name, original)


def delete_from_store(ledger: Ledger, root_id: int, names: Sequence[str]) -> None:
    if names and (location := ledger.read(scans.store_of, root_id)):
        open_place(remap(location)).delete(names)
        ledger.write(stored_files.remove, names)


def delete_unlisted(ledger: Ledger, root_id: int) -> None:
    """Delete the stored files that a kill, a lost ledger or a move has left behind."""
    if location := ledger.read(scans.store_of, root_id):
        store = open_place(remap(location))
        for folder in [f"files/{name}" for name in store.names("files")]:
            names = {f"{folder}/{name}" for name in store.names(folder)}
            store.delete([*names - ledger.read(stored_files.listed, root_id, names)])
