"""Tasks that make one call for each record, or for each small group of records."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, ClassVar

from .outcomes import Outcome
from .records import Record
from .task import Task

Answers = Sequence[Sequence[Outcome]]
"""The outcomes of each record of a call."""
BulkCall = Callable[[Iterator[Any], list[Any], float], Any]
"""Takes records' data, and appends their parts to a list, until a time by `time.monotonic`.

If a record gives anything but a part, it returns at once what `outcomes_after` takes.
"""


class CallingTask(Task):
    """A task that defines `call` in place of `process`.

    If one call fails, the other calls of its batch keep their answers.
    """

    batch_size = 131_072
    call_size: ClassVar[int | None] = None
    """The most records in a call. None means one record a call, whatever --batch-size says."""
    is_async: ClassVar[bool] = False
    default_concurrency: ClassVar[int | None] = 1
    """With None, it is tuned to the rate of the answers, and to refusals."""
    opens_paid_calls: ClassVar[bool] = False
    """Whether it reserves its own tokens with the `Meter`."""
    default_rate: ClassVar[float | None] = None

    def call(self, model: Any, records: list[Record], /) -> Answers | Awaitable[Answers]:
        raise NotImplementedError

    def bulk_call(self, model: Any, data: list[Any], /) -> BulkCall:
        """A quicker `call` for these records. Only a task that `calls_in_bulk` has one."""
        raise NotImplementedError

    def calls_in_bulk(self) -> bool:
        return False

    def outcomes_after(self, record: Record, answer: Any, /) -> Sequence[Outcome]:
        raise NotImplementedError
