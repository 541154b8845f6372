"""Giving a row that has only moved the result that it had under its old number."""

import collections
import contextlib

import orjson

from ..db.schema import Mode
from ..scheduler.part_store import DamagedParts, PartStore
from ..scheduler.shard_parts import ShardParts
from ..storage.digests import digest_bytes
from ..tasks import Artifact
from .batch import Batch, ClaimedItem
from .job_context import JobContext
from .outcomes import Done, Unstarted

_TO_COMPUTE = {"mode": Mode.COMPUTE.value}


def renumber(job: JobContext, batch: Batch) -> None:
    """Reuse each record's old result.

    If that is gone, the record is left pending, to be computed.
    """
    by_shard = collections.defaultdict(list)
    for item in batch.items:
        item.outcome, origin = Unstarted(_TO_COMPUTE), orjson.loads(item.row.origin or "")
        if item.row.shard_id:
            by_shard[origin[0]].append((item, origin[1]))
        else:
            _take_file(batch, item, *origin)
    for shard_id, wanted in by_shard.items():
        shard_parts = ShardParts(job.ledger, shard_id, job.row.recipe, batch.output, hashes=True)
        store = PartStore(job.ledger, shard_parts, batch.output.root, job.with_model_files())
        with contextlib.closing(store), contextlib.suppress(DamagedParts):
            places = store.find([digest for _, digest in wanted])
            for item, digest in wanted:
                if place := places.get(digest):
                    item.outcome = Done(
                        part=store.read(place), carried=place.result, is_reused=True
                    )


def _take_file(batch: Batch, item: ClaimedItem, copy: str, digest: str, result: str | None) -> None:
    batch.shard_files.spent.append(copy)
    with contextlib.suppress(FileNotFoundError):
        content = (batch.output.root / copy).read_bytes()
        if digest_bytes(content) == digest and item.record.outputs:
            artifact = Artifact(item.record, item.record.outputs[0], content)
            item.outcome = Done(contents=(artifact,), carried=result, is_reused=True)
