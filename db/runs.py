"""Records that go into a table or shards, stored by the thousand.

A chunk holds their content, and never changes. A run is a row of `records` that gives some of a
chunk's records one state. When these come to differ, the run is split.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, delete, exists, insert, select, update

from ..storage.formats.chunk import NewChunk, as_members, positions_of
from . import bad_input, counters
from . import records as single_records
from .ledger import Ledger
from .records import RECORD_ROWS
from .rows import RunRow
from .schema import Mode, State, chunk_hashes, chunks, records, sources
from .sql import among, insert_rows, is_sqlite

Positions = Mapping[int, Collection[int]]
"""Records, as their positions by chunk."""

_HAS_RUNS = exists().where(records.c.chunk_id == chunks.c.id)
_RUNS_PER_PAGE = 256
_COPIED_ON_SPLIT = [column.key for column in records.c if not column.primary_key]
_IN_CHUNKS = (
    RECORD_ROWS.join(chunks, chunks.c.id == records.c.chunk_id)
    .where(chunks.c.source_id == bindparam("source"))
    .where(chunks.c.chunk_number.between(bindparam("first"), bindparam("last")))
    .order_by(records.c.chunk_id)
)


class RunState(NamedTuple):
    """What the records of a new run have in common, beside their shard."""

    state: str
    mode: str
    error: str | None
    """Set if their input is bad, which is the only way for a new run to have failed."""
    result: str | None
    differs: int


class NewRun(NamedTuple):
    shard_id: int
    state: RunState
    positions: Sequence[int]


def get(db: Connection, run_id: int) -> RunRow:
    return RunRow.fetch_one(db, RECORD_ROWS.filter_by(id=run_id))


def in_chunks(db: Connection, source_id: int, first: int, last: int) -> Sequence[RunRow]:
    return RunRow.fetch_all(db, _IN_CHUNKS, source=source_id, first=first, last=last)


def of_shard(db: Connection, job_id: int, shard_id: int) -> Sequence[RunRow]:
    query = RECORD_ROWS.filter_by(shard_id=shard_id, job_id=job_id)
    query = query.join(sources, sources.c.id == records.c.source_id)
    in_order = query.order_by(sources.c.rank, *records.c["source_id", "chunk_number", "chunk_id"])
    return RunRow.fetch_all(db, in_order)


def of_other_jobs(db: Connection, job_ids: Collection[int], shard_id: int) -> Sequence[RunRow]:
    query = RECORD_ROWS.filter_by(shard_id=shard_id).where(records.c.job_id.not_in(job_ids))
    return RunRow.fetch_all(db, query.order_by(records.c.chunk_id))


def any_kept(db: Connection, shard_ids: Collection[int]) -> bool:
    query = select(records.c.id).filter_by(state=State.GONE, is_kept=True)
    return db.scalar(query.where(among(db, records.c.shard_id, shard_ids)).limit(1)) is not None


def leaving(db: Connection, shard_id: int) -> Sequence[RunRow]:
    """The gone records of any job that the shard's next write is to leave out."""
    query = RECORD_ROWS.filter_by(shard_id=shard_id, state=State.GONE)
    return RunRow.fetch_all(db, query.where(records.c.mode.in_([Mode.MOVE, Mode.PRUNE])))


def note_left(db: Connection, ids: Collection[int]) -> None:
    if ids:
        gone = (among(db, records.c.id, ids), records.c.state == State.GONE)
        remove(db, db.scalars(select(records.c.id).where(*gone).filter_by(mode=Mode.PRUNE)).all())
        db.execute(update(records).where(*gone).values(mode=Mode.COMPUTE))


def of_source(
    ledger: Ledger, source_id: int, states: Collection[State], first_chunk: int = 0
) -> Iterator[RunRow]:
    """A source's runs, chunk by chunk, in short transactions."""
    own = (
        select(chunks.c.id)
        .filter_by(source_id=source_id)
        .where(chunks.c.chunk_number >= first_chunk)
    )
    ids = ledger.read(lambda db: db.scalars(own.order_by(chunks.c.chunk_number, chunks.c.id)).all())
    for first in range(0, len(ids), _RUNS_PER_PAGE):
        yield from ledger.read(_of_chunks, ids[first : first + _RUNS_PER_PAGE], states)


def _of_chunks(db: Connection, ids: Sequence[int], states: Collection[State]) -> Sequence[RunRow]:
    query = RECORD_ROWS.where(among(db, records.c.chunk_id, ids), records.c.state.in_(states))
    return RunRow.fetch_all(db, query.order_by(*records.c["chunk_number", "chunk_id", "id"]))


