"""The packs that an attempt writes for one shard. The fence lists them in the ledger."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...db.rows import PackRow, ShardRow
from ...results.lookup import LoadedPack, StoredResults
from ...results.store import store_of_shard
from ...results.writing import bounded, copies_of, reading_options, write_pack
from ...storage.formats.entries import Entries
from .context import WriteContext


class PackList:
    def __init__(self, context: WriteContext, shard: ShardRow) -> None:
        self._context, self._shard = context, shard

    def add_row(self, columns: Mapping[str, Any], like: PackRow | None = None) -> None:
        """It is of the job's recipe, unless it is to be `like` another pack."""
        job = self._context.job
        own = {"recipe": job.recipe, "options": reading_options(job.options)}
        if like and like.recipe != job.recipe:
            own = {"recipe": like.recipe, "options": like.options}
        elif like and like.options is not None:
            own["options"] = like.options
        self._context.files.packs.append({"shard_id": self._shard.id, **own, **columns})

    def _add(self, entries: Entries, parts: Sequence[bytes], like: PackRow | None = None) -> None:
        store = store_of_shard(self._context.ledger, self._shard)
        self.add_row(write_pack(store, self._context.token, entries, parts), like)

    def add_fresh(self, fresh: LoadedPack) -> None:
        """The batch's own results, but for those that their new shard is to hold alone."""
        entries, parts = fresh.entries, fresh.parts
        if held := self._context.files.only_copies.get(self._shard.id):
            rows = np.flatnonzero(~held.has(entries.hashes("content")))
            entries, parts = entries.only(rows), [parts[row] for row in rows.tolist()]
        for some in bounded(entries.fields["size"]):
            self._add(entries.only(some), parts[some])

    def add_copies(self, results: StoredResults, numbers: np.ndarray, like: PackRow | None) -> bool:
        """Copy some results out of a published file. False if some could not be read."""
        copied = 0
        for entries, parts in copies_of(results, numbers):
            self._add(entries, parts, like)
            copied += len(parts)
        return copied == len(numbers)
