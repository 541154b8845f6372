"""Per-record files of rows without ids, which follow their rows to other numbers.

A scan moves such a file into the store, as the result of its row's new number. From there it is
published like that of any row that comes back.
"""

import collections
import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection

from ...common.errors import WorkerFault
from ...db import Ledger, artifacts, scans, stored_files
from ...db.rows import ArtifactRow, RecordRow, StoredFileRow
from ...db.schema import OPEN, Mode, State
from ...db.stored_files import Described
from ...results.files import Copy, Origin, is_as_written
from ...results.store import open_store
from ...storage.digests import digest_bytes
from ...tasks import Record, Source
from ..job_spec import JobSpec
from ..paging import pages
from ..scan.entries import entry_of, without_contents
from .findings import Finding, Reason, output_paths
from .freshness import Root

_REASONS = (Reason.NEW, Reason.INPUT_CHANGED, Reason.OUTPUT_MISSING)


class Move(NamedTuple):
    """A result under its new number, and where it lies under the old one."""

    new: Described
    stored: StoredFileRow | None
    published: ArtifactRow | None


class Renumbering:
    def __init__(self, ledger: Ledger, spec: JobSpec, job_id: int) -> None:
        self._ledger, self._spec, self._job_id = ledger, spec, job_id
        self._free: dict[int, dict[str, list[RecordRow]]] = {}
        self._given: dict[str, RecordRow] = {}
        self._moves: dict[str, Move] = {}
        """Of the latest window, by key."""

    def find(
        self, findings: Sequence[Finding], root: Root, source: Source, source_id: int, prefix: str
    ) -> None:
        """Give rows the files that their content had under an earlier number."""
        wanting = [f for f in findings if f.reason in _REASONS and f.entry.is_numbered]
        self._moves = {}
        if not (root.id and (wanting := [f for f in wanting if not f.entry.problem])):
            return
        if source_id not in self._free:
            self._free[source_id] = self._rows_that_moved(source, source_id, prefix)
        for entry in (finding.entry for finding in wanting):  # A window may be compared twice.
            free = self._free[source_id].get(content_of(entry.data, entry.digest))
            if entry.key not in self._given and free and entry.declared == 1:
                self._given[entry.key] = free.pop()
        pairs = [(f, self._given[f.entry.key]) for f in wanting if f.entry.key in self._given]
        read, recipe = self._ledger.read, self._spec.recipe
        known = read(artifacts.at, root.id, [_path_of(row) for _, row in pairs])
        in_store = read(stored_files.of_keys, root.id, [row.key for _, row in pairs])
        stored = {(f.key, f.digest): f for f in in_store if f.recipe == recipe}
        store = read(scans.store_of, root.id) or ""
        for finding, row in pairs:
            entry, file = finding.entry, known.get(_path_of(row))
            is_own = file and file.checksum and (file.digest, file.recipe) == (row.digest, recipe)
            published = file if file and is_own and is_as_written(root.output.root, file) else None
            if not (old := published or stored.get((row.key, row.digest))):
                continue
            path, checksum = entry.outputs or "", old.checksum or ""
            new = Described(
                root.id, path, entry.key, entry.digest, recipe, old.size, checksum, old.result
            )
            self._moves[entry.key] = Move(new, stored.get((row.key, row.digest)), published)
            copy = Copy(path, store, stored_files.name_for(new), checksum)
            finding.origin = Origin([copy], old.result, True, self._spec.settings.overwrite)
            finding.is_copy = finding.is_renumbered = True

    def _rows_that_moved(
        self, source: Source, source_id: int, prefix: str
    ) -> dict[str, list[RecordRow]]:
        """By content, the records with a result whose numbers now have other content, or none."""
        listed = (item for item in source.read() if isinstance(item, Record))
        entries = (entry_of(record, position, source) for position, record in enumerate(listed))
        in_input = {hash((prefix + entry.key, entry.data, entry.files)) for entry in entries}
        rows = []
        columns = ("source_id", "key", "data", "files", "outputs", "digest", "state", "mode")
        for page in pages(self._ledger, self._job_id, [State.DONE, State.GONE, *OPEN], *columns):
            rows += (
                row
                for row in page
                if row.source_id == source_id and len(output_paths(row.outputs)) == 1
                if row.state not in OPEN or row.mode == Mode.MOVE
                if hash((row.key, row.data, row.files)) not in in_input
            )
        found = collections.defaultdict(list)
        # A row that went earlier may have handed its result on by now, so it is given last.
        rows.sort(key=lambda row: row.state == State.GONE)
        for row in reversed(rows):
            found[content_of(row.data, row.digest)].append(row)
        return found

    def store(self, findings: Sequence[Finding], root: Root) -> list[Move]:
        """Copy the files to their new names. The moves are to be noted with the records."""
        moving = [finding for finding in findings if finding.is_renumbered]
        if not (moving and root.id):
            return []
        store, moves = open_store(self._ledger.read(scans.store_of, root.id) or ""), []
        there = self._ledger.read(stored_files.of_keys, root.id, [f.entry.key for f in moving])
        listed = {(file.name, file.checksum) for file in there}
        for finding in moving:
            move, origin = self._moves[finding.entry.key], finding.origin
            finding.origin, finding.is_copy = None, False
            with contextlib.suppress(OSError, WorkerFault):  # Else the record is computed again.
                if (name := stored_files.name_for(move.new), move.new.checksum) not in listed:
                    if move.published:
                        store.take_copy(name, root.output.root / move.published.path)
                    elif move.stored:
                        store.take_copy(name, store.root / move.stored.name)
                finding.origin, finding.is_copy = origin, True
                moves.append(move)
        return moves

    def delete_old_copies(self, moves: Sequence[Move]) -> None:
        if names := [move.stored.name for move in moves if move.stored]:
            open_store(self._ledger.read(scans.store_of, moves[0].new.root_id) or "").delete(names)


def note_moves(db: Connection, moves: Sequence[Move]) -> None:
    """The old numbers lose their results, so that no two rows ever share one."""
    stored_files.remove(db, [move.stored.name for move in moves if move.stored])
    stored_files.add(db, [move.new for move in moves])
    paths = collections.defaultdict(list)
    for file in filter(None, (move.published for move in moves)):
        paths[file.root_id, file.attempt].append(file.path)
    for (root_id, attempt), some in paths.items():
        artifacts.distrust(db, root_id, some, written_by=attempt)


def _path_of(row: RecordRow) -> str:
    return row.outputs or ""


def content_of(data: str, digest: str) -> str:
    """A record's digest without its key: that of its data, and that of its files."""
    return digest_bytes(data.encode()) + digest.removeprefix(without_contents(digest))
