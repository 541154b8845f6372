"""Texts resemble each other by the Jaccard index of their runs of three words."""

import functools
import math
import unicodedata
from collections.abc import Sequence

import numpy as np

from ...storage.hashing import paired
from .search import Search

_HASHES, _SEED = 128, 42
_LEAST_RECALL = 0.995
"""For a pair that is just at the threshold."""
_DEVIATIONS = 5
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")


class _WordBreaks(dict[int, str]):
    """Punctuation parts words. In a script without spaces, each character is one."""

    def __missing__(self, code: int) -> str:
        text = chr(code)
        if unicodedata.category(text) == "Cs" or unicodedata.category(text).startswith("P"):
            text = " "
        elif unicodedata.name(text, "").startswith(_UNSPACED):
            text = f" {text} "
        return self.setdefault(code, text)


_WORD_BREAKS = _WordBreaks()


def shingles_of(text: str) -> list[str]:
    words = unicodedata.normalize("NFKC", text).casefold().translate(_WORD_BREAKS).split()
    runs = list(map(" ".join, zip(words, words[1:], words[2:], strict=False)))
    return runs or [" ".join(words) or ascii(text.strip())]


def signature_of(text: str) -> bytes:
    """The low half of each hash is enough to tell whether two are equal."""
    from rensa import RMinHash  # pyright: ignore[reportAttributeAccessIssue]

    (hashes := RMinHash(_HASHES, _SEED)).update(shingles_of(text))
    return np.array(hashes.digest(), np.uint32).astype("<u2").tobytes()


class _Buckets:
    def __init__(self, last: int) -> None:
        self._rows: list[Sequence[int]] = [()] * (last + 1)

    def add(self, row: int, buckets: list[int]) -> None:
        alone = (row,)  # Most buckets have one row, and a list for each would fill the memory.
        for bucket in buckets:
            if isinstance(held := self._rows[bucket], list):
                held.append(row)
            else:
                self._rows[bucket] = [*held, row] if held else alone

    def in_two_of(self, buckets: list[int]) -> set[int]:
        """And some more. The fullest, which a common phrase has filled, need not be looked at."""
        return set().union(*sorted(map(self._rows.__getitem__, buckets), key=len)[:-1])


def search(search: Search) -> np.ndarray:
    hashes, threshold = search.signatures.view("<u2"), search.threshold
    buckets = _shared_buckets(hashes, threshold)
    rows = np.flatnonzero(np.count_nonzero(buckets, axis=1) > 1)
    texts = functools.cache(lambda: search.cells_at(rows))
    shingles = functools.lru_cache(1024)(
        lambda row: set(shingles_of(texts()(rows.searchsorted(row))))
    )
    doubt = _DEVIATIONS * math.sqrt(threshold * (1 - threshold) / _HASHES)

    def twin_among(row: int, others: list[int]) -> int:
        """Where the hashes leave a doubt, the texts themselves decide."""
        estimates = (hashes.take(others, 0) == hashes[row]).sum(1, np.uint8) / _HASHES
        for at in np.flatnonzero(estimates >= threshold - doubt).tolist():
            if estimates[at] > threshold + doubt:
                return others[at]
            one, other = shingles(row), shingles(others[at])
            if (both := len(one & other)) / (len(one) + len(other) - both) >= threshold:
                return others[at]
        return -1

    twins, survivors = np.full(len(hashes), -1), _Buckets(int(buckets.max()))
    for row in rows.tolist():
        own = list(filter(None, buckets[row].tolist()))
        others = survivors.in_two_of(own) if row >= search.fixed else ()
        twins[row] = twin = twin_among(row, sorted(others)) if others else -1
        if twin < 0:
            survivors.add(row, own)
    return twins


def _shared_buckets(hashes: np.ndarray, threshold: float) -> np.ndarray:
    """For each row and each group of its hashes: a number that equal groups share, or else 0."""

    def recall(width: int) -> float:
        """The chance of sharing two buckets."""
        one, count = threshold**width, _HASHES // width
        return 1 - (1 - one) ** count - count * one * (1 - one) ** (count - 1)

    width = max((w for w in range(2, 17) if recall(w) >= _LEAST_RECALL), default=1)
    buckets, taken = np.zeros((_HASHES // width, len(hashes)), np.uint32), 0
    for number, own in enumerate(buckets):
        group = np.ascontiguousarray(hashes[:, number * width :][:, :width].T, np.uint64)
        keys = functools.reduce(paired, group)
        order = keys.argsort()
        repeats = np.flatnonzero(np.diff(keys[order]) == 0)
        numbers = taken + np.cumsum(np.diff(repeats, prepend=-2) > 1)
        own[order[repeats]] = own[order[repeats + 1]] = numbers
        taken = numbers.max(initial=taken)
    return buckets.T
