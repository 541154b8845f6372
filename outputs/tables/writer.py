"""Writing a table or a shard from the results in its store."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

import numpy as np

from ...common.errors import JobError
from ...common.wording import counted
from ...db import jobs, packs, runs, shards
from ...db.artifacts import Reservation
from ...db.packs import UNPROVEN
from ...db.paging import with_members
from ...db.rows import PackRow
from ...db.schema import COUNTED, Trouble
from ...db.writes import Written, WrittenTypes
from ...results import upkeep
from ...results.lookup import LoadedPack, StoredResults
from ...results.writing import (
    bounded,
    edition_columns,
    has_other_text_columns,
    holds_large_arrays,
    summary_of,
)
from ...storage.digests import digest_value
from ...storage.formats.entries import Entries, part_checksum
from ...storage.formats.label import Label, PartInfo, pack_rows
from ...storage.formats.sink import in_pieces
from ...storage.hashing import HashIndex
from ...storage.paths import STAGING_FOLDER
from ...storage.places.place import Staged
from ...tasks import Members, Task
from .context import WriteContext
from .pack_list import PackList
from .published import Published
from .wanted_rows import GAP, KeysOnDemand, RecordAt, ShardRows, TableRows

_CHUNK_BYTES = 16 << 20
_WITHOUT_GAPS = (None, Trouble.PREVIEW, Trouble.THINNED)


Gathering = Callable[[], AbstractContextManager[Callable[[], str | None]]]
"""A context for `Task.gather`. It gives a function that names an input that has changed."""


class _Unreadable(Exception):
    """A pack has failed to give a result that it is listed with."""


class Writer:
    def __init__(
        self,
        context: WriteContext,
        task: Task,
        written: Written,
        failed: set[RecordAt],
        fresh: LoadedPack,
        gathering: Gathering,
    ) -> None:
        """`fresh` are the batch's own results, and `failed` its records that have none."""
        self._context, self._ledger, self._files = context, context.ledger, context.files
        self._job, self._task, self._recipe = context.job, task, context.job.recipe
        self._written, self._write, self._gathering = written, written.write, gathering
        self._fresh, self._new_packs = fresh, PackList(context, written.write)
        self._old = Published(self._ledger, self._write.id, hashes=self._write.must_rewrite)
        arguments = (context, self._write, failed)
        is_table = self._write.is_whole_table
        self._rows = TableRows(*arguments) if is_table else ShardRows(*arguments, self._old)
        self._labels = self._rows.labels
        left_out = np.flatnonzero(self._rows.is_left_out).tolist()
        # A table may copy cells of its input, which another command reads in another way.
        self._inputs_digest = digest_value([self._write.inputs, self._job.command, *left_out])
        self._backup_reason: str | None = None

    def write(self) -> None:
        written, rows = self._written, self._rows
        self._require_consent()
        if self._would_be_shortened():
            written.trouble = Trouble.WITHHELD
            written.message = (
                f"it keeps its {self._old.length:,} rows as they were, since --limit would shorten "
                "it. To bring it up to date, give the command without --limit."
            )
            return
        if rows.trouble == Trouble.WITHHELD:
            self._withhold(rows.message)
            return
        if self._is_as_wanted():
            self._keep_file()
        elif not self._replace_file():
            return
        written.trouble, written.message = rows.trouble, rows.message
        if self._backup_reason and rows.trouble in (None, Trouble.THINNED):
            written.trouble, written.message = Trouble.DISPLACED, self._backup_reason
        written.is_settled = True
        written.left_runs = rows.left_runs if isinstance(rows, ShardRows) else []

    def _require_consent(self) -> None:
        old, write = self._old, self._write
        if write.schema and write.schema != digest_value(write.table_schema):
            raise JobError(
                f"{write.location} now holds shards of another schema. Choose another output."
            )
        if not old.is_there and old.file.is_dir():
            raise JobError(f"{old.file} is a folder that batchmill did not make. Choose another.")
        if not old.is_there or write.may_overwrite or old.recipe == self._recipe:
            return
        if old.recipe:
            raise JobError(
                f"{old.file} was made with another task, model or options. "
                "Pass --overwrite to replace such files, or choose another output."
            )
        if old.recipe is None or write.is_whole_table:
            raise JobError(
                f"{old.file} exists, and the ledger does not know it. Pass --overwrite to "
                "replace such files or --adopt to take them over, or choose another output."
            )

    def _is_own_edition(self) -> bool:
        return self._old.is_intact and self._old.recipe == self._recipe

    def _would_be_shortened(self) -> bool:
        is_preview = self._write.may_preview and self._rows.trouble in _WITHOUT_GAPS
        return is_preview and self._is_own_edition() and self._rows.length < self._old.length

    def _is_as_wanted(self) -> bool:
        old = self._old
        if self._write.must_rewrite or not self._is_own_edition():
            return False
        noted = (old.shard.file_checksum, old.shard.file_digest)
        if self._write.is_whole_table and noted != (old.checksum, self._inputs_digest):
            return False
        is_same = old.edition[0].summary == summary_of(self._labels)
        return is_same and not has_other_text_columns(old.edition[0], self._job.options)

    def _keep_file(self) -> None:
        written, old = self._written, self._old
        written.edition, written.checksum = old.edition[0].attempt, old.checksum
        written.signature = old.signature
        # The two differ if the file's writer was killed before its commit.
        if old.shard.file_checksum != old.checksum:
            self._reserve(old.file.stat().st_size, old.checksum)

    def _withhold(self, message: str | None) -> None:
        """Leave the table unwritten. An outdated file is moved away."""
        written = self._written
        written.trouble, written.message = Trouble.WITHHELD, message
        if self._old.is_there and self._rows.is_finished:
            self._pack_old_results()
            self._vacate(keeps_copy=self._write.trouble != Trouble.PREVIEW)
            written.is_settled = True

    def _replace_file(self) -> bool:
        """False if the write is not done, as when some records must be computed again first."""
        self._results = self._open_results(self._recipe, UNPROVEN)
        self._results.add_unlisted(self._fresh.entries, self._fresh.parts)
        while self._find_results():
            try:
                return self._stage_file()
            except _Unreadable:
                self._erase_unreadable()
        return False

    def _open_results(self, *recipes: str) -> StoredResults:
        # With `self` in it, the function would make a cycle that keeps all results in memory.
        ledger, shard_id, old = self._ledger, self._write.id, self._old

        def list_packs() -> list[PackRow]:
            listed = ledger.read(packs.of_shard, shard_id)
            return [pack for pack in listed if pack.recipe in recipes and old.has(pack)]

        return StoredResults(self._ledger, list_packs, self._job.options, self._task, self._recipe)

    def _find_results(self) -> bool:
        results, rows = self._results, self._rows
        self._numbers = results.find(self._labels)
        is_lost = (self._numbers < 0) & (self._labels != GAP)
        if is_lost.any() and not results.reads_copies:
            results.reads_copies = True
            results.refresh()
            return self._find_results()
        if is_lost.any():
            chunks = np.concatenate([chunk.chunks for chunk in rows.chunks])[is_lost]
            positions = np.concatenate([chunk.positions for chunk in rows.chunks])[is_lost]
            for chunk, position in zip(chunks.tolist(), positions.tolist(), strict=True):
                if chunk:
                    self._written.lost.setdefault(chunk, []).append(position)
            if not self._written.lost and isinstance(rows, ShardRows):
                rows.leave_out(is_lost)
                self._labels, self._numbers = self._labels[~is_lost], self._numbers[~is_lost]
        self._entries = results.entries(self._numbers)
        return not self._written.lost

    def _erase_unreadable(self) -> None:
        """Find all such results at once, and make way for those that replace them."""
        results, ledger = self._results, self._ledger
        for some in bounded(self._entries.fields["size"], _CHUNK_BYTES):
            results.fetch(self._labels[some])

        def is_unreadable(pack: PackRow, entries: Entries) -> np.ndarray:
            return np.isin(np.arange(entries.length), results.unreadable_rows(pack))

        upkeep.erase(ledger, lambda: ledger.read(packs.of_shard, self._write.id), is_unreadable)
        results.refresh()

    def _stage_file(self) -> bool:
        write, token = self._write, self._context.token
        if not (self._rows.chunks or write.is_whole_table):
            self._secure_old_file()
            self._vacate(keeps_copy=bool(self._backup_reason))
            self._written.emptied_under = self._recipe if self._is_own_edition() else None
            return True
        members = Members.of_chunks(
            self._chunks, write.table_schema, self._label, self._types_beside()
        )
        members.taken_ids = write.taken_ids or ()
        with self._gathering() as find_changed:
            content = in_pieces(self._task.gather(write.path, members))
            staged = self._context.staging.write(write.path, content)
            if (changed := find_changed()) is not None:
                self._withhold(f"{changed} changed after the job read it. Give the command again.")
                return False
        entries = self._entries
        is_large = not write.is_whole_table and holds_large_arrays(
            self._task, self._results, self._numbers
        )
        is_only_copy = is_large and self._gives_back(staged, members.layout)
        if is_only_copy:
            self._files.only_copies[write.id] = HashIndex([entries.hashes("content")])
        self._secure_old_file(staged.checksum.digest)
        if members.types:
            self._written.types = WrittenTypes(self._recipe, *members.types, members.types_beside)
        if write.is_whole_table and self._old.checksum == staged.checksum.digest:
            # It comes out the same, so it stays, and keeps its time.
            self._written.signature, self._backup_reason = self._old.signature, None
        else:
            self._files.retired += [write.path] if self._backup_reason else []
            self._files.shards.append(staged)
        self._reserve(*staged.checksum)
        self._written.edition, self._written.checksum = token, staged.checksum.digest
        listing = None if write.is_whole_table else self._listing()
        for piece in edition_columns(entries, staged.checksum.digest, listing):
            self._new_packs.add_row(
                piece | {"layout": members.layout, "is_only_copy": is_only_copy}
            )
        return True

    def _chunks(self) -> Iterator[tuple[Sequence[str], Sequence[bytes | None]]]:
        first = 0
        for chunk in self._rows.chunks:
            own = slice(first, first := first + len(chunk.labels))
            numbers = self._numbers[own]
            for some in bounded(self._entries.fields["size"][own], _CHUNK_BYTES):
                parts = self._results.read(numbers[some])
                if parts.count(None) > np.count_nonzero(numbers[some] < 0):
                    raise _Unreadable
                if len(left_out := np.flatnonzero(chunk.is_left_out[some])):
                    parts = list(parts)
                    for place in left_out.tolist():
                        parts[place] = self._task.left_out_part
                yield KeysOnDemand(chunk, some), parts

    def _listing(self) -> bytes:
        assert isinstance(self._rows, ShardRows)
        fields, notes = self._entries
        columns = (fields["checksum"].tolist(), fields["size"].tolist(), notes.tolist())
        rows = zip(self._rows.keys, self._rows.digests, *columns, strict=True)
        return pack_rows(list(map(PartInfo._make, rows)))

    def _label(self) -> str:
        if self._write.is_whole_table:
            raise JobError("Only a shard can carry a label. Give the source a shard_size.")
        self._results.measure(self._numbers, self._entries)
        return Label(self._recipe, self._write.table_schema, self._listing()).text()

    def _types_beside(self) -> list[str]:
        if self._write.is_whole_table or type(self._task).read_back is Task.read_back:
            return []
        typed = self._ledger.read(shards.types_in, self._write.table_id, self._recipe)
        return list({shard.own_types for shard in typed if shard.id != self._write.id})

    def _gives_back(self, staged: Staged, layout: str | None) -> bool:
        """A format with a layout may not be exact: 1 in a column of floats comes back as 1.0."""
        if layout is None:
            return True
        context, name = self._context, staged.location.rpartition("/")[2]
        file = context.root / STAGING_FOLDER / context.token / name
        found = (part_checksum(part or b"") for _, part in self._task.read_back(file, layout))
        pairs = itertools.zip_longest(found, self._entries.fields["checksum"].tolist())
        return all(one == other for one, other in pairs)

    def _secure_old_file(self, new_checksum: str | None = None) -> None:
        """Save its results, and decide whether the file itself must be kept."""
        old = self._old
        is_packed = self._pack_old_results()
        if not old.is_there:
            return
        if not old.is_intact:
            whose = "it was changed after batchmill wrote it" if old.recipe else "it was not ours"
            self._backup_reason = f"{whose}, and was written anew."
        elif old.recipe == UNPROVEN:
            if old.checksum != new_checksum:
                self._backup_reason = "the file to adopt differs from what this job gives."
        elif lost := self._count_lost_rows():
            self._backup_reason = f"{counted(lost, 'row')} that this input lacks had to make way."
        elif not is_packed:
            self._backup_reason = "its results could not be read back into the store."

    def _count_lost_rows(self) -> int:
        """The old rows that no command could bring back from the store and this job's input."""
        old, rows = self._old, self._rows
        if isinstance(rows, ShardRows):
            displaced = old.rows.keys() - {*rows.keys} - rows.dropped - rows.own_keys
            return len(displaced and displaced - self._keys_of_earlier_versions())
        maker = self._ledger.read(jobs.get, old.shard.file_job_id or 0)
        own = self._job
        if maker and (maker.command == own.command or (own.inputs and maker.inputs == own.inputs)):
            return 0
        entries = old.entries()
        return int(
            (entries.is_live & ~HashIndex([self._labels]).has(entries.hashes("digest"))).sum()
        )

    def _keys_of_earlier_versions(self) -> set[str]:
        ledger, command = self._ledger, self._job.command
        same = ledger.read(jobs.newest_first, command=command)
        listed = (run for job in same for run in ledger.read(runs.of_shard, job.id, self._write.id))
        counted_runs = (run for run in listed if run.state in COUNTED)
        return {member.key for _, some in with_members(ledger, counted_runs) for member in some}

    def _pack_old_results(self) -> bool:
        """Copy into packs what only the old file has. False if some of that cannot be read."""
        old, used = self._old, getattr(self, "_results", None)
        if not (old.edition and (old.edition[0].is_only_copy or (used and used.reads_copies))):
            return True
        edition = old.edition[0]
        is_used = used is not None and edition.recipe in (self._recipe, UNPROVEN)
        results = used if used is not None and is_used else self._open_results(edition.recipe)
        numbers = results.only_in_editions()
        entries = results.entries(numbers)
        is_needed = np.full(len(numbers), True)
        if edition.recipe == UNPROVEN:  # Of a file that is being adopted, only the rows that stay.
            is_needed = HashIndex([self._labels]).has(entries.hashes("digest"))
        if is_used and (held := self._files.only_copies.get(self._write.id)):
            is_needed &= ~held.has(entries.hashes("content"))
        like = None if edition.recipe == UNPROVEN else edition
        return self._new_packs.add_copies(results, numbers[is_needed], like)

    def _reserve(self, size: int, digest: str | None) -> None:
        write, token = self._write, self._context.token
        self._files.reservations[write.path] = Reservation(
            write.root_id, write.path, self._job.id, "", self._inputs_digest, self._recipe,
            size, digest, token, False, None,
        )  # fmt: skip

    def _vacate(self, *, keeps_copy: bool) -> None:
        if self._old.is_there:
            (self._files.retired if keeps_copy else self._files.removed).append(self._write.path)
        self._files.vacated.append(self._write.path)
        self._reserve(0, None)
