"""Whatever happens in whichever order, the files agree with a plain dictionary."""

import concurrent.futures
import contextlib
import itertools
import json
import os
import shutil
import signal

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from toy_tasks import ShoutShards, ShoutTable

from batchmill import api
from batchmill.common import chunk_size
from batchmill.common.failpoints import Failpoint
from batchmill.db import Ledger

JOBS = st.sampled_from("ab")
IDS = st.integers(0, 23).map("r{}".format)
PICK = st.integers(0, 99)
BATCH_SIZES = st.sampled_from([None, 1, 3])
KILL_POINTS = st.sampled_from(Failpoint)


class Machine(RuleBasedStateMachine):
    """Two jobs write one folder of shards, and a third keeps a table of the first one's texts."""

    def __init__(self, folder, ledger_url):
        super().__init__()
        folder.mkdir()
        self.folder, self.url, self.ledger = folder, ledger_url, Ledger(ledger_url)
        self.shards, self.table = folder / "shards", folder / "table/all.txt"
        self.texts = {f"r{number}": f"text {number}" for number in range(24)}
        self.inputs = {"a": [f"r{n}" for n in range(10)], "b": [f"r{n}" for n in range(6, 16)]}
        self.edits = itertools.count()
        self.rows, self.lines = {}, None
        self.listed, self.departed = {"a": {}, "b": {}}, {"a": set(), "b": set()}
        self.jobs = {}

    def teardown(self):
        self.ledger.close()

    def task(self, name):
        file = self.folder / f"{name}.jsonl"
        rows = ({"id": key, "text": self.texts[key]} for key in self.inputs[name])
        content = "".join(json.dumps(row) + "\n" for row in rows)
        if not file.exists() or file.read_text() != content:
            file.write_text(content)
        return ShoutShards(input=file, output=self.shards)

    def table_task(self):
        file = self.folder / "lines.txt"
        file.write_text("".join(f"{self.texts[key]}\n" for key in self.inputs["a"]))
        return ShoutTable(input=file, output=self.table)

    def run(self, task, **settings):
        job = api.run(task, ledger=self.ledger, workers=0, **settings)
        assert job.outcome.exit_code == 0, job.outcome
        return job

    def expect(self, name, *, prune=False):
        """What a finished job has done to the folder."""
        own, other = self.inputs[name], "b" if name == "a" else "a"
        self.departed[name] = (self.departed[name] | set(self.listed[name])) - set(own)
        self.listed[name] = {key: self.texts[key].upper() for key in own}
        self.rows |= self.listed[name]
        for key in self.departed[name] - set(self.listed[other]) if prune else ():
            self.rows.pop(key, None)
            self.departed[name].discard(key)

    def stale(self, name):
        return sum(self.rows.get(key) != self.texts[key].upper() for key in self.inputs[name])

    @initialize()
    def begin(self):
        self.run_one("a", None, prune=False)

    @rule(key=IDS)
    def edit(self, key):
        self.texts[key] = f"edit {next(self.edits)}"

    @rule(name=JOBS, key=IDS, place=PICK)
    def add(self, name, key, place):
        if key not in (own := self.inputs[name]):
            own.insert(place % (len(own) + 1), key)

    @rule(name=JOBS, place=PICK, count=st.integers(1, 5))
    def remove(self, name, place, count):
        if len(own := self.inputs[name]) > count:
            del own[place % len(own) : place % len(own) + count]

    @rule(name=JOBS, batch_size=BATCH_SIZES, prune=st.booleans())
    def run_one(self, name, batch_size, prune):
        task, stale, before = self.task(name), self.stale(name), set(self.rows)
        plan = api.plan(task, ledger=self.ledger, prune=prune)
        job = self.jobs[name] = self.run(task, batch_size=batch_size, prune=prune)
        self.expect(name, prune=prune)
        assert plan.to_run == job.outcome.computed == stale
        assert plan.to_prune == job.pruned == len(before - set(self.rows))
        assert job.outcome.done == job.outcome.total == len(self.inputs[name])

    @rule(batch_size=BATCH_SIZES)
    def run_both_at_once(self, batch_size):
        with concurrent.futures.ThreadPoolExecutor() as threads:
            tasks = {name: self.task(name) for name in "ab"}
            begun = {
                n: threads.submit(self.run, t, batch_size=batch_size) for n, t in tasks.items()
            }
        for name, job in begun.items():
            self.jobs[name] = job.result()
            self.expect(name)

    @rule(batch_size=BATCH_SIZES)
    def run_table(self, batch_size):
        lines = [self.texts[key].upper() for key in self.inputs["a"]]
        job = self.run(self.table_task(), batch_size=batch_size)
        assert job.outcome.computed == len(set(lines) - set(self.lines or ()))
        self.lines = lines

    @rule(
        name=st.sampled_from("abt"),
        key=IDS,
        point=KILL_POINTS,
        nth=st.integers(0, 2),
    )
    def kill_and_resume(self, name, key, point, nth):
        own = self.inputs["a" if name == "t" else name]
        for each in [key, *own[:3]]:
            self.edit(each)
        task = self.table_task() if name == "t" else self.task(name)
        run_until_killed(task, self.ledger, point, nth)
        self.read_shards()  # Even now, each file is whole and no row is doubled.
        job = self.run(task)
        if name == "t":
            before, self.lines = self.lines or (), [self.texts[key].upper() for key in own]
            assert job.outcome.computed <= len(set(self.lines) - set(before))
        else:
            assert job.outcome.computed <= self.stale(name)
            self.jobs[name] = job
            self.expect(name)

    @precondition(lambda self: self.jobs)
    @rule(pick=PICK, harm=st.sampled_from(["delete", "drop", "change", "double", "alien", "copy"]))
    def damage_and_repair(self, pick, harm):
        self.run_both_at_once(None)
        needed = self.listed["a"].keys() | self.listed["b"].keys()
        files = [f for f in sorted(self.shards.iterdir()) if needed & rows_in(f).keys()]
        file = files[pick % len(files)]
        label, first, *rest = file.read_text().splitlines(keepends=True)
        key = json.loads(first)[0]
        lost = {"delete": rows_in(file).keys(), "drop": {key}, "change": {key}}.get(harm, set())
        lines = {
            "drop": rest,
            "change": [json.dumps([key, "WRONG"]) + "\n", *rest],
            "double": [first, *rest, first],
            "alien": [first, *rest, '["alien", "X"]\n'],
        }
        if harm == "delete":
            file.unlink()
        elif harm == "copy":
            shutil.copy(file, file.with_name("part-copy.jsonl"))
        else:
            file.write_text("".join([label, *lines[harm]]))
        assert any(job.verify().damaged for job in self.jobs.values())
        for job in self.jobs.values():
            job.verify(repair=True)
            job.resume(workers=0)
        for job in self.jobs.values():
            assert not job.verify().damaged
        self.rows = {k: text for k, text in self.rows.items() if k in needed or k not in lost}

    @precondition(lambda self: self.jobs)
    @rule(pick=PICK)
    def forget(self, pick):
        name = sorted(self.jobs)[pick % len(self.jobs)]
        self.jobs.pop(name).forget()
        self.listed[name], self.departed[name] = {}, set()

    def read_shards(self):
        found = [row for file in self.shards.glob("part-*") for row in rows_in(file, list)]
        assert len(dict(found)) == len(found)
        return dict(found)

    @invariant()
    def files_agree(self):
        assert self.read_shards() == self.rows
        assert not list(self.folder.rglob(".batchmill"))
        if self.lines is not None:
            assert self.table.read_text().splitlines() == self.lines


