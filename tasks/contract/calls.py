"""Tasks that make one call for each record, or for each small group of records."""

from collections.abc import Awaitable, Sequence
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

    batch_size = 8192
    call_size: ClassVar[int | None] = None
    """The most records in a call. None means one record a call, whatever --batch-size says."""
    is_async: ClassVar[bool] = False
    default_concurrency: ClassVar[int] = 1
    default_rate: ClassVar[float | None] = None

    def call(self, model: Any, records: list[Record], /) -> Answers | Awaitable[Answers]:
        raise NotImplementedError
