"""How many helpers a job gets where the user has not said."""

import math
import operator
import time
from collections.abc import Callable
from typing import NamedTuple

# Below this share of the model's time, the child's own threads do the work beside it unnoticed.
_WORTHWHILE_SHARE = 0.3
# Sending a record to a helper and back is work for the child too, so quick hooks stay with it.
_WORTHWHILE_SECONDS_EACH = 150e-6
_HEADROOM = 1.5
_SAMPLE_SECONDS = 0.3
# Helpers take a second to start, or a few if they import transformers.
_WORTH_STARTING_SECONDS = 3
_MOST = 32
_PER_CORE_WHILE_WAITING = 2
# A child that keeps its cores this busy by itself, as tokenizers' threads do, has none to spare.
_SATURATED = 0.8


class _Sample(NamedTuple):
    records: float = 0
    work: float = 0
    model: float = 0
    waiting: float = 0


class HelperCount:
    """A job begins with none, and gets as many as its stages need to keep up with its model."""

    def __init__(self, chosen: int | None) -> None:
        self.value = chosen or 0
        self._is_chosen = chosen is not None
        self._is_warm = False
        self._sample = _Sample()
        self._clocks = _clocks()

    def observe(self, records: int, work: float, model: float, waiting: float = 0) -> None:
        """Seconds of the stages' work, of the model, and of helpers' waiting for the storage."""
        if self._is_warm:
            self._sample = _Sample(
                *map(operator.add, self._sample, (records, work, model, waiting))
            )
        else:
            self._clocks = _clocks()
        self._is_warm = True  # The first batch has paid for imports and tokenizers.

    def adapt(self, cores: int, records_left: Callable[[], int]) -> None:
        records, work, model, waiting = self._sample
        if self._is_chosen or cores < 2 or work < _SAMPLE_SECONDS:
            return
        self._sample = _Sample()
        before, self._clocks = self._clocks, _clocks()
        cpu, wall = map(operator.sub, self._clocks, before)
        if cpu > _SATURATED * cores * wall or work < _WORTHWHILE_SECONDS_EACH * records:
            return
        share = (work + waiting) / max(model, 1e-6)
        room = cores * (_PER_CORE_WHILE_WAITING if waiting > work / 2 else 1)
        wanted = min(math.ceil(_HEADROOM * share), room, _MOST)
        if share < _WORTHWHILE_SHARE or wanted <= self.value:
            return
        seconds_left = records_left() * (work + waiting) / records / max(self.value, 1)
        if seconds_left > _WORTH_STARTING_SECONDS:
            self.value = wanted


def _clocks() -> tuple[float, float]:
    return time.process_time(), time.perf_counter()
