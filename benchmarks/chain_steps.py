"""The chains that the benchmarks run, in the folder CHAIN_FOLDER."""

import os
import time
from pathlib import Path

from batchmill.tasks import task

SECONDS_PER_ROW = 0.01
FOLDER = Path(os.environ.get("CHAIN_FOLDER", "."))


@task(queue="one")
def wait_one(text):
    time.sleep(SECONDS_PER_ROW)
    return {"one": text.upper()}


@task(queue="two")
def wait_two(one):
    time.sleep(SECONDS_PER_ROW)
    return {"two": one[::-1]}


@task(queue="three")
def wait_three(two):
    time.sleep(SECONDS_PER_ROW)
    return {"three": len(two)}


@task
def shout(text):
    return {"one": text.upper()}


@task
def mirror(one):
    return {"two": one[::-1]}


@task
def count(two):
    return {"three": len(two)}


def _chain(one, two, three):
    first = one(input=FOLDER / "texts.parquet", output=FOLDER / "out/one")
    second = two(input=first, output=FOLDER / "out/two")
    return first, three(input=second, output=FOLDER / "out/three")


first_waiting, last_waiting = _chain(wait_one, wait_two, wait_three)
first_quick, last_quick = _chain(shout, mirror, count)
