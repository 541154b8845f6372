"""The cells of a chain's input that a step reads. The input is read once, into a spool."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...storage.digests import digest_value
from ...storage.inputs.columns import ABSENT, ArrowGroup, Column, cell_in
from ...storage.inputs.embedded import unpack_files
from ...storage.inputs.table import Table, as_list
from ...storage.scratch import ColumnSpool
from ...tasks import Source
from .origins import Origins, table_of
from .results import MOST_BYTES
from .sections import Section
from .step_table import WHOLE_ROW, as_given

# Formats that declare their columns. In others, the first step's columns identify the header.
_DECLARE_COLUMNS = ("parquet", "arrow", "tar", "files")
_ROWS_PER_GROUP = 256
SizedColumns = tuple[Sequence[Sequence[Any]], int]
"""Some rows by column, in Python or in Arrow, and roughly their size in bytes."""


def id_column_of(columns: Sequence[Column]) -> Column:
    return as_given(next((each for each in columns if each.is_id), Column("id", is_id=True)))


class InputCells:
    def __init__(
        self, origins: Origins, columns: Iterable[Column], is_needed: Callable[[Section, str], bool]
    ) -> None:
        """`is_needed` tells by a section's digest whether its cells are likely to be asked for."""
        self._origins = origins
        self.id_column = id_column_of(origins.step.columns)
        self._columns = list(dict.fromkeys([self.id_column, *map(as_given, columns)]))
        self._reader = ColumnReader(self._columns)
        self.digests: dict[str, str] = {}
        self.row_sizes: dict[str, int] = {}
        """By section, as the `digests` are."""
        self._read(is_needed)

    def _read(self, is_needed: Callable[[Section, str], bool]) -> None:
        origins, self._spool = self._origins, ColumnSpool()
        self._dropped: set[str] = set()
        origins.require_unchanged()
        for name, sections in itertools.groupby(origins.sections.values(), lambda s: s.source):
            source = origins.step.sources[name]
            table = table_of(source)
            groups = _Groups(self._reader.groups_of(source, table)) if table else None
            for section in sections:
                self._add(
                    section, groups.take(section.length) if groups else [self._listed(section)]
                )
                if not is_needed(section, self.digests[section.name]):
                    self._spool.drop_last(section.name)
                    self._dropped.add(section.name)
        origins.require_unchanged()

    def take(self, section: Section, column: Column, places: np.ndarray) -> list[Any]:
        if section.name in self._dropped:
            self._read(lambda *_: True)
        return self._spool.take(section.name, self._columns.index(column), places)

    def _add(self, section: Section, groups: Iterable[SizedColumns]) -> None:
        digests, first, total = [repr(self._columns)], 0, 0
        for columns, size in _merged(groups):
            if _has_blanks(ids := columns[0]):
                keys = self._origins.field(section, "key")[first : first + len(ids)]
                pairs = zip(as_list(ids), keys, strict=True)
                columns[0] = [key if id_ in (None, "") else id_ for id_, key in pairs]
            digests.append(self._spool.add(section.name, columns))
            first, total = first + len(ids), total + size
        self.digests[section.name] = digest_value(digests)
        self.row_sizes[section.name] = total // max(section.length, 1)

    def _listed(self, section: Section) -> SizedColumns:
        keys, files = (self._origins.field(section, name) for name in ("key", "files"))
        source = self._origins.step.sources[section.source]
        return self._reader.listed(source, section.path, keys, files)


