"""One reader for every kind of table. Text stays text: 007 and NA are never reinterpreted."""

import contextlib
import functools
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ...common.errors import InputError
from .arrow_files import schema_of
from .arrow_rows import arrow_frames, arrow_groups, arrow_media_columns, read_arrow
from .columns import (
    HEADER_SEARCH_ROWS,
    ArrowGroup,
    Column,
    Row,
    RowGroup,
    Stretch,
    holds_all,
    missing_column,
    names_within,
)
from .compression import content_name, open_bytes, uncompressed_name
from .delimited import DelimitedTable, Quotes
from .json_rows import JsonTable
from .sequences import read_fasta, read_fastq
from .table import Frame, Media, Table
from .tars import read_tar, tar_media_columns
from .text import choose_encoding, open_text, read_lines
from .workbooks import read_workbook

Format = Literal["csv", "json", "parquet", "arrow", "tar", "xlsx", "fasta", "fastq", "lines"]

FORMATS: dict[str, Format] = {
    **dict.fromkeys(["csv", "tsv", "tab", "psv"], "csv"),
    **dict.fromkeys(["json", "jsonl", "ndjson"], "json"),
    **dict.fromkeys(["parquet", "pq"], "parquet"),
    **dict.fromkeys(["arrow", "arrows", "feather", "ipc"], "arrow"),
    **dict.fromkeys(["tar", "tgz"], "tar"),
    **dict.fromkeys(["xlsx", "xlsm"], "xlsx"),
    **dict.fromkeys(["fa", "fasta", "fna", "fas", "ffn"], "fasta"),
    **dict.fromkeys(["fq", "fastq"], "fastq"),
}
_STARTS: dict[Format, re.Pattern[bytes]] = {
    "fasta": re.compile(rb">[^\n]*\n[ACGTUNacgtun]{8}"),
    "fastq": re.compile(rb"@[^\n]*\n[ACGTUNacgtun.\r\n]{8,}(\n\+|\Z)"),
    "json": re.compile(rb'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:'),
}
_OLD_EXCEL = b"\xd0\xcf\x11\xe0"


def suffix_of(path: Path) -> str:
    """The file's type by its name, without the dot and without .gz or the like."""
    stem, dot, suffix = uncompressed_name(path.name).lower().rpartition(".")
    return suffix if stem and dot else ""


def format_of(path: Path) -> Format:
    """Binary formats are told by their first bytes, text formats by the name if that tells."""
    with open_bytes(path) as file:
        head = file.read(1024)
    magic = head[:4]
    if magic == _OLD_EXCEL:
        raise InputError(f"{path} is an old or encrypted Excel file. Save it as .xlsx or .csv.")
    if magic in (b"PAR1", b"PK\x03\x04"):
        return "parquet" if magic == b"PAR1" else "xlsx"
    if head.startswith(b"ARROW1\0\0") or head[257:262] == b"ustar":
        return "arrow" if magic == b"ARRO" else "tar"
    suffix = suffix_of(Path(content_name(path)))
    if suffix in FORMATS:
        return FORMATS[suffix]
    for kind, start in _STARTS.items():
        is_meant_as_text = (kind, suffix) == ("json", "txt")
        if start.match(head) and not is_meant_as_text:
            return kind
    return "lines"


