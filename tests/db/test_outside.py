"""What batchmill needs of the systems around it: databases, Celery, the kernel and the clock."""

import ctypes
import json
import os
import sqlite3
import time
from unittest import mock

import psutil
import pytest
from services import PgBouncer, Redis
from test_rows import run, shards
from toy_tasks import Shout

from batchmill.cli import doctor
from batchmill.common import processes
from batchmill.common.secrets import redact
from batchmill.db import Ledger, ledger
from batchmill.scheduler.broker import broker_url
from batchmill.scheduler.status.status import live_workers
from batchmill.storage.places import syscalls
from batchmill.tasks import InputError, Record, Rejection, thread_count
from batchmill.worker import memory

SECRET = "hunter2"
TEXTS = {"Łódź": "東京", "b": "é"}


def finish_jobs(mill, url):
    job = run(shards(mill, TEXTS | {f"r{n}": "x" for n in range(30)}), ledger=url, batch_size=2)
    assert mill.shard_rows().items() >= {"Łódź": "東京", "b": "É"}.items()
    assert "Łódź" in [row.key for row in job.manifest()] and not job.verify().damaged
    return job.ledger


def test_a_database_works_in_sql_ascii_and_is_refused_in_latin1(mill, postgres):
    finish_jobs(mill, postgres.new_database("SQL_ASCII")).close()
    with pytest.raises(InputError, match=r"is in LATIN1.*--encoding UTF8"):
        Ledger(postgres.new_database("LATIN1"))


def test_a_ledger_works_through_pgbouncer_and_leaves_its_sessions_as_they_were(mill, postgres):
    with PgBouncer(postgres) as pooler:
        opened = finish_jobs(mill, pooler.url_of(postgres.new_database()))
        assert opened.read(lambda db: db.exec_driver_sql("SHOW lock_timeout").scalar()) == "1min"
        with pooler.connect(opened.url.rpartition("/")[2]) as other:
            assert other.execute("SHOW lock_timeout").fetchone() == ("0",)
        opened.close()


@pytest.mark.parametrize(
    ("version", "outcomes"),
    [
        ((3, 34, 1), ["FAILED"]),
        ((3, 51, 2), ["ok", "warning"]),
        ((3, 45, 7), ["ok", "warning"]),
        ((3, 50, 7), ["ok"]),
        ((3, 53, 0), ["ok"]),
    ],
)
def test_doctor_judges_the_version_of_sqlite(mill, monkeypatch, version, outcomes):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", version)
    checks = list(doctor._ledger(None))
    assert [check.outcome for check in checks] == outcomes
    assert outcomes == ["ok"] or {"3.35", "3.51.3's"} & set(checks[-1].detail.split())


def test_a_worker_takes_the_broker_that_enqueue_does_and_its_own_idea_of_auto(sqlite_cluster):
    mill = sqlite_cluster
    with Redis() as other:
        mill.settings |= {"CELERY_BROKER_URL": other.url, "CELERY_BROKER_READ_URL": other.url}
        worker = mill.worker("gpu", "-c", "auto", CUDA_VISIBLE_DEVICES="")
        mill.ready(worker)
        assert other.client.info("clients")["connected_clients"] == 1
    assert [row.concurrency for row in mill.ledger.read(live_workers)] == [1]
    assert "concurrency: 1 " in worker.text


def test_a_step_of_the_clock_kills_no_worker(monkeypatch):
    identity, real = processes.identify(os.getppid()), psutil._pslinux.boot_time
    monkeypatch.setattr(psutil._pslinux, "boot_time", lambda: real() + 3600)
    assert not processes.died_here(identity)
    assert processes.died_here(identity + "1")  # Its id, taken by a later process.


GROUPS = {
    "1": (
        "5:memory:/slurm/job/step\n3:cpu,cpuacct:/slurm/job/step\n0::/\n",
        {
            "cpu/slurm/job/cpu.cfs_quota_us": "50000",
            "cpu/slurm/job/cpu.cfs_period_us": "100000",
            "cpu/slurm/job/step/cpu.cfs_quota_us": "-1",
            "cpu/slurm/job/step/cpu.cfs_period_us": "100000",
            "memory/slurm/job/memory.limit_in_bytes": "5000",
            "memory/slurm/job/memory.stat": "total_rss 900\ntotal_shmem 100\ntotal_cache 3000",
            "memory/slurm/job/step/memory.limit_in_bytes": "9223372036854771712",
            "memory/slurm/job/step/memory.oom_control": "under_oom 0\noom_kill 2",
        },
    ),
    "2": (
        "0::/slurm/job/step\n",
        {
            "slurm/job/cpu.max": "50000 100000",
            "slurm/job/step/cpu.max": "max 100000",
            "slurm/job/memory.max": "5000",
            "slurm/job/memory.stat": "anon 900\nshmem 100\nfile 3000",
            "slurm/job/memory.events": "oom_kill 2",
            "slurm/job/step/memory.max": "8000",
        },
    ),
}


