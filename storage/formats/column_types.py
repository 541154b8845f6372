"""The Arrow type that holds every value of a column unchanged."""

import base64
import collections
import datetime
import io
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from ...common.errors import InputError

_UNFIT = (pyarrow.ArrowException, OverflowError, TypeError, ValueError)
_EXACT_IN_A_FLOAT = 2**53
_FAMILIES = {"int": "float", "ndarray": "list"}
_NESTED = {np.ndarray, dict, list, type(Path())}


class ColumnType:
    """Infers the type of an input column. Where no type holds all its values, it is text."""

    def __init__(self, known: Any = None) -> None:
        self._is_known, self._is_text = known is not None, False
        self._type = pyarrow.null() if known is None else known
        self._has_long_integers = False

    @property
    def type(self) -> Any:
        return pyarrow.string() if self._is_written_as_text else self._type

    @property
    def _is_written_as_text(self) -> bool:
        return self._is_text or (not self._is_known and self._type in (pyarrow.null(), "string"))

    def observe(self, cells: Sequence[Any]) -> None:
        if self._is_known or self._is_text:
            return
        kinds = set(map(type, cells := _without_blanks(cells)))
        self._has_long_integers |= int in kinds and any(
            type(cell) is int and abs(cell) > _EXACT_IN_A_FLOAT for cell in cells
        )
        try:
            found = [
                pyarrow.schema([("", kind)]) for kind in (self._type, pyarrow.array(cells).type)
            ]
            schema = pyarrow.unify_schemas(found, promote_options="permissive")
            # Raises for a type that Parquet lacks, such as an empty struct.
            pyarrow.parquet.ParquetWriter(io.BytesIO(), schema).close()
        except _UNFIT:
            self._is_text = True
            return
        self._type = schema.field(0).type
        # Among floats, Arrow would take true for 1.0, and round a long integer.
        is_float = pyarrow.types.is_floating(self._type)
        self._is_text = is_float and (bool in kinds or self._has_long_integers)

    def array(self, cells: Sequence[Any], as_text: Callable[[Any], str | None]) -> Any:
        if self._is_written_as_text:
            return pyarrow.array(map(as_text, cells), self.type)
        return pyarrow.array(cells if self._is_known else _without_blanks(cells), self._type)


def _without_blanks(cells: Sequence[Any]) -> list[Any]:
    """Turn empty text into None, since a spreadsheet's empty cell is read as empty text."""
    return [None if isinstance(cell, str) and not cell else cell for cell in cells]


class TypeClash(InputError):
    def __init__(self, column: str, kinds: str) -> None:
        super().__init__(
            f'the column "{column}" changes its type: {kinds}. The results are kept. To save the '
            f"column as text, give the command again with --as-text {column}"
        )


class MadeType:
    """Infers the type of a column that a task makes. It may change only from integer to float."""

    def __init__(self, name: str) -> None:
        self._name, self.type = name, pyarrow.null()
        self._first: dict[str, tuple[str, str]] = {}
        """For the cell and each nested field: the first type seen, and the key of its row."""
        self._kinds: dict[str, set[type]] = collections.defaultdict(set)
        self.array_dtype: str | None = None
        """Set if its cells are NumPy arrays."""

    def observe(self, cells: list[Any], keys: Sequence[str]) -> None:
        if np.ndarray in self._require_alike(cells, keys, ""):
            self.array_dtype = next(c.dtype.str for c in cells if type(c) is np.ndarray)
        try:
            self.type = _unified(self.type, _type_of(for_arrow(cells)))
        except _UNFIT:
            raise self._clash_within(cells, keys) from None

    def _require_alike(self, cells: list[Any], keys: Iterable[str], place: str) -> set[type]:
        """Raise TypeClash for mixed types that Arrow would silently convert.

        Arrow would turn text into bytes, true into 1.0, a datetime into its date, and a naive time
        into UTC.
        """
        kinds = set(map(type, cells))
        if kinds & {list, dict}:
            keys = list(keys)
        is_known = kinds <= self._kinds[place] and datetime.datetime not in kinds
        self._kinds[place] |= kinds
        for kind, key in () if is_known else _examples(cells, keys, kinds):
            first = self._first.setdefault(place, (kind, key))
            if _FAMILIES.get(kind, kind) != _FAMILIES.get(first[0], first[0]):
                both = '{} for "{}", and {} for "{}"'.format(*first, kind, key)
                raise TypeClash(self._name, f"{self._name}{place} is {both}" if place else both)
        if list in kinds:
            lists = [cell if type(cell) is list else () for cell in cells]
            owners = itertools.chain.from_iterable(map(itertools.repeat, keys, map(len, lists)))
            self._require_alike(list(itertools.chain.from_iterable(lists)), owners, f"{place}[]")
        if dict in kinds:
            by_field: dict[str, tuple[list[Any], list[str]]] = {}
            for cell, key in zip(cells, keys, strict=True):
                for field, part in (cell or {}).items():
                    parts, part_keys = by_field.setdefault(field, ([], []))
                    parts.append(part)
                    part_keys.append(key)
            for field, (parts, part_keys) in by_field.items():
                self._require_alike(parts, part_keys, f"{place}.{field}")
        return kinds

    def holding(self, old: Any) -> Any:
        """The type that also holds the input's `old` type, for rows that keep the input's cell."""
        try:
            return _unified(self.type, old.value_type if pyarrow.types.is_dictionary(old) else old)
        except _UNFIT:
            kinds = f"{self.type} where it was replaced, and {old} where the input's cell stays"
            raise TypeClash(self._name, kinds) from None

    def _clash_within(self, cells: list[Any], keys: Sequence[str]) -> TypeClash:
        known = self.type
        for cell, key in zip(for_arrow(cells), keys, strict=True):
            try:
                known = _unified(known, _type_of([cell]))
            except _UNFIT as error:
                fit = "Parquet" if known == pyarrow.null() else known
                return TypeClash(self._name, f'for "{key}" it does not fit {fit} ({error})')
        return TypeClash(self._name, f'the values from "{keys[0]}" on do not all fit {known}')


