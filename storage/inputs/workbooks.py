"""Rows from an Excel workbook."""

import itertools
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ...common.errors import InputError, require_extra
from .columns import (
    HEADER_SEARCH_ROWS,
    Blank,
    Column,
    Row,
    choose_header,
    missing_column,
    rows_below,
)
from .compression import check_expansion, open_seekable


def read_workbook(path: Path, columns: Sequence[Column], names: Sequence[str]) -> Iterator[Row]:
    """`names` are the column names, for a sheet that has no header."""
    require_extra("excel", "openpyxl", needed_for=f"Reading {path}")
    import openpyxl

    with open_seekable(path) as file:
        try:
            # zipfile reads no member beyond its declared size, so checking that sum is enough.
            size = sum(part.file_size for part in zipfile.ZipFile(file).infolist())
            check_expansion(path, size, path.stat().st_size)
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        except (zipfile.BadZipFile, KeyError, OSError) as error:
            raise InputError(f"{path} is not a whole .xlsx workbook. Save it again.") from error
        tables, first_row = {}, []
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # pyright: ignore[reportAttributeAccessIssue]
            grid = ([_shown(cell) for cell in row] for row in sheet.iter_rows())
            head = list(itertools.islice(grid, HEADER_SEARCH_ROWS))
            first_row = first_row or next(filter(any, head), [])
            if names and any(map(any, head)):
                body = enumerate(itertools.chain(head, grid), 1)
                tables[sheet.title] = rows_below(names, body, columns, path)
            elif (index := choose_header(head, columns)) is not None:
                body = enumerate(itertools.chain(head[index + 1 :], grid), index + 2)
                tables[sheet.title] = rows_below(head[index], body, columns, path)
        if not tables:
            raise missing_column(path, columns, first_row, may_be_data=True)
        if len(tables) > 1:
            raise InputError(
                f"{path} has such a table on several sheets ({', '.join(tables)}). "
                "Save each one that you want as a file of its own."
            )
        for row in tables.popitem()[1]:
            yield row._replace(cells=[Blank() if cell == "" else cell for cell in row.cells])


def _shown(cell: Any) -> Any:
    """A cell's value. A number formatted as 000 is an id, so it keeps its leading zeros."""
    if isinstance(cell.value, int) and set(cell.number_format) == {"0"}:
        width = len(cell.number_format)
        return f"{cell.value:0{width}}" if width > 1 else cell.value
    return "" if cell.value is None else cell.value
