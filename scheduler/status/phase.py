"""A job's state, and in plain words why it is not moving."""

import shlex
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import Connection

from ...common.wording import duration
from ...db import Scope, links, progress, records, writes
from ...db.rows import FaultRow, JobRow, JobStatusRow, ScanRow, WorkerRow
from ...db.schema import JobState, State
from ..settings import MAX_OUTAGE_SECONDS
from .status import Phase, Status, is_live_scan

_NOTICEABLE_SECONDS = 5


class Diagnosis(NamedTuple):
    state: Phase
    why: str | None = None
    waits_for: int | None = None


@dataclass(frozen=True)
class Situation:
    db: Connection
    job: JobStatusRow
    scope: Scope
    has_work: bool
    scans: Sequence[ScanRow]
    listeners: Sequence[WorkerRow]
    faults: Sequence[FaultRow]
    before: Sequence[Status]
    chain: Sequence[JobRow]
    jobs_in_progress: Callable[[], Collection[int]]

    def diagnosis(self) -> Diagnosis:
        job = self.job
        if not (self.has_work or self.scans):
            return Diagnosis("finished")
        if job.state == JobState.HALTED:
            return Diagnosis("halted", job.halt_reason)
        if job.state == JobState.CANCELLED:
            return Diagnosis("cancelled", "It was cancelled. The same command again takes it up.")
        if job.state == JobState.PAUSED:
            return Diagnosis("paused", f"It is paused. Go on with `batchmill resume {job.id}`.")
        if not self.scans:
            return self._of_work()
        # The scan of a later step is for its workers to do, and lasts as long as the steps before.
        if any(scan.token == links.token_of(job.id) and not scan.error for scan in self.scans):
            return self._of_following()
        if any(map(is_live_scan, self.scans)):
            return Diagnosis("scanning", self._obstacle() if self.has_work else None)
        cause = self.scans[0].error or "Its process has ended."
        broken = f"The scan of the input was interrupted. {cause} The same command completes it."
        if self.before:  # A later step's errors name their own way out.
            broken = cause
        if self._is_idle():
            return Diagnosis("incomplete", broken)
        state, why, _ = self._of_work()
        return Diagnosis(state, f"{broken} {why}" if state == "waiting" else broken)

    def _of_work(self) -> Diagnosis:
        if self._is_unattended:
            advice = f"Give its command again, or `batchmill resume {self.job.id}`."
            return Diagnosis("stopped", f"No process is running it. {advice}")
        obstacle = self._obstacle()
        return Diagnosis("waiting" if obstacle else "running", obstacle)

    def _of_following(self) -> Diagnosis:
        if not self._is_idle():
            return self._of_work()
        awaited = [step for step in self.before if step.state != "finished"]
        lack = self._lack_of_workers()
        if not awaited:
            if self._is_unattended:
                return self._of_work()
            return Diagnosis("waiting" if lack else "running", lack)
        state: Phase = "waiting"
        if any(step.is_at_rest and step.state != "stopped" for step in awaited):
            state = "incomplete"
        elif self._is_unattended or all(step.is_at_rest for step in awaited):
            state = "stopped"
        return Diagnosis(state, lack if state == "waiting" else None, awaited[0].job)

    @property
    def _is_unattended(self) -> bool:
        return self.job.queue is None and not self.listeners

    def _is_idle(self) -> bool:
        """Whether it has nothing to do until its scan goes on."""
        db, job_id, scope = self.db, self.job.id, self.scope
        return not self.has_work or not (
            progress.has(db, job_id, State.PENDING, State.RUNNING, scope=scope)
            or (
                progress.has(db, job_id, State.WAITING, scope=scope)
                and records.any_backing_off(db, job_id)
            )
            or writes.due(db, job_id, scope, 1)
        )

    def _lack_of_workers(self) -> str | None:
        job, listeners = self.job, self.listeners
        if not listeners:
            return job.queue and (
                f'No worker of this ledger listens on the queue "{job.queue}". With the same '
                f"BATCHMILL_LEDGER, start one: {self._worker_command(job.queue)}"
            )
        if job.queue and not any(row.tasks is None or job.task in row.tasks for row in listeners):
            advice = f"Start one with it: {self._worker_command(job.queue)}"
            if not job.defined_in:
                advice = "Install it there, or put it in a file and name that in BATCHMILL_TASKS."
            return f'No worker on the queue "{job.queue}" has the task {job.task}. {advice}'
        if len(self.faults) == len(listeners):
            return f"No worker can do it. {self.faults[0].message}"
        return None

    def _obstacle(self) -> str | None:
        job = self.job
        if (lack := self._lack_of_workers()) or not self.listeners:
            return lack
        if job.down_since is not None:
            limit = duration(job.max_outage or MAX_OUTAGE_SECONDS)
            return (
                f"It waits for a service that does not answer ({job.wait_reason}), "
                f"and tries one call now and then, for up to {limit}."
            )
        if (job.not_before or 0) > job.clock:
            return f"It waits for a service that has asked for a pause ({job.wait_reason})."
        idle_seconds = job.clock - max(job.last_batch_at or 0, job.submitted_at)
        if not job.queue or idle_seconds < _NOTICEABLE_SECONDS or job.id in self.jobs_in_progress():
            return None
        if any(child["doing"] for row in self.listeners for child in row.children):
            return "Its workers are busy with other jobs, and take them in turns."
        if not progress.claimable(self.db, job.id, self.scope, 1):  # Its records are backing off.
            return None
        return "No call to work has reached its idle workers yet. If that lasts, check the broker."

    def _worker_command(self, queue: str) -> str:
        """A worker's command.

        It names every step's task, since a step reads the others' results.
        """
        tasks = ",".join(dict.fromkeys(step.defined_in for step in self.chain if step.defined_in))
        own = f"BATCHMILL_TASKS={shlex.quote(tasks)} " if tasks else ""
        return f"{own}celery -A batchmill.worker worker -Q {shlex.quote(queue)}"
