"""Running several attempts at once, so that the model has its next batch as it ends the last.

Each attempt has a thread and a slot. The stages that call the model run on the thread that began
the turn, one at a time, since runtimes keep state in the thread that loaded them.
"""

import collections
import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from ...scheduler.status.model_use import Stage, idle_key, shared_seconds
from .batch import Batch
from .job_context import JobContext

StageFunction = Callable[[JobContext, Batch], None]

_ON_MODEL_THREAD = (Stage.LOAD, Stage.PROCESS)
_AT_MODEL = (Stage.PROCESS, Stage.FETCH)
_AFTER_MODEL = (Stage.ENCODE, Stage.WRITE, Stage.LEDGER)
_MOST_AWAITING_CALLS = 64
_CLAIM_AGAIN_SECONDS = 0.25


class Abandoned(Exception):
    """The turn is ending, so a batch that has not reached the model is taken back."""


class _ModelCall(NamedTuple):
    stage: Stage
    call: Callable[[], None]
    finished: Future[None]


class Slot:
    """One attempt's place among the others."""

    def __init__(self, overlap: "Overlap", *, is_alone: bool) -> None:
        self._overlap = overlap
        self.is_alone = is_alone
        self.stage = Stage.CLAIM
        self.batch: Batch | None = None
        self.for_model: _ModelCall | None = None

    def fill(self, batch: Batch) -> None:
        self._overlap.fill(self, batch)

    def run(self, stage: Stage, function: StageFunction) -> None:
        self._overlap.run_stage(self, stage, function)


