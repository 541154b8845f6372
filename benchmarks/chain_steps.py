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
def words(text):
    return {"words": len(text.split())}


@task
def double(words):
    return {"double": 2 * words}


@task
def label(double, text):
    return {"label": "long" if double > 40 else text[:4]}


def _chain(one, two, three, suffix=""):
    first = one(input=FOLDER / "texts.parquet", output=FOLDER / f"out/one{suffix}")
    second = two(input=first, output=FOLDER / f"out/two{suffix}")
    return first, three(input=second, output=FOLDER / f"out/three{suffix}")


first_waiting, last_waiting = _chain(wait_one, wait_two, wait_three)
_, last_cheap = _chain(words, double, label, ".parquet")
