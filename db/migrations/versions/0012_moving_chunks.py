"""A chunk stays as it is when its rows move in the input. Its runs say how far they have moved."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    shift = sa.Column("shift", sa.BigInteger(), nullable=False, server_default="0")
    op.add_column("records", shift)
    op.add_column("chunk_hashes", sa.Column("window_start", sa.BigInteger()))
    op.add_column("chunk_hashes", sa.Column("first_position", sa.BigInteger()))
