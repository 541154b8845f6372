"""Per-record files of rows without ids, which follow their rows to other numbers.

A scan moves such a file into the store, as the result of its row's new number. From there it is
published like that of any row that comes back. A file that no row takes stays in the store, with a
note of the content that it was made for.
"""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection

from ...common.errors import WorkerFault
from ...db import Ledger, artifacts, records, scans, stored_files
from ...db.paging import pages
from ...db.records import output_paths
from ...db.rows import ArtifactRow, RecordRow, StoredFileRow
from ...db.schema import OPEN, Mode, State
from ...db.stored_files import Described
from ...results.content import content_of
from ...results.files import (
    Copy,
    Origin,
    copy_to_store,
    delete_from_store,
    is_as_written,
    store_once,
)
from ...results.store import open_store
from ...tasks import Record, Source
from ..job_spec import JobSpec
from ..scan.entries import Entry, entry_of
from .findings import Finding, Reason
from .freshness import Root

LACKING = (Reason.NEW, Reason.INPUT_CHANGED, Reason.OUTPUT_MISSING)
_COLUMNS = ("source_id", "key", "data", "files", "outputs", "digest", "state", "mode", "is_kept")


class Holder(NamedTuple):
    """The record that a result was last for."""

    key: str
    digest: str
    path: str


class _Move(NamedTuple):
    """A result under its new number, and where it lies under the old one."""

    new: Described
    stored: StoredFileRow | None
    published: ArtifactRow | None

    def original(self, output: Path, store: Path) -> Path:
        """The stored copy if there is one, since a worker may replace the published one."""
        if self.stored and self.stored.checksum == self.new.checksum:
            file = store / self.stored.name
            if not self.published or file.exists():
                return file
        assert self.published
        return output / self.published.path


class FileChanges(NamedTuple):
    """What is to be noted in the same transaction as a window's records."""

    root_id: int
    moves: Sequence[_Move]
    displaced: Sequence[ArtifactRow]
    contents: Sequence[tuple[str, str, str]]

    def apply(self, db: Connection) -> None:
        artifacts.lock_root(db, self.root_id)  # Or a fence could list a file that moves here.
        stored_files.add(db, [*self.displaced, *(move.new for move in self.moves)])
        stored_files.note_contents(db, self.root_id, self.contents)
        # The old numbers lose their results, so that no two rows ever share one.
        stored_files.remove(db, self.old_copies)
        paths = collections.defaultdict(list)
        for file in filter(None, (move.published for move in self.moves)):
            paths[file.attempt].append(file.path)
        for attempt, some in paths.items():
            artifacts.distrust(db, self.root_id, some, written_by=attempt)

    @property
    def old_copies(self) -> list[str]:
        reused = {stored_files.name_for(move.new) for move in self.moves}
        return [*{move.stored.name for move in self.moves if move.stored} - reused]


