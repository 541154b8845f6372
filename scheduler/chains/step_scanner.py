"""The scan of a later step. It lasts as long as the steps before, and takes rows as they come."""

import array
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection

from ...common.errors import InputError
from ...common.failpoints import Failpoint
from ...db import Ledger, writes
from ...db.scope import PREVIEW
from ..diff.diff import Reading
from ..diff.freshness import Root
from ..diff.table_view import TableView
from ..job_spec import JobSpec
from ..scan.bulk import exclusive_bulk_work
from ..scan.entries import Entry
from ..scan.reading import is_whole_table
from ..scan.scanner import Scanner
from .feed import Feed
from .rows import RowState, StepRow
from .step_input import StepInput
from .steps import Chunk, Step

STEPS_BEFORE = "the output of an earlier step"
"""Among the inputs of a table, in place of a file's name."""


class Revised(Exception):
    """A row that was passed on has changed. A scan meets each key once, so another must begin."""


@dataclass
class _Visit:
    """How far the scan has come with a chunk."""

    stamp: str = ""
    last_marks: Any = None
    is_complete: bool = False
    reading: Reading | None = None
    passed: "array.array[int]" = field(default_factory=lambda: array.array("q"))
    """For each place, a hash of the record that was passed on, or else 0."""


class StepScanner(Scanner):
    def __init__(self, ledger: Ledger, spec: JobSpec, step: Step, feed: Feed, token: str) -> None:
        assert step.job
        input_ = StepInput(step, feed, spec.settings)
        super().__init__(ledger, spec, step.job.id, input_, token, lambda: None)
        self._step, self._feed = step, feed
        self._visits: dict[str, _Visit] = {}
        self._looked_at = 0
        self._row_changes.fills_to = step.source.shard_size or 0
        self._is_table = is_whole_table(step.source)
        self.scope = PREVIEW if spec.settings.limit else self.scope

    def inputs_of(self, table: TableView) -> dict[str, str]:
        return {STEPS_BEFORE: self._feed.digest()}

    def scan_new_rows(self) -> float:
        """Scan the chunks that have changed.

        Gives the share of the rows looked at that were new.
        """
        feed, self._looked_at, passed = self._feed, 0, 0
        if not self._visits:
            self._skip_unchanged()
        for chunk in feed.chunks:
            visit, stamp, last_marks = (
                self._visits[chunk.name],
                feed.stamp(chunk),
                feed.last_marks(chunk),
            )
            if feed.is_settled:
                is_due = visit.stamp != stamp or not visit.is_complete
            else:
                is_due = visit.last_marks != last_marks
            if is_due:
                visit.stamp, visit.last_marks = stamp, last_marks
                with exclusive_bulk_work():
                    passed += self._visit(chunk, visit)
        return passed / max(self._looked_at, 1)

    def _skip_unchanged(self) -> None:
        unchanged: dict[int, Root] = {}
        for chunk in self._feed.chunks:
            name, stamp = chunk.name, self._feed.stamp(chunk)
            self._visits[name] = _Visit()
            if name in self.known and self._is_unchanged(
                name, {"digest": stamp}, self._table_of(name)
            ):
                unchanged[self.known[name].id] = self.roots[name]
                self._visits[name] = _Visit(stamp, self._feed.last_marks(chunk), is_complete=True)
        self.check_unchanged(unchanged)

    def _visit(self, chunk: Chunk, visit: _Visit) -> int:
        rows, is_settled = self._feed.rows(chunk), self._feed.is_settled
        self._looked_at += len(rows)
        # Until the steps before are at rest, a record that has failed may be tried again.
        passing = (RowState.READY, RowState.BLOCKED) if is_settled else (RowState.READY,)
        unknown = {n for n, row in enumerate(rows) if row.state not in (*passing, RowState.DROPPED)}
        visit.is_complete = not unknown
        if unknown and is_settled:
            row = rows[min(unknown)]
            raise InputError(
                f'The result of {row.why} for "{row.id}" is missing, or was changed in its output. '
                f"To compute it again: batchmill verify {self.job_id} --repair"
            )
        ready = [row for row in rows if row.state == RowState.READY]
        if unknown and not (ready or visit.reading):
            return 0
        self._step.table.shown = ready  # The types of a new folder's shards come from these.
        reading = visit.reading or self._begin_reading(chunk.name, self._table_of(chunk.name))
        visit.reading = reading
        listed: list[tuple[Entry, StepRow | None]] = [*self._step.entries(rows, chunk, *passing)]
        ends_at_limit = self._feed.origins.is_cut_short and chunk is self._feed.chunks[-1]
        if self._is_table and ends_at_limit and not unknown:
            listed.append((_gap_at(chunk.start + len(rows)), None))
        if fresh := _not_yet_passed(visit.passed, listed, chunk.start, unknown):
            self._take_window(fresh, reading)
            self._catch_up(reading)
            Failpoint.AFTER_ROWS_PASSED_ON.reach()
        return len(fresh)

    def finish(self) -> None:
        """Note the chunks' stamps and handle departed records, once every row has come."""
        with exclusive_bulk_work():
            self.compare_rows_put_aside()
        whole = {w.id for w in self.ledger.read(writes.of_job, self.job_id) if w.is_whole_table}
        sees_all = self.settings.selects_all or self._is_table
        for chunk in self._feed.chunks:
            visit = self._visits[chunk.name]
            if not (reading := visit.reading):
                continue
            if self.settings.selects_all and not reading.depends_on_more:
                reading.fingerprint = {"stamp": visit.stamp, "digest": visit.stamp}
            if sees_all and reading.table and chunk.name in self.known:
                kept = {chunk.start + place for place, each in enumerate(visit.passed) if each}
                self.remove_rows(reading.id, kept, whole)
        if sees_all:
            self.handle_departed()

    def close(self, db: Connection) -> None:
        for table in self.tables.values() if self._is_table else ():
            self._row_changes.begin(db, table, self.inputs_of(table))
        super().close(db)


def _gap_at(position: int) -> Entry:
    """Stands for the rows beyond --limit, so that a table knows itself to be a preview."""
    return Entry("…", position, None, "null", "", None, 0, selected=False)


def _not_yet_passed(
    passed: "array.array[int]",
    listed: list[tuple[Entry, StepRow | None]],
    start: int,
    unknown: set[int],
) -> list[Entry]:
    signatures = {entry.position - start: _signature(entry, row) for entry, row in listed}
    for place, before in enumerate(passed):
        is_undecided = place in unknown and place not in signatures
        if before and not is_undecided and signatures.get(place) != before:
            raise Revised
    passed.extend([0] * (max(signatures, default=0) + 1 - len(passed)))
    fresh = [entry for entry, _ in listed if not passed[entry.position - start]]
    for place, signature in signatures.items():
        passed[place] = signature
    return fresh


def _signature(entry: Entry, row: StepRow | None) -> int:
    # A file that an earlier step makes again keeps its path.
    versions = tuple(layer.version for layer in row.layers) if row and entry.paths else ()
    return hash((entry.key, entry.digest, entry.files, versions)) or 1
