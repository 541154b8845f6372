"""Processing a batch call by call, so that whatever one call raises, the others' answers stay."""

import asyncio
import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from ...common.errors import RetryLater
from ...tasks.contract.calls import Answers, CallingTask
from ..blame import ProcessBroken, charge, require_record_fault
from ..outcomes import Postponed, Unstarted
from .batch import Batch, ClaimedItem
from .bulk import LOOK_SECONDS, BulkRun
from .job_context import JobContext

# Answers are safe only once their batch commits, so a slow batch leaves its other records pending.
_LONGEST_SECONDS = 10
_threads = ThreadPoolExecutor(1 << 16, thread_name_prefix="call")  # Each job bounds its own.

Group = list[ClaimedItem]


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the life of the child, since clients keep connections that belong to it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True, name="async calls").start()
    return loop


class Calls:
    def __init__(
        self, job: JobContext, batch: Batch, task: CallingTask, renew: Callable[[Group], Group]
    ) -> None:
        """`renew` decodes records again, since a call that failed may have changed them."""
        self._job, self._batch, self._task, self._renew = job, batch, task, renew
        self._loop = _event_loop() if task.is_async else None
        self._looked = self._started = time.monotonic()
        self._is_over = False

    def start(self, items: Group) -> None:
        """Returns once the last call has begun. `batch.calls` are those still under way."""
        job, size = self._job, self._task.call_size
        size = (job.row.batch_size or size) if size else 1
        job.rate_limiter.end_pause()
        job.rate_limiter.heed_other_workers()
        for first in range(0, len(items), size):
            group = items[first : first + size]
            if job.concurrency == 1 or job.child.debug:
                self._call(group)
            else:
                job.call_slots.acquire()
                self._batch.calls.append(future := _threads.submit(self._call, group))
                future.add_done_callback(lambda _: job.call_slots.release())

    def call_in_bulk(self, run: BulkRun) -> None:
        data, parts = run.cells(), []
        call_each, rows = self._task.bulk_call(self._batch.model, data), iter(data)

        def as_item() -> ClaimedItem:
            self._batch.items.append(item := ClaimedItem(run.claimed(len(parts))))
            parts.append(None)
            return item

        while len(parts) < len(data) and not (self._is_late() or self._must_stop()):
            item = None
            try:
                if answer := call_each(rows, parts, time.monotonic() + LOOK_SECONDS):
                    item = as_item()
                    for outcome in self._task.outcomes_after(item.record, answer):
                        item.take(outcome, self._batch.staging)
            except Exception as error:
                self._blame([item or as_item()], error)
        while len(parts) < len(data):
            as_item().outcome = Unstarted()
        run.keep_only(parts)
        self._batch.held_bytes += sum(map(len, run.parts))

    def _is_late(self) -> bool:
        return time.monotonic() - self._started > _LONGEST_SECONDS

    def _must_stop(self) -> bool:
        job, now = self._job, time.monotonic()
        if now - self._looked > LOOK_SECONDS:
            self._looked = now
            job.rate_limiter.heed_other_workers()
            self._is_over |= job.child.heartbeat.must_stop()
        return self._is_over or job.rate_limiter.is_paused()

    def _call(self, group: Group, *, is_retry: bool = False) -> None:
        rate_limiter = self._job.rate_limiter
        is_late = not is_retry and self._is_late()
        if (
            is_late
            or self._must_stop()
            or (rate_limiter.is_limited and not rate_limiter.await_turn(self._must_stop))
        ):
            for item in group:
                item.outcome = Unstarted()
            return
        try:
            answers = self._answers(group)
        except Exception as error:
            halves = self._blame(group, error)
        else:
            for item, outcomes in zip(group, answers, strict=True):
                for outcome in outcomes:
                    item.take(outcome, self._batch.staging)
            return
        # Out here, the traceback no longer holds on to the memory.
        for half in filter(None, map(self._renew, halves)):
            self._call(half, is_retry=True)

    def _answers(self, group: Group) -> Answers:
        records, timeout = [item.record for item in group], self._job.row.timeout
        call: Any = self._task.call
        if self._loop:
            awaited = _within(call(self._batch.model, records), timeout)
            future = asyncio.run_coroutine_threadsafe(awaited, self._loop)
            if wait([future], timeout).done:
                return future.result()
            # A call that blocks the loop cannot be cancelled, so only the child's end stops it.
            with self._job.child.heartbeat.within(timeout):
                return future.result()
        if timeout is None:
            return call(self._batch.model, records)
        with self._job.child.heartbeat.within(timeout):
            return call(self._batch.model, records)

    def _blame(self, group: Group, error: Exception) -> list[Group]:
        """Gives the halves that are to be tried apart."""
        try:
            require_record_fault(error)
        except ProcessBroken:
            raise
        except RetryLater as later:
            self._job.rate_limiter.pause(later)
            for item in group:
                item.outcome = Postponed()
        except Exception as fault:
            self._batch.fault, self._is_over = fault, True
            for item in group:
                item.outcome = Unstarted()
        else:
            if len(group) > 1:
                return [group[: len(group) // 2], group[len(group) // 2 :]]
            group[0].outcome = charge(error, debug=self._job.child.debug)
        return []


async def _within(call: Any, timeout: float | None) -> Answers:
    limit = asyncio.timeout(timeout)
    try:
        async with limit:
            return await call
    except TimeoutError as error:
        if not limit.expired():
            raise
        raise TimeoutError(f"it timed out after {timeout:g} s (--timeout)") from error
    except (SystemExit, asyncio.CancelledError) as error:  # Either would end the loop or the turn.
        raise RuntimeError(f"it raised {error!r}") from error
