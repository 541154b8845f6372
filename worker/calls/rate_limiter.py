"""Keeping the calls of all a job's workers within its rate."""

import threading
import time
from collections.abc import Callable

from ...db import Ledger, jobs

# A child books this much of the job's time at once, so that a high rate costs few transactions.
_BOOKED_SECONDS = 0.05
_NAP_SECONDS = 0.2


class RateLimiter:
    def __init__(self, ledger: Ledger, job_id: int, rate: float | None) -> None:
        self._ledger, self._job_id, self._rate = ledger, job_id, rate
        self._lock = threading.Lock()
        self._booked, self._next = 0, 0.0
        self.is_limited = bool(rate)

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
        return not must_stop()
