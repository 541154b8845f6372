"""A section's rows on their way through a chain. They have links to their results."""

import dataclasses
import enum
import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib

from ...storage import cells
from ...storage.formats.flat_parts import pack_columns, unpack_columns
from ...storage.hashing import as_slice, paired
from ...storage.inputs.table import Frame

ONE_ROW = -1
"""In place of a count of pieces, or of a piece's number, where a result is one row."""
NO_RECORD = -1


class RowState(enum.IntEnum):
    """Of two branches' states, a joined row has the higher."""

    READY = 0
    BLOCKED = 1
    """An earlier step has failed on it."""
    DROPPED = 2
    """It keeps its place, so that the rows behind it keep theirs."""
    WAITING = 3


class Endings(NamedTuple):
    """How far a step has come with each of the rows that came to it."""

    states: np.ndarray
    whys: np.ndarray
    versions: np.ndarray
    """A hash that changes with the row's result."""
    sizes: np.ndarray


class Shape(NamedTuple):
    """How many rows each result has, and their new ids."""

    counts: np.ndarray
    ids: np.ndarray
    """A list, or None where the row keeps its id."""
    is_lost: np.ndarray

    @classmethod
    def plain(cls, length: int) -> "Shape":
        return cls(np.full(length, ONE_ROW), np.empty(length, object), np.full(length, False))


