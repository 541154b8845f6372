"""Files within a file: a member of a tar, or a cell of bytes. Records hold only their addresses."""

import collections
import contextlib
import io
import itertools
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

import orjson

from ...common.errors import InputError, WorkerFault
from .. import cells
from ..digests import digest_bytes
from ..paths import remap
from .arrow_files import batches_of
from .columns import ABSENT, part_of
from .compression import open_bytes

NAMED_FILES = Path(os.devnull)
"""Among a record's files, it stands before those that the task has opened without listing them."""

_OPEN_CURSORS = 4
_SKIPPED_AT_ONCE = 1 << 20
# A cell further ahead than this may be in another row group, so seeking beats reading on.
_NEAR_ROWS = 1024


@dataclass(frozen=True)
class Embedded:
    """The address of a file within a file. Like a Path, it has `read_bytes` and `open`."""

    container: Path
    name: str
    """The name of the tar member, or of the column."""
    start: int
    """The member's offset, or the cell's row."""
    size: int | None
    """The size of a tar member. None for a cell."""
    steps: tuple[str, ...]
    """The keys that lead to the bytes within the cell."""
    digest: str

    def __str__(self) -> str:
        within = self.name if self.size is not None else f'row {self.start + 1}, "{self.name}"'
        return f"{self.container} ({within})"

    @property
    def suffix(self) -> str:
        return "" if self.size is None else PurePosixPath(self.name).suffix

    def value(self) -> Any:
        """Its bytes, or the numbers of a vector."""
        try:
            with _cursors.lock:
                value = _cursors.read(self)
        except FileNotFoundError as error:
            raise WorkerFault(
                f"{self.container} cannot be reached here. Mount it, or set BATCHMILL_PATH_MAP."
            ) from error
        if value is ABSENT or digest_of(value) != self.digest:
            raise InputError(f"{self} changed during the job. Give the command again")
        return value

    def read_bytes(self) -> bytes:
        if type(value := self.value()) is not bytes:
            raise InputError(f"{self} holds numbers, not the bytes of a file")
        return value

    def open(self, mode: str = "rb") -> IO[bytes]:
        return io.BytesIO(self.read_bytes())


def digest_of(value: Any) -> str:
    return digest_bytes(value if type(value) is bytes else cells.dumps(value))


def pack_files(files: Sequence[Any]) -> str:
    """A record's files as the ledger holds them. Raises TypeError if a name is not Unicode."""
    return orjson.dumps(list(map(_address_of, files))).decode()


def _address_of(file: Any) -> Any:
    if type(file) is not Embedded:
        return str(file)
    return [str(file.container), file.name, file.start, file.size, file.steps, file.digest]


def listed_files(packed: str | None, locate: Any = remap) -> list[Any]:
    """Those that the task's own record has."""
    files = unpack_files(packed, locate) if packed else ()
    return list(itertools.takewhile(lambda file: str(file) != os.devnull, files))


def unpack_files(packed: str, locate: Any = remap) -> list[Any]:
    return [
        locate(each)
        if type(each) is str
        else Embedded(locate(each[0]), each[1], each[2], each[3], tuple(each[4]), each[5])
        for each in orjson.loads(packed)
    ]


class _Members:
    """A cursor over a tar. It stays open, since a compressed tar can only be read forwards."""

    def __init__(self, file: Embedded) -> None:
        self._stack = contextlib.ExitStack()
        self._file, self._offset = self._stack.enter_context(open_bytes(file.container)), 0
        self.close = self._stack.close

    def reaches(self, file: Embedded) -> bool:
        return self._file.seekable() or self._offset <= file.start

    def read(self, file: Embedded) -> bytes:
        if self._file.seekable():
            self._offset = self._file.seek(file.start)
        while skipped := self._file.read(min(file.start - self._offset, _SKIPPED_AT_ONCE)):
            self._offset += len(skipped)
        content = self._file.read(file.size or 0)
        self._offset += len(content)
        return content


class _Cells:
    """A cursor over a column. Records mostly come in row order, so it is read once, forwards."""

    def __init__(self, file: Embedded) -> None:
        self._batches: Any = batches_of(file.container, [file.name], file.start)
        self._first = file.start
        self._batch: Any = ()
        self.close = self._batches.close

    def reaches(self, file: Embedded) -> bool:
        return self._first <= file.start < self._first + len(self._batch) + _NEAR_ROWS

    def read(self, file: Embedded) -> Any:
        try:
            while file.start >= self._first + len(self._batch):
                self._first, self._batch = next(self._batches)
            cell = self._batch[file.name][file.start - self._first]
        except (StopIteration, KeyError):
            return ABSENT
        return part_of(cell.as_py(), file.steps)


class _Cursors:
    """Keeps the most recently used cursors open."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._open: collections.OrderedDict[Any, _Members | _Cells] = collections.OrderedDict()

    def read(self, file: Embedded) -> Any:
        status, is_member = file.container.stat(), file.size is not None
        key = (file.container, status.st_mtime, status.st_size, is_member or file.name)
        cursor = self._open.pop(key, None)
        if cursor and not cursor.reaches(file):
            cursor.close()
            cursor = None
        cursor = cursor or (_Members(file) if is_member else _Cells(file))
        value = cursor.read(file)
        self._open[key] = cursor
        if len(self._open) > _OPEN_CURSORS:
            self._open.popitem(last=False)[1].close()
        return value


_cursors = _Cursors()
