"""The content of records that go into a table or shards, packed by the thousand."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson
from isal import isal_zlib

from ...common import chunk_size
from ..hashing import hashes_of

_PARTS = ("listing", "data", "hashes", "window")


class Listed(NamedTuple):
    """A record in its chunk."""

    position: int
    key: str
    digest: str
    line: int | None
    outputs: str | None
    files: str | None
    signature: str | None


class NewChunk(NamedTuple):
    chunk_number: int
    listing: bytes
    data: bytes
    chars: int
    hashes: bytes | None = None
    window: str | None = None

    @classmethod
    def of(cls, columns: Sequence[Sequence[Any]], data: bytes) -> "NewChunk":
        """Of a list for each field of `Listed`, by ascending position, and a line of data each."""
        listing, lines = (isal_zlib.compress(each, 1) for each in (orjson.dumps(columns), data))
        positions = columns[0]
        return cls(positions[0] // chunk_size.ROWS, listing, lines, len(data) // len(positions))


class Chunk:
    """It is read and unpacked only as far as it is used."""

    def __init__(self, fetch: Callable[[Sequence[str]], Sequence[Any]]) -> None:
        self._fetch = fetch
        self._stored: dict[str, Any] = {}

    def load(self, *parts: str) -> None:
        """Fetch these parts now, by default all of them."""
        if lacking := [part for part in parts or _PARTS if part not in self._stored]:
            self._stored.update(zip(lacking, self._fetch(lacking), strict=True))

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
        rows = zip(*self._columns.values(), strict=True)
        listed = map(tuple.__new__, itertools.repeat(Listed), rows)  # Quicker than `_make`.
        return dict(zip(self._columns["position"], listed, strict=True))

    @functools.cached_property
    def data(self) -> dict[int, str]:
        """By position."""
        return dict(zip(self._columns["position"], self._lines, strict=True))

    @property
    def window(self) -> str | None:
        """The digest of the window of the input that it was made from, if that had one."""
        self.load("window", "hashes")
        return self._stored["window"]

    @property
    def is_plain(self) -> bool:
        """Whether it was listed by column, so that its records have nothing but keys and data."""
        return bool(self._read("hashes"))

    @property
    def has_files(self) -> bool:
        return not self.is_plain and any(self._columns["files"])

    def members(self, run: Any) -> list[Listed]:
        listed = list(map(self._listed.__getitem__, positions_of(run)))
        # The run's input files changed during an attempt, which noted the new digest in the run.
        if run.signature:
            return [
                member._replace(signature=run.signature, digest=run.digest) for member in listed
            ]
        return listed

    def column(self, run: Any, name: str) -> list[Any]:
        """A field of `Listed`, or the "data", of a run's records, by ascending position."""
        if run.signature and name in ("signature", "digest"):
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
        if len(self._read("hashes") or b"") == 16 * run.size:  # All of the chunk.
            lines = isal_zlib.decompress(self._read("data"))
            return orjson.loads(b"[%b]" % lines.replace(b"\n", b","))
        return orjson.loads(f"[{','.join(self.column(run, 'data'))}]")


def order_of(some: Sequence[Any]) -> np.ndarray:
    """What sorts the records of some runs, given run by run, by their positions."""
    return np.concatenate([np.sort(positions_in(run)) for run in some]).argsort(kind="stable")


def positions_in(run: Any) -> np.ndarray:
    return np.frombuffer(run.members, np.uint16).astype(int) + run.chunk_number * chunk_size.ROWS


def positions_of(run: Any) -> list[int]:
    return positions_in(run).tolist()


def as_members(positions: Sequence[int]) -> dict[str, Any]:
    """The columns of a run that has these positions."""
    array = np.array(positions)
    members = (array % chunk_size.ROWS).astype(np.uint16).tobytes()
    return {"members": members, "size": len(array), "position": int(array.min())}
