"""Which rows a shard is to have after a job's write, and in which order."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ..db import runs, shards
from ..db.rows import RunRow, WriteRow
from ..db.runs import Listed
from ..db.schema import OPEN, Mode, State, Trouble
from ..scheduler.prune import listed_by_others
from ..scheduler.shard_parts import ShardParts
from .job_context import JobContext

Place = tuple[int, int]
"""A record's block and position."""


class Wanted(NamedTuple):
    key: str
    digest: str | None
    run: RunRow | None
    """Set if the job has the record as done. Else this is a gap, or a row that only stays."""
    position: int = 0


class ShardRows:
    def __init__(
        self,
        job: JobContext,
        write: WriteRow,
        shard_parts: ShardParts,
        token: str,
        failed: set[Place],
    ) -> None:
        """The records of the attempt with this `token` count as done, but for the `failed`."""
        self._job, self._write, self._shard_parts = job, write, shard_parts
        self._token, self._failed = token, failed
        self._runs = job.ledger.read(runs.of_shard, job.id, write.id)
        self.pruned_runs = [run.id for run in self._runs if run.mode == Mode.PRUNE]
        self.own_keys: set[str] = set()
        """The keys of the job's own records whose old rows stay as they are."""
        states = {self._state_of(run) for run in self._runs} | ({State.FAILED} if failed else set())
        self.is_finished = states.isdisjoint(OPEN)
        self.trouble, self.message = self._judge(states) if write.is_whole_table else (None, None)
        self._of_shard = [] if write.is_whole_table else list(self._rows_of_shard())

    def _state_of(self, run: RunRow) -> str:
        return State.DONE if run.attempt == self._token else run.state

    def _members(self, run: RunRow) -> list[tuple[Listed, RunRow, str]]:
        state, members = self._state_of(run), self._job.blocks.members(run)
        if not self._failed:
            return [(member, run, state) for member in members]
        failed = {position for block, position in self._failed if block == run.block_id}
        return [(m, run, State.FAILED if m.position in failed else state) for m in members]

    def __iter__(self) -> Iterator[Sequence[Wanted]]:
        """The wanted rows, a segment at a time."""
        if not self._write.is_whole_table:
            yield self._of_shard
            return
        for segment in self._rows_of_table():
            if self.trouble == Trouble.PREVIEW and not all(row.run for row in segment):
                yield list(itertools.takewhile(lambda row: row.run, segment))
                return
            yield segment

    def _rows_of_table(self) -> Iterator[list[Wanted]]:
        for _, in_segment in itertools.groupby(
            self._runs, lambda run: (run.source_id, run.segment)
        ):
            members = [each for run in in_segment for each in self._members(run)]
            members.sort(key=lambda each: each[0].position)
            yield [
                Wanted(m.key, m.digest, run, m.position)
                if state == State.DONE
                else Wanted(m.key, None, None)
                for m, run, state in members
            ]

    def _judge(self, states: set[str]) -> tuple[Trouble | None, str | None]:
        words = {State.FAILED: "failed", State.UNSELECTED: "not selected"}
        gaps = [word for state, word in words.items() if state in states]
        if self.is_finished and not gaps:
            return None, None
        if self.is_finished and self._job.row.allow_partial:
            message = f"written with placeholders for the records that are {' or '.join(gaps)}"
            return Trouble.PARTIAL, message
        length = self._length_of_preview() if self._write.may_preview else None
        # The steps before may have dropped all of the first rows.
        if length or (length == 0 and self._job.row.follow):
            # A later step lists no more rows than have come to it.
            total = "" if self._job.row.follow else f" of {sum(run.size for run in self._runs):,}"
            return Trouble.PREVIEW, (
                f"it has only the first {length:,}{total} rows. "
                "For all of them, give the command without --limit."
            )
        return Trouble.WITHHELD, (
            f"withheld, since some of its records are {' or '.join(gaps) or 'not finished'}. "
            "Finish them, or pass --allow-partial to write it with gaps."
        )

    def _length_of_preview(self) -> int | None:
        """The rows up to the first gap, unless a failure made that."""
        if self._failed or any(run.state == State.FAILED for run in self._runs):
            return None
        rows = itertools.chain.from_iterable(self._rows_of_table())
        return sum(1 for _ in itertools.takewhile(lambda row: row.run, rows))

    def _rows_of_shard(self) -> Iterator[Wanted]:
        """The job's finished records, and the old rows that it neither replaces nor drops."""
        job, shard_parts = self._job, self._shard_parts
        old: Mapping = shard_parts.published_by_key if shard_parts.is_ours else {}
        # If two records have one id, the one listed later wins, and one that is gone always loses.
        ranked = sorted(self._runs, key=lambda run: (run.state != State.GONE, run.block_id))
        own = {each[0].key: each for run in ranked for each in self._members(run)}
        theirs = ()
        if self.pruned_runs:
            theirs = listed_by_others(job.ledger, job.row.command, self._write.id)
        for key in job.ledger.read(shards.keys_of, self._write.id):
            member, run, state = own.get(key, (None, None, None))
            if member and state == State.DONE:
                yield Wanted(key, member.digest, run, member.position)
            elif info := old.get(key):
                is_outdated = member and state == State.FAILED and member.digest != info.digest
                is_pruned = run and run.mode == Mode.PRUNE and key not in theirs
                if member:
                    self.own_keys.add(key)
                if not (is_outdated or is_pruned):
                    yield Wanted(key, info.digest, None)
