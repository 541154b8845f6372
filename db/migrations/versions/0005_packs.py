"""Results get a store of their own."""

import importlib

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    for table, name in [("roots", "store"), ("tables", "store"), ("shards", "stamp")]:
        op.add_column(table, sa.Column(name, sa.Text()))
    op.add_column("jobs", sa.Column("reuse", sa.Text()))
    op.add_column("jobs", _flag("prune"))
    op.add_column("artifacts", sa.Column("mtime", sa.BigInteger()))
    op.add_column("records", _flag("is_kept"))
    # Their outputs were promised to stay until --prune.
    op.execute("UPDATE records SET is_kept = true WHERE state = 'gone' AND mode <> 'prune'")
    op.execute("ALTER TABLE shards DROP COLUMN has_label")
    op.add_column("shards", sa.Column("taken_ids", sa.JSON(none_as_null=True)))
    op.create_table(
        "packs",
        sa.Column("id", _ID, primary_key=True),
        sa.Column("shard_id", sa.Integer(), nullable=False),
        sa.Column("attempt", sa.Text(), nullable=False),
        sa.Column("recipe", sa.Text(), nullable=False),
        sa.Column("options", sa.JSON(none_as_null=True)),
        sa.Column("file", sa.Text()),
        sa.Column("file_digest", sa.Text()),
        sa.Column("checksum", sa.Text()),
        *map(_counter, ["length", "live", "size", "revision", "first_row"]),
        sa.Column("layout", sa.Text()),
        sa.Column("summary", sa.Text()),
        *map(_flag, ["is_only_copy", "is_migrated"]),
        sa.Column("listing", sa.LargeBinary()),
        sa.Column("notes", sa.LargeBinary()),
        sa.Column("entries", sa.LargeBinary(), nullable=False),
        sa.Column("content", sa.LargeBinary()),
        sa.CheckConstraint("(file IS NULL) = (checksum IS NOT NULL)"),
        sqlite_autoincrement=True,
    )
    op.create_index("packs_by_shard", "packs", ["shard_id"])
    op.create_index("packs_by_file", "packs", ["file"])
    op.create_table(
        "stored_files",
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("root_id", sa.Integer(), nullable=False),
        *(sa.Column(n, sa.Text(), nullable=False) for n in ["path", "key", "digest", "recipe"]),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("checksum", sa.Text(), nullable=False),
        sa.Column("result", sa.Text()),
        sa.Column("content", sa.Text()),
    )
    op.create_index("stored_files_by_key", "stored_files", ["root_id", "key"])
    op.create_table(
        "block_hashes",
        sa.Column("block_id", _ID, primary_key=True),
        sa.Column("window_digest", sa.Text()),
        sa.Column("hashes", sa.LargeBinary(), nullable=False),
    )
    importlib.import_module("batchmill.db.migrations.inventories").carry_over(op.get_bind())
    op.drop_table("inventories")


def _counter(name: str) -> sa.Column[int]:
    return sa.Column(name, sa.BigInteger(), nullable=False, server_default="0")


def _flag(name: str) -> sa.Column[bool]:
    return sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false())
