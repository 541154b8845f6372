"""All rows that come to a step, with all their columns, for a table that is to keep them."""

import contextlib
import dataclasses
import itertools
import operator
import pickle
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...common.errors import InputError
from ...db import Ledger
from ...storage.formats.column_types import MadeType, TypeClash
from ...storage.formats.tables import as_text
from ...storage.inputs.columns import Column, Row, fold
from ...storage.inputs.folders import listing_of
from ...storage.inputs.table import Frame, Media, Table, as_list, length_of, taken
from ...storage.inputs.tables import cell_text
from ...tasks.contract.task import Cells
from ...tasks.rows.pieces import SOURCE_ID
from .cells import RowCells
from .derive import Deriver
from .origins import table_of
from .rows import ONE_ROW, RowState, SectionRows
from .steps import Step


class _Portion(NamedTuple):
    """Some rows of a section, with the cells that steps have made for them."""

    section: str
    origins: np.ndarray
    ids: np.ndarray
    made: Frame
    lacking: dict[str, np.ndarray]
    """For some of the columns, which rows have the input's cell, since no step gave them one."""


class WholeTable(Table):
    """The input's own columns keep their types. There is a row for each of the step's records."""

    def __init__(self, ledger: Ledger, step: Step) -> None:
        self.path, self._step, self._deriver = step.table.path, step, Deriver(ledger, step)
        self.column_for_pieces = step.column_for_pieces
        self._has_new_ids = self._has_pieces = False
        self._types: dict[str, MadeType | None] = {}
        """None for a column that no one type holds, which is then saved as text."""
        # The last result may change a column's type, so all are read now.
        self._spool, self._count = tempfile.TemporaryFile(), 0  # noqa: SIM115
        whole_columns = []
        for cells in self._cells():
            portion = self._portion_of(cells)
            pickle.dump(portion, self._spool, pickle.HIGHEST_PROTOCOL)
            whole_columns.append(portion.made.keys() - portion.lacking.keys())
            self._count += 1
        self.made_bytes = self._spool.tell()
        self._listings = {name: s.table for name, s in step.first.sources.items() if s.table}
        given = ["id", "path"] if self._listings else ["id"]
        given = step.table.given if self._has_table() else given
        for name in self._types.keys() & given:
            if not all(name in names for names in whole_columns):
                self._types[name] = None
        names = dict.fromkeys([*given, *self._types])
        id_column = next((column for column in step.first.columns if column.is_id), None)
        # Where another column names the rows, a column "id" is a column like any other.
        self._sets_ids = self._has_new_ids and (
            "id" not in given or id_column is None or fold(id_column.name) == "id"
        )
        self._header, self._adds_sources = list(names), False
        self._may_add_sources = SOURCE_ID not in given and not all(
            SOURCE_ID in names for names in whole_columns
        )
        if self._has_pieces:
            self._add_sources()

    def prepare_for_pieces(self) -> None:
        if self._has_new_ids or SOURCE_ID in self._types:
            self._add_sources()

    def _add_sources(self) -> None:
        self._adds_sources = self._may_add_sources
        if self._adds_sources and SOURCE_ID in self._types:
            self._types[SOURCE_ID] = None
        elif self._adds_sources and SOURCE_ID not in self._header:
            self._header.append(SOURCE_ID)

    @property
    def format(self) -> str:
        return "step"

    def header(self, columns: Sequence[Column]) -> list[str]:
        return self._header if self._count else self._step.table.header(columns)

    def _has_table(self) -> bool:
        return any(map(table_of, self._step.first.sources.values()))

    def arrow_schema(self) -> Any:
        """The input's schema, which may name a DataFrame's index.

        None if a step replaced a column.
        """
        tables = map(table_of, self._step.first.sources.values())
        first, *others = [table and table.arrow_schema() for table in tables] or [None]
        is_kept = first and self._types.keys().isdisjoint(first.names) and not self._has_new_ids
        return first if is_kept and all(other == first for other in others) else None

    @property
    def parquet_files(self) -> Sequence[Path]:
        """Without pieces, it has each of their rows at most once."""
        tables = list(map(table_of, self._step.first.sources.values()))
        each = [table.parquet_files if table else () for table in tables]
        is_as_given = all(each) and self.arrow_schema() and not self._has_pieces
        return [file for files in each for file in files] if is_as_given else ()

    def made_types(self) -> dict[str, Any]:
        return {name: made for name, made in self._types.items() if made and name != "id"}

    def media_columns(self, kind: Media) -> list[str]:
        return self._step.table.media_columns(kind)

    def digest(self) -> str | None:
        """The present digest of the steps before. None if the input has changed."""
        with contextlib.suppress(InputError):
            self._deriver.origins.require_unchanged()
            self._deriver.look(is_settled=True)
            return self._deriver.digest(self._step.earlier)
        return None

    def close(self) -> None:
        self._spool.close()

    def _cells(self) -> Iterator[RowCells]:
        step, deriver = self._step, self._deriver
        for section in deriver.origins.sections.values():
            rows = deriver.rows_into(step, section)
            for some in deriver.in_portions(rows, np.flatnonzero(rows.states != RowState.DROPPED)):
                yield deriver.cells(step.first, section, rows.take(some))

    def _portion_of(self, cells: RowCells) -> _Portion:
        rows = cells.rows
        portion = _Portion(cells.section.name, rows.origins, rows.ids, {}, {})
        for number, makers in cells.makers():
            flat = None if makers.as_text else cells.flat_columns(number)
            for name, column, is_given in (
                _flat(flat) if flat else _by_column(cells.made_by(number))
            ):
                _put(
                    portion,
                    name,
                    list(map(as_text, column)) if name in makers.as_text else column,
                    is_given,
                )
        if len(lost := np.flatnonzero(cells.is_lost | (rows.states == RowState.WAITING))):
            id_ = cells.ids()[lost[0]]
            raise InputError(
                f'an earlier step\'s result for "{id_}" is missing. Give the command again'
            )
        for is_lacking in portion.lacking.values():
            is_lacking &= rows.states == RowState.READY
        for name, column in portion.made.items():
            self._observe(name, column)
        self._has_pieces |= any((link[:, 1] != ONE_ROW).any() for link in rows.links.values())
        if not self._has_new_ids and rows.ids.tolist().count(None) < len(rows):
            self._has_new_ids = cells.ids() != cells.first_ids()
        return portion

    def _observe(self, name: str, column: Any) -> None:
        """Infer a column's type as the table of the step that made it does."""
        cells = column if isinstance(column, list) else column[:1].to_pylist()
        try:
            if made := self._types.setdefault(name, MadeType(name)):
                made.observe(cells, [""] * len(cells))
        except TypeClash:
            self._types[name] = None

    def rows(self, columns: Sequence[Column]) -> Iterator[Row]:
        for frame in self.frames(columns):
            header = list(frame)
            for cells in zip(*map(as_list, frame.values()), strict=True):
                yield Row(None, (), header, cells)

    def frames(self, columns: Sequence[Column], copied: Collection[str] = ()) -> Iterator[Frame]:
        self._spool.seek(0)
        portions = (pickle.load(self._spool) for _ in range(self._count))
        sections = self._deriver.origins.sections
        for name, own in itertools.groupby(portions, lambda each: sections[each.section].source):
            source = self._step.first.sources[name]
            table = table_of(source)
            input_ = _Input(table.frames(source.columns, copied), name) if table else None
            for portion in own:
                yield from self._frames_of(portion, input_)

    def _frames_of(self, portion: _Portion, input_: "_Input | None") -> Iterator[Frame]:
        section = self._deriver.origins.sections[portion.section]
        rows = dataclasses.replace(
            SectionRows.of_input(len(portion.ids)), origins=portion.origins, ids=portion.ids
        )
        cells, made, first = self._deriver.cells(self._step.first, section, rows), portion.made, 0
        if self._adds_sources and SOURCE_ID not in made:
            made[SOURCE_ID] = cells.source_ids()
        elif self._adds_sources and SOURCE_ID in portion.lacking:
            is_lacking = portion.lacking.pop(SOURCE_ID)
            made[SOURCE_ID] = _where(is_lacking, cells.source_ids(), as_list(made[SOURCE_ID]))
        if self._sets_ids:
            made["id"] = list(map(cell_text, cells.ids()))
            portion.lacking.pop("id", None)
        if input_:
            frames = input_.at(section.start + portion.origins)
        else:
            listing = self._listings.get(section.source)
            frames = [
                (listing_of(listing, cells.first_ids()) if listing else {}) | {"id": cells.ids()}
            ]
        for frame in frames:
            own = slice(first, first := first + length_of(frame))
            for name, column in made.items():
                cells_here = column[own]
                if name in portion.lacking and name in frame:
                    cells_here = _where(
                        portion.lacking[name][own], as_list(frame[name]), cells_here
                    )
                is_untyped = name in self._types and not self._types[name]
                frame[name] = as_list(cells_here) if is_untyped else cells_here
            yield frame