def chunk_ids(db: Connection, source_id: int, first: int, last: int) -> set[int]:
    """The chunks that have runs, as `in_chunks` finds them."""
    query = select(chunks.c.id).filter_by(source_id=source_id).where(_HAS_RUNS)
    return set(db.scalars(query.where(chunks.c.chunk_number.between(first, last))))


def add(
    db: Connection,
    job_id: int,
    source_id: int,
    chunk: NewChunk,
    runs: Sequence[NewRun],
) -> None:
    place = {"source_id": source_id, "chunk_number": chunk.chunk_number}
    row = insert(chunks).values(**place, listing=chunk.listing, data=chunk.data)
    chunk_id = db.scalar(row.returning(chunks.c.id))
    if chunk.hashes:
        hashes = {"hashes": chunk.hashes, "window": chunk.window}
        db.execute(insert(chunk_hashes).values(chunk_id=chunk_id, **hashes))
    common = {"job_id": job_id, **place, "chunk_id": chunk_id, "data": "", "chars": chunk.chars}
    rows = []
    for shard_id, state, positions in runs:
        own = {"shard_id": shard_id, "digest": bad_input.RUN_DIGEST if state.error else ""}
        rows.append(common | own | state._asdict() | as_members(positions))
    insert_rows(db, records, list(rows[0]), [list(row.values()) for row in rows])
    counters.count_inserted(
        db, job_id, [(row["state"], row["differs"], row["size"]) for row in rows]
    )


def split(db: Connection, run: RunRow, groups: Sequence[Sequence[int]]) -> list[int]:
    """Give each group of a run's positions a run of its own, in the same state. Gives their ids."""
    taken = {position for group in groups for position in group}
    rest = [position for position in positions_of(run) if position not in taken]
    staying, leaving = (rest, groups) if rest else (groups[-1], groups[:-1])
    if not leaving:
        return [run.id]
    db.execute(update(records).filter_by(id=run.id).values(as_members(staying)))
    copy = {name: getattr(run, name) for name in _COPIED_ON_SPLIT}
    rows = [copy | as_members(group) for group in leaving]
    added = insert(records).returning(records.c.id, sort_by_parameter_order=True)
    ids = list(db.scalars(added, rows))
    counters.count_inserted(db, run.job_id, [(run.state, run.differs, run.size - len(staying))])
    return ids if rest else [*ids, run.id]


def isolate(
    db: Connection, places: Positions, states: Collection[State] = tuple(State)
) -> list[int]:
    """Split runs so that these records have runs of their own, and give the ids of those.

    Only runs in `states` are touched. A running one is made pending, and its attempt is revoked.
    """
    ids = []
    for run in _lock_runs(db, places, states):
        wanted = set(places[run.chunk_id])
        if not (inside := [position for position in positions_of(run) if position in wanted]):
            continue
        if run.attempt:
            # The run need not wait for the staging to be withdrawn: a pack is named after its
            # attempt, so a late one replaces nothing.
            single_records.revoke_attempts(db, {run.attempt})
            change = update(records).filter_by(id=run.id)
            change = change.values(state=State.PENDING, attempt=None)
            run = RunRow.fetch_one(db, change.returning(records, bad_input.COLUMN))
        ids += split(db, run, [inside])
    return ids


def _lock_runs(
    db: Connection, chunk_ids: Collection[int], states: Collection[State]
) -> Sequence[RunRow]:
    """All runs of some chunks in some states, which then cannot split until the commit."""
    query = RECORD_ROWS.where(among(db, records.c.chunk_id, chunk_ids))
    query = query.where(records.c.state.in_(states)).with_for_update()
    locked = RunRow.fetch_all(db, query) if chunk_ids else []
    # A PostgreSQL statement that has waited for a claim does not see the runs that it split off.
    while chunk_ids and not is_sqlite(db):
        before, locked = locked, RunRow.fetch_all(db, query)
        if {*locked} == {*before}:
            break
    return locked


def reopen(db: Connection, places: Positions) -> int:
    return single_records.reopen(db, isolate(db, places, [State.DONE]))


def set_state(db: Connection, ids: Collection[int], **values: Any) -> None:
    if ids:
        db.execute(update(records).where(among(db, records.c.id, ids)).values(values))


def remove(db: Connection, ids: Collection[int]) -> None:
    """Delete runs, and the chunks that have none left."""
    if not ids:
        return
    emptied = among(db, chunks.c.id, counters.delete_records(db, ids))
    # Without this lock, two transactions that remove a chunk's last runs would each leave it.
    db.execute(select(chunks.c.id).where(emptied).with_for_update(key_share=True))
    gone = db.scalars(delete(chunks).where(emptied, ~_HAS_RUNS).returning(chunks.c.id)).all()
    db.execute(delete(chunk_hashes).where(among(db, chunk_hashes.c.chunk_id, gone)))
