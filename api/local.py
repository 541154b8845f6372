"""Working on a job, and on the steps before it, with processes of this machine."""

import collections
import contextlib
import logging
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from ..common.errors import InputError, WorkerFault
from ..common.settings import helper_setting
from ..db import Ledger, Scope, jobs, workers
from ..db.rows import JobRow
from ..db.scope import WHOLE, selection_of
from ..scheduler.chains.later_scans import LaterScans
from ..scheduler.job_spec import submitter
from ..scheduler.recovery import end_back_off
from ..scheduler.status.status import own_queue
from ..tasks import Task
from ..tasks.registry import find_task, load_task
from ..tasks.watching.dependencies import allowing_for_caches
from ..worker.attempt.turn import Turns
from ..worker.service.devices import default_concurrency, new_child
from ..worker.service.pool import LocalPool
from ..worker.service.supervisor import Supervisor

_log = logging.getLogger("batchmill")

Kinds = Mapping[int, type[Task]]
"""The class of each job's task, earlier steps first."""


class LocalWorker:
    """The steps on one queue share its children, as they would share a Celery worker's."""

    def __init__(
        self,
        ledger: Ledger,
        kinds: Kinds,
        children: int | None,
        helpers: int | None,
        *,
        debug: bool = False,
    ) -> None:
        for flag, count in {"--workers": children, "--helpers": helpers}.items():
            if count is not None and count < 0:
                raise InputError(f"{flag} is {count}. Give 0 or more.")
        if helpers is None:
            helpers = helper_setting()
        if debug:
            children = helpers = 0
        elif children == 0:  # The user wants the task in this process.
            helpers = helpers or 0
        groups: dict[str | int, list[JobRow]] = collections.defaultdict(list)
        for job in filter(None, (ledger.read(jobs.get, job_id) for job_id in kinds)):
            kind = kinds[job.id]
            calls_at_once = job.concurrency or getattr(kind, "default_concurrency", 1) != 1
            groups[job.id if calls_at_once else kind.queue_for(job.options)].append(job)
        self._ledger, self._is_chain = ledger, len(kinds) > 1
        self._kinds = kinds
        self._workers: list[_QueueWorker] = []
        self._reads_input = False
        self._began = time.process_time(), time.monotonic()
        for queue, own in groups.items():
            usual = _usual_children(queue, own[0], kinds[own[0].id])
            count = usual if children is None else children
            self._workers.append(worker := _QueueWorker(ledger, own, kinds, count, helpers, debug))
            if children is None and queue == "cpu" and count > 1:
                worker.leaves_a_core = self._is_scanning
        self.ids = [worker.id for worker in self._workers]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        def is_news(_: logging.LogRecord) -> bool:
            return not self._ledger.was_full  # That ends the run, with one message.

        self._ledger.was_full = False
        with contextlib.ExitStack() as duties:
            _log.addFilter(is_news)
            duties.callback(_log.removeFilter, is_news)
            duties.enter_context(allowing_for_caches(set(self._kinds.values())))
            for worker in self._workers:
                duties.enter_context(worker.running())
            yield

    def work_on(self, scope: Scope, *, is_scanning: bool = False) -> None:
        self._reads_input = is_scanning
        for worker in self._workers:
            worker.work_on({job.id: self._scope_of(job, scope) for job in worker.jobs})

    def _is_scanning(self) -> bool:
        """Children that would take all cores by default leave one to a scan.

        The scans of later steps last the whole run, so they count only while they fill half a core.
        """
        busy, passed = time.process_time() - self._began[0], time.monotonic() - self._began[1]
        return self._reads_input or (self._is_chain and busy > passed / 2)

    def _scope_of(self, job: JobRow, scope: Scope) -> Scope:
        """A selection is of a chain's input. Later steps do all that comes to them."""
        if scope.is_whole or not self._is_chain:
            return scope
        return self._ledger.read(selection_of, job.id) if job.follow is None else WHOLE

    def step(self, scope: Scope) -> None:
        """Without children, take a turn in this process."""
        for worker in self._workers:
            worker.step({job.id: self._scope_of(job, scope) for job in worker.jobs})

    def raise_own_fault(self) -> None:
        for job in (job for worker in self._workers for job in worker.jobs):
            for fault in self._ledger.read(workers.faults_of, job.id):
                if fault.worker_id in self.ids:
                    raise WorkerFault(
                        f"{fault.message.rstrip('.')}. "
                        "Any finished work is kept, and the job goes on from there."
                    )

    def computed(self) -> int:
        rows = (self._ledger.read(workers.get, id_) for id_ in self.ids)
        return sum(row.computed for row in rows if row)


def _usual_children(queue: str | int, job: JobRow, kind: type[Task]) -> int:
    if isinstance(queue, str):
        return default_concurrency([queue])
    # A child that makes its own calls at once is enough for its job, unless the model is in it.
    is_resident = job.pins and kind.queue_for(job.options) == "gpu"
    return default_concurrency(["gpu"]) if is_resident else 1


class _QueueWorker:
    """One worker: a supervisor, its children, and the scans of its later steps."""

    def __init__(
        self,
        ledger: Ledger,
        own: Sequence[JobRow],
        kinds: Kinds,
        children: int,
        helpers: int | None,
        debug: bool,
    ) -> None:
        self._ledger, self.jobs, self._kinds, self._debug = ledger, own, kinds, debug
        self._scopes: Mapping[int, Scope] = {}
        self.leaves_a_core: Callable[[], bool] = lambda: False
        self._pool = LocalPool(ledger, kinds) if children else None
        self._turns: Turns | None = None
        self._supervisor = Supervisor(
            ledger,
            f"run@{socket.gethostname()}:{os.getpid()}",
            [own_queue(job.id) for job in own],
            max(children, 1),
            helpers,
            self._upkeep,
            self._pool.exit_code_of if self._pool else lambda pid: None,
        )
        self.id = self._supervisor.worker_info.worker_id
        self._later_scans = LaterScans(
            ledger, self.id, lambda job: kinds[job.id], self._supervisor.wake
        )

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self._supervisor:
            try:
                yield
            finally:
                self._later_scans.close()
                if self._pool:
                    self._pool.close(self._supervisor)
                if self._turns:
                    self._turns.close()

    def work_on(self, scopes: Mapping[int, Scope]) -> None:
        self._scopes = scopes
        self._supervisor.wake()

    def step(self, scopes: Mapping[int, Scope]) -> None:
        if self._pool:
            return
        if self._turns is None:
            child = new_child(self._supervisor.worker_info, "cpu", self._ledger)
            child.in_process, child.debug, child.kinds = True, self._debug, self._kinds
            self._turns = Turns(child)
        for job_id, scope in scopes.items():
            if job := self._ledger.read(jobs.get, job_id):
                self._turns.take(job, scope)

    def _upkeep(self) -> None:
        for job in self.jobs:
            end_back_off(self._ledger, job.id)
        later = (self._ledger.read(jobs.get, job.id) for job in self.jobs if job.follow is not None)
        self._later_scans.start_for(filter(None, later))
        if self._pool and self._scopes:
            self._pool.fill(self._supervisor, self._scopes, held_back=self.leaves_a_core())


def task_of(job: JobRow) -> type[Task]:
    """A ledger may be shared, so only its submitter imports the code that a job names."""
    with contextlib.suppress(InputError):
        return find_task(job.task)
    if job.reference and job.submitter == submitter():
        return load_task(job.reference)
    raise InputError(
        f"The task {job.task} is not installed here. Give the job's own command again."
    )
