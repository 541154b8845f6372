"""Ending every process that a dead worker child has started, however indirectly.

The child sets its limit on file locks, which Linux has ignored since 2.4, to a number of its own.
Every descendant inherits that mark through fork and exec, and keeps it in a new session too. A
process group would not do: the child must stay in its worker's, which terminals and Slurm signal.

Run as a script, this waits for its parent to end, and then sweeps. It imports only the standard
library, so that it costs next to nothing.
"""

import contextlib
import os
import resource
import signal
import sys
import time

RLIMIT_LOCKS = 10
_POLL_SECONDS = 0.1


def sweep(mark: int) -> None:
    met = {os.getpid()}
    while found := [pid for pid in _marked(mark) if pid not in met]:
        met.update(found)
        for pid in found:
            with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as command:
                # Spare the resource tracker: it removes the others' semaphores, and then exits.
                if b"multiprocessing.resource_tracker" not in command.read():
                    os.kill(pid, signal.SIGKILL)


def _marked(mark: int) -> list[int]:
    found = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if resource.prlimit(pid, RLIMIT_LOCKS)[0] == mark:
                found.append(pid)
    return found


if __name__ == "__main__":
    parent, own_mark = map(int, sys.argv[1:])
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    sweep(own_mark)
