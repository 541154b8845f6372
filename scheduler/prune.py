"""The files and rows whose records have left the input, and which of them may be deleted."""

import collections
import functools
from collections.abc import Iterator, Sequence

from sqlalchemy import Connection

from ..common.parallel import fan_out
from ..db import Ledger, artifacts, jobs, records, runs, scans, writes
from ..db.rows import ArtifactRow, RecordRow, RunRow
from ..db.runs import Listed
from ..db.schema import COUNTED, Mode, State
from ..storage.digests import checksum
from .freshness import Root, output_paths
from .paging import with_members
from .table_view import TableView

_DELETED_AT_ONCE = 256


def listed_by_others(ledger: Ledger, command: str, shard_id: int) -> set[str]:
    """The ids in a shard that other jobs count on. Jobs of the same command share our input."""
    same = [job.id for job in ledger.read(jobs.newest_first, command=command)]
    theirs = (
        run for run in ledger.read(runs.of_other_jobs, same, shard_id) if run.state in COUNTED
    )
    return {member.key for _, members in with_members(ledger, theirs) for member in members}


class Pruning:
    def __init__(self, ledger: Ledger, job_id: int, command: str) -> None:
        self._ledger, self._job_id, self._command = ledger, job_id, command
        self._theirs = functools.lru_cache(4)(functools.partial(listed_by_others, ledger, command))

    def rows(self, table: TableView, run: RunRow, departed: Sequence[Listed]) -> list[Listed]:
        """The departed records of a run whose rows exist, and that no other job counts on."""
        held, theirs = table.keys_held_by(run.shard_id), self._theirs(run.shard_id)
        return [member for member in departed if member.key in held and member.key not in theirs]

    def drop_rows(self, db: Connection, run: RunRow, members: Sequence[Listed], scan: str) -> None:
        places = {run.block_id: [member.position for member in members]}
        runs.set_state(db, runs.isolate(db, places, [State.GONE]), mode=Mode.PRUNE)
        writes.request(db, self._job_id, [run.shard_id], scan=scan)

    def files(self, root: Root, departed: Sequence[RecordRow]) -> list[ArtifactRow]:
        """The files that these records made, if unchanged and if no other job counts on them."""
        owners = {path: row for row in departed for path in output_paths(row.outputs)}
        known = self._ledger.read(artifacts.at, root.id or 0, root.listing.present(list(owners)))
        ours = [
            artifact
            for path, artifact in known.items()
            if artifact.key == owners[path].key
            and (artifact.job_id == self._job_id or artifact.digest == owners[path].digest)
        ]
        ours = self._ledger.read(self._unclaimed, root, ours)
        verdicts = fan_out(lambda file: _may_delete(root, file), ours)
        return [file for file, may_delete in zip(ours, verdicts, strict=True) if may_delete]

    def _unclaimed(self, db: Connection, root: Root, files: list[ArtifactRow]) -> list[ArtifactRow]:
        same = {job.id for job in jobs.newest_first(db, command=self._command)} - {self._job_id}
        keys, claimed = {file.key for file in files}, collections.defaultdict(set)
        for job_id in scans.jobs_in_root(db, root.id or 0) - same - {self._job_id} if files else ():
            for key, row in records.by_key(db, job_id, keys).items():
                if row.state in COUNTED:
                    claimed[key].update(output_paths(row.outputs))
        return [file for file in files if file.path not in claimed[file.key]]

    def delete_files(self, root: Root, files: Sequence[ArtifactRow]) -> int:
        return sum(self._ledger.write(self._delete, root, some) for some in _chunks(files))

    def _delete(self, db: Connection, root: Root, files: list[ArtifactRow]) -> int:
        """Takes the lock of a fence, so that no attempt is publishing these paths."""
        assert root.id
        artifacts.lock_root(db, root.id)
        now = artifacts.at(db, root.id, [file.path for file in files])
        files = [file for file in files if now.get(file.path) == file]
        files = [file for file in self._unclaimed(db, root, files) if not file.in_flight]
        paths = [file.path for file in files]
        root.output.delete(paths)
        artifacts.remove(db, root.id, paths)
        return len(paths)


def _may_delete(root: Root, artifact: ArtifactRow) -> bool:
    """A file that someone has edited since its commit stays."""
    if artifact.checksum is None:  # Its worker was killed before the commit.
        return True
    try:
        return checksum(root.output.root / artifact.path).digest == artifact.checksum
    except FileNotFoundError:
        return False


def _chunks(files: Sequence[ArtifactRow]) -> Iterator[list[ArtifactRow]]:
    for first in range(0, len(files), _DELETED_AT_ONCE):
        yield list(files[first : first + _DELETED_AT_ONCE])