@dataclass(frozen=True)
class SectionRows:
    origins: np.ndarray
    """Each row's place among the section's rows of the input."""
    states: np.ndarray
    whys: np.ndarray
    """For a row that is not ready: its error, or the step that has dropped it or yet has it."""
    ids: np.ndarray
    """None where a row has the id that it began with."""
    lineages: np.ndarray
    """A hash of all the results that a row has come through. 0 while it waits."""
    sizes: np.ndarray
    """Roughly the bytes of its new cells."""
    links: Mapping[int, np.ndarray]
    """By earlier step, two columns: the row's place as it came there, and its piece's number."""
    carried: Mapping[int, Frame] = dataclasses.field(default_factory=dict)
    """By earlier step, its results by that place, if they are small and plain. Reading those from
    its store would cost each later step more than they weigh."""

    @classmethod
    def of_input(cls, length: int) -> "SectionRows":
        nothing, zeros = np.empty(length, object), np.zeros(length, np.uint64)
        return cls(np.arange(length), zeros.astype(np.uint8), nothing, nothing, zeros, zeros, {})

    def __len__(self) -> int:
        return len(self.origins)

    def places_of(self, *states: RowState) -> np.ndarray:
        return np.flatnonzero(np.isin(self.states, states))

    def take(self, places: np.ndarray | slice) -> "SectionRows":
        """The arrays may be shared with these rows."""
        places = places if isinstance(places, slice) else as_slice(places)
        links = {step: link[places] for step, link in self.links.items()}
        columns = {name: getattr(self, name)[places] for name in _COLUMNS}
        return dataclasses.replace(self, **columns, links=links)

    def stopped(self, chosen: np.ndarray, state: RowState, why: Any) -> "SectionRows":
        """`chosen` is a mask. `why` is a text, or one for each row."""
        if not chosen.any():
            return self
        states = np.where(chosen, np.uint8(state), self.states)
        return dataclasses.replace(
            self,
            states=states,
            whys=np.where(chosen, np.array(why, object), self.whys),
            lineages=self.lineages * (states != RowState.WAITING),
        )

    def ended(self, endings: Endings) -> "SectionRows":
        """As a step leaves them, were each result one row. No result is read for this."""
        is_ready = self.states == RowState.READY
        states = np.where(is_ready, endings.states, self.states)
        places = np.arange(1, len(self) + 1, dtype=np.uint64)
        lineages = paired(paired(self.lineages, endings.versions * is_ready + states), places)
        return dataclasses.replace(
            self,
            states=states,
            whys=np.where(is_ready, endings.whys, self.whys),
            lineages=lineages * (states != RowState.WAITING),
        )

    def through(self, number: int, name: str, endings: Endings, shape: Shape) -> "SectionRows":
        """The rows that leave a step, which has this number and name."""
        rows = self.ended(endings)
        is_done = rows.states == RowState.READY
        counts = np.where(is_done & ~shape.is_lost, shape.counts, ONE_ROW)
        rows = rows.stopped(is_done & shape.is_lost, RowState.WAITING, name)
        rows = rows.stopped(counts == 0, RowState.DROPPED, name)

        widths = np.maximum(counts, 1)
        starts, places = widths.cumsum() - widths, np.repeat(np.arange(len(rows)), widths)
        rows = rows.take(places)
        is_ready = rows.states == RowState.READY
        pieces = np.where(counts[places] > 0, np.arange(len(rows)) - starts[places], ONE_ROW)
        ids = rows.ids.copy()
        for place in np.flatnonzero(is_done & shape.ids.astype(bool)).tolist():
            for offset, id_ in enumerate(shape.ids[place]):
                ids[starts[place] + offset] = id_
        link = np.stack([np.where(is_ready, places, NO_RECORD), pieces], axis=1)
        return dataclasses.replace(
            rows,
            ids=ids,
            lineages=rows.lineages + (pieces - ONE_ROW).astype(np.uint64),
            sizes=rows.sizes + (endings.sizes // widths)[places].astype(np.uint64),
            links={**rows.links, number: link},
        )

    def held_back(self, why: str) -> "SectionRows":
        """A waiting row may become several, so the places of those behind it are not yet known."""
        is_waiting = self.states == RowState.WAITING
        return self.stopped(np.maximum.accumulate(is_waiting) & ~is_waiting, RowState.WAITING, why)


_COLUMNS = ("origins", "states", "whys", "ids", "lineages", "sizes")
_CARRIED = "carried from "


class ListedRows(NamedTuple):
    """The rows that come to a step, each with the identity of its record there."""

    rows: SectionRows
    identities: np.ndarray
    """0 for a row that has not been listed. See `records.identities_of`."""

    def packed(self) -> bytes:
        rows, places = self.rows, np.arange(len(self.rows))
        arrays = {name: getattr(rows, name) for name in ("states", "lineages")}
        arrays |= {"identities": self.identities, "sizes": rows.sizes.astype(np.uint32)}
        # Most rows keep their places, so the differences compress to nothing.
        arrays["origins"] = (rows.origins - places).astype(np.int32)
        for step, link in rows.links.items():
            arrays[str(step)] = np.stack([link[:, 0] - places, link[:, 1]]).astype(np.int32)
        for step, columns in rows.carried.items():
            arrays[f"{_CARRIED}{step}"] = np.frombuffer(pack_columns(columns), np.uint8)
        for name in ("whys", "ids"):
            texts = getattr(rows, name).tolist()
            if texts.count(None) < len(texts):
                arrays[name] = np.frombuffer(cells.dumps(texts), np.uint8)
        np.savez(content := io.BytesIO(), **arrays)
        return isal_zlib.compress(content.getvalue(), 1)

    @classmethod
    def unpacked(cls, content: bytes) -> "ListedRows":
        arrays = dict(np.load(io.BytesIO(isal_zlib.decompress(content))))
        places = np.arange(len(arrays["states"]))
        whys, ids = (
            as_objects(cells.loads(arrays[name].tobytes()))
            if name in arrays
            else np.empty(len(places), object)
            for name in ("whys", "ids")
        )
        links = {
            int(name): np.stack([link[0] + places, link[1]], axis=1)
            for name, link in arrays.items()
            if name.isdecimal()
        }
        carried = {
            int(name.removeprefix(_CARRIED)): unpack_columns(content)
            for name, content in arrays.items()
            if name.startswith(_CARRIED)
        }
        origins, sizes = arrays["origins"] + places, arrays["sizes"].astype(np.uint64)
        states, lineages = arrays["states"], arrays["lineages"]
        rows = SectionRows(origins, states, whys, ids, lineages, sizes, links, carried)
        return cls(rows, arrays["identities"])


def as_objects(values: list[Any]) -> np.ndarray:
    return np.fromiter(values, object, len(values))
