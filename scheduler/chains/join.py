"""Putting together the rows that the branches of a chain have made of the input's rows."""

import collections
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from ...storage.hashing import paired
from ...storage.inputs.tables import cell_text
from .rows import ONE_ROW, RowState, SectionRows

_SPLIT_TWICE = "its branches have each split it in their own way. Split it once, before they part"


def joined(ours: SectionRows, theirs: SectionRows) -> SectionRows:
    """Pair each row with the row of the same id, or with the row that it was split from."""
    own, other, is_unpaired = _pairs(ours, theirs)
    ours, theirs = ours.take(own), theirs.take(other)
    states = np.maximum(ours.states, theirs.states)
    rows = SectionRows(
        ours.origins,
        states,
        np.where(ours.states == states, ours.whys, theirs.whys),
        _longer_ids(ours.ids, theirs.ids),
        paired(ours.lineages, theirs.lineages) * (states != RowState.WAITING),
        ours.sizes + theirs.sizes,
        {**theirs.links, **ours.links},
        {n: each for n, each in theirs.carried.items() if n not in ours.links} | {**ours.carried},
    )
    rows.ids[is_unpaired] = None
    is_split_twice = _is_split_apart(ours, theirs) & _is_split_apart(theirs, ours)
    is_blocked = is_unpaired & (states != RowState.WAITING)
    is_blocked |= is_split_twice & (states == RowState.READY)
    return rows.stopped(is_blocked, RowState.BLOCKED, _SPLIT_TWICE)


def _pairs(ours: SectionRows, theirs: SectionRows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The places of each pair, and whether it only stands for pieces that do not pair up."""
    own_counts, other_counts = np.bincount(ours.origins), np.bincount(theirs.origins)
    if len(ours) == len(theirs) == len(own_counts):
        return np.arange(len(ours)), np.arange(len(ours)), np.full(len(ours), False)
    found: list[tuple[int, int, bool]] = []
    for own, other in zip(_ranges(own_counts), _ranges(other_counts), strict=True):
        pairs = [(a, b) for a in own for b in other] if 1 in (len(own), len(other)) else None
        if pairs is None:
            related = related_pairs(_texts(ours.ids[own]), _texts(theirs.ids[other]))
            pairs = [(own[a], other[b]) for a, b in related]
        if (len({a for a, _ in pairs}), len({b for _, b in pairs})) == (len(own), len(other)):
            found += [(a, b, False) for a, b in pairs]
        else:  # The highest states tell whether any piece still waits.
            highest = own[ours.states[own].argmax()], other[theirs.states[other].argmax()]
            found.append((*highest, True))
    own_places, other_places, is_unpaired = np.array(found).T
    return own_places, other_places, is_unpaired.astype(bool)


def _ranges(counts: np.ndarray) -> Iterator[range]:
    return itertools.starmap(range, itertools.pairwise([0, *counts.cumsum().tolist()]))


def _is_split_apart(rows: SectionRows, others: SectionRows) -> np.ndarray:
    """Whether a step that the `others` did not come through has split each row."""
    own = [link[:, 1] != ONE_ROW for step, link in rows.links.items() if step not in others.links]
    return np.any([np.full(len(rows), False), *own], axis=0)


def _longer_ids(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    ids = ours.copy()
    for place in np.flatnonzero(np.not_equal(theirs, np.array(None))).tolist():
        one, other = _texts([ours[place], theirs[place]])
        if len(other) > len(one):
            ids[place] = theirs[place]
    return ids


def _texts(ids: Sequence[object] | np.ndarray) -> list[str]:
    return [id_ if type(id_) is str else cell_text(id_) or "" for id_ in ids]


def related_pairs(ours: Sequence[str], theirs: Sequence[str]) -> list[tuple[int, int]]:
    """The indexes of each pair of ids that `are_related`, in order."""

    def descents(ids: Sequence[str], others: Sequence[str]) -> Iterator[tuple[int, int]]:
        places = collections.defaultdict(list)
        for index, id_ in enumerate(others):
            places[id_].append(index)
        for index, id_ in enumerate(ids):
            for forebear in itertools.accumulate(id_.split("#"), "{}#{}".format):
                yield from ((index, other) for other in places.get(forebear, ()))

    return sorted({*descents(ours, theirs), *((a, b) for b, a in descents(theirs, ours))})


def are_related(one: str, other: str) -> bool:
    return one == other or one.startswith(f"{other}#") or other.startswith(f"{one}#")
