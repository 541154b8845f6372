"""Kills, freezes and outages leave the outputs of an undisturbed run, with no manual step."""

import json
import os
import signal
import sys

import pytest
import soak
from harness import SHORT_LEASE
from services import Postgres, wait_until
from sqlalchemy import make_url
from sqlalchemy.exc import OperationalError

from batchmill import api
from batchmill.db import Ledger
from batchmill.db.postgres import open_engine
from batchmill.tasks.registry import find_task

STAGES = ["claimed", "half-written", "fenced", "renamed"]


def assert_no_partial_file(mill):
    for path in mill.output.glob("*.txt"):
        assert path.read_text() == mill.rows[path.stem].upper()


def test_after_a_kill_of_everything_the_same_command_finishes_at_once(any_mill):
    mill = any_mill
    mill.settings["BATCHMILL_LEASE_SECONDS"] = "3600"
    task = [*mill.shout(2000), "--workers", 1]
    for number, stage in enumerate(STAGES, 1):
        mill.sign(f"trap-{stage}")
        run = mill.start("run", *task, "--batch-size", 1)
        mill.await_event("trapped", number)
        run.kill()
        assert_no_partial_file(mill)
    assert mill.json("status")["state"] == "stopped"
    mill("run", *task)
    mill.assert_whole()
    mill("verify")


def test_children_and_workers_killed_at_each_stage_fail_no_record(cluster):
    mill = cluster
    mill.sign(f"trap-{STAGES[0]}")
    worker = mill.worker()
    mill("enqueue", *mill.shout(30), "--batch-size", 1)
    stages = STAGES * 2
    for number, following in enumerate([*stages[1:], "none"], 1):
        child = int(mill.await_event("trapped", number))
        mill.sign(f"trap-{following}")
        if number <= len(STAGES):
            os.kill(child, signal.SIGKILL)
        else:
            worker.kill()
            worker = mill.worker()
        assert_no_partial_file(mill)
    assert mill.json("wait")["failed"] == 0
    mill.assert_whole()
    mill("verify")


def test_a_killed_scan_shows_in_status_and_the_same_command_completes_it(cluster):
    mill = cluster
    task = mill.shout({f"r{n}": "stall the scan" if n == 8500 else "t" for n in range(8600)})
    mill.worker()
    enqueue = mill.start("enqueue", *task)
    mill.await_event("at-scan")
    wait_until(lambda: mill.job().status().done == 8192, what="work during the scan")
    assert mill.job().status().state == "scanning"
    enqueue.kill()
    assert "scan of the input was interrupted" in mill("wait", code=1).out
    mill.sign("open-scan")
    assert mill.json("enqueue", *task, "--wait")["computed"] == 8600 - 8192
    mill.assert_whole()


@pytest.mark.parametrize("stage", ["claimed", "fenced"])
def test_a_worker_that_wakes_late_publishes_nothing(cluster, stage):
    mill = cluster
    mill.settings |= SHORT_LEASE
    mill.sign(f"trap-{stage}")
    late = mill.worker()
    mill("enqueue", *mill.shout({"a": "old", "b": "same"}))
    mill.await_event("trapped")
    mill.freeze(late)
    mill.worker()
    wait_until(lambda: mill.job().status().done == 2, what="the lease to lapse")
    mill("enqueue", *mill.shout({"a": "new", "b": "same"}), "--wait")
    published = {path: path.stat().st_ino for path in mill.output.iterdir()}
    mill.sign("release")
    late.signal_all(signal.SIGCONT)
    wait_until(lambda: "taken back" in late.text and "succeeded" in late.text)
    mill.assert_whole()
    assert published == {path: path.stat().st_ino for path in mill.output.iterdir()}
    mill("verify")


def test_an_edit_takes_a_record_away_from_a_live_worker(cluster):
    mill = cluster
    mill.sign("trap-fenced")
    worker = mill.worker()
    mill("enqueue", *mill.shout({"a": "old"}))
    mill.await_event("trapped")
    mill("run", *mill.shout({"a": "new"}))
    mill.sign("release")
    wait_until(lambda: "taken back" in worker.text)
    mill.assert_whole()


