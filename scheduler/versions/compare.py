"""Pairing the rows of two versions, and finding those whose results differ."""

from collections.abc import Iterator, Sequence

import numpy as np

from ...common.errors import InputError
from ...db import Ledger
from ...db.rows import HistoryRow
from ...results.writing import bounded
from ...storage.hashing import HashIndex, paired
from .changes import ColumnChange, ColumnTally
from .listing import VersionRecords
from .results import ROWS, RecipeResults, Row, absent, by_column

_FILES_AT_ONCE = 256
Columns = dict[str, np.ndarray]


class Side:
    """A version's rows, and where their results are."""

    def __init__(self, ledger: Ledger, version: HistoryRow) -> None:
        self.version, self.listing = version, VersionRecords.of(ledger, version)
        self.results = RecipeResults.of(ledger, version)
        self.keys, self.digests = self.listing.hashes
        self.numbers = self.results.parts.find(paired(self.keys, self.digests))
        self.fields = self.results.parts.entries(self.numbers).fields
        self.in_files = self.listing.has_files
        self.is_kept = np.full(len(self.keys), True) if self.in_files else self.numbers >= 0

    def columns(self, places: np.ndarray) -> tuple[Columns, np.ndarray]:
        """With whether each row's result was there."""
        if not self.in_files:
            return self.results.columns(self.numbers[places]), np.full(len(places), True)
        found = self.results.find(self.listing.take(places))
        rows = [self.results.cells_of(each.made) if each else {} for each in found]
        return by_column(rows), np.array([each is not None for each in found])

    def rows(self, places: np.ndarray) -> list[Row]:
        listed = self.listing.take(places)
        return list(map(self.results.row, listed, self.results.find(listed)))


class Comparison:
    def __init__(self, old: Side, new: Side) -> None:
        self.old, self.new = old, new
        self.is_by_content = reads_the_same(old.version, new.version)
        theirs, ours = self._pairs()
        self.paired = len(ours)
        is_kept = old.is_kept[theirs] & new.is_kept[ours]
        self._theirs, self._ours = theirs[is_kept], ours[is_kept]
        self.compared = len(self._ours)
        self._tallies: dict[str, ColumnTally] = {}
        self._names: tuple[set[str], set[str]] = (set(), set())
        self.changed = np.concatenate([np.empty(0, int), *map(self._compare, self._portions())])
        """Among the pairs."""
        if self.paired and not self.compared:
            raise InputError(
                "The results to compare are not kept: see `batchmill versions`. To compare a "
                "change with what is published, use `batchmill try` before --overwrite."
            )

    def _pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """An edited row says nothing of the change, and rows without ids may have moved."""
        old, new = self.old, self.new
        found = HashIndex([old.keys]).find(new.keys)
        if self.is_by_content and len(old.keys):
            in_packs = old.is_kept[found] & new.is_kept & (not (old.in_files or new.in_files))
            is_same = old.digests[found] == new.digests
            is_same |= in_packs & (old.fields["content"][found] == new.fields["content"])
            found[~is_same] = -1
            self._pair_moved(found)
        return found[found >= 0], np.flatnonzero(found >= 0)

    def _pair_moved(self, found: np.ndarray) -> None:
        is_free = self.old.numbers >= 0
        is_free[found[found >= 0]] = False
        free, lacking = np.flatnonzero(is_free), np.flatnonzero((found < 0) & self.new.is_kept)
        equal = HashIndex([_told_apart(self.old.fields["content"][free])])
        wanted = _told_apart(self.new.fields["content"][lacking])
        found[lacking] = np.append(free, -1)[equal.find(wanted)]

    def _portions(self) -> Iterator[np.ndarray]:
        sizes = self.old.fields["size"][self._theirs] + self.new.fields["size"][self._ours]
        pairs = np.arange(len(self._ours))
        if self.old.in_files or self.new.in_files:
            return (pairs[at : at + _FILES_AT_ONCE] for at in range(0, len(pairs), _FILES_AT_ONCE))
        return (pairs[some] for some in bounded(sizes))

    def _compare(self, pairs: np.ndarray) -> np.ndarray:
        (old, has_old), (new, has_new) = (
            self.old.columns(self._theirs[pairs]),
            self.new.columns(self._ours[pairs]),
        )
        has_both = has_old & has_new
        self.compared -= int((~has_both).sum())
        self._names[0].update(old)
        self._names[1].update(new)
        counts = [columns.get(ROWS, 1) for columns in (old, new)]
        # That a row is now dropped is one change, and not one in each column.
        is_there = has_both & (counts[0] != 0) & (counts[1] != 0)
        differs = np.full(len(pairs), False)
        for name in old | new:
            blank, rows = np.full(len(pairs), absent(name)), has_both if name == ROWS else is_there
            tally = self._tallies.setdefault(name, ColumnTally(name))
            differs[rows] |= tally.add(old.get(name, blank)[rows], new.get(name, blank)[rows])
        return pairs[differs]

    def columns(self) -> list[ColumnChange]:
        changes = [tally.conclude(self.compared) for tally in self._tallies.values()]
        for change in changes:
            sides = [
                s
                for s, names in zip(("old", "new"), self._names, strict=True)
                if change.name in names
            ]
            change.only_in = sides[0] if len(sides) == 1 and change.name != ROWS else None
        return [change for change in changes if change.changed or change.name != ROWS]

    def rows(self, pairs: np.ndarray) -> Sequence[Row]:
        """The new side's, each with the old side's results."""
        both = zip(
            self.old.rows(self._theirs[pairs]), self.new.rows(self._ours[pairs]), strict=True
        )
        return [
            new._replace(inputs=new.inputs or old.inputs, published=old.cells())
            for old, new in both
        ]


def _told_apart(hashes: np.ndarray) -> np.ndarray:
    """Equal hashes are numbered in order, so that equal rows pair up one with one."""
    order, numbers = hashes.argsort(kind="stable"), np.empty(len(hashes), np.uint64)
    numbers[order] = np.arange(len(hashes)) - hashes[order].searchsorted(hashes[order])
    return paired(hashes, numbers)


def reads_the_same(old: HistoryRow, new: HistoryRow) -> bool:
    """Whether a row's record is the same in both, as long as the input has the same for it."""

    def reading(version: HistoryRow) -> object:
        *earlier, last = version.steps
        kept = last["job"]["options"].get("keep_columns")
        return version.output, last["job"]["task"], last["reads"], kept, _kinds(last), earlier

    return len(old.steps) == 1 and reading(old) == reading(new)


def _kinds(step: dict[str, dict[str, object] | None]) -> object:
    return step["function"] and step["function"]["parameters"]
