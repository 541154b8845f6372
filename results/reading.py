"""Reading results out of a pack, or out of a published file that has the only copy of them."""

import contextlib
import io
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..common.errors import WorkerFault, blames_the_machine, describe, was_replaced
from ..db import Ledger, packs
from ..db.migrations.inventories import read_joined_parts
from ..db.packs import UNPROVEN
from ..db.rows import PackRow
from ..storage.digests import checksum, digest_bytes, signature_of_files
from ..storage.formats.entries import Entries, part_checksum
from ..storage.formats.label import PartInfo, unpack_rows
from ..storage.formats.pack import all_parts, read_parts
from ..storage.paths import remap
from ..tasks import Task

_SPOOLED_FILES = 4
_WHOLE_PACKS = 3

Parts = Sequence[bytes | None]
"""None stands for a part that is missing or damaged."""


def file_of(pack: PackRow) -> tuple[str, str]:
    """The folder that a pack's file lies in, and its path there."""
    assert pack.file
    return (pack.location if pack.is_migrated else pack.store or ""), pack.file


@contextlib.contextmanager
def salvaging() -> Iterator[None]:
    """Ignore errors from a damaged file. The rows that it fails to give are computed again."""
    try:
        yield
    except Exception as error:
        if blames_the_machine(error) or isinstance(error, PermissionError):
            raise


class PartReader:
    def __init__(self, ledger: Ledger, task: Task | None = None, recipe: str = "") -> None:
        """It takes the `task` to read a published file. The `recipe` is that task's."""
        self._ledger, self._task, self._recipe = ledger, task, recipe
        self._spools: dict[tuple[int, str], _Spool] = {}
        self._whole: dict[str, Any] = {}

    def read(self, pack: PackRow, entries: Entries, rows: np.ndarray) -> Parts:
        """The parts in these rows, which are in ascending order."""
        parts: Parts = [None] * len(rows)
        with salvaging():
            if pack.file:
                parts = [*self._from_pack(pack, entries, rows)]
            elif self._task:
                spool = self._spool_of(pack, self._task)
                parts = spool.read(rows + pack.first_row)
                # A shard's rows are named, so in an intact file they cannot be mistaken.
                is_own = pack.recipe in (self._recipe, UNPROVEN)
                if is_own and spool.is_intact and not pack.is_whole_table:
                    return parts
        expected = entries.fields["checksum"][rows].tolist()
        if None not in parts and list(map(part_checksum, parts)) == expected:  # pyright: ignore
            return parts
        return [
            part if part is not None and part_checksum(part) == crc else None
            for part, crc in zip(parts, expected, strict=True)
        ]

    def read_whole(self, pack: PackRow) -> Any:
        """All parts as an Arrow array, checked by one digest. None if they must be read singly."""
        if pack.file and pack.file_digest and pack.file not in self._whole:
            folder, name = file_of(pack)
            with salvaging(), _outages(folder):
                if digest_bytes(content := (remap(folder) / name).read_bytes()) == pack.file_digest:
                    self._whole = dict([*self._whole.items()][-_WHOLE_PACKS:])
                    self._whole[name] = all_parts(content)
        return self._whole.get(pack.file or "")

    def _from_pack(self, pack: PackRow, entries: Entries, rows: np.ndarray) -> Sequence[bytes]:
        folder, name = file_of(pack)
        if not pack.is_migrated:
            with _outages(folder):
                return read_parts(remap(folder) / name, entries, rows)
        content, listing = (
            self._ledger.read(packs.blob, pack.id, c) for c in ("content", "listing")
        )
        with (remap(folder) / name).open("rb") if content is None else io.BytesIO(content) as file:
            sizes = entries.fields["size"][rows].tolist()
            return list(read_joined_parts(file, listing or b"", rows.tolist(), sizes))

    def _spool_of(self, edition: PackRow, task: Task) -> "_Spool":
        place = (edition.shard_id, edition.attempt)
        if not (spool := self._spools.pop(place, None)):
            keys = [info.key for info in listing_of(self._ledger, edition)]
            file = remap(edition.location) / edition.path
            spool = _Spool(file, edition, keys, task.with_options(edition.options or {}))
        self._spools[place] = spool
        if len(self._spools) > _SPOOLED_FILES:
            del self._spools[next(iter(self._spools))]
        return spool


class _Spool:
    """A published file's parts, which its format gives only from first to last."""

    def __init__(self, file: Path, edition: PackRow, keys: Sequence[str], task: Task) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._places: dict[int, tuple[int, int]] = {}
        self.is_intact = False
        rows = {key: row for row, key in enumerate(keys)}
        with salvaging(), _outages(edition.location):
            signature, offset = signature_of_files([file]), 0
            for number, (key, part) in enumerate(task.read_back(file, edition.layout)):
                row = number if edition.is_whole_table else rows.get(key, -1)
                self._places.setdefault(row, (offset, size := self._file.write(part or b"")))
                offset += size
            is_as_noted = checksum(file).digest == edition.checksum
            self.is_intact = is_as_noted and signature_of_files([file]) == signature

    def read(self, rows: np.ndarray) -> Parts:
        return [
            self._read_at(*p) if (p := self._places.get(row)) else None for row in rows.tolist()
        ]

    def _read_at(self, offset: int, size: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(size)


@contextlib.contextmanager
def _outages(location: str) -> Iterator[None]:
    """An error of the disk or the network says nothing of the file, so nothing counts as lost."""
    try:
        yield
    except Exception as error:
        is_network = type(error).__module__.partition(".")[0] in ("botocore", "aiohttp")
        if is_network or (isinstance(error, OSError) and error.errno and not was_replaced(error)):
            raise WorkerFault(f"{location} cannot be read: {describe(error)}") from error
        raise


def listing_of(ledger: Ledger, edition: PackRow) -> Sequence[PartInfo]:
    packed = ledger.read(packs.blob, edition.id, "listing")
    return unpack_rows(PartInfo, packed) if packed else []
