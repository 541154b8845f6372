"""Applying the diff of a table's records to the ledger."""

import collections
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection

from ...common import chunk_size
from ...common.failpoints import Failpoint
from ...db import Ledger, runs, shards, writes
from ...db.records import WriteConflict
from ...db.runs import NewRun, RunState
from ...db.schema import LISTED, Mode, State
from ...outputs.tables import adoption
from ...results.notes import differs
from ...storage.formats.chunk import NewChunk, PlainFacts, Positioned
from ...storage.scratch import Scratch
from ..diff.findings import Finding, state_for
from ..diff.row_diff import RowWindow
from ..diff.table_view import Filling, TableView
from ..settings import Settings
from .entries import PlainRows, in_batch_order

_CHUNK_CHARS = 16 << 20
_DONE = (State.DONE, Mode.COMPUTE)


class _PlannedChunk(NamedTuple):
    chunk: NewChunk
    runs: Sequence[tuple[int | str, RunState, Positioned]]
    """Each run's shard, its state and its positions. A shard that is yet to be added is a path."""


class RowChanges:
    def __init__(self, ledger: Ledger, job_id: int, token: str, settings: Settings) -> None:
        self._ledger, self._job_id, self._token, self._settings = ledger, job_id, token, settings
        self.fills_to = 0
        """A new shard with fewer ids than this takes those of the next windows too."""

    def _write_values(self, table: TableView) -> dict[str, Any]:
        values = {"scan": self._token, "schema": table.schema_digest}
        has_consent = self._settings.overwrite or self._settings.adopt
        return values | ({"may_overwrite": True} if has_consent else {})

    def set_up(
        self, table: TableView, register_source: Callable[[Connection, int], object]
    ) -> None:
        """Give the ledger a new table, a new schema, and the files that are taken over."""
        shard_ids = {shard.path: id_ for id_, shard in table.shards.items()}
        arrivals, taken = [], Scratch(0)
        for found in table.found:
            held = [] if table.is_whole else [info.key for info in found.rows]
            placed = table.shards_of(held).keys() | taken.get(held).keys()
            keys = [key for key in dict.fromkeys(held) if key not in placed]
            taken.add(zip(keys))
            is_flawed = found.is_damaged or len(keys) < len(held)
            arrivals.append((found, shards.pack_keys(keys), is_flawed))

        def set_up(db: Connection) -> None:
            assert table.root.id
            row = shards.lock_table(db, table.root.id, table.name)
            ids, rewritten = dict(shard_ids), []
            as_found = (table.row.schema if table.row else None, table.shard_counts)
            if (row.schema, shards.counts(db, row.id)) != as_found:
                raise WriteConflict
            register_source(db, row.id)  # From here on, other jobs see that this one is writing.
            if table.is_whole and not ids:
                ids[table.name] = shards.add(db, row.id, table.name, None)
            for found, keys, is_flawed in arrivals:
                shard_id = ids.get(found.path) or shards.add(db, row.id, found.path, keys)
                shard = shards.get(db, shard_id)
                assert shard
                adoption.register(db, found, shard, self._job_id, self._token)
                if is_flawed:
                    rewritten.append(shard_id)
            if table.differences:  # No shard of the old schema may stay.
                rewritten = [s.id for s in shards.of_table(db, row.id) if s.file_recipe is not None]
            if table.schema:
                shards.set_schema(db, row.id, table.schema)
            writes.register(db, self._job_id, dict.fromkeys(rewritten), **self._write_values(table))
            writes.request(db, self._job_id, rewritten, must_rewrite=True)

        self._ledger.write(set_up)

    def begin(self, db: Connection, table: TableView, inputs: Mapping[str, str] | None) -> None:
        """Request the writes that are due whatever the diff of the records finds."""
        due = table.shards_to_check | {write.id for write in table.own.values() if write.trouble}
        values = self._write_values(table)
        if table.is_whole:
            (shard_id,) = table.shards
            own = table.own.get(shard_id)
            if own is None or own.inputs != inputs:
                due.add(shard_id)
            values |= {"inputs": inputs, "may_preview": bool(self._settings.limit)}
        shards.forget_types(db, table.with_other_columns)
        registered = table.shards if table.is_whole else due
        writes.register(db, self._job_id, dict.fromkeys(registered), **values)
        writes.request(db, self._job_id, due)

    def apply(self, window: RowWindow) -> None:
        chunks = [_chunk_of(some, self._settings) for some in _by_chunk(window.findings)]
        mode = Mode.OVERWRITE if self._settings.overwrite else Mode.COMPUTE
        for some, state in [(window.new, (State.PENDING, mode)), (window.found, _DONE)]:
            chunks += (_chunk_of_plain_rows(rows, min(window.shard_ids), *state) for rows in some)
        Failpoint.BEFORE_ROWS_APPLIED.reach()
        grown = self._ledger.write(self._apply, window, chunks)
        window.table.note_added([shard.shard_id for shard in grown])
        for shard in grown:
            window.table.filling = shard if self._has_room(shard) else None

    def _has_room(self, shard: Filling) -> bool:
        return len(shard.keys) < self.fills_to

    def _apply(
        self, db: Connection, window: RowWindow, chunks: list[_PlannedChunk]
    ) -> list[Filling]:
        """Gives the shards that are new or have gained ids."""
        table, job_id = window.table, self._job_id
        assert table.root.id
        shards.lock_table(db, table.root.id, table.name)
        counts = shards.counts(db, table.id)
        if (window.new_shards or window.extended) and counts != table.shard_counts:
            raise WriteConflict
        around = runs.in_chunks(db, window.source_id, *window.chunk_numbers)
        if runs.placements(around) != window.placements:
            raise WriteConflict
        # A row that was found current may be on its way out of a shard that is being written.
        checksums = {id_: table.contents_of(id_).checksum for id_ in window.shard_ids}
        unwritten = window.unwritten | shards.lock_changed(db, checksums)
        if table.is_whole and (chunks or window.moved or window.replaced):
            unwritten = set(table.shards)
            writes.revoke_writers(db, job_id, table.shards)
        runs.isolate(db, window.straddling, LISTED)
        runs.make_way(db, window.replaced, [chunk.id for chunk in window.moved])
        for moved in window.moved:
            runs.move(db, job_id, window.source_id, min(window.shard_ids), moved)
        set_aside(db, window.displaced)
        ids: dict[Any, Any] = {
            path: shards.add(db, table.id, path, shards.pack_keys(keys))
            for path, keys in window.new_shards.items()
        }

        def id_of(shard: Any) -> int:
            return ids.get(shard) or shard

        for chunk, planned in chunks:
            placed = [NewRun(id_of(shard), state, order) for shard, state, order in planned]
            runs.add(db, job_id, window.source_id, chunk, placed)
        values = self._write_values(table)
        writes.register(db, job_id, checksums, **values)
        grown = [Filling(ids[path], keys) for path, keys in window.new_shards.items()]
        if window.extended:
            shards.extend(db, window.extended.shard_id, shards.pack_keys(window.extended.keys))
            grown.insert(0, window.extended)
        # A shard that gets no more ids need not wait for the end of the scan.
        full = [shard.shard_id for shard in grown if not self._has_room(shard)]
        writes.register(db, job_id, dict.fromkeys(full), **values | {"scan": None})
        filling = [shard.shard_id for shard in grown if self._has_room(shard)]
        writes.register(db, job_id, dict.fromkeys(filling), **values)
        writes.request(db, job_id, set(map(id_of, unwritten)))
        return grown

    def note_taken_ids(
        self, db: Connection, table: TableView, taken: Mapping[int, list[str] | None]
    ) -> None:
        for shard_id, ids in taken.items():
            shards.set_taken_ids(db, shard_id, ids)
        writes.register(db, self._job_id, dict.fromkeys(taken), **self._write_values(table))
        writes.request(db, self._job_id, taken, must_rewrite=True)

    def cut_off(self, db: Connection, table_shards: Collection[int], tail: runs.Positions) -> None:
        """Drop records of a table that is one file, which follows its input exactly."""
        writes.revoke_writers(db, self._job_id, table_shards)
        runs.remove(db, runs.isolate(db, tail, LISTED))
        writes.request(db, self._job_id, table_shards)


