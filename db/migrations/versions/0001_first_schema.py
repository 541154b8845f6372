"""The first schema."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

# Inserts are counted by `records.add`, since a trigger would double their cost.
# What a record adds to each counter of its job. Gathered files count only when they differ.
_COUNTERS = {
    "total": "{0}.band >= 0 AND {0}.state <> 'gone' AND {0}.state <> 'unselected'",
    "done": "{0}.band >= 0 AND {0}.state = 'done'",
    "failed": "{0}.band >= 0 AND {0}.state = 'failed'",
    "differs": "{0}.differs = 1 AND {0}.state = 'done'",
}


def upgrade() -> None:
    _create_tables()
    op.execute(f"INSERT INTO identity (id) VALUES ('{secrets.token_hex(5)}')")
    if op.get_bind().dialect.name == "sqlite":
        _count_by_row()
    else:
        _count_by_statement()


def _count_by_row() -> None:
    is_open = "({0}.state = 'pending' OR {0}.state = 'running' OR {0}.state = 'waiting')"
    changes = ", ".join(
        f"{name} = {name} + ({test.format('new')}) - ({test.format('old')})"
        for name, test in _COUNTERS.items()
    )
    op.execute(
        "CREATE TRIGGER count_records AFTER UPDATE OF state, differs ON records "
        f"WHEN NOT ({is_open.format('old')} AND {is_open.format('new')}) "
        f"BEGIN UPDATE jobs SET {changes} WHERE id = new.job_id; END"
    )


def _count_by_statement() -> None:
    def signed(table: str, sign: int) -> str:
        tests = (f"{sign} * ({test.format(table)})::int AS {n}" for n, test in _COUNTERS.items())
        return f"SELECT job_id, {', '.join(tests)} FROM {table}"

    op.execute(f"""
        CREATE FUNCTION batchmill_count_records() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN
            UPDATE jobs SET {", ".join(f"{n} = jobs.{n} + change.{n}" for n in _COUNTERS)}
            FROM (
                SELECT job_id, {", ".join(f"sum({n}) AS {n}" for n in _COUNTERS)}
                FROM ({signed("new_rows", 1)} UNION ALL {signed("old_rows", -1)}) AS signed
                GROUP BY job_id
            ) AS change
            WHERE jobs.id = change.job_id
                AND ({" OR ".join(f"change.{n} <> 0" for n in _COUNTERS)});
            RETURN NULL;
        END $$
    """)
    op.execute(
        "CREATE TRIGGER count_records AFTER UPDATE ON records "
        "REFERENCING OLD TABLE AS old_rows NEW TABLE AS new_rows "
        "FOR EACH STATEMENT EXECUTE FUNCTION batchmill_count_records()"
    )


def _create_tables() -> None:
    op.create_table(
        "artifacts",
        sa.Column("root_id", sa.Integer(), nullable=False),
        sa.Column("path", sa.Text(), nullable=False),
        sa.Column("job_id", sa.Integer(), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("recipe", sa.Text(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("checksum", sa.Text(), nullable=True),
        sa.Column("attempt", sa.Text(), nullable=False),
        sa.Column("adopted", sa.Boolean(), nullable=False),
        sa.Column("result", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("root_id", "path"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "attempts",
        sa.Column("token", sa.Text(), nullable=False),
        sa.Column("job_id", sa.Integer(), nullable=False),
        sa.Column("root_id", sa.Integer(), nullable=False),
        sa.Column("worker_id", sa.Text(), nullable=False),
        sa.Column("process", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("isolated", sa.Boolean(), nullable=False),
        sa.Column("record_ids", sa.JSON(), nullable=True),
        sa.Column("reserved", sa.JSON(), nullable=True),
        sa.Column("lease_until", sa.Double(), nullable=False),
        sa.Column("started_at", sa.Double(), nullable=False),
        sa.Column("closed_at", sa.Double(), nullable=True),
        sa.Column("done", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("seconds", sa.JSON(), nullable=True),
        sa.CheckConstraint("state = 'live' OR state = 'revoked' OR state = 'closed'"),
        sa.PrimaryKeyConstraint("token"),
    )
    op.create_index("attempts_by_state", "attempts", ["state"], unique=False)
    op.create_index("attempts_by_time", "attempts", ["job_id", "closed_at"], unique=False)
    op.create_table(
        "faults",
        sa.Column("job_id", sa.Integer(), nullable=False),
        sa.Column("worker_id", sa.Text(), nullable=False),
        sa.Column("message", sa.Text(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("job_id", "worker_id"),
    )
    op.create_table(
        "identity", sa.Column("id", sa.Text(), nullable=False), sa.PrimaryKeyConstraint("id")
    )
    op.create_table(
        "jobs",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("task", sa.Text(), nullable=False),
        sa.Column("version", sa.Integer(), nullable=False),
        sa.Column("code", sa.Text(), nullable=False),
        sa.Column("reference", sa.Text(), nullable=True),
        sa.Column("submitter", sa.Text(), nullable=False),
        sa.Column("options", sa.JSON(), nullable=False),
        sa.Column("pins", sa.JSON(), nullable=False),
        sa.Column("command", sa.Text(), nullable=False),
        sa.Column("target", sa.Text(), nullable=False),
        sa.Column("recipe", sa.Text(), nullable=False),
        sa.Column("queue", sa.Text(), nullable=True),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("halt_reason", sa.Text(), nullable=True),
        sa.Column("batch_size", sa.Integer(), nullable=True),
        sa.Column("batch_ceiling", sa.Integer(), nullable=True),
        sa.Column("timeout", sa.Double(), nullable=True),
        sa.Column("allow_partial", sa.Boolean(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("submitted_at", sa.Double(), nullable=False),
        sa.Column("total", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("done", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("failed", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("differs", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("computed", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("alarms", sa.BigInteger(), server_default="0", nullable=False),
        sa.CheckConstraint(
            "state = 'active' OR state = 'paused' OR state = 'cancelled' OR state = 'halted'"
        ),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("command", "recipe"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "parts",
        sa.Column("whole", sa.Text(), nullable=False),
        sa.Column("slot", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("content", sa.LargeBinary(), nullable=True),
        sa.PrimaryKeyConstraint("whole", "slot"),
    )
    op.create_table(
        "records",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("job_id", sa.Integer(), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("source_id", sa.Integer(), nullable=False),
        sa.Column("position", sa.BigInteger(), nullable=False),
        sa.Column("band", sa.Integer(), nullable=False),
        sa.Column("line", sa.BigInteger(), nullable=True),
        sa.Column("data", sa.Text(), nullable=False),
        sa.Column("files", sa.Text(), nullable=True),
        sa.Column("stamp", sa.Text(), nullable=True),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("outputs", sa.Text(), nullable=True),
        sa.Column("gathered_into", sa.Text(), nullable=True),
        sa.Column("state", sa.Text(), server_default="pending", nullable=False),
        sa.Column("mode", sa.Text(), server_default="compute", nullable=False),
        sa.Column("attempt", sa.Text(), nullable=True),
        sa.Column("tries", sa.Integer(), server_default="0", nullable=False),
        sa.Column("kills", sa.Integer(), server_default="0", nullable=False),
        sa.Column("max_batch", sa.Integer(), nullable=True),
        sa.Column("not_before", sa.Double(), nullable=True),
        sa.Column("error", sa.Text(), nullable=True),
        sa.Column("result", sa.Text(), nullable=True),
        sa.Column("differs", sa.Integer(), server_default="0", nullable=False),
        sa.CheckConstraint("(state = 'running') = (attempt IS NOT NULL)"),
        sa.CheckConstraint(
            "mode = 'compute' OR mode = 'overwrite' OR mode = 'adopt' OR mode = 'reject'"
        ),
        sa.CheckConstraint("state <> 'failed' OR error IS NOT NULL"),
        sa.CheckConstraint(
            "state = 'pending' OR state = 'running' OR state = 'waiting' OR "
            "state = 'done' OR state = 'failed' OR state = 'unselected' OR "
            "state = 'gone' OR state = 'held' OR state = 'withheld'"
        ),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("job_id", "key"),
        sqlite_autoincrement=True,
    )
    op.create_index(
        "records_by_gather",
        "records",
        ["job_id", "gathered_into", "state"],
        unique=False,
        sqlite_where=sa.text("gathered_into IS NOT NULL"),
        postgresql_where=sa.text("gathered_into IS NOT NULL"),
    )
    op.create_index("records_by_state", "records", ["job_id", "state", "band", "id"], unique=False)
    op.create_index(
        "records_with_result",
        "records",
        ["job_id", "differs"],
        unique=False,
        sqlite_where=sa.text("result IS NOT NULL"),
        postgresql_where=sa.text("result IS NOT NULL"),
    )
    op.create_table(
        "roots",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("location", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("location"),
    )
    op.create_table(
        "scans",
        sa.Column("token", sa.Text(), nullable=False),
        sa.Column("job_id", sa.Integer(), nullable=False),
        sa.Column("process", sa.Text(), nullable=False),
        sa.Column("selection", sa.Text(), nullable=False),
        sa.Column("lease_until", sa.Double(), nullable=False),
        sa.Column("error", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("token"),
    )
    op.create_table(
        "sources",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("job_id", sa.Integer(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("root_id", sa.Integer(), nullable=False),
        sa.Column("sharded", sa.Boolean(), nullable=False),
        sa.Column("stamp", sa.Text(), nullable=True),
        sa.Column("digest", sa.Text(), nullable=True),
        sa.Column("skipped", sa.JSON(), nullable=True),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("job_id", "name"),
    )
    op.create_table(
        "workers",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("process", sa.Text(), nullable=False),
        sa.Column("queues", sa.JSON(), nullable=False),
        sa.Column("cores", sa.Text(), nullable=False),
        sa.Column("concurrency", sa.Integer(), nullable=False),
        sa.Column("children", sa.JSON(), nullable=False),
        sa.Column("seen_at", sa.Double(), nullable=False),
        sa.Column("lease_until", sa.Double(), nullable=False),
        sa.Column("computed", sa.BigInteger(), server_default="0", nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
