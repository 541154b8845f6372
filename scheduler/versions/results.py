"""Reading the results that one recipe has for some rows of an output."""

import contextlib
import functools
import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
from sqlalchemy import Connection

from ...common.secrets import redact
from ...db import Ledger, artifacts, packs, scans, stored_files
from ...db.records import output_paths
from ...db.rows import HistoryRow
from ...outputs.known import KnownOutput, output_at
from ...results.files import is_as_written
from ...results.lookup import StoredResults, kept_columns, labels_of
from ...results.notes import reason_dropped
from ...storage import cells
from ...storage.inputs.embedded import unpack_files
from ...storage.paths import remap, to_path
from ...tasks import Task
from ...tasks.contract.task import Cells
from ...tasks.dedupe.dedupe import VERDICT
from ...tasks.encoders.base import array_in
from ...tasks.rows.base import DROPPED, RowTask
from .listing import VersionRecord
from .stand_in import reader_of

ROWS = "(rows)"
"""In place of a column: how many rows a record has become, where that is not one."""
_TEXT_FILES = {".txt", ".md", ".srt", ".vtt", ".json", ".jsonl", ".csv", ".html"}


class Row(NamedTuple):
    id: str
    inputs: Cells
    """The cells that the task has read."""
    results: Cells
    state: str = "done"
    """Or "dropped" or "failed"."""
    reason: str | None = None
    traceback: str | None = None
    published: Cells | None = None
    """The results that it is compared with, where they differ."""
    survivor: Cells | None = None
    """For a duplicate: the id and the compared cell of the row that it resembles."""

    def cells(self) -> Cells:
        """Its results. A dropped row has become none."""
        return {ROWS: 0} if self.state == "dropped" else self.results


class StoredResult(NamedTuple):
    made: Cells | list[Cells]
    notes: str | None
    size: int


