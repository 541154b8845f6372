"""Running it for real: many jobs and workers, and the commands that look at them."""

import csv
import json
import os
import re
import socket
import subprocess
import urllib.request

import pandas as pd
import pytest
from harness import PROGRAMS, REPOSITORY, SHORT_LEASE
from prometheus_client.parser import text_string_to_metric_families
from services import Postgres, Redis, free_port, program, wait_until

from batchmill import api
from batchmill.db import Ledger, sqlite
from batchmill.tasks.models.devices import allotted_cores

SECRET = "hunter2"


def test_verify_names_the_damaged_and_repair_computes_only_those(any_mill):
    mill = any_mill
    mill("run", *mill.shout(20))
    (mill.output / "r1.txt").write_text("TEXT 9")
    (mill.output / "r2.txt").write_text("")
    (mill.output / "r3.txt").unlink()
    damaged = mill.json("verify", code=1)["damaged"]
    assert [damage["key"] for damage in damaged] == ["r1", "r2", "r3"]
    assert mill.json("verify", "--repair")["computed"] == 3
    mill.assert_whole()
    assert "20 artifacts checked, 0 damaged" in mill("verify").out


def test_export_writes_the_same_manifest_in_each_format(mill):
    mill("run", *mill.shout({"007": "ab", "b": "reject"}), code=1)
    for suffix in ("csv", "jsonl", "parquet"):
        mill("export", "-o", f"manifest.{suffix}")
    rows = [json.loads(line) for line in (mill.folder / "manifest.jsonl").read_text().splitlines()]
    assert [(row["key"], row["bytes"], row["state"]) for row in rows] == [
        ("007", 2, "done"),
        ("b", None, "failed"),
    ]
    assert list(pd.read_parquet(mill.folder / "manifest.parquet")["path"]) == [
        row["path"] for row in rows
    ]
    table = csv.DictReader((mill.folder / "manifest.csv").read_text().splitlines())
    assert [row["key"] for row in table] == ["'007", "b"]


def test_a_small_job_is_not_stuck_behind_a_huge_one_and_models_stay_resident(sqlite_cluster):
    mill = sqlite_cluster
    mill.worker()
    mill("enqueue", *mill.shout({f"r{n}": "slow 0.05" for n in range(4000)}))
    mill.await_event("compute")
    mill.input, mill.output = mill.folder / "small.jsonl", mill.folder / "small"
    mill("enqueue", *mill.shout(3), "--wait")
    done = mill.job(1).status().done
    wait_until(lambda: mill.job(1).status().done > done)
    assert mill.job(1).status().state == "running" and len(mill.events("load")) == 2


