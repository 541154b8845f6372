"""A later step keeps the rows that come to it, and columns get the names that the code uses."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


_COLUMNS = [
    ("chunks", "band", "chunk_number"),
    ("records", "band", "chunk_number"),
    *((table, "block_id", "chunk_id") for table in ("records", "chunk_hashes")),
    *((table, "stamp", "signature") for table in ("records", "sources", "shards")),
]


def upgrade() -> None:
    _rename()
    _add_sections()


def _rename() -> None:
    op.rename_table("blocks", "chunks")
    op.rename_table("block_hashes", "chunk_hashes")
    for table, old, new in _COLUMNS:
        op.execute(f"ALTER TABLE {table} RENAME COLUMN {old} TO {new}")
    op.drop_index("blocks_by_place")
    op.drop_index("runs_by_block")
    op.create_index("chunks_by_place", "chunks", ["source_id", "chunk_number"])
    op.execute("CREATE INDEX runs_by_chunk ON records (chunk_id) WHERE chunk_id IS NOT NULL")
    sources = sa.table("sources", sa.column("id"), sa.column("scanned", sa.JSON()))
    for id_, scanned in op.get_bind().execute(sa.select(sources)).all():
        if scanned:
            renamed = {"signature": scanned["stamp"], "digest": scanned["digest"]}
            op.get_bind().execute(sources.update().filter_by(id=id_).values(scanned=renamed))


def _add_sections() -> None:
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
