"""What a command would do, found without changing anything."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import orjson

from ..common import chunk_size
from ..common.errors import InputError
from ..common.wording import counted
from ..db import Ledger, Scope, artifacts, jobs, progress
from ..db.packs import UNPROVEN
from ..db.paging import with_members
from ..db.records import output_paths
from ..db.rows import RecordOrRun, RecordRow
from ..db.schema import OPEN, Mode, State
from ..outputs.known import output_at
from ..tasks import Record
from ..tasks.contract.task import output_of
from .diff.diff import FileWindow, Reading
from .diff.findings import NEEDING_CONSENT, Finding, Reason, needs_consent
from .diff.freshness import Root
from .diff.numbering import choose_prefix
from .diff.row_diff import RowWindow
from .diff.table_view import TableView
from .diff.whole_diff import WholeDiff
from .job_spec import JobSpec
from .recipes import NEVER_KEPT
from .scan.entries import Entry, PlainRows
from .scan.reading import InputReader, is_whole_table

_EXAMPLES = 3
_SIZE_SAMPLES = 2000
_LATER_SAMPLE_EVERY = 997  # A prime, so that it does not fall in step with a pattern in the input.
# How many unknown outputs are checked for being folders. Workers check the rest.
_CLOSE_LOOKS = 100


@dataclass
class Plan:
    job: int | None
    """None if the command would begin a new job."""
    to_run: int = 0
    current: int = 0
    reasons: dict[str, int] = field(default_factory=collections.Counter)
    examples: dict[str, list[str]] = field(default_factory=dict)
    """Keys by reason; also "bad input" and "left the input"."""
    bad_input: int = 0
    """Records that would fail without being tried."""
    left_the_input: int = 0
    """Records that are gone, and whose files or rows would leave the output."""
    files: int = 0
    bytes: int | None = None
    free_bytes: int | None = None
    refusal: str | None = None
    """Why the command would exit 2 as it stands."""
    to_prune: int = 0
    """The records whose results --prune erases from files and shards."""
    renumbered: int = 0
    """Current records whose results only move to another row number."""
    to_write: list[str] = field(default_factory=list)
    """The tables and shards that are missing or changed, and that the store would write again."""
    reusable: list[str] = field(default_factory=list)
    """Other outputs that have results of the same recipe, for --reuse."""
    watched: list[str] = field(default_factory=list)
    """All that the results of a user's task are known to depend on."""
    new_libraries: list[str] = field(default_factory=list)
    """Those with another version than the results were begun with. They make nothing stale."""
    task: str = ""
    is_upper_bound: bool = False
    """Whether `to_run` counts rows that an earlier step may yet drop, split or leave unchanged."""
    steps: list["Plan"] = field(default_factory=list)
    """For the last step of a chain: the plan of each step, in order."""

    @classmethod
    def of_chain(cls, steps: list["Plan"]) -> "Plan":
        refusal = next(filter(None, (step.refusal for step in steps)), None)
        return steps[0] if len(steps) == 1 else replace(steps[-1], steps=steps, refusal=refusal)


def make_plan(ledger: Ledger, spec: JobSpec, input_: InputReader | None = None) -> Plan:
    input_ = input_ or InputReader.of(spec)
    planner = _Planner(ledger, spec, input_, thorough=True)
    unchanged = planner.read_sources()
    planner.check_unchanged(unchanged)
    planner.count_unchanged(unchanged)
    planner.find_what_has_left()
    return planner.conclude()


def check_consent(ledger: Ledger, spec: JobSpec, input_: InputReader) -> None:
    """Refuse, before anything starts, what would replace work unasked or plainly cannot be read.

    This reads one window, and goes on only where the output holds something that could be replaced.
    """
    planner = _Planner(ledger, spec, input_, thorough=False)
    input_.is_reading_ahead = True
    planner.read_sources()
    input_.is_reading_ahead = False
    if planner.may_remove_many:
        planner.find_what_has_left()
    if refusal := planner.refusal():
        raise InputError(refusal)
    for table in planner.tables.values():
        table.forget_results()


