"""Finding results by their records, in the packs of a shard or of a whole output."""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ..db import Ledger, packs
from ..db.chunks import ChunkReader
from ..db.rows import JobRow, PackRow, RunRow
from ..storage.formats.chunk import order_of
from ..storage.formats.entries import ERASED, Entries
from ..storage.formats.pack import ArrowParts, rows_of
from ..storage.hashing import HashIndex, as_slice, hashes_of, paired
from ..tasks import Task
from .reading import PartReader, Parts

By = Literal["digest", "content", "content alone"]
"""A record's own result is found by its key and digest. By its key and content, it finds one that
has other kept columns or was made under another key. The last finds that of any equal record."""

_FEW, _MANY = 8, 1024
_SMALL_PACK_BYTES = 8 << 20


def labels_of(keys: Sequence[str], digests: Sequence[str | None]) -> np.ndarray:
    """What finds records by "digest". A row that is yet to be adopted has no digest."""
    if None in digests:
        known = np.array([digest is not None for digest in digests])
        return paired(hashes_of(keys), hashes_of([digest or "" for digest in digests]) * known)
    return paired(hashes_of(keys), hashes_of(digests))  # pyright: ignore[reportArgumentType]


def labels_of_runs(chunks: ChunkReader, some: Sequence[RunRow]) -> np.ndarray:
    """In the order of their records' positions."""
    return np.concatenate([paired(*chunks.of(run).hashes(run)) for run in some])[order_of(some)]


def kept_columns(options: Mapping[str, Any]) -> list[str]:
    """The input's columns that lie in the parts of a job's shards."""
    return list(options.get("keep_columns") or ())


class LoadedPack(NamedTuple):
    entries: Entries
    pack: PackRow | None
    parts: Sequence[bytes] = ()
    """For results that the ledger does not list yet."""


