"""A step's records in the ledger, by column, and which of them belongs to which row."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ...db import Ledger, bad_input, jobs, runs, scans
from ...db import extents as extent_rows
from ...db.chunks import ChunkReader
from ...db.extents import Extent
from ...db.paging import pages, with_members
from ...db.records import WriteConflict
from ...db.rows import RecordOrRun, SourceRow
from ...db.schema import State
from ...storage.formats.chunk import positions_in
from ...storage.hashing import HashIndex, hashes_of, index_at, paired
from ...storage.record_digests import without_contents
from ..scan.entries import without_row_number
from .rows import as_objects

_CACHED_OF_RECORDS, _CACHED_OF_RUNS = 16, 32
"""In chunks. A single record takes ten times the memory of one in a run."""
FieldOf = Callable[[str], Sequence[Any]]
"""Gives a field of some records by its name, such as "key" or "files"."""


def content_hashes(column: FieldOf, *, with_times: bool) -> np.ndarray:
    """Of what records read. A file counts by its name, and perhaps by its size and time."""
    digests, files = column("digest"), column("files")
    if not any(files):
        return hashes_of(digests)
    times = column("signature") if with_times else [None] * len(files)
    each = zip(digests, files, times, strict=True)
    return hashes_of([without_contents(d) + (f or "") + (t or "") for d, f, t in each])


def identities_of(keys: np.ndarray, contents: np.ndarray) -> np.ndarray:
    """What ties a row to its record. It is known before a scan has read the row's files."""
    return paired(keys, contents)


