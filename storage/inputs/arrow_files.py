"""Parquet and Arrow files as a stream of batches, in memory that does not grow with their size."""

import contextlib
import io
import mmap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from ...common.errors import InputError
from .compression import open_seekable

_ROWS_PER_BATCH = 4096
# Batches of binary cells are kept small whatever size Parquet declares, because it counts a
# repeated cell only once.
_MEDIA_PER_BATCH = 32
_BYTES_PER_BATCH = 4 << 20
_BUFFER_BYTES = 1 << 20


def holds_bytes(kind: Any) -> bool:
    """Whether an Arrow type has binary values, at any depth."""
    return "binary" in str(kind)


def schema_of(path: Path) -> Any:
    with _opened(path) as file:
        return file.schema


def batches_of(
    path: Path, columns: Sequence[str] | None = None, first_row: int = 0
) -> Iterator[tuple[int, Any]]:
    """Each batch with the number of its first row. The batches may begin before `first_row`."""
    with _opened(path) as file:
        yield from file.batches(columns, first_row)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator["_Parquet | _Arrow"]:
    import pyarrow

    with open_seekable(path) as file:
        magic = file.read(4)
        file.seek(0)
        is_arrow = magic in (b"ARRO", b"\xff" * 4)
        try:
            yield _Arrow(file, is_stream=magic != b"ARRO") if is_arrow else _Parquet(file)
        except (pyarrow.ArrowException, OSError) as error:
            if getattr(error, "errno", None) or isinstance(error, MemoryError):
                raise
            kind = "Arrow" if is_arrow else "Parquet"
            raise InputError(f"{path} is not a whole {kind} file. Copy it again.") from error


class _Parquet:
    def __init__(self, file: IO[bytes]) -> None:
        import pyarrow.parquet

        # Without these settings, pyarrow would read each row group whole.
        self._file = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        self.schema = self._file.schema_arrow

    def batches(self, columns: Sequence[str] | None, first_row: int) -> Iterator[tuple[int, Any]]:
        fields = [field for field in self.schema if columns is None or field.name in columns]
        most = _MEDIA_PER_BATCH if any(holds_bytes(f.type) for f in fields) else _ROWS_PER_BATCH
        row = 0
        for number in range(self._file.num_row_groups):
            group = self._file.metadata.row_group(number)
            if row + group.num_rows <= first_row or not group.num_rows:
                row += group.num_rows
                continue
            fitting = _BYTES_PER_BATCH * group.num_rows // max(group.total_byte_size, 1)
            size = max(1, min(most, fitting))
            for batch in self._file.iter_batches(size, [number], columns, use_threads=False):
                yield row, batch
                row += len(batch)


class _Arrow:
    """An Arrow file, mapped into memory so that skipping a batch costs nothing."""

    def __init__(self, file: IO[bytes], *, is_stream: bool) -> None:
        import pyarrow

        self._map, source = None, file
        if isinstance(file, io.BufferedReader | io.BufferedRandom):
            self._map = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
            source = pyarrow.py_buffer(self._map)
        self._reader = (pyarrow.ipc.open_stream if is_stream else pyarrow.ipc.open_file)(source)
        self._is_stream, self.schema = is_stream, self._reader.schema

    def batches(self, columns: Sequence[str] | None, first_row: int) -> Iterator[tuple[int, Any]]:
        reader, row = self._reader, 0
        count = 0 if self._is_stream else reader.num_record_batches
        for whole in reader if self._is_stream else map(reader.get_batch, range(count)):
            whole = whole if columns is None else whole.select(columns)
            size = max(1, min(_ROWS_PER_BATCH, _BYTES_PER_BATCH * len(whole) // (whole.nbytes + 1)))
            for first in range(max(first_row - row, 0), len(whole), size):
                yield row + first, whole.slice(first, size)
                # Drop the pages that were read, or they would count as this process's memory.
                if self._map:
                    self._map.madvise(mmap.MADV_DONTNEED)
            row += len(whole)
