"""Which rows a table or shard is to have after a job's write, and in which order."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...common.max_failed import is_within
from ...db import Ledger, jobs, runs, shards
from ...db.paging import with_members
from ...db.rows import RunRow, WriteRow
from ...db.schema import COUNTED, OPEN, State, Trouble
from ...results.lookup import kept_columns, labels_of, labels_of_runs
from ...results.notes import BLOCKED
from ...storage.formats.chunk import positions_in
from .context import WriteContext
from .published import Published

RecordAt = tuple[int, int]
"""A record's chunk and position."""

GAP = 0
"""The label of a table's row that has no result."""


class Wanted(NamedTuple):
    """Some rows, by column."""

    keys: Callable[[], Sequence[str]]
    """They are read again when needed, since a large table's would fill the memory."""
    labels: np.ndarray
    chunks: np.ndarray
    """0 for a gap, and for a row that only stays. The others are done records of the job."""
    positions: np.ndarray
    is_left_out: np.ndarray
    """The gaps that get no placeholder."""

    def first(self, count: int) -> "Wanted":
        return Wanted(lambda: self.keys()[:count], *(column[:count] for column in self[1:]))


class KeysOnDemand(Sequence[str]):
    """Some keys of a chunk. Most formats need few of them, or none."""

    def __init__(self, chunk: Wanted, some: slice) -> None:
        self._chunk, self._some = chunk, some

    def __len__(self) -> int:
        return self._some.stop - self._some.start

    def __getitem__(self, index: Any) -> Any:
        return self._chunk.keys()[self._some][index]

    def __iter__(self) -> Iterator[str]:
        yield from self._chunk.keys()[self._some]


class WantedRows:
    def __init__(self, context: WriteContext, write: WriteRow, failed: set[RecordAt]) -> None:
        """The attempt's own records count as done, but for the `failed`."""
        self._context, self._job, self._write, self._failed = context, context.job, write, failed
        self._runs = context.ledger.read(runs.of_shard, self._job.id, write.id)
        self._states = set(map(self._state_of, self._runs)) | ({State.FAILED} if failed else set())
        self.is_finished = self._states.isdisjoint(OPEN)
        self.chunks: list[Wanted] = []
        self.trouble: Trouble | None = None
        self.message: str | None = None

    def _state_of(self, run: RunRow) -> str:
        return State.DONE if run.attempt == self._context.token else run.state

    @property
    def length(self) -> int:
        return sum(len(chunk.labels) for chunk in self.chunks)

    @property
    def labels(self) -> np.ndarray:
        return np.concatenate([np.empty(0, np.uint64), *(chunk.labels for chunk in self.chunks)])

    @property
    def is_left_out(self) -> np.ndarray:
        return np.concatenate([np.empty(0, bool), *(chunk.is_left_out for chunk in self.chunks)])


class TableRows(WantedRows):
    """The job's records, in the order of its input."""

    def __init__(self, context: WriteContext, write: WriteRow, failed: set[RecordAt]) -> None:
        super().__init__(context, write, failed)
        sizes = collections.Counter[str]()
        for run in self._runs:
            sizes[self._state_of(run)] += run.size
        counts = sizes[State.FAILED] + len(failed), sum(sizes[state] for state in COUNTED)
        self._is_thinned = State.FAILED in self._states and is_within(self._job.max_failed, *counts)
        self._states -= {State.FAILED} if self._is_thinned else set()
        by_number = itertools.groupby(self._runs, lambda run: (run.source_id, run.chunk_number))
        self.chunks = [self._chunk_of(list(some)) for _, some in by_number]
        self._judge()

    def _chunk_of(self, some: list[RunRow]) -> Wanted:
        positions = np.concatenate([positions_in(run) for run in some])
        sizes, order = [run.size for run in some], positions.argsort()
        done_in = [run.chunk_id * (self._state_of(run) == State.DONE) for run in some]
        chunks, positions = np.repeat(done_in, sizes)[order], positions[order]
        is_left_out = np.repeat(list(map(self._is_left_out, some)), sizes)[order]
        if self._failed:
            places = zip(chunks.tolist(), positions.tolist(), strict=True)
            has_failed = np.array([place in self._failed for place in places])
            chunks[has_failed], is_left_out[has_failed] = 0, self._is_thinned
        keys = functools.partial(self._context.chunks.keys, some)
        labels = labels_of_runs(self._context.chunks, some)
        return Wanted(keys, labels * (chunks != 0), chunks, positions, is_left_out)

    def _is_left_out(self, run: RunRow) -> bool:
        """A row that an earlier step has failed on may be one that a filter would have dropped."""
        is_failed = self._state_of(run) == State.FAILED
        return is_failed and (self._is_thinned or BLOCKED in (run.error or ""))

    def _judge(self) -> None:
        words = {State.FAILED: "failed", State.UNSELECTED: "not selected"}
        gaps = " or ".join(word for state, word in words.items() if state in self._states)
        if self.is_finished and not gaps:
            if self._is_thinned:
                self.trouble, self.message = Trouble.THINNED, "its failed records are left out"
            return
        if self.is_finished and self._job.allow_partial:
            self.trouble = Trouble.PARTIAL
            self.message = f"written with gaps for the records that are {gaps}"
        elif not (self._write.may_preview and self._cut_to_preview()):
            self.trouble = Trouble.WITHHELD
            self.message = (
                f"withheld, since some of its records are {gaps or 'not finished'}. "
                "Finish them, leave failed ones out with --max-failed, or pass --allow-partial "
                "to write it with gaps."
            )

    def _cut_to_preview(self) -> bool:
        """Keep the rows up to the first gap, unless a failure made that."""
        total, is_later_step = self.length, bool(self._job.follow)
        length = int(np.append((self.labels == GAP) & ~self.is_left_out, True).argmax())
        # The steps before may have dropped all of the first rows.
        if State.FAILED in self._states or not (length or is_later_step):
            return False
        starts = itertools.accumulate((len(chunk.labels) for chunk in self.chunks), initial=0)
        pairs = zip(self.chunks, starts, strict=False)
        self.chunks = [chunk.first(length - start) for chunk, start in pairs if start < length]
        # A later step lists no more rows than have come to it.
        of_all = "" if is_later_step else f" of {total:,}"
        self.trouble = Trouble.PREVIEW
        self.message = (
            f"it has only the first {length:,}{of_all} rows. "
            "For all of them, give the command without --limit."
        )
        return True


