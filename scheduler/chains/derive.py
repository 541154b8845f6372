"""Deriving the rows that come to a step from those that came to the steps just before it.

A step's scan stores what it has derived, so the next step goes on from there. Where nothing valid
is stored, as for a plan, the rows are derived and listed in memory.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from ...common.max_failed import is_within
from ...db import Ledger, progress, sections, writes
from ...db.scope import selection_of
from ...results.notes import BLOCKED
from ...results.writing import bounded
from ...storage.cells import dumps
from ...storage.digests import digest_bytes, digest_value
from ...storage.inputs.columns import Column
from ...storage.inputs.table import Frame
from ...tasks.contract.task import Cells
from ..diff.ownership import REPEATS
from ..scan.reading import Window
from ..settings import Settings
from .cells import RowCells, Way
from .duplicates import Duplicates
from .input_cells import InputCells
from .join import joined
from .listing import hashes_in, window_of
from .origins import ListedOrigins, Origins, ScannedOrigins
from .other_input import OtherInput
from .records import Records, StepRecords, identities_of
from .results import MOST_BYTES, Outcomes, StepOutcomes, StepResults
from .rows import ListedRows, RowState, SectionRows, Shape
from .sections import Section
from .step_table import as_saved
from .steps import Makers, Step, clash_of

Value = TypeVar("Value")


class Deriver:
    def __init__(self, ledger: Ledger, last: Step, planning: Settings | None = None) -> None:
        """For the step `last` and those before it. For `planning`, none need have scanned."""
        self._ledger, self._first, self._planning = ledger, last.first, planning
        own = [step for step in (*last.earlier, last) if step.first is last.first]
        self.records = {
            step: StepRecords(ledger, step.job and step.job.id, with_times=bool(planning))
            for step in own
        }
        self._results = {step: StepResults(ledger, step) for step in own}
        self._steps = {step.number: step for step in (*last.earlier, last)}
        self._others = {
            branch: OtherInput(branch, Deriver(ledger, branch, planning))
            for step in own
            for branch in (step.needs if step.streams else ())
            if branch.first is not last.first
        }
        self.origins: Origins
        if planning:
            self._give_schema(last.first)
            self.origins = ListedOrigins(last.first, self.records[last.first], planning)
        else:
            self.origins = ScannedOrigins(ledger, last.first, self.records[last.first])
        self.is_settled = True
        """Whether the steps that rows come through have nothing left to compute."""
        self._inputs: dict[Step, InputCells] = {}
        self._memo: dict[tuple[str, Step], Any] = {}
        self._memo_section: Section | None = None
        self._shapes: dict[tuple[Step, str], tuple[np.ndarray, Shape]] = {}
        """Of sections that a step is still at, the results' versions and shape so far."""
        self._splitting: set[Step] = set()
        self._duplicates: dict[Step, Duplicates] = {}
        self._thinned: dict[Step, bool] = {}

    def look(self, *, is_settled: bool) -> None:
        """Take note of the steps' progress from here on."""
        self.is_settled, self._memo, self._duplicates, self._thinned = is_settled, {}, {}, {}
        for records in self.records.values():
            records.look(closely=is_settled)
        for other in self._others.values() if is_settled else ():
            other.look()

    def forget_results(self) -> None:
        """They are large, and would stay until the collector finds their cycles."""
        self._memo, self._inputs = {}, {}
        for results in self._results.values():
            results.in_shard.cache_clear()

    def digest(self, steps: Sequence[Step]) -> str:
        """It changes whenever a cell may have that the input or one of these steps gives."""
        versions = self.origins.versions if isinstance(self.origins, ScannedOrigins) else None
        own = [
            [step.number, self.records[step].tallies()] for step in steps if step in self.records
        ]
        others = [other.digest for other in self._others.values()]
        thinned = [step.number for step in steps if self._is_thinned(step)]
        return digest_value([versions, own, others, *thinned])

    def tally(self, step: Step, section: Section) -> Any:
        """A value that changes whenever one of the step's records for the section has."""
        if step in self._others:
            return self._others[step].digest
        if step.streams:
            return self.records[step].extents_of(section.name)
        return self.origins.extents_in(section)

    def version(self, step: Step, section: Section) -> str:
        """It changes whenever the rows that come to a step may have. No result is read for this."""
        return self._version(step, section, self._input(step).digests[section.name])

    def versions_now(self, step: Step, known: Mapping[str, str]) -> dict[str, str]:
        """Of some sections. Where one is as `known`, the input's cells are not kept."""
        found: dict[str, str] = {}

        def has_changed(section: Section, given: str) -> bool:
            if section.name not in known:
                return True
            found[section.name] = self._version(step, section, given)
            return found[section.name] != known[section.name]

        if step not in self._inputs:
            self._inputs[step] = InputCells(self.origins, step.columns, has_changed)
        sections = self.origins.sections
        return {name: found.get(name) or self.version(step, sections[name]) for name in known}

    def _version(self, step: Step, section: Section, given: str) -> str:
        before = [self._version_from(branch, section) for branch in step.before]
        before += [b.number for b in step.before if self._leaves_rows_out(b, section)]
        before += [self.duplicates(step).digest(section)] if step.compares else []
        numbers = [each.number for each in step.earlier]
        return digest_value([section.first_position, given, numbers, before])

    def _version_from(self, step: Step, section: Section) -> Any:
        if step.streams and step not in self._others:
            place = (step.number, section.name, step.submission)
            if stored := self._ledger.read(sections.version_of, *place):
                return [stored, [extent.tally for extent in self.tally(step, section)]]
        # An inserted row moves all of a first step's records, so these count by their results.
        rows = self.rows_into(step, section).ended(self.outcomes(step, section).endings)
        return digest_bytes(rows.lineages.tobytes())

    def derive(self, step: Step, section: Section) -> SectionRows:
        """The rows that come to a step, from the results of the steps just before it."""
        first, *others = (self.rows_from(branch, section) for branch in step.before)
        for theirs in others:
            first = self._without_clashes(step, section, first, theirs)
        if not step.compares:
            return first
        if (duplicates := self.duplicates(step)).are_known:
            return duplicates.with_own_ids(section, first)
        return first.stopped(first.states == RowState.READY, RowState.WAITING, str(step.before[0]))

    def duplicates(self, step: Step) -> Duplicates:
        if step not in self._duplicates:
            against = [self._others[each].deriver for each in step.against]
            self._duplicates[step] = Duplicates(step, self, against)
        return self._duplicates[step]

    def _is_thinned(self, step: Step) -> bool:
        """Whether it has failed on some rows, which --max-failed lets it leave out."""
        if not (self.is_settled and step.job and step.job.max_failed and step in self.records):
            return False
        if step not in self._thinned:
            scope = self._ledger.read(selection_of, step.job.id)
            total, _, failed, _ = self._ledger.read(progress.counts, step.job.id, scope)
            self._thinned[step] = failed > 0 and is_within(step.job.max_failed, failed, total)
        return self._thinned[step]

    def _leaves_rows_out(self, step: Step, section: Section) -> bool:
        return self._is_thinned(step) and any(
            RowState.BLOCKED in each.states
            for each in (self.rows_into(step, section), self.outcomes(step, section))
        )

    def rows_from(self, step: Step, section: Section) -> SectionRows:
        rows, outcomes = self.rows_into(step, section), self.outcomes(step, section)
        columns = outcomes.to_carry(rows) if step.makers.columns != set() else None
        shape = self._shape(step, section, outcomes, columns)
        made = rows.through(step.number, str(step), outcomes.endings, shape)
        if columns:
            made = dataclasses.replace(made, carried={**made.carried, step.number: columns})
        if self._is_thinned(step):
            why = f"{step}, which failed on it"
            made = made.stopped(made.states == RowState.BLOCKED, RowState.DROPPED, why)
        if (shape.counts > 0).any():  # Even a list of one row tells that longer ones may come.
            self._splitting.add(step)
        may_shift = step in self._splitting and not (self._planning or self.is_settled)
        return made.held_back(str(step)) if may_shift else made

    def rows_into(self, step: Step, section: Section) -> SectionRows:
        if step in self._others or not step.streams:
            return self._once("rows", step, section, lambda: self._input_rows(step, section))
        if stored := self._stored(step, section):
            return stored.rows
        return self._once("rows", step, section, lambda: self.derive(step, section))

    def outcomes(self, step: Step, section: Section) -> Outcomes:
        return self._once("outcomes", step, section, lambda: self._outcomes(step, section))

    def cells(self, step: Step, section: Section, rows: SectionRows) -> RowCells:
        """Of rows that come to the step, or that leave it."""

        def given(column: Column | None, places: np.ndarray) -> list[Any]:
            input_ = self._input(step)
            return input_.take(section, column or input_.id_column, places)

        def verdicts() -> list[str | None]:
            if (link := rows.links.get(step.before[0].number)) is None:
                return [None] * len(rows)
            return self.duplicates(step).at(section, link[:, 0].tolist())

        steps = [each for number, each in self._steps.items() if number in rows.links]
        makers = {each.number: self._makers(each) for each in steps}
        way = Way(
            given, makers, lambda number: self.outcomes(self._steps[number], section), verdicts
        )
        return RowCells(section, rows, way)

    def in_portions(
        self, rows: SectionRows, places: np.ndarray, more: int = 0
    ) -> Iterator[np.ndarray]:
        """As many at a time as fit into memory, if each has `more` bytes beside its new cells."""
        sizes = rows.sizes[places].astype(np.int64) + more
        return (places[some] for some in bounded(sizes, MOST_BYTES))

    def windows(
        self, step: Step, section: Section, rows: SectionRows, places: np.ndarray
    ) -> Iterator[tuple[np.ndarray, Window]]:
        """The records of the rows at some places, but for rows with a result that is lost."""
        for some in self.in_portions(rows, places, self._input(step).row_sizes[section.name]):
            while len(some):
                cells = self.cells(step, section, rows.take(some))
                window = window_of(step, cells, some)
                if not cells.is_lost.any():
                    yield some, window
                    break
                some = some[~cells.is_lost]

    def _once(self, what: str, step: Step, section: Section, find: Callable[[], Value]) -> Value:
        if section is not self._memo_section:
            self._memo, self._memo_section = {}, section
        if (what, step) not in self._memo:
            self._memo[what, step] = find()
        return self._memo[what, step]

    def _input(self, step: Step) -> InputCells:
        if step not in self._inputs:
            self._inputs[step] = InputCells(self.origins, step.columns, lambda *_: True)
        return self._inputs[step]

    def _input_rows(self, step: Step, section: Section) -> SectionRows:
        """A row that the first step's scan has left out is dropped only if it is a true repeat."""
        rows = SectionRows.of_input(section.length)
        if step in self._others or not self._has_repeats(step, section.source):
            return rows
        is_left_out = self.origins.match(section)[1] < 0
        differs = is_left_out & ~self.origins.repeats_in(section)
        ids, places = rows.ids.copy(), np.flatnonzero(differs)
        given = self.cells(step, section, rows.take(places)).first_ids()
        ids[places] = [
            f"{id_} (record {section.start + n + 1})" for id_, n in zip(given, places, strict=True)
        ]
        rows = dataclasses.replace(rows, ids=ids).stopped(is_left_out, RowState.DROPPED, REPEATS)
        return rows.stopped(differs, RowState.BLOCKED, _as_repeat(step))

    def _has_repeats(self, step: Step, name: str) -> bool:
        source = self.records[step].sources.get(name)
        return not self._planning and source is not None and REPEATS in (source.skipped or ())

    def _stored(self, step: Step, section: Section) -> ListedRows | None:
        def read() -> ListedRows | None:
            content = self._ledger.read(
                sections.content_of, step.number, section.name, step.submission
            )
            return ListedRows.unpacked(content) if content else None

        return None if self._planning else self._once("stored", step, section, read)

    def _outcomes(self, step: Step, section: Section) -> Outcomes:
        if step in self._others:
            rows = SectionRows.of_input(section.length)
            return self._others[step].outcomes(self.cells(self._first, section, rows).source_ids())
        records, found = self._match(step, section) if step.streams else self.origins.match(section)
        sources = list(self.records[step].sources.values())
        outcomes = StepOutcomes(self._results[step], sources, records, found)
        if step.streams and self.is_settled and self._has_repeats(step, section.name):
            outcomes.states[found < 0] = RowState.BLOCKED
            outcomes.endings.whys[found < 0] = _as_repeat(step)
        return outcomes

    def _match(self, step: Step, section: Section) -> tuple[Records, np.ndarray]:
        rows, known = self.rows_into(step, section), self.records[step]
        positions = section.first_position + np.arange(len(rows))
        records = known.within(known.extents_of(section.name))
        if stored := self._stored(step, section):
            return records, records.find(stored.identities, positions)
        # The input may have been cut otherwise when the step last scanned.
        records = Records.joined([records, known.outside(self.origins.sections)])
        hashes = np.zeros((2, len(rows)), np.uint64)
        if records.rows:
            self._give_schema(step)
            for places, window in self.windows(step, section, rows, rows.places_of(RowState.READY)):
                hashes[:, places] = hashes_in(window, with_times=bool(self._planning))
        found = records.find(identities_of(*hashes), positions)
        return records, records.or_equal(found, hashes[1]) if self._planning else found

    def _give_schema(self, step: Step) -> None:
        """A task needs the schema of its shards to list its records."""
        sources = [step.source] if step.streams else step.sources.values()
        for schema in filter(None, (source.schema for source in sources)):
            own = self._ledger.read(writes.of_job, step.job.id) if step.job else ()
            schema(own[0].table_schema if own else None)

    def _shape(
        self, step: Step, section: Section, outcomes: Outcomes, columns: Frame | None
    ) -> Shape:
        states, _, versions, _ = outcomes.endings
        is_done, known = states == RowState.READY, Shape.plain(len(states))
        before, earlier = self._shapes.pop((step, section.name), ((), known))
        if (step.task.keeps_rows and step not in self._others) or (columns and "id" not in columns):
            return known
        is_known = np.full(len(states), False)
        if len(before) == len(versions):
            is_known = (before == versions) & ~earlier.is_lost
            known = Shape._make(
                np.where(is_known, *two) for two in zip(earlier, known, strict=True)
            )
        shape = outcomes.shape(known, np.flatnonzero(is_done & ~is_known))
        if RowState.WAITING in states and not self.is_settled:
            self._shapes[step, section.name] = versions * is_done, shape
        return shape

    def _without_clashes(
        self, step: Step, section: Section, ours: SectionRows, theirs: SectionRows
    ) -> SectionRows:
        """Join two branches. A row fails if they have given one of its columns two values."""
        rows, whys = joined(ours, theirs), {}
        own, added = (
            [self._steps[n] for n in a.links if n not in b.links]
            for a, b in [(ours, theirs), (theirs, ours)]
        )
        pairs = [
            (one, other)
            for one, other in itertools.product(own, added)
            if self._makers(one).may_clash_with(self._makers(other))
        ]
        for places in self.in_portions(rows, rows.places_of(RowState.READY)) if pairs else ():
            cells = self.cells(step, section, rows.take(places))
            for one, other in pairs:
                names = map(
                    _clashing_column, cells.made_by(one.number), cells.made_by(other.number)
                )
                for place, name in zip(places.tolist(), names, strict=True):
                    if name:
                        whys.setdefault(place, clash_of(one, other, name))
        reasons = np.array([whys.get(place) for place in range(len(rows))] if whys else [], object)
        return rows.stopped(reasons.astype(bool), RowState.BLOCKED, reasons)

    def _makers(self, step: Step) -> Makers:
        return step.branch_makers if step in self._others else step.makers


def _clashing_column(one: Cells, other: Cells) -> str | None:
    for name in (one.keys() & other.keys()) - {"id"}:
        if len({dumps(as_saved({name: cells[name]})) for cells in (one, other)}) > 1:
            return name
    return None


def _as_repeat(step: Step) -> str:
    return f"{BLOCKED} {step} took it for a repeat of another row with its id. Give each its own id"
