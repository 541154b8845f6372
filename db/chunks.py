"""Reading the chunks that hold the content of runs."""

import functools
from collections.abc import Sequence
from typing import Any

from sqlalchemy import bindparam, select

from ..storage.formats.chunk import Chunk, Listed, order_of
from .ledger import Ledger
from .records import WriteConflict
from .schema import chunk_hashes, chunks

_CACHED_CHUNKS = 4
_PARTS = {part.key: part for part in (*chunks.c["listing", "data"], *chunk_hashes.c)}
_WITH_HASHES = chunks.outerjoin(chunk_hashes, chunk_hashes.c.chunk_id == chunks.c.id)


class ChunkReader:
    """Keeps the latest chunks. Using one raises WriteConflict if a scan has replaced it."""

    def __init__(self, ledger: Ledger) -> None:
        self.with_id = functools.lru_cache(_CACHED_CHUNKS)(
            lambda chunk_id: Chunk(functools.partial(_fetch, ledger, chunk_id))
        )

    def of(self, run: Any) -> Chunk:
        return self.with_id(run.chunk_id)

    def members(self, run: Any) -> list[Listed]:
        return self.of(run).members(run)

    def keys(self, some: Sequence[Any]) -> list[str]:
        """Of the records of some runs, by ascending position."""
        keys = [key for run in some for key in self.of(run).column(run, "key")]
        return [keys[index] for index in order_of(some).tolist()]


def _fetch(ledger: Ledger, chunk_id: int, parts: Sequence[str]) -> Sequence[Any]:
    if row := ledger.read(lambda db: db.execute(_query(*parts), {"chunk": chunk_id}).first()):
        return row
    raise WriteConflict


@functools.cache
def _query(*parts: str) -> Any:
    query = select(*(_PARTS[part] for part in parts)).select_from(_WITH_HASHES)
    return query.where(chunks.c.id == bindparam("chunk"))