class _Planner(WholeDiff):
    def __init__(
        self, ledger: Ledger, spec: JobSpec, input_: InputReader, *, thorough: bool
    ) -> None:
        super().__init__(ledger, spec, spec.job.id if spec.job else 0, input_)
        self._thorough = thorough
        self._plan = Plan(spec.job.id if spec.job else None, task=spec.task.name)
        self._unconsented: collections.Counter[Reason] = collections.Counter()
        self._has_unadoptable = False
        self._sizes: list[int] = []
        self._looked_at = 0
        self._written: set[tuple[str, int | str | None]] = set()
        """The shards that would be written."""
        settings, earlier = spec.settings, [*spec.siblings, *filter(None, [spec.job])]
        self.may_remove_many = (
            any(job.done for job in earlier)
            and settings.selects_all
            and not (settings.prune or settings.append or spec.is_later_step)
            and not all(map(is_whole_table, self.sources.values()))
        )
        """Whether most of the output could leave it unasked. A single table just follows."""

    @property
    def looks_for_results(self) -> bool:
        return self._thorough

    def open_table(self, name: str) -> TableView:
        source, root = self.sources[name], self.roots[name]
        table = TableView(
            self.ledger, self.spec, self.job_id, source, root, self.same_input, closely=False
        )
        table.assume_taken_over()
        self._unconsented[Reason.UNKNOWN_FILE] += len(table.strays)
        if table.is_whole and (self._thorough or table.may_conflict):
            table.refuse_other_writers(table.shards)
            shard_id = table.only_shard
            rows = table.published(shard_id).length if shard_id and shard_id > 0 else 1
            conflict = table.contents_of(shard_id).conflict
            self._count_conflict(table, shard_id, conflict, count=max(rows, 1))
        return table

    def open_source(self, name: str, table: TableView | None) -> int:
        return self.known[name].id if name in self.known else -1 - len(self.readings)

    def prefix_for(self, reading: Reading, adopted: Sequence[str]) -> str:
        digest = self.fingerprint(reading.name).get("digest")
        arguments = (reading.root.id, reading.name, digest, self.sources, adopted)
        taken = {r.prefix for r in self.readings if r.root is reading.root and r.prefix is not None}
        return self.ledger.read(choose_prefix, *arguments, taken)

    def reads_files(self, root: Root) -> bool:
        return self._thorough and not (root.was_empty and not self.known)

    def needs_diff(self, root: Root, table: TableView | None) -> bool:
        if self._thorough or self.may_remove_many or self._looked_at < chunk_size.ROWS:
            return True
        may_replace = table.may_conflict and not table.is_whole if table else not root.was_empty
        return may_replace and not self.settings.overwrite

    def changes_for(self, window: FileWindow) -> None:
        self._looked_at += len(window.new) + len(window.findings)
        for finding in window.findings:
            self._assess(finding, window.reading.root)
        for entry in window.new if self._thorough else ():
            self._count(Finding(entry, None, Reason.NEW, None), Reason.NEW)

    def take_plain_rows(self, rows: PlainRows, reading: Reading) -> np.ndarray:
        """Consent for a single table does not depend on its rows."""
        self._looked_at += len(rows)
        if self._thorough:
            return super().take_plain_rows(rows, reading)
        return np.full(len(rows), True)

    def look_at_rows(self, entries: list[Entry], reading: Reading, table: TableView) -> None:
        self._looked_at += len(entries)
        if self._thorough or table.may_conflict:
            super().look_at_rows(entries, reading, table)
        elif self.may_remove_many:
            self.row_diff.resolve_keys(entries, reading.source, reading.id)

    def act_on_rows(self, window: RowWindow) -> None:
        table = window.table
        self._plan.current += window.done + sum(map(len, window.found))
        self._plan.current += sum(len(chunk.positions) for chunk in window.moved)
        if window.new:
            conflict = table.contents_of(table.only_shard).conflict
            window.findings = [
                Finding(e, None, conflict or Reason.NEW, None, shard=table.only_shard)
                for rows in window.new
                for e in rows.entries()
            ]
        for entry, state in window.kept if self._thorough else ():
            reason = None if state == State.DONE else Reason.UNFINISHED
            self._count_row(Finding(entry, None, reason, None), table)
        for finding in window.findings:
            if finding.entry.selected and not table.is_whole and type(finding.shard) is int:
                self._count_conflict(table, finding.shard, finding.conflict, finding.entry.key)
            if self._thorough:
                self._count_row(finding, table)

    def _count_conflict(
        self,
        table: TableView,
        shard_id: int | None,
        reason: Reason | None,
        key: str = "",
        count: int = 1,
    ) -> None:
        own = table.own.get(shard_id or 0)
        if reason and reason in NEEDING_CONSENT and not (own and own.may_overwrite):
            recipe = table.contents_of(shard_id).recipe
            self._unconsented[reason] += count
            self._has_unadoptable |= recipe is None
            if reason == Reason.OTHER_INPUT:
                self._note(reason.value, key)
            if recipe and recipe != UNPROVEN:
                self.freshness.other_recipes.add(recipe)

    def _count_row(self, finding: Finding, table: TableView) -> None:
        if finding.entry.selected and not self._is_bad(finding.entry):
            finding.is_renumbered = finding.is_copy and finding.entry.is_numbered
            self._count(finding, finding.reason, has_files=False)
            if finding.reason and finding.shard:
                self._written.add((table.name, finding.shard))

    def _is_bad(self, entry: Entry) -> bool:
        if entry.problem:
            self._plan.bad_input += 1
            self._note("bad input", entry.problem)
        return bool(entry.problem)

    def _assess(self, finding: Finding, root: Root) -> None:
        entry, reason = finding.entry, finding.reason
        if self._is_bad(entry):
            return
        looks = reason == Reason.UNKNOWN_FILE and self._unconsented[reason] < _CLOSE_LOOKS
        if looks and not _is_in_the_way(finding, root):
            reason = Reason.NEW
        elif reason and needs_consent(finding):
            self._unconsented[reason] += 1
        if self._thorough:
            self._count(finding, reason)

    def _count(self, finding: Finding, reason: Reason | None, *, has_files: bool = True) -> None:
        entry = finding.entry
        if reason is None or finding.is_copy:
            self._plan.current += 1
            self._plan.renumbered += finding.is_renumbered
            return
        self._count_key(entry.key, reason)
        if has_files:
            self._plan.files += len(output_paths(entry.outputs)) or 1
        if len(self._sizes) < _SIZE_SAMPLES or self._plan.to_run % _LATER_SAMPLE_EVERY == 0:
            record = Record(
                entry.key, orjson.loads(entry.data), weight=entry.weight, files=entry.paths
            )
            if (size := self.spec.task.expected_bytes(record)) is not None:
                self._sizes.append(size)

    def _count_key(self, key: str, reason: Reason) -> None:
        self._plan.to_run += 1
        self._plan.reasons[reason.value] += 1
        self._note(reason.value, key)

    def _note(self, heading: str, example: str) -> None:
        examples = self._plan.examples.setdefault(heading, [])
        if len(examples) < _EXAMPLES:
            examples.append(example)

    def redo(self, rows: Sequence[RecordOrRun], reason: Reason) -> None:
        for row in rows:
            if row.key is not None:
                self._count_key(row.key, reason)
                self._plan.files += 1
                # `count_unchanged` counts these as done.
                if reason in (Reason.OUTPUT_MISSING, Reason.OUTPUT_CHANGED):
                    self._plan.current -= 1
        for run, members in with_members(self.ledger, (row for row in rows if row.key is None)):
            self._written.add(("", run.shard_id))
            for member in members:
                self._count_key(member.key, reason)

    def count_unchanged(self, unchanged: dict[int, Root]) -> None:
        if not unchanged:
            return
        scope = Scope(self.settings.start, self.settings.end, tuple(unchanged))
        self._plan.current += self.ledger.read(progress.counts, self.job_id, scope).done
        for rows in self.records_and_runs(OPEN, unchanged):
            self.redo([row for row in rows if row.mode != Mode.MOVE], Reason.UNFINISHED)
            self._plan.current += sum(row.size for row in rows if row.mode == Mode.MOVE)
        for rows in self.records_and_runs([State.FAILED], unchanged):
            for row in rows:
                if row.is_bad_input:
                    self._plan.bad_input += row.size
                    self._note("bad input", row.error or "")

    def on_departed(self, rows: Sequence[RecordRow], state: State) -> None:
        if state == State.GONE:
            self.add_departed_records(rows)

    def find_what_has_left(self) -> None:
        if not self.settings.selects_all:
            return
        self.find_departed()
        self.find_departures()
        if not self.settings.append:
            self._plan.left_the_input = len(leaving := self.departures.leaving)
            self._plan.examples |= {"left the input": leaving[:_EXAMPLES]} if leaving else {}
        if self.settings.prune and (unwanted := sorted(self.departures.unwanted_keys)):
            self._plan.to_prune, self._plan.examples["to prune"] = (
                len(unwanted),
                unwanted[:_EXAMPLES],
            )

    def _count_tables_to_write(self) -> None:
        """Some tables and shards are written again although no record runs."""
        for table in self.tables.values():
            for write in table.own.values():
                if write.checksum and write.id in table.shards_to_check:
                    file = table.published(write.id)
                    if not (file.is_intact and file.recipe == self.spec.recipe):
                        self._plan.to_write.append(write.path)
                        self._written.add((table.name, write.id))

    def _outputs_to_reuse(self) -> list[str]:
        alike = self.ledger.read(jobs.newest_first, recipe=self.spec.recipe)
        target = self.spec.fields["target"]
        outputs = (job.output for job in alike if job.done and job.target != target)
        return list(dict.fromkeys(filter(None, outputs)))[:_EXAMPLES]

    def conclude(self) -> Plan:
        plan = self._plan
        self._count_tables_to_write()
        if plan.to_run and not self.settings.reuse:
            plan.reusable = self._outputs_to_reuse()
        plan.files += len(self._written)
        chosen = self.spec.chosen
        plan.watched, plan.new_libraries = list(chosen.watched), list(chosen.new_libraries)
        roots = list(self.roots.values())
        sizes = self._sizes or self._finished_sizes(roots)
        if sizes or not plan.to_run:
            plan.bytes = sum(sizes) * plan.to_run // max(len(sizes), 1)
        plan.free_bytes = roots[0].output.free_bytes() if roots else None
        plan.reasons, plan.refusal = dict(plan.reasons), self.refusal()
        return plan

    def _finished_sizes(self, roots: list[Root]) -> list[int]:
        root_id = roots[0].id if roots else None
        return list(self.ledger.read(artifacts.some_sizes, root_id)) if root_id else []

    def _other_recipe(self) -> str:
        """How the outputs were made differently.

        Vague if their job is forgotten or of another task.
        """
        makers = [job for job in self.spec.siblings if job.recipe in self.freshness.other_recipes]
        names = dict.fromkeys(name for job in makers for name in self.spec.differences_from(job))
        return "another " + (" and ".join(names or self._changes()) or "task, model or option")

    def _changes(self) -> list[str]:
        recipes = sorted(self.freshness.other_recipes)
        return list(dict.fromkeys(c for r in recipes for c in self.spec.chosen.changes.get(r, ())))

    def _what_has_changed(self) -> str:
        changes = self._changes() or ["The task's code, or a value that it uses,"]
        more = f" and {len(changes) - _EXAMPLES} more" * (len(changes) > _EXAMPLES)
        verb = "has" if len(changes) == 1 else "have"
        return f"{', '.join(changes[:_EXAMPLES])}{more} {verb} changed"

    def _keep_or(self) -> str:
        changes = self._changes()
        return "--keep to keep them, " * bool(changes and {*changes}.isdisjoint(NEVER_KEPT))

    def refusal(self) -> str | None:
        to_replace = None if self.settings.overwrite else self._refusal_to_replace()
        refusal = self._refusal_of_flags() or to_replace or self._refusal_to_remove()
        folder, table = self.spec.fields["output"], self.spec.sql_table
        return refusal.replace(folder, str(table)) if refusal and table else refusal

    def _refusal_of_flags(self) -> str | None:
        """In a chain, a flag need not be of use to every step."""
        settings, is_alone = self.settings, not self.spec.is_in_chain
        if settings.append and is_alone and any(table.is_whole for table in self.tables.values()):
            return (
                "A single table has just its input's rows. For --append, name a folder as output."
            )
        if settings.append and any(
            r.prefix is not None and r.name in self.known for r in self.readings
        ):
            return (
                "--append needs rows with ids. These have only their numbers, so the new rows "
                "would replace the old. Add an id column, or give each day's file its own name."
            )
        lender = settings.reuse and is_alone and self.ledger.read(output_at, settings.reuse)
        if lender and self.spec.recipe not in self.ledger.read(lender.recipes):
            return (
                f"{settings.reuse} has no results of this task with this code, model and options. "
                "Give the same ones, or leave out --reuse."
            )
        return None

    def _refusal_to_remove(self) -> str | None:
        leaving = self._plan.left_the_input if self.may_remove_many else 0
        if 2 * leaving <= (before := max(leaving, self.departures.count_before(self.spec.job))):
            return None
        return (
            f"{leaving:,} of the input's {before:,} rows have left it, such as "
            f"{', '.join(self._plan.examples['left the input'])}. Pass --prune to erase their "
            "results, or --append to keep them in the output. If the input is not whole, mend it."
        )

    def _refusal_to_replace(self) -> str | None:
        counts, settings = self._unconsented, self.settings
        for table in self.tables.values():
            if refusal := table.refusal():
                return refusal
        where = output_of(self.spec.task)
        if count := counts[Reason.OTHER_INPUT]:
            ids = ", ".join(self._plan.examples[Reason.OTHER_INPUT.value])
            return (
                f"{where} has {counted(count, 'row')} of another input under ids that this input "
                f"gives other content, such as {ids}. Pass --overwrite to replace them, give the "
                "rows other ids, or choose another output."
            )
        if count := counts[Reason.RECIPE_CHANGED]:
            return (
                f"The results of {counted(count, 'record')} in {where} were made with "
                f"{self._other_recipe()}. "
                f"Pass --overwrite to replace them, {self._keep_or()}or choose another output."
            )
        if count := counts[Reason.CODE_CHANGED]:
            return (
                f"{self._what_has_changed()} since the results of {counted(count, 'record')} in "
                f"{where} were made. Pass --overwrite to replace them, or --keep to keep them."
            )
        strays = [path for table in self.tables.values() for path in table.strays]
        if strays and settings.adopt:
            return (
                f"{where} has {counted(len(strays), 'shard')} that {self.spec.task.name} cannot "
                f"read back, such as {strays[0]}. Such a file is damaged, or another program wrote "
                "it. Pass --overwrite to move it aside and compute its rows."
            )
        if (count := counts[Reason.UNKNOWN_FILE]) and (self._has_unadoptable or not settings.adopt):
            can_adopt = not settings.adopt and (not self.tables or self.spec.task.ungathers())
            adopt = "--adopt to take over those that fit, or " if can_adopt else ""
            return (
                f"{count:,} of these outputs already lie in {where}, and the ledger does not know "
                f"them. Pass {adopt}--overwrite to replace them."
            )
        return None


def _is_in_the_way(finding: Finding, root: Root) -> bool:
    """Whether a file lies at one of the record's paths. A folder with content there is refused."""
    for path in (root.output.root / path for path in output_paths(finding.outputs)):
        if path.is_dir() and any(path.iterdir()):
            raise InputError(
                f"{path} is a folder that batchmill did not make, so it will not replace it. "
                "Choose another output."
            )
    return any((root.output.root / path).is_file() for path in output_paths(finding.outputs))
