"""A row on its way through a chain, and the table as which a step sees such rows."""

import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...storage.inputs.columns import ABSENT, Column, Row, find_nested, holds_all, part_of
from ...storage.inputs.table import Media, Table
from ...storage.inputs.tables import cell_text
from ...tasks.contract.task import Cells
from ...tasks.rows.join import ALL_COLUMNS
from ...tasks.rows.pieces import SOURCE_ID


class RowState(enum.Enum):
    READY = enum.auto()
    WAITING = enum.auto()
    BLOCKED = enum.auto()
    """An earlier step has failed on it."""
    DROPPED = enum.auto()
    """It keeps its place, so that the rows behind it keep theirs."""


class Origin(NamedTuple):
    """A row of the chain's input."""

    position: int
    id: Any
    line: int | None
    cells: dict[Column, Any]
    """The cells that later steps read, by the column that `as_given` gives."""


class Layer(NamedTuple):
    """The cells that one step has made for a row."""

    step: int
    cells: Cells
    version: tuple[int, int]
    """Changes when the step's record is computed again."""
    is_split: bool = False
    """Whether the row is one of a list that the step has made."""


class StepRow(NamedTuple):
    origin: Origin
    id: Any
    layers: tuple[Layer, ...] = ()
    state: RowState = RowState.READY
    why: str | None = None

    @property
    def source_id(self) -> str | None:
        return cell_text(self.origin.id)

    def stopped(self, state: RowState, why: str | None = None) -> "StepRow":
        return StepRow(self.origin, self.id, self.layers, state, why)

    def made(self) -> Cells:
        return {name: cell for layer in self.layers for name, cell in layer.cells.items()}


def as_given(column: Column) -> Column:
    """How the chain's input is asked for a column, which a step may make instead."""
    return Column(column.name, required=False, is_id=column.is_id, by_reference=column.by_reference)


WHOLE_ROW = as_given(Column(ALL_COLUMNS, by_reference=True))


class StepTable(Table):
    """Stands in for the output of the steps before. It has the rows that were last shown."""

    def __init__(
        self, path: Path, given: Sequence[str], made: Sequence[str], media: dict[str, Media]
    ) -> None:
        self.path = path
        self.shown: Sequence[StepRow] = ()
        self._given, self._media = given, media
        self._header = list(dict.fromkeys(["id", *given, *made]))

    @property
    def format(self) -> str:
        return "step"

    def header(self, columns: Sequence[Column]) -> list[str]:
        return self._header

    def media_columns(self, kind: Media) -> list[str]:
        return [name for name, found in self._media.items() if found == kind]

    def is_given(self, column: Column) -> bool:
        names = (column.name, column.name.partition(".")[0])
        return any(holds_all([Column(name)], self._given) for name in names)

    def rows(self, columns: Sequence[Column]) -> Iterator[Row]:
        readers = list(map(self._reader, columns))
        for row in self.shown:
            values, problem = [read(row) for read in readers], None
            for index in [index for index, value in enumerate(values) if value is ABSENT]:
                values[index] = None
                if columns[index].required:
                    problem = self._lacks(row, columns[index])
            yield Row(row.origin.line, values, self._header, (), problem)

    def _reader(self, column: Column) -> Callable[[StepRow], Any]:
        name, given = column.name, as_given(column)
        # An input may have a column "id" beside the one that the first step names its rows by.
        if name == "id" and (name not in self._given or (column.is_id and not column.required)):
            return lambda row: row.id
        if name == ALL_COLUMNS:
            return lambda row: row.origin.cells[WHOLE_ROW] | as_saved(row.made())
        is_exactly_given, is_given = name in self._given, self.is_given(column)

        def read(row: StepRow) -> Any:
            for layer in reversed(row.layers):
                cells = layer.cells
                if name in cells:
                    return cells[name]
                if not is_exactly_given and (place := _place(column, tuple(cells), self.path)):
                    return part_of(cells[place[0]], place[1])
            cell = row.origin.cells.get(given)
            if cell is None and name == "id":
                return row.id
            if name == SOURCE_ID and not is_given:
                return row.source_id
            return ABSENT if cell is None and not is_given else cell

        return read

    def _lacks(self, row: StepRow, column: Column) -> str:
        names = ", ".join(dict.fromkeys([*self._header, *row.made()]))
        return (
            f'the steps before gave it no column "{column.name}" (it has: {names}). '
            f"Name one with {column.flag}"
        )


@functools.lru_cache(1024)
def _place(column: Column, header: tuple[str, ...], path: Path) -> tuple[str, list[str]] | None:
    index, steps = find_nested(column, header, path)
    return None if index is None else (header[index], steps)


def as_saved(cells: Cells) -> Cells:
    """The cells as a table stores them: a file becomes its path."""
    return {n: str(cell) if hasattr(cell, "read_bytes") else cell for n, cell in cells.items()}
