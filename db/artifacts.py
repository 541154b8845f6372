"""Who owns each output, what it was made from, and its checksum."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, delete, exists, select, update

from .rows import ArtifactRow
from .schema import UNCLOSED, artifacts, attempts, records, roots, shards, sources
from .sql import among, insert_rows


class Reservation(NamedTuple):
    root_id: int
    path: str
    job_id: int
    key: str
    digest: str
    recipe: str
    size: int
    checksum: str | None
    attempt: str
    adopted: bool
    result: str | None
    mtime: int | None = None


_UNCLOSED = select(attempts.c.token).where(attempts.c.state.in_(UNCLOSED))
_ARTIFACT_ROWS = select(artifacts, artifacts.c.attempt.in_(_UNCLOSED).label("in_flight"))


def at(db: Connection, root_id: int, paths: Collection[str]) -> dict[str, ArtifactRow]:
    """The artifacts at those of the paths that have one."""
    if not paths:
        return {}
    rows = ArtifactRow.fetch_all(db, _ARTIFACT_ROWS.where(*_at(db, root_id, paths)))
    return {row.path: row for row in rows}


def sizes_and_times(
    db: Connection, root_id: int, after: str, limit: int
) -> Sequence[tuple[str, int, int | None]]:
    """Of the trusted per-record files whose paths come next."""
    query = select(artifacts.c.path, artifacts.c.size, artifacts.c.mtime).filter_by(root_id=root_id)
    query = query.where(artifacts.c.path > after, artifacts.c.key != "")
    query = query.where(artifacts.c.checksum.is_not(None))
    return db.execute(query.order_by(artifacts.c.path).limit(limit)).all()


def set_times(db: Connection, some: Sequence[tuple[ArtifactRow, int]]) -> None:
    for artifact, mtime in some:
        same = {name: getattr(artifact, name) for name in ("root_id", "path", "attempt")}
        db.execute(update(artifacts).filter_by(**same).values(mtime=mtime))


def makers(db: Connection, root_id: int) -> set[int]:
    """The jobs that have made the files in a folder."""
    return set(db.scalars(select(artifacts.c.job_id).filter_by(root_id=root_id).distinct()))


def recipes_in(db: Connection, location: str) -> set[str]:
    query = select(artifacts.c.recipe).join(roots, roots.c.id == artifacts.c.root_id)
    return set(db.scalars(query.where(roots.c.location == location).distinct()))


def some_sizes(db: Connection, root_id: int) -> Sequence[int]:
    return db.scalars(select(artifacts.c.size).filter_by(root_id=root_id).limit(1000)).all()


def lock_root(db: Connection, root_id: int) -> None:
    """Let one transaction at a time reserve paths in an output folder.

    The folder's row is locked because a path that has no row yet cannot be.
    """
    db.execute(select(roots.c.id).filter_by(id=root_id).with_for_update())


def reserve(db: Connection, rows: Sequence[Reservation], replaced: Collection[str]) -> None:
    """Record artifacts before they are renamed, so that no file of ours is ever unknown."""
    if not rows:
        return
    if replaced:
        remove(db, rows[0].root_id, replaced)
        # Other jobs may count on what is replaced, so their next scans must look closely.
        others = update(sources).filter_by(root_id=rows[0].root_id)
        others = others.where(sources.c.job_id != rows[0].job_id, sources.c.signature.is_not(None))
        db.execute(
            others.where(~_writes_only_beside(db, replaced)).values(signature=None, digest=None)
        )
    insert_rows(db, artifacts, Reservation._fields, rows)


def _writes_only_beside(db: Connection, paths: Collection[str]) -> Any:
    """Whether a source has no output but a single table, which is at none of these paths."""
    table = (shards.c.table_id == sources.c.table_id, shards.c["keys"].is_(None))
    with_files = (records.c.shard_id == shards.c.id, records.c.outputs.is_not(None))
    is_apart = (~among(db, shards.c.path, paths), ~exists().where(*with_files))
    return exists().where(*table, *is_apart)


def distrust(
    db: Connection, root_id: int, paths: Collection[str], *, written_by: str | None = None
) -> None:
    if paths:
        change = update(artifacts).where(*_at(db, root_id, paths))
        if written_by:
            change = change.where(artifacts.c.attempt == written_by)
        db.execute(change.values(checksum=None))


def remove(db: Connection, root_id: int, paths: Collection[str]) -> None:
    if paths:
        db.execute(delete(artifacts).where(*_at(db, root_id, paths)))


def _at(db: Connection, root_id: int, paths: Collection[str]) -> tuple[Any, Any]:
    return artifacts.c.root_id == root_id, among(db, artifacts.c.path, paths)
