"""How many records to claim: enough to be efficient, few enough that a kill costs seconds."""

from ..tasks import thread_count

_FIRST_SIZE = 8
_GROWTH = 4
_TARGET_SECONDS = 4
_MAX_BYTES = 256 << 20
_MAX_UNWRITTEN_BYTES = 4 * _MAX_BYTES
# Writers mostly wait for the disk, but the results of a GPU also take several cores to deflate.
_WRITERS_PER_CORE = 3
MOST_WRITERS = 9


class Pace:
    def __init__(self, most: int, timeout: float | None, *, fixed: bool) -> None:
        self._most = most
        self._fixed = fixed
        self._target = min(_TARGET_SECONDS, timeout / 4) if timeout else _TARGET_SECONDS
        self._seconds_each = self._bytes_each = 0.0
        self.size = most if fixed else min(most, _FIRST_SIZE)
        self.is_quick = False
        """Whether batches are short enough that claiming one ahead keeps nobody waiting."""
        self.writers = _WRITERS_PER_CORE
        """How many computed batches may be on their way to the disk."""

    def observe(self, records: int, seconds: float, size: int) -> None:
        self.is_quick = seconds < 4 * self._target
        # A task that starts its work in `prepare` has a batch now and then that seems free.
        each, self._seconds_each = max(seconds / records, self._seconds_each), seconds / records
        size = max(size, int(records * self._bytes_each))
        if not self._fixed:
            room = min(self._target / max(records * each, 1e-6), _MAX_BYTES / max(size, 1))
            if room < 1 or records * room > self.size:
                self.size = max(1, min(int(records * room), _GROWTH * self.size, self._most))

    def observe_written(self, records: int, size: int) -> None:
        """The size of deferred contents is known only once they are packed."""
        self._bytes_each = size / records
        room = int(_MAX_UNWRITTEN_BYTES / max(self.size * self._bytes_each, 1))
        self.writers = max(1, min(room, _WRITERS_PER_CORE * thread_count(), MOST_WRITERS))
