"""The content of records that go into a table or shards, packed by the thousand."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson
from isal import isal_zlib
from sqlalchemy import select

from ..common import chunk_size
from ..storage.hashing import hashes_of
from .ledger import Ledger
from .records import WriteConflict
from .schema import block_hashes, blocks

_CACHED_BLOCKS = 4
_STORED = {"listing": blocks.c.listing, "data": blocks.c.data, "hashes": block_hashes.c.hashes}
_WITH_HASHES = blocks.outerjoin(block_hashes, block_hashes.c.block_id == blocks.c.id)


class Listed(NamedTuple):
    """A record in its block."""

    position: int
    key: str
    digest: str
    line: int | None
    outputs: str | None
    files: str | None
    stamp: str | None


class NewBlock(NamedTuple):
    segment: int
    listing: bytes
    data: bytes
    chars: int
    hashes: bytes | None = None

    @classmethod
    def of(cls, columns: Sequence[Sequence[Any]], data: bytes) -> "NewBlock":
        """Of a list for each field of `Listed`, by ascending position, and a line of data each."""
        listing, lines = (isal_zlib.compress(each, 1) for each in (orjson.dumps(columns), data))
        positions = columns[0]
        return cls(positions[0] // chunk_size.ROWS, listing, lines, len(data) // len(positions))


class Block:
    """It is read and unpacked only as far as it is used.

    Raises WriteConflict if a scan has replaced it before that.
    """

    def __init__(self, ledger: Ledger, block_id: int) -> None:
        self._ledger, self._id = ledger, block_id
        self._stored: dict[str, Any] = {}

    def load(self, *names: str) -> None:
        """Read these stored columns now, by default all of them."""
        if lacking := [name for name in names or _STORED if name not in self._stored]:
            query = select(*(_STORED[name] for name in lacking)).select_from(_WITH_HASHES)
            query = query.where(blocks.c.id == self._id)
            if not (row := self._ledger.read(lambda db: db.execute(query).first())):
                raise WriteConflict
            self._stored.update(zip(lacking, row, strict=True))

    def _read(self, name: str) -> Any:
        self.load(name)
        return self._stored[name]

    @functools.cached_property
    def _columns(self) -> dict[str, list[Any]]:
        listing = orjson.loads(isal_zlib.decompress(self._read("listing")))
        return dict(zip(Listed._fields, listing, strict=False))

    @functools.cached_property
    def _lines(self) -> list[str]:
        return isal_zlib.decompress(self._read("data")).decode().split("\n")

    @functools.cached_property
    def _listed(self) -> dict[int, Listed]:
        listed = map(Listed._make, zip(*self._columns.values(), strict=True))
        return {member.position: member for member in listed}

    @functools.cached_property
    def data(self) -> dict[int, str]:
        """By position."""
        return dict(zip(self._columns["position"], self._lines, strict=True))

    @property
    def has_files(self) -> bool:
        return not self._read("hashes") and any(self._columns["files"])

    def members(self, run: Any) -> list[Listed]:
        listed = list(map(self._listed.__getitem__, positions_of(run)))
        # The run's input files changed during an attempt, which noted the new digest in the run.
        if run.stamp:
            return [member._replace(stamp=run.stamp, digest=run.digest) for member in listed]
        return listed

    def column(self, run: Any, name: str) -> list[Any]:
        """A field of `Listed`, or the "data", of a run's records, by ascending position."""
        if run.stamp and name in ("stamp", "digest"):
            return [getattr(run, name)] * run.size
        whole = self._lines if name == "data" else self._columns[name]
        return whole if len(whole) == run.size else [whole[n] for n in self._rows_of(run).tolist()]

    def _rows_of(self, run: Any) -> np.ndarray:
        return np.searchsorted(self._columns["position"], np.sort(positions_in(run)))

    def hashes(self, run: Any) -> np.ndarray:
        """Two rows: the hashes of the run's keys, and of its digests."""
        if not (stored := self._read("hashes")):
            return np.stack([hashes_of(self.column(run, name)) for name in ("key", "digest")])
        whole = np.frombuffer(stored, np.uint64).reshape(2, -1)
        return whole if whole.shape[1] == run.size else whole[:, self._rows_of(run)]

    def cells(self, run: Any) -> list[Any]:
        """The data of a run's records, parsed."""
        if len(self._read("hashes") or b"") == 16 * run.size:  # All of the block.
            lines = isal_zlib.decompress(self._read("data"))
            return orjson.loads(b"[%b]" % lines.replace(b"\n", b","))
        return orjson.loads(f"[{','.join(self.column(run, 'data'))}]")


class BlockReader:
    """Keeps the latest blocks, since neighbouring runs share them."""

    def __init__(self, ledger: Ledger) -> None:
        self._block = functools.lru_cache(_CACHED_BLOCKS)(functools.partial(Block, ledger))

    def of(self, run: Any) -> Block:
        return self._block(run.block_id)

    def members(self, run: Any) -> list[Listed]:
        return self.of(run).members(run)

    def keys(self, some: Sequence[Any]) -> list[str]:
        """Of the records of some runs, by ascending position."""
        keys = [key for run in some for key in self.of(run).column(run, "key")]
        return [keys[index] for index in _order_of(some).tolist()]

    def hashes(self, some: Sequence[Any]) -> np.ndarray:
        """As `Block.hashes`, for the records of some runs by ascending position."""
        each = [self.of(run).hashes(run) for run in some]
        return np.hstack(each)[:, _order_of(some)] if len(some) > 1 else each[0]


def _order_of(some: Sequence[Any]) -> np.ndarray:
    return np.concatenate([np.sort(positions_in(run)) for run in some]).argsort(kind="stable")


def positions_in(run: Any) -> np.ndarray:
    return np.frombuffer(run.members, np.uint16).astype(int) + run.segment * chunk_size.ROWS


def positions_of(run: Any) -> list[int]:
    return positions_in(run).tolist()
