"""The ledger numbers the versions of each output."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.create_table(
        "history",
        sa.Column("output", sa.Text(), primary_key=True),
        sa.Column("number", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("identity", sa.Text(), nullable=False),
        sa.Column("recipe", sa.Text(), nullable=False),
        sa.Column("job_id", sa.Integer()),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("used_at", sa.Double(), nullable=False),
        sa.Column("steps", sa.JSON(), nullable=False),
        sa.Column("was_run", sa.Boolean(), nullable=False, server_default=sa.false()),
        sa.Column("noted", sa.BigInteger(), nullable=False, server_default="0"),
        sa.Column("listing", sa.LargeBinary()),
        sa.UniqueConstraint("output", "identity"),
    )
