"""Changing which records have which results, merging small packs, and deleting unlisted ones."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from sqlalchemy import Connection

from ..common.errors import BatchmillError
from ..common.failpoints import Failpoint
from ..db import Ledger, attempts, packs, shards
from ..db.rows import PackRow, TableRow
from ..storage.formats.entries import ERASED, Entries
from ..storage.formats.pack import SUFFIX
from ..storage.hashing import HashIndex
from ..storage.paths import remap
from ..storage.places import open_place
from .lookup import kept_columns
from .reading import PartReader, file_of
from .store import store_of_shard
from .writing import MOST_BYTES, MOST_RESULTS, write_pack

_SMALL_RESULTS, _SMALL_BYTES = 4096, 8 << 20
_WORTH_MERGING = 4

Choose = Callable[[PackRow, Entries], np.ndarray]


def change_keys(ledger: Ledger, list_packs: Callable[[], Iterable[PackRow]], keys: Choose) -> int:
    """Give results the keys that a function picks, and count those that change.

    Doing it twice must be the same as doing it once, since a pack may be merged meanwhile.
    """

    def apply(db: Connection, pack: PackRow, entries: Entries) -> bool:
        if is_unchanged := packs.lock_unchanged(db, [pack]):
            packs.revise(db, pack.id, entries.columns())
        return is_unchanged

    count, seen = 0, set()
    while unseen := [pack for pack in list_packs() if (pack.id, pack.revision) not in seen]:
        for pack in unseen:
            seen.add((pack.id, pack.revision))
            if not (entries := ledger.read(packs.entries_of, pack)):
                continue
            new = keys(pack, entries)
            if changed := np.count_nonzero(new != entries.fields["key"]):
                entries.fields["key"] = new
                is_counted = pack.file or pack.is_only_copy
                count += changed if ledger.write(apply, pack, entries) and is_counted else 0
    return int(count)


def erase(ledger: Ledger, list_packs: Callable[[], Iterable[PackRow]], chosen: Choose) -> int:
    """Take some results from their records. `tidy` then frees their space."""

    def keys(pack: PackRow, entries: Entries) -> np.ndarray:
        return np.where(chosen(pack, entries), np.uint64(ERASED), entries.fields["key"])

    return change_keys(ledger, list_packs, keys)


def tidy(ledger: Ledger, listed: Sequence[PackRow], token: str) -> None:
    """Write small packs again as one, and those with erased results without them."""
    alike = collections.defaultdict(list)
    for pack in filter(lambda pack: pack.file, listed):
        kept = None if pack.options is None else tuple(kept_columns(pack.options))
        alike[pack.shard_id, pack.recipe, kept].append(pack)
    for some in alike.values():
        for group in _groups(some):
            is_due = any(pack.is_migrated or pack.live < pack.length for pack in group)
            if is_due or len(group) >= _WORTH_MERGING:
                _merge(ledger, group, token)


def _groups(some: Sequence[PackRow]) -> Iterator[list[PackRow]]:
    """Neighbours only, so that of two results for a record the older stays first."""
    group, length, size = [], 0, 0
    for pack in some:
        is_small = pack.length < _SMALL_RESULTS and pack.size < _SMALL_BYTES
        length, size = length + pack.length, size + pack.size
        if group and not (is_small and length <= MOST_RESULTS and size <= MOST_BYTES):
            yield group
            group, length, size = [], pack.length, pack.size
        group.append(pack)
        if not is_small:
            yield group
            group, length, size = [], 0, 0
    yield group


def _merge(ledger: Ledger, group: Sequence[PackRow], token: str) -> None:
    reader, found, parts = PartReader(ledger), [], []
    for pack in (pack for pack in group if pack.live):
        if not (entries := ledger.read(packs.entries_of, pack)):
            return
        rows = np.flatnonzero(entries.is_live)
        read = reader.read(pack, entries, rows)
        found.append(entries.only(rows[[part is not None for part in read]]))
        parts += [part for part in read if part is not None]
    entries = Entries.joined(found)
    labels = entries.hashes("digest")
    firsts = np.flatnonzero(HashIndex([labels]).find(labels) == np.arange(len(labels)))
    merged = None
    if len(firsts):
        shard = ledger.read(shards.get, group[0].shard_id)
        assert shard
        store = store_of_shard(ledger, shard)
        merged = write_pack(store, token, entries.only(firsts), [parts[row] for row in firsts])

    def swap(db: Connection) -> bool:
        attempts.require_live(db, token)
        if not packs.lock_unchanged(db, group):
            return False
        if merged:
            native = {"is_migrated": False, "listing": None, "content": None}
            packs.revise(db, group[0].id, merged | native)
        packs.remove(db, [pack.id for pack in group[bool(merged) :]])
        return True

    Failpoint.BEFORE_PACKS_SWAPPED.reach()
    if ledger.write(swap):
        Failpoint.BEFORE_PACKS_DELETED.reach()
        for folder, name in map(file_of, group):
            open_place(remap(folder)).delete([name])


def collect(ledger: Ledger, location: str) -> None:
    """Delete the packs of this ledger that are not listed, and that no attempt may yet list."""
    # A file that cannot be deleted only takes up space.
    with contextlib.suppress(OSError, BatchmillError):
        _delete_unlisted(
            ledger, location, ledger.id, functools.partial(ledger.read, packs.listed_files)
        )


def claim(ledger: Ledger, table: TableRow) -> None:
    """Delete also the packs that a lost ledger or a move has left, which may hold erased rows."""

    def listed(_: list[str]) -> set[str]:
        tables = ledger.read(shards.tables_in, table.root_id).values()
        found = ledger.read(packs.of_tables, [each.id for each in tables])
        return {pack.file for pack in found if pack.file}

    if table.store:
        _delete_unlisted(ledger, table.store, "", listed)


def _delete_unlisted(
    ledger: Ledger, location: str, prefix: str, find_listed: Callable[[list[str]], set[str]]
) -> None:
    store = open_place(remap(location))
    names = [n for n in store.names("") if n.startswith(prefix) and n.endswith(SUFFIX)]
    # In this order: an attempt lists its packs before it closes.
    at_work = {attempt.token for attempt in ledger.read(attempts.unclosed)}
    listed = find_listed(names)
    store.delete([n for n in names if n not in listed and n.partition("-")[0] not in at_work])
