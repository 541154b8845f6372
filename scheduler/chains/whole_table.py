"""All rows that come to a step, with all their columns, for a table that is to keep them."""

import contextlib
import dataclasses
import itertools
import operator
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ...common.errors import InputError
from ...db import Ledger
from ...storage.formats.column_types import MadeType, TypeClash
from ...storage.formats.tables import as_text
from ...storage.inputs.columns import Column, Row, fold
from ...storage.inputs.table import Frame, Media, Table, as_list, length_of, taken
from ...storage.inputs.tables import cell_text
from ...tasks.contract.task import Cells
from ...tasks.rows.pieces import SOURCE_ID
from .cells import RowCells
from .derive import Deriver
from .origins import table_of
from .rows import ONE_ROW, Rows, RowState
from .steps import Step


class WholeTable(Table):
    """The input's own columns keep their types. There is a row for each of the step's records."""

    def __init__(self, ledger: Ledger, step: Step) -> None:
        self.path, self._step = step.table.path, step
        self._deriver = Deriver(ledger, step)
        self._has_new_ids, self._made = False, set[str]()
        self._has_pieces = False
        self._types: dict[str, MadeType | None] = {}
        """None for a column that no one type holds, which is then saved as text."""
        self._names: dict[str, None] = {}
        self._spool, self._count = tempfile.TemporaryFile(), 0  # noqa: SIM115
        # Read the rows now: once this table stands in for the earlier outputs, those cannot be
        # opened.
        for frame, cells in self._frames_of_input():
            self._add_made_cells(frame, cells)
            pickle.dump(
                (frame, cells.section.name, cells.rows.origins, cells.rows.ids), self._spool
            )
            links = cells.rows.links.values()
            self._has_pieces |= any((link[:, 1] != ONE_ROW).any() for link in links)
            self._has_new_ids |= (
                cells.rows.ids.tolist().count(None) < len(cells)
                and cells.ids() != cells.first_ids()
            )
            self._names |= dict.fromkeys(frame)
            self._count += 1
        id_column = next((column for column in step.first.columns if column.is_id), None)
        # Where another column names the rows, a column "id" is a column like any other.
        self._sets_ids = self._has_new_ids and (
            "id" not in self._names or id_column is None or fold(id_column.name) == "id"
        )
        self._adds_sources = self._has_pieces and SOURCE_ID not in self._names
        if self._adds_sources:
            self._names[SOURCE_ID] = None

    @property
    def format(self) -> str:
        return "step"

    def header(self, columns: Sequence[Column]) -> list[str]:
        return list(self._names) or self._step.table.header(columns)

    def arrow_schema(self) -> Any:
        """The input's schema, which may name a DataFrame's index.

        None if a step replaced a column.
        """
        tables = map(table_of, self._step.first.sources.values())
        first, *others = [table and table.arrow_schema() for table in tables] or [None]
        is_kept = first and self._made.isdisjoint(first.names) and not self._has_new_ids
        return first if is_kept and all(other == first for other in others) else None

    def made_types(self) -> dict[str, Any]:
        return {name: made.type for name, made in self._types.items() if made and name != "id"}

    def media_columns(self, kind: Media) -> list[str]:
        return self._step.table.media_columns(kind)

    def digest(self) -> str | None:
        """The present digest of the steps before. None if the input has changed."""
        with contextlib.suppress(InputError):
            self._deriver.origins.require_unchanged()
            self._deriver.look(is_settled=True)
            return self._deriver.digest(self._step.earlier)
        return None

    def rows(self, columns: Sequence[Column]) -> Iterator[Row]:
        for frame in self.frames(columns):
            header = list(frame)
            for cells in zip(*map(as_list, frame.values()), strict=True):
                yield Row(None, (), header, cells)

    def frames(self, columns: Sequence[Column]) -> Iterator[Frame]:
        self._spool.seek(0)
        for _ in range(self._count):
            frame, name, origins, ids = pickle.load(self._spool)
            if self._adds_sources or self._sets_ids:
                rows = dataclasses.replace(Rows.of_input(len(ids)), origins=origins, ids=ids)
                cells = self._deriver.cells(
                    self._step.first, self._deriver.origins.sections[name], rows
                )
                if self._adds_sources:
                    frame[SOURCE_ID] = cells.source_ids()
                if self._sets_ids:
                    frame["id"] = list(map(cell_text, cells.ids()))
            yield frame

    def _frames_of_input(self) -> Iterator[tuple[Frame, RowCells]]:
        """The input's rows, as often as they have come through the steps."""
        step, deriver = self._step, self._deriver
        for name, sections in itertools.groupby(
            deriver.origins.sections.values(), lambda s: s.source
        ):
            source = step.first.sources[name]
            table = table_of(source)
            frames = table.frames(source.columns) if table else iter(())
            frame, start, end = {}, 0, 0
            for section in sections:
                rows = deriver.rows_into(step, section)
                places = np.flatnonzero(rows.states != RowState.DROPPED)
                while len(places):
                    positions = section.start + rows.origins[places]
                    while table and positions[0] >= end:
                        frame = next(frames, None) or self._refuse_changed(name)
                        start, end = end, end + length_of(frame)
                    count = int(positions.searchsorted(end)) if table else len(places)
                    some = next(deriver.in_portions(rows, places[:count]))
                    cells, places = (
                        deriver.cells(step.first, section, rows.take(some)),
                        places[len(some) :],
                    )
                    own = (
                        taken(frame, positions[: len(some)] - start)
                        if table
                        else {"id": cells.ids()}
                    )
                    yield own, cells

    def _refuse_changed(self, name: str) -> Frame:
        raise InputError(f"{name} changed during the job. Give the command again")

    def _add_made_cells(self, frame: Frame, cells: RowCells) -> None:
        is_blocked = (cells.rows.states == RowState.BLOCKED).tolist()
        made_here: set[str] = set()
        for makers, made in cells.by_step():
            for name in _names_in(made):
                if name in self._names and name not in self._made:
                    self._types[name] = None  # Rows further up have the input's own cells.
                self._made.add(name)
                try:
                    column = list(map(operator.itemgetter(name), made))
                except KeyError:
                    old = as_list(frame[name]) if name in frame else [None] * len(made)
                    each = zip(made, old, is_blocked, strict=True)
                    column = [
                        row.get(name, None if blocked and name not in made_here else cell)
                        for row, cell, blocked in each
                    ]
                made_here.add(name)
                frame[name] = (
                    list(map(as_text, column)) if name in makers.as_text else _as_saved(column)
                )
        if len(lost := np.flatnonzero(cells.is_lost | (cells.rows.states == RowState.WAITING))):
            id_ = cells.ids()[lost[0]]
            raise InputError(
                f'an earlier step\'s result for "{id_}" is missing. Give the command again'
            )
        for name in self._made & frame.keys():
            self._observe(name, as_list(frame[name]))

    def _observe(self, name: str, cells: list[Any]) -> None:
        """Infer a column's type as the table of the step that made it does."""
        try:
            if made := self._types.setdefault(name, MadeType(name)):
                made.observe(cells, [""] * len(cells))
        except TypeClash:
            self._types[name] = None

    def close(self) -> None:
        self._spool.close()


def _names_in(made: list[Cells]) -> Iterable[str]:
    if len(made[0]) == len(set().union(*made)):
        return made[0]
    return dict.fromkeys(itertools.chain.from_iterable(made))


def _as_saved(column: list[Any]) -> list[Any]:
    """A file becomes its path."""
    if not any(hasattr(kind, "read_bytes") for kind in set(map(type, column))):
        return column
    return [str(cell) if hasattr(cell, "read_bytes") else cell for cell in column]
