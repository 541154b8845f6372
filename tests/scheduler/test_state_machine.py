"""Whatever happens in whichever order, the files agree with a plain dictionary."""

import concurrent.futures
import contextlib
import faulthandler
import itertools
import json
import os
import random
import shutil
import signal
import sys

import pytest
from chain_tasks import rows_in as rows_of_output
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
from batchmill.tasks import task

JOBS = st.sampled_from("ab")
IDS = st.integers(0, 23).map("r{}".format)
PICK = st.integers(0, 99)
BATCH_SIZES = st.sampled_from([None, 1, 3])
KILL_POINTS = st.sampled_from(Failpoint)


DRAWN = st.sampled_from(["drawn.jsonl", "drawn", "drawn-files/{id}.json"])


@task
def draw(ending):
    return {"number": random.SystemRandom().random(), "of": ending}


class Machine(RuleBasedStateMachine):
    """Two jobs write one folder of shards, and a third keeps a table of the first one's texts.

    A random function draws a number for those too, into each kind of output, and reads so little of
    them that many rows are equal.
    """

    def __init__(self, mill, folder, ledger_url):
        super().__init__()
        self.computed = lambda: mill.events("compute")
        folder.mkdir()
        self.folder, self.url, self.ledger = folder, ledger_url, Ledger(ledger_url)
        self.shards, self.table = folder / "shards", folder / "table/all.txt"
        self.texts = {f"r{number}": f"text {number}" for number in range(24)}
        self.inputs = {"a": [f"r{n}" for n in range(10)], "b": [f"r{n}" for n in range(6, 16)]}
        self.edits = itertools.count()
        self.rows, self.lines = {}, None
        self.listed = {"a": {}, "b": {}}
        self.stored, self.stored_lines, self.drawn = set(), set(), {}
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

    def consent(self, task, prune=False):
        """The flags that the command asks for, if any."""
        flags = {"prune": prune}
        while refusal := api.plan(task, ledger=self.ledger, **flags).refusal:
            flag = "overwrite" if "another input" in refusal else "prune"
            assert f"--{flag}" in refusal and not flags.get(flag)
            flags[flag] = True
        return flags

    def expect(self, name, *, prune=False):
        """What a finished job has done to the folder, and to its store."""
        own, other = self.inputs[name], "b" if name == "a" else "a"
        for key in self.listed[name].keys() - {*own, *self.listed[other]}:
            self.rows.pop(key, None)
        self.listed[name] = {key: self.texts[key].upper() for key in own}
        self.rows |= self.listed[name]
        self.stored |= self.listed[name].items()
        if prune:
            self.stored &= {*self.rows.items(), *self.listed[other].items()}

    def stale(self, name):
        return sum((key, self.texts[key].upper()) not in self.stored for key in self.inputs[name])

    @initialize()
    def begin(self):
        self.run_one("a", None, prune=False)

    @rule(key=IDS)
    def edit(self, key):
        self.texts[key] = f"edit {next(self.edits)}"

    @rule(key=IDS)
    def undo_edits(self, key):
        self.texts[key] = f"text {key[1:]}"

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
        flags = self.consent(task, prune)
        plan = api.plan(task, ledger=self.ledger, **flags)
        job = self.jobs[name] = self.run(task, batch_size=batch_size, **flags)
        self.expect(name, prune=flags["prune"])
        assert plan.to_run == job.outcome.computed == stale
        assert plan.left_the_input == len(before - set(self.rows))
        assert plan.to_prune == job.pruned
        assert job.outcome.done == job.outcome.total == len(self.inputs[name])

    @rule(batch_size=BATCH_SIZES)
    def run_both_at_once(self, batch_size):
        for name in "ab":  # Who removes a row that both have lost would depend on timing.
            if self.listed[name].keys() - {*self.inputs[name]}:
                self.run_one(name, None, prune=False)
        with concurrent.futures.ThreadPoolExecutor() as threads:
            settings = {"batch_size": batch_size, "overwrite": True}
            begun = {n: threads.submit(self.run, self.task(n), **settings) for n in "ab"}
        for name, job in begun.items():
            self.jobs[name] = job.result()
            self.expect(name)

    def drawing(self, output):
        rows = ({"id": key, "ending": self.texts[key][-1] in "02468"} for key in self.inputs["a"])
        (file := self.folder / "endings.jsonl").write_text(
            "".join(f"{json.dumps(r)}\n" for r in rows)
        )
        return draw(input=file, output=self.folder / output, shard_size=4)

    @rule(output=DRAWN, batch_size=BATCH_SIZES, prune=st.booleans())
    def run_random(self, output, batch_size, prune):
        task, path = self.drawing(output), self.folder / output
        flags = self.consent(task, prune)
        plan = api.plan(task, ledger=self.ledger, **flags)
        assert self.run(task, batch_size=batch_size, **flags).outcome.computed == plan.to_run
        if "{id}" in output:
            rows = [{"id": f.stem} | json.loads(f.read_text()) for f in path.parent.iterdir()]
        else:
            rows = rows_of_output(path)
        now, before = (
            {row["id"]: (row["of"], row["number"]) for row in rows},
            self.drawn.get(output, {}),
        )
        wanted = {row["id"]: row["ending"] for row in rows_of_output(task.input[0])}
        assert len(rows) == len(wanted) and {key: now[key][0] for key in now} == wanted
        assert len(set(now.values())) == len(now)
        assert all(
            now[key] == before[key]
            for key in now
            if key in before and before[key][0] == wanted[key]
        )
        self.drawn[output] = now

    @rule(output=DRAWN, key=IDS, point=KILL_POINTS, nth=st.integers(0, 1), prune=st.booleans())
    def kill_random_and_resume(self, output, key, point, nth, prune):
        self.remove("a", nth, 1)
        self.add("a", key, nth)
        task = self.drawing(output)
        run_until_killed(task, self.ledger, point, nth, **self.consent(task, prune))
        job = self.run(task, **self.consent(task, prune))
        assert not job.verify().damaged
        self.run_random(output, None, prune)

    @rule(batch_size=BATCH_SIZES)
    def run_table(self, batch_size):
        lines = [self.texts[key].upper() for key in self.inputs["a"]]
        job = self.run(self.table_task(), batch_size=batch_size)
        assert job.outcome.computed == len(set(lines) - self.stored_lines)
        self.lines = lines
        self.stored_lines.update(lines)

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
        flags = {"prune": False} if name == "t" else self.consent(task)
        run_until_killed(task, self.ledger, point, nth, **flags)
        self.read_shards()  # Even now, each file is whole and no row is doubled.
        job = self.run(task, **flags)
        if name == "t":
            self.lines = [self.texts[key].upper() for key in own]
            assert job.outcome.computed <= len(set(self.lines) - self.stored_lines)
            self.stored_lines.update(self.lines)
        else:
            assert job.outcome.computed <= self.stale(name)
            self.jobs[name] = job
            self.expect(name, prune=flags["prune"])

    @precondition(lambda self: self.jobs)
    @rule(pick=PICK, harm=st.sampled_from(["delete", "drop", "change", "double", "alien", "copy"]))
    def damage_and_repair(self, pick, harm):
        self.run_both_at_once(None)
        needed = self.listed["a"].keys() | self.listed["b"].keys()
        files = [f for f in sorted(self.shards.iterdir()) if needed & rows_in(f).keys()]
        file = files[pick % len(files)]
        label, first, *rest = file.read_text().splitlines(keepends=True)
        key = json.loads(first)[0]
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
        computed = len(self.computed())
        assert any(job.verify().damaged for job in self.jobs.values())
        for job in self.jobs.values():
            job.verify(repair=True)
            job.resume(workers=0)
        assert len(self.computed()) == computed
        for job in self.jobs.values():
            assert not job.verify().damaged

    @precondition(lambda self: self.jobs)
    @rule(pick=PICK)
    def forget(self, pick):
        name = sorted(self.jobs)[pick % len(self.jobs)]
        self.jobs.pop(name).forget()
        self.listed[name] = {}

    def read_shards(self):
        found = [row for file in self.shards.glob("part-*") for row in rows_in(file, list)]
        assert len(dict(found)) == len(found)
        return dict(found)

    @invariant()
    def files_agree(self):
        assert self.read_shards() == self.rows
        assert not list(self.shards.glob(".*"))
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
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        faulthandler.register(signal.SIGALRM, sys.__stderr__, chain=True)
        signal.alarm(60)
        with contextlib.suppress(BaseException), point.calling(die_at_last):
            api.run(task, ledger=ledger.url, workers=0, batch_size=2, **settings)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) != -signal.SIGALRM, "it hung"


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_the_files_agree_with_a_dictionary_at_every_rest(mill, database, request, monkeypatch):
    def machine():
        folder = mill.folder / f"example-{next(examples)}"
        if database == "sqlite":
            return Machine(mill, folder, f"sqlite:///{folder}/ledger.sqlite")
        return Machine(mill, folder, request.getfixturevalue("postgres").new_database())

    monkeypatch.setattr(chunk_size, "ROWS", 4)
    examples = itertools.count()
    count = int(os.environ.get("STATE_MACHINE_EXAMPLES", 5))
    chosen = settings(max_examples=count, stateful_step_count=20, phases=[Phase.generate])
    run_state_machine_as_test(machine, settings=chosen)
