"""Runs `batchmill` commands in forks of one interpreter that has done the imports.

Imports take a second for each command and for each of its worker children, and the tests give a
thousand commands. A command that needs another interpreter, or that a test signals, is started as
the real program instead.
"""

import functools
import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import threading

_PRELOADED = (
    *("alembic.command", "alembic.config", "psycopg", "rich.progress"),
    *("pandas", "pyarrow.compute", "pyarrow.csv", "pyarrow.parquet", "numpy.random"),
    *("batchmill.api", "batchmill.api.local", "batchmill.api.submit", "batchmill.api.trial"),
    *("batchmill.cli.main", "batchmill.scheduler.broker", "batchmill.tasks.rows.function"),
)
_CHILDREN = 2
# Any other variable may have its effect as the interpreter starts, or during those imports.
_READ_LATER = ("AWS_", "BATCHMILL_", "PYTEST_", "TOY_", "XDG_")


def _read_early(environment):
    return {
        name: value
        for name, value in environment.items()
        if not name.startswith(_READ_LATER) or name == "BATCHMILL_CHUNK_ROWS"
    }


class ForkServer:
    def __init__(self):
        self._environment = _read_early(os.environ)

    def suits(self, environment):
        return _read_early(environment) == self._environment

    @functools.cached_property
    def _server(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, "-P", __file__], env=self._environment, **pipes)

    def start(self, arguments, folder, environment, logs):
        """Gives the id of the process, which leads a session of its own."""
        os.umask(umask := os.umask(0))  # Only setting it tells what it is.
        request = [arguments, folder, environment, umask, logs]
        print(json.dumps(request, default=str), file=self._server.stdin, flush=True)
        return int(self._server.stdout.readline())

    def wait(self):
        """Gives the exit code of the command that was started last."""
        return int(self._server.stdout.readline())


class _Child:
    """A worker child of the command, with as much of `subprocess.Popen` as the pool uses."""

    def __init__(self):
        reading, writing = os.pipe()
        self.pid, self.returncode, self._waiting = os.fork(), None, threading.Lock()
        if self.pid:
            os.close(reading)
            self.stdin = os.fdopen(writing, "wb", buffering=0)
            return
        os.dup2(reading, 0)
        os.dup2(2, 1)
        os.closerange(3, 256)
        if line := sys.stdin.buffer.readline():
            environment, folder = json.loads(line)
            os.environ.clear()
            os.environ.update(environment)
            os.chdir(folder)
            sys.modules["numpy.random"].seed()
            sys.modules["batchmill.worker.service.child"].main()
        os._exit(0)

    def begin(self):
        self.stdin.write(json.dumps([dict(os.environ), os.getcwd()]).encode() + b"\n")
        return self

    def poll(self, flags=os.WNOHANG):
        with self._waiting:
            if self.returncode is None and (ended := os.waitpid(self.pid, flags))[0]:
                self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def wait(self):
        return self.poll(0)

    def kill(self):
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stdin.close()
        self.wait()


def _serve():
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # A collection in a fork would copy every page.
    while request := sys.stdin.readline():
        if (pid := os.fork()) == 0:
            _become_the_command(*json.loads(request))
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


def _become_the_command(arguments, folder, environment, umask, logs):
    os.setsid()
    os.umask(umask)
    os.chdir(folder)
    os.environ.update(environment)
    for number, path in enumerate([os.devnull, *logs]):
        os.dup2(opened := os.open(path, os.O_RDWR | os.O_CREAT), number)
        os.close(opened)
    sys.modules["numpy.random"].seed()
    spawning = sys.modules["batchmill.worker.service.spawning"]
    # Now, since a process must not fork once it has threads.
    children, start = [_Child() for _ in range(_CHILDREN)], spawning._start
    spawning._start = lambda *flags: children.pop().begin() if children else start(*flags)
    sys.argv = arguments
    sys.modules["batchmill.cli.main"].main()


if __name__ == "__main__":
    _serve()
