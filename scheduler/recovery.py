"""Taking records back from attempts that are dead, silent or revoked."""

import contextlib

from ..common import processes
from ..common.errors import BatchmillError
from ..db import Ledger, attempts, progress, records
from ..db.attempts import Death
from ..db.rows import UnclosedAttemptRow
from ..db.schema import AttemptState, State
from ..storage.paths import remap
from ..storage.places import open_place


def recover(ledger: Ledger) -> None:
    for attempt in ledger.read(attempts.unclosed):
        # A parent that lives deals with its dead child itself: it knows how the child died.
        is_orphan = not attempt.parent or processes.died_here(attempt.parent)
        is_over = attempt.state == AttemptState.REVOKED or (is_orphan and _is_dead(attempt))
        if attempt.lapsed and not is_over:
            is_over = ledger.write(attempts.revoke, attempt.token, only_if_lapsed=True)
        if is_over:
            take_back(ledger, attempt)


def take_back(ledger: Ledger, attempt: UnclosedAttemptRow, death: Death | None = None) -> None:
    """Revoke the token, withdraw the staging, and only then free the records.

    In this order, a worker that wakes late finds nothing that it could publish.
    """
    if not ledger.write(attempts.revoke, attempt.token):
        return
    # If we cannot reach the staging and its child may be alive, another process must finish this.
    if withdraw(attempt.location, attempt.token) or _is_dead(attempt):
        ledger.write(attempts.free, attempt.token, death)


def withdraw(location: str, token: str) -> bool:
    """Take an attempt's staging away. False if the output cannot be reached from here."""
    with contextlib.suppress(OSError, BatchmillError):
        output = open_place(remap(location))
        if output.is_reachable():
            output.withdraw(token)
            return True
    return False


def end_back_off(ledger: Ledger, job_id: int) -> None:
    """Make pending what has waited long enough."""
    if ledger.read(progress.has, job_id, State.WAITING):
        ledger.write(records.end_back_off, job_id)


def _is_dead(attempt: UnclosedAttemptRow) -> bool:
    return processes.died_here(attempt.process)
