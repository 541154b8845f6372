"""The SQL type of each Arrow column, and its cells as a driver takes them."""

import struct
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple

import pyarrow
import pyarrow.compute
from pyarrow import types

from ...common.errors import InputError
from ..formats.tables import as_text
from ..inputs.table import as_list

_PLAIN: list[tuple[Callable[[Any], bool], str, str]] = [
    (types.is_boolean, "boolean", "BOOLEAN"),
    (lambda kind: types.is_uint64(kind) or types.is_decimal(kind), "numeric", "TEXT"),
    (types.is_integer, "bigint", "BIGINT"),
    (types.is_floating, "double precision", "REAL"),
    (lambda kind: "binary" in str(kind) and not types.is_nested(kind), "bytea", "BLOB"),
    (types.is_date, "date", "TEXT"),
    (lambda kind: types.is_timestamp(kind) and kind.tz, "timestamp with time zone", "TEXT"),
    (types.is_timestamp, "timestamp without time zone", "TEXT"),
    (types.is_time, "time without time zone", "TEXT"),
    (types.is_duration, "interval", "TEXT"),
    (types.is_nested, "jsonb", "TEXT"),
]
_JSONB_VERSION = b"\x01"


class SqlColumn(NamedTuple):
    name: str
    postgres: str | None
    """None for a column of nothing but nulls, which any type holds."""
    sqlite: str | None
    dimensions: int = 0
    """Of a vector."""

    @classmethod
    def of(cls, name: str, kind: Any, dimensions: int) -> "SqlColumn":
        kind = kind.value_type if types.is_dictionary(kind) else kind
        if types.is_null(kind):
            return cls(name, None, None)
        if dimensions:
            return cls(name, f"vector({dimensions})", "BLOB", dimensions)
        postgres, sqlite = next((each[1:] for each in _PLAIN if each[0](kind)), ("text", "TEXT"))
        return cls(name, postgres, sqlite)

    def for_sqlite(self, cells: Any, ids: Any) -> list[Any]:
        if self.dimensions:
            return self._vectors(cells, ids, "<f4", b"")
        is_as_text = self.sqlite == "TEXT" and self.postgres != "text"
        return list(map(as_text, as_list(cells))) if is_as_text else as_list(cells)

    def for_postgres(self, cells: Any, ids: Any) -> list[Any]:
        """For a binary COPY, in which vectors and JSON pass as bytes."""
        if self.dimensions:
            return self._vectors(cells, ids, ">f4", struct.pack(">HH", self.dimensions, 0))
        if hasattr(cells.type, "unit") and cells.type.unit == "ns":
            cells = cells.cast(_in_microseconds(cells.type), safe=False)
        values = as_list(cells)
        if self.postgres == "numeric":
            return [None if value is None else Decimal(value) for value in values]
        if self.postgres not in ("text", "jsonb"):
            return values
        texts = values if types.is_string(cells.type) else list(map(as_text, values))
        if "\0" in "".join(filter(None, texts)):
            place = next(n for n, text in enumerate(texts) if text and "\0" in text)
            raise InputError(
                f'The "{self.name}" of the row "{ids[place]}" has a NUL character, which '
                "PostgreSQL cannot hold. Mend that cell."
            )
        if self.postgres == "text":
            return texts
        return [text and _JSONB_VERSION + text.encode() for text in texts]

    def _vectors(self, cells: Any, ids: Any, dtype: str, head: bytes) -> list[bytes | None]:
        lengths = pyarrow.compute.call_function("list_value_length", [cells]).to_pylist()
        for place, length in enumerate(lengths):
            if length not in (None, self.dimensions):
                raise InputError(
                    f'The "{self.name}" of the row "{ids[place]}" has {length} numbers, and others '
                    f"have {self.dimensions}. Arrays of float32 become vectors, which have one "
                    "length. Return a list instead."
                )
        flat = cells.flatten().to_numpy(zero_copy_only=False).astype(dtype)
        rows = iter(flat.reshape(-1, self.dimensions))
        return [length and head + next(rows).tobytes() for length in lengths]


def is_vector(kind: Any) -> bool:
    is_list = types.is_list(kind) or types.is_fixed_size_list(kind) or types.is_large_list(kind)
    return is_list and kind.value_type in (pyarrow.float32(), pyarrow.float16())


def _in_microseconds(kind: Any) -> Any:
    if types.is_timestamp(kind):
        return pyarrow.timestamp("us", kind.tz)
    return pyarrow.time64("us") if types.is_time(kind) else pyarrow.duration("us")
