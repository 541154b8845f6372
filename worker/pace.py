"""How many records to claim: enough to be efficient, few enough that a kill costs seconds."""

_FIRST_SIZE = 8
_GROWTH = 4
_TARGET_SECONDS = 4
_MAX_BYTES = 256 << 20


class Pace:
    def __init__(self, most: int, timeout: float | None, *, fixed: bool) -> None:
        self._most = most
        self._fixed = fixed
        self._target = min(_TARGET_SECONDS, timeout / 4) if timeout else _TARGET_SECONDS
        self.size = most if fixed else min(most, _FIRST_SIZE)
        self.is_quick = False
        """Whether batches are short enough that claiming one ahead keeps nobody waiting."""

    def observe(self, records: int, seconds: float, size: int) -> None:
        self.is_quick = seconds < 4 * self._target
        if not self._fixed:
            room = min(self._target / max(seconds, 1e-6), _MAX_BYTES / max(size, 1))
            if room < 1 or records * room > self.size:
                self.size = max(1, min(int(records * room), _GROWTH * self.size, self._most))
