"""The diff of a table's rows by column: a pure function of what is listed and what is stored."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...storage.hashing import HashIndex, index_at, paired


class InputHashes(NamedTuple):
    """Rows of the input, with the hashes of their keys and digests."""

    positions: np.ndarray
    keys: np.ndarray
    digests: np.ndarray


class Stored(NamedTuple):
    """The job's records around those positions."""

    positions: np.ndarray
    labels: np.ndarray
    is_done: np.ndarray
    chunks: np.ndarray


class Standing(enum.IntEnum):
    """What the store has for a row."""

    NONE = 0
    OWN = 1
    DOUBTFUL = 2
    """Such as the result of an equal row, which it may or may not take over."""


class RowVerdict(enum.IntEnum):
    UNCHANGED = 0
    MOVED = 1
    """Its result stands, and it needs a record at its new position."""
    NEW = 2
    UNCLEAR = 3
    """It needs a look by itself, as an edited row does."""


def compare(
    rows: InputHashes,
    stored: Stored,
    met_keys: HashIndex,
    look_up: Callable[[], np.ndarray],
    *,
    is_output_intact: bool,
) -> np.ndarray:
    """A `Verdict` for each row. `look_up` gives each one's `Standing`, and is costly."""
    places = index_at(stored.positions, rows.positions)
    is_taken = places >= 0
    is_same = is_taken & (np.append(stored.labels, np.uint64(0))[places] == paired(*rows[1:]))
    is_unchanged = is_same & np.append(stored.is_done, False)[places]
    verdicts = np.where(is_unchanged, RowVerdict.UNCHANGED, RowVerdict.UNCLEAR)
    if not (is_output_intact and is_unchanged.all()):
        standings = look_up()
        verdicts[~is_same & (standings == Standing.OWN)] = RowVerdict.MOVED
        verdicts[~is_taken & (standings == Standing.NONE)] = RowVerdict.NEW
        if not is_output_intact:
            verdicts[is_unchanged & (standings != Standing.OWN)] = RowVerdict.UNCLEAR
    verdicts[are_repeats(rows.keys, met_keys)] = RowVerdict.UNCLEAR
    return verdicts


def are_repeats(keys: np.ndarray, met_keys: HashIndex) -> np.ndarray:
    """Which of the keys come twice, among these or in the table so far."""
    ascending = np.sort(keys)
    twice = ascending[1:][ascending[1:] == ascending[:-1]]
    return np.isin(keys, twice) | met_keys.has(keys)
