"""URL#table: which table of which database, and the way to it."""

import contextlib
import dataclasses
import os
import re
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ...common.errors import InputError, MissingConnection, malformed_url
from ...common.secrets import hide, redact, redact_url
from ..digests import digest_value

if TYPE_CHECKING:
    from sqlalchemy import URL, Connection

_ADDRESS = re.compile(
    r"(postgres(ql)?|sqlite)(\+\w+)?://|[^#:]+\.(db|sqlite3?)#(?!.*/)", re.IGNORECASE
)
_QUERY = re.compile(r"\s*(select|with)\s", re.IGNORECASE)
# SQLAlchemy ends a password at its first @, and would take the rest for the host.
_SPLIT_PASSWORD = re.compile(r"[^/]*://[^:/]*:[^@]*@(?![^?@]*\?\w+=)[^@]*@")
_PATIENCE_SECONDS = 60
_POSTGRES_PORT = 5432


def is_sql(location: object) -> bool:
    return bool(_ADDRESS.match(str(location))) and not isinstance(location, Path)


def database_url(location: str, what: str) -> "URL | None":
    """None unless it names a SQLite file or a PostgreSQL database."""
    from sqlalchemy import URL, make_url
    from sqlalchemy.exc import ArgumentError

    if location.startswith("postgres") and _SPLIT_PASSWORD.match(location):
        raise malformed_url(what, location)
    try:
        url = make_url(location) if "://" in location else URL.create("sqlite", database=location)
    except (ArgumentError, ValueError):
        return None
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
        return url.set(drivername="sqlite", database=str(Path(url.database).expanduser().resolve()))
    return None


@dataclass(frozen=True)
class SqlTable:
    """It stands where a path would. Its text has no password."""

    url: "URL"
    name: str
    """Of the table. For an input, it may be a SELECT."""
    password: str | None = field(default=None, repr=False, compare=False)

    @classmethod
    def parse(cls, location: object) -> Self:
        if isinstance(location, cls):
            return location
        database, _, name = str(location).partition("#")
        url = database_url(database, "database URL")
        if url is None or ("@" in name and "@" not in database and not _QUERY.match(name)):
            raise malformed_url("database URL", str(location))
        given = url.query.get("password")
        if password := url.password or (given if isinstance(given, str) else None):
            hide(password)
        return cls(
            url._replace(password=None).difference_update_query(["password"]), name, password
        )

    def __str__(self) -> str:
        if self.file:
            return f"sqlite:///{self.file}#{self.name}"
        return f"{self.url.set(drivername='postgresql').render_as_string()}#{self.name}"

    @property
    def file(self) -> Path | None:
        return Path(self.url.database or "") if self.url.drivername == "sqlite" else None

    @property
    def is_query(self) -> bool:
        return bool(_QUERY.match(self.name))

    @property
    def schema_and_table(self) -> tuple[str | None, str]:
        schema, dot, table = self.name.partition(".")
        return (schema, table) if dot and not self.file else (None, self.name)

    @property
    def label(self) -> str:
        """Names it in paths. It stays the same whoever logs in, and however securely."""
        url, (schema, table) = self.url, self.schema_and_table
        table = table.lower() if self.file else table
        more = {name: value for name, value in url.query.items() if name in ("host", "options")}
        place = [
            url.host,
            url.port or _POSTGRES_PORT,
            url.database,
            more,
            schema or "public",
            table,
        ]
        words = "query" if self.is_query else re.sub(r"\W+", "-", table)[:40]
        return f"{words}-{digest_value(place)[:8]}"

    def with_password_of(self, other: str | None) -> Self:
        """`other` is a URL, such as that of a secret variable."""
        theirs = self.parse(other) if other and is_sql(other) else None
        if self.password or not theirs or theirs.url[1:5] != self.url[1:5]:
            return self
        return dataclasses.replace(self, password=theirs.password)

    @contextlib.contextmanager
    def connected(self, *, may_create: bool = False) -> Iterator["Connection"]:
        """No transaction is begun. An error of the database becomes an InputError."""
        import sqlalchemy
        from sqlalchemy.exc import DBAPIError

        url = self.url.set(password=self.password)
        arguments: dict[str, Any] = {"prepare_threshold": None, "connect_timeout": 10}
        if self.file:
            file = urllib.parse.quote(os.fsencode(self.file))
            modes = {"mode": "rwc" if may_create else "rw", "uri": "true"}
            url, arguments = url.set(database=f"file:{file}", query=modes), {}
            arguments["timeout"] = _PATIENCE_SECONDS
        engine = sqlalchemy.create_engine(
            url, poolclass=sqlalchemy.NullPool, isolation_level="AUTOCOMMIT", connect_args=arguments
        )
        errors = (DBAPIError, engine.dialect.loaded_dbapi.Error)
        try:
            db = engine.connect()
        except errors as error:
            raise self._unreachable(error) from None
        with db:
            try:
                yield db
            except errors as error:
                cause = getattr(error, "orig", error)
                if getattr(cause, "sqlstate", "") is None or _is_passing(cause):
                    raise self._unreachable(error) from None
                raise InputError(f"{redact_url(str(self))}: {_words_of(error)}.") from None

    def _unreachable(self, error: Exception) -> MissingConnection:
        advice = "Check the path"
        if not self.file:
            advice = (
                "Check the URL. A password is not stored, so set PGPASSWORD where it is lacking"
            )
        return MissingConnection(f"Cannot use {self} ({_words_of(error)}). {advice}.")


def _is_passing(error: Any) -> bool:
    """A lost connection, a lack of resources, a shutdown, a deadlock or a lock that is held."""
    codes = ("08", "53", "57", "40", "55P03", "25P03", "SQLITE_BUSY", "SQLITE_FULL")
    code = getattr(error, "sqlstate", None) or getattr(error, "sqlite_errorname", "")
    return code.startswith(codes)


def _words_of(error: Exception) -> str:
    return redact(" ".join(str(getattr(error, "orig", error)).split()))[:500].rstrip(".")
