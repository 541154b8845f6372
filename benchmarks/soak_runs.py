"""Faults on `run`, in forks of one process, which makes them ten times as quick as on workers.

The function draws a random number, so a result that is computed twice shows in the output too.
The judge is a plain loop, and the log of the function's calls.
"""

import collections
import contextlib
import gc
import itertools
import json
import os
import random
import signal
import time
import traceback

import pyarrow.parquet
from soak_outputs import Files, Tables
from soak_workloads import Workload, database_at

from batchmill import api
from batchmill.common import chunk_size
from batchmill.common.failpoints import Failpoint
from batchmill.scheduler.scan import cutting

NUMBERED = "numbered_"
"""Before a workload's name: its rows have no ids, so most edits renumber them."""
PARQUET = "parquet_"
"""Likewise: its input is Parquet, cut into windows of a few rows, so most edits move some."""
RECORDS = 12
BATCH_SIZE = 3  # Below a shard's size, so that there are small packs to merge.
FAULTS_BETWEEN_RESTS = 12
HANG_SECONDS = 120
WEIGHTS = {
    "kill_at_failpoint": 24,
    "kill_at_random": 16,
    "kill_one_of_two": 2,
    "kill_in_merge": 2,
    "kill_in_sql_write": 8,
    "two_at_once": 1,
    "edit_code": 2,
    "restore": 1,
    "clean": 2,
    "delete_outputs": 1,
}
STEPS = """
import random
from batchmill.tasks import Drop, task

MARK = {mark!r}

def note(call):
    with open({calls!r}, "a") as calls:
        calls.write(call + "\\n")

def cut(text):
    return Drop("told to") if "drop" in text else [{{"text": piece}} for piece in text.split("|")]

def shout(text):
    note(text.upper() + MARK)
    return {{"loud": text.upper() + MARK, "n": random.getrandbits(48)}}

def double(loud, n):
    return {{"loud": loud, "n": n, "double": 2 * n}}

rows, out = {rows!r}, {output!r}
last = {last}
"""
# The last step of each workload, and its output.
LAST = {
    "files": ("task(shout)(input=rows", "/{id}.json"),
    "shards": ("task(shout)(input=rows, shard_size=7", ""),
    "tables": ("task(shout)(input=rows", "/loud.parquet"),
    "sql": ("task(shout)(input=rows, shard_size=7", "#loud"),
    "chains": (
        "task(double)(input=task(shout)(input=task(cut)(input=rows, output=out + '/cut.jsonl'), "
        "output=out + '/loud', shard_size=7)",
        "/last/doubled.parquet",
    ),
}
_IN_EVERY_SCAN = (
    *(Failpoint.AFTER_JOB_RECORDED, Failpoint.BEFORE_SOURCES_READ),
    *(Failpoint.BEFORE_DEPARTURES, Failpoint.BEFORE_SEAL),
)
_MERGING = (Failpoint.BEFORE_PACKS_SWAPPED, Failpoint.BEFORE_PACKS_DELETED)


