"""Working space on disk, so that memory does not grow with the number of records."""

import collections
import itertools
import pickle
import sqlite3
import tempfile
import weakref
from collections.abc import Collection, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import orjson
import xxhash

from .hashing import as_slice
from .inputs.table import as_list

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


class ColumnSpool:
    """Tables in a temporary file, added some rows at a time and read by column."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends: dict[str, list[int]] = collections.defaultdict(list)
        self._offsets: dict[str, list[list[int]]] = collections.defaultdict(list)
        self._loaded: dict[int, tuple[int, Any]] = {}
        self._end = 0

    def add(self, table: str, columns: Sequence[Any]) -> str:
        """A column is a list or an Arrow array. Gives the digest of the cells."""
        offsets, hasher = [], xxhash.xxh3_64()

        def write(content: bytes) -> None:
            self._end += self._file.write(content)
            hasher.update(content)

        sink: Any = SimpleNamespace(write=write)
        for column in columns:
            offsets.append(self._file.seek(self._end))
            pickler = pickle.Pickler(sink, pickle.HIGHEST_PROTOCOL)
            pickler.fast = True  # Equal cells then give equal bytes, whichever are one object.
            pickler.dump(column)
        self._offsets[table].append(offsets)
        self._ends[table].append(sum(self._ends[table][-1:]) + len(columns[0]))
        return hasher.hexdigest()

    def drop_last(self, table: str) -> None:
        """Let the next table take the room of the one that was added last."""
        self._ends.pop(table, None)
        if offsets := self._offsets.pop(table, None):
            self._end, self._loaded = offsets[0][0], {}

    def take(self, table: str, column: int, rows: np.ndarray) -> list[Any]:
        """The `rows` are in ascending order, and may repeat."""
        found: list[Any] = []
        ends = self._ends[table]
        for offsets, start, end in zip(self._offsets[table], [0, *ends], ends, strict=False):
            own = rows[slice(*rows.searchsorted([start, end]))] - start
            if len(own):
                cells = as_list(self._load(column, offsets[column])[own[0] : own[-1] + 1])
                is_stretch = isinstance(as_slice(own), slice)
                found += cells if is_stretch else map(cells.__getitem__, (own - own[0]).tolist())
        return found

    def _load(self, column: int, offset: int) -> Any:
        if self._loaded.get(column, (None,))[0] != offset:
            self._file.seek(offset)
            self._loaded[column] = offset, pickle.load(self._file)
        return self._loaded[column][1]
