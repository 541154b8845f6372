"""Staging a batch's parts: in their shard if the batch completes it, else in a file that waits."""

import array
import collections
import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

from ..common import chunk_size
from ..common.errors import InputError, JobError
from ..db import attempts, shards
from ..db.artifacts import Reservation
from ..db.records import WriteConflict
from ..db.rows import WaitingFileRow, WriteRow
from ..db.schema import Trouble
from ..db.shards import Inventory
from ..db.writes import Written, WrittenTypes
from ..scheduler.model_use import Stage
from ..scheduler.part_store import DamagedParts, PartStore
from ..scheduler.shard_parts import UNPROVEN, ShardParts
from ..storage.digests import digest_value
from ..storage.outputs.inventory import Label, PartInfo, pack_rows, part_checksum, unpack_rows
from ..storage.outputs.output import Staged
from ..storage.paths import STAGING_FOLDER
from ..storage.scratch import Scratch
from ..tasks import Member, Members, Task
from .batch import Batch, ClaimedItem
from .blame import charge
from .job_context import JobContext
from .outcomes import Done, Raised, Rejected
from .shard_rows import ShardRows, Wanted
from .table_inputs import table_inputs

Fresh = dict[str, tuple[PartInfo, bytes]]
"""The parts of a batch, by digest."""

_PIECE_BYTES = 2 << 20
# The suffix of a file with parts that cannot be read back exactly from their published file.
_KEPT = ".kept"
_DISPLACED = "it had rows that this job does not replace, so the old file is kept under .outdated."


def gather(job: JobContext, batch: Batch) -> None:
    by_shard: dict[int, list[ClaimedItem]] = collections.defaultdict(list)
    for item in batch.items:
        if item.row.shard_id:
            by_shard[item.row.shard_id].append(item)
    batch.changed_shards = set(by_shard)
    taken = {
        write.id: write for write in batch.claim.writes or _acquire_shards(job, batch, by_shard)
    }
    with batch.timing(Stage.WRITE):
        for shard_id in by_shard.keys() | taken.keys():
            items = by_shard.get(shard_id, [])
            fresh = _parts_of(items)
            if shard_id in taken:
                fresh = _write_shard(job, batch, taken[shard_id], items, fresh)
            _stage_parts(job, batch, shard_id, fresh.values())


def _acquire_shards(
    job: JobContext, batch: Batch, by_shard: dict[int, list[ClaimedItem]]
) -> list[WriteRow]:
    """Lock the shards that this batch completes.

    A batch of suspects for a crash takes none, so that a crash in `gather` is not blamed on its
    records.
    """
    ended = [
        shard_id
        for shard_id, items in by_shard.items()
        if all(type(item.outcome) in (Done, Rejected) for item in items)
    ]
    if batch.claim.isolated or not ended:
        return []
    return job.ledger.write(attempts.acquire_shards, job.id, batch.claim.token, ended, job.scope)


def _parts_of(items: Sequence[ClaimedItem]) -> Fresh:
    fresh = {}
    for item in sorted(items, key=lambda item: item.row.position):
        if type(done := item.outcome) is Done and (part := done.part) is not None:
            key, digest, done.part = item.row.key, item.row.digest, None
            fresh[digest] = PartInfo(key, digest, part_checksum(part), len(part), done.result), part
    return fresh


def _stage_parts(
    job: JobContext,
    batch: Batch,
    shard_id: int,
    parts: Iterable[tuple[PartInfo, bytes]],
    suffix: str = ".parts",
) -> None:
    def contents(infos: list[PartInfo]) -> Iterator[bytes]:
        for info, part in itertools.chain([first], itertools.islice(rest, chunk_size.ROWS - 1)):
            infos.append(info)
            yield part

    rest, token, files = iter(parts), batch.claim.token, batch.shard_files
    for first in rest:  # noqa: B007
        path, infos = f"{STAGING_FOLDER}/{token}-{len(files.parts)}{suffix}", []
        files.parts.append(batch.staging.write(path, _in_pieces(contents(infos))))
        files.inventories.append(
            Inventory(shard_id, job.id, token, job.row.recipe, path, None, pack_rows(infos))
        )