def _examples(cells: list[Any], keys: Iterable[str], kinds: set[type]) -> list[tuple[str, str]]:
    """Each type among the cells, with the key of the first row that has it."""
    if len(kinds) == 1 and datetime.datetime not in kinds:
        cells = cells[:1]
    found: dict[str, str] = {}
    for cell, key in zip(cells, keys, strict=False):
        if cell is not None:
            zoned = "zoned " if getattr(cell, "tzinfo", None) else ""
            found.setdefault(zoned + type(cell).__name__, key)
    return list(found.items())


def for_arrow(cells: list[Any]) -> list[Any]:
    """Convert cells that Arrow refuses: paths, empty dicts, and arrays of several dimensions."""
    return list(map(_unstacked, cells)) if _NESTED & set(map(type, cells)) else cells


def _unstacked(cell: Any) -> Any:
    if type(cell) is np.ndarray:
        return list(map(_unstacked, cell)) if cell.ndim > 1 else cell
    if type(cell) is dict:
        return {key: _unstacked(part) for key, part in cell.items()} or None
    if isinstance(cell, list):
        return for_arrow(cell)
    return str(cell) if isinstance(cell, PurePath) else cell


def _type_of(cells: list[Any]) -> Any:
    try:
        return pyarrow.array(cells).type
    except OverflowError:  # Integers beyond int64, such as 64-bit hashes.
        return pyarrow.array(cells, _unsigned(pyarrow.infer_type(cells))).type


def _unsigned(kind: Any) -> Any:
    if pyarrow.types.is_list(kind):
        return pyarrow.list_(_unsigned(kind.value_type))
    return pyarrow.uint64() if kind == pyarrow.int64() else kind


def _unified(*kinds: Any) -> Any:
    schemas = [pyarrow.schema([("", kind)]) for kind in kinds]
    unified = pyarrow.unify_schemas(schemas, promote_options="permissive").field(0).type
    if str(unified).count("string") < max(str(kind).count("string") for kind in kinds):
        raise TypeError("text among bytes")
    # Arrow would make uint64 signed. A negative value in such a column is refused on writing.
    return _unsigned(unified) if any("uint64" in str(kind) for kind in kinds) else unified


def pack_types(types: Mapping[str, Any]) -> str:
    return base64.b64encode(pyarrow.schema(sorted(types.items())).serialize()).decode()


def common_types(packed: Iterable[str]) -> dict[str, Any]:
    """For each column, a type that holds its values in all these shards."""
    found: dict[str, Any] = {}
    for each in sorted(packed):
        for field in pyarrow.ipc.read_schema(pyarrow.py_buffer(base64.b64decode(each))):
            known = found.get(field.name, field.type)
            try:
                found[field.name] = _unified(known, field.type)
            except _UNFIT:
                kinds = f"{known} in one shard, and {field.type} in another"
                raise TypeClash(field.name, kinds) from None
    return found
