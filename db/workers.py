"""Workers' signs of life, and the faults that keep one from a job."""

from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import Connection, delete, select, update

from .rows import FaultRow, WorkerRow
from .schema import faults, workers
from .sql import now, storable_message, upsert

_FAULT_REST_SECONDS = 5
FAULT_ROWS = (
    select(faults, workers.c.name, (now() - faults.c.at).label("age"))
    .join(workers, workers.c.id == faults.c.worker_id)
    .order_by(faults.c.at.desc())
)
_WORKER_ROWS = select(workers, (now() - workers.c.seen_at).label("silent_seconds"))


def check_in(db: Connection, worker_id: str, lease: float, **fields: Any) -> None:
    values = {**fields, "seen_at": now(), "lease_until": now() + lease}
    row = upsert(db, workers).values(id=worker_id, **values)
    db.execute(row.on_conflict_do_update(index_elements=["id"], set_=values))


def check_out(db: Connection, worker_id: str) -> None:
    db.execute(update(workers).filter_by(id=worker_id).values(lease_until=0))


def get(db: Connection, worker_id: str) -> WorkerRow | None:
    return WorkerRow.fetch_first(db, _WORKER_ROWS.filter_by(id=worker_id))


def with_lease(db: Connection, or_ids: Collection[str] = ()) -> Sequence[WorkerRow]:
    query = _WORKER_ROWS.where((workers.c.lease_until > now()) | workers.c.id.in_(or_ids))
    return WorkerRow.fetch_all(db, query.order_by(workers.c.name))


def report_fault(db: Connection, job_id: int, worker_id: str, message: str) -> None:
    values = {"message": storable_message(message), "at": now()}
    row = upsert(db, faults).values(job_id=job_id, worker_id=worker_id, **values)
    db.execute(row.on_conflict_do_update(index_elements=["job_id", "worker_id"], set_=values))


def fault_of(db: Connection, job_id: int, worker_id: str) -> FaultRow | None:
    own = (faults.c.job_id == job_id, faults.c.worker_id == worker_id)
    return FaultRow.fetch_first(db, FAULT_ROWS.where(*own))


def is_recent(fault: FaultRow) -> bool:
    """Whether its worker should leave the job alone for now, so as not to fail in a tight loop."""
    return fault.age < _FAULT_REST_SECONDS


def clear_fault(db: Connection, job_id: int, worker_id: str) -> None:
    db.execute(delete(faults).filter_by(job_id=job_id, worker_id=worker_id))


def faults_of(db: Connection, job_id: int) -> Sequence[FaultRow]:
    return FaultRow.fetch_all(db, FAULT_ROWS.where(faults.c.job_id == job_id))
