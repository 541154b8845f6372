"""split-text: a row for each piece of a text."""

import bisect
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from ...storage.inputs.table import Table
from .. import Input, InputError, ModelFiles, Outcome, Record, Rejection, Revision
from ..rows.base import RowTask
from ..rows.parameters import Parameter
from .cutting import Cutter

_TEXT = Parameter("text", str)


class SplitText(RowTask):
    """Cut each text into pieces, at headings, paragraphs and sentences."""

    queue = "cpu"
    batch_size = 2048
    default_suffix = ""
    splits_rows = True
    whole_numbers = ("offset", "page")

    text_column: Annotated[str | None, Input] = None
    """The column to cut. By default "text"."""
    size: PositiveInt = 1000
    """The most characters in a piece, or with a tokenizer the most tokens."""
    overlap: NonNegativeInt = 0
    """How much of that may repeat the end of the piece before."""
    tokenizer: Annotated[str | None, ModelFiles(weights=False)] = None
    """A hub name or a folder, such as the model that will read the pieces."""
    revision: Revision = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.overlap >= self.size:
            raise InputError(f"--overlap {self.overlap} must be less than --size {self.size}.")
        return self

    def parameters(self, table: Table) -> Sequence[Parameter]:
        return [_TEXT]

    def parameter_count(self) -> int:
        return 1

    def made_columns(self) -> Sequence[str]:
        return [self.text_column or "text", "offset", "page"]

    def open_input(self) -> Table:
        return self.opener().open_all(self.input)

    def load_key(self) -> Any:
        return self.tokenizer

    def load(self) -> Callable[[str], int]:
        """What measures a text. Its special tokens count, so that a piece fits the model whole."""
        if not self.tokenizer:
            return len
        from ..models.loading import load_tokenizer

        tokenizer = load_tokenizer(Path(self.tokenizer))
        return lambda text: len(tokenizer(text, verbose=False)["input_ids"])

    def process(self, model: Callable[[str], int], batch: list[Record], /) -> Iterator[Outcome]:
        for record in batch:
            try:
                text = _TEXT.argument(record.data[0], record.files, []) or ""
            except InputError as error:
                yield Rejection(record, str(error))
                continue
            pieces = list(self._pieces(text, model))
            yield from self.outcomes(record, pieces) if pieces else self.dropped(record, "no text")

    def _pieces(self, text: str, measure: Callable[[str], int]) -> Iterator[dict[str, Any]]:
        page_ends = [found.start() for found in re.finditer("\f", text)]
        for start, end in Cutter(text, self.size, self.overlap, measure).spans():
            page = bisect.bisect(page_ends, start) + 1 if page_ends else None
            yield dict(zip(self.made_columns(), (text[start:end], start, page), strict=True))
