"""Timing whole processes, and the memory of all that they start."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

HERE = Path(__file__).parent
PROGRAMS = Path(sys.executable).parent
BATCHMILL = PROGRAMS / "batchmill"
_SAMPLE_SECONDS = 0.5


@dataclass
class Measured:
    seconds: float
    peak_mb: float
    """Resident memory, summed over the process and its children."""
    output: str


def measure(*command, also=(), code=0, **settings):
    """`also` names processes that are already running, whose memory counts too."""
    os.sync()  # So that nobody pays for the writes of the one before.
    started, peak = time.perf_counter(), 0
    environment = os.environ | {"DO_NOT_TRACK": "1"} | {k: str(v) for k, v in settings.items()}
    process = subprocess.Popen(
        list(map(str, command)),
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    while True:
        try:
            output, errors = process.communicate(timeout=_SAMPLE_SECONDS)
            break
        except subprocess.TimeoutExpired:
            peak = max(peak, sum(map(_memory, [process.pid, *also])))
    seconds = time.perf_counter() - started
    assert code in (None, process.returncode), (
        f"{command} failed:\n{output[-1000:]}\n{errors[-3000:]}"
    )
    return Measured(seconds, peak / 1e6, output)


def in_turns(rounds, **contenders):
    """The quickest round of each. For close contests, which one slow spell would decide."""
    runs = [{name: start() for name, start in contenders.items()} for _ in range(rounds)]
    return {
        name: min((each[name] for each in runs), key=lambda ran: ran.seconds) for name in contenders
    }


def emptied(folder):
    """The folder, without what an earlier round has left in it."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def script(name, *arguments, **settings):
    """Run one function of rivals.py as a process. Like batchmill, it does not ask the hub."""
    return measure(
        sys.executable, HERE / "rivals.py", name, *arguments, HF_HUB_OFFLINE=1, **settings
    )


def run(work, *arguments, command="run", **settings):
    return measure(
        BATCHMILL, command, *arguments, BATCHMILL_LEDGER=work / "ledger.sqlite", **settings
    )


def start_up(job):
    """Time a job of one record, under that name. The first round warms the caches."""
    return in_turns(3, start_up=job)


def scaled_up(tenth, one):
    """The seconds of a whole job, from a tenth of it and from one record. Start-up counts once."""
    return one.seconds + 10 * max(0, tenth.seconds - one.seconds)


def _memory(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        return sum(member.memory_info().rss for member in [process, *process.children(True)])
    return 0


def figures(**measured):
    return {
        name: {"seconds": round(m.seconds, 2), "peak_mb": round(m.peak_mb)}
        for name, m in measured.items()
    }
