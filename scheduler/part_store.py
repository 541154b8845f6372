"""Reading a shard's finished parts, wherever they lie, by the digests of their records."""

import io
import itertools
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from ..db import Ledger, shards
from ..db.records import WriteConflict
from ..db.rows import WaitingFileRow
from ..storage.digests import checksum
from ..storage.outputs.inventory import PartInfo, part_checksum
from ..storage.scratch import Scratch, SmallScratch
from ..tasks import Task
from .shard_parts import ShardParts, was_replaced

_OPEN_FILES = 64
_SPOOL = 0


class Place(NamedTuple):
    file: int
    """The id of its inventory, or the spool."""
    offset: int
    checksum: int
    size: int
    result: str | None


class DamagedParts(Exception):
    def __init__(self, file: WaitingFileRow) -> None:
        self.file = file


class PartStore:
    """The published file is read only if a part is nowhere else, and then once, into a spool."""

    def __init__(self, ledger: Ledger, shard_parts: ShardParts, root: Path, task: Task) -> None:
        self._ledger, self._shard_parts, self._root, self._task = ledger, shard_parts, root, task
        self._waiting = {file.id: file for file in shard_parts.waiting}
        self._places: Scratch | SmallScratch | None = None
        self._spool: IO[bytes] | None = None
        self._open: dict[int, IO[bytes]] = {}

    def find(self, slots: Collection[str]) -> dict[str, Place]:
        if not slots:
            return {}
        places = self._index()
        found = places.get(slots)
        if len(found) < len(set(slots)) and self._spool is None:
            self._spool = tempfile.TemporaryFile()  # noqa: SIM115
            places.add(self._spool_published(self._spool))
            found = places.get(slots)
        return {slot: Place._make(place) for slot, place in found.items()}

    def catch_up(self, shard_parts: ShardParts) -> None:
        """Add the waiting files that a newer view of the same shard lists."""
        new = [file for file in shard_parts.waiting if file.id not in self._waiting]
        self._shard_parts = shard_parts
        self._waiting |= {file.id: file for file in new}
        if self._places is not None:
            self._add_files(self._places, new)

    def _index(self) -> Scratch | SmallScratch:
        if self._places is None:
            is_large = self._shard_parts.shard.is_whole_table
            self._places = Scratch(len(Place._fields)) if is_large else SmallScratch()
            self._add_files(self._places, self._shard_parts.waiting)
        return self._places

    def _add_files(self, places: Scratch | SmallScratch, files: Sequence[WaitingFileRow]) -> None:
        for file in reversed(files):
            parts = self._shard_parts.parts_in(file)
            offsets = itertools.accumulate((info.size for info in parts), initial=0)
            pairs = zip(parts, offsets, strict=False)
            places.add((info.slot, file.id, offset, *info[2:]) for info, offset in pairs)

    def _spool_published(self, spool: IO[bytes]) -> Iterator[tuple]:
        offset = 0
        for info, part in self.published():
            yield info.slot, _SPOOL, offset, *info[2:]
            offset += spool.write(part)

    def published(self) -> Iterator[tuple[PartInfo, bytes]]:
        rows = self._shard_parts.read(self._task) if self._shard_parts.is_ours else ()
        return ((info, part) for _, info, part in rows if info)

    def read(self, place: Place) -> bytes:
        return self.read_at(*place[:4])

    def read_at(self, file_id: int, offset: int, checksum: int, size: int) -> bytes:
        if file_id == _SPOOL and self._spool:
            self._spool.seek(offset)
            return self._spool.read(size)
        try:
            file = self._file(file_id)
        except FileNotFoundError:
            raise DamagedParts(self._waiting[file_id]) from None
        file.seek(offset)
        if part_checksum(part := file.read(size)) != checksum:
            raise DamagedParts(self._waiting[file_id])
        return part

    def _file(self, inventory_id: int) -> IO[bytes]:
        if inventory_id not in self._open:
            if len(self._open) >= _OPEN_FILES:
                self._open.pop(next(iter(self._open))).close()
            row = self._waiting[inventory_id]
            if row.is_in_ledger:
                content = self._ledger.read(shards.stored, row.id, "content")
                self._open[row.id] = io.BytesIO(content or b"")
            else:
                self._open[row.id] = (self._root / row.file).open("rb")
        return self._open[inventory_id]

    def close(self) -> None:
        for file in filter(None, [self._spool, *self._open.values()]):
            file.close()


class UnlockedPartStore(PartStore):
    """For a reader that does not hold the shard, which a writer may replace at any moment."""

    def published(self) -> Iterator[tuple[PartInfo, bytes]]:
        """Raises WriteConflict at the end if the rows came from another file than the one noted."""
        try:
            yield from self._checked_rows()
        except OSError as error:
            if was_replaced(error):
                raise WriteConflict from error
            raise

    def _checked_rows(self) -> Iterator[tuple[PartInfo, bytes]]:
        noted = self._shard_parts
        try:
            yield from super().published()
        finally:
            # Each of a table's parts is checked against its own checksum.
            needs_check = noted.is_ours and not noted.shard.is_whole_table
            if needs_check and checksum(noted.file).digest != noted.checksum:
                raise WriteConflict
