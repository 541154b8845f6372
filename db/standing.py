"""How some jobs stand, in the same few queries however many they are."""

import collections
from collections.abc import Collection, Iterable, Sequence

from sqlalchemy import Connection, exists, func, select

from .schema import OPEN, attempts, faults, jobs, records, scans, workers, writes
from .sql import AnyRow, among, now


def scans_by_job(db: Connection, job_ids: Collection[int]) -> dict[int, list[AnyRow]]:
    query = select(scans, (scans.c.lease_until < now()).label("lapsed"))
    return _by_job(db.execute(query.where(among(db, scans.c.job_id, job_ids))))


def faults_by_job(db: Connection, job_ids: Collection[int]) -> dict[int, list[AnyRow]]:
    query = select(faults, workers.c.name).join(workers, workers.c.id == faults.c.worker_id)
    query = query.where(among(db, faults.c.job_id, job_ids))
    return _by_job(db.execute(query.order_by(faults.c.at.desc())))


def jobs_with_facts(db: Connection, job_ids: Collection[int]) -> Sequence[AnyRow]:
    """One statement, so that a job's counters and its open work are of the same moment."""
    own_writes = exists().where(writes.c.job_id == jobs.c.id)
    has_open = exists().where(records.c.job_id == jobs.c.id, records.c.state.in_(OPEN))
    last_closed = select(func.max(attempts.c.closed_at)).where(attempts.c.job_id == jobs.c.id)
    facts = [
        (has_open | own_writes.where(writes.c.changes > writes.c.written)).label("has_work"),
        own_writes.where(writes.c.trouble.is_not(None)).label("has_trouble"),
        last_closed.scalar_subquery().label("last_batch_at"),
        now().label("clock"),
    ]
    return db.execute(select(jobs, *facts).where(among(db, jobs.c.id, job_ids))).all()


def _by_job(rows: Iterable[AnyRow]) -> dict[int, list[AnyRow]]:
    found = collections.defaultdict(list)
    for row in rows:
        found[row.job_id].append(row)
    return found
