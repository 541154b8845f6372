"""Encoding texts group by group: padding, and putting the results back in order."""

import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ..models import Deferred
from ..models.grouping import groups_of

Tokens = Sequence[int]
Started = Callable[[], list[Deferred]]
"""Finishes encoding some texts, and gives their results."""


def in_order(groups: Iterable[list[int]], results: Iterable[Sequence[Deferred]]) -> list[Deferred]:
    """The results of the groups, in the order of the texts."""
    by_index: dict[int, Deferred] = {}
    for group, found in zip(groups, results, strict=True):
        by_index.update(zip(group, found, strict=True))
    return [by_index[index] for index in range(len(by_index))]


def in_groups(
    texts: Sequence[Tokens], budget: int, encode: Callable[[list[Tokens]], Sequence[Deferred]]
) -> list[Deferred]:
    groups = groups_of(texts, budget)
    return in_order(groups, (encode([texts[index] for index in group]) for group in groups))


def padded(texts: Sequence[Tokens], pad_id: int) -> tuple[np.ndarray, np.ndarray]:
    """Token ids padded on the right, and the mask of the real ones."""
    lengths = np.array([len(text) for text in texts])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(mask.shape, pad_id, np.int64)
    ids[mask] = np.fromiter(itertools.chain.from_iterable(texts), np.int64)
    return ids, mask


def unpacked(packed: Deferred, texts: Sequence[Tokens]) -> list[Deferred]:
    """Each text's rows of an array that has one row per real token."""
    ends = itertools.accumulate(map(len, texts), initial=0)
    return [lambda rows=slice(*span): packed()[rows] for span in itertools.pairwise(ends)]
