"""Where a job stands, and in plain words why it is not moving."""

import dataclasses
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import Connection

from ..common import processes
from ..common.errors import InputError
from ..db import Ledger, Scope, attempts, jobs, links, progress, scans, workers, writes
from ..db.jobs import JobRow
from ..db.schema import OPEN, JobState, Trouble
from ..db.scope import WHOLE, selection_of
from ..db.sql import AnyRow
from ..db.workers import WorkerRow
from .model_use import model_use

Phase = Literal[
    "scanning", "running", "waiting", "paused", "stopped", "incomplete", "halted", "cancelled",
    "finished",
]  # fmt: skip
_AT_REST = ("stopped", "incomplete", "halted", "cancelled", "finished")
_NOTICEABLE_SECONDS = 5
_TROUBLES_SHOWN = 20
_FOLLOWS = "It waits for rows from"


@dataclass(frozen=True)
class WorkerStatus:
    name: str
    queues: Sequence[str]
    children: Sequence[dict[str, Any]]
    """Each with its `device`, resident `models`, and what it is `doing`."""
    computed: int
    silent_seconds: float


@dataclass(frozen=True)
class Status:
    job: int
    task: str
    state: Phase
    total: int
    done: int
    failed: int
    differs: int
    computed: int
    """Records done by this invocation; from `status`, by the job in all."""
    rate: float
    """Records per second, over the last minute."""
    seconds_left: float | None
    why: str | None
    """What keeps the job from moving, or from being whole."""
    faults: Sequence[str]
    workers: Sequence[WorkerStatus]
    exit_code: int
    model_busy: float | None = None
    """The share of the time that the model was computing, over the latest batches."""
    bottleneck: str | None = None
    """The stage that it waited for most, if it waited much."""
    advice: str | None = None
    """What would keep it busier."""
    after: Sequence[int] = ()
    """The jobs whose rows it takes."""
    steps: Sequence["Status"] = ()
    """For the last step of a chain: each job of the chain by itself, earlier ones first.

    The counts are then the last step's, and the state and the exit code are the whole chain's.
    """
    seconds_per_record: float | None = None
    """Of a step, while it had work."""
    is_slowest: bool = False
    """Whether this step takes the chain's longest for its records."""

    @property
    def own(self) -> "Status":
        """Of the job by itself."""
        return self.steps[-1] if self.steps else self

    @property
    def is_at_rest(self) -> bool:
        """Whether nothing more will happen until someone gives a command."""
        return self.state in _AT_REST


def own_queue(job_id: int) -> str:
    """What a `run` process listens on."""
    return f"job {job_id}"


def live_workers(db: Connection, own: Collection[str] = ()) -> list[WorkerRow]:
    """The caller's `own` workers live even if their leases have lapsed, as after Ctrl-Z."""
    return [row for row in workers.with_lease(db, own) if not processes.died_here(row.process)]


def describe_worker(row: WorkerRow) -> WorkerStatus:
    return WorkerStatus(row.name, row.queues, row.children, row.computed, row.silent_seconds)


def is_live_scan(scan: AnyRow) -> bool:
    return not (scan.error or scan.lapsed or processes.died_here(scan.process))


def is_at_work(ledger: Ledger, job: JobRow) -> bool:
    """Whether a job is writing, or will be as soon as a worker comes."""
    return not ledger.read(status_of, job.id).is_at_rest


def status_of(
    db: Connection,
    job_id: int,
    scope: Scope = WHOLE,
    own_scan: str | None = None,
    own_workers: Collection[str] = (),
) -> Status:
    """With `own_scan`, the scans of other invocations, which select other records, are ignored."""
    steps = step_statuses(db, job_id, scope, own_scan, own_workers)
    if len(steps) == 1:
        return steps[0]
    unfinished = [step for step in steps if step.state != "finished"]
    # What any step does speaks for the chain. Else the first step that has not finished does.
    leading = min(unfinished, key=_rank_of_state, default=steps[-1])
    notes = (f"Job {s.job} ({s.task}): {s.why}" for s in steps if s.why and not _only_follows(s))
    return dataclasses.replace(
        steps[-1],
        state=leading.state,
        why=" ".join(notes) or None,
        faults=list(dict.fromkeys(fault for step in steps for fault in step.faults)),
        workers=list({worker.name: worker for step in steps for worker in step.workers}.values()),
        seconds_left=max((step.seconds_left for step in steps if step.seconds_left), default=None),
        exit_code=max(step.exit_code for step in steps),
        steps=steps,
    )


