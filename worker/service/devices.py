"""Sharing out a machine's GPUs and cores among worker children."""

import gc
import os
from collections.abc import Sequence
from pathlib import Path

from ...common import processes
from ...common.settings import lease_seconds
from ...db import Ledger
from ...db.claims import Claimant
from ...scheduler.status.status import live_workers
from ...tasks.models.devices import THREAD_VARIABLES, allotted_cores, visible_gpus
from ...tasks.registry import export_task_files
from ..attempt.job_context import Child
from ..attempt.model_cache import ModelCache
from ..heartbeat import Heartbeat
from . import descendants
from .supervisor import WorkerInfo


def default_concurrency(queues: Sequence[str]) -> int:
    """A child per core for the cpu queue. Else one per GPU, or a single one with all cores."""
    return allotted_cores() if list(queues) == ["cpu"] else max(1, len(visible_gpus()))


def take_gpu(index: int) -> str:
    """Leave this process one GPU to see. To be called before any ML library is imported."""
    if not (gpus := visible_gpus()):
        return "cpu"
    os.environ["CUDA_VISIBLE_DEVICES"] = gpus[index % len(gpus)]
    return f"cuda:{index % len(gpus)}"


def set_up_process(child: Child) -> None:
    """Set up a process that is only a worker child, and not the user's own."""
    child.heartbeat.record_crashes()
    descendants.end_with_this_process(child.claimant.process)
    export_task_files(child.heartbeat.folder)
    # A batch is thousands of small objects, each of which would count towards a collection.
    gc.freeze()
    gc.set_threshold(50_000)
    gc.enable()


def new_child(worker_info: WorkerInfo, device: str, ledger: Ledger | None = None) -> Child:
    heartbeat = Heartbeat(Path(worker_info.folder))
    heartbeat.update(device=device)
    claimant = Claimant(worker_info.worker_id, processes.identify(), lease_seconds())
    model_cache = ModelCache(worker_info.concurrency)
    ledger = ledger or Ledger(worker_info.ledger, wait=True)
    return Child(ledger, claimant, heartbeat, model_cache, worker_info.queues, worker_info.helpers)


class ThreadShare:
    """Divides the cores among the children of all workers with the same cores and queues."""

    def __init__(self, worker_info: WorkerInfo) -> None:
        self._worker_info = worker_info
        self._is_ours = "OMP_NUM_THREADS" not in os.environ

    def apply(self, child: Child) -> None:
        rows = child.ledger.read(live_workers)
        me = next((row for row in rows if row.id == self._worker_info.worker_id), None)
        alike = [row for row in rows if me and (row.cores, row.queues) == (me.cores, me.queues)]
        children = max(self._worker_info.concurrency, sum(row.concurrency for row in alike))
        child.cores = max(1, allotted_cores() // children)
        if self._is_ours:
            os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(child.cores)))
