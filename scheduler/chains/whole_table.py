"""All rows that come to a step, with all their columns, for a table that is to keep them."""

import contextlib
import itertools
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from ...common.errors import InputError
from ...db import Ledger
from ...storage.formats.column_types import MadeType, TypeClash
from ...storage.formats.tables import as_text
from ...storage.inputs.columns import Column, Row, fold
from ...storage.inputs.table import Frame, Media, Table, as_list, length_of, taken
from ...storage.inputs.tables import cell_text
from ...tasks.rows.pieces import SOURCE_ID
from .feed import Feed
from .origins import ScannedOrigins, table_of
from .rows import RowState, StepRow, as_saved
from .steps import Step


class WholeTable(Table):
    """The input's own columns keep their types. There is a row for each of the step's records."""

    def __init__(self, ledger: Ledger, step: Step) -> None:
        self.path, self._step = step.table.path, step
        self._feed = Feed(ledger, step.before, step.columns, reads_all=True)
        self._feed.look(is_settled=True)
        self._has_new_ids, self._made = False, set[str]()
        self._has_pieces = False
        self._types: dict[str, MadeType | None] = {}
        """None for a column that no one type holds, which is then saved as text."""
        self._as_text = {s.number: getattr(s.task, "as_text", ()) for s in step.earlier}
        self._names: dict[str, None] = {}
        self._spool, self._count = tempfile.TemporaryFile(), 0  # noqa: SIM115
        # Read the rows now: once this table stands in for the earlier outputs, those cannot be
        # opened.
        with contextlib.closing(self._feed):
            for frame, rows in self._made_frames():
                ids, sources = [row.id for row in rows], [row.source_id for row in rows]
                pickle.dump((frame, ids, sources), self._spool)
                self._has_pieces |= any(layer.is_split for row in rows for layer in row.layers)
                self._has_new_ids |= any(row.id != row.origin.id for row in rows)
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
        assert isinstance(self._feed.origins, ScannedOrigins)
        with contextlib.suppress(InputError):
            self._feed.origins.require_unchanged()
            self._feed.look(is_settled=True)
            return self._feed.digest()
        return None

    def rows(self, columns: Sequence[Column]) -> Iterator[Row]:
        for frame in self.frames(columns):
            header = list(frame)
            for cells in zip(*map(as_list, frame.values()), strict=True):
                yield Row(None, (), header, cells)

    def frames(self, columns: Sequence[Column]) -> Iterator[Frame]:
        self._spool.seek(0)
        for _ in range(self._count):
            frame, ids, sources = pickle.load(self._spool)
            if self._adds_sources:
                frame[SOURCE_ID] = sources
            yield frame | {"id": list(map(cell_text, ids))} if self._sets_ids else frame

    def _made_frames(self) -> Iterator[tuple[Frame, list[StepRow]]]:
        for name, chunks in itertools.groupby(self._feed.chunks, lambda chunk: chunk.source):
            source, rows = self._step.first.sources[name], self._rows_of(chunks)
            if table := table_of(source):
                pieces = _beside(table.frames(source.columns), rows)
            else:
                lists = iter(lambda rows=rows: list(itertools.islice(rows, 1024)), [])
                pieces = (({"id": [row.id for row in some]}, some) for some in lists)
            yield from ((self._with_made_cells(frame, some), some) for frame, some in pieces)

    def _rows_of(self, chunks: Any) -> Iterator[StepRow]:
        for row in itertools.chain.from_iterable(map(self._feed.rows, chunks)):
            if row.state == RowState.WAITING:
                raise InputError(
                    f'an earlier step\'s result for "{row.id}" is missing. Give the command again'
                )
            if row.state != RowState.DROPPED:
                yield row

    def _with_made_cells(self, frame: Frame, rows: Sequence[StepRow]) -> Frame:
        made = [as_saved(self._cells_of(row)) for row in rows]
        for name in dict.fromkeys(itertools.chain.from_iterable(made)):
            if name in self._names and name not in self._made:
                self._types[name] = None  # Rows further up have the input's own cells.
            self._made.add(name)
            given = as_list(frame[name]) if name in frame else [None] * len(rows)
            frame[name] = [
                cells.get(name, old if row.state == RowState.READY else None)
                for cells, old, row in zip(made, given, rows, strict=True)
            ]
        for name in self._made & frame.keys():
            self._observe(name, as_list(frame[name]))
        return frame

    def _cells_of(self, row: StepRow) -> dict[str, Any]:
        return {
            name: as_text(cell) if name in self._as_text.get(layer.step, ()) else cell
            for layer in row.layers
            for name, cell in layer.cells.items()
        }

    def _observe(self, name: str, cells: list[Any]) -> None:
        """Infer a column's type as the table of the step that made it does."""
        try:
            if made := self._types.setdefault(name, MadeType(name)):
                made.observe(cells, [""] * len(cells))
        except TypeClash:
            self._types[name] = None

    def close(self) -> None:
        self._spool.close()


def _beside(
    frames: Iterator[Frame], rows: Iterator[StepRow]
) -> Iterator[tuple[Frame, list[StepRow]]]:
    """Each frame's rows, as often as they have come through the steps."""
    first, row = 0, next(rows, None)
    for frame in frames:
        end, some = first + length_of(frame), []
        while row and row.origin.position < end:
            some.append(row)
            row = next(rows, None)
        if some:
            yield taken(frame, [each.origin.position - first for each in some]), some
        if row is None:
            return
        first = end
