"""What a user may say about any job, beside the options of its task."""

from pathlib import Path
from typing import Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_serializer,
    field_validator,
    model_validator,
)

from ..common.errors import InputError
from ..common.max_failed import as_limit
from ..storage.paths import absolute

MAX_OUTAGE_SECONDS = 3600


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    start: NonNegativeInt = 0
    """Take each input file from this record on, counting from 0."""
    end: NonNegativeInt | None = None
    """Take each input file up to this record, which is left out."""
    limit: PositiveInt | None = None
    """Try only this many records, and show full tracebacks."""
    query: str | None = None
    """A SELECT whose rows are the input, where --input is a database's URL."""
    overwrite: bool = False
    """Replace artifacts made with another model, options or code, and unknown files."""
    adopt: bool = False
    """Take over outputs that the ledger does not know, where they fit their records."""
    prune: bool = False
    """Erase the results of records that have left the input, also from the store."""
    append: bool = False
    """Keep the files and rows of records that have left the input in the output."""
    reuse: Path | None = None
    """Another output, whose results of the same code and options are taken over."""
    store: Path | None = None
    """The folder or bucket for the store of results. By default, .batchmill/ beside the output."""
    keep: bool = False
    """Keep the results of your own task although its code, files or options have changed."""
    allow_partial: bool = False
    """Write a line-for-line file even with gaps, and exit 1."""
    max_failed: str | None = None
    """Leave out up to this many failed records, such as 10 or 1%, and exit 0."""
    batch_size: PositiveInt | None = None
    """Records per batch; by default it adapts. 1 gives one Celery task per record."""
    timeout: PositiveFloat | None = None
    """Seconds after which a batch counts as hung, and is split."""
    concurrency: PositiveInt | None = None
    """Calls at once in each worker child. By default 1, 8 if async, and for generate it adapts."""
    rate: PositiveFloat | None = None
    """The most calls of a function in a second, over all workers."""
    max_outage: PositiveFloat | None = None
    """Seconds to wait for a service that is down, before the job halts. By default an hour."""
    input_price: NonNegativeFloat | None = None
    """What a million input tokens cost, so that usage is shown as cost too."""
    output_price: NonNegativeFloat | None = None
    """What a million output tokens cost."""
    max_total_tokens: PositiveInt | None = None
    """Halt once the job has used this many tokens, over all its runs and workers."""
    max_cost: PositiveFloat | None = None
    """Halt once the job has cost this much, over all its runs and workers. Needs the prices."""

    @field_validator("reuse", "store", mode="plain")
    @classmethod
    def _locate(cls, location: Any) -> Path | None:
        return None if location is None else absolute(location)

    @field_validator("max_failed", mode="before")
    @classmethod
    def _check_limit(cls, given: Any) -> str | None:
        return as_limit(given)

    @field_serializer("reuse", "store")
    def _as_text(self, location: Any) -> str | None:
        return location and str(location)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.end is not None and self.end <= self.start:
            raise InputError(f"--end {self.end} selects nothing. Give one above --start.")
        if self.overwrite and self.keep:
            raise InputError("--overwrite and --keep contradict each other. Give one of them.")
        if self.prune and self.append:
            raise InputError("--prune and --append contradict each other. Give one of them.")
        if (self.input_price is None) != (self.output_price is None):
            raise InputError("Give both --input-price and --output-price. One of them may be 0.")
        if self.max_cost and not any(self.prices or ()):
            raise InputError(
                "--max-cost needs --input-price and --output-price, per million tokens."
            )
        if self.prune and not self.selects_all:
            raise InputError(
                "--prune needs the whole input, to see what has left it. "
                "Leave out --start, --end and --limit."
            )
        return self

    @property
    def prices(self) -> list[float] | None:
        return None if self.input_price is None else [self.input_price, self.output_price or 0]

    @property
    def has_budget(self) -> bool:
        return bool(self.max_total_tokens or self.max_cost)

    @property
    def selects_all(self) -> bool:
        return (self.start, self.end, self.limit) == (0, None, None)

    def selects(self, position: int) -> bool:
        return self.start <= position and (self.end is None or position < self.end)