class Overlap:
    def __init__(
        self, job: JobContext, attempt: Callable[[Slot], object], has_time: Callable[[], bool]
    ) -> None:
        self._job, self._attempt, self._has_time = job, attempt, has_time
        self._changed = threading.Condition()
        self._slots: list[Slot] = []  # Oldest first.
        self._error: BaseException | None = None
        self._has_claimed = False
        self._ticked = time.perf_counter()
        self._idle: dict[Stage, float] = collections.defaultdict(float)

    def run(self) -> bool:
        """Make attempts until the work or the time runs out. False if none had a batch."""
        if self._job.child.debug:  # The debugger needs the main thread.
            self._slots.append(slot := Slot(self, is_alone=True))
            self._attempt(slot)
            return self._has_claimed
        try:
            with self._changed:
                self._start_another()
            self._serve_the_model()
        except BaseException as error:  # A signal, while this thread was waiting.
            self._give_up(error)
            self._serve_the_model()
        if self._error:
            raise self._error
        return self._has_claimed

    def fill(self, slot: Slot, batch: Batch) -> None:
        with self._changed:
            slot.batch, self._has_claimed = batch, True
            self._start_another()

    def run_stage(self, slot: Slot, stage: Stage, function: StageFunction) -> None:
        assert slot.batch
        call = functools.partial(function, self._job, slot.batch)
        if stage in _ON_MODEL_THREAD and not self._job.child.debug:
            with self._changed:
                slot.for_model = _ModelCall(stage, call, finished := Future())
                self._changed.notify()
            try:
                finished.result()
            finally:
                slot.for_model = None
        else:
            self._enter(slot, stage)
            call()
        with self._changed:
            self._tick()

    def _enter(self, slot: Slot, stage: Stage) -> None:
        is_computed = stage in _AFTER_MODEL or stage == Stage.FETCH
        if not is_computed and (self._error or self._job.child.heartbeat.must_stop()):
            raise Abandoned
        with self._changed:
            self._tick()
            leaves_the_model = stage in _AFTER_MODEL and slot.stage not in _AFTER_MODEL
            slot.stage = stage
            if leaves_the_model or self._only_awaits_calls(slot):
                self._start_another()
            if stage == Stage.LEDGER and slot.batch:
                self._book_idle_time(slot.batch)

    def _serve_the_model(self) -> None:
        while waiting := self._next_for_the_model():
            slot, (stage, call, finished) = waiting
            try:
                self._enter(slot, stage)
                call()
            except BaseException as error:
                if not isinstance(error, Exception):
                    self._give_up(error)
                finished.set_exception(error)
            else:
                finished.set_result(None)
            del waiting, slot, call  # Or the batch would stay in memory during the wait.

    def _next_for_the_model(self) -> tuple[Slot, _ModelCall] | None:
        with self._changed:
            while self._slots:
                for slot in self._slots if self._error or not self._is_backed_up() else ():
                    if (call := slot.for_model) and not call.finished.done():
                        return slot, call
                # While a slow call keeps the turn alive, records may become pending again.
                if not self._changed.wait(_CLAIM_AGAIN_SECONDS) and self._job.concurrency > 1:
                    self._start_another()
        return None

    def _only_awaits_calls(self, slot: Slot) -> bool:
        """Its calls have all begun, so the next batch can take the places that they free."""
        return self._job.concurrency > 1 and slot.stage == Stage.FETCH

    def _is_backed_up(self) -> bool:
        return sum(slot.stage in _AFTER_MODEL for slot in self._slots) > self._job.batches_behind

    def _start_another(self) -> None:
        # Claims come one at a time, and a batch of suspects keeps the child to itself.
        must_wait = any(not slot.batch or slot.batch.claim.isolated for slot in self._slots)
        busy = [slot for slot in self._slots if not self._only_awaits_calls(slot)]
        uncomputed = sum(slot.stage not in _AFTER_MODEL for slot in busy)
        is_full = (
            len(busy) > self._job.batches_ahead + self._job.batches_behind + 1
            or len(self._slots) - len(busy) >= _MOST_AWAITING_CALLS
        )
        if must_wait or is_full or uncomputed > self._job.batches_ahead:
            return
        if not (self._error or self._job.child.debug):
            self._tick()
            slot = Slot(self, is_alone=not self._slots)
            threading.Thread(target=self._live, args=(slot,), name="attempt", daemon=True).start()
            self._slots.append(slot)

    def _live(self, slot: Slot) -> None:
        try:
            if not self._has_claimed or self._has_time():
                self._attempt(slot)
        except BaseException as error:
            self._give_up(error)
        with self._changed:
            self._tick()
            self._slots.remove(slot)
            if slot.batch:
                self._start_another()
            self._changed.notify()

    def _give_up(self, error: BaseException) -> None:
        if not isinstance(error, Exception):
            self._job.child.helpers.interrupt()
        with self._changed:
            if self._error is None or not isinstance(error, Exception):
                self._error = error
            self._changed.notify()

    def _tick(self) -> None:
        """Count the time since the last change as the model's work, or as its wait for a stage."""
        now = time.perf_counter()
        elapsed, self._ticked = now - self._ticked, now
        candidates = (slot for slot in self._slots if slot.stage in _AT_MODEL)
        at_model = min(candidates, key=self._only_awaits_calls, default=None)
        if at_model and at_model.batch:
            at_model.batch.seconds[Stage.PROCESS] += elapsed
        elif self._slots:
            before = [slot for slot in self._slots if slot.stage not in _AFTER_MODEL]
            after = [slot for slot in self._slots if slot.stage in _AFTER_MODEL]
            awaited = after if self._is_backed_up() or not before else before
            self._idle[awaited[0].stage] += elapsed

    def _book_idle_time(self, batch: Batch) -> None:
        """The ledger gets the waits with whichever batch commits next."""
        if not self._job.has_model:
            return
        self._idle.pop(Stage.LOAD, None)
        for stage, seconds in self._idle.items():
            batch.seconds[idle_key(stage)] += seconds
        self._idle.clear()
        helpers, cores = self._job.hooks.helpers, self._job.child.cores
        batch.seconds |= shared_seconds(batch.seconds, helpers, cores)
