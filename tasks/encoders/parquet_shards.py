"""Arrays in Parquet shards: a column of ids, one of vectors or of lists of them, and kept ones."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from ...storage.inputs.arrow_files import whole_batches
from .. import Member, Members
from . import cells
from .parts import STORED_AS, PartFormat

SUFFIX = ".parquet"

_LABEL = "batchmill"
_ROW_GROUP_BYTES = 8 << 20


def write(members: Members, layout: PartFormat) -> Iterator[bytes]:
    from ...storage.formats.parquet import parquet_bytes

    tables = (_table(group, layout, members.schema or {}) for group in _row_groups(members))
    for first in itertools.islice(tables, 1):
        every = itertools.chain([first], tables)
        yield from parquet_bytes(
            first.schema, every, lambda: {_LABEL: members.label()}, holds_arrays=True
        )


def label(shard: Path) -> str | None:
    import pyarrow.parquet

    with shard.open("rb") as file:
        text = (pyarrow.parquet.read_metadata(file).metadata or {}).get(_LABEL.encode())
    return text.decode() if text else None


def read(shard: Path, layout: PartFormat) -> Iterator[Member]:
    schema = orjson.loads(label(shard) or "")["schema"] if layout.has_cells else {}
    kept = cells.fields_of(schema)
    with shard.open("rb") as file:
        for batch in whole_batches(file, size=256):
            columns = [batch["id"].to_pylist(), _arrays(batch[layout.column])]
            columns += [[cells.encode(v, f.type) for v in batch[f.name].to_pylist()] for f in kept]
            for key, array, *own in zip(*columns, strict=True):
                yield Member(str(key), layout.pack(array, orjson.dumps(own)))


def _arrays(column: Any) -> list[np.ndarray]:
    import pyarrow

    vectors = column if pyarrow.types.is_fixed_size_list(column.type) else column.flatten()
    rows = vectors.flatten().to_numpy().reshape(len(vectors), -1)
    if vectors is column:
        return list(rows)
    return np.split(rows, np.cumsum(column.value_lengths().to_numpy())[:-1])


def _row_groups(members: Iterator[Member]) -> Iterator[list[tuple[str, bytes]]]:
    group, size = [], 0
    for key, part in members:
        group.append((key, part or b""))
        size += len(part or b"")
        if size >= _ROW_GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _table(group: list[tuple[str, bytes]], layout: PartFormat, schema: Mapping[str, Any]) -> Any:
    import pyarrow

    first, dtype = layout.array(group[0][1]), STORED_AS[layout.dtype]
    values, rows = zip(*[layout.split(part) for _, part in group], strict=True)
    flat = np.frombuffer(b"".join(values), dtype)
    arrays = pyarrow.FixedSizeListArray.from_arrays(flat, first.shape[-1])
    if first.ndim == 2:
        offsets = np.cumsum([0, *map(len, values)]) // (first.shape[-1] * dtype.itemsize)
        arrays = pyarrow.ListArray.from_arrays(pyarrow.array(offsets, pyarrow.int32()), arrays)
    ids = pyarrow.array([key for key, _ in group], pyarrow.string())
    columns = {"id": ids.cast(schema.get("id type", "string")), layout.column: arrays}
    if layout.has_cells:
        by_column = zip(*map(orjson.loads, rows), strict=True)
        for field, own in zip(cells.fields_of(schema), by_column, strict=True):
            columns[field.name] = pyarrow.array(
                [cells.decode(c, field.type) for c in own], field.type
            )
    return pyarrow.table(columns)
