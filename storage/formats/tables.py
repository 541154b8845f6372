"""Writing rows in the format that a file's name asks for, as a stream of bytes."""

import base64
import bz2
import csv
import datetime
import io
import itertools
import json
import lzma
import math
import pickle
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from isal import isal_zlib

from ...common.errors import InputError, require_extra
from ..inputs.columns import distinct_names
from ..inputs.compression import zstd
from ..inputs.media import kind_by_name
from ..inputs.tables import cell_text, suffix_of

Cells = Sequence[tuple[str, Any]]
"""A row: each cell with its column's name."""
Grid = Iterator[Sequence[Any]]
"""The header, then each row's cells in its order."""

_ROWS_PER_CHUNK = 4096
_PACKERS: dict[str, Callable[[], Any]] = {
    ".gz": lambda: isal_zlib.compressobj(wbits=31),
    ".bz2": bz2.BZ2Compressor,
    ".xz": lzma.LZMACompressor,
    ".zst": zstd.ZstdCompressor,
    ".zstd": zstd.ZstdCompressor,
}
# json.dumps does not escape these characters, and terminals or line readers would act on them.
_CONTROLS = re.compile(r"[\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_FILE_SUFFIXES = re.compile(
    "sqlite3?|db|duckdb|sql|h5|hdf5|lance|orc|avro|feather|arrow|ipc|pq|xlsm?|ods|np[yz]|bin|pth?|"
    "pkl|pickle|safetensors|tfrecord|tar|tgz|zip|txt|md|html|xml|ya?ml|toml|pdf|docx|srt|vtt"
)
_SHEET_ROWS, _SHEET_CELL_CHARS, _SHEET_DIGITS = 1_048_576, 32_767, 15


def is_table_name(name: str) -> bool:
    return suffix_of(Path(name)) in ("csv", "tsv", "json", "jsonl", "ndjson", "parquet", "xlsx")


def names_a_file(path: Path) -> bool:
    """Whether whoever has named this output expects a file of a known kind, and not a folder."""
    is_known = _FILE_SUFFIXES.fullmatch(suffix_of(path)) or kind_by_name(path.name)
    return bool(is_known) and not path.is_dir()


def table_bytes(
    name: str, rows: Iterator[Cells], *, header: Sequence[str] = (), types: Mapping[str, Any] = {}
) -> Iterator[bytes]:
    """In Parquet, a column that is not among the Arrow `types` gets the type of its values."""
    match suffix_of(Path(name)):
        case "csv" | "tsv" as suffix:
            chunks = _delimited(_grid(rows, header), "," if suffix == "csv" else "\t")
        case "json":
            items = ((b",\n" if n else b"") + json_line(row) for n, row in enumerate(rows))
            chunks = itertools.chain([b"[\n"], items, [b"\n]\n"])
        case "parquet":
            chunks = _parquet(_grid(rows, header), types)
        case "xlsx":
            chunks = _via_temporary_file(lambda file: _xlsx(_grid(rows, header), file))
        case _:
            chunks = (json_line(row) + b"\n" for row in rows)
    return packed_as_named(name, chunks)


def packed_as_named(name: str, chunks: Iterator[bytes]) -> Iterator[bytes]:
    if not (make_packer := _PACKERS.get(Path(name).suffix.lower())):
        yield from chunks
        return
    packer = make_packer()
    yield from map(packer.compress, chunks)
    yield packer.flush()


def _grid(rows: Iterator[Cells], header: Sequence[str]) -> Grid:
    """Without a `header`, all rows have the columns of the first."""
    first = list(itertools.islice(rows, 1))
    header = list(header) or [name for row in first for name, _ in row]
    if header:
        yield header
    for row in itertools.chain(first, rows):
        names, cells = zip(*row, strict=True)
        yield cells if list(names) == header else list(map(dict(row).get, header))


