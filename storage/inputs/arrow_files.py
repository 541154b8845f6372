"""Parquet and Arrow files as a stream of batches, in memory that does not grow with their size."""

import contextlib
import functools
import io
import mmap
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from ...common.errors import InputError, describe
from ..digests import signature_of_files
from .compression import open_seekable

_ROWS_PER_BATCH = 4096
# Batches of binary cells are kept small whatever size Parquet declares, because it counts a
# repeated cell only once.
_MEDIA_PER_BATCH = 32
_BYTES_PER_BATCH = 4 << 20
_BUFFER_BYTES = 1 << 20
_STREAM, _END = b"\xff" * 4, re.compile(rb"(PAR[1E]|ARROW1)\Z")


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


def whole_batches(file: IO[bytes], size: int = 65_536) -> Iterator[Any]:
    """The batches of an open Parquet file."""
    return _reader(file).iter_batches(size, use_threads=False)


def _reader(file: IO[bytes], int96_unit: str | None = None) -> Any:
    """It reads a row group in pieces.

    Read without threads: one that still held the file when Python ends would abort the process.
    """
    import pyarrow.parquet

    return pyarrow.parquet.ParquetFile(
        file, buffer_size=_BUFFER_BYTES, pre_buffer=False, coerce_int96_timestamp_unit=int96_unit
    )


@contextlib.contextmanager
def _opened(path: Path) -> Iterator["_Parquet | _Arrow"]:
    import pyarrow

    with open_seekable(path) as file:
        magic = file.read(4)
        file.seek(0)
        is_arrow = magic in (b"ARRO", _STREAM)
        try:
            yield _Arrow(file, is_stream=magic != b"ARRO") if is_arrow else _Parquet(file, path)
        except (pyarrow.ArrowException, OSError) as error:
            if getattr(error, "errno", None) or isinstance(error, MemoryError):
                raise
            raise _unreadable(path, file, magic, error) from error


def _unreadable(path: Path, file: IO[bytes], magic: bytes, error: Exception) -> InputError:
    """Parquet and Arrow files end with their magic. Only Arrow's streams have no such end."""
    file.seek(max(file.seek(0, io.SEEK_END) - len(b"ARROW1"), 0))
    is_stream_cut = magic == _STREAM and "xpected to" in str(error)
    if is_stream_cut or (magic in (b"PAR1", b"ARRO", b"") and not _END.search(file.read())):
        kind = "Arrow" if magic in (b"ARRO", _STREAM) else "Parquet"
        return InputError(f"{path} is not a whole {kind} file. Copy it again.")
    return InputError(f"pyarrow cannot read {path} ({describe(error)[:200]}). Export it again.")


def _int96_unit(file: Any, path: Path) -> str | None:
    """Nanoseconds overflow outside the years 1677 to 2262, so they are taken only where used."""
    names = [column.path for column in file.schema if column.physical_type == "INT96"]
    return _unit_of(path, signature_of_files([path]), tuple(names)) if names else None


@functools.lru_cache(4096)
def _unit_of(path: Path, signature: str, names: tuple[str, ...]) -> str:
    def values(unit: str) -> Iterator[Any]:
        with open_seekable(path) as file:
            for batch in _reader(file, unit).iter_batches(columns=names, use_threads=False):
                yield from (times for column in batch.columns for times in _times_in(column))

    is_finer = any((times % 1000).any() for times in values("ns"))
    is_far = is_finer and any((abs(times) > 2**63 // 1000).any() for times in values("us"))
    return "ns" if is_finer and not is_far else "us"


def _times_in(column: Any) -> Iterator[Any]:
    if str(column.type).startswith("timestamp"):
        yield column.drop_null().cast("int64").to_numpy()
    elif hasattr(column.type, "value_field") or hasattr(column.type, "item_type"):
        yield from _times_in(column.values)
    elif hasattr(column.type, "fields"):
        yield from (times for part in column.flatten() for times in _times_in(part))


class _Parquet:
    def __init__(self, file: IO[bytes], path: Path) -> None:
        self._file = _reader(file)
        if unit := _int96_unit(self._file, path):
            self._file = _reader(file, unit)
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