class ShardRows(WantedRows):
    """The job's finished records, and the old rows that it neither replaces nor drops."""

    def __init__(
        self,
        context: WriteContext,
        write: WriteRow,
        failed: set[RecordAt],
        published: Published,
    ) -> None:
        super().__init__(context, write, failed)
        # If two records have one id, the one listed later wins.
        listed = sorted((r for r in self._runs if r.state != State.GONE), key=lambda r: r.chunk_id)
        own = {key: record for run in listed for key, record in self._records_in(run)}
        leaving = context.ledger.read(runs.leaving, write.id)
        self.left_runs = [run.id for run in leaving]
        self.dropped = self._keys_in(leaving)
        """The old rows that are meant to go, unless the job has their records as done."""
        old = published.rows if self._may_stay(published) else {}
        rows, done = [], State.DONE
        for key in context.ledger.read(shards.keys_of, write.id):
            if key in own:
                state, digest, place = own[key]
                if state == done:
                    rows.append((key, digest, *place))
                    continue
                self.dropped.discard(key)
                if state == State.FAILED and not (key in old and old[key].digest == digest):
                    self.dropped.add(key)
            if key in old and key not in self.dropped:
                rows.append((key, old[key].digest, 0, 0))
        self.own_keys = own.keys()
        self.keys, self.digests, chunks, positions = list(zip(*rows, strict=True)) or [()] * 4
        if rows:
            labels = labels_of(self.keys, self.digests)
            columns = (labels, np.array(chunks), np.array(positions), np.full(len(rows), False))
            self.chunks = [Wanted(lambda: self.keys, *columns)]

    def _records_in(self, run: RunRow) -> Iterator[tuple[str, tuple[str, str, RecordAt]]]:
        """Each one's key, with its state, digest and place."""
        state, chunk_id, failed = self._state_of(run), run.chunk_id, self._failed
        for position, key, digest, *_ in self._context.chunks.members(run):
            place = (chunk_id, position)
            yield key, (State.FAILED if place in failed else state, digest, place)

    def _keys_in(self, leaving: Sequence[RunRow]) -> set[str]:
        if not leaving:
            return set()
        ledger = self._context.ledger
        keys = {member.key for _, members in with_members(ledger, leaving) for member in members}
        return keys - _keys_listed_by_others(ledger, self._job.command, self._write.id)

    def _may_stay(self, published: Published) -> bool:
        """Only rows of the job's recipe, and with its columns, may lie beside its own."""
        if not published.is_of(self._job.recipe):
            return False
        options = published.edition[0].options
        return options is None or kept_columns(options) == kept_columns(self._job.options)

    def leave_out(self, is_lost: np.ndarray) -> None:
        """Give up the rows that were only to stay, and whose results are nowhere."""
        kept = ~is_lost
        self.keys = list(itertools.compress(self.keys, kept))
        self.digests = list(itertools.compress(self.digests, kept))
        columns = (column[kept] for column in self.chunks[0][1:])
        self.chunks = [Wanted(lambda: self.keys, *columns)] if self.keys else []


def _keys_listed_by_others(ledger: Ledger, command: str, shard_id: int) -> set[str]:
    """The ids in a shard that other jobs count on. Jobs of the same command share our input."""
    same = [job.id for job in ledger.read(jobs.newest_first, command=command)]
    theirs = (
        run for run in ledger.read(runs.of_other_jobs, same, shard_id) if run.state in COUNTED
    )
    return {member.key for _, members in with_members(ledger, theirs) for member in members}
