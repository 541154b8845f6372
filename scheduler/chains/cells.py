"""The cells of some rows of a section, read from the input and the results as they are needed."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ...storage.formats.pack import rows_of
from ...storage.inputs.columns import Column
from ...storage.inputs.table import Frame
from ...storage.inputs.tables import cell_text
from ...tasks.contract.task import Cells
from .results import Outcomes
from .rows import NO_RECORD, ONE_ROW, SectionRows
from .sections import Section
from .steps import Makers


class Way(NamedTuple):
    """Where the cells of a section's rows are to be had."""

    given: Callable[[Column | None, np.ndarray], list[Any]]
    """A column of the input at some places. None stands for the ids."""
    makers: dict[int, Makers]
    """Those of the rows' links, earliest first."""
    outcomes: Callable[[int], Outcomes]
    verdicts: Callable[[], list[str | None]]
    """For a dedupe step, why each row is a duplicate."""


class RowCells:
    def __init__(self, section: Section, rows: SectionRows, way: Way) -> None:
        self.section, self.rows, self._way = section, rows, way
        self.is_lost = np.full(len(rows), False)
        """Whether a result that was read for a row could not be found."""
        self._made_by: dict[int, list[Cells]] = {}

    def __len__(self) -> int:
        return len(self.rows)

    def in_parts(self, length: int) -> Iterator["RowCells"]:
        for first in range(0, len(self), length):
            own = slice(first, first + length)
            part = RowCells(self.section, self.rows.take(own), self._way)
            part.is_lost = self.is_lost[own]
            yield part

    def given(self, column: Column) -> list[Any]:
        return self._way.given(column, self.rows.origins)

    def first_ids(self) -> list[Any]:
        return self._way.given(None, self.rows.origins)

    def ids(self) -> list[Any]:
        ids = self.rows.ids.tolist()
        if ids.count(None) == len(ids):
            return self.first_ids()
        return [old if new is None else new for new, old in zip(ids, self.first_ids(), strict=True)]

    def source_ids(self) -> list[str | None]:
        return list(map(cell_text, self.first_ids()))

    def verdicts(self) -> list[str | None]:
        return self._way.verdicts()

    def made_under(self, name: str) -> Iterator[list[Cells]]:
        for number, makers in reversed(self._way.makers.items()):
            if makers.may_make(name):
                yield self.made_by(number)

    def carried(self, name: str) -> list[Any] | None:
        makers = [number for number, each in self._way.makers.items() if each.may_make(name)]
        columns = self._carried(makers[-1]) if makers else {}
        return columns[name].to_pylist() if name in columns else None

    def _carried(self, number: int) -> Frame:
        places, columns = self.rows.links[number][:, 0], self.rows.carried.get(number, {})
        have_come = len(places) and NO_RECORD not in places
        return {name: rows_of(each, places) for name, each in columns.items()} if have_come else {}

    def makers(self) -> list[tuple[int, Makers]]:
        """The steps that may have made cells, earliest first."""
        return [
            (number, each) for number, each in self._way.makers.items() if each.columns != set()
        ]

    def flat_columns(self, number: int) -> Frame | None:
        """A step's new cells as Arrow columns, where that is quicker than `made_by`."""
        if carried := self._carried(number):
            return carried
        places, pieces = self.rows.links[number].T
        outcomes = self._way.outcomes(number)
        is_plain = (pieces == ONE_ROW).all() and 0 <= places.min() <= places.max() < len(outcomes)
        return outcomes.flat_columns(places) if is_plain else None

    def made(self) -> list[Cells]:
        return self._merged

    @functools.cached_property
    def _merged(self) -> list[Cells]:
        merged: list[Cells] = [{} for _ in range(len(self))]
        for number, _ in self.makers():
            for row, cells in zip(merged, self.made_by(number), strict=True):
                row.update(cells)
        return merged

    def made_by(self, number: int) -> list[Cells]:
        if number not in self._made_by:
            self._made_by[number] = self._read(number)
        return self._made_by[number]

    def _read(self, number: int) -> list[Cells]:
        places, pieces = self.rows.links[number].T
        came = np.flatnonzero(places != NO_RECORD)
        outcomes = self._way.outcomes(number)
        if places.max(initial=NO_RECORD) >= len(outcomes):  # It has scanned anew.
            self.is_lost[came] = True
            return [{}] * len(self)
        made: list[Any] = outcomes.made(places[came])
        if len(came) == len(self) and set(map(type, made)) <= {dict}:
            return made
        found: list[Cells] = [{}] * len(self)
        for index, piece, each in zip(came.tolist(), pieces[came].tolist(), made, strict=True):
            if isinstance(each, list) and 0 <= piece < len(each):
                found[index] = each[piece]
            elif isinstance(each, dict) and piece == ONE_ROW:
                found[index] = each
            else:
                self.is_lost[index] = True
        return found
