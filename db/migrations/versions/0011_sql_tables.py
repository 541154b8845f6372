"""A SQL table may follow a folder of shards, and a job may leave out some failed records."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("max_failed", sa.Text()))
    op.create_table(
        "sql_tables",
        sa.Column("label", sa.Text(), primary_key=True),
        sa.Column("address", sa.Text(), nullable=False),
        sa.Column("folder", sa.Text(), nullable=False),
    )
    op.create_table(
        "sql_writes",
        sa.Column("job_id", sa.Integer(), primary_key=True),
        sa.Column("address", sa.Text(), nullable=False),
        sa.Column("may_adopt", sa.Boolean(), nullable=False, server_default=sa.false()),
        sa.Column("changes", sa.BigInteger(), nullable=False, server_default="0"),
        sa.Column("written", sa.BigInteger(), nullable=False, server_default="0"),
        sa.Column("writer", sa.Text()),
        sa.Column("notes", sa.JSON(none_as_null=True)),
    )
