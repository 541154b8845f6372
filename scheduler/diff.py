"""The diff of an input against the ledger and the output. `plan` counts it; a scan applies it."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from ..common.failpoints import Failpoint
from ..common.parallel import fan_out
from ..db import Ledger, Scope, progress, records, runs, scans
from ..db.records import FIRST_PAGE, WriteConflict
from ..db.rows import RecordOrRun, RecordRow, RunRow
from ..db.runs import Listed
from ..db.schema import LISTED, OPEN, State
from ..storage.inputs.embedded import Embedded
from ..storage.paths import to_path
from ..tasks import Source
from .entries import Entry, read_files
from .freshness import Finding, Freshness, Reason, Root, output_paths
from .job_spec import JobSpec
from .numbering import EarlierResults, prefixes_in
from .ownership import KeyResolution, Ownership
from .paging import pages, with_members
from .prune import Pruning
from .reading import Input, stamp_of
from .row_diff import RowDiff, RowWindow
from .status_reader import is_at_work
from .table_view import TableView, refuse_files_among_shards

_writer = ThreadPoolExecutor(1, "scan")


@dataclass
class Reading:
    """A source that is being read."""

    name: str
    source: Source
    root: Root
    table: TableView | None
    id: int
    earlier_results: EarlierResults | None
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
class Window:
    reading: Reading
    new: Sequence[Entry]
    """Records that are plainly new. At the first scan, nearly all are."""
    findings: Sequence[Finding]


class Diff(ABC):
    def __init__(self, ledger: Ledger, spec: JobSpec, job_id: int, input_: Input) -> None:
        self.ledger = ledger
        self.spec = spec
        self.settings = spec.settings
        self.job_id = job_id
        self.input, self.sources = input_, input_.sources
        self.scope = Scope(self.settings.start, self.settings.end)
        self.readings: list[Reading] = []
        self.tables: dict[tuple[str, str], TableView] = {}
        self.known = {row.name: row for row in ledger.read(scans.sources_of, job_id)}
        self.pruning = Pruning(ledger, job_id, spec.fields["command"])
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
        rivals = [job for job in spec.siblings if job.recipe != spec.recipe]
        self.freshness = Freshness(ledger, spec, [job for job in rivals if is_at_work(ledger, job)])
        self.row_diff = RowDiff(ledger, self.settings, self.source_names, self._ownership)
        self._cut = (0, 0)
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
    def changes_for(self, window: Window) -> Callable[[], None] | None:
        """The write for a window, if any. If that raises WriteConflict, the diff is repeated."""

    @abstractmethod
    def act_on_rows(self, window: RowWindow) -> None:
        """Act at once on a window of records that go into a table. May raise WriteConflict."""

    @abstractmethod
    def redo(self, rows: Sequence[RecordOrRun], reason: Reason) -> None:
        """Act on finished records, or runs, of unchanged sources that must be done again."""

    @abstractmethod
    def on_departed(self, rows: Sequence[RecordRow], state: State) -> None:
        """Act on single records that are no longer where they were."""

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
            if fingerprint and is_mirrored and fingerprint["stamp"] == stamp_of(reading.source):
                reading.fingerprint = fingerprint
        if self.settings.limit:
            whole = tuple(reading.id for reading in self.readings if reading.id != self._cut[0])
            self.scope = Scope(self.settings.start, self.settings.end, whole, self._cut)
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
            if row.digest and not _has_stamp(source := self.sources.get(name), row.stamp)
        ]
        # A numbered row's file must not be replaced before the scan has seen where the row went.
        may_move = any(source and source.numbered for source in changed)
        return may_move or (bool(changed) and self.ledger.read(progress.has, self.job_id, *OPEN))

    def _is_unchanged(
        self, name: str, fingerprint: dict[str, str], table: TableView | None
    ) -> bool:
        looks_closely = self.settings.limit or self.settings.overwrite or self.settings.adopt
        known = self.known.get(name)
        if looks_closely or not known:
            return False
        # Under a selection the source must be read, since only that splits the runs at its edges.
        if table and (
            table.shards_to_check or table.id != known.table_id or not self.settings.selects_all
        ):
            return False
        return bool(known.digest) and known.digest == fingerprint.get("digest")

    def _begin_reading(self, name: str, table: TableView | None) -> Reading:
        source, source_id = self.sources[name], self.open_source(name, table)
        may_move = source.numbered and name in self.known
        earlier_results = EarlierResults(self.ledger, self.job_id, source_id) if may_move else None
        reading = Reading(name, source, self.roots[name], table, source_id, earlier_results)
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
        reading, windows = self._begin_reading(name, table), self.input.windows(name)
        while self.needs_diff(reading.root, table) and (entries := next(windows, None)):
            self._take_window(entries, reading)
        self._catch_up(reading)
        if self.input.cut and self.input.cut[0] == name:
            self._cut = (reading.id, self.input.cut[1])
        return reading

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
            self.row_diff.read_files(taken, reading.source)
        while True:
            window = self.row_diff.compare(entries, taken, reading.source, reading.id, table)
            if reading.earlier_results:
                reading.earlier_results.find(window.findings)
            with contextlib.suppress(WriteConflict):
                return self.act_on_rows(window)
            table.refresh()

    def _look_at(self, entries: list[Entry], reading: Reading) -> None:
        while True:
            rows = self._rows(entries)
            resolution = self._ownership.resolve_keys(entries, rows, reading.source, reading.id)
            rows |= self._rows(resolution.conflicts)
            taken = resolution.owners + list(
                {conflict.key: conflict for conflict in resolution.conflicts}.values()
            )
            if self.reads_files(reading.root):
                self._read_files([entry for entry in taken if entry.paths], rows, reading.source)
            if not rows and self.freshness.all_new(reading.root):
                findings = [Finding(e, None, Reason.NEW, e.outputs) for e in taken if e.problem]
                new = [entry for entry in taken if not entry.problem] if findings else taken
            else:
                new, findings = [], self.freshness.examine(taken, rows, reading.root)
            if reading.earlier_results:
                reading.earlier_results.find(findings)
            write = self.changes_for(Window(reading, new, findings))
            if self._catch_up(reading):
                continue
            if write and not (self._expects_rows or findings or resolution.repeats):
                # Nothing was read from the ledger, so the next window need not wait for this one.
                self._behind = (_writer.submit(write), entries)
                return
            if write is None or self._succeeds(write):
                break
        for finding in findings:
            if finding.row and finding.row.id <= self._last_old_id:
                self._seen[finding.row.id] = 1
        reading.note(resolution)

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

    def _read_files(self, entries: list[Entry], rows: dict[str, RecordRow], source: Source) -> None:
        def read(entry: Entry) -> None:
            row = rows.get(entry.key)
            read_files(entry, (row.stamp, row.digest) if row else None, source)

        fan_out(read, [entry for entry in entries if not entry.problem])

    def check_unchanged(self, unchanged: dict[int, Root]) -> None:
        """Find what failed or has lost its output, without reading the sources."""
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
                    self._redo_missing(missing, ids, after, last)
                after = last

    def _redo_missing(
        self,
        missing: set[str],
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
                Reason.OUTPUT_MISSING,
            )
        for rows in self.pages_of([State.DONE], source_ids, "key", "outputs", after=after):
            self.redo(
                [row for row in rows if not missing.isdisjoint(output_paths(row.outputs))],
                Reason.OUTPUT_MISSING,
            )
            if rows and (rows[-1].segment, rows[-1].id) >= last:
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
        yield from self.pages_of(states, source_ids, "key", "is_bad_input", "error", "size")
        for source_id in source_ids:
            yield list(runs.of_source(self.ledger, source_id, states))

    def find_departed(self) -> None:
        """Find the single records that were not met. Under a selection they may only have moved."""
        if not self.known:
            return
        gone_sources = {row.id for name, row in self.known.items() if name not in self.sources}
        read_sources = {reading.id for reading in self.readings}
        if self.settings.selects_all:
            gone_sources |= read_sources
        if not (gone_sources or read_sources):
            return
        columns = ("source_id", "position", "key", "digest", "outputs", "state")
        for rows in pages(self.ledger, self.job_id, LISTED, *columns):
            gone, unselected = [], []
            for row in rows:
                if self.was_seen(row.id):
                    continue
                if row.source_id in gone_sources:
                    gone.append(row)
                elif row.source_id in read_sources and self._was_selected(row):
                    unselected.append(row)
            if gone:
                self.on_departed(gone, State.GONE)
            if unselected:
                self.on_departed(unselected, State.UNSELECTED)

    def _was_selected(self, row: RecordRow) -> bool:
        """Whether this diff would have met the record, had it stayed at its position."""
        cut_source, cut_position = self._cut
        if row.state == State.UNSELECTED or not self.settings.selects(row.position):
            return False
        return row.source_id != cut_source or row.position < cut_position

    def departed_records(self) -> Iterator[list[RecordRow]]:
        """The single records that have left the input, by the ledger, and have not come back."""
        sources = {row.id for row in self.known.values()}
        for rows in self.pages_of([State.GONE], sources, "key", "digest", "outputs"):
            yield [row for row in rows if not self.was_seen(row.id)]

    def unmet_rows(
        self, source_id: int, states: Collection[State]
    ) -> Iterator[tuple[RunRow, list[Listed], list[Listed]]]:
        """Runs, each with the records that this diff has not met, and those that it has."""
        some = runs.of_source(self.ledger, source_id, states)
        for run, members in with_members(self.ledger, some):
            met = self.row_diff.was_seen([member.key for member in members])
            unmet = [member for member in members if member.key not in met]
            yield run, unmet, [member for member in members if member.key in met]

    def root_of(self, source_id: int) -> Root:
        name = self.source_names[source_id]
        return self.roots.get(name) or self._root_at(self.known[name].location)

    @functools.cached_property
    def _root_at(self) -> Callable[[str], Root]:
        ids, listed = self.ledger.read(scans.root_ids), {r.location: r for r in self.roots.values()}
        return functools.cache(lambda at: listed.get(at) or Root(to_path(at), ids.get(at)))


def _has_stamp(source: Source | None, stamp: str | None) -> bool:
    return source is not None and bool(source.deciding_files) and stamp_of(source) == stamp


def _has_files_of_its_own(entry: Entry) -> bool:
    return bool(entry.paths) and any(type(path) is not Embedded for path in entry.paths)
