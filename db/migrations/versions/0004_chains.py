"""What tells a later step that the records of an earlier one have changed, and a job's places."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

_COUNTERS = {"jobs": "pruned", "records": "changes", "shards": "extended"}


def upgrade() -> None:
    for name, kind in {"selection": sa.JSON, "inputs": sa.JSON, "output": sa.Text}.items():
        op.add_column("jobs", sa.Column(name, kind()))
    for table, name in _COUNTERS.items():
        op.add_column(table, sa.Column(name, sa.BigInteger(), nullable=False, server_default="0"))
    # Nothing was ever stored in these.
    op.drop_index("records_of_steps")
    for name in ("lineage", "changed_at"):
        op.execute(f"ALTER TABLE records DROP COLUMN {name}")
