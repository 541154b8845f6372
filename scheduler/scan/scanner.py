"""Bringing a job's records in line with its input, a window at a time, while workers work."""

import contextlib
from collections.abc import Callable, Container, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from sqlalchemy import Connection

from ...common import chunk_size
from ...common.errors import InputError
from ...common.failpoints import Failpoint
from ...db import Ledger, artifacts, jobs, packs, records, runs, scans, shards, writes
from ...db.records import WriteConflict
from ...db.rows import PackRow, RecordOrRun, RecordRow
from ...db.schema import LISTED, OPEN, Mode, State
from ...db.tokens import upkeep_token
from ...outputs.outdated import move_away
from ...outputs.tables.importing import import_published
from ...results import upkeep
from ...results.notes import differs
from ...results.upkeep import Choose
from ...storage.formats.chunk import positions_of
from ..diff.diff import FileWindow, Reading
from ..diff.findings import Finding, Reason, state_for
from ..diff.numbering import take_prefix
from ..diff.ownership import REPEATS
from ..diff.renumbering import FileChanges
from ..diff.row_diff import RowWindow
from ..diff.table_view import TableView
from ..diff.whole_diff import WholeDiff
from ..erasing import departed_results, prune_files, prune_results
from ..job_spec import JobSpec
from ..recovery import recover
from .entries import Entry, in_batch_order
from .placing import place_files, place_packs
from .reading import InputReader
from .row_changes import RowChanges, set_aside
from .taken_ids import taken_ids_to_note

_BASIC_COLUMNS = (
    "job_id",
    "source_id",
    "key",
    "position",
    "chunk_number",
    "line",
    "data",
    "digest",
    "outputs",
    "declared",
)
_FILE_COLUMNS = ("files", "signature")
_STATE_COLUMNS = ("state", "mode", "error", "result", "differs", "origin")


@dataclass
class _Changes:
    job_id: int
    plain: list[tuple[Any, ...]] = field(default_factory=list)
    added: list[tuple[Any, ...]] = field(default_factory=list)
    moved: list[dict[str, Any]] = field(default_factory=list)
    revised: list[dict[str, Any]] = field(default_factory=list)
    files: FileChanges | None = None

    def apply(self, db: Connection) -> None:
        if self.files:
            self.files.apply(db)
        records.revise(db, self.revised)
        records.move(db, self.moved)
        records.add(db, self.job_id, _BASIC_COLUMNS, self.plain)
        records.add(db, self.job_id, _BASIC_COLUMNS + _FILE_COLUMNS + _STATE_COLUMNS, self.added)

    def __bool__(self) -> bool:
        return any([self.plain, self.added, self.moved, self.revised, self.files])


