"""Telling from an error that a service has not answered, whichever client has raised it."""

import contextlib
import datetime
import email.utils
import errno
import ssl
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..common.errors import InputError, JobError, RetryLater, describe

_TOO_MANY_REQUESTS, _UNAVAILABLE, _OVERLOADED = 429, 503, 529
_NOT_NOW = (408, _TOO_MANY_REQUESTS, *range(500, 600))
_DENIED = (401, 402, 403)
_SPENT_CREDIT = ("insufficient_quota", "credit balance is too low to access")
# By name, so that no client has to be imported. A subclass counts too.
_NO_CONNECTION = {
    *("ConnectionError", "TimeoutError", "gaierror", "IncompleteRead", "SSLEOFError"),
    "APIConnectionError",  # openai and anthropic
    *("TimeoutException", "NetworkError", "RemoteProtocolError", "ProxyError"),  # httpx
    *("Timeout", "ChunkedEncodingError", "MaxRetryError", "ProtocolError"),  # requests and urllib3
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
    *("HTTPClientError", "IncompleteReadError"),  # botocore
}
_NO_ROUTE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH)
_LONGEST_SECONDS = 24 * 3600


class Refusal(NamedTuple):
    reason: str
    """In a few words, for the progress line."""
    status: int | None = None
    seconds: float | None = None
    """How long the service has asked its caller to wait."""
    is_declared: bool = False
    """The task has raised RetryLater, and so vouches that no row is at fault."""

    @property
    def is_denial(self) -> bool:
        """Waiting would not help."""
        return self.status in _DENIED

    @property
    def may_be_crowding(self) -> bool:
        return self.status in (_TOO_MANY_REQUESTS, _UNAVAILABLE, _OVERLOADED)

    @property
    def asks_for_a_pause(self) -> bool:
        return self.status == _TOO_MANY_REQUESTS or self.seconds is not None


class _Response(NamedTuple):
    status: int
    headers: Mapping[str, str]
    text: str


def refusal_in(error: BaseException) -> Refusal | None:
    """The outermost error that tells anything decides. Raises JobError for spent credit."""
    causes = list(_causes(error))
    for cause in causes:
        if isinstance(cause, RetryLater):
            return Refusal(cause.reason, seconds=cause.seconds, is_declared=True)
        if isinstance(cause, InputError):  # The task has blamed the row.
            return None
        if response := _response_in(cause):
            if any(words in response.text for words in _SPENT_CREDIT):
                message = f"The service's quota is spent: {describe(cause)[:300]}"
                raise JobError(message) from error
            if response.status not in (*_NOT_NOW, *_DENIED):
                return None
            return Refusal(f"HTTP {response.status}", response.status, _seconds(response.headers))
        if _is_lost_connection(cause):
            is_distrusted = any(isinstance(each, ssl.SSLCertVerificationError) for each in causes)
            return None if is_distrusted else Refusal(describe(cause)[:120])
    return None


def is_remote(error: BaseException) -> bool:
    """Whether a server has worded the error, which then says nothing of this process."""
    return any(map(_response_in, _causes(error)))


def _causes(error: BaseException) -> Iterator[BaseException]:
    """The error, and all that it wraps, outermost first."""
    found = [error]
    for each in found:
        yield each
        wrapped = [*getattr(each, "exceptions", ()), each.__cause__, *each.args, each.__context__]
        for inner in wrapped:
            if isinstance(inner, BaseException) and not any(inner is seen for seen in found):
                found.append(inner)


def _is_lost_connection(error: BaseException) -> bool:
    if type(error) is BrokenPipeError:  # Unless a client wraps it, the pipe is a subprocess's.
        return False
    is_named = any(kind.__name__ in _NO_CONNECTION for kind in type(error).__mro__)
    return is_named or (isinstance(error, OSError) and error.errno in _NO_ROUTE)


def _response_in(error: BaseException) -> _Response | None:
    response: Any = getattr(error, "response", None)
    if isinstance(response, dict):
        return _aws_response(response)
    response = error if response is None else response  # A failed Response is false.
    status = getattr(response, "status_code", None) or getattr(response, "status", None)
    if not (isinstance(status, int) and 100 <= status < 600):
        return None
    text = str(error)
    with contextlib.suppress(Exception):  # The body of a stream may be gone.
        text += response.text
    if status == 200 and "overloaded_error" in text:  # In the middle of a stream.
        status = _OVERLOADED
    return _Response(int(status), getattr(response, "headers", None) or {}, text)


def _aws_response(response: dict[str, Any]) -> _Response | None:
    about = response.get("ResponseMetadata", {})
    code = str(response.get("Error", {}).get("Code"))
    is_throttled = any(word in code for word in ("Throttl", "ThroughputExceeded", "SlowDown"))
    status = _TOO_MANY_REQUESTS if is_throttled else about.get("HTTPStatusCode")
    return _Response(status, about.get("HTTPHeaders", {}), "") if status else None


def _seconds(headers: Mapping[str, str]) -> float | None:
    headers = {name.lower(): value for name, value in headers.items()}
    asked = headers.get("retry-after") or ""
    readers = (
        lambda: float(headers.get("retry-after-ms") or "") / 1000,
        lambda: float(asked),
        lambda: _moment(asked) - time.time(),
    )
    for read in readers:
        with contextlib.suppress(ValueError):
            if (seconds := read()) > 0:
                return min(seconds, _LONGEST_SECONDS)
    return None


def _moment(http_date: str) -> float:
    moment = email.utils.parsedate_to_datetime(http_date)
    return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()
