"""Scans in progress, and the sources that they read."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, delete, select, update

from .schema import roots, scans, sources
from .sql import AnyRow, among, now, storable, upsert


def hold(db: Connection, token: str, lease: float, **fields: Any) -> None:
    """Begin a scan, or renew its lease."""
    until = {"lease_until": now() + lease}
    row = upsert(db, scans).values(token=token, **until, **fields)
    db.execute(row.on_conflict_do_update(index_elements=["token"], set_=until))


def break_off(db: Connection, token: str, error: str) -> None:
    db.execute(update(scans).filter_by(token=token).values(error=storable(error)))


def seal(db: Connection, tokens: Collection[str]) -> None:
    db.execute(delete(scans).where(among(db, scans.c.token, tokens)))


def unsealed(db: Connection, job_id: int) -> Sequence[AnyRow]:
    lapsed = (scans.c.lease_until < now()).label("lapsed")
    return db.execute(select(scans, lapsed).where(scans.c.job_id == job_id)).all()


def root_ids(db: Connection) -> dict[str, int]:
    return {row.location: row.id for row in db.execute(select(roots))}


def sources_of(db: Connection, job_id: int) -> Sequence[AnyRow]:
    query = select(sources, roots.c.location).join(roots, roots.c.id == sources.c.root_id)
    return db.execute(query.where(sources.c.job_id == job_id)).all()


def open_source(
    db: Connection, job_id: int, name: str, location: str, sharded: bool, token: str
) -> AnyRow:
    """Register a source that is about to be read. Until it is closed, it counts as changed."""
    db.execute(upsert(db, roots).values(location=location).on_conflict_do_nothing())
    root_id = db.scalar(select(roots.c.id).filter_by(location=location))
    values = {"root_id": root_id, "sharded": sharded, "digest": None, "stamp": token}
    row = upsert(db, sources).values(job_id=job_id, name=name, **values)
    row = row.on_conflict_do_update(index_elements=["job_id", "name"], set_=values)
    return db.execute(row.returning(sources)).one()


def close_sources(db: Connection, token: str, found: Mapping[int, Mapping[str, Any]]) -> None:
    """A source keeps its digest only if no other scan or job has touched it since it was opened."""
    for source_id, values in found.items():
        change = update(sources).filter_by(id=source_id)
        if not db.execute(change.filter_by(stamp=token).values(dict(values))).rowcount:
            db.execute(change.values(stamp=None, digest=None, skipped=values["skipped"]))
