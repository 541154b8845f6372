"""A table or a folder of shards as a scan finds it: its schema, files and ids."""

import contextlib
import fnmatch
import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

from ...common.errors import InputError
from ...common.parallel import fan_out
from ...db import Ledger, artifacts, jobs, packs, runs, scans, shards, writes
from ...db.packs import UNPROVEN
from ...db.paging import with_members
from ...db.rows import PackRow, ShardRow, WriteProgressRow
from ...db.schema import State
from ...outputs.known import output_at
from ...outputs.tables import adoption
from ...outputs.tables.adoption import Found
from ...outputs.tables.published import Published
from ...results.lookup import StoredResults, results_in_tables
from ...results.reading import file_of
from ...results.writing import has_other_text_columns
from ...storage.digests import digest_value, signature_of_files
from ...storage.hashing import HashIndex, paired
from ...storage.paths import STAGING_FOLDER, path_problem, remap
from ...storage.places import open_place
from ...storage.scratch import Scratch
from ...tasks import Source
from ..job_spec import JobSpec
from ..scan.placing import refuse_to_replace_an_input
from ..scan.reading import is_whole_table
from ..status.status_reader import is_at_work
from .findings import Reason, how_recipes_differ
from .freshness import Root, still_writing
from .handover import Handover
from .other_jobs import SameInput
from .verdicts import Standing

_CACHED_SHARDS = 8
_KEPT, _KEPT_TYPES = "--keep-columns", "types"