@pytest.mark.parametrize("version", GROUPS)
def test_the_limits_of_a_slurm_job_are_seen(tmp_path, monkeypatch, version):
    from batchmill.common import cgroups

    own, files = GROUPS[version]
    for name, content in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(cgroups, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(cgroups, "_MOUNT", tmp_path)
    monkeypatch.setattr("batchmill.tasks.models.devices.core_quota", cgroups.core_quota.__wrapped__)
    monkeypatch.setattr(memory, "memory_group", cgroups.memory_group.__wrapped__)
    assert (thread_count(), memory.total_and_available(), memory.kernel_kills()) == (
        1,
        (5000, 4000),
        2,
    )


def test_syncfs_gets_a_descriptor_from_before_the_writes(mill, monkeypatch):
    """Here it fails as the kernel's does: for what went wrong since the descriptor was opened."""
    opened_at, written_at, real_open = {}, [], os.open

    def noting_open(path, flags, *more, **named):
        descriptor = real_open(path, flags, *more, **named)
        opened_at[descriptor] = time.monotonic_ns()
        if flags & os.O_EXCL and ".batchmill" in str(path):
            written_at.append(opened_at[descriptor])
        return descriptor

    def syncfs(descriptor):
        ctypes.set_errno(28)
        return -1 if opened_at[descriptor] < written_at[-1] else 0

    monkeypatch.setattr(os, "open", noting_open)
    monkeypatch.setattr(syscalls, "_libc", mock.Mock(syncfs=syncfs))
    mill.shout(8)
    with pytest.raises(Exception, match="No space left"):
        run(Shout(input=mill.input, output=mill.output), batch_size=8)
    assert not mill.tables()


LEAKS = [
    f"https://me:{SECRET}@host/x",
    f"postgresql://me@azure:{SECRET}@host/x",
    f"https://host/v1?api_key={SECRET}&n=1",
    f"https://host/v1?key={SECRET}",
    f"https://host/a?X-Amz-Signature={SECRET}",
    f"https://{SECRET * 4}@host/repository.git",
    f"Client(apiKey='two {SECRET}')",
    f'{{"access_token": "{SECRET}"}}',
    f"x-api-key: {SECRET}",
    f"{{'Authorization': 'Bearer {SECRET}'}}",
    f"tool --api-key {SECRET}",
    str(["tool", "--password", SECRET]),
    json.dumps(json.dumps({"password": SECRET})),
    str((b"authorization", f"Basic {SECRET}".encode())),
    f"DB_PASS={SECRET}",
    f"Bad key: hf_Ab{SECRET * 4}",
]


@pytest.mark.parametrize("text", LEAKS)
def test_a_secret_is_hidden_once_and_for_all(text):
    assert SECRET not in (hidden := redact(text)) and redact(hidden) == hidden


def test_plain_words_are_not_taken_for_secrets():
    for text in ["Unexpected token: }", "postgresql://me@host/db", "key=a, --max-tokens 5"]:
        assert redact(text) == text


class Leak(Shout):
    api_key: str = ""

    def records(self):
        return [*map(Record, ["raises", "rejects"]), Record("listed", problem=" ".join(LEAKS))]

    def process(self, model, batch):
        if batch[0].key == "raises":
            raise OSError(" ".join(LEAKS * 9))
        yield Rejection(batch[0], " ".join(LEAKS))


def test_no_secret_of_an_error_reaches_the_ledger_or_a_report(mill):
    mill.input.touch()
    job = run(Leak(input=mill.input, output=mill.output), code=1, batch_size=1)
    assert len(list(job.failures())) == 3
    assert SECRET not in "".join(sqlite3.connect(mill.folder / "ledger.sqlite").iterdump())
    job.ledger.write(lambda db: db.exec_driver_sql(f"UPDATE records SET error = '{LEAKS[0]}'"))
    assert SECRET not in mill("failures", "--json").text + str(list(job.manifest()))
    run(Leak(input=mill.input, output=mill.output, api_key=SECRET), code=1, start=2)
    mill("report", "-o", "report.html")
    assert SECRET not in (mill.folder / "report.html").read_text()


@pytest.mark.parametrize("password", ["a@{}", "{}@b/c", "a@{}?b", "{}/b", "{}#b", "1/{}", "a {}@b"])
def test_a_password_that_breaks_its_url_is_refused_unseen(password):
    """By parsing alone: connecting would look up a part of the password as a host."""
    password = password.format(SECRET)
    parse, url = (ledger._parse, "postgresql") if "@" in password else (broker_url, "redis")
    with pytest.raises(InputError, match="%40") as error:
        parse(f"{url}://me:{password}@127.0.0.1/0")
    assert SECRET not in str(error.value)


def test_an_at_sign_elsewhere_in_a_url_is_no_fault():
    for url in ["me@azure:a%40b@127.0.0.1/db", "me:a@127.0.0.1/db?application_name=x@y"]:
        assert ledger._parse(f"postgresql://{url}").host == "127.0.0.1"
