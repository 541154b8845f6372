"""`make soak`: random faults on a running job, after which nothing may be lost, corrupt or stale.

The seed fixes the order of the faults and their targets, not the instants at which they land.
"""

import argparse
import collections
import contextlib
import json
import os
import random
import signal
import statistics
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "tests"))
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

import chain_tasks  # noqa: E402
from harness import Mill  # noqa: E402
from services import Postgres, Redis, wait_until  # noqa: E402

from batchmill import api  # noqa: E402
from batchmill.common import processes  # noqa: E402
from batchmill.db import attempts  # noqa: E402
from batchmill.tasks.contract.task import steps_before  # noqa: E402
from batchmill.tasks.registry import load_task  # noqa: E402

LEASE_SECONDS = 1
BATCH_SIZE = 8
FAULTS_BETWEEN_RESTS = 10
WEIGHTS = {
    "kill_child": 5,
    "kill_worker": 2,
    "freeze_worker": 1,
    "kill_enqueue": 1,
    "flush_redis": 2,
    "restart_redis": 1,
    "repeat_messages": 2,
    "restart_postgres": 1,
    "edit_inputs": 4,
    "delete_outputs": 3,
}


class Soak:
    """One job that writes files."""

    queues, backlog = "cpu", 600

    def __init__(self, mill, redis, postgres, seed):
        self.mill, self.redis, self.postgres = mill, redis, postgres
        self.chance = random.Random(seed)
        mill.settings |= {
            "BATCHMILL_BROKER": redis.url,
            "BATCHMILL_LEASE_SECONDS": str(LEASE_SECONDS),
        }
        self.versions = collections.defaultdict(list)
        self.workers, self.first_calls = [], []
        self.recoveries, self.redone = collections.defaultdict(list), []

    def run(self, faults):
        kinds = [name for name in WEIGHTS if self.postgres or name != "restart_postgres"]
        weights = [WEIGHTS[name] for name in kinds]
        chosen = kinds + self.chance.choices(kinds, weights, k=faults - len(kinds))
        self.chance.shuffle(chosen)
        self._write([f"r{n}" for n in range(2 * self.backlog)])
        self.first_calls = self.redis.client.lrange("cpu", 0, 3)
        self.workers = [self.mill.worker(self.queues), self.mill.worker(self.queues)]
        for number, fault in enumerate(chosen):
            self._keep_busy(number)
            try:
                getattr(self, fault)()
                self._check_nothing_is_corrupt()
                assert all(w.popen.poll() is None for w in self.workers), "a worker has exited"
            except Exception as error:
                error.add_note(f"At fault {number}. The latest were {chosen[: number + 1][-5:]}.")
                raise
        self._finish()
        return collections.Counter(chosen)

    def _keep_busy(self, number):
        status = self.job.status()
        if status.total - status.done < self.backlog:
            self._write(self.chance.sample(sorted(self.versions), self.backlog))

    def _finish(self):
        self._enqueue()
        status = self.job.wait(timeout=300)
        assert (status.state, status.done, status.failed) == ("finished", len(self.versions), 0)
        self.mill.assert_whole()
        assert not self.job.verify().damaged

    def _write(self, keys):
        for key in keys:
            self.versions[key].append(f"slow 0.01{len(self.versions[key]):05}")
        self.mill.shout({key: texts[-1] for key, texts in self.versions.items()})
        self._enqueue()

    def _command(self):
        return self.mill.shout()

    def _enqueue(self):
        kind = load_task(self.mill.settings["BATCHMILL_TASKS"].split(",")[0])
        task = kind(input=self.mill.input, output=self.mill.output)
        self.job = api.enqueue(
            task, ledger=self.mill.ledger, broker=self.redis.url, batch_size=BATCH_SIZE
        )

    def _check_nothing_is_corrupt(self):
        """A visible file is a whole result, and if the ledger calls it done, the latest."""
        done = {row.key for row in self.job.manifest() if row.state == "done"}
        for key, texts in self.versions.items():
            try:
                found = (self.mill.output / f"{key}.txt").read_text().lower()
            except FileNotFoundError:
                assert key not in done, f"{key} is lost"
            else:
                assert found in (texts[-1:] if key in done else texts), f"{key} is corrupt or stale"

    def _busy_worker(self):
        """A worker that holds records, and the child that does."""

        def find():
            for attempt in self.mill.ledger.read(attempts.unclosed):
                for worker in self.workers:
                    if processes.pid_of(attempt.parent) == worker.popen.pid and processes.find(
                        attempt.process
                    ):
                        return worker, attempt.process
            if self.job.status().is_at_rest:
                self._write(self.chance.sample(sorted(self.versions), self.backlog))
            return None

        found = wait_until(find, what="a busy worker")
        time.sleep(self.chance.uniform(0, 0.1))  # So that the fault lands at any stage of a batch.
        return found

    def _held_by(self, child):
        def count(db):
            rows = db.exec_driver_sql(
                "SELECT process, record_ids FROM attempts WHERE state IN ('live', 'revoked')"
            )
            ids = [ids for process, ids in rows if process == child]
            return sum(len(json.loads(each) if isinstance(each, str) else each) for each in ids)

        return self.mill.ledger.read(count)

    def _await_recovery(self, name, child):
        """Until the records that a child held are free for others."""
        started, held = time.monotonic(), self._held_by(child)
        wait_until(lambda: not self._held_by(child), what="recovery")
        self.recoveries[name].append(time.monotonic() - started)
        if name.startswith("kill"):
            self.redone.append(held)

    def kill_child(self):
        _, child = self._busy_worker()
        os.kill(processes.pid_of(child), signal.SIGKILL)
        self._await_recovery("kill_child", child)

    def kill_worker(self):
        worker, child = self._busy_worker()
        worker.kill()
        self.workers[self.workers.index(worker)] = self.mill.worker(self.queues)
        self._await_recovery("kill_worker", child)

    def freeze_worker(self):
        worker, child = self._busy_worker()
        self.mill.freeze(worker)
        self._await_recovery("freeze_worker", child)
        self.edit_inputs()
        worker.signal_all(signal.SIGCONT)

    def kill_enqueue(self):
        before = self.job.row().submitted_at
        self.mill.input.write_text(self.mill.input.read_text() + "\n")
        enqueue = self.mill.start("enqueue", *self._command(), "--batch-size", BATCH_SIZE)
        wait_until(lambda: self.job.row().submitted_at != before, what="the scan")
        enqueue.kill()

    def flush_redis(self):
        self.redis.client.flushall()

    def restart_redis(self):
        self.redis.restart()

    def repeat_messages(self):
        self._busy_worker()
        self.redis.client.rpush("cpu", *self.first_calls, *self.redis.client.lrange("cpu", 0, 3))

    def restart_postgres(self):
        self.postgres.restart()

    def edit_inputs(self):
        """Among them those in flight, which are the ones that a late worker could make stale."""
        query = "SELECT key FROM records WHERE state = 'running'"
        running = self.mill.ledger.read(lambda db: db.exec_driver_sql(query).scalars().all())
        self._write({*running, *self.chance.sample(sorted(self.versions), 20)})

    def delete_outputs(self):
        done = sorted(row.key for row in self.job.manifest() if row.state == "done")
        for key in self.chance.sample(done, min(len(done), 10)):
            (self.mill.output / f"{key}.txt").unlink()
        self._enqueue()