class Contents(NamedTuple):
    """What lies at a shard's path."""

    checksum: str | None
    recipe: str | None
    conflict: Reason | None
    """Why the job needs consent to replace it."""
    needs_write: bool = False
    """Whether the file is not as a write has left it, or as this job would."""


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
        same_input: SameInput,
        *,
        closely: bool,
    ) -> None:
        """With `closely`, the files to take over are read to their last row."""
        self._ledger, self._spec, self._job_id = ledger, spec, job_id
        self._same_input = same_input
        self.root, self.name = root, source.gathered_into or ""
        self.is_whole = is_whole_table(source)
        if why := path_problem(self.name if self.is_whole else self.name.format("0")):
            raise InputError(f'The output cannot be named "{self.name}": {why}.')
        # List the files before reading the ledger, so that none of ours can look unknown.
        files = self._list_files()
        root.id = root.id or ledger.read(scans.root_ids).get(root.location)
        if self.is_whole:
            refuse_to_replace_an_input(ledger, spec, root, self.name)
        self.row = ledger.read(shards.tables_in, root.id or 0).get(self.name)
        self.id = self.row.id if self.row else 0
        self.shards: dict[int, ShardRow] = {}
        self._paths: set[str] = set()
        self._shard_ids, self._unindexed = Scratch(1), []
        self._extensions: dict[int, int] = {}
        self.filling: Filling | None = None
        """A new shard with room left, of a scan that gets its records a few at a time."""
        self.touched: set[int] = set()
        """The shards that the job has records for, as far as those have changed."""
        self._contents: dict[int, Contents] = {}
        self.published = functools.lru_cache(_CACHED_SHARDS)(functools.partial(Published, ledger))
        self.published_labels = functools.lru_cache(_CACHED_SHARDS)(self._labels_in)
        self.held_by_other_inputs = functools.lru_cache(_CACHED_SHARDS)(self._rows_of_other_inputs)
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
        self._others = [
            job
            for job_id in sorted(ledger.read(scans.jobs_on_table, self.id) - {job_id})
            if (job := ledger.read(jobs.get, job_id))
        ]
        self._other_writers = [
            j.id for j in self._others if j.recipe != spec.recipe and is_at_work(ledger, j)
        ]
        """The jobs that are writing here with another recipe."""
        self.differences: list[str] = []
        """How the folder's schema differs from the job's."""
        self._is_free_change = False
        self.schema = self._settle_schema(source)
        self.with_other_columns: set[int] = set()
        """The job's shards whose kept columns, or whose columns of text, are to change."""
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
            self._paths.add(shard.path)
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
        unknown, task = sorted(files - known), self._spec.task
        # Old releases dropped a forgotten job's shards from the ledger, but not their artifacts.
        # Those are taken over unasked, by their labels.
        forgotten = self._ledger.read(artifacts.at, self.root.id or 0, unknown)
        for path in unknown:
            found = None
            if self._spec.settings.adopt or (path in forgotten and not self.is_whole):
                root = self.root.output.root
                found = adoption.examine(task, root, path, is_table=self.is_whole, closely=closely)
            if found and (found.recipe != UNPROVEN or self._spec.settings.adopt):
                self.found.append(found)
            elif path not in self._paths and not self.is_whole:
                self.strays.append(path)
        self._forgotten_recipes = {path: row.recipe for path, row in forgotten.items()}

    def _settle_schema(self, source: Source) -> dict[str, Any] | None:
        if source.schema is None:
            return None
        self._refuse_other_formats()
        held = [found.schema for found in self.found if found.schema]
        is_in_use = any(s.file_recipe and s.path in self._present for s in self.shards.values())
        if (
            self.row
            and self.row.schema
            and (is_in_use or self._has_work() or self._other_writers or self.own)
        ):
            held.insert(0, self.row.schema)
        ours = {"task": self._spec.task.name, "model": self._spec.models}
        has_unlabelled = len(self._present) > len(self.strays)
        schema = ours | source.schema(next(iter(held), {} if has_unlabelled else None))
        if any(write.schema is None for write in self.own.values()):
            return None  # The job is older than schemas.
        theirs = next((each for each in held if each != schema), None)
        if theirs and self._other_writers:
            raise still_writing(self._other_writers[0])
        if theirs and (is_in_use or self.found):
            names = [name for name in theirs | schema if theirs.get(name) != schema.get(name)]
            self.differences = [
                name if name == "model" else f"{name} ({theirs.get(name)}, not {schema.get(name)})"
                for name in names
                if name != _KEPT_TYPES
            ]
            # Other kept columns cost nothing, unless they put rows out that the input lacks.
            self._is_free_change = {*names} <= {_KEPT, _KEPT_TYPES} and not (
                self._other_inputs
                or self._spec.settings.append
                or self._ledger.read(runs.any_kept, list(self.shards))
            )
        return ours | source.schema(None) if theirs else schema

    def _has_work(self) -> bool:
        return any(is_at_work(self._ledger, job) for job in self._others)

    def _refuse_other_formats(self) -> None:
        pattern = self.name.format("*")
        alike = self.root.output.matching(pattern.rpartition(".")[0] + ".*")
        others = sorted(alike - set(fnmatch.filter(alike, pattern)))
        # Folders from before this rule may be mixed.
        if self._spec.job and (self.own or not others):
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
        if not self.differences or self._is_free_change or self._spec.settings.overwrite:
            return None
        return (
            f"{self.root.location} holds shards with another {' and '.join(self.differences)}. "
            "Choose another output, or pass --overwrite to replace them."
        )

    def _find_shards_to_check(self, own: Iterable[WriteProgressRow]) -> set[int]:
        own, found = list(own), set()
        signatures = fan_out(self._signature_of, [write.path for write in own])
        lacking = {pack.shard_id for pack in self._packs if pack.file and not self._is_usable(pack)}
        editions = {pack.shard_id: pack for pack in self._packs if not pack.file}
        for write, signature in zip(own, signatures, strict=True):
            is_as_left = signature and write.checksum and write.checksum == write.file_checksum
            awaits_first = write.checksum is None and write.changes > write.written
            may_lack = write.has_done and not (is_as_left or awaits_first)
            is_taken = (
                signature and write.file_recipe != self._spec.recipe and not write.may_overwrite
            )
            is_changed = is_as_left and signature != write.signature
            is_short = write.id in lacking and not is_as_left
            if may_lack or is_taken or is_changed or is_short:
                found.add(write.id)
            has_other_schema = write.schema not in (None, self.schema_digest)
            if has_other_schema or self._is_unlike(editions.get(write.id)):
                self.with_other_columns.add(write.id)
        return found | self.with_other_columns

    def _signature_of(self, path: str) -> str | None:
        with contextlib.suppress(FileNotFoundError):
            return (
                signature_of_files([self.root.output.root / path])
                if path in self._present
                else None
            )
        return None

    def _is_unlike(self, edition: PackRow | None) -> bool:
        return bool(edition and has_other_text_columns(edition, self._spec.fields["options"]))

    @functools.cached_property
    def _packs(self) -> list[PackRow]:
        listed = self._ledger.read(packs.of_tables, [self.id])
        return [pack for pack in listed if pack.recipe in (self._spec.recipe, UNPROVEN)]

    @functools.cached_property
    def _names_in(self) -> Callable[[str], set[str]]:
        return functools.cache(lambda store: set(open_place(remap(store)).names("")))

    def _is_usable(self, pack: PackRow) -> bool:
        """Whether its file is there. That of an edition may have been replaced since."""
        if pack.file:
            location, path = file_of(pack)
            return pack.is_migrated or path in self._names_in(location)
        shard = self.shards.get(pack.shard_id)
        if not (shard and shard.path in self._present):
            return False
        return pack.checksum == shard.file_checksum or self.published(shard.id).has(pack)

    @functools.cached_property
    def results(self) -> StoredResults:
        """The results of the job's recipe, as the scan first finds them."""
        unusable = {pack.id for pack in self._packs if not self._is_usable(pack)}
        lacking = {pack.shard_id for pack in self._packs if pack.file and pack.id in unusable}

        def list_packs() -> list[PackRow]:
            return [
                pack
                for pack in self._ledger.read(packs.of_tables, [self.id])
                if pack.recipe in (self._spec.recipe, UNPROVEN) and pack.id not in unusable
                if pack.file or pack.is_only_copy or pack.shard_id in lacking
            ]

        options = self._spec.fields["options"]
        return StoredResults(self._ledger, list_packs, options, reads_copies=True)

    @functools.cached_property
    def handover(self) -> Handover:
        spec, elsewhere = self._spec, None
        if other := spec.settings.reuse and self._ledger.read(output_at, spec.settings.reuse):
            ids, options = [table.id for table in other.tables], spec.fields["options"]
            elsewhere = results_in_tables(self._ledger, ids, options, spec.task, spec.recipe)
        return Handover(spec.task, self.results, elsewhere, is_table=self.is_whole)

    def standing_of(self, hashes: np.ndarray) -> np.ndarray:
        """What the store of a single table has for rows with these hashes of keys and digests."""
        shard_id, results = self.only_shard or 0, self.results
        contents = self.contents_of(self.only_shard)
        if shard_id <= 0 or contents.recipe == UNPROVEN:
            return np.full(hashes.shape[1], Standing.DOUBTFUL)
        numbers = results.find(paired(*hashes))
        needs_care = results.entries(numbers).notes.astype(bool) | bool(contents.conflict)
        standings, lacking = np.where(needs_care, Standing.DOUBTFUL, Standing.OWN), numbers < 0
        has_equal = self.handover.has_equal(hashes[1][lacking])
        standings[lacking] = np.where(has_equal, Standing.DOUBTFUL, Standing.NONE)
        return standings

    def forget_results(self) -> None:
        """They are large, and would stay until the collector finds this view's cycles."""
        for name in ("results", "handover"):
            vars(self).pop(name, None)

    def _labels_in(self, shard_id: int) -> HashIndex:
        """Those of the rows that a shard's file has from the job's recipe."""
        if shard_id < 0:
            return HashIndex([self._found_as(shard_id).entries().hashes("digest")])
        published = self.published(shard_id)
        is_ours = published.is_intact and published.is_of(self._spec.recipe)
        return HashIndex([published.entries().hashes("digest")] if is_ours else [])

    @functools.cached_property
    def _other_inputs(self) -> set[int]:
        """The sources of other jobs here that are not of this job's input."""
        return {
            source.id
            for job in self._others
            for source in self._ledger.read(scans.sources_of, job.id)
            if source.table_id == self.id and not self._same_input.overlaps(job, source)
        }

    def _rows_of_other_inputs(self, shard_id: int) -> dict[str, str]:
        """The digest of each row that another input has in a shard."""
        if self.is_whole or not self._other_inputs:
            return {}
        theirs = (
            run
            for run in self._ledger.read(runs.of_other_jobs, [self._job_id], shard_id)
            if run.source_id in self._other_inputs and (run.state == State.DONE or run.is_kept)
        )
        held = self.published(shard_id).rows
        listed = (member for _, members in with_members(self._ledger, theirs) for member in members)
        return {m.key: m.digest for m in listed if m.key in held and held[m.key].digest == m.digest}

    def free_path(self, position: int, keys: list[str]) -> str:
        """For a new shard. An adopted one may have its name, and none of its rows."""
        digest = digest_value(keys)
        while (path := self.name.format(f"{position:08d}-{digest[:8]}")) in self._paths:
            digest = digest_value(digest)
        return path

    def is_missing(self, shard_id: int) -> bool:
        return self.shards[shard_id].path not in self._present

    @property
    def may_conflict(self) -> bool:
        """Whether some of the job's records might replace another recipe's."""
        recipes = {s.file_recipe for s in self.shards.values() if s.path in self._present}
        recipes |= {found.recipe for found in self.found}
        is_unknown = self.is_whole and self._present and not self.shards
        is_shared = not self.is_whole and self._other_inputs
        return bool(self._other_writers or is_unknown or is_shared or recipes - {self._spec.recipe})

    def refuse_other_writers(self, shard_ids: Collection[int]) -> None:
        for job_id in self._other_writers:
            if any(write.id in shard_ids for write in self._ledger.read(writes.of_job, job_id)):
                raise still_writing(job_id)

    def shards_of(self, keys: Collection[str]) -> dict[str, int]:
        """The shard of each id that has one."""
        while self._unindexed:
            shard_id = self._unindexed.pop(0)
            if shard_id > 0:
                held = self._ledger.read(shards.keys_of, shard_id)
            else:
                held = [info.key for info in self._found_as(shard_id).rows]
            self._shard_ids.add((key, shard_id) for key in held)
        return {key: shard_id for key, (shard_id,) in self._shard_ids.get(keys).items()}

    def assume_taken_over(self) -> None:
        """Treat the found files as shards, under negative ids. A plan cannot register them."""
        self._unindexed += [-number for number in range(1, len(self.found) + 1)]
        for found in self.found:
            if found.recipe in (self._spec.recipe, UNPROVEN):
                self.results.add_unlisted(found.entries())

    def _found_as(self, shard_id: int) -> Found:
        return self.found[-shard_id - 1]

    @property
    def only_shard(self) -> int | None:
        """The id of the one shard of a table that is one file."""
        if self.found and self._unindexed[-1:] == [-1]:  # See `assume_taken_over`.
            return -1
        return next(iter(self.shards), None)

    def contents_of(self, shard_id: int | None) -> Contents:
        """What lies in a shard's place."""
        if shard_id is None:
            recipe = self._forgotten_recipes.get(self.name)
            return self._contents_with(None, recipe, is_there=self.name in self._present)
        if shard_id not in self._contents:
            self._contents[shard_id] = self._index(shard_id)
        return self._contents[shard_id]

    def _index(self, shard_id: int) -> Contents:
        if shard_id < 0:
            return self._contents_with(None, self._found_as(shard_id).recipe, is_there=True)
        file = self.published(shard_id)
        contents = self._contents_with(file.checksum, file.recipe, is_there=file.is_there)
        is_as_left = file.is_intact and file.signature == file.shard.signature
        return contents._replace(needs_write=not is_as_left or self._is_unlike(file.edition[0]))

    def _contents_with(self, digest: str | None, recipe: str | None, *, is_there: bool) -> Contents:
        conflict = None
        if is_there and not recipe:
            conflict = Reason.UNKNOWN_FILE
        elif is_there and recipe and recipe != self._spec.recipe:
            conflict = how_recipes_differ([recipe], self._spec.recipe)
        return Contents(digest, recipe, conflict)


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
