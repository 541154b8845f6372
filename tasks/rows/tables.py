"""Writing the rows that a task has made, as one table or as a shard, and reading them back."""

import collections
import contextlib
import csv
import io
import itertools
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from ...storage import cells
from ...storage.formats.column_types import (
    ColumnType,
    TypeClash,
    common_types,
    for_arrow,
    pack_types,
    stored_type,
)
from ...storage.formats.parquet import is_list_of_floats, parquet_bytes
from ...storage.formats.parquet_copying import CopiedColumns, are_worth_copying
from ...storage.formats.tables import as_text, packed_as_named, table_bytes
from ...storage.inputs.arrow_files import batches_of
from ...storage.inputs.compression import open_bytes, open_seekable
from ...storage.inputs.folders import listing_of
from ...storage.inputs.table import Frame, Table, as_list, length_of
from ...storage.inputs.tables import cell_text, suffix_of
from .. import Column, InputError, Member, Members
from . import webdataset
from .pieces import SOURCE_ID
from .results import ONE_ROW, Layout, MadeRows

LABEL, _LAYOUT = b"batchmill", b"batchmill layout"


def write_table(
    name: str,
    members: Members,
    table: Table,
    columns: Sequence[Column],
    text_columns: Collection[str],
) -> Iterator[bytes]:
    """The last of the `columns` is the id."""
    is_listing = table.format == "files" and not table.files
    with contextlib.closing(MadeRows(members, text_columns, adds_sources=True)) as results:
        if results.has_split:
            table.prepare_for_pieces()
        schema, types = table.arrow_schema(), dict.fromkeys(["id", "path"], pyarrow.string())
        types = types if is_listing else _input_types(table, columns)
        made = {name: each.type for name, each in results.types.items()}
        id_column = table.column_for_pieces or columns[-1].name
        if results.has_split:
            made[id_column] = pyarrow.string()
            if SOURCE_ID not in types | made:
                made[SOURCE_ID] = pyarrow.string()
        given = ({SOURCE_ID: pyarrow.string()} if results.has_split else {}) | types
        members.layout = results.layout(suffix_of(Path(name)), None, given)

        def frames(copied: Collection[str] = ()) -> Iterator[Frame]:
            listed = (listing_of(table, keys) for keys in results.key_groups)
            given = listed if is_listing else table.frames(columns, copied)
            return results.beside(given, id_column)

        if suffix_of(Path(name)) != "parquet":
            header = list(types | made)
            yield from table_bytes(name, _rows(frames(), header), header=header)
            return
        for column in made.keys() & given.keys() & results.types.keys():
            if results.keeps_input_cells(column) and not (
                results.has_split and column == id_column
            ):
                made[column] = results.types[column].holding(_type_of(given[column]))
        metadata = _without_columns((schema and schema.metadata) or {}, made)
        earlier = {name: kind for name, kind in types.items() if name not in made}
        types, footer = types | made, {_LAYOUT: members.layout}
        schema = _schema_of(types, _with_features(metadata, earlier | results.types))
        if copied := _columns_to_copy(table, results, schema, earlier):
            new_cells = _tables(frames(copied.names), copied.new_schema, types)
            chunks = copied.bytes_beside(new_cells, footer)
        else:
            chunks = parquet_bytes(schema, _tables(frames(), schema, types), lambda: footer)
        yield from packed_as_named(name, chunks)


def _columns_to_copy(
    table: Table, results: MadeRows, schema: Any, unchanged: Collection[str]
) -> CopiedColumns | None:
    files, rows = table.parquet_files, sum(map(len, results.key_groups))
    if not (files and results.types and results.counts == [[ONE_ROW, rows]]):
        return None
    if not are_worth_copying(files, rows, results.size + table.made_bytes):
        return None
    return copied if (copied := CopiedColumns(files, schema, unchanged)).names else None


