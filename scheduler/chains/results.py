"""What a step has made of a section's rows, as far as its batches have committed."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...common.parallel import fan_out
from ...db import Ledger, artifacts
from ...db.records import output_paths
from ...db.rows import RecordOrRun, SourceRow
from ...db.schema import State
from ...results import lookup
from ...results.files import is_as_written
from ...results.notes import BLOCKED
from ...results.writing import bounded
from ...storage.formats.flat_parts import exact_columns, flat_columns
from ...storage.formats.pack import rows_of
from ...storage.hashing import hashes_of, paired
from ...storage.inputs.table import Frame
from ...storage.paths import remap
from ...tasks.contract.task import Cells
from ...tasks.rows.base import RowTask
from ...tasks.rows.pieces import piece_id
from .records import Records, picked
from .rows import Endings, RowState, SectionRows, Shape, as_objects
from .steps import Step

MOST_BYTES = 16 << 20
"""Of the cells that are in memory together."""
_CARRIED_BYTES = 200
"""Of a row's results from all steps so far."""
_OPEN_SHARDS = 64
_STATES: dict[str, RowState] = {State.DONE: RowState.READY, State.FAILED: RowState.BLOCKED}
Made = Cells | list[Cells]


class Outcomes(ABC):
    """One for each of the rows that came to a step. A piece has its id in `id_column`."""

    states: np.ndarray
    id_column = "id"
    _last_read = (np.empty(0, int), np.empty(0, object))

    def __len__(self) -> int:
        return len(self.states)

    @property
    @abstractmethod
    def endings(self) -> Endings: ...

    @abstractmethod
    def _read(self, places: np.ndarray) -> list[Made | None]: ...

    def flat_columns(self, places: np.ndarray, *, exactly: bool = False) -> Frame | None:
        return None

    def to_carry(self, rows: SectionRows) -> Frame | None:
        """The results by place, once all of the rows that came have them, if they are small."""
        came = rows.states == RowState.READY
        if not came.any() or (rows.sizes + self.endings.sizes)[came].mean() > _CARRIED_BYTES:
            return None
        columns = self.flat_columns(np.flatnonzero(came), exactly=True)
        nearest = (came.cumsum() - 1).clip(0)  # No link leads to the others.
        return columns and {name: rows_of(column, nearest) for name, column in columns.items()}

    def made(self, places: np.ndarray) -> list[Made | None]:
        """None for a result that cannot be found just now."""
        is_wanted, made = np.full(len(self), False), np.empty(len(self), object)
        is_wanted[places] = self.states[places] == RowState.READY
        known, results = self._last_read
        made[known], is_wanted[known] = results, False
        if len(wanted := np.flatnonzero(is_wanted)):
            made[wanted] = results = as_objects(self._read(wanted))
            self._last_read = wanted, results
        return made[places].tolist()

    def shape(self, known: Shape, unknown: np.ndarray) -> Shape:
        """Read the results at the `unknown` places, to complete what is `known`."""
        counts, ids, is_lost = (column.copy() for column in known)
        for some in bounded(self.endings.sizes[unknown], MOST_BYTES):
            made = self.made(places := unknown[some])
            if set(map(type, made)) == {dict} and not any("id" in (each or ()) for each in made):
                continue
            for place, each in zip(places.tolist(), made, strict=True):
                if each is None:
                    is_lost[place] = True
                elif isinstance(each, list):
                    counts[place], ids[place] = len(each), [row[self.id_column] for row in each]
                elif "id" in each:
                    ids[place] = [each["id"]]
        return Shape(counts, ids, is_lost)


class StepResults:
    """The way from a job's records to their results: in its store, or in their own files."""

    def __init__(self, ledger: Ledger, step: Step) -> None:
        self.ledger, self.step = ledger, step
        self.in_shard = functools.lru_cache(_OPEN_SHARDS)(self._open)

    def _open(self, shard_id: int) -> lookup.StoredResults:
        job = self.step.job
        assert job
        return lookup.results_in_shard(self.ledger, shard_id, job, self.step.task, job.recipe)

    def parts(self, shard_id: int, labels: np.ndarray) -> Sequence[bytes | None]:
        if None in (parts := self.in_shard(shard_id).fetch(labels)[1]):
            # A shard that fails to be read may have been on its way.
            self.in_shard.cache_clear()
            return self.in_shard(shard_id).fetch(labels)[1]
        return parts

    def files(self, rows: Sequence[RecordOrRun], source: SourceRow) -> list[list[Path] | None]:
        """None for a record with a file that is missing, or that someone has edited."""
        root, paths = remap(source.location), [output_paths(row.outputs) for row in rows]
        changed = set()
        if isinstance(root, Path):  # In a bucket, a look at each file would take too long.
            wanted = {path for some in paths for path in some}
            known = list(self.ledger.read(artifacts.at, source.root_id, wanted).values())
            verdicts = fan_out(functools.partial(is_as_written, root), known)
            changed = {
                file.path for file, is_same in zip(known, verdicts, strict=True) if not is_same
            }
        return [[root / p for p in some] if changed.isdisjoint(some) else None for some in paths]


