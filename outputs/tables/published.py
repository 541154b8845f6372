"""The file at a table's or shard's path, and which of its editions that is."""

import functools

from ...common.errors import was_replaced
from ...db import Ledger, packs, shards
from ...db.packs import UNPROVEN
from ...db.records import WriteConflict
from ...db.rows import PackRow, ShardRow
from ...results.reading import listing_of
from ...storage.digests import checksum, signature_of_files
from ...storage.formats.entries import Entries
from ...storage.formats.label import PartInfo
from ...storage.paths import remap

_TRIES = 5


class Published:
    def __init__(self, ledger: Ledger, shard_id: int, *, hashes: bool = False) -> None:
        """With `hashes` the file is always hashed; without, only if its size or time is new."""
        self._ledger = ledger
        self.shard = self._read_shard(shard_id)
        self.file = remap(self.shard.location) / self.shard.path
        for tries_left in reversed(range(_TRIES)):
            try:
                self._identify(hashes)
                break
            except OSError as error:
                if not (tries_left and was_replaced(error)):
                    raise
        matching = [row for row in self._editions if row.checksum == self.checksum]
        self.is_intact = bool(matching)
        newest = (matching or self._editions or [None])[-1]
        self.edition = [row for row in self._editions if newest and row.attempt == newest.attempt]
        """The pieces of the edition that the file matches, or of the newest if it is damaged."""
        self.recipe = matching[-1].recipe if matching else None
        """The file's recipe. None if there is no file, or if the ledger does not know it."""
        if self.is_there and not matching:
            self.recipe = self.shard.file_recipe

    def _identify(self, hashes: bool) -> None:
        self.is_there = self.file.is_file()
        self.signature = signature_of_files([self.file]) if self.is_there else None
        # A file gets its edition before it is renamed, so the ledger is read after the file.
        self.shard = self._read_shard(self.shard.id)
        listed = self._ledger.read(packs.of_shard, self.shard.id) if self.is_there else []
        self._editions = [row for row in listed if row.file is None]
        self.checksum: str | None = None
        if self._editions:
            is_certain = {row.checksum for row in self._editions} == {self.shard.file_checksum}
            is_as_left = is_certain and self.signature == self.shard.signature and not hashes
            self.checksum = self.shard.file_checksum if is_as_left else checksum(self.file).digest

    def _read_shard(self, shard_id: int) -> ShardRow:
        if shard := self._ledger.read(shards.get, shard_id):
            return shard
        raise WriteConflict

    def is_of(self, recipe: str) -> bool:
        return bool(self.edition) and self.recipe in (recipe, UNPROVEN)

    def has(self, pack: PackRow) -> bool:
        """False for the editions that the file is not."""
        return bool(pack.file) or any(pack.id == piece.id for piece in self.edition)

    @functools.cached_property
    def rows(self) -> dict[str, PartInfo]:
        """What a shard holds by the ledger, under whichever recipe."""
        listed = listing_of(self._ledger, self.edition[0]) if self.edition else ()
        return {info.key: info for info in listed}

    def entries(self) -> Entries:
        pieces = (self._ledger.read(packs.entries_of, piece) for piece in self.edition)
        return Entries.joined([piece for piece in pieces if piece])

    @property
    def length(self) -> int:
        return sum(piece.length for piece in self.edition)
