"""The engine alone: through Celery, at a million records and at ten million, and feeding a GPU."""

import contextlib
import functools
import itertools
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import timeit

import psutil
from measure import BATCHMILL, HERE, PROGRAMS, emptied, figures, in_turns, measure, run, script
from services import Postgres, Redis, wait_until
from waiting_t5 import CAPTIONS_PER_SECOND

KILOBYTE = f"{HERE}/stand_ins.py:Kilobyte"


@contextlib.contextmanager
def celery_worker(work, *arguments, **settings):
    log = work / "worker.log"
    with log.open("w") as file:
        environment = os.environ | {name: str(value) for name, value in settings.items()}
        command = [PROGRAMS / "celery", *arguments]
        process = subprocess.Popen(command, cwd=HERE, env=environment, stdout=file, stderr=file)
    try:
        ping = [*command[:3], "inspect", "ping"]
        wait_until(
            lambda: (
                not subprocess.run(ping, cwd=HERE, env=environment, capture_output=True).returncode
            )
        )
        yield process.pid
    finally:
        process.terminate()
        process.wait()


def through_celery(work, ledger, table, *flags, task="Kilobyte"):
    with Redis() as redis:
        settings = {
            "BATCHMILL_BROKER": redis.url,
            "BATCHMILL_LEDGER": ledger,
            "BATCHMILL_TASKS": f"{HERE}/stand_ins.py:{task}",
        }
        with celery_worker(
            work, "-A", "batchmill.worker", "worker", "-Q", "cpu", **settings
        ) as pid:
            job = [task.lower(), "--input", table, "--output", work / "out", *flags]
            ran = measure(BATCHMILL, "enqueue", *job, "--wait", "--json", also=[pid], **settings)
        result = json.loads(ran.output)
        assert result["computed"] == result["total"]
        return ran, redis.client.info("memory")["used_memory_peak"] / 1e6


def task_per_record(work, inputs, count):
    (work / "plain/out").mkdir(parents=True)
    with Redis() as redis:
        settings = {"BATCHMILL_BROKER": redis.url, "PLAIN_FOLDER": work / "plain"}
        with celery_worker(work, "-A", "plain_celery", "worker", **settings) as pid:
            table = inputs.many_captions(work / "fewer", count)
            return measure(sys.executable, HERE / "plain_celery.py", table, also=[pid], **settings)


def celery(work, inputs, scale):
    """The plain way gets fewer records, since its rate does not depend on their number."""
    count, fewer = int(200_000 * scale), int(10_000 * scale)
    plain = task_per_record(work, inputs, fewer)
    table, runs = inputs.many_captions(work / "all", count), {}
    with Postgres(syncs=True) as postgres:
        for name, ledger in {
            "sqlite": work / "ledger.sqlite",
            "postgres": postgres.new_database(),
        }.items():
            (work / name).mkdir()
            runs[name], _ = through_celery(work / name, ledger, table)
            for file in (work / "plain/out").iterdir():
                assert file.read_bytes() == (work / name / "out" / file.name).read_bytes()
    rates = {name: count / ran.seconds for name, ran in runs.items()}
    return {
        "records": count,
        "runs": figures(**runs, plain=plain),
        "per_second": {
            name: round(rate) for name, rate in (rates | {"plain": fewer / plain.seconds}).items()
        },
        "ratios": {name: round(rate * plain.seconds / fewer, 1) for name, rate in rates.items()},
    }


def million(work, inputs, scale):
    """Enqueueing, and resuming when all is done."""
    count = int(1_000_000 * scale)
    task = [KILOBYTE, "--input", inputs.many_captions(work, count), "--output", work / "out"]

    def migrated(name):
        measure(BATCHMILL, "migrate", "--ledger", emptied(work / name) / "ledger.sqlite")
        return work / name

    with Redis() as redis:
        bare, enqueue = in_turns(
            3,
            bare=lambda: script("bare_inserts", work, migrated("bare") / "ledger.sqlite"),
            ours=lambda: run(migrated("ours"), *task, "--broker", redis.url, command="enqueue"),
        ).values()
    run(work / "ours", *task)
    plain = script("exists_check", work, work / "out")
    resume = run(work / "ours", *task, "--json")
    (work / f"out/clip{count // 2:08}.bin").unlink()
    repair = run(work / "ours", *task, "--json")
    assert [json.loads(ran.output)["computed"] for ran in (resume, repair)] == [0, 1]
    return {
        "records": count,
        "runs": figures(
            enqueue=enqueue,
            bare_inserts=bare,
            resume=resume,
            one_deleted=repair,
            exists_check=plain,
        ),
        "ratios": {
            "enqueue": round(bare.seconds / enqueue.seconds, 2),
            "resume": round(plain.seconds / resume.seconds, 2),
        },
    }


