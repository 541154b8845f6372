"""Giving records the results that exist already, in place of computing them."""

import functools
import shutil
from pathlib import Path

import numpy as np

from ...common.errors import InputError
from ...db import artifacts, progress, records, shards
from ...db.schema import OPEN, Mode, State
from ...results.content import content_hashes
from ...results.files import Copy, Origin
from ...results.lookup import By, StoredResults
from ...storage.digests import chunks_of
from ...storage.hashing import hashes_of, paired
from ...storage.paths import remap
from ...storage.places.place import Staged
from ..outcomes import Done, Postponed, Unstarted
from .batch import Batch, ClaimedItem
from .job_context import JobContext


def reuse(job: JobContext, batch: Batch) -> None:
    """A record whose result is gone after all is left pending, to be computed."""
    for item in batch.items:
        item.outcome = Unstarted({"mode": Mode.COMPUTE.value})
        if not item.row.shard_id:
            _copy_files(job, batch, item, Origin.of(item.row.origin or ""))
    if in_shards := [item for item in batch.items if item.row.shard_id]:
        with job.lock("reuse"):
            _copy_parts(job, batch, in_shards)


def _copy_parts(job: JobContext, batch: Batch, items: list[ClaimedItem]) -> None:
    rows = [item.row for item in items]
    if not (shard := job.ledger.read(shards.get, rows[0].shard_id or 0)):
        return
    data, digests = [row.data for row in rows], [row.digest for row in rows]
    files = [row.files for row in rows]
    contents = content_hashes(job.task, data, digests, files, is_table=shard.is_whole_table)
    keys, stores = hashes_of([row.key for row in rows]), job.results_to_reuse(shard)
    left, room = np.arange(len(items)), job.sizer.max_bytes

    def copy_from(results: StoredResults, by: By, all_hashes: np.ndarray) -> None:
        nonlocal left
        if not len(hashes := all_hashes[left]):
            return
        # What does not fit into memory goes back, for a later batch.
        sizes = results.entries(results.find(hashes, by)).fields["size"].cumsum(dtype=np.int64)
        fitting = max(1, int(sizes.searchsorted(room)))
        for index in left[fitting:]:
            items[index].outcome = Unstarted()
        left, (numbers, parts) = left[:fitting], results.fetch(hashes[:fitting], by)
        for loaded, found, places in results.by_pack(numbers):
            kept = results.kept_in(loaded.pack)
            for place, notes in zip(places.tolist(), loaded.entries.notes[found], strict=True):
                _take(job, items[left[place]], parts[place] or b"", kept, notes)
        left = left[numbers < 0]

    for results in stores:
        copy_from(results, "content", paired(keys, contents))
    for results in stores if job.task.is_pure else ():
        copy_from(results, "content alone", contents)
    # An equal record comes before each of these, and may have been computing until just now.
    if len(left) and job.task.is_pure and _is_too_early(job, batch, stores[0], contents[left]):
        for index in left:
            items[index].outcome = Postponed()
    elif any(files):  # The scan may have given a row a migrated result, which lacks its path.
        bare = content_hashes(job.task, data, digests, (), is_table=shard.is_whole_table)
        for results in stores:
            copy_from(results, "content", paired(keys, bare))


def _take(
    job: JobContext, item: ClaimedItem, part: bytes, kept: list[str] | None, notes: str | None
) -> None:
    try:
        part = job.task.reused_part(item.record, part, kept)
    except InputError:  # Computing it gives the same error, in its proper place.
        return
    item.outcome = Done(part=part, carried=notes, is_reused=True)


def _is_too_early(
    job: JobContext, batch: Batch, results: StoredResults, contents: np.ndarray
) -> bool:
    last = max(item.row.chunk_id or 0 for item in batch.items)
    if job.ledger.read(progress.is_computing_up_to, job.id, last, job.scope):
        return True
    results.refresh()
    return bool((results.find(contents, "content alone") >= 0).any())


def _copy_files(job: JobContext, batch: Batch, item: ClaimedItem, origin: Origin) -> None:
    batch.may_overwrite |= origin.may_overwrite
    if origin.may_overwrite:
        item.outcome = Unstarted({"mode": Mode.OVERWRITE.value})
    if origin.twin:
        (copy,), (key, digest) = origin.files, origin.twin
        twin = job.ledger.read(records.by_key, job.id, [key]).get(key)
        if twin and twin.digest == digest and twin.state in OPEN:
            item.outcome = Postponed()
            return
        if twin and (twin.digest, twin.state, twin.outputs) == (digest, State.DONE, None):
            item.outcome = Done(is_omitted=True, carried=twin.result, is_reused=True)
            return
        made = job.ledger.read(artifacts.at, batch.claim.root_id, [copy.name]).get(copy.name)
        if not made or (made.digest, made.recipe) != (digest, job.row.recipe):
            return
        origin = Origin([copy._replace(checksum=made.checksum)], made.result, is_moved=False)
    if origin.is_moved:
        batch.moved += origin.files
    try:
        staged = tuple(_stage(batch, copy) for copy in origin.files)
    except FileNotFoundError:
        return
    if [each.checksum.digest for each in staged] == [copy.checksum for copy in origin.files]:
        item.outcome = Done(staged=staged, carried=origin.result, is_reused=True)


def _stage(batch: Batch, copy: Copy) -> Staged:
    original = remap(copy.location) / copy.name
    if isinstance(original, Path) and original.is_dir():
        fill = functools.partial(shutil.copytree, original, dirs_exist_ok=True)
        return batch.staging.build_folder(copy.path, fill)
    return batch.staging.write(copy.path, chunks_of(original))
