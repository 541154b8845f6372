"""A job's records, a chunk's positions at a time, as later steps read them."""

import functools
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, case, func, select

from . import runs
from .records import RECORD_ROWS
from .rows import RecordOrRun, RecordRow
from .schema import LISTED, State, records

_ENDED = (State.DONE, State.FAILED)


class Extent(NamedTuple):
    source_id: int
    chunk_number: int
    first_id: int
    last_id: int
    tally: tuple[int, ...]
    """Sums that change whenever a record there ends, moves, comes or goes."""


def of_job(db: Connection, job_id: int) -> list[Extent]:
    """One for each chunk number of each source. This walks all of the job's rows."""
    rows: Any = db.execute(_sums(), {"job": job_id})
    return [
        Extent(source_id, chunk_number, first_id, last_id, tuple(map(int, sums)))
        for source_id, chunk_number, first_id, last_id, *sums in rows
    ]


@functools.cache
def _sums() -> Any:
    state, size, place = records.c.state, records.c.size, records.c["source_id", "chunk_number"]
    ended_id = case((state.in_(_ENDED), records.c.id), else_=0)
    ended_changes = case((state.in_(_ENDED), records.c.changes), else_=0)
    done = case((state == State.DONE, size), else_=0)
    failed = case((state == State.FAILED, size), else_=0)
    tally = (func.max(ended_id), *map(func.sum, [size, ended_id, ended_changes, done, failed]))
    query = select(*place, func.min(records.c.id), func.max(records.c.id), *tally)
    query = query.where(records.c.job_id == bindparam("job"), state.in_(LISTED))
    return query.group_by(*place).order_by(*place)


def rows_in(db: Connection, extent: Extent) -> list[RecordOrRun]:
    """Its runs, or else its single records, which are found by their range of ids."""
    found = runs.in_chunks(db, extent.source_id, extent.chunk_number, extent.chunk_number)
    if not found:
        query = RECORD_ROWS.filter_by(source_id=extent.source_id, chunk_number=extent.chunk_number)
        found = RecordRow.fetch_all(
            db, query.where(records.c.id.between(extent.first_id, extent.last_id))
        )
    return [row for row in found if row.state != State.GONE]
