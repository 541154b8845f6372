"""A pack is an Arrow file with a row for each result. It never changes."""

from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np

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


def read_parts(file: IO[bytes], entries: Entries, rows: np.ndarray) -> list[bytes]:
    """The parts in these rows, which are in ascending order."""
    import pyarrow

    reader: Any = pyarrow.ipc.open_file(file)
    starts, parts = _batch_starts(entries), []
    batches = starts.searchsorted(rows, "right") - 1
    for own in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(batches)) + 1):
        number = int(batches[own[0]])
        column = reader.get_batch(number)["part"]
        column.validate(full=True)  # Offsets in a damaged file could point anywhere.
        places = rows[own] - starts[number]
        first, count = int(places[0]), len(places)
        is_stretch = np.array_equal(places, np.arange(first, first + count))
        wanted = column.slice(first, count) if is_stretch else column.take(places)
        parts += wanted.to_numpy(zero_copy_only=False).tolist()
    return parts
