"""Where a job's decode and encode hooks run: in the child's helpers, or on its own threads."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from ...scheduler.status.model_use import Stage
from .helpers import HelperJob, Helpers
from .hooks import HookReply, Hooks, StoredRecord

Entry = TypeVar("Entry")

# A chunk costs the child a fifth of a millisecond, so it should hold much more work than that.
_LEAST_CHUNK_SECONDS = 0.05
# Parts come back to the child. Where they are made this fast, that costs more than making them.
_COPYING_BYTES_PER_SECOND = 100e6


class HookRunner:
    def __init__(
        self,
        hooks: Hooks,
        helpers: Helpers,
        describe_job: Callable[[], HelperJob],
        guard: Callable[[Stage], AbstractContextManager[object]],
    ) -> None:
        """The hooks run within `guard` when they run in the child."""
        self._hooks, self._helpers = hooks, helpers
        self._describe_job, self._guard = describe_job, guard
        self._job: HelperJob | None = None
        self._seconds_each: dict[Stage, float] = {}
        self._wanted = 0
        self.only_copies = False
        """Whether encoding does little but copy its values into parts."""
        self._warm_up: tuple[Any, ...] | None = None

    @property
    def helpers(self) -> int:
        return min(self._wanted, self._helpers.ready) if self._warm_up else self._wanted

    def use_helpers(self, count: int, sample: list[StoredRecord] | None = None) -> bool:
        """True if they are more now. With a `sample` to warm up on, the job does not await them."""
        if are_more := count > self._wanted:
            self._job = self._job or self._describe_job()
            self._warm_up = None if sample is None else (Stage.DECODE.value, sample, 0)
            self._wanted = count
            self._helpers.grow_to(count, self._job, self._warm_up)
        return are_more

    def split(self, stage: Stage, entries: list[Entry]) -> list[list[Entry]]:
        """At most one chunk for each helper."""
        seconds = len(entries) * self._seconds_each.get(stage, math.inf)
        count = int(max(1, min(self.helpers, len(entries), seconds / _LEAST_CHUNK_SECONDS)))
        # Heavy records come first, so each chunk takes from all over the batch.
        return [entries[first::count] for first in range(count)]

    def run(
        self, stage: Stage, chunks: Sequence[Sequence[Any]], *arguments: Any
    ) -> list[HookReply]:
        if self._job and self.helpers and not (stage == Stage.ENCODE and self.only_copies):
            replies = self._helpers.map(self._job, stage.value, chunks, *arguments)
        else:
            with self._guard(stage):
                replies = [getattr(self._hooks, stage)(chunk, *arguments) for chunk in chunks]
        seconds = sum(reply.seconds + reply.write_seconds for reply in replies)
        self._seconds_each[stage] = seconds / sum(len(reply.answers) for reply in replies)
        if stage == Stage.ENCODE and not self.only_copies:
            parts = (getattr(answer, "part", None) for reply in replies for answer in reply.answers)
            self.only_copies = (
                sum(map(len, filter(None, parts))) > _COPYING_BYTES_PER_SECOND * seconds
            )
        return replies

    def call_helper(self, *request: Any) -> Any:
        assert self._job
        return self._helpers.call(self._job, *request)
