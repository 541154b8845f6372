"""Checking tables and shards row by row, from their files, and mending them."""

import collections
import contextlib
from collections.abc import Iterator, Sequence

from sqlalchemy import Connection

from ...db import Ledger, artifacts, packs, runs, shards, writes
from ...db.paging import with_members
from ...db.rows import JobRow, PackRow, ShardRow, WriteRow
from ...db.schema import State
from ...results.lookup import StoredResults, labels_of
from ...results.reading import salvaging
from ...storage.formats.entries import part_checksum
from ...storage.formats.label import PartInfo
from ...storage.paths import remap
from ...storage.places import open_place
from ...storage.scratch import Scratch
from ...tasks import Task
from ..damage import REPLACED, Damage
from ..outdated import move_away
from .published import Published


class TableAudit:
    """Checks one table or folder of shards. Without the `task`, it trusts the ledger."""

    def __init__(
        self, ledger: Ledger, job: JobRow, own: Sequence[WriteRow], task: Task | None
    ) -> None:
        self._ledger, self._job, self._table = ledger, job, own[0]
        self._own = {write.id: write for write in own}
        self._task = task if task and task.ungathers() else None
        self._output = open_place(remap(self._table.location))
        self._shard_ids: Scratch | None = None
        self.mended = 0
        """Records that were reopened, and files that are to be written again or were moved away."""

    def check(self, *, repair: bool) -> Iterator[list[Damage]]:
        """The flaws of each file. Other jobs' shards count too, since they may double a row."""
        # List the files before reading the ledger, so that none of ours can look foreign.
        names = self._names()
        every = self._ledger.read(shards.of_table, self._table.table_id)
        for shard in every:
            published = Published(self._ledger, shard.id, hashes=True)
            write = self._own.get(shard.id)
            is_owed = write and write.changes > write.written
            if published.shard.writer or not (
                published.is_there or (write and write.checksum and not is_owed)
            ):
                continue
            yield self._check_shard(published, write, repair)
        for path in sorted(names - {shard.path for shard in every}):
            yield self._check_stray(path, repair)

    def _names(self) -> set[str]:
        table = self._table
        return (
            set() if table.is_whole_table else self._output.matching(table.table_name.format("*"))
        )

    def _flaw(self, key: str, path: str, problem: str) -> Damage:
        return Damage(key, f"{self._table.location}/{path}", problem)

    def _check_stray(self, path: str, repair: bool) -> list[Damage]:
        if self._ledger.read(artifacts.at, self._table.root_id, [path]):
            return []  # A job that was since forgotten made it.
        if repair:
            move_away(self._ledger, self._output, [path], self._job.target, self._job.recipe)
            self.mended += 1
        return [self._flaw(path, path, "foreign: no job of this ledger made this shard")]

    def _check_shard(
        self, published: Published, write: WriteRow | None, repair: bool
    ) -> list[Damage]:
        shard, name = published.shard, published.shard.path
        if (
            published.is_there
            and not published.is_of(self._job.recipe)
            and published.recipe != self._job.recipe
        ):
            return [self._flaw(name, shard.path, REPLACED)] if write and write.checksum else []
        problem = _problem_of_file(published)
        if shard.is_whole_table:
            assert write
            if not problem and write.checksum not in (None, published.checksum):
                return [self._flaw(name, shard.path, REPLACED)]
            flaws, lost = [], {}
        else:
            sound, flaws = self._sound_rows(published)
            lost = self._find_lost(published, sound, flaws) if write else {}
        if problem:  # Damage to the whole file explains the flaws of its rows.
            flaws = [self._flaw(name, shard.path, problem)]
        if repair and any(flaw.problem != REPLACED for flaw in flaws):
            self.mended += 1 + self._ledger.write(self._mend, published.shard, lost)
        return flaws

    def _sound_rows(self, published: Published) -> tuple[dict[str, PartInfo], list[Damage]]:
        """The file's rows that match its edition and belong in it, and the flaws of the rest."""
        if not published.is_there:
            return {}, []
        if self._task:
            held = _rows_in(published, self._task)
        else:
            held = [(info.key, info) for info in published.rows.values() if published.is_intact]
        in_own_shard = set(self._ledger.read(shards.keys_of, published.shard.id))
        sound, problems = {}, {}
        for key, info in held:
            if key in sound or (key not in in_own_shard and self._has_shard(key)):
                problems[key] = "doubled"
            elif key not in in_own_shard:
                problems[key] = "foreign"
            elif info is None:
                problems[key] = "stale"
            else:
                sound[key] = info
        path = published.shard.path
        return sound, [
            self._flaw(k, path, f'the row "{k}" is {why}') for k, why in problems.items()
        ]

    def _has_shard(self, key: str) -> bool:
        if self._shard_ids is None:
            self._shard_ids = Scratch(0)
            for shard in self._ledger.read(shards.of_table, self._table.table_id):
                self._shard_ids.add(zip(self._ledger.read(shards.keys_of, shard.id)))
        return bool(self._shard_ids.get([key]))

    def _find_lost(
        self, published: Published, sound: dict[str, PartInfo], flaws: list[Damage]
    ) -> dict[int, list[int]]:
        """The job's done records that have no row, by chunk.

        Their flaws are appended to `flaws`.
        """

        def list_packs() -> list[PackRow]:
            listed = self._ledger.read(packs.of_shard, published.shard.id)
            return [pack for pack in listed if pack.file and pack.recipe == self._job.recipe]

        in_packs = StoredResults(self._ledger, list_packs, self._job.options)
        own = self._ledger.read(runs.of_shard, self._job.id, published.shard.id)
        lost, flawed = collections.defaultdict(list), {flaw.key for flaw in flaws}
        write, theirs = self._own[published.shard.id], None
        is_owed = write.changes > write.written
        for run, members in with_members(self._ledger, (r for r in own if r.state == State.DONE)):
            labels = labels_of([m.key for m in members], [m.digest for m in members])
            for member, is_packed in zip(members, in_packs.find(labels) >= 0, strict=True):
                row, key = sound.get(member.key), member.key
                if (row and row.digest == member.digest) or (is_owed and is_packed):
                    continue
                theirs = self._done_by_others(published.shard) if theirs is None else theirs
                if row and row.digest in theirs:
                    flaws.append(self._flaw(key, published.shard.path, REPLACED))
                    continue
                if not is_packed:
                    lost[run.chunk_id].append(member.position)
                if key not in flawed:
                    problem = f'the row "{key}" is {"stale" if row else "missing"}'
                    flaws.append(self._flaw(key, published.shard.path, problem))
        return lost

    def _done_by_others(self, shard: ShardRow) -> set[str]:
        theirs = self._ledger.read(runs.of_other_jobs, [self._job.id], shard.id)
        listed = with_members(self._ledger, (run for run in theirs if run.state == State.DONE))
        return {member.digest for _, members in listed for member in members}

    def _mend(self, db: Connection, shard: ShardRow, lost: runs.Positions) -> int:
        """Request a new write of the shard, from the store and from its own sound rows."""
        job_id = self._job.id
        artifacts.distrust(db, shard.root_id, [shard.path])
        writes.register(db, job_id, {shard.id: None}, must_rewrite=True)
        writes.request(db, job_id, [shard.id])
        return runs.reopen(db, lost)


def _rows_in(published: Published, task: Task) -> list[tuple[str, PartInfo | None]]:
    """The rows that a shard really holds. One comes without its info if it is not as noted."""
    rows, layout = [], published.edition[0].layout if published.edition else None
    with contextlib.nullcontext() if published.is_intact else salvaging():
        for key, part in task.read_back(published.file, layout):
            info = published.rows.get(key)
            is_sound = published.is_intact or (info and info.checksum == part_checksum(part or b""))
            rows.append((key, info if is_sound else None))
    return rows


def _problem_of_file(published: Published) -> str | None:
    shard = published.shard
    if not published.is_there:
        # A job that prunes the last row of a shard removes the file, and with it the recipe.
        is_emptied = not shard.is_whole_table and shard.file_recipe is None
        return None if is_emptied else "missing"
    if published.is_intact:
        return None
    size, noted = published.file.stat().st_size, shard.file_size
    return (
        f"{size:,} bytes in place of {noted:,}"
        if noted not in (None, size)
        else "its content has changed"
    )
