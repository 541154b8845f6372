"""A table or a folder of shards as a scan finds it: its schema, its files and the homes of ids."""

import fnmatch
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from ..common.errors import InputError
from ..db import Ledger, artifacts, jobs, scans, shards, writes
from ..db.rows import ShardRow, WriteProgressRow
from ..storage.digests import digest_value
from ..storage.outputs.inventory import PartInfo
from ..storage.paths import STAGING_FOLDER, path_problem
from ..storage.scratch import Scratch
from ..tasks import Source
from . import takeover
from .freshness import Reason, Root, how_recipes_differ, still_writing
from .job_spec import JobSpec
from .reading import is_whole_table
from .shard_parts import UNPROVEN, ShardParts
from .status_reader import is_at_work
from .takeover import Found


class Contents(NamedTuple):
    """What lies at a shard's path."""

    checksum: str | None
    recipe: str | None
    conflict: Reason | None
    """Why the job needs consent to replace it."""


class Filling(NamedTuple):
    shard_id: int
    keys: list[str]


class TableView:
    def __init__(
        self,
        ledger: Ledger,
        spec: JobSpec,
        job_id: int,
        source: Source,
        root: Root,
        *,
        closely: bool,
    ) -> None:
        """With `closely`, the files to take over are read to their last row."""
        self._ledger, self._spec, self._job_id = ledger, spec, job_id
        self.root, self.name = root, source.gathered_into or ""
        self.is_whole = is_whole_table(source)
        if why := path_problem(self.name if self.is_whole else self.name.format("0")):
            raise InputError(f'The output cannot be named "{self.name}": {why}.')
        # List the files before reading the ledger, so that none of ours can look unknown.
        files = self._list_files()
        root.id = root.id or ledger.read(scans.root_ids).get(root.location)
        self.row = ledger.read(shards.tables_in, root.id or 0).get(self.name)
        self.id = self.row.id if self.row else 0
        self.shards: dict[int, ShardRow] = {}
        self._homes, self._unindexed = Scratch(1), []
        self._extensions: dict[int, int] = {}
        self.filling: Filling | None = None
        """A new shard with room left, of a scan that gets its records a few at a time."""
        self._parts, self._contents = Scratch(2), dict[int, Contents]()
        self.refresh()
        own = ledger.read(writes.of_job, job_id)
        self.own = {write.id: write for write in own if write.table_id == self.id}
        self._present = files | root.output.holding(
            [
                shard.path
                for shard in self.shards.values()
                if shard.file_recipe and shard.path not in files
            ]
        )
        self.found: list[Found] = []
        self.strays: list[str] = []
        """Files that are named like shards, and that no job here has made."""
        self._sort_unknown(files, closely)
        self._rivals = self._find_rivals()
        self.differences: list[str] = []
        """How the folder's schema differs from the job's."""
        self.schema = self._settle_schema(source)
        self.shards_to_check = self._find_shards_to_check(self.own.values())
        """The shards that may lack rows which the job counts as done."""

    def _list_files(self) -> set[str]:
        if self.is_whole:
            return self.root.output.holding([self.name])
        return self.root.output.matching(self.name.format("*"))

    def refresh(self) -> None:
        """Learn of the shards that other scans have added."""
        for shard in self._ledger.read(shards.of_table, self.id, max(self.shards, default=0)):
            self.shards[shard.id] = shard
            self._unindexed.append(shard.id)
        before, self._extensions = self._extensions, self._ledger.read(shards.extended, self.id)
        self._unindexed += [id_ for id_, n in self._extensions.items() if n != before.get(id_)]

    def note_added(self, own: Collection[int]) -> None:
        """Learn of this scan's new shards.

        Their ids need no index, since a scan meets no id twice.
        """
        if own:
            self.refresh()
            self._unindexed = [shard_id for shard_id in self._unindexed if shard_id not in own]

    @property
    def shard_counts(self) -> shards.ShardCounts:
        last_id = max(self.shards, default=0)
        return shards.ShardCounts(len(self.shards), last_id, sum(self._extensions.values()))

    def _sort_unknown(self, files: set[str], closely: bool) -> None:
        known = {shard.path for shard in self.shards.values() if shard.file_recipe is not None}
        homes = {shard.path for shard in self.shards.values()}
        unknown, task = sorted(files - known), self._spec.task
        # A forgotten job's shards are taken over unasked: the ledger still has their artifacts, and
        # their labels have their inventories.
        forgotten = self._ledger.read(artifacts.at, self.root.id or 0, unknown)
        for path in unknown:
            found = None
            if self._spec.settings.adopt or (path in forgotten and not self.is_whole):
                root = self.root.output.root
                found = takeover.examine(task, root, path, is_table=self.is_whole, closely=closely)
            if found and (found.recipe != UNPROVEN or self._spec.settings.adopt):
                self.found.append(found)
            elif path not in homes and not self.is_whole:
                self.strays.append(path)
        self._forgotten_recipes = {path: row.recipe for path, row in forgotten.items()}

    def _find_rivals(self) -> list[int]:
        """The jobs that are writing here with another recipe."""
        ids = self._ledger.read(scans.jobs_on_table, self.id) - {self._job_id}
        others = [self._ledger.read(jobs.get, job_id) for job_id in sorted(ids)]
        others = [job for job in others if job and job.recipe != self._spec.recipe]
        return [job.id for job in others if is_at_work(self._ledger, job)]

    def _settle_schema(self, source: Source) -> dict[str, Any] | None:
        if source.schema is None:
            return None
        self._refuse_other_formats()
        held = [found.schema for found in self.found if found.schema]
        is_in_use = any(s.file_recipe and s.path in self._present for s in self.shards.values())
        has_waiting = self._ledger.read(shards.waiting_files, self.shards)
        if self.row and self.row.schema and (is_in_use or has_waiting or self._rivals or self.own):
            held.insert(0, self.row.schema)
        ours = {"task": self._spec.task.name, "model": self._spec.models}
        has_unlabelled = len(self._present) > len(self.strays)
        schema = ours | source.schema(next(iter(held), {} if has_unlabelled else None))
        if any(write.schema is None for write in self.own.values()):
            return None  # The job is older than schemas.
        theirs = next((each for each in held if each != schema), None)
        if theirs and self._rivals:
            raise still_writing(self._rivals[0])
        if theirs and (is_in_use or self.found):
            self.differences = [
                name if name == "model" else f"{name} ({theirs.get(name)}, not {schema.get(name)})"
                for name in theirs | schema
                if theirs.get(name) != schema.get(name)
            ]
        return ours | source.schema(None) if theirs else schema

    def _refuse_other_formats(self) -> None:
        pattern = self.name.format("*")
        alike = self.root.output.matching(pattern.rpartition(".")[0] + ".*")
        others = sorted(alike - set(fnmatch.filter(alike, pattern)))
        if self._spec.job:  # Folders from before this rule may be mixed.
            return
        if others:
            raise _another_format(self.root, f"shards such as {others[0]}")
        for job in self._spec.siblings:
            sources = self._ledger.read(scans.sources_of, job.id)
            has_files = job.done and any(row.table_id is None for row in sources)
            if has_files and set(self.root.output.names("")) - {STAGING_FOLDER, *alike}:
                raise _another_format(self.root, f"the files of job {job.id}")

    @property
    def schema_digest(self) -> str | None:
        return digest_value(self.schema) if self.schema else None

    @property
    def needs_setting_up(self) -> bool:
        if self.row is None or self.found or (self.is_whole and not self.shards):
            return True
        return self.schema not in (None, self.row.schema)

    def refusal(self) -> str | None:
        if not self.differences or self._spec.settings.overwrite:
            return None
        return (
            f"{self.root.location} holds shards with another {' and '.join(self.differences)}. "
            "Choose another output, or pass --overwrite to replace them."
        )

    def _find_shards_to_check(self, own: Iterable[WriteProgressRow]) -> set[int]:
        waiting = self._ledger.read(shards.waiting_files, self.own)
        hidden = {f"{STAGING_FOLDER}/{name}" for name in self.root.output.names(STAGING_FOLDER)}
        lacking_files = {
            row.shard_id for row in waiting if not (row.is_in_ledger or row.file in hidden)
        }
        found = set()
        for write in own:
            is_there = write.path in self._present
            is_as_left = is_there and write.checksum and write.checksum == write.file_checksum
            awaits_first = write.checksum is None and write.changes > write.written
            may_lack = write.has_done and not (is_as_left or awaits_first)
            is_taken = is_there and write.file_recipe != self._spec.recipe
            if may_lack or write.id in lacking_files or (is_taken and not write.may_overwrite):
                found.add(write.id)
        return found

    def is_missing(self, shard_id: int) -> bool:
        return self.shards[shard_id].path not in self._present

    @property
    def may_conflict(self) -> bool:
        """Whether some of the job's records might replace another recipe's."""
        recipes = {s.file_recipe for s in self.shards.values() if s.path in self._present}
        recipes |= {found.recipe for found in self.found}
        is_unknown = self.is_whole and self._present and not self.shards
        return bool(self._rivals or is_unknown or recipes - {self._spec.recipe})

    def refuse_rivals(self, shard_ids: Collection[int]) -> None:
        for job_id in self._rivals:
            if any(write.id in shard_ids for write in self._ledger.read(writes.of_job, job_id)):
                raise still_writing(job_id)

    def homes_of(self, keys: Collection[str]) -> dict[str, int]:
        """The home shard of each id that has one."""
        while self._unindexed:
            shard_id = self._unindexed.pop(0)
            if shard_id > 0:
                held = self._ledger.read(shards.keys_of, shard_id)
            else:
                held = [info.key for info in self._found_as(shard_id).parts()]
            self._homes.add((key, shard_id) for key in held)
        return {key: shard_id for key, (shard_id,) in self._homes.get(keys).items()}

    def assume_taken_over(self) -> None:
        """Treat the found files as shards, under negative ids. A plan cannot register them."""
        self._unindexed += [-number for number in range(1, len(self.found) + 1)]

    def _found_as(self, shard_id: int) -> Found:
        return self.found[-shard_id - 1]

    @property
    def only_shard(self) -> int | None:
        """The id of the one shard of a table that is one file."""
        if self.found and self._unindexed[-1:] == [-1]:  # See `assume_taken_over`.
            return -1
        return next(iter(self.shards), None)

    def contents_of(self, shard_id: int | None) -> Contents:
        """What lies in a shard's place. Its parts can be looked up from here on."""
        if shard_id is None:
            recipe = self._forgotten_recipes.get(self.name)
            return self._contents_with(None, recipe, is_there=self.name in self._present)
        if shard_id not in self._contents:
            self._contents[shard_id] = self._index(shard_id)
        return self._contents[shard_id]

    def _index(self, shard_id: int) -> Contents:
        if shard_id < 0:
            found = self._found_as(shard_id)
            if found.recipe in (self._spec.recipe, UNPROVEN):
                self._add_parts(found.parts(), is_published=True)
            return self._contents_with(None, found.recipe, is_there=True)
        shard_parts = ShardParts(self._ledger, shard_id, self._spec.recipe, self.root.output)
        if shard_parts.is_ours and shard_parts.is_intact:
            self._add_parts(shard_parts.published(), is_published=True)
        for file in shard_parts.waiting:
            self._add_parts(shard_parts.parts_in(file), is_published=False)
        return self._contents_with(
            shard_parts.checksum, shard_parts.recipe, is_there=shard_parts.is_there
        )

    def _contents_with(self, digest: str | None, recipe: str | None, *, is_there: bool) -> Contents:
        conflict = None
        if is_there and not recipe:
            conflict = Reason.UNKNOWN_FILE
        elif is_there and recipe and recipe != self._spec.recipe:
            conflict = how_recipes_differ([recipe], self._spec.recipe)
        return Contents(digest, recipe, conflict)

    def keys_held_by(self, shard_id: int) -> set[str]:
        shard_parts = ShardParts(self._ledger, shard_id, self._spec.recipe, self.root.output)
        return set(shard_parts.published_by_key) if shard_parts.is_ours else set()

    def _add_parts(self, parts: Iterable[PartInfo], *, is_published: bool) -> None:
        self._parts.add((info.slot, info.result, is_published) for info in parts)

    def parts(self, slots: Collection[str]) -> Mapping[str, tuple[str | None, bool]]:
        """The finished parts among these, each with its result and whether it is published."""
        return self._parts.get(slots)


def refuse_files_among_shards(ledger: Ledger, spec: JobSpec, root: Root) -> None:
    for table in ledger.read(shards.tables_in, root.id or 0).values():
        is_alike = table.schema and table.schema["task"] == spec.task.name
        if is_alike and (names := root.output.matching(table.name.format("*"))):
            raise _another_format(root, f"shards such as {min(names)}")


def _another_format(root: Root, what: str) -> InputError:
    return InputError(
        f"{root.location} holds {what}, which are of another format. "
        "Give the --format that made them, or choose another output."
    )
