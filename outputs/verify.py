"""Checking a job against its output itself, whatever kind that is."""

import itertools
from collections.abc import Callable

from ..common.errors import InputError
from ..db import Ledger, scans, sql_writes, writes
from ..db.rows import JobRow
from ..storage.paths import remap
from ..storage.places import open_place
from ..tasks import Task
from .damage import REPLACED, Audit
from .files import check_files
from .tables.audit import TableAudit


def verify(
    ledger: Ledger,
    job: JobRow,
    task: Task | None,
    *,
    repair: bool,
    on_progress: Callable[[int], object],
) -> Audit:
    """Hash every artifact, and check every row. With `repair`, what is damaged becomes pending."""
    for location in {row.location for row in ledger.read(scans.sources_of, job.id)}:
        if not remap(location).parent.exists() and not open_place(remap(location)).is_reachable():
            raise InputError(f"{location} is not here. Mount it, or set BATCHMILL_PATH_MAP.")
    audit = check_files(ledger, job, repair=repair, on_progress=on_progress)
    own = sorted(ledger.read(writes.of_job, job.id), key=lambda write: write.table_id)
    for _, of_table in itertools.groupby(own, lambda write: write.table_id):
        table = TableAudit(ledger, job, list(of_table), task)
        for found in table.check(repair=repair):
            audit.checked += 1
            on_progress(audit.checked)
            audit.damaged += found
            audit.replaced += sum(damage.problem == REPLACED for damage in found)
        audit.reopened += table.mended
    # Mending a shard has the SQL table written anyway.
    if (sql_write := ledger.read(sql_writes.of_job, job.id)) and not audit.damaged:
        from .sql_table import check_sql_table

        audit.damaged += check_sql_table(ledger, job, sql_write.address, repair=repair)
        audit.checked += 1
        audit.reopened += repair and bool(audit.damaged)
    return audit
