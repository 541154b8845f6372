"""A Parquet input is cut by content. Where its rows only move, their chunks move with them."""

import functools
import itertools
import random
from pathlib import Path

import pyarrow.parquet
import pytest
from chain_tasks import rows_in
from sqlalchemy import func, select

from batchmill import api
from batchmill.common.failpoints import Failpoint
from batchmill.db import schema
from batchmill.scheduler.scan import cutting
from batchmill.scheduler.scan.cutting import CHUNKS_PER_WINDOW, UnreadWindow, cut_by_content
from batchmill.storage.inputs.columns import ArrowGroup
from batchmill.tasks import InputError, task
from batchmill.tasks.contract.records import Unread
from batchmill.tasks.rows import base

WINDOW = 4 * CHUNKS_PER_WINDOW
CALLS = []
pytestmark = pytest.mark.usefixtures("small_chunks_in_a_folder_of_its_own")


@task
def draw(text):
    CALLS.append(text)
    if text == "bad":
        raise InputError("it is bad")
    return {"said": text.upper(), "n": random.SystemRandom().getrandbits(48)}


@task
def double(n, text):
    return {"double": 2 * n, "again": text}


class Input:
    def __init__(self, length):
        self._numbers, self._drawn = itertools.count(), {}
        self.rows = self.new(length)

    def new(self, count):
        return [{"id": f"r{n}", "text": f"t{n}"} for n in itertools.islice(self._numbers, count)]

    def first_step(self):
        table = pyarrow.Table.from_pylist(self.rows)
        pyarrow.parquet.write_table(table, "in.parquet", row_group_size=25)
        return draw(input="in.parquet", output="one.parquet")

    def run_first_step(self, **settings):
        return api.run(self.first_step(), workers=0, **settings)

    def run(self):
        return api.run(double(input=self.first_step(), output="two.parquet"), workers=0)

    def bring_up_to_date(self):
        """Each row must have been computed once, and keep the number that it drew."""
        job = self.run()
        assert job.outcome.exit_code == 0, job.outcome.why
        one, two = (rows_in(Path(name)) for name in ("one.parquet", "two.parquet"))
        numbers = [self._drawn.setdefault(row["text"], row["n"]) for row in one]
        wanted = [
            row | {"said": row["text"].upper(), "n": n}
            for row, n in zip(self.rows, numbers, strict=True)
        ]
        assert one == wanted
        assert two == [row | {"double": 2 * row["n"], "again": row["text"]} for row in wanted]
        assert len(CALLS) == len(set(CALLS))
        return job


@pytest.fixture
def given():
    CALLS.clear()
    (made := Input(8 * WINDOW)).bring_up_to_date()
    return made


@pytest.fixture
def unpacked(monkeypatch):
    """The rows of the input that the first step's scans turn into records."""
    found, plain_records = [], base.plain_records

    def noting(rows, *args, **kwargs):
        found.extend(rows.values[-1] if len(rows.values) == 2 else ())
        return plain_records(rows, *args, **kwargs)

    monkeypatch.setattr(base, "plain_records", noting)
    return found


def unused_chunks(mill):
    used = select(schema.records.c.chunk_id).where(schema.records.c.chunk_id.is_not(None))
    unused = select(func.count()).where(schema.chunks.c.id.not_in(used))
    return mill.ledger.read(lambda db: db.scalar(unused))


def at_write(number, action):
    """Before this one of a scan's writes."""
    reached = itertools.count()
    return Failpoint.BEFORE_ROWS_APPLIED.calling(lambda: next(reached) == number and action())


def interrupt():
    raise KeyboardInterrupt


def test_rows_that_come_or_go_at_the_top_leave_the_rest_unread(any_mill, given, unpacked):
    for change in (1, -3, 2 * WINDOW + 1, -3 * WINDOW):
        unpacked.clear()
        given.rows = given.new(change) + given.rows if change > 0 else given.rows[-change:]
        given.bring_up_to_date()
        assert {row["id"] for row in given.rows[-3 * WINDOW :]}.isdisjoint(unpacked)
        assert unpacked
        assert not unused_chunks(any_mill)


def test_a_plan_counts_moved_rows_as_current(given):
    given.rows = given.new(3) + given.rows
    planned = api.plan(given.first_step())
    assert (planned.to_run, planned.current) == (3, len(given.rows) - 3)


def test_outputs_follow_any_changes_through_stops_and_other_scans(any_mill, given, redis):
    pick, rows = random.Random(5), given.rows
    for turn in range(8):
        at, count = pick.randrange(len(rows)), pick.choice([1, 3, 2 * WINDOW])
        if turn % 4 == 0:
            rows[at:at] = given.new(count)
        elif turn % 4 == 1:
            del rows[at : at + count]
        elif turn % 4 == 2:
            rows[:] = rows[at:] + rows[:at]
        else:
            rows[at]["text"] += " edited"
            rows[:0] = given.new(1)
        if turn % 3 == 0:
            with at_write(pick.randrange(3), interrupt), pytest.raises(KeyboardInterrupt):
                given.run_first_step()
            rows[:0] = given.new(pick.randrange(2))
        elif turn % 3 == 1:
            other_scan = functools.partial(api.enqueue, given.first_step(), broker=redis.url)
            with at_write(pick.randrange(1, 4), other_scan):
                other_scan()
        given.bring_up_to_date()
    assert not unused_chunks(any_mill)


def test_a_moved_row_is_computed_again_from_its_own_cells(given):
    given.rows = given.new(3) + given.rows
    first = given.bring_up_to_date().steps()[0]
    CALLS.clear()
    assert first.recompute(r"^r20[0-4]$") == 5
    assert given.run().outcome.exit_code == 0
    assert sorted(CALLS) == [f"t20{n}" for n in range(5)]
    assert [row["said"] for row in rows_in(Path("one.parquet"))] == [
        row["text"].upper() for row in given.rows
    ]


def test_a_slice_and_a_failure_go_by_where_rows_are_now(given):
    given.rows = given.new(3) + given.rows
    given.bring_up_to_date()
    given.rows[150]["text"] = "bad"
    (failure,) = given.run().steps()[0].failures()
    assert (failure.key, "it is bad" in failure.error) == (given.rows[150]["id"], True)
    given.rows[150]["text"] = "mended"
    CALLS.clear()
    for start, end, calls in [(101, 150, []), (150, 151, ["mended"])]:
        given.run_first_step(start=start, end=end)
        assert calls == CALLS
    given.bring_up_to_date()


def windows_of(ids, texts, group_size):
    groups = []
    for first in range(0, len(ids), group_size):
        arrays = [pyarrow.array(each)[first : first + group_size] for each in (texts, ids)]
        groups.append(Unread(ArrowGroup(arrays), first + 1, True, "", list))
    windows = list(cut_by_content(groups))
    assert [id_ for some in windows for group in some for id_ in group.names()] == ids
    return [UnreadWindow.of(some, 0).digest for some in windows]


@pytest.mark.parametrize("width", [1, 500])
def test_windows_depend_on_content_and_not_on_how_the_file_groups_it(width, monkeypatch):
    monkeypatch.setattr(cutting, "WINDOW_BYTES", 8000)
    ids = [f"r{n}" for n in range(200)]
    texts = ["x" * width] * len(ids)
    before = windows_of(ids, texts, 7)
    assert len(set(before)) == len(before) > 5
    assert windows_of(["new", *ids], ["x" * width, *texts], 3)[2:] == before[2:]
    edited = windows_of(ids, [*texts[:100], "y" * width, *texts[101:]], 7)
    assert len(set(edited) - set(before)) == 1
