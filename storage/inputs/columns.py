"""Finding the columns that a task wants among those that a file has."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ...common.errors import InputError
from ..digests import digest_bytes, digest_value

# How far down a header may stand, below titles and notes.
HEADER_SEARCH_ROWS = 30
ABSENT = object()

_COLUMNS_SHOWN = 20


@dataclass(frozen=True)
class Column:
    """A wanted column, and the flag with which the user names another.

    With dots, the name reaches into objects and lists: `translation.en`, `text.0`.
    """

    name: str
    flag: str = "the task's options"
    required: bool = True
    is_id: bool = False
    """If set, a decimal number in JSON is read as written, so that the id 1.10 is not 1.1."""
    by_reference: bool = False
    """If set, bytes and vectors are read as `Embedded` files, for a record's `files`."""


class Blank(str):
    """A sheet's empty cell: empty text in a column of text, and null in any other."""


class Row(NamedTuple):
    line: int | None  # None if the format has no lines.
    values: Sequence[Any]  # The cells of the wanted columns, in their order.
    header: Sequence[str]
    cells: Iterable[Any]  # The whole row, in the order of the header.
    problem: str | None = None  # Why this row cannot be trusted.


class RowGroup(NamedTuple):
    """The fields of some rows, by column."""

    lines: Sequence[int | None]
    values: Sequence[Sequence[Any]]
    problems: Sequence[str | None]

    def rows(self) -> Iterable[Row]:
        fields = zip(self.lines, zip(*self.values, strict=True), self.problems, strict=True)
        return (Row(line, values, (), (), problem) for line, values, problem in fields)


class ArrowGroup(NamedTuple):
    """The wanted columns of some rows, each of which `to_pylist` gives as its cells."""

    arrays: Sequence[Any]

    @property
    def length(self) -> int:
        return len(self.arrays[0])

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(array.nbytes for array in self.arrays)

    @property
    def types(self) -> list[str]:
        return [str(array.type) for array in self.arrays]

    def read(self) -> RowGroup:
        nothing = [None] * self.length
        return RowGroup(nothing, [array.to_pylist() for array in self.arrays], nothing)

    @staticmethod
    def digest_of(groups: Sequence["ArrowGroup"]) -> str:
        """Of the cells of groups with the same types, wherever one ends and the next begins."""
        import pyarrow

        by_column = zip(*(group.arrays for group in groups), strict=True)
        joined = [pyarrow.concat_arrays(list(arrays)) for arrays in by_column]
        contents = [[digest_bytes(part or b"") for part in array.buffers()] for array in joined]
        return digest_value([[(array.offset, len(array)) for array in joined], contents])


class Stretch(NamedTuple):
    """Rows from consecutive lines, as one list of cells for each wanted column."""

    first_line: int
    columns: Sequence[list[str]]


def fold(name: object) -> str:
    """A column's name without what people vary: case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_\ufeff\u200b-]+", "", str(name)).casefold()


def distinct_names(names: Iterable[str]) -> list[str]:
    """Make names unique as pandas does: n, n.1, n.2."""
    found: dict[str, None] = {}
    for name in names:
        numbered = (f"{name}.{number}" for number in itertools.count(1))
        found[next(n for n in itertools.chain([name], numbered) if n not in found)] = None
    return list(found)


def find_column(column: Column, header: Sequence[str], path: Path) -> int | None:
    matches = [i for i, name in enumerate(header) if name == column.name]
    matches = matches or [i for i, name in enumerate(header) if fold(name) == fold(column.name)]
    if len(matches) > 1:
        raise InputError(
            f'{path} has {len(matches)} columns named "{column.name}". '
            f"Rename one, or name another with {column.flag}."
        )
    return matches[0] if matches else None


def find_nested(column: Column, header: Sequence[str], path: Path) -> tuple[int | None, list[str]]:
    """The index of a column, and the keys that lead to the wanted part of its cells."""
    if (index := find_column(column, header, path)) is not None:
        return index, []
    outer, *steps = column.name.split(".")
    return find_column(Column(outer, column.flag), header, path) if steps else None, steps


def part_of(cell: Any, steps: Sequence[str]) -> Any:
    for step in steps:
        if isinstance(cell, list):  # Arrow gives a map as a list of pairs.
            cell = dict(cell) if cell and type(cell[0]) is tuple else dict(_numbered(cell))
        if not isinstance(cell, dict) or step not in cell:
            return ABSENT
        cell = cell[step]
    return cell


def cell_in(cells: dict[str, Any], column: Column, path: Path) -> Any:
    """A column's cell in a row that is a mapping. ABSENT if the row has no such column."""
    if column.name in cells:
        return cells[column.name]
    index, steps = find_nested(column, header := list(cells), path)
    return ABSENT if index is None else part_of(cells[header[index]], steps)


