"""The diff of a window of records that go into a table or shards.

A record that the job has at the same position, with the same content, is kept as it is. Any other
is listed anew, and is current if the store has a result for its key and digest.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ...common import chunk_size
from ...common.parallel import fan_out
from ...db import Ledger, runs
from ...db.chunks import ChunkReader
from ...db.packs import UNPROVEN
from ...db.paging import with_members
from ...db.rows import RunRow
from ...db.schema import COUNTED, OPEN, Mode, State
from ...results.lookup import labels_of
from ...results.notes import has_files
from ...storage.formats.chunk import Listed, MovedChunk, positions_in
from ...storage.hashing import HashIndex, hashes_of, paired
from ...storage.record_digests import without_contents, without_paths
from ...storage.scratch import Scratch
from ...tasks import Source
from ..scan.cutting import UnreadWindow
from ..scan.entries import (
    NOT_YET_KNOWN,
    Entry,
    PlainRows,
    keep_digests_without_paths,
    place,
    read_files,
    with_row_number,
)
from ..settings import Settings
from .findings import Evidence, Finding, History, Reason, reason_to_run
from .ownership import KeyResolution, Ownership, as_key_conflict
from .table_view import Filling, TableView
from .verdicts import InputHashes, RowVerdict, Stored, compare


class _Before(NamedTuple):
    """A record as the job had it when the scan began."""

    source_id: int
    shard_id: int
    state: str
    position: int
    digest: str
    line: int | None
    files: str | None
    signature: str | None


@dataclass
class RowWindow:
    source_id: int
    table: TableView
    chunk_numbers: tuple[int, int]
    placements: set[tuple[int, int]]
    """The chunks of those numbers. If they differ when it is applied, a scan came between."""
    kept: list[tuple[Entry, str]] = field(default_factory=list)
    """The unchanged records, each with its state."""
    done: int = 0
    """In place of `kept`, the number of plain rows that are unchanged and done."""
    found: Sequence[PlainRows] = ()
    """In place of `findings`, plain rows that have only moved, a chunk at a time."""
    new: Sequence[PlainRows] = ()
    """Likewise, plain rows that are to be computed."""
    moved: Sequence[MovedChunk] = ()
    """Likewise, stored chunks that have moved as a whole."""
    findings: list[Finding] = field(default_factory=list)
    replaced: dict[int, list[int]] = field(default_factory=lambda: collections.defaultdict(list))
    displaced: dict[int, list[int]] = field(default_factory=lambda: collections.defaultdict(list))
    """Records whose positions others have taken. They may have moved, or left the input."""
    straddling: dict[int, list[int]] = field(default_factory=lambda: collections.defaultdict(list))
    """Selected records, in runs that have others too."""
    new_shards: dict[str, list[str]] = field(default_factory=dict)
    extended: Filling | None = None
    """The shard that is being filled, with the ids that it gains."""
    shard_ids: set[int] = field(default_factory=set)
    """The existing shards that the findings go into."""
    unwritten: set[int | str] = field(default_factory=set)
    """The shards for which the scan must request a write, since no batch's commit may do so."""

    @property
    def has_changes(self) -> bool:
        listed = [self.findings, self.found, self.new, self.moved]
        return any([*listed, self.replaced, self.displaced, self.straddling])


