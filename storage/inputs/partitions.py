"""Several files as one table, and the columns that hive partitions hold in their folders' names."""

import functools
import itertools
import re
import urllib.parse
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...common.errors import InputError
from . import Skipped
from .columns import ABSENT, Column, Row, cell_in, distinct_names, fold
from .table import Frame, Media, Table, length_of

_PARTITION = re.compile(r"([^=]+)=(.*)")
_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}")
_NULL = "__HIVE_DEFAULT_PARTITION__"


def partitions_of(files: Sequence[Path], root: Path) -> list[dict[str, Any]]:
    """The partition cells of each file.

    A column holds integers only if all its values are written as such, so 007 stays text.
    """
    found = []
    for file in files:
        matches = filter(None, map(_PARTITION.fullmatch, file.parts[len(root.parts) : -1]))
        pairs = (map(urllib.parse.unquote, match.groups()) for match in matches)
        found.append({name: None if value == _NULL else value for name, value in pairs})
    for name in {name for cells in found for name in cells}:
        filled = [cells for cells in found if cells.get(name) is not None]
        if all(_INTEGER.fullmatch(cells[name]) for cells in filled):
            for cells in filled:
                cells[name] = int(cells[name])
    return found


def above_partitions(folder: Path) -> Path:
    """The nearest folder that is no partition, so that year=2024/*.parquet still gives the year."""
    return next(
        above for above in (folder, *folder.parents) if not _PARTITION.fullmatch(above.name)
    )


class Partition(Table):
    """One file of a folder, with cells that all its rows share."""

    def __init__(self, table: Table, cells: Mapping[str, Any], beside: Sequence[Skipped]) -> None:
        self.path, self._table, self._beside = table.path, table, beside
        self._shared = dict(cells)

    @property
    def format(self) -> str:
        return self._table.format

    @property
    def files(self) -> Sequence[Path]:
        return self._table.files

    @property
    def parquet_files(self) -> Sequence[Path]:
        return self._table.parquet_files

    def skipped(self) -> Iterable[Skipped]:
        return self._beside

    def has_columns(self, columns: Sequence[Column]) -> bool:
        return self._table.has_columns(self._own(columns))

    def arrow_schema(self) -> Any:
        return self._table.arrow_schema()

    def header(self, columns: Sequence[Column]) -> list[str]:
        return list(dict.fromkeys([*self._table.header(self._own(columns)), *self._shared]))

    def media_columns(self, kind: Media) -> list[str]:
        return self._table.media_columns(kind)

    def _own(self, columns: Sequence[Column]) -> list[Column]:
        """The wanted columns, with the partition's no longer required of the file itself."""
        shared = set(map(fold, self._shared))
        return [Column(c.name, c.flag, False) if fold(c.name) in shared else c for c in columns]

    def rows(self, columns: Sequence[Column]) -> Iterator[Row]:
        rows = self._table.rows(self._own(columns))
        return map(self._widened(columns), rows) if self._shared else rows

    def _widened(self, columns: Sequence[Column]) -> Any:
        shared = [cell_in(self._shared, column, self.path) for column in columns]

        def widen(row: Row) -> Row:
            more = {name: cell for name, cell in self._shared.items() if name not in row.header}
            pairs = zip(row.values, shared, strict=False)
            values = [own if own is not None or cell is ABSENT else cell for own, cell in pairs]
            cells = itertools.chain(row.cells, more.values())
            return Row(row.line, values, [*row.header, *more], cells, row.problem)

        return widen

    def frames(self, columns: Sequence[Column], copied: Collection[str] = ()) -> Iterator[Frame]:
        for frame in self._table.frames(self._own(columns), copied):
            count = length_of(frame)
            yield frame | {n: [cell] * count for n, cell in self._shared.items() if n not in frame}


class Concatenation(Table):
    """Several tables, read one after another as one."""

    def __init__(self, path: Path, tables: Sequence[Table], beside: Sequence[Skipped] = ()) -> None:
        self._beside = beside
        self.path, self._tables = path, [part for table in tables for part in table.parts]

    @property
    def format(self) -> str:
        return self._tables[0].format

    @property
    def parts(self) -> Sequence[Table]:
        return self._tables

    @property
    def files(self) -> Sequence[Path]:
        if not all(table.files for table in self._tables):
            return ()
        return [file for table in self._tables for file in table.files]

    @property
    def parquet_files(self) -> Sequence[Path]:
        return self.files if all(table.parquet_files for table in self._tables) else ()

    @property
    def listed(self) -> Sequence[Path]:
        return [file for table in self._tables for file in table.listed]

    def skipped(self) -> Iterable[Skipped]:
        return itertools.chain(self._beside, *(table.skipped() for table in self._tables))

    def has_columns(self, columns: Sequence[Column]) -> bool:
        return self._tables[0].has_columns(columns)

    def header(self, columns: Sequence[Column]) -> list[str]:
        return list(dict.fromkeys(n for table in self._tables for n in table.header(columns)))

    def media_columns(self, kind: Media) -> list[str]:
        return self._tables[0].media_columns(kind)

    def rows(self, columns: Sequence[Column]) -> Iterator[Row]:
        return (row for table in self._tables for row in table.rows(columns))

    def frames(self, columns: Sequence[Column], copied: Collection[str] = ()) -> Iterator[Frame]:
        return (frame for table in self._tables for frame in table.frames(columns, copied))

    def arrow_schema(self) -> Any:
        return self._unified_schema

    @functools.cached_property
    def _unified_schema(self) -> Any:
        import pyarrow

        unified = None
        for table in self._tables:
            schema, first_schema = table.arrow_schema(), self._tables[0].arrow_schema()
            if (schema is None) != (first_schema is None):
                raise InputError(
                    f"{self._tables[0].path} and {table.path} are of different formats, so their "
                    "columns may differ in type. Give each an output of its own."
                )
            if schema is None:
                continue
            named = map(pyarrow.Field.with_name, schema, distinct_names(schema.names))
            both = [*([] if unified is None else [unified]), pyarrow.schema(named, schema.metadata)]
            try:
                unified = pyarrow.unify_schemas(both, promote_options="permissive")
            except pyarrow.ArrowException as error:
                raise InputError(
                    f"{table.path} does not fit the files before it ({error}). "
                    "Convert that column, or give the file an output of its own."
                ) from error
        return unified
