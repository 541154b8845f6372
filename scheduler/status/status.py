"""What `status` says of a job and of a worker."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import Connection

from ...common import processes
from ...db import workers
from ...db.rows import ScanRow, WorkerRow
from .usage import Usage

Phase = Literal[
    "scanning", "running", "waiting", "paused", "stopped", "incomplete", "halted", "cancelled",
    "finished",
]  # fmt: skip
_AT_REST = ("stopped", "incomplete", "halted", "cancelled", "finished")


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
    inputs: Sequence[str] = ()
    output: str | None = None
    after: Sequence[int] = ()
    """The jobs whose rows it takes."""
    steps: Sequence["Status"] = ()
    """For the last step of a chain: each job of the chain by itself, earlier ones first.

    The counts are then the last step's, and the state and the exit code are the whole chain's.
    """
    seconds_per_record: float | None = None
    """For a step of a chain: its time for one record, without its waits for rows."""
    waits_for: int | None = None
    """The step before, if this one has nothing to do until that has made more rows."""
    is_slowest: bool = False
    """Whether this step takes the chain's longest for its records."""
    usage: Usage | None = None
    """Of all the job's runs and tries; for a chain, of all its steps."""

    @property
    def state_in_words(self) -> str:
        """A job that has come to its end with nothing done has failed."""
        has_failed = self.state == "finished" and self.failed and not self.done
        return "failed" if has_failed else self.state

    @property
    def own(self) -> "Status":
        """The status of the job by itself, without the steps before it."""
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


def is_live_scan(scan: ScanRow) -> bool:
    return not (scan.error or scan.lapsed or processes.died_here(scan.process))
