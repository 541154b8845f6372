"""Turning a task into a job: run it, enqueue it, or see what either would do."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, TypedDict

from sqlalchemy import Connection

from ..common.errors import InputError, ScanError, describe
from ..common.failpoints import Failpoint
from ..common.periodic import Periodic
from ..db import Ledger, Scope, jobs, links, sql_writes
from ..db.rows import JobRow
from ..db.scope import PREVIEW
from ..scheduler.chains.specs import StepSpecs, check_later_step, make_step_specs, plan_steps
from ..scheduler.chains.steps import Step
from ..scheduler.plan import Plan
from ..scheduler.recovery import recover
from ..scheduler.scan.scan import Scan
from ..scheduler.settings import Settings
from ..scheduler.sql_places import drop_older_snapshots
from ..scheduler.versions.history import NewVersion, StepNote, note_texts_read, notes_of
from ..tasks import Task
from ..tasks.contract.overriding import in_order
from ..tasks.registry import resolve_task
from ..tasks.watching.dependencies import allowing_for_caches
from .job import Job, LedgerLike, OnProgress, open_ledger
from .local import LocalWorker

TaskLike = Task | type[Task] | str
_TOP_UP_SECONDS = 1


class SettingsArguments(TypedDict, total=False):
    """The flags that every job takes; `batchmill run TASK --help` explains them."""

    start: int
    end: int | None
    limit: int | None
    query: str | None
    overwrite: bool
    adopt: bool
    prune: bool
    append: bool
    reuse: str | os.PathLike[str] | None
    store: str | os.PathLike[str] | None
    keep: bool
    allow_partial: bool
    max_failed: int | str | None
    batch_size: int | None
    timeout: float | None
    concurrency: int | None
    rate: float | None
    max_outage: float | None
    input_price: float | None
    output_price: float | None
    max_total_tokens: int | None
    max_cost: float | None


def plan(task: TaskLike, *, ledger: LedgerLike = None, **arguments: Any) -> Plan:
    """What would run, and why. Changes nothing, and neither loads nor downloads a model."""
    task, settings = task_and_settings(task, arguments)
    opened = open_ledger(ledger, create=False)
    with sparing_caches(task):
        specs = make_step_specs(opened, task, settings, lambda _: None, download=False)
        return plan_steps(opened, specs)


def run(
    task: TaskLike,
    *,
    ledger: LedgerLike = None,
    workers: int | None = None,
    helpers: int | None = None,
    debug: bool = False,
    on_progress: OnProgress | None = None,
    **arguments: Any,
) -> Job:
    """Do a job on this machine, and return when it is at rest. Failed records raise nothing.

    With `workers=0` the task runs in this process. With `debug` too, and an exception opens pdb.
    `helpers` is the number of processes that decode and encode for each worker child.
    """
    task, settings = task_and_settings(task, arguments)
    opened = open_ledger(ledger)
    with sparing_caches(task):
        specs = make_step_specs(opened, task, settings, lambda _: None, download=True)
        submission = _Submission(opened, specs, notes_of(opened, specs))
    job = _run(submission, workers, helpers, on_progress, debug=debug)
    note_texts_read(opened, specs)
    return job


def run_again(
    ledger: Ledger, specs: StepSpecs, notes: list[StepNote], on_progress: OnProgress | None
) -> Job:
    """Run the steps of a recorded version in this process."""
    return _run(_Submission(ledger, specs, notes), 0, 0, on_progress, debug=False)


def _run(
    submission: "_Submission",
    workers: int | None,
    helpers: int | None,
    on_progress: OnProgress | None,
    *,
    debug: bool,
) -> Job:
    job, settings = submission.job, submission.settings
    worker = LocalWorker(job.ledger, job.kinds, workers, helpers, debug=debug)
    # Which records a limit selects is known only once they are read.
    early = None if settings.limit else job.scope
    with job.worked_on_by(worker):
        with job.reporting(on_progress):
            submission.scan(lambda: early is not None and worker.work_on(early, is_scanning=True))
        job.finish_with(worker, on_progress)
    return job


def enqueue(
    task: TaskLike,
    *,
    ledger: LedgerLike = None,
    broker: str | None = None,
    queue: str | None = None,
    on_progress: OnProgress | None = None,
    **arguments: Any,
) -> Job:
    """Record a job and call Celery workers to it. They start while its input is being read."""
    from ..scheduler.broker import Broker

    task, settings = task_and_settings(task, arguments)
    with contextlib.closing(Broker(broker)) as redis, sparing_caches(task):
        redis.check()
        opened = open_ledger(ledger)
        specs = make_step_specs(
            opened, task, settings, lambda t: queue or t.queue_for(vars(t)), download=True
        )
        submission = _Submission(opened, specs, notes_of(opened, specs))
        job = submission.job
        job.count_anew()

        def top_up() -> None:
            redis.announce(job.ledger, submission.rows)

        with Periodic(_TOP_UP_SECONDS, top_up), job.reporting(on_progress):
            submission.scan(lambda: None)
        with contextlib.suppress(InputError):  # Workers top up too, once the broker is back.
            top_up()
    return job


def sparing_caches(last: Task) -> contextlib.AbstractContextManager[None]:
    return allowing_for_caches({type(task) for task in in_order(last)})


def task_and_settings(task: TaskLike, arguments: dict[str, Any]) -> tuple[Task, Settings]:
    """A task that is named, or is still a class, takes its options from among the arguments."""
    named = resolve_task(task) if isinstance(task, str) else task
    if isinstance(named, Task):
        return named, Settings(**arguments)
    is_setting = Settings.model_fields.keys() - named.model_fields.keys()
    options = {name: value for name, value in arguments.items() if name not in is_setting}
    return named(**options), Settings(**{n: arguments[n] for n in arguments.keys() & is_setting})


class _Submission:
    """All steps are checked, and then recorded at once. Their workers scan for the later ones."""

    def __init__(self, opened: Ledger, specs: StepSpecs, notes: list[StepNote]) -> None:
        self._specs = specs
        self.settings = settings = [*specs.values()][-1].settings
        recover(opened)
        for step, spec in self._specs.items():
            check_later_step(opened, step, spec)
        self._scans = {s: Scan(opened, spec) for s, spec in self._specs.items() if not s.before}
        self._versions = {step: NewVersion(opened, notes, step.output) for step in specs}
        for version in self._versions.values():
            version.note_displaced_rows()
        self.rows = opened.write(self._record)
        self.job = job = Job(opened, self.rows[-1])
        for spec in specs.values():
            drop_older_snapshots(spec.task)
        Failpoint.AFTER_JOB_RECORDED.reach()
        job.kinds = {r.id: type(s.task) for r, s in zip(self.rows, self._specs, strict=True)}
        job.scope = (
            PREVIEW if settings.limit and self.is_chain else Scope(settings.start, settings.end)
        )
        if not (settings.selects_all or self.is_chain):
            job.own_scan = next(iter(self._scans.values())).token

    @property
    def is_chain(self) -> bool:
        return len(self._specs) > 1

    def _record(self, db: Connection) -> list[JobRow]:
        rows: dict[Step, JobRow] = {}
        for step, spec in self._specs.items():
            spec.chosen.record(db)
            rows[step] = row = jobs.submit(db, spec.fields, step.number)
            self._versions[step].record_run(db, row.id)
            if table := spec.sql_table:
                sql_writes.set_folder(db, table.label, str(table), step.output)
            sql_writes.register(db, row.id, row.output, may_adopt=spec.settings.adopt)
            if step.before:
                before = [rows[each].id for each in step.needs]
                links.link(db, row.id, before, spec.settings.model_dump(exclude_defaults=True))
            else:
                self._scans[step].begin(db, row)
        return [jobs.get(db, row.id) or row for row in rows.values()]

    def scan(self, on_work: Callable[[], object]) -> None:
        job = self.job
        try:
            for scan in self._scans.values():
                scope = scan.run(on_work)
                job.scope = job.scope if self.is_chain else scope
                job.pruned += scan.pruned
        except (InputError, OSError) as error:
            raise ScanError(
                f"{describe(error)} Job {job.id} keeps its finished work; the same command goes on."
            ) from error
