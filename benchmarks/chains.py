"""Chains: how well their steps overlap, and what passing rows on costs."""

import contextlib
import json

import pyarrow.parquet
from engine import celery_worker
from functions import captions_table
from measure import BATCHMILL, HERE, emptied, figures, in_turns, measure, run, script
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


def cheap_chain(work, inputs, scale):
    """Three functions that cost next to nothing, each into its own table, and two small changes."""
    count, source = int(1_000_000 * scale), work / "texts.parquet"
    table = captions_table(source, inputs, count)
    texts = table["text"].to_pylist()
    texts[count // 2] = "An edited row."
    edited = table.set_column(1, "text", [texts])
    top = pyarrow.table({"id": ["a new clip"], "text": ["A new row."]})
    inserted = pyarrow.concat_tables([top, edited])

    def check(file, rows):
        found = pyarrow.parquet.read_table(file).sort_by("id")
        assert found["id"].to_pylist() == rows["id"].to_pylist()
        wanted = (t[:4] if len(t.split()) <= 20 else "long" for t in rows["text"].to_pylist())
        assert found["label"].to_pylist() == list(wanted)

    def ours(rows, computed, *, is_first=False):
        if computed:
            pyarrow.parquet.write_table(rows, source, 65_536)
        folder = emptied(work / "out") if is_first else work / "out"
        ran = run(folder, f"{STEPS}:last_cheap", "--json", CHAIN_FOLDER=work)
        assert json.loads(ran.output)["computed"] == computed
        check(folder / "three.parquet", rows)
        return ran

    runs = in_turns(
        2,
        batchmill=lambda: ours(table, 3 * count, is_first=True),
        unchanged=lambda: ours(table, 0),
        after_edit=lambda: ours(edited, 3),
        after_insert=lambda: ours(inserted, 3),
        daft=lambda: script("three_daft", source, emptied(work / "daft")),
    )
    check(work / "daft/out.parquet", inserted)
    ratios = {name: round(runs["daft"].seconds / ran.seconds, 2) for name, ran in runs.items()}
    return {"records": count, "runs": figures(**runs), "times_as_fast_as_daft": ratios}
