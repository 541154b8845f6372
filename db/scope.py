"""The records of a job that --start, --end and --limit select."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, and_, bindparam, or_, select

from ..common import chunk_size
from .schema import jobs, records
from .sql import among

_SELECTION = select(jobs.c.selection).filter_by(id=bindparam("job"))


@dataclass(frozen=True)
class Scope:
    start: int = 0
    end: int | None = None
    sources: tuple[int, ...] | None = None
    """The sources that a limit takes from start to end. None for all."""
    cut: tuple[int, int] | None = None
    """The source in which a limit ran out, and the position at which it did."""

    @property
    def is_whole(self) -> bool:
        return self == Scope()

    def conditions(self, db: Connection) -> list[Any]:
        """The WHERE clauses.

        They can test a run by one position, as scans split runs at the edges.
        """
        found = [records.c.chunk_number >= self.start // chunk_size.ROWS]
        if self.start:
            found.append(records.c.position >= self.start)
        if self.end is not None:
            found += [
                records.c.chunk_number <= self.end // chunk_size.ROWS,
                records.c.position < self.end,
            ]
        if self.sources is not None:
            source, position = self.cut or (0, 0)
            in_cut = and_(records.c.source_id == source, records.c.position < position)
            found.append(or_(among(db, records.c.source_id, self.sources), in_cut))
        return found


WHOLE = Scope()
PREVIEW = Scope(end=2**31 - 1)
"""The scope of a later step under --limit. It takes every row that comes, but is not whole."""


def selection_of(db: Connection, job_id: int) -> Scope:
    """The scope of a job's last scan."""
    found = db.scalar(_SELECTION, {"job": job_id}) or {}
    values: dict[str, Any] = {n: tuple(v) if isinstance(v, list) else v for n, v in found.items()}
    return Scope(**values)
