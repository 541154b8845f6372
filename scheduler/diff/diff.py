"""The diff of an input against the ledger and the output. `plan` counts it; a scan applies it."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ...common.failpoints import Failpoint
from ...common.parallel import fan_out
from ...db import Ledger, Scope, artifacts, progress, records, runs, scans
from ...db.paging import pages
from ...db.records import FIRST_PAGE, WriteConflict, output_paths
from ...db.rows import RecordOrRun, RecordRow
from ...db.schema import OPEN, State
from ...results.files import looks_as_written
from ...results.upkeep import Choose
from ...storage.hashing import HashIndex, hashes_of, paired
from ...storage.inputs.embedded import Embedded
from ...tasks import Source
from ..job_spec import JobSpec
from ..scan.cutting import UnreadWindow
from ..scan.entries import Entry, PlainRows, keep_digests_without_paths, read_files
from ..scan.reading import InputReader, signature_of
from ..status.status_reader import is_at_work
from .findings import Finding, Reason
from .freshness import Freshness, Root
from .numbering import prefixes_in
from .origins import FileOrigins
from .other_jobs import SameInput
from .ownership import KeyResolution, Ownership
from .renaming import Renaming
from .renumbering import Renumbering
from .row_diff import RowDiff, RowWindow
from .table_view import TableView, refuse_files_among_shards

_FILES_AT_ONCE = 20_000


@dataclass
class Reading:
    """A source that is being read."""

    name: str
    source: Source
    root: Root
    table: TableView | None
    id: int
    prefix: str | None = None
    """The prefix for the keys of its numbered rows. None until the first such row is read."""
    repeats: int = 0
    depends_on_more: bool = False
    """Whether its records also depend on other files, so that it must be read each time."""
    fingerprint: dict[str, str] = field(default_factory=dict)

    def note(self, resolution: KeyResolution) -> None:
        self.depends_on_more |= resolution.crosses_sources
        self.repeats += resolution.repeats


@dataclass
class FileWindow:
    reading: Reading
    new: Sequence[Entry]
    """Records that are plainly new. At the first scan, nearly all are."""
    findings: Sequence[Finding]


class InputDiff(ABC):
    def __init__(self, ledger: Ledger, spec: JobSpec, job_id: int, input_: InputReader) -> None:
        self.ledger = ledger
        self.spec = spec
        self.settings = spec.settings
        self.job_id = job_id
        self.input, self.sources = input_, input_.sources
        self.scope = Scope(self.settings.start, self.settings.end)
        self.readings: list[Reading] = []
        self.tables: dict[tuple[str, str], TableView] = {}
        self.known = {row.name: row for row in ledger.read(scans.sources_of, job_id)}
        self.same_input = SameInput(spec, self.sources)
        self.origins = FileOrigins(ledger, spec, job_id)
        may_rename = input_.is_derived and spec.task.parts_ignore_keys and self.known
        self.renumbering = (
            Renaming(ledger, spec, job_id, input_)
            if may_rename
            else Renumbering(ledger, spec, job_id)
        )
        self.put_off: list[int] = []
        """The positions of rows that must be shown again once the input is complete."""
        root_ids, self.roots = ledger.read(scans.root_ids), {}
        for name, source in self.sources.items():
            folder = source.output or spec.task.output_folder()
            same = (root for root in self.roots.values() if root.location == str(folder))
            self.roots[name] = next(same, None) or Root(folder, root_ids.get(str(folder)))

        self._last_old_id = ledger.read(records.last_id)
        self._seen = bytearray(self._last_old_id + 1)
        self._expects_rows = bool(self.known)
        self.source_names = {row.id: name for name, row in self.known.items()}
        self._ownership = Ownership(self.sources, self.source_names, self.was_seen)
        other_writers = [job for job in spec.siblings if job.recipe != spec.recipe]
        self.freshness = Freshness(
            ledger, spec, [job for job in other_writers if is_at_work(ledger, job)]
        )
        self.row_diff = RowDiff(ledger, self.settings, self.source_names, self._ownership)
        self.met_keys = HashIndex()
        """Of single records, and only where other jobs have written too."""
        self.cut = (0, 0)
        self._writer = ThreadPoolExecutor(1, "scan")
        self._behind: tuple[Future[None], list[Entry]] | None = None

    @abstractmethod
    def open_table(self, name: str) -> TableView:
        """Open the table or shards that a source writes to. Called once for each table."""

    @abstractmethod
    def open_source(self, name: str, table: TableView | None) -> int:
        """The id of a source that is about to be read."""

    @abstractmethod
    def prefix_for(self, reading: Reading, adopted: Sequence[str]) -> str:
        """The prefix that sets a source's row numbers apart from those of other files."""

    @abstractmethod
    def changes_for(self, window: FileWindow) -> Callable[[], None] | None:
        """The write for a window, if any. If that raises WriteConflict, the diff is repeated."""

    @abstractmethod
    def act_on_rows(self, window: RowWindow) -> None:
        """Act at once on a window of records that go into a table. May raise WriteConflict."""

    @abstractmethod
    def redo(self, rows: Sequence[RecordOrRun], reason: Reason) -> None:
        """Act on finished records, or runs, of unchanged sources that must be done again."""

    @abstractmethod
    def keys_that_stay(self, table: TableView) -> HashIndex:
        """Of the rows that this diff has not met, the keys of those that stay in the output."""

    def on_handover(self, table: TableView, keys: Choose) -> None:  # noqa: B027
        """Act on results that other rows have taken over."""

    @property
    def looks_for_results(self) -> bool:
        """Whether it matters which records need no computing."""
        return True

    def reads_files(self, root: Root) -> bool:
        return True

    def needs_diff(self, root: Root, table: TableView | None) -> bool:
        """Whether to read on. Asked before each window."""
        return True

    def read_sources(self) -> dict[int, Root]:
        """Diff the sources that have changed. Gives the ids of the others, each with its output."""
        Failpoint.BEFORE_SOURCES_READ.reach()
        unchanged = {}
        for name in self.sources:
            if self.input.is_beyond_limit(name):
                continue
            fingerprint, table = self.fingerprint(name), self._table_of(name)
            if self._is_unchanged(name, fingerprint, table):
                unchanged[self.known[name].id] = self.roots[name]
                continue
            reading = self._read(name, table)
            is_mirrored = self.settings.selects_all and not reading.depends_on_more
            if (
                fingerprint
                and is_mirrored
                and fingerprint["signature"] == signature_of(reading.source)
            ):
                reading.fingerprint = fingerprint
        self.compare_rows_put_aside()
        if self.settings.limit:
            whole = tuple(reading.id for reading in self.readings if reading.id != self.cut[0])
            self.scope = Scope(self.settings.start, self.settings.end, whole, self.cut)
        return unchanged

    def fingerprint(self, name: str) -> dict[str, str]:
        return self.input.fingerprint(name, self.known.get(name))

    def inputs_of(self, table: TableView) -> dict[str, str]:
        """The digest of each file that a table follows."""
        return {
            str(source.file or name): self.fingerprint(name)["digest"]
            for name, source in self.sources.items()
            if (self.roots[name], source.gathered_into) == (table.root, table.name)
            if source.deciding_files
        }

    def _table_of(self, name: str) -> TableView | None:
        source, root = self.sources[name], self.roots[name]
        if not source.gathered_into:
            if not (self.spec.job or self.readings):
                refuse_files_among_shards(self.ledger, self.spec, root)
            return None
        if (place := (root.location, source.gathered_into)) not in self.tables:
            self.tables[place] = self.open_table(name)
        return self.tables[place]

    def has_stale_work(self) -> bool:
        """Whether work in the ledger may be out of date, since a file of the input has changed."""
        changed = [
            source
            for name, row in self.known.items()
            if row.digest and not _has_signature(source := self.sources.get(name), row.signature)
        ]
        # A numbered row's file must not be replaced before the scan has seen where the row went.
        may_move = any(source and source.numbered for source in changed)
        return may_move or (bool(changed) and self.ledger.read(progress.has, self.job_id, *OPEN))

    def _is_unchanged(
        self, name: str, fingerprint: dict[str, str], table: TableView | None
    ) -> bool:
        settings = self.settings
        looks_closely = settings.limit or settings.overwrite or settings.adopt or settings.reuse
        known = self.known.get(name)
        if looks_closely or not known or self.spec.row_files.changed:
            return False
        # Under a selection the source must be read, since only that splits the runs at its edges.
        if table and (
            table.shards_to_check or table.id != known.table_id or not self.settings.selects_all
        ):
            return False
        return bool(known.digest) and known.digest == fingerprint.get("digest")

    def _begin_reading(self, name: str, table: TableView | None) -> Reading:
        source, source_id = self.sources[name], self.open_source(name, table)
        reading = Reading(name, source, self.roots[name], table, source_id)
        self.source_names[source_id] = name
        self.readings.append(reading)
        return reading

    def _take_window(self, entries: list[Entry], reading: Reading) -> None:
        reading.depends_on_more |= any(map(_has_files_of_its_own, entries))
        if reading.source.numbered:
            self._prefix_numbered_rows(entries, reading)
        if reading.table:
            self.look_at_rows(entries, reading, reading.table)
        else:
            self._look_at(entries, reading)

    def _read(self, name: str, table: TableView | None) -> Reading:
        reading = self._begin_reading(name, table)
        windows = self.input.windows(name, functools.partial(self._take_unread, reading))
        while self.needs_diff(reading.root, table) and (window := next(windows, None)):
            if isinstance(window, PlainRows):
                self._take_rows(window, reading)
            else:
                self._take_window(window, reading)
        self._catch_up(reading)
        if self.input.cut and self.input.cut[0] == name:
            self.cut = (reading.id, self.input.cut[1])
        return reading

    def _take_rows(self, rows: PlainRows, reading: Reading) -> None:
        for unclear in rows.by_chunk(np.flatnonzero(~self.take_plain_rows(rows, reading))):
            self._take_window(unclear.entries(), reading)

    def take_plain_rows(self, rows: PlainRows, reading: Reading) -> np.ndarray:
        """Gives which of them needed no look one by one."""
        assert reading.table
        with contextlib.suppress(WriteConflict):
            window, is_taken = self.row_diff.compare_plain(rows, reading.id, reading.table)
            self._take_all(window, rows.hashes[:, is_taken])
            return is_taken
        return np.full(len(rows), False)

    def _take_unread(self, reading: Reading, unread: UnreadWindow) -> bool:
        assert reading.table
        with contextlib.suppress(WriteConflict):
            if found := self.row_diff.compare_unread(unread, reading.id, reading.table):
                self._take_all(*found)
                return True
        return False

    def _take_all(self, window: RowWindow, hashes: np.ndarray) -> None:
        self.act_on_rows(window)
        self.row_diff.note_plain(keys := hashes[0].copy())
        window.table.handover.meet(keys, paired(*hashes))

    def _prefix_numbered_rows(self, entries: list[Entry], reading: Reading) -> None:
        if numbered := [entry for entry in entries if entry.is_numbered]:
            if reading.prefix is None:
                table = reading.table if self.settings.adopt else None
                adopted = prefixes_in(table, reading.name, numbered) if table else ()
                reading.prefix = self.prefix_for(reading, adopted)
            for entry in numbered if reading.prefix else ():
                entry.add_prefix(reading.prefix)

    def look_at_rows(self, entries: list[Entry], reading: Reading, table: TableView) -> None:
        reading.note(resolution := self.row_diff.resolve_keys(entries, reading.source, reading.id))
        taken = resolution.owners
        if resolution.conflicts:
            taken = sorted(taken + resolution.conflicts, key=lambda entry: entry.position)
        if self.reads_files(reading.root):
            self.row_diff.read_files(taken, reading.source, table)
        later: set[int] | None = None if self.looks_for_results else set()
        if self.looks_for_results:
            keys = hashes_of([entry.key for entry in taken])
            table.handover.meet(keys, paired(keys, hashes_of([entry.digest for entry in taken])))

        def put_aside(changed: list[Entry]) -> set[int]:
            nonlocal later
            if later is None:  # Only once, if the window is compared again.
                later = {entry.position for entry in table.handover.put_aside(changed, reading.id)}
            return later

        self._compare_rows(entries, taken, reading, put_aside)

    def _compare_rows(
        self,
        read: list[Entry],
        taken: list[Entry],
        reading: Reading,
        put_aside: Callable[[list[Entry]], set[int]],
    ) -> None:
        table = reading.table
        assert table
        while True:
            window = self.row_diff.compare(
                read, taken, reading.source, reading.id, table, put_aside
            )
            with contextlib.suppress(WriteConflict):
                return self.act_on_rows(window)
            table.refresh()

    def compare_rows_put_aside(self) -> None:
        """Let changed rows take over the results that no row holds, now that all have been met."""
        readings = {reading.id: reading for reading in self.readings}
        for table in {reading.table for reading in self.readings if reading.table}:
            if keys := table.handover.settle(functools.partial(self.keys_that_stay, table)):
                self.on_handover(table, keys)
            for source_id, entries in table.handover.rows_put_aside():
                self._compare_rows(entries, entries, readings[source_id], lambda _: set())

    def _look_at(self, entries: list[Entry], reading: Reading) -> None:
        if self.spec.siblings:
            self.met_keys.add(hashes_of([entry.key for entry in entries]))
        while True:
            rows = self._rows(entries)
            resolution = self._ownership.resolve_keys(entries, rows, reading.source, reading.id)
            rows |= self._rows(resolution.conflicts)
            taken = resolution.owners + list(
                {conflict.key: conflict for conflict in resolution.conflicts}.values()
            )
            if self.reads_files(reading.root):
                self._read_files([entry for entry in taken if entry.paths], rows, reading)
            may_copy = self.origins.looks_elsewhere or self.origins.has_stored_files(reading.root)
            if not (rows or may_copy) and self.freshness.all_new(reading.root):
                findings = [Finding(e, None, Reason.NEW, e.outputs) for e in taken if e.problem]
                new = [entry for entry in taken if not entry.problem] if findings else taken
            else:
                new, findings = [], self.freshness.examine(taken, rows, reading.root)
            early = self._find_origins(findings, reading) if self.looks_for_results else set()
            findings = [finding for finding in findings if finding.entry.position not in early]
            write = self.changes_for(FileWindow(reading, new, findings))
            if self._catch_up(reading):
                continue
            if write and not (self._expects_rows or findings or resolution.repeats):
                # Nothing was read from the ledger, so the next window need not wait for this one.
                self._behind = (self._writer.submit(write), entries)
                return
            if write is None or self._succeeds(write):
                break
        for finding in findings:
            if finding.row and finding.row.id <= self._last_old_id:
                self._seen[finding.row.id] = 1
        reading.note(resolution)
        self.put_off += early

    def _find_origins(self, findings: Sequence[Finding], reading: Reading) -> set[int]:
        """Gives the positions of the rows for which it is too early to tell."""
        root, source = reading.root, reading.source
        if isinstance(self.renumbering, Renaming):
            self.origins.find(findings, root)
            return self.renumbering.find_free(findings, root)
        if source.numbered and reading.name in self.known:
            self.renumbering.find(findings, root, source, reading.id, reading.prefix or "")
        self.origins.find(findings, root)
        return set()

    def _catch_up(self, reading: Reading) -> bool:
        """Wait for the previous window's write. True if it conflicted, and so was diffed again."""
        behind, self._behind = self._behind, None
        if behind is None or self._succeeds(behind[0].result):
            return False
        self._look_at(behind[1], reading)
        return True

    def _succeeds(self, write: Callable[[], object]) -> bool:
        try:
            write()
        except WriteConflict:
            self._expects_rows = True
            return False
        return True

    def _rows(self, entries: Sequence[Entry]) -> dict[str, RecordRow]:
        if not (entries and self._expects_rows):
            return {}
        return self.ledger.read(records.by_key, self.job_id, [entry.key for entry in entries])

    def was_seen(self, record_id: int) -> bool:
        return record_id > self._last_old_id or bool(self._seen[record_id])

    def _read_files(
        self, entries: list[Entry], rows: dict[str, RecordRow], reading: Reading
    ) -> None:
        def read(entry: Entry) -> None:
            read_files(entry, rows.get(entry.key), reading.source)

        def have_results(some: list[Entry], digests: list[str]) -> list[bool]:
            paths = [entry.outputs or "" for entry in some]
            known = self.ledger.read(artifacts.at, reading.root.id or 0, paths).values()
            made_for = {file.digest for file in known}
            return [digest in made_for for digest in digests]

        fan_out(read, [entry for entry in entries if not entry.problem])
        keep_digests_without_paths((e for e in entries if e.key not in rows), have_results)

    def check_unchanged(self, unchanged: dict[int, Root]) -> None:
        """Find what failed, or whose output is lost or edited, without reading the sources."""
        if not unchanged:
            return
        for rows in self.records_and_runs([State.FAILED], unchanged):
            retriable = [row for row in rows if not row.is_bad_input]
            self.redo(retriable, Reason.FAILED_BEFORE)
        for root in set(unchanged.values()):
            ids = [id_ for id_, other in unchanged.items() if other is root]
            after = FIRST_PAGE
            while summary := self.ledger.read(records.outputs_after, self.job_id, ids, after):
                outputs, last = summary
                absent = root.listing.absent(output_paths(outputs))
                if missing := set(absent) - root.output.holding(absent):
                    self._redo_files(missing, Reason.OUTPUT_MISSING, ids, after, last)
                after = last
            if edited := self._edited_files(root):
                self._redo_files(edited, Reason.OUTPUT_CHANGED, ids, FIRST_PAGE, after)

    def _edited_files(self, root: Root) -> set[str]:
        edited, after, root_id = set(), "", root.id or 0
        if not isinstance(folder := root.output.root, Path):
            return edited
        while page := self.ledger.read(artifacts.sizes_and_times, root_id, after, _FILES_AT_ONCE):
            as_written = fan_out(lambda f: looks_as_written(f"{folder}/{f[0]}", f[1], f[2]), page)
            suspects = [
                file[0] for file, is_same in zip(page, as_written, strict=True) if not is_same
            ]
            known = self.ledger.read(artifacts.at, root_id, suspects)
            edited |= self.freshness.edited_among(root, list(known.values()))
            after = page[-1][0]
        return edited

    def _redo_files(
        self,
        missing: set[str],
        reason: Reason,
        source_ids: list[int],
        after: tuple[int, int],
        last: tuple[int, int],
    ) -> None:
        for source_id in source_ids:
            with_files = [
                r for r in runs.of_source(self.ledger, source_id, [State.DONE]) if r.outputs
            ]
            self.redo(
                [r for r in with_files if missing & {*output_paths(r.outputs)}],
                reason,
            )
        for rows in self.pages_of([State.DONE], source_ids, "key", "outputs", after=after):
            self.redo(
                [row for row in rows if not missing.isdisjoint(output_paths(row.outputs))],
                reason,
            )
            if rows and (rows[-1].chunk_number, rows[-1].id) >= last:
                return

    def pages_of(
        self,
        states: Collection[State],
        source_ids: Container[int],
        *columns: str,
        after: tuple[int, int] = FIRST_PAGE,
    ) -> Iterator[list[RecordRow]]:
        """The selected single records of some sources."""
        selects = self.settings.selects
        columns = ("source_id", "position", *columns)
        for rows in pages(self.ledger, self.job_id, states, *columns, after=after):
            yield [row for row in rows if row.source_id in source_ids and selects(row.position)]

    def records_and_runs(
        self, states: Collection[State], source_ids: Collection[int]
    ) -> Iterator[Sequence[RecordOrRun]]:
        yield from self.pages_of(states, source_ids, "key", "is_bad_input", "error", "size", "mode")
        for source_id in source_ids:
            yield list(runs.of_source(self.ledger, source_id, states))


def _has_signature(source: Source | None, signature: str | None) -> bool:
    return source is not None and bool(source.deciding_files) and signature_of(source) == signature


def _has_files_of_its_own(entry: Entry) -> bool:
    return bool(entry.paths) and any(type(path) is not Embedded for path in entry.paths)
