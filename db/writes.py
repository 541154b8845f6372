"""What each job owes each shard, and the lock that gives a shard one writer at a time."""

import contextlib
import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, delete, exists, func, or_, select, true, update

from . import packs, runs
from . import shards as shard_rows
from .records import revoke_attempts
from .rows import TroubledWriteRow, WriteProgressRow, WriteRow
from .schema import (
    COUNTED,
    OPEN,
    State,
    Trouble,
    attempts,
    records,
    scans,
    shards,
    writes,
)
from .scope import WHOLE, Scope
from .sql import among, now, storable_message, upsert

_MAX_TRIES = 3
_BACK_OFF_SECONDS = 0.5
_IS_OWED = writes.c.changes > writes.c.written
_IS_WHOLE_TABLE = shards.c["keys"].is_(None)


class WrittenTypes(NamedTuple):
    """The types of the columns that a task has made in a shard."""

    recipe: str
    own: str
    written: str
    beside: Collection[str]
    """The `own` types of the other shards, as the writer found them."""


@dataclass
class Written:
    """What came of an attempt's write of a shard."""

    write: WriteRow
    edition: str | None = None
    """The attempt that made the file that lies there now."""
    checksum: str | None = None
    signature: str | None = None
    types: WrittenTypes | None = None
    emptied_under: str | None = None
    """The job's recipe, if the shard has lost its last row."""
    trouble: Trouble | None = None
    message: str | None = None
    error: str | None = None
    """Set if the write raised. It is tried again."""
    lost: dict[int, list[int]] = field(default_factory=dict)
    """Records whose results are nowhere to be found. They are computed again first."""
    left_runs: list[int] = field(default_factory=list)
    """The gone records that the file now leaves out."""
    is_settled: bool = False
    """Whether the file, or its absence, is now what the job wants."""


def _described(job_id: int) -> Any:
    own = [column for column in writes.c if column.name != "shard_id"]
    query = shard_rows.described().add_columns(*own).join(writes, writes.c.shard_id == shards.c.id)
    return query.where(writes.c.job_id == job_id)


def of_job(db: Connection, job_id: int) -> Sequence[WriteProgressRow]:
    has_done = _has_run(records.c.state == State.DONE).label("has_done")
    query = _described(job_id).add_columns(has_done)
    return WriteProgressRow.fetch_all(db, query.order_by(shards.c.id))


def in_trouble(db: Connection, job_id: int) -> Sequence[TroubledWriteRow]:
    query = _described(job_id).where(writes.c.trouble.is_not(None))
    return TroubledWriteRow.fetch_all(db, query.order_by(shards.c.id))


def register(
    db: Connection, job_id: int, checksums: Mapping[int, str | None], **values: Any
) -> None:
    """Note that a job has records in some shards, and how it first found their files."""
    if checksums:
        row = upsert(db, writes)
        row = row.on_conflict_do_update(index_elements=["job_id", "shard_id"], set_=values)
        common = {"job_id": job_id, **values}
        db.execute(row, [common | {"shard_id": k, "checksum": v} for k, v in checksums.items()])


def drop(db: Connection, job_id: int, shard_ids: Collection[int]) -> None:
    """Delete a job's writes of those shards in which it has no records left."""
    change = delete(writes).filter_by(job_id=job_id).where(among(db, writes.c.shard_id, shard_ids))
    db.execute(change.where(~_has_run()))


def drop_all(db: Connection, job_id: int) -> None:
    """The job then computes its results, and publishes no table."""
    db.execute(delete(writes).filter_by(job_id=job_id))


def request(db: Connection, job_id: int, shard_ids: Collection[int], **values: Any) -> None:
    if shard_ids:
        change = update(writes).filter_by(job_id=job_id)
        change = change.where(among(db, writes.c.shard_id, shard_ids))
        db.execute(change.values(changes=writes.c.changes + 1, tries=0, **values))


def revoke_writers(db: Connection, job_id: int, shard_ids: Collection[int]) -> None:
    """Revoke the job's attempts that are writing these shards, whose records are to change."""
    query = select(attempts.c.token).join(shards, shards.c.writer == attempts.c.token)
    query = query.where(among(db, shards.c.id, shard_ids), attempts.c.job_id == job_id)
    revoke_attempts(db, set(db.scalars(query)))


