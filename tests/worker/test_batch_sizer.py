"""Batches are sized by the throughput that they give, within bounds of time, tokens and bytes."""

import collections
import random
from pathlib import Path

import pytest

from batchmill import api
from batchmill.tasks import Record, Task
from batchmill.worker.attempt.batch_sizer import BatchSizer

MB = 1 << 20


def sizes(seconds_for, *, most=4096, timeout=None, ahead=1, batches=40, sizer=None):
    """As in a turn, a size takes effect only after the batches that are claimed already."""
    sizer, chance = sizer or BatchSizer(most, timeout, fixed=False), random.Random(0)
    claimed, seen = collections.deque([sizer.size]), []
    for _ in range(batches):
        seen.append(size := claimed.popleft())
        sizer.observe_model(size, seconds_for(size) * chance.uniform(0.95, 1.05))
        while len(claimed) <= ahead * sizer.is_quick:
            claimed.append(sizer.size)
    return seen


@pytest.mark.parametrize("ahead", [0, 1, 2])
@pytest.mark.parametrize("seconds", [0.01, 3, 6, 60])
def test_a_batch_that_takes_as_long_whatever_its_size_grows_to_the_limit(seconds, ahead):
    assert set(sizes(lambda size: seconds, ahead=ahead)[-15:]) == {4096}


@pytest.mark.parametrize("ahead", [0, 1, 2])
@pytest.mark.parametrize("each", [0.002, 0.05, 0.4, 1])
def test_work_that_gains_nothing_from_size_takes_about_four_seconds(each, ahead):
    seen = sizes(lambda size: each * size, ahead=ahead)
    assert all(2.9 < each * size < 4.5 for size in seen[-25:])


def test_records_that_each_take_minutes_go_one_by_one():
    assert set(sizes(lambda size: 100 * size)[1:]) == {1}


def test_a_fixed_cost_is_spread_until_little_is_left_to_gain():
    assert all(0.6 < 0.05 * n / (6 + 0.05 * n) < 0.93 for n in sizes(lambda n: 6 + 0.05 * n)[-15:])


def test_growth_keeps_well_within_the_timeout():
    seen = sizes(lambda size: 6 + 0.05 * size, timeout=20)
    assert seen[-1] > 8 and 6 + 0.05 * max(seen) < 11


def test_records_that_become_slow_shrink_the_batch_at_once():
    sizer = BatchSizer(4096, None, fixed=False)
    sizes(lambda size: 0.1 + 0.001 * size, sizer=sizer)
    assert max(sizes(lambda size: 0.1 * size, sizer=sizer)[1:]) < 50


def test_one_batch_that_seems_free_does_not_grow_the_next():
    sizer = BatchSizer(1024, None, fixed=False)
    sizer.observe_model(8, 4)
    sizer.observe_model(8, 0)
    assert sizer.size <= 8


def test_large_results_shrink_the_batch_or_else_the_queue_behind_the_model():
    free, fixed = BatchSizer(1024, None, fixed=False), BatchSizer(1024, None, fixed=True)
    for sizer in (free, fixed):
        for _ in range(6):
            sizer.observe_model(sizer.size, 0.01)
            sizer.observe_written(sizer.size, sizer.size * 2 * MB)
    assert (free.size, fixed.size, fixed.room_for_results) == (128, 1024, 1)


def test_slow_decoding_shortens_a_batch_but_leaves_each_helper_a_record():
    sizer = BatchSizer(4096, None, fixed=False)
    sizes(lambda size: 0.001, sizer=sizer)
    sizer.observe_decoding(100, 1000, helpers=15)
    assert sizer.size == 15


def test_short_texts_come_in_their_thousands_and_long_ones_cut_a_batch_short(mill):
    batches = []

    class Texts(Task):
        batch_size = 32_768
        output: Path

        def records(self):
            yield from (Record(f"short {n}", "a") for n in range(30_000))
            yield from (Record(f"long {n}", "a" * 50_000) for n in range(200))

        def process(self, model, batch):
            batches.append([len(record.data) for record in batch])

    assert api.run(Texts(output=mill.output), workers=0).outcome.done == 30_200
    assert max(map(len, batches)) > 8000 and max(map(sum, batches)) <= 4 * MB