class Renumbering:
    def __init__(self, ledger: Ledger, spec: JobSpec, job_id: int) -> None:
        self._ledger, self._spec, self._job_id = ledger, spec, job_id
        self._free: dict[int, dict[str, list[Holder]]] = {}
        self._given: dict[str, Holder] = {}
        self._moves: dict[str, _Move] = {}
        """Of the latest window, by key."""

    def find(
        self, findings: Sequence[Finding], root: Root, source: Source, source_id: int, prefix: str
    ) -> None:
        """Give rows the files that their content had under an earlier number."""
        wanting = [f for f in findings if f.reason in LACKING and f.entry.is_numbered]
        if not (root.id and (wanting := [f for f in wanting if not f.entry.problem])):
            return
        if source_id not in self._free:
            self._free[source_id] = self._free_results(root.id, source, source_id, prefix)
        self._give(wanting, self._free[source_id], root, root.id)

    def _may_move(self, entry: Entry) -> bool:
        return entry.is_numbered

    def _give(
        self, wanting: Sequence[Finding], results: dict[str, list[Holder]], root: Root, root_id: int
    ) -> None:
        self._moves = {}
        for entry in (finding.entry for finding in wanting):  # A window may be compared twice.
            free = results.get(content_of(self._spec.task, entry))
            if entry.key not in self._given and free and entry.declared == 1:
                self._given[entry.key] = free.pop()
        pairs = [(f, self._given[f.entry.key]) for f in wanting if f.entry.key in self._given]
        read, recipe = self._ledger.read, self._spec.recipe
        known = read(artifacts.at, root_id, [row.path for _, row in pairs])
        in_store = read(stored_files.of_keys, root_id, [row.key for _, row in pairs])
        stored = {(f.key, f.digest): f for f in in_store if f.recipe == recipe}
        store = read(scans.store_of, root_id) or ""
        for finding, row in pairs:
            entry, file = finding.entry, known.get(row.path)
            is_own = file and file.checksum and (file.digest, file.recipe) == (row.digest, recipe)
            published = file if file and is_own and is_as_written(root.output.root, file) else None
            if not (old := published or stored.get((row.key, row.digest))):
                continue
            path, checksum = entry.outputs or "", old.checksum or ""
            new = Described(
                root_id, path, entry.key, entry.digest, recipe, old.size, checksum, old.result
            )
            self._moves[entry.key] = _Move(new, stored.get((row.key, row.digest)), published)
            copy = Copy(path, store, stored_files.name_for(new), checksum)
            finding.origin = Origin([copy], old.result, True, self._spec.settings.overwrite)
            finding.is_copy = finding.is_renumbered = True

    def _free_results(
        self, root_id: int, source: Source, source_id: int, prefix: str
    ) -> dict[str, list[Holder]]:
        """By content. The last of each is given first, so published results come last."""
        found = collections.defaultdict(list)
        for content, holder in self._displaced(root_id):
            if holder.key.rstrip("0123456789") == prefix:
                found[content].append(holder)
        for row in reversed(self._rows_that_moved(source, source_id, prefix)):
            holder = Holder(row.key, row.digest, row.outputs or "")
            # A row that went earlier may have handed its result on by now.
            same = found[content_of(self._spec.task, row)]
            same.insert(0 if row.state == State.GONE else len(same), holder)
        return found

    def _displaced(self, root_id: int) -> Iterator[tuple[str, Holder]]:
        """The stored files whose records have had other content since, each with its own."""
        for page in stored_files.pages(self._ledger, root_id):
            own = [f for f in page if f.content and f.recipe == self._spec.recipe]
            rows = self._ledger.read(records.by_key, self._job_id, [file.key for file in own])
            for file in own:
                if file.key not in rows or rows[file.key].digest != file.digest:
                    yield file.content or "", Holder(file.key, file.digest, file.path)

    def _rows_that_moved(self, source: Source, source_id: int, prefix: str) -> list[RecordRow]:
        """The records with a result whose numbers now have other content, or none."""
        listed = (item for item in source.read() if isinstance(item, Record))
        entries = (entry_of(record, position, source) for position, record in enumerate(listed))
        in_input = {hash((prefix + entry.key, entry.data, entry.files)) for entry in entries}
        own = (row for row in self._rows_with_results() if row.source_id == source_id)
        return [row for row in own if hash((row.key, row.data, row.files)) not in in_input]

    def _rows_with_results(self) -> Iterator[RecordRow]:
        for page in pages(self._ledger, self._job_id, [State.DONE, State.GONE, *OPEN], *_COLUMNS):
            for row in page:
                has_result = row.state not in OPEN or row.mode == Mode.MOVE
                if has_result and len(output_paths(row.outputs)) == 1:
                    yield row

    def store(self, findings: Sequence[Finding], root: Root) -> FileChanges | None:
        """Copy into the store the files that move, and those whose numbers other rows take."""
        numbered = [finding for finding in findings if self._may_move(finding.entry)]
        replaced = [f.row for f in numbered if f.row and f.row.digest != f.entry.digest]
        moving = [finding for finding in numbered if finding.is_renumbered]
        if not (root.id and (replaced or moving)):
            return None
        moves = self._copy(moving, root, root.id) if moving else []
        taken = {move.published.path for move in moves if move.published}
        paths = [path for row in replaced for path in output_paths(row.outputs)]
        known = self._ledger.read(artifacts.at, root.id, {*paths} - taken).values()
        settled = [file for file in known if not file.in_flight]
        displaced, _ = copy_to_store(self._ledger, root.output.root, settled)
        contents = [(row.key, row.digest, content_of(self._spec.task, row)) for row in replaced]
        changes = FileChanges(root.id, moves, displaced, contents)
        handed_on = set(changes.old_copies)
        for finding in numbered:  # An equal row has taken the result that this one once had.
            if finding.origin and finding.origin.files[0].name in handed_on:
                finding.origin, finding.is_copy = None, False
        return changes

    def _copy(self, moving: Sequence[Finding], root: Root, root_id: int) -> list[_Move]:
        store, moves = open_store(self._ledger.read(scans.store_of, root_id) or ""), []
        for finding in moving:
            move, origin = self._moves[finding.entry.key], finding.origin
            finding.origin, finding.is_copy = None, False
            with contextlib.suppress(OSError, WorkerFault):  # Else the record is computed again.
                store_once(store, move.new, move.original(root.output.root, store.root))
                finding.origin, finding.is_copy = origin, True
                moves.append(move)
        return moves

    def delete_old_copies(self, changes: FileChanges) -> None:
        delete_from_store(self._ledger, changes.root_id, changes.old_copies)
