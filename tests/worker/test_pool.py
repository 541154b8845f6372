"""When `run` starts another child."""

import json

from harness import REPOSITORY
from services import wait_until

CHAIN = """
from batchmill.tasks import task
from chain_tasks import clean
from toy_tasks import wait_at


class WritesSlowly(clean):
    name = "writes-slowly"

    def gather(self, path, members):
        wait_at("write")
        return super().gather(path, members)


@task
def measure(clean):
    return {"length": len(clean)}


last = measure(input=WritesSlowly(input="rows.jsonl", output="1.jsonl"), output="2.jsonl")
"""


def test_one_row_that_waits_behind_a_long_write_gets_a_child(mill):
    (mill.folder / "chain.py").write_text(CHAIN)
    mill.input.write_text('{"id": "a", "text": "four"}')
    running = mill.start(
        "run", "chain.py:last", "--workers", 2, PYTHONPATH=str(REPOSITORY / "tests")
    )
    mill.await_event("at-write")
    wait_until((last := mill.folder / "2.jsonl").exists, what="the later step's table")
    assert not (mill.folder / "1.jsonl").exists()
    mill.sign("open-write")
    running.finish()
    assert json.loads(last.read_text())["length"] == 4
