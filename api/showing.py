"""Looking at an output's rows."""

import collections
import contextlib
import dataclasses
import itertools
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..common.errors import InputError
from ..db import Ledger
from ..db.rows import HistoryRow
from ..db.schema import State
from ..scheduler.sql_places import output_named
from ..scheduler.versions.history import version_numbered, version_within, versions_of
from ..scheduler.versions.listing import VersionRecords
from ..scheduler.versions.results import RecipeResults, Row
from ..scheduler.versions.standing import shown_version
from ..storage.formats.tables import is_table_name
from ..storage.inputs.datasets import TableOpener
from ..storage.inputs.table import as_list, length_of, taken
from ..storage.inputs.tables import cell_text
from ..storage.paths import remap
from ..tasks.contract.task import Cells
from ..tasks.dedupe.dedupe import Dedupe, twin_in
from ..tasks.rows.base import DROPPED
from ..tasks.rows.pieces import parent_of
from .display import Displayed
from .job import LedgerLike, open_ledger

_BINS, _TOP_VALUES, _MOST_PROFILED, _MOST_PROFILED_FILES = 20, 8, 5000, 200
_MOST_PROFILED_BYTES = 32 << 20


@dataclasses.dataclass
class Rows(Displayed):
    rows: list[Row]
    total: int
    """How many such rows the version has, each of which may have been split."""
    version: int


def show(
    output: str | os.PathLike[str],
    *,
    n: int = 10,
    ids: Iterable[object] = (),
    columns: Sequence[str] = (),
    dropped: bool = False,
    failed: bool = False,
    version: int | None = None,
    ledger: LedgerLike = None,
) -> Rows:
    """The first `n` rows of an output, or those with these `ids`, or the dropped or failed ones."""
    opened = open_ledger(ledger, create=False)
    known = versions_of(opened, str(output_named(opened, output)))
    if dropped and failed:
        raise InputError("Give --dropped or --failed, one at a time.")
    named = [ids] if isinstance(ids, str) else list(map(str, ids))
    chosen = shown_version(opened, known) if version is None else version_numbered(known, version)
    if failed and version is None:  # Failures may be just what has kept it from being published.
        chosen = max(known, key=lambda each: (bool(each.job_id), each.used_at))
    listing = _listing(opened, chosen, dropped=dropped, failed=failed)
    rows = [] if dropped or failed or version else _in_the_table(chosen, n, named)
    if lacking := [id_ for id_ in named if not any(_is_of(row.id, id_) for row in rows)]:
        for each in [listing] + [_listing(opened, chosen, failed=True)] * (not (dropped or failed)):
            rows += rows_at(opened, chosen, each, each.places_of(lacking))
        if missing := [id_ for id_ in lacking if id_ not in {row.id for row in rows}]:
            raise InputError(f'Version {chosen.number} has no such row with the id "{missing[0]}".')
    elif not rows:
        rows = rows_at(opened, chosen, listing, np.arange(min(n, len(listing))))
    return Rows(_narrowed(rows, columns), len(listing), chosen.number)


def _listing(
    ledger: Ledger, version: HistoryRow, *, dropped: bool = False, failed: bool = False
) -> VersionRecords:
    if failed:
        return VersionRecords.of_job(ledger, version.job_id or 0, [State.FAILED])
    return VersionRecords.of(ledger, version, DROPPED if dropped else "")


def rows_at(
    ledger: Ledger, version: HistoryRow, listing: VersionRecords, places: np.ndarray
) -> list[Row]:
    listed, results = listing.take(places), RecipeResults.of(ledger, version)
    rows = list(map(results.row, listed, results.find(listed)))
    is_dedupe = isinstance(results.task, Dedupe)
    return _beside_survivors(ledger, version, rows) if is_dedupe else rows


def _beside_survivors(ledger: Ledger, version: HistoryRow, rows: list[Row]) -> list[Row]:
    """The cells that were compared are in the records of the steps that made the signatures."""
    twins = {row.id: twin for row in rows if (twin := twin_in(row.reason or ""))}
    compared: dict[tuple[str, bool], Cells] = {}
    for side, output in enumerate(version.steps[-1]["before"] if twins else ()):
        if signed := version_within(ledger, version, output):
            keys, listing = (
                [*twins, *(key for key, _ in twins.values())],
                VersionRecords.of(ledger, signed),
            )
            found = rows_at(ledger, signed, listing, listing.places_of(keys))
            compared |= {(row.id, bool(side)): row.inputs for row in found}
    return [
        row._replace(
            inputs=compared.get((row.id, False), {}) | row.inputs,
            survivor={"id": twin[0]} | compared.get(twin, {}),
        )
        if (twin := twins.get(row.id))
        else row
        for row in rows
    ]


def _is_of(id_: str, wanted: str) -> bool:
    return id_ == wanted or parent_of(id_) == wanted


