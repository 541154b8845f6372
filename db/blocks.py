"""Reading the blocks that hold the content of runs."""

import functools
from collections.abc import Sequence
from typing import Any

from sqlalchemy import select

from ..storage.formats.block import Block, Listed, order_of
from .ledger import Ledger
from .records import WriteConflict
from .schema import block_hashes, blocks

_CACHED_BLOCKS = 4
_PARTS = {part.key: part for part in (*blocks.c["listing", "data"], *block_hashes.c)}
_WITH_HASHES = blocks.outerjoin(block_hashes, block_hashes.c.block_id == blocks.c.id)


class BlockReader:
    """Keeps the latest blocks. Using one raises WriteConflict if a scan has replaced it."""

    def __init__(self, ledger: Ledger) -> None:
        self._block = functools.lru_cache(_CACHED_BLOCKS)(
            lambda block_id: Block(functools.partial(_fetch, ledger, block_id))
        )

    def of(self, run: Any) -> Block:
        return self._block(run.block_id)

    def members(self, run: Any) -> list[Listed]:
        return self.of(run).members(run)

    def keys(self, some: Sequence[Any]) -> list[str]:
        """Of the records of some runs, by ascending position."""
        keys = [key for run in some for key in self.of(run).column(run, "key")]
        return [keys[index] for index in order_of(some).tolist()]


def _fetch(ledger: Ledger, block_id: int, parts: Sequence[str]) -> Sequence[Any]:
    query = select(*(_PARTS[part] for part in parts)).select_from(_WITH_HASHES)
    if row := ledger.read(lambda db: db.execute(query.where(blocks.c.id == block_id)).first()):
        return row
    raise WriteConflict
