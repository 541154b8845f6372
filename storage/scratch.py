"""Working space on disk, so that memory does not grow with the number of records."""

import itertools
import sqlite3
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import orjson

_ROWS_PER_INSERT = 1024


class Scratch:
    """A mapping from text to a few values, in a temporary SQLite database."""

    def __init__(self, values: int) -> None:
        self._db = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        weakref.finalize(self, self._db.close)
        columns = "".join(f", value{number}" for number in range(values))
        self._db.executescript(f"""
            PRAGMA journal_mode = off;
            PRAGMA cache_size = -16384;
            CREATE TABLE entries (key TEXT PRIMARY KEY{columns}) WITHOUT ROWID;
            BEGIN;
        """)
        self._marks = f"(?{',?' * values})"
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, rows: Iterable[Sequence[Any]]) -> int:
        """Add rows of a key and its values, and return how many keys were new.

        A key that is already there keeps its values.
        """
        before, rest = self._count, iter(rows)
        while some := list(itertools.islice(rest, _ROWS_PER_INSERT)):
            statement = (
                f"INSERT OR IGNORE INTO entries VALUES {','.join([self._marks] * len(some))}"
            )
            values = list(itertools.chain.from_iterable(some))
            self._count += self._db.execute(statement, values).rowcount
        return self._count - before

    def get(self, keys: Collection[str]) -> dict[str, Any]:
        """The values of those keys that are there."""
        if not (keys and self._count):
            return {}
        query = "SELECT * FROM entries WHERE key IN (SELECT value FROM json_each(?))"
        rows = self._db.execute(query, [orjson.dumps(list(keys)).decode()])
        return {row[0]: row[1:] for row in rows.fetchall()}


class SmallScratch:
    """A `Scratch` in memory, for no more than one shard's rows."""

    def __init__(self) -> None:
        self._entries: dict[str, Any] = {}

    def add(self, rows: Iterable[Sequence[Any]]) -> None:
        self._entries = {row[0]: row[1:] for row in reversed(list(rows))} | self._entries

    def get(self, keys: Collection[str]) -> dict[str, Any]:
        return {key: self._entries[key] for key in keys if key in self._entries}
