"""What writing a table takes in PostgreSQL and in SQLite, where the two differ."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection

from ...common.errors import InputError
from ...common.settings import lease_seconds
from ..digests import digest_value
from .address import SqlTable
from .columns import SqlColumn

_LONGEST_POSTGRES_NAME = 63
_LEAST_IDLE_SECONDS, _LOCK_SECONDS = 10, 120


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def qualified(table: SqlTable) -> str:
    return ".".join(quoted(part) for part in table.schema_and_table if part)


def execute(db: Connection, statement: str) -> Any:
    """The driver takes it as it is, with any % or : in a name."""
    return db.exec_driver_sql(statement, execution_options={"no_parameters": True})


class Database(ABC):
    differs: str
    """The operator that compares two values, of which either may be null."""
    signature: str
    """Aggregates that change when someone changes the table's rows. The first is their number."""

    def __init__(self, db: Connection, table: SqlTable) -> None:
        self.db, self.table, self.name = db, table, qualified(table)

    def _pairs(self, query: str, value: str) -> dict[str, str]:
        return {row[0]: row[-1] for row in self.db.exec_driver_sql(query, (value,))}

    @abstractmethod
    def begin(self, lock: str) -> None:
        """Begin a transaction, once no other has this lock."""

    @abstractmethod
    def columns(self) -> dict[str, str]:
        """The table's, with their types. Empty if there is no such table."""

    @abstractmethod
    def type_of(self, column: SqlColumn) -> str | None: ...

    @abstractmethod
    def holds(self, existing: str, wanted: str) -> bool:
        """Whether a column of one type gives back the values of another."""

    @abstractmethod
    def prepare_for(self, columns: Sequence[SqlColumn]) -> None: ...

    @abstractmethod
    def change_type(self, name: str, kind: str) -> None:
        """The column loses its values."""

    @abstractmethod
    def create(self, types: Mapping[str, str]) -> None: ...

    @abstractmethod
    def finish_creating(self) -> None: ...

    @abstractmethod
    def load(self, into: str, columns: Sequence[SqlColumn], batches: Iterable[Any]) -> None:
        """Add Arrow batches to a table that has just these types."""


def definitions(types: Mapping[str, str]) -> str:
    return ", ".join(f"{quoted(name)} {kind}" for name, kind in types.items())


