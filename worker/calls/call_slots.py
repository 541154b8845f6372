"""How many calls a child makes at once: as many as it was told, or as many as pay."""

import threading
import time

_FIRST, _FEWEST, _MOST = 32, 2, 2048
_FEWEST_TIMED = 24
_WORTHWHILE_GAIN = 1.2
_SMALLEST_STEP = 1 / 16
_LONGEST_REST = 32
# Calls that wait in a server's queue for longer than this are lost for nothing at a kill.
_SLOW_SECONDS = 120


class CallSlots:
    def __init__(self, limit: int) -> None:
        self.limit, self._taken = limit, 0
        self._changed = threading.Condition()

    def acquire(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._taken < self.limit)
            self._taken += 1

    def release(self) -> None:
        with self._changed:
            self._taken -= 1
            self._changed.notify()

    def answered(self) -> None:
        pass

    def crowded_out(self) -> bool:
        """A call was refused as one too many. True if making fewer at once is the remedy."""
        return False


class TunedSlots(CallSlots):
    """Doubles while that brings more answers a second, and falls to what a full server takes.

    It is timed in rounds of about one answer for each slot. After a step that did not pay, it
    rests for twice as many rounds as the last time.
    """

    def __init__(self) -> None:
        super().__init__(_FIRST)
        self._step = 1.0
        """The share by which the limit grows next."""
        self._before: tuple[int, float] | None = None
        """The limit and the rate before a doubling that is yet to prove itself."""
        self._rest, self._next_rest = 0, 1
        self._was_crowded = False
        self._begin_round()

    def _begin_round(self) -> None:
        self._began: float | None = None
        self._answers = 0

    def answered(self) -> None:
        with self._changed:
            now = time.monotonic()
            self._began, self._answers = self._began or now, self._answers + 1
            if self._answers >= max(self.limit, _FEWEST_TIMED if self._step == 1 else 0):
                self._end_round(self._answers / max(now - self._began, 1e-6))
                self._begin_round()
                self._changed.notify_all()

    def _end_round(self, rate: float) -> None:
        before, self._before, self._was_crowded = self._before, None, False
        if before and rate < _WORTHWHILE_GAIN * before[1]:
            # The first doubling that fails stays, as a queue that keeps the server full.
            self.limit = self.limit if self._next_rest == 1 else before[0]
            self._take_a_rest()
        elif self._rest:
            self._rest -= 1
        elif self._taken > self.limit // 2 and self.limit / rate < _SLOW_SECONDS:
            self._before = (self.limit, rate) if self._step == 1 else None
            self.limit = min(self.limit + max(1, int(self.limit * self._step)), _MOST)
            self._step = min(2 * self._step, 1)

    def _take_a_rest(self) -> None:
        self._rest, self._next_rest = self._next_rest, min(2 * self._next_rest, _LONGEST_REST)

    def crowded_out(self) -> bool:
        with self._changed:
            others = self._taken - 1
            self.limit = max(min(self.limit, others), _FEWEST)
            self._before, self._step = None, _SMALLEST_STEP
            if others < _FEWEST:  # It takes none at all, which says nothing of its size.
                self._rest, self._next_rest, self._step = 0, 1, 1.0
            elif not self._was_crowded:
                self._take_a_rest()
            self._was_crowded = True
            self._begin_round()
            return others >= _FEWEST