class StepOutcomes(Outcomes):
    def __init__(
        self,
        results: StepResults,
        sources: Sequence[SourceRow],
        records: Records,
        found: np.ndarray,
    ) -> None:
        """`found` has the index of each row's record, or -1."""
        self._results, self._step = results, results.step
        self.records, self.found = records, found
        self.sources = {source.id: source for source in sources}
        self.id_column = self._step.column_for_pieces
        self._shard_ids = self._of_rows(lambda row: row.shard_id or 0, int, 0)
        self._labels = np.append(records.labels, np.uint64(0))[found]
        waiting = RowState.WAITING
        self.states = self._of_rows(lambda row: _STATES.get(row.state, waiting), np.uint8, waiting)

    def row_at(self, place: int) -> RecordOrRun | None:
        """The row in the ledger of a row's record."""
        index = int(self.found[place])
        return self.records.rows[self.records.owners[index]] if index >= 0 else None

    def keys(self) -> np.ndarray:
        return picked(self.records.column("key"), self.found)

    def _of_rows(self, field: Any, kind: Any, otherwise: Any) -> np.ndarray:
        return np.append(self.records.of_rows(field, kind), np.array([otherwise], kind))[self.found]

    @functools.cached_property
    def endings(self) -> Endings:  # pyright: ignore[reportIncompatibleMethodOverride]
        states = self.states
        whys = self._of_rows(self._why, object, str(self._step))
        versions = paired(self._labels, self._of_rows(_version_of, np.uint64, 0))
        sizes = np.zeros(len(states), int)
        for shard_id, places in self._by_shard(np.flatnonzero(states == RowState.READY)):
            (store := self._results.in_shard(shard_id)).refresh()
            fields = store.entries(store.find(self._labels[places])).fields
            versions[places] = paired(paired(versions[places], fields["checksum"]), fields["size"])
            sizes[places] = fields["size"]
        return Endings(states, whys, versions, sizes)

    def _why(self, row: RecordOrRun) -> str | None:
        if row.state == State.FAILED:
            return f"{BLOCKED} {self._step} failed on it: {row.error}"
        return None if row.state == State.DONE else str(self._step)

    def _by_shard(self, places: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        shard_ids = self._shard_ids[places]
        for shard_id in {row.shard_id for row in self.records.rows if row.shard_id}:
            if len(own := places[shard_ids == shard_id]):
                yield shard_id, own

    def parts(self, places: np.ndarray) -> Sequence[Any]:
        parts = np.empty(len(self), object)
        for shard_id, own in self._by_shard(places):
            found = self._results.parts(shard_id, self._labels[own])
            if len(own) == len(places):
                return found
            parts[own] = as_objects([*found])
        return parts[places].tolist()

    def flat_columns(self, places: np.ndarray, *, exactly: bool = False) -> Frame | None:
        task = self._step.task
        if not isinstance(task, RowTask) or (self.states[places] != RowState.READY).any():
            return None
        parse = exact_columns if exactly else flat_columns
        columns = None if None in (parts := self.parts(places)) else parse(parts)
        return columns and task.without_own_id(columns)

    def _read(self, places: np.ndarray) -> list[Made | None]:
        task, found = self._step.task, self.parts(places)
        if isinstance(task, RowTask) and None not in found:
            made: list[Any] = task.cells_in(found)
        else:
            made = list(map(self._made_of, places.tolist(), found, self._files(places)))
        if list in set(map(type, made)):
            made = list(map(self._with_ids, made, self.keys()[places]))
        return made

    def _files(self, places: np.ndarray) -> list[list[Path] | None]:
        rows = [self.records.rows[owner] for owner in self.records.owners[self.found[places]]]
        files: list[list[Path] | None] = [[]] * len(rows)
        for source_id in {row.source_id for row in rows if row.outputs}:
            own = [index for index, row in enumerate(rows) if row.source_id == source_id]
            found = self._results.files([rows[index] for index in own], self.sources[source_id])
            for index, paths in zip(own, found, strict=True):
                files[index] = paths
        return files

    def _made_of(self, place: int, part: bytes | None, files: list[Path] | None) -> Made | None:
        if files is None or (part is None and self._shard_ids[place]):
            return None
        try:
            return self._step.task.made_cells(part, files)
        except FileNotFoundError:
            return None

    def _with_ids(self, made: Made | None, key: str) -> Made | None:
        if not isinstance(made, list):
            return made
        return [cells | {self.id_column: piece_id(key, n)} for n, cells in enumerate(made)]


def _version_of(row: RecordOrRun) -> int:
    """Of what no pack tells. A file that is made again keeps its path."""
    is_in_pack = row.shard_id and row.state == State.DONE and not row.outputs
    return 0 if is_in_pack else int(hashes_of([f"{row.id} {row.changes}"])[0])
