"""Moving results into the store, once, from a file that was adopted or that a release has left."""

from sqlalchemy import Connection

from ...db import Ledger, attempts, packs, shards
from ...db.rows import JobRow, PackRow
from ...results import upkeep
from ...results.lookup import StoredResults
from ...results.store import store_of_shard
from ...results.writing import copies_of, holds_large_arrays, write_pack
from ...tasks import Task
from .published import Published


def import_published(ledger: Ledger, shard_id: int, job: JobRow, task: Task, token: str) -> None:
    """A file without a signature is the only copy of its results. Large arrays stay that way."""
    published = Published(ledger, shard_id)
    shard = published.shard
    if not (published.is_intact and published.recipe == job.recipe):
        return

    def list_packs() -> list[PackRow]:
        listed = ledger.read(packs.of_shard, shard.id)
        return [pack for pack in listed if pack.recipe == job.recipe and published.has(pack)]

    edition, results = (
        published.edition[0],
        StoredResults(ledger, list_packs, job.options, task, job.recipe),
    )
    numbers, new = results.only_in_editions(), []
    stays = not shard.is_whole_table and holds_large_arrays(task, results, numbers)
    for entries, parts in () if stays else copies_of(results, numbers):
        like = {"shard_id": shard.id, "recipe": job.recipe, "options": edition.options}
        new.append(like | write_pack(store_of_shard(ledger, shard), token, entries, parts))

    def note(db: Connection) -> None:
        attempts.require_live(db, token)
        if not shards.lock_changed(db, {shard.id: published.checksum}) and packs.lock_unchanged(
            db, published.edition
        ):
            packs.add(db, token, new)
            shards.set_signature(db, shard.id, published.signature)
            if sum(row["length"] for row in new) == len(numbers):
                packs.note_packed(db, shard.id)

    ledger.write(note)
    upkeep.tidy(ledger, ledger.read(packs.of_shard, shard.id), token)
