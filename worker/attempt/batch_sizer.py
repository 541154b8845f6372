"""How many records to claim: enough for full throughput, few enough that a kill costs seconds."""

import math
from collections.abc import Callable
from typing import NamedTuple

from ...common.settings import number

_FIRST_SIZE = 8
_GROWTH = 4
_MODEL_SECONDS = 4
# For batches whose commit is awaited: by the next step of a chain, or by answers that cost money.
_AWAITED_SECONDS = 1
# Decoding gains nothing from a long batch, and the model would wait for it at the start.
_DECODE_SECONDS = 1
# Past its target, a batch is doubled only for this much more throughput.
_GAIN_PER_DOUBLING = 1.2
# Sizes that are closer than this differ by noise alone.
_COMPARABLE = 1.5
_BRIEF_SECONDS = 0.2
_DEFAULT_MB = 256
# Bounds on the characters of a batch's data, which stand in for tokens: about a million at most.
_LEAST_CHARS, _MOST_CHARS = 16 << 10, 4 << 20
_MOST_CHARS_ONE_BY_ONE = 16 << 20  # No model gets such a batch whole.
_BATCHES_OF_RESULTS = 1.9


class _Timing(NamedTuple):
    records: float
    seconds: float

    def gains_over(self, smaller: "_Timing") -> bool:
        ratio = self.records / smaller.records
        gain = ratio * smaller.seconds / self.seconds
        return gain >= _GAIN_PER_DOUBLING ** math.log2(ratio)


class BatchSizer:
    def __init__(
        self,
        most: int,
        timeout: float | None,
        *,
        fixed: bool,
        least: Callable[[], int] = lambda: 1,
        is_followed: bool = False,
        one_by_one: bool = False,
    ) -> None:
        """It takes `least` records to fill the calls that the task makes at once."""
        self._most, self._fixed, self._least = most, fixed, least
        self._most_chars = _MOST_CHARS_ONE_BY_ONE if one_by_one else _MOST_CHARS
        self._target = min(
            _AWAITED_SECONDS if is_followed or one_by_one else _MODEL_SECONDS,
            (timeout or math.inf) / 4,
        )
        self._longest = (timeout or math.inf) / 2
        self._timings: dict[int, _Timing] = {}  # One for each power of two.
        self._by_model, self._by_decoding = _FIRST_SIZE, most
        self._model_seconds = self._seconds_each = 0.0
        self._held_each = self._written_each = self._chars_each = 0.0
        self.max_bytes = int((number("BATCHMILL_BATCH_MB") or _DEFAULT_MB) * (1 << 20))
        self.is_quick = False
        """Whether batches are short enough that claiming ahead keeps nobody waiting."""

    @property
    def size(self) -> int:
        if self._fixed:
            return self._most
        by_bytes = int(self.max_bytes / self._bytes_each)
        by_time = max(self._least(), min(self._by_model, self._by_decoding))
        return max(1, min(self._most, by_time, by_bytes))

    def is_brief(self, records: int) -> bool:
        """Whether so many would take the model less time than sharing them out would save."""
        return 0 < self._seconds_each * records < _BRIEF_SECONDS and self._by_decoding >= records

    @property
    def max_chars(self) -> int | None:
        """Cuts a batch short where the texts become longer than those that gave its size."""
        if self._fixed:
            return None
        expected = self.size * self._chars_each or self._most_chars
        return int(min(max(2 * expected, _LEAST_CHARS), self._most_chars))

    @property
    def room_for_results(self) -> int:
        """How many computed batches fit into memory on their way to the disk."""
        return max(1, int(_BATCHES_OF_RESULTS * self.max_bytes / (self.size * self._bytes_each)))

    @property
    def _bytes_each(self) -> float:
        return max(self._held_each, self._written_each, 1)

    def observe_memory(self, records: int, chars: int, held: int) -> None:
        self._chars_each, self._held_each = chars / records, held / records

    def observe_written(self, records: int, written: int) -> None:
        """The size of deferred contents is known only once they are made."""
        self._written_each = written / records

    def observe_decoding(self, records: int, seconds: float, helpers: int) -> None:
        # While the model is the slower of the two, this is no bound.
        allowed = max(min(_DECODE_SECONDS, self._target), _COMPARABLE * self._model_seconds)
        self._by_decoding = max(1, helpers) * math.ceil(allowed * records / max(seconds, 1e-6))

    def observe_model(self, records: int, seconds: float) -> None:
        seconds, size = max(seconds, 1e-6), self._by_model
        self._model_seconds = seconds
        self.is_quick = seconds < 4 * min(_MODEL_SECONDS, self._longest / 2)
        self._remember(_Timing(records, seconds))
        # A task that starts its work in `prepare` has a batch now and then that seems free.
        each, self._seconds_each = max(seconds / records, self._seconds_each), seconds / records
        fitting = int(self._target / each)
        if fitting < 2 * records and not self._has_comparison():
            self._by_model = max(1, min(fitting, records // 2))  # To see what a smaller one gives.
            return
        if seconds < self._target:  # Such as a small batch at the end of a source.
            fitting = max(fitting, size)
        wanted = max(fitting, self._size_that_pays())
        self._by_model = max(1, min(wanted, _GROWTH * max(size, records), self._most))

    def _remember(self, timing: _Timing) -> None:
        known = self._timings.values()
        # If as many records once took half the time, the work has changed.
        if timing.seconds > self._target and any(
            old.records * _COMPARABLE > timing.records and 2 * old.seconds < timing.seconds
            for old in known
        ):
            self._timings = {}
        power = int(timing.records).bit_length()
        old = self._timings.get(power, timing)
        mean = _Timing((old.records + timing.records) / 2, (old.seconds + timing.seconds) / 2)
        self._timings = self._timings | {power: mean}

    def _has_comparison(self) -> bool:
        sizes = [timing.records for timing in self._timings.values()]
        return max(sizes) >= _COMPARABLE * min(sizes)

    def _size_that_pays(self) -> int:
        """The largest size that has raised the throughput, or the next to try above it."""
        timings = sorted(self._timings.values())
        smaller = best = timings[0]
        for timing in timings:
            if timing.records >= _COMPARABLE * best.records and timing.gains_over(best):
                smaller, best = best, timing
        if best is smaller:
            return 0
        if timings[-1].records >= _COMPARABLE * best.records:
            return int(best.records)
        factor = _GROWTH if best.seconds < _GAIN_PER_DOUBLING * smaller.seconds else 2
        slope = max(0, best.seconds - smaller.seconds) / (best.records - smaller.records)
        foreseen = best.seconds + slope * (factor - 1) * best.records
        return int(best.records * (factor if foreseen <= self._longest else 1))
