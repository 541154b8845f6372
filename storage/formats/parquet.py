"""Arrow tables as a Parquet file."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow
import pyarrow.parquet

from .sink import Sink

_ROW_GROUP_BYTES = 32 << 20
# Floats neither repeat nor compress, so trying would only cost time.
_FOR_ARRAYS = {
    "compression": "none",
    "use_dictionary": False,
    "write_statistics": False,
    "write_batch_size": 8192,
    "data_page_size": 256 << 10,  # A page then stays in the processor's cache.
    "memory_pool": pyarrow.system_memory_pool(),
}


def parquet_bytes(
    schema: Any,
    tables: Iterable[Any],
    footer: Callable[[], Mapping[Any, Any]] = dict,
    *,
    holds_arrays: bool = False,
) -> Iterator[bytes]:
    """Tables of arrays are a row group each. `footer` is asked once the last row is written."""
    sink = Sink()
    settings = _FOR_ARRAYS if holds_arrays else settings_for(schema)
    with (
        pyarrow.parquet.ParquetWriter(sink, schema, **settings) as writer,
        ThreadPoolExecutor(1, "parquet") as encoder,
    ):
        # Arrow lets go of the interpreter, so one row group is encoded while the next is made.
        encoding = encoder.submit(tuple)
        for group in tables if holds_arrays else _row_groups(tables):
            encoding.result()
            encoded, encoding = sink.take(), encoder.submit(writer.write_table, group)
            yield from encoded
        encoding.result()
        if metadata := footer():
            writer.add_key_value_metadata(metadata)
    yield from sink.take()


def settings_for(schema: Any) -> dict[str, Any]:
    if any(map(is_list_of_floats, schema.types)):
        return {"use_dictionary": schema.names}  # Which names no nested column.
    return {}


def is_list_of_floats(kind: Any) -> bool:
    return pyarrow.types.is_list(kind) and pyarrow.types.is_floating(kind.value_type)


def _row_groups(tables: Iterable[Any]) -> Iterator[Any]:
    group, size = [], 0
    for table in filter(len, tables):
        group.append(table)
        size += table.nbytes
        if size > _ROW_GROUP_BYTES:
            yield pyarrow.concat_tables(group)
            group, size = [], 0
    if group:
        yield pyarrow.concat_tables(group)