def write_shard(members: Members, text_columns: Collection[str]) -> Iterator[bytes]:
    """It gets the types that also hold the columns of the folder's other shards."""
    with contextlib.closing(MadeRows(members, text_columns)) as results:
        own = {name: each.type for name, each in results.types.items()}
        has_rows = any(count for count, _ in results.counts)
        if results.has_split or results.keeps_input_cells("id") or (has_rows and "id" not in own):
            own["id"] = pyarrow.string()
        texts = dict.fromkeys(text_columns, pyarrow.string())
        beside = (common_types([packed]) for packed in members.types_beside)
        others = [pack_types({n: texts.get(n, t) for n, t in each.items()}) for each in beside]
        common = common_types([pack_types(own), *others])
        members.types = pack_types(own), pack_types(common)
        types = {"id": pyarrow.string()} | {name: common[name] for name in own | common}
        members.layout = results.layout("parquet", results.keys())
        frames = results.beside(({"id": list(keys)} for keys in results.key_groups), "id")
        if types["id"] == pyarrow.string() and "id" in results.types:
            frames = (f | {"id": list(map(cell_text, as_list(f["id"])))} for f in frames)
        schema = _schema_of(types, _with_features({}, results.types))
        yield from parquet_bytes(
            schema,
            _tables(frames, schema, types),
            lambda: {_LAYOUT: members.layout, LABEL: members.label()},
        )


def _input_types(table: Table, columns: Sequence[Column]) -> dict[str, Any]:
    """Where the format declares none, the cells are read once for that alone."""
    declared = {field.name: field for field in table.arrow_schema() or ()}
    if len(declared) < len(names := getattr(table.arrow_schema(), "names", ())):
        twice = next(name for name in names if names.count(name) > 1)
        raise InputError(f'{table.name} has two columns named "{twice}". Rename one of them')
    made, header = table.made_types(), table.header(columns)
    if declared and set(header) <= {*declared, *made}:
        return declared | {name: made[name] for name in header if name not in declared}
    found: dict[str, Any] = collections.defaultdict(ColumnType)
    for frame in table.frames(columns):
        for name, column in frame.items():
            if name in made:
                found[name] = made[name]
            elif isinstance(column, list):
                if not isinstance(found[name], ColumnType):  # A step has replaced it further down.
                    found[name] = ColumnType()
                found[name].observe(column)
            else:
                found.setdefault(name, declared.get(name, column.type))
    wanted = {column.name: pyarrow.string() for column in columns if column.required}
    return dict(found) or declared or wanted


def _without_columns(metadata: Mapping[bytes, bytes], made: Collection[str]) -> dict[bytes, bytes]:
    """pandas and `datasets` would give a column that was replaced its old type or labels."""
    kept = {key: value for key, value in metadata.items() if key not in (LABEL, _LAYOUT)}
    if b"pandas" in kept:
        about = json.loads(kept[b"pandas"])
        about["columns"] = [each for each in about["columns"] if each["field_name"] not in made]
        kept[b"pandas"] = json.dumps(about).encode()
    if b"huggingface" in kept:
        about = json.loads(kept[b"huggingface"])
        about.pop("fingerprint", None)
        for name in made:
            (about.get("info", {}).get("features") or {}).pop(name, None)
        kept[b"huggingface"] = json.dumps(about).encode()
    return kept


def _with_features(metadata: dict[bytes, bytes], types: Mapping[str, Any]) -> dict[bytes, bytes]:
    """So that `datasets` decodes the columns of images and audio."""
    found = {name: kind.feature for name, kind in types.items() if getattr(kind, "feature", None)}
    if not found:
        return metadata
    about = json.loads(metadata.get(b"huggingface", b"{}"))
    info = about.setdefault("info", {})
    info["features"] = (info.get("features") or {}) | found
    return metadata | {b"huggingface": json.dumps(about).encode()}


def _rows(frames: Iterator[Frame], header: list[str]) -> Iterator[list[tuple[str, Any]]]:
    for frame in frames:
        empty = [None] * length_of(frame)
        for row in zip(*(as_list(frame.get(name, empty)) for name in header), strict=True):
            yield list(zip(header, row, strict=True))


def _schema_of(types: Mapping[str, Any], metadata: Mapping[bytes, bytes]) -> Any:
    """Each of the `types` is an Arrow type, or has one."""
    fields = [
        kind if isinstance(kind, pyarrow.Field) else (name, stored_type(_type_of(kind)))
        for name, kind in types.items()
    ]
    return pyarrow.schema(fields, dict(metadata))


