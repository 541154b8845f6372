"""The last attempt of a job whose output is a SQL table: making that equal to the shards."""

from ...common.errors import InputError, JobError, WorkerFault
from ...db.records import WriteConflict
from ...scheduler.status.model_use import Stage
from ..attempt.batch import Batch
from ..attempt.job_context import JobContext


def write_sql_table(job: JobContext, batch: Batch) -> None:
    from ...outputs import sql_table
    from ...storage.sql.shard_set import ShardReplaced

    try:
        with batch.timing(Stage.WRITE):
            batch.sql_written = sql_table.write_sql_table(
                job.ledger, job.row, job.scope, batch.claim.token
            )
    except ShardReplaced as error:
        raise WriteConflict from error
    except InputError as error:
        raise (error if isinstance(error, WorkerFault) else JobError(str(error))) from None
