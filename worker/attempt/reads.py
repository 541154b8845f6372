"""Noting what a user's task has read, before any result that has come of it is committed."""

import contextlib
import functools
import os
import threading
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

import orjson

from ...common.errors import JobError, WorkerFault
from ...db import Ledger, versions
from ...db.rows import JobRow
from ...db.sql import storable
from ...db.versions import ALL_ROWS, MADE_FOLDER, THE_TASK, WRITTEN, Observation, VersionKey
from ...storage.inputs.embedded import unpack_files
from ...tasks import Task
from ...tasks.watching import remembered
from ...tasks.watching.cells import names_for, names_in, owner_named
from ...tasks.watching.dependencies import as_imported, in_words
from ...tasks.watching.observing import Sighting, Watcher, state_of
from ...tasks.watching.outside import ABSENT, Outside
from ..calls.bulk import BulkRun
from .batch import Batch, ClaimedItem


class _Rows:
    """Those of a batch, as far as they can account for a file."""

    def __init__(self, task: Task, items: Sequence[ClaimedItem], bulk: Sequence[BulkRun]) -> None:
        self._task, self._items, self._bulk = task, items, bulk
        self.has_ended = False

    @functools.cached_property
    def files(self) -> set[str]:
        """Those that the records list, and so check for themselves."""
        packed = filter(None, (item.row.files for item in self._items))
        files = (file for each in packed for file in unpack_files(each))
        return {os.path.abspath(str(getattr(file, "container", file))) for file in files}

    @functools.cached_property
    def names(self) -> set[str]:
        return self.names_of(self._items)

    def names_of(self, items: Sequence[ClaimedItem]) -> set[str]:
        """With those of the rows called in bulk, which stay there only while all is well."""
        rows = [(item.row.key, item.row.data, item.record.files) for item in items]
        rows += [("", data, ()) for run in self._bulk for data in run.column("data")]
        return {
            n
            for key, data, files in rows
            for n in names_in(self._task, key, orjson.loads(data), files)
        }

    @functools.cached_property
    def rescanned(self) -> set[str]:
        """The owners among the rows that the scan has found a changed or missing file for."""
        marked = [item for item in self._items if os.devnull in (item.row.files or "")]
        return set(map(owner_named, self.names_of(marked))) if marked else set()

    def lists(self, path: str) -> bool:
        return bool(self.files) and not self.files.isdisjoint([path, *map(str, Path(path).parents)])