class ChainSoak(Soak):
    """Two chains that share steps, and drop, split and join rows into every kind of output."""

    queues, backlog = "cpu,other", 40

    def __init__(self, mill, *others):
        super().__init__(mill, *others)
        self.pipeline = mill.folder / "pipeline.py"
        self.pipeline.write_text(f"import chain_tasks\nlast = chain_tasks.chain('{mill.folder}')\n")
        mill.settings |= {
            "BATCHMILL_TASKS": f"{self.pipeline}:last",
            "PYTHONPATH": str(HERE.parent / "tests"),
        }

    @property
    def texts(self):
        return {key: texts[-1] for key, texts in self.versions.items()}

    def _write(self, keys):
        for key in keys:
            form = self.chance.choice(["slow {}", "slow {}|b", "a|slow {}|c", "slow drop {}"])
            self.versions[key].append(form.format(f"{key}.{len(self.versions[key])}"))
        self.mill.shout(self.texts)
        self._enqueue()

    def _command(self):
        return [f"{self.pipeline}:last"]

    def _enqueue(self):
        last = chain_tasks.chain(self.mill.folder)
        other = chain_tasks.loud(
            input=steps_before(steps_before(last)[0])[0], output=self._other, mark="!"
        )
        places = {"ledger": self.mill.ledger, "broker": self.redis.url}
        self.other_job, self.job = (
            api.enqueue(task, batch_size=BATCH_SIZE, prune=True, **places) for task in (other, last)
        )

    @property
    def _other(self):
        return self.mill.output / "other"

    def _keep_busy(self, number):
        if number and number % FAULTS_BETWEEN_RESTS == 0:
            self._finish()

    def _finish(self):
        self._enqueue()
        for job in (self.job, self.other_job):
            status = job.wait(timeout=300)
            assert status.exit_code == 0, (status.why, list(job.failures())[:3])
        chain_tasks.assert_fresh(self.mill.folder, self.texts)
        found = [(row["id"], row["loud"]) for row in chain_tasks.rows_in(self._other)]
        wanted = chain_tasks.by_id(chain_tasks.expected(self.texts, "!"), "loud")
        assert sorted(found) == sorted(wanted.items())
        assert not (self.job.verify().damaged or self.other_job.verify().damaged)

    def _check_nothing_is_corrupt(self):
        """Each row of the joined table, if that is there, is of one version of its input."""
        with contextlib.suppress(FileNotFoundError):
            for row in chain_tasks.rows_in(self.mill.output / "all.jsonl"):
                key = row["id"].partition("#")[0]
                assert row["text"] in self.versions[key], f"{key} is corrupt"
                assert row in chain_tasks.expected({key: row["text"]}), f"{key} mixes versions"

    def edit_inputs(self):
        self._write(self.chance.sample(sorted(self.versions), 10))

    def delete_outputs(self):
        """At rest, since a file that a worker is just publishing would be lost after the scan."""
        self._finish()
        files = sorted(self.mill.output.rglob("*.*"))
        for file in self.chance.sample([f for f in files if f.is_file() and "/." not in str(f)], 3):
            file.unlink()
        self._enqueue()