class RunSoak:
    """Each key of `WEIGHTS` names a method, which gives False if its fault did not land."""

    def __init__(self, name, output, mill, seed):
        self.has_ids, name = not name.startswith(NUMBERED), name.removeprefix(NUMBERED)
        self.is_parquet, name = name.startswith(PARQUET), name.removeprefix(PARQUET)
        if self.is_parquet:  # Each part of the soak has a process of its own.
            chunk_size.ROWS, cutting.CHUNKS_PER_WINDOW = 2, 2
        self.input_name = "rows.parquet" if self.is_parquet else "rows.jsonl"
        self.name, self.mill, self.chance = name, mill, random.Random(seed)
        self.root = database_at(output) if name == "sql" else output
        self.output, self.script = self.root + LAST[name][1], mill.folder / "steps.py"
        is_chain = name == "chains"
        self.reader = (
            Tables(output, ["loud"])
            if name == "sql"
            else Files(Workload(), output + "/last" * is_chain)
        )
        self.forms = ["a{0}", "a{0}|b{0}", "drop {0}"] if is_chain else ["a{0}"]
        self.numbers, self.mark, self.marks = itertools.count(), "-v0", ["-v0"]
        self.texts, self.earlier = {}, collections.defaultdict(list)
        self.drawn = {}
        """The number that each call has published, for as long as its result must be kept."""
        self.unchanged = set()
        """The calls that were published at the last rest, and have been wanted ever since."""
        self.made, self.calls_read = set(), 0
        """The calls that have been made since the last kill or loss."""
        self.kills, self.rests, self.usual_seconds = collections.Counter(), 0, 0.3

    def run(self, faults, kinds):
        applies = {"kill_in_merge": self.name != "files", "kill_in_sql_write": self.name == "sql"}
        kinds = [kind for kind in kinds if applies.get(kind, True)]
        self._warm_up()
        self._edit(RECORDS)
        landed, latest = collections.Counter(), collections.deque(maxlen=12)
        weights, first = [WEIGHTS[kind] for kind in kinds], list(kinds)
        try:
            while landed.total() < faults or first:
                latest.append(first.pop() if first else self.chance.choices(kinds, weights)[0])
                landed[latest[-1]] += getattr(self, latest[-1])()
                self._check_calls()
                if self.chance.random() < 1 / FAULTS_BETWEEN_RESTS:
                    self._rest()
            self._rest()
            self._finish(self._fork(self._verify), 0)
        except Exception as error:
            error.add_note(f"At fault {landed.total()}. The latest were {list(latest)}.")
            raise
        return landed

    def _warm_up(self):
        """Forks then begin with the imports done and the ledger's statements compiled."""
        (folder := self.mill.folder / "warm").mkdir()
        root = database_at(str(folder)) if self.name == "sql" else str(folder / "out")
        self._write_script(folder / "warm.py", root)
        for texts in ({"a": "one|two", "b": "three"}, {"a": "four", "c": "five"}):
            self._write_rows(folder, texts)
            api.run(f"{folder}/warm.py:last", ledger=self.mill.ledger, workers=0, batch_size=1)
        self._write_script(self.script, self.root)
        gc.freeze()  # A collection in a fork would copy every page.

    def _write_script(self, script, root):
        step, suffix = LAST[self.name]
        paths = {
            "calls": str(script.with_name("calls.log")),
            "rows": str(script.with_name(self.input_name)),
        }
        last = f"{step}, output=out + {suffix!r})"
        script.write_text(STEPS.format(mark=self.mark, output=root, last=last, **paths))
        script.with_name("calls.log").touch()

    def _write_rows(self, folder, texts):
        rows = ({"id": k, "text": t} if self.has_ids else {"text": t} for k, t in texts.items())
        if self.is_parquet:
            pyarrow.parquet.write_table(
                pyarrow.Table.from_pylist([*rows]), folder / self.input_name
            )
        else:
            (folder / self.input_name).write_text("".join(json.dumps(row) + "\n" for row in rows))

    def _edit(self, count=3):
        """Rows change, leave, come back, or go back to an earlier text."""
        for key in (f"r{n}" for n in self.chance.sample(range(RECORDS), count)):
            old, luck = self.texts.pop(key, None), self.chance.random()
            if luck < 0.25 and self.earlier[key]:
                self.texts[key] = self.chance.choice(self.earlier[key])
            elif luck < 0.85 or not old or len(self.texts) < 0.8 * RECORDS:
                self.texts[key] = self.chance.choice(self.forms).format(next(self.numbers))
                self.earlier[key].append(self.texts[key])
        self._write_rows(self.mill.folder, self.texts)
        self._note_change()

    def _set_mark(self, mark):
        self.mark = mark
        self._write_script(self.script, self.root)
        self._note_change()
        if not self.has_ids:  # Another version's results are found under their numbers alone.
            self._keep_only_unchanged()

    def _note_change(self):
        self.unchanged &= {*self._plain_loop().values()}

    def _keep_only_unchanged(self):
        self.drawn = {call: n for call, n in self.drawn.items() if call in self.unchanged}
        self.made &= self.unchanged

    def _plain_loop(self):
        numbered = {str(n): text for n, text in enumerate(self.texts.values(), 1)}
        texts = self.texts if self.has_ids else numbered
        if self.name != "chains":
            return {key: text.upper() + self.mark for key, text in texts.items()}
        return {
            f"{key}#{number}": piece.upper() + self.mark
            for key, text in texts.items()
            if "drop" not in text
            for number, piece in enumerate(text.split("|"))
        }

    def _fork(self, work, points=()):
        """The child dies at one of the `points`, if it gets there."""
        self.mill.ledger.close()  # No connection may cross the fork.
        seed = self.chance.random()
        if pid := os.fork():
            return pid
        signal.alarm(HANG_SECONDS)
        chance = random.Random(seed)

        def may_die(point):
            if chance.random() < (0.2 if point in _IN_EVERY_SCAN else 0.7):
                with open(self.mill.signs / "killed at", "a") as log:
                    print(point.name, file=log)
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            with contextlib.ExitStack() as stack:
                for point in points:
                    stack.enter_context(point.calling(lambda point=point: may_die(point)))
                work()
        except BaseException:
            self.mill.sign("error", traceback.format_exc())
            os._exit(1)
        os._exit(0)

    def _finish(self, pid, *allowed):
        """True if it was killed."""
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert code in (allowed or (0, -signal.SIGKILL)), "\n".join(
            [f"exit {code}", *self.mill.events("error")]
        )
        if code == -signal.SIGKILL:
            self._check_calls(may_repeat=True)
            self.made.clear()
        return code == -signal.SIGKILL

    def _run(self, *, beside_a_victim=False):
        settings = {"batch_size": BATCH_SIZE, "overwrite": True, "workers": 0}
        outcome = api.run(f"{self.script}:last", ledger=self.mill.ledger, **settings).outcome
        # Nobody can tell which input a scan had that was killed after ours.
        assert outcome.exit_code == 0 or (beside_a_victim and outcome.state == "incomplete"), (
            outcome
        )

    def _verify(self):
        damaged = api.job(ledger=self.mill.ledger).verify().damaged
        assert not damaged, damaged

    def _rest(self):
        self._finish(self._fork(self._run), 0)
        self._judge()

    def _check_calls(self, may_repeat=False):
        """No kept result is paid for again and, without a kill, no other."""
        calls = self.script.with_name("calls.log").read_text().splitlines()[self.calls_read :]
        self.calls_read += len(calls)
        for call in calls:
            assert call not in self.drawn, f"{call} was published before, and is computed again"
            assert may_repeat or call not in self.made, f"{call} is computed twice, with no kill"
            self.made.add(call)

    def _judge(self):
        self._check_calls()
        self.rests += 1
        rows, wanted = [*itertools.chain(*self.reader.read().values())], self._plain_loop()
        found = sorted((str(row.get("id", n)), row["loud"]) for n, row in enumerate(rows, 1))
        assert found == sorted(wanted.items()), {*found} ^ {*wanted.items()}
        for row in rows:
            assert self.drawn.setdefault(row["loud"], row["n"]) == row["n"], f"{row} has changed"
            assert self.name != "chains" or row["double"] == 2 * row["n"], row
        self.unchanged = {*wanted.values()}

    def _kill_at(self, points):
        self._edit()
        started = time.monotonic()
        if is_killed := self._finish(self._fork(self._run, points)):
            self.kills[self.mill.events("killed at")[-1]] += 1
        else:
            self.usual_seconds = time.monotonic() - started
            self._judge()
        return is_killed

    def _kill_soon(self, pid, seconds):
        time.sleep(self.chance.uniform(0, seconds))
        os.kill(pid, signal.SIGKILL)
        return self._finish(pid)

    def kill_at_failpoint(self):
        return self._kill_at(self.chance.sample(list(Failpoint), 7))

    def kill_in_merge(self):
        return self._kill_at(_MERGING)

    def kill_in_sql_write(self):
        return self._kill_at([Failpoint.BEFORE_SQL_LOCK, Failpoint.BEFORE_SQL_COMMIT])

    def kill_at_random(self):
        self._edit()
        return self._kill_soon(self._fork(self._run), self.usual_seconds)

    def kill_one_of_two(self):
        self._edit(6)
        victim, other = self._fork(self._run), self._fork(lambda: self._run(beside_a_victim=True))
        is_killed = self._kill_soon(victim, self.usual_seconds)
        self._finish(other, 0)
        self._check_calls(may_repeat=is_killed)
        return is_killed

    def two_at_once(self):
        self._edit(6)
        for pid in [self._fork(self._run), self._fork(self._run)]:
            self._finish(pid, 0)
        self._judge()
        return True

    def edit_code(self):
        """To a new version or an earlier one, perhaps with another half published."""
        self.marks.append(f"-v{next(self.numbers)}")
        self._set_mark(self.chance.choice(self.marks[-3:]))
        return True

    def restore(self):
        """A new version is run, and the one before it restored, at first with a kill."""
        self._rest()
        old, number = self.mark, self.mill.signs / "version"

        def note_version():
            versions = api.versions(self.output, ledger=self.mill.ledger)
            (published,) = (version for version in versions if version.state == "published")
            number.write_text(str(published.number))

        def restore():
            api.restore(self.output, int(number.read_text()), ledger=self.mill.ledger)

        self._finish(self._fork(note_version), 0)
        self._set_mark(f"-v{next(self.numbers)}")
        self._rest()
        self._kill_soon(self._fork(restore), self.usual_seconds)
        self._finish(self._fork(restore), 0)
        self._set_mark(old)
        self._judge()
        return True

    def clean(self):
        """At any state of the job, and half of the time with a kill."""
        if not self.rests:
            self._rest()
        outputs = [self.output, *[f"{self.root}/loud"] * (self.name == "chains")]
        output = self.chance.choice(outputs)
        points = _MERGING * self.chance.randrange(2)
        self._finish(self._fork(lambda: api.clean(output, ledger=self.mill.ledger), points))
        self._keep_only_unchanged()
        return True

    def delete_outputs(self):
        """Only a per-record file is its own result, and so is computed again."""
        self._rest()
        lost = self.chance.choice(self.reader.names())
        self.reader.delete([lost])
        if self.name == "files":
            del self.drawn[call := self._plain_loop()[lost.removesuffix(".json")]]
            self.made.discard(call)
        return True
