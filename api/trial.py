"""Trying a task on a sample. Its results go into the output's store, and the output stays."""

import contextlib
import dataclasses
import functools
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..common.errors import InputError
from ..common.wording import counted, duration
from ..db import Ledger, jobs, progress, usage, writes
from ..db.rows import HistoryRow
from ..db.schema import State
from ..outputs.known import output_at
from ..scheduler.chains.specs import StepSpecs, make_step_specs
from ..scheduler.chains.steps import Step
from ..scheduler.job_spec import JobSpec
from ..scheduler.scan.entries import entry_of, read_files
from ..scheduler.scan.reading import InputReader
from ..scheduler.scan.scan import Scan
from ..scheduler.settings import Settings
from ..scheduler.status.usage import Usage, usage_of
from ..scheduler.versions.changes import are_equal
from ..scheduler.versions.compare import reads_the_same
from ..scheduler.versions.history import NewVersion, note_texts_read, notes_of, versions_of
from ..scheduler.versions.keeping import keep_results
from ..scheduler.versions.listing import VersionRecord, VersionRecords
from ..scheduler.versions.results import RecipeResults, Row, StoredResult
from ..scheduler.versions.sample import Sample, draw
from ..scheduler.versions.sample_rows import Passing, SampleInput, joined, records_for
from ..scheduler.versions.standing import PUBLISHED, standings
from ..storage.paths import to_path
from ..tasks import Record, Source
from .display import Displayed
from .job import Job, LedgerLike, OnProgress, open_ledger
from .local import LocalWorker
from .submit import TaskLike, sparing_caches, task_and_settings

_UNREACHED = "it was not reached."
_STAGES = ("decode", "prepare", "process", "encode")
_OF_A_TRIAL = {"query", "store", "batch_size", "timeout", "concurrency", "rate", "max_outage"}
_OF_A_TRIAL |= {"input_price", "output_price", "max_total_tokens", "max_cost"}


@dataclasses.dataclass
class TriedStep:
    task: str
    output: str
    version: int
    rows: list[Row]
    computed: int
    compared: int
    """How many of the rows have a published result of another version."""
    total: int
    """The rows of a full run. After a step that drops or splits, an estimate."""
    seconds: float | None
    """For a full run by one worker child, from what was computed just now."""
    bytes: int | None
    """Of a full run's results."""
    usage: Usage | None = None
    """Of what was computed just now."""
    projected_usage: Usage | None = None
    """Of all rows, at that rate."""

    def summary(self) -> str:
        from rich.filesize import decimal

        differing = sum(row.published is not None for row in self.rows)
        costs = [duration(self.seconds)] * bool(self.seconds)
        costs += [decimal(self.bytes)] if self.bytes else []
        return (
            f"{self.task}, version {self.version}: {counted(len(self.rows), 'row')} tried, "
            f"{self.computed:,} computed."
            + f" {differing:,} of {self.compared:,} differ from the output." * bool(self.compared)
            + f" All {self.total:,} would take about {' and '.join(costs)}." * bool(costs)
            + f" Used {self.usage}." * bool(self.usage)
            + f" For all rows, expect {self.projected_usage}." * bool(self.projected_usage)
        )


@dataclasses.dataclass
class Trial(Displayed):
    steps: list[TriedStep]
    """Earlier ones first."""

    @property
    def rows(self) -> list[Row]:
        return self.steps[-1].rows

    @property
    def computed(self) -> int:
        return sum(step.computed for step in self.steps)

    @property
    def failed(self) -> int:
        return sum(row.state == "failed" for step in self.steps for row in step.rows)


def try_sample(
    task: TaskLike,
    *,
    n: int = 10,
    sample_seed: int = 0,
    ids: Iterable[object] = (),
    ledger: LedgerLike = None,
    workers: int | None = None,
    debug: bool = False,
    on_progress: OnProgress | None = None,
    **arguments: Any,
) -> Trial:
    """Compute `n` rows from all over the input, or those with these `ids`. A run reuses them."""
    if n < 1 or sample_seed < 0:
        raise InputError("Give an -n above 0, and a --sample-seed of 0 or more.")
    task, given = task_and_settings(task, arguments)
    opened, settings = open_ledger(ledger), Settings(**given.model_dump(include=_OF_A_TRIAL))
    named = [ids] if isinstance(ids, str) else list(map(str, ids))
    with sparing_caches(task):
        specs = make_step_specs(opened, task, settings, lambda _: None, download=True)
    trying = _Trying(opened, specs, _Workers(1 if workers is None else workers, debug, on_progress))
    if [*specs][-1].compares:
        raise InputError(
            "dedupe compares all rows, so a sample tells nothing. Run it, and look at `batchmill "
            "show OUTPUT --dropped`. Another --threshold computes no signature again."
        )
    against = {each for step in specs for each in step.against}
    trial = Trial([trying.take(s, n, sample_seed, named) for s in specs if s not in against])
    note_texts_read(opened, specs)
    return trial


