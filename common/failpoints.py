"""Named moments at which a test may step in: to kill the process, or to let another go first."""

import contextlib
import os
import random
import signal
from collections.abc import Callable, Iterator
from enum import Enum, auto

from .settings import number


class Failpoint(Enum):
    AFTER_JOB_RECORDED = auto()
    BEFORE_SOURCES_READ = auto()
    BEFORE_ROWS_APPLIED = auto()
    BEFORE_DEPARTURES = auto()
    AFTER_RESULTS_HANDED_OVER = auto()
    AFTER_FILES_STORED = auto()
    AFTER_ROWS_PASSED_ON = auto()
    BEFORE_SEAL = auto()
    BEFORE_FENCE = auto()
    BEFORE_RENAME = auto()
    BEFORE_PACKS_SWAPPED = auto()
    BEFORE_PACKS_DELETED = auto()
    BEFORE_SQL_LOCK = auto()
    BEFORE_SQL_COMMIT = auto()
    BEFORE_COMMIT = auto()

    def reach(self) -> None:
        if action := _actions.get(self):
            action()
        # The soak sets this for its workers.
        if random.SystemRandom().random() < (number(f"BATCHMILL_KILL_{self.name}") or 0):
            os.kill(os.getpid(), signal.SIGKILL)

    @contextlib.contextmanager
    def calling(self, action: Callable[[], object]) -> Iterator[None]:
        _actions[self] = action
        try:
            yield
        finally:
            _actions.pop(self, None)

    def calling_once(self, action: Callable[[], object]) -> contextlib.AbstractContextManager[None]:
        """For an action that reaches this point itself."""

        def disarm_and_act() -> None:
            del _actions[self]
            action()

        return self.calling(disarm_and_act)


_actions: dict[Failpoint, Callable[[], object]] = {}
