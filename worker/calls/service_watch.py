"""Deciding whether a refusal speaks against the service, or against the row.

When many rows are refused with no answer between them, the service is down. The job then pauses,
probes with one row at a time, and counts nothing against any. At other times a refused row waits
and is tried again, until it has run out of patience.
"""

import collections
import math
import re
import threading
import time
from collections.abc import Sequence
from typing import Any

from ...common.wording import duration
from ...db import Ledger, jobs, outages
from ...db.claims import Claimed
from ...db.rows import JobRow
from ...scheduler.settings import MAX_OUTAGE_SECONDS
from ..attempt.batch import Batch, ClaimedItem
from ..outcomes import Postponed, RecordOutcome, Refused, Rejected
from ..refusals import Refusal
from .bulk import LOOK_SECONDS
from .call_slots import CallSlots

_SHORTEST_STREAK = 8
_FEWEST_REFUSALS = 4
_FIRST_DELAY, _LONGEST_DELAY, _LONGEST_ASKED_DELAY = 0.25, 8, 60
_BRIEF_PATIENCE, _PATIENCE = 5, 90
_RETRIES_REMEMBERED = 20
_USUAL_PAUSE = 1
_DENIED_SECONDS = 3
_QUICKEST_ROUND_TRIP = 0.001
_FORBIDDEN = 403
_URL_CELL = re.compile(r'"https?://')