class Reads:
    """Sightings come from all threads and helpers, so they are matched with every open batch."""

    def __init__(self, ledger: Ledger, job: JobRow, task: Task) -> None:
        self._ledger, self._task, self._key = ledger, task, VersionKey(job.target, job.recipe)
        self._found = as_imported(type(task))
        self._reach = self._found.reach
        self.is_watching = self._reach is not None
        shaping = [str(path) for path in task.shaping_files()] if self._reach else []
        self._outside = Outside(
            type(task), task, covered=[*shaping, *getattr(self._reach, "files", ())]
        )
        options = (value for value in task.options().values() if isinstance(value, str))
        self._names_in_code = set(map(os.path.basename, self._reach.texts if self._reach else ()))
        self._fixed_names = self._names_in_code.union(map(os.path.basename, options))
        self._watcher = Watcher()
        self._open: dict[str, _Rows] = {}
        self._pending: list[Sighting] = []
        self._noted: set[tuple[str, str, object]] = set()
        self._written: dict[str, str] = {}
        self._unnoted_writes: set[str] = set()
        self._is_checked = False
        self._lock = threading.Lock()

    def check_copy(self) -> None:
        """Before anything is paid for, compare what others have read with what there is here."""
        if self._is_checked or not self._reach:
            return
        for name, _, digest, signature in self._ledger.read(versions.of_all_rows, self._key):
            if self._outside.has_changed(name, digest, signature):
                raise self._differs(name)
        self._is_checked = True
        self._pending += remembered.still_in_use(self._task, self._reach)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """For a turn. What a batch has loaded counts even if that batch is taken back."""
        try:
            with self._watcher if self.is_watching else contextlib.nullcontext():
                yield
        finally:
            self._take()
            for sighting in self._pending:
                if sighting.is_for_all and not self._is_own(sighting) and self._name_of(sighting):
                    remembered.add(self._task, sighting, "")

    @contextlib.contextmanager
    def during(self, batch: Batch) -> Iterator[None]:
        if not self.is_watching:
            yield
            return
        self._open[batch.claim.token] = rows = _Rows(self._task, batch.items, batch.bulk)
        try:
            yield
        finally:
            rows.has_ended = True

    def expect_again(self, items: Sequence[ClaimedItem]) -> None:
        """New helpers warm up on these."""
        if self.is_watching:
            self._open[f"warm-up {uuid.uuid4()}"] = _Rows(self._task, items, ())

    def note(self, batch: Batch) -> None:
        if not self.is_watching:
            return
        with self._lock:
            ended = [key for key, rows in list(self._open.items()) if rows.has_ended]
            self._take()
            due = self._due(batch) if self._pending else []
            rows = self._open[batch.claim.token]
            for key in [*ended, batch.claim.token]:
                self._open.pop(key, None)
            try:
                self._store(due, rows)
            except BaseException:
                self._is_checked = False
                self._pending += [sighting for sighting, _ in due if sighting.keepers]
                raise

    def _take(self) -> None:
        for sighting in self._watcher.take():
            if sighting.is_write:
                self._add_write(sighting)
            else:
                self._pending.append(sighting)

    def _add_write(self, sighting: Sighting) -> None:
        if (name := sighting.read.name) not in self._written:
            self._written[name] = MADE_FOLDER if sighting.makes_folder else WRITTEN
            if sighting.read.kind == "file":  # The folder's listing is then the task's too.
                self._written.setdefault(os.path.dirname(name), WRITTEN)
                self._unnoted_writes |= {name, os.path.dirname(name)}

    def _is_own(self, sighting: Sighting) -> bool:
        name, written = sighting.read.name, self._written
        folders = map(str, Path(name).parents) if written else ()
        return name in written or MADE_FOLDER in map(written.get, folders)

    def _due(self, batch: Batch) -> list[tuple[Sighting, str]]:
        """Each with its owner. What only failed rows have read has shaped no result."""
        ours, every = self._open[batch.claim.token], list(self._open.values())
        others = [rows for rows in every if rows is not ours and not rows.has_ended]
        done = batch.live_items()
        has_results = bool(done) or any(run.size for run in batch.bulk)
        names_of_done = functools.cache(lambda: ours.names_of(done))
        pending, self._pending, due = dict.fromkeys(self._pending), [], []
        for sighting in pending:
            path, is_file = sighting.read.name, sighting.read.kind == "file"
            if sighting.may_write and state_of(path) != sighting.state:
                self._add_write(sighting)
            if self._is_own(sighting) or not self._name_of(sighting):
                continue
            if sighting.is_probe and state_of(path):  # The task has waited for it.
                continue
            if is_file and self._is_a_records_own(sighting, every):
                remembered.add(self._task, sighting, None)
                continue
            cell = sighting.named_by or (self._cell_for(sighting, every) if is_file else None)
            remembered.add(self._task, sighting, cell or "")
            if self._reach and sighting.at_import and self._reach.passes_by(*sighting.at_import):
                continue
            if cell is None and (has_results or sighting.keepers):
                due.append((sighting, ALL_ROWS))
            elif cell and (sighting.keepers or sighting.named_by or cell in names_of_done()):
                due.append((sighting, owner_named(cell)))
            elif any(cell is None or cell in rows.names for rows in others):
                self._pending.append(sighting)
        return due

    def _is_a_records_own(self, sighting: Sighting, every: Sequence[_Rows]) -> bool:
        """A function may compare each row with one of the input's files, which it then names."""
        path = sighting.read.name
        is_named = self._task.reads_rows and os.path.basename(path) in self._names_in_code
        return not (sighting.is_for_all or is_named) and any(rows.lists(path) for rows in every)

    def _cell_for(self, sighting: Sighting, every: Sequence[_Rows]) -> str | None:
        """None for a file that counts for all rows: in doubt, it does."""
        path, arguments = sighting.read.name, sighting.arguments
        if sighting.is_for_all or os.path.basename(path) in self._fixed_names:
            return None
        for name in names_for(path):
            is_given = arguments is None or any(name in each for each in arguments)
            if is_given and any(name in rows.names for rows in every):
                return None if name in self._fixed_names else name
        return None

    def _name_of(self, sighting: Sighting) -> str | None:
        name = self._outside.name_of(sighting.read)
        is_compared = name in self._found.shaping and sighting.read.kind == "variable"
        return None if is_compared else name

    def _store(self, due: Sequence[tuple[Sighting, str]], rows: _Rows) -> None:
        fresh = {(s.read.name, owner, s.state): s for s, owner in due}
        fresh = {key: sighting for key, sighting in fresh.items() if key not in self._noted}
        seen = [(s, each) for (_, owner, _), s in fresh.items() for each in self._observe(s, owner)]
        self._take()  # A file may have changed because the task has written it since.
        observed = [each for sighting, each in seen if not self._is_own(sighting)]
        observed += self._lasting_writes()
        conflicts = self._ledger.write(versions.observe, self._key, observed) if observed else ()
        for conflict in conflicts:
            if conflict.digest == ABSENT and conflict.owner in rows.rescanned:
                continue
            if conflict.owner == ALL_ROWS and conflict.digest:
                raise self._differs(conflict.name)
            words = in_words(conflict.name, type(self._task))
            raise JobError(f"{words} has changed since the job began. Give its command again.")
        self._noted.update(key for key in fresh if key[1] == ALL_ROWS)

    def _observe(self, sighting: Sighting, owner: str) -> Iterator[Observation]:
        """Without a digest, for a file that has changed since it was read."""
        name, read = self._name_of(sighting), sighting.read
        assert name
        digest = self._outside.digest_of(name)
        state = state_of(read.name) if read.kind == "file" else None
        if sighting.state and not state:  # A temporary file, of a program that the task has run.
            return
        digest = digest if state == sighting.state else ""
        yield Observation(storable(name), owner, digest, str(state))
        # From another working folder, the same code would open another file.
        if owner == ALL_ROWS and state and not os.path.isabs(sighting.as_opened):
            yield Observation(storable(f"./{os.path.normpath(sighting.as_opened)}"), owner, digest)

    def _lasting_writes(self) -> list[Observation]:
        paths, self._unnoted_writes = self._unnoted_writes, set()
        names = {path: self._outside.name_of_file(path) for path in paths if os.path.exists(path)}
        named = [(path, name) for path, name in names.items() if name]
        relative = [(path, f"./{os.path.relpath(path)}") for path, _ in named]
        return [Observation(storable(n), THE_TASK, self._written[p]) for p, n in named + relative]

    def _differs(self, name: str) -> WorkerFault:
        return WorkerFault(
            f"{in_words(name, type(self._task))} here differs from what the job has read. "
            "Give this worker the same, or give the job's command again."
        )
