"""Chains: how well their steps overlap, and what one edit costs."""

import contextlib
import json

import pyarrow.parquet
from engine import celery_worker
from functions import captions_table
from measure import BATCHMILL, HERE, emptied, figures, measure, run
from services import Redis

STEPS = HERE / "chain_steps.py"


def _assert_whole(work, table):
    found = pyarrow.parquet.read_table(work / "out/three").sort_by("id")
    assert found["id"].equals(table["id"])
    assert found["three"].to_pylist() == [len(text.upper()) for text in table["text"].to_pylist()]


def chain(work, inputs, scale):
    """Three steps that wait 10 ms for each row, each with a Celery worker of its own."""
    count = int(6000 * scale)
    table = captions_table(work / "texts.parquet", inputs, count)

    def through_workers(name):
        emptied(work / "out")
        with Redis() as redis, contextlib.ExitStack() as workers:
            settings = {
                "BATCHMILL_BROKER": redis.url,
                "BATCHMILL_LEDGER": work / f"{name}.sqlite",
                "BATCHMILL_TASKS": f"{STEPS}:last_waiting",
                "CHAIN_FOLDER": work,
            }
            pids = [
                workers.enter_context(celery_worker(work, *_worker_for(queue), **settings))
                for queue in ("one", "two", "three")
            ]
            return measure(BATCHMILL, "enqueue", f"{STEPS}:{name}", "--wait", also=pids, **settings)

    runs = {"one": through_workers("first_waiting"), "three": through_workers("last_waiting")}
    _assert_whole(work, table)
    ratio = round(runs["three"].seconds / runs["one"].seconds, 2)
    return {"records": count, "runs": figures(**runs), "times_as_long": ratio}


def _worker_for(queue):
    return "-A", "batchmill.worker", "worker", "-Q", queue, "-c", "1", "-n", queue


def chain_edit(work, inputs, scale):
    """One edited row, through three steps into shards, at a tenth of the size and at all of it."""
    counts = int(100_000 * scale), int(1_000_000 * scale)
    return {str(count): _one_edit(emptied(work / "edit"), inputs, count) for count in counts}


def _one_edit(work, inputs, count):
    table = captions_table(work / "texts.parquet", inputs, count)

    def after_an_edit(name, text):
        texts = table["text"].to_pylist()
        texts[count // 2] = text
        edited = table.set_column(1, "text", pyarrow.array(texts))
        pyarrow.parquet.write_table(edited, work / "texts.parquet")
        ran = run(work, f"{STEPS}:{name}", "--json", CHAIN_FOLDER=work)
        return ran, json.loads(ran.output)["computed"], edited

    whole = run(work, f"{STEPS}:last_quick", CHAIN_FOLDER=work)
    rounds = []
    for number in range(1, 3):
        first, computed_first, _ = after_an_edit("first_quick", "x" * number)
        three, computed, edited = after_an_edit("last_quick", "longer" * number)
        assert (computed_first, computed) == (1, 3)
        rounds.append((first, three))
    _assert_whole(work, edited)
    first, three = (min(each, key=lambda ran: ran.seconds) for each in zip(*rounds, strict=True))
    runs = figures(first_run=whole, first_step=first, three_steps=three)
    return {"runs": runs, "times_as_long": round(three.seconds / first.seconds, 2)}