class ServiceWatch:
    def __init__(self, ledger: Ledger, job: JobRow, slots: CallSlots) -> None:
        self._ledger, self._job_id, self._slots = ledger, job.id, slots
        self._limit = job.max_outage or MAX_OUTAGE_SECONDS
        self._streak: set[str] = set()
        """The keys of the rows that were refused since the last answer."""
        self._refused_before = job.refused_before
        self._answered_at = ledger.read(outages.last_answered, job.id) or 0.0
        """When the latest call began that was answered."""
        self._retries = collections.deque[bool](maxlen=_RETRIES_REMEMBERED)
        """For the latest calls of rows that had been refused, whether they were answered."""
        self._has_relented = False
        self._quickest_refusal = math.inf
        self._is_down, self._paused_until, self._looked = False, 0.0, -math.inf
        self._lock = threading.RLock()

    @property
    def has_refusals(self) -> bool:
        return self._quickest_refusal < math.inf

    def holds_back(self, batch: Batch, *, looks_now: bool = False) -> bool:
        """Whether the job is pausing, on this worker's word or another's."""
        if looks_now or time.monotonic() - self._looked > LOOK_SECONDS:
            self._look()
        is_held = self._is_down or time.monotonic() < self._paused_until
        return is_held and not batch.claim.is_probe

    def _look(self) -> None:
        with self._lock:
            hold = self._ledger.read(outages.hold_on, self._job_id)
            self._is_down, self._looked = hold.seconds_down is not None, time.monotonic()
            self._paused_until = self._looked + hold.seconds_paused
            self._has_relented |= self._is_down  # It will have, by the time that this matters.

    def answered(self, batch: Batch, row: Claimed | None, began: float, seconds: float) -> None:
        # A row that is done far sooner than any refusal comes back has not reached the service.
        is_real = not self.has_refusals or seconds >= min(
            self._quickest_refusal / 2, _QUICKEST_ROUND_TRIP
        )
        if batch.claim.is_probe:
            self._ledger.write(outages.end if is_real else outages.end_pause, self._job_id)
            self._look()
        if is_real:
            self._slots.answered()
            with self._lock:
                self._answered_at = max(self._answered_at, began)
                self._streak.clear()
                if row and row.refusals:
                    self._retries.append(True)
                    self._has_relented = True

    def refused(
        self, batch: Batch, items: Sequence[ClaimedItem], refused: Refused, seconds: float
    ) -> None:
        """Set the outcomes of the records of one call."""
        refusal, row = refused.refusal, items[0].row
        with self._lock:
            self._quickest_refusal = min(self._quickest_refusal, seconds)
            is_crowded = refusal.may_be_crowding and self._slots.crowded_out()
            is_down = batch.claim.is_probe or self._is_down
            if is_down := is_down or (not is_crowded and self._shows_outage(row, refusal)):
                self.wait_out(refused)
            elif is_crowded and refusal.seconds is None:
                pass  # Fewer calls at once are the remedy, and a pause would leave the server idle.
            elif refusal.asks_for_a_pause and not _has_own_address(row):
                pause = refusal.seconds or _USUAL_PAUSE
                self._ledger.write(outages.pause, self._job_id, pause, refusal.reason)
                self._halt_if_too_long(refused, pause)
                self._look()
            if len(items) == 1 and not is_down:
                items[0].outcome = self._count_against(row, refused)
                return
        changes: dict[str, Any] = {"refused_at": row.refused_at or time.time()}
        # One of them may be the cause, or they may be too many at once.
        if row.refused_at and len(items) > 1:
            changes["max_batch"] = len(items) // 2
        for item in items:
            item.outcome = Postponed(changes)

    def _stands_out(self, row: Claimed) -> bool:
        """Whether the service has answered others since it first refused this row."""
        return (row.refused_at or math.inf) < self._answered_at

    def _shows_outage(self, row: Claimed, refusal: Refusal) -> bool:
        if refusal.is_declared:
            return True
        if self._stands_out(row):
            return False
        self._streak.add(row.key)
        is_about_account = refusal.is_denial and refusal.status != _FORBIDDEN
        is_hardly_own = not self._answered_at or (is_about_account and not _has_own_address(row))
        longest = max(_SHORTEST_STREAK, self._slots.limit) + self._refused_before
        return len(self._streak) >= longest or bool(row.refused_at and is_hardly_own)

    def wait_out(self, refused: Refused) -> None:
        """Begin an outage or go on with it, and halt the job if there is no more hope."""
        refusal = refused.refusal
        with self._lock:
            self._is_down = self._has_relented = True
            self._streak.clear()
            before = self._ledger.write(
                outages.note_down, self._job_id, refusal.seconds, refusal.reason
            )
        seconds_down = before.seconds_down or 0
        if refusal.is_denial and before.reason == refusal.reason and seconds_down > _DENIED_SECONDS:
            self._halt(
                f"The service denies every call ({refused.summary}). "
                "Check the key and the account, then give the same command again."
            )
        self._halt_if_too_long(refused, seconds_down + (refusal.seconds or 0))

    def _halt_if_too_long(self, refused: Refused, seconds: float) -> None:
        if seconds > self._limit:
            self._halt(
                f"The service is down for more than {duration(self._limit)} (--max-outage): "
                f"{refused.summary}. Once it is back, give the same command again."
            )

    def _halt(self, reason: str) -> None:
        self._ledger.write(jobs.halt, self._job_id, reason)

    def _count_against(self, row: Claimed, refused: Refused) -> RecordOutcome:
        if row.refusals:
            self._retries.append(False)
        count = row.refusals + 1
        changes = {"refusals": count, "refused_at": row.refused_at or time.time()}
        asked = min(refused.refusal.seconds or 0, _LONGEST_ASKED_DELAY)
        delays = [
            max(min(_FIRST_DELAY * 2 ** min(earlier, 10), _LONGEST_DELAY), asked)
            for earlier in range(count)
        ]
        # Not by the clock, which has also run during outages.
        is_overdue = sum(delays[:-1]) >= self._patience(row, refused.refusal)
        # While other refused rows get through, this one may just have been unlucky.
        if is_overdue and count >= _FEWEST_REFUSALS and not any(self._retries):
            return Rejected(refused.error, changes)
        return Postponed(changes, delays[-1])

    def _patience(self, row: Claimed, refusal: Refusal) -> float:
        """It outlasts a short outage or a minute's quota, unless the row is plainly at fault."""
        if refusal.is_denial:
            return 0
        is_plain = self._stands_out(row) and not self._has_relented
        return min(_BRIEF_PATIENCE if is_plain else _PATIENCE, self._limit)


def _has_own_address(row: Claimed) -> bool:
    """What that server wants says nothing of the other rows' servers."""
    return bool(_URL_CELL.search(row.data))
