"""The stages from decoding to staging, each of which charges an error to its record alone."""

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Iterator
from concurrent.futures import wait

from ...common.errors import InputError
from ...common.parallel import fan_out
from ...db import jobs
from ...db.schema import Mode
from ...scheduler.status.model_use import Stage
from ...storage.digests import signature_of_files
from ...storage.inputs.embedded import unpack_files
from ...storage.record_digests import with_contents
from ...tasks import Note, Part
from ...tasks.contract.calls import CallingTask
from ...tasks.models.devices import allotted_cores
from ..blame import charge, is_out_of_memory, require_record_fault
from ..calls.calls import Calls
from ..helpers.contents import write_contents
from ..helpers.hooks import ResultChunk, is_failure, record_of
from ..helpers.values import size_of
from ..outcomes import Done, Postponed, Refused, Rejected, Unstarted, not_an_outcome
from ..refusals import refusal_in
from .batch import Batch, ClaimedItem
from .job_context import JobContext

# The sizer aims at its bound, so only a batch far beyond it is cut short.
_ROOM_OVER_BOUND = 2
# Attempts outnumber the cores, and more packing threads than cores would only fight for the GIL.
_cores = threading.Semaphore(allotted_cores())


def load(job: JobContext, batch: Batch) -> None:
    with batch.timing(Stage.LOAD):
        batch.model = job.model()


def decode(job: JobContext, batch: Batch) -> None:
    if not (type(job.task).decodes() and batch.items):
        return
    chunks = job.hooks.split(Stage.DECODE, batch.live_items())
    room = _ROOM_OVER_BOUND * job.sizer.max_bytes // len(chunks)
    replies = job.hooks.run(Stage.DECODE, [[item.stored for item in c] for c in chunks], room)
    for chunk, reply in zip(chunks, replies, strict=True):
        batch.held_bytes += reply.size
        batch.seconds[Stage.DECODE] += reply.seconds
        for item, answer in zip(chunk, reply.answers, strict=False):
            if is_failure(answer):
                item.outcome = answer
            else:
                item.record.decoded = answer
        for item in chunk[len(reply.answers) :]:
            item.outcome = Unstarted()


def prepare(job: JobContext, batch: Batch) -> None:
    """An error is left for `process` to meet again and to narrow down."""
    if not isinstance(job.task, CallingTask) and (items := batch.live_items()):
        turn, timing = job.one_at_a_time(Stage.PREPARE), batch.timing(Stage.PREPARE)
        with contextlib.suppress(Exception), turn, timing:
            batch.prepared = [job.task.prepare(batch.model, [item.record for item in items])]


def process(job: JobContext, batch: Batch) -> None:
    items = batch.live_items()
    if isinstance(job.task, CallingTask):
        if batch.mode == Mode.ADOPT:
            items = _decoded_anew(job, batch, items)
        calls = Calls(job, batch, job.task, functools.partial(_decoded_anew, job, batch))
        calls.start(items)
        for run in batch.bulk:
            calls.call_in_bulk(run)
    elif job.service.has_refusals and job.service.holds_back(batch, looks_now=True):
        for item in items:
            item.outcome = Unstarted()
    elif items:
        _process_or_split(job, batch, items)


def _decoded_anew(job: JobContext, batch: Batch, items: list[ClaimedItem]) -> list[ClaimedItem]:
    """A try that has failed may have changed the records or their decoded values in place."""
    for item in items:
        item.record = record_of(item.stored)
    decode(job, batch.only(items))
    return [item for item in items if item.is_done]


def _process_or_split(job: JobContext, batch: Batch, items: list[ClaimedItem]) -> None:
    try:
        return _process(job, batch, items)
    except Exception as error:
        require_record_fault(error)
        if refusal_in(error):
            outcome = charge(error, debug=job.child.debug)
            for item in items:  # Those that have every output that they declare keep them.
                if item.is_done and not _has_all_it_declares(item):
                    item.outcome = outcome
            return None
        out_of_memory = is_out_of_memory(error)
        for item in items:
            item.outcome = Done()
        if len(items) == 1:
            items[0].outcome = charge(error, debug=job.child.debug)
    # Out here, the traceback no longer holds on to the memory.
    if out_of_memory and job.drop_other_models():
        items[0].outcome = Done()
        return _process_or_split(job, batch, items)
    if len(items) > 1:
        half = len(items) // 2
        _process_or_split(job, batch, items[:half])
        _process_or_split(job, batch, items[half:])
        # If both halves fit, the size was to blame, and not one record.
        if out_of_memory and all(item.is_done for item in items):
            job.ledger.write(jobs.lower_batch_ceiling, job.id, half)
    return None


def _has_all_it_declares(item: ClaimedItem) -> bool:
    done = item.outcome
    assert isinstance(done, Done)
    if item.row.shard_id:
        return any(type(each) is Part for each in done.contents) and not item.row.outputs
    given = {getattr(each, "path", None) for each in (*done.contents, *done.staged)}
    return bool(item.row.declared) and given >= set(item.record.outputs or ())


