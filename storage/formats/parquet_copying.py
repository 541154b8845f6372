"""A Parquet table whose rows are those of Parquet inputs, with new columns beside theirs.

The input's columns are copied as they are encoded. Encoding them again would be most of the cost
of writing the table.
"""

import io
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from ...common.errors import InputError
from ..inputs.compression import open_seekable
from .parquet import parquet_bytes, settings_for
from .parquet_footer import MAGIC, ColumnChunk, Footer, RowGroup

_ARROW = "parquet-cpp-arrow"
_LEAST_BYTES_PER_FOOTER_BYTE = 200
"""Python parses the footers, which pays only beside that much data."""
_MOST_NEW_BYTES = 128 << 20
"""Of a row group's new cells, which are encoded together."""
_PIECE_BYTES = 2 << 20


class CopiedColumns:
    def __init__(self, files: Sequence[Path], schema: Any, candidates: Collection[str]) -> None:
        """`schema` is the output's. Of the `candidates`, those that it stores alike are copied."""
        self._schema, self._files = schema, files
        self._footers, arrow_schemas = [], []
        for path in files:
            with open_seekable(path) as file:
                self._footers.append(Footer(file))
                arrow_schemas.append(pyarrow.parquet.read_schema(file))
        wanted = _footer_of_empty(schema, {}).columns

        def is_alike(name: str, footer: Footer, theirs: Any) -> bool:
            column = footer.columns.get(name)
            is_stored_alike = column is not None and column.elements == wanted[name].elements
            return is_stored_alike and theirs.field(name).equals(schema.field(name))

        pairs = list(zip(self._footers, arrow_schemas, strict=True))
        self.names = {name for name in candidates if all(is_alike(name, *each) for each in pairs)}
        self.new_schema = pyarrow.schema([f for f in schema if f.name not in self.names])

    def bytes_beside(self, tables: Iterable[Any], footer: Mapping[Any, Any]) -> Iterator[bytes]:
        """The `tables` have the `new_schema`, and together as many rows as the files."""
        sizes = [group.rows for each in self._footers for group in each.row_groups]
        new_groups, written, end = _regrouped(tables, sizes), [], len(MAGIC)
        yield MAGIC
        for path, theirs in zip(self._files, self._footers, strict=True):
            with open_seekable(path) as file:
                for group in theirs.row_groups:
                    chunks = []
                    for source, chunk in self._chunks(file, theirs, group, next(new_groups)):
                        yield from _bytes_of(source, chunk)
                        chunks.append(chunk.moved_to(end))
                        end += chunk.size
                    written.append(RowGroup(group.rows, chunks))
        yield _footer_of_empty(self._schema, footer).bytes_with(written)

    def _chunks(
        self, file: IO[bytes], theirs: Footer, group: RowGroup, new_cells: Any
    ) -> Iterator[tuple[IO[bytes], ColumnChunk]]:
        """Those of one row group, in the order of the schema, each with the file that has it."""
        new_file, settings = io.BytesIO(), settings_for(self.new_schema)
        pyarrow.parquet.write_table(new_cells, new_file, len(new_cells), **settings)
        ours = Footer(new_file)
        for name in self._schema.names:
            if name in self.names:
                source, chunks = file, group.chunks[theirs.columns[name].leaves]
            else:
                source, chunks = new_file, ours.row_groups[0].chunks[ours.columns[name].leaves]
            yield from zip(itertools.repeat(source), chunks)


def are_worth_copying(files: Sequence[Path], rows: int, new_bytes: int) -> bool:
    """For an output with that many rows, whose new cells have that size.

    Only Arrow's files are copied from, since readers trust a file's statistics by its writer.
    """
    lengths, footer_bytes, size = [], 0, 0
    for path in files:
        with open_seekable(path) as file:
            about = pyarrow.parquet.read_metadata(file)
            footer_bytes, size = footer_bytes + about.serialized_size, size + file.seek(0, 2)
        if not about.created_by.startswith(_ARROW):
            return False
        lengths += (about.row_group(n).num_rows for n in range(about.num_row_groups))
    if not rows or sum(lengths) != rows or size < _LEAST_BYTES_PER_FOOTER_BYTE * footer_bytes:
        return False
    return new_bytes * max(lengths) // rows <= _MOST_NEW_BYTES


def _footer_of_empty(schema: Any, footer: Mapping[Any, Any]) -> Footer:
    return Footer(io.BytesIO(b"".join(parquet_bytes(schema, (), lambda: footer))))


def _regrouped(tables: Iterable[Any], sizes: Iterable[int]) -> Iterator[Any]:
    rest, held, length = iter(tables), [], 0
    for size in sizes:
        while length < size:
            if (table := next(rest, None)) is None:
                raise InputError("the input changed during the job. Give the command again")
            held.append(table)
            length += len(table)
        whole = pyarrow.concat_tables(held)
        yield whole.slice(0, size).combine_chunks()
        held, length = [whole.slice(size)], length - size


def _bytes_of(file: IO[bytes], chunk: ColumnChunk) -> Iterator[bytes]:
    file.seek(chunk.start)
    for done in range(0, chunk.size, _PIECE_BYTES):
        yield file.read(min(_PIECE_BYTES, chunk.size - done))
