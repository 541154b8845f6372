"""A table or a query as an input. Its rows are read once, at one moment, into a Parquet file."""

import contextlib
import dataclasses
import pickle
import secrets
import sqlite3
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow
from sqlalchemy import Connection, inspect
from sqlalchemy.exc import NoSuchTableError

from ...common.errors import InputError
from ..digests import checksum, chunks_of
from ..formats.column_types import ColumnType
from ..formats.parquet import parquet_bytes
from ..formats.tables import as_text
from ..inputs.table import as_list
from ..places import open_place
from .address import SqlTable
from .databases import execute, qualified, quoted

_ROWS_AT_ONCE = 2000
_JOINED_KEY = "primary_key"
_POSTGRES_TYPES = {
    **dict.fromkeys(["int2", "int4", "int8"], pyarrow.int64()),
    **dict.fromkeys(["float4", "float8"], pyarrow.float64()),
    "bool": pyarrow.bool_(),
    "bytea": pyarrow.binary(),
    "date": pyarrow.date32(),
    "timestamp": pyarrow.timestamp("us"),
    "timestamptz": pyarrow.timestamp("us", "UTC"),
    "time": pyarrow.time64("us"),
    "vector": pyarrow.list_(pyarrow.float32()),
}
_INFERRED = {"numeric", *(f"_{name}" for name in [*_POSTGRES_TYPES, "numeric", "text", "varchar"])}
_LOCKED = (
    "SELECT nspname || '.' || relname FROM pg_locks JOIN pg_class c ON c.oid = relation "
    "JOIN pg_namespace n ON n.oid = relnamespace WHERE pid = pg_backend_pid()"
)


class Snapshot(NamedTuple):
    file: Path
    id_column: str | None
    tables: list[SqlTable]
    """Those that were read, also through a query or a view."""


class _Result(NamedTuple):
    names: list[str]
    types: list[Any]
    """None where only the values tell."""
    fetch: Callable[[int], Sequence[Sequence[Any]]]
    tables: Sequence[str]


def take_snapshot(table: SqlTable, folder: Path) -> Snapshot:
    """The file is named by its digest, so it never changes under a job."""
    if not table.name:
        raise InputError(f"The input {table} names no table. Put one after the #, or pass --query.")
    with table.connected() as db, tempfile.TemporaryDirectory() as scratch:
        key = [] if table.is_query else _primary_key(db, table)
        statement = table.name if table.is_query else f"SELECT * FROM {qualified(table)}"
        statement += f" ORDER BY {', '.join(map(quoted, key))}" if key else ""
        result = (_from_sqlite if table.file else _from_postgres)(db, statement)
        if twice := next((name for name in result.names if result.names.count(name) > 1), None):
            raise InputError(f'The query gives two columns "{twice}". Rename one with AS.')
        with (draft := Path(scratch, "rows")).open("wb") as file:
            file.writelines(_as_parquet(result, key if len(key) > 1 else []))
        (place := open_place(folder)).create()
        name, hidden = f"{checksum(draft).digest}.parquet", f".{secrets.token_hex(8)}"
        if not (folder / name).exists():
            place.put(hidden, chunks_of(draft))
            (folder / hidden).rename(folder / name)
    id_column = _JOINED_KEY if len(key) > 1 else next(iter(key), None)
    read = [dataclasses.replace(table, name=each) for each in result.tables]
    return Snapshot(folder / name, id_column, read)


def _primary_key(db: Connection, table: SqlTable) -> list[str]:
    schema, name = table.schema_and_table
    with contextlib.suppress(NoSuchTableError):
        if inspect(db).has_table(name, schema):
            return inspect(db).get_pk_constraint(name, schema)["constrained_columns"]
    others = ", ".join(inspect(db).get_table_names(schema)[:20]) or "none"
    raise InputError(f"There is no table {table} (there are: {others}). Check its name.")


def _from_sqlite(db: Connection, statement: str) -> _Result:
    """SQLite's declared types promise nothing, so the values come as they are stored."""
    execute(db, "PRAGMA query_only = true")
    tables = []

    def note_read(action: int, table: str | None, *_: Any) -> int:
        if action == sqlite3.SQLITE_READ and table:
            tables.append(table)
        return sqlite3.SQLITE_OK

    driver: Any = db.connection.driver_connection
    driver.set_authorizer(note_read)
    rows = execute(db, statement)
    return _Result(list(rows.keys()), [None] * len(rows.keys()), rows.fetchmany, tables)


def _from_postgres(db: Connection, statement: str) -> _Result:
    from psycopg.adapt import Loader
    from psycopg.types.string import TextLoader

    class VectorLoader(Loader):
        def load(self, data: Any) -> np.ndarray:
            return np.array(orjson.loads(data), np.float32)

    execute(db, "BEGIN READ ONLY")
    type_names = dict(execute(db, "SELECT oid, typname FROM pg_type").all())
    driver: Any = db.connection.driver_connection
    for oid, name in type_names.items():
        if name == "vector" or not (name in _POSTGRES_TYPES or name in _INFERRED):
            driver.adapters.register_loader(oid, VectorLoader if name == "vector" else TextLoader)
    cursor = driver.cursor("rows")
    cursor.execute(statement.strip().rstrip(";"))
    kinds = [type_names[column.type_code] for column in cursor.description]
    types = [None if k in _INFERRED else _POSTGRES_TYPES.get(k, pyarrow.string()) for k in kinds]
    names, tables = [column.name for column in cursor.description], execute(db, _LOCKED).scalars()
    return _Result(names, types, cursor.fetchmany, tables.all())


def _as_parquet(result: _Result, key: Sequence[str]) -> Iterator[bytes]:
    """The last row may change a column's type, so all wait in a spool."""
    types, count = list(map(ColumnType, result.types)), 0
    with tempfile.TemporaryFile() as spool:
        while rows := result.fetch(_ROWS_AT_ONCE):
            pickle.dump(columns := list(zip(*rows, strict=True)), spool, pickle.HIGHEST_PROTOCOL)
            for kind, cells in zip(types, columns, strict=True):
                kind.observe(cells)
            count += 1
        spool.seek(0)

        def table_of(columns: Sequence[Sequence[Any]]) -> Any:
            arrays = [t.array(cells, as_text) for t, cells in zip(types, columns, strict=True)]
            table = pyarrow.table(arrays, result.names)
            return table.append_column(_JOINED_KEY, _joined(table, key)) if key else table

        tables = (table_of(pickle.load(spool)) for _ in range(count))
        yield from parquet_bytes(table_of([[]] * len(types)).schema, tables)


def _joined(table: Any, key: Sequence[str]) -> Any:
    def escaped(cell: Any) -> str:
        return (as_text(cell) or "").replace("%", "%25").replace("/", "%2F")

    rows = zip(*(as_list(table[name].combine_chunks()) for name in key), strict=True)
    return pyarrow.array(["/".join(map(escaped, row)) for row in rows], pyarrow.string())
