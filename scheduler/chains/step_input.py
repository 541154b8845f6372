"""A later step's input as a scan or a plan wants it: a source for each chunk of its feed."""

import dataclasses
import functools
from collections.abc import Iterator

from ...db.rows import SourceRow
from ...tasks import Record
from ..scan.entries import NOT_YET_KNOWN, Entry
from ..scan.reading import Input
from ..settings import Settings
from .feed import Feed
from .rows import RowState
from .steps import Chunk, Step


class StepInput(Input):
    """Only a plan reads its windows, in which a row that has yet to come counts as changed."""

    def __init__(self, step: Step, feed: Feed, settings: Settings) -> None:
        self._step, self._feed = step, feed
        self._chunks = {chunk.name: chunk for chunk in feed.chunks}
        self.has_unknown_rows = False
        sources = (
            dataclasses.replace(step.source, name=name, read=functools.partial(self._read, chunk))
            for name, chunk in self._chunks.items()
        )
        super().__init__(settings.model_copy(update={"limit": None}), sources)

    def _read(self, chunk: Chunk) -> Iterator[Record]:
        rows = [row for row in self._feed.rows(chunk) if row.state == RowState.READY]
        return self._step.records(rows, chunk.path)

    def fingerprint(self, name: str, known: SourceRow | None) -> dict[str, str]:
        return {}

    def _entries(self, name: str) -> Iterator[Entry]:
        chunk, ready, waiting = self._chunks[name], RowState.READY, RowState.WAITING
        # A record that has failed is tried again, so what it blocks may yet come.
        rows = [
            r.stopped(waiting) if r.state == RowState.BLOCKED else r for r in self._feed.rows(chunk)
        ]
        for entry, row in self._step.entries(rows, chunk, ready, waiting):
            if row.state == waiting:
                self.has_unknown_rows = True
                entry.digest, entry.problem, entry.paths = NOT_YET_KNOWN, None, ()
            yield entry
        self.lengths[name] = chunk.start + len(rows)
