"""Where results lie: in packs, and in the editions of a table or shard.

An edition is what one write has published. Between an attempt's fence and its commit a shard has
several, and the checksum of its file tells which one is there.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, bindparam, delete, insert, select, update

from ..storage.formats.entries import Entries
from .rows import PackRow
from .schema import packs, roots, shards, tables
from .sql import among

UNPROVEN = ""
"""The recipe of a file that is known only by its rows' ids, until a sample has agreed."""

TRIED = "(tried)"
"""Names the shard that holds a folder's tried results. It has no ids, and so is never written."""
_BLOBS = ("entries", "notes", "listing", "content")
_DESCRIBED = (
    select(*(column for column in packs.c if column.name not in _BLOBS))
    .add_columns(shards.c.path, shards.c["keys"].is_(None).label("is_whole_table"))
    .add_columns(tables.c.store, roots.c.location)
    .join_from(packs, shards, shards.c.id == packs.c.shard_id)
    .join(tables, tables.c.id == shards.c.table_id)
    .join(roots, roots.c.id == tables.c.root_id)
    .order_by(packs.c.id)
)
_OF_SHARD = _DESCRIBED.where(packs.c.shard_id == bindparam("shard"))
_ENTRIES = select(packs.c.entries, packs.c.notes).filter_by(
    id=bindparam("pack"), revision=bindparam("revision")
)


def of_shard(db: Connection, shard_id: int) -> Sequence[PackRow]:
    """Oldest first, which is the order in which their results count."""
    return PackRow.fetch_all(db, _OF_SHARD, shard=shard_id)


def of_tables(db: Connection, table_ids: Collection[int]) -> Sequence[PackRow]:
    """Oldest first, but a shard's own results count before those that were only tried."""
    found = PackRow.fetch_all(db, _DESCRIBED.where(among(db, shards.c.table_id, table_ids)))
    return sorted(found, key=is_tried)


def is_tried(pack: PackRow) -> bool:
    return not pack.is_whole_table and TRIED in pack.path


def entries_of(db: Connection, pack: PackRow) -> Entries | None:
    """None if the pack has changed since its row was read."""
    found = db.execute(_ENTRIES, {"pack": pack.id, "revision": pack.revision}).first()
    return Entries.unpacked(*found) if found else None


def blob(db: Connection, pack_id: int, column: str) -> bytes | None:
    return db.scalar(select(packs.c[column]).filter_by(id=pack_id))


def add(db: Connection, attempt: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """List all that an attempt has for some shards."""
    if rows:
        in_shards = among(db, packs.c.shard_id, {row["shard_id"] for row in rows})
        db.execute(delete(packs).filter_by(attempt=attempt).where(in_shards))
    for row in rows:
        db.execute(insert(packs).values(attempt=attempt, **row))


def lock_unchanged(db: Connection, some: Sequence[PackRow]) -> bool:
    """Lock some packs, and tell whether they all are still as their rows say."""
    query = select(packs.c.id, packs.c.revision).order_by(packs.c.id).with_for_update()
    found = db.execute(query.where(among(db, packs.c.id, [pack.id for pack in some])))
    return set(map(tuple, found)) == {(pack.id, pack.revision) for pack in some}


def revise(db: Connection, pack_id: int, values: Mapping[str, Any]) -> None:
    change = update(packs).filter_by(id=pack_id)
    db.execute(change.values(revision=packs.c.revision + 1, **values))


def remove(db: Connection, pack_ids: Collection[int]) -> None:
    if pack_ids:
        db.execute(delete(packs).where(among(db, packs.c.id, pack_ids)))


def settle_edition(db: Connection, shard_id: int, attempt: str | None) -> None:
    """Keep only the edition of the `attempt` that made the file. With None, keep no edition."""
    others = delete(packs).filter_by(shard_id=shard_id, file=None)
    db.execute(others.where(packs.c.attempt != (attempt or "")))


def note_packed(db: Connection, shard_id: int) -> None:
    change = update(packs).filter_by(shard_id=shard_id, file=None)
    db.execute(change.values(is_only_copy=False, revision=packs.c.revision + 1))


def listed_files(db: Connection, names: Collection[str]) -> set[str]:
    return set(db.scalars(select(packs.c.file).where(among(db, packs.c.file, names))))
