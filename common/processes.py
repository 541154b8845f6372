"""Identities of processes, by which another process can tell that one has died."""

import contextlib
import functools
import os
import socket
from pathlib import Path

import psutil

_START_FIELD = 19  # The start time's index in /proc/PID/stat, counted after the name.


@functools.cache
def machine() -> str:
    """An id that two processes share only if they see the same process ids."""
    boot = namespace = ""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
        namespace = str(os.stat("/proc/self/ns/pid").st_ino)
    return f"{socket.gethostname()}:{boot}:{namespace}"


def identify(pid: int | None = None) -> str:
    """A process's identity. It includes the start time, because process ids are reused."""
    process = psutil.Process(pid)
    return f"{machine()}/{process.pid}/{_start_of(process)}"


def _start_of(process: psutil.Process) -> str:
    """When a process started.

    On Linux this is in ticks since the boot, because psutil's own value includes the boot time,
    which changes when the clock is set.
    """
    if not psutil.LINUX:
        return f"{process.create_time():.0f}"
    try:
        fields = Path(f"/proc/{process.pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError) as error:
        raise psutil.NoSuchProcess(process.pid) from error
    return fields[_START_FIELD].decode()


def pid_of(identity: str) -> int:
    return int(identity.rsplit("/", 2)[1])


def is_local(identity: str) -> bool:
    return identity.startswith(machine() + "/")


def find(identity: str) -> psutil.Process | None:
    """The process, if it is on this machine and has not ended."""
    if not is_local(identity):
        return None
    _, pid, started = identity.rsplit("/", 2)
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(int(pid))
        same = _start_of(process) == started
        # A killed process shows as a zombie while its last threads are still leaving.
        if same and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1):
            return process
    return None


def died_here(identity: str) -> bool:
    """Whether a process of this machine has ended.

    False for a process on another machine, whose death shows only when its lease lapses.
    """
    return is_local(identity) and find(identity) is None
