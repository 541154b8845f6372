"""Gathered files: their members, and the finished parts that wait in the ledger."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, delete, exists, or_, select, update

from ..storage.digests import digest_value
from .records import RecordRow
from .schema import GATHER_BAND, OPEN, State, parts, records, scans, sources
from .sql import among, insert_rows


class PartRow(NamedTuple):
    whole: str
    slot: str
    digest: str
    content: bytes


def whole_of(location: str, path: str, recipe: str) -> str:
    """Names the parts of a gathered file. Jobs with one recipe share them."""
    return digest_value([location, path, recipe])


def store(db: Connection, rows: Sequence[PartRow]) -> None:
    for whole in sorted({row.whole for row in rows}):
        # Two attempts may bring a part for the same repeated line.
        _lock_whole(db, whole)
        distinct = {row.slot: row for row in rows if row.whole == whole}
        db.execute(delete(parts).filter_by(whole=whole).where(among(db, parts.c.slot, distinct)))
        insert_rows(db, parts, PartRow._fields, distinct.values())


def _lock_whole(db: Connection, whole: str) -> None:
    if db.dialect.name == "postgresql":
        db.exec_driver_sql("SELECT pg_advisory_xact_lock(hashtext(%s))", (whole,))


def digests(db: Connection, whole: str, slots: Collection[str]) -> dict[str, bool]:
    """The digest of each finished part, and whether a published shard holds it."""
    query = select(parts.c.digest, parts.c.content.is_(None)).filter_by(whole=whole)
    return dict(db.execute(query.where(among(db, parts.c.slot, slots))).all())


def contents(db: Connection, whole: str, slots: Collection[str]) -> dict[str, bytes | None]:
    """Parts by digest."""
    query = select(parts.c.digest, parts.c.content).filter_by(whole=whole)
    return dict(db.execute(query.where(among(db, parts.c.slot, slots))).all())


def absorb(db: Connection, whole: str, absorbed: Collection[str]) -> None:
    """Drop the ledger's copy of parts that a published shard holds."""
    change = update(parts).filter_by(whole=whole).where(among(db, parts.c.digest, absorbed))
    db.execute(change.values(content=None))


def lose_absorbed(db: Connection, whole: str, slots: Collection[str] | None = None) -> None:
    change = delete(parts).filter_by(whole=whole, content=None)
    db.execute(change if slots is None else change.where(among(db, parts.c.slot, slots)))


def member_ids(db: Connection, job_id: int, path: str) -> Sequence[int]:
    query = select(records.c.id).filter_by(job_id=job_id, gathered_into=path)
    order = (records.c.source_id, records.c.position)
    return db.scalars(query.where(records.c.state != State.GONE).order_by(*order)).all()


def members(db: Connection, ids: Sequence[int]) -> list[RecordRow]:
    query = select(*records.c["id", "key", "digest", "state"]).where(among(db, records.c.id, ids))
    found = {row.id: row for row in db.execute(query)}
    return [found[id_] for id_ in ids if id_ in found]


def has_member(db: Connection, job_id: int, path: str, state: State) -> bool:
    query = select(records.c.id).filter_by(job_id=job_id, gathered_into=path, state=state)
    return db.scalar(query.limit(1)) is not None


def ready(db: Connection, job_id: int) -> Sequence[int]:
    """The held files whose members are finished. Until its scan is sealed, only a shard's are."""
    return db.scalars(select(records.c.id).where(*_is_ready(job_id))).all()


def release_ready(db: Connection, job_id: int) -> None:
    # The lock first: a scan that reopens a member holds its file in the same transaction.
    held = select(records.c.id).where(*_is_ready(job_id)).with_for_update(of=records)
    ids = db.scalars(held).all()
    change = update(records).where(among(db, records.c.id, ids), *_is_ready(job_id))
    db.execute(change.values(state=State.PENDING))


def _is_ready(job_id: int) -> tuple:
    member = records.alias("member")
    has_open_member = exists().where(
        member.c.job_id == job_id,
        member.c.gathered_into == records.c.outputs,
        or_(*(member.c.state == state for state in OPEN)),
    )
    is_shard = exists().where(sources.c.id == records.c.source_id, sources.c.sharded)
    return (
        records.c.job_id == job_id,
        records.c.state == State.HELD,
        records.c.band == GATHER_BAND,
        or_(is_shard, ~exists().where(scans.c.job_id == job_id)),
        ~has_open_member,
    )
