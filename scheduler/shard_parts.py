"""The finished parts that a shard has: in its published file, and in files that wait beside it."""

import contextlib
import errno
import functools
from collections.abc import Callable, Iterator, Sequence

from ..common.errors import blames_the_machine
from ..db import Ledger, shards
from ..db.records import WriteConflict
from ..db.rows import InventoryRow, ShardRow, ShardVersionRow
from ..storage.digests import checksum
from ..storage.outputs.inventory import PartInfo, part_checksum, unpack_rows
from ..storage.outputs.output import Output
from ..storage.paths import STAGING_FOLDER
from ..tasks import Task

UNPROVEN = ""
"""The recipe of a file that is known only by its rows' ids, until a sample has agreed."""

_TRIES = 5


def was_replaced(error: OSError) -> bool:
    """Whether a writer has removed or replaced a file under its reader. s3fs says EBUSY."""
    return error.errno == errno.EBUSY or isinstance(error, FileNotFoundError)


def _anew_if_replaced(read: Callable[[], Sequence[ShardVersionRow]]) -> Sequence[ShardVersionRow]:
    for _ in range(_TRIES - 1):
        try:
            return read()
        except OSError as error:
            if not was_replaced(error):
                raise
    return read()


class ShardParts:
    def __init__(
        self, ledger: Ledger, shard_id: int, recipe: str, output: Output, *, hashes: bool = False
    ) -> None:
        """With `hashes` the file is always hashed; without, only if the ledger leaves a doubt."""
        self._ledger = ledger
        # Read the waiting files first, and the shard's versions last. A writer deletes waiting
        # files only after it has published, so no part is missed in both places.
        listed = ledger.read(shards.waiting_files, [shard_id])
        self.files = [row for row in listed if row.recipe == recipe]
        hidden = {f"{STAGING_FOLDER}/{n}" for n in (output.names(STAGING_FOLDER) if listed else ())}
        self.waiting = [row for row in self.files if row.is_in_ledger or row.file in hidden]
        self.file = output.root / self._read_shard(shard_id).path
        versions = _anew_if_replaced(lambda: self._identify_file(shard_id, hashes))
        matching = [row for row in versions if row.checksum == self.checksum]
        self.is_intact = bool(matching)
        self.version = (matching or versions or [None])[-1]
        """The version that the file matches, or the newest if it is damaged."""
        self._segments = [v for v in versions if self.version and v.attempt == self.version.attempt]
        self._layout = self._segments[0].layout if self._segments else None
        self.recipe: str | None = self.version.recipe if matching and self.version else None
        """The file's recipe. None if there is no file, or if the ledger does not know it."""
        if self.is_there and not matching:
            self.recipe = self.shard.file_recipe
        self.is_ours = bool(self.version) and self.recipe in (recipe, UNPROVEN)

    def _identify_file(self, shard_id: int, hashes: bool) -> Sequence[ShardVersionRow]:
        """Set whether the file is there, and its checksum. Gives the versions that it may be."""
        self.is_there = self.file.is_file()
        self.shard = self._read_shard(shard_id)
        versions = self._ledger.read(shards.versions, shard_id) if self.is_there else []
        self.checksum: str | None = None
        if versions:
            is_certain = {row.checksum for row in versions} == {self.shard.file_checksum}
            is_taken = is_certain and not hashes
            self.checksum = self.shard.file_checksum if is_taken else checksum(self.file).digest
        return versions

    def _read_shard(self, shard_id: int) -> ShardRow:
        if shard := self._ledger.read(shards.get, shard_id):
            return shard
        raise WriteConflict

    def parts_in(self, inventory: InventoryRow) -> list[PartInfo]:
        packed = self._ledger.read(shards.stored, inventory.id, "parts")
        return unpack_rows(PartInfo, packed) if packed else []

    def published(self) -> Iterator[PartInfo]:
        """What the ledger says that the file holds, under whichever recipe."""
        for segment in self._segments:
            yield from self.parts_in(segment)

    @functools.cached_property
    def published_by_key(self) -> dict[str, PartInfo]:
        return {info.key: info for info in self.published()}

    def read(self, task: Task) -> Iterator[tuple[str, PartInfo | None, bytes]]:
        """The rows that the file really holds. One comes without its info if it is not as noted."""
        is_table = self.shard.is_whole_table
        in_order = self.published()
        with contextlib.nullcontext() if self.is_intact and not is_table else _salvaging():
            for key, part in task.read_back(self.file, self._layout):
                info = next(in_order, None) if is_table else self.published_by_key.get(key)
                part = part or b""
                # A shard's rows are named, so in an intact file they cannot be mistaken.
                if info and info.checksum != (found := part_checksum(part)):
                    is_sure = self.is_intact and not is_table
                    info = info._replace(checksum=found, size=len(part)) if is_sure else None
                yield key, info, part


@contextlib.contextmanager
def _salvaging() -> Iterator[None]:
    """Ignore errors from a damaged file. The rows that it fails to give are computed again."""
    try:
        yield
    except Exception as error:
        if blames_the_machine(error):
            raise
