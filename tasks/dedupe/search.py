"""Choosing survivors in order. A row is compared with survivors alone, so likeness never chains."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

_ROWS_AT_ONCE = 1024


class Search(NamedTuple):
    signatures: np.ndarray
    """A row of bytes for each. The rows that are preferred come first."""
    fixed: int
    """So many of the first rows survive in any case."""
    threshold: float
    cells_at: Callable[[np.ndarray], Callable[[int], Any]]
    """Fetches what some signatures were made from, and gives a reader by the index among those."""


def first_twins(
    new_index: Callable[[], Any],
    points: np.ndarray,
    radius: float,
    fixed: int,
    confirm: Callable[[int, Sequence[int]], Iterator[int]] = lambda _, others: iter(others),
) -> np.ndarray:
    """Through a FAISS index. `confirm` gives those of a row's candidates that it resembles."""
    twins, survivors, index = np.full(len(points), -1), list(range(fixed)), new_index()
    index.add(np.ascontiguousarray(points[:fixed]))
    for first in range(fixed, len(points), _ROWS_AT_ONCE):
        some = np.ascontiguousarray(points[first : first + _ROWS_AT_ONCE])
        (among_them := new_index()).add(some)
        found = zip(_near(index, some, radius), _near(among_them, some, radius), strict=True)
        for row, (earlier, beside) in enumerate(found, first):
            beside = beside[(beside < row - first) & (twins[first + beside] < 0)] + first
            if candidates := sorted([survivors[at] for at in earlier] + beside.tolist()):
                twins[row] = next(confirm(row, candidates), -1)
        kept = np.flatnonzero(twins[first : first + len(some)] < 0)
        index.add(some[kept])
        survivors += (first + kept).tolist()
    return twins


def _near(index: Any, points: np.ndarray, radius: float) -> list[np.ndarray]:
    ends, _, places = index.range_search(points, radius)
    return np.split(places, ends[1:-1].astype(int))
