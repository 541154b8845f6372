"""JSON objects as Arrow columns, with no Python object for any cell."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import orjson

from .pack import ArrowParts

_TYPES = {str: "string", int: "int64", float: "double", bool: "bool"}
FEWEST_PARTS = 64


def flat_columns(parts: Sequence[bytes]) -> dict[str, Any] | None:
    """None unless all have just the fields of the first, with its types, and those are plain."""
    return _parsed(parts) if len(parts) >= FEWEST_PARTS else None


def exact_columns(parts: Sequence[bytes]) -> dict[str, Any] | None:
    """As `flat_columns`, but None also if a float may have been an integer."""
    columns = _parsed(parts)
    floats = (_floats_in(column) for column in (columns or {}).values())
    return None if any((each == np.floor(each)).any() for each in floats) else columns


def pack_columns(columns: Mapping[str, Any]) -> bytes:
    import pyarrow

    batch = pyarrow.RecordBatch.from_arrays(list(columns.values()), list(columns))
    with pyarrow.ipc.new_stream(sink := pyarrow.BufferOutputStream(), batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def unpack_columns(content: Any) -> dict[str, Any]:
    import pyarrow

    batch = pyarrow.ipc.open_stream(pyarrow.py_buffer(content)).read_next_batch()
    return dict(zip(batch.schema.names, batch.columns, strict=True))


def _parsed(parts: Sequence[bytes]) -> dict[str, Any] | None:
    import pyarrow.json

    first = orjson.loads(parts.first() if isinstance(parts, ArrowParts) else parts[0])
    if type(first) is not dict or not (first and _TYPES.keys() >= set(map(type, first.values()))):
        return None
    schema = pyarrow.schema([(name, _TYPES[type(cell)]) for name, cell in first.items()])
    content = parts.joined() if isinstance(parts, ArrowParts) else b"".join(parts)
    try:
        table = pyarrow.json.read_json(
            pyarrow.BufferReader(content),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
        )
    except pyarrow.ArrowException:
        return None
    columns = {name: table[name].combine_chunks() for name in first}
    is_whole = len(table) == len(parts) and not any(c.null_count for c in columns.values())
    return columns if is_whole and not any(map(_may_be_rounded, columns.values())) else None


def _may_be_rounded(column: Any) -> bool:
    """Whether a float may have been a long integer."""
    return abs(_floats_in(column)).max(initial=0) >= 2**53


def _floats_in(column: Any) -> np.ndarray:
    return np.from_dlpack(column) if column.type == "double" else np.empty(0)