class Scanner(WholeDiff):
    def __init__(
        self,
        ledger: Ledger,
        spec: JobSpec,
        job_id: int,
        input_: InputReader,
        token: str,
        on_work: Callable[[], object],
    ) -> None:
        super().__init__(ledger, spec, job_id, input_)
        self._token = token
        self._on_work = (lambda: None) if self.has_stale_work() else on_work
        self._row_changes = RowChanges(ledger, job_id, token, self.settings)
        self.pruned = 0
        self._place_stores()

    def _place_stores(self) -> None:
        for root in {
            self.roots[n] for n, source in self.sources.items() if not source.gathered_into
        }:
            root.id = self.ledger.write(scans.open_root, root.location)
            place_files(self.ledger, self.spec, root)

    def scan(self) -> None:
        self.check_unchanged(self.read_sources())
        self.handle_departed()
        self.forget_results()

    def forget_results(self) -> None:
        for table in self.tables.values():
            table.forget_results()

    def handle_departed(self) -> None:
        """Take out what has left the input, and perhaps prune it. Needs the whole input read."""
        Failpoint.BEFORE_DEPARTURES.reach()
        self.find_departed()
        self._set_departed_rows_aside()
        # The job must not finish while an attempt that this scan revoked has files.
        recover(self.ledger)
        if self.settings.selects_all:
            self.find_departures()
            self._place_stores_of_departed_files()
            self.departures.apply(self._token)
        if self.settings.prune:
            self._prune()
        self._note_taken_ids()
        self.ledger.write(artifacts.set_times, self.freshness.touched)
        for store in {table.row.store for table in self.tables.values() if table.row}:
            if store:
                upkeep.collect(self.ledger, store)

    def _note_taken_ids(self) -> None:
        may_split = self.spec.task.reads_rows and not self.spec.task.keeps_rows
        for table in self.tables.values() if may_split and self.readings else ():
            if not table.is_whole and (taken := taken_ids_to_note(self.ledger, self.job_id, table)):
                self.ledger.write(self._row_changes.note_taken_ids, table, taken)

    def _place_stores_of_departed_files(self) -> None:
        for root in {files.root for files in self.departures.files if files.artifacts}:
            place_files(self.ledger, self.spec, root)

    def on_handover(self, table: TableView, keys: Choose) -> None:
        def list_packs() -> list[PackRow]:
            listed = self.ledger.read(packs.of_tables, [table.id])
            return [pack for pack in listed if pack.recipe == self.spec.recipe]

        upkeep.change_keys(self.ledger, list_packs, keys)
        Failpoint.AFTER_RESULTS_HANDED_OVER.reach()

    def close(self, db: Connection) -> None:
        """Note what was read, in the transaction that seals the scan."""
        Failpoint.BEFORE_SEAL.reach()
        read = {reading.id: self._source_values(reading) for reading in self.readings}
        unlisted = [row for name, row in self.known.items() if name not in self.sources]
        nothing = {"skipped": {}, "remarks": []}
        scans.close_sources(db, self._token, read | {row.id: nothing for row in unlisted})
        scans.rank_sources(db, self.job_id, list(self.sources))
        selection = None if self.settings.selects_all else asdict(self.scope)
        jobs.note_scan(db, self.job_id, selection, self.pruned)

    def _source_values(self, reading: Reading) -> dict[str, Any]:
        repeats = {REPEATS: reading.repeats} if reading.repeats else {}
        return reading.fingerprint | {
            "scanned": self.fingerprint(reading.name),
            "skipped": self.input.skipped.get(reading.name, {}) | repeats,
            "remarks": sorted(self.input.remarks[reading.name]),
        }

    def open_table(self, name: str) -> TableView:
        source, root = self.sources[name], self.roots[name]
        root.id = self.ledger.write(scans.open_root, root.location)
        is_placed = False
        while True:
            table = TableView(
                self.ledger, self.spec, self.job_id, source, root, self.same_input, closely=True
            )
            if refusal := table.refusal():
                raise InputError(refusal)
            if table.needs_setting_up:
                with contextlib.suppress(WriteConflict):
                    self._row_changes.set_up(table, lambda db, id_: self._register(db, name, id_))
            elif is_placed or not self._place_and_import(table):
                break
            else:
                is_placed = True
        if self.settings.overwrite and table.strays:
            move_away(
                self.ledger, root.output, table.strays, self.spec.fields["target"], self.spec.recipe
            )
        inputs = self.inputs_of(table) if table.is_whole else None
        self.ledger.write(self._row_changes.begin, table, inputs)
        return table

    def _place_and_import(self, table: TableView) -> bool:
        """Give a table its store, with the results that only its files have. True if new."""
        assert table.row
        has_moved = place_packs(self.ledger, self.spec, table.root, table.row)
        unchecked = (
            shard for shard in table.shards.values() if not (shard.signature or shard.writer)
        )
        to_import = [shard.id for shard in unchecked if shard.file_recipe == self.spec.recipe]
        if to_import and (job := self.ledger.read(jobs.get, self.job_id)):
            with upkeep_token(self.ledger, table.row.root_id) as token:
                for shard_id in to_import:
                    import_published(self.ledger, shard_id, job, self.spec.task, token)
        return has_moved or bool(to_import)

    def open_source(self, name: str, table: TableView | None) -> int:
        return self.ledger.write(self._register, name, table.id if table else None)

    def _register(self, db: Connection, name: str, table_id: int | None) -> int:
        root = self.roots[name]
        root.id = scans.open_root(db, root.location)
        return scans.open_source(db, self.job_id, name, root.id, table_id, self._token)

    def prefix_for(self, reading: Reading, adopted: Sequence[str]) -> str:
        digest = self.fingerprint(reading.name).get("digest")
        return self.ledger.write(
            take_prefix, reading.root.id or 0, reading.name, digest, self.sources, adopted
        )

    def act_on_rows(self, window: RowWindow) -> None:
        if window.has_changes:
            self._row_changes.apply(window)
            self._on_work()

    def _set_departed_rows_aside(self) -> None:
        """Set aside the rows beyond their source's end. Moved rows do not count as gone."""
        own = {w.id: w for w in self.ledger.read(writes.of_job, self.job_id)} if self.known else {}
        whole_tables = {write.id for write in own.values() if write.is_whole_table}
        for name, source in self.known.items() if own else ():
            length = self.input.lengths.get(name) if name in self.sources else 0
            if length is not None:
                self.remove_rows(source.id, range(length), whole_tables, length // chunk_size.ROWS)
        is_listed = {table.id for table in self.tables.values()}
        unlisted = [write.id for write in own.values() if write.table_id not in is_listed]
        self.ledger.write(writes.drop, self.job_id, unlisted)
        if whole_tables and self.readings:
            self.ledger.write(runs.drop_unused_chunks, self.job_id)
        for source in self.known.values() if own and self.readings else ():
            for run, _, met in self.unmet_rows(source.id, [State.GONE]):
                if met:
                    self.ledger.write(
                        _drop_gone, {run.chunk_id: [member.position for member in met]}
                    )

    def remove_rows(
        self,
        source_id: int,
        kept: Container[int],
        whole_tables: Container[int],
        first_chunk: int = 0,
    ) -> None:
        """Take the rows of a source out of the job, but for those at the `kept` positions."""
        for run in runs.of_source(self.ledger, source_id, LISTED, first_chunk):
            if leaving := [place for place in positions_of(run) if place not in kept]:
                places = {run.chunk_id: leaving}
                if run.shard_id in whole_tables:
                    self.ledger.write(self._row_changes.cut_off, [run.shard_id], places)
                else:
                    self.ledger.write(set_aside, places)

    def _prune(self) -> None:
        unwanted = self.departures.unwanted_keys
        self.pruned = len(unwanted)
        sources = [row.id for row in self.ledger.read(scans.sources_of, self.job_id)]
        for table in self.tables.values():
            row = self.ledger.read(shards.tables_in, table.root.id or 0)[table.name]
            staying = self.rows_that_stay(table, sources, unwanted)
            chosen = departed_results(self.ledger, self.spec, self.job_id, row, *staying)
            erased = prune_results(self.ledger, row, chosen)
            self.pruned += erased if table.is_whole else 0
        command = self.spec.fields["command"]
        same = {job.id for job in self.spec.siblings if job.command == command}
        for root_id in {root.id for root in self.roots.values() if root.id}:
            prune_files(self.ledger, root_id, self.ledger.read(scans.jobs_in_root, root_id) - same)

    def changes_for(self, window: FileWindow) -> Callable[[], None] | None:
        changes, job_id, source_id = _Changes(self.job_id), self.job_id, window.reading.id
        findings = list(window.findings)
        changes.files = self.renumbering.store(findings, window.reading.root)
        if self.settings.overwrite or any(entry.paths for entry in window.new):
            findings += [Finding(entry, None, Reason.NEW, entry.outputs) for entry in window.new]
        else:
            changes.plain = [
                (job_id, source_id, e.key, e.position, e.position // chunk_size.ROWS, e.line,
                 e.data, e.digest, e.outputs, e.declared)
                for e in in_batch_order(window.new)
            ]  # fmt: skip
        for finding in in_batch_order(findings, "entry."):
            self._decide(finding, source_id, changes)

        def write() -> None:
            self.ledger.write(changes.apply)
            if changes.files:
                self.renumbering.delete_old_copies(changes.files)
            self._on_work()

        return write if changes else None

    def _decide(self, finding: Finding, source_id: int, changes: _Changes) -> None:
        entry, row = finding.entry, finding.row
        state, mode = state_for(finding, self.settings)
        result = finding.result
        outcome = (
            state.value,
            mode.value,
            entry.problem,
            result,
            int(differs(result)),
            finding.origin and finding.origin.text(),
        )
        if row is None:
            changes.added.append(
                (self.job_id, source_id, entry.key, entry.position,
                 entry.position // chunk_size.ROWS, entry.line, entry.data, entry.digest,
                 finding.outputs, entry.declared, entry.files, entry.signature, *outcome)
            )  # fmt: skip
        elif not _is_up_to_date(row, entry, state, mode):
            content = {"data": entry.data, "digest": entry.digest, "outputs": finding.outputs}
            content |= dict(zip(_STATE_COLUMNS, outcome, strict=True), declared=entry.declared)
            were = (row.digest, row.state)
            changes.revised.append(
                {"record_id": row.id, "were": were, **_place(entry, source_id), **content}
            )
        elif _has_moved(row, entry, source_id):
            changes.moved.append({"record_id": row.id, **_place(entry, source_id)})

    def redo(self, rows: Sequence[RecordOrRun], reason: Reason) -> None:
        if rows:
            self.ledger.write(records.reopen, [row.id for row in rows])
            self._on_work()

    def on_departed(self, rows: Sequence[RecordRow], state: State) -> None:
        self.ledger.write(records.set_aside, rows, state)


def _drop_gone(db: Connection, places: runs.Positions) -> None:
    runs.remove(db, runs.isolate(db, places, [State.GONE]))


def _place(entry: Entry, source_id: int) -> dict[str, Any]:
    return {
        "source_id": source_id,
        "position": entry.position,
        "chunk_number": entry.position // chunk_size.ROWS,
        "line": entry.line,
        "files": entry.files,
        "signature": entry.signature,
    }


def _has_moved(row: RecordRow, entry: Entry, source_id: int) -> bool:
    now = (source_id, entry.position, entry.line, entry.files, entry.signature)
    return (row.source_id, row.position, row.line, row.files, row.signature) != now


def _is_up_to_date(row: RecordRow, entry: Entry, state: State, mode: Mode) -> bool:
    """Whether a row already says what the scan has found."""
    if row.digest != entry.digest:
        return False
    # An open record changes only if it was found done, or if it needs new consent.
    if row.state in OPEN:
        is_settled = state == State.DONE and row.state == State.PENDING
        needs_mode = mode in (Mode.OVERWRITE, Mode.ADOPT, Mode.MOVE) and row.mode not in (
            mode,
            Mode.REJECT,
        )
        return not is_settled and not (needs_mode and row.state != State.RUNNING)
    return row.state == state or (state, row.state) == (State.UNSELECTED, State.FAILED)
