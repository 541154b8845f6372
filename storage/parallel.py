"""Overlapping work that waits: file operations in bulk, and reading ahead."""

import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_LANES = 64
_SLOW_SECONDS = 0.0005
_PROBES = 2
_threads = ThreadPoolExecutor(4 * _LANES, thread_name_prefix="file")


def fan_out(operation: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Map in order: in turn on a local disk, on threads where the first calls show waiting."""
    results: list[Result] = []
    for item in items[:_PROBES]:
        started = time.perf_counter()
        results.append(operation(item))
        if time.perf_counter() - started < _SLOW_SECONDS:
            return results + [operation(item) for item in items[len(results) :]]

    def work_through(share: Sequence[Item]) -> list[Result]:
        return [operation(item) for item in share]

    rest = items[_PROBES:]
    step = -(-len(rest) // _LANES) or 1
    lanes = [_threads.submit(work_through, rest[i : i + step]) for i in range(0, len(rest), step)]
    wait(lanes)  # Even after an error, no operation may outlive this call.
    return results + [result for lane in lanes for result in lane.result()]


def read_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """Make the next item on a thread while the caller works on this one. None ends them."""
    asked: queue.SimpleQueue[bool] = queue.SimpleQueue()
    made: queue.SimpleQueue[Item | BaseException | None] = queue.SimpleQueue()

    def make() -> None:
        while asked.get():
            try:
                made.put(next(items, None))
            except BaseException as error:
                made.put(error)

    # Not an executor's thread, which would keep an interrupted process from exiting.
    threading.Thread(target=make, daemon=True, name="read").start()
    asked.put(True)
    try:
        while (item := made.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            asked.put(True)
            yield item
    finally:
        asked.put(False)
