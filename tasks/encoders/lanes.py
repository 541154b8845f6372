"""Threads that each run NumPy on one core."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from threadpoolctl import ThreadpoolController

from .. import thread_count

_Work = TypeVar("_Work")
_Result = TypeVar("_Result")


@contextlib.contextmanager
def _limited_by_a_keeper(libraries: ThreadpoolController) -> Iterator[None]:
    """Any thread may leave this, though threadpoolctl lets only the one that set a limit end it."""
    limit = contextlib.ExitStack()
    with ThreadPoolExecutor(1, "blas") as keeper:
        keeper.submit(lambda: limit.enter_context(libraries.limit(limits=1))).result()
        try:
            yield
        finally:
            keeper.submit(limit.close).result()


class _SingleThreadedBlas:
    """OpenBLAS has one setting per process, so the last lane out restores it for other tasks."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._limit = contextlib.ExitStack()

    @contextlib.contextmanager
    def held(self, libraries: ThreadpoolController) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._limit.enter_context(_limited_by_a_keeper(libraries))
            self._users += 1
        try:
            with libraries.limit(limits=1):  # Other builds of BLAS have a setting per thread.
                yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._limit.close()


_single_threaded_blas = _SingleThreadedBlas()


class Lanes:
    """With all cores on one piece of work, only its matrix products would use more than one."""

    def __init__(self) -> None:
        self.count = thread_count()
        self._threads = ThreadPoolExecutor(self.count, "lane")
        self._blas = ThreadpoolController().select(user_api="blas")

    def map(self, compute: Callable[[_Work], _Result], works: Iterable[_Work]) -> Iterator[_Result]:
        """Queues all the work now, and gives the results in order."""

        def on_one_core(work: _Work) -> _Result:
            with _single_threaded_blas.held(self._blas):
                return compute(work)

        return self._threads.map(on_one_core, works)
