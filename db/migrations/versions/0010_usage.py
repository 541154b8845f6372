"""The ledger counts the tokens of calls, and jobs have prices and budgets."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"

_COUNTERS = (
    *("calls", "known_calls", "unknown_calls", "open_calls", "input_tokens", "output_tokens"),
    *("guessed_input", "guessed_output", "held_input", "held_output"),
)


def upgrade() -> None:
    op.add_column("jobs", sa.Column("prices", sa.JSON(none_as_null=True)))
    op.add_column("jobs", sa.Column("budget", sa.JSON(none_as_null=True)))
    op.create_table(
        "meters",
        sa.Column("id", sa.Text(), primary_key=True),
        *(sa.Column(n, sa.Text(), nullable=False) for n in ("command", "target", "recipe")),
        sa.Column("process", sa.Text(), nullable=False),
        sa.Column("seen_at", sa.Double(), nullable=False),
        *(sa.Column(n, sa.BigInteger(), nullable=False, server_default="0") for n in _COUNTERS),
    )
    op.create_index("meters_by_recipe", "meters", ["recipe"])
