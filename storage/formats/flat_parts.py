"""JSON objects as Arrow columns, with no Python object for any cell."""

from collections.abc import Sequence
from typing import Any

import orjson
import pyarrow
import pyarrow.json

from .pack import ArrowParts

_TYPES = {
    str: pyarrow.string(),
    int: pyarrow.int64(),
    float: pyarrow.float64(),
    bool: pyarrow.bool_(),
}
FEWEST_PARTS = 64


def flat_columns(parts: Sequence[bytes]) -> dict[str, Any] | None:
    """None unless all have just the fields of the first, with its types, and those are plain."""
    if len(parts) < FEWEST_PARTS:
        return None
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
    return column.type == pyarrow.float64() and abs(column.to_numpy()).max() >= 2**53