class RowDiff:
    def __init__(
        self,
        ledger: Ledger,
        settings: Settings,
        source_names: Mapping[int, str],
        ownership: Ownership,
    ) -> None:
        self._ledger, self._settings = ledger, settings
        self._source_names, self._ownership = source_names, ownership
        self._known_sources = list(source_names)
        self._before: Scratch | None = None
        self._files_before: set[int] = set()
        self._seen = Scratch(5)
        self._seen_in_table = HashIndex()
        self._chunks = ChunkReader(ledger)
        self._chunks_by_window = functools.cache(
            functools.partial(ledger.read, runs.chunks_by_window)
        )

    def resolve_keys(self, entries: list[Entry], source: Source, source_id: int) -> KeyResolution:
        """Decide which record owns a key that several have: the one in the ledger, or the first."""
        resolution = KeyResolution(entries)
        if source.on_clash is None and not source.shard_size:  # Such a table keeps both records.
            count, hashes = len(self._seen_in_table), hashes_of([entry.key for entry in entries])
            self._seen_in_table.add(hashes)
            for index in np.flatnonzero(
                self._seen_in_table.find(hashes) != count + np.arange(len(hashes))
            ):
                entries[index].key = with_row_number(entries[index].key, entries[index].position)
                resolution.crosses_sources |= len(self._source_names) > 1
            return resolution
        if self._known_sources and source.shard_size:
            self._keep_earlier_owners(resolution, source, source_id)
        claims = [
            (e.key, source_id, e.position, e.line, e.files, e.digest) for e in resolution.owners
        ]
        if self._seen.add(claims) < len(claims):
            owners, candidates = (
                self._seen.get([e.key for e in resolution.owners]),
                resolution.owners,
            )
            resolution.owners = []
            for entry in candidates:
                owner_id, position, line, files, digest = owners[entry.key]
                if (owner_id, position) == (source_id, entry.position):
                    resolution.owners.append(entry)
                else:
                    owner = _Before(owner_id, 0, "", position, digest, line, files, None)
                    self._add_duplicate(resolution, entry, owner, source, source_id)
        return resolution

    def _keep_earlier_owners(
        self, resolution: KeyResolution, source: Source, source_id: int
    ) -> None:
        here = self._by_position(self._runs_around(resolution.owners, source_id))
        moved = [
            entry
            for entry in resolution.owners
            if not entry.is_numbered
            and (entry.position not in here or here[entry.position][1].key != entry.key)
        ]
        before, duplicates = self._earlier(moved), set()
        for entry in moved:
            owner = before.get(entry.key)
            if not owner or owner.state not in COUNTED:
                continue
            has_moved = owner.source_id == source_id and _is_same(entry, owner)
            if not has_moved and self._ownership.is_in_input(
                owner.source_id, entry.key, owner.digest, owner.files
            ):
                self._add_duplicate(resolution, entry, owner, source, source_id)
                duplicates.add(entry.position)
        if duplicates:
            resolution.owners = [
                entry for entry in resolution.owners if entry.position not in duplicates
            ]

    def _add_duplicate(
        self,
        resolution: KeyResolution,
        entry: Entry,
        owner: _Before,
        source: Source,
        source_id: int,
    ) -> None:
        resolution.crosses_sources |= owner.source_id != source_id
        if _is_same(entry, owner):
            resolution.repeats += 1
            return
        where = place(self._source_names[owner.source_id], owner.position, owner.line, owner.files)
        resolution.conflicts.append(conflict := as_key_conflict(entry, where, source))
        self._seen.add(
            [(conflict.key, source_id, conflict.position, conflict.line, None, conflict.digest)]
        )

    def _earlier(self, entries: Sequence[Entry]) -> dict[str, _Before]:
        """The ledger's records with these keys.

        The index is built on first use, as it is costly.
        """
        if not (entries and self._known_sources):
            return {}
        if self._before is None:
            self._before = Scratch(len(_Before._fields))
            self._before.add(self._listed_before())
        found = self._before.get([entry.key for entry in entries])
        return {key: _Before._make(values) for key, values in found.items()}

    def _listed_before(self) -> Iterator[tuple]:
        for source_id in self._known_sources:
            for run, members in with_members(
                self._ledger, runs.of_source(self._ledger, source_id, COUNTED)
            ):
                where = (source_id, run.shard_id, run.state)
                self._files_before.update(hash(m.files) for m in members if m.files)
                for m in members:
                    yield m.key, *where, m.position, m.digest, m.line, m.files, m.signature

    def was_seen(self, keys: Sequence[str]) -> set[str]:
        return set(self._seen.get(keys))

    def _runs_around(self, entries: Sequence[Entry], source_id: int) -> Sequence[RunRow]:
        chunk_numbers = (
            entries[0].position // chunk_size.ROWS,
            entries[-1].position // chunk_size.ROWS,
        )
        return self._ledger.read(runs.in_chunks, source_id, *chunk_numbers)

    def _by_position(self, around: Sequence[RunRow]) -> dict[int, tuple[RunRow, Listed]]:
        listed = with_members(self._ledger, (run for run in around if run.state != State.GONE))
        return {member.position: (run, member) for run, members in listed for member in members}

    def read_files(self, entries: Sequence[Entry], source: Source, table: TableView) -> None:
        with_files = [entry for entry in entries if entry.paths and not entry.problem]
        before = self._earlier(with_files)

        def read(entry: Entry) -> None:
            read_files(entry, before.get(entry.key), source)

        def have_results(some: list[Entry], digests: list[str]) -> np.ndarray:
            return table.results.find(labels_of([entry.key for entry in some], digests)) >= 0

        fan_out(read, with_files)
        for entry in with_files if self._known_sources else ():
            entry.has_new_files = hash(entry.files) not in self._files_before
        keep_digests_without_paths((e for e in with_files if e.key not in before), have_results)

    def compare_plain(
        self, rows: PlainRows, source_id: int, table: TableView
    ) -> tuple[RowWindow, np.ndarray]:
        """Gives also which of the rows the window covers. The others need a look one by one."""
        window, stored, verdicts = self._judge(rows.positions, rows.hashes, source_id, table)
        window.found = list(rows.by_chunk(moved := np.flatnonzero(verdicts == RowVerdict.MOVED)))
        window.new = list(rows.by_chunk(np.flatnonzero(verdicts == RowVerdict.NEW)))
        _make_way(window, stored, rows.positions[moved])
        return window, verdicts != RowVerdict.UNCLEAR

    def compare_unread(
        self, unread: UnreadWindow, source_id: int, table: TableView
    ) -> tuple[RowWindow, np.ndarray] | None:
        """None unless stored chunks have these rows, and all are current. Gives their hashes."""
        start, length = unread.positions.start, len(unread.positions)
        chunks, hashes = [], np.zeros((2, length), np.uint64)
        for chunk_id in self._chunks_by_window(source_id).get(unread.digest, ()):
            chunk = self._chunks.with_id(chunk_id)
            shift = start - chunk.window_start
            chunks.append(
                MovedChunk(chunk_id, shift, chunk.positions + shift, unread.size // length)
            )
            hashes[:, chunk.positions - chunk.window_start] = chunk.all_hashes
        if sum(len(chunk.positions) for chunk in chunks) != length or not hashes.all():
            return None
        positions = np.arange(start, start + length)
        window, stored, verdicts = self._judge(positions, hashes, source_id, table)
        if (verdicts == RowVerdict.MOVED).all():
            window.moved = chunks
            _make_way(window, stored, positions)
        return (window, hashes) if window.moved or window.done == length else None

    def _judge(
        self, positions: np.ndarray, hashes: np.ndarray, source_id: int, table: TableView
    ) -> tuple[RowWindow, Stored, np.ndarray]:
        window, here = self._window_at(positions, source_id, table)
        stored = self._stored_in([run for run in here if run.state != State.GONE])
        verdicts = compare(
            InputHashes(positions, *hashes),
            stored,
            self._seen_in_table,
            functools.partial(table.standing_of, hashes),
            is_output_intact=not table.shards_to_check,
        )
        window.done = int(np.sum(verdicts == RowVerdict.UNCHANGED))
        return window, stored, verdicts

    def _stored_in(self, some: Sequence[RunRow]) -> Stored:
        sizes = [run.size for run in some]
        is_done = [run.state == State.DONE and not run.outputs for run in some]
        labels = (paired(*self._chunks.of(run).hashes(run)) for run in some)
        return Stored(
            np.concatenate([np.empty(0, int), *(np.sort(positions_in(run)) for run in some)]),
            np.concatenate([np.empty(0, np.uint64), *labels]),
            np.repeat(np.array(is_done, bool), sizes),
            np.repeat([run.chunk_id for run in some], sizes),
        )

    def _window_at(
        self, positions: np.ndarray, source_id: int, table: TableView
    ) -> tuple[RowWindow, list[RunRow]]:
        """A window with no changes yet, and the runs that reach into it."""
        first, last = int(positions[0]), int(positions[-1])
        chunk_numbers = (first // chunk_size.ROWS, last // chunk_size.ROWS)
        around = self._ledger.read(runs.in_chunks, source_id, *chunk_numbers)
        window = RowWindow(source_id, table, chunk_numbers, runs.placements(around))
        before_end = (run for run in around if run.position <= last)
        return window, [run for run in before_end if positions_in(run).max() >= first]

    def note_plain(self, keys: np.ndarray) -> None:
        self._seen_in_table.add(keys)

    def compare(
        self,
        read: list[Entry],
        entries: list[Entry],
        source: Source,
        source_id: int,
        table: TableView,
        put_aside: Callable[[list[Entry]], set[int]],
    ) -> RowWindow:
        """`entries` are what is left of those that were `read`, once their keys are settled.

        `put_aside` gives the positions of the changed entries that are to be compared later.
        """
        first, last = read[0].position, read[-1].position
        around = self._runs_around(read, source_id)
        chunk_numbers = (first // chunk_size.ROWS, last // chunk_size.ROWS)
        window = RowWindow(source_id, table, chunk_numbers, runs.placements(around))
        old = self._by_position([run for run in around if run.position <= last])
        if old:
            old = {entry.position: old[entry.position] for entry in read if entry.position in old}
        fresh = self._keep(window, entries, old) if old else entries
        if later := put_aside(fresh):
            fresh = [entry for entry in fresh if entry.position not in later]
            old = {position: each for position, each in old.items() if position not in later}
        keys = {entry.key for entry in fresh} if old else set()
        for position, (run, member) in old.items():
            is_replaced = table.is_whole or member.key in keys
            (window.replaced if is_replaced else window.displaced)[run.chunk_id].append(position)
        window.findings = [Finding(entry, None, Reason.NEW, None) for entry in fresh]
        self._find_history(window, old)
        self._find_shards(window, source)
        self._find_results(window, source)
        return window

    def _keep(
        self, window: RowWindow, entries: list[Entry], old: dict[int, tuple[RunRow, Listed]]
    ) -> list[Entry]:
        """Move the unchanged records from `old` to `window.kept`. Gives the other entries."""
        table, fresh, same = window.table, [], collections.defaultdict(list)
        by_id = {}
        for e in entries:
            run, member = old.get(e.position, (None, None))
            if run and member and _describes(member, e):
                same[run.id].append(e)
                by_id[run.id] = run
            else:
                fresh.append(e)
        for run_id, own in same.items():
            run = by_id[run_id]
            valid = self._still_valid(run, own, table)
            window.kept += [(entry, run.state) for entry in valid]
            for entry in valid:
                del old[entry.position]
            if len(valid) < len(own):
                fresh += [entry for entry in own if entry.position in old]
            selected = [entry.position for entry in valid if entry.selected]
            if not self._settings.selects_all and 0 < len(selected) < run.size:
                window.straddling[run.chunk_id] += selected
        return sorted(fresh, key=lambda entry: entry.position)

    def _still_valid(self, run: RunRow, entries: list[Entry], table: TableView) -> list[Entry]:
        """Those of a run's unchanged records for which the run's state is still right."""
        if run.shard_id not in table.shards:
            return []
        needs_check = run.shard_id in table.shards_to_check
        if needs_check and table.contents_of(run.shard_id).conflict:
            return []
        if run.state == State.DONE and needs_check:
            labels = labels_of([e.key for e in entries], [e.digest for e in entries])
            if (table.results.find(labels) < 0).any():  # Workers may have been at it since.
                table.results.refresh()
            numbers = table.results.find(labels)
            is_there = (numbers >= 0) & ~table.results.are_tried(numbers)
            if has_files(run.result):
                is_there &= table.published_labels(run.shard_id).has(labels)
            # Another input may have put its own rows in the place of these.
            theirs = table.held_by_other_inputs(run.shard_id)
            pairs = zip(entries, is_there, strict=True)
            return [e for e, found in pairs if found and theirs.get(e.key, e.digest) == e.digest]
        if run.state == State.DONE or run.state == State.RUNNING:
            return entries
        # Listing it anew would take it from a worker that has claimed it meanwhile.
        has_new_consent = self._settings.adopt or (
            self._settings.overwrite and run.mode not in (Mode.OVERWRITE, Mode.MOVE)
        )
        if run.state in OPEN and not has_new_consent:
            return entries
        is_failed = run.state == State.FAILED
        return [entry for entry in entries if not entry.selected or (is_failed and entry.problem)]

    def _find_history(self, window: RowWindow, old: Mapping[int, tuple[RunRow, Listed]]) -> None:
        """Give each finding the history and the shard that the ledger had for its record."""
        if not self._known_sources:
            return
        table, moved = window.table, []
        for finding in window.findings:
            entry = finding.entry
            run, member = old.get(entry.position, (None, None))
            if run and member and member.key == entry.key and run.shard_id in table.shards:
                finding.shard, finding.history = run.shard_id, History(run.state, member.digest)
            elif not table.is_whole:
                moved.append(finding)
        before = self._earlier([finding.entry for finding in moved])
        for finding in moved:
            if (known := before.get(finding.entry.key)) and known.shard_id in table.shards:
                finding.shard, finding.history = known.shard_id, History(known.state, known.digest)

    def _find_shards(self, window: RowWindow, source: Source) -> None:
        """Give each finding a shard.

        An id stays in its shard for good, whichever job put it there.
        """
        table, size = window.table, source.shard_size
        unplaced = [finding for finding in window.findings if finding.shard is None]
        if not size:
            for finding in window.findings:
                finding.shard = table.only_shard or table.name
        elif unplaced:
            if placed := table.shards_of([finding.entry.key for finding in unplaced]):
                for finding in unplaced:
                    finding.shard = placed.get(finding.entry.key)
                unplaced = [finding for finding in unplaced if finding.shard is None]
            if table.filling and unplaced:
                shard_id, held = table.filling
                joining, unplaced = unplaced[: size - len(held)], unplaced[size - len(held) :]
                window.extended = Filling(shard_id, held + [f.entry.key for f in joining])
                for finding in joining:
                    finding.shard = shard_id
            for first in range(0, len(unplaced), size):
                members = unplaced[first : first + size]
                keys = [finding.entry.key for finding in members]
                path = table.free_path(members[0].entry.position, keys)
                window.new_shards[path] = keys
                for finding in members:
                    finding.shard = path
        window.shard_ids = {s for s in {f.shard for f in window.findings} if type(s) is int}

    def _find_results(self, window: RowWindow, source: Source) -> None:
        table = window.table
        window.unwritten |= {f.shard or "" for f in window.findings if f.entry.problem}
        table.refuse_other_writers(window.shard_ids)
        table.touched |= window.shard_ids
        by_shard = collections.defaultdict(list)
        for finding in window.findings if window.shard_ids else ():
            by_shard[finding.shard].append(finding)
        for shard_id in window.shard_ids:
            self._find_in_shard(window, shard_id, by_shard[shard_id])
            for finding in by_shard[shard_id] if table.held_by_other_inputs(shard_id) else ():
                self._check_other_inputs(finding, table.held_by_other_inputs(shard_id), source)
        if table.handover.may_copy:
            lacking = [
                f
                for f in window.findings
                if f.reason and f.entry.selected and not (f.entry.problem or f.has_files)
                if f.entry.digest != NOT_YET_KNOWN
            ]
            copies = table.handover.can_copy([finding.entry for finding in lacking])
            for finding in itertools.compress(lacking, copies):
                finding.is_copy = True

    def _find_in_shard(self, window: RowWindow, shard_id: int, findings: list[Finding]) -> None:
        table, keys = window.table, [finding.entry.key for finding in findings]
        contents = table.contents_of(shard_id)
        is_unproven = contents.recipe == UNPROVEN
        labels = labels_of(keys, [finding.entry.digest for finding in findings])
        numbers = table.results.find(labels)
        notes = table.results.entries(numbers).notes
        is_found = (numbers >= 0) & ~table.results.are_tried(numbers)
        is_published = np.full(len(keys), False)
        if (with_files := list(map(has_files, notes))) and (any(with_files) or not table.is_whole):
            is_published = table.published_labels(shard_id).has(labels)
            is_found &= is_published | ~np.array(with_files)
        if (is_found & (contents.needs_write | ~is_published)).any():
            window.unwritten.add(shard_id)
        is_to_adopt = np.full(len(keys), table.is_whole and is_unproven)
        if not table.is_whole:
            is_to_adopt = table.results.find(labels_of(keys, [None] * len(keys))) >= 0
        conflict = None if is_unproven else contents.conflict
        for finding, found, note, to_adopt in zip(
            findings, is_found, notes, is_to_adopt, strict=True
        ):
            finding.has_files = bool(to_adopt and not found)
            finding.conflict = Reason.UNKNOWN_FILE if finding.has_files else conflict
            evidence = Evidence(finding.history, found, finding.conflict)
            finding.reason = reason_to_run(finding.entry.digest, evidence)
            finding.result = note if found else None

    def _check_other_inputs(self, finding: Finding, theirs: dict[str, str], source: Source) -> None:
        entry = finding.entry
        digest = theirs.get(entry.key)
        own_before = finding.history.digest if finding.history else None
        if digest in (None, own_before) or entry.digest == NOT_YET_KNOWN:
            return
        if entry.paths and not (entry.signature or entry.problem):
            read_files(entry, None, source)
        if digest not in (entry.digest, without_paths(entry.digest)):
            finding.conflict = finding.conflict or Reason.OTHER_INPUT


def _make_way(window: RowWindow, stored: Stored, taken: np.ndarray) -> None:
    """For plain rows that are to be listed, some of them at positions that are `taken`."""
    if (shard_id := window.table.only_shard) and (window.found or window.new or window.moved):
        window.shard_ids = {shard_id}
        window.table.refuse_other_writers(window.shard_ids)
    is_moving = np.isin(stored.chunks, [chunk.id for chunk in window.moved])
    is_replaced = np.isin(stored.positions, taken) & ~is_moving
    positions, chunk_ids = stored.positions[is_replaced], stored.chunks[is_replaced]
    for chunk_id in np.unique(chunk_ids).tolist():
        window.replaced[chunk_id] = positions[chunk_ids == chunk_id].tolist()


def _describes(listed: Listed, entry: Entry) -> bool:
    now = (entry.key, entry.digest, entry.line, entry.outputs, entry.files, entry.signature)
    return listed == (entry.position, *now)


def _is_same(entry: Entry, other: _Before) -> bool:
    return (entry.digest, entry.files) == (without_contents(other.digest), other.files)