def _tables(frames: Iterator[Frame], schema: Any, types: Mapping[str, Any]) -> Iterator[Any]:
    for frame in filter(None, frames):
        yield pyarrow.table([_array(frame, f, types[f.name]) for f in schema], schema=schema)


def _type_of(kind: Any) -> Any:
    return getattr(kind, "type", kind)


def _array(frame: Frame, field: Any, kind: Any) -> Any:
    if (column := frame.get(field.name)) is None:
        return pyarrow.nulls(length_of(frame), field.type)
    try:
        if isinstance(kind, ColumnType):
            return kind.array(as_list(column), as_text)
        if isinstance(column, list):
            return pyarrow.array(for_arrow(column), field.type)
        return column.cast(field.type)
    except UnicodeEncodeError as error:
        raise InputError(
            f'the column "{field.name}" has half a surrogate pair, which Parquet cannot hold: '
            f"{error.object[max(error.start - 30, 0) : error.end]!a}. Mend that cell, or name a "
            ".jsonl output"
        ) from error
    except (pyarrow.ArrowException, OverflowError) as error:
        raise TypeClash(field.name, f"not all its values fit {field.type} ({error})") from error


def label_and_layout(file: Path) -> tuple[str, ...]:
    """As a shard carries them, or a Parquet table its layout. Empty for other files."""
    if suffix_of(file) != "parquet":
        return webdataset.label_and_layout(file) if suffix_of(file) == "tar" else ("", "")
    with open_seekable(file) as opened:
        footer = pyarrow.parquet.read_metadata(opened).metadata or {}
    return tuple(footer.get(name, b"").decode() for name in (LABEL, _LAYOUT))


def read_back(file: Path, layout_text: str | None) -> Iterator[Member]:
    """Of a workbook, nothing is read back."""
    if not (text := layout_text or label_and_layout(file)[1]):
        return
    layout = Layout.of(text)
    if layout.format == "xlsx":
        return
    rows = _rows_in(file, layout) if layout.columns else itertools.repeat({})
    if arrays := {name: dtype for name, dtype in layout.columns.items() if dtype}:
        rows = (row | {n: _as_array(row[n], dtype) for n, dtype in arrays.items()} for row in rows)
    for key, count in zip(layout.keys or itertools.repeat(""), layout.each_count(), strict=False):
        made = next(rows) if count == ONE_ROW else list(itertools.islice(rows, count))
        yield Member(key, cells.dumps(made))


def _as_array(cell: Any, dtype: str) -> Any:
    try:
        return cell if cell is None else np.array(cell, dtype)
    except (TypeError, ValueError, OverflowError):
        return cell


def _rows_in(file: Path, layout: Layout) -> Iterator[dict[str, Any]]:
    names = list(layout.columns)
    if layout.format == "parquet":
        for _, batch in batches_of(file, names):
            columns = (_cells_of(batch[name], layout.columns[name]) for name in names)
            yield from (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))
        return
    if layout.format == webdataset.FORMAT:
        yield from webdataset.rows_in(file, layout)
        return
    with open_bytes(file) as content:
        text = io.TextIOWrapper(content, "utf-8", newline="")
        if layout.format not in ("csv", "tsv"):
            items = (json.loads(line.rstrip(",\n")) for line in text if line.startswith("{"))
            yield from ({name: item[name] for name in names} for item in items)
            return
        for row in csv.DictReader(text, delimiter="," if layout.format == "csv" else "\t"):
            yield {n: row[n] if n in layout.texts else _parsed(row[n]) for n in names}


def _cells_of(column: Any, array_dtype: str | None) -> Sequence[Any]:
    """Vectors come as arrays, with no Python object for each number."""
    if array_dtype and is_list_of_floats(column.type):
        return column.to_numpy(zero_copy_only=False)
    return column.to_pylist()


def _parsed(cell: str) -> Any:
    try:
        return json.loads(cell)
    except ValueError:
        return cell or None