def names_within(name: str, cell: Any) -> Iterator[str]:
    """The dotted names of a cell's plain values. A list shows only its first."""
    if not (cell and isinstance(cell, dict | list)):
        yield name
        return
    for step, part in cell.items() if isinstance(cell, dict) else _numbered(cell[:1]):
        yield from names_within(f"{name}.{step}" if name else step, part)


def _numbered(items: list[Any]) -> Iterator[tuple[str, Any]]:
    return ((str(number), item) for number, item in enumerate(items))


def holds_all(columns: Sequence[Column], header: Sequence[Any]) -> bool:
    names = set(map(fold, header))
    return all(fold(column.name) in names for column in columns if column.required)


def missing_column(
    path: Path, columns: Sequence[Column], header: Iterable[Any], *, may_be_data: bool = False
) -> InputError:
    header = list(header)
    column = next((column for column in columns if not holds_all([column], header)), columns[0])
    names = ", ".join(str(name)[:40] for name in header[:_COLUMNS_SHOWN]) or "none"
    message = f'{path} has no column "{column.name}" (it has: {names}).'
    if not (may_be_data and header):
        return InputError(f"{message} Name one with {column.flag}.")
    wanted = [column.name for column in reversed(columns[:2])][-len(header) :]
    more = [f"column{number + 1}" for number in range(len(wanted), len(header))]
    return InputError(
        f"{message} Name one with {column.flag}. If the file has no header, name its columns "
        f"in order, such as --columns {','.join([*wanted, *more][:_COLUMNS_SHOWN])}"
    )


def choose_header(rows: Sequence[Sequence[Any]], columns: Sequence[Column]) -> int | None:
    """The index of the header among a table's first rows.

    That is the first row with the wanted columns, unless it is a one-cell title above a wider row
    that has them too.
    """
    filled = [(index, cells) for index, cells in enumerate(rows) if any(cells)]
    first = next((index for index, cells in filled if holds_all(columns, cells)), None)
    wide = [(index, cells) for index, cells in filled if sum(map(bool, cells)) > 1]
    if first is not None and len(wide) > 1 and wide[0][0] > first:
        (index, cells), (below, next_cells) = wide[:2]
        if holds_all(columns, cells) and (below, len(next_cells)) == (index + 1, len(cells)):
            return index
    return first


def rows_below(
    header: Sequence[Any],
    body: Iterable[tuple[int, list[Any]]],
    columns: Sequence[Column],
    path: Path,
    keeps_empty: bool = False,
) -> Iterator[Row]:
    """The rows below a header, without empty rows and repeats of the header."""
    names = ["" if name is None else str(name).strip() for name in header]
    if not holds_all(columns, names):
        raise missing_column(path, columns, names)
    indexes = [find_column(column, names, path) for column in columns]
    width = len(names)
    # Files that were joined with cat bring their headers, and their byte order marks.
    repeats = [list(header), [f"\ufeff{header[0]}", *header[1:]]] if width > 1 else []
    for line, cells in body:
        first = cells[0] if cells else ""
        if (not first or str(first).isspace()) and not any(str(c).strip() for c in cells):
            is_quoted_cell = keeps_empty and cells == [""]
            if not is_quoted_cell:
                continue
        if cells in repeats:
            continue
        problem = None
        if len(cells) != width:
            if any(str(cell).strip() for cell in cells[width:]):
                problem = (
                    f"the row has {len(cells)} cells and the header {width}. "
                    "Put quotes around a cell that holds the separator"
                )
            cells = (cells + [""] * width)[:width]
        yield Row(line, [None if i is None else cells[i] for i in indexes], names, cells, problem)
