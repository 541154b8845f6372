"""Walking a job's records in constant memory."""

from collections.abc import Collection, Iterator, Sequence

from ..db import Ledger, records
from ..db.records import RecordRow
from ..db.schema import GATHER_BAND, State


def pages(
    ledger: Ledger,
    job_id: int,
    states: Collection[State],
    *columns: str,
    after: tuple[int, int] = (GATHER_BAND, 0),
) -> Iterator[Sequence[RecordRow]]:
    """A record that moves among the `states` meanwhile is met exactly once."""
    while rows := ledger.read(records.page, job_id, states, after, columns):
        yield rows
        after = (rows[-1].band, rows[-1].id)
