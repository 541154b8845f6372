"""What a step has made of a chunk's rows, as far as its batches have committed."""

import collections
import contextlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ...db import Ledger, bad_input, chunks, jobs, scans, writes
from ...db.blocks import BlockReader
from ...db.chunks import Extent
from ...db.records import WriteConflict
from ...db.rows import RecordOrRun, RecordRow, SourceRow
from ...db.schema import State
from ...results import lookup
from ...storage.digests import stamp_files
from ...storage.formats.block import Listed
from ...storage.paths import remap
from ...tasks.contract.task import Cells
from ...tasks.rows.pieces import piece_id
from ..diff.freshness import output_paths
from ..diff.ownership import REPEATS
from ..scan.entries import Entry, without_contents, without_row_number
from ..status.results import BLOCKED
from .rows import Layer, RowState, StepRow
from .steps import Chunk, ChunkCache, Step

_KEPT_CHUNKS = 3
_OPEN_SHARDS = 8
Made = Cells | list[Cells]
_Place = tuple[tuple[int, int], int]
"""Identifies a result: the id and `changes` of its row in the ledger, and its position."""


class LedgerRecord(NamedTuple):
    """A record as the ledger holds it. `row` is its own, or that of its run."""

    position: int
    key: str
    digest: str
    line: int | None
    files: str | None
    stamp: str | None
    outputs: str | None
    row: RecordOrRun
    is_done: bool
    shard_id: int | None
    place: _Place

    @property
    def is_bad_input(self) -> bool:
        return bad_input.is_marked(self.digest)


