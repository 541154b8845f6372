"""Walking a job's records in constant memory."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence

from ..storage.formats.chunk import Listed
from . import Ledger, records, runs, scans
from .chunks import ChunkReader
from .records import FIRST_PAGE, WriteConflict
from .rows import RecordRow, RunRow
from .schema import State


def pages(
    ledger: Ledger,
    job_id: int,
    states: Collection[State],
    *columns: str,
    after: tuple[int, int] = FIRST_PAGE,
) -> Iterator[Sequence[RecordRow]]:
    """Pages of single records. One that changes between the `states` is still met exactly once."""
    while rows := ledger.read(records.page, job_id, states, after, columns):
        yield rows
        after = (rows[-1].chunk_number, rows[-1].id)


def runs_of(ledger: Ledger, job_id: int, states: Collection[State]) -> Iterator[RunRow]:
    for source in ledger.read(scans.sources_of, job_id):
        yield from runs.of_source(ledger, source.id, states)


def with_members(ledger: Ledger, some: Iterable[RunRow]) -> Iterator[tuple[RunRow, list[Listed]]]:
    """Each run with its records. A run that a scan replaces meanwhile is left out."""
    reader = ChunkReader(ledger)
    for run in some:
        with contextlib.suppress(WriteConflict):
            yield run, sorted(reader.members(run))
