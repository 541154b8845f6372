"""Where an output's store lies, and what each process needs to use it."""

import os
from pathlib import Path

from ..common.errors import WorkerFault
from ..db import Ledger, shards
from ..db.rows import ShardRow
from ..storage.digests import digest_value
from ..storage.paths import STAGING_FOLDER, is_url, remap, to_path
from ..storage.places import open_place
from ..storage.places.place import Place


def store_for(output: Path, chosen: Path | None = None) -> Path:
    """It lies beside the output, so that a copy of the output ships no old results."""
    if chosen:  # Several outputs may be given the same one.
        return chosen / f"{output.name}-{digest_value(str(output))[:8]}"
    if _has_no_room_beside(output):
        return output / STAGING_FOLDER / "store"
    return output.parent / STAGING_FOLDER / output.name


def _has_no_room_beside(folder: Path) -> bool:
    if is_url(folder):
        return "/" not in str(folder).partition("://")[2].strip("/")
    is_closed = folder.is_dir() and not os.access(folder.parent, os.W_OK)
    return is_closed or os.path.ismount(folder)


def open_store(location: str) -> Place:
    """Only a scan makes a store. A worker that did would hide a missing mount."""
    store = open_place(remap(location))
    if not store.is_reachable():
        raise WorkerFault(
            f"The store {store.root} cannot be reached here. Mount it, set BATCHMILL_PATH_MAP, or "
            "give the job's command again with --store and a folder that workers share."
        )
    return store


def store_of_shard(ledger: Ledger, shard: ShardRow) -> Place:
    if shard.store:
        return open_store(shard.store)
    # An earlier release has enqueued the job, and no scan has come by since.
    root = to_path(shard.location)
    location = str(store_for(root / shard.path if shard.is_whole_table else root))
    open_place(remap(location)).create()
    ledger.write(shards.set_store, shard.table_id, location)
    return open_store(location)
