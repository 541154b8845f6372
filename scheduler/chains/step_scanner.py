"""The scan of a later step. It lasts as long as the steps before, and takes rows as they come."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sqlalchemy import Connection

from ...common import chunk_size
from ...common.errors import InputError
from ...common.failpoints import Failpoint
from ...db import Ledger, scans, sections, writes
from ...db.scope import PREVIEW
from ..diff.diff import Reading
from ..diff.table_view import TableView
from ..job_spec import JobSpec
from ..scan.bulk import exclusive_bulk_work
from ..scan.entries import NO_LINE, Entry, PlainRows
from ..scan.reading import Window, is_whole_table
from ..scan.scanner import Scanner
from .derive import Deriver
from .listing import hashes_in, show
from .records import identities_of
from .rows import ListedRows, RowState, SectionRows
from .sections import Section
from .step_input import StepInput
from .steps import Step

STEPS_BEFORE = "the output of an earlier step"
"""Among the inputs of a table, in place of a file's name."""
_ROWS_FOR_TYPES = 1000


class Revised(Exception):
    """A row that was listed has changed. A scan meets each key once, so another must begin."""


@dataclass
class _Visit:
    """How far the scan has come with a section."""

    progress: Any = None
    """That of the steps just before, when it was last looked at."""
    version: str | None = None
    is_complete: bool = False
    reading: Reading | None = None
    lineages: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    identities: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    """By place, as the `lineages` are. Both are 0 for a row that has not been listed."""
    put_off: list[int] = field(default_factory=list)
    """The places of the rows that are listed only once the steps before have ended."""

    def catch_up_with(self, rows: SectionRows) -> None:
        more = max(0, len(rows) - len(self.lineages))
        before = np.pad(self.lineages, (0, more))
        now = rows.lineages[before[: len(rows)] != 0]
        if before[len(rows) :].any() or ((now != 0) & (now != before[before != 0])).any():
            raise Revised
        self.lineages = before[: len(rows)]
        self.identities = np.pad(self.identities, (0, more))[: len(rows)]
        self.put_off = [place for place in self.put_off if place < len(rows)]


