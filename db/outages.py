"""A job's pauses, and the outages of the service that it calls.

During an outage, a claim takes one record: the probe. It also books the pause before the next.
"""

from typing import NamedTuple

from sqlalchemy import Connection, bindparam, func, select, update

from .schema import State, attempts, jobs, records
from .sql import now, storable_message

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 15
_HOLD = select(jobs.c.not_before - now(), now() - jobs.c.down_since, jobs.c.wait_reason).where(
    jobs.c.id == bindparam("job")
)


class Hold(NamedTuple):
    """What keeps a job from calling."""

    seconds_paused: float
    seconds_down: float | None
    reason: str | None


def hold_on(db: Connection, job_id: int) -> Hold:
    paused, down, reason = db.execute(_HOLD, {"job": job_id}).first() or (None, None, None)
    return Hold(max(paused or 0, 0), down, reason)


def pause(db: Connection, job_id: int, seconds: float, reason: str | None) -> None:
    """Start no batch for a while. A longer pause stands."""
    until, change = now() + seconds, update(jobs).filter_by(id=job_id)
    db.execute(change.values(wait_reason=reason and storable_message(reason)))
    db.execute(change.where(func.coalesce(jobs.c.not_before, 0) < until).values(not_before=until))


def note_down(db: Connection, job_id: int, seconds: float | None, reason: str) -> Hold:
    """Begin an outage, or go on with it. Gives the hold as it was before."""
    before = hold_on(db, job_id)
    since = func.coalesce(jobs.c.down_since, now())
    db.execute(update(jobs).filter_by(id=job_id).values(down_since=since))
    pause(db, job_id, seconds or _FIRST_PAUSE, reason)
    return before


def book_probe(db: Connection, job_id: int, seconds_down: float) -> bool:
    """False if another claim was first. Each pause is as long as the outage has been so far."""
    until = now() + min(max(seconds_down, _FIRST_PAUSE), _LONGEST_PAUSE)
    change = update(jobs).filter_by(id=job_id).where(func.coalesce(jobs.c.not_before, 0) <= now())
    return bool(db.execute(change.values(not_before=until)).rowcount)


def end_pause(db: Connection, job_id: int) -> None:
    db.execute(update(jobs).filter_by(id=job_id).values(not_before=None))


def end(db: Connection, job_id: int) -> None:
    db.execute(update(jobs).filter_by(id=job_id).values(down_since=None, not_before=None))


def count_refused(db: Connection, job_id: int) -> None:
    """To be called before failed records are reopened: their refusals will show no outage."""
    failed = select(func.sum(records.c.size)).filter_by(job_id=job_id, state=State.FAILED)
    count = func.coalesce(failed.where(records.c.refusals > 0).scalar_subquery(), 0)
    db.execute(update(jobs).filter_by(id=job_id).values(refused_before=count))


def last_answered(db: Connection, job_id: int) -> float | None:
    """When the job's latest attempt began, among those that have computed anything."""
    query = select(attempts.c.started_at).filter_by(job_id=job_id).where(attempts.c.done > 0)
    return db.scalar(query.order_by(attempts.c.closed_at.desc()).limit(1))
