"""The ledger tells an outage of a service from the refusals of single records."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("down_since", sa.Double()))
    op.add_column("jobs", sa.Column("max_outage", sa.Double()))
    op.add_column(
        "jobs", sa.Column("refused_before", sa.BigInteger(), nullable=False, server_default="0")
    )
    op.add_column("records", sa.Column("refused_at", sa.Double()))
    op.add_column(
        "records", sa.Column("refusals", sa.Integer(), nullable=False, server_default="0")
    )
