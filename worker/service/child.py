"""A child of the local pool. It takes turns at its jobs until its parent ends it."""

import gc
import logging
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from ...db import Scope
    from ...scheduler.task_spec import PackedClass
    from .supervisor import WorkerInfo

EXIT_LEDGER_FULL = 74
_IDLE_SECONDS = 0.05


class ChildConfig(NamedTuple):
    worker_info: "WorkerInfo"
    slot: int
    scopes: Mapping[int, "Scope"]
    """The scope of each job that it is to work on, earlier steps first."""
    tasks: Mapping[int, "PackedClass"]
    """The task classes of these jobs, and of the steps before them."""
    import_path: Sequence[str]
    secrets: Mapping[str, dict[str, Any]]


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # Until the handlers can be imported.
    gc.disable()  # Until the imports are done.
    from ...db import LedgerFull, jobs, progress
    from ...db.schema import JobState
    from ...scheduler.task_spec import unpack_class
    from ...tasks import task_secrets
    from ..attempt.turn import Turns
    from .descendants import outlast_stop_signals
    from .devices import ThreadShare, new_child, set_up_process, take_gpu
    from .spawning import FOR_TABLES

    outlast_stop_signals()
    if sys.argv[-1] == FOR_TABLES:
        import pyarrow

        sys.argv.pop()
        pyarrow.array(())  # The first call imports pandas, where that is installed.
    try:
        config: ChildConfig = pickle.load(sys.stdin.buffer)
    except EOFError:  # A spare, whose parent has been killed.
        os._exit(0)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    logging.getLogger("batchmill").disabled = True  # The parent reports, from the ledger.
    sys.path[:] = config.import_path
    task_secrets.given.update(config.secrets)
    child = new_child(config.worker_info, take_gpu(config.slot))
    set_up_process(child)
    ThreadShare(config.worker_info).apply(child)
    child.kinds = {job_id: unpack_class(packed) for job_id, packed in config.tasks.items()}
    turns = Turns(child)

    def take_a_turn(job_id: int) -> bool:
        scope = config.scopes[job_id]
        has_work = child.ledger.read(progress.claimable, job_id, scope, 1)
        job = child.ledger.read(jobs.get, job_id) if has_work else None
        return bool(job and job.state == JobState.ACTIVE and turns.take(job, scope).records)

    try:
        while not child.heartbeat.must_stop():
            if not sum(map(take_a_turn, config.scopes)):
                time.sleep(_IDLE_SECONDS)
    except LedgerFull:
        os._exit(EXIT_LEDGER_FULL)
    os._exit(0)


def _die_with_parent() -> None:
    while os.read(0, 1):
        pass
    os._exit(0)


if __name__ == "__main__":
    main()
