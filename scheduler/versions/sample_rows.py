"""A sample on its way through a chain. It is small, so its rows are plain objects in memory."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...storage.inputs.columns import Column
from ...storage.inputs.embedded import pack_files
from ...storage.inputs.tables import cell_text
from ...tasks import Record, Source
from ...tasks.contract.task import Cells
from ...tasks.rows.pieces import piece_id
from ..chains.input_cells import ColumnReader, id_column_of
from ..chains.join import related_pairs
from ..chains.origins import table_of
from ..chains.steps import Step
from .sample import Drawn, Sample


class SampleInput:
    """The cells of the sampled rows. A column is read only once a later step asks for it."""

    def __init__(self, first: Step, sample: Sample) -> None:
        self.rows, self._id_column = sample.rows, id_column_of(first.columns)
        self.column = functools.cache(self._read)

    @functools.cached_property
    def ids(self) -> list[Any]:
        pairs = zip(self.column(self._id_column), self.rows, strict=True)
        return [row.record.key if id_ in (None, "") else id_ for id_, row in pairs]

    def _read(self, column: Column) -> list[Any]:
        by_source = itertools.groupby(self.rows, lambda row: row.source.name)
        return [cell for _, rows in by_source for cell in _cells_of(list(rows), column)]


def _cells_of(rows: Sequence[Drawn], column: Column) -> Sequence[Any]:
    reader, source = ColumnReader([column]), rows[0].source
    if not (table := table_of(source)):
        keys = [row.record.key for row in rows]
        files = [pack_files(row.record.files) if row.record.files else None for row in rows]
        return reader.listed(source, _path_of(source), keys, files)[0][0]
    found, first = [], 0
    for (cells,), _ in reader.groups_of(source, table):
        while len(found) < len(rows) and (at := rows[len(found)].position - first) < len(cells):
            found.append(cells[at])
        if len(found) == len(rows):
            break
        first += len(cells)
    return found


def _path_of(source: Source) -> Path:
    return source.table.path if source.table else Path(source.name)


class Passing(NamedTuple):
    """A row between two steps."""

    origin: int
    """Its place in the sample."""
    id: Any = None
    """None while it has the input's."""
    made: Sequence[Cells] = ()
    """By each step so far."""

    def after(self, step: Step, key: str, made: Cells | list[Cells]) -> list["Passing"]:
        if isinstance(made, dict):
            return [Passing(self.origin, made.get("id", self.id), [*self.made, made])]
        id_column = getattr(step.task, "id_column", None) or "id"
        ids = [piece_id(key, number) for number in range(len(made))]
        return [
            Passing(self.origin, id_, [*self.made, piece | {id_column: id_}])
            for id_, piece in zip(ids, made, strict=True)
        ]


def joined(ours: Sequence[Passing], theirs: Sequence[Passing]) -> list[Passing]:
    found = []
    for origin, group in itertools.groupby(ours, lambda row: row.origin):
        own, other = list(group), [row for row in theirs if row.origin == origin]
        pairs: Iterable[tuple[int, int]] = itertools.product(range(len(own)), range(len(other)))
        if 1 not in (len(own), len(other)):
            pairs = related_pairs(*([str(row.id) for row in rows] for rows in (own, other)))
        for one, two in ((own[a], other[b]) for a, b in pairs):
            id_ = max(one.id, two.id, key=lambda each: len(cell_text(each) or ""))
            further = [made for made in two.made if not any(made is each for each in one.made)]
            found.append(Passing(origin, id_, [*one.made, *further]))
    return found


@dataclasses.dataclass
class _Shown:
    input: SampleInput
    rows: Sequence[Passing]

    def __len__(self) -> int:
        return len(self.rows)

    def in_parts(self, length: int) -> Iterator["_Shown"]:
        """A sample is small."""
        yield self

    def ids(self) -> list[Any]:
        return [self.input.ids[row.origin] if row.id is None else row.id for row in self.rows]

    def source_ids(self) -> list[str | None]:
        return [cell_text(self.input.ids[row.origin]) for row in self.rows]

    def verdicts(self) -> list[str | None]:
        """A sample cannot tell duplicates."""
        return [None] * len(self)

    def given(self, column: Column) -> list[Any]:
        return [self.input.column(column)[row.origin] for row in self.rows]

    def carried(self, name: str) -> None:
        return None

    def made_under(self, name: str) -> Iterable[list[Cells]]:
        return [self.made()]

    def made(self) -> list[Cells]:
        return [{n: cell for made in row.made for n, cell in made.items()} for row in self.rows]


def records_for(step: Step, input_: SampleInput, rows: Sequence[Passing]) -> list[Record]:
    """What a later step lists for these rows."""
    records: list[Record] = []
    for path, some in itertools.groupby(rows, lambda r: _path_of(input_.rows[r.origin].source)):
        step.table.shown = shown = _Shown(input_, list(some))
        step.table.path = path
        listed = [record for record in step.source.read() if isinstance(record, Record)]
        has_ids = any(column.is_id for column in step.source.columns)
        for record, id_ in zip(listed, shown.ids(), strict=True):
            record.key = str(record.key if has_ids else cell_text(id_) or record.key)
        records += listed
    return records
