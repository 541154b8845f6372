"""A thread of Arrow's that lets go of a Python object while Python ends aborts the process."""

import subprocess
import sys

# Arrow's threads get the processor last, and then wait for the interpreter's lock until the end.
RACE = """
import os, signal, sys, time
from pathlib import Path
import numpy as np, pyarrow
from batchmill.storage.formats import entries, pack

listed, parts = entries.Entries.blank(1), [b"result"]
listed.describe(parts)
Path("pack").write_bytes(b"".join(pack.pack_bytes(listed, parts)))

def read():
    assert pack.read_parts(Path("pack"), listed, np.arange(1)) == parts

for _ in range(20):
    if not (child := os.fork()):
        signal.alarm(60)
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        read()
        for thread in {*map(int, os.listdir("/proc/self/task"))} - {os.getpid()}:
            os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
        sys.setswitchinterval(5)
        read()
        busy_until = time.monotonic() + 0.05
        while time.monotonic() < busy_until:
            pass
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
"""


def test_a_process_ends_cleanly_right_after_reading_a_pack(tmp_path):
    ran = subprocess.run([sys.executable, "-c", RACE], cwd=tmp_path, capture_output=True)
    assert ran.returncode == 0, ran.stderr.decode()
