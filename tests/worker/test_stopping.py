"""A full disk and a SIGTERM each end a process in good order."""

import os
import signal

import psutil
import pytest
from services import wait_until
from sqlalchemy import Engine, event

from batchmill import api
from batchmill.db import LedgerFull
from batchmill.tasks import task


def test_a_full_disk_under_the_ledger_stops_a_run_with_one_message(mill, caplog):
    calls, is_full = [], []

    @task
    def fill(text):
        calls.append(text)
        is_full.extend([True] * (len(calls) == 20))
        return {"upper": text.upper()}

    def refuse_to_grow(db):
        db.connection.execute(f"PRAGMA max_page_count = {1 if is_full else 1 << 30}")

    (mill.folder / "in.csv").write_text("text\n" + "".join(f"row {n}\n" for n in range(2000)))
    arguments = {"input": mill.folder / "in.csv", "output": mill.folder / "out.csv", "workers": 0}
    event.listen(Engine, "begin", refuse_to_grow)
    try:
        with pytest.raises(LedgerFull, match="free some space"):
            api.run(fill, batch_size=10, **arguments)
        assert not caplog.records and len(calls) < 2000
        is_full.clear()
        assert api.run(fill, **arguments).outcome.done == 2000
    finally:
        event.remove(Engine, "begin", refuse_to_grow)


SLOW = """
import time
from batchmill.tasks import task

@task
def slow(text):
    with open("calls.log", "a") as log:
        print(text, file=log)
    time.sleep(0.05)
    return {"upper": text.upper()}
"""


def test_sigterm_to_a_whole_worker_saves_its_answers_and_prints_no_traceback(sqlite_cluster):
    mill = sqlite_cluster
    (mill.folder / "slow.py").write_text(SLOW)
    (mill.folder / "in.csv").write_text("text\n" + "".join(f"row {n}\n" for n in range(2000)))
    worker = mill.worker(BATCHMILL_TASKS="slow.py:slow")
    mill("enqueue", "slow.py:slow", "--input", "in.csv", "--output", "out.csv")
    wait_until(lambda: mill.job().status().done)
    for process in [parent := psutil.Process(worker.popen.pid), *parent.children()]:
        os.kill(process.pid, signal.SIGTERM)  # As systemd and Slurm do.
    assert "Traceback" not in worker.finish(seconds=60).text
    assert mill.job().status().done == len((mill.folder / "calls.log").read_text().splitlines())