class Records:
    """Of two that fit a row, the first counts."""

    _NUMBERS = ("positions", "keys", "bare_keys", "contents", "labels", "owners")

    def __init__(self, rows: Sequence[RecordOrRun], column: FieldOf, **numbers: np.ndarray) -> None:
        self.rows = rows
        """The rows of the ledger: single records, or runs."""
        self.column = functools.cache(column)
        self.positions, self.keys, self.bare_keys, self.contents, self.labels, self.owners = (
            numbers[name] for name in self._NUMBERS
        )
        """`bare_keys` lack the row number of a repeated id. `owners` are indexes into `rows`."""

    @classmethod
    def joined(cls, some: Sequence["Records"]) -> "Records":
        if len(some) == 1:
            return some[0]
        rows, numbers = [], {name: [np.empty(0, np.uint64)] for name in cls._NUMBERS}
        numbers |= {"positions": [np.empty(0, int)], "owners": [np.empty(0, int)]}
        for each in some:
            for name, columns in numbers.items():
                columns.append(each.owners + len(rows) if name == "owners" else getattr(each, name))
            rows += each.rows
        return cls(
            rows,
            lambda name: [cell for each in some for cell in each.column(name)],
            **{name: np.concatenate(columns) for name, columns in numbers.items()},
        )

    def of_rows(self, field: Callable[[RecordOrRun], Any], kind: Any) -> np.ndarray:
        """A field of each record's row in the ledger."""
        return np.fromiter(map(field, self.rows), kind, len(self.rows))[self.owners]

    def at(self, positions: np.ndarray) -> np.ndarray:
        """The index of the record at each position, or -1."""
        return index_at(self.positions, positions)

    def find(self, identities: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """The index of each row's record, or -1. One at the row's position is preferred."""
        own, here = identities_of(self.keys, self.contents), self.at(positions)
        found = np.where(
            (np.append(own, np.uint64(0))[here] == identities) & (identities != 0), here, -1
        )
        if not identities[found < 0].any():
            return found
        theirs, wanted = self.positions.astype(np.uint64), positions.astype(np.uint64)
        bare = identities_of(self.bare_keys, self.contents)
        # A scan gives a record with bad input another digest, and perhaps another key.
        is_bad = self.of_rows(lambda row: bad_input.is_marked(row.digest), bool)
        for known, sought in [
            (paired(own, theirs), paired(identities, wanted)),
            (paired(bare, theirs), paired(identities, wanted)),
            ((theirs + np.uint64(1)) * is_bad, wanted + np.uint64(1)),
            (own, identities),
        ]:
            if len(lacking := np.flatnonzero((found < 0) & (identities != 0))):
                found[lacking] = HashIndex([known]).find(sought[lacking])
        return found

    def or_equal(self, found: np.ndarray, contents: np.ndarray) -> np.ndarray:
        """Only a plan, which passes nothing on, may take an equal row's record."""
        equal = np.where(contents == 0, -1, HashIndex([self.contents]).find(contents))
        return np.where(found < 0, equal, found)


class StepRecords:
    """Reads a job's records as far as they have changed since they were last read."""

    def __init__(self, ledger: Ledger, job_id: int | None, *, with_times: bool) -> None:
        self._ledger, self._job_id, self._with_times = ledger, job_id, with_times
        self._chunks = ChunkReader(ledger)
        self._counters: object = None
        self._is_due, self._closely = True, True
        self._sources: dict[str, SourceRow] = {}
        self._extents: dict[int, list[Extent]] = {}
        self._single_records_in = functools.lru_cache(_CACHED_OF_RECORDS)(self._read)
        self._runs_in = functools.lru_cache(_CACHED_OF_RUNS)(self._read)
        self._elsewhere: tuple[Sequence[Extent], Records] | None = None

    def look(self, *, closely: bool) -> None:
        """Unless `closely`, nothing is read again while the job's counters stay."""
        self._is_due, self._closely = True, closely or (self._is_due and self._closely)

    @property
    def sources(self) -> dict[str, SourceRow]:
        if self._is_due and (job := self._job_id and self._ledger.read(jobs.get, self._job_id)):
            counters = (job.total, job.done, job.failed, job.computed)
            if self._closely or counters != self._counters:
                self._counters, self._extents = counters, collections.defaultdict(list)
                for extent in self._ledger.read(extent_rows.of_job, job.id):
                    self._extents[extent.source_id].append(extent)
                self._sources = {s.name: s for s in self._ledger.read(scans.sources_of, job.id)}
        self._is_due = False
        return self._sources

    def extents_of(self, name: str) -> list[Extent]:
        source = self.sources.get(name)
        return self._extents.get(source.id, []) if source else []

    def tallies(self) -> list[Any]:
        """A value that changes whenever any record has."""
        return [extent.tally for name in sorted(self.sources) for extent in self.extents_of(name)]

    def within(self, extents: Iterable[Extent]) -> Records:
        has_runs = any(source.table_id for source in self.sources.values())
        read = self._runs_in if has_runs else self._single_records_in
        return Records.joined(list(map(read, extents)))

    def outside(self, names: Iterable[str]) -> Records:
        """The records of all but these sources."""
        others = sorted(self.sources.keys() - names)
        extents = [extent for name in others for extent in self.extents_of(name)]
        if not (self._elsewhere and self._elsewhere[0] == extents):
            self._elsewhere = extents, self.within(extents)
        return self._elsewhere[1]

    def departed_keys(self) -> Iterator[str]:
        for rows in pages(self._ledger, self._job_id or 0, [State.GONE], "key"):
            yield from (row.key for row in rows)
        for source in self.sources.values():
            gone = runs.of_source(self._ledger, source.id, [State.GONE])
            yield from (m.key for _, members in with_members(self._ledger, gone) for m in members)

    def _read(self, extent: Extent) -> Records:
        # A record that is set aside under --limit may still have the position of another.
        rows = sorted(
            self._ledger.read(extent_rows.rows_in, extent),
            key=lambda r: r.state == State.UNSELECTED,
        )
        if rows and rows[0].key is not None:
            positions = np.array([row.position for row in rows])
            return self._of(rows, positions, lambda name: [getattr(row, name) for row in rows])
        found = []
        for run in rows:
            with contextlib.suppress(WriteConflict):  # A scan has just replaced it.
                found.append(self._of_run(run))
        return Records.joined(found)

    def _of_run(self, run: RecordOrRun) -> Records:
        chunk, positions = self._chunks.of(run), np.sort(positions_in(run))

        def column(name: str) -> Sequence[Any]:
            with contextlib.suppress(WriteConflict):  # No row has these records any more.
                return self._chunks.of(run).column(run, name)
            return [None] * run.size

        if not chunk.is_plain:
            chunk.load("listing")
            return self._of([run], positions, column)
        keys, digests = chunk.hashes(run)
        numbers = {"keys": keys, "bare_keys": keys, "contents": digests, "positions": positions}
        owners = np.zeros(run.size, int)
        return Records([run], column, labels=paired(keys, digests), owners=owners, **numbers)

    def _of(self, rows: Sequence[RecordOrRun], positions: np.ndarray, column: FieldOf) -> Records:
        keys = column("key")
        hashes = bare = hashes_of(keys)
        if " (row " in "".join(keys):
            bare = hashes_of(list(map(without_row_number, keys, positions.tolist())))
        return Records(
            rows,
            column,
            positions=positions,
            keys=hashes,
            bare_keys=bare,
            contents=content_hashes(column, with_times=self._with_times),
            labels=paired(hashes, hashes_of(column("digest"))),
            owners=np.repeat(np.arange(len(rows)), [row.size for row in rows]),
        )


def picked(cells: Sequence[Any], indexes: np.ndarray) -> np.ndarray:
    """For -1, the cell is None."""
    return as_objects([*cells, None])[indexes]
