"""Texts resemble each other by the Jaccard index of their runs of three words."""

import collections
import functools
import math
import unicodedata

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


def search(search: Search) -> np.ndarray:
    hashes, threshold = search.signatures.view("<u2"), search.threshold
    buckets = _shared_buckets(hashes, threshold)
    rows = np.flatnonzero(buckets.any(axis=1))
    texts = functools.cache(lambda: dict(zip(rows.tolist(), search.cells_at(rows), strict=True)))
    shingles = functools.lru_cache(1024)(lambda row: set(shingles_of(texts()[row])))
    doubt = _DEVIATIONS * math.sqrt(threshold * (1 - threshold) / _HASHES)

    def twin_among(row: int, others: list[int]) -> int:
        """Where the hashes leave a doubt, the texts themselves decide."""
        estimates = np.count_nonzero(hashes[others] == hashes[row], axis=1) / _HASHES
        for at in np.flatnonzero(estimates >= threshold - doubt).tolist():
            if estimates[at] > threshold + doubt:
                return others[at]
            one, other = shingles(row), shingles(others[at])
            if (both := len(one & other)) / (len(one) + len(other) - both) >= threshold:
                return others[at]
        return -1

    twins, survivors = np.full(len(hashes), -1), collections.defaultdict(list)
    for row in rows.tolist():
        own = list(filter(None, buckets[row].tolist()))
        others = set().union(*(survivors[bucket] for bucket in own)) if row >= search.fixed else ()
        twins[row] = twin = twin_among(row, sorted(others)) if others else -1
        for bucket in own if twin < 0 else ():
            survivors[bucket].append(row)
    return twins


def _shared_buckets(hashes: np.ndarray, threshold: float) -> np.ndarray:
    """For each row and each group of its hashes: a number that equal groups share, or else 0."""

    def recall(width: int) -> float:
        return 1 - (1 - threshold**width) ** (_HASHES // width)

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
