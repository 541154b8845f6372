"""The rows that come to a later step, as its scan has derived them, a section at a time."""

from collections.abc import Collection

from sqlalchemy import Connection, bindparam, delete, select, update

from .schema import jobs, sections
from .sql import among, upsert

_CHECKED = (sections.c.job_id == bindparam("job"), sections.c.submission == bindparam("submission"))
_VERSIONS = select(sections.c.name, sections.c.version).where(*_CHECKED)
_VERSION, _CONTENT = (
    select(column).where(*_CHECKED, sections.c.name == bindparam("name"))
    for column in sections.c["version", "content"]
)


def versions(db: Connection, job_id: int, submission: str) -> dict[str, str]:
    """By name, of the sections that a scan has checked under this submission."""
    return dict(db.execute(_VERSIONS, {"job": job_id, "submission": submission}).all())


def version_of(db: Connection, job_id: int, name: str, submission: str) -> str | None:
    return db.scalar(_VERSION, {"job": job_id, "name": name, "submission": submission})


def content_of(db: Connection, job_id: int, name: str, submission: str) -> bytes | None:
    return db.scalar(_CONTENT, {"job": job_id, "name": name, "submission": submission})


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
