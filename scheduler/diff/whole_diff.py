"""What a diff can tell only at the end of its input: which records have left, and which stay."""

import collections
import functools
import itertools
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from ...db import artifacts, records, runs, scans
from ...db.chunks import ChunkReader
from ...db.paging import pages, with_members
from ...db.rows import JobRow, RecordRow, RunRow, ShardRow, SourceRow
from ...db.schema import LISTED, State
from ...results.lookup import labels_of
from ...storage.formats.chunk import Listed
from ...storage.formats.label import PartInfo
from ...storage.hashing import HashIndex, hashes_of
from ...storage.paths import to_path
from .departures import Departures
from .diff import InputDiff
from .freshness import Root
from .table_view import TableView

_DEPARTED_COLUMNS = (
    "job_id",
    "source_id",
    "position",
    "key",
    "digest",
    "files",
    "outputs",
    "state",
    "is_kept",
)


class WholeDiff(InputDiff):
    @functools.cached_property
    def departures(self) -> Departures:
        return Departures(self.ledger, self.spec, self.job_id, self.input)

    @property
    def _unread_sources(self) -> set[int]:
        """Those that are in the input, and that the ledger has as they are."""
        read = {reading.name for reading in self.readings}
        return {self.known[name].id for name in (self.known.keys() & self.sources.keys()) - read}

    @abstractmethod
    def on_departed(self, rows: Sequence[RecordRow], state: State) -> None:
        """Act on single records that are no longer where they were."""

    def find_departed(self) -> None:
        """Find the single records that were not met. Under a selection they may only have moved."""
        if not self.known:
            return
        gone_sources = {row.id for name, row in self.known.items() if name not in self.sources}
        read_sources = {reading.id for reading in self.readings}
        if self.settings.selects_all:
            gone_sources |= read_sources
        if not (gone_sources or read_sources):
            return
        for rows in pages(self.ledger, self.job_id, LISTED, *_DEPARTED_COLUMNS):
            gone, unselected = [], []
            for row in rows:
                if self.was_seen(row.id):
                    continue
                if row.source_id in gone_sources:
                    gone.append(row)
                elif row.source_id in read_sources and self._was_selected(row):
                    unselected.append(row)
            if gone:
                self.on_departed(gone, State.GONE)
            if unselected:
                self.on_departed(unselected, State.UNSELECTED)

    def _was_selected(self, row: RecordRow) -> bool:
        """Whether this diff would have met the record, had it stayed at its position."""
        cut_source, cut_position = self.cut
        if row.state == State.UNSELECTED or not self.settings.selects(row.position):
            return False
        return row.source_id != cut_source or row.position < cut_position

    def find_departures(self) -> None:
        """Add to `departures` all that has left the input, but for what `on_departed` has added."""
        for rows in pages(self.ledger, self.job_id, [State.GONE], *_DEPARTED_COLUMNS):
            self.add_departed_records([row for row in rows if not self.was_seen(row.id)])
        for root in {
            root for name, root in self.roots.items() if not self.sources[name].gathered_into
        }:
            self._add_files_of_other_jobs(root)
        for table in self.tables.values():
            if not table.is_whole:
                self._add_departed_rows(self.departures, table)
        self.departures.find_in_output()

    def add_departed_records(self, rows: Sequence[RecordRow]) -> None:
        for source_id in {row.source_id for row in rows}:
            own = [row for row in rows if row.source_id == source_id]
            self.departures.add_records(self.root_of(source_id), own)

    def _add_departed_rows(self, departures: Departures, table: TableView) -> None:
        read = {reading.name for reading in self.readings}
        for name, source in self.known.items():
            states = State if name in read or name not in self.sources else [State.GONE]
            for run, unmet, _ in (
                self.unmet_rows(source.id, states) if source.table_id == table.id else ()
            ):
                departures.add_rows(table, run, unmet)
        recipes = {shard.file_recipe for shard in table.shards.values()}
        for job, source in self._sources_of_other_jobs(lambda job: job.recipe in recipes):
            if source.table_id != table.id:
                continue
            for run, unmet, _ in self.unmet_rows(source.id, State):
                left = [m for m in unmet if self._has_left((job, source), m.key, m.files)]
                left = [member for member in left if member.key not in self._keys_of_unread_rows]
                shard = table.shards.get(run.shard_id)
                if left and shard and self._may_remove(table, shard, job, left):
                    departures.add_rows(table, run, left)

    def _may_remove(
        self, table: TableView, shard: ShardRow, job: JobRow, left: Sequence[Listed]
    ) -> bool:
        """A shard of another recipe cannot be written again, so it can only go as a whole."""
        if shard.file_recipe in (None, self.spec.recipe) or job.recipe != shard.file_recipe:
            return job.recipe == self.spec.recipe
        is_emptied = table.published(shard.id).rows.keys() <= {member.key for member in left}
        return self.settings.overwrite and (is_emptied or shard.id in table.touched)

    @functools.cached_property
    def _keys_of_unread_rows(self) -> set[str]:
        unread = self._unread_sources
        listed = (run for id_ in unread for run in runs.of_source(self.ledger, id_, LISTED))
        return {
            member.key for _, members in with_members(self.ledger, listed) for member in members
        }

    def _add_files_of_other_jobs(self, root: Root) -> None:
        makers = functools.cache(lambda: self.ledger.read(artifacts.makers, root.id or 0))
        by_job = collections.defaultdict(dict)
        for job, source in self._sources_of_other_jobs(lambda job: job.id in makers()):
            if source.root_id == root.id:
                by_job[job.id][source.id] = job, source
        for job_id, sources in by_job.items():
            for rows in pages(self.ledger, job_id, State, *_DEPARTED_COLUMNS):
                rows = [row for row in rows if row.source_id in sources]
                left = [
                    row
                    for row in self._not_ours(rows)
                    if self._has_left(sources[row.source_id], row.key, row.files)
                ]
                self.departures.add_records(root, left)

    def _not_ours(self, theirs: Sequence[RecordRow]) -> list[RecordRow]:
        """The records whose keys are not in this job's input."""
        keys, unread = [row.key for row in theirs], self._unread_sources
        own = self.ledger.read(records.by_key, self.job_id, keys).values()
        ours = {row.key for row in own if row.state in LISTED and row.source_id in unread}
        ours.update(itertools.compress(keys, self.met_keys.has(hashes_of(keys))))
        return [row for row in theirs if row.key not in ours]

    def _sources_of_other_jobs(
        self, has_outputs: Callable[[JobRow], bool]
    ) -> Iterator[tuple[JobRow, SourceRow]]:
        """While nothing has changed, those were looked at before."""
        is_changed = self.readings or self.known.keys() - self.sources.keys() or self.settings.prune
        for job in self.spec.siblings if is_changed else ():
            if has_outputs(job) or self.settings.prune:
                yield from ((job, source) for source in self.ledger.read(scans.sources_of, job.id))

    def _has_left(self, theirs: tuple[JobRow, SourceRow], key: str, files: str | None) -> bool:
        """For another job's record that is not in this job's input."""
        same = self.same_input
        return same.is_read_whole(*theirs) or same.was_deleted(*theirs, key, files)

    def unmet_rows(
        self, source_id: int, states: Collection[State]
    ) -> Iterator[tuple[RunRow, list[Listed], list[Listed]]]:
        """Runs, each with the records that this diff has not met, and those that it has."""
        some = runs.of_source(self.ledger, source_id, states)
        for run, members in with_members(self.ledger, some):
            met = self.row_diff.was_seen([member.key for member in members])
            unmet = [member for member in members if member.key not in met]
            yield run, unmet, [member for member in members if member.key in met]

    def root_of(self, source_id: int) -> Root:
        name = self.source_names[source_id]
        return self.roots.get(name) or self._root_at(self.known[name].location)

    @functools.cached_property
    def _root_at(self) -> Callable[[str], Root]:
        ids, listed = self.ledger.read(scans.root_ids), {r.location: r for r in self.roots.values()}
        return functools.cache(lambda at: listed.get(at) or Root(to_path(at), ids.get(at)))

    def keys_that_stay(self, table: TableView) -> HashIndex:
        if table.is_whole:
            chunks, unread = ChunkReader(self.ledger), self._unread_sources
            listed = (run for id_ in unread for run in runs.of_source(self.ledger, id_, LISTED))
            return HashIndex(chunks.of(run).hashes(run)[0] for run in listed)
        departures = Departures(self.ledger, self.spec, self.job_id, self.input)
        if self.settings.selects_all and not self.settings.append:
            self._add_departed_rows(departures, table)
            departures.find_in_output()
        sources = [row.id for row in self.known.values()]
        return self.rows_that_stay(table, sources, departures.unwanted_keys)[0]

    def rows_that_stay(
        self, table: TableView, source_ids: Collection[int], leaving: Collection[str]
    ) -> tuple[HashIndex, HashIndex]:
        """The keys and labels of the job's rows from some sources, and of others' in shards."""
        keys, labels = [], []

        def add(rows: Iterable[Listed | PartInfo]) -> None:
            staying = [row for row in rows if row.key not in leaving]
            keys.append(hashes_of([row.key for row in staying]))
            labels.append(labels_of([row.key for row in staying], [row.digest for row in staying]))

        own: set[str] = set()
        for source_id in source_ids:
            listed = runs.of_source(self.ledger, source_id, LISTED)
            for _, members in with_members(self.ledger, listed):
                add(members)
                own.update(() if table.is_whole else (member.key for member in members))
        same = [job.id for job in self.spec.siblings if job.command == self.spec.fields["command"]]
        for shard_id in () if table.is_whole else table.shards:
            add(row for row in table.published(shard_id).rows.values() if row.key not in own)
            theirs = self.ledger.read(runs.of_other_jobs, [self.job_id, *same], shard_id)
            for _, members in with_members(self.ledger, (r for r in theirs if r.state in LISTED)):
                add(members)
        return HashIndex(keys), HashIndex(labels)
