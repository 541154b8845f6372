"""SQL tables. Each follows a folder of shards, and is written at the end of a job."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, delete, exists, select, update

from . import writes
from .schema import OPEN, jobs, links, records, scans, sources, sql_tables, sql_writes
from .scope import Scope
from .sql import upsert

_IS_OWED = sql_writes.c.changes > sql_writes.c.written


class SqlWrite(NamedTuple):
    address: str
    may_adopt: bool
    changes: int
    written: int
    notes: dict[str, int] | None
    """What the last write did, for the summary."""


def folder_of(db: Connection, label: str) -> str | None:
    return db.scalar(select(sql_tables.c.folder).filter_by(label=label))


def set_folder(db: Connection, label: str, address: str, folder: str) -> None:
    """The jobs of an earlier folder no longer write the table."""
    if (before := folder_of(db, label)) not in (None, folder):
        theirs = select(jobs.c.id).filter_by(output=before)
        db.execute(delete(sql_writes).where(sql_writes.c.job_id.in_(theirs)))
    values = {"address": address, "folder": folder}
    row = upsert(db, sql_tables).values(label=label, **values)
    db.execute(row.on_conflict_do_update(index_elements=["label"], set_=values))


def register(db: Connection, job_id: int, folder: str | None, *, may_adopt: bool) -> None:
    """Each command owes the table that follows its output a look, if there is such a table."""
    if address := db.scalar(select(sql_tables.c.address).filter_by(folder=folder)):
        values = {"address": address, "may_adopt": may_adopt, "notes": None}
        row = upsert(db, sql_writes).values(job_id=job_id, **values)
        db.execute(row.on_conflict_do_update(index_elements=["job_id"], set_=values))
        request(db, job_id)


def request(db: Connection, job_id: int) -> None:
    change = update(sql_writes).filter_by(job_id=job_id)
    db.execute(change.values(changes=sql_writes.c.changes + 1))


def of_job(db: Connection, job_id: int) -> SqlWrite | None:
    found = db.execute(select(*sql_writes.c[SqlWrite._fields]).filter_by(job_id=job_id)).first()
    return SqlWrite._make(found) if found else None


def is_owed_by(job_id: Any) -> Any:
    return exists().where(sql_writes.c.job_id == job_id, _IS_OWED)


_IS_FREE = select(is_owed_by(bindparam("job")).where(sql_writes.c.writer.is_(None)))


def is_due(db: Connection, job_id: int, scope: Scope) -> bool:
    return bool(db.scalar(_IS_FREE, {"job": job_id})) and are_shards_final(db, job_id, scope)


def are_shards_final(db: Connection, job_id: int, scope: Scope) -> bool:
    """Work moves from scans to records to writes, so they are asked in that order."""
    is_later_step = exists().where(links.c.job_id == job_id)
    is_awaited = writes.is_scan_live() | is_later_step
    is_open = [records.c.job_id == job_id, records.c.state.in_(OPEN), *scope.conditions(db)]
    return not (
        db.scalar(select(exists().where(scans.c.job_id == job_id, is_awaited)))
        or db.scalar(select(exists().where(*is_open)))
        or writes.any_owed(db, job_id, scope)
    )


def acquire(db: Connection, job_id: int, token: str, scope: Scope) -> int | None:
    """Gives the id of the folder that the table follows, if the write is now this attempt's."""
    if not is_due(db, job_id, scope):
        return None
    root_id = db.scalar(select(sources.c.root_id).filter_by(job_id=job_id).limit(1))
    change = update(sql_writes).filter_by(job_id=job_id, writer=None)
    if root_id is None:  # Its scan broke off before it had listed anything.
        db.execute(change.values(written=sql_writes.c.changes))
        return None
    return root_id if db.execute(change.values(writer=token)).rowcount else None


def is_held_by(db: Connection, token: str) -> bool:
    return bool(db.scalar(select(exists().where(sql_writes.c.writer == token))))


def finish(db: Connection, token: str, changes: int, notes: Mapping[str, int]) -> None:
    change = update(sql_writes).filter_by(writer=token)
    db.execute(change.values(written=changes, may_adopt=False, notes=notes))


def release(db: Connection, job_id: int, token: str) -> None:
    db.execute(update(sql_writes).filter_by(job_id=job_id, writer=token).values(writer=None))
