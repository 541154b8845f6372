"""A task may start processes of its own, under `run` and under Celery. None is left behind."""

import os
import signal

import pytest
from harness import TOYS, assert_gone

PARENT = f"{TOYS.with_name('staged_tasks.py')}:Parent"
KINDS = ["pool fork", "pool spawn", "executor", "loader", "signals", "litter"]


def start(mill, how, texts):
    mill.settings["BATCHMILL_TASKS"] = PARENT
    task = ["parent", *mill.shout({f"r{n}": t for n, t in enumerate(texts)})[1:], "--batch-size", 1]
    if how == "run":
        return mill.start("run", *task, "--workers", 1)
    mill("enqueue", *task)
    return mill.worker(BATCHMILL_EXIT_WHEN_IDLE="1")


def descendants(mill):
    return set(map(int, mill.events("descendant")))


@pytest.mark.parametrize("how", ["run", "celery"])
def test_each_kind_of_process_works_and_ends_with_the_child(sqlite_cluster, how):
    mill = sqlite_cluster
    start(mill, how, KINDS).finish()
    mill.assert_whole()
    assert len(descendants(mill)) == 6
    assert_gone(descendants(mill))


@pytest.mark.parametrize("how", ["run", "celery"])
def test_they_end_even_if_the_child_is_killed_together_with_its_parent(sqlite_cluster, how):
    mill = sqlite_cluster
    parent = start(mill, how, ["litter hang"])
    child = int(mill.await_event("hanging"))
    for pid, number in [(parent.popen.pid, signal.SIGSTOP), (child, signal.SIGKILL)]:
        os.kill(pid, number)
    parent.popen.kill()
    assert len(descendants(mill)) == 2
    assert_gone(descendants(mill))
