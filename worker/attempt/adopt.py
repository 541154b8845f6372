"""Taking over unknown results, where they fit their records and a recomputed sample agrees."""

import random
from abc import ABC, abstractmethod

from ...common.errors import JobError, RetryLater
from ...db import jobs, shards
from ...outputs.tables.adoptable import Adoptable
from ...storage.digests import checksum
from ...storage.places.place import Staged
from ...tasks import Note
from ..blame import require_record_fault
from ..outcomes import Done
from ..refusals import refusal_in
from . import stages
from .batch import Batch, ClaimedItem
from .job_context import JobContext

_MIN_SAMPLE = 2
_SAMPLE_SHARE = 0.01
_ENOUGH_TO_HALT = 3


def adopt(job: JobContext, batch: Batch) -> None:
    existing = _Rows(job, batch) if batch.items[0].row.shard_id else _Files(job, batch)
    fitting = [item for item in batch.items if existing.fits(item)]
    sample = _sample(fitting)
    agreeing = _recompute(job, batch, existing, sample)
    others = _without(fitting, sample)
    if len(agreeing) == len(sample):
        agreeing += others
    else:
        agreeing += _recompute(job, batch, existing, others)
    if not agreeing and existing.is_suspicious:
        _halt_if_none_agree(job, batch, existing)
    for item, done in batch.only(agreeing).done():
        existing.take(item, done)
        done.adopted = job.has_adopted = True
        done.notes += (Note(item.record, "records adopted"),)
    if unfit := _without(batch.items, fitting):
        _compute(job, batch.only(unfit))


class _Existing(ABC):
    is_suspicious = True
    """Whether it speaks against the job if none of a batch's results can be taken."""

    def __init__(self, job: JobContext, batch: Batch) -> None:
        self._job, self._batch = job, batch
        self.example = f"{batch.output.root}/{batch.items[0].row.outputs or ''}"

    @abstractmethod
    def fits(self, item: ClaimedItem) -> bool: ...

    @abstractmethod
    def agrees(self, item: ClaimedItem, ours: Done) -> bool: ...

    @abstractmethod
    def take(self, item: ClaimedItem, done: Done) -> None: ...


class _Files(_Existing):
    def fits(self, item: ClaimedItem) -> bool:
        job, batch = self._job, self._batch
        files = [batch.output.root / path for path in item.record.outputs or ()]
        try:
            with job.child.heartbeat.within(job.row.timeout):
                return all(job.task.fits(batch.model, item.record, file) for file in files)
        except Exception as error:  # A file that does not open does not fit.
            require_record_fault(error)
            if refusal := refusal_in(error):
                raise RetryLater(refusal.seconds, refusal.reason) from error
            return False

    def agrees(self, item: ClaimedItem, ours: Done) -> bool:
        same_paths = {staged.path for staged in ours.staged} == set(item.record.outputs or ())
        return same_paths and all(map(self._agrees_with, ours.staged))

    def _agrees_with(self, ours: Staged) -> bool:
        existing = self._batch.output.root / ours.path
        if checksum(existing) == ours.checksum:
            return True
        task, staging = self._job.task, self._batch.staging
        return not ours.is_folder and task.agrees(existing.read_bytes(), staging.read(ours))

    def take(self, item: ClaimedItem, done: Done) -> None:
        root, paths = self._batch.output.root, item.record.outputs or ()
        done.staged = tuple(Staged(path, "", checksum(root / path)) for path in paths)


class _Rows(_Existing):
    def __init__(self, job: JobContext, batch: Batch) -> None:
        super().__init__(job, batch)
        self._parts: dict[int, bytes] = {}
        for shard_id in {item.row.shard_id or 0 for item in batch.items}:
            self._read(shard_id, [item for item in batch.items if item.row.shard_id == shard_id])
        self.is_suspicious = bool(self._parts)

    def _read(self, shard_id: int, items: list[ClaimedItem]) -> None:
        job, shard = self._job, self._job.ledger.read(shards.get, shard_id)
        assert shard
        if not job.adopting or job.adopting.shard.id != shard_id:
            job.adopting = Adoptable(job.ledger, job.row, job.with_model_files(), shard)
        self.example = f"{self._batch.output.root}/{shard.path}"
        records, positions = [item.record for item in items], [item.row.position for item in items]
        for item, part in zip(items, job.adopting.parts_of(records, positions), strict=True):
            if part is not None:
                self._parts[id(item)] = part

    def fits(self, item: ClaimedItem) -> bool:
        return id(item) in self._parts

    def agrees(self, item: ClaimedItem, ours: Done) -> bool:
        return ours.part is not None and self._job.task.agrees(self._parts[id(item)], ours.part)

    def take(self, item: ClaimedItem, done: Done) -> None:
        done.part = self._parts[id(item)]


def _sample(fitting: list[ClaimedItem]) -> list[ClaimedItem]:
    """A sample that includes the last record, which shows if a row was added or lost before it."""
    in_order = sorted(fitting, key=lambda item: item.row.position)
    size = min(len(fitting), max(_MIN_SAMPLE, round(_SAMPLE_SHARE * len(fitting))))
    return random.sample(in_order[:-1], max(size - 1, 0)) + in_order[-1:]


def _compute(job: JobContext, batch: Batch) -> None:
    stages.process(job, batch)  # It decodes what has not been prepared.
    stages.await_calls(job, batch)
    stages.fetch(job, batch)


def _halt_if_none_agree(job: JobContext, batch: Batch, existing: _Existing) -> None:
    """A few bad files are just recomputed. If none is good, the job's options must be wrong."""
    job.unadoptable += len(batch.items)
    row = job.ledger.read(jobs.get, job.id)
    has_adopted = job.has_adopted or (row and row.done > row.computed)
    if job.unadoptable >= _ENOUGH_TO_HALT and not has_adopted:
        raise JobError(
            f"The files to adopt, such as {existing.example}, differ from what this job computes. "
            "Name the model and options that made them, or pass --overwrite in place of --adopt."
        )


def _without(items: list[ClaimedItem], others: list[ClaimedItem]) -> list[ClaimedItem]:
    left_out = set(map(id, others))
    return [item for item in items if id(item) not in left_out]


def _recompute(
    job: JobContext, batch: Batch, existing: _Existing, items: list[ClaimedItem]
) -> list[ClaimedItem]:
    """Compute some records, and give those whose results agree with the existing ones."""
    some = batch.only(items)
    if items:
        _compute(job, some)
        stages.encode(job, some)
        stages.stage(job, some)
    return [item for item, done in some.done() if existing.agrees(item, done)]
