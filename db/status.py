"""The queries behind `status`. Their number does not grow with the number of jobs."""

import collections
import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeVar

from sqlalchemy import Connection, Select, exists, func, select

from .rows import FaultRow, JobStatusRow, ScanRow
from .scans import SCAN_ROWS
from .schema import (
    OPEN,
    attempts,
    faults,
    jobs,
    packs,
    records,
    scans,
    shards,
    sources,
    sql_writes,
    stored_files,
    writes,
)
from .sql import among, now
from .sql_writes import is_owed_by
from .workers import FAULT_ROWS

_Row = TypeVar("_Row", ScanRow, FaultRow)


def scans_by_job(db: Connection, job_ids: Collection[int]) -> dict[int, list[ScanRow]]:
    return _by_job(ScanRow.fetch_all(db, SCAN_ROWS.where(among(db, scans.c.job_id, job_ids))))


def faults_by_job(db: Connection, job_ids: Collection[int]) -> dict[int, list[FaultRow]]:
    return _by_job(FaultRow.fetch_all(db, FAULT_ROWS.where(among(db, faults.c.job_id, job_ids))))


def jobs_with_status(db: Connection, job_ids: Collection[int]) -> Sequence[JobStatusRow]:
    """One statement, so that a job's counters and its open work are of the same moment."""
    return JobStatusRow.fetch_all(db, _with_status().where(among(db, jobs.c.id, job_ids)))


@functools.cache
def _with_status() -> Select[Any]:
    own_writes = exists().where(writes.c.job_id == jobs.c.id)
    has_open = exists().where(records.c.job_id == jobs.c.id, records.c.state.in_(OPEN))
    last_closed = select(func.max(attempts.c.closed_at)).where(attempts.c.job_id == jobs.c.id)
    owes = own_writes.where(writes.c.changes > writes.c.written) | is_owed_by(jobs.c.id)
    sql_table = select(sql_writes.c.address).where(sql_writes.c.job_id == jobs.c.id)
    facts = [
        (has_open | owes).label("has_work"),
        sql_table.scalar_subquery().label("sql_table"),
        own_writes.where(writes.c.trouble.is_not(None)).label("has_trouble"),
        last_closed.scalar_subquery().label("last_batch_at"),
        now().label("clock"),
    ]
    return select(jobs, *facts)


def _by_job(rows: Iterable[_Row]) -> dict[int, list[_Row]]:
    found = collections.defaultdict(list)
    for row in rows:
        found[row.job_id].append(row)
    return found


def store_bytes(db: Connection, job_ids: Collection[int]) -> dict[int, int]:
    """The size of the store of each job's output."""
    found = collections.Counter(dict.fromkeys(job_ids, 0))
    in_packs = select(shards.c.table_id, func.sum(packs.c.size))
    in_packs = in_packs.join_from(shards, packs, packs.c.shard_id == shards.c.id)
    in_files = select(stored_files.c.root_id, func.sum(stored_files.c.size))
    for query, place in [(in_packs, sources.c.table_id), (in_files, sources.c.root_id)]:
        users = select(sources.c.job_id, place).where(among(db, sources.c.job_id, job_ids))
        pairs = db.execute(users.distinct()).all()
        column = query.selected_columns[0]
        wanted = among(db, column, {id_ for _, id_ in pairs if id_})
        sizes = dict(db.execute(query.where(wanted).group_by(column)).all())
        for job_id, id_ in pairs:
            found[job_id] += int(sizes.get(id_, 0))
    return found
