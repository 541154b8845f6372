"""join: the branches of a chain, put together by id."""

from collections.abc import Sequence
from typing import ClassVar

from ...storage.inputs.table import Table
from .. import InputError, Record
from ..contract.calls import Answers, CallingTask
from .base import ChoosesFormat
from .parameters import Parameter

ALL_COLUMNS = "*"
"""A step's table gives a whole row under this name."""
_ROW = Parameter(ALL_COLUMNS)


class Join(CallingTask, ChoosesFormat):
    """Put the steps of a chain together by id, with all their columns."""

    queue = "cpu"
    keeps_rows = True
    call_size: ClassVar[int | None] = 1024

    def parameters(self, table: Table) -> Sequence[Parameter]:
        """One table reads the rows as it is written, so its records need not hold them."""
        return [] if self.form == "table" else [_ROW]

    def parameter_count(self) -> int:
        return int(self.form != "table")

    def open_input(self) -> Table:
        table = self.opener().open(self.input[0])
        if table.format != "step":
            raise InputError(
                "join takes the steps of a chain. In a Python file, write "
                "joined = Join(input=[one, other], output=...), and run file.py:joined."
            )
        return table

    def made_columns(self) -> Sequence[str] | None:
        return []

    def call(self, model: None, records: list[Record], /) -> Answers:
        rows = (_ROW.argument(r.data[0], r.files, []) if r.data else {} for r in records)
        without_ids = ({name: row[name] for name in row if name != "id"} for row in rows)
        return list(map(self.outcomes, records, without_ids))
