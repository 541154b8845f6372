"""Scans in progress, and the sources that they read."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, bindparam, delete, select, update

from .rows import NumberingRow, ScanRow, SourceRow
from .schema import numberings, roots, scans, sources
from .sql import among, now, storable_message, upsert

SCAN_ROWS = select(scans, (scans.c.lease_until < now()).label("lapsed"))
_OF_JOB = SCAN_ROWS.filter_by(job_id=bindparam("job"))
_SOURCES_OF_JOB = (
    select(sources, roots.c.location)
    .join(roots, roots.c.id == sources.c.root_id)
    .where(sources.c.job_id == bindparam("job"))
)


def renew(db: Connection, token: str, lease: float, **fields: Any) -> None:
    """Begin a scan, or renew its lease."""
    until = {"lease_until": now() + lease}
    row = upsert(db, scans).values(token=token, **until, **fields)
    db.execute(row.on_conflict_do_update(index_elements=["token"], set_=until))


def break_off(db: Connection, token: str, error: str) -> None:
    db.execute(update(scans).filter_by(token=token).values(error=storable_message(error)))


def seal(db: Connection, tokens: Collection[str]) -> None:
    db.execute(delete(scans).where(among(db, scans.c.token, tokens)))


def unsealed(db: Connection, job_id: int) -> Sequence[ScanRow]:
    return ScanRow.fetch_all(db, _OF_JOB, job=job_id)


def root_ids(db: Connection) -> dict[str, int]:
    return {row.location: row.id for row in db.execute(select(roots))}


def store_of(db: Connection, root_id: int) -> str | None:
    return db.scalar(select(roots.c.store).filter_by(id=root_id))


def set_store(db: Connection, root_id: int, store: str) -> None:
    db.execute(update(roots).filter_by(id=root_id).values(store=store))


def distrust_sources(db: Connection, job_id: int) -> None:
    """Have the job's next scan read all of its input."""
    db.execute(update(sources).filter_by(job_id=job_id).values(digest=None))


def sources_of(db: Connection, job_id: int) -> Sequence[SourceRow]:
    return SourceRow.fetch_all(db, _SOURCES_OF_JOB, job=job_id)


def open_root(db: Connection, location: str) -> int:
    db.execute(upsert(db, roots).values(location=location).on_conflict_do_nothing())
    return db.execute(select(roots.c.id).filter_by(location=location)).scalar_one()


def open_source(
    db: Connection, job_id: int, name: str, root_id: int, table_id: int | None, token: str
) -> int:
    """Register a source that is about to be read, and give its id.

    Until `close_sources`, it has no digest and so counts as changed.
    """
    values = {"root_id": root_id, "table_id": table_id, "digest": None, "signature": token}
    row = upsert(db, sources).values(job_id=job_id, name=name, **values)
    row = row.on_conflict_do_update(index_elements=["job_id", "name"], set_=values)
    return db.execute(row.returning(sources.c.id)).scalar_one()


def close_sources(db: Connection, token: str, found: Mapping[int, Mapping[str, Any]]) -> None:
    """A source keeps its digest only if no other scan or job has touched it since it was opened."""
    for source_id, values in found.items():
        change = update(sources).filter_by(id=source_id)
        if not db.execute(change.filter_by(signature=token).values(dict(values))).rowcount:
            db.execute(change.values({**values, "signature": None, "digest": None}))


def rank_sources(db: Connection, job_id: int, names: Sequence[str]) -> None:
    """Note the order of the input. A source that has left it has no rank."""
    ranks = {name: rank for rank, name in enumerate(names)}
    known = db.execute(select(*sources.c["id", "name", "rank"]).filter_by(job_id=job_id))
    moved = [row for row in known if row.rank != ranks.get(row.name)]
    if moved:
        change = update(sources).where(sources.c.id == bindparam("source_id"))
        db.execute(change, [{"source_id": row.id, "rank": ranks.get(row.name)} for row in moved])


def numberings_in(db: Connection, root_id: int) -> dict[str, NumberingRow]:
    rows = NumberingRow.fetch_all(db, select(numberings).filter_by(root_id=root_id))
    return {row.prefix: row for row in rows}


def set_numbering(db: Connection, root_id: int, prefix: str, **holder: str) -> None:
    row = upsert(db, numberings).values(root_id=root_id, prefix=prefix, **holder)
    db.execute(row.on_conflict_do_update(index_elements=["root_id", "prefix"], set_=holder))


def jobs_on_table(db: Connection, table_id: int) -> set[int]:
    return set(db.scalars(select(sources.c.job_id).filter_by(table_id=table_id)))


def jobs_in_root(db: Connection, root_id: int) -> set[int]:
    return set(db.scalars(select(sources.c.job_id).filter_by(root_id=root_id)))