def test_redis_may_lose_and_repeat_messages(cluster, redis):
    mill = cluster
    mill("enqueue", *mill.shout({f"r{n}": "slow 0.01" for n in range(150)}), "--batch-size", 1)
    assert 0 < redis.client.llen("cpu") <= 8
    redis.client.flushall()
    mill.worker()
    job = mill.job()

    def repeat_messages():
        for message in redis.client.lrange("cpu", 0, 3):
            redis.client.rpush("cpu", message)
        return job.status().done >= 40

    wait_until(repeat_messages)
    redis.restart()
    wait_until(lambda: job.status().done >= 80)
    mill("pause")
    wait_until(lambda: not redis.client.llen("cpu"))
    redis.client.flushall()
    mill("resume")
    mill("wait")
    mill.assert_whole()
    assert len(mill.events("compute")) == 150


@pytest.mark.parametrize("command", ["enqueue", "run"])
def test_postgres_may_restart(sqlite_cluster, command):
    mill = sqlite_cluster
    with Postgres() as postgres:
        mill.use_ledger(postgres.new_database())
        rows = {f"r{n}": "gate g" if n == 0 else "fine" for n in range(100)}
        arguments = [command, *mill.shout(rows), "--batch-size", 5]
        if command == "enqueue":
            mill.worker()
            arguments.append("--wait")
        submitter = mill.start(*arguments)
        mill.await_event("at-g")
        postgres.stop()
        mill.sign("open-g")
        mill.await_event("compute")
        postgres.start()
        submitter.finish()
        mill.assert_whole()
        mill("verify")


def test_workers_and_children_that_start_while_postgres_is_away_wait_for_it(sqlite_cluster):
    mill = sqlite_cluster
    with Postgres() as postgres:
        mill.use_ledger(postgres.new_database())
        mill.sign("trap-claimed")
        first = mill.worker()
        mill("enqueue", *mill.shout(5))
        child = int(mill.await_event("trapped"))
        postgres.stop()
        os.kill(child, signal.SIGKILL)
        second = mill.worker()
        wait_until(lambda: all("Waiting for the ledger" in each.text for each in (first, second)))
        postgres.start()
        mill.ready(second)
        mill("wait")
        mill.assert_whole()


def test_a_client_frozen_in_the_middle_of_a_statement_loses_its_locks(mill, postgres):
    mill.use_ledger(postgres.new_database())
    mill("run", *mill.shout({"a": "old"}))
    frozen = open_engine(make_url(mill.ledger.url)).raw_connection()
    frozen.cursor().execute("SELECT id FROM roots FOR UPDATE")
    frozen.driver_connection.pgconn.exec_(b"COPY artifacts FROM STDIN")
    mill("run", *mill.shout({"a": "new"}), **SHORT_LEASE)
    mill.assert_whole()
    frozen.invalidate()


def test_a_commit_that_lands_but_reports_an_error_does_no_harm(any_mill, monkeypatch):
    mill = any_mill
    mill.shout({f"r{n}": "reject" if n == 3 else "fine" for n in range(50)})
    ledger, write, repeated = Ledger(mill.ledger_url), Ledger.write, set()

    def write_twice(self, change, *args, **kwargs):
        failures = [OperationalError("COMMIT", None, OSError("connection lost"))]

        def commit_then_fail(db):
            result = change(db, *args, **kwargs)
            if failures:
                db.commit()
                repeated.add(change.__name__)
                raise failures.pop()
            return result

        return write(self, commit_then_fail)

    monkeypatch.setattr(Ledger, "write", write_twice)
    task = find_task("shout")(input=mill.input, output=mill.output)
    status = api.run(task, ledger=ledger, workers=0).status()
    assert {"apply", "claim", "reserve", "commit"} <= repeated
    assert (status.total, status.done, status.failed, status.computed) == (50, 49, 1, 49)
    assert len(mill.events("compute")) == 50
    mill.assert_whole(but=["r3"])


