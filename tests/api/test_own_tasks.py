"""A user's own task: from a file, a script or a notebook, and as it is edited."""

import json
import sys

import make_samples
import pytest
from harness import REPOSITORY
from services import wait_until

from batchmill import api
from batchmill.tasks import Task

EXAMPLES = REPOSITORY / "examples"
SOURCE = '''
from pathlib import Path
from typing import Literal
from batchmill.tasks import Artifact, Record, Task

MARK = "!"

class Greet(Task):
    """Greet people."""

    output: Path
    people: list[str] = ["ann", "bo"]
    """Whom to greet."""
    tone: Literal["warm", "dry"] = "warm"
    loud: bool = True

    def records(self):
        return [Record(person) for person in self.people]

    def process(self, model, batch):
        print("chatter")
        for record in batch:
            text = f"{self.tone} {record.key}{MARK * (3 // len(record.key.strip('0')))}"
            yield Artifact(record, record.key, text.upper() if self.loud else text)
'''
GREET = ["greet.py:Greet", "--output", "out"]


@pytest.fixture
def source(mill):
    (mill.folder / "greet.py").write_text(SOURCE)
    return mill.folder / "greet.py"


def test_flags_and_help_come_from_the_fields(mill, source):
    text = mill("run", GREET[0], "--help").out
    assert all(
        words in text for words in ["Greet people.", "Whom to greet.", "[warm|dry]", "--no-loud"]
    )
    assert mill.json("run", *GREET, "--people", "cy", "di", "--tone=dry", "--no_loud")["done"] == 2
    assert mill.outputs() == {"cy": "dry cy!", "di": "dry di!"}
    assert "--output is required" in mill.refuses("run", GREET[0])
    assert "--end" in mill.refuses("run", *GREET, "--end", "many")
    assert "Did you mean t5-encode?" in mill.refuses("run", "t5_encod")


def test_an_edit_of_the_code_is_noticed_and_the_user_chooses(mill, source):
    mill("run", *GREET)
    source.write_text(SOURCE.replace("Greet people.", "Say hello.") + "\n# A comment.\n")
    assert mill.json("plan", *GREET)["to_run"] == 0
    source.write_text(SOURCE.replace('"!"', '"?"'))
    assert mill.json("plan", *GREET)["reasons"] == {"code changed": 2}
    assert "--keep" in mill.refuses("run", *GREET)
    assert (
        mill.json("run", *GREET, "--keep")["computed"] == mill.json("run", *GREET)["computed"] == 0
    )
    source.write_text(SOURCE.replace('"!"', '"."'))
    assert mill.json("run", *GREET, "--overwrite")["computed"] == 2
    assert mill.outputs() == {"ann": "WARM ANN.", "bo": "WARM BO."}


def test_a_limit_shows_tracebacks_and_a_debugger_opens_on_request(mill, source):
    task = [*GREET, "--people", "0", "ann", "bo", "--limit", 2]
    assert 'greet.py", line 23, in process' in mill("run", *task, code=1).out
    assert list(mill.outputs()) == ["ann"]
    assert "(Pdb) '0'" in mill.start("run", *task, "--debug").finish(1, b"p record.key\nc\n").out


def test_a_worker_never_runs_code_that_a_job_names(sqlite_cluster, source):
    mill = sqlite_cluster
    source.write_text(SOURCE + f"import os; open({str(mill.signs / 'imported')!r}, 'a').write('x')")
    mill("enqueue", *GREET)
    mill.worker("gpu")
    wait_until(lambda: "BATCHMILL_TASKS" in "".join(mill.job().status().faults))
    assert (mill.signs / "imported").read_text() == "x"
    mill.worker("gpu", BATCHMILL_TASKS=f"{source}:Greet")
    mill("wait")
    assert sorted(mill.outputs()) == ["ann", "bo"]


@pytest.mark.parametrize("in_a_file", [True, False], ids=["script", "notebook"])
def test_the_api_takes_a_task_from_the_main_module(mill, source, in_a_file):
    program = SOURCE + (
        "from batchmill import api\n"
        "task = Greet(output='out')\n"
        "print(api.plan(task).to_run, api.run(task), api.run(task).status().computed)\n"
    )
    source.write_text(program)
    ran = mill.spawn(sys.executable, *([source] if in_a_file else ["-c", program])).finish()
    assert ran.out == "2 <Job 1 greet: finished, 2 of 2 done, 0 failed> 0\n"


def test_a_task_is_found_through_an_entry_point(mill, source):
    (mill.folder / "greet-1.dist-info").mkdir()
    (mill.folder / "greet-1.dist-info/METADATA").write_text("Name: greet\nVersion: 1\n")
    (mill.folder / "greet-1.dist-info/entry_points.txt").write_text(
        "[batchmill.tasks]\nhi = greet:Greet\n"
    )
    mill.settings["PYTHONPATH"] = str(mill.folder)
    assert "Greet people." in mill("tasks").out
    assert mill.json("run", "hi", "--output", "out")["done"] == 2


def test_mistakes_in_a_task_are_named(mill, source):
    with pytest.raises(api.InputError, match="batch_size"):
        type("Mine", (Task,), {"__annotations__": {"batch_size": int}, "__module__": __name__})
    source.write_text(SOURCE.replace("Artifact(record, ", "(record, "))
    assert "Yield Artifact" in mill("run", *GREET, code=2).out


def test_the_sentiment_example(mill):
    make_samples.text(mill.folder)
    mill("run", f"{EXAMPLES}/sentiment.py:sentiment", "--input", "reviews", "--output", "out.json")
    rows = json.loads((mill.folder / "out.json").read_text())
    labels = {row["id"]: row["label"] for row in rows}
    assert labels == {"kettle.txt": "POSITIVE", "toaster.txt": "NEGATIVE"}


def test_the_enqueue_and_slurm_examples(sqlite_cluster):
    mill, model = sqlite_cluster, "google/flan-t5-small"
    make_samples.text(mill.folder)
    first = {"SLURM_ARRAY_TASK_ID": "1", "ROWS_PER_SLICE": "10"}
    mill.spawn(EXAMPLES / "slurm_array.sh", "captions", "--model", model, **first).finish()
    enqueue = mill.spawn(sys.executable, EXAMPLES / "enqueue_corpus.py", model, "captions")
    wait_until(lambda: mill.job().row().queue)
    worker = mill.spawn(
        EXAMPLES / "slurm_workers.sh", SLURM_JOB_ID="7", BATCHMILL_EXIT_WHEN_IDLE="1"
    )
    assert enqueue.finish().out == "captions: 24 of 24 done, 14 of them now\n"
    worker.finish(seconds=60)
