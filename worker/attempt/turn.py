"""A turn: a child works on one job for a while. `run` and Celery both call `Turns.take`."""

import logging
import os
import threading
import time
from dataclasses import dataclass

from sqlalchemy import Connection

from ...common.errors import BatchmillError, JobError, RetryLater, describe
from ...db import LedgerFull, Scope, jobs, workers
from ...db.rows import JobRow
from ...scheduler.recovery import end_back_off
from ...tasks.watching import remembered
from ..blame import GpuFault
from ..outcomes import Refused, Rejected
from ..refusals import Refusal
from .attempt import attempt
from .claims import EXIT_BROKEN
from .job_context import Child, JobContext
from .overlap import Overlap, Slot

_log = logging.getLogger("batchmill")

_TURN_SECONDS = 10
# A turn outlasts the loading of its model this many times, so that jobs do not thrash.
_TURN_PER_LOAD = 10
# The pipeline runs dry between turns, so one that keeps no other job waiting is this much longer.
_TURNS_WHEN_ALONE = 6
_TURNS_OF_CALLS_WHEN_ALONE = 360  # Such a turn ends only with its slowest call.
_MAX_JOBS = 64


@dataclass
class TurnTally:
    records: int = 0
    failed: int = 0
    fault: str | None = None


class Turns:
    def __init__(self, child: Child) -> None:
        self._child = child
        self._jobs: dict[tuple[int, float], JobContext] = {}

    def take(self, job: JobRow, scope: Scope) -> TurnTally:
        child, tally = self._child, TurnTally()
        ledger, worker_id = child.ledger, child.claimant.worker_id
        fault = ledger.read(workers.fault_of, job.id, worker_id)
        if fault and workers.is_recent(fault):
            return TurnTally(fault=fault.message)
        child.heartbeat.update(job=job.id)
        try:
            _Turn(self._context(job, scope), tally, had_fault=bool(fault)).run()
        except JobError as error:
            _log.error("Job %d halts: %s", job.id, error)
            ledger.write(jobs.halt, job.id, describe(error))
        except LedgerFull:
            raise
        except Exception as error:
            tally.fault = describe(error)
            expected = isinstance(error, BatchmillError | OSError)
            _log.error("Cannot work on job %d: %s", job.id, tally.fault, exc_info=not expected)
            ledger.write(workers.report_fault, job.id, worker_id, tally.fault)
            if isinstance(error, GpuFault) and not child.in_process:
                child.heartbeat.update(job=None)
                os._exit(EXIT_BROKEN)  # Only a new process can use the GPU once it is back.
        finally:
            child.heartbeat.update(job=None)
        return tally

    def close(self) -> None:
        self._child.helpers.close()

    def _context(self, job: JobRow, scope: Scope) -> JobContext:
        key = (job.id, job.submitted_at)
        if key not in self._jobs:
            if remembered.drop_outdated() and not self._child.in_process:
                _log.info("A file that this child has read has changed, so another takes its place")
                self._child.heartbeat.update(job=None)
                os._exit(EXIT_BROKEN)
            if len(self._jobs) >= _MAX_JOBS:
                self._jobs.clear()
            self._jobs[key] = JobContext(self._child, job, self._child.kind_of(job), scope)
        return self._jobs[key]


class _Turn:
    def __init__(self, job: JobContext, tally: TurnTally, *, had_fault: bool) -> None:
        self._job, self._tally, self._had_fault = job, tally, had_fault
        self._started = time.monotonic()
        self._counting = threading.Lock()

    def run(self) -> None:
        job = self._job
        job.begin_turn()
        try:
            with job.reads.watching(), job.meter.running():
                while Overlap(job, self._attempt, self._has_time).run() and self._has_time():
                    end_back_off(job.ledger, job.id)
        except RetryLater as later:
            refusal = Refusal(later.reason, seconds=later.seconds, is_declared=True)
            job.service.wait_out(Refused(refusal, later.reason))

    def _attempt(self, slot: Slot) -> None:
        job = self._job
        if batch := attempt(job, slot):
            with self._counting:
                self._tally.records += batch.size + batch.saved_early or len(batch.claim.writes)
                self._tally.failed += sum(type(item.outcome) is Rejected for item in batch.items)
                had_fault, self._had_fault = self._had_fault, False
            if had_fault:
                job.ledger.write(workers.clear_fault, job.id, job.child.claimant.worker_id)

    def _has_time(self) -> bool:
        job = self._job
        if job.row.batch_size == 1 or job.child.heartbeat.must_stop():
            return False
        length = max(_TURN_SECONDS, _TURN_PER_LOAD * job.load_seconds)
        turns = (time.monotonic() - self._started) / length
        most = _TURNS_WHEN_ALONE if job.concurrency == 1 else _TURNS_OF_CALLS_WHEN_ALONE
        # In the user's own process, progress is reported between turns.
        most = 1 if job.child.in_process else most
        return turns < 1 or (turns < most and job.ledger.read(self._is_only_job))

    def _is_only_job(self, db: Connection) -> bool:
        """Whether nothing else wants this child, and its job was not submitted anew."""
        job = self._job
        if any(other.id != job.id for other in jobs.on_queues(db, job.child.queues)):
            return False
        latest = jobs.get(db, job.id)
        return latest is not None and latest.submitted_at == job.row.submitted_at
