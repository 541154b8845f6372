"""Finding rows by 64-bit hashes, a whole column at a time."""

from collections.abc import Collection, Iterable

import numpy as np
import xxhash

_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_STRETCH = 64


def hashes_of(texts: Collection[str]) -> np.ndarray:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, map(str.encode, texts)), np.uint64, len(texts))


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


class HashIndex:
    """Numbers hashes in the order in which they are added. Of equal ones, the first counts."""

    def __init__(self, columns: Iterable[np.ndarray] = ()) -> None:
        self._sorted: list[tuple[np.ndarray, np.ndarray]] = []
        """Hashes with their numbers, older ones first. Each pair is under half the one before."""
        self._count = 0
        self._firsts = np.zeros(1, np.uint64)
        """By number, each hash that counts, and 0 for the others. It is extended on demand."""
        self.add(np.concatenate([np.empty(0, np.uint64), *columns]))

    def __len__(self) -> int:
        return self._count

    def add(self, hashes: np.ndarray) -> None:
        if not len(hashes):
            return
        numbers = hashes.argsort()  # Several times faster than a stable sort.
        hashes = hashes[numbers]
        numbers += self._count
        self._count += len(hashes)
        while self._sorted and len(self._sorted[-1][0]) <= 2 * len(hashes):
            older, their_numbers = self._sorted.pop()
            hashes = np.concatenate([older, hashes])
            order = hashes.argsort(kind="stable")  # It merges the two in one pass.
            hashes, numbers = hashes[order], np.concatenate([their_numbers, numbers])[order]
        if not (is_first := np.append(True, hashes[1:] != hashes[:-1])).all():
            firsts = np.flatnonzero(is_first)
            hashes, numbers = hashes[firsts], np.minimum.reduceat(numbers, firsts)
        self._sorted.append((hashes, numbers))

    def find(self, hashes: np.ndarray) -> np.ndarray:
        """The number of each hash, or -1."""
        found = np.full(len(hashes), -1)
        # A search in order stays in the processor's cache, as any does in a small index.
        order = hashes.argsort() if self._count > _STRETCH else np.arange(len(hashes))
        wanted = hashes[order]
        for known, numbers in reversed(self._sorted):
            places = known.searchsorted(wanted).clip(max=len(known) - 1)
            is_there = known[places] == wanted
            found[order[is_there]] = numbers[places[is_there]]
        return found

    def find_in_order(self, hashes: np.ndarray) -> np.ndarray:
        """As `find`, but faster where long stretches of them were added one after another."""
        if len(hashes) < _STRETCH * _STRETCH or len(hashes) * _STRETCH < self._count:
            return self.find(hashes)
        self._extend_firsts()
        starts = self.find(hashes[::_STRETCH])
        guesses = (starts[:, None] + np.arange(_STRETCH)).ravel()[: len(hashes)]
        guesses = guesses.clip(0, self._count)
        wrong = np.flatnonzero((self._firsts[guesses] != hashes) | (hashes == 0))
        guesses[wrong] = self.find(hashes[wrong])
        return guesses

    def _extend_firsts(self) -> None:
        if (noted := len(self._firsts) - 1) == self._count:
            return
        self._firsts = np.pad(self._firsts, (0, self._count - noted))
        for index, (known, numbers) in enumerate(self._sorted):
            if noted:
                known, numbers = known[is_new := numbers >= noted], numbers[is_new]
            is_first = self.find(known) == numbers if index else slice(None)
            self._firsts[numbers[is_first]] = known[is_first]

    def has(self, hashes: np.ndarray) -> np.ndarray:
        return self.find(hashes) >= 0
