"""A job's artifacts as the ledger has them, and as they really are."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from sqlalchemy import Connection

from ...common.errors import InputError
from ...common.secrets import redact
from ...db import Ledger, artifacts, records, scans, sql_writes, writes
from ...db.paging import pages, runs_of, with_members
from ...db.rows import ArtifactRow, JobRow, RecordOrRun
from ...db.schema import State
from ...storage.digests import checksum
from ...storage.paths import remap
from ...storage.places import open_place
from ...tasks import Task
from ...tasks.models.pins import revision_of
from ..diff.findings import output_paths
from .results import reason_dropped
from .row_audit import REPLACED, Damage, TableAudit

_HASHING_THREADS = 8


class ManifestRow(NamedTuple):
    key: str
    path: str | None
    bytes: int | None
    checksum: str | None
    state: str
    adopted: bool
    model_revision: str | None
    error: str | None


@dataclass
class Audit:
    checked: int = 0
    damaged: list[Damage] = field(default_factory=list)
    replaced: int = 0
    """How many of the damaged now belong to another job. Repair leaves those alone."""
    reopened: int = 0

    def add(self, other: "Audit") -> None:
        self.checked += other.checked
        self.damaged += other.damaged
        self.replaced += other.replaced
        self.reopened += other.reopened


class _Item(NamedTuple):
    """A record, and one of its artifacts or its shard."""

    row: RecordOrRun
    """The record's own row, or that of its run."""
    key: str
    digest: str
    root_id: int
    location: str
    path: str | None
    artifact: ArtifactRow | None


def _items(
    ledger: Ledger, job_id: int, states: Collection[State], *, rows: bool
) -> Iterator[list[_Item]]:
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
                _Item(*each, root_id, location, path, known.get(path or "")) for each, path in pairs
            ]


def manifest(ledger: Ledger, job: JobRow) -> Iterator[ManifestRow]:
    pin = next(iter(job.pins.values()), None)
    revision = revision_of(pin) if pin else None
    for items in _items(ledger, job.id, list(State), rows=True):
        for item in items:
            row, state, artifact = item.row, item.row.state, item.artifact
            if state not in (State.DONE, State.GONE):
                artifact = None
            is_replaced = state == State.DONE and artifact and _is_replaced(item, job)
            reason = reason_dropped(row.result) if state == State.DONE else None
            yield ManifestRow(
                key=item.key,
                path=item.path and f"{item.location}/{item.path}",
                bytes=artifact.size if artifact else None,
                checksum=artifact.checksum if artifact else None,
                state="replaced" if is_replaced else "dropped" if reason else state,
                adopted=bool(artifact and artifact.adopted),
                model_revision=None if is_replaced else revision,
                error=(why := row.error or reason) and redact(why).partition("\n")[0],
            )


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
    audit = Audit()
    with ThreadPoolExecutor(_HASHING_THREADS) as threads:
        for items in _items(ledger, job.id, [State.DONE], rows=False):
            items = [item for item in items if item.row.outputs]
            damaged = []
            for item, problem in zip(items, threads.map(_problem, items), strict=True):
                audit.checked += 1
                on_progress(audit.checked)
                if _is_replaced(item, job):
                    problem = REPLACED
                    audit.replaced += 1
                elif problem:
                    damaged.append(item)
                if problem:
                    audit.damaged.append(Damage(item.key, f"{item.location}/{item.path}", problem))
            if repair and damaged:
                audit.reopened += ledger.write(_reopen, damaged)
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
        from .sql_audit import check_sql_table

        audit.damaged += check_sql_table(ledger, job, sql_write.address, repair=repair)
        audit.checked += 1
        audit.reopened += repair and bool(audit.damaged)
    return audit


def _is_replaced(item: _Item, job: JobRow) -> bool:
    artifact, is_member = item.artifact, not item.row.outputs
    return artifact is not None and (
        artifact.recipe != job.recipe or not (is_member or artifact.digest == item.digest)
    )


def _problem(item: _Item) -> str | None:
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


def _reopen(db: Connection, damaged: Sequence[_Item]) -> int:
    artifacts.distrust(db, damaged[0].root_id, [item.path or "" for item in damaged])
    return records.reopen(db, {item.row.id for item in damaged})
