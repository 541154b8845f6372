"""From what a function returns or yields, to rows."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from ...storage import cells
from ...storage.inputs.in_memory import is_in_memory
from .. import JobError
from ..contract.task import Cells

_IMMUTABLE = {str, int, float, bool, bytes, type(None)}


def row_of(returned: Any) -> Cells | None:
    return dict(returned) if isinstance(returned, Mapping) else cells.fields_of(returned)


def as_it_is_now(value: Any) -> Any:
    """A copy, since a generator may go on to change what it has yielded."""
    if type(value) in _IMMUTABLE:
        return value
    if (row := row_of(value)) is not None:
        return {name: as_it_is_now(cell) for name, cell in row.items()}
    if isinstance(value, list | tuple):
        copies = map(as_it_is_now, value)
        return cells.Map(copies) if type(value) is cells.Map else list(copies)
    if hasattr(value, "detach"):
        return value.detach().clone()
    return value.copy() if hasattr(value, "copy") else value


def drained(rows: Iterator[Any]) -> tuple[list[Any], Any]:
    """What a generator yields, and what it then returns."""
    made = []
    try:
        while True:
            made.append(as_it_is_now(next(rows)))
    except StopIteration as end:
        return made, end.value


def one_for_each(returned: Any, given: list[list[Any]], task_name: str) -> Any:
    """The results of a function that was `given` some columns, in the order of their rows."""
    count = len(given[0])
    _require_in_order(returned, given, task_name)
    if is_in_memory(returned) and hasattr(returned, "columns"):
        returned = _rows_of(returned)
    columns = returned if isinstance(returned, Mapping) else {"": returned}
    for name, column in columns.items():
        is_sized = hasattr(column, "__len__") and not isinstance(column, str | bytes | Mapping)
        if not is_sized or len(column) != count:
            what = f"{len(column)} values" if is_sized else f"a {type(column).__name__}"
            raise JobError(
                f"{task_name} gave {what}{name and f' as {name!r}'} for {count} rows. "
                "Return a list with one dict for each row, or a dict of such lists."
            )
        _require_in_order(column, given, task_name)
    if not isinstance(returned, Mapping):
        return returned
    by_row = zip(*returned.values(), strict=True) if returned else [()] * count
    return [dict(zip(returned, row, strict=True)) for row in by_row]


def _require_in_order(result: Any, given: list[list[Any]], task_name: str) -> None:
    """A shuffled index may name the input's rows, or by chance those of a table of labels."""
    if not hasattr(result, "sort_index"):
        return
    index, count = result.index.tolist(), len(given[0])
    plain = (column for column in given if _IMMUTABLE.issuperset(map(type, column)))
    orders = [list(range(count)), list(range(1, count + 1)), *plain]
    if index not in orders and Counter(index) in map(Counter, orders):
        raise JobError(
            f"{task_name} gave a {type(result).__name__} whose index is not in the order of the "
            "rows, as after sorting or grouping. Restore that order with .sort_index() or "
            ".reindex(), or end with .reset_index(drop=True) to match the rows by position."
        )


def _rows_of(table: Any) -> list[Cells]:
    """Of a DataFrame or an Arrow table."""
    import pyarrow

    from ...storage.inputs.arrow_cells import python_cells

    if hasattr(table, "reset_index"):  # Its index would be one more column.
        table = table.reset_index(drop=True)
    table = pyarrow.table(table)
    by_row = zip(*map(python_cells, table.columns), strict=True)
    return [dict(zip(table.column_names, row, strict=True)) for row in by_row]