def _dumps(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=_plain)
    except ValueError:  # JSON has no NaN and no infinity.
        finite = json.loads(json.dumps(value, default=_plain), parse_constant=lambda _: None)
        return json.dumps(finite, ensure_ascii=False)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else as_text(value)


def json_line(row: Cells) -> bytes:
    if len(item := dict(row)) < len(row):
        names, cells = zip(*row, strict=True)
        item = dict(zip(distinct_names(names), cells, strict=True))
    text = _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", _dumps(item))
    return text.encode(errors="backslashreplace")


def as_text(cell: Any) -> str | None:
    if isinstance(cell, bool | list | dict) or getattr(cell, "ndim", 0):
        return _dumps(cell)
    if isinstance(cell, bytes):
        return base64.b64encode(cell).decode()
    return repr(cell) if isinstance(cell, float) and cell == cell else cell_text(cell)


def _chunks(grid: Grid) -> Iterator[list[Sequence[Any]]]:
    return iter(lambda: list(itertools.islice(grid, _ROWS_PER_CHUNK)), [])


def _delimited(grid: Grid, separator: str) -> Iterator[bytes]:
    for chunk in _chunks(grid):
        text = io.StringIO()
        csv.writer(text, delimiter=separator).writerows(map(as_text, row) for row in chunk)
        yield text.getvalue().encode(errors="backslashreplace")


def _via_temporary_file(write: Callable[[IO[bytes]], None]) -> Iterator[bytes]:
    with tempfile.TemporaryFile() as file:
        write(file)
        file.seek(0)
        yield from iter(lambda: file.read(1 << 20), b"")


def _parquet(grid: Grid, known: Mapping[str, Any]) -> Iterator[bytes]:
    """The rows are spooled first, since the last one may change a column's type."""
    import pyarrow

    from .column_types import ColumnType
    from .parquet import parquet_bytes

    header = distinct_names(next(grid, []))
    columns, count = [ColumnType(known.get(name)) for name in header], 0
    with tempfile.TemporaryFile() as spool:
        for chunk in _chunks(grid):
            by_column, count = list(zip(*chunk, strict=True)), count + 1
            for column, cells in zip(columns, by_column, strict=True):
                column.observe(cells)
            pickle.dump(by_column, spool)
        spool.seek(0)
        schema = pyarrow.schema(zip(header, [column.type for column in columns], strict=True))

        def next_table() -> Any:
            pairs = zip(columns, pickle.load(spool), strict=True)
            arrays = [column.array(cells, as_text) for column, cells in pairs]
            return pyarrow.table(arrays, schema=schema)

        yield from parquet_bytes(schema, (next_table() for _ in range(count)))


def _xlsx(grid: Grid, file: IO[bytes]) -> None:
    require_extra("excel", "openpyxl", needed_for="An .xlsx output")
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    book = Workbook(write_only=True)
    sheet = book.create_sheet()

    def cell(value: Any) -> Any:
        if _fits_a_sheet(value):
            return value
        if len(text := as_text(value) or "") > _SHEET_CELL_CHARS:
            raise InputError(
                f"a sheet's cell holds {_SHEET_CELL_CHARS:,} characters, and one has "
                f"{len(text):,}. Name a .csv or .parquet output"
            )
        written = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\ufffd", text))
        written.data_type = "s"  # Never a formula.
        return written

    for row in itertools.islice(grid, _SHEET_ROWS):
        sheet.append([cell(value) for value in row])
    if next(grid, None):
        raise InputError(f"a sheet holds {_SHEET_ROWS:,} rows. Name a .csv or .parquet output")
    book.save(file)


def _fits_a_sheet(value: Any) -> bool:
    """Whether a sheet can hold a value unchanged, as something other than text."""
    if isinstance(value, int):
        return abs(value) < 10**_SHEET_DIGITS
    if isinstance(value, float):
        return math.isfinite(value)
    is_time = isinstance(value, datetime.date | datetime.time | datetime.timedelta)
    return value is None or (is_time and getattr(value, "tzinfo", None) is None)
