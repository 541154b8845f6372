"""Runs `batchmill` commands in forks of one interpreter that has done the imports.

Imports take a second for each command, and the tests give a thousand commands. A command that
needs another interpreter, or that a test signals, is started as the real program instead.
"""

import functools
import importlib
import json
import os
import subprocess
import sys

_PRELOADED = (
    *("alembic.command", "alembic.config", "psycopg", "rich.progress"),
    *("batchmill.api", "batchmill.api.local", "batchmill.cli.main"),
)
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


def _serve():
    for name in _PRELOADED:
        importlib.import_module(name)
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
    sys.argv = arguments
    sys.modules["batchmill.cli.main"].main()


if __name__ == "__main__":
    _serve()
