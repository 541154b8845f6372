"""Questions about a job's progress. Those that `status` asks never walk its records."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Select, bindparam, func, select

from . import outages, sql_writes, writes
from .rows import ClosedAttemptRow, ResultRow
from .schema import COUNTED, OPEN, Mode, State, attempts, jobs, records, workers
from .scope import WHOLE, Scope
from .sql import now

_RATE_WINDOW_SECONDS = 60
_LATEST_ATTEMPTS = 100
_CLOSED = (
    select(*attempts.c["started_at", "closed_at", "done", "seconds"], workers.c.name)
    .join(workers, workers.c.id == attempts.c.worker_id, isouter=True)
    .where(attempts.c.job_id == bindparam("job"), attempts.c.closed_at.is_not(None))
)
_LATEST_BATCHES = (
    _CLOSED.where(attempts.c.done > 0).order_by(attempts.c.closed_at.desc()).limit(_LATEST_ATTEMPTS)
)
_LATEST_SECONDS = (
    select(attempts.c.seconds)
    .where(attempts.c.job_id == bindparam("job"), attempts.c.closed_at > bindparam("since"))
    .order_by(attempts.c.closed_at.desc())
    .limit(_LATEST_ATTEMPTS)
)
_SUBMITTED_AT = select(jobs.c.submitted_at).filter_by(id=bindparam("job")).scalar_subquery()
_DONE_OF_LATE = select(func.sum(attempts.c.done), now() - func.min(attempts.c.started_at)).where(
    attempts.c.job_id == bindparam("job"),
    attempts.c.done > 0,
    attempts.c.closed_at > _SUBMITTED_AT,
    attempts.c.closed_at > select(now() - _RATE_WINDOW_SECONDS).scalar_subquery(),
)


class Counts(NamedTuple):
    total: int
    done: int
    failed: int
    differs: int


def counts(db: Connection, job_id: int, scope: Scope) -> Counts:
    if scope.is_whole:
        return Counts(*db.execute(select(*jobs.c[Counts._fields]).filter_by(id=job_id)).one())
    size = records.c.size
    query = select(records.c.state, func.sum(size), func.sum(size * records.c.differs))
    query = query.where(records.c.job_id == job_id, records.c.state.in_(COUNTED))
    rows = db.execute(query.where(*scope.conditions(db)).group_by(records.c.state)).all()
    by_state = {state: count for state, count, _ in rows}
    done, failed = by_state.get(State.DONE, 0), by_state.get(State.FAILED, 0)
    return Counts(sum(by_state.values()), done, failed, sum(differs for *_, differs in rows))


def departed(db: Connection, job_id: int) -> int:
    """How many records have left the input. 0 for a single table, which drops their rows."""
    size = select(func.sum(records.c.size)).filter_by(job_id=job_id, state=State.GONE)
    count = db.scalar(size) or 0
    return 0 if count and any(own.is_whole_table for own in writes.of_job(db, job_id)) else count


def claimable(db: Connection, job_id: int, scope: Scope, limit: int) -> int:
    """How many records and writes of shards are there to take, counting no further than a limit."""
    query = _pending_in_whole_job() if scope.is_whole else _pending(*scope.conditions(db))
    found = db.scalar(query, {"job": job_id, "most": limit}) or 0
    if found < limit:
        found += len(writes.due(db, job_id, scope, limit - found))
    found = found or int(sql_writes.is_due(db, job_id, scope))
    return 0 if not found or outages.hold_on(db, job_id).seconds_paused else min(found, limit)


def _pending(*conditions: Any) -> Select[Any]:
    some = select(records.c.size).filter_by(job_id=bindparam("job"), state=State.PENDING)
    return select(func.sum(some.where(*conditions).limit(bindparam("most")).subquery().c.size))


_pending_in_whole_job = functools.cache(_pending)


def has(db: Connection, job_id: int, *states: State, scope: Scope = WHOLE) -> bool:
    """Whether any record is in one of the states. One statement sees one moment."""
    query = _any_in_whole_job(states) if scope.is_whole else _any(states, *scope.conditions(db))
    return bool(db.scalar(query, {"job": job_id}))


def _any(states: tuple[State, ...], *conditions: Any) -> Select[Any]:
    found = select(records.c.id).filter_by(job_id=bindparam("job"))
    return select(found.where(records.c.state.in_(states), *conditions).exists())


_any_in_whole_job = functools.cache(_any)


def owes_output(db: Connection, job_id: int, scope: Scope) -> bool:
    """Whether a table, a shard or a SQL table is yet to be written."""
    owes_sql_table = select(sql_writes.is_owed_by(job_id))
    return writes.any_owed(db, job_id, scope) or bool(db.scalar(owes_sql_table))


def is_computing_up_to(db: Connection, job_id: int, chunk_id: int, scope: Scope) -> bool:
    """Whether a record of this chunk, or of one listed before it, is yet to be computed."""
    found = select(records.c.id).where(records.c.job_id == job_id, records.c.state.in_(OPEN))
    found = found.where(records.c.chunk_id <= chunk_id, records.c.mode != Mode.MOVE)
    return bool(db.scalar(select(found.where(*scope.conditions(db)).exists())))


def rate(db: Connection, job_id: int) -> float:
    """Records per second of late."""
    done, seconds = db.execute(_DONE_OF_LATE, {"job": job_id}).one()
    return int(done) / max(seconds, 0.001) if done else 0.0


def latest_seconds(db: Connection, job_id: int, since: float) -> list[dict[str, float]]:
    """Where the time of the job's latest attempts went."""
    return list(filter(None, db.scalars(_LATEST_SECONDS, {"job": job_id, "since": since})))


def results(db: Connection, job_id: int) -> Sequence[ResultRow]:
    """Each distinct result of the job's records. Those that differ come first."""
    columns = (func.min(records.c.key).label("key"), func.min(records.c.id).label("id"))
    query = select(records.c.result, *columns, func.sum(records.c.size).label("records"))
    query = query.filter_by(job_id=job_id)
    query = query.where(records.c.result.is_not(None)).group_by(records.c.differs, records.c.result)
    return ResultRow.fetch_all(db, query.order_by(records.c.differs.desc(), "key", "id"))


def with_result(
    db: Connection, job_id: int, result: str, limit: int
) -> Sequence[tuple[int, str | None]]:
    """The ids and keys of some records that have this result. A run has no key."""
    query = select(records.c.id, records.c.key).filter_by(job_id=job_id, result=result)
    return db.execute(query.where(records.c.result.is_not(None)).limit(limit)).all()


def history(db: Connection, job_id: int) -> Sequence[ClosedAttemptRow]:
    """The closed attempts, oldest first."""
    return ClosedAttemptRow.fetch_all(db, _CLOSED.order_by(attempts.c.closed_at), job=job_id)


def seconds_per_record(db: Connection, job_id: int) -> float | None:
    """Over the latest batches. Overlapping batches count once, and loading the model does not."""
    latest = ClosedAttemptRow.fetch_all(db, _LATEST_BATCHES, job=job_id)
    spans = [(a.started_at + (a.seconds or {}).get("load", 0), a.closed_at) for a in latest]
    busy, reached = 0.0, 0.0
    for start, end in sorted(spans):
        busy += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return busy / sum(attempt.done for attempt in latest) if latest else None
