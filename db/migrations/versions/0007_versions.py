"""The ledger keeps what the results of a user's task depend on."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("worker_needs", sa.JSON()))
    op.create_table(
        "versions",
        sa.Column("target", sa.Text(), primary_key=True),
        sa.Column("recipe", sa.Text(), primary_key=True),
        sa.Column("facts", sa.JSON(), nullable=False),
        sa.Column("libraries", sa.JSON(), nullable=False),
    )
    op.create_table(
        "observations",
        sa.Column("target", sa.Text(), primary_key=True),
        sa.Column("recipe", sa.Text(), primary_key=True),
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("owner", sa.Text(), primary_key=True),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("signature", sa.Text(), nullable=False),
    )
