"""Having a step's task list its records, from the rows that have come to it."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson

from ...storage.digests import signature_of_files
from ...storage.hashing import hashes_of
from ...storage.inputs.tables import cell_text
from ...tasks import Record
from ...tasks.contract.records import PlainRecords
from ..scan.entries import Entry, PlainRows, entry_of
from ..scan.reading import Window, as_json
from .cells import RowCells
from .records import content_hashes
from .rows import RowState
from .steps import Step


def window_of(step: Step, cells: RowCells, places: np.ndarray) -> Window:
    """`places` are those of the rows among all of their section's."""
    section, source = cells.section, step.source
    positions = section.first_position + places
    if source.read_many and len(cells.rows.places_of(RowState.READY)) == len(cells):
        show(step, cells)
        listed = list(as_json(source.read_many()))
        if all(type(item) is PlainRecords for item in listed):
            return PlainRows.of(PlainRecords.joined(listed), positions)
        records = _each_record(listed)
    else:
        records = records_of(step, cells)
    source = dataclasses.replace(source, name=section.source)
    return [entry_of(r, at, source) for r, at in zip(records, positions.tolist(), strict=True)]


def _each_record(listed: list[Any]) -> Iterator[Record]:
    for item in listed:
        if type(item) is PlainRecords:
            yield from item._replace(data=list(map(orjson.Fragment, item.data))).each()
        elif isinstance(item, Record):
            yield item


def show(step: Step, cells: RowCells) -> None:
    step.table.shown, step.table.path = cells, cells.section.path


def records_of(step: Step, cells: RowCells) -> Iterator[Record]:
    show(step, cells)
    listed = [record for record in step.source.read() if isinstance(record, Record)]
    if not any(column.is_id for column in step.source.columns):
        for record, id_ in zip(listed, cells.ids(), strict=True):
            record.key = cell_text(id_) or record.key
    for index in cells.rows.places_of(RowState.BLOCKED).tolist():
        listed[index].problem, listed[index].files = cells.rows.whys[index], ()
    return iter(listed)


def hashes_in(window: Window, *, with_times: bool) -> np.ndarray:
    """Two rows: the hashes of the records' keys, and of their contents."""
    if isinstance(window, PlainRows):
        return window.hashes

    def column(name: str) -> list[Any]:
        return [_time_of(e) if name == "signature" else getattr(e, name) for e in window]

    return np.stack([hashes_of(column("key")), content_hashes(column, with_times=with_times)])


def _time_of(entry: Entry) -> str | None:
    with contextlib.suppress(OSError):
        return signature_of_files(entry.paths) if entry.paths else None
    return None
