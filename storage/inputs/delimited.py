"""CSV and its relatives. The header shows which separator a file uses."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, TextIO

from ...common.errors import InputError
from .columns import (
    HEADER_SEARCH_ROWS,
    Column,
    Row,
    Stretch,
    choose_header,
    find_column,
    missing_column,
    rows_below,
)
from .remarks import remark
from .text import END_OF_FILE_MARK, MAX_RECORD_CHARS, bounded_lines

Quotes = Literal["auto", "csv", "literal"]

_SEPARATORS = ",\t;|"
_OFTEN_UNQUOTED = "\t|"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*\r?\n?', re.IGNORECASE)
_BLOCK_CHARS = 1 << 18

csv.field_size_limit(MAX_RECORD_CHARS)


class DelimitedTable:
    def __init__(
        self,
        file: TextIO,
        path: Path,
        columns: Sequence[Column],
        names: Sequence[str],
        quotes: Quotes,
    ) -> None:
        """`names` are the column names, for a file that has no header."""
        self._file, self._path, self._columns = file, path, columns
        self._lines = bounded_lines(file, path)
        head = _first_lines(self._lines)
        hint = _EXCEL_HINT.fullmatch(head[0]) if head else None
        preferred = "\t" if ".tsv" in path.name.lower() else ""
        separators = hint[1] if hint else preferred + _SEPARATORS
        self._line = int(bool(hint))  # The number of the last line that was read.
        grids = {each: _grid(head[self._line :], each) for each in separators}
        if names:
            self._separator, self._spaced = _separator_for(len(names), grids, path), False
            self._header = list(names)
        else:
            self._separator, above = _find_header(grids, columns, path)
            *titles, header = grids[self._separator][: above + 1]
            if any(len(cells) == len(header) > 1 and all(cells) for cells in titles):
                remark("files whose rows above the header were skipped (--columns, if it has none)")
            self._line += above + 1
            header_line = head[self._line - 1]
            # "a, b" in the header means that the spaces belong to the separator.
            self._spaced = self._separator != "\t" and f"{self._separator} " in header_line
            self._header = next(
                csv.reader([header_line], delimiter=self._separator, skipinitialspace=self._spaced)
            )
        self._unread = head[self._line :]
        self._quotes = "literal" if len(names) == 1 and quotes == "auto" else quotes

    def stretches(self) -> Iterator[Stretch | Row]:
        """The same rows as `rows`, in fast stretches up to the first quote or irregular row."""
        names = [name.strip() for name in self._header]
        indexes = [find_column(column, names, self._path) for column in self._columns]
        text = "".join(self._unread)
        while not (self._spaced or None in indexes):
            text += self._file.read(_BLOCK_CHARS) + self._file.readline(_BLOCK_CHARS)
            if not (cells := self._plain_columns(text)):
                break
            yield Stretch(self._line + 1, [cells[index or 0] for index in indexes])
            self._line, text = self._line + len(cells[0]), ""
        if text and not text.endswith("\n"):  # After a CR, its LF may still be to come.
            text += next(self._lines, "")
        self._unread = list(io.StringIO(text, newline=""))
        yield from self.rows()

    def _plain_columns(self, text: str) -> list[list[str]] | None:
        import pyarrow.csv

        if not text.endswith("\n") or '"' in text or "\ufeff" in text:
            return None
        content, names = text.encode(), list(map(str, range(len(self._header))))
        try:
            table = pyarrow.csv.read_csv(
                pyarrow.py_buffer(content),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(content), column_names=names
                ),
                pyarrow.csv.ParseOptions(delimiter=self._separator, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pyarrow.string())),
            )
        except ValueError:  # The rows differ in their widths.
            return None
        cells = [column.to_pylist() for column in table.columns]
        return cells if all(map(str.strip, cells[0])) and self._header[0] not in cells[0] else None

    def rows(self) -> Iterator[Row]:
        rows, is_single = self._parse(), len(self._header) == 1
        if is_single:
            rows = ((line, [self._separator.join(cells)]) for line, cells in rows if cells)
        return rows_below(self._header, rows, self._columns, self._path, keeps_empty=is_single)

    def _parse(self) -> Iterator[tuple[int, list[str]]]:
        """Rows with the line on which each starts."""
        raw: list[str] = []  # The lines of the row at hand.

        def lines() -> Iterator[str]:
            for line in itertools.chain(self._unread, self._lines):
                if line != END_OF_FILE_MARK:
                    raw.append(line)
                    yield line

        separator, width = self._separator, len(self._header)
        quoting = csv.QUOTE_NONE if self._quotes == "literal" else csv.QUOTE_MINIMAL
        may_be_literal = self._quotes == "auto" and separator in _OFTEN_UNQUOTED
        reader = csv.reader(
            lines(),
            delimiter=separator,
            skipinitialspace=self._spaced,
            quoting=quoting,
            strict=True,
        )
        while True:
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if not (may_be_literal and len(raw) == 1):
                    raise InputError(
                        f"{self._path}, line {self._line + 1}: a quoted cell does not end properly "
                        f'({error}). Close the quote, and write a quote inside a cell as "". '
                        "If quotes in this file are just text, pass --quotes literal."
                    ) from error
                cells = raw[0].rstrip("\r\n").split(separator)
            if may_be_literal and width > 1 and (len(raw) > 1 or len(cells) < width):
                self._refuse_swallowed_cells(raw)
            yield self._line + 1, cells
            self._line += len(raw)
            raw.clear()

    def _refuse_swallowed_cells(self, raw: list[str]) -> None:
        """Refuse a quote that joins what would otherwise be whole rows, since that is ambiguous."""
        counts = [line.count(self._separator) for line in raw if line.strip()]
        if set(counts) == {len(self._header) - 1} and (len(counts) > 1 or len(raw) == 1):
            raise InputError(
                f"{self._path}, line {self._line + 1}: a quote there joins what looks like "
                f"separate {'rows' if len(raw) > 1 else 'cells'}. If quotes in this file are just "
                "text, pass --quotes literal. If they enclose cells, pass --quotes csv."
            )


Grid = list[list[str]]


def _first_lines(lines: Iterator[str]) -> list[str]:
    head, characters = [], 0
    for line in lines:
        head.append(line)
        characters += len(line)
        if len(head) == HEADER_SEARCH_ROWS or characters > MAX_RECORD_CHARS:
            break
    return head


def _grid(head: list[str], separator: str) -> Grid:
    readers = (csv.reader([line], delimiter=separator, skipinitialspace=True) for line in head)
    return [next(reader, []) for reader in readers]


def _find_header(grids: dict[str, Grid], columns: Sequence[Column], path: Path) -> tuple[str, int]:
    """The separator, and the number of lines above the header."""
    headers = [
        (separator, index)
        for separator, grid in grids.items()
        if (index := choose_header(grid, columns)) is not None
    ]
    if not headers:
        by_rarity = sorted(grids, key=lambda separator: separator not in _OFTEN_UNQUOTED)
        rows = [
            cells for row in zip(*map(grids.__getitem__, by_rarity), strict=True) for cells in row
        ]
        first = next((cells for cells in rows if len(cells) > 1), rows[0] if rows else [])
        raise missing_column(path, columns, first, may_be_data=True)

    def rank(found: tuple[str, int]) -> tuple[bool, int, int]:
        width = len(grids[found[0]][found[1]])
        return width == 1, found[1], -width

    return min(headers, key=rank)


def _separator_for(width: int, grids: dict[str, Grid], path: Path) -> str:
    """The separator that gives most lines `width` cells. In a tie, the one rarer in prose."""

    def rank(separator: str) -> tuple[int, int]:
        return sum(len(cells) == width for cells in grids[separator]), ",;|\t".find(separator)

    separator = max(grids, key=rank)
    if width > 1 and not rank(separator)[0] and any(grids[separator]):
        raise InputError(
            f"--columns names {width} columns, and the first lines of {path} have another "
            "number of cells. Name every column, in order."
        )
    return separator
