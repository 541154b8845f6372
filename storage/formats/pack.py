"""A pack is an Arrow file with a row for each result. It never changes."""

import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..hashing import as_slice
from ..paths import is_url
from .entries import Entries

SUFFIX = ".arrow"
# A reader takes a whole record batch, even for one result.
_BATCH_BYTES = 256 << 10


def _batch_starts(entries: Entries) -> np.ndarray:
    """The first row of each record batch. They follow from the sizes, so no reader has to look."""
    sizes = entries.fields["size"].astype(np.int64)
    return np.flatnonzero(np.diff((sizes.cumsum() - sizes) // _BATCH_BYTES, prepend=-1))


def pack_bytes(entries: Entries, parts: Sequence[bytes]) -> Iterator[bytes]:
    import pyarrow

    from .sink import Sink

    kinds = {"key": "uint64", "digest": "uint64", "notes": "string", "part": "large_binary"}
    schema, sink = pyarrow.schema(kinds), Sink()
    starts = _batch_starts(entries).tolist()
    with pyarrow.ipc.new_file(sink, schema) as writer:
        for start, end in zip(starts, [*starts[1:], entries.length], strict=True):
            fields, notes = entries.only(slice(start, end))
            columns = [fields["key"].copy(), fields["digest"].copy(), notes, parts[start:end]]
            writer.write_batch(pyarrow.record_batch(columns, schema=schema))
            yield from sink.take()
    yield from sink.take()


def read_parts(path: Path, entries: Entries, rows: np.ndarray) -> list[bytes]:
    """The parts in these rows, which are in ascending order."""
    import pyarrow

    # Never a Python file: a thread of Arrow's would let go of it later, and if Python is ending
    # by then, the process aborts.
    source = path.read_bytes() if is_url(path) else pyarrow.OSFile(os.fsencode(path))
    reader: Any = pyarrow.ipc.open_file(source)
    starts, parts = _batch_starts(entries), []
    batches = starts.searchsorted(rows, "right") - 1
    for own in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(batches)) + 1):
        number = int(batches[own[0]])
        column = reader.get_batch(number)["part"]
        column.validate(full=True)  # Offsets in a damaged file could point anywhere.
        parts += rows_of(column, rows[own] - starts[number]).to_pylist()
    return parts


def rows_of(array: Any, rows: np.ndarray) -> Any:
    """Mostly the rows are neighbours, and nothing is copied."""
    import pyarrow

    if isinstance(neighbours := as_slice(rows), slice):
        return array[neighbours]
    # Any other way to an Arrow array would import pandas, where that is installed.
    indexes = [None, pyarrow.py_buffer(rows.astype(np.int64))]
    return array.take(pyarrow.Array.from_buffers(pyarrow.int64(), len(rows), indexes))


def all_parts(content: bytes) -> Any:
    """As an Arrow array. The file's content must be known to be undamaged."""
    import pyarrow

    return pyarrow.ipc.open_file(pyarrow.py_buffer(content)).read_all()["part"].combine_chunks()


class ArrowParts(Sequence[bytes]):
    """Parts, none of them missing or empty, that become Python objects only if they must."""

    def __init__(self, arrays: Sequence[Any], order: np.ndarray) -> None:
        """`order` has the place of each of the arrays' parts."""
        import pyarrow

        array = pyarrow.concat_arrays(arrays)  # It has no offset.
        is_in_order = (np.diff(order) > 0).all()
        self._array = array if is_in_order else rows_of(array, order.argsort())

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, index: Any) -> Any:
        return self._list[index]

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._list)

    def __contains__(self, part: object) -> bool:
        return bool(part) and part in self._list

    def count(self, value: Any) -> int:
        return self._list.count(value) if value else 0

    @functools.cached_property
    def _list(self) -> list[bytes]:
        return self._array.to_pylist()

    def first(self) -> bytes:
        return self._array[0].as_py()

    def joined(self) -> Any:
        _, offsets, content = self._array.buffers()
        return content[: int(np.frombuffer(offsets, np.int64)[len(self)])]
