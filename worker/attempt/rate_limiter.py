"""When a job may make its next call: not beyond its rate, and not while a service wants a pause."""

import threading
import time
from collections.abc import Callable

from ...common.errors import RetryLater
from ...db import Ledger, jobs

_FIRST_PAUSE, _LONGEST_PAUSE = 1, 60
# A child books this much of the job's time at once, so that a high rate costs few transactions.
_BOOKED_SECONDS = 0.05
_NAP_SECONDS = 0.2


class RateLimiter:
    def __init__(self, ledger: Ledger, job_id: int, rate: float | None) -> None:
        self._ledger, self._job_id, self._rate = ledger, job_id, rate
        self._lock = threading.Lock()
        self._booked, self._next = 0, 0.0
        self._paused_until, self._pause = 0.0, _FIRST_PAUSE
        self.is_limited = bool(rate)

    def is_paused(self) -> bool:
        return time.monotonic() < self._paused_until

    def pause(self, later: RetryLater) -> None:
        """Pause the job on all its workers. Calls that were refused together count as one."""
        seconds, now = later.seconds, time.monotonic()
        if seconds is None:
            if self.is_paused():
                return
            is_soon_again = now - self._paused_until < self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE) if is_soon_again else _FIRST_PAUSE
            seconds = self._pause
        self._paused_until = max(self._paused_until, now + seconds)
        self._ledger.write(jobs.defer, self._job_id, seconds, later.reason)

    def heed_other_workers(self) -> None:
        if seconds := self._ledger.read(jobs.seconds_deferred, self._job_id):
            self._paused_until = time.monotonic() + seconds

    def end_pause(self) -> None:
        self._paused_until = min(self._paused_until, time.monotonic())

    def await_turn(self, must_stop: Callable[[], bool]) -> bool:
        """False if the call is not to be made after all."""
        assert self._rate
        with self._lock:
            if not self._booked or time.monotonic() > self._next + _BOOKED_SECONDS:
                self._booked = max(1, int(self._rate * _BOOKED_SECONDS))
                wait = self._ledger.write(jobs.book_calls, self._job_id, self._booked / self._rate)
                self._next = time.monotonic() + wait
            while (left := self._next - time.monotonic()) > 0:
                if must_stop():
                    return False
                time.sleep(min(left, _NAP_SECONDS))
            self._booked, self._next = self._booked - 1, self._next + 1 / self._rate
        return not self.is_paused()
