"""The duties of a worker's parent process: leases, dead and hung children, and recovery.

They run outside the children, so that no computation, however it holds the interpreter, can make
a lease lapse.
"""

import collections
import contextlib
import logging
import os
import secrets
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil

from ...common import processes
from ...common.periodic import Periodic
from ...common.settings import lease_seconds, number
from ...db import Ledger, attempts, postgres, workers
from ...db.attempts import Death
from ...db.expiry import expire
from ...scheduler.recovery import recover, take_back, withdraw
from ...storage.paths import remap
from ...storage.places import open_place
from ...tasks.models.devices import core_set
from .. import memory
from ..heartbeat import STOP_FILE, ChildNote, crash_report, erase, has_note, read_notes
from . import descendants

_log = logging.getLogger("batchmill")

_WATCH_SECONDS = 0.2
_RECOVERY_SECONDS = 0.5
_CHECK_IN_SECONDS = 2
_EXPIRY_SECONDS = 3600
_GRACE_SECONDS = 3
_DEATHS_WHILE_LOADING = 3
_OUT_OF_MEMORY = Death("the worker child ran out of memory", out_of_memory=True)


@dataclass(frozen=True)
class WorkerInfo:
    """What a child needs to know of its worker."""

    ledger: str
    worker_id: str
    folder: str
    queues: Sequence[str]
    concurrency: int
    helpers: int | None = None
    """The number of helpers for each child. None lets each job's needs decide."""