def test_a_batch_and_a_load_that_outlast_the_lease_happen_once(cluster):
    mill = cluster
    mill.settings["BATCHMILL_LEASE_SECONDS"] = "6"  # A busy machine must not make it lapse.
    mill.sign("trap-claimed")
    mill.worker()
    mill("enqueue", *mill.shout({"a": "slow 7"}))
    first_child = int(mill.await_event("trapped"))
    mill.sign("slow-model")
    os.kill(first_child, signal.SIGKILL)
    mill.await_event("at-model")
    rival = mill.worker()
    wait_until(lambda: "ready." in rival.text and mill.job().status().state == "running")
    seen = mill.ledger.read(
        lambda db: db.exec_driver_sql("SELECT max(started_at) FROM attempts").scalar()
    )
    wait_until(
        lambda: (
            mill.ledger.read(
                lambda db: db.exec_driver_sql("SELECT max(lease_until) FROM attempts").scalar()
            )
            > seen + 14
        ),
        what="a load that outlasts the lease, and the four seconds that Celery gives a new child",
    )
    mill.sign("open-model")
    mill("wait")
    assert (len(mill.events("load")), mill.events("compute")) == (2, ["a"])
    mill.assert_whole()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_keeps_finished_work_and_hands_back_the_rest(mill, number):
    task = [*mill.shout({f"r{n}": "gate g" if n == 39 else "t" for n in range(40)}), "--workers", 1]
    run = mill.start("run", *task, "--batch-size", 5)
    mill.await_event("at-g")
    wait_until(lambda: mill.job().status().done == 35)
    run.signal_all(number)
    assert "Traceback" not in run.finish(130).text
    done = mill.job().status().done
    assert len(mill.outputs()) == done
    mill.sign("open-g")
    assert mill.json("run", *task)["computed"] == 40 - done
    mill.assert_whole()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_that_lands_in_a_finalizer_still_ends_the_run(mill, number):
    rows = {f"r{n}": "t" for n in range(8192)} | {"last": "stall a finalizer"}
    run = mill.start("run", *mill.shout(rows))
    mill.await_event("at-finalizer")
    run.signal_all(number)
    assert "Traceback" not in run.finish(130).text


def test_a_terminated_worker_hands_back_its_batch(sqlite_cluster):
    mill = sqlite_cluster
    worker = mill.worker()
    mill("enqueue", *mill.shout({"a": "gate g"}))
    mill.await_event("at-g")
    worker.popen.terminate()
    worker.finish(seconds=30)
    assert mill.outputs() == {}
    assert "No worker" in mill.json("status")["why"]


def test_cancel_stops_a_batch_in_flight_and_the_same_command_takes_the_job_up(any_mill):
    mill = any_mill
    run = mill.start("run", *mill.shout({"a": "gate g"}))
    mill.await_event("at-g")
    assert "cancel" in mill.refuses("forget")
    mill("cancel")
    mill.sign("open-g")
    assert "cancelled" in run.finish(1).out
    assert mill.outputs() == {}
    mill("run", *mill.shout())
    mill.assert_whole()


@pytest.mark.parametrize(
    ("workload", "place"), [("files", "sqlite"), ("shards", "postgres"), ("sql", "postgres")]
)
def test_a_slice_of_the_soak(tmp_path, workload, place):
    result = soak.soak(tmp_path, "workers", workload, place, faults=11, seed=1)
    assert {*soak.KINDS["workers"]} - {*result["faults"]} <= {"restart_postgres", "kill_helper"}


@pytest.mark.parametrize("workload", soak.SHARES)
def test_a_slice_of_the_soak_of_runs(mill, workload):
    """In a process of its own, since it forks."""
    part = ["--ways", "runs", "--places", "sqlite", "--workloads", workload, "--faults", 1]
    _, result = mill.spawn(sys.executable, soak.__file__, *part).finish().out.split(" ", 1)
    lacking = soak.KINDS["runs"].keys() - json.loads(result)["faults"].keys()
    assert lacking <= {"kill_in_merge", *["kill_in_sql_write"] * (workload != "sql")}
