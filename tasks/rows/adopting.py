"""The members of a table that --adopt may take: those whose rows leave no doubt.

A table gives back less than the store does. A null may be a gap or a column that the function left
out, 7.0 may have been 7, and a cell that the function replaced no longer tells what it read.
"""

import itertools
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from ...storage import cells
from ...storage.inputs.columns import Column, fold
from .. import Record
from .pieces import parent_of
from .results import ONE_ROW, Layout
from .tables import label_and_layout, read_back


def sure_records(
    file: Path,
    rows: Iterator[Record],
    read: Sequence[Column],
    text_columns: Collection[str],
    *,
    has_fixed_types: bool,
) -> Iterator[Record | None]:
    """For each member its record, or None. `rows` has a record for each row of the table."""
    if not (text := label_and_layout(file)[1]):
        return
    layout = Layout.of(text)
    names_read = {fold(n) for each in read for n in (each.name, each.name.partition(".")[0])}
    uneven = dict.fromkeys(layout.columns, False) if layout.uneven is None else layout.uneven
    if any(fold(n) in names_read or n in text_columns or uneven.get(n) for n in layout.columns):
        return
    for count, (_, part) in zip(layout.each_count(), read_back(file, text), strict=True):
        first, *_ = [*itertools.islice(rows, abs(count))] or [None]
        made = cells.loads(part or b"{}")
        if first and count != ONE_ROW:
            first.key = parent_of(str(first.key)) or first.key
        own = [made] if count == ONE_ROW else made
        is_sure = all(_is_whole(row, uneven) for row in own) and (
            has_fixed_types or all(_is_as_made([*row.values()]) for row in own)
        )
        yield first if is_sure else None


def _is_whole(row: dict[str, Any], uneven: Collection[str]) -> bool:
    nulls = {name for name, cell in row.items() if cell is None}
    may_be_gap = len(nulls) == len(row)
    return not may_be_gap and nulls.isdisjoint(uneven)


def _is_as_made(cell: Any) -> bool:
    if isinstance(cell, dict):
        return all(each is not None and _is_as_made(each) for each in cell.values())
    if isinstance(cell, list | tuple):
        return all(map(_is_as_made, cell))
    return not (type(cell) is float and cell.is_integer())