class _Input:
    """Reads a table's frames once, from first to last."""

    def __init__(self, frames: Iterator[Frame], name: str) -> None:
        self._frames, self._name = frames, name
        self._frame: Frame = {}
        self._start = self._end = 0

    def at(self, positions: np.ndarray) -> Iterator[Frame]:
        """The positions are in ascending order, and may repeat."""
        while len(positions):
            while positions[0] >= self._end:
                if (frame := next(self._frames, None)) is None:
                    raise InputError(f"{self._name} changed during the job. Give the command again")
                self._frame, self._start, self._end = frame, self._end, self._end + length_of(frame)
            own, positions = np.split(positions, [positions.searchsorted(self._end)])
            is_whole = np.array_equal(own, np.arange(self._start, self._end))
            yield dict(self._frame) if is_whole else taken(self._frame, own - self._start)


MadeColumn = tuple[str, Any, np.ndarray | None]
"""A name, the cells, and which rows have given one. None if all have."""


def _flat(columns: Frame) -> Iterator[MadeColumn]:
    return ((name, column, None) for name, column in columns.items())


def _by_column(made: list[Cells]) -> Iterator[MadeColumn]:
    for name in _names_in(made):
        try:
            column, is_given = list(map(operator.itemgetter(name), made)), None
        except KeyError:
            column, is_given = (
                [row.get(name) for row in made],
                np.array([name in row for row in made]),
            )
        if any(hasattr(kind, "read_bytes") for kind in set(map(type, column))):
            column = [str(cell) if hasattr(cell, "read_bytes") else cell for cell in column]
        yield name, column, is_given


def _names_in(made: list[Cells]) -> Iterable[str]:
    if len(made[0]) == len(set().union(*made)):
        return made[0]
    return dict.fromkeys(itertools.chain.from_iterable(made))


def _put(portion: _Portion, name: str, column: Any, is_given: np.ndarray | None) -> None:
    """A later step's cell replaces an earlier one's."""
    if is_given is None:
        portion.lacking.pop(name, None)
    elif name not in portion.made:
        portion.lacking[name] = ~is_given
    else:
        column = _where(is_given, column, as_list(portion.made[name]))
        if name in portion.lacking:
            portion.lacking[name] &= ~is_given
    portion.made[name] = column


def _where(mask: np.ndarray, chosen: list[Any], others: list[Any]) -> list[Any]:
    return [a if is_chosen else b for is_chosen, a, b in zip(mask, chosen, others, strict=True)]
