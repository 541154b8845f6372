"""The few things that SQLite and PostgreSQL spell differently."""

import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import orjson
from sqlalchemy import (
    ARRAY,
    ColumnElement,
    Connection,
    Double,
    Table,
    any_,
    column,
    func,
    literal,
    select,
)
from sqlalchemy.dialects import sqlite
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from ..common.secrets import redact

_UNSTORABLE = re.compile(r"[\x00\ud800-\udfff]")
_MAX_MESSAGE_CHARS = 4000
# Unlike executemany, one long statement leaves the interpreter to other threads while it runs.
_ROWS_PER_INSERT = 1024


class now(FunctionElement[float]):
    type = Double()
    inherit_cache = True


@compiles(now, "sqlite")
def _sqlite_now(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


@compiles(now, "postgresql")
def _postgres_now(*_: Any, **__: Any) -> str:
    return "date_part('epoch', clock_timestamp())"  # now() is frozen within a transaction.


def is_sqlite(db: Connection) -> bool:
    return db.dialect.name == "sqlite"


def among(db: Connection, target: ColumnElement[Any], values: Collection[Any]) -> Any:
    """IN with a single parameter, so that there is no limit and one cached statement."""
    if is_sqlite(db):
        listed = func.json_each(orjson.dumps(list(values)).decode())
        return target.in_(select(column("value")).select_from(listed))
    return target == any_(literal(list(values), ARRAY(target.type)))


def upsert(db: Connection, table: Table) -> Any:
    """An INSERT that has on_conflict_do_nothing and on_conflict_do_update."""
    if is_sqlite(db):
        return sqlite.insert(table)
    from sqlalchemy.dialects import postgresql

    return postgresql.insert(table)


def insert_rows(
    db: Connection, table: Table, columns: Sequence[str], rows: Iterable[Sequence[Any]]
) -> None:
    """Insert many rows by the driver's fastest way."""
    names = ", ".join(f'"{table.c[name].name}"' for name in columns)
    failure = db.dialect.loaded_dbapi.Error
    cursor: Any = db.connection.cursor()
    try:
        if is_sqlite(db):
            marks, rest = f"({','.join('?' * len(columns))})", iter(rows)
            while some := list(itertools.islice(rest, _ROWS_PER_INSERT)):
                values = list(itertools.chain.from_iterable(some))
                cursor.execute(
                    f"INSERT INTO {table.name} ({names}) VALUES {','.join([marks] * len(some))}",
                    values,
                )
        else:
            with cursor.copy(f"COPY {table.name} ({names}) FROM STDIN") as copy:
                for row in rows:
                    copy.write_row(row)
    except failure as error:
        raise DBAPIError.instance(f"INSERT INTO {table.name}", None, error, failure) from error
    finally:
        cursor.close()


def storable(text: str, limit: int = _MAX_MESSAGE_CHARS) -> str:
    """Text without what the databases refuse: NUL and lone surrogates."""
    return _UNSTORABLE.sub(lambda match: ascii(match[0])[1:-1], text[:limit])


def storable_message(text: str) -> str:
    return storable(redact(text))