def test_the_bare_worker_runs_in_the_checkout_with_a_child_per_gpu(sqlite_cluster):
    mill = sqlite_cluster
    mill.spawn(
        PROGRAMS / "celery", "worker", "-Q", "gpu", cwd=REPOSITORY, CUDA_VISIBLE_DEVICES="3,5"
    )
    mill(
        "enqueue", *mill.shout({"a": "gate g", "b": "gate g"}), "--queue", "gpu", "--batch-size", 1
    )
    mill.await_event("at-g", 2)
    assert sorted(mill.events("gpus")) == ["3", "5"]
    assert mill.events("threads") == [str(max(1, allotted_cores() // 2))] * 2
    wait_until(
        lambda: (
            [child["models"] for child in mill.job().status().workers[0].children]
            == [["shout"]] * 2
        )
    )
    watch = mill.start("status", 1, "--watch")
    wait_until(lambda: all(words in watch.out for words in ["cuda:1", "working on job 1", " ago"]))
    mill.sign("open-g")
    assert "finished" in watch.finish().out


def test_a_worker_remaps_paths_without_invalidating_anything(sqlite_cluster):
    mill, here, there = (
        sqlite_cluster,
        sqlite_cluster.folder / "here",
        sqlite_cluster.folder / "there",
    )
    (here / "in").mkdir(parents=True)
    (here / "in/a.txt").write_text("x")
    task = ["shout-files", "--folder", here / "in", "--output", here / "out"]
    mill("enqueue", *task)
    here.rename(there)
    mill.worker(BATCHMILL_PATH_MAP=f"{here}={there}")
    mill("wait")
    there.rename(here)
    assert (here / "out/x").read_text() == "X" and mill.json("run", *task)["computed"] == 0


def test_metrics_give_the_backlog(sqlite_cluster):
    mill, port = sqlite_cluster, free_port()
    mill("enqueue", *mill.shout({"a": "t", "b": "t", "c": None}))
    server = mill.start("metrics", "--port", port)

    def scrape():
        try:
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
        except OSError:
            assert server.popen.poll() is None

    text = wait_until(scrape)
    assert text == mill("metrics").out
    samples = {
        (s.name, *s.labels.values()): s.value
        for f in text_string_to_metric_families(text)
        for s in f.samples
    }
    assert samples["batchmill_backlog_records", "cpu"] == 2
    assert samples["batchmill_records", "1", "failed", "shout"] == 1


def test_a_service_that_is_away_is_one_line_without_its_password(mill):
    away = f"mill:{SECRET}@127.0.0.1:{free_port()}"
    for arguments, words in [
        (["enqueue", *mill.shout(1), "--broker", f"redis://{away}/0"], "--broker"),
        (
            ["run", *mill.shout(), "--ledger", f"postgresql://{away}/db?password={SECRET}"],
            "--ledger",
        ),
        (["status", "--ledger", f"mysql://{away}/db"], "not a ledger"),
        (["status", "--ledger", mill.input], "not a database"),
        (["wait"], "no jobs"),
    ]:
        line = mill.refuses(*arguments)
        assert words in line and SECRET not in line
    assert not mill.output.exists()


def test_doctor_runs_each_runtime_and_names_each_fix(mill):
    with Redis("--maxmemory-policy", "allkeys-lru") as redis:
        checks = mill.json("doctor", "--broker", redis.url, code=1, CUDA_VISIBLE_DEVICES="")[
            "checks"
        ]
    (failed,) = [check for check in checks if check["outcome"] not in ("ok", "warning")]
    assert "noeviction" in failed["detail"]
    assert sum(check["subject"].endswith(" on cpu") for check in checks) == 4


def test_a_broker_behind_tls_works_and_its_certificate_is_checked(mill):
    key, certificate, port = mill.folder / "key.pem", mill.folder / "certificate.pem", free_port()
    request = [
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        "/CN=test",
        "-addext",
        "subjectAltName=IP:127.0.0.1",
    ]
    mill.spawn(program("openssl"), *request, "-keyout", key, "-out", certificate).finish()
    tls = [
        "--tls-port",
        port,
        "--tls-cert-file",
        certificate,
        "--tls-key-file",
        key,
        "--tls-auth-clients",
        "no",
    ]
    with Redis(*tls, "--user", "mill", "on", f">{SECRET}", "~*", "&*", "+@all"):
        url = f"rediss://mill:{SECRET}@127.0.0.1:{port}/0"
        assert "certificate" in mill.refuses("enqueue", *mill.shout(3), "--broker", url)
        celery = [PROGRAMS / "celery", "-A", "batchmill.worker"]
        unchecked = [
            mill.spawn(*celery, "-b", url, "worker", "-c", 1),
            mill.spawn(*celery, "worker", "-c", 1, CELERY_BROKER_URL=url),
        ]
        for worker in unchecked:
            wait_until(
                lambda worker=worker: re.search("Cannot connect.*verify failed", worker.text)
            )
            worker.kill()
        mill.settings["BATCHMILL_BROKER"] = f"{url}?ssl_ca_certs={certificate}"
        worker = mill.worker()
        mill("enqueue", *mill.shout(), "--wait")
        assert SECRET not in worker.text
    mill.assert_whole()


def test_sqlite_on_a_network_file_system_has_no_wal_and_one_host(mill, monkeypatch):
    monkeypatch.setattr(sqlite, "_SHARED_FILE_SYSTEMS", ("",))  # Whatever this folder is on.
    assert (
        mill.ledger.read(lambda db: db.exec_driver_sql("PRAGMA journal_mode").scalar()) == "delete"
    )
    monkeypatch.setattr(socket, "gethostname", lambda: "another-node")
    with pytest.raises(api.InputError, match="postgresql://"):
        Ledger(mill.ledger_url)
    os.utime(mill.folder / "ledger.sqlite-host", (0, 0))
    assert Ledger(mill.ledger_url).id == mill.ledger.id


@pytest.fixture
def network():
    """Three hosts on a bridge, each in a network namespace."""

    def ip(*arguments, check=True):
        return subprocess.run(["ip", *arguments], check=check, capture_output=True).returncode

    name, subnet = f"mill{os.getpid()}", f"10.213.{os.getpid() % 250}"
    hosts = [f"{name}-{number}" for number in range(3)]
    if os.geteuid() or ip("netns", "add", name, check=False):
        pytest.skip("this user may not make network namespaces")
    try:
        ip("link", "add", name, "up", "type", "bridge")
        ip("address", "add", f"{subnet}.1/24", "dev", name)
        for number, host in enumerate(hosts, 2):
            ip("netns", "add", host)
            ip(
                "link",
                "add",
                host,
                "master",
                name,
                "up",
                "type",
                "veth",
                "peer",
                "eth0",
                "netns",
                host,
            )
            ip("-n", host, "address", "add", f"{subnet}.{number}/24", "dev", "eth0")
            ip("-n", host, "link", "set", "eth0", "up")
        yield subnet, hosts, ip
    finally:
        for each in [*hosts, name]:
            ip("link", "delete", each, check=False)
            ip("netns", "delete", each, check=False)


def test_three_machines_finish_a_job_while_one_is_cut_off_and_healed(mill, network):
    subnet, hosts, ip = network
    both = f"127.0.0.1,{subnet}.1"
    with (
        Postgres(both, f"{subnet}.0/24") as postgres,
        Redis("--bind", *both.split(","), "--protected-mode", "no") as redis,
    ):
        mill.use_ledger(postgres.new_database().replace("127.0.0.1", f"{subnet}.1"))
        mill.settings |= SHORT_LEASE | {
            "BATCHMILL_BROKER": redis.url.replace("127.0.0.1", f"{subnet}.1")
        }
        mill.sign("trap-claimed")
        cut_off = mill.worker(before=["ip", "netns", "exec", hosts[0]])
        mill("enqueue", *mill.shout(200))
        mill.await_event("trapped")
        ip("link", "set", hosts[0], "down")
        mill.sign("release")
        others = [mill.worker(before=["ip", "netns", "exec", host]) for host in hosts[1:]]
        mill("wait")
        mill("enqueue", *mill.shout(dict.fromkeys(mill.rows, "edited")), "--wait")
        for worker in others:
            worker.popen.terminate()
        ip("link", "set", hosts[0], "up")
        wait_until(lambda: "taken back" in cut_off.text)
        mill.assert_whole()
        mill("enqueue", *mill.shout(mill.rows | {"last": "for the healed one"}), "--wait")
        mill.assert_whole()
        mill("verify")
