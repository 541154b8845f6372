"""The columns of a job's shards beside its arrays: the type of the ids, and those that are kept."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ...storage.inputs.arrow_rows import type_of
from ...storage.inputs.columns import fold
from ...storage.inputs.embedded import Embedded
from ...storage.inputs.table import Table
from .. import Column, InputError, Row
from . import cells

_SAMPLED_ROWS = 1000


class ShardColumns:
    """One for all sources of a job. Types come from a Parquet input, or from the first rows."""

    def __init__(
        self,
        fixed: Mapping[str, str],
        kept: Sequence[str],
        *,
        string_ids: bool,
    ) -> None:
        self._fixed = fixed
        self.kept = [Column(name, "--keep-columns") for name in kept]
        self._is_typed = fixed["format"] == "parquet"
        self._string_ids = string_ids or fixed["format"] == "safetensors"
        self._tables: dict[str, tuple[Table, list[Column]]] = {}
        self._id_range: range | None = None
        self._types: list[Any] = []

    def add_table(self, table: Table, text: Column, id_: Column) -> None:
        if table.format == "files" and text.by_reference and not self.kept:
            self.add_files(table.path)
        else:
            self._tables[table.name] = table, [text, id_]

    def add_files(self, path: Path) -> None:
        if self.kept:
            raise InputError(f"{path} is no table, so it has no columns for --keep-columns.")
        self._string_ids = True

    def schema(self, folder: Mapping[str, Any] | None) -> dict[str, Any]:
        """What a folder has is taken over where the input allows it."""
        id_type = "string" if folder is not None else None
        id_type = (folder or {}).get("id type", id_type)
        if id_type != "string":
            found = "string" if self._string_ids else self._type_of_ids()
            id_type = found if found == "string" else id_type or found
        limits = None if id_type == "string" else np.iinfo(id_type)
        self._id_range = limits and range(limits.min, limits.max + 1)
        schema = {**self._fixed, "id type": id_type}
        if self.kept and not self._is_typed:
            schema["--keep-columns"] = [column.name for column in self.kept]
        elif self.kept:
            fields = self._kept_fields(
                {field.name: field for field in cells.fields_of(folder or {})}
            )
            self._types = [field.type for field in fields]
            schema["--keep-columns"] = [f"{field.name}: {field.type}" for field in fields]
            is_same = folder and folder.get("--keep-columns") == schema["--keep-columns"]
            schema[cells.TYPES] = (
                folder[cells.TYPES] if folder and is_same else cells.pack_fields(fields)
            )
        return schema

    def _first_rows(self, table: Table, columns: list[Column]) -> list[Row]:
        return list(itertools.islice(table.rows(self.wanted(table, columns)), _SAMPLED_ROWS))

    def _type_of_ids(self) -> str:
        found = set()
        for table, columns in self._tables.values():
            if table.arrow_schema() is not None:
                field = _field(table, columns[1])
                found.add(str(field.type) if field and "int" in str(field.type)[:4] else "string")
            elif table.format in ("json", "xlsx"):
                ids = [row.values[1] for row in self._first_rows(table, columns)]
                kinds = {
                    type(id_) for id_ in ids if id_ not in (None, "") or not columns[1].required
                }
                fits = kinds == {int} and all(abs(id_) < 1 << 63 for id_ in ids if id_)
                found.add("int64" if fits else "string")
            else:
                found.add("string")
        return found.pop() if len(found) == 1 else "string" if "string" in found else "int64"

    def _kept_fields(self, of_folder: Mapping[str, Any]) -> list[Any]:
        import pyarrow

        from ...storage.formats.column_types import ColumnType

        fields = []
        for number, column in enumerate(self.kept):
            declared = (_field(table, column) for table, _ in self._tables.values())
            if field := next(filter(None, declared), None) or of_folder.get(column.name):
                if (held := of_folder.get(column.name, field)).type != field.type:
                    raise InputError(
                        f'The column "{column.name}" is {field.type} in the input, and {held.type} '
                        "in the shards. Convert it, or choose another output."
                    )
                fields.append(pyarrow.field(column.name, field.type))
                continue
            values = [
                self._raw_cells(row)[number]
                for table, columns in self._tables.values()
                for row in self._first_rows(table, columns)
            ]
            is_number = any(column.name in t.whole_numbers() for t, _ in self._tables.values())
            is_unknown = all(value is None for value in values)
            (found := ColumnType()).observe([0] if is_number and is_unknown else values)
            # Empty dicts among the first rows say nothing of the others' fields.
            kind = pyarrow.string() if "map<" in str(found.type) else found.type
            fields.append(pyarrow.field(column.name, kind))
        return fields

    def wanted(self, table: Table, columns: list[Column]) -> list[Column]:
        """What to read of a table. Plain lines and FASTA give their few cells unasked."""
        return columns + self.kept if self.kept and table.has_columns(columns[:1]) else columns

    def wanted_for_records(self, table: Table, columns: list[Column]) -> list[Column]:
        """The same, with kept images and audio by reference."""
        wanted = self.wanted(table, columns)
        if len(wanted) == len(columns):
            return wanted
        media = {fold(name) for kind in ("image", "audio") for name in table.media_columns(kind)}
        is_tar = table.format == "tar"
        return columns + [
            replace(column, by_reference=is_tar or fold(column.name.partition(".")[0]) in media)
            for column in self.kept
        ]

    def _raw_cells(self, row: Row) -> Sequence[Any]:
        if len(row.values) > 2:
            return row.values[2:]
        by_name = dict(zip(row.header, row.cells, strict=True))
        if missing := [column.name for column in self.kept if column.name not in by_name]:
            raise InputError(
                f'The input has no column "{missing[0]}" (it has: {", ".join(by_name)}). '
                "Check --keep-columns."
            )
        return [by_name[column.name] for column in self.kept]

    def cells_of(self, row: Row, files: list[Any]) -> tuple[list[Any], str | None]:
        """A row's kept cells as JSON, and what is wrong with them. Their files join `files`."""
        found, kinds = [], self._types if self._is_typed else [None] * len(self.kept)
        for column, kind, value in zip(self.kept, kinds, self._raw_cells(row), strict=True):
            if type(value) in (Embedded, dict) and (reference := cells.refer(value, kind, files)):
                found.append(reference)
                continue
            if kind is None:
                found.append(cells.as_json(value))
                continue
            try:
                found.append(cells.encode(value, kind))
            except (ValueError, TypeError, OverflowError):
                return [], (
                    f'its "{column.name}" is not of the type {kind}, which that column has in the '
                    "shards. Mend it, or save the input as Parquet, which declares its types"
                )
        return found, None

    def id_problem(self, key: str | int) -> str | None:
        if self._id_range is None:
            return (
                "safetensors reserves this id"
                if key == "__metadata__" and self._string_ids
                else None
            )
        is_number = isinstance(key, str) and key.removeprefix("-").isdecimal()
        if is_number and str(int(key)) == key and int(key) in self._id_range:
            return None
        return "its id is no integer, as those in the shards are. Pass --string-ids and --overwrite"


def _field(table: Table, column: Column) -> Any:
    import pyarrow

    kind = type_of(column, list(table.arrow_schema() or ()), table.path)
    return None if kind is None else pyarrow.field(column.name, kind)
