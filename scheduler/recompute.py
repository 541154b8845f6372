"""Having finished records computed again, although nothing about them has changed."""

import collections
import re
from collections.abc import Callable, Sequence

import numpy as np
from sqlalchemy import Connection

from ..common.errors import InputError
from ..db import Ledger, artifacts, packs, records, runs, scans, writes
from ..db.chunks import ChunkReader
from ..db.paging import pages, with_members
from ..db.records import output_paths
from ..db.rows import JobRow, PackRow, RecordOrRun, WriteRow
from ..db.schema import State
from ..results import upkeep
from ..results.lookup import StoredResults, labels_of
from ..storage.hashing import HashIndex
from .controls import tell_later_steps
from .recovery import recover
from .status.status_reader import status_of


def recompute(ledger: Ledger, job: JobRow, matching: str) -> int:
    """Reopen the done records whose key, or whose data as JSON, matches. Gives their number."""
    try:
        search = re.compile(matching).search
    except re.error as error:
        raise InputError(f"--matching {matching} is no regular expression: {error}.") from error
    recover(ledger)
    if not ledger.read(status_of, job.id).is_at_rest:
        raise InputError(f"Job {job.id} is not over. First wait for it: batchmill wait {job.id}")
    # Tell them beforehand too, so that a kill in between leaves no later step looking finished.
    tell_later_steps(ledger, job.id)
    count = _reopen_matching(ledger, job, search)
    tell_later_steps(ledger, job.id)
    return count


def _reopen_matching(ledger: Ledger, job: JobRow, search: Callable[[str], object]) -> int:
    roots = {row.id: row.root_id for row in ledger.read(scans.sources_of, job.id)}
    count, reader = 0, ChunkReader(ledger)
    for rows in pages(ledger, job.id, [State.DONE], "key", "data", "outputs", "source_id"):
        chosen = [row for row in rows if search(row.key) or search(row.data)]
        count += ledger.write(_reopen_records, job, chosen, roots)
    for write in ledger.read(writes.of_job, job.id):
        done = [r for r in ledger.read(runs.of_shard, job.id, write.id) if r.state == State.DONE]
        places, chosen, with_files = collections.defaultdict(list), [], []
        for run, members in with_members(ledger, done):
            data = reader.of(run).data(run)
            for member in members:
                if search(member.key) or search(data[member.position]):
                    places[run.chunk_id].append(member.position)
                    chosen.append(member)
                    if run.outputs:
                        with_files.append(run)
        if places:
            ledger.write(_distrust_files, job, with_files, roots)
            if write.file_recipe not in (None, job.recipe):
                raise _replaced(job, write.path)
            ledger.write(writes.request, job.id, [write.id], must_rewrite=True)
            _erase(
                ledger, job, write, labels_of([m.key for m in chosen], [m.digest for m in chosen])
            )
            count += ledger.write(runs.reopen, places)
    return count


def _distrust_files(
    db: Connection, job: JobRow, rows: Sequence[RecordOrRun], roots: dict[int, int]
) -> None:
    for source_id in {row.source_id for row in rows}:
        paths = [
            path for row in rows if row.source_id == source_id for path in output_paths(row.outputs)
        ]
        known = artifacts.at(db, roots[source_id], paths)
        if other := next((path for path, row in known.items() if row.recipe != job.recipe), None):
            raise _replaced(job, other)
        artifacts.distrust(db, roots[source_id], paths)


def _reopen_records(
    db: Connection, job: JobRow, rows: Sequence[RecordOrRun], roots: dict[int, int]
) -> int:
    _distrust_files(db, job, rows, roots)
    return records.reopen(db, [row.id for row in rows])


def _erase(ledger: Ledger, job: JobRow, write: WriteRow, labels: np.ndarray) -> None:
    """The first result for a record stands, so it must go. So must its copies."""

    def list_packs() -> list[PackRow]:
        return [pack for pack in ledger.read(packs.of_shard, write.id) if pack.recipe == job.recipe]

    results = StoredResults(ledger, list_packs, job.options, reads_copies=True)
    chosen = HashIndex([results.entries(results.find(labels)).hashes("content")])
    exact = HashIndex([labels])
    upkeep.erase(
        ledger,
        list_packs,
        lambda _, each: chosen.has(each.hashes("content")) | exact.has(each.hashes("digest")),
    )


def _replaced(job: JobRow, path: str) -> InputError:
    return InputError(
        f"{path} is no longer job {job.id}'s: another model or other options made it. "
        "Name the job that did."
    )
