"""Tables and their shards."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import orjson
from isal import isal_zlib
from sqlalchemy import Connection, Select, and_, bindparam, func, insert, select, update

from .rows import ShardRow, ShardTypesRow, TableRow
from .schema import artifacts, roots, shards, tables
from .sql import among, upsert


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


def set_store(db: Connection, table_id: int, store: str) -> None:
    db.execute(update(tables).filter_by(id=table_id).values(store=store))


@functools.cache
def described() -> Select[Any]:
    """Shards, each with its place and what the ledger says of the file there."""
    at_path = and_(artifacts.c.root_id == tables.c.root_id, artifacts.c.path == shards.c.path)
    of_file = artifacts.c["recipe", "checksum", "size", "job_id", "digest"]
    return (
        select(
            *shards.c["id", "table_id", "path", "writer", "signature", "extended", "taken_ids"],
            shards.c["keys"].is_(None).label("is_whole_table"),
            tables.c.root_id,
            tables.c.name.label("table_name"),
            tables.c.schema.label("table_schema"),
            tables.c.store,
            roots.c.location,
            *(column.label(f"file_{column.name}") for column in of_file),
        )
        .join_from(shards, tables, tables.c.id == shards.c.table_id)
        .join(roots, roots.c.id == tables.c.root_id)
        .join(artifacts, at_path, isouter=True)
    )


_BY_ID = described().where(shards.c.id == bindparam("shard"))


def get(db: Connection, shard_id: int) -> ShardRow | None:
    return ShardRow.fetch_first(db, _BY_ID, shard=shard_id)


def of_table(db: Connection, table_id: int, after: int = 0) -> Sequence[ShardRow]:
    query = described().where(shards.c.table_id == table_id, shards.c.id > after)
    return ShardRow.fetch_all(db, query.order_by(shards.c.id))


class ShardCounts(NamedTuple):
    """Sums over a table's shards, which change whenever an id gains or loses its shard."""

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


def set_taken_ids(db: Connection, shard_id: int, ids: Sequence[str] | None) -> None:
    db.execute(update(shards).filter_by(id=shard_id).values(taken_ids=ids))


def pack_keys(keys: Sequence[str]) -> bytes:
    return isal_zlib.compress(orjson.dumps(keys), 1)


def add(db: Connection, table_id: int, path: str, keys: bytes | None) -> int:
    row = insert(shards).values(table_id=table_id, path=path, keys=keys)
    return db.execute(row.returning(shards.c.id)).scalar_one()


def extend(db: Connection, shard_id: int, keys: bytes) -> None:
    """Replace a shard's packed ids with a list that has more."""
    change = update(shards).filter_by(id=shard_id)
    db.execute(change.values(keys=keys, extended=shards.c.extended + 1))


def set_signature(db: Connection, shard_id: int, signature: str | None) -> None:
    db.execute(update(shards).filter_by(id=shard_id).values(signature=signature))


def types_in(db: Connection, table_id: int, recipe: str) -> Sequence[ShardTypesRow]:
    """The shards of one recipe that have noted the types of their columns."""
    query = described().with_only_columns(*shards.c["id", "own_types", "written_types"])
    query = query.where(shards.c.table_id == table_id, shards.c.own_types.is_not(None))
    return ShardTypesRow.fetch_all(db, query.where(artifacts.c.recipe == recipe))


def forget_types(db: Connection, shard_ids: Collection[int]) -> None:
    change = update(shards).where(among(db, shards.c.id, shard_ids))
    db.execute(change.values(own_types=None, written_types=None))


def set_types(db: Connection, shard_id: int, own: str, written: str) -> None:
    db.execute(update(shards).filter_by(id=shard_id).values(own_types=own, written_types=written))
