"""What a user can do to a job that exists."""

from ..db import Ledger, attempts, jobs, records
from ..db.jobs import JobRow
from ..db.schema import State
from ..storage.errors import InputError
from .entries import REJECTED
from .paging import pages
from .recovery import recover, take_back
from .status import status_of


def retry(ledger: Ledger, job_id: int) -> int:
    """Reopen the failed records, but not those that only an edit of the input can mend."""
    reopened = 0
    for rows in pages(ledger, job_id, State.FAILED, "digest"):
        ids = [row.id for row in rows if not row.digest.startswith(REJECTED)]
        reopened += ledger.write(records.reopen, job_id, ids)
    return reopened


def cancel(ledger: Ledger, job_id: int) -> None:
    ledger.write(jobs.cancel, job_id)
    for attempt in ledger.read(attempts.unclosed):
        if attempt.job_id == job_id:
            take_back(ledger, attempt)


def forget(ledger: Ledger, job: JobRow) -> None:
    recover(ledger)
    if not ledger.read(status_of, job.id).is_at_rest:
        raise InputError(f"Job {job.id} is not over. First stop it: batchmill cancel {job.id}")
    cancel(ledger, job.id)
    while not ledger.write(jobs.forget_some, job.id):
        pass
