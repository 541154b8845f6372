"""dedupe: the rows that resemble no row before them.

Its scan compares the signatures of all rows, and gives each record the verdict as its first cell.
So a verdict that changes is a record that has changed, and the rest is as for any function.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from ...common.errors import require_extra
from ...storage.digests import digest_value
from ...storage.inputs.table import Table
from .. import Input, InputError, Outcome, Record
from ..reading import ReadsImages
from ..rows.base import ChoosesFormat
from ..rows.numbers import DecimalMark
from ..rows.parameters import Parameter
from .methods import METHODS, MethodName
from .signatures import Signatures

VERDICT = "(duplicate)"
"""A step's table has this column: null for a survivor, and else why the row is dropped."""
_VERDICT = re.compile(r'a duplicate of "(.*)"( in --against)?', re.DOTALL)
_READING = ("id_column", "encoding", "columns", "quotes")


def verdict_for(twin: str, *, is_against: bool) -> str:
    return f'a duplicate of "{twin}"' + (" in --against" if is_against else "")


def twin_in(verdict: str) -> tuple[str, bool] | None:
    """The arguments of `verdict_for`."""
    return (found[1], bool(found[2])) if (found := _VERDICT.fullmatch(verdict)) else None


class Dedupe(ChoosesFormat, ReadsImages):
    """Drop the rows that equal or resemble another."""

    queue = "cpu"
    batch_size = 16_384

    column: str | None = None
    """The column to compare. By default text, image or embedding, as the method needs."""
    method: MethodName = "exact"
    """Equal cells or files; texts by minhash; images by a perceptual hash; vectors by cosine."""
    threshold: Annotated[float | None, Field(gt=0, le=1)] = None
    """The least likeness of a duplicate. By default minhash 0.7, image 0.88 and cosine 0.95."""
    prefer: str = "first"
    """Which of the rows that are alike survives: first, max:COLUMN or min:COLUMN."""
    decimal_mark: DecimalMark | None = None
    """How to read 1,200 and 1.200 in that column. By default, a doubtful number is refused."""
    against: Path | None = None
    """Another input, such as a test set. Rows that resemble one of its rows are dropped too."""
    against_column: Annotated[str | None, Input] = None
    """The column to compare there, if it has another name."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not re.fullmatch("first|(max|min):.+", self.prefer):
            raise InputError(f"--prefer {self.prefer} is none of first, max:COLUMN and min:COLUMN.")
        if self.method == "exact" and self.threshold not in (None, 1):
            raise InputError("--threshold needs a --method: minhash, image or cosine.")
        if self.form == "files":
            raise InputError("dedupe writes a table or shards, and no file for each row.")
        return self

    @property
    def least_likeness(self) -> float:
        return self.threshold or METHODS[self.method].threshold

    @property
    def ranked_by(self) -> str:
        return self.prefer.partition(":")[2]

    def signature_steps(self, folder: Path, origin: Any, *, is_first: bool) -> list[Signatures]:
        """That of its rows, which begin at `origin`, and any of `against`."""
        require_extra("dedupe", *METHODS[self.method].modules, needed_for=f"--method {self.method}")
        # Signatures from two versions of a library must not meet.
        probe = METHODS["minhash"].sign("a b c d").hex() if self.method == "minhash" else None
        shared = {name: getattr(self, name) for name in ("method", *ReadsImages.model_fields)}
        own = {name: getattr(self, name) for name in _READING if is_first}
        sides = [(self.input, self.column, own, origin)]
        if self.against:
            sides.append(((self.against,), self.against_column or self.column, {}, None))
        return [
            Signatures(
                input=input_,
                output=folder / f"{digest_value([shared, column, origin, probe])}.json",
                column=column,
                **shared,
                **reading,
            )
            for input_, column, reading, origin in sides
        ]

    def open_input(self) -> Table:
        return self.opener().open(self.input[0])

    def arguments(self) -> Sequence[Parameter]:
        return [Parameter(name) for name in (VERDICT, self.ranked_by) if name]

    def parameters(self, table: Table) -> Sequence[Parameter]:
        return self.arguments()

    def parameter_count(self) -> int:
        return len(self.arguments())

    def column_for(self, parameter: Parameter) -> str | None:
        return parameter.name

    def flag_for(self, parameter: Parameter) -> str:
        return "--prefer"

    def media_read(self) -> Sequence[str]:
        return [self.column] if self.column and self.method == "image" else []

    def made_columns(self) -> Sequence[str]:
        return []

    def load_key(self) -> Any:
        return None

    def process(self, model: None, batch: list[Record], /) -> Iterator[Outcome]:
        for record in batch:
            is_duplicate = record.data[0] is not None
            yield from (
                self.dropped(record, "duplicates") if is_duplicate else self.outcomes(record, {})
            )

    def holds_array(self, part: bytes, /) -> bool:
        """Its results are copies of the input's cells, so large ones need no second copy."""
        return True
