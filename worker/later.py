"""Telling that a service has said "later", and for how long."""

import contextlib
import email.utils
import time
from typing import Any

from ..common.errors import JobError, RetryLater, describe

_STATUSES = (429, 503)
_LONGEST_SECONDS = 24 * 3600
_MOST_CAUSES = 5


def as_retry_later(error: BaseException | None) -> RetryLater | None:
    """Recognise "later" in errors of httpx, requests, aiohttp, urllib and clients built on them."""
    for _ in range(_MOST_CAUSES):
        if error is None or isinstance(error, RetryLater):
            return error
        if isinstance(error, BaseExceptionGroup):  # Of a TaskGroup.
            return next(filter(None, map(as_retry_later, error.exceptions)), None)
        response: Any = getattr(error, "response", None)
        response = error if response is None else response  # A failed Response is false.
        status = getattr(response, "status_code", None) or getattr(response, "status", None)
        if type(status) is not str and status in _STATUSES and hasattr(response, "headers"):
            if getattr(error, "code", None) == "insufficient_quota":  # No wait would end it.
                raise JobError(f"The service's quota is spent: {describe(error)[:300]}") from error
            return RetryLater(_seconds_in(response.headers or {}), f"HTTP {status}")
        error = error.__cause__
    return None


def _seconds_in(headers: Any) -> float | None:
    asked = headers.get("Retry-After") or ""
    readers = (
        lambda: float(headers.get("retry-after-ms") or "") / 1000,
        lambda: float(asked),
        lambda: email.utils.parsedate_to_datetime(asked).timestamp() - time.time(),
    )
    for read in readers:
        with contextlib.suppress(ValueError):
            if (seconds := read()) > 0:
                return min(seconds, _LONGEST_SECONDS)
    return None