class StepScanner(Scanner):
    def __init__(
        self, ledger: Ledger, spec: JobSpec, step: Step, deriver: Deriver, token: str
    ) -> None:
        assert step.job
        self._step, self._deriver = step, deriver
        ranked = [row for row in ledger.read(scans.sources_of, step.number) if row.rank is not None]
        self._derived_from = deriver.digest(step.earlier)
        self._is_as_before = deriver.is_settled and step.job.derived_from == self._derived_from
        """If so, not even the input is read."""
        names = [row.name for row in sorted(ranked, key=lambda row: row.rank or 0)]
        names = names if self._is_as_before else list(deriver.origins.sections)
        input_ = StepInput(step, deriver, names, spec.settings)
        super().__init__(ledger, spec, step.number, input_, token, lambda: None)
        self._visits = {name: _Visit() for name in names}
        self._row_changes.fills_to = step.source.shard_size or 0
        self._is_table = is_whole_table(step.source)
        self.scope = PREVIEW if spec.settings.limit else self.scope

    def inputs_of(self, table: TableView) -> dict[str, str]:
        return {STEPS_BEFORE: self._derived_from}

    def scan_new_rows(self, on_work: Callable[[], object]) -> int:
        """Scan the sections to which rows have come. Gives the number of those rows."""
        changed, unchanged = self._sort_out()
        self.check_unchanged({self.known[name].id: self.roots[name] for name in unchanged})
        if unchanged and not self._deriver.is_settled:
            self.ledger.write(sections.confirm, self.job_id, unchanged, self._step.submission)
        count = 0
        for name in changed:
            with exclusive_bulk_work():
                listed = self._visit(self._deriver.origins.sections[name], self._visits[name])
            if listed:
                on_work()
            count += listed
        return count

    def _sort_out(self) -> tuple[list[str], list[str]]:
        """Of the sections that are due, those to visit and those that have not changed."""
        due, changed, unchanged = self._due(), [], []
        versions = {
            name: known.digest
            for name in due
            if (known := self.known.get(name)) and known.digest and not self._visits[name].reading
        }
        if versions and not self._is_as_before:
            with exclusive_bulk_work():
                versions = self._deriver.versions_now(self._step, versions)
        for name in due:
            visit, fingerprint = self._visits[name], {"digest": versions.get(name, "")}
            if name in versions and self._is_unchanged(name, fingerprint, self._table_of(name)):
                unchanged += [] if visit.is_complete else [name]
                visit.is_complete = True
            else:
                changed.append(name)
        return changed, unchanged

    def _due(self) -> list[str]:
        if self._is_as_before:
            return list(self._visits)
        deriver, before, due = self._deriver, self._step.before, []
        checked = self.ledger.read(checked_sections, self._step)
        for name, visit in self._visits.items():
            if all(versions is None or name in versions for versions in checked):
                section = deriver.origins.sections[name]
                progress: list[Any] = [versions and versions[name] for versions in checked]
                progress += [deriver.tally(branch, section) for branch in before]
                if progress != visit.progress or (deriver.is_settled and not visit.is_complete):
                    visit.progress = progress
                    due.append(name)
        return due

    def _visit(self, section: Section, visit: _Visit) -> int:
        step, deriver = self._step, self._deriver
        version = deriver.version(step, section)
        if visit.is_complete and version == visit.version:
            return 0
        visit.catch_up_with(rows := deriver.derive(step, section))
        # Until the steps before are at rest, a record that has failed may be tried again.
        passing = [RowState.READY, RowState.BLOCKED] if deriver.is_settled else [RowState.READY]
        fresh = np.flatnonzero(np.isin(rows.states, passing) & (visit.identities == 0))
        fresh = fresh if deriver.is_settled else np.setdiff1d(fresh, visit.put_off, True)
        if len(fresh) and not self.tables and step.source.schema:
            # A task needs the schema to list records, and a new folder's comes from the first rows.
            show(step, deriver.cells(step, section, rows.take(fresh[:_ROWS_FOR_TYPES])))
            self._reading_of(section, visit)
        for places, window in deriver.windows(step, section, rows, fresh):
            identities = identities_of(*hashes_in(window, with_times=False))
            self._take(window, self._reading_of(section, visit))
            visit.identities[places], visit.lineages[places] = identities, rows.lineages[places]
            visit.put_off += [position - section.first_position for position in self.put_off]
            self.put_off.clear()
        if not deriver.is_settled:
            visit.identities[visit.put_off] = visit.lineages[visit.put_off] = 0
        lacking = np.flatnonzero((visit.identities == 0) & (rows.states != RowState.DROPPED))
        visit.version, visit.is_complete = version, not len(lacking)
        if len(lacking) and deriver.is_settled:
            raise self._lost(section, rows.take(lacking[:1]))
        if visit.is_complete:
            self._reading_of(section, visit)  # Even a section without rows has a source.
        if visit.reading:
            self._catch_up(visit.reading)
            Failpoint.AFTER_ROWS_PASSED_ON.reach()
            content = ListedRows(rows, visit.identities).packed()
            self.ledger.write(
                sections.put, self.job_id, section.name, step.submission, version, content
            )
        return len(fresh)

    def _reading_of(self, section: Section, visit: _Visit) -> Reading:
        name = section.name
        visit.reading = visit.reading or self._begin_reading(name, self._table_of(name))
        return visit.reading

    def _take(self, window: Window, reading: Reading) -> None:
        if isinstance(window, PlainRows):
            self._take_rows(window, reading)
            return
        for _, entries in itertools.groupby(window, lambda e: e.position // chunk_size.ROWS):
            self._take_window(list(entries), reading)

    def _add_gap(self, section: Section, visit: _Visit) -> None:
        """It stands for the rows beyond --limit, so that a table knows itself to be a preview."""
        position = section.first_position + len(visit.identities)
        gap = Entry("…", position, NO_LINE, "null", "", None, 0, selected=False)
        self._take_window([gap], self._reading_of(section, visit))
        visit.identities = np.append(visit.identities, np.uint64(1))

    def _lost(self, section: Section, row: SectionRows) -> InputError:
        (id_,) = self._deriver.cells(self._step, section, row).ids()
        return InputError(
            f'The result of {row.whys[0] or "an earlier step"} for "{id_}" is missing, or was '
            f"changed in its output. To compute it again: batchmill verify {self.job_id} --repair"
        )

    def finish(self) -> None:
        """Note the sections' versions and handle departed records, once every row has come."""
        self._derived_from = self._deriver.digest(self._step.earlier)
        if self._is_table and self._deriver.origins.is_cut_short:
            name, visit = [*self._visits.items()][-1]
            self._add_gap(self._deriver.origins.sections[name], visit)
        with exclusive_bulk_work():
            self.compare_rows_put_aside()
        whole = {w.id for w in self.ledger.read(writes.of_job, self.job_id) if w.is_whole_table}
        sees_all = self.settings.selects_all or self._is_table
        for name, visit in self._visits.items():
            if not (reading := visit.reading):
                continue
            if self.settings.selects_all and not reading.depends_on_more and visit.version:
                reading.fingerprint = {"signature": visit.version, "digest": visit.version}
            if sees_all and reading.table and name in self.known:
                first = self._deriver.origins.sections[name].first_position
                kept = set((first + np.flatnonzero(visit.identities)).tolist())
                self.remove_rows(reading.id, kept, whole)
        if sees_all:
            self.handle_departed()
        self._deriver.forget_results()
        self.forget_results()

    def close(self, db: Connection) -> None:
        for table in self.tables.values() if self._is_table else ():
            self._row_changes.begin(db, table, self.inputs_of(table))
        super().close(db)
        sections.confirm(db, self.job_id, list(self._visits), self._step.submission)
        sections.close(db, self.job_id, self._derived_from if self.settings.selects_all else None)
        if not self.settings.selects_all:  # Rows may have moved out of sections that were not met.
            scans.distrust_sources(db, self.job_id)


def checked_sections(db: Connection, step: Step) -> list[dict[str, str] | None]:
    """For each later step just before: the versions of the sections that its scan has checked.

    None for a step whose scan is over.
    """
    return [
        sections.versions(db, branch.number, branch.submission)
        if scans.unsealed(db, branch.number)
        else None
        for branch in step.before
        if branch.streams and branch.first is step.first
    ]
