"""Which jobs follow which, and the scan that a later step owes for as long as it is behind.

That scan is a row of `scans` with a token of its own form. Any worker of the job may hold it, and
its `selection` then names the holder.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, bindparam, delete, insert, select, update

from . import jobs as job_rows
from . import records
from .rows import ScanRow
from .scans import SCAN_ROWS
from .schema import jobs, links, scans, sections
from .sql import now, upsert

_UNHELD = {"process": "", "selection": "", "lease_until": 0}
_BEFORE = select(links.c.upstream_id).filter_by(job_id=bindparam("job")).order_by(links.c.place)
_SCAN = SCAN_ROWS.filter_by(token=bindparam("token"))


class LeaseLost(Exception):
    """Another process now scans for the job, or the job was submitted anew."""


def token_of(job_id: int) -> str:
    return f"follow-{job_id}"


def link(
    db: Connection, job_id: int, upstream_ids: Sequence[int], settings: Mapping[str, Any]
) -> None:
    db.execute(delete(links).filter_by(job_id=job_id))
    rows = [{"place": place, "upstream_id": id_} for place, id_ in enumerate(upstream_ids)]
    db.execute(insert(links).values(job_id=job_id), rows)
    set_settings(db, job_id, settings)
    request_scan(db, job_id)
    # What an earlier command has left undone may have moved or gone since. The scan will tell.
    records.hold(db, job_id)


def set_settings(db: Connection, job_id: int, settings: Mapping[str, Any]) -> None:
    db.execute(update(jobs).filter_by(id=job_id).values(follow=settings))


def before(db: Connection, job_id: int) -> Sequence[int]:
    return db.scalars(_BEFORE, {"job": job_id}).all()


def after(db: Connection, job_id: int) -> Sequence[int]:
    return db.scalars(select(links.c.job_id).filter_by(upstream_id=job_id).distinct()).all()


def chain_of(db: Connection, *job_ids: int) -> dict[int, Sequence[int]]:
    """These jobs and all upstream of them, earlier steps first, each with its direct inputs."""
    found: dict[int, Sequence[int]] = {}

    def visit(job_id: int) -> None:
        if job_id not in found:
            upstream_ids = before(db, job_id)
            for upstream_id in upstream_ids:
                visit(upstream_id)
            found[job_id] = upstream_ids

    for job_id in job_ids:
        visit(job_id)
    return found


def descendants(db: Connection, job_id: int) -> list[int]:
    """The jobs downstream of this one, except those whose output a newer job has taken over."""
    found = []
    for id_ in after(db, job_id):
        job = job_rows.get(db, id_)
        if job and job_rows.newest_first(db, 1, target=job.target)[0].id == id_:
            found += [id_, *descendants(db, id_)]
    return list(dict.fromkeys(found))


def request_scan(db: Connection, job_id: int) -> None:
    """Have a later step scan its input anew. A scan that is under way loses its lease."""
    values = {**_UNHELD, "error": None}
    row = upsert(db, scans).values(token=token_of(job_id), job_id=job_id, **values)
    db.execute(row.on_conflict_do_update(index_elements=["token"], set_=values))
    db.execute(update(sections).filter_by(job_id=job_id).values(submission=None))


def request_later_scans(db: Connection, job_id: int) -> None:
    """Some of a job's records are to be computed again, so what was derived from them is old."""
    for id_ in descendants(db, job_id):
        request_scan(db, id_)


def owed_scan(db: Connection, job_id: int) -> ScanRow | None:
    return ScanRow.fetch_first(db, _SCAN, token=token_of(job_id))


def acquire(db: Connection, scan: ScanRow, holder: str, process: str, lease: float) -> bool:
    """Take the scan's lease. False if another process has taken it since `scan` was read."""
    change = update(scans).filter_by(token=scan.token, selection=scan.selection, error=None)
    values = {"selection": holder, "process": process, "lease_until": now() + lease}
    return bool(db.execute(change.values(values)).rowcount)


def renew(db: Connection, job_id: int, holder: str, lease: float) -> None:
    """Extend the holder's lease, or raise LeaseLost. The row stays locked until the commit."""
    change = update(scans).filter_by(token=token_of(job_id), selection=holder, error=None)
    if not db.execute(change.values(lease_until=now() + lease)).rowcount:
        raise LeaseLost


def release(db: Connection, job_id: int, holder: str) -> None:
    db.execute(update(scans).filter_by(token=token_of(job_id), selection=holder).values(_UNHELD))