class Results:
    def __init__(self, ledger: Ledger, step: Step, *, is_read: bool) -> None:
        """Unless it `is_read`, only the states of its records are looked at."""
        self._ledger, self._step = ledger, step
        self._is_read = is_read or not step.task.keeps_rows
        self.has_split = False
        """Whether it was seen to make several rows of one."""
        self._sources: dict[str, SourceRow] = {}
        self._extents: dict[int, list[Extent]] = {}
        self._counters: object = None
        self._blocks, self._has_schema = BlockReader(ledger), False
        self._stores: dict[int, lookup.Results] = {}
        self._made = ChunkCache[_Place, Made](_KEPT_CHUNKS)

    def look(self, *, closely: bool) -> None:
        """Read the job's progress. Unless `closely`, skip that if its counters have not changed."""
        if not (job := self._step.job and self._ledger.read(jobs.get, self._step.job.id)):
            return
        counters = (job.total, job.done, job.failed, job.computed)
        if closely or counters != self._counters:
            self._counters, self._extents = counters, collections.defaultdict(list)
            for extent in self._ledger.read(chunks.extents, job.id):
                self._extents[extent.source_id].append(extent)
            self._sources = {row.name: row for row in self._ledger.read(scans.sources_of, job.id)}

    def _source(self, chunk: Chunk) -> SourceRow | None:
        return self._sources.get(chunk.name if self._step.streams else chunk.source)

    def location(self, chunk: Chunk) -> str:
        source = self._source(chunk)
        assert source
        return source.location

    def knows(self, chunk: Chunk) -> bool:
        return self._source(chunk) is not None

    def _extents_of(self, chunk: Chunk) -> list[Extent]:
        found = self._extents.get(source.id, []) if (source := self._source(chunk)) else []
        return [extent for extent in found if self._step.streams or extent.segment == chunk.segment]

    def mark(self, chunk: Chunk) -> list[Any]:
        """A value that changes whenever the step's results for the chunk may have."""
        return [self._step.number, *(extent.tally for extent in self._extents_of(chunk))]

    def held(self, chunk: Chunk) -> list[LedgerRecord]:
        """The chunk's records by position, without those that a scan is replacing."""
        rows = [
            row for e in self._extents_of(chunk) for row in self._ledger.read(chunks.rows_in, e)
        ]
        found = {}
        # A record that is set aside under --limit may still have the position of another.
        for row in sorted(rows, key=lambda row: row.state != State.UNSELECTED):
            with contextlib.suppress(WriteConflict):
                listed = self._blocks.members(row) if row.key is None else [_as_listed(row)]
                common = (row.outputs, row, row.state == State.DONE, row.shard_id)
                version = (row.id, row.changes)
                for position, key, digest, line, _, files, stamp in listed:
                    found[position] = LedgerRecord._make(
                        (position, key, digest, line, files, stamp, *common, (version, position))
                    )
        return [found[position] for position in sorted(found)]

    def take_schema(self, sources: Iterable[Any]) -> None:
        """Give the task the schema of its shards, which it needs to list its records."""
        if not self._has_schema:
            own = self._ledger.read(writes.of_job, self._step.job.id) if self._step.job else ()
            for source in sources:
                if source.schema:
                    source.schema(own[0].table_schema if own else None)
            self._has_schema = bool(own)

    def match(
        self, chunk: Chunk, entries: Sequence[Entry], *, stats: bool
    ) -> list[LedgerRecord | None]:
        """The record that the job has for each entry. With `stats`, its files must be as noted.

        Only a plan, which passes nothing on, may take an equal row's record.
        """
        held = self.held(chunk)
        at = {record.position: record for record in held}

        def identity(key: str, digest: str, files: str | None) -> tuple[Any, ...]:
            return None if stats else without_row_number(key), without_contents(digest), files

        by_identity = {identity(r.key, r.digest, r.files): r for r in held}

        def record_of(entry: Entry) -> LedgerRecord | None:
            here, wanted = at.get(entry.position), identity(entry.key, entry.digest, entry.files)
            if here and here.is_bad_input:
                return here
            if not (here and identity(here.key, here.digest, here.files) == wanted):
                here = by_identity.get(wanted)
            return None if here and stats and _has_changed(entry, here) else here

        return list(map(record_of, entries))

    def has_repeats(self, chunk: Chunk) -> bool:
        """Whether its scan has left out rows with the id and the content of another."""
        source = self._source(chunk)
        return source is not None and REPEATS in (source.skipped or ())

    def apply(
        self,
        chunk: Chunk,
        rows: Sequence[StepRow],
        keys: Sequence[str],
        held: Sequence[LedgerRecord | None],
    ) -> list[list[StepRow]]:
        """The rows that each row has become."""
        made = self._made_of(chunk, [h for h in held if h and h.is_done])
        return [self._outcome(*each, made) for each in zip(rows, keys, held, strict=True)]

    def _outcome(
        self, row: StepRow, key: str, held: LedgerRecord | None, made: dict[_Place, Made]
    ) -> list[StepRow]:
        if not (held and held.is_done) or (cells := made.get(held.place)) is None:
            if held and held.row.state == State.FAILED:
                why = f"{BLOCKED} {self._step} failed on it: {held.row.error}"
                return [row.stopped(RowState.BLOCKED, why)]
            return [row.stopped(RowState.WAITING, str(self._step))]
        number, version = self._step.number, held.place[0]
        if isinstance(cells, dict):
            layers = (*row.layers, Layer(number, cells, version))
            return [StepRow(row.origin, cells.get("id", row.id), layers)]
        if not cells:
            return [row.stopped(RowState.DROPPED, str(self._step))]
        self.has_split |= len(cells) > 1
        id_column = getattr(self._step.task, "id_column", None) or "id"
        named = [each | {id_column: piece_id(key, n)} for n, each in enumerate(cells)]
        return [
            StepRow(row.origin, each[id_column], (*row.layers, Layer(number, each, version, True)))
            for each in named
        ]

    def _made_of(self, chunk: Chunk, done: Sequence[LedgerRecord]) -> dict[_Place, Made]:
        """The cells made for each done record.

        A result that cannot be found just now is left out.
        """
        if not (self._is_read and done):
            return {record.place: {} for record in done}
        made = self._made.of(chunk)
        root, by_shard = remap(self.location(chunk)), collections.defaultdict(list)
        for record in done:
            if record.place not in made:
                by_shard[record.shard_id].append(record)
        made_cells = self._step.task.made_cells
        for shard_id, records in by_shard.items():
            parts = self._parts(shard_id, records) if shard_id else [None] * len(records)
            for record, part in zip(records, parts, strict=True):
                if part is None and shard_id:
                    continue
                files = (
                    [root / path for path in output_paths(record.outputs)] if record.outputs else ()
                )
                try:
                    made[record.place] = made_cells(part, files)
                except FileNotFoundError:
                    continue
        return made

    def _parts(self, shard_id: int, records: Sequence[LedgerRecord]) -> Sequence[bytes | None]:
        """A shard that fails to be read may be on its way, so it is then opened anew."""
        job = self._step.job
        assert job
        labels = lookup.labels_of([r.key for r in records], [r.digest for r in records])
        parts: Sequence[bytes | None] = ()
        for store in dict.fromkeys([self._stores.pop(shard_id, None), None]):
            store = store or lookup.results_in_shard(
                self._ledger, shard_id, job, self._step.task, job.recipe
            )
            store.refresh()
            if None not in (parts := store.fetch(labels)[1]):
                self._stores[shard_id] = store
                if len(self._stores) > _OPEN_SHARDS:
                    del self._stores[next(iter(self._stores))]
                break
        return parts


def _as_listed(row: RecordRow) -> Listed:
    return Listed(row.position, row.key, row.digest, row.line, row.outputs, row.files, row.stamp)


def _has_changed(entry: Entry, held: LedgerRecord) -> bool:
    try:
        return bool(entry.paths) and stamp_files(entry.paths) != held.stamp
    except OSError:
        return True