@dataclass(eq=False)
class TableFile(Table):
    path: Path
    named_encoding: str | None = None
    names: Sequence[str] = ()
    quotes: Quotes = "auto"

    @functools.cached_property
    def format(self) -> Format:  # pyright: ignore[reportIncompatibleMethodOverride]
        return format_of(self.path)

    @property
    def files(self) -> Sequence[Path]:
        return [self.path]

    @property
    def parquet_files(self) -> Sequence[Path]:
        return [self.path] if self.format == "parquet" else ()

    def arrow_schema(self) -> Any:
        return schema_of(self.path) if self.format in ("parquet", "arrow") else None

    def header(self, columns: Sequence[Column]) -> list[str]:
        schema = self.arrow_schema()
        # The readers of text go by a wanted column.
        wanted = columns or [Column("text", required=False)]
        return super().header(wanted) if schema is None else schema.names

    def media_columns(self, kind: Media) -> list[str]:
        if self.format == "tar":
            return tar_media_columns(self.path, kind)
        return arrow_media_columns(self.path, kind) if self.format in ("parquet", "arrow") else []

    def frames(self, columns: Sequence[Column], copied: Collection[str] = ()) -> Iterator[Frame]:
        if self.format in ("parquet", "arrow"):
            return arrow_frames(self.path, columns, copied)
        return super().frames(columns)

    @functools.cached_property
    def encoding(self) -> str:
        return choose_encoding(self.path, self.named_encoding)

    def lines(self) -> Iterator[str]:
        return read_lines(self.path, self.encoding)

    def has_columns(self, columns: Sequence[Column]) -> bool:
        """False for plain lines and sequences.

        A .txt file may be a table, as Excel's "Unicode text" is.
        """
        if self.format != "lines":
            return self.format not in ("fasta", "fastq")
        return bool(self.names) or any(
            len(cells := line.replace('"', "").split(separator)) > 1
            and holds_all(columns, cells)
            and (separator == "\t" or number == 0)
            for number, line in enumerate(self._head)
            for separator in "\t,;|"
        )

    def cells_without_header(self) -> list[str]:
        """The first line's cells, if all the first lines have the same number of tabs or bars."""
        head = [line for line in self._head if line.strip()]
        for separator in "\t|" if len(head) > 1 else "":
            if separator in head[0] and len({line.count(separator) for line in head}) == 1:
                return head[0].split(separator)
        return []

    @functools.cached_property
    def _head(self) -> list[str]:
        return list(itertools.islice(self.lines(), HEADER_SEARCH_ROWS))

    def rows(self, columns: Sequence[Column]) -> Iterator[Row]:
        match self.format:
            case "json":
                is_lines = suffix_of(Path(content_name(self.path))) != "json"
                table = JsonTable(self.path, columns, self.names)
                yield from table.rows(self.encoding, is_lines=is_lines)
            case "parquet" | "arrow":
                yield from read_arrow(self.path, columns)
            case "tar":
                yield from read_tar(self.path, columns)
            case "xlsx":
                yield from read_workbook(self.path, columns, self.names)
            case "fasta" | "fastq":
                read = read_fasta if self.format == "fasta" else read_fastq
                for line, *cells in read(self.lines(), self.path):
                    yield Row(line, cells[: len(columns)], (columns[0].name, "name"), cells)
            case "lines" if not self.has_columns(columns):
                yield from self._plain_rows(columns)
            case _:
                with self._delimited(columns) as table:
                    yield from table.rows()

    def row_groups(self, columns: Sequence[Column]) -> Iterator[RowGroup | ArrowGroup]:
        is_arrow = self.format in ("parquet", "arrow")
        return arrow_groups(self.path, columns) if is_arrow else super().row_groups(columns)

    def stretches(self, columns: Sequence[Column]) -> Iterator[Stretch | Row]:
        if self.format != "csv":
            yield from self.rows(columns)
            return
        with self._delimited(columns) as table:
            yield from table.stretches()

    @contextlib.contextmanager
    def _delimited(self, columns: Sequence[Column]) -> Iterator[DelimitedTable]:
        with open_text(self.path, self.encoding) as file:
            yield DelimitedTable(file, self.path, columns, self.names, self.quotes)

    def _plain_rows(self, columns: Sequence[Column]) -> Iterator[Row]:
        if cells := self.cells_without_header():
            raise missing_column(self.path, columns, cells, may_be_data=True)
        for line, text in enumerate(self.lines(), 1):
            if text.strip() and not (line == 1 and text == columns[0].name):
                yield Row(line, (text, line)[: len(columns)], (columns[0].name,), (text,))


class EveryLine(Table):
    """A text file as a table with one column, in which blank lines are rows too."""

    def __init__(self, file: TableFile, column: str) -> None:
        self.path, self._file, self._column = file.path, file, column

    @property
    def format(self) -> str:
        return "lines"

    @property
    def files(self) -> Sequence[Path]:
        return [self.path]

    def rows(self, columns: Sequence[Column]) -> Iterator[Row]:
        header = (self._column,)
        for line, text in enumerate(self._file.lines(), 1):
            yield Row(line, [text if c.name in header else None for c in columns], header, (text,))


def cell_text(value: Any) -> str | None:
    """A cell as the text that its author saw. None for what is empty or not a plain value."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeError):
            return value.decode()
    if isinstance(value, float):
        return None if value != value else str(int(value) if value.is_integer() else value)
    if value is None or isinstance(value, bool | list | dict | bytes):
        return None
    return str(value)


def why_not_text(value: Any, column: Column) -> str | None:
    """Why a cell cannot be read as text. None if it can, even as empty text."""
    if value and isinstance(value, list | dict):
        kind = "a list" if type(value) is list else "an object"
        part = next(names_within(column.name, value))
        return f'its "{column.name}" is {kind}, not text. Name a part, as in {column.flag} {part}'
    if isinstance(value, list | dict | bytes | bool) and cell_text(value) is None:
        return f'its "{column.name}" is not text'
    return None
