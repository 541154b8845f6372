"""Driving batchmill as a user does: real commands and real workers, in a folder of their own."""

import contextlib
import functools
import itertools
import json
import os
import re
import signal
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

import psutil
from services import wait_until

from batchmill import api
from batchmill.db import Ledger

REPOSITORY = Path(__file__).parents[1]
PROGRAMS = Path(sys.executable).parent
TOYS = Path(__file__).with_name("toy_tasks.py")
PROGRESS = re.compile(r"job \d+ \S+: [\d,]+/")
SHORT_LEASE = {"BATCHMILL_LEASE_SECONDS": "1.5"}


class Logged:
    """What a command has printed."""

    def __init__(self, log):
        self._logs = log.with_suffix(".out"), log.with_suffix(".err")

    out = property(lambda self: self._logs[0].read_text())
    err = property(lambda self: self._logs[1].read_text())
    text = property(lambda self: self.out + self.err)
    json = property(lambda self: json.loads(self.out))

    def expect(self, code):
        assert code in (None, self.returncode), f"exit {self.returncode}\n{self.text}"
        return self


class Forked(Logged):
    """A command that the fork server has run to its end."""

    def __init__(self, server, arguments, folder, environment, log):
        super().__init__(log)
        pid = server.start(list(map(str, arguments)), folder, environment, self._logs)
        try:
            self.returncode = server.wait()
        except BaseException:  # The test has timed out.
            os.killpg(pid, signal.SIGKILL)
            server.wait()
            print(arguments, self.text[-4000:])
            raise