def _process(job: JobContext, batch: Batch, items: list[ClaimedItem]) -> None:
    if batch.prepared:
        prepared = batch.prepared.pop()
    else:
        if not (items := _decoded_anew(job, batch, items)):
            return
        with job.one_at_a_time(Stage.PREPARE):
            prepared = job.task.prepare(batch.model, [item.record for item in items])
    by_record = {id(item.record): item for item in items}
    with job.child.heartbeat.within(job.row.timeout):
        for outcome in job.task.process(batch.model, prepared) or ():
            item = by_record.get(id(getattr(outcome, "record", None)))
            if item is None:
                raise not_an_outcome(f"{job.task.name}.process", outcome)
            item.take(outcome, batch.staging)
    encodes = type(job.task).encodes()
    for item in items:
        if not item.is_untouched:
            continue
        if encodes or item.row.outputs or item.row.shard_id:
            # Raised for the whole batch: a missing result may have shifted those of the others.
            missing = ", ".join(
                item.record.outputs or ["its Part" if item.row.shard_id else "its result"]
            )
            raise InputError(
                f"{job.task.name}.process gave nothing for it, so {missing} would be missing. "
                "Yield an outcome for each record"
            )
        # It may work by side effects alone, or it may lack a `yield`.
        item.take(Note(item.record, "records for which process yielded nothing"), batch.staging)


def await_calls(job: JobContext, batch: Batch) -> None:
    wait(batch.calls)
    while batch.calls:
        batch.calls.pop().result()


def fetch(job: JobContext, batch: Batch) -> None:
    """Wait for the results that are still on the GPU, while the model takes its next batch."""
    with job.child.heartbeat.within(job.row.timeout):
        for item, done in batch.done():
            try:
                if any(map(callable, done.values)):
                    done.values = tuple([v() if callable(v) else v for v in done.values])
            except Exception as error:
                item.outcome = charge(error, debug=job.child.debug)
            for value in done.values:
                batch.held_bytes += size_of(value)
            for outcome in done.contents:
                batch.held_bytes += size_of(outcome.content, 0)


def encode(job: JobContext, batch: Batch) -> None:
    if not (results := [(item, done.values) for item, done in batch.done() if done.values]):
        return
    chunks = job.hooks.split(Stage.ENCODE, results)
    requests = [ResultChunk([(item.stored, values) for item, values in c]) for c in chunks]
    replies = job.hooks.run(Stage.ENCODE, requests, batch.claim.location, batch.claim.token)
    for chunk, reply in zip(chunks, replies, strict=True):
        batch.written_bytes += reply.size
        batch.seconds[Stage.ENCODE] += reply.seconds
        batch.seconds[Stage.WRITE] += reply.write_seconds
        batch.write_cpu_seconds += reply.write_cpu_seconds
        batch.write_wait_seconds += reply.write_seconds - reply.write_cpu_seconds
        for (item, _), outcome in zip(chunk, reply.answers, strict=True):
            item.merge(outcome)


def stage(job: JobContext, batch: Batch) -> None:
    """Write what `process` has yielded itself, and check that the inputs have not changed."""

    @contextlib.contextmanager
    def packing() -> Iterator[None]:
        with _cores, job.child.heartbeat.within(job.row.timeout):
            yield

    with batch.timing(Stage.WRITE):
        batch.written_bytes += write_contents(
            batch.items, batch.staging, debug=job.child.debug, packing=packing
        )
        if batch.mode != Mode.REJECT:
            _check_files(job, batch)


def judge_refusals(job: JobContext, batch: Batch) -> None:
    """Those of a function's own calls are judged as they come, and those of other stages here."""
    has_refusals = any(type(item.outcome) is Refused for item in batch.items)
    if not batch.needs_model or (job.makes_calls and not has_refusals):
        return
    # The records of one call share their outcome. Without refusals, one record tells all.
    telling = batch.items if has_refusals else batch.live_items()[:1] or batch.items[:1]
    for _, alike in itertools.groupby(telling, lambda item: id(item.outcome)):
        first, *others = alike
        if isinstance(first.outcome, Refused):
            job.service.refused(batch, [first, *others], first.outcome, 0)
        elif type(first.outcome) not in (Postponed, Unstarted):
            job.service.answered(batch, first.row, batch.started, math.inf)


def save_usage(job: JobContext, batch: Batch) -> None:
    """Before the results, so that none is ever done and unpaid."""
    job.meter.save()


def note_reads(job: JobContext, batch: Batch) -> None:
    job.reads.note(batch)


def check_outputs(job: JobContext, batch: Batch) -> None:
    """A record is done only if it has given all that it is to give, and that has a place."""
    for item, done in batch.done():
        row = item.row
        if row.shard_id and done.part is None:
            item.outcome = Rejected(
                f"{job.task.name} gave no Part for it, so its row would be missing"
            )
        elif done.part is not None and not row.shard_id:
            item.outcome = Rejected(
                "it gave a Part, but its Source has no gathered_into to put that in"
            )
        elif done.is_omitted:
            continue
        elif row.outputs and not (len(done.staged) == 1 and done.staged[0].path == row.outputs):
            given = {staged.path for staged in done.staged}
            declared = row.outputs.split("\n")
            if not row.shard_id:  # The paths behind the declared ones are from an earlier result.
                declared = declared[: row.declared or 0]
            if missing := [path for path in declared if path not in given]:
                item.outcome = Rejected(
                    f"{job.task.name} gave no artifact for {', '.join(missing)}, which it declares"
                )


def _check_files(job: JobContext, batch: Batch) -> None:
    """A result counts only if its input files still are what the ledger says they are."""

    def check(item: ClaimedItem) -> None:
        files, row = unpack_files(item.row.files or "[]"), item.row
        try:
            signature = signature_of_files(files)
            digest = row.digest if signature == row.signature else with_contents(row.digest, files)
        except (FileNotFoundError, PermissionError) as error:
            job.check_mounted(files[0])
            item.outcome = Rejected(f"{files[0]} can no longer be read ({error.strerror})")
            return
        if digest != row.digest:
            item.outcome = Postponed({"signature": signature, "digest": digest})

    fan_out(check, [item for item in batch.items if item.row.files])
