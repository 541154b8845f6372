"""The content of records that go into a table or shards, packed by the thousand."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson
from isal import isal_zlib

from ...common import chunk_size
from ..digests import digest_bytes
from ..hashing import hashes_of

Positioned = Sequence[int] | np.ndarray
"""Records, as their positions."""


class Listed(NamedTuple):
    """A record in its chunk."""

    position: int
    key: str
    digest: str
    line: int | None
    outputs: str | None
    files: str | None
    signature: str | None


class PlainFacts(NamedTuple):
    """What can be had of a chunk of plain rows without unpacking it."""

    hashes: bytes
    """Those of the keys, and then those of the digests."""
    first_position: int | None
    """None if there are gaps between its rows."""
    window: str | None
    """The digest of the window of the input that it was made from, if that had one."""
    window_start: int | None


_PARTS = ("listing", "data", *PlainFacts._fields)


class MovedChunk(NamedTuple):
    id: int
    shift: int
    """From the positions that it lists."""
    positions: np.ndarray
    chars: int

    @property
    def chunk_number(self) -> int:
        return int(self.positions[0]) // chunk_size.ROWS

    @property
    def runs(self) -> list[np.ndarray]:
        return by_chunk_number(self.positions, self.positions)


class NewChunk(NamedTuple):
    chunk_number: int
    listing: bytes
    data: bytes
    chars: int
    plain: PlainFacts | None = None

    @classmethod
    def of(cls, columns: Sequence[Sequence[Any]], data: bytes) -> "NewChunk":
        """Of a list for each field of `Listed`, by ascending position, and a line of data each."""
        listing, lines = _compressed(orjson.dumps(columns)), _compressed(data)
        positions = columns[0]
        return cls(positions[0] // chunk_size.ROWS, listing, lines, len(data) // len(positions))

    @classmethod
    def of_plain_rows(
        cls,
        positions: np.ndarray,
        keys: Sequence[str],
        lines: Sequence[int | None],
        data: Sequence[bytes],
        facts: PlainFacts,
    ) -> "NewChunk":
        """Its listing leaves out what follows from the `facts` and the data."""
        gapped = positions.tolist() if facts.first_position is None else None
        listing, joined = orjson.dumps([gapped, keys, None, lines]), b"\n".join(data)
        number, chars = int(positions[0]) // chunk_size.ROWS, len(joined) // len(keys)
        return cls(number, _compressed(listing), _compressed(joined), chars, facts)


def _compressed(content: bytes) -> bytes:
    return isal_zlib.compress(content, 1)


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
    def _columns(self) -> dict[str, list[Any] | None]:
        listing = orjson.loads(isal_zlib.decompress(self._read("listing")))
        return dict(zip(Listed._fields, listing, strict=False))

    def _whole(self, name: str) -> list[Any]:
        """A field of all its records."""
        if name == "data":
            return self._lines
        if (column := self._columns.get(name)) is None:
            column = self._columns[name] = self._left_out(name)
        return column

    def _left_out(self, name: str) -> list[Any]:
        if name == "position":
            return self.positions.tolist()
        if name == "digest":
            return list(map(digest_bytes, isal_zlib.decompress(self._read("data")).split(b"\n")))
        return [None] * len(self.positions)

    @functools.cached_property
    def _lines(self) -> list[str]:
        return isal_zlib.decompress(self._read("data")).decode().split("\n")

    @functools.cached_property
    def _listed(self) -> dict[int, Listed]:
        rows = zip(*map(self._whole, Listed._fields), strict=True)
        listed = map(tuple.__new__, itertools.repeat(Listed), rows)  # Quicker than `_make`.
        return dict(zip(self._whole("position"), listed, strict=True))

    @functools.cached_property
    def _plain(self) -> PlainFacts:
        self.load(*PlainFacts._fields)
        return PlainFacts._make(self._stored[name] for name in PlainFacts._fields)

    @property
    def is_plain(self) -> bool:
        """Whether it was listed by column, so that its records have nothing but keys and data."""
        return bool(self._plain.hashes)

    @functools.cached_property
    def positions(self) -> np.ndarray:
        """As listed. Its runs have their `shift` added."""
        if (first := self._plain.first_position) is None:
            return np.array(self._columns["position"])
        return np.arange(first, first + self.all_hashes.shape[1])

    @property
    def window_start(self) -> int:
        return self._plain.window_start or 0

    @property
    def all_hashes(self) -> np.ndarray:
        """Of a plain chunk, as `hashes` gives them."""
        return np.frombuffer(self._plain.hashes, np.uint64).reshape(2, -1)

    @property
    def has_files(self) -> bool:
        return not self.is_plain and any(self._whole("files"))

    def members(self, run: Any) -> list[Listed]:
        listed = list(map(self._listed.__getitem__, (positions_in(run) - run.shift).tolist()))
        if run.shift:
            listed = [member._replace(position=member.position + run.shift) for member in listed]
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
        if name == "position":
            return sorted(positions_of(run))
        whole = self._whole(name)
        return whole if len(whole) == run.size else [whole[n] for n in self._rows_of(run).tolist()]

    def data(self, run: Any) -> dict[int, str]:
        """By position."""
        return dict(zip(self.column(run, "position"), self.column(run, "data"), strict=True))

    def _rows_of(self, run: Any) -> np.ndarray:
        return self.positions.searchsorted(np.sort(positions_in(run)) - run.shift)

    def hashes(self, run: Any) -> np.ndarray:
        """Two rows: the hashes of the run's keys, and of its digests."""
        if not self.is_plain:
            return np.stack([hashes_of(self.column(run, name)) for name in ("key", "digest")])
        whole = self.all_hashes
        return whole if whole.shape[1] == run.size else whole.take(self._rows_of(run), axis=1)

    def cells(self, run: Any) -> list[Any]:
        """The data of a run's records, parsed."""
        if self.is_plain and len(self.positions) == run.size:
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


def as_members(positions: Positioned) -> dict[str, Any]:
    """The columns of a run that has these positions, which share a chunk number."""
    array = np.asarray(positions)
    number = (first := int(array.min())) // chunk_size.ROWS
    members = (array - number * chunk_size.ROWS).astype(np.uint16).tobytes()
    return {"members": members, "size": len(array), "position": first, "chunk_number": number}


def by_chunk_number(values: np.ndarray, positions: np.ndarray) -> list[np.ndarray]:
    """Split the values of some records, whose positions are in ascending order."""
    edges = np.flatnonzero(np.diff(positions // chunk_size.ROWS)) + 1
    return np.split(values, edges) if len(values) else []
