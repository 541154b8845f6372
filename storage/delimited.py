"""CSV and its relatives. The header shows which separator a file uses."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from .columns import HEADER_SEARCH_ROWS, Column, Row, choose_header, missing_column, rows_below
from .errors import InputError
from .text import MAX_RECORD_CHARS, bounded_lines, open_text

_SEPARATORS = ",\t;|"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*\r?\n?', re.IGNORECASE)
_END_OF_FILE_MARK = "\x1a"

csv.field_size_limit(MAX_RECORD_CHARS)


def read_delimited(path: Path, columns: Sequence[Column], encoding: str | None) -> Iterator[Row]:
    with open_text(path, encoding) as file:
        lines = bounded_lines(file, path)
        head = _first_lines(lines)
        separator, index = _find_header(head, columns, path)
        # "a, b" in the header means that the spaces belong to the separator.
        spaced = separator != "\t" and f"{separator} " in head[index]
        rows = _parse(itertools.chain(head[index:], lines), separator, spaced, index, path)
        _, header = next(rows)
        if len(header) == 1:
            rows = ((line, [separator.join(cells)]) for line, cells in rows)
        yield from rows_below(header, rows, columns, path)


def _first_lines(lines: Iterator[str]) -> list[str]:
    head, characters = [], 0
    for line in lines:
        head.append(line)
        characters += len(line)
        if len(head) == HEADER_SEARCH_ROWS or characters > MAX_RECORD_CHARS:
            break
    return head


def _find_header(head: list[str], columns: Sequence[Column], path: Path) -> tuple[str, int]:
    hint = _EXCEL_HINT.fullmatch(head[0]) if head else None
    separators = hint[1] if hint else _SEPARATORS
    if ".tsv" in path.name.lower() and not hint:
        separators = "\t" + separators
    grids = {
        separator: [
            next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])
            for line in head
        ]
        for separator in separators
    }
    headers = [
        (separator, index)
        for separator, grid in grids.items()
        if (index := choose_header(grid, columns)) is not None
    ]
    if not headers:
        rows = [cells for row in zip(*grids.values(), strict=True) for cells in row]
        firsts = (cells for cells in rows[len(grids) * bool(hint) :] if len(cells) > 1)
        raise missing_column(path, columns, next(firsts, rows[0] if rows else []))
    return max(headers, key=lambda found: len(grids[found[0]][found[1]]))


def _parse(
    lines: Iterable[str], separator: str, spaced: bool, line: int, path: Path
) -> Iterator[tuple[int, list[str]]]:
    """Rows with the line on which each starts."""
    raw: str = ""

    def remember(lines: Iterable[str]) -> Iterator[str]:
        nonlocal raw
        for raw in lines:
            if raw != _END_OF_FILE_MARK:
                yield raw

    reader = csv.reader(remember(lines), delimiter=separator, skipinitialspace=spaced, strict=True)
    offset = line
    while True:
        try:
            for cells in reader:
                yield line + 1, cells
                line = offset + reader.line_num
            return
        except csv.Error as error:
            # Tab-separated files are often written without quoting, so a quote is just a quote.
            if separator != "\t" or offset + reader.line_num > line + 1:
                raise InputError(
                    f"{path}, line {line + 1}: a quoted cell does not end properly ({error}). "
                    'Close the quote, and write a quote inside a cell as "".'
                ) from error
            line += 1
            yield line, list(raw.rstrip("\r\n").split("\t"))
