"""The columns of a step's input that a SQL table, or the shards of dedupe, keep by default."""

from ...common.errors import InputError
from ...storage.inputs.columns import fold
from ...tasks.contract.calls import CallingTask
from ...tasks.rows.join import Join
from ...tasks.rows.pieces import SOURCE_ID
from .steps import Step


def columns_to_keep(step: Step, *, with_media: bool) -> tuple[str, ...]:
    task = step.task
    if isinstance(task, Join):
        return ()
    if step.first.before:
        raise _unknown(step, step.first)
    names = _of_input(step.first)
    if with_media:
        names += [*step.table.media_columns("image"), *step.table.media_columns("audio")]
    id_column = getattr(step.first.task, "id_column", None) or "id"
    if fold(id_column) != "id" and "id" in map(fold, names):
        raise InputError(
            f'The input has a column "id", and the table needs that name for its "{id_column}". '
            "Rename it, or name the other columns with --keep-columns."
        )
    for earlier in step.earlier:
        if (made := earlier.task.made_columns()) is None:
            raise _unknown(step, earlier)
        names += made
    may_split = (not (each.task.keeps_rows or each.compares) for each in step.earlier)
    if getattr(task, "splits_rows", False) or any(may_split):
        names.append(SOURCE_ID)
    # A function may leave a cell as it is in some rows.
    replaced = () if isinstance(task, CallingTask) else task.made_columns() or ()
    return tuple(
        name for name in dict.fromkeys(names) if fold(name) != "id" and name not in replaced
    )


def _of_input(first: Step) -> list[str]:
    names: list[str] = []
    for source in first.sources.values():
        for table in source.table.parts if source.table else ():
            rows = table.rows(source.columns)
            if table.format in ("json", "tar"):  # Any row may have a column of its own.
                names += dict.fromkeys(name for row in rows for name in row.header)
            elif table.format == "files":  # Its header also names the files themselves.
                names += next((row.header for row in rows), ())
            else:
                names += table.header(source.columns)
    return names


def _unknown(step: Step, maker: Step) -> InputError:
    return InputError(
        f"The columns of {maker.task.name} cannot be told before it runs. Name those for the "
        f"output in the keep_columns of {step.task.name}."
    )
