"""Changes that no file's own signature shows, and computing again on request."""

import functools
import sys
import types
from pathlib import Path

import pytest
from test_rows import run, shards, table
from toy_tasks import Shout, ShoutLines, ShoutShards, ShoutTable

from batchmill import api
from batchmill.tasks import Artifact, InputError, Record, Task

NOTEBOOK = """
import functools
from math import floor as rounded
from pathlib import Path
from batchmill.tasks import Artifact, Record, Task

calls, WORDS, unused = [], {"a": ["one"]}, 1

@functools.cache
def decorate(text, *, mark="!"):
    return text + mark

def make(ending):
    return lambda text: text + ending

finish = make(".")

class Say(Task):
    output: Path
    times: int = 2

    @staticmethod
    def greeting():
        return "hello"

    def records(self):
        return [Record("a", outputs=["a"])]

    def process(self, model, batch, gap=" "):
        calls.append(batch)
        words = [self.greeting(), *WORDS["a"]] * rounded(self.times)
        yield Artifact(batch[0], "a", finish(decorate(gap.join(words))))
"""


@pytest.fixture
def run_cell(monkeypatch):
    notebook = types.ModuleType("notebook")
    monkeypatch.setitem(sys.modules, "notebook", notebook)

    def run_cell(code):
        exec(code, vars(notebook))
        return notebook.Say

    return run_cell


@pytest.mark.parametrize(
    "edit",
    [
        ('gap=" "', 'gap="-"'),
        ('"!"', '"?"'),
        ("one", "two"),
        ('"."', '";"'),
        ("hello", "bye"),
        ("= 2", "= 3"),
        ("floor as", "ceil as"),
    ],
)
def test_an_edit_of_what_a_notebooks_task_uses_is_noticed(mill, run_cell, edit):
    task = run_cell(NOTEBOOK)(output=mill.output)
    assert [run(task).outcome.computed for _ in range(2)] == [1, 0]
    assert api.plan(run_cell(NOTEBOOK.replace("}, 1", "}, 5"))(output=mill.output)).to_run == 0
    edited = run_cell(NOTEBOOK.replace(*edit))(output=mill.output)
    assert api.plan(edited).reasons == {"code changed": 1}


def test_so_is_another_cell_that_changes_a_value_under_the_same_class(mill, run_cell):
    task = run_cell(NOTEBOOK)(output=mill.output)
    run(task)
    run_cell("WORDS['a'].append('two')")
    run(task, overwrite=True)
    assert mill.outputs() == {"a": "hello one two hello one two!."}


def test_so_is_a_renamed_import_in_a_tasks_file(mill):
    command = ["say.py:Say", "--output", "out"]
    (mill.folder / "say.py").write_text(NOTEBOOK)
    mill("run", *command, "--workers", 0)
    (mill.folder / "say.py").write_text(NOTEBOOK.replace("floor as", "ceil as"))
    assert mill.json("plan", *command)["reasons"] == {"code changed": 1}


class JoinFolder(Task):
    folder: Path
    output: Path

    def records(self):
        return [Record.of_file(self.folder)]

    def process(self, model, batch):
        files = sorted(batch[0].path.rglob("*.txt"))
        yield Artifact(batch[0], "all", "".join(file.read_text() for file in files))


def test_a_change_deep_inside_a_records_folder_is_noticed(mill):
    (inner := mill.folder / "clip/frames").mkdir(parents=True)
    task = JoinFolder(folder=inner.parent, output=mill.output)
    for name, text, computed, whole in [
        ("a", "1", 1, "1"),
        ("a", "2", 1, "2"),
        ("a", "2", 0, "2"),
        ("b", "3", 1, "23"),
    ]:
        (inner / f"{name}.txt").write_text(text)
        assert run(task).outcome.computed == computed and mill.outputs() == {"all": whole}


@pytest.mark.parametrize("kind", [Shout, ShoutShards, ShoutTable, ShoutLines])
@pytest.mark.parametrize("is_resumed", [True, False], ids=["resume", "same-command"])
def test_recompute_replaces_the_matching_results_alone(any_mill, monkeypatch, kind, is_resumed):
    def results():
        if kind is ShoutShards:
            return sorted(any_mill.shard_rows().values())
        return sorted("\n".join(any_mill.tables().values()).split())

    words = ["a1", "b2", "a3", "c4", "d5"]
    is_table = issubclass(kind, ShoutLines)
    task = (
        table(any_mill, *words, kind=kind)
        if is_table
        else shards(any_mill, dict(enumerate(words)), kind=kind)
    )
    job = run(task)
    lower = functools.partialmethod(
        lambda self, original, r, content: original(self, r, content.lower()), kind.outcome
    )
    monkeypatch.setattr(kind, "outcome", lower)
    assert job.recompute(r'^"a') == 2
    if is_resumed:
        job.resume(workers=0)
    else:
        any_mill.input.touch()
        job = run(task, keep=True)  # This reads the input again.
    assert job.outcome.computed == 2 and results() == ["B2", "C4", "D5", "a1", "a3"]
    assert not job.verify().damaged and run(task, keep=True).outcome.computed == 0


def test_recompute_leaves_another_jobs_results_alone(mill):
    command = ["run", *mill.shout({"a": "one", "b": "two"}), "--workers", 0]
    mill(*command)
    assert mill.json("recompute", "--matching", "^a$", "--workers", 0)["computed"] == 1
    run(Shout(input=mill.input, output=mill.output, ending="!"), overwrite=True)
    for pattern, words in {".": "no longer job 1's", "(": "no regular expression"}.items():
        with pytest.raises(InputError, match=words):
            mill.job(1).recompute(pattern)
    assert mill.outputs() == {"a.txt": "ONE!", "b.txt": "TWO!"}
