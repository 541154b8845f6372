"""Tasks that make one call for each record, or for each small group of records."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, ClassVar

from .outcomes import Outcome
from .records import Record
from .task import Task

Answers = Sequence[Sequence[Outcome]]
"""The outcomes of each record of a call."""


class CallingTask(Task):
    """A task that defines `call` in place of `process`.

    If one call fails, the other calls of its batch keep their answers.
    """

    batch_size = 32_768
    call_size: ClassVar[int | None] = None
    """The most records in a call. None means one record a call, whatever --batch-size says."""
    is_async: ClassVar[bool] = False
    default_concurrency: ClassVar[int] = 1
    default_rate: ClassVar[float | None] = None

    def call(self, model: Any, records: list[Record], /) -> Answers | Awaitable[Answers]:
        raise NotImplementedError

    def bulk_call(self, model: Any, data: list[Any], /) -> Callable[[Any], Any]:
        """A quicker `call` for each of these records, which gets only the record's data.

        It gives the record's part, or else what `outcomes_after` takes. Only a task that
        `calls_in_bulk` has one.
        """
        raise NotImplementedError

    def calls_in_bulk(self) -> bool:
        return False

    def outcomes_after(self, record: Record, answer: Any, /) -> Sequence[Outcome]:
        raise NotImplementedError
