"""The Arrow type that holds every value of a column unchanged."""

import base64
import collections
import datetime
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import pyarrow

from ...common.errors import InputError
from ..cells import Map
from ..inputs.columns import Blank
from ..inputs.media import kind_by_content

_UNFIT = (pyarrow.ArrowException, OverflowError, TypeError, ValueError)
_EXACT_IN_A_FLOAT = 2**53
_FAMILIES = {"int": "float", "ndarray": "list"}
_BASES = {"Timestamp": "datetime", "Timedelta": "timedelta"}
_NESTED = {np.ndarray, dict, list, Map, type(Path())}
# While types are inferred, a map is a list of structs with these fields. See `stored_type`.
_KEY, _VALUE = "(key)", "(value)"
_UNNAMED_IMAGE = pyarrow.struct({"bytes": pyarrow.binary(), "path": pyarrow.null()})


class ColumnType:
    """Infers the type of an input column. Where no type holds all its values, it is text."""

    def __init__(self, known: Any = None) -> None:
        self._known, self._inferred = known, MadeType("")
        self._is_text = self._has_long_integers = False

    @property
    def type(self) -> Any:
        if self._known is not None:
            return self._known
        return pyarrow.string() if self._is_written_as_text else stored_type(self._inferred.type)

    @property
    def _is_written_as_text(self) -> bool:
        is_plain_text = self._inferred.type in (pyarrow.null(), "string")
        return self._known is None and (self._is_text or is_plain_text)

    def observe(self, cells: Sequence[Any]) -> None:
        if self._known is not None or self._is_text:
            return
        cells = _without_blanks(cells)
        self._has_long_integers |= int in set(map(type, cells)) and any(
            type(cell) is int and abs(cell) > _EXACT_IN_A_FLOAT for cell in cells
        )
        try:
            self._inferred.observe(cells, [""] * len(cells))
        except (TypeClash, UnicodeEncodeError):
            self._is_text = True
            return
        kind = self._inferred.type
        would_round = pyarrow.types.is_floating(kind) and self._has_long_integers
        self._is_text = would_round or "uint64" in str(kind)

    def array(self, cells: Sequence[Any], as_text: Callable[[Any], str | None]) -> Any:
        if self._is_written_as_text:
            return pyarrow.array(map(as_text, cells), self.type)
        return pyarrow.array(for_arrow(_without_blanks(cells)), self.type)


def _without_blanks(cells: Sequence[Any]) -> list[Any]:
    return [None if type(cell) is Blank else cell for cell in cells]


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
        self.feature: dict[str, Any] | None = None
        """What `datasets` is to take it for, if its cells are images, audio or lists of them."""

    def observe(self, cells: list[Any], keys: Sequence[str]) -> None:
        if np.ndarray in set(map(type, cells)):
            self.array_dtype = next(c.dtype.str for c in cells if type(c) is np.ndarray)
        cells = for_arrow(cells, _pair_as_struct)
        self._require_alike(cells, keys, "")
        try:
            self.type = _unified(self.type, _type_of(cells))
        except _UNFIT:
            raise self._clash_within(cells, keys) from None
        # Arrow would cut pandas' times to microseconds. Only those that are finer come as such.
        if any(kind.__module__.startswith("pandas") for k in self._kinds.values() for kind in k):
            self.type = _rebuilt(self.type, _in_nanoseconds)
        self.feature = self.feature or _media_feature(self.type, cells)

    def _require_alike(self, cells: list[Any], keys: Iterable[str], place: str) -> None:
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

    def holding(self, old: Any) -> Any:
        """The type that also holds the input's `old` type, for rows that keep the input's cell."""
        try:
            plain = old.value_type if pyarrow.types.is_dictionary(old) else old
            return _unified(stored_type(self.type), plain)
        except _UNFIT:
            kinds = f"{self.type} where it was replaced, and {old} where the input's cell stays"
            raise TypeClash(self._name, kinds) from None

    def _clash_within(self, cells: list[Any], keys: Sequence[str]) -> TypeClash:
        known = self.type
        for cell, key in zip(cells, keys, strict=True):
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
            name = type(cell).__name__
            found.setdefault(zoned + _BASES.get(name, name), key)
    return list(found.items())


def for_arrow(cells: list[Any], as_pair: Callable[[list[Any]], Any] = tuple) -> list[Any]:
    """Convert cells that Arrow refuses: paths, and arrays of several dimensions."""
    if _NESTED.isdisjoint(map(type, cells)):
        return cells
    return [_unstacked(cell, as_pair) for cell in cells]


def _unstacked(cell: Any, as_pair: Callable[[list[Any]], Any]) -> Any:
    if type(cell) is np.ndarray:
        return [_unstacked(part, as_pair) for part in cell] if cell.ndim > 1 else cell
    if type(cell) is dict:
        return {key: _unstacked(part, as_pair) for key, part in cell.items()}
    if type(cell) is Map:
        return [as_pair(for_arrow(list(pair), as_pair)) for pair in cell]
    if isinstance(cell, list):
        return for_arrow(cell, as_pair)
    return str(cell) if isinstance(cell, PurePath) else cell


def _pair_as_struct(pair: list[Any]) -> dict[str, Any]:
    return {_KEY: pair[0], _VALUE: pair[1]}


def stored_type(inferred: Any) -> Any:
    """The type to write, once no further value can widen it."""

    def stored(kind: Any) -> Any:
        if pyarrow.types.is_struct(kind) and not kind.num_fields:  # Parquet has no such struct.
            return pyarrow.map_(pyarrow.string(), pyarrow.string())
        if kind == _UNNAMED_IMAGE:
            return pyarrow.struct({"bytes": pyarrow.binary(), "path": pyarrow.string()})
        pair = kind.value_type if pyarrow.types.is_list(kind) else kind
        if pair is not kind and getattr(pair, "names", None) == [_KEY, _VALUE]:
            return pyarrow.map_(pair[0].type, pair[1].type)
        return kind

    return _rebuilt(inferred, stored)


def _in_nanoseconds(kind: Any) -> Any:
    if pyarrow.types.is_timestamp(kind):
        return pyarrow.timestamp("ns", kind.tz)
    return pyarrow.duration("ns") if pyarrow.types.is_duration(kind) else kind


def _rebuilt(kind: Any, change: Callable[[Any], Any]) -> Any:
    """Apply a change to each type within a type, innermost first."""
    if pyarrow.types.is_list(kind):
        kind = pyarrow.list_(kind.value_field.with_type(_rebuilt(kind.value_type, change)))
    elif pyarrow.types.is_struct(kind):
        kind = pyarrow.struct([field.with_type(_rebuilt(field.type, change)) for field in kind])
    return change(kind)


def _media_feature(kind: Any, cells: Iterable[Any]) -> dict[str, Any] | None:
    if pyarrow.types.is_list(kind):
        items = (item for cell in cells if cell is not None for item in cell)
        inner = _media_feature(kind.value_type, items)
        return inner and {"feature": inner, "_type": "List"}
    if getattr(kind, "names", None) != _UNNAMED_IMAGE.names:
        return None
    content = next((cell["bytes"] for cell in cells if cell and cell.get("bytes")), None)
    media = kind_by_content(content) if type(content) is bytes else None
    return {"_type": media.title()} if media else None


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
            if field.name == "id" and pyarrow.string() in (known, field.type):
                found["id"] = pyarrow.string()  # Integers, beside the ids of pieces.
                continue
            try:
                found[field.name] = _unified(known, field.type)
            except _UNFIT:
                kinds = f"{known} in one shard, and {field.type} in another"
                raise TypeClash(field.name, kinds) from None
    return found
