"""Workers' signs of life, and the faults that keep one from a job."""

from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import Connection, delete, select, update

from .schema import faults, workers
from .sql import AnyRow, now, storable_message, upsert

WorkerRow = AnyRow


def check_in(db: Connection, worker_id: str, lease: float, **fields: Any) -> None:
    values = {**fields, "seen_at": now(), "lease_until": now() + lease}
    row = upsert(db, workers).values(id=worker_id, **values)
    db.execute(row.on_conflict_do_update(index_elements=["id"], set_=values))


def check_out(db: Connection, worker_id: str) -> None:
    db.execute(update(workers).filter_by(id=worker_id).values(lease_until=0))


def get(db: Connection, worker_id: str) -> WorkerRow | None:
    return db.execute(select(workers).filter_by(id=worker_id)).first()


def with_lease(db: Connection, or_ids: Collection[str] = ()) -> Sequence[WorkerRow]:
    query = select(workers, (now() - workers.c.seen_at).label("silent_seconds"))
    query = query.where((workers.c.lease_until > now()) | workers.c.id.in_(or_ids))
    return db.execute(query.order_by(workers.c.name)).all()


def report_fault(db: Connection, job_id: int, worker_id: str, message: str) -> None:
    values = {"message": storable_message(message), "at": now()}
    row = upsert(db, faults).values(job_id=job_id, worker_id=worker_id, **values)
    db.execute(row.on_conflict_do_update(index_elements=["job_id", "worker_id"], set_=values))


def clear_fault(db: Connection, job_id: int, worker_id: str) -> None:
    db.execute(delete(faults).filter_by(job_id=job_id, worker_id=worker_id))


def faults_of(db: Connection, job_id: int) -> Sequence[WorkerRow]:
    query = select(faults, workers.c.name, (now() - faults.c.at).label("age"))
    query = query.join(workers, workers.c.id == faults.c.worker_id)
    return db.execute(query.where(faults.c.job_id == job_id).order_by(faults.c.at.desc())).all()
