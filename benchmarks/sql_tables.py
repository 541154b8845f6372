"""SQL outputs: vectors beside a bare COPY, and how soon an edited document is in its table."""

import contextlib
import json
import time

import psycopg
from engine import celery_worker
from functions import captions_table
from measure import BATCHMILL, HERE, emptied, figures, in_turns, measure, run, script
from services import PostgresWithVectors, Redis, wait_until

TASKS = HERE / "sql_steps.py"
_SAME_ROWS = (
    "SELECT count(*) FROM ours o JOIN bare b USING (id) "
    "WHERE o.vector = b.vector AND o.text = b.text"
)


def sql_vectors(work, inputs, scale):
    """A function makes 384 numbers for each row. Rewriting fills a dropped table from the store."""
    count, source = int(200_000 * scale), work / "texts.parquet"
    captions_table(source, inputs, count)
    with PostgresWithVectors(syncs=True) as server:
        url = server.new_database()
        db = psycopg.connect(url, autocommit=True)
        db.execute("CREATE EXTENSION vector")

        def ours(*, is_first):
            folder = emptied(work / "out") if is_first else work / "out"
            db.execute("DROP TABLE IF EXISTS ours; CHECKPOINT")
            places = ["--input", source, "--output", f"{url}#ours", "--store", folder / "store"]
            ran = run(folder, f"{TASKS}:vector", *places, "--json")
            assert json.loads(ran.output)["computed"] == count * is_first
            return ran

        def bare():
            db.execute("DROP TABLE IF EXISTS bare; CHECKPOINT")
            return script("copy_vectors", source, url)

        runs = in_turns(
            2,
            whole_job=lambda: ours(is_first=True),
            rewriting=lambda: ours(is_first=False),
            copy=bare,
        )
        assert db.execute(_SAME_ROWS).fetchone() == (count,)
    ratios = {name: round(runs["copy"].seconds / ran.seconds, 2) for name, ran in runs.items()}
    return {"records": count, "runs": figures(**runs), "times_as_fast_as_copy": ratios}


def edited_document(work, inputs, scale):
    """From `enqueue` until a query finds the new text. The workers have their model already."""
    count, captions, docs = int(10_000 * scale), inputs.captions(5000), emptied(work / "docs")
    for number in range(count):
        (docs / f"{number}.md").write_text(
            f"# Clip {number}\n\n{captions[number % len(captions)]}\n"
        )
    with (
        PostgresWithVectors(syncs=True) as server,
        Redis() as redis,
        contextlib.ExitStack() as stack,
    ):
        db = psycopg.connect(url := server.new_database(), autocommit=True)
        settings = {"BATCHMILL_BROKER": redis.url, "BATCHMILL_LEDGER": work / "ledger.sqlite"}
        for queue in ("cpu", "gpu"):
            worker = ("-A", "batchmill.worker", "worker", "-Q", queue, "-n", queue)
            stack.enter_context(celery_worker(work, *worker, **settings))
        command = [BATCHMILL, "enqueue", HERE.parent / "examples/search_index.py:index"]
        command += ["--store", work / "store", "--set", f"read-documents.input={docs}"]
        command += [f"read-documents.output={work}/texts", f"split-text.output={work}/pieces"]
        command += [f"embed.output={url}#pieces"]
        first, seconds = measure(*command, "--wait", **settings), []
        for number in range(3):
            text = f"Edit {number}."
            (docs / f"{number * count // 3}.md").write_text(text)
            began = time.perf_counter()
            measure(*command, **settings)
            query = "SELECT 1 FROM pieces WHERE id = %s AND text = %s"
            values = (f"{number * count // 3}.md#0", text)
            wait_until(lambda: db.execute(query, values).fetchone())  # noqa: B023
            seconds.append(round(time.perf_counter() - began, 2))
            measure(BATCHMILL, "wait", **settings)
        assert db.execute("SELECT count(*) FROM pieces").fetchone() == (count,)
    return {"records": count, "first_run_seconds": round(first.seconds, 1), "seconds": seconds}
