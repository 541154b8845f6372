"""Tables and their shards, and the inventories of the files that hold their parts."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import orjson
from isal import isal_zlib
from sqlalchemy import Connection, Select, and_, delete, func, insert, select, update

from ..storage.outputs.inventory import PartInfo, pack_rows, unpack_rows
from .rows import ShardRow, ShardTypesRow, ShardVersionRow, TableRow, WaitingFileRow
from .schema import UNCLOSED, artifacts, attempts, inventories, roots, shards, tables
from .sql import among, insert_rows, upsert


class Inventory(NamedTuple):
    shard_id: int
    job_id: int
    attempt: str
    recipe: str
    file: str | None
    checksum: str | None
    parts: bytes
    layout: str | None = None


def tables_in(db: Connection, root_id: int) -> dict[str, TableRow]:
    rows = TableRow.fetch_all(db, select(tables).filter_by(root_id=root_id))
    return {row.name: row for row in rows}


def lock_table(db: Connection, root_id: int, name: str) -> TableRow:
    """Lock a table, creating it if need be. Shards are added and dropped only under this lock."""
    db.execute(upsert(db, tables).values(root_id=root_id, name=name).on_conflict_do_nothing())
    query = select(tables).filter_by(root_id=root_id, name=name)
    return TableRow.fetch_one(db, query.with_for_update())


def set_schema(db: Connection, table_id: int, schema: Mapping[str, Any] | None) -> None:
    db.execute(update(tables).filter_by(id=table_id).values(schema=schema))


def described() -> Select[Any]:
    """Shards, each with its place and what the ledger says of the file there."""
    at_path = and_(artifacts.c.root_id == tables.c.root_id, artifacts.c.path == shards.c.path)
    of_file = artifacts.c["recipe", "checksum", "size", "job_id", "digest"]
    return (
        select(
            *shards.c["id", "table_id", "path", "writer", "has_label", "extended"],
            shards.c["keys"].is_(None).label("is_whole_table"),
            tables.c.root_id,
            tables.c.name.label("table_name"),
            tables.c.schema.label("table_schema"),
            roots.c.location,
            *(column.label(f"file_{column.name}") for column in of_file),
        )
        .join_from(shards, tables, tables.c.id == shards.c.table_id)
        .join(roots, roots.c.id == tables.c.root_id)
        .join(artifacts, at_path, isouter=True)
    )


def get(db: Connection, shard_id: int) -> ShardRow | None:
    return ShardRow.fetch_first(db, described().where(shards.c.id == shard_id))


def of_table(db: Connection, table_id: int, after: int = 0) -> Sequence[ShardRow]:
    query = described().where(shards.c.table_id == table_id, shards.c.id > after)
    return ShardRow.fetch_all(db, query.order_by(shards.c.id))


class ShardCounts(NamedTuple):
    """Sums over a table's shards, which change whenever an id gains or loses its home shard."""

    size: int
    last_id: int
    extensions: int


def counts(db: Connection, table_id: int) -> ShardCounts:
    query = select(func.count(), func.max(shards.c.id), func.sum(shards.c.extended))
    size, last_id, extensions = db.execute(query.filter_by(table_id=table_id)).one()
    return ShardCounts(size, last_id or 0, int(extensions or 0))


def extended(db: Connection, table_id: int) -> dict[int, int]:
    query = select(shards.c.id, shards.c.extended).filter_by(table_id=table_id)
    return {row.id: row.extended for row in db.execute(query.where(shards.c.extended > 0))}


def lock_changed(db: Connection, checksums: Mapping[int, str | None]) -> set[int]:
    """Lock the shards, and give those that are being written or no longer have these checksums."""
    if not checksums:
        return set()
    query = described().where(among(db, shards.c.id, checksums)).with_for_update(of=shards)
    rows = (row for row in ShardRow.fetch_all(db, query) if checksums[row.id])
    return {row.id for row in rows if row.writer or row.file_checksum != checksums[row.id]}


def keys_of(db: Connection, shard_id: int) -> list[str]:
    packed = db.scalar(select(shards.c["keys"]).filter_by(id=shard_id))
    return orjson.loads(isal_zlib.decompress(packed)) if packed else []


def pack_keys(keys: Sequence[str]) -> bytes:
    return isal_zlib.compress(orjson.dumps(keys), 1)