class StoredResults:
    """Results are numbered through all packs, oldest first, and a record gets the first that fits.

    The numbers hold until the next `refresh` or `fetch`.
    """

    def __init__(
        self,
        ledger: Ledger,
        list_packs: Callable[[], Sequence[PackRow]],
        options: Mapping[str, Any],
        task: Task | None = None,
        recipe: str = "",
        *,
        reads_copies: bool = False,
    ) -> None:
        """`list_packs` gives those of the wanted recipe. The other arguments are the job's."""
        self._ledger, self._list_packs, self._kept = ledger, list_packs, kept_columns(options)
        self._reader = PartReader(ledger, task, recipe)
        self._unlisted: list[LoadedPack] = []
        self._searches: collections.Counter[By] = collections.Counter()
        self._unreadable: dict[tuple[int, str | None], np.ndarray] = {}
        self.reads_copies = reads_copies
        """Whether to look in the editions whose results packs should have too."""
        self._clear()
        self.refresh()

    def _clear(self) -> None:
        self.loaded: list[LoadedPack] = []
        self._starts = [0]
        self._indexes: dict[By, HashIndex] = {}

    @property
    def count(self) -> int:
        return self._starts[-1]

    def refresh(self) -> None:
        """Learn of the packs that have come, gone or changed."""
        while True:
            listed = [
                p for p in self._list_packs() if p.file or p.is_only_copy or self.reads_copies
            ]
            held = {(each.pack.id, each.pack.revision) for each in self.loaded if each.pack}
            if self._unlisted or not held <= {(pack.id, pack.revision) for pack in listed}:
                self._clear()
                held = set()
            if all(self._load(pack) for pack in listed if (pack.id, pack.revision) not in held):
                break
        for loaded in self._unlisted:
            self._append(loaded)

    def _load(self, pack: PackRow) -> bool:
        if not (entries := self._ledger.read(packs.entries_of, pack)):
            return False
        entries.fields["key"][self.unreadable_rows(pack)] = ERASED
        self._append(LoadedPack(entries, pack))
        return True

    def add_unlisted(self, entries: Entries, parts: Sequence[bytes] = ()) -> None:
        self._unlisted.append(LoadedPack(entries, None, parts))
        self._append(self._unlisted[-1])

    def _append(self, loaded: LoadedPack) -> None:
        self.loaded.append(loaded)
        self._starts.append(self.count + loaded.entries.length)
        for by, index in self._indexes.items():
            index.add(self._hashes(loaded, by))

    def _hashes(self, loaded: LoadedPack, by: By) -> np.ndarray:
        entries = loaded.entries
        if by == "content alone":
            return entries.fields["content"] * entries.is_live
        # A digest covers the values of the kept columns, but not their names.
        if by == "digest" and self.kept_in(loaded.pack) not in (None, self._kept):
            return np.zeros(entries.length, np.uint64)
        return entries.hashes(by)

    def kept_in(self, pack: PackRow | None) -> list[str] | None:
        """The input's columns that a pack's parts hold. None for the parts of a single table."""
        if pack and pack.is_whole_table:
            return None
        return kept_columns(pack.options) if pack and pack.options is not None else self._kept

    def change_keys(self, keys: Callable[[PackRow | None, Entries], np.ndarray]) -> None:
        """In memory only."""
        for entries, pack, _ in self.loaded:
            entries.fields["key"] = keys(pack, entries)
        self._indexes.clear()

    def find(self, hashes: np.ndarray, by: By = "digest") -> np.ndarray:
        """The number of each record's result, or -1."""
        if by not in self._indexes:
            self._searches[by] += 1
            if len(hashes) <= _FEW and self._searches[by] <= _FEW:
                return self._search(hashes, by)
            self._indexes[by] = HashIndex(self._hashes(loaded, by) for loaded in self.loaded)
        return np.where(hashes == 0, -1, self._indexes[by].find(hashes))

    def _search(self, hashes: np.ndarray, by: By) -> np.ndarray:
        """After an edit few results are sought, which is quicker without an index."""
        known = [self._hashes(loaded, by) for loaded in self.loaded] if len(hashes) else []
        known = np.concatenate([np.empty(0, np.uint64), *known])
        numbers = np.flatnonzero(np.isin(known, hashes[hashes != 0]))
        return np.append(numbers, -1)[HashIndex([known[numbers]]).find(hashes)]

    def by_pack(self, numbers: np.ndarray) -> Iterator[tuple[LoadedPack, np.ndarray, np.ndarray]]:
        """Each pack that has some of these results: its rows, and their places in `numbers`."""
        order = numbers.argsort(kind="stable")
        ascending = numbers[order]
        ends = ascending.searchsorted(self._starts)
        for index in np.flatnonzero(np.diff(ends)).tolist():
            own = slice(ends[index], ends[index + 1])
            yield self.loaded[index], ascending[own] - self._starts[index], order[own]

    def are_tried(self, numbers: np.ndarray) -> np.ndarray:
        """Such a result must be copied to its row's shard."""
        found = np.full(len(numbers), False)
        for loaded, _, places in self.by_pack(numbers):
            found[places] = bool(loaded.pack and packs.is_tried(loaded.pack))
        return found

    def entries(self, numbers: np.ndarray) -> Entries:
        """For -1, the entry is blank."""
        found = Entries.blank(len(numbers))
        for loaded, rows, places in self.by_pack(numbers):
            found.put(as_slice(places), loaded.entries.only(as_slice(rows)))
        return found

    def read(self, numbers: np.ndarray) -> Parts:
        """A result that fails to be read is not found again, and copies are looked at instead."""
        if len(numbers) >= _MANY and (at_once := self._read_at_once(numbers)):
            return at_once
        found = np.empty(len(numbers), object)
        for loaded, rows, places in self.by_pack(numbers):
            if loaded.pack is None:
                parts = [loaded.parts[row] for row in rows.tolist()]
            elif None in (parts := self._reader.read(loaded.pack, loaded.entries, rows)):
                self._give_up(loaded.pack, loaded.entries, rows[[p is None for p in parts]])
            found[places] = np.fromiter(parts, object, len(parts))
        return found.tolist()

    def _read_at_once(self, numbers: np.ndarray) -> ArrowParts | None:
        """For many small parts, each of which would cost more as an object than its bytes do."""
        import pyarrow

        arrays, order = [], []
        for (entries, pack, parts), rows, places in self.by_pack(numbers):
            sizes = entries.fields["size"][rows]
            if not sizes.all() or (pack and pack.size > _SMALL_PACK_BYTES):
                return None
            if pack is None:
                arrays.append(pyarrow.array([parts[row] for row in rows.tolist()], "large_binary"))
            elif (whole := self._reader.read_whole(pack)) is None:
                return None
            else:
                arrays.append(rows_of(whole, rows))
            order.append(places)
        return ArrowParts(arrays, np.concatenate(order)) if numbers.min() >= 0 else None

    def unreadable_rows(self, pack: PackRow) -> np.ndarray:
        return self._unreadable.get((pack.id, pack.file), np.empty(0, int))

    def measure(self, numbers: np.ndarray, entries: Entries) -> None:
        """Fill in the checksums and sizes that the first release did not note."""
        unknown = np.flatnonzero(entries.fields["size"] == 0)
        measured = entries.only(unknown)
        measured.describe([part or b"" for part in self.read(numbers[unknown])])
        entries.fields[unknown] = measured.fields

    def only_in_editions(self) -> np.ndarray:
        """The results that a published file has, and no pack that can be read."""
        # A pack may be lost unnoticed, since the file has given its results so far.
        for (entries, pack, _), start in zip(self.loaded, self._starts, strict=False):
            if pack and pack.file:
                self.read(start + np.flatnonzero(entries.is_live))
        in_packs = HashIndex(
            self._hashes(each, "digest") for each in self.loaded if each.pack and each.pack.file
        )
        found = [
            start + np.flatnonzero(entries.is_live & ~in_packs.has(entries.hashes("digest")))
            for (entries, pack, _), start in zip(self.loaded, self._starts, strict=False)
            if pack and not pack.file
        ]
        return np.concatenate([np.empty(0, int), *found])

    def _give_up(self, pack: PackRow, entries: Entries, rows: np.ndarray) -> None:
        self._unreadable[pack.id, pack.file] = np.union1d(self.unreadable_rows(pack), rows)
        entries.fields["key"][rows] = ERASED
        self.reads_copies = True
        self._indexes.clear()

    def fetch(self, hashes: np.ndarray, by: By = "digest") -> tuple[np.ndarray, Parts]:
        """Find and read results, whatever writers do meanwhile. Gives their numbers and parts."""
        is_fresh = False
        while True:
            numbers = self.find(hashes, by)
            if is_fresh or numbers.min(initial=0) >= 0:
                parts = self.read(numbers)
                if parts.count(None) == np.count_nonzero(numbers < 0):
                    return numbers, parts
            self.refresh()
            is_fresh = True


def results_in_shard(
    ledger: Ledger, shard_id: int, job: JobRow, task: Task, recipe: str
) -> StoredResults:
    def list_packs() -> list[PackRow]:
        return [pack for pack in ledger.read(packs.of_shard, shard_id) if pack.recipe == recipe]

    return StoredResults(ledger, list_packs, job.options, task, job.recipe)


def results_in_tables(
    ledger: Ledger,
    table_ids: Sequence[int],
    options: Mapping[str, Any],
    task: Task,
    recipe: str,
) -> StoredResults:
    def list_packs() -> list[PackRow]:
        return [pack for pack in ledger.read(packs.of_tables, table_ids) if pack.recipe == recipe]

    return StoredResults(ledger, list_packs, options, task, recipe)
