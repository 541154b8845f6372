"""The local pool of `run`: children that are started once there is work, and die with us."""

import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Mapping

from sqlalchemy import Connection

from ...db import Ledger, Scope, jobs, progress, workers
from ...scheduler.task_spec import pack_class
from ...tasks import Task, task_secrets
from .child import EXIT_LEDGER_FULL, ChildConfig
from .spawning import spawn
from .supervisor import Supervisor

_FAILED_STARTS = 3
_EXIT_SECONDS = 10
_START_SECONDS = 1.5
_FEW_RECORDS = 8
"""So many get another child only once they have waited. After an edit they seldom do."""


class LocalPool:
    def __init__(self, ledger: Ledger, kinds: Mapping[int, type[Task]]) -> None:
        self._ledger = ledger
        self._tasks = {job_id: pack_class(kind) for job_id, kind in kinds.items()}
        self._state: object = None
        self._state_since = 0.0
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        self._died_at_work: set[int] = set()
        self._failed_starts = 0
        self._lock = threading.Lock()
        self._closed = False

    def fill(self, supervisor: Supervisor, scopes: Mapping[int, Scope], held_back: int) -> None:
        """Start children, or replace dead ones, as far as there is work for them."""
        worker_info = supervisor.worker_info
        with self._lock:
            for index, child in list(self._children.items()):
                if child.poll() is not None and supervisor.has_reaped(child.pid):
                    self._ledger.was_full |= child.returncode == EXIT_LEDGER_FULL
                    if child.returncode == 1 and child.pid not in self._died_at_work:
                        self._failed_starts += 1
                    _close(self._children.pop(index))
            if self._failed_starts >= _FAILED_STARTS:
                message = "Its children fail as they start. Their error is printed above."
                for job_id in scopes:
                    self._ledger.write(workers.report_fault, job_id, worker_info.worker_id, message)
            elif len(self._children) < worker_info.concurrency and not self._closed:
                for index in self._slots_to_fill(supervisor, scopes, held_back):
                    config = ChildConfig(
                        worker_info, index, scopes, self._tasks, sys.path, task_secrets.given
                    )
                    self._children[index] = _start(config)

    def _slots_to_fill(
        self, supervisor: Supervisor, scopes: Mapping[int, Scope], held_back: int
    ) -> list[int]:
        read, most = self._ledger.read, supervisor.worker_info.concurrency
        wanted = sum(read(progress.claimable, id_, scope, most) for id_, scope in scopes.items())
        is_held_up = self._has_lasted_a_start((bool(wanted), read(jobs.progress_of, scopes)))
        if self._children and not (is_held_up or read(_would_outlast_a_start, scopes)):
            return []
        free = [index for index in range(most - held_back) if index not in self._children]
        idle = len(self._children) - supervisor.busy_children()
        return free[: max(0, wanted - idle)]

    def _has_lasted_a_start(self, state: object) -> bool:
        if state != self._state:
            self._state, self._state_since = state, time.monotonic()
        return time.monotonic() - self._state_since > _START_SECONDS

    def exit_code_of(self, pid: int) -> int | None:
        self._died_at_work.add(pid)
        children = list(self._children.values())
        return next((child.poll() for child in children if child.pid == pid), None)

    def close(self, supervisor: Supervisor) -> None:
        with self._lock:
            self._closed = True
        supervisor.stop_soon()
        deadline = time.monotonic() + _EXIT_SECONDS
        try:
            while supervisor.busy_children() and time.monotonic() < deadline:
                time.sleep(0.01)
        finally:
            for child in self._children.values():
                child.kill()  # It is idle, and a model is slow to unload in good order.
                child.wait()
                _close(child)


def _would_outlast_a_start(db: Connection, scopes: Mapping[int, Scope]) -> bool:
    """Whether any work would still be waiting by the time that another child is ready."""
    for job_id, scope in scopes.items():
        done_meanwhile = max(int(_START_SECONDS * progress.rate(db, job_id)), _FEW_RECORDS)
        if progress.claimable(db, job_id, scope, done_meanwhile + 1) > done_meanwhile:
            return True
    return False


def _start(config: ChildConfig) -> subprocess.Popen[bytes]:
    child = spawn()
    assert child.stdin
    threading.Thread(target=_send, args=(child, pickle.dumps(config)), daemon=True).start()
    return child


def _send(child: subprocess.Popen[bytes], config: bytes) -> None:
    assert child.stdin
    unsent = memoryview(config)
    try:
        while unsent:
            unsent = unsent[child.stdin.write(unsent) :]
    except (OSError, ValueError):  # It has died, which `fill` will see.
        return


def _close(child: subprocess.Popen[bytes]) -> None:
    if child.stdin:
        child.stdin.close()