class Process(Logged):
    """A command in a process group of its own."""

    def __init__(self, arguments, folder, settings, log):
        super().__init__(log)
        with open(self._logs[0], "wb") as out, open(self._logs[1], "wb") as err:
            self.popen = subprocess.Popen(
                list(map(str, arguments)),
                cwd=folder,
                env=os.environ | settings,
                stdin=subprocess.PIPE,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    returncode = property(lambda self: self.popen.returncode)

    def finish(self, code=0, stdin=b"", seconds=240):
        self.popen.communicate(stdin, timeout=seconds)
        return self.expect(code)

    def signal_all(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.popen.pid, number)

    def kill(self):
        family = []
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.popen.poll() is None:
                family = psutil.Process(self.popen.pid).children(recursive=True)
        self.signal_all(signal.SIGKILL)
        self.popen.wait()
        self.popen.stdin.close()
        wait_until(lambda: not any(map(is_alive, family)), what="the children to die")


def _has_stopped(tasks):
    """A signal reaches each thread of a process in its own time."""
    try:
        return all(file.read_text().rpartition(") ")[2][0] in "TZ" for file in tasks.glob("*/stat"))
    except OSError:
        return False


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_gone(pids):
    def is_running(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            return is_alive(psutil.Process(pid))

    wait_until(lambda: not any(map(is_running, pids)), seconds=20, what="processes to end")


def _command(arguments):
    is_toy_run = " ".join(map(str, arguments)).startswith("run shout")
    if is_toy_run and "--workers" not in arguments:  # Starting children is most of its cost.
        arguments = (*arguments, "--workers", 1)
    return [PROGRAMS / "batchmill", *arguments]


class Mill:
    def __init__(self, folder, ledger_url, fork_server=None):
        self.folder, self._fork_server = folder, fork_server
        self.input, self.output, self.signs = (
            folder / "rows.jsonl",
            folder / "out",
            folder / "signs",
        )
        self.signs.mkdir()
        self.processes = []
        self._logs = (self.signs / f"process-{number}" for number in itertools.count())
        self.settings = {
            "BATCHMILL_TASKS": ",".join(
                f"{TOYS}:{name}" for name in ("Shout", "ShoutLines", "ShoutShards", "ShoutFiles")
            ),
            "TOY_SIGNS": str(self.signs),
            "XDG_STATE_HOME": str(folder / "state"),
        }
        self.use_ledger(ledger_url)

    def use_ledger(self, url):
        self.ledger_url = self.settings["BATCHMILL_LEDGER"] = url

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            if process.popen.returncode is None:
                process.kill()
                print(process.popen.args, process.text[-4000:])
        if "ledger" in vars(self):
            self.ledger.close()

    @functools.cached_property
    def ledger(self):
        return Ledger(self.ledger_url)

    def job(self, job_id=None):
        return api.job(job_id, ledger=self.ledger)

    def spawn(self, *arguments, cwd=None, **settings):
        folder, log = cwd or self.folder, next(self._logs)
        self.processes.append(Process(arguments, folder, self.settings | settings, log))
        return self.processes[-1]

    def start(self, *arguments, **settings):
        return self.spawn(*_command(arguments), **settings)

    def __call__(self, *arguments, code=0, cwd=None, **settings):
        server, environment = self._fork_server, os.environ | self.settings | settings
        is_main_thread = threading.current_thread() is threading.main_thread()
        if not (server and server.suits(environment) and is_main_thread):
            return self.start(*arguments, cwd=cwd, **settings).finish(code)
        folder, log = cwd or self.folder, next(self._logs)
        return Forked(server, _command(arguments), folder, environment, log).expect(code)

    def json(self, *arguments, code=0, **settings):
        return self(*arguments, "--json", code=code, **settings).json

    def refuses(self, *arguments, code=2, **settings):
        """The one line with which a command gives up."""
        lines = self(*arguments, code=code, **settings).text.splitlines()
        (line,) = itertools.filterfalse(PROGRESS.match, lines)
        return line

    def worker(self, queue="cpu", *options, before=(), **settings):
        name = f"worker{len(self.processes)}@test"
        command = [
            *before,
            PROGRAMS / "celery",
            "-A",
            "batchmill.worker",
            "worker",
            "-Q",
            queue,
            "-n",
            name,
        ]
        quick = ["-l", "info", "--without-mingle", "--without-gossip"]
        return self.spawn(*command, *quick, *(options or ["-c", "1"]), **settings)

    def ready(self, *workers):
        wait_until(lambda: all("ready." in worker.text for worker in workers), what="workers")

    def freeze(self, worker):
        """Stop a worker, but not inside a transaction: on SQLite that would stop everyone."""
        while True:
            worker.signal_all(signal.SIGSTOP)
            if self.ledger_url.startswith("postgres"):
                return
            family = psutil.Process(worker.popen.pid).children(recursive=True)
            threads = [
                Path(f"/proc/{p}/task") for p in [worker.popen.pid, *(c.pid for c in family)]
            ]
            wait_until(
                lambda threads=threads: all(map(_has_stopped, threads)), what="the worker to stop"
            )
            probe = sqlite3.connect(self.ledger_url.removeprefix("sqlite:///"), timeout=0.5)
            try:
                probe.execute("BEGIN IMMEDIATE")
                return
            except sqlite3.OperationalError:
                worker.signal_all(signal.SIGCONT)
            finally:
                probe.close()

    def shout(self, rows=None):
        """The arguments of the toy task; with `rows`, a number or a dict, written as its input."""
        if rows is not None:
            self.rows = (
                {f"r{n}": f"text {n}" for n in range(rows)} if isinstance(rows, int) else rows
            )
            lines = (
                json.dumps({"id": key, "text": text}) + "\n" for key, text in self.rows.items()
            )
            self.input.write_text("".join(lines))
        return ["shout", "--input", self.input, "--output", self.output]

    def outputs(self):
        """All that lies in the output, hidden stagings too, but for the store of a table."""
        hidden = self.output / ".batchmill"
        stores = [path for path in hidden.glob("*") if path.suffix == ".txt"]
        return {
            str(path.relative_to(self.output)): path.read_text() if path.is_file() else None
            for path in self.output.rglob("*")
            if not (any(map(path.is_relative_to, stores)) or (stores and path == hidden))
        }

    def tables(self):
        """The files in the output, without the stores beside them."""
        return {file.name: file.read_text() for file in self.output.glob("*.txt")}

    def shard_rows(self):
        """The rows of the toy task's shards, of which none may be doubled."""
        files = sorted(self.output.glob("part-*"))
        rows = [json.loads(line) for file in files for line in file.read_text().splitlines()[1:]]
        assert len(dict(rows)) == len(rows)
        return dict(rows)

    def assert_whole(self, but=()):
        assert self.outputs() == {
            f"{k}.txt": text.upper() for k, text in self.rows.items() if k not in but
        }

    def events(self, kind):
        """What the toy tasks have logged, such as each "load" and each "compute"."""
        log = self.signs / kind
        return log.read_text().splitlines() if log.exists() else []

    def await_event(self, kind, count=1):
        return wait_until(lambda: self.events(kind)[count - 1 :], what=f"event {kind}")[0]

    def sign(self, name, text=""):
        (self.signs / name).write_text(text)
