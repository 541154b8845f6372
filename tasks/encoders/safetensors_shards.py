"""Arrays in safetensors shards: a tensor for each id, and the kept columns in the metadata.

The library's own writer needs every tensor in memory, and its NumPy reader knows no bfloat16.
"""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import orjson

from .. import Member, Members
from .parts import STORED_AS, PartFormat

SUFFIX = ".safetensors"
METADATA = "__metadata__"

_LENGTH = struct.Struct("<Q")
_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


def write(members: Members, layout: PartFormat) -> Iterator[Any]:
    names = list((members.schema or {}).get("--keep-columns", ()))
    tensors, kept, end = {}, {}, 0
    for key, part in members:
        assert part is not None
        array = layout.array(part)
        start, end = end, end + array.nbytes
        tensors[key] = {
            "dtype": _TYPES[layout.dtype],
            "shape": array.shape,
            "data_offsets": (start, end),
        }
        if names:
            kept[key] = dict(zip(names, orjson.loads(layout.split(part)[1]), strict=True))
    metadata = {"batchmill": members.label()} | (
        {"columns": orjson.dumps(kept).decode()} if names else {}
    )
    header = orjson.dumps({METADATA: metadata, **tensors})
    header += b" " * (-len(header) % 8)
    yield _LENGTH.pack(len(header)) + header
    yield from (layout.split(part or b"")[0] for _, part in members.again())


def _header(file: IO[bytes]) -> dict[str, Any]:
    (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
    return orjson.loads(file.read(min(length, 100_000_000)))  # The format's own limit.


def label(shard: Path) -> str | None:
    with shard.open("rb") as file:
        return _header(file).get(METADATA, {}).get("batchmill")


def read(shard: Path, layout: PartFormat) -> Iterator[Member]:
    with shard.open("rb") as file:
        tensors = _header(file)
        kept = orjson.loads(tensors.pop(METADATA, {}).get("columns", "{}"))
        for key, tensor in sorted(tensors.items(), key=lambda each: each[1]["data_offsets"]):
            start, end = tensor["data_offsets"]
            array = np.frombuffer(file.read(end - start), STORED_AS[layout.dtype])
            cells = orjson.dumps(list(kept.get(key, {}).values()))
            yield Member(key, layout.pack(array.reshape(tensor["shape"]), cells))
