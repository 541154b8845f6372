"""The processes that a child starts, its helpers and a task's own: they work, and end with it."""

import contextlib
import ctypes
import functools
import multiprocessing.process
import os
import resource
import signal
import sys
import threading
from collections.abc import Callable, Iterator

import psutil

from ...storage.digests import digest_bytes
from . import sweeper

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_PR_SET_PDEATHSIG = 1
_REPLY_SECONDS = 0.5  # For the child to tell its pool that the task has ended.
_before_fork = threading.local()


def outlast_stop_signals(signals: tuple[int, ...] = STOP_SIGNALS) -> None:
    """Terminals and batch systems signal the whole group, and the parent decides how we stop.

    These are handlers, since an ignored signal would stay ignored in the processes that we start.
    """
    for number in signals:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
    _reset_signals_after_forks()


@contextlib.contextmanager
def putting_off_sigterm(meanwhile: Callable[[], object]) -> Iterator[None]:
    """Celery's handler would end a child in mid-batch. It gets the signal once that is saved."""
    later = threading.Timer(_REPLY_SECONDS, os.kill, [os.getpid(), signal.SIGTERM])
    received = []
    usual = signal.signal(signal.SIGTERM, lambda *_: received.append(meanwhile()))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, usual)
        if received:
            later.start()


@functools.cache
def _reset_signals_after_forks() -> None:
    """Give forked processes the default handlers, since a Pool ends its processes by SIGTERM.

    The signals are blocked during the fork, so that none meets our handler in the new process.
    """

    def block() -> None:
        _before_fork.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _before_fork.mask)

    def reset() -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=reset)


def allow_multiprocessing() -> None:
    """Celery's pool passes its child to multiprocessing as a daemon, which may start none."""
    ordinary = multiprocessing.Process(name=multiprocessing.current_process().name, daemon=False)
    ordinary.authkey = os.urandom(32)  # multiprocessing cannot pass on a key of Celery's kind.
    multiprocessing.process.__dict__["_current_process"] = ordinary


def end_with_this_process(identity: str) -> None:
    """Mark all that this process will start, and leave a sweeper for when its parent dies too."""
    if sys.platform != "linux":
        return
    mark, (_, hard_limit) = _mark_of(identity), resource.getrlimit(sweeper.RLIMIT_LOCKS)
    if hard_limit != resource.RLIM_INFINITY:
        return
    resource.setrlimit(sweeper.RLIMIT_LOCKS, (mark, hard_limit))
    command = [sys.executable, "-I", "-S", sweeper.__file__, str(os.getpid()), str(mark)]
    quiet = [(os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_RDWR, 0) for number in range(3)]
    deaf = (*STOP_SIGNALS, signal.SIGHUP, signal.SIGQUIT)
    os.posix_spawn(sys.executable, command, os.environ, file_actions=quiet, setsigmask=deaf)


def end_those_of(identity: str) -> None:
    """Kill what a dead child has left."""
    if sys.platform == "linux":
        sweeper.sweep(_mark_of(identity))


def _mark_of(identity: str) -> int:
    return 1 << 62 | int(digest_bytes(identity.encode()), 16) >> 2


def die_with(parent: int) -> None:
    """Have the kernel kill this process with the thread that started it, even if it hangs."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(0)


def kill_with_descendants(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        for member in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