def any_owed(db: Connection, job_id: int, scope: Scope) -> bool:
    query = select(writes.c.shard_id).filter_by(job_id=job_id).where(_IS_OWED)
    if not scope.is_whole:  # A table that another invocation is scanning is that one's to write.
        query = query.join(shards, shards.c.id == writes.c.shard_id)
        query = query.where(_concerns(db, scope), ~(_IS_WHOLE_TABLE & _awaits_scan()))
    return bool(db.scalar(select(query.exists())))


def owes_shards(db: Connection, job_id: int, scope: Scope) -> bool:
    """As `any_owed`, but a table that is one file does not count."""
    query = select(writes.c.shard_id).filter_by(job_id=job_id).where(_IS_OWED, _concerns(db, scope))
    query = query.join(shards, shards.c.id == writes.c.shard_id).where(~_IS_WHOLE_TABLE)
    return bool(db.scalar(select(query.exists())))


def is_last(db: Connection, job_id: int, token: str) -> bool:
    """Whether the job has no records left, and no other write, beside those of this attempt."""
    is_open = (records.c.job_id == job_id, records.c.state.in_(OPEN))
    computing = exists().where(*is_open, func.coalesce(records.c.attempt, "") != token)
    owed = select(writes.c.shard_id).join(shards, shards.c.id == writes.c.shard_id)
    owed = owed.where(writes.c.job_id == job_id, _IS_OWED, shards.c.writer.is_(None))
    return not db.scalar(select(computing | owed.exists()))


def due(db: Connection, job_id: int, scope: Scope, limit: int) -> Sequence[int]:
    """The shards that wait for a write of their own, since their records are finished."""
    query = _due_in_whole_job() if scope.is_whole else _due(db, scope)
    return db.scalars(query, {"job": job_id, "most": limit}).all()


@functools.cache
def _due_in_whole_job() -> Any:
    return _due(None, WHOLE)


def _due(db: Any, scope: Scope) -> Any:
    query = _ready(db, bindparam("job"), scope, None).where(_IS_OWED)
    return query.where(func.coalesce(writes.c.not_before, 0) <= now()).limit(bindparam("most"))


def completed_by(
    db: Connection, job_id: int, token: str, shard_ids: Collection[int], scope: Scope
) -> Sequence[int]:
    """The shards, among these, whose last open records the attempt holds."""
    query = _ready(db, job_id, scope, token).where(among(db, writes.c.shard_id, shard_ids))
    return db.scalars(query).all()


def _ready(db: Connection, job_id: Any, scope: Scope, token: str | None) -> Any:
    is_open = [records.c.state.in_(OPEN), *scope.conditions(db)]
    elsewhere = func.coalesce(records.c.attempt, "") != token if token else True
    query = select(writes.c.shard_id).join(shards, shards.c.id == writes.c.shard_id)
    return query.where(
        writes.c.job_id == job_id,
        or_(shards.c.writer.is_(None), shards.c.writer == (token or "")),
        ~_has_run(*is_open, elsewhere),
        ~_awaits_scan(),
        _concerns(db, scope),
    )


def _awaits_scan() -> Any:
    """Whether a write must wait for its scan.

    A single table also waits for a scan that has broken off, since its records are then part old
    and part new. A shard does not, since its rows are independent.
    """
    return exists().where(scans.c.token == writes.c.scan, is_scan_live() | _IS_WHOLE_TABLE)


def is_scan_live() -> Any:
    return scans.c.error.is_(None) & (scans.c.lease_until > now())


def _concerns(db: Connection, scope: Scope) -> Any:
    if scope.is_whole:
        return true()
    is_counted = records.c.state.in_(COUNTED)
    return _has_run(is_counted, *scope.conditions(db)) | ~_has_run(is_counted)


def _has_run(*conditions: Any) -> Any:
    own = (records.c.shard_id == writes.c.shard_id, records.c.job_id == writes.c.job_id)
    return exists().where(*own, *conditions)


