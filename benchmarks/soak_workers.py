"""Faults on two Celery workers, on Redis and on PostgreSQL."""

import collections
import contextlib
import itertools
import os
import random
import signal
import sys
import time

import psutil
from services import wait_until
from soak_judge import Judge, SqlJudge
from soak_workloads import WORKLOADS

from batchmill import api
from batchmill.common import processes
from batchmill.common.failpoints import Failpoint
from batchmill.db import attempts, packs

LEASE_SECONDS = 1
BATCH_SIZE = 8
SHARE_REMOVED = 0.1
# A file in a bucket takes several requests, so a soak there has this many times fewer records.
FEWER_IN_A_BUCKET = 4
WEIGHTS = {
    "kill_helper": 4,
    "kill_child": 5,
    "kill_worker": 2,
    "freeze_worker": 1,
    "kill_enqueue": 1,
    "kill_at_failpoint": 5,
    "flush_redis": 2,
    "restart_redis": 1,
    "repeat_messages": 2,
    "restart_postgres": 1,
    "edit_inputs": 4,
    "delete_outputs": 1,
}


class WorkerSoak:
    """Two Celery workers on the jobs of a workload. Each key of `WEIGHTS` names a method."""

    def __init__(self, name, output, mill, redis, postgres, seed):
        self.workload, self.mill, self.redis, self.postgres = WORKLOADS[name], mill, redis, postgres
        self.output, self.chance = output, random.Random(seed)
        self.judge = (SqlJudge if self.workload.is_sql else Judge)(
            self.workload, mill.folder, output
        )
        fewer = FEWER_IN_A_BUCKET if output.startswith("s3:") else 1
        self.keys = [f"r{n}" for n in range(self.workload.records // fewer)]
        self.texts, self.numbers = dict.fromkeys(self.keys), itertools.count()
        self.workers, self.first_calls = [], []
        self.failpoints, self.kills = itertools.cycle(Failpoint), collections.Counter()
        self.recoveries = collections.defaultdict(list)
        pipeline = mill.folder / "pipeline.py"
        pipeline.write_text(
            "from pathlib import Path\nfrom soak_workloads import WORKLOADS\n"
            f"first, second = WORKLOADS[{name!r}].tasks(Path({str(mill.folder)!r}), {output!r})\n"
        )
        self.task_names = [f"{pipeline}:first", f"{pipeline}:second"]
        mill.settings |= {
            "BATCHMILL_BROKER": redis.url,
            "BATCHMILL_LEASE_SECONDS": str(LEASE_SECONDS),
            "BATCHMILL_HELPERS": str(int(self.workload.has_helpers)),
            "BATCHMILL_TASKS": ",".join(self.task_names),
            "PYTHONPATH": os.pathsep.join(sys.path),
        }

    def run(self, faults, kinds):
        chosen = self._choose(faults, kinds)
        self._edit(self.keys)
        self.first_calls = self.redis.client.lrange("cpu", 0, 3)
        self.workers = [self.mill.worker(self.workload.queues) for _ in range(2)]
        for number, fault in enumerate(chosen):
            try:
                self._keep_busy()
                getattr(self, fault)()
                self.judge.check_in_flight(self._published_texts())
                assert all(w.popen.poll() is None for w in self.workers), "a worker has exited"
            except Exception as error:
                error.add_note(f"At fault {number}. The latest were {chosen[: number + 1][-8:]}.")
                error.add_note("\n".join(map(str, self._states())))
                raise
        self._rest()
        for worker in self.workers:
            worker.kill()
        return collections.Counter(chosen)

    @property
    def rests(self):
        return self.judge.rests

    def _choose(self, faults, kinds):
        """Each kind that applies comes at least once."""
        applies = {"restart_postgres": self.postgres, "kill_helper": self.workload.has_helpers}
        kinds = [name for name in kinds if applies.get(name, True)]
        weights = [WEIGHTS[name] for name in kinds]
        chosen = kinds + self.chance.choices(kinds, weights, k=faults - len(kinds))
        self.chance.shuffle(chosen)
        return chosen

    def _keep_busy(self):
        if all(job.status().is_at_rest for job in self.jobs):
            self._edit(self.chance.sample(self.keys, len(self.keys) // 2))

    def _rest(self):
        """The first verdict comes before any resume, which would make up for what was lost."""
        self._wait()
        undisturbed = self.judge.run_undisturbed(self._present_texts())
        self.judge.compare(undisturbed, is_pruned=False)
        self._enqueue()  # --prune has left what was in flight, or what the other job still had.
        self._wait()
        self.judge.compare(undisturbed, is_pruned=True)
        damaged = [each for job in self.jobs for each in job.verify().damaged]
        assert not damaged, damaged
        wait_until(lambda: not self._stray_files(), what="the last staged files to go")

    def _stray_files(self):
        """The hidden files in the output, but for the listed results of stores that lie in it."""
        hidden = {
            name.rpartition("/")[2]
            for name in self.judge.output.hidden_names()
            if "/files/" not in name
        }
        return hidden - self.mill.ledger.read(packs.listed_files, hidden)

    def _wait(self):
        for job in self.jobs:
            status = job.wait(timeout=300)
            assert status.exit_code == 0, (status, list(job.failures())[:3], self._troubles())

    def _states(self):
        for status in (job.status() for job in self.jobs):
            for step in status.steps or [status]:
                yield step.job, step.task, step.state, step.done, step.total, step.why, step.faults

    def _troubles(self):
        query = "SELECT message FROM writes WHERE message IS NOT NULL"
        return self.mill.ledger.read(lambda db: db.exec_driver_sql(query).scalars().all())

    def _present_texts(self):
        return {key: text for key, text in self.texts.items() if text}

    def _published_texts(self):
        """A row reaches its table or shard some time after its commit, but a file before."""
        jobs = self.jobs if self.workload.has_files else []
        rows = (row for job in jobs for row in job.manifest())
        return {row.key: self.texts[row.key] for row in rows if row.state == "done"}

    def _edit(self, keys):
        self._write(keys)
        self._enqueue()

    def _write(self, keys):
        for key in keys:
            text = self.chance.choice(self.workload.forms).format(next(self.numbers))
            self.judge.note_version(key, text)
            self.texts[key] = None if self.chance.random() < SHARE_REMOVED else text
        self.workload.write_inputs(self.mill.folder, self._present_texts())

    def _enqueue(self):
        settings = {"batch_size": BATCH_SIZE, "prune": True, "overwrite": True}
        self.jobs = [
            api.enqueue(task, ledger=self.mill.ledger, broker=self.redis.url, **settings)
            for task in self.workload.tasks(self.mill.folder, self.output)
        ]

    def _busy_worker(self, condition=lambda child: True):
        """A worker that holds records, and the child that does."""

        def find():
            for attempt in self.mill.ledger.read(attempts.unclosed):
                for worker in self.workers:
                    is_its = attempt.parent and processes.pid_of(attempt.parent) == worker.popen.pid
                    if is_its and processes.find(attempt.process) and condition(attempt.process):
                        return worker, attempt.process
            time.sleep(0.1)  # Asking for the status without a pause would starve the workers.
            self._keep_busy()
            return None

        found = wait_until(find, what="a busy worker")
        time.sleep(self.chance.uniform(0, 0.1))  # So that the fault lands at any stage of a batch.
        return found

    def _await_recovery(self, name, child):
        """Until the records that a child held are free for others."""

        def is_recovered():
            return all(row.process != child for row in self.mill.ledger.read(attempts.unclosed))

        started = time.monotonic()
        wait_until(is_recovered, what="recovery")
        self.recoveries[name].append(time.monotonic() - started)

    def kill_helper(self):
        _, child = self._busy_worker(_helpers_of)
        for helper in _helpers_of(child):
            helper.kill()

    def kill_child(self):
        _, child = self._busy_worker()
        os.kill(processes.pid_of(child), signal.SIGKILL)
        self._await_recovery("kill_child", child)

    def kill_worker(self):
        worker, child = self._busy_worker()
        worker.kill()
        self.workers[self.workers.index(worker)] = self.mill.worker(self.workload.queues)
        self._await_recovery("kill_worker", child)

    def freeze_worker(self):
        """It wakes once its records have been taken back and edited."""
        worker, child = self._busy_worker()
        held = self._running_keys()
        self.mill.freeze(worker)
        self._await_recovery("freeze_worker", child)
        self._edit(held)
        worker.signal_all(signal.SIGCONT)

    def kill_enqueue(self):
        """In its scan of an edited input. As a user would, it then enqueues again."""
        job = self.jobs[-1]
        before = job.row().submitted_at
        self._write(self.chance.sample(self.keys, 10))
        flags = ["--batch-size", BATCH_SIZE, "--prune", "--overwrite"]
        enqueue = self.mill.start("enqueue", self.task_names[-1], *flags)
        wait_until(lambda: job.row().submitted_at != before, what="the scan")
        enqueue.kill()
        self._enqueue()

    def kill_at_failpoint(self):
        """`run` joins the workers after an edit, and dies if it gets to the next failpoint."""
        point, task = next(self.failpoints), self.chance.choice(self.task_names)
        self._wait()
        moved = self.chance.sample(sorted(self._present_texts()), len(self.keys) // 10)
        # They may take over each other's results.
        for key, text in zip(moved, [self.texts[key] for key in reversed(moved)], strict=True):
            self.texts[key] = text
            self.judge.note_version(key, text)
        self._write(self.chance.sample(sorted({*self.keys} - {*moved}), len(self.keys) // 4))
        flags = ["--batch-size", BATCH_SIZE, "--prune", "--overwrite", "--workers", 0]
        run = self.mill.start("run", task, *flags, **{f"BATCHMILL_KILL_{point.name}": "1"})
        self.kills[point.name] += run.finish(None).returncode == -signal.SIGKILL
        self._enqueue()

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
        self._edit([*self._running_keys(), *self.chance.sample(self.keys, 10)])

    def _running_keys(self):
        running = (row.key for job in self.jobs for row in job.manifest() if row.state == "running")
        return sorted({key.partition("#")[0] for key in running} & {*self.keys})

    def delete_outputs(self):
        """At rest, since a file that goes just after its job's scan takes another resume."""
        self._rest()
        files = self.judge.output.names()
        self.judge.output.delete(self.chance.sample(files, min(len(files), 3)))
        self._enqueue()


def _helpers_of(child):
    with contextlib.suppress(psutil.NoSuchProcess):
        family = psutil.Process(processes.pid_of(child)).children()
        return [
            member for member in family if "batchmill.worker.helpers.helper" in member.cmdline()
        ]
    return []