WORKLOADS = {"files": Soak, "chains": ChainSoak}


def soak(folder, database, faults, seed, workload="files"):
    with contextlib.ExitStack() as stack:
        postgres = stack.enter_context(Postgres()) if database == "postgres" else None
        url = postgres.new_database() if postgres else f"sqlite:///{folder}/ledger.sqlite"
        redis = stack.enter_context(Redis())
        trial = WORKLOADS[workload](stack.enter_context(Mill(folder, url)), redis, postgres, seed)
        counts = trial.run(faults)
        for worker in trial.workers:
            worker.kill()
    return {
        "faults": dict(counts),
        "seconds_to_recover": {
            name: {"median": round(statistics.median(times), 2), "worst": round(max(times), 2)}
            for name, times in trial.recoveries.items()
        },
        "records_redone_per_kill": round(statistics.fmean(trial.redone or [0]), 1),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--faults", type=int, default=1000, help="half of them on each kind of ledger"
    )
    parser.add_argument("--workload", choices=WORKLOADS, default="files")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(prefix="batchmill-soak-") as work,
        ProcessPoolExecutor() as pool,
    ):
        halves = {}
        for database in ("sqlite", "postgres"):
            (folder := Path(work, database)).mkdir()
            halves[
                pool.submit(
                    soak, folder, database, options.faults // 2, options.seed, options.workload
                )
            ] = database
        for half in as_completed(halves):
            if error := half.exception():
                traceback.print_exception(error)
            else:
                print(halves[half], json.dumps(half.result()), flush=True)
    sys.exit(any(half.exception() for half in halves))
