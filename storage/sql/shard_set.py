"""The Parquet shards that a SQL table is to equal."""

import functools
import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from ..digests import digest_bytes
from ..formats.column_types import common_types, pack_types
from ..inputs.arrow_files import whole_batches
from .columns import SqlColumn, is_vector


class ShardReplaced(Exception):
    """A shard has been written again since it was listed."""


class ShardSet:
    def __init__(self, folder: Path, checksums: Mapping[str, str]) -> None:
        self._folder, self.checksums = folder, checksums

    @functools.cached_property
    def _types(self) -> dict[str, Any]:
        schemas = []
        for name in self.checksums:
            with self._open(name) as file:
                schemas.append(pyarrow.parquet.read_schema(file))
        common = common_types({pack_types({f.name: f.type for f in each}) for each in schemas})
        return {name: common[name] for each in schemas for name in each.names}

    @functools.cached_property
    def columns(self) -> list[SqlColumn]:
        return [
            SqlColumn.of(name, kind, self._dimensions(name) if is_vector(kind) else 0)
            for name, kind in self._types.items()
        ]

    def _dimensions(self, column: str) -> int:
        if size := getattr(self._types[column], "list_size", 0):
            return size
        batches = (batch for name in self.checksums for batch in self.batches(name))
        return next((len(cell) for b in batches for cell in b[column].drop_null()), 0)

    def batches(self, name: str) -> Iterator[Any]:
        with self._open(name) as file:
            content = file.read()
        if digest_bytes(content) != self.checksums[name]:
            raise ShardReplaced
        for batch in whole_batches(io.BytesIO(content)):
            arrays = [
                batch[n].cast(kind) if n in batch.schema.names else pyarrow.nulls(len(batch), kind)
                for n, kind in self._types.items()
            ]
            yield pyarrow.record_batch(arrays, list(self._types))

    def _open(self, name: str) -> Any:
        try:
            return (self._folder / name).open("rb")
        except FileNotFoundError as error:
            raise ShardReplaced from error
