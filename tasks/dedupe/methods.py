"""Each way to compare rows: a cell's signature, and the search for those that resemble it."""

import hashlib
import io
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import orjson

from ...storage import cells
from .. import InputError
from . import minhash
from .search import Search, first_twins

MethodName = Literal["exact", "minhash", "image", "cosine"]

_HASH_SIDE, _COLOUR_SIDE = 16, 4
_HASH_BITS = _HASH_SIDE**2
_MOST_COLOUR_DIFFERENCE = 20
_ROUNDING = 1e-6


class Method(NamedTuple):
    column: str
    """That which it reads by default."""
    threshold: float
    modules: Sequence[str]
    sign: Callable[[Any], bytes]
    """Gives no bytes for a cell that resembles nothing."""
    search: Callable[[Search], np.ndarray]
    """For each row, the place of the first survivor that it resembles, or -1."""


def _digest(cell: Any) -> bytes:
    if hasattr(cell, "read_bytes"):
        with cell.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()[:16]
    content = cell.encode(errors="surrogatepass") if isinstance(cell, str) else cell
    return hashlib.sha256(content if type(content) is bytes else cells.dumps(cell)).digest()[:16]


def _equal(search: Search) -> np.ndarray:
    _, firsts, groups = np.unique(search.signatures.view("V16")[:, 0], True, True)
    return np.where(firsts[groups] < np.arange(len(groups)), firsts[groups], -1)


def _perceptual_hash(image: Any) -> bytes:
    """With a few colours, since the hash takes all plain images for the same."""
    import imagehash
    from PIL.Image import Resampling

    small = image.resize((4 * _HASH_SIDE,) * 2, Resampling.LANCZOS, reducing_gap=3)
    colours = small.resize((_COLOUR_SIDE,) * 2, Resampling.BOX).tobytes()
    return np.packbits(imagehash.phash(small, _HASH_SIDE).hash).tobytes() + colours


def _looking_alike(search: Search) -> np.ndarray:
    import faiss

    hashes, colours = np.split(search.signatures, [_HASH_BITS // 8], axis=1)

    def has_colours_of(row: int, others: Sequence[int]) -> Iterator[int]:
        differences = abs(colours[others].astype(int) - colours[row]).mean(axis=1)
        return iter(np.array(others)[differences <= _MOST_COLOUR_DIFFERENCE].tolist())

    beyond = int((1 - search.threshold) * _HASH_BITS + _ROUNDING) + 1
    return first_twins(
        lambda: faiss.IndexBinaryFlat(_HASH_BITS), hashes, beyond, search.fixed, has_colours_of
    )


def _unit_vector(cell: Any) -> bytes:
    try:
        if isinstance(cell, Path):  # Such as embed writes for each row.
            cell = np.load(io.BytesIO(cell.read_bytes()))
        cell = cell.value() if hasattr(cell, "value") else cell
        vector = np.asarray(orjson.loads(cell) if isinstance(cell, str) else cell, np.float64)
    except (TypeError, ValueError):
        vector = np.empty(())
    if vector.ndim != 1 or not np.isfinite(vector).all():
        raise InputError(f"its cell {cell!r:.60} is no vector of finite numbers")
    return (vector / norm).astype("<f4").tobytes() if (norm := np.linalg.norm(vector)) else b""


def _pointing_alike(search: Search) -> np.ndarray:
    import faiss

    vectors, least = search.signatures.view("<f4"), search.threshold - _ROUNDING
    return first_twins(lambda: faiss.IndexFlatIP(vectors.shape[1]), vectors, least, search.fixed)


METHODS: dict[str, Method] = {
    "exact": Method("text", 1, (), _digest, _equal),
    "minhash": Method("text", 0.7, ["rensa"], minhash.signature_of, minhash.search),
    "image": Method("image", 0.88, ["imagehash", "faiss"], _perceptual_hash, _looking_alike),
    "cosine": Method("embedding", 0.95, ["faiss"], _unit_vector, _pointing_alike),
}
