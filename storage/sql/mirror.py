"""Making a SQL table equal to a set of shards, in one transaction.

Two small tables beside it say which shards it has. They change in the same transaction, so they
are right after any kill.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import orjson
import sqlalchemy as sa
from isal import isal_zlib

from ...common.errors import InputError
from .address import SqlTable
from .databases import database_of, definitions, execute, quoted
from .shard_set import ShardSet

_NEW = "batchmill_new_rows"
_IDS_AT_ONCE = 5000


class WouldShorten(Exception):
    pass


class Changes(NamedTuple):
    written: int
    deleted: int
    foreign: int
    """The rows that batchmill has not written, and so leaves alone."""


class Mirror:
    def __init__(self, db: sa.Connection, table: SqlTable, owner: str) -> None:
        self._db, self._table, self._owner = db, table, owner
        self._sql = database_of(db, table)
        schema, self._name = table.schema_and_table
        metadata = sa.MetaData(schema)
        self._tables = sa.Table(
            "batchmill_tables",
            metadata,
            sa.Column("name", sa.Text, primary_key=True),
            sa.Column("owner", sa.Text, nullable=False),
            sa.Column("made_columns", sa.JSON, nullable=False),
            sa.Column("signature", sa.Text),  # Of the rows, as the last write left them.
        )
        self._shards = sa.Table(
            "batchmill_shards",
            metadata,
            sa.Column("name", sa.Text, primary_key=True),
            sa.Column("shard", sa.Text, primary_key=True),
            sa.Column("checksum", sa.Text, nullable=False),
            sa.Column("ids", sa.LargeBinary, nullable=False),
        )

    def _state(self) -> Any:
        if not sa.inspect(self._db).has_table(self._tables.name, self._tables.schema):
            return None
        return self._db.execute(sa.select(self._tables).filter_by(name=self._name)).first()

    def require_consent(self, *, may_adopt: bool) -> None:
        state = self._state()
        if not self._sql.columns() or (state and state.owner == self._owner):
            return
        if not may_adopt:
            maker = "another ledger has written it" if state else "batchmill did not make it"
            raise InputError(
                f"{self._table} exists, and {maker}. Name another table, or pass --adopt. Its rows "
                "with an id of the input then follow the input: they get the job's cells, and are "
                "deleted when they leave it."
            )
        inspector, place = sa.inspect(self._db), (self._name, self._tables.schema)
        keys = [inspector.get_pk_constraint(*place)["constrained_columns"]]
        keys += [each["column_names"] for each in inspector.get_unique_constraints(*place)]
        keys += [each["column_names"] for each in inspector.get_indexes(*place) if each["unique"]]
        if ["id"] not in keys:
            raise InputError(f'{self._table} needs a column "id" that is its key, or is unique.')

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """A transaction in which nobody else writes the table through batchmill."""
        self._sql.begin("batchmill")
        self._tables.metadata.create_all(self._db)
        execute(self._db, "COMMIT")
        self._sql.begin(self._name)
        yield  # After an error, closing the connection takes all back.
        execute(self._db, "COMMIT")

    def write(self, shards: ShardSet, *, may_delete: bool) -> Changes:
        is_new, state = not self._sql.columns(), self._state()
        if is_new:
            self._forget(sa.true())
        known = self._known_checksums()
        is_ours = bool(state) and not is_new and state.owner == self._owner
        is_as_left = is_ours and state.signature == self._signature()
        made = state.made_columns if state and not is_new else []
        if is_as_left and known == shards.checksums:
            self._note_state(made, state.signature)
            return Changes(0, 0, orjson.loads(state.signature)[0] - self._count_own())
        before = self._sql.columns()
        made = self._fit_columns(shards, before, made)
        is_as_left &= before == self._sql.columns()
        same = {n for n in known if is_as_left and known[n] == shards.checksums.get(n)}
        gone = self._forget(self._shards.c.shard.not_in(same))
        if is_new:
            written = self._load(shards, self._sql.name, same, gone)
            self._sql.finish_creating()
            deleted = 0
        else:
            with self._new_rows(shards):
                self._load(shards, _NEW, same, gone)
                if gone and not may_delete:
                    raise WouldShorten
                deleted = self._delete(list(gone))
                written = self._merge(shards) if shards.columns else 0
        self._note_state(made, signature := self._signature())
        return Changes(written, deleted, orjson.loads(signature)[0] - self._count_own())

    def differences(self, shards: ShardSet) -> Iterator[tuple[Any, str]]:
        """The id of each row that is not as in the shards, and what is wrong. None for all."""
        existing = self._sql.columns()
        if lacking := [column.name for column in shards.columns if column.name not in existing]:
            yield None, f'the column "{lacking[0]}" is missing' if existing else "missing"
            return
        if not shards.columns:
            return
        with self._new_rows(shards):
            batches = (batch for name in shards.checksums for batch in shards.batches(name))
            self._sql.load(_NEW, shards.columns, batches)
            found = execute(
                self._db,
                f"SELECT n.id, t.id IS NULL FROM {_NEW} n LEFT JOIN {self._sql.name} t "
                f"ON n.id = t.id WHERE t.id IS NULL OR {self._differs(shards)}",
            ).all()
        for id_, is_missing in found:
            yield id_, f'the row "{id_}" {"is missing" if is_missing else "has changed"}'
        for name, ids in self._ids_where(sa.true()):
            yield from ((i, f'the row "{i}" is stale') for i in ids if name not in shards.checksums)

    def distrust(self) -> None:
        """Have the next write compare every row."""
        self._db.execute(sa.update(self._tables).filter_by(name=self._name).values(signature=None))

    def _signature(self) -> str:
        found = execute(self._db, f"SELECT {self._sql.signature} FROM {self._sql.name}").one()
        return orjson.dumps([found[0], *map(str, found[1:]), self._sql.columns()]).decode()

    def _note_state(self, made: Sequence[str], signature: str) -> None:
        self._db.execute(sa.delete(self._tables).filter_by(name=self._name))
        values = {"name": self._name, "owner": self._owner, "signature": signature}
        self._db.execute(sa.insert(self._tables).values(**values, made_columns=made))

    def _known_checksums(self) -> dict[str, str]:
        query = sa.select(*self._shards.c["shard", "checksum"]).filter_by(name=self._name)
        return {row.shard: row.checksum for row in self._db.execute(query)}

    def _ids_where(self, condition: Any) -> Iterator[tuple[str, list[Any]]]:
        query = sa.select(*self._shards.c["shard", "ids"]).filter_by(name=self._name)
        for row in self._db.execute(query.where(condition)).all():
            yield row.shard, orjson.loads(isal_zlib.decompress(row.ids))

    def _count_own(self) -> int:
        return sum(len(ids) for _, ids in self._ids_where(sa.true()))

    def _forget(self, condition: Any) -> set[Any]:
        """Gives the ids that those shards had."""
        ids = {id_ for _, some in self._ids_where(condition) for id_ in some}
        self._db.execute(sa.delete(self._shards).filter_by(name=self._name).where(condition))
        return ids

    def _types(self, shards: ShardSet) -> dict[str, str]:
        existing = self._sql.columns()
        return {
            each.name: self._sql.type_of(each) or existing.get(each.name, "text")
            for each in shards.columns
        }

    def _fit_columns(
        self, shards: ShardSet, existing: dict[str, str], made: list[str]
    ) -> list[str]:
        """Only columns that batchmill has made are changed or dropped. Gives their names."""
        sql, wanted = self._sql, self._types(shards)
        sql.prepare_for(shards.columns)
        if not existing:
            sql.create(wanted or {"id": "text"})
            return list(wanted or ["id"])
        if not wanted:
            return made
        for name in set(made) & existing.keys() - wanted.keys():
            execute(self._db, f"ALTER TABLE {sql.name} DROP COLUMN {quoted(name)}")
        for name, kind in wanted.items():
            if name not in existing:
                execute(self._db, f"ALTER TABLE {sql.name} ADD COLUMN {quoted(name)} {kind}")
            elif sql.holds(existing[name], kind):
                continue
            elif name in made and name != "id":
                sql.change_type(name, kind)
            else:
                raise InputError(
                    f'The column "{name}" of {self._table} is {existing[name]}, and its new cells '
                    f"are {kind}. Change its type, or drop the table. The results are kept."
                )
        return [name for name in wanted if name in made or name not in existing]

    @contextlib.contextmanager
    def _new_rows(self, shards: ShardSet) -> Iterator[None]:
        """The database compares the rows itself, in its own types."""
        types = self._types(shards) or {"id": "text"}
        execute(self._db, f"CREATE TEMPORARY TABLE {_NEW} ({definitions(types)})")
        yield
        execute(self._db, f"DROP TABLE {_NEW}")

    def _load(self, shards: ShardSet, into: str, same: set[str], gone: set[Any]) -> int:
        """Takes the ids that it meets out of `gone`."""
        packed_ids: dict[str, bytes] = {}
        count = 0

        def batches() -> Iterator[Any]:
            nonlocal count
            for name in (name for name in shards.checksums if name not in same):
                ids = []
                for batch in shards.batches(name):
                    yield batch
                    ids += batch["id"].to_pylist()
                gone.difference_update(ids)
                packed_ids[name], count = isal_zlib.compress(orjson.dumps(ids), 1), count + len(ids)

        if shards.columns:
            self._sql.load(into, shards.columns, batches())
        for name, ids in packed_ids.items():
            row = {"name": self._name, "shard": name, "checksum": shards.checksums[name]}
            self._db.execute(sa.insert(self._shards), row | {"ids": ids})
        return count

    def _delete(self, ids: list[Any]) -> int:
        table = sa.table(
            sa.quoted_name(self._name, True), sa.column("id"), schema=self._shards.schema
        )
        some = (ids[first : first + _IDS_AT_ONCE] for first in range(0, len(ids), _IDS_AT_ONCE))
        deletions = (sa.delete(table).where(table.c.id.in_(each)) for each in some)
        return sum(self._db.execute(each).rowcount for each in deletions)

    def _differs(self, shards: ShardSet) -> str:
        names = (quoted(column.name) for column in shards.columns)
        return " OR ".join(f"n.{name} {self._sql.differs} t.{name}" for name in names)

    def _merge(self, shards: ShardSet) -> int:
        """An upsert would trip over the NOT NULL columns that an adopted table has besides."""
        table, names = self._sql.name, [quoted(column.name) for column in shards.columns]
        changes = ", ".join(f"{name} = n.{name}" for name in names if name != '"id"')
        execute(self._db, f"ANALYZE {_NEW}")
        statements = [
            f"UPDATE {table} AS t SET {changes} FROM {_NEW} n "
            f"WHERE n.id = t.id AND ({self._differs(shards)})"
        ] * bool(changes)
        statements.append(
            f"INSERT INTO {table} ({', '.join(names)}) SELECT * FROM {_NEW} n "
            f"WHERE NOT EXISTS (SELECT 1 FROM {table} t WHERE t.id = n.id)"
        )
        return sum(execute(self._db, each).rowcount for each in statements)