def _rank_of_state(status: Status) -> int:
    return 0 if status.state in ("scanning", "running") else 2 if status.is_at_rest else 1


def _only_follows(status: Status) -> bool:
    return bool(status.why and status.why.startswith(_FOLLOWS))


def step_statuses(
    db: Connection,
    job_id: int,
    scope: Scope = WHOLE,
    own_scan: str | None = None,
    own_workers: Collection[str] = (),
) -> list[Status]:
    """Of a job and all that it needs. Under a selection, each step has that of its last scan."""
    chain = links.chain_of(db, job_id)
    if len(chain) == 1:
        return [_status_of_job(db, job_id, scope, own_scan, own_workers, [])]
    found: dict[int, Status] = {}
    for id_, before in chain.items():
        own_scope = WHOLE if scope.is_whole else None
        status = _status_of_job(db, id_, own_scope, None, own_workers, [found[b] for b in before])
        pace = progress.seconds_per_record(db, id_)
        found[id_] = dataclasses.replace(status, after=list(before), seconds_per_record=pace)
    # A step that is behind will get about as many records as the one before it.
    sizes: dict[int, int] = {}
    for id_, step in found.items():
        coming = [] if step.state == "finished" else [sizes[each] for each in step.after]
        sizes[id_] = max([step.total, *coming])
    slowest = max(found.values(), key=lambda s: (s.seconds_per_record or 0) * sizes[s.job])
    if slowest.seconds_per_record:
        found[slowest.job] = dataclasses.replace(slowest, is_slowest=True)
    return list(found.values())


def _status_of_job(
    db: Connection,
    job_id: int,
    scope: Scope | None,
    own_scan: str | None,
    own_workers: Collection[str],
    before: Sequence[Status],
) -> Status:
    # Scans, workers, records, counts: each can only have moved on since the one before was read.
    unsealed = [scan for scan in scans.unsealed(db, job_id) if own_scan in (None, scan.token)]
    scope = scope or selection_of(db, job_id)
    alive = live_workers(db, own_workers)
    has_work = progress.has(db, job_id, *OPEN, scope=scope) or writes.any_owed(db, job_id, scope)
    job = jobs.get(db, job_id)
    if job is None:
        raise InputError(f"The ledger has no job {job_id}. `batchmill status` lists its jobs.")
    counts = progress.counts(db, job_id, scope)
    listeners = [row for row in alive if {job.queue, own_queue(job_id)} & {*row.queues}]
    listening = {row.id for row in listeners}
    faults = [row for row in workers.faults_of(db, job_id) if has_work or (before and unsealed)]
    if listeners:
        faults = [row for row in faults if row.worker_id in listening]
    state, why = _phase(db, job, scope, unsealed, has_work, listeners, faults, before)

    troubled = writes.in_trouble(db, job_id) if state == "finished" else []
    notes = (f"{row.path}: {row.message.splitlines()[0]}" for row in troubled[:_TROUBLES_SHOWN])
    why = why or " ".join(notes) or None
    # A selection is expected to leave a table unfinished.
    kinds = {row.trouble for row in troubled} - {Trouble.DISPLACED}
    lacks_output = Trouble.FAILED in kinds or bool(kinds and scope.is_whole)
    differs = counts.differs + sum(row.trouble == Trouble.PARTIAL for row in troubled)
    if state == "finished":
        exit_code = int(bool(counts.failed or differs or lacks_output))
    else:
        exit_code = 2 if state == "halted" and not (job.alarms or counts.done) else 1
    rate = progress.rate(db, job_id) if state in ("running", "scanning") else 0.0
    use = model_use(progress.latest_seconds(db, job_id, since=job.submitted_at))
    left = counts.total - counts.done - counts.failed
    return Status(
        job=job_id,
        task=job.task,
        state=state,
        total=counts.total,
        done=counts.done,
        failed=counts.failed,
        differs=differs,
        computed=job.computed,
        rate=rate,
        seconds_left=left / rate if rate and state == "running" else None,
        why=why,
        faults=[f"{row.name}: {row.message}" for row in faults[:10]],
        workers=[describe_worker(row) for row in listeners],
        exit_code=exit_code,
        model_busy=use.busy,
        bottleneck=use.bottleneck,
        advice=use.advice,
    )


