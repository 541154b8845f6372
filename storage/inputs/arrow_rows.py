"""Rows from Parquet and Arrow files."""

import functools
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from .arrow_cells import python_cells
from .arrow_files import batches_of, holds_bytes, schema_of
from .columns import (
    ABSENT,
    ArrowGroup,
    Column,
    Row,
    RowGroup,
    distinct_names,
    find_nested,
    missing_column,
    part_of,
)
from .embedded import Embedded, digest_of
from .media import file_in, kind_by_content, kind_by_name
from .table import Frame, Media

_VECTORS = re.compile(r"(\w*list<\w+: )+(halffloat|float|double)\b")
_FLAT = re.compile(r"(large_)?string|bool|u?int\d+|float|double")
_SAMPLED_CELLS = 32


def _read_columns(
    path: Path, columns: Sequence[Column]
) -> Iterator[tuple[int, Any, Callable[[], list[list[Any]]]]]:
    """For each batch: the number of its first row, itself, and what gives the wanted columns."""
    fields = list(schema_of(path))
    header = [field.name for field in fields]
    places = [find_nested(column, header, path) for column in columns]
    for column in columns:
        if column.required and type_of(column, fields, path) is None:
            names = [name for field in fields for name in _names_within(field.name, field.type)]
            raise missing_column(path, [column], names)
    wanted = {header[index] for index, _ in places if index is not None}

    def by_column(first: int, batch: Any) -> list[list[Any]]:
        return [
            _values(path, batch, first, column, None if index is None else header[index], steps)
            for column, (index, steps) in zip(columns, places, strict=True)
        ]

    for first, batch in batches_of(path, [n for n in header if n in wanted] or header[:1]):
        yield first, batch, functools.partial(by_column, first, batch)


def read_arrow(path: Path, columns: Sequence[Column]) -> Iterator[Row]:
    header, whole = schema_of(path).names, _WholeRows(path)
    for first, batch, by_column in _read_columns(path, columns):
        rows = zip(*by_column(), strict=True) if columns else [()] * len(batch)
        for number, values in enumerate(rows, first):
            yield Row(None, values, header, whole.cells(number))


def arrow_groups(path: Path, columns: Sequence[Column]) -> Iterator[RowGroup | ArrowGroup]:
    import pyarrow

    header = schema_of(path).names
    places = [find_nested(column, header, path) for column in columns]
    names = [None if index is None else header[index] for index, _ in places]
    is_whole = bool(columns) and not any(steps for _, steps in places)
    for _, batch, by_column in _read_columns(path, columns):
        # The bytes of other batches may not hold all their content, such as a dictionary's values.
        if is_whole and all(_FLAT.fullmatch(str(kind)) for kind in batch.schema.types):
            yield ArrowGroup([pyarrow.nulls(len(batch)) if n is None else batch[n] for n in names])
        else:
            yield RowGroup([None] * len(batch), by_column(), [None] * len(batch))


class _WholeRows:
    """Reads all of a row's cells on demand, since the unwanted columns may be far larger."""

    def __init__(self, path: Path) -> None:
        self._path, self._batches = path, iter(())
        self._first, self._batch = -1, ()

    def cells(self, number: int) -> Iterator[Any]:
        if not 0 <= self._first <= number:
            self._batches, self._first, self._batch = batches_of(self._path, None, number), 0, ()
        batch: Any = self._batch
        while number >= self._first + len(batch):
            self._first, batch = next(self._batches)
        self._batch, index = batch, number - self._first
        yield from (python_cells(column.slice(index, 1))[0] for column in batch.columns)


def arrow_frames(path: Path, columns: Sequence[Column], copied: Collection[str]) -> Iterator[Frame]:
    import pyarrow

    names = distinct_names(schema_of(path).names)
    scanned = {find_nested(column, names, path)[0] for column in columns if copied}
    wanted = [name for n, name in enumerate(names) if not (name in copied and n in scanned)]
    for _, batch in batches_of(path, wanted if copied else None):
        blank = dict.fromkeys(names, pyarrow.nulls(len(batch)))
        yield blank | dict(zip(wanted, batch.columns, strict=True))


def arrow_media_columns(path: Path, kind: Media) -> list[str]:
    """The columns of images or of audio, by the metadata of `datasets` or by their first cells."""
    schema, found = schema_of(path), []
    declared = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    features = declared.get("info", {}).get("features", {})
    for field in schema:
        is_samples = {"array", "sampling_rate"} <= set(getattr(field.type, "names", ()))
        found += [field.name] * (is_samples and kind == "audio")
        if is_samples or not holds_bytes(field.type):
            continue
        feature = features.get(field.name)
        named = str(feature.get("_type")).lower() if isinstance(feature, dict) else None
        if named == kind or (named not in ("image", "audio") and _holds(path, field.name, kind)):
            found.append(field.name)
    return found


def _holds(path: Path, column: str, kind: Media) -> bool:
    cells = (cell for _, batch in batches_of(path, [column]) for cell in batch[0].to_pylist())
    files = (file_in(cell, path) for cell in itertools.islice(cells, _SAMPLED_CELLS))
    return any(
        kind == (kind_by_content(file) if type(file) is bytes else kind_by_name(file.name))
        for file in files
        if file
    )


def type_of(column: Column, fields: Sequence[Any], path: Path) -> Any:
    """A column's Arrow type, or None if the file lacks it."""
    index, steps = find_nested(column, [field.name for field in fields], path)
    kind = None if index is None else fields[index].type
    for step in steps:
        if hasattr(kind, "item_type"):
            kind = getattr(kind, "item_type", None)
        elif hasattr(kind, "value_type"):
            kind = getattr(kind, "value_type", None) if step.isdecimal() else None
        else:
            kind = next((f.type for f in getattr(kind, "fields", ()) if f.name == step), None)
    return kind


def _names_within(name: str, kind: Any) -> Iterator[str]:
    if not hasattr(kind, "fields"):
        yield name
    for field in getattr(kind, "fields", ()):
        yield from _names_within(f"{name}.{field.name}", field.type)


def _values(
    path: Path, batch: Any, first: int, column: Column, name: str | None, steps: Sequence[str]
) -> list[Any]:
    if name is None:
        return [None] * len(batch)
    cells, kind = python_cells(batch[name]), batch[name].type
    if steps:
        cells = [None if (part := part_of(cell, steps)) is ABSENT else part for cell in cells]
    is_vector = not steps and _VECTORS.match(str(kind))
    if not (column.by_reference and (is_vector or holds_bytes(kind))):
        return cells

    def referred(cell: Any, row: int, way: tuple[str, ...]) -> Any:
        if type(cell) is bytes or (is_vector and cell is not None):
            return Embedded(path, name, row, None, way, digest_of(cell))
        if type(cell) is list:
            return [referred(part, row, (*way, str(n))) for n, part in enumerate(cell)]
        if type(cell) is dict:
            return {key: referred(part, row, (*way, key)) for key, part in cell.items()}
        return cell

    return [referred(cell, row, tuple(steps)) for row, cell in enumerate(cells, first)]
