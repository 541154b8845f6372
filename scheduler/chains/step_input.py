"""A later step's input as a scan or a plan wants it: a source for each section."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator

import numpy as np

from ...db.rows import SourceRow
from ...tasks import Record
from ..scan.entries import NOT_YET_KNOWN
from ..scan.reading import InputReader, Window, entries_in
from ..settings import Settings
from .derive import Deriver
from .listing import records_of
from .rows import RowState
from .steps import Step


class StepInput(InputReader):
    """Only a plan reads its windows, in which a row that has yet to come counts as changed."""

    is_derived = True

    def __init__(
        self, step: Step, deriver: Deriver, names: Iterable[str], settings: Settings
    ) -> None:
        """`names` are those of the sections."""
        self._step, self._deriver = step, deriver
        self.has_unknown_rows = False
        sources = (
            dataclasses.replace(step.source, name=name, read=functools.partial(self._read, name))
            for name in names
        )
        super().__init__(settings.model_copy(update={"limit": None}), sources)

    @property
    def is_complete(self) -> bool:
        return self._deriver.is_settled

    def _read(self, name: str) -> Iterator[Record]:
        step, deriver, section = self._step, self._deriver, self._deriver.origins.sections[name]
        rows = deriver.derive(step, section)
        for places in deriver.in_portions(rows, rows.places_of(RowState.READY)):
            yield from records_of(step, deriver.cells(step, section, rows.take(places)))

    def outdated(self, departed: Iterable[str]) -> set[str]:
        return set(filter(self._deriver.origins.has_origin_of, departed))

    def fingerprint(self, name: str, known: SourceRow | None) -> dict[str, str]:
        return {}

    def _windows_of(self, name: str) -> Iterator[Window]:
        step, deriver, section = self._step, self._deriver, self._deriver.origins.sections[name]
        rows = deriver.derive(step, section)
        is_unknown = rows.states != RowState.DROPPED
        for places, window in deriver.windows(step, section, rows, rows.places_of(RowState.READY)):
            is_unknown[places] = False
            yield window
        # A record that has failed is tried again, so what it blocks may yet come.
        unknown = dataclasses.replace(rows.stopped(is_unknown, RowState.WAITING, None), links={})
        for _, window in deriver.windows(step, section, unknown, np.flatnonzero(is_unknown)):
            self.has_unknown_rows, entries = True, entries_in(window)
            for entry in entries:
                entry.digest, entry.problem, entry.paths = NOT_YET_KNOWN, None, ()
            yield entries
        self.lengths[name] = section.first_position + len(rows)