def _in_the_table(version: HistoryRow, count: int, ids: Sequence[str]) -> list[Row]:
    """A single table is read itself, since it has the input's other columns too."""
    file, options = remap(version.output), version.steps[-1]["job"]["options"]
    if not (
        version.job_id and "as_text" in options and is_table_name(file.name) and file.is_file()
    ):
        return []
    with contextlib.closing(_rows_in(file, options.get("id_column") or "id", ids)) as rows:
        return list(rows if ids else itertools.islice(rows, count))


def _rows_in(file: Path, id_column: str, ids: Sequence[str]) -> Generator[Row, None, None]:
    wanted, first = set(ids), 1
    for frame in TableOpener("utf-8", quotes="csv").open(file).frames([]):
        length = length_of(frame)
        if id_column in frame:
            keys = [cell_text(cell) or "" for cell in as_list(frame.pop(id_column))]
        elif ids:  # Dropped rows have shifted the numbers.
            return
        else:
            keys = [f"row {first + at}" for at in range(length)]
        first += length
        places = [
            at
            for at, key in enumerate(keys)
            if not ids or key in wanted or parent_of(key) in wanted
        ]
        for at in places:
            yield Row(
                keys[at], {}, {n: as_list(cells)[0] for n, cells in taken(frame, [at]).items()}
            )


def _narrowed(rows: list[Row], columns: Sequence[str]) -> list[Row]:
    if not (columns and rows):
        return rows
    names = list(dict.fromkeys(name for row in rows for name in row.inputs | row.results))
    if missing := [name for name in columns if name not in [*names, "id"]]:
        raise InputError(
            f'These rows have no column "{missing[0]}". They have: {", ".join(names)}.'
        )
    return [
        row._replace(
            inputs={name: row.inputs[name] for name in columns if name in row.inputs},
            results={name: row.results[name] for name in columns if name in row.results},
        )
        for row in rows
    ]


class Profile(NamedTuple):
    """A new column's histogram, or its commonest values."""

    name: str
    measure: str
    bars: list[tuple[Any, int]]
    is_histogram: bool


class Data(NamedTuple):
    """What a report shows of a job's rows."""

    sample: list[Row]
    profiles: list[Profile]
    profiled: int
    dropped: Rows
    failed: Rows


def data_of(ledger: Ledger, output: str, job_id: int, count: int = 12) -> Data | None:
    """None if a later version has taken over the job's records."""
    if not (version := next((v for v in versions_of(ledger, output) if v.job_id == job_id), None)):
        return None

    def spread(listing: VersionRecords, most: int) -> list[Row]:
        places = np.linspace(0, len(listing) - 1, min(most, len(listing))).astype(int)
        return rows_at(ledger, version, listing, places)

    listing = _listing(ledger, version)
    sample = [row for row in spread(listing, count) if row.state == "done"]
    size = max((len(repr(row.results)) + _array_bytes(row) for row in sample), default=1)
    most = min(
        _MOST_PROFILED_FILES if listing.has_files else _MOST_PROFILED, _MOST_PROFILED_BYTES // size
    )
    done = [row for row in spread(listing, max(most, count)) if row.state == "done"]
    dropped, failed = (
        Rows(spread(each, count), len(each), version.number)
        for each in (
            _listing(ledger, version, dropped=True),
            _listing(ledger, version, failed=True),
        )
    )
    return Data(sample, list(_profiles(done)), len(done), dropped, failed)


def _array_bytes(row: Row) -> int:
    return sum(getattr(cell, "nbytes", 0) for cell in row.results.values())


def _profiles(rows: Sequence[Row]) -> Iterator[Profile]:
    for name in dict.fromkeys(name for row in rows for name in row.results):
        cells = [row.results.get(name) for row in rows]
        kinds = set(map(type, cells)) - {type(None)}
        counts = collections.Counter(cells) if kinds <= {str, bool, int} else None
        if counts and (
            len(counts) <= _TOP_VALUES or (int not in kinds and 2 * len(counts) < len(cells))
        ):
            yield Profile(name, f"{len(counts):,} distinct", counts.most_common(_TOP_VALUES), False)
            continue
        measure, of = ("values", float) if kinds <= {int, float} else ("lengths", len)
        if kinds == {np.ndarray}:
            measure, of = "norms", lambda cell: np.linalg.norm(cell.astype(float))
        elif not kinds <= {int, float} and not kinds <= {str, bytes, list, dict}:
            continue
        values = np.array([of(cell) for cell in cells if cell is not None], float)
        if len(values := values[np.isfinite(values)]):
            is_flat = np.isclose(values.min(), values.max())
            heights, edges = ([len(values)], values[:1]) if is_flat else np.histogram(values, _BINS)
            bars = [*zip(edges.tolist(), map(int, heights), strict=False), (float(values.max()), 0)]
            yield Profile(name, measure, bars, True)