def add(db: Connection, table_id: int, path: str, keys: bytes | None) -> int:
    row = insert(shards).values(table_id=table_id, path=path, keys=keys, has_label=False)
    return db.execute(row.returning(shards.c.id)).scalar_one()


def extend(db: Connection, shard_id: int, keys: bytes) -> None:
    """Replace a shard's packed ids with a list that has more."""
    change = update(shards).filter_by(id=shard_id)
    db.execute(change.values(keys=keys, extended=shards.c.extended + 1))


def drop(db: Connection, shard_ids: Collection[int]) -> None:
    db.execute(delete(inventories).where(among(db, inventories.c.shard_id, shard_ids)))
    db.execute(delete(shards).where(among(db, shards.c.id, shard_ids)))


def waiting_files(db: Connection, shard_ids: Collection[int]) -> Sequence[WaitingFileRow]:
    """The files of parts from closed attempts. One is missing if its attempt never published."""
    unclosed = select(attempts.c.token).where(attempts.c.state.in_(UNCLOSED))
    is_in_ledger = inventories.c.content.is_not(None).label("is_in_ledger")
    query = select(*inventories.c["id", "shard_id", "job_id", "recipe", "file"], is_in_ledger)
    query = query.where(among(db, inventories.c.shard_id, shard_ids))
    query = query.where(inventories.c.file.is_not(None), inventories.c.attempt.not_in(unclosed))
    return WaitingFileRow.fetch_all(db, query.order_by(inventories.c.id))


def versions(db: Connection, shard_id: int) -> Sequence[ShardVersionRow]:
    """Oldest first. Between an attempt's fence and a write's commit, a shard has several."""
    query = select(*inventories.c["id", "attempt", "recipe", "checksum", "layout"])
    query = query.filter_by(shard_id=shard_id, file=None)
    return ShardVersionRow.fetch_all(db, query.order_by(inventories.c.id))


def stored(db: Connection, inventory_id: int, column: str) -> bytes | None:
    return db.scalar(select(inventories.c[column]).filter_by(id=inventory_id))


def record(db: Connection, rows: Sequence[Inventory]) -> None:
    """Store inventories before their files are renamed, so that a kill in between loses nothing."""
    if rows:
        earlier = delete(inventories).filter_by(attempt=rows[0].attempt)
        db.execute(earlier.where(among(db, inventories.c.shard_id, {row.shard_id for row in rows})))
        insert_rows(db, inventories, Inventory._fields, rows)


def settle_version(db: Connection, shard_id: int, attempt: str | None, has_label: bool) -> None:
    """Keep only the version of the `attempt` that made the file. With None, keep no version."""
    others = delete(inventories).filter_by(shard_id=shard_id, file=None)
    db.execute(others.where(inventories.c.attempt != (attempt or "")))
    db.execute(update(shards).filter_by(id=shard_id).values(has_label=has_label))


def types_in(db: Connection, table_id: int, recipe: str) -> Sequence[ShardTypesRow]:
    """The shards of one recipe that have noted the types of their columns."""
    query = described().with_only_columns(*shards.c["id", "own_types", "written_types"])
    query = query.where(shards.c.table_id == table_id, shards.c.own_types.is_not(None))
    return ShardTypesRow.fetch_all(db, query.where(artifacts.c.recipe == recipe))


def set_types(db: Connection, shard_id: int, own: str, written: str) -> None:
    db.execute(update(shards).filter_by(id=shard_id).values(own_types=own, written_types=written))


def disown_parts(db: Connection, inventory_id: int, digests: Collection[str]) -> None:
    """Give some parts a digest that no record has, so that their records are computed again.

    The parts stay listed, because the file still holds them until it is written again.
    """
    if packed := stored(db, inventory_id, "parts"):
        parts = [
            part._replace(digest=f"disowned {part.digest}") if part.digest in digests else part
            for part in unpack_rows(PartInfo, packed)
        ]
        correct(db, inventory_id, pack_rows(parts))


def correct(db: Connection, inventory_id: int, parts: bytes) -> None:
    db.execute(update(inventories).filter_by(id=inventory_id).values(parts=parts))


def forget_files(db: Connection, inventory_ids: Collection[int]) -> None:
    if inventory_ids:
        db.execute(delete(inventories).where(among(db, inventories.c.id, inventory_ids)))
