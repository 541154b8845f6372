"""Saving a batch's parts in packs, and writing the tables and shards that it completes."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ...db import attempts, packs, shards, writes
from ...db.records import WriteConflict
from ...db.rows import ShardRow, WriteRow
from ...db.schema import Trouble
from ...db.writes import Written
from ...outputs.tables.context import WriteContext
from ...outputs.tables.pack_list import PackList
from ...outputs.tables.writer import Writer
from ...results import upkeep
from ...results.content import content_hashes
from ...results.lookup import LoadedPack
from ...scheduler.status.model_use import Stage
from ...storage.formats.entries import Entries
from ...storage.hashing import HashIndex, hashes_of
from ..attempt.batch import Batch, ClaimedItem
from ..attempt.job_context import JobContext
from ..blame import charge
from ..calls.bulk import BulkRun
from ..outcomes import Done, Raised, Refused, Rejected
from .gathering import gathering


def pack(job: JobContext, batch: Batch) -> None:
    by_shard: dict[int, list[ClaimedItem]] = collections.defaultdict(list)
    for item in batch.items:
        if item.row.shard_id:
            by_shard[item.row.shard_id].append(item)
    for run in batch.bulk:
        by_shard.setdefault(run.run.shard_id or 0, [])
    batch.changed_shards = set(by_shard)
    taken = {w.id: w for w in batch.claim.writes or _acquire_shards(job, batch, by_shard)}
    context = WriteContext(
        job.ledger,
        job.row,
        job.chunks,
        batch.claim.token,
        batch.output.root,
        batch.staging,
        batch.shard_files,
    )
    with batch.timing(Stage.WRITE):
        for shard_id in by_shard.keys() | taken.keys():
            if not (shard := taken.get(shard_id) or job.ledger.read(shards.get, shard_id)):
                raise WriteConflict
            items = by_shard.get(shard_id, [])
            bulk = [run for run in batch.bulk if run.run.shard_id == shard_id]
            each = [
                *(_results_in_bulk(job, shard, run) for run in bulk),
                _results_of(job, shard, items),
            ]
            parts = list(itertools.chain.from_iterable(some.parts for some in each))
            fresh = LoadedPack(Entries.joined([some.entries for some in each]), None, parts)
            if shard_id in taken:
                _write(job, batch, context, taken[shard_id], items, fresh)
            PackList(context, shard).add_fresh(fresh)


def _acquire_shards(
    job: JobContext, batch: Batch, by_shard: dict[int, list[ClaimedItem]]
) -> list[WriteRow]:
    """Lock the shards that this batch completes.

    A batch of suspects for a crash takes none, so that a crash in `gather` is not blamed on its
    records.
    """
    ended = [
        shard_id
        for shard_id, items in by_shard.items()
        if all(type(item.outcome) in (Done, Rejected) for item in items)
    ]
    if batch.claim.isolated or not ended:
        return []
    # A later step would wait for these rows until the whole table is written.
    shard = job.ledger.read(shards.get, ended[0]) if job.has_later_steps else None
    if shard and shard.is_whole_table:
        return []
    return job.ledger.write(attempts.acquire_shards, job.id, batch.claim.token, ended, job.scope)


def _results_in_bulk(job: JobContext, shard: ShardRow, run: BulkRun) -> LoadedPack:
    return LoadedPack(_entries_of(job, shard, run.hashes, run.column, run.parts), None, run.parts)


def _entries_of(
    job: JobContext,
    shard: ShardRow,
    hashes: Iterable[np.ndarray],
    column: Callable[[str], Sequence[str]],
    parts: Sequence[bytes],
    files: Sequence[str | None] = (),
) -> Entries:
    """`hashes` are of the records' keys and digests, and `column` gives any field of theirs."""
    entries = Entries.blank(len(parts))
    entries.fields["key"], entries.fields["digest"] = hashes
    is_table = shard.is_whole_table
    entries.fields["content"] = (
        entries.fields["digest"]
        if is_table and not any(files)
        else content_hashes(job.task, column("data"), column("digest"), files, is_table=is_table)
    )
    entries.describe(parts)
    return entries


def _results_of(job: JobContext, shard: ShardRow, items: Sequence[ClaimedItem]) -> LoadedPack:
    in_order = sorted(items, key=lambda item: item.row.position)
    done = [(item.row, item.outcome) for item in in_order if type(item.outcome) is Done]
    parts, rows = [outcome.part or b"" for _, outcome in done], [row for row, _ in done]

    def column(name: str) -> list[Any]:
        return [getattr(row, name) for row in rows]

    hashes = map(hashes_of, map(column, ["key", "digest"]))
    entries = _entries_of(job, shard, hashes, column, parts, column("files"))
    entries.notes[:] = [outcome.result for _, outcome in done]
    fields, labels = entries.fields, entries.hashes("digest")
    # No other record has this for its content.
    is_bound = np.array([bool(each.staged) or not each.is_reusable for _, each in done], bool)
    fields["content"][is_bound] = labels[is_bound]
    # Files of their own have just been made for these, which an earlier part might not match.
    if len(redone := HashIndex([labels[[bool(outcome.staged) for _, outcome in done]]])):
        upkeep.erase(
            job.ledger,
            lambda: job.ledger.read(packs.of_shard, shard.id),
            lambda old, its: redone.has(its.hashes("digest")) & (old.recipe == job.row.recipe),
        )
    return LoadedPack(entries, None, parts)


def _write(
    job: JobContext,
    batch: Batch,
    context: WriteContext,
    write: WriteRow,
    items: Sequence[ClaimedItem],
    fresh: LoadedPack,
) -> None:
    batch.shard_files.written.append(written := Written(write))
    failed = {(item.row.chunk_id or 0, item.row.position) for item in items if not item.is_done}
    try:
        task = job.with_model_files()
        around = functools.partial(gathering, job, task, write.inputs or {})
        Writer(context, task, written, failed, fresh, around).write()
    except WriteConflict:  # A scan has replaced the records, and so the attempt ends.
        raise
    except Exception as error:
        if isinstance(failure := charge(error, debug=job.child.debug), Raised):
            written.error = failure.error
        elif isinstance(failure, Refused):
            job.service.wait_out(failure)
            batch.shard_files.written.remove(written)  # It stays owed, and has lost no try.
        else:
            written.trouble, written.message = Trouble.FAILED, failure.reason
    if written.is_settled or written.trouble:
        batch.changed_shards.discard(write.id)


def tidy(job: JobContext, batch: Batch) -> None:
    """Put the packs of the shards that were just published in order."""
    for written in batch.shard_files.written:
        with batch.timing(Stage.WRITE), contextlib.suppress(FileNotFoundError):
            _tidy_shard(job, batch, written.write)


def _tidy_shard(job: JobContext, batch: Batch, write: WriteRow) -> None:
    ledger = job.ledger
    if held := batch.shard_files.only_copies.get(write.id):
        upkeep.erase(
            ledger,
            lambda: (p for p in ledger.read(packs.of_shard, write.id) if p.file),
            lambda pack, its: held.has(its.hashes("content")) & (pack.recipe == job.row.recipe),
        )
    upkeep.tidy(ledger, ledger.read(packs.of_shard, write.id), batch.claim.token)
    if write.store and ledger.read(writes.is_last, job.id, batch.claim.token):
        upkeep.collect(ledger, write.store)
