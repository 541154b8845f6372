"""The life of a batch, from its claim to its commit. `run` and Celery both come here.

Each stage is a function of the job and the batch. It skips the records that have failed, and
changes the outcome of those that fail in it. `overlap.py` runs several attempts side by side.
"""

from ...db.schema import Mode
from ...scheduler.status.model_use import Stage
from ..saving import packing, publish
from . import stages
from .adopt import adopt
from .batch import Batch
from .claims import claimed
from .job_context import JobContext
from .overlap import Slot
from .reuse import reuse


def attempt(job: JobContext, slot: Slot) -> Batch | None:
    """Give the batch once it is committed. None if there was none, or if it was taken back."""
    with claimed(job, alone=slot.is_alone) as batch:
        if batch is None:
            return None
        slot.fill(batch)
        with job.reads.during(batch):
            _compute(job, slot, batch)
        slot.run(Stage.WRITE, packing.pack)
        slot.run(Stage.WRITE, publish.sync)
        slot.run(Stage.LEDGER, publish.fence)
        slot.run(Stage.WRITE, publish.publish)
        slot.run(Stage.WRITE, packing.tidy)
        slot.run(Stage.LEDGER, publish.commit)
        if batch.fault:
            raise batch.fault
        return batch
    return None


def _compute(job: JobContext, slot: Slot, batch: Batch) -> None:
    if batch.needs_model and not job.lend_resident_model(batch):
        slot.run(Stage.LOAD, stages.load)
    if batch.mode == Mode.REJECT or not batch.size:
        pass  # What is left is to retire the artifacts of failed records, or to write a shard.
    elif batch.mode == Mode.MOVE:
        slot.run(Stage.WRITE, reuse)
    elif batch.mode == Mode.ADOPT:
        slot.run(Stage.PROCESS, adopt)
    else:
        slot.run(Stage.DECODE, stages.decode)
        slot.run(Stage.PREPARE, stages.prepare)
        slot.run(Stage.PROCESS, stages.process)
        slot.run(Stage.FETCH, stages.fetch)
    job.observe_computed(batch)
    slot.run(Stage.ENCODE, stages.encode)
    slot.run(Stage.WRITE, stages.stage)
    job.observe_staged(batch)
    slot.run(Stage.WRITE, stages.check_outputs)
    if job.reads.is_watching:
        slot.run(Stage.WRITE, stages.note_reads)
