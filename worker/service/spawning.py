"""Starting the processes of the local pool. It imports little, so that it can be used first."""

import atexit
import os
import subprocess
import sys

from ..memory import allocator_settings

FOR_TABLES = "--for-tables"

_spares: list[tuple[object, subprocess.Popen[bytes]]] = []
"""Each with the surroundings that it has inherited."""


def start_spare(*, for_tables: bool) -> None:
    """Have a child do its imports while this process does its own, which takes as long."""
    _spares.append((_surroundings(), child := _start(*[FOR_TABLES] * for_tables)))
    atexit.register(child.kill)


def spawn() -> subprocess.Popen[bytes]:
    """A process that waits for its `ChildConfig` on stdin."""
    while _spares:
        inherited, child = _spares.pop()
        if inherited == _surroundings() and child.poll() is None:
            return child
        with child:
            child.kill()
    return _start()


def _surroundings() -> object:
    """Preparing a job runs the task's code, which may change them."""
    return dict(os.environ), os.getcwd()


def _start(*arguments: str) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-m", f"{__package__}.child", *arguments]
    settings = os.environ | allocator_settings()
    # What a task prints must not mix with --json on stdout.
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=2, bufsize=0, env=settings)
