"""The last attempt of a job whose output is a SQL table: making that equal to the shards."""

import contextlib

from sqlalchemy import Connection

from ...common.errors import InputError, JobError, WorkerFault
from ...common.failpoints import Failpoint
from ...db import attempts, sql_writes, writes
from ...db.records import WriteConflict
from ...db.schema import Trouble
from ...db.scope import selection_of
from ...db.sql_writes import SqlWrite
from ...scheduler.sql_places import owner_of, reachable
from ...scheduler.status.model_use import Stage
from ..attempt.batch import Batch
from ..attempt.job_context import JobContext


def write_sql_table(job: JobContext, batch: Batch) -> None:
    from ...storage.sql.shard_set import ShardReplaced

    try:
        with batch.timing(Stage.WRITE):
            batch.sql_written = _write(job, batch.claim.token)
    except ShardReplaced as error:
        raise WriteConflict from error
    except InputError as error:
        raise (error if isinstance(error, WorkerFault) else JobError(str(error))) from None


def _write(job: JobContext, token: str) -> tuple[int, dict[str, int]]:
    from ...scheduler.status.sql_audit import shards_of
    from ...storage.sql.mirror import Mirror, WouldShorten

    ledger, owed = job.ledger, job.ledger.write(_owed, job, token)
    # Without one of its shards, the table would lose rows that are only yet to be written.
    if any(each.trouble == Trouble.FAILED for each in ledger.read(writes.in_trouble, job.id)):
        return owed.changes, {}
    table = reachable(owed.address)
    Failpoint.BEFORE_SQL_LOCK.reach()
    with contextlib.suppress(WouldShorten), table.connected() as db:
        with (mirror := Mirror(db, table, owner_of(ledger, table))).locked():
            # The shards are listed under the table's lock, so a late worker cannot write old rows.
            shards = shards_of(ledger, job.row)
            if ledger.write(_owed, job, token).changes != owed.changes:
                raise WriteConflict
            mirror.require_consent(may_adopt=owed.may_adopt)
            is_whole = ledger.read(selection_of, job.id).is_whole
            written, deleted, foreign = mirror.write(shards, may_delete=is_whole)
            Failpoint.BEFORE_SQL_COMMIT.reach()
        return owed.changes, {
            f"rows written to {table}": written,
            f"rows deleted from {table}": deleted,
            "rows of the table that batchmill has not written, and leaves alone": foreign,
        }
    return owed.changes, {"tables left as they were, since a part of the input would cut them": 1}


def _owed(db: Connection, job: JobContext, token: str) -> SqlWrite:
    attempts.require_live(db, token)
    owed = sql_writes.of_job(db, job.id)
    if not (owed and sql_writes.are_shards_final(db, job.id, job.scope)):
        raise WriteConflict
    return owed