class _Workers(NamedTuple):
    children: int
    debug: bool
    on_progress: OnProgress | None


class _Trying:
    """Takes a sample through the steps of a chain, one after another."""

    def __init__(self, ledger: Ledger, specs: StepSpecs, workers: _Workers) -> None:
        self._ledger, self._specs, self._workers = ledger, specs, workers
        self._notes = notes_of(ledger, specs)
        self._opened: list[RecipeResults] = []
        """They stay open, since later steps may read their files."""
        self._samples: dict[Step, tuple[Sample, SampleInput]] = {}
        self._passing: dict[Step, list[Passing]] = {}
        self._changed: set[Step] = set()
        """The steps whose outputs a run would change."""

    def take(self, step: Step, size: int, seed: int, ids: Sequence[str]) -> TriedStep:
        spec = self._specs[step]
        if step.streams:
            coming, source = self._coming_to(step), step.source
            self._give_schema(spec, source)
            records = records_for(step, self._samples[step.first][1], coming)
        else:
            sample = self._draw(step, size, seed, ids)
            coming, source = list(map(Passing, range(len(sample.rows)))), sample.rows[0].source
            records = [row.record for row in sample.rows]
        version = NewVersion(self._ledger, self._notes, step.output)
        self._ledger.write(spec.chosen.record)
        listed = [_listed(record, source) for record in records]
        found = self._results(step, version).find(listed)
        lacking = [
            r for r, row, has in zip(records, listed, found, strict=True) if not (has or row.error)
        ]
        ended, pace, used = self._compute(spec, source, lacking) if lacking else ({}, None, None)
        listed = [ended.get(row.key, row) for row in listed]
        results = self._results(step, version)
        found = results.find(listed)
        listed = [
            row._replace(result=result.notes) if result else row
            for row, result in zip(listed, found, strict=True)
        ]
        done = [(row, result) for row, result in zip(listed, found, strict=True) if result]
        recorded = version.record_trial([row for row, _ in done])
        self._passing[step] = [
            passing
            for before, row, result in zip(coming, listed, found, strict=True)
            for passing in (before.after(step, row.key, result.made) if result else ())
        ]
        rows, compared = self._beside_published(step, recorded, results, listed, found)
        sample = self._samples[step.first][0]
        total = round(sample.total * len(records) / len(sample.rows))
        reached = sum(not (row.error or "").startswith(_UNREACHED) for row in ended.values())
        return TriedStep(
            *(step.task.name, step.output, recorded.number, rows, len(lacking), compared, total),
            seconds=pace and pace * total,
            bytes=total * sum(result.size for _, result in done) // len(done) if done else None,
            usage=used,
            projected_usage=used and used.scaled(total / max(reached, 1)),
        )

    def _results(self, step: Step, version: NewVersion) -> RecipeResults:
        results = RecipeResults(self._ledger, self._specs[step].fields, step.task, version.reads)
        self._opened.append(results)
        return results

    def _draw(self, step: Step, size: int, seed: int, ids: Sequence[str]) -> Sample:
        if awaited := next((each for each in step.before if each in self._changed), None):
            raise InputError(
                f"{step.task.name} reads the whole output of {awaited.task.name}, which a sample "
                f"does not make. Try {awaited.task.name}, run it, and then try {step.task.name}."
            )
        spec = self._specs[step]
        for source in InputReader.of(spec).sources.values():
            self._give_schema(spec, source)
        if self._samples and not step.before:  # Branches are joined by id.
            ids = [row.record.key for row in next(iter(self._samples.values()))[0].rows]
        sample = draw(self._ledger, spec, size, seed, ids)
        if not self._samples and (missing := {*ids} - {row.record.key for row in sample.rows}):
            raise InputError(f'The input has no row with the id "{min(missing)}". Check --ids.')
        if not sample.rows:
            raise InputError(f"The input of {step.task.name} has no rows to try.")
        self._samples[step] = sample, SampleInput(step, sample)
        return sample

    def _give_schema(self, spec: JobSpec, source: Source) -> None:
        """A task needs the schema of its shards to list its records."""
        if source.schema:
            known = self._ledger.read(output_at, to_path(spec.fields["output"]))
            tables = {table.name: table.schema for table in (known.tables if known else ())}
            source.schema(tables.get(source.gathered_into or ""))

    def _coming_to(self, step: Step) -> list[Passing]:
        own = self._samples[step.first][0].rows
        places = {row.record.key: place for place, row in enumerate(own)}

        def from_branch(branch: Step) -> list[Passing]:
            keys = [row.record.key for row in self._samples[branch.first][0].rows]
            rows = (row for row in self._passing[branch] if keys[row.origin] in places)
            return sorted(
                (r._replace(origin=places[keys[r.origin]]) for r in rows), key=lambda r: r.origin
            )

        return functools.reduce(joined, map(from_branch, step.before))

    def _compute(
        self, spec: JobSpec, source: Source, records: Sequence[Record]
    ) -> tuple[dict[str, VersionRecord], float | None, Usage | None]:
        """As a job of a scratch ledger, which gives it the isolation and the retries of any job."""
        with tempfile.TemporaryDirectory(prefix="batchmill-") as name:
            folder, count = Path(name), self._workers.children
            settings = spec.settings.model_copy(update={"store": folder / "store"})
            own = dataclasses.replace(spec, settings=settings, job=None, siblings=())
            unread = dict.fromkeys(["file", "table", "read_many"])
            sample = dataclasses.replace(
                source, read=lambda: records, output=folder / "out", **unread
            )
            with contextlib.closing(Ledger(folder / "ledger.sqlite")) as scratch:
                scan = Scan(scratch, own, InputReader(settings, [sample]))
                scratch.write(spec.chosen.record)
                job = Job(scratch, row := scratch.write(jobs.submit, spec.fields))
                key = (row.command, row.recipe)
                sharing = self._ledger.read(usage.by_job, row.budget["jobs"] if row.budget else [])
                earlier = {each.id: each for own in sharing.values() for each in own}
                scratch.write(usage.copy, earlier.values())  # They count against the budget.
                scratch.write(scan.begin, row)
                scan.run()
                scratch.write(writes.drop_all, job.id)
                worker = LocalWorker(
                    scratch, {job.id: type(spec.task)}, count, 0, debug=self._workers.debug
                )
                try:
                    with job.worked_on_by(worker):
                        job.finish_with(worker, self._workers.on_progress)
                finally:
                    new = [m for m in scratch.read(usage.by_job, [key])[key] if m.id not in earlier]
                    self._ledger.write(usage.copy, new)
                    keep_results(self._ledger, spec, source, scratch, job.id)
                ended = {
                    r.key: r
                    for r in VersionRecords.of_job(
                        scratch, job.id, [State.DONE, State.FAILED]
                    ).all()
                }
                why = f"{_UNREACHED} {job.outcome.why}"
                unreached = (
                    _listed(r, source)._replace(error=why) for r in records if r.key not in ended
                )
                pace = _seconds_per_record(scratch, job.id)
                return ended | {e.key: e for e in unreached}, pace, usage_of(new, row.prices)

    def _beside_published(
        self,
        step: Step,
        tried: HistoryRow,
        results: RecipeResults,
        listed: Sequence[VersionRecord],
        found: Sequence[StoredResult | None],
    ) -> tuple[list[Row], int]:
        rows, known = list(map(results.row, listed, found)), versions_of(self._ledger, tried.output)
        states = standings(self._ledger, known)
        others = [known[v.number - 1] for v in states if v.state.endswith(PUBLISHED)]
        if states[tried.number - 1].state != PUBLISHED:
            self._changed.add(step)
        if not (others := [each for each in others if each.number != tried.number]):
            return rows, 0
        listing, theirs = (
            VersionRecords.of(self._ledger, others[0]),
            RecipeResults.of(self._ledger, others[0]),
        )
        same = listing.take(listing.places_of([row.key for row in listed]))
        if reads_the_same(others[0], tried):  # An edited row's old result says nothing.
            digests = {row.key: row.digest for row in listed}
            same = [row for row in same if row.digest == digests[row.key]]
        pairs = zip(same, theirs.find(same), strict=True)
        published = {row.key: theirs.row(row, result).cells() for row, result in pairs if result}
        differing = {r.id for r in rows if not are_equal(published.get(r.id, r.cells()), r.cells())}
        rows = [r._replace(published=published[r.id]) if r.id in differing else r for r in rows]
        return rows, len(published)


def _seconds_per_record(ledger: Ledger, job_id: int) -> float | None:
    """Only the task's own work counts. For a few rows, starting up would dwarf it."""
    batches = [each for each in ledger.read(progress.history, job_id) if each.done]
    seconds = sum((each.seconds or {}).get(stage, 0) for each in batches for stage in _STAGES)
    return seconds / sum(each.done for each in batches) if batches else None


def _listed(record: Record, source: Source) -> VersionRecord:
    entry = entry_of(record, 0, source)
    if entry.paths and not entry.problem:
        read_files(entry, None, source)
    return VersionRecord.of(entry)
