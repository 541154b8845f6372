"""Records that go into a table or shards, stored by the thousand.

A chunk holds their content, and never changes. A run is a row of `records` that gives some of a
chunk's records their positions and one state. When these come to differ, the run is split.
"""

import collections
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, delete, exists, insert, select, update

from ..storage.formats.chunk import MovedChunk, NewChunk, Positioned, as_members, positions_of
from . import bad_input, counters
from . import records as single_records
from .ledger import Ledger
from .records import RECORD_ROWS, WriteConflict
from .rows import RunRow
from .schema import LISTED, Mode, State, chunk_hashes, chunks, records, sources
from .sql import among, insert_rows, is_sqlite

Positions = Mapping[int, Collection[int]]
"""Records, as their positions by chunk."""

_HAS_RUNS = exists().where(records.c.chunk_id == chunks.c.id)
_HAS_WINDOW = exists().where(
    chunk_hashes.c.chunk_id == chunks.c.id, chunk_hashes.c.window.is_not(None)
)
_ADD_CHUNK, _ADD_HASHES = insert(chunks).returning(chunks.c.id), insert(chunk_hashes)
_RUNS_PER_PAGE = 256
_COPIED_ON_SPLIT = [column.key for column in records.c if not column.primary_key]
_IN_CHUNKS = (
    RECORD_ROWS.join(chunks, chunks.c.id == records.c.chunk_id)
    .where(chunks.c.source_id == bindparam("source"))
    .where(chunks.c.chunk_number.between(bindparam("before"), bindparam("last")))
    .where(records.c.chunk_number.between(bindparam("first"), bindparam("last")))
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
    positions: Positioned


def get(db: Connection, run_id: int) -> RunRow:
    return RunRow.fetch_one(db, RECORD_ROWS.filter_by(id=run_id))


def in_chunks(db: Connection, source_id: int, first: int, last: int) -> Sequence[RunRow]:
    numbers = {"before": first - 1, "first": first, "last": last}
    return RunRow.fetch_all(db, _IN_CHUNKS, source=source_id, **numbers)


def placements(some: Iterable[RunRow]) -> set[tuple[int, int]]:
    """It changes when a scan adds, removes or moves a chunk, and not when a worker splits a run."""
    return {(run.chunk_id, run.shift) for run in some}


def chunks_by_window(db: Connection, source_id: int) -> dict[str, list[int]]:
    """The ids of a source's chunks, by the digest of the window that they were read with."""
    query = select(chunk_hashes.c.window, chunks.c.id).where(chunks.c.source_id == source_id)
    found = collections.defaultdict(list)
    for window, chunk_id in db.execute(query.where(chunk_hashes.c.chunk_id == chunks.c.id)):
        found[window].append(chunk_id)
    return dict(found)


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
        .where(chunks.c.chunk_number >= first_chunk - 1)
    )
    ids = ledger.read(lambda db: db.scalars(own.order_by(chunks.c.chunk_number, chunks.c.id)).all())
    for first in range(0, len(ids), _RUNS_PER_PAGE):
        yield from ledger.read(_of_chunks, ids[first : first + _RUNS_PER_PAGE], states)


def _of_chunks(db: Connection, ids: Sequence[int], states: Collection[State]) -> Sequence[RunRow]:
    query = RECORD_ROWS.where(among(db, records.c.chunk_id, ids), records.c.state.in_(states))
    return RunRow.fetch_all(db, query.order_by(*records.c["chunk_number", "chunk_id", "id"]))


def add(
    db: Connection,
    job_id: int,
    source_id: int,
    chunk: NewChunk,
    runs: Sequence[NewRun],
) -> None:
    place = {"source_id": source_id, "chunk_number": chunk.chunk_number}
    chunk_id = db.scalar(_ADD_CHUNK, place | {"listing": chunk.listing, "data": chunk.data})
    if chunk.plain:
        db.execute(_ADD_HASHES, {"chunk_id": chunk_id, **chunk.plain._asdict()})
    _add_runs(db, job_id, runs, source_id=source_id, chunk_id=chunk_id, chars=chunk.chars)


def move(db: Connection, job_id: int, source_id: int, shard_id: int, chunk: MovedChunk) -> None:
    """Give the done records of a chunk without runs their new positions."""
    locked = select(chunks.c.chunk_number).filter_by(id=chunk.id).with_for_update(key_share=True)
    if (number := db.scalar(locked)) is None:
        raise WriteConflict
    if number != chunk.chunk_number:  # SQLite would go through all of the row.
        db.execute(update(chunks).filter_by(id=chunk.id).values(chunk_number=chunk.chunk_number))
    done = RunState(State.DONE.value, Mode.COMPUTE.value, None, None, 0)
    runs = [NewRun(shard_id, done, positions) for positions in chunk.runs]
    own = {"source_id": source_id, "chunk_id": chunk.id, "chars": chunk.chars}
    _add_runs(db, job_id, runs, **own, shift=chunk.shift)


def _add_runs(db: Connection, job_id: int, runs: Sequence[NewRun], **common: Any) -> None:
    rows = []
    for shard_id, state, positions in runs:
        own = {"job_id": job_id, "shard_id": shard_id, "data": ""}
        own["digest"] = bad_input.RUN_DIGEST if state.error else ""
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
    if ids:
        _drop_unused(db, among(db, chunks.c.id, counters.delete_records(db, ids)))


def make_way(db: Connection, places: Positions, moving: Collection[int]) -> None:
    """Delete the records at some places, and those of the `moving` chunks.

    A chunk that has a window stays until `drop_unused_chunks`, as its rows may come further down.
    """
    leaving = _lock_runs(db, moving, tuple(State))
    single_records.revoke_attempts(db, {run.attempt for run in leaving})
    if ids := [*(run.id for run in leaving), *isolate(db, places, LISTED)]:
        emptied = among(db, chunks.c.id, counters.delete_records(db, ids))
        _drop_unused(db, emptied, ~_HAS_WINDOW)


def drop_unused_chunks(db: Connection, job_id: int) -> None:
    _drop_unused(db, chunks.c.source_id.in_(select(sources.c.id).filter_by(job_id=job_id)))


def _drop_unused(db: Connection, *among_these: Any) -> None:
    # Without this lock, two transactions that remove a chunk's last runs would each leave it.
    db.execute(select(chunks.c.id).where(*among_these).with_for_update(key_share=True))
    unused = delete(chunks).where(*among_these, ~_HAS_RUNS)
    gone = db.scalars(unused.returning(chunks.c.id)).all()
    db.execute(delete(chunk_hashes).where(among(db, chunk_hashes.c.chunk_id, gone)))
