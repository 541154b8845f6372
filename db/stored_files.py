"""The per-record files that have left an output, and now lie in its store."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, delete, select, update

from ..storage.digests import digest_value
from .ledger import Ledger
from .rows import ArtifactRow, StoredFileRow
from .schema import stored_files
from .sql import among, upsert

_FILES_PER_PAGE = 5000


class Described(NamedTuple):
    """What the store keeps of an artifact's row."""

    root_id: int
    path: str
    key: str
    digest: str
    recipe: str
    size: int
    checksum: str
    result: str | None


def name_for(artifact: ArtifactRow | Described) -> str:
    """Its path in the store."""
    name = digest_value([artifact.root_id, artifact.path, artifact.digest, artifact.recipe])
    return f"files/{name[:2]}/{name}"


def add(db: Connection, some: Sequence[ArtifactRow | Described]) -> None:
    names = Described._fields
    rows = [{"name": name_for(a)} | {name: getattr(a, name) for name in names} for a in some]
    if rows:
        row = upsert(db, stored_files)
        latest = {name: row.excluded[name] for name in names}
        db.execute(row.on_conflict_do_update(index_elements=["name"], set_=latest), rows)


def note_contents(db: Connection, root_id: int, rows: Sequence[tuple[str, str, str]]) -> None:
    """Each is a key, a digest and the content that it stands for."""
    change = update(stored_files).filter_by(
        root_id=root_id, key=bindparam("of_key"), digest=bindparam("of_digest")
    )
    if rows:
        values = [{"of_key": key, "of_digest": digest, "noted": it} for key, digest, it in rows]
        db.execute(change.values(content=bindparam("noted")), values)


def of_keys(db: Connection, root_id: int, keys: Collection[str]) -> Sequence[StoredFileRow]:
    query = select(stored_files).filter_by(root_id=root_id)
    return StoredFileRow.fetch_all(db, query.where(among(db, stored_files.c.key, keys)))


def _page(db: Connection, root_id: int, after: str) -> Sequence[StoredFileRow]:
    query = select(stored_files).filter_by(root_id=root_id).where(stored_files.c.name > after)
    return StoredFileRow.fetch_all(db, query.order_by(stored_files.c.name).limit(_FILES_PER_PAGE))


def pages(ledger: Ledger, root_id: int) -> Iterator[Sequence[StoredFileRow]]:
    after = ""
    while some := ledger.read(_page, root_id, after):
        yield some
        after = some[-1].name


def listed(db: Connection, root_id: int, names: Collection[str]) -> set[str]:
    query = select(stored_files.c.name).filter_by(root_id=root_id)
    return set(db.scalars(query.where(among(db, stored_files.c.name, names))))


def remove(db: Connection, names: Collection[str]) -> None:
    if names:
        db.execute(delete(stored_files).where(among(db, stored_files.c.name, names)))
