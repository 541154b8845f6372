"""Cutting a text at its strongest boundaries, into spans that fit a size."""

import bisect
import functools
import itertools
import re
import zlib
from collections.abc import Callable, Iterator

from .formats import FENCED_CODE

Span = tuple[int, int]

_HEADING = re.compile(r"^(#{1,6})[ \t]+\S.*\n\s*", re.MULTILINE)
# Each match ends where a span may begin.
_WEAKER = [
    re.compile(pattern)
    for pattern in (
        r"\n[ \t]*\n\s*",
        r"\n(?=[ \t]*(?:[-*+|•]|\d+[.)])\s)",
        r"[.!?…؟।][\"'”’)\]]*\s+(?![a-z\s])|[。！？]+[」』”）]*\s*",  # noqa: RUF001
        r"\n",
        r"\s+",
    )
]
_LEVELS = 6 + len(_WEAKER)
_PIECES_PER_STRETCH = 6


class Cutter:
    def __init__(self, text: str, size: int, overlap: int, measure: Callable[[str], int]) -> None:
        self._text, self._size, self._overlap = text, size, overlap
        self._measure = functools.cache(lambda start, end: measure(text[start:end].strip()))
        code = [found.span() for found in FENCED_CODE.finditer(text)]
        headings = _HEADING.finditer(text)
        self._headings = [h for h in headings if not any(a < h.start() < b for a, b in code)]
        self._after_headings = {heading.end() for heading in self._headings}

    def spans(self) -> Iterator[Span]:
        """None crosses the end of a page, or has blanks at its ends."""
        for page in re.finditer(r"[^\f]+", self._text):
            before = None
            for start, end in map(self._trimmed, self._cut(*page.span(), 0)):
                if start < end:
                    yield self._with_overlap(before, start, end), end
                    before = start, end

    def _trimmed(self, span: Span) -> Span:
        text = self._text[slice(*span)]
        return span[1] - len(text.lstrip()), span[0] + len(text.rstrip())

    def _fits(self, start: int, end: int) -> bool:
        return self._measure(start, end) <= self._size - self._overlap

    def _cut(self, start: int, end: int, level: int) -> Iterator[Span]:
        if self._fits(start, end) or end - start == 1:
            yield start, end
            return
        while not (edges := self._edges(start, end, level)):
            level += 1
        for stretch in self._stretches([start, *edges, end]):
            yield from self._packed(stretch, level)

    def _edges(self, start: int, end: int, level: int) -> list[int]:
        if level >= _LEVELS:
            return list(range(start + 1, end))
        if level < 6:
            places = (each.start() for each in self._headings if len(each[1]) == level + 1)
        else:
            places = (found.end() for found in _WEAKER[level - 6].finditer(self._text, start, end))
        # A heading stays with the text that follows it.
        return [at for at in places if start < at < end and at not in self._after_headings]

    def _stretches(self, edges: list[int]) -> Iterator[list[int]]:
        """Part a long run where a hash of its words says, so that an edit moves few cuts."""
        is_short = self._measure(edges[0], edges[-1]) <= _PIECES_PER_STRETCH * self._size
        if is_short or len(edges) == 2:
            yield edges
            return

        def rank(index: int) -> tuple[int, int]:
            words = self._text[edges[index] : edges[index] + 32].encode(errors="replace")
            return zlib.crc32(words), abs(2 * index - len(edges))

        middle = min(range(1, len(edges) - 1), key=rank)
        yield from self._stretches(edges[: middle + 1])
        yield from self._stretches(edges[middle:])

    def _packed(self, edges: list[int], level: int) -> Iterator[Span]:
        first = 0
        while first < len(edges) - 1:
            start = edges[first]
            beyond = bisect.bisect(edges, False, first + 1, key=lambda e: not self._fits(start, e))
            first = max(beyond - 1, first + 1)
            yield from self._cut(start, edges[first], level + 1)

    def _with_overlap(self, before: Span | None, start: int, end: int) -> int:
        """Where a span begins once it has the last words of the one before."""
        if not (before and self._overlap):
            return start
        words = (found.end() for found in _WEAKER[-1].finditer(self._text, *before))
        places = (
            list(itertools.chain(before[:1], words))
            if " " in self._text[slice(*before)]
            else range(*before)
        )

        def fits(at: int) -> bool:
            is_short = self._measure(at, before[1]) <= self._overlap
            return is_short and self._measure(at, end) <= self._size

        index = bisect.bisect_left(places, True, key=fits)
        return places[index] if index < len(places) and fits(places[index]) else start
