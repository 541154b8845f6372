"""Claiming records for an attempt, and taking the attempt back unless it commits."""

import collections
import contextlib
import logging
import math
import os
from collections.abc import Iterator

from sqlalchemy import Connection

from ...common.errors import WorkerFault, describe
from ...db import attempts, claims, progress
from ...db.attempts import Revoked
from ...db.claims import BatchLimits, Claim, Claimed
from ...db.records import WriteConflict
from ...db.schema import Mode
from ...db.tokens import new_token
from ...scheduler.recovery import withdraw
from ...storage.paths import remap
from ...storage.places import open_place
from ...storage.places.place import Withdrawn
from ..blame import ProcessBroken
from ..calls.bulk import BulkRun
from .batch import Batch, ClaimedItem
from .job_context import JobContext
from .overlap import Abandoned

_log = logging.getLogger("batchmill")

EXIT_BROKEN = 70
_MAX_COUNTED = 20_000


@contextlib.contextmanager
def claimed(job: JobContext, *, alone: bool) -> Iterator[Batch | None]:
    """Claim a batch, whose lease the parent renews. `alone` says that the child has no other."""
    heartbeat, token = job.child.heartbeat, new_token(job.ledger)
    heartbeat.acquire(token)
    try:
        claim = _claim(job, token, alone)
        batch = claim and _open(job, claim)
        if batch is None:
            yield None
        else:
            with _taking_back_on_error(job, batch.claim):
                yield batch
    finally:
        heartbeat.release(token)  # Last, so that the parent tidies up if we are killed.


@contextlib.contextmanager
def handed_over(job: JobContext, batch: Batch, items: list[ClaimedItem]) -> Iterator[Batch]:
    """Take some records out of a batch, as the batch of a new attempt."""
    heartbeat, token = job.child.heartbeat, new_token(job.ledger)
    places = collections.defaultdict(list)
    for item in items:
        places[item.row.id].append(item.row.position)
    heartbeat.acquire(token)
    try:
        ids = job.ledger.write(attempts.hand_over, batch.claim.token, token, places)
        new_ids, leaving = dict(zip(places, ids, strict=True)), set(map(id, items))
        batch.items = [item for item in batch.items if id(item) not in leaving]
        batch.saved_early += sum(item.is_done for item in items)
        for item in items:
            item.row = item.row._replace(id=new_ids[item.row.id])
        claim = batch.claim._replace(token=token, isolated=False)
        with _taking_back_on_error(job, claim):
            part = Batch(claim, [], [], batch.output, batch.output.stage(token, job.staging_owner))
            part.items = items
            yield part
    finally:
        heartbeat.release(token)


def _claim(job: JobContext, token: str, alone: bool) -> Claim | None:
    if not (size := job.ledger.read(_fair_size, job)):
        return None
    limits = BatchLimits(size, job.sizer.max_chars, alone, is_exact=bool(job.row.batch_size))
    return job.ledger.write(claims.claim, job.id, job.scope, limits, token, job.child.claimant)


def _fair_size(db: Connection, job: JobContext) -> int:
    """Near the end of a job, leave the other children their share."""
    size = job.sizer.size
    cap = min(size * job.peers, _MAX_COUNTED) if job.peers > 1 else 1
    pending = progress.claimable(db, job.id, job.scope, cap)
    if pending == cap or (pending and (job.row.batch_size or job.sizer.is_brief(pending))):
        return size
    return math.ceil(pending / job.peers)


def _open(job: JobContext, claim: Claim) -> Batch | None:
    with _taking_back_on_error(job, claim, has_staging=False):
        output = open_place(remap(claim.location))
        if not output.is_reachable():
            raise WorkerFault(
                f"{output.root} cannot be reached here. Mount it, or set BATCHMILL_PATH_MAP. If it "
                "was deleted, give the job's command again."
            )
    with _taking_back_on_error(job, claim):
        is_plain = (
            job.calls_in_bulk
            and not (claim.isolated or claim.is_probe)
            and claim.rows[:1]
            and claim.rows[0].mode in (Mode.COMPUTE, Mode.OVERWRITE)
        )
        runs = (row for row in claim.rows if is_plain and row.chunk_id and not row.refused_at)
        in_bulk = ((row, job.chunks.of(row)) for row in runs)
        bulk = [BulkRun(row, chunk) for row, chunk in in_bulk if not chunk.has_files]
        taken = {run.run.id for run in bulk}
        rows = _records_of(job, [row for row in claim.rows if row.id not in taken])
        return Batch(claim, rows, bulk, output, output.stage(claim.token, job.staging_owner))
    return None


def _records_of(job: JobContext, claimed: list[Claimed]) -> list[Claimed]:
    """Expand each run into its records, which share the run's fields from `id` on."""
    rows, new = [], tuple.__new__  # Quicker than the named tuple's own constructor.
    for row in claimed:
        if row.chunk_id is None:
            rows.append(row)
            continue
        data, of_run = job.chunks.of(row).data(row), row[Claimed._fields.index("id") :]
        members = job.chunks.members(row)
        rows += [
            new(
                Claimed, (key, data[at], outputs, line, files, at, digest, signature, None, *of_run)
            )
            for at, key, digest, line, outputs, files, signature in members
        ]
    return rows


@contextlib.contextmanager
def _taking_back_on_error(
    job: JobContext, claim: Claim, *, has_staging: bool = True
) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if isinstance(error, ProcessBroken | SystemExit) and not job.child.in_process:
            # End as a crash would, so that the parent narrows down the record to blame.
            exited = isinstance(error, SystemExit)
            cause = f"the worker child exited ({describe(error)})" if exited else str(error)
            job.child.heartbeat.update(exit_reason=cause[:600])
            os._exit(EXIT_BROKEN)
        if isinstance(error, Revoked | WriteConflict | Withdrawn):
            _log.info("A batch of job %d was taken back", job.id)
        # Whatever fails here, recovery finishes later.
        job.ledger.write(attempts.revoke, claim.token)
        if not has_staging or withdraw(claim.location, claim.token):
            job.ledger.write(attempts.free, claim.token)
        if not isinstance(error, Revoked | WriteConflict | Withdrawn | Abandoned):
            raise
