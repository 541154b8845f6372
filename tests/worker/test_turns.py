"""How long a child stays at a job, and how much it holds at a time."""

import itertools
import math
import sys
import tracemalloc
import types
from pathlib import Path

from services import wait_until

from batchmill import api
from batchmill.db import Scope
from batchmill.tasks import Artifact, Record, Task
from batchmill.tasks.registry import find_task
from batchmill.worker.attempt import turn
from batchmill.worker.helpers import contents
from batchmill.worker.service.devices import new_child
from batchmill.worker.service.supervisor import WorkerInfo

MB = 1 << 20


class Frames(Task):
    output: Path

    def records(self):
        return [Record("whole"), Record("broken")]

    def process(self, model, batch):
        for record in batch:
            for number in range(40):
                size = -1 if (record.key, number) == ("broken", 30) else MB
                yield Artifact(record, f"{record.key}{number}", lambda size=size: bytes(size))


def test_a_turn_that_is_over_goes_on_unless_another_job_waits(mill, redis, monkeypatch):
    monkeypatch.setattr(turn, "_TURN_SECONDS", 1e-9)
    monkeypatch.setattr(turn, "_TURN_PER_LOAD", 0)
    monkeypatch.setattr(turn, "_TURNS_WHEN_ALONE", math.inf)
    mill.shout(30)
    tasks = [find_task("shout")(input=mill.input, output=mill.folder / name) for name in "ab"]
    job, other = (api.enqueue(task, broker=redis.url, batch_size=5) for task in tasks)
    worker_info = WorkerInfo(mill.ledger_url, "worker", str(mill.signs), ["cpu"], 1)
    turns = turn.Turns(new_child(worker_info, "cpu"))
    assert turns.take(job.row(), Scope()).records == 5
    other.pause()
    assert turns.take(job.row(), Scope()).records == 25


def test_deferred_artifacts_are_made_a_few_at_a_time_and_fail_together(mill, monkeypatch):
    monkeypatch.setattr(contents, "_BYTES_AT_ONCE", 2 * MB)
    api.run(Frames(output=mill.output), workers=0, limit=1)  # So that the imports are done.
    tracemalloc.start()
    try:
        job = api.run(Frames(output=mill.folder / "again"), workers=0)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 20 * MB
    assert [failure.key for failure in job.failures()] == ["broken"]
    assert {file.name[:5] for file in (mill.folder / "again").iterdir()} == {"whole"}


def test_work_on_files_starts_long_before_a_full_window_is_read(mill):
    class Copies(Task):
        folder: Path
        output: Path

        def records(self):
            for number in range(600):
                if number == 300 and self.output.exists():  # Not in the look before the job.
                    wait_until(lambda: any(self.output.glob("[0-9]*")), what="an artifact")
                yield Record.of_file(self.folder / str(number), outputs=[str(number)])

        def process(self, model, batch):
            return [
                Artifact(record, record.path.name, record.path.read_bytes()) for record in batch
            ]

    for number in range(600):
        mill.sign(str(number), "text")
    assert api.run(Copies(folder=mill.signs, output=mill.output), workers=1).status().done == 600


def test_a_run_that_was_suspended_while_it_read_its_status_goes_on_at_once(mill, monkeypatch):
    clock, rests = itertools.count(step=3600), []
    timer = types.SimpleNamespace(monotonic=clock.__next__, sleep=rests.append)
    monkeypatch.setattr(sys.modules[api.Job.__module__], "time", timer)
    mill.shout(3)
    api.run(find_task("shout")(input=mill.input, output=mill.output), workers=0, batch_size=1)
    mill.assert_whole()
    assert max(rests, default=0) <= 2
