"""The rows that come to a later step, as its scan has derived them, a section at a time."""

from collections.abc import Collection

from sqlalchemy import Connection, delete, select, update

from .schema import jobs, sections
from .sql import among, upsert


def versions(db: Connection, job_id: int, submission: str) -> dict[str, str]:
    """By name, of the sections that a scan has checked under this submission."""
    query = select(sections.c.name, sections.c.version)
    return dict(db.execute(query.filter_by(job_id=job_id, submission=submission)).all())


def version_of(db: Connection, job_id: int, name: str, submission: str) -> str | None:
    query = select(sections.c.version).filter_by(job_id=job_id, name=name, submission=submission)
    return db.scalar(query)


def content_of(db: Connection, job_id: int, name: str, submission: str) -> bytes | None:
    query = select(sections.c.content).filter_by(job_id=job_id, name=name, submission=submission)
    return db.scalar(query)


def put(
    db: Connection, job_id: int, name: str, submission: str, version: str, content: bytes
) -> None:
    values = {"submission": submission, "version": version, "content": content}
    row = upsert(db, sections).values(job_id=job_id, name=name, **values)
    db.execute(row.on_conflict_do_update(index_elements=["job_id", "name"], set_=values))


def confirm(db: Connection, job_id: int, names: Collection[str], submission: str) -> None:
    change = update(sections).filter_by(job_id=job_id).where(among(db, sections.c.name, names))
    db.execute(change.values(submission=submission))


def close(db: Connection, job_id: int, derived_from: str | None) -> None:
    """Drop the sections that the job's scan has not met."""
    db.execute(delete(sections).filter_by(job_id=job_id, submission=None))
    db.execute(update(jobs).filter_by(id=job_id).values(derived_from=derived_from))
