"""Records that go into a table or shards, stored by the thousand.

A block holds their content, and never changes. A run is a row of `records` that gives some of a
block's records one state. When these come to differ, the run is split.
"""

import array
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from isal import isal_zlib
from sqlalchemy import Connection, delete, exists, insert, select, update

from ..common import chunk_size
from ..storage.outputs.inventory import pack_rows, unpack_rows
from . import bad_input, counters
from . import records as single_records
from .ledger import Ledger
from .records import RECORD_ROWS, WriteConflict
from .rows import RunRow
from .schema import State, blocks, records, sources
from .sql import among, insert_rows, is_sqlite

Places = Mapping[int, Collection[int]]
"""Records, as their positions by block."""

_HAS_RUNS = exists().where(records.c.block_id == blocks.c.id)
_CACHED_BLOCKS = 4
_RUNS_PER_PAGE = 256
_COPIED_ON_SPLIT = [column.key for column in records.c if not column.primary_key]


class Listed(NamedTuple):
    """A record in its block."""

    position: int
    key: str
    digest: str
    line: int | None
    outputs: str | None
    files: str | None
    stamp: str | None
    origin: str | None
    """In the mode "move": the shard and the digest under which its result lies."""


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


class NewBlock(NamedTuple):
    segment: int
    listing: bytes
    data: bytes
    chars: int

    @classmethod
    def of(cls, listed: Sequence[Sequence[Any]], data: Sequence[str]) -> "NewBlock":
        text = "\n".join(data).encode()  # JSON has no line breaks of its own.
        packed = pack_rows(listed), isal_zlib.compress(text, 1)
        return cls(listed[0][0] // chunk_size.ROWS, *packed, len(text) // len(data))


class BlockReader:
    """Gives the records of runs. Raises WriteConflict if a scan has replaced them meanwhile."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._listing = functools.lru_cache(_CACHED_BLOCKS)(self._read_listing)
        self.data = functools.lru_cache(_CACHED_BLOCKS)(self._read_data)

    def members(self, run: Any) -> list[Listed]:
        listed = list(map(self._listing(run.block_id).__getitem__, positions_of(run)))
        # The run's input files changed during an attempt, which noted the new digest in the run.
        if run.stamp:
            return [member._replace(stamp=run.stamp, digest=run.digest) for member in listed]
        return listed

    def _read_listing(self, block_id: int) -> dict[int, Listed]:
        listed = unpack_rows(Listed, self._read(block_id, "listing"))
        return {member.position: member for member in listed}

    def _read_data(self, block_id: int) -> dict[int, str]:
        data = isal_zlib.decompress(self._read(block_id, "data")).decode().split("\n")
        return dict(zip(self._listing(block_id), data, strict=True))

    def _read(self, block_id: int, column: str) -> bytes:
        query = select(blocks.c[column]).filter_by(id=block_id)
        if (content := self._ledger.read(lambda db: db.scalar(query))) is None:
            raise WriteConflict
        return content


def positions_of(run: Any) -> list[int]:
    first = run.segment * chunk_size.ROWS
    return [first + offset for offset in array.array("H", run.members)]


def _as_members(positions: Sequence[int]) -> dict[str, Any]:
    members = array.array("H", [position % chunk_size.ROWS for position in positions]).tobytes()
    return {"members": members, "size": len(positions), "position": min(positions)}


def get(db: Connection, run_id: int) -> RunRow:
    return RunRow.fetch_one(db, RECORD_ROWS.filter_by(id=run_id))


def in_segments(db: Connection, source_id: int, first: int, last: int) -> Sequence[RunRow]:
    query = RECORD_ROWS.join(blocks, blocks.c.id == records.c.block_id)
    query = query.where(blocks.c.source_id == source_id, blocks.c.segment.between(first, last))
    return RunRow.fetch_all(db, query.order_by(records.c.block_id))


def of_shard(db: Connection, job_id: int, shard_id: int) -> Sequence[RunRow]:
    query = RECORD_ROWS.filter_by(shard_id=shard_id, job_id=job_id)
    query = query.join(sources, sources.c.id == records.c.source_id)
    in_order = query.order_by(sources.c.rank, *records.c["source_id", "segment", "block_id"])
    return RunRow.fetch_all(db, in_order)


def of_other_jobs(db: Connection, job_ids: Collection[int], shard_id: int) -> Sequence[RunRow]:
    query = RECORD_ROWS.filter_by(shard_id=shard_id).where(records.c.job_id.not_in(job_ids))
    return RunRow.fetch_all(db, query.order_by(records.c.block_id))


def of_source(
    ledger: Ledger, source_id: int, states: Collection[State], first_segment: int = 0
) -> Iterator[RunRow]:
    """A source's runs, block by block, in short transactions."""
    own = (
        select(blocks.c.id).filter_by(source_id=source_id).where(blocks.c.segment >= first_segment)
    )
    ids = ledger.read(lambda db: db.scalars(own.order_by(blocks.c.segment, blocks.c.id)).all())
    for first in range(0, len(ids), _RUNS_PER_PAGE):
        yield from ledger.read(_of_blocks, ids[first : first + _RUNS_PER_PAGE], states)


def _of_blocks(db: Connection, ids: Sequence[int], states: Collection[State]) -> Sequence[RunRow]:
    query = RECORD_ROWS.where(among(db, records.c.block_id, ids), records.c.state.in_(states))
    return RunRow.fetch_all(db, query.order_by(*records.c["segment", "block_id", "id"]))


def block_ids(db: Connection, source_id: int, first: int, last: int) -> set[int]:
    """The blocks that have runs, as `in_segments` finds them."""
    query = select(blocks.c.id).filter_by(source_id=source_id).where(_HAS_RUNS)
    return set(db.scalars(query.where(blocks.c.segment.between(first, last))))


def add(
    db: Connection,
    job_id: int,
    source_id: int,
    block: NewBlock,
    runs: Sequence[NewRun],
) -> None:
    place = {"source_id": source_id, "segment": block.segment}
    row = insert(blocks).values(**place, listing=block.listing, data=block.data)
    block_id = db.scalar(row.returning(blocks.c.id))
    common = {"job_id": job_id, **place, "block_id": block_id, "data": "", "chars": block.chars}
    rows = []
    for shard_id, state, positions in runs:
        own = {"shard_id": shard_id, "digest": bad_input.RUN_DIGEST if state.error else ""}
        rows.append(common | own | state._asdict() | _as_members(positions))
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
    db.execute(update(records).filter_by(id=run.id).values(_as_members(staying)))
    copy = {name: getattr(run, name) for name in _COPIED_ON_SPLIT}
    rows = [copy | _as_members(group) for group in leaving]
    added = insert(records).returning(records.c.id, sort_by_parameter_order=True)
    ids = list(db.scalars(added, rows))
    counters.count_inserted(db, run.job_id, [(run.state, run.differs, run.size - len(staying))])
    return ids if rest else [*ids, run.id]


def isolate(db: Connection, places: Places, states: Collection[State] = tuple(State)) -> list[int]:
    """Split runs so that these records have runs of their own, and give the ids of those.

    Only runs in `states` are touched. A running one is made pending, and its attempt is revoked.
    """
    ids = []
    for run in _lock_runs(db, places, states):
        wanted = set(places[run.block_id])
        if not (inside := [position for position in positions_of(run) if position in wanted]):
            continue
        if run.attempt:
            # The run need not wait for the staging to be withdrawn: a file of parts is named after
            # its attempt, so a late one replaces nothing.
            single_records.revoke_attempts(db, {run.attempt})
            change = update(records).filter_by(id=run.id)
            change = change.values(state=State.PENDING, attempt=None)
            run = RunRow.fetch_one(db, change.returning(records, bad_input.COLUMN))
        ids += split(db, run, [inside])
    return ids


def _lock_runs(
    db: Connection, block_ids: Collection[int], states: Collection[State]
) -> Sequence[RunRow]:
    """All runs of some blocks in some states, which then cannot split until the commit."""
    query = RECORD_ROWS.where(among(db, records.c.block_id, block_ids))
    query = query.where(records.c.state.in_(states)).with_for_update()
    locked = RunRow.fetch_all(db, query) if block_ids else []
    # A PostgreSQL statement that has waited for a claim does not see the runs that it split off.
    while block_ids and not is_sqlite(db):
        before, locked = locked, RunRow.fetch_all(db, query)
        if {*locked} == {*before}:
            break
    return locked


def reopen(db: Connection, places: Places) -> int:
    return single_records.reopen(db, isolate(db, places, [State.DONE]))


def set_state(db: Connection, ids: Collection[int], **values: Any) -> None:
    if ids:
        db.execute(update(records).where(among(db, records.c.id, ids)).values(values))


def remove(db: Connection, ids: Collection[int]) -> None:
    """Delete runs, and the blocks that have none left."""
    if not ids:
        return
    emptied = among(db, blocks.c.id, counters.delete_records(db, ids))
    # Without this lock, two transactions that remove a block's last runs would each leave it.
    db.execute(select(blocks.c.id).where(emptied).with_for_update(key_share=True))
    db.execute(delete(blocks).where(emptied, ~_HAS_RUNS))
