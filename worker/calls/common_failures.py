"""Halting a job whose rows mostly fail for one cause, before it has paid for them all."""

import collections

from ...common.errors import HaltIfCommon, JobError, describe

_FEWEST = 8


class CommonFailures:
    def __init__(self, done_before: int) -> None:
        """With those, a job whose failed rows alone are tried again does not halt."""
        self._good, self._by_advice = done_before, collections.Counter[str]()

    def note_good(self, count: int) -> None:
        self._good += count

    def halt_for(self, error: HaltIfCommon) -> JobError | None:
        self._by_advice[error.advice] += 1
        if self._by_advice[error.advice] < max(_FEWEST, self._good + 1):
            return None
        return JobError(f"Most rows fail. {error.advice}. For one, {describe(error)[:300]}")