def _phase(
    db: Connection,
    job: JobRow,
    scope: Scope,
    unsealed: Sequence[AnyRow],
    has_work: bool,
    listeners: Sequence[WorkerRow],
    faults: Sequence[WorkerRow],
    before: Sequence[Status],
) -> tuple[Phase, str | None]:
    if not (has_work or unsealed):
        return "finished", None
    if job.state == JobState.HALTED:
        return "halted", job.halt_reason
    if job.state == JobState.CANCELLED:
        return "cancelled", "It was cancelled. The same command again takes it up."
    if job.state == JobState.PAUSED:
        return "paused", f"It is paused. Go on with `batchmill resume {job.id}`."

    # The scan of a later step is for its workers to do, and lasts as long as the steps before.
    is_behind = any(scan.token == links.token_of(job.id) and not scan.error for scan in unsealed)
    is_scanning = not is_behind and any(map(is_live_scan, unsealed))
    broken = None
    if unsealed and not (is_scanning or is_behind):
        cause = unsealed[0].error or "Its process has ended."
        broken = f"The scan of the input was interrupted. {cause} The same command completes it."
    is_idle = bool(broken or is_behind) and not (
        progress.has(db, job.id, *OPEN, scope=scope) or writes.due(db, job.id, scope, 1)
    )
    if broken and is_idle:
        return "incomplete", broken
    awaited = [step for step in before if is_idle and step.state != "finished"]
    follows = f"{_FOLLOWS} job {awaited[0].job}." if awaited else None
    if any(step.is_at_rest and step.state != "stopped" for step in awaited):
        return "incomplete", follows
    if job.queue is None and not (listeners or is_scanning):
        stopped = (
            f"No process is running it. Give its command again, or `batchmill resume {job.id}`."
        )
        return "stopped", broken or follows or stopped
    obstacle = _obstacle(db, job, listeners, faults, is_idle) if has_work or is_behind else None
    if follows and not obstacle:
        return "stopped" if all(step.is_at_rest for step in awaited) else "waiting", follows
    why = " ".join(filter(None, [broken, obstacle])) or None
    return "scanning" if is_scanning else "waiting" if obstacle else "running", why


def _obstacle(
    db: Connection,
    job: JobRow,
    listeners: Sequence[WorkerRow],
    faults: Sequence[WorkerRow],
    is_idle: bool,
) -> str | None:
    if not listeners:
        return job.queue and (
            f'No worker of this ledger listens on the queue "{job.queue}". With the same '
            f"BATCHMILL_LEDGER, start one: {_worker_command(db, job)}"
        )
    if not any(row.tasks is None or job.task in row.tasks for row in listeners):
        advice = f"Start one with it: {_worker_command(db, job)}"
        if not job.defined_in:
            advice = "Install it there, or put it in a file and name that in BATCHMILL_TASKS."
        return f'No worker on the queue "{job.queue}" has the task {job.task}. {advice}'
    if len(faults) == len(listeners):
        return f"No worker can do it. {faults[0].message}"
    if jobs.seconds_deferred(db, job.id):
        return f"It waits for a service that has asked for a pause ({job.wait_reason})."
    if is_idle or not job.queue or any(a.job_id == job.id for a in attempts.unclosed(db)):
        return None
    if progress.idle_seconds(db, job.id) < _NOTICEABLE_SECONDS:
        return None
    if any(child["doing"] for row in listeners for child in row.children):
        return "Its workers are busy with other jobs, and take them in turns."
    return "Its workers are idle, but no call to work reaches them. Check the broker."


def _worker_command(db: Connection, job: JobRow) -> str:
    """A step's worker also reads the results of the steps before, and so needs their tasks."""
    steps = filter(None, (jobs.get(db, job_id) for job_id in links.chain_of(db, job.id)))
    tasks = ",".join(dict.fromkeys(step.defined_in for step in steps if step.defined_in))
    own = f"BATCHMILL_TASKS={shlex.quote(tasks)} " if tasks else ""
    return f"{own}celery -A batchmill.worker worker -Q {shlex.quote(job.queue)}"
