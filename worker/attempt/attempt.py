"""The life of a batch, from its claim to its commit. `run` and Celery both come here.

Each stage is a function of the job and the batch. It skips the records that have failed, and
changes the outcome of those that fail in it. `overlap.py` runs several attempts side by side.
"""

import contextlib
import functools
from collections.abc import Callable

from ...db.schema import Mode
from ...scheduler.status.model_use import Stage
from ..calls.early_saves import saving_early
from ..saving import packing, publish
from ..saving.sql_table import write_sql_table
from . import stages
from .adopt import adopt
from .batch import Batch
from .claims import claimed
from .job_context import JobContext
from .overlap import Slot, StageFunction
from .reuse import reuse

RunStage = Callable[[Stage, StageFunction], None]


def attempt(job: JobContext, slot: Slot) -> Batch | None:
    """Give the batch once it is committed. None if there was none, or if it was taken back."""
    with claimed(job, alone=slot.is_alone) as batch:
        if batch is None:
            return None
        slot.fill(batch)
        with job.reads.during(batch):
            _compute(job, slot.run, batch)
            job.observe_computed(batch)
            _stage(job, slot.run)
            job.observe_staged(batch)
        if batch.claim.is_for_sql_table:
            slot.run(Stage.WRITE, write_sql_table)
        _commit(slot.run)
        if batch.fault:
            raise batch.fault
        return batch
    return None


def _compute(job: JobContext, run: RunStage, batch: Batch) -> None:
    if batch.needs_model and not job.lend_resident_model(batch):
        run(Stage.LOAD, stages.load)
    if batch.mode == Mode.REJECT or not batch.size:
        pass  # What is left is to retire the artifacts of failed records, or to write a shard.
    elif batch.mode == Mode.MOVE:
        run(Stage.WRITE, reuse)
    elif batch.mode == Mode.ADOPT:
        run(Stage.PROCESS, adopt)
    else:
        run(Stage.DECODE, stages.decode)
        run(Stage.PREPARE, stages.prepare)
        saving = saving_early(job, batch, functools.partial(_save_part, job))
        with saving if job.makes_calls and not batch.bulk else contextlib.nullcontext():
            run(Stage.PROCESS, stages.process)
            run(Stage.FETCH, stages.await_calls)
        run(Stage.FETCH, stages.fetch)


def _stage(job: JobContext, run: RunStage) -> None:
    run(Stage.ENCODE, stages.encode)
    run(Stage.WRITE, stages.stage)
    run(Stage.WRITE, stages.judge_refusals)
    run(Stage.WRITE, stages.check_outputs)
    if job.reads.is_watching:
        run(Stage.WRITE, stages.note_reads)


def _commit(run: RunStage) -> None:
    run(Stage.WRITE, stages.save_usage)
    run(Stage.WRITE, packing.pack)
    run(Stage.WRITE, publish.sync)
    run(Stage.LEDGER, publish.fence)
    run(Stage.WRITE, publish.publish)
    run(Stage.WRITE, packing.tidy)
    run(Stage.LEDGER, publish.commit)


def _save_part(job: JobContext, part: Batch) -> None:
    def run(_: Stage, function: StageFunction) -> None:
        function(job, part)

    with job.reads.during(part):
        _stage(job, run)
    _commit(run)
