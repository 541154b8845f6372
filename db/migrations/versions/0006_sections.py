"""A later step keeps the rows that come to it."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("derived_from", sa.Text()))
    op.create_table(
        "sections",
        sa.Column("job_id", sa.Integer(), primary_key=True),
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("version", sa.Text(), nullable=False),
        sa.Column("submission", sa.Text()),
        sa.Column("content", sa.LargeBinary(), nullable=False),
    )
    # An unfinished later step scans once more, since its table is written from what that derives.
    op.execute("""
        INSERT INTO scans (token, job_id, process, selection, lease_until)
        SELECT 'follow-' || id, id, '', '', 0 FROM jobs
        WHERE follow IS NOT NULL AND 'follow-' || id NOT IN (SELECT token FROM scans) AND (
            done + failed < total OR id IN (SELECT job_id FROM writes WHERE changes > written)
        )
    """)
