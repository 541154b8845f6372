"""File operations in bulk: one by one on a local disk, and on threads where each call blocks."""

import functools
import math
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_LANES = 64
_SLOW_SECONDS = 0.0005
_PROBES = 3


@functools.cache
def _threads(pid: int) -> ThreadPoolExecutor:
    """By process, since a fork has none of its parent's threads."""
    return ThreadPoolExecutor(4 * _LANES, thread_name_prefix="file")


def fan_out(operation: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Apply `operation` to each item, and return the results in order.

    The first few calls are timed. Threads take the rest only if all of those blocked, as on a
    network file system, since on a local disk threads cost more than they save.
    """
    results: list[Result] = []
    for item in items[:_PROBES]:
        waited = _time_off_core()
        results.append(operation(item))
        if _time_off_core() - waited < _SLOW_SECONDS:
            return results + [operation(item) for item in items[len(results) :]]

    def work_through(share: Sequence[Item]) -> list[Result]:
        return [operation(item) for item in share]

    rest = items[_PROBES:]
    step = math.ceil(len(rest) / _LANES) or 1
    threads = _threads(os.getpid())
    lanes = [threads.submit(work_through, rest[i : i + step]) for i in range(0, len(rest), step)]
    wait(lanes)  # Even after an error, no operation may outlive this call.
    return results + [result for lane in lanes for result in lane.result()]


def _time_off_core() -> float:
    """A clock that advances only while this thread is not using the CPU."""
    return time.perf_counter() - time.thread_time()
