"""The footer of a Parquet file, as far as it takes to move column chunks from file to file.

The numbers are those of the fields in the format's parquet.thrift.
"""

import functools
import io
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

from . import thrift
from .thrift import I64, LIST, STRUCT, Struct, Typed

MAGIC = b"PAR1"
_TAIL_BYTES = 8
_SCHEMA, _ROWS, _ROW_GROUPS = 2, 3, 4  # Of FileMetaData.
_NAME, _CHILDREN = 4, 5  # Of SchemaElement.
_CHUNKS, _GROUP_BYTES, _GROUP_ROWS, _GROUP_START, _GROUP_SIZE = 1, 2, 3, 5, 6  # Of RowGroup.
_UNUSED_OFFSET, _ABOUT = 2, 3  # Of ColumnChunk.
_BYTES, _SIZE, _DATA_START, _DICTIONARY_START = 6, 7, 9, 11  # Of ColumnMetaData.
_POINTING_ELSEWHERE = (10, 14, 15)  # At an index page, and at a Bloom filter.


class ColumnChunk(NamedTuple):
    """The encoded pages of one leaf column in one row group."""

    about: Struct

    @property
    def start(self) -> int:
        return self.about[self._first_page].value

    @property
    def _first_page(self) -> int:
        return _DICTIONARY_START if _DICTIONARY_START in self.about else _DATA_START

    @property
    def size(self) -> int:
        return self.about[_SIZE].value

    def moved_to(self, start: int) -> "ColumnChunk":
        about = {n: field for n, field in self.about.items() if n not in _POINTING_ELSEWHERE}
        for number in {self._first_page, _DATA_START}:
            about[number] = Typed(I64, about[number].value - self.start + start)
        return ColumnChunk(about)


class RowGroup(NamedTuple):
    rows: int
    chunks: Sequence[ColumnChunk]


class TopColumn(NamedTuple):
    elements: Sequence[Struct]
    """Its part of the schema."""
    leaves: slice
    """Its chunks among those of a row group."""


class Footer:
    def __init__(self, file: IO[bytes]) -> None:
        file.seek(-_TAIL_BYTES, io.SEEK_END)
        size = int.from_bytes(file.read(4), "little")
        file.seek(-_TAIL_BYTES - size, io.SEEK_END)
        self._fields = thrift.loads(file.read(size))

    @functools.cached_property
    def columns(self) -> dict[str, TopColumn]:
        elements = iter(_items(self._fields, _SCHEMA)[1:])
        found, leaves = {}, 0
        for first in elements:
            own = list(_with_descendants(first, elements))
            count = sum(_CHILDREN not in each for each in own)
            found[first[_NAME].value.decode()] = TopColumn(own, slice(leaves, leaves + count))
            leaves += count
        return found

    @functools.cached_property
    def row_groups(self) -> list[RowGroup]:
        """Those that have rows."""
        return [
            RowGroup(rows, [ColumnChunk(chunk[_ABOUT].value) for chunk in _items(group, _CHUNKS)])
            for group in _items(self._fields, _ROW_GROUPS)
            if (rows := group[_GROUP_ROWS].value)
        ]

    def bytes_with(self, groups: Sequence[RowGroup]) -> bytes:
        """The end of a file that has these row groups in place of its own."""
        rows = Typed(I64, sum(group.rows for group in groups))
        listed = _list(list(map(_as_struct, groups)))
        content = thrift.dumps(self._fields | {_ROWS: rows, _ROW_GROUPS: listed})
        return content + len(content).to_bytes(4, "little") + MAGIC


def _with_descendants(element: Struct, rest: Iterator[Struct]) -> Iterator[Struct]:
    yield element
    for _ in range(element[_CHILDREN].value if _CHILDREN in element else 0):
        yield from _with_descendants(next(rest), rest)


def _as_struct(group: RowGroup) -> Struct:
    chunks = [{_UNUSED_OFFSET: Typed(I64, 0), _ABOUT: Typed(STRUCT, c.about)} for c in group.chunks]
    return {
        _CHUNKS: _list(chunks),
        _GROUP_BYTES: Typed(I64, sum(chunk.about[_BYTES].value for chunk in group.chunks)),
        _GROUP_ROWS: Typed(I64, group.rows),
        _GROUP_START: Typed(I64, group.chunks[0].start),
        _GROUP_SIZE: Typed(I64, sum(chunk.size for chunk in group.chunks)),
    }


def _items(struct: Struct, number: int) -> list[Struct]:
    return struct[number].value.value


def _list(items: list[Struct]) -> Typed:
    return Typed(LIST, Typed(STRUCT, items))
