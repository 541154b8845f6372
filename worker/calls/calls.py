"""Processing a batch call by call, so that whatever one call raises, the others' answers stay."""

import asyncio
import contextlib
import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from ...common.errors import HaltIfCommon
from ...tasks.contract.calls import Answers, CallingTask
from ..attempt.batch import Batch, ClaimedItem
from ..attempt.job_context import JobContext
from ..blame import ProcessBroken, charge, is_out_of_memory, require_record_fault
from ..outcomes import Done, Refused, Unstarted
from ..refusals import refusal_in
from .bulk import LOOK_SECONDS, BulkRun

# A slow batch leaves its other records to other workers, and lets its turn end.
_LONGEST_SECONDS = 10
# Answers in bulk are safe only once their whole batch commits.
_LONGEST_SECONDS_IN_BULK = 2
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
        job, first = self._job, 0
        job.service.holds_back(self._batch, looks_now=True)
        while group := items[first : (first := first + job.call_size)]:
            if job.concurrency == 1 or job.child.debug:
                self._settle(group)
            else:
                job.call_slots.acquire()
                self._batch.calls.append(future := _threads.submit(self._settle, group))
                future.add_done_callback(lambda _: job.call_slots.release())

    def call_in_bulk(self, run: BulkRun) -> None:
        data, parts, service = run.cells(), [], self._job.service
        call_each, rows = self._task.bulk_call(self._batch.model, data), iter(data)

        def as_item() -> ClaimedItem:
            self._batch.items.append(item := ClaimedItem(run.claimed(len(parts))))
            parts.append(None)
            return item

        while len(parts) < len(data):
            if self._is_late(_LONGEST_SECONDS_IN_BULK) or self._must_stop():
                break
            item, began, count = None, time.time(), len(parts)
            # Once a service has refused a row, each call is timed by itself.
            until = 0 if service.has_refusals else time.monotonic() + LOOK_SECONDS
            try:
                if answer := call_each(rows, parts, until):
                    item = as_item()
                    for outcome in self._task.outcomes_after(item.record, answer):
                        item.take(outcome, self._batch.staging)
            except Exception as error:
                self._job.common_failures.note_good(len(parts) - count)
                if not item and len(parts) > count:
                    service.answered(self._batch, None, began, time.time() - began)
                self._blame([item or as_item()], error, began)
            else:
                self._job.common_failures.note_good(len(parts) - count)
                service.answered(self._batch, None, began, time.time() - began)
        while len(parts) < len(data):
            as_item().outcome = Unstarted()
        run.keep_only(parts)
        self._batch.held_bytes += sum(map(len, run.parts))

    def _is_late(self, longest: float) -> bool:
        return time.monotonic() - self._started > longest

    def _must_stop(self) -> bool:
        job, now = self._job, time.monotonic()
        if now - self._looked > LOOK_SECONDS:
            self._looked = now
            self._is_over |= job.child.heartbeat.must_stop()
        return bool(self._is_over or self._batch.fault) or job.service.holds_back(self._batch)

    def _settle(self, group: Group) -> None:
        if self._is_late(_LONGEST_SECONDS):
            _leave_unstarted(group)
        else:
            self._call(group)
        self._batch.ended += group

    def _call(self, group: Group) -> None:
        job = self._job
        if self._must_stop() or (
            job.rate_limiter.is_limited and not job.rate_limiter.await_turn(self._must_stop)
        ):
            return _leave_unstarted(group)
        began = time.time()
        try:
            with self._within_budget() as may_call:
                if not may_call:
                    return _leave_unstarted(group)
                answers = self._answers(group)
        except Exception as error:
            out_of_memory, halves = is_out_of_memory(error), self._blame(group, error, began)
        else:
            job.service.answered(self._batch, group[0].row, began, time.time() - began)
            job.common_failures.note_good(len(group))
            for item, outcomes in zip(group, answers, strict=True):
                for outcome in outcomes:
                    item.take(outcome, self._batch.staging)
            return None
        # Out here, the traceback no longer holds on to the memory.
        if out_of_memory and job.drop_other_models():
            for item in group:
                item.outcome = Done()
            halves, out_of_memory = [group], False
        for half in filter(None, map(self._renew, halves)):
            self._call(half)
        # If both halves fit, the size was to blame, and not one record.
        if out_of_memory and halves and all(item.is_done for item in group):
            job.call_size = min(job.call_size, len(halves[0]))
        return None

    def _within_budget(self) -> contextlib.AbstractContextManager[bool]:
        if self._task.opens_paid_calls:
            return contextlib.nullcontext(True)
        return self._job.meter.around_function(self._must_stop)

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

    def _blame(self, group: Group, error: Exception, began: float) -> list[Group]:
        """Gives the halves that are to be tried apart."""
        job, batch, seconds = self._job, self._batch, time.time() - began
        try:
            require_record_fault(error)
        except ProcessBroken:
            raise
        except Exception as fault:
            batch.fault = fault
            _leave_unstarted(group)
            return []
        if len(group) > 1 and not refusal_in(error):
            return [group[: len(group) // 2], group[len(group) // 2 :]]
        outcome = charge(error, debug=job.child.debug)
        if isinstance(outcome, Refused):
            job.service.refused(batch, group, outcome, seconds)
            return []
        for item in group:
            item.outcome = outcome
        if isinstance(error, HaltIfCommon):
            batch.fault = batch.fault or job.common_failures.halt_for(error)
        if batch.claim.is_probe:  # The service is back, if only to say that the row is bad.
            job.service.answered(batch, None, began, seconds)
        return []


def _leave_unstarted(group: Group) -> None:
    for item in group:
        item.outcome = Unstarted()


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
