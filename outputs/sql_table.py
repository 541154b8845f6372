"""Making a SQL table equal to the shards in its store, and checking it against them."""

import contextlib

from sqlalchemy import Connection

from ..common.errors import InputError
from ..common.failpoints import Failpoint
from ..db import Ledger, Scope, attempts, scans, shards, sql_writes, writes
from ..db.records import WriteConflict
from ..db.rows import JobRow
from ..db.schema import Trouble
from ..db.scope import selection_of
from ..db.sql_writes import SqlWrite
from ..storage.paths import remap
from ..storage.sql.mirror import Mirror, WouldShorten
from ..storage.sql.shard_set import ShardReplaced, ShardSet
from .damage import Damage
from .sql_access import owner_of, reachable
from .tables.published import Published


def write_sql_table(
    ledger: Ledger, job: JobRow, scope: Scope, token: str
) -> tuple[int, dict[str, int]]:
    """Gives the count of changes that it has covered, and notes for the job's report."""
    owed = ledger.write(_owed, job, scope, token)
    # Without one of its shards, the table would lose rows that are only yet to be written.
    if any(each.trouble == Trouble.FAILED for each in ledger.read(writes.in_trouble, job.id)):
        return owed.changes, {}
    table = reachable(owed.address)
    Failpoint.BEFORE_SQL_LOCK.reach()
    with contextlib.suppress(WouldShorten), table.connected() as db:
        with (mirror := Mirror(db, table, owner_of(ledger, table))).locked():
            # The shards are listed under the table's lock, so a late worker cannot write old rows.
            listed = _shards_of(ledger, job)
            if ledger.write(_owed, job, scope, token).changes != owed.changes:
                raise WriteConflict
            mirror.require_consent(may_adopt=owed.may_adopt)
            is_whole = ledger.read(selection_of, job.id).is_whole
            written, deleted, foreign = mirror.write(listed, may_delete=is_whole)
            Failpoint.BEFORE_SQL_COMMIT.reach()
        return owed.changes, {
            f"rows written to {table}": written,
            f"rows deleted from {table}": deleted,
            "rows of the table that batchmill has not written, and leaves alone": foreign,
        }
    return owed.changes, {"tables left as they were, since a part of the input would cut them": 1}


def _owed(db: Connection, job: JobRow, scope: Scope, token: str) -> SqlWrite:
    attempts.require_live(db, token)
    owed = sql_writes.of_job(db, job.id)
    if not (owed and sql_writes.are_shards_final(db, job.id, scope)):
        raise WriteConflict
    return owed


def check_sql_table(ledger: Ledger, job: JobRow, address: str, *, repair: bool) -> list[Damage]:
    table = reachable(address)
    if table.file and not table.file.exists() and not repair:
        return [Damage(table.name, address, "missing")]
    with table.connected(may_create=repair) as db:
        mirror = Mirror(db, table, owner_of(ledger, table))
        with mirror.locked():
            mirror.require_consent(may_adopt=False)
            try:
                found = list(mirror.differences(_shards_of(ledger, job)))
            except ShardReplaced:
                raise InputError(f"A job is writing {address}. Wait for it.") from None
            if found and repair:
                mirror.distrust()
    if found and repair:
        ledger.write(sql_writes.request, job.id)
    return [Damage(table.name if id_ is None else str(id_), address, why) for id_, why in found]


def _shards_of(ledger: Ledger, job: JobRow) -> ShardSet:
    """Those of all jobs that write the table."""
    checksums = {}
    for table_id in {row.table_id for row in ledger.read(scans.sources_of, job.id)}:
        for shard in ledger.read(shards.of_table, table_id or 0):
            file = Published(ledger, shard.id)
            if file.is_intact:
                checksums[shard.path] = file.checksum
            elif file.shard.writer:
                raise ShardReplaced
            elif file.is_there or file.shard.file_checksum:
                raise InputError(
                    f"{file.file}, which holds results, is missing or was changed. Give the "
                    f"command of job {file.shard.file_job_id} again."
                )
    return ShardSet(remap(job.output or ""), checksums)
