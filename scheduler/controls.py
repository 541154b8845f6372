"""What a user can do to a job that exists."""

import itertools

from sqlalchemy import Connection

from ..common.errors import InputError
from ..db import Ledger, attempts, jobs, links, outages, records, writes
from ..db.paging import pages, runs_of
from ..db.rows import JobRow
from ..db.schema import State, Trouble
from .recovery import recover, take_back
from .status.status_reader import status_of


def retry(ledger: Ledger, job_id: int) -> int:
    """Reopen the failed records, but not those that only an edit of the input can mend."""
    ledger.write(outages.count_refused, job_id)
    reopened, failed_runs = 0, list(runs_of(ledger, job_id, [State.FAILED]))
    for rows in itertools.chain(
        pages(ledger, job_id, [State.FAILED], "is_bad_input"), [failed_runs]
    ):
        ids = [row.id for row in rows if not row.is_bad_input]
        reopened += ledger.write(records.reopen, ids)
    troubled = ledger.read(writes.in_trouble, job_id)
    failed = [write.id for write in troubled if write.trouble == Trouble.FAILED]
    ledger.write(writes.request, job_id, failed)
    if reopened:
        tell_later_steps(ledger, job_id)
    return reopened + len(failed)


def tell_later_steps(ledger: Ledger, job_id: int) -> None:
    """Have the later steps scan again, because some of this job's records will be recomputed."""

    def tell(db: Connection) -> None:
        links.request_later_scans(db, job_id)
        if links.before(db, job_id):  # Its table is written from what its scan has derived.
            links.request_scan(db, job_id)

    ledger.write(tell)


def own_steps(ledger: Ledger, job_id: int) -> list[int]:
    """A job, and those before it that no other chain is waiting for."""
    chain = ledger.read(links.chain_of, job_id)
    others = {other for id_ in chain for other in ledger.read(links.descendants, id_)}
    others -= {*chain, *ledger.read(links.descendants, job_id)}
    waiting = (i for i in others if ledger.read(status_of, i).own.state in ("running", "waiting"))
    shared = ledger.read(links.chain_of, *waiting)
    return [id_ for id_ in chain if id_ == job_id or id_ not in shared]


def resume(db: Connection, job_id: int) -> None:
    for id_ in links.chain_of(db, job_id):
        jobs.resume(db, id_)
        if (scan := links.owed_scan(db, id_)) and scan.error:
            links.request_scan(db, id_)


def cancel(ledger: Ledger, job_id: int) -> None:
    ledger.write(jobs.cancel, job_id)
    for attempt in ledger.read(attempts.unclosed):
        if attempt.job_id == job_id:
            take_back(ledger, attempt)


def forget(ledger: Ledger, job: JobRow) -> None:
    recover(ledger)
    if later := ledger.read(links.after, job.id):
        raise InputError(f"Job {later[0]} takes its rows from job {job.id}. Forget that one first.")
    if not ledger.read(status_of, job.id).is_at_rest:
        raise InputError(f"Job {job.id} is not over. First stop it: batchmill cancel {job.id}")
    cancel(ledger, job.id)
    while not ledger.write(jobs.forget_some, job.id):
        pass
    ledger.compact()