def _in_pieces(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Pieces of one size, which spare system calls and can be written past the page cache."""
    pending: list[memoryview] = []
    room = _PIECE_BYTES
    for chunk in chunks:
        rest = memoryview(chunk)
        while len(rest) >= room:
            yield b"".join([*pending, rest[:room]])
            pending, rest, room = [], rest[room:], _PIECE_BYTES
        # A task may go on to change a buffer that it has yielded.
        pending.append(rest if rest.readonly else memoryview(bytes(rest)))
        room -= len(rest)
    yield b"".join(pending)


def _write_shard(
    job: JobContext, batch: Batch, write: WriteRow, items: Sequence[ClaimedItem], fresh: Fresh
) -> Fresh:
    """Stage a shard. Gives the batch's parts that did not go into it, and so must wait."""
    batch.shard_files.written.append(written := Written(write))
    try:
        writer = _ShardWriter(job, batch, written, items, fresh)
        with contextlib.closing(writer.store):
            fresh = writer.write()
    except WriteConflict:  # A scan has replaced the records, and so the attempt ends.
        raise
    except DamagedParts as damage:
        batch.shard_files.spend(written, damage.file)
    except Exception as error:
        if isinstance(failure := charge(error, debug=job.child.debug), Raised):
            written.error = failure.error
        else:
            written.trouble, written.message = Trouble.FAILED, failure.reason
    if written.is_settled or written.trouble:
        batch.changed_shards.discard(write.id)
    return fresh


class _ShardWriter:
    def __init__(
        self,
        job: JobContext,
        batch: Batch,
        written: Written,
        items: Sequence[ClaimedItem],
        fresh: Fresh,
    ) -> None:
        self._job, self._batch, self._files = job, batch, batch.shard_files
        self._written, self._write, self._fresh = written, written.write, fresh
        self._task, self._recipe = job.with_model_files(), job.row.recipe
        self._shard_parts = ShardParts(
            job.ledger, self._write.id, self._recipe, batch.output, hashes=True
        )
        self.store = PartStore(job.ledger, self._shard_parts, batch.output.root, self._task)
        failed = {(item.row.block_id or 0, item.row.position) for item in items if not item.is_done}
        self._rows = ShardRows(job, self._write, self._shard_parts, batch.claim.token, failed)
        self._is_table: bool = self._write.is_whole_table
        # A table may copy cells of its input, which another command reads in another way.
        self._inputs_digest = digest_value([self._write.inputs, job.row.command])
        self._segments: list[bytes] = []
        self._addresses: list[array.array[int]] = []
        """For each segment, the file and the offset of each part that lies in the store."""

    def write(self) -> Fresh:
        written, rows = self._written, self._rows
        self._require_consent()
        if rows.trouble == Trouble.WITHHELD:
            return self._withhold(rows.message)
        if self._is_as_wanted():
            self._keep_file()
        elif not self._list_new_parts():
            return self._fresh
        elif (changed := self._stage_file()) is not None:
            return self._withhold(f"{changed} changed during the job. Give the command again.")
        written.trouble, written.message = rows.trouble, rows.message
        if self._write.path in self._files.retired and not rows.trouble:
            written.trouble, written.message = Trouble.DISPLACED, _DISPLACED
        written.is_settled, written.pruned_runs = True, rows.pruned_runs
        return self._spend_waiting_files()

    def _require_consent(self) -> None:
        shard_parts, write = self._shard_parts, self._write
        if write.schema and write.schema != digest_value(write.table_schema):
            raise JobError(
                f"{write.location} now holds shards of another schema. Choose another output."
            )
        if not shard_parts.is_there and shard_parts.file.is_dir():
            raise JobError(
                f"{shard_parts.file} is a folder that batchmill did not make. Choose another."
            )
        if not shard_parts.is_there or write.may_overwrite or shard_parts.recipe == self._recipe:
            return
        if shard_parts.recipe:
            raise JobError(
                f"{shard_parts.file} was made with another task, model or options. "
                "Pass --overwrite to replace such files, or choose another output."
            )
        if shard_parts.recipe is None or self._is_table:
            raise JobError(
                f"{shard_parts.file} exists, and the ledger does not know it. Pass --overwrite to "
                "replace such files or --adopt to take them over, or choose another output."
            )

    def _withhold(self, message: str | None) -> Fresh:
        """Leave the table unwritten. An outdated file is moved away, and its rows kept as parts."""
        written, shard_parts = self._written, self._shard_parts
        written.trouble, written.message = Trouble.WITHHELD, message
        if shard_parts.is_there and self._rows.is_finished:
            proven = ((info, part) for info, part in self.store.published() if info.digest)
            _stage_parts(self._job, self._batch, self._write.id, proven)
            self._vacate(keeps_copy=self._write.trouble != Trouble.PREVIEW)
            written.is_settled = True
        return self._fresh

    def _is_as_wanted(self) -> bool:
        shard_parts = self._shard_parts
        if self._write.must_rewrite or not (
            shard_parts.is_intact and shard_parts.recipe == self._recipe
        ):
            return False
        noted = (shard_parts.shard.file_checksum, shard_parts.shard.file_digest)
        if self._is_table and noted != (shard_parts.checksum, self._inputs_digest):
            return False
        wanted = ((row.key, row.digest) for segment in self._rows for row in segment)
        held = ((info.key, info.digest) for info in shard_parts.published())
        return all(a == b for a, b in itertools.zip_longest(wanted, held))

    def _keep_file(self) -> None:
        written, shard_parts = self._written, self._shard_parts
        assert shard_parts.version
        written.version, written.checksum = shard_parts.version.attempt, shard_parts.checksum
        written.has_label = shard_parts.shard.has_label
        # The two differ if the file's writer was killed before its commit.
        if shard_parts.shard.file_checksum != shard_parts.checksum:
            self._reserve(shard_parts.file.stat().st_size, shard_parts.checksum)

    def _list_new_parts(self) -> bool:
        """Make the new file's inventory. False if some records must be computed again first."""
        for segment in self._rows:
            others = [
                r.digest or r.key
                for r in segment
                if r.digest not in self._fresh and not self._is_gap(r)
            ]
            places, infos, addresses = self.store.find(others), [], array.array("q")
            for row in segment:
                if fresh := self._fresh.get(row.digest or ""):
                    infos.append((row.key, *fresh[0][1:]))
                elif self._is_gap(row):
                    infos.append(PartInfo(row.key, None))
                elif place := places.get(row.digest or row.key):
                    result = row.run.result if row.run else place.result
                    infos.append((row.key, row.digest, place.checksum, place.size, result))
                    addresses.extend(place[:2])
                elif row.run:
                    self._written.lost.setdefault(row.run.block_id, []).append(row.position)
                elif not (self._task.ungathers() or row.key in self._rows.own_keys):
                    self._refuse_to_drop(row)
            if infos:
                self._segments.append(pack_rows(infos))
                self._addresses.append(addresses)
        return not self._written.lost

    def _is_gap(self, row: Wanted) -> bool:
        return self._is_table and not row.run

    def _refuse_to_drop(self, row: Wanted) -> None:
        if self._shard_parts.is_intact:
            raise InputError(
                f'rewriting it would lose other jobs\' rows, such as "{row.key}". Define '
                f"{self._task.name}.ungather, or give the jobs outputs of their own"
            )

    def _stage_file(self) -> str | None:
        """Stage the new file. If an input has changed since the scan, give its name instead."""
        written, write, token = self._written, self._write, self._batch.claim.token
        if not (self._segments or self._is_table):
            self._vacate(keeps_copy=not (self._shard_parts.is_ours and self._rows.own_keys))
            return None
        members = Members(self._members, write.table_schema, self._label, self._types_beside())
        is_safe = self._task.gathers_side_by_side
        with table_inputs(self._job, self._task, write.inputs or {}) as find_changed:
            with contextlib.nullcontext() if is_safe else self._job.lock("gather"):
                content = _in_pieces(self._task.gather(write.path, members))
                staged = self._batch.staging.write(write.path, content)
            if (changed := find_changed()) is not None:
                return changed
        if members.layout:
            self._keep_what_is_not_read_back(staged, members.layout)
        if members.types:
            written.types = WrittenTypes(self._recipe, *members.types, members.types_beside)
        self._keep_what_is_replaced()
        self._files.shards.append(staged)
        self._reserve(*staged.checksum)
        written.version, written.checksum = token, staged.checksum.digest
        version = write.id, self._job.id, token, self._recipe, None, written.checksum
        self._files.inventories += [
            Inventory(*version, packed, None if number else members.layout)
            for number, packed in enumerate(self._segments or [pack_rows([])])
        ]
        return None

    def _types_beside(self) -> list[str]:
        if self._is_table or type(self._task).read_back is Task.read_back:
            return []
        typed = self._job.ledger.read(shards.types_in, self._write.table_id, self._recipe)
        return list({shard.own_types for shard in typed if shard.id != self._write.id})

    def _keep_what_is_not_read_back(self, staged: Staged, layout: str) -> None:
        """Keep the parts that the file does not give back exactly.

        Examples are 1 in a column of floats, and an empty text in a CSV, which may have been null.
        """
        batch, name = self._batch, staged.location.rpartition("/")[2]
        file = batch.output.root / STAGING_FOLDER / batch.claim.token / name
        held = (info for packed in self._segments for info in unpack_rows(PartInfo, packed))
        pairs = itertools.zip_longest(held, self._task.read_back(file, layout))
        lost = (
            info
            for info, member in pairs
            if info.checksum is not None
            and info.checksum != (member and part_checksum(member.part or b""))
        )
        _stage_parts(self._job, batch, self._write.id, map(self._with_part, lost), _KEPT)
        for earlier in self._job.ledger.read(shards.waiting_files, [self._write.id]):
            if earlier.file.endswith(_KEPT):
                self._files.spend(self._written, earlier)

    def _with_part(self, info: PartInfo) -> tuple[PartInfo, bytes]:
        if fresh := self._fresh.get(info.digest or ""):
            return fresh
        return info, self.store.read(self.store.find([info.slot])[info.slot])

    def _keep_what_is_replaced(self) -> None:
        """Rows that the new file lacks are not simply lost, unless they were meant to go."""
        shard_parts, rows = self._shard_parts, self._rows
        if rows.trouble == Trouble.PREVIEW:
            proven = ((info, part) for info, part in self.store.published() if info.digest)
            _stage_parts(self._job, self._batch, self._write.id, proven)
        is_anothers = shard_parts.is_there and shard_parts.recipe not in (self._recipe, UNPROVEN)
        if self._is_table:
            is_read_back = shard_parts.is_ours and shard_parts.recipe == self._recipe
            is_fuller = (
                shard_parts.is_there and rows.trouble == Trouble.PREVIEW and not is_read_back
            )
            is_fuller = is_fuller or (is_read_back and self._drops_another_jobs_rows())
        else:
            keys = {row.key for segment in rows for row in segment}
            is_fuller = is_anothers and not (
                shard_parts.is_intact and shard_parts.published_by_key.keys() <= keys
            )
        if is_fuller:
            self._files.retired.append(self._write.path)

    def _drops_another_jobs_rows(self) -> bool:
        """Whether another job's rows would be lost, as when --output names the wrong file."""
        if self._shard_parts.shard.file_job_id in (None, self._job.id) or self._write.may_overwrite:
            return False
        wanted = Scratch(0)
        wanted.add((row.digest,) for segment in self._rows for row in segment if row.digest)
        return (
            wanted.add((info.digest,) for info in self._shard_parts.published() if info.digest) > 0
        )

    def _members(self) -> Iterator[Member]:
        for packed, addresses in zip(self._segments, self._addresses, strict=True):
            numbers, read = iter(addresses), self.store.read_at
            for key, digest, crc, size, _ in unpack_rows(PartInfo, packed):
                if fresh := self._fresh.get(digest or ""):
                    yield Member(key, fresh[1])
                elif crc is None:
                    yield Member(key, None)
                else:
                    yield Member(key, read(next(numbers), next(numbers), crc, size))

    def _label(self) -> str:
        if self._is_table:
            raise JobError("Only a shard can carry a label. Give the source a shard_size.")
        self._written.has_label = type(self._task).shard_label is not Task.shard_label
        return Label(self._recipe, self._write.table_schema, self._segments[0]).text()

    def _reserve(self, size: int, digest: str | None) -> None:
        write, token = self._write, self._batch.claim.token
        self._files.reservations[write.path] = Reservation(
            write.root_id, write.path, self._job.id, "", self._inputs_digest, self._recipe,
            size, digest, token, False, None,
        )  # fmt: skip

    def _vacate(self, *, keeps_copy: bool) -> None:
        if self._shard_parts.is_there:
            (self._files.retired if keeps_copy else self._files.removed).append(self._write.path)
        self._files.vacated.append(self._write.path)
        self._reserve(0, None)

    def _spend_waiting_files(self) -> Fresh:
        """Mark for deletion the files whose parts are now published, or no longer of use."""
        shard_parts, rows = self._shard_parts, self._rows
        # Where a table cannot be read back, its parts stay, so that an edit costs one row.
        must_stay = self._is_table and not self._task.ungathers()
        is_whole = rows.is_finished and rows.trouble in (None, Trouble.PARTIAL)

        @functools.cache
        def published() -> Scratch:
            digests = Scratch(0)
            digests.add((row.digest,) for segment in rows for row in segment if row.digest)
            return digests

        def is_spent(file: WaitingFileRow) -> bool:
            is_obsolete = is_whole and file.job_id == self._job.id
            if is_obsolete and not must_stay:
                return True
            if must_stay and not is_obsolete:
                return False
            slots = {info.slot for info in shard_parts.parts_in(file)}
            held = len(published().get(slots))
            return not held if must_stay else held == len(slots)

        present = {file.id for file in shard_parts.waiting}
        for file in shard_parts.files:
            if file.id not in present or (not file.file.endswith(_KEPT) and is_spent(file)):
                self._files.spend(self._written, file)
        if must_stay:
            return self._fresh
        if is_whole:
            return {}
        held = published().get(self._fresh)
        return {digest: part for digest, part in self._fresh.items() if digest not in held}