class RecipeResults:
    def __init__(
        self,
        ledger: Ledger,
        job: Mapping[str, Any],
        task: Task,
        reads: Sequence[str],
    ) -> None:
        self._ledger, self._job, self.task, self._reads = ledger, job, task, reads
        self._known = known = ledger.read(known_output, job["output"])
        table_ids = [table.id for table in known.tables] if known else []

        def list_packs() -> list[Any]:
            listed = ledger.read(packs.of_tables, table_ids)
            return [pack for pack in listed if pack.recipe == job["recipe"]]

        self.parts = StoredResults(ledger, list_packs, job["options"], task, job["recipe"])

    @classmethod
    def of(cls, ledger: Ledger, version: HistoryRow) -> "RecipeResults":
        step = version.steps[-1]
        return cls(ledger, step["job"], reader_of(step), step["reads"])

    def find(self, rows: Sequence[VersionRecord]) -> list[StoredResult | None]:
        keys, digests = [row.key for row in rows], [row.digest for row in rows]
        numbers, parts = self.parts.fetch(labels_of(keys, digests))
        notes = self.parts.entries(numbers).notes
        return [
            StoredResult(self.task.made_cells(part, []), note, len(part))
            if part is not None
            else file
            for part, note, file in zip(parts, notes, self._in_files(rows), strict=True)
        ]

    def columns(self, numbers: np.ndarray) -> dict[str, np.ndarray]:
        """The new cells of some stored results."""
        from ...storage.formats.flat_parts import flat_columns

        parts: Any = self.parts.read(numbers)
        if parts.count(None):
            raise FileNotFoundError(f"Some results of {self._job['output']} cannot be read")
        if isinstance(self.task, RowTask) and (flat := flat_columns(parts)):
            own = self._own(self.task.without_own_id(flat))
            return {name: each.to_numpy(zero_copy_only=False) for name, each in own.items()}
        return by_column([self.cells_of(self.task.made_cells(part, [])) for part in parts])

    def cells_of(self, made: Cells | list[Cells]) -> Cells:
        """A file stands for its content. The pieces of a split row make a list in each column."""
        if not isinstance(made, list):
            made = made if isinstance(made, dict) else {self.task.name: made}
            return {name: _content_of(cell) for name, cell in self._own(made).items()}
        names = self._own(dict.fromkeys(name for piece in made for name in piece))
        return {ROWS: len(made)} | {name: [piece.get(name) for piece in made] for name in names}

    def _own(self, made: Cells) -> Cells:
        kept = kept_columns(self._job["options"])
        return {name: cell for name, cell in made.items() if name not in kept} if kept else made

    def row(self, listed: VersionRecord, result: StoredResult | None) -> Row:
        inputs = self.inputs_of(listed)
        verdict = inputs.pop(VERDICT, None)
        if listed.error or not result:
            error, _, traceback = redact(listed.error or "its result is not kept").partition("\n")
            return Row(listed.key, inputs, {}, "failed", error, traceback or None)
        if result.made == []:
            return Row(listed.key, inputs, {}, "dropped", verdict or reason_dropped(result.notes))
        return Row(listed.key, inputs, self.cells_of(result.made))

    def inputs_of(self, row: VersionRecord) -> Cells:
        files, data = unpack_files(row.files) if row.files else (), orjson.loads(row.data or "null")
        if not isinstance(self.task, RowTask):
            data = data[0] if self._job["options"].get("keep_columns") and data else data
            data = next(iter(files), None) if data is None else data
            return {} if data is None else {next(iter(self._reads), "input"): data}
        values = cells.from_json(data or [], files)
        names = self._reads or [f"input {n + 1}" for n in range(len(values))]
        return dict(zip(names, values, strict=False))

    def _in_files(self, rows: Sequence[VersionRecord]) -> list[StoredResult | None]:
        known = self._known
        if not (known and known.has_files and any(row.outputs or not known.tables for row in rows)):
            return [None] * len(rows)
        root, store = remap(known.location), self._ledger.read(scans.store_of, known.root_id)
        paths = [path for row in rows for path in output_paths(row.outputs)]
        stored = self._ledger.read(stored_files.of_keys, known.root_id, [row.key for row in rows])
        files: dict[tuple[str, str], Any] = {
            (file.path, file.digest): file for file in stored if file.recipe == self._job["recipe"]
        }
        for file in self._ledger.read(artifacts.at, known.root_id, paths).values():
            if file.recipe == self._job["recipe"] and is_as_written(root, file):
                files[file.path, file.digest] = file

        def located(file: Any) -> Path:
            if not hasattr(file, "name"):
                return root / file.path
            # In the store, a file lacks the suffix that tells how to read it.
            copy = self._scratch / file.name / file.path
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes((remap(store or "") / file.name).read_bytes())
            return copy

        def result_of(row: VersionRecord) -> StoredResult | None:
            if row.result and not row.outputs and DROPPED in row.result:
                return StoredResult([], row.result, 0)
            own = [files.get((path, row.digest)) for path in output_paths(row.outputs)]
            with contextlib.suppress(FileNotFoundError):
                if found := [file for file in own if file] if all(own) else None:
                    made = self.task.made_cells(None, list(map(located, found)))
                    return StoredResult(made, found[0].result, sum(file.size for file in found))
            return None

        return list(map(result_of, rows))

    @functools.cached_property
    def _scratch(self) -> Path:
        folder = tempfile.mkdtemp(prefix="batchmill-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)


def known_output(db: Connection, output: str) -> KnownOutput | None:
    """An output may also be the one file of a task that has a single record."""
    if found := output_at(db, path := to_path(output)):
        return found
    around = output_at(db, path.parent)
    return around and around._replace(tables=[])


def by_column(rows: Sequence[Cells]) -> dict[str, np.ndarray]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {
        name: np.fromiter((row.get(name, absent(name)) for row in rows), object, len(rows))
        for name in names
    }


def absent(name: str) -> Any:
    return 1 if name == ROWS else None


def _content_of(cell: Any) -> Any:
    if not hasattr(cell, "suffix") or cell.is_dir():
        return cell
    if cell.suffix in (".npy", ".npz"):
        return array_in(cell.read_bytes())
    content = cell.read_bytes()
    return content.decode(errors="replace") if cell.suffix in _TEXT_FILES else content