def flat(work, inputs, scale):
    """Into shards, since ten million files would measure the file system."""
    counts = {"ten": 10, "million": int(1e6 * scale), "ten_million": int(1e7 * scale)}
    runs, redis_mb = {}, {}
    for name, count in counts.items():
        folder = work / name
        table, ledger = inputs.many_captions(folder, count), folder / "ledger.sqlite"
        runs[name], redis_mb[name] = through_celery(folder, ledger, table, task="Nothing")
        runs |= in_turns(5, **{f"status_{name}": functools.partial(run, folder, command="status")})
        ledger_bytes = ledger.stat().st_size / count
        shutil.rmtree(folder)
    runs["help"] = measure(BATCHMILL, "--help")
    slowdown = runs["ten_million"].seconds / runs["million"].seconds / 10
    return {
        "runs": figures(**runs),
        "redis_mb": redis_mb,
        "ledger_bytes_per_record": round(ledger_bytes),
        "ratios": {"time_per_record": round(slowdown, 2)},
    }


def overlap(work, inputs, scale):
    """How much of the time a GPU that does 5,000 captions a second would be fed."""
    count, result = int(20_000 * scale), {}
    captions = inputs.long_captions(count)
    # Narrow outputs show the pipeline by itself, on a machine with too few cores for real ones.
    cases = {"narrow": (16, 0), "narrow_delayed": (16, 5), "local": (1024, 0), "delayed": (1024, 5)}
    for name, (width, delay) in cases.items():
        folder = work / name
        inputs.caption_folder(folder, captions)
        task = [
            f"{HERE}/waiting_t5.py:WaitingT5",
            "--width",
            width,
            "--save-dir",
            folder,
            "--output",
            folder / "t5",
        ]
        ran = run(
            folder,
            *task,
            "--model",
            "google/flan-t5-small",
            "--log",
            folder / "log",
            "--delay-ms",
            delay,
        )
        batches = [line.split() for line in (folder / "log").read_text().splitlines()]
        span = float(batches[-1][0]) - float(batches[0][0])
        busy = sum(int(size) for _, size in batches[:-1]) / CAPTIONS_PER_SECOND
        written = sum(file.stat().st_size for file in (folder / "t5").iterdir())
        result[name] = {
            "fed": round(busy / span, 2),
            "kb_per_caption": round(written / count / 1e3),
            "mb_per_second": round(written / span / 1e6),
            **figures(run=ran)["run"],
            "stage_seconds": _stage_seconds(folder / "ledger.sqlite"),
        }
        shutil.rmtree(folder)
    return result | {
        "disk": json.loads(script("disk_rate", work / "disk", written // count).output)
    }


def _stage_seconds(ledger):
    with contextlib.closing(sqlite3.connect(ledger)) as database:
        query = "SELECT key, round(sum(value), 1) FROM attempts, json_each(seconds) GROUP BY key"
        return dict(database.execute(query))


def commits(work, inputs, scale):
    """Batches a second through one PostgreSQL ledger, with two records in each."""
    count = int(2000 * scale)
    with Postgres(syncs=True) as postgres:
        ledger, table = postgres.new_database(), inputs.many_captions(work, count)
        measure(BATCHMILL, "migrate", "--ledger", ledger)
        before = _cpu_seconds(postgres)
        ran, _ = through_celery(work, ledger, table, "--batch-size", 2)
        small = _cpu_seconds(postgres) - before
        many = 100 * count
        through_celery(
            work / "many", postgres.new_database(), inputs.many_captions(work / "many", many)
        )
        large = _cpu_seconds(postgres) - before - small
    return {
        "batches_per_second": round(count / 2 / ran.seconds),
        "server_ms_per_batch": round(1000 * small / (count / 2), 1),
        "server_us_per_record": round(1e6 * large / many),
    }


def _cpu_seconds(postgres):
    server = psutil.Process(postgres.process.pid)
    return sum(server.cpu_times()[:4]) + sum(
        sum(child.cpu_times()[:2]) for child in server.children()
    )


def many_jobs(work, inputs, scale):
    """What `enqueue`, `status`, a scrape and an idle worker cost with few jobs and with many."""
    from batchmill import api
    from batchmill.cli.metrics import exposition
    from batchmill.cli.overview import Overview
    from batchmill.db import Ledger
    from batchmill.tasks.registry import load_task

    table, kind = work / "one.csv", load_task(KILOBYTE)
    table.write_text("segment_id,caption\na,text\n")
    ledger, numbers, found = Ledger(work / "ledger.sqlite"), itertools.count(), {}

    def milliseconds(action, times):
        return round(1000 * min(timeit.repeat(action, number=1, repeat=times)))

    with Redis() as redis:

        def enqueue():
            task = kind(input=table, output=work / f"out/{next(numbers)}")
            api.enqueue(task, ledger=ledger, broker=redis.url)

        settings = {"BATCHMILL_BROKER": redis.url, "BATCHMILL_LEDGER": ledger.url}
        for count in (20, int(2000 * scale)):
            timeit.timeit(enqueue, number=max(count - 10 - len(api.jobs(ledger=ledger)), 0))
            costs = {
                "enqueue_ms": milliseconds(enqueue, 10),
                "scrape_ms": milliseconds(lambda: exposition(ledger), 3),
                "status_ms": milliseconds(lambda: Overview(ledger, None).lines(), 3),
            }
            idle = ["-A", "batchmill.worker", "worker", "-Q", "gpu"]
            with celery_worker(work, *idle, **settings) as pid:
                costs["idle_worker_percent"] = psutil.Process(pid).cpu_percent(10)
            found[str(count)] = costs
    return found
