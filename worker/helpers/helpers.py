"""A child's helper processes: handing them chunks of records, and outlasting their deaths."""

import contextlib
import functools
import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

import psutil

from ...common.errors import WorkerFault
from ...scheduler.task_spec import PackedClass, TaskSpec
from ...storage.places.place import Withdrawn
from ...tasks.models.devices import THREAD_VARIABLES
from ...tasks.watching.observing import add_sightings
from .. import memory
from ..heartbeat import describe_crash
from ..outcomes import Raised
from ..service import descendants
from .channel import Channel
from .hooks import HookReply

_WATCH_SECONDS = 0.2
# A kill with no known cause is most likely not the record's doing.
_KILLS_PER_TRY = 3


@dataclass(frozen=True, eq=False)
class HelperJob:
    packed_class: PackedClass
    spec: TaskSpec
    timeout: float | None


_Errand = Callable[["_Helper"], Any]


class _Died(Exception):
    """A helper has ended before it answered. Without a cause, it was killed from outside."""

    def __init__(self, cause: str | None) -> None:
        self.cause = cause


class Helpers:
    """Each helper has a thread here, which gives it one chunk at a time."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[_Errand, Future[Any]] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._ready: list[_Helper] = []
        self._lock = threading.Lock()
        self._closed = threading.Event()

    @property
    def ready(self) -> int:
        """How many have started, and done their warm-up."""
        return len(self._ready)

    def grow_to(self, count: int, job: HelperJob, warm_up: Sequence[Any] | None) -> None:
        """Each new helper first answers `warm_up`, if given, and so loads what the hooks need."""
        with self._lock:
            while len(self._threads) < count:
                thread = threading.Thread(target=self._serve, args=(job, warm_up), daemon=True)
                self._threads.append(thread)
                thread.start()

    def map(
        self, job: HelperJob, method: str, chunks: Sequence[Sequence[Any]], *arguments: Any
    ) -> list[HookReply]:
        """Call a method of `Hooks` on each chunk."""
        errands = (functools.partial(_outlast_deaths, job, method, c, arguments) for c in chunks)
        futures = list(map(self._submit, errands))
        wait(futures)  # Even after an error, no helper may go on writing for this attempt.
        return [future.result() for future in futures]

    def call(self, job: HelperJob, *request: Any) -> Any:
        """Have one helper do a step that no record is to blame for. Its death ends the attempt."""
        try:
            return self._submit(lambda helper: helper.ask(job, request, None)).result()
        except _Died as died:
            raise Withdrawn from died

    def _submit(self, errand: _Errand) -> Future[Any]:
        self._calls.put((errand, future := Future()))
        return future

    def interrupt(self) -> None:
        """End the helpers that are at work, and fail every call from now on."""
        self._closed.set()

    def close(self) -> None:
        self.interrupt()
        for _ in self._threads:
            self._calls.put(None)
        for thread in self._threads:
            thread.join()

    def _serve(self, job: HelperJob, warm_up: Sequence[Any] | None) -> None:
        # A helper inherits this mask, and lifts it once it has its handlers.
        signal.pthread_sigmask(signal.SIG_BLOCK, descendants.STOP_SIGNALS)
        helper = _Helper(self._closed)
        with contextlib.suppress(Exception):  # The first call then meets the error again.
            helper.start()
            if warm_up:
                helper.ask(job, warm_up, job.timeout)
        self._ready.append(helper)
        while call := self._calls.get():
            errand, future = call
            try:
                future.set_result(errand(helper))
            except Exception as error:
                future.set_exception(error)
            del call, errand, future  # Or their arrays would stay in memory during the wait.
        helper.stop()


def _outlast_deaths(
    job: HelperJob, method: str, chunk: Sequence[Any], arguments: Sequence[Any], helper: "_Helper"
) -> HookReply:
    """If the helper dies, each record is tried alone, and only one that kills it then fails."""
    started = time.monotonic()
    for _ in range(_KILLS_PER_TRY if len(chunk) == 1 else 1):
        try:
            return helper.ask(job, (method, chunk, *arguments), job.timeout)
        except _Died as died:
            if died.cause and len(chunk) == 1:
                return HookReply([Raised(died.cause)], seconds=time.monotonic() - started)
    if len(chunk) == 1:
        return HookReply([Raised("its helper was killed each time that it had this record alone")])
    alone = [_outlast_deaths(job, method, [each], arguments, helper) for each in chunk]
    answers, *amounts = zip(*alone, strict=True)
    return HookReply([answer for (answer,) in answers], *map(sum, amounts))


class _Helper:
    """One helper process, and those that replace it."""

    def __init__(self, closed: threading.Event) -> None:
        self._closed = closed
        self._process: subprocess.Popen[bytes] | None = None
        self._job: HelperJob | None = None

    def start(self) -> None:
        self.stop()
        ours, theirs = socket.socketpair()
        ours.settimeout(_WATCH_SECONDS)
        self._channel, self._crash_report = Channel(ours), tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            shared = [theirs.fileno(), self._crash_report.fileno()]
            command = [sys.executable, "-P", "-m", f"{__package__}.helper", os.getpid(), *shared]
            settings = {"CUDA_VISIBLE_DEVICES": "", "TOKENIZERS_PARALLELISM": "false"}
            self._process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=2,  # What a task prints must not mix with --json.
                pass_fds=shared,
                env=os.environ | settings | dict.fromkeys(THREAD_VARIABLES, "1"),
            )

    def stop(self) -> None:
        if process := self._process:
            if process.poll() is None:
                descendants.kill_with_descendants(process.pid)
            process.wait()
            self._channel.connection.close()
            self._crash_report.close()
        self._process = self._job = None

    def ask(self, job: HelperJob, request: object, timeout: float | None) -> Any:
        self._open(job)
        return self._exchange(request, timeout)

    def _open(self, job: HelperJob) -> None:
        """No record is at hand yet, so none is to blame for a death here."""
        cause = None
        for _ in range(_KILLS_PER_TRY):
            self._require_open()
            if self._process is None or self._process.poll() is not None:
                self.start()
            try:
                if self._job is not job:
                    self._job = None
                    self._exchange(("open", sys.path, job.packed_class, job.spec), None)
                    self._job = job
                return
            except _Died as died:
                cause = (died.cause or "it was killed").partition("\n")[0]
        raise WorkerFault(f"A helper keeps dying as it starts: {cause}. Try --helpers 0.")

    def _exchange(self, request: object, timeout: float | None) -> Any:
        assert self._process
        waited = 0.0
        with contextlib.suppress(EOFError, ConnectionError):
            self._channel.send(request)
            while self._process.poll() is None:
                started = time.monotonic()
                try:
                    reply = self._channel.receive()
                except TimeoutError:
                    # The time for which the whole worker was suspended does not count.
                    waited += min(time.monotonic() - started, 2 * _WATCH_SECONDS)
                    self._watch(self._process.pid, waited, timeout)
                    continue
                if isinstance(reply, Exception):
                    raise reply
                answer, sightings = reply
                add_sightings(sightings)
                return answer
        raise self._end(self._cause_of_death(self._process))

    def _watch(self, pid: int, waited: float, timeout: float | None) -> None:
        self._require_open()
        if timeout and waited > timeout:
            raise self._end(f"it timed out after {timeout:g} s (--timeout)")
        with contextlib.suppress(psutil.NoSuchProcess):
            if memory.is_too_much([psutil.Process(pid).memory_info().rss]):
                raise self._end("its helper ran out of memory")

    def _require_open(self) -> None:
        if self._closed.is_set():
            self.stop()
            raise WorkerFault("The worker is stopping.")

    def _cause_of_death(self, process: subprocess.Popen[bytes]) -> str | None:
        try:
            code = process.wait(timeout=10 * _WATCH_SECONDS)
        except subprocess.TimeoutExpired:
            return "its helper exited"
        self._crash_report.seek(0)
        return describe_crash("its helper", self._crash_report.read(), code)

    def _end(self, cause: str | None) -> _Died:
        self.stop()
        return _Died(cause)
