"""The interpreter's settings for work on whole windows of records."""

import contextlib
import gc
import sys
import threading
import time
from collections.abc import Iterator

_exclusive, _counting = threading.Lock(), threading.Lock()
_usual: list[tuple[tuple[int, ...], float]] = []
"""The interpreter's earlier settings, once for each thread that is doing bulk work."""


@contextlib.contextmanager
def tuned_for_bulk() -> Iterator[None]:
    with _counting:
        _usual.append(_usual[0] if _usual else (gc.get_threshold(), sys.getswitchinterval()))
        gc.set_threshold(200_000)  # A window is many small objects, without cycles.
        # The thread that writes the ledger waits this long for the GIL after each statement.
        sys.setswitchinterval(0.0005)
    try:
        yield
    finally:
        with _counting:
            thresholds, interval = _usual.pop()
            if not _usual:
                gc.set_threshold(*thresholds)
                sys.setswitchinterval(interval)


@contextlib.contextmanager
def exclusive_bulk_work() -> Iterator[None]:
    """Let one thread at a time do bulk work.

    Otherwise each would hold the ledger's lock while it waits for the GIL.
    """
    with _exclusive, tuned_for_bulk():
        yield
    time.sleep(0.001)  # The lock is not fair, so let a waiting thread have it.
