"""Jobs, and the states that their users put them in."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, bindparam, case, delete, or_, select, update

from . import counters, outages
from .rows import JobProgressRow, JobRow, QueuedJobRow
from .schema import (
    OPEN,
    JobState,
    State,
    attempts,
    chunk_hashes,
    chunks,
    faults,
    jobs,
    links,
    records,
    scans,
    sections,
    sources,
    sql_writes,
    writes,
)
from .sql import now, storable_message, upsert
from .sql_writes import is_owed_by

# A job halts when this many alarms are raised before any record is done.
ALARM_LIMIT = 100
_FORGET_STEP = 50_000
_TICK_SECONDS = 1e-5
_BY_ID = select(jobs).filter_by(id=bindparam("job"))
_PROGRESS = select(*jobs.c[tuple(JobProgressRow.__annotations__)]).order_by(jobs.c.id)
_PROGRESS = _PROGRESS.where(jobs.c.id.in_(bindparam("jobs", expanding=True)))


def get(db: Connection, job_id: int) -> JobRow | None:
    return JobRow.fetch_first(db, _BY_ID, job=job_id)


def progress_of(db: Connection, job_ids: Collection[int]) -> Sequence[JobProgressRow]:
    return JobProgressRow.fetch_all(db, _PROGRESS, jobs=list(job_ids))


def newest_first(db: Connection, limit: int | None = None, **equal: Any) -> Sequence[JobRow]:
    query = select(jobs).filter_by(**equal).order_by(jobs.c.submitted_at.desc(), jobs.c.id.desc())
    return JobRow.fetch_all(db, query.limit(limit))


def on_queues(db: Connection, queues: Sequence[str]) -> Sequence[QueuedJobRow]:
    """The active jobs that have anything left to do."""
    unfinished = select(records.c.id).filter_by(job_id=jobs.c.id).where(records.c.state.in_(OPEN))
    owed = select(writes.c.shard_id).filter_by(job_id=jobs.c.id)
    owed = owed.where(writes.c.changes > writes.c.written)
    scanning = select(scans.c.token).where(scans.c.job_id == jobs.c.id)
    backing_off = select(records.c.id).filter_by(job_id=jobs.c.id, state=State.WAITING)
    query = select(jobs, backing_off.exists().label("is_backing_off"))
    query = query.where(jobs.c.state == JobState.ACTIVE, jobs.c.queue.in_(queues))
    has_work = unfinished.exists() | owed.exists() | scanning.exists() | is_owed_by(jobs.c.id)
    return QueuedJobRow.fetch_all(db, query.where(has_work))


def submit(db: Connection, fields: Mapping[str, Any], step: int = 0) -> JobRow:
    """Record a job, or make the same one active again.

    The steps of a chain are submitted at once. `step` orders them, so that the last counts as the
    ledger's latest job.
    """
    moment = now() + step * _TICK_SECONDS
    fresh = {"state": JobState.ACTIVE, "halt_reason": None, "alarms": 0, "submitted_at": moment}
    values = {**fields, **fresh, "batch_ceiling": None, "next_call": None, "down_since": None}
    if values["queue"] is None:  # `run` joins the Celery workers of a job, if it has some.
        del values["queue"]
    same = (jobs.c.command == fields["command"], jobs.c.recipe == fields["recipe"])
    known = db.execute(select(*jobs.c["id", "code", "options"]).where(*same)).first()
    if not known:
        db.execute(upsert(db, jobs).values(**values, created_at=now()).on_conflict_do_nothing())
    else:
        outages.count_refused(db, known.id)
        # Other code may list other records, and so may other kept columns.
        if (known.code, known.options) != (fields["code"], fields["options"]):
            db.execute(update(sources).where(sources.c.job_id == known.id).values(digest=None))
    job = JobRow.fetch_one(db, update(jobs).where(*same).values(values).returning(jobs))
    db.execute(delete(faults).where(faults.c.job_id == job.id))
    return job


def note_scan(
    db: Connection, job_id: int, selection: Mapping[str, Any] | None, pruned: int
) -> None:
    _set(db, job_id, selection=selection, pruned=pruned)


def pause(db: Connection, job_id: int) -> None:
    _set(db, job_id, jobs.c.state == JobState.ACTIVE, state=JobState.PAUSED)


def resume(db: Connection, job_id: int) -> None:
    _set(db, job_id, state=JobState.ACTIVE, halt_reason=None, alarms=0)
    outages.end(db, job_id)
    db.execute(delete(faults).where(faults.c.job_id == job_id))


def cancel(db: Connection, job_id: int) -> None:
    _set(db, job_id, state=JobState.CANCELLED)


def halt(db: Connection, job_id: int, reason: str) -> None:
    is_active = jobs.c.state == JobState.ACTIVE
    _set(db, job_id, is_active, state=JobState.HALTED, halt_reason=storable_message(reason))


def book_calls(db: Connection, job_id: int, seconds: float) -> float:
    """Reserve the job's next `seconds` for calls under its rate. Gives the wait until then."""
    free = case((jobs.c.next_call > now(), jobs.c.next_call), else_=now())
    change = update(jobs).filter_by(id=job_id).values(next_call=free + seconds)
    return max((db.scalar(change.returning(jobs.c.next_call - now())) or 0) - seconds, 0)


def raise_alarms(db: Connection, job_id: int, count: int, error: str) -> None:
    """Count errors, and halt a job that has many of them and no success."""
    change = update(jobs).where(jobs.c.id == job_id, jobs.c.done == 0)
    alarms = db.scalar(change.values(alarms=jobs.c.alarms + count).returning(jobs.c.alarms))
    if (alarms or 0) >= ALARM_LIMIT:
        halt(
            db,
            job_id,
            f"Every record so far has failed, such as with: {error.rstrip('.')}. "
            "Fix the cause, or go on with `batchmill resume`.",
        )


def lower_batch_ceiling(db: Connection, job_id: int, size: int) -> None:
    ceiling = jobs.c.batch_ceiling
    is_lower = or_(ceiling.is_(None), ceiling > size)
    _set(db, job_id, batch_ceiling=case((is_lower, size), else_=ceiling))


def forget_some(db: Connection, job_id: int) -> bool:
    """Delete a part of a job, so that no lock is held long. True when all of it is gone."""
    ids = db.scalars(select(records.c.id).filter_by(job_id=job_id).limit(_FORGET_STEP)).all()
    db.execute(update(sources).filter_by(job_id=job_id).values(digest=None))
    counters.delete_records(db, ids)  # The job lives on if `forget` is killed before its end.
    if len(ids) == _FORGET_STEP:
        return False
    own_sources = select(sources.c.id).filter_by(job_id=job_id)
    own_chunks = select(chunks.c.id).where(chunks.c.source_id.in_(own_sources))
    db.execute(delete(chunk_hashes).where(chunk_hashes.c.chunk_id.in_(own_chunks)))
    db.execute(delete(chunks).where(chunks.c.source_id.in_(own_sources)))
    for table in (attempts, faults, links, scans, sections, sources, sql_writes, writes):
        db.execute(delete(table).filter_by(job_id=job_id))
    db.execute(delete(jobs).filter_by(id=job_id))
    return True


def _set(db: Connection, job_id: int, *guards: Any, **values: Any) -> None:
    db.execute(update(jobs).where(jobs.c.id == job_id, *guards).values(values))
