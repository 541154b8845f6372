"""Cutting rows that are still in Arrow into windows, by content.

An inserted or deleted row then changes only its own window, and a scan skips the others.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ...common import chunk_size
from ...storage.digests import digest_value
from ...storage.hashing import hashes_of
from ...storage.inputs.columns import ArrowGroup
from ...tasks.contract.records import Unread

WINDOW_BYTES = 8 << 20
CHUNKS_PER_WINDOW = 8


class UnreadWindow(NamedTuple):
    positions: range
    digest: str
    """Of all that decides its records, which their positions do not."""
    size: int
    """In bytes."""

    @classmethod
    def of(cls, groups: Sequence[Unread], first: int) -> "UnreadWindow":
        digests = []
        for manner, grouped in itertools.groupby(groups, lambda g: (g.manner, g.rows.types)):
            alike = list(grouped)
            number = None if alike[0].has_ids else alike[0].number
            digests.append([manner, number, ArrowGroup.digest_of([each.rows for each in alike])])
        length = sum(group.rows.length for group in groups)
        size = sum(group.rows.size for group in groups)
        return cls(range(first, first + length), digest_value(digests), size)


def cut_by_content(groups: Iterable[Unread]) -> Iterator[list[Unread]]:
    """A window ends with the key that has the lowest hash in the later half of the rows that fit.

    So two scans that began a window at different rows soon end one at the same row.
    """
    most_rows = CHUNKS_PER_WINDOW * chunk_size.ROWS
    held: list[Unread] = []
    length = size = 0
    for group in groups:
        held.append(group)
        length, size = length + group.rows.length, size + group.rows.size
        while length > most_rows or size > WINDOW_BYTES:
            fitting = max(1, min(most_rows, length * WINDOW_BYTES // max(size, 1)))
            later_half = _between(held, half := fitting // 2, fitting)
            keys = [key for each in later_half for key in each.names()]
            end = half + int(hashes_of(keys).argmin()) + 1
            yield _between(held, 0, end)
            held = _between(held, end, length)
            length, size = length - end, sum(each.rows.size for each in held)
    if length:
        yield held


def _between(groups: Sequence[Unread], start: int, stop: int) -> list[Unread]:
    found = []
    for group in groups:
        length = group.rows.length
        if start < length and stop > 0:
            found.append(group.between(max(start, 0), min(stop, length)))
        start, stop = start - length, stop - length
    return found
