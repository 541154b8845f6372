"""A Celery worker: its one task, and the signals that start and stop its parent's duties."""

import contextlib
import dataclasses
import functools
import json
import logging
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

from billiard.process import active_children, current_process
from celery import shared_task, signals

from ...common.errors import BatchmillError
from ...common.settings import helper_setting, number
from ...db import Ledger, Scope, jobs
from ...db.rows import JobRow
from ...db.schema import JobState
from ...scheduler.broker import TURN, Broker
from ...scheduler.chains.later_scans import LaterScans
from ...scheduler.recovery import end_back_off
from ...scheduler.status.status_reader import statuses_of
from ...scheduler.task_spec import configured_task
from ...tasks.registry import task_names
from ..attempt.turn import Turns
from ..memory import allocator_settings
from . import descendants
from .devices import ThreadShare, default_concurrency, new_child, set_up_process, take_gpu
from .supervisor import Supervisor, WorkerInfo

_log = logging.getLogger("batchmill")

_INFO_VARIABLE = "BATCHMILL_WORKER_INFO"


class _Parent:
    def __init__(self, name: str, queues: list[str], concurrency: int, broker_url: str) -> None:
        tasks = task_names()  # A mistake in BATCHMILL_TASKS shows now.
        self._ledger, self._broker = Ledger(wait=True), Broker(broker_url)
        self._ledger.waits_for_room = True
        self._queues = queues
        self._idle_limit = number("BATCHMILL_EXIT_WHEN_IDLE")
        self._needed_at = time.monotonic()
        self._children: dict[int, Any] = {}
        self.supervisor = Supervisor(
            self._ledger,
            name,
            queues,
            concurrency,
            helper_setting(),
            self._call_for_work,
            self._exit_code_of,
            tasks,
        )
        self.later_scans = LaterScans(
            self._ledger,
            self.supervisor.worker_info.worker_id,
            configured_task,
            self.supervisor.wake,
        )
        self._tasks = tasks

    def _exit_code_of(self, pid: int) -> int | None:
        return self._children[pid].exitcode if pid in self._children else None

    def _call_for_work(self) -> None:
        # Celery forgets a dead child, and with it the exit code that tells a crash from a kill.
        unreaped = {p: c for p, c in self._children.items() if not self.supervisor.has_reaped(p)}
        self._children = unreaped | {child.pid: child for child in active_children()}
        active = self._ledger.read(jobs.on_queues, self._queues)
        for job in active:
            if job.is_backing_off:
                end_back_off(self._ledger, job.id)
        self.later_scans.start_for(job for job in active if job.task in self._tasks)
        if self._idle_limit:
            self._leave_if_idle(self._idle_limit, active)
        self._broker.top_up(self._ledger, active)

    def _leave_if_idle(self, limit: float, active: Sequence[JobRow]) -> None:
        if not all(
            each.is_at_rest for each in self._ledger.read(statuses_of, active, with_rates=False)
        ):
            self._needed_at = time.monotonic()
        elif time.monotonic() - self._needed_at > limit:
            _log.info("No work is left, so this worker exits (BATCHMILL_EXIT_WHEN_IDLE)")
            self._idle_limit = None
            os.kill(os.getpid(), signal.SIGTERM)


@signals.celeryd_init.connect
def _start_parent(sender: str, conf: Any, options: dict[str, Any], **_: Any) -> None:
    named = options.get("queues") or ["gpu", "cpu"]
    queues = named.split(",") if isinstance(named, str) else list(named)
    chosen = str(options.get("concurrency"))  # Celery's "auto" would load a model for each core.
    concurrency = (int(chosen) if chosen.isdecimal() else 0) or default_concurrency(queues)
    conf.worker_concurrency = concurrency
    with _exit_on_error():
        parent = _Parent(sender, queues, concurrency, conf.broker_url)
    os.environ[_INFO_VARIABLE] = json.dumps(dataclasses.asdict(parent.supervisor.worker_info))
    os.environ.update(allocator_settings())
    os.environ["CELERY_BROKER_URL"] = os.environ["BATCHMILL_BROKER"] = conf.broker_url

    def set_concurrency(sender: Any, **_: Any) -> None:
        sender.concurrency = concurrency

    def start(**_: Any) -> None:
        with _exit_on_error():
            parent.supervisor.__enter__()

    def stop_soon(**_: Any) -> None:
        parent.supervisor.stop_soon()
        logging.getLogger("celery.worker.request").addFilter(_is_about_no_lost_child)

    def stop(**_: Any) -> None:
        parent.later_scans.close()
        parent.supervisor.__exit__()

    signals.worker_init.connect(set_concurrency, weak=False)
    # Only once we and Celery have set our variables: beside setenv, a thread's getenv can segfault.
    signals.celeryd_after_setup.connect(start, weak=False)
    signals.worker_shutting_down.connect(stop_soon, weak=False)
    signals.worker_shutdown.connect(stop, weak=False)


def _is_about_no_lost_child(record: logging.LogRecord) -> bool:
    """A stopping worker ends the children that take long, and their batches are simply redone."""
    return "WorkerLostError" not in record.getMessage()


@contextlib.contextmanager
def _exit_on_error() -> Iterator[None]:
    try:
        yield
    except BatchmillError as error:
        sys.exit(f"batchmill: {error}")  # Celery would swallow an ordinary exception.


class _ChildState:
    def __init__(self) -> None:
        worker_info = WorkerInfo(**json.loads(os.environ[_INFO_VARIABLE]))
        self.child = new_child(worker_info, take_gpu(getattr(current_process(), "index", 0)))
        self.child.ledger.waits_for_room = True
        set_up_process(self.child)
        descendants.allow_multiprocessing()
        self.threads = ThreadShare(worker_info)
        self.turns = Turns(self.child)
        self.broker = Broker()
        self.other_ledgers: set[str] = set()


_child_state = functools.cache(_ChildState)


@signals.worker_process_init.connect
def _start_child(**_: Any) -> None:
    _child_state()  # If this fails, Celery swallows the error, and the first turn shows it.


@shared_task(name=TURN)
def turn(ledger: str, job: int) -> dict[str, Any]:
    """Work on a job for a while. The message names no code and no record."""
    state = _child_state()
    own = state.child.ledger
    if ledger != own.id:
        if ledger not in state.other_ledgers:
            state.other_ledgers.add(ledger)
            _log.warning(
                "Ignoring calls for a ledger other than %s. Check BATCHMILL_LEDGER.", own.name
            )
        return {"job": job, "fault": "the job is in another ledger"}
    row = own.read(jobs.get, job)
    if row is None or row.state != JobState.ACTIVE:
        return {"job": job, "records": 0, "failed": 0}
    state.threads.apply(state.child)
    # Celery has the child ignore it, and does so after our signal for the child's start.
    descendants.outlast_stop_signals((signal.SIGINT,))
    with descendants.putting_off_sigterm(state.child.heartbeat.stop_soon):
        tally = state.turns.take(row, Scope())
    if tally.records:
        try:
            state.broker.top_up(own, [row])  # At the back of the queue, so that jobs take turns.
        except BatchmillError as error:
            _log.warning("%s", error)
    fault = {"fault": tally.fault} if tally.fault else {}
    return {"job": job, "records": tally.records, "failed": tally.failed, **fault}
