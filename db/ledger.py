"""Opening a ledger, and running transactions that outlast a restart of the database."""

import contextlib
import copy
import logging
import os
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Concatenate, ParamSpec, Self, TypeVar

import platformdirs
from sqlalchemy import URL, Connection, Engine, select
from sqlalchemy.exc import (
    DBAPIError,
    InterfaceError,
    InternalError,
    OperationalError,
)

from ..common.errors import InputError, WorkerFault
from ..common.secrets import redact, redact_url
from ..storage.sql.address import database_url
from . import migrate, postgres, sqlite
from .schema import identity

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_log = logging.getLogger("batchmill")
# The pool logs a traceback, and raises it too, if Ctrl-C comes while it resets a connection.
logging.getLogger("sqlalchemy.pool").addHandler(logging.NullHandler())

_PATIENCE_SECONDS = 120


class LedgerAway(WorkerFault):
    """The database does not answer."""


class LedgerFull(LedgerAway):
    """Waiting would not help, and no process can note the fault where others would see it."""


class Ledger:
    """A database of jobs. Transactions may run twice, so each must be safe to repeat."""

    def __init__(
        self, url: str | os.PathLike[str] | None = None, *, create: bool = True, wait: bool = False
    ) -> None:
        """Without `create`, a SQLite file that is not there opens as an empty ledger.

        With `wait`, a server that is away gets as long to come back as it does in a transaction.
        """
        parsed = _parse(os.fspath(url or os.environ.get("BATCHMILL_LEDGER") or _default_file()))
        self.url = parsed.render_as_string(hide_password=False)
        self.name = redact(self.url)
        self._guard: Callable[[Connection], object] = lambda db: None
        self.patience: float = _PATIENCE_SECONDS
        self.waits_for_room = self.was_full = False
        """A Celery worker waits out a full disk like any other outage. A command stops."""
        self.is_sqlite = parsed.get_backend_name() == "sqlite"
        self._engine = (
            sqlite.open_engine(parsed, create) if self.is_sqlite else postgres.open_engine(parsed)
        )
        # SQLite's last connection folds the log into the ledger, which is then one whole file.
        weakref.finalize(self, self._engine.dispose)
        self._writer = self._engine.execution_options(writes=True)
        try:
            if not self._is_current(wait):
                self.write(migrate.upgrade)
            self.id: str = self.read(lambda db: db.execute(select(identity.c.id)).scalar_one())
        except DBAPIError as error:
            self.close()
            raise InputError(
                f"Cannot open the ledger {self.name}: {_cause(error)}. "
                "Check --ledger or BATCHMILL_LEDGER, and that the server is up."
            ) from error

    def _is_current(self, wait: bool) -> bool:
        try:
            with self._engine.begin() as db:
                return migrate.is_current(db)
        except OperationalError as error:
            self._raise_if_full(error)
            if not wait or sqlite.is_lasting(error):
                raise
            _log.warning("Waiting for the ledger %s: %s.", self.name, _cause(error))
            with contextlib.suppress(LedgerAway):
                return self.read(migrate.is_current)
            raise  # It may be the URL that is wrong.

    def read(
        self,
        query: Callable[Concatenate[Connection, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        return self._persist(self._engine, lambda db: query(db, *args, **kwargs))

    def write(
        self,
        change: Callable[Concatenate[Connection, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        def guarded(db: Connection) -> Result:
            self._guard(db)
            return change(db, *args, **kwargs)

        return self._persist(self._writer, guarded)

    def guarded(self, guard: Callable[[Connection], object]) -> Self:
        """The same ledger, with a check that begins each write and may raise."""
        other = copy.copy(self)
        other._guard = guard
        return other

    def compact(self) -> None:
        """Give a SQLite file's free space back. PostgreSQL's own vacuum reuses it."""
        if self.is_sqlite:
            sqlite.vacuum_if_hollow(self._engine)

    def close(self) -> None:
        self._engine.dispose()

    def _raise_if_full(self, error: DBAPIError) -> None:
        is_full = postgres.is_full(error) or sqlite.is_full(error, self._engine.url)
        if is_full and not self.waits_for_room:
            self.was_full = True
            raise self.full() from error

    def full(self) -> LedgerFull:
        return LedgerFull(
            f"The disk under the ledger {self.name} is full. Nothing is lost: "
            "free some space, and give the same command again."
        )

    def _persist(self, engine: Engine, work: Callable[[Connection], Result]) -> Result:
        started, pause = time.monotonic(), 0.05
        while True:
            try:
                with engine.begin() as db:
                    return work(db)
            except (OperationalError, InterfaceError, InternalError) as error:
                self._raise_if_full(error)
                if time.monotonic() - started > self.patience or sqlite.is_lasting(error):
                    raise LedgerAway(
                        f"The ledger {self.name} does not work: {_cause(error)}. "
                        "Nothing is lost: once it is back, give the same command again."
                    ) from error
            time.sleep(pause)
            pause = min(2 * pause, 1)


def _default_file() -> Path:
    return platformdirs.user_state_path("batchmill") / "ledger.sqlite"


def _parse(location: str) -> URL:
    if url := database_url(location, "ledger"):
        return url
    raise InputError(
        f"{redact_url(location)} is not a ledger. "
        "Name one as sqlite:///file.sqlite or postgresql://user@host/database."
    )


def _cause(error: DBAPIError) -> str:
    return redact(str(error.orig).strip().partition("\n")[0].rstrip("."))
