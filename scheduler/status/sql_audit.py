"""The shards that a SQL table is to equal, and checking it against them."""

from ...common.errors import InputError
from ...db import Ledger, scans, shards, sql_writes
from ...db.rows import JobRow
from ...results.published import Published
from ...storage.paths import remap
from ...storage.sql.mirror import Mirror
from ...storage.sql.shard_set import ShardReplaced, ShardSet
from ..sql_places import owner_of, reachable
from .row_audit import Damage


def shards_of(ledger: Ledger, job: JobRow) -> ShardSet:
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


def check_sql_table(ledger: Ledger, job: JobRow, address: str, *, repair: bool) -> list[Damage]:
    table = reachable(address)
    if table.file and not table.file.exists() and not repair:
        return [Damage(table.name, address, "missing")]
    with table.connected(may_create=repair) as db:
        mirror = Mirror(db, table, owner_of(ledger, table))
        with mirror.locked():
            mirror.require_consent(may_adopt=False)
            try:
                found = list(mirror.differences(shards_of(ledger, job)))
            except ShardReplaced:
                raise InputError(f"A job is writing {address}. Wait for it.") from None
            if found and repair:
                mirror.distrust()
    if found and repair:
        ledger.write(sql_writes.request, job.id)
    return [Damage(table.name if id_ is None else str(id_), address, why) for id_, why in found]