class ColumnReader:
    def __init__(self, columns: list[Column]) -> None:
        self._columns = columns

    def groups_of(self, source: Source, table: Table) -> Iterator[SizedColumns]:
        lead = [] if table.format in _DECLARE_COLUMNS else list(source.columns)
        has_columns = table.has_columns(source.columns[:1])
        if not has_columns or WHOLE_ROW in self._columns:
            rows = self._whole_rows(source, table, lead if has_columns else None)
            while some := list(itertools.islice(rows, _ROWS_PER_GROUP)):
                yield _sized(list(zip(*some, strict=True)))
            return
        for part in table.parts:
            for group in part.row_groups(lead + self._columns):
                if isinstance(group, ArrowGroup):
                    yield group.arrays[len(lead) :], group.size
                else:
                    yield _sized(group.values[len(lead) :])

    def _whole_rows(
        self, source: Source, table: Table, lead: list[Column] | None
    ) -> Iterator[list[Any]]:
        """Without `lead`, the table has no columns that could be asked for."""
        named = [column for column in self._columns if column != WHOLE_ROW]
        for row in table.rows(source.columns if lead is None else lead + named):
            whole = dict(zip(row.header, row.cells, strict=True))
            if lead is None:
                yield self._among(whole, table.path, {})
            else:
                values = dict(zip(named, row.values[len(lead) :], strict=True))
                yield [values.get(column, whole) for column in self._columns]

    def listed(
        self, source: Source, path: Path, keys: Sequence[Any], files: Sequence[Any]
    ) -> SizedColumns:
        """The rows of a source that is no table, or only a listing of files."""
        table, rows = source.table, []
        names = table.header([])[1:] if table else ["path"]
        for key, packed in zip(keys, files, strict=True):
            file = unpack_files(packed)[0] if packed else None
            file = file or (table.path / key if table and key else None)
            rows.append(self._among({"id": key}, path, dict.fromkeys(names, file)))
        return list(zip(*rows, strict=True)), 0

    def _among(self, whole: dict[str, Any], path: Path, more: dict[str, Any]) -> list[Any]:
        """`more` are cells that can be read, and that a table does not keep."""
        found = (whole if c == WHOLE_ROW else cell_in(whole | more, c, path) for c in self._columns)
        return [None if cell is ABSENT else cell for cell in found]


class _Groups:
    """Gives out groups of rows up to a count, however the input has grouped them."""

    def __init__(self, groups: Iterator[SizedColumns]) -> None:
        self._groups = groups

    def take(self, count: int) -> Iterator[SizedColumns]:
        while count and (group := next(self._groups, None)):
            columns, size = group
            if (length := len(columns[0])) > count:
                rest = [column[count:] for column in columns], size - size * count // length
                self._groups = itertools.chain([rest], self._groups)
                columns, size = [column[:count] for column in columns], size - rest[1]
            count -= len(columns[0])
            yield columns, size


def _merged(groups: Iterable[SizedColumns]) -> Iterator[tuple[list[Any], int]]:
    some: list[Sequence[Any]] = []
    total = 0
    for columns, size in groups:
        some.append(columns)
        if (total := total + size) > MOST_BYTES:
            yield list(map(_joined, zip(*some, strict=True))), total
            some, total = [], 0
    if some:
        yield list(map(_joined, zip(*some, strict=True))), total


def _joined(pieces: Sequence[Any]) -> Any:
    """A column stays in Arrow if it can, since after an edit few of its cells are needed."""
    if len(types := {getattr(piece, "type", None) for piece in pieces}) > 1 or None in types:
        return [
            cell
            for piece in pieces
            for cell in (as_list(piece) if hasattr(piece, "type") else piece)
        ]
    import pyarrow

    return pyarrow.concat_arrays(pieces)


def _has_blanks(ids: Any) -> bool:
    if isinstance(ids, list):
        return None in ids or "" in ids
    from pyarrow.compute import call_function

    if ids.null_count or "string" not in str(ids.type):
        return ids.null_count > 0
    return not np.from_dlpack(call_function("binary_length", [ids])).all()


def _sized(columns: Sequence[Sequence[Any]]) -> SizedColumns:
    """A cell that is no text is sized by its column's first."""
    size = 0
    for column in columns:
        is_text = set(map(type, column)) <= {str, bytes}
        size += sum(map(len, column)) if is_text else len(column) * len(repr(column[0]))
    return columns, size
