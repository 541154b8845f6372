"""Whatever happens to a chain in whichever order, its files end equal to a fresh run's."""

import collections
import itertools
import json
import os

import chain_tasks
import pytest
from hypothesis import Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from test_state_machine import BATCH_SIZES, KILL_POINTS, PICK, run_until_killed

from batchmill import api
from batchmill.common import chunk_size
from batchmill.db import Ledger
from batchmill.results import lookup
from batchmill.scheduler.chains import sections, step_table
from batchmill.storage.formats import flat_parts

FILES = "abc"
FORMS = st.sampled_from(["{}", "{}|b", "a|{}|c", "drop {}"])
TABLES = st.sampled_from(["{}.parquet", "{}.jsonl", "{}"])
FILE_PATTERNS = st.just("{}/{{id}}.json")
CHANGES = st.lists(
    st.tuples(st.sampled_from(["edit", "pad", "turn", "add", "remove", "move"]), PICK, PICK, FORMS),
    max_size=3,
)


class Machine(RuleBasedStateMachine):
    """The input is three files, so that rows can move between sources and between sections."""

    def __init__(self, mill, folder, ledger_url):
        super().__init__()
        (folder / "in").mkdir(parents=True)
        self.mill, self.folder, self.url, self.ledger = mill, folder, ledger_url, Ledger(ledger_url)
        self.numbers, self.mark = itertools.count(), ""
        self.files = {name: [self.new_row(form) for form in ["{}", "{}|b"] * 2] for name in FILES}
        self.done, self.may_redraw = {}, False

    def teardown(self):
        self.ledger.close()

    def new_row(self, form):
        return [f"r{next(self.numbers)}", form.format(f"text {next(self.numbers)}")]

    @property
    def texts(self):
        return dict(row for rows in self.files.values() for row in rows)

    def change(self, changes):
        for kind, first, second, form in changes:
            rows, other = (self.files[FILES[pick % 3]] for pick in (first, second))
            place = first // 3 % len(rows)
            if kind == "edit":
                rows[place][1] = self.new_row(form)[1]
            elif kind == "pad":  # The first step's result stays the same.
                rows[place][1] += " "
            elif kind == "turn":  # Its pieces change their ids.
                rows[place][1] = "|".join(rows[place][1].split("|")[::-1])
            elif kind == "add":
                rows.insert(place, self.new_row(form))
            elif len(rows) > 1:
                row = rows.pop(place)
                if kind == "move":
                    other.insert(second // 3 % (len(other) + 1), row)

    def write_input(self):
        for name, rows in self.files.items():
            content = "".join(json.dumps({"id": key, "text": text}) + "\n" for key, text in rows)
            file = self.folder / f"in/{name}.jsonl"
            if not file.exists() or file.read_text() != content:
                file.write_text(content)

    def run(self, code=0, **settings):
        """Gives the calls that were made, by step."""
        before = {step: len(self.mill.events(step)) for step in chain_tasks.STEPS}
        self.job = api.run(self.task(), ledger=self.ledger, workers=0, **settings)
        assert self.job.outcome.exit_code == code, self.job.outcome
        return {s: collections.Counter(self.mill.events(s)[n:]) for s, n in before.items()}

    @rule(changes=CHANGES, batch_size=BATCH_SIZES, prune=st.booleans())
    def change_and_run(self, changes, batch_size, prune):
        self.change(changes)
        plan = api.plan(self.task(), ledger=self.ledger)
        calls = self.run(batch_size=batch_size, prune=prune)
        for step, now in self.inputs().items():
            changed = [cell for key, cell in now.items() if self.done[step].get(key) != cell]
            assert not calls[step] - collections.Counter(changed), step
        for planned, step in zip(plan.steps[:2], self.job.outcome.steps, strict=False):
            assert planned.is_upper_bound or step.computed == planned.to_run
            assert step.computed <= planned.to_run * self.most_pieces
        self.check()

    @rule(changes=CHANGES, point=KILL_POINTS, nth=st.integers(0, 4), then=CHANGES)
    def kill_and_resume(self, changes, point, nth, then):
        self.change([("edit", nth, 0, "{}|b"), ("edit", nth + 1, 0, "{}"), *changes])
        run_until_killed(self.task(), self.ledger, point, nth)
        self.change(then)
        self.may_redraw = True
        self.run()
        self.check()

    @rule(pick=PICK)
    def fail_and_retry(self, pick):
        self.change([("edit", pick, 0, "fail {}|b")])
        (self.mill.signs / "mended").unlink(missing_ok=True)
        self.run(code=1)
        assert {step.failed for step in self.job.outcome.steps} == {1}
        assert not list(self.folder.glob("out/*.jsonl"))
        self.mill.sign("mended")
        self.job.retry()
        self.job.resume(workers=0)
        assert self.job.outcome.exit_code == 0
        self.check()

    @rule(pick=PICK, repairs=st.booleans())
    def lose_an_output(self, pick, repairs):
        self.run(prune=True)
        files = sorted(f for f in self.folder.glob("out/**/*.*") if "/." not in str(f))
        files[pick % len(files)].unlink()
        self.may_redraw = True
        if repairs:
            assert self.job.verify(repair=True).damaged
            self.job.resume(workers=0)
            assert self.job.outcome.exit_code == 0
        else:
            self.run()
        assert not self.job.verify().damaged
        self.check()


class Branches(Machine):
    """Seven steps, with a join."""

    most_pieces = 1

    @initialize()
    def begin(self):
        self.run()
        self.check()

    def task(self):
        self.write_input()
        joined, out = chain_tasks.chain(self.folder, "in", self.mark), self.folder / "out"
        # Few lengths differ, so many rows draw for equal cells.
        drawn = chain_tasks.draw(input=joined, output=out / "drawn.parquet", text_column="length")
        return chain_tasks.double(input=drawn, output=out / "doubled", shard_size=4)

    def inputs(self):
        """What each step reads, by the id of its row."""
        rows = chain_tasks.expected(self.texts)
        cleaned = {row["id"].partition("#")[0]: row["clean"] for row in rows}
        pieces = chain_tasks.by_id(rows, "piece")
        return {"clean": self.texts, "cut": cleaned, "loud": pieces, "measure": cleaned}

    def check(self):
        chain_tasks.assert_fresh(self.folder, self.texts, self.mark)
        drawn, doubled = (
            chain_tasks.by_id(chain_tasks.rows_in(self.folder / "out" / name), column)
            for name, column in [("drawn.parquet", "n"), ("doubled", "double")]
        )
        assert len(set(drawn.values())) == len(chain_tasks.expected(self.texts))
        assert doubled == {id_: 2 * n for id_, n in drawn.items()}
        self.done = self.inputs()

    @rule()
    def change_an_option(self):
        self.run(prune=True)
        self.mark += "!"
        with pytest.raises(api.InputError, match="--overwrite"):
            self.run()
        calls = self.run(overwrite=True)
        assert [step for step in calls if calls[step]] == ["loud"]
        self.check()


class Line(Machine):
    """A step that drops and splits rows, a random one, and one that reads what that has drawn."""

    most_pieces = 3

    @initialize(first=TABLES, second=TABLES | FILE_PATTERNS, third=TABLES | FILE_PATTERNS)
    def begin(self, first, second, third):
        names = [first.format("cut"), second.format("drawn"), third.format("doubled")]
        self.outputs = [self.folder / "out" / name for name in names]
        self.drawn = {}
        self.run()
        self.check()

    def task(self):
        self.write_input()
        first, second, third = ({"output": output, "shard_size": 4} for output in self.outputs)
        pieces = chain_tasks.sift(input=self.folder / "in", **first)
        drawn = chain_tasks.draw(input=pieces, text_column="piece", **second)
        return chain_tasks.double(input=drawn, **third)

    def inputs(self):
        return {"clean": self.texts}

    def cells_in(self, output, column):
        if "{" in output.name:
            return {f.stem: json.loads(f.read_text())[column] for f in output.parent.glob("*.json")}
        rows = chain_tasks.rows_in(output)
        found = chain_tasks.by_id(rows, column)
        assert len(found) == len(rows)
        if output.is_file():
            wanted = [(row["id"], row["text"], row["piece"], row["source_id"]) for row in self.rows]
            assert [(r["id"], r["text"], r["piece"], r["source_id"]) for r in rows] == wanted
        return found

    def check(self):
        self.rows = chain_tasks.expected(self.texts)
        pieces, drawn, doubled = map(self.cells_in, self.outputs, ["piece", "n", "double"])
        assert pieces == chain_tasks.by_id(self.rows, "piece")
        assert drawn.keys() == pieces.keys() and len(set(drawn.values())) == len(drawn)
        assert doubled == {id_: 2 * n for id_, n in drawn.items()}
        before, self.drawn = self.drawn, {(id_, pieces[id_]): n for id_, n in drawn.items()}
        if not self.may_redraw:  # As when its file was lost.
            assert all(before.get(row, n) == n for row, n in self.drawn.items())
            # No piece is drawn for while an equal one's draw is left over.
            old, new = ({(row[1], n) for row, n in each.items()} for each in (before, self.drawn))
            assert {piece for piece, _ in old - new}.isdisjoint(piece for piece, _ in new - old)
        self.done, self.may_redraw = self.inputs(), False


# Each has a seed of its own, and they run side by side.
SHARES = [
    *((Line, "sqlite", 10, number) for number in range(4)),
    (Line, "postgres", 8, 4),
    (Branches, "sqlite", 2, 5),
    (Branches, "postgres", 2, 6),
]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("kind", "database", "count", "number"), SHARES)
def test_the_files_end_equal_to_those_of_a_fresh_run(
    mill, kind, database, count, number, request, monkeypatch
):
    @seed(number)
    def machine():
        folder = mill.folder / f"example-{next(examples)}"
        if database == "sqlite":
            return kind(mill, folder, f"sqlite:///{folder}/ledger.sqlite")
        return kind(mill, folder, request.getfixturevalue("postgres").new_database())

    monkeypatch.setattr(chunk_size, "ROWS", 2)
    monkeypatch.setattr(sections, "CHUNKS_PER_SECTION", 2)
    monkeypatch.setattr(flat_parts, "FEWEST_PARTS", 1)
    monkeypatch.setattr(lookup, "_MANY", 3)
    monkeypatch.setattr(step_table, "_ROWS_IN_CACHE", 3)
    examples = itertools.count()
    count = int(os.environ.get("STATE_MACHINE_EXAMPLES", count))
    chosen = settings(max_examples=count, stateful_step_count=3, phases=[Phase.generate])
    run_state_machine_as_test(machine, settings=chosen)
