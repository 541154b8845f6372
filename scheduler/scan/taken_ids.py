"""Ids such as a#0 beside a. No shard's writer could see that across the shards of a folder."""

import collections
import itertools
from collections.abc import Iterator

from ...db import Ledger, runs, shards
from ...db.paging import with_members
from ...db.schema import COUNTED
from ...storage.hashing import HashIndex, hashes_of
from ...tasks.rows.pieces import parent_of
from ..diff.table_view import TableView


def taken_ids_to_note(ledger: Ledger, job_id: int, table: TableView) -> dict[int, list[str] | None]:
    """For each shard whose note is out of date, the ids that its rows' pieces must not get."""
    listed = ledger.read(shards.of_table, table.id)

    def each_shard() -> Iterator[tuple[int, list[str]]]:
        return ((shard.id, ledger.read(shards.keys_of, shard.id)) for shard in listed)

    parents = HashIndex(
        hashes_of([parent for key in keys if "#" in key and (parent := parent_of(key))])
        for _, keys in each_shard()
    )
    shard_of = {
        key: shard_id
        for shard_id, keys in (each_shard() if len(parents) else ())
        for key in itertools.compress(keys, parents.has(hashes_of(keys)))
    }
    taken = collections.defaultdict(list)
    for shard_id, keys in each_shard() if shard_of else ():
        if suspects := {key for key in keys if parent_of(key) in shard_of}:
            for key in sorted(suspects & _ids_in_use(ledger, job_id, table, shard_id)):
                taken[shard_of[parent_of(key) or ""]].append(key)
    return {s.id: taken.get(s.id) for s in listed if s.taken_ids != taken.get(s.id)}


def _ids_in_use(ledger: Ledger, job_id: int, table: TableView, shard_id: int) -> set[str]:
    """A shard also keeps the ids of the rows that have left it."""
    listed = ledger.read(runs.of_shard, job_id, shard_id)
    own = (run for run in listed if run.state in COUNTED or run.is_kept)
    ids = {member.key for _, members in with_members(ledger, own) for member in members}
    return ids.union(table.held_by_other_inputs(shard_id))
