"""A job's per-record files as the ledger has them, and as they really are."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from sqlalchemy import Connection

from ..db import Ledger, artifacts, records, scans, writes
from ..db.paging import pages, runs_of, with_members
from ..db.records import output_paths
from ..db.rows import ArtifactRow, JobRow, RecordOrRun
from ..db.schema import State
from ..storage.digests import checksum
from ..storage.paths import remap
from .damage import REPLACED, Audit, Damage

_HASHING_THREADS = 8


class RecordFile(NamedTuple):
    """A record, and one of its artifacts or its shard."""

    row: RecordOrRun
    """The record's own row, or that of its run."""
    key: str
    digest: str
    root_id: int
    location: str
    path: str | None
    artifact: ArtifactRow | None


def record_files(
    ledger: Ledger, job_id: int, states: Collection[State], *, rows: bool
) -> Iterator[list[RecordFile]]:
    """Without `rows`, the records that have only a row in a table are left out."""
    sources = {row.id: row for row in ledger.read(scans.sources_of, job_id)}
    shard_paths = {write.id: write.path for write in ledger.read(writes.of_job, job_id)}
    columns = ("key", "source_id", "shard_id", "digest", "outputs", "error", "state", "result")
    single = (
        [(r, r.key, r.digest) for r in page] for page in pages(ledger, job_id, states, *columns)
    )
    some_runs = (run for run in runs_of(ledger, job_id, states) if rows or run.outputs)
    in_runs = (
        [(run, member.key, member.digest) for member in members]
        for run, members in with_members(ledger, some_runs)
    )
    for listed in itertools.chain(single, in_runs):
        for root_id, location in {(row.root_id, row.location) for row in sources.values()}:
            own = {row.id for row in sources.values() if row.root_id == root_id}
            pairs = [
                ((row, key, digest), path)
                for row, key, digest in listed
                if row.source_id in own
                for path in output_paths(row.outputs) or [shard_paths.get(row.shard_id or 0)]
            ]
            known = ledger.read(artifacts.at, root_id, {path for _, path in pairs if path})
            yield [
                RecordFile(*each, root_id, location, path, known.get(path or ""))
                for each, path in pairs
            ]


def check_files(
    ledger: Ledger, job: JobRow, *, repair: bool, on_progress: Callable[[int], object]
) -> Audit:
    audit = Audit()
    with ThreadPoolExecutor(_HASHING_THREADS) as threads:
        for items in record_files(ledger, job.id, [State.DONE], rows=False):
            items = [item for item in items if item.row.outputs]
            damaged = []
            for item, problem in zip(items, threads.map(_problem, items), strict=True):
                audit.checked += 1
                on_progress(audit.checked)
                if is_replaced(item, job):
                    problem = REPLACED
                    audit.replaced += 1
                elif problem:
                    damaged.append(item)
                if problem:
                    audit.damaged.append(Damage(item.key, f"{item.location}/{item.path}", problem))
            if repair and damaged:
                audit.reopened += ledger.write(_reopen, damaged)
    return audit


def is_replaced(item: RecordFile, job: JobRow) -> bool:
    artifact, is_member = item.artifact, not item.row.outputs
    return artifact is not None and (
        artifact.recipe != job.recipe or not (is_member or artifact.digest == item.digest)
    )


def _problem(item: RecordFile) -> str | None:
    try:
        found = checksum(remap(item.location) / (item.path or ""))
    except FileNotFoundError:
        return "missing"
    except OSError as error:
        return f"unreadable ({error.strerror})"
    if item.artifact is None or item.artifact.checksum is None:
        return "its checksum is unknown"
    if found.size != item.artifact.size:
        return f"{found.size:,} bytes in place of {item.artifact.size:,}"
    return None if found.digest == item.artifact.checksum else "its content has changed"


def _reopen(db: Connection, damaged: Sequence[RecordFile]) -> int:
    artifacts.distrust(db, damaged[0].root_id, [item.path or "" for item in damaged])
    return records.reopen(db, {item.row.id for item in damaged})