def acquire(db: Connection, job_id: int, token: str, shard_ids: Collection[int]) -> list[WriteRow]:
    """Lock the shards that no other attempt is writing. Gives all that this attempt holds."""
    if not shard_ids:
        return []
    is_free = or_(shards.c.writer.is_(None), shards.c.writer == token)
    db.execute(
        update(shards).where(among(db, shards.c.id, shard_ids), is_free).values(writer=token)
    )
    return held_by(db, job_id, token)


def held_by(db: Connection, job_id: int, token: str) -> list[WriteRow]:
    return list(WriteRow.fetch_all(db, _described(job_id).where(shards.c.writer == token)))


def release(db: Connection, token: str) -> None:
    db.execute(update(shards).filter_by(writer=token).values(writer=None))


def finish(db: Connection, written: Written) -> None:
    write = written.write
    if written.lost:
        runs.reopen(db, written.lost)
    if written.error:
        charge(db, write, written.error)
    values: dict[str, Any] = {}
    if written.is_settled:
        packs.settle_edition(db, write.id, written.edition)
        shard_rows.set_signature(db, write.id, written.signature)
        runs.note_left(db, written.left_runs)
        values |= {"checksum": written.checksum}
        if write.must_rewrite or write.may_overwrite:  # A scan may since have asked for more.
            change = _change(write).filter_by(changes=write.changes)
            db.execute(change.values(must_rewrite=False, may_overwrite=False))
    if written.is_settled or written.trouble:
        message = written.message and storable_message(written.message)
        values |= {"written": write.changes, "trouble": written.trouble, "message": message}
        db.execute(_change(write).values(values))
    if written.is_settled and written.types:
        _align_types(db, write, written.types)
    elif written.is_settled and written.emptied_under:
        _narrow_types(db, write, written.emptied_under)


def _align_types(db: Connection, write: WriteRow, types: WrittenTypes) -> None:
    """Request a new write of each shard whose column types are too narrow for the other shards."""
    from ..storage.formats.column_types import TypeClash, common_types, pack_types

    shard_rows.lock_table(db, write.root_id, write.table_name)
    others = {shard.id: shard for shard in shard_rows.types_in(db, write.table_id, types.recipe)}
    before, beside = others.pop(write.id, None), {shard.own_types for shard in others.values()}
    shard_rows.set_types(db, write.id, types.own, types.written)
    try:
        wanted = pack_types(common_types({types.own, *beside}))
    # When the other shards are written again, they report the clash, or --as-text mends it.
    except TypeClash:
        wanted = types.written
    unfit = [write.id] if wanted != types.written and beside != set(types.beside) else []
    if before is None or before.own_types != types.own:
        unfit += [shard.id for shard in others.values() if shard.written_types != wanted]
    _request_rewrites(db, write, unfit)


def _narrow_types(db: Connection, write: WriteRow, recipe: str) -> None:
    """A shard has gone, so the others may have types that only it needed."""
    from ..storage.formats.column_types import TypeClash, common_types, pack_types

    shard_rows.lock_table(db, write.root_id, write.table_name)
    shard_rows.forget_types(db, [write.id])
    others = shard_rows.types_in(db, write.table_id, recipe)
    with contextlib.suppress(TypeClash):
        wanted = pack_types(common_types({shard.own_types for shard in others}))
        _request_rewrites(db, write, [s.id for s in others if s.written_types != wanted])


def _request_rewrites(db: Connection, write: WriteRow, shard_ids: Collection[int]) -> None:
    register(db, write.job_id, dict.fromkeys(shard_ids), schema=write.schema)
    request(db, write.job_id, shard_ids, must_rewrite=True)


def charge(db: Connection, write: WriteRow, error: str) -> None:
    """Count a try against a write. After the last, it has failed."""
    values = {"tries": write.tries + 1, "not_before": now() + _BACK_OFF_SECONDS}
    if write.tries + 1 >= _MAX_TRIES:
        values |= {
            "written": write.changes,
            "trouble": Trouble.FAILED,
            "message": storable_message(error),
        }
    db.execute(_change(write).values(values))


def _change(write: WriteRow) -> Any:
    return update(writes).filter_by(job_id=write.job_id, shard_id=write.id)
