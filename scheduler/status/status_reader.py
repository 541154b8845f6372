"""Reading the status of jobs and of chains from the ledger."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence

from sqlalchemy import Connection

from ...common.errors import InputError
from ...common.max_failed import is_within
from ...db import Ledger, Scope, attempts, links, progress, usage, writes
from ...db import status as status_rows
from ...db.progress import Counts
from ...db.rows import JobRow, JobStatusRow
from ...db.schema import OPEN, Trouble
from ...db.scope import WHOLE, selection_of
from .model_use import ModelUse, model_use
from .phase import Situation
from .status import Status, describe_worker, live_workers, own_queue
from .usage import total_of, usage_of

_TROUBLES_SHOWN = 20
_FAULTS_SHOWN = 10
Chain = Mapping[int, Sequence[int]]
"""Jobs, earlier steps first, each with the jobs that it reads."""


def status_of(
    db: Connection,
    job_id: int,
    scope: Scope = WHOLE,
    own_scan: str | None = None,
    own_workers: Collection[str] = (),
) -> Status:
    """With `own_scan`, the scans of other invocations, which select other records, are ignored."""
    chain = links.chain_of(db, job_id)
    return _Reader(db, chain, own_scan, own_workers).of_chain(chain, scope)


def statuses_of(db: Connection, some: Sequence[JobRow], *, with_rates: bool = True) -> list[Status]:
    """Without rates, this takes no query for a job that is at rest or merely waits."""
    chains = [{j.id: ()} if j.follow is None else links.chain_of(db, j.id) for j in some]
    reader = _Reader(db, {id_ for chain in chains for id_ in chain}, with_rates=with_rates)
    return [reader.of_chain(chain, WHOLE) for chain in chains if reader.knows(chain)]


def is_at_work(ledger: Ledger, job: JobRow) -> bool:
    """Whether a job is writing, or will be as soon as a worker comes."""
    return not ledger.read(status_of, job.id).own.is_at_rest


class _Reader:
    def __init__(
        self,
        db: Connection,
        job_ids: Collection[int],
        own_scan: str | None = None,
        own_workers: Collection[str] = (),
        *,
        with_rates: bool = True,
    ) -> None:
        self._db, self._own_scan, self._with_rates = db, own_scan, with_rates
        # Read scans before records. A scan adds records before it seals, so the other order could
        # see neither, and take the job for finished.
        self._scans = status_rows.scans_by_job(db, job_ids)
        self._workers = live_workers(db, own_workers)
        self._jobs = {job.id: job for job in status_rows.jobs_with_status(db, job_ids)}
        self._faults = status_rows.faults_by_job(db, job_ids)
        self._meters = usage.by_job(db, [(j.command, j.recipe) for j in self._jobs.values()])
        self._in_progress = functools.cache(lambda: {a.job_id for a in attempts.unclosed(db)})

    def knows(self, job_ids: Collection[int]) -> bool:
        return all(job_id in self._jobs for job_id in job_ids)

    def of_chain(self, chain: Chain, scope: Scope) -> Status:
        """Under a selection, each step of a chain has that of its own last scan."""
        if not self.knows(chain):
            raise InputError(
                f"The ledger has no job {[*chain][-1]}. `batchmill status` lists its jobs."
            )
        rows = [self._jobs[job_id] for job_id in chain]
        if len(rows) == 1:
            return self._of_job(rows[0], scope, [], rows)
        steps: dict[int, Status] = {}
        for job_id, before in chain.items():
            own_scope = WHOLE if scope.is_whole else selection_of(self._db, job_id)
            status = self._of_job(
                self._jobs[job_id], own_scope, [steps[id_] for id_ in before], rows
            )
            seconds = progress.seconds_per_record(self._db, job_id) if self._with_rates else None
            steps[job_id] = dataclasses.replace(
                status, after=list(before), seconds_per_record=seconds
            )
        return _as_one(_with_slowest(list(steps.values())))

    def _of_job(
        self, job: JobStatusRow, scope: Scope, before: Sequence[Status], chain: Sequence[JobRow]
    ) -> Status:
        db, has_work = self._db, job.has_work
        counts = Counts(job.total, job.done, job.failed, job.differs)
        if not scope.is_whole:
            has_open = progress.has(db, job.id, *OPEN, scope=scope)
            has_work = has_open or progress.owes_output(db, job.id, scope)
            # Read again, so that the job is no older than `has_work`.
            (job,) = status_rows.jobs_with_status(db, [job.id])
            counts = progress.counts(db, job.id, scope)
        scans = [scan for scan in self._scans[job.id] if self._own_scan in (None, scan.token)]
        listeners = [w for w in self._workers if {job.queue, own_queue(job.id)} & {*w.queues}]
        faults = self._faults[job.id] if has_work or (before and scans) else []
        if listeners:
            faults = [f for f in faults if any(f.worker_id == worker.id for worker in listeners)]
        state, why, waits_for = Situation(
            db, job, scope, has_work, scans, listeners, faults, before, chain, self._in_progress
        ).diagnosis()

        troubled = writes.in_trouble(db, job.id) if state == "finished" and job.has_trouble else []
        troubled = [row for row in troubled if row.trouble != Trouble.THINNED]
        notes = (f"{row.path}: {row.message.splitlines()[0]}" for row in troubled[:_TROUBLES_SHOWN])
        # A selection is expected to leave a table unfinished.
        kinds = {row.trouble for row in troubled} - {Trouble.DISPLACED}
        lacks_output = Trouble.FAILED in kinds or bool(kinds and scope.is_whole)
        differs = counts.differs + sum(row.trouble == Trouble.PARTIAL for row in troubled)
        if state == "finished":
            has_failed = not is_within(job.max_failed, counts.failed, counts.total)
            exit_code = int(bool(has_failed or differs or lacks_output))
        else:
            never_started = state == "halted" and not (job.alarms or counts.done)
            exit_code = 2 if never_started else 1
        rate, use = 0.0, ModelUse()
        if self._with_rates and job.last_batch_at:
            rate = progress.rate(db, job.id) if state in ("running", "scanning") else 0.0
            use = model_use(progress.latest_seconds(db, job.id, since=job.submitted_at))
        left = counts.total - counts.done - counts.failed
        return Status(
            job=job.id,
            task=job.task,
            state=state,
            total=counts.total,
            done=counts.done,
            failed=counts.failed,
            differs=differs,
            computed=job.computed,
            rate=rate,
            seconds_left=left / rate if rate and state == "running" else None,
            why=why or " ".join(notes) or None,
            faults=[f"{row.name}: {row.message}" for row in faults[:_FAULTS_SHOWN]],
            workers=[describe_worker(row) for row in listeners],
            exit_code=exit_code,
            model_busy=use.busy,
            bottleneck=use.bottleneck,
            advice=use.advice,
            inputs=job.inputs or (),
            output=job.sql_table or job.output,
            waits_for=waits_for,
            usage=usage_of(self._meters[job.command, job.recipe], job.prices),
        )


def _with_slowest(steps: list[Status]) -> list[Status]:
    """Mark the slowest step. An unfinished one is expected to get as many records as its input."""
    sizes: dict[int, int] = {}
    for step in steps:
        coming = [] if step.state == "finished" else [sizes[job_id] for job_id in step.after]
        sizes[step.job] = max([step.total, *coming])
    seconds = [(step.seconds_per_record or 0) * sizes[step.job] for step in steps]
    slowest = seconds.index(max(seconds)) if any(seconds) else None
    return [dataclasses.replace(s, is_slowest=n == slowest) for n, s in enumerate(steps)]


def _as_one(steps: list[Status]) -> Status:
    """The status of a whole chain.

    Its state is that of a step at work, or else of one that waits, or else of the first that has
    stopped.
    """
    unfinished = [step for step in steps if step.state != "finished"]
    at_work = [step for step in unfinished if step.state in ("scanning", "running")]
    waiting = [step for step in unfinished if not step.is_at_rest]
    causes: dict[str, Status] = {}
    for step in steps:
        if step.why:
            causes.setdefault(step.why, step)
    # A paused or cancelled last step decides, since earlier steps may go on for another chain.
    held = [step for step in steps[-1:] if step.state in ("paused", "cancelled")]
    return dataclasses.replace(
        steps[-1],
        state=(held or at_work or waiting or unfinished or steps)[0].state,
        why=" ".join(f"Job {step.job} ({step.task}): {why}" for why, step in causes.items())
        or None,
        faults=list(dict.fromkeys(fault for step in steps for fault in step.faults)),
        workers=list({worker.name: worker for step in steps for worker in step.workers}.values()),
        seconds_left=max((step.seconds_left for step in steps if step.seconds_left), default=None),
        exit_code=max(step.exit_code for step in steps),
        steps=steps,
        usage=total_of(step.usage for step in steps),
    )
