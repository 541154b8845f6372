"""What every input has in common, be it one file, a folder or the step before: rows and columns."""

import collections
import itertools
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from . import Skipped
from .arrow_cells import python_cells
from .columns import ArrowGroup, Column, Row, RowGroup, Stretch, distinct_names
from .in_memory import lasting_name

Media = Literal["image", "audio"]
Frame = dict[str, Any]
"""Some rows, by column. A column is an Arrow array where the input has types, and else a list."""
_SAMPLED_ROWS = 100
_ROWS_PER_FRAME = 4096
_ROWS_PER_GROUP = 256
_CHARS_PER_FRAME = 16 << 20


class Table(ABC):
    path: Path
    column_for_pieces: str | None = None
    """In a chain, the column that gets the ids of pieces."""
    made_bytes = 0
    """The size of the cells that earlier steps of a chain have made."""

    @property
    @abstractmethod
    def format(self) -> str: ...

    @abstractmethod
    def rows(self, columns: Sequence[Column]) -> Iterator[Row]: ...

    @property
    def name(self) -> str:
        """A name that tells this table from the job's other inputs."""
        return lasting_name(self.path)

    @property
    def parts(self) -> Sequence["Table"]:
        """The tables that it consists of, each of which can change apart from the others."""
        return [self]

    @property
    def files(self) -> Sequence[Path]:
        """The files that the rows come from. Empty if the table must be listed at each scan."""
        return ()

    @property
    def parquet_files(self) -> Sequence[Path]:
        """Parquet files that have its rows in their order, if it has not left some out."""
        return ()

    @property
    def listed(self) -> Sequence[Path]:
        """Further files, whose names decide the rows, though their contents do not."""
        return ()

    def skipped(self) -> Iterable[Skipped]:
        """The files beside the table that were not read. Known once the rows have been read."""
        return ()

    def has_columns(self, columns: Sequence[Column]) -> bool:
        """False for plain lines and sequences, which have no named columns."""
        return True

    def stretches(self, columns: Sequence[Column]) -> Iterator[Stretch | Row]:
        """The same rows as `rows`, many at a time where the format allows."""
        return self.rows(columns)

    def row_groups(self, columns: Sequence[Column]) -> Iterator[RowGroup | ArrowGroup]:
        """The same rows as `rows` but without their other cells, some at a time and by column."""
        rows = self.rows(columns)
        while some := list(itertools.islice(rows, _ROWS_PER_GROUP)):
            lines, values, _, _, problems = zip(*some, strict=True)
            yield RowGroup(lines, list(zip(*values, strict=True)), problems)

    def arrow_schema(self) -> Any:
        """The Arrow schema, or None if the format does not declare its types."""
        return None

    def made_types(self) -> Mapping[str, Any]:
        """The `MadeType` of each column that earlier steps of a chain have made."""
        return {}

    def prepare_for_pieces(self) -> None:  # noqa: B027
        """Its rows are being split, so any that got a new id must tell where they came from."""

    def whole_numbers(self) -> Sequence[str]:
        """Columns that are known to hold integers, even where the first rows have only nulls."""
        return ()

    def header(self, columns: Sequence[Column]) -> list[str]:
        """The names of all columns. The wanted `columns` help to find the header line."""
        rows = itertools.islice(self.rows(columns), _SAMPLED_ROWS)
        return list(dict.fromkeys(name for row in rows for name in row.header))

    def media_columns(self, kind: Media) -> list[str]:
        return []

    def frames(self, columns: Sequence[Column], copied: Collection[str] = ()) -> Iterator[Frame]:
        """The rows with all their cells, for an output table that keeps the input's columns.

        Columns that are `copied` from its `parquet_files` come as nulls if they are among the
        `columns`, which the scan has decoded. The others are decoded now, so that damage shows.
        """
        rows, size = [], 0
        for row in self.rows(columns):
            rows.append((row.header, cells := list(row.cells)))
            size += sum([len(cell) for cell in cells if type(cell) in (str, bytes)])
            if len(rows) == _ROWS_PER_FRAME or size > _CHARS_PER_FRAME:
                yield _frame_of(rows)
                rows, size = [], 0
        if rows:
            yield _frame_of(rows)


def _frame_of(rows: list[tuple[Sequence[str], list[Any]]]) -> Frame:
    first = rows[0][0]
    if all(header is first for header, _ in rows):
        by_column = zip(*(cells for _, cells in rows), strict=True)
        return dict(zip(distinct_names(first), map(list, by_column), strict=True))
    frame: Frame = collections.defaultdict(lambda: [None] * len(rows))
    for number, (header, cells) in enumerate(rows):
        for name, cell in zip(header, cells, strict=True):
            frame[name][number] = cell
    return dict(frame) or {"": [None] * len(rows)}


def length_of(frame: Frame) -> int:
    return len(next(iter(frame.values())))


def as_list(column: Any) -> list[Any]:
    if isinstance(column, list):
        return column
    if column.type == "time64[ns]":  # Python's times of day end at microseconds.
        pairs = zip(column.to_pylist(), column.cast("string").to_pylist(), strict=True)
        return [text if text and not text.endswith("000") else time for time, text in pairs]
    return python_cells(column)


def taken(frame: Frame, indexes: Any) -> Frame:
    """Some of a frame's rows, in any order and any number of times."""
    import numpy as np

    positions = np.array(indexes, np.int64)
    return {
        name: type(cells)(map(cells.__getitem__, positions.tolist()))
        if isinstance(cells, list)
        else cells.take(positions)
        for name, cells in frame.items()
    }
