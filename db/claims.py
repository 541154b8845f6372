"""The claim that begins an attempt: a shard to write, or the next records that share a batch."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Connection, case, func, insert, select, update

from ..storage.formats.chunk import positions_of
from . import outages, runs, sql_writes, writes
from .rows import AttemptRow, WriteRow
from .schema import (
    AttemptState,
    JobState,
    Mode,
    State,
    attempts,
    jobs,
    records,
    roots,
    sources,
)
from .scope import Scope
from .sql import among, now

_SPARE_RUNS = 16
_MAX_OVERSHOOT = 1.25
_PROBES_OF_REFUSED = 0.125
# What is claimed of a run gets a new id. If an outage sent that behind the rest, bad rows would
# gather at the end, where no good row is left to show that the service is up.
_PUT_BACK_FIRST = case((records.c.chunk_id.is_(None), records.c.id), else_=-records.c.id)


class Claimed(NamedTuple):
    """A record or a run. Workers read its fields often, and a tuple is far quicker than a Row."""

    key: str
    data: str
    outputs: str | None
    line: int | None
    files: str | None
    position: int
    digest: str
    signature: str | None
    origin: str | None
    id: int
    source_id: int
    shard_id: int | None
    chunk_id: int | None
    chunk_number: int
    members: bytes | None
    shift: int
    size: int
    chars: int | None
    mode: str
    declared: int | None
    max_batch: int | None
    refusals: int
    refused_at: float | None
    error: str | None


_CLAIMED = records.c[Claimed._fields]


@dataclass(frozen=True)
class Claimant:
    worker_id: str
    process: str
    lease: float


class Claim(NamedTuple):
    token: str
    root_id: int
    location: str
    isolated: bool
    rows: Sequence[Claimed]
    writes: Sequence[WriteRow]
    is_probe: bool = False
    """Whether its one record is to show if an outage has ended."""

    @property
    def is_for_sql_table(self) -> bool:
        return not (self.rows or self.writes)


class BatchLimits(NamedTuple):
    """How large a batch should be: in records, and in characters of their data."""

    size: int
    chars: int | None
    is_alone: bool
    """Whether the child has no other batch. Only then may it take the suspects for a crash."""
    is_exact: bool = False


def claim(
    db: Connection, job_id: int, scope: Scope, limits: BatchLimits, token: str, claimant: Claimant
) -> Claim | None:
    if earlier := AttemptRow.fetch_first(db, select(attempts).filter_by(token=token)):
        # The transaction is being repeated, and its first run did commit: give the same claim.
        own = _rows(db, among(db, records.c.id, earlier.record_ids), attempt=token)
        held = writes.held_by(db, job_id, token)
        has_work = own or held or sql_writes.is_held_by(db, token)
        return _claim_of(db, token, earlier.root_id, own, held) if has_work else None
    is_deferred = (jobs.c.not_before > now()).label("is_deferred")
    seconds_down = (now() - jobs.c.down_since).label("seconds_down")
    query = select(*jobs.c["state", "batch_ceiling", "wait_reason"], is_deferred, seconds_down)
    job = db.execute(query.filter_by(id=job_id)).first()
    if not job or job.state != JobState.ACTIVE or job.is_deferred:
        return None
    rows: list[Claimed] = []
    if held := writes.acquire(db, job_id, token, writes.due(db, job_id, scope, 1)):
        root_id = held[0].root_id
    elif not (root_id := sql_writes.acquire(db, job_id, token, scope)):
        if job.batch_ceiling:
            limits = limits._replace(size=min(limits.size, job.batch_ceiling), is_exact=True)
        if job.seconds_down is None:
            order = _PUT_BACK_FIRST if job.wait_reason else records.c.id
            rows = _next_batch(db, job_id, scope, limits, order)
        else:
            rows = _probe(db, job_id, scope, job.seconds_down)
        if not rows:
            return None
        root_id = _root_ids(db, rows[:1])[rows[0].source_id]
        change = update(records).where(among(db, records.c.id, [row.id for row in rows]))
        db.execute(change.values(state=State.RUNNING, attempt=token))
    claimed = _claim_of(db, token, root_id, rows, held)
    claimed = claimed._replace(is_probe=bool(rows) and job.seconds_down is not None)
    db.execute(
        insert(attempts).values(
            token=token,
            job_id=job_id,
            root_id=root_id,
            worker_id=claimant.worker_id,
            process=claimant.process,
            state=AttemptState.LIVE,
            isolated=claimed.isolated,
            record_ids=[row.id for row in rows],
            started_at=now(),
            lease_until=now() + claimant.lease,
        )
    )
    return claimed


def _claim_of(
    db: Connection, token: str, root_id: int, rows: list[Claimed], held: list[WriteRow]
) -> Claim:
    location = db.execute(select(roots.c.location).filter_by(id=root_id)).scalar_one()
    return Claim(token, root_id, location, bool(rows and rows[0].max_batch), rows, held)


def _probe(db: Connection, job_id: int, scope: Scope, seconds_down: float) -> list[Claimed]:
    """One record from anywhere, since those that come next may all be bad ones."""
    is_fresh = records.c.refused_at.is_(None)
    # A row that was never refused is the best witness, unless all those that are left are bad.
    kind = is_fresh.asc() if random.random() < _PROBES_OF_REFUSED else is_fresh.desc()
    order = (kind, records.c.size.desc(), func.random())
    query = select(*_CLAIMED).filter_by(job_id=job_id, state=State.PENDING)
    query = query.where(*scope.conditions(db)).order_by(*order).with_for_update(skip_locked=True)
    found = db.execute(query.limit(1)).first()
    if not (found and outages.book_probe(db, job_id, seconds_down)):
        return []
    if (row := Claimed._make(found)).size == 1:
        return [row]
    (id_,) = runs.split(db, runs.get(db, row.id), [[random.choice(positions_of(row))]])
    return _rows(db, id=id_)


def _next_batch(
    db: Connection, job_id: int, scope: Scope, limits: BatchLimits, order: Any
) -> list[Claimed]:
    def pending(limit: int) -> list[Claimed]:
        own = {"job_id": job_id, "state": State.PENDING}
        return _rows(db, *scope.conditions(db), limit=limit, order=order, **own)

    first = next(iter(pending(1)), None)
    if first is None or (first.max_batch and not limits.is_alone):
        return []
    size = min(limits.size, first.max_batch or limits.size)
    # Take a run whole if it is only a little too large, so that its shard is written in one go.
    # Moved rows are always taken by the run, since each batch of them may read a whole shard.
    is_near = not limits.is_exact and first.size <= _MAX_OVERSHOOT * size
    if (is_near or first.mode == Mode.MOVE) and not first.max_batch:
        size = max(size, first.size)
    rows = pending(min(size, size // first.size + _SPARE_RUNS)) if size > first.size else [first]
    root_ids = _root_ids(db, [first, *rows])
    alike = [
        row
        for row in rows
        if (row.mode, row.max_batch) == (first.mode, first.max_batch)
        and root_ids[row.source_id] == root_ids[first.source_id]
    ]
    return _fill(db, alike, size, None if first.mode == Mode.MOVE else limits.chars)


def _fill(db: Connection, rows: list[Claimed], size: int, chars: int | None) -> list[Claimed]:
    taken: list[Claimed] = []
    count = length = 0
    for row in rows:
        chars_each, room = row.chars or len(row.data) or 1, size - count
        if chars:
            at_least = 0 if taken else 1
            room = min(room, max((chars - length) // chars_each, at_least))
        if room < row.size:
            if room > count:  # Split the run only if that more than doubles the batch.
                (id_,) = runs.split(db, runs.get(db, row.id), [positions_of(row)[:room]])
                taken += _rows(db, id=id_)
            break
        taken.append(row)
        count, length = count + row.size, length + chars_each * row.size
    return taken


def _rows(
    db: Connection,
    *conditions: Any,
    limit: int | None = None,
    order: Any = records.c.id,
    **equal: Any,
) -> list[Claimed]:
    query = select(*_CLAIMED).filter_by(**equal).where(*conditions)
    query = query.order_by(records.c.chunk_number, order).with_for_update(skip_locked=True)
    return list(map(Claimed._make, db.execute(query.limit(limit))))


def _root_ids(db: Connection, rows: Sequence[Claimed]) -> dict[int, int]:
    wanted = among(db, sources.c.id, {row.source_id for row in rows})
    return dict(db.execute(select(sources.c.id, sources.c.root_id).where(wanted)).all())
