"""A function that is called on a timer, on its own thread."""

import logging
import threading
from collections.abc import Callable
from typing import Self

from .errors import describe

_log = logging.getLogger("batchmill")


class Periodic:
    """Calls `duty` every few seconds while the context is open.

    An error does not end the calls, since the ledger or the broker may come back. A repeated error
    is logged only once.
    """

    def __init__(
        self, seconds: float, duty: Callable[[], object], patience: float | None = 5
    ) -> None:
        """`patience` is how many seconds `__exit__` waits for a call that is under way."""
        self._patience = patience
        self._seconds = seconds
        self._duty = duty
        self._woken = threading.Event()
        self._stopped = False
        self._thread = threading.Thread(target=self._loop, daemon=True, name="upkeep")

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped = True
        self.wake()
        self._thread.join(timeout=self._patience)

    def wake(self) -> None:
        self._woken.set()

    def _loop(self) -> None:
        last_error = None
        while not self._stopped:
            try:
                self._duty()
                last_error = None
            except Exception as error:
                if describe(error) != last_error:
                    last_error = describe(error)
                    _log.warning("%s", last_error)
            self._woken.wait(self._seconds)
            self._woken.clear()
