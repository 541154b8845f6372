"""Which rows a version has: its job's finished records, and those that the ledger has noted."""

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import orjson
from isal import isal_zlib

from ...db import Ledger, history, jobs
from ...db.chunks import ChunkReader
from ...db.paging import pages, runs_of
from ...db.rows import HistoryRow, RunRow
from ...db.schema import State
from ...storage.hashing import HashIndex, hashes_of
from ..scan.entries import Entry

_MOST_WITH_DATA = 10_000


class VersionRecord(NamedTuple):
    key: str
    digest: str
    outputs: str | None
    data: str | None
    files: str | None
    error: str | None = None
    result: str | None = None
    """Its notes."""

    @classmethod
    def of(cls, entry: Entry) -> Self:
        return cls(entry.key, entry.digest, entry.outputs, entry.data, entry.files, entry.problem)


def pack_listing(rows: Sequence[VersionRecord]) -> dict[str, Any]:
    """The inputs of a whole job would be too large to keep again."""
    kept = [
        list(row) if len(rows) <= _MOST_WITH_DATA else [*row._replace(data=None, files=None)]
        for row in rows
    ]
    return {"listing": isal_zlib.compress(orjson.dumps(kept), 1), "noted": len(rows)}


class VersionRecords:
    """Rows by their places. The hashes of all are at hand, and the rest is read for a few."""

    def __init__(
        self, ledger: Ledger, runs: Sequence[RunRow] = (), single: Sequence[VersionRecord] = ()
    ) -> None:
        self._chunks, self._runs, self._single = ChunkReader(ledger), runs, single
        self._starts = np.cumsum([0, *(run.size for run in runs)])

    @classmethod
    def of(cls, ledger: Ledger, version: HistoryRow, noting: str = "") -> "VersionRecords":
        """Its job's rows. The noted ones count only until the job has more."""
        own = cls.of_job(ledger, version.job_id or 0, [State.DONE], noting)
        job = ledger.read(jobs.get, version.job_id or 0)
        if not version.noted or (job and job.done >= min(version.noted, job.total)):
            return own
        noted = [row for row in cls.noted(ledger, version) if noting in (row.result or "")]
        is_own = HashIndex([own.hashes[0]]).has(hashes_of([row.key for row in noted]))
        further = [row for row, is_there in zip(noted, is_own, strict=True) if not is_there]
        return cls(ledger, own._runs, [*own._single, *further])

    @classmethod
    def of_job(
        cls, ledger: Ledger, job_id: int, states: Collection[State], noting: str = ""
    ) -> "VersionRecords":
        """With `noting`, only the records that have this text in their notes."""
        single = [
            VersionRecord._make(getattr(row, name) for name in VersionRecord._fields)
            for page in pages(ledger, job_id, states, *VersionRecord._fields)
            for row in page
            if noting in (row.result or "")
        ]
        runs = [run for run in runs_of(ledger, job_id, states) if noting in (run.result or "")]
        return cls(ledger, sorted(runs, key=lambda run: (run.source_id, run.position)), single)

    @staticmethod
    def noted(ledger: Ledger, version: HistoryRow) -> list[VersionRecord]:
        packed = ledger.read(history.listing_of, version)
        return (
            [VersionRecord(*row) for row in orjson.loads(isal_zlib.decompress(packed))]
            if packed
            else []
        )

    def __len__(self) -> int:
        return int(self._starts[-1]) + len(self._single)

    @property
    def has_files(self) -> bool:
        """Whether its records have files of their own, and no parts."""
        return not self._runs and any(row.outputs for row in self._single)

    @functools.cached_property
    def hashes(self) -> np.ndarray:
        """Two rows: the hashes of the keys, and of the digests."""
        keys, digests = [r.key for r in self._single], [r.digest for r in self._single]
        in_runs = (self._chunks.of(run).hashes(run) for run in self._runs)
        return np.hstack([*in_runs, np.stack([hashes_of(keys), hashes_of(digests)])])

    def places_of(self, keys: Sequence[str]) -> np.ndarray:
        return np.flatnonzero(np.isin(self.hashes[0], hashes_of(keys)))

    def all(self) -> list[VersionRecord]:
        return self.take(np.arange(len(self)))

    def take(self, places: np.ndarray) -> list[VersionRecord]:
        order = places.argsort()
        found = dict(zip(order.tolist(), self._ascending(places[order]), strict=True))
        return [found[index] for index in range(len(places))]

    def _ascending(self, places: np.ndarray) -> Iterator[VersionRecord]:
        ends = places.searchsorted(self._starts)
        for index in np.flatnonzero(np.diff(ends)).tolist():
            run, own = self._runs[index], places[ends[index] : ends[index + 1]]
            columns = [
                self._chunks.of(run).column(run, name) for name in VersionRecord._fields[:-2]
            ]
            for row in (own - self._starts[index]).tolist():
                yield VersionRecord._make(
                    [*(column[row] for column in columns), run.error, run.result]
                )
        yield from (self._single[at] for at in (places[ends[-1] :] - self._starts[-1]).tolist())
