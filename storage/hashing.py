"""Finding rows by 64-bit hashes, a whole column at a time."""

import functools
from collections.abc import Iterable

import numpy as np
import xxhash

_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_STRETCH = 64


def hashes_of(texts: Iterable[str]) -> np.ndarray:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, map(str.encode, texts)), np.uint64)


def paired(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A hash of each pair of hashes."""
    return first * _ODD_MULTIPLIER + second


def index_at(known: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The first index of each position among the `known`, or -1. They must lie close together."""
    low, high = positions.min(initial=1 << 62), positions.max(initial=0)
    found = np.full(max(high - low + 1, 0), -1)
    inside = np.flatnonzero((known >= low) & (known <= high))[::-1]
    found[known[inside] - low] = inside
    return found[positions - low]


def as_slice(indexes: np.ndarray) -> np.ndarray | slice:
    """Neighbours in order become a slice, which copies far faster."""
    are_neighbours = len(indexes) and indexes[0] >= 0 and (np.diff(indexes) == 1).all()
    return slice(int(indexes[0]), int(indexes[-1]) + 1) if are_neighbours else indexes


class HashIndex:
    """Numbers hashes in the order in which they are added. Of equal ones, the first counts."""

    def __init__(self, columns: Iterable[np.ndarray] = ()) -> None:
        self._levels: list[_Level] = []
        """Older ones first. Each is under half as long as the one before."""
        self.add(np.concatenate([np.empty(0, np.uint64), *columns]))

    def __len__(self) -> int:
        return sum(len(level.hashes) for level in self._levels)

    def add(self, hashes: np.ndarray) -> None:
        """The array must not change afterwards."""
        if not len(hashes):
            return
        merging = [hashes]
        while self._levels and len(self._levels[-1].hashes) <= 2 * sum(map(len, merging)):
            merging.insert(0, self._levels.pop().hashes)
        self._levels.append(_Level(np.concatenate(merging) if merging[1:] else hashes))

    def find(self, hashes: np.ndarray) -> np.ndarray:
        """The number of each hash, or -1."""
        if not self._levels:
            return np.full(len(hashes), -1)
        oldest, *others = self._levels
        found, first = oldest.find(hashes), len(oldest.hashes)
        for level in others:
            lacking = np.flatnonzero(found < 0)
            numbers = level.find(hashes[lacking])
            found[lacking] = np.where(numbers < 0, -1, numbers + first)
            first += len(level.hashes)
        return found

    def has(self, hashes: np.ndarray) -> np.ndarray:
        return self.find(hashes) >= 0


class _Level:
    """Hashes in sorted order, each with its number in place of its lowest bits.

    Sorting those takes a tenth of the time of an `argsort`.
    """

    def __init__(self, hashes: np.ndarray) -> None:
        self.hashes = hashes
        self._low_bits = np.uint64((1 << len(hashes).bit_length()) - 1)

    @functools.cached_property
    def _sorted(self) -> np.ndarray:
        packed = self._high_bits(self.hashes)
        packed |= np.arange(len(packed), dtype=np.uint64)
        packed.sort()
        return packed

    def _high_bits(self, hashes: np.ndarray) -> np.ndarray:
        mixed = hashes * _ODD_MULTIPLIER  # Small numbers would all have the same.
        mixed &= ~self._low_bits
        return mixed

    @functools.cached_property
    def _may_repeat(self) -> np.ndarray:
        later = self._sorted[1:][(self._sorted[1:] ^ self._sorted[:-1]) <= self._low_bits]
        found = np.full(len(self.hashes), False)
        found[later & self._low_bits] = True
        return found

    def find(self, hashes: np.ndarray) -> np.ndarray:
        """Long stretches mostly come in the order in which they were added, so that is tried."""
        if len(hashes) < _STRETCH * _STRETCH:
            return self._search(hashes)
        starts = self._search(hashes[::_STRETCH])
        if starts.max() < 0:
            return self._search(hashes)
        guesses = (starts[:, None] + np.arange(_STRETCH)).ravel()[: len(hashes)]
        guesses.clip(0, len(self.hashes) - 1, out=guesses)
        wrong = np.flatnonzero((self.hashes[guesses] != hashes) | self._may_repeat[guesses])
        guesses[wrong] = self._search(hashes[wrong])
        return guesses

    def _search(self, hashes: np.ndarray) -> np.ndarray:
        found, known, sought = np.full(len(hashes), -1), self._sorted, self._high_bits(hashes)
        # A search in order stays in the processor's cache, as any does in a small index.
        open_ = sought.argsort() if len(known) > _STRETCH else np.arange(len(hashes))
        sought = sought[open_]
        places = known.searchsorted(sought)
        while len(open_):
            packed = known.take(places, mode="clip")
            is_alike = ((packed ^ sought) <= self._low_bits) & (places < len(known))
            open_, sought, places = open_[is_alike], sought[is_alike], places[is_alike]
            numbers = (packed[is_alike] & self._low_bits).astype(int)
            differs = self.hashes[numbers] != hashes[open_]
            found[open_] = np.where(differs, -1, numbers)
            open_, sought, places = open_[differs], sought[differs], places[differs] + 1
        return found
