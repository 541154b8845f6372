"""The rows that come to a step, a chunk at a time, by way of all the steps before it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ...db import Ledger
from ...storage.digests import digest_value
from ...storage.inputs.columns import Column, fold
from ...tasks.rows.join import ALL_COLUMNS
from ..settings import Settings
from ..status.results import BLOCKED
from .join import Index, Joiner, by_origin
from .origins import ListedOrigins, ScannedOrigins
from .results import LedgerRecord, Results
from .rows import RowState, StepRow
from .steps import Chunk, ChunkCache, Step, with_earlier

_KEPT_CHUNKS = 2
Passed = tuple[StepRow, LedgerRecord | None, list[StepRow]]
"""A row that comes to a step, its record there, and the rows that it becomes."""


class Feed:
    """Each step's records are listed again from the rows that come to it, and so are matched with
    the ledger's by their content. A result for content that has since changed is never passed on.
    """

    def __init__(
        self,
        ledger: Ledger,
        branches: Sequence[Step],
        columns: Sequence[Column],
        *,
        reads_all: bool = False,
        planning: Settings | None = None,
    ) -> None:
        """`columns` are read from the rows. For `planning`, the first step need not be scanned."""
        self._ledger, self._branches, self._planning = ledger, branches, planning
        first = branches[0].first
        self._joiner = Joiner(with_earlier(branches))
        own = _own_steps(branches)
        columns = [*columns, *(column for step in own if step.streams for column in step.columns)]
        names = {fold(name) for c in columns for name in (c.name, c.name.partition(".")[0])}
        reads_all |= ALL_COLUMNS in names
        self.results = {
            step: Results(ledger, step, is_read=reads_all or _makes_one_of(step, names))
            for step in own
        }
        joined = (each for step in own if step.streams for each in step.before)
        self._others = {
            branch: Feed(ledger, [branch], columns, reads_all=reads_all, planning=planning)
            for branch in (*branches, *joined)
            if branch.first is not first
        }
        self._indexes: dict[Step, Index] = {}
        self._flows = ChunkCache[Step, tuple[Any, list[StepRow]]](_KEPT_CHUNKS)
        """For the latest chunks: each step's marks, and the rows that left it under those marks."""
        if planning:
            self.results[first].take_schema(first.sources.values())
            self.origins = ListedOrigins(first, columns, planning)
        else:
            self.origins = ScannedOrigins(ledger, first, columns)
        self.chunks, self.is_settled = self.origins.chunks, False
        self._marks_of_others: list[str] = []

    def look(self, *, is_settled: bool) -> None:
        """Read the steps' progress. `is_settled` says that none of them has anything left to do."""
        self.is_settled = is_settled
        for results in self.results.values():
            results.look(closely=is_settled)
        if is_settled or not self._marks_of_others:
            for other in self._others.values():
                other.look(is_settled=True)
            self._marks_of_others = [other.digest() for other in self._others.values()]

    def stamp(self, chunk: Chunk) -> str:
        """A digest that changes whenever the chunk's rows may have."""
        marks = [results.mark(chunk) for results in self.results.values()]
        return digest_value([chunk.digest, marks, self._marks_of_others])

    def last_marks(self, chunk: Chunk) -> list[Any]:
        """The marks of the steps just before, which change when rows of the chunk come through."""
        return [self.results[step].mark(chunk) for step in self._branches if step in self.results]

    def digest(self) -> str:
        """A digest that changes whenever any cell of any row may have, read or not."""
        marks = [[results.mark(c) for results in self.results.values()] for c in self.chunks]
        versions = self.origins.versions if isinstance(self.origins, ScannedOrigins) else None
        return digest_value([versions, marks, self._marks_of_others])

    def rows(self, chunk: Chunk) -> list[StepRow]:
        return self._rows_into(self._branches, chunk)

    def all_rows(self) -> Iterator[list[StepRow]]:
        return map(self.rows, self.chunks)

    def _rows_into(self, branches: Sequence[Step], chunk: Chunk) -> list[StepRow]:
        rows = self._rows_from(branches[0], chunk)
        for branch in branches[1:]:
            ours = by_origin(rows)
            if branch in self._others:
                theirs = self._index(branch).groups([group[0].origin for group in ours])
            else:
                theirs = by_origin(self._rows_from(branch, chunk))
            rows = [
                row for pair in zip(ours, theirs, strict=True) for row in self._joiner.join(*pair)
            ]
        earlier = _own_steps(branches)
        if not self._planning and any(self.results[step].has_split for step in earlier):
            return _held_back(rows)
        return rows

    def _index(self, branch: Step) -> Index:
        if branch not in self._indexes:
            self._indexes[branch] = Index(branch, self._others[branch].all_rows())
        return self._indexes[branch]

    def _rows_from(self, step: Step, chunk: Chunk) -> list[StepRow]:
        flow = self._flows.of(chunk)
        marks = [self.results[each].mark(chunk) for each in _own_steps([step])]
        noted, rows = flow.get(step, (None, []))
        if noted != marks or (self.is_settled and any(r.state == RowState.WAITING for r in rows)):
            rows = [row for _, _, made in self.rows_through(step, chunk) for row in made]
            flow[step] = marks, rows
        return rows

    def rows_through(self, step: Step, chunk: Chunk) -> Iterable[Passed]:
        if step.streams:
            return self._through_later_step(step, chunk, self._rows_into(step.before, chunk))
        results, left_out = self.results[step], []
        if isinstance(self.origins, ListedOrigins):
            entries, origins = zip(*self.origins.listed(chunk), strict=True)
            keys, held = [entry.key for entry in entries], results.match(chunk, entries, stats=True)
        else:
            listed = results.held(chunk)
            origins, left_out = self.origins.of(chunk, listed), self.origins.left_out(chunk, listed)
            keys, held = [record.key for record in listed[: len(origins)]], listed[: len(origins)]
        rows = [StepRow(origin, origin.id) for origin in origins]
        passed = list(zip(rows, held, results.apply(chunk, rows, keys, held), strict=True))
        for row in (StepRow(origin, origin.id) for origin in left_out):
            passed.append((row, None, [_as_repeat(row, step)]))
        return sorted(passed, key=lambda each: each[0].origin.position) if left_out else passed

    def _through_later_step(
        self, step: Step, chunk: Chunk, rows: list[StepRow]
    ) -> Iterator[Passed]:
        results, ready = self.results[step], [row for row in rows if row.state == RowState.READY]
        keys, held = [""] * len(ready), [None] * len(ready)
        if ready and results.knows(chunk):
            results.take_schema([step.source])
            entries = [entry for entry, _ in step.entries(rows, chunk, RowState.READY)]
            keys = [entry.key for entry in entries]
            held = results.match(chunk, entries, stats=bool(self._planning))
        has_repeats = self.is_settled and not self._planning and results.has_repeats(chunk)
        outcomes = zip(held, results.apply(chunk, ready, keys, held), strict=True)
        for row in rows:
            record, made = next(outcomes) if row.state == RowState.READY else (None, [row])
            if has_repeats and row.state == RowState.READY and record is None:
                made = [_as_repeat(row, step)]
            yield row, record, made

    def chunks_with(self, is_wanted: Callable[[Any], bool]) -> Iterator[Chunk]:
        """The chunks in which a row's id or a record's key is wanted."""
        assert isinstance(self.origins, ScannedOrigins)
        for chunk in self.chunks:
            held = self.results[self.origins.step].held(chunk)
            ids = (origin.id for origin in self.origins.of(chunk, held))
            if any(map(is_wanted, ids)) or any(is_wanted(record.key) for record in held):
                yield chunk

    def close(self) -> None:
        for each in (self.origins, *self._others.values()):
            each.close()


def _own_steps(branches: Sequence[Step]) -> list[Step]:
    """The branches and the steps before them, as far as they begin where the first branch does."""
    found: list[Step] = []
    for branch in branches:
        if branch.first is branches[0].first:
            found += [*(_own_steps(branch.before) if branch.streams else ()), branch]
    return list(dict.fromkeys(found))


def _as_repeat(row: StepRow, step: Step) -> StepRow:
    why = f"{BLOCKED} {step} took it for a repeat of another row with its id. Give each its own id"
    return row.stopped(RowState.BLOCKED, why)


def _makes_one_of(step: Step, names: set[str]) -> bool:
    made = step.task.made_columns()
    return made is None or not names.isdisjoint(map(fold, made))


def _held_back(rows: list[StepRow]) -> list[StepRow]:
    """A waiting row may become several, so the places of those behind it are not yet known."""
    first = next((n for n, row in enumerate(rows) if row.state == RowState.WAITING), len(rows))
    return rows[:first] + [row.stopped(RowState.WAITING) for row in rows[first:]]
