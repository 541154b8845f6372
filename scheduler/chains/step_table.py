"""The table as which a step sees the rows that come to it."""

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from ...storage.inputs.columns import ABSENT, Column, Row, RowGroup, find_nested, holds_all, part_of
from ...storage.inputs.table import Media, Table
from ...tasks.contract.task import Cells
from ...tasks.dedupe.dedupe import VERDICT
from ...tasks.rows.join import ALL_COLUMNS
from ...tasks.rows.pieces import SOURCE_ID
from ..scan.entries import NO_LINE


def as_given(column: Column) -> Column:
    """How the chain's input is asked for a column, which a step may make instead."""
    return Column(column.name, required=False, is_id=column.is_id, by_reference=column.by_reference)


WHOLE_ROW = as_given(Column(ALL_COLUMNS, by_reference=True))
_ROWS_IN_CACHE = 4096
"""Each cell is gone through several times, which is quicker while the processor still has it."""


class Shown(Protocol):
    """The cells of some rows, each read only when it is asked for."""

    def __len__(self) -> int: ...

    def in_parts(self, length: int) -> Iterator["Shown"]: ...

    def ids(self) -> list[Any]: ...

    def source_ids(self) -> list[str | None]: ...

    def verdicts(self) -> list[str | None]: ...

    def given(self, column: Column) -> list[Any]:
        """Of the chain's input."""
        ...

    def carried(self, name: str) -> list[Any] | None:
        """A column of the last step that may make it, if that has come along with the rows."""
        ...

    def made_under(self, name: str) -> Iterable[list[Cells]]:
        """The new cells from each step that may make such a column, latest first."""
        ...

    def made(self) -> list[Cells]: ...


class StepTable(Table):
    """Stands in for the output of the steps before. It has the rows that were last shown."""

    def __init__(
        self,
        path: Path,
        given: Sequence[str],
        made: Sequence[str],
        media: dict[str, Media],
        whole_numbers: Sequence[str],
    ) -> None:
        self.path, self._whole_numbers = path, whole_numbers
        self.shown: Shown | None = None
        self.given, self._media = given, media
        """The names of the columns of the chain's input."""
        self._header = list(dict.fromkeys(["id", *given, *made]))

    @property
    def format(self) -> str:
        return "step"

    def header(self, columns: Sequence[Column]) -> list[str]:
        return self._header

    def whole_numbers(self) -> Sequence[str]:
        return self._whole_numbers

    def media_columns(self, kind: Media) -> list[str]:
        return [name for name, found in self._media.items() if found == kind]

    def rows(self, columns: Sequence[Column]) -> Iterator[Row]:
        for lines, values, problems in self.row_groups(columns):
            by_row = zip(*values, strict=True) if values else [()] * len(lines)
            for line, cells, problem in zip(lines, by_row, problems, strict=True):
                yield Row(line, cells, self._header, (), problem)

    def row_groups(self, columns: Sequence[Column]) -> Iterator[RowGroup]:
        for part in self.shown.in_parts(_ROWS_IN_CACHE) if self.shown else ():
            yield self._group_of(part, columns)

    def _group_of(self, shown: Shown, columns: Sequence[Column]) -> RowGroup:
        values = [self._cells_of(shown, column) for column in columns]
        problems: list[str | None] = [None] * len(shown)
        for column, cells in zip(columns, values, strict=True):
            if object not in set(map(type, cells)):  # The type of ABSENT.
                continue
            for index in [index for index, cell in enumerate(cells) if cell is ABSENT]:
                cells[index] = None
                if column.required:
                    problems[index] = self._lack(shown.made()[index], column)
        return RowGroup([NO_LINE] * len(shown), values, problems)

    def _cells_of(self, shown: Shown, column: Column) -> list[Any]:
        name = column.name
        # An input may have a column "id" beside the one that the first step names its rows by.
        if name == "id" and (name not in self.given or (column.is_id and not column.required)):
            return shown.ids()
        if name == VERDICT:
            return shown.verdicts()
        if name == ALL_COLUMNS:
            pairs = zip(shown.given(WHOLE_ROW), shown.made(), strict=True)
            return [whole | as_saved(made) for whole, made in pairs]
        if (carried := shown.carried(name)) is not None:
            return carried
        by_step: list[list[Cells]] = []
        for made in shown.made_under(name):
            if not by_step and all(name in cells for cells in made):
                return list(map(operator.itemgetter(name), made))
            by_step.append(made)
        # Where the exact name occurs, another spelling of it is another column.
        is_exact = name in self._header or any(name in c for made in by_step for c in made)
        found: list[Any] | None = None
        for made in by_step:
            own = [c.get(name, ABSENT) if is_exact else self._cell_in(c, column) for c in made]
            found = _filled(found, own)
        return _filled(found, self._given_cells(shown, column))

    def _cell_in(self, cells: Cells, column: Column) -> Any:
        place = _place(column, tuple(cells), self.path)
        return part_of(cells[place[0]], place[1]) if place else ABSENT

    def _given_cells(self, shown: Shown, column: Column) -> list[Any]:
        names, cells = (column.name, column.name.partition(".")[0]), shown.given(as_given(column))
        if column.name == "id":
            return [id_ if c is None else c for c, id_ in zip(cells, shown.ids(), strict=True)]
        if any(holds_all([Column(name)], self.given) for name in names):
            return cells
        if column.name == SOURCE_ID:
            return shown.source_ids()
        return [ABSENT if cell is None else cell for cell in cells]

    def _lack(self, made: Cells, column: Column) -> str:
        names = ", ".join(dict.fromkeys(["id", *self.given, *made]))
        return (
            f'the steps before gave it no column "{column.name}" (it has: {names}). '
            f"Name one with {column.flag}"
        )


def _filled(cells: list[Any] | None, earlier: list[Any]) -> list[Any]:
    if cells is None:
        return earlier
    return [old if new is ABSENT else new for new, old in zip(cells, earlier, strict=True)]


@functools.lru_cache(1024)
def _place(column: Column, header: tuple[str, ...], path: Path) -> tuple[str, list[str]] | None:
    index, steps = find_nested(column, header, path)
    return None if index is None else (header[index], steps)


def as_saved(cells: Cells) -> Cells:
    """The cells as a table stores them: a file becomes its path."""
    return {n: str(cell) if hasattr(cell, "read_bytes") else cell for n, cell in cells.items()}
