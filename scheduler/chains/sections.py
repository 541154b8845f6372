"""Cutting a chain's input into sections, which go through its steps apart from each other."""

import itertools
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...common import chunk_size

CHUNKS_PER_SECTION = 8
"""At most. Each section costs a step some transactions, and an edit costs it one section."""


@dataclass(frozen=True)
class Section:
    """Neighbouring rows of a source of the first step. Each later step has a source for it."""

    source: str
    number: int
    start: int
    stop: int
    path: Path
    """Relative paths in its cells count from this file's folder."""

    @property
    def name(self) -> str:
        return f"{self.source} (section {self.number + 1})" if self.number else self.source

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def first_position(self) -> int:
        """In a later step. It stays when the sections before gain or lose rows."""
        return self.number * _most_rows()


def cut(keys: np.ndarray) -> list[tuple[int, int]]:
    """The start and stop of each section, by the hashes of the rows' keys.

    A section ends before a key that the hash picks, so an inserted row changes only its own.
    """
    most = _most_rows()
    picked = np.flatnonzero(keys % np.uint64(max(most // 8, 2)) == 1)
    edges = [0]
    while edges[-1] < len(keys):
        next_picked = picked[picked.searchsorted(edges[-1] + max(most // 2, 1)) :][:1]
        edges.append(min(*next_picked.tolist(), edges[-1] + most, len(keys)))
    return list(itertools.pairwise(edges))


def _most_rows() -> int:
    return CHUNKS_PER_SECTION * chunk_size.ROWS
