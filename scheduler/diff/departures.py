"""The files and rows whose records have left the input, and their way out of the output."""

import collections
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from sqlalchemy import Connection

from ...common.failpoints import Failpoint
from ...db import Ledger, artifacts, records, runs, scans, stored_files, writes
from ...db.paging import with_members
from ...db.records import output_paths
from ...db.rows import ArtifactRow, JobRow, RecordRow, RunRow
from ...db.schema import COUNTED, LISTED, Mode, State
from ...outputs.outdated import move_away
from ...results.files import copy_to_store
from ...storage.formats.chunk import Listed
from ..job_spec import JobSpec
from ..scan.reading import InputReader
from ..scan.row_changes import set_aside
from .freshness import Root
from .table_view import TableView

Keyed = TypeVar("Keyed", RecordRow, Listed)

_FILES_AT_ONCE = 256


@dataclass
class DepartedFiles:
    root: Root
    records: list[RecordRow]
    is_kept: bool
    artifacts: list[ArtifactRow] = field(default_factory=list)
    """Those that are still in the output, and that no other job counts on."""


@dataclass
class DepartedRows:
    table: TableView
    run: RunRow
    members: list[Listed]
    is_kept: bool
    published: list[Listed] = field(default_factory=list)
    """Those that are still in their shard, and that no other job counts on."""


