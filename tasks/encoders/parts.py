"""A record's share of a shard: its array, and the cells of the columns that are kept."""

import struct
from typing import Literal, NamedTuple

import numpy as np

from .. import InputError

SaveDtype = Literal["float32", "float16", "bfloat16"]

# NumPy has no bfloat16, so its bits stand for it.
STORED_AS = {"float32": np.dtype("<f4"), "float16": np.dtype("<f2"), "bfloat16": np.dtype("<u2")}
_HEADER = struct.Struct("<II")  # Dimensions and width.
_LENGTH = struct.Struct("<I")


class PartFormat(NamedTuple):
    column: str
    dtype: SaveDtype
    has_cells: bool

    def pack(self, array: np.ndarray, cells: bytes = b"") -> bytes:
        """Of an array that `narrowed` gave, and cells as a JSON list."""
        tail = cells + _LENGTH.pack(len(cells)) if self.has_cells else b""
        values = np.ascontiguousarray(array, STORED_AS[self.dtype]).data
        return b"".join([_HEADER.pack(array.ndim, array.shape[-1]), values, tail])

    def split(self, part: bytes) -> tuple[memoryview, bytes]:
        """The bytes of its values, and its cells."""
        if not self.has_cells:
            return memoryview(part)[_HEADER.size :], b"[]"
        end = len(part) - _LENGTH.size
        start = end - _LENGTH.unpack_from(part, end)[0]
        return memoryview(part)[_HEADER.size : start], part[start:end]

    def array(self, part: bytes) -> np.ndarray:
        dimensions, width = _HEADER.unpack_from(part)
        values = np.frombuffer(self.split(part)[0], STORED_AS[self.dtype])
        return values.reshape(-1, width) if dimensions == 2 else values


def narrowed(array: np.ndarray, dtype: SaveDtype) -> np.ndarray:
    """Rounded to the nearest value of the type."""
    if not np.isfinite(array).all():
        raise InputError("the model gave NaN or infinity for it")
    if dtype == "float32":
        return array
    if dtype == "bfloat16":
        bits = np.ascontiguousarray(array, "<f4").view("<u4")
        return ((bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype("<u2")
    if np.abs(array).max() > np.finfo(np.float16).max:
        raise InputError("a value of its result is beyond float16. Choose another --save-dtype")
    return array.astype("<f2")


def widened(array: np.ndarray) -> np.ndarray:
    is_bfloat16 = array.dtype == STORED_AS["bfloat16"]
    return (array.astype("<u4") << 16).view("<f4") if is_bfloat16 else array.astype("<f4")