class Supervisor:
    def __init__(
        self,
        ledger: Ledger,
        name: str,
        queues: Sequence[str],
        concurrency: int,
        helpers: int | None,
        upkeep: Callable[[], object],
        exit_code_of: Callable[[int], int | None],
        tasks: Sequence[str] | None = None,
    ) -> None:
        """`upkeep` is called on a timer, after recovery, to call for work.

        `exit_code_of` is given the pid of each child that has died at a job.
        """
        self._ledger, self._name, self._upkeep = ledger, name, upkeep
        self._exit_code_of, self._tasks = exit_code_of, tasks
        self._lease = lease_seconds()
        for setting in ("BATCHMILL_CHILD_MEMORY_GB", "BATCHMILL_BATCH_MB"):
            number(setting)  # A mistake shows now, and not in a child.
        self._folder = _private_folder()
        worker_id = secrets.token_hex(8)
        self.worker_info = WorkerInfo(
            ledger.url, worker_id, str(self._folder), queues, concurrency, helpers
        )
        self._kill_reasons: dict[str, Death] = {}
        self._loading_deaths: collections.Counter[int] = collections.Counter()
        self._kernel_kills = memory.kernel_kills()
        self._stop_deadline: float | None = None
        self._reaping = threading.Lock()
        self._recovery = Periodic(_RECOVERY_SECONDS, self._recover)
        self._duties = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._check_in()
        self._duties.enter_context(Periodic(_WATCH_SECONDS, self._watch))
        self._duties.enter_context(
            Periodic(min(_CHECK_IN_SECONDS, self._lease / 4), self._check_in)
        )
        self._duties.enter_context(Periodic(_CHECK_IN_SECONDS, self._touch_stagings))
        self._duties.enter_context(self._recovery)
        self._duties.enter_context(Periodic(_EXPIRY_SECONDS, lambda: expire(self._ledger)))
        if not self._ledger.is_sqlite:
            # On a thread of its own, since the others may be waiting for a stalled session's locks.
            self._duties.enter_context(
                Periodic(self._lease / 2, lambda: self._ledger.read(postgres.end_stalled_sessions))
            )
        return self

    def __exit__(self, *_: object) -> None:
        """The children have ended by now."""
        self._stop_deadline = self._stop_deadline or time.monotonic()
        self._duties.close()
        try:
            self._reap()
            self._ledger.write(workers.check_out, self.worker_info.worker_id)
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)

    def wake(self) -> None:
        self._recovery.wake()

    def stop_soon(self) -> None:
        """Children finish the batch at hand if it takes a moment; else they are killed."""
        self._stop_deadline = self._stop_deadline or time.monotonic() + _GRACE_SECONDS
        (self._folder / STOP_FILE).touch()

    def busy_children(self) -> int:
        notes = read_notes(self._folder)
        return sum(bool(note.job and processes.find(note.process)) for note in notes)

    def has_reaped(self, pid: int) -> bool:
        """Whether the records of a dead child are free, and its death is accounted for."""
        return not has_note(self._folder, pid)

    def _check_in(self) -> None:
        notes = [note for note in read_notes(self._folder) if _is_awake(note)]
        if tokens := [token for note in notes for token in note.tokens]:
            self._ledger.write(attempts.renew, tokens, self._lease)
        self._ledger.write(
            workers.check_in,
            self.worker_info.worker_id,
            self._lease,
            name=self._name,
            process=processes.identify(),
            queues=list(self.worker_info.queues),
            tasks=self._tasks,
            cores=f"{processes.machine()} {core_set()}",
            concurrency=self.worker_info.concurrency,
            children=[
                {"device": note.device, "models": note.models, "doing": _doing(note)}
                for note in notes
            ],
        )

    def _touch_stagings(self) -> None:
        """On a thread of its own, so that an output that hangs does not make leases lapse."""
        notes = filter(_is_awake, read_notes(self._folder))
        tokens = [token for note in notes for token in note.tokens]
        for attempt in self._ledger.read(attempts.unclosed) if tokens else ():
            if attempt.token in tokens:
                open_place(remap(attempt.location)).touch(attempt.token)

    def _watch(self) -> None:
        """Kill what hangs or would exhaust the machine. This never waits for the ledger."""
        sizes: dict[str, int] = {}
        for note in read_notes(self._folder):
            process = processes.find(note.process)
            if process is None:
                self.wake()
            elif note.job and process.pid != os.getpid():
                if self._stop_deadline and time.monotonic() > self._stop_deadline:
                    self._kill(note.process, Death(None))
                elif note.deadline and time.monotonic() > note.deadline and _is_awake(note):
                    self._kill(
                        note.process, Death(f"it timed out after {note.timeout:g} s (--timeout)")
                    )
                with contextlib.suppress(psutil.NoSuchProcess):
                    sizes[note.process] = process.memory_info().rss
        if sizes and memory.is_too_much(list(sizes.values())):
            self._kill(max(sizes, key=sizes.__getitem__), _OUT_OF_MEMORY)

    def _kill(self, identity: str, death: Death) -> None:
        self._kill_reasons.setdefault(identity, death)
        with contextlib.suppress(psutil.NoSuchProcess):
            if process := processes.find(identity):
                process.kill()

    def _recover(self) -> None:
        self._reap()
        recover(self._ledger)
        if not self._stop_deadline:
            self._upkeep()

    def _reap(self) -> None:
        """Free the records of dead children at once."""
        with self._reaping:
            for note in read_notes(self._folder):
                if processes.find(note.process):
                    continue
                (note,) = [
                    last for last in read_notes(self._folder) if last.process == note.process
                ]
                descendants.end_those_of(note.process)
                death = None if self._stop_deadline else self._cause_of_death(note)
                if death and note.job:
                    cause = (death.cause or "it was killed").partition("\n")[0]
                    _log.warning("A child died at job %d: %s", note.job, cause)
                    self._count_death(note.job, cause, note.loading)
                for attempt in self._ledger.read(attempts.unclosed):
                    if attempt.process == note.process:
                        take_back(self._ledger, attempt, None if note.loading else death)
                # It may have staged more for an attempt that was taken back while it lived.
                for token, location in self._ledger.read(attempts.locations, note.tokens).items():
                    withdraw(location, token)
                erase(self._folder, processes.pid_of(note.process))

    def _cause_of_death(self, note: ChildNote) -> Death:
        kills_before, self._kernel_kills = self._kernel_kills, memory.kernel_kills()
        if note.process in self._kill_reasons:
            return self._kill_reasons.pop(note.process)
        pid = processes.pid_of(note.process)
        exit_code = self._exit_code_of(pid) if note.job else None
        cause = note.exit_reason or crash_report(self._folder, pid, exit_code)
        return _OUT_OF_MEMORY if not cause and self._kernel_kills > kills_before else Death(cause)

    def _count_death(self, job_id: int, cause: str, was_loading: bool) -> None:
        deaths = self._loading_deaths
        deaths[job_id] = deaths[job_id] + 1 if was_loading else 0
        if deaths[job_id] >= _DEATHS_WHILE_LOADING:
            message = f"Its children keep dying while they load the model: {cause}."
            self._ledger.write(workers.report_fault, job_id, self.worker_info.worker_id, message)


def _is_awake(note: ChildNote) -> bool:
    process = processes.find(note.process)
    with contextlib.suppress(psutil.NoSuchProcess):
        return process is not None and process.status() != psutil.STATUS_STOPPED
    return False


def _doing(note: ChildNote) -> str:
    return f"{'loading for' if note.loading else 'working on'} job {note.job}" if note.job else ""


def _private_folder() -> Path:
    prefix = f"batchmill-{os.getuid()}-{processes.machine().rpartition(':')[2]}-"
    for old in Path(tempfile.gettempdir()).glob(prefix + "*"):  # Left by workers that were killed.
        pid = old.name.removeprefix(prefix).partition("-")[0]
        if pid.isdigit() and not psutil.pid_exists(int(pid)):
            shutil.rmtree(old, ignore_errors=True)
    return Path(tempfile.mkdtemp(prefix=f"{prefix}{os.getpid()}-"))
