"""A handle on a job in a ledger."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..common.errors import BatchmillError, InputError
from ..common.periodic import Periodic
from ..db import Ledger, Scope, links, writes
from ..db import jobs as job_rows
from ..db import status as status_rows
from ..db.rows import JobRow
from ..outputs.damage import Audit
from ..outputs.manifest import ManifestRow, manifest
from ..outputs.verify import verify
from ..scheduler import controls
from ..scheduler.chains.steps import recorded_steps
from ..scheduler.chains.trace import Stop, trace
from ..scheduler.recompute import recompute
from ..scheduler.status import results
from ..scheduler.status.status import Status
from ..scheduler.status.status_reader import status_of
from ..scheduler.task_spec import TaskSpec
from ..tasks import Task
from .local import LocalWorker, task_of
from .tables import arrow_table

LedgerLike = str | os.PathLike[str] | Ledger | None
OnProgress = Callable[[Status], object]

_POLL_SECONDS = (0.02, 0.25)
_MOST_REST_SECONDS = 2


def open_ledger(ledger: LedgerLike, *, create: bool = True) -> Ledger:
    return ledger if isinstance(ledger, Ledger) else Ledger(ledger, create=create)


class Job:
    """Its counts cover the selection with which it was run or enqueued."""

    def __init__(self, ledger: Ledger, row: JobRow) -> None:
        self.id: int = row.id
        self.ledger = ledger
        self.scope = Scope()
        self.kinds: dict[int, type[Task]] = {}
        """The classes of its task and of the steps before, if this process submitted them."""
        self.pruned = 0
        """The files and rows that `prune` removed in this invocation."""
        self.own_scan: str | None = None
        self.own_workers: Sequence[str] = ()
        self._outcome: Status | None = None
        self._computed_before = {step.id: step.computed for step in self._rows(row)}
        self._counts_anew = False
        self.count_computed: Callable[[Status], int] = lambda status: status.computed

    def __repr__(self) -> str:
        status = self.status()
        counts = f"{status.done:,} of {status.total:,} done, {status.failed:,} failed"
        return f"<Job {self.id} {status.task}: {status.state}, {counts}>"

    @property
    def kind(self) -> type[Task] | None:
        return self.kinds.get(self.id)

    def row(self) -> JobRow:
        return _find(self.ledger, self.id)

    def _rows(self, own: JobRow) -> list[JobRow]:
        """The rows of the steps before it, and then its own."""
        earlier = [] if own.follow is None else [*self.ledger.read(links.chain_of, self.id)][:-1]
        return [*(_find(self.ledger, id_) for id_ in earlier), own]

    def steps(self) -> list["Job"]:
        """A handle on each job of its chain, earlier ones first. Its own is the last."""
        earlier = [Job(self.ledger, row) for row in self._rows(self.row())[:-1]]
        for step in earlier:
            step.kinds = self.kinds
        return [*earlier, self]

    def _kind_of(self, row: JobRow) -> type[Task]:
        return self.kinds.get(row.id) or task_of(row)

    def status(self) -> Status:
        status = self.ledger.read(status_of, self.id, self.scope, self.own_scan, self.own_workers)
        if not status.steps:
            return dataclasses.replace(status, computed=self.count_computed(status))
        before = self._computed_before if self._counts_anew else {}
        steps = [
            dataclasses.replace(step, computed=step.computed - before.get(step.job, 0))
            for step in status.steps
        ]
        return dataclasses.replace(status, steps=steps, computed=sum(s.computed for s in steps))

    @property
    def outcome(self) -> Status:
        """How the last `run`, `wait` or `resume` of this handle ended; until then, the status.

        `status()` may differ a moment later, since other invocations can work on the same job.
        """
        return self._outcome or self.status()

    def wait(self, timeout: float | None = None, on_progress: OnProgress | None = None) -> Status:
        """Follow the job until it is at rest. Raises TimeoutError after `timeout` seconds."""
        started, self._outcome = time.monotonic(), None
        while True:
            asked = time.monotonic()
            status = self.status()
            cost = time.monotonic() - asked
            if on_progress:
                on_progress(status)
            if status.is_at_rest:
                self._outcome = status
                if status.steps and status.state == "finished":
                    self.pruned = sum(row.pruned for row in self._rows(self.row()))
                return status
            if timeout is not None and asked - started > timeout:
                raise TimeoutError(f"Job {self.id} is still {status.state}. {status.why or ''}")
            shortest, longest = _POLL_SECONDS
            near_the_end = (status.seconds_left or 0) < 1 and status.state == "running"
            # A busy ledger is asked less often. But a process that was suspended only seems slow.
            rest = min(25 * cost, _MOST_REST_SECONDS)
            time.sleep(max(shortest if near_the_end else longest, rest))

    def count_anew(self) -> None:
        """Have `computed` count only what was done after this handle was made."""
        self.count_computed = lambda status: status.computed - self._computed_before[self.id]
        self._counts_anew = True

    def store_bytes(self) -> int:
        """The size of the store of its output."""
        return self.ledger.read(status_rows.store_bytes, [self.id])[self.id]

    def failures(self) -> Iterator[results.Failure]:
        return results.failures_of(self.ledger, self.id)

    def results(self) -> results.Results:
        return results.results_of(self.ledger, self.id)

    def to_arrow(self, *, partial: bool = False) -> Any:
        """Its table or its shards as a pyarrow.Table; for files, their ids and paths.

        Unless `partial`, a job with records that are failed or unfinished raises InputError.
        """
        if not partial and (status := self.status()).exit_code:
            failure = next(self.failures(), None)
            cause = f"{failure.key}: {failure.error}" if failure else status.why
            raise InputError(
                f"Job {self.id} is not whole: {status.done:,} of {status.total:,} records are "
                f"done ({cause or status.state}). For what there is, pass partial=True."
            )
        return arrow_table(self.ledger, self.row(), partial=partial)

    def to_pandas(self, *, partial: bool = False) -> Any:
        return self.to_arrow(partial=partial).to_pandas()

    def to_dataset(self, *, partial: bool = False) -> Any:
        """As a datasets.Dataset, in memory."""
        import datasets

        return datasets.Dataset(self.to_arrow(partial=partial))

    def manifest(self) -> Iterator[ManifestRow]:
        return manifest(self.ledger, self.row())

    def verify(
        self, *, repair: bool = False, on_progress: Callable[[int], object] = lambda checked: None
    ) -> Audit:
        """Check artifacts and rows. With `repair`, damaged ones become pending for `resume`."""
        whole = Audit()
        for row in self._rows(self.row()):
            reader = self._reader(row) if self.ledger.read(writes.of_job, row.id) else None
            found = verify(
                self.ledger,
                row,
                reader,
                repair=repair,
                on_progress=lambda checked: on_progress(whole.checked + checked),
            )
            if found.reopened:
                controls.tell_later_steps(self.ledger, row.id)
            whole.add(found)
        return whole

    def _reader(self, row: JobRow) -> Task | None:
        """The job's task, to read its shards with, if it is to be had here."""
        with contextlib.suppress(BatchmillError):
            return TaskSpec.of(row).make_task(self._kind_of(row), computes=False)
        return None

    def trace(self, id_: object) -> list[Stop]:
        """What each step of its chain did with the row that has this id."""
        return trace(self.ledger, recorded_steps(self.ledger, self.id, self._kind_of), str(id_))

    def retry(self) -> int:
        """Make failed records pending, and give their number. `resume` does them."""
        return sum(controls.retry(self.ledger, row.id) for row in self._rows(self.row()))

    def recompute(self, matching: str) -> int:
        """Make done records pending, if a regular expression is found in their key or data."""
        return recompute(self.ledger, self.row(), matching)

    def pause(self) -> None:
        """Let running batches finish, and start no more."""
        for job_id in controls.own_steps(self.ledger, self.id):
            self.ledger.write(job_rows.pause, job_id)

    def resume(
        self,
        *,
        workers: int | None = None,
        helpers: int | None = None,
        on_progress: OnProgress | None = None,
    ) -> None:
        """Go on. A job that neither has a queue nor a process at work is run here and now."""
        self._outcome = None
        self.ledger.write(controls.resume, self.id)
        status = self.status()
        if any(step.state == "stopped" for step in status.steps or [status]):
            kinds = {row.id: self._kind_of(row) for row in self._rows(self.row())}
            worker = LocalWorker(self.ledger, kinds, workers, helpers)
            with self.worked_on_by(worker):
                self.finish_with(worker, on_progress)
            self._catch_up_later_steps(workers=workers, helpers=helpers, on_progress=on_progress)

    def _catch_up_later_steps(self, **arguments: Any) -> None:
        """Run the later steps that a retry or repair has left behind.

        Their gaps count as this job's.
        """
        for job_id in self.ledger.read(links.descendants, self.id):
            later = Job(self.ledger, _find(self.ledger, job_id))
            later.kinds = self.kinds
            if later.status().own.state == "stopped":
                later.resume(**arguments)
                if later.outcome.exit_code > self.outcome.exit_code:
                    why = f"Job {job_id}, which follows it, has gaps: batchmill status {job_id}"
                    code = later.outcome.exit_code
                    self._outcome = dataclasses.replace(self.outcome, exit_code=code, why=why)

    def cancel(self) -> None:
        """Stop at once. Finished work stays, and the same command takes the job up again."""
        for job_id in controls.own_steps(self.ledger, self.id):
            controls.cancel(self.ledger, job_id)

    def forget(self) -> None:
        """Drop the job and its records from the ledger. Artifacts stay, and stay current."""
        controls.forget(self.ledger, self.row())

    @contextlib.contextmanager
    def worked_on_by(self, worker: LocalWorker) -> Iterator[None]:
        self.count_computed, self._counts_anew = lambda _: worker.computed(), True
        with worker.running():
            self.own_workers = worker.ids
            try:
                yield
            finally:
                self.own_workers = ()

    def finish_with(self, worker: LocalWorker, on_progress: OnProgress | None) -> None:
        """Wait until the job is at rest. With no other worker to step in, a fault ends the wait."""

        def check(status: Status) -> None:
            if self.ledger.was_full:
                raise self.ledger.full()
            if status.faults:
                worker.raise_own_fault()
            if on_progress:
                on_progress(status)
            worker.step(self.scope)

        worker.work_on(self.scope)
        self.wait(on_progress=check)

    @contextlib.contextmanager
    def reporting(self, on_progress: OnProgress | None) -> Iterator[None]:
        """Report progress from a thread, while this one scans."""
        if on_progress is None:
            yield
            return
        with Periodic(_POLL_SECONDS[1], lambda: on_progress(self.status())):
            yield


def job(job_id: int | None = None, *, ledger: LedgerLike = None) -> Job:
    """The job with this id, or else the latest."""
    opened = open_ledger(ledger, create=False)
    return Job(opened, _find(opened, job_id))


def jobs(*, ledger: LedgerLike = None, limit: int | None = None) -> list[Job]:
    """The jobs of a ledger, latest first."""
    opened = open_ledger(ledger, create=False)
    return [Job(opened, row) for row in opened.read(job_rows.newest_first, limit)]


def _find(ledger: Ledger, job_id: int | None) -> JobRow:
    if job_id is None:
        found = next(iter(ledger.read(job_rows.newest_first, 1)), None)
    else:
        found = ledger.read(job_rows.get, job_id) if 0 < job_id < 2**31 else None
    if found is None:
        which = "jobs" if job_id is None else f"job {job_id}"
        raise InputError(f"The ledger {ledger.name} has no {which}. Check --ledger.")
    return found
