"""Arrays in Parquet shards: a column of ids, and one of vectors or of lists of vectors."""

import io
import itertools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .. import Member

_HEADER = struct.Struct("<II")  # Dimensions and width.
_ROW_GROUP_BYTES = 64 << 20


def pack(array: np.ndarray) -> bytes:
    return _HEADER.pack(array.ndim, array.shape[-1]) + array.astype("<f4", copy=False).tobytes()


def write(members: Iterator[Member], column: str) -> Iterator[bytes]:
    import pyarrow.parquet

    sink, writer = _Sink(), None
    for group in _row_groups(members):
        table = _table(group, column)
        # Floats neither repeat nor compress, so trying would only cost time.
        writer = writer or pyarrow.parquet.ParquetWriter(
            sink, table.schema, compression="none", use_dictionary=False, write_statistics=False
        )
        writer.write_table(table)
        yield sink.take()
    if writer:
        writer.close()
    yield sink.take()


def read(shard: Path, column: str) -> Iterator[Member]:
    import pyarrow.parquet

    with shard.open("rb") as file:
        for batch in pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=256):
            for key, cell in zip(batch["id"].to_pylist(), batch[column], strict=True):
                values = cell.values
                if pyarrow.types.is_floating(values.type):
                    yield Member(key, pack(values.to_numpy()))
                else:
                    yield Member(key, pack(values.flatten().to_numpy().reshape(len(values), -1)))


def _row_groups(members: Iterator[Member]) -> Iterator[list[tuple[str, bytes]]]:
    group, size = [], 0
    for key, part in members:
        group.append((key, part or b""))
        size += len(part or b"")
        if size >= _ROW_GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _table(group: list[tuple[str, bytes]], column: str) -> Any:
    import pyarrow

    dimensions, width = _HEADER.unpack_from(group[0][1])
    arrays = [np.frombuffer(part, "<f4", offset=_HEADER.size) for _, part in group]
    cells = pyarrow.FixedSizeListArray.from_arrays(np.concatenate(arrays), width)
    if dimensions == 2:
        offsets = itertools.accumulate((len(array) // width for array in arrays), initial=0)
        cells = pyarrow.ListArray.from_arrays(pyarrow.array(offsets, pyarrow.int32()), cells)
    return pyarrow.table({"id": [key for key, _ in group], column: cells})


class _Sink(io.RawIOBase):
    """A file whose bytes are passed on as they come."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, chunk: Any) -> int:
        self._chunks.append(bytes(chunk))
        return len(self._chunks[-1])

    def take(self) -> bytes:
        chunks, self._chunks = self._chunks, []
        return b"".join(chunks)