def rows_in(file, kind=dict):
    return kind(map(json.loads, file.read_text().splitlines()[1:]))


def run_until_killed(task, ledger, point, nth, **settings):
    """Run a task in a forked process, which dies when it reaches the failpoint for the nth time."""

    def die_at_last():
        if next(calls) == nth:
            os.kill(os.getpid(), signal.SIGKILL)

    calls = itertools.count()
    ledger.close()  # No connection may cross the fork.
    if not (pid := os.fork()):
        with contextlib.suppress(BaseException), point.calling(die_at_last):
            api.run(task, ledger=ledger.url, workers=0, batch_size=2, **settings)
        os._exit(0)
    os.waitpid(pid, 0)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_the_files_agree_with_a_dictionary_at_every_rest(mill, database, request, monkeypatch):
    def machine():
        folder = mill.folder / f"example-{next(examples)}"
        if database == "sqlite":
            return Machine(folder, f"sqlite:///{folder}/ledger.sqlite")
        return Machine(folder, request.getfixturevalue("postgres").new_database())

    monkeypatch.setattr(chunk_size, "ROWS", 4)
    examples = itertools.count()
    count = int(os.environ.get("STATE_MACHINE_EXAMPLES", 4))
    chosen = settings(max_examples=count, stateful_step_count=20, phases=[Phase.generate])
    run_state_machine_as_test(machine, settings=chosen)