class Departures:
    """A diff adds what it has found, of its own job and of others that have read its input."""

    def __init__(self, ledger: Ledger, spec: JobSpec, job_id: int, input_: InputReader) -> None:
        self._ledger, self._spec, self._job_id, self._input = ledger, spec, job_id, input_
        self.files: list[DepartedFiles] = []
        self.rows: list[DepartedRows] = []
        self._gone: set[tuple[int, str]] = set()
        """The job and key of each record."""
        self._claimed: set[str] = set()
        self._jobs = {job.id: job for job in spec.siblings}
        self._same_command = {job_id} | {
            job.id for job in spec.siblings if job.command == spec.fields["command"]
        }

    def add_records(self, root: Root, rows: Sequence[RecordRow]) -> None:
        for was_kept in (False, True):
            alike = [row for row in rows if _was_kept(row) == was_kept]
            for some, is_kept in self._by_fate(alike, was_kept):
                self._gone.update((row.job_id, row.key) for row in some)
                self.files.append(DepartedFiles(root, some, is_kept))

    def add_rows(self, table: TableView, run: RunRow, members: list[Listed]) -> None:
        for some, is_kept in self._by_fate(members, _was_kept(run)):
            self._gone.update((run.job_id, member.key) for member in some)
            self.rows.append(DepartedRows(table, run, some, is_kept))

    def _by_fate(self, departed: list[Keyed], was_kept: bool) -> Iterator[tuple[list[Keyed], bool]]:
        """Those that are to leave the output, and those that --append is to keep from now on."""
        settings, keys = self._spec.settings, [each.key for each in departed]
        may_stay = bool(keys) and (settings.append or was_kept) and not settings.prune
        staying = set(keys) - self._input.outdated(keys) if may_stay else set()
        if leaving := [each for each in departed if each.key not in staying]:
            yield leaving, False
        if staying and not was_kept:
            yield [each for each in departed if each.key in staying], True

    def find_in_output(self) -> None:
        for each in self.files:
            each.artifacts = self._artifacts_of(each)
        listed_by_others = functools.lru_cache(4)(self._listed_by_others)
        for rows in self.rows:
            theirs = listed_by_others(rows.run.shard_id)
            self._claimed.update(member.key for member in rows.members if member.key in theirs)
            held = rows.table.published(rows.run.shard_id).rows
            rows.published = [m for m in rows.members if m.key in held and m.key not in theirs]

    def _listed_by_others(self, shard_id: int) -> set[str]:
        theirs = self._ledger.read(runs.of_other_jobs, self._same_command, shard_id)
        listed = with_members(self._ledger, (run for run in theirs if run.state in COUNTED))
        return {
            m.key for run, some in listed for m in some if (run.job_id, m.key) not in self._gone
        }

    def _artifacts_of(self, departed: DepartedFiles) -> list[ArtifactRow]:
        root, owners = (
            departed.root,
            {p: r for r in departed.records for p in output_paths(r.outputs)},
        )
        known = self._ledger.read(artifacts.at, root.id or 0, root.listing.present(list(owners)))
        made = [
            artifact
            for path, artifact in known.items()
            if artifact.key == owners[path].key
            and (artifact.job_id == owners[path].job_id or artifact.digest == owners[path].digest)
        ]
        unclaimed = self._ledger.read(self._unclaimed, root, made)
        self._claimed |= {each.key for each in made} - {each.key for each in unclaimed}
        return unclaimed

    def _unclaimed(self, db: Connection, root: Root, files: list[ArtifactRow]) -> list[ArtifactRow]:
        keys, claimed = {file.key for file in files}, collections.defaultdict(set)
        for job_id in scans.jobs_in_root(db, root.id or 0) - self._same_command if files else ():
            for key, row in records.by_key(db, job_id, keys).items():
                if row.state in COUNTED and (job_id, key) not in self._gone:
                    claimed[key].update(output_paths(row.outputs))
        return [file for file in files if file.path not in claimed[file.key]]

    @property
    def unwanted_keys(self) -> set[str]:
        """Those that no other job counts on."""
        return {key for _, key in self._gone} - self._claimed

    @property
    def leaving(self) -> list[str]:
        """The keys of the records that still have something in the output."""
        of_files = (artifact.key for each in self.files for artifact in each.artifacts)
        of_rows = (member.key for each in self.rows for member in each.published)
        return list(dict.fromkeys([*of_files, *of_rows]))

    def count_before(self, own: JobRow | None) -> int:
        """How many records the input had, by the job that listed most."""
        totals = collections.Counter(
            {job.id: job.total for job in (*self._jobs.values(), *filter(None, [own]))}
        )
        # Another scan has taken these out of their job's total, but not yet out of the output.
        for each in self.files:
            keys = {artifact.key for artifact in each.artifacts}
            totals.update(r.job_id for r in each.records if r.state == State.GONE and r.key in keys)
        for rows in self.rows:
            totals[rows.run.job_id] += len(rows.published) * (rows.run.state == State.GONE)
        return max((totals[job_id] for job_id, _ in self._gone), default=0)

    def apply(self, scan: str) -> None:
        """Take them out of the output, unless --append keeps them."""
        self._set_aside_in_other_jobs()
        for files in self.files:
            if files.is_kept:
                self._ledger.write(records.keep_gone, [row.id for row in files.records])
            else:
                self._remove_files(files.root, files.artifacts)
            if self._spec.settings.prune:
                paths = [path for row in files.records for path in output_paths(row.outputs)]
                there = files.root.output.holding(paths)
                bare = [r.id for r in files.records if there.isdisjoint(output_paths(r.outputs))]
                self._ledger.write(records.drop_gone, bare)
        for rows in self.rows:
            if rows.published or self._spec.settings.prune:
                self._ledger.write(self._remove_rows, rows, scan)

    def _set_aside_in_other_jobs(self) -> None:
        def in_ledger(db: Connection, job_id: int, change: functools.partial[None]) -> None:
            change(db)
            scans.distrust_sources(db, job_id)

        for files in self.files:
            if theirs := [
                r for r in files.records if r.state in LISTED and r.job_id != self._job_id
            ]:
                change = functools.partial(records.set_aside, unmet=theirs, state=State.GONE)
                self._ledger.write(in_ledger, theirs[0].job_id, change)
        for rows in self.rows:
            if rows.run.state in LISTED and rows.run.job_id != self._job_id:
                change = functools.partial(set_aside, places=_places(rows.run, rows.members))
                self._ledger.write(in_ledger, rows.run.job_id, change)

    def _remove_rows(self, db: Connection, rows: DepartedRows, scan: str) -> None:
        settings, shard_id = self._spec.settings, rows.run.shard_id
        if settings.prune:
            unpublished = [*{*rows.members} - {*rows.published}]
            runs.remove(db, runs.isolate(db, _places(rows.run, unpublished), [State.GONE]))
        ids = runs.isolate(db, _places(rows.run, rows.published), [State.GONE])
        if rows.is_kept:
            runs.set_state(db, ids, is_kept=True, mode=Mode.COMPUTE)
        elif ids:
            runs.set_state(db, ids, is_kept=False, mode=Mode.PRUNE if settings.prune else Mode.MOVE)
            values = {"scan": scan, "schema": rows.table.schema_digest}
            consent = {"may_overwrite": True} if settings.overwrite else {}
            writes.register(db, self._job_id, {shard_id: None}, **values, **consent)
            writes.request(db, self._job_id, [shard_id])

    def _remove_files(self, root: Root, files: list[ArtifactRow]) -> None:
        for some in _chunks(files):
            stored, edited = copy_to_store(self._ledger, root.output.root, some)
            self._ledger.write(stored_files.add, stored)
            Failpoint.AFTER_FILES_STORED.reach()
            if edited:  # The store could not give these back.
                spec, paths = self._spec, [each.path for each in edited]
                move_away(self._ledger, root.output, paths, spec.fields["target"], spec.recipe)
            self._ledger.write(self._delete, root, some)

    def _delete(self, db: Connection, root: Root, files: list[ArtifactRow]) -> None:
        """Takes the lock of a fence, so that no attempt is publishing these paths."""
        assert root.id
        artifacts.lock_root(db, root.id)
        now = artifacts.at(db, root.id, [file.path for file in files])
        files = [file for file in files if now.get(file.path) == file]
        paths = [file.path for file in self._unclaimed(db, root, files) if not file.in_flight]
        root.output.delete(paths)
        artifacts.remove(db, root.id, paths)


def _was_kept(row: RecordRow | RunRow) -> bool:
    return row.state == State.GONE and bool(row.is_kept)


def _places(run: RunRow, members: Sequence[Listed]) -> runs.Positions:
    return {run.chunk_id: [member.position for member in members]} if members else {}


def _chunks(files: Sequence[ArtifactRow]) -> Iterator[list[ArtifactRow]]:
    for first in range(0, len(files), _FILES_AT_ONCE):
        yield list(files[first : first + _FILES_AT_ONCE])
