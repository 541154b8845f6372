"""Workers' signs of life, and the faults that keep one from a job."""

from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import Connection, bindparam, delete, select, update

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
_WITH_LEASE = _WORKER_ROWS.order_by(workers.c.name).where(
    (workers.c.lease_until > now()) | workers.c.id.in_(bindparam("ids", expanding=True))
)
_FAULT = FAULT_ROWS.where(
    faults.c.job_id == bindparam("job"), faults.c.worker_id == bindparam("worker")
)


def check_in(db: Connection, worker_id: str, lease: float, **fields: Any) -> None:
    values = {**fields, "seen_at": now(), "lease_until": now() + lease}
    row = upsert(db, workers).values(id=worker_id, **values)
    db.execute(row.on_conflict_do_update(index_elements=["id"], set_=values))


def check_out(db: Connection, worker_id: str) -> None:
    db.execute(update(workers).filter_by(id=worker_id).values(lease_until=0))


def get(db: Connection, worker_id: str) -> WorkerRow | None:
    return WorkerRow.fetch_first(db, _WORKER_ROWS.filter_by(id=worker_id))


def with_lease(db: Connection, or_ids: Collection[str] = ()) -> Sequence[WorkerRow]:
    return WorkerRow.fetch_all(db, _WITH_LEASE, ids=list(or_ids))


def report_fault(db: Connection, job_id: int, worker_id: str, message: str) -> None:
    values = {"message": storable_message(message), "at": now()}
    row = upsert(db, faults).values(job_id=job_id, worker_id=worker_id, **values)
    db.execute(row.on_conflict_do_update(index_elements=["job_id", "worker_id"], set_=values))


def fault_of(db: Connection, job_id: int, worker_id: str) -> FaultRow | None:
    return FaultRow.fetch_first(db, _FAULT, job=job_id, worker=worker_id)


def is_recent(fault: FaultRow) -> bool:
    """Whether its worker should leave the job alone for now, so as not to fail in a tight loop."""
    return fault.age < _FAULT_REST_SECONDS


def clear_fault(db: Connection, job_id: int, worker_id: str) -> None:
    db.execute(delete(faults).filter_by(job_id=job_id, worker_id=worker_id))


def faults_of(db: Connection, job_id: int) -> Sequence[FaultRow]:
    return FaultRow.fetch_all(db, FAULT_ROWS.where(faults.c.job_id == job_id))