def set_aside(db: Connection, places: runs.Positions) -> None:
    ids = runs.isolate(db, places, LISTED)
    nothing = {"error": None, "result": None, "differs": 0, "is_kept": False}
    runs.set_state(db, ids, state=State.GONE, mode=Mode.COMPUTE, **nothing)


def _by_chunk(findings: list[Finding]) -> list[list[Finding]]:
    found = []
    for _, grouped in itertools.groupby(findings, lambda f: f.entry.position // chunk_size.ROWS):
        some = list(grouped)
        step = max(1, len(some) * _CHUNK_CHARS // sum([len(f.entry.data) for f in some]))
        found += [some[first : first + step] for first in range(0, len(some), step)]
    return found


def _chunk_of(findings: list[Finding], settings: Settings) -> _PlannedChunk:
    # Findings that are alike are decided once, since a chunk has thousands.
    listed, groups = [], collections.defaultdict(list)
    for f in findings:
        e = f.entry
        listed.append((e.position, e.key, e.digest, e.line, e.outputs, e.files, e.signature))
        groups[f.shard, f.reason, f.is_copy, f.has_files, f.result, e.selected, e.problem].append(f)
    by_run = collections.defaultdict(list)
    for alike in groups.values():
        first = alike[0]
        state, mode = state_for(first, settings)
        error = first.entry.problem if state == State.FAILED else None
        common = RunState(state.value, mode.value, error, first.result, int(differs(first.result)))
        # Selected records get runs of their own, since a claim takes or leaves a run as a whole.
        by_run[first.shard, common, first.entry.selected] += [f.entry for f in alike]
    planned = [
        (shard, common, [entry.position for entry in in_batch_order(entries)])
        for (shard, common, _), entries in by_run.items()
    ]
    data = "\n".join([finding.entry.data for finding in findings])  # JSON has no line breaks.
    return _PlannedChunk(NewChunk.of(list(zip(*listed, strict=True)), data.encode()), planned)


def _chunk_of_plain_rows(rows: PlainRows, shard_id: int, state: State, mode: Mode) -> _PlannedChunk:
    first, last = int(rows.positions[0]), int(rows.positions[-1])
    window = (rows.window.digest, rows.window.positions.start) if rows.window else (None, None)
    facts = PlainFacts(rows.hashes.tobytes(), first if last - first < len(rows) else None, *window)
    chunk = NewChunk.of_plain_rows(rows.positions, rows.keys, rows.lines, rows.data, facts)
    common = RunState(state.value, mode.value, None, None, 0)
    return _PlannedChunk(chunk, [(shard_id, common, rows.positions)])