class Postgres(Database):
    differs = "IS DISTINCT FROM"
    signature = "count(*), sum(xmin::text::bigint)"

    def begin(self, lock: str) -> None:
        # The server ends the transaction of a worker that has stalled, so that another can go on.
        idle = int(max(lease_seconds(), _LEAST_IDLE_SECONDS))
        execute(
            self.db,
            f"BEGIN; SET LOCAL idle_in_transaction_session_timeout = '{idle}s'; "
            f"SET LOCAL lock_timeout = '{_LOCK_SECONDS}s'; "
            f"SELECT pg_advisory_xact_lock({int(digest_value(lock)[:15], 16)})",
        )

    def columns(self) -> dict[str, str]:
        query = (
            "SELECT attname, format_type(atttypid, atttypmod) FROM pg_attribute "
            "WHERE attrelid = to_regclass(%s) AND attnum > 0 AND NOT attisdropped ORDER BY attnum"
        )
        return self._pairs(query, self.name)

    def type_of(self, column: SqlColumn) -> str | None:
        return column.postgres

    def holds(self, existing: str, wanted: str) -> bool:
        """A value that is too large for a narrower one is refused, not cut."""
        wide = re.sub("^(integer|smallint)$", "bigint", existing)
        wide = re.sub(r"^character varying(\(\d+\))?$", "text", wide)
        return wide in (wanted, wanted.partition("(")[0])

    def prepare_for(self, columns: Sequence[SqlColumn]) -> None:
        for name in (self.table.schema_and_table[1], *(column.name for column in columns)):
            if len(name.encode()) > _LONGEST_POSTGRES_NAME:
                raise InputError(f'The name "{name}" is too long for PostgreSQL. Shorten it.')
        has_vectors = any(column.dimensions for column in columns)
        if has_vectors and not execute(self.db, "SELECT to_regtype('vector')").scalar():
            offered = "SELECT 1 FROM pg_available_extensions WHERE name = 'vector'"
            if not execute(self.db, offered).scalar():
                raise InputError(f"{self.table} needs pgvector. Install that on the server.")
            execute(self.db, "CREATE EXTENSION IF NOT EXISTS vector")

    def change_type(self, name: str, kind: str) -> None:
        execute(self.db, f"ALTER TABLE {self.name} ALTER {quoted(name)} TYPE {kind} USING NULL")

    def create(self, types: Mapping[str, str]) -> None:
        execute(self.db, f"CREATE TABLE {self.name} ({definitions(types)})")

    def finish_creating(self) -> None:
        """An index is quicker to build once the rows are there."""
        execute(self.db, f"ALTER TABLE {self.name} ADD PRIMARY KEY (id)")

    def load(self, into: str, columns: Sequence[SqlColumn], batches: Iterable[Any]) -> None:
        """One COPY, sent by a thread, so that the server takes rows in while the next are read."""
        from psycopg.copy import QueuedLibpqWriter

        names = ", ".join(quoted(column.name) for column in columns)
        driver: Any = self.db.connection.driver_connection
        cursor, statement = driver.cursor(), f"COPY {into} ({names}) FROM STDIN (FORMAT binary)"
        with cursor.copy(statement, writer=QueuedLibpqWriter(cursor)) as copy:
            copy.set_types([_sent_as(column) for column in columns])
            for rows in batches:
                cells = [column.for_postgres(rows[column.name], rows["id"]) for column in columns]
                for row in zip(*cells, strict=True):
                    copy.write_row(row)


def _sent_as(column: SqlColumn) -> str | None:
    return "bytea" if column.dimensions or column.postgres in (None, "jsonb") else column.postgres


class Sqlite(Database):
    differs = "IS NOT"
    signature = "count(*)"

    def begin(self, lock: str) -> None:
        execute(self.db, "BEGIN IMMEDIATE")

    def columns(self) -> dict[str, str]:
        query = "SELECT name, type FROM pragma_table_info(?)"
        return self._pairs(query, self.table.name)

    def type_of(self, column: SqlColumn) -> str | None:
        return column.sqlite

    def holds(self, existing: str, wanted: str) -> bool:
        """Only a column's affinity counts, by which it would turn "007" into 7."""
        return wanted == "BLOB" or _affinity(existing) in (_affinity(wanted), None)

    def prepare_for(self, columns: Sequence[SqlColumn]) -> None:
        pass

    def change_type(self, name: str, kind: str) -> None:
        execute(self.db, f"ALTER TABLE {self.name} DROP COLUMN {quoted(name)}")
        execute(self.db, f"ALTER TABLE {self.name} ADD COLUMN {quoted(name)} {kind}")

    def create(self, types: Mapping[str, str]) -> None:
        execute(self.db, f"CREATE TABLE {self.name} ({definitions(types)}, PRIMARY KEY (id))")

    def finish_creating(self) -> None:
        pass

    def load(self, into: str, columns: Sequence[SqlColumn], batches: Iterable[Any]) -> None:
        names, marks = ", ".join(quoted(c.name) for c in columns), ", ".join("?" * len(columns))
        driver: Any = self.db.connection.driver_connection
        statement = f"INSERT INTO {into} ({names}) VALUES ({marks})"
        for rows in batches:
            cells = [column.for_sqlite(rows[column.name], rows["id"]) for column in columns]
            driver.executemany(statement, zip(*cells, strict=True))


def _affinity(declared: str) -> str | None:
    if not declared or "BLOB" in declared.upper():
        return None
    return "text" if re.search("CHAR|CLOB|TEXT", declared.upper()) else "number"


def database_of(db: Connection, table: SqlTable) -> Database:
    return (Sqlite if table.file else Postgres)(db, table)
