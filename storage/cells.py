"""A table's cells as JSON, from which they come back with their types.

What JSON lacks is written as {"$": [kind, ...]}.
"""

import base64
import dataclasses
import datetime
import enum
import importlib
import io
import math
import os
import re
import uuid
import zoneinfo
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import orjson
import pydantic

_TAG = "$"
_N, _U, _DOLLAR = b"nu$"
_AS_THEY_ARE = {str, bool, type(None)}
_NULLS = ("NAType", "NaTType", "MaskedConstant")  # Null types of pandas and NumPy.
_NANOSECONDS = re.compile(r"\.\d{9}")
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_INT64 = range(-(1 << 63), 1 << 63)
_ONLY_PLAIN = (
    orjson.OPT_PASSTHROUGH_DATETIME
    | orjson.OPT_PASSTHROUGH_DATACLASS
    | orjson.OPT_PASSTHROUGH_SUBCLASS
    | orjson.OPT_APPEND_NEWLINE  # See `compact_json`.
)


class Map(list[tuple[Any, Any]]):
    """The pairs of an Arrow map. Its type lets a function return it as a map again."""


def dumps(value: Any) -> bytes:
    """Raises TypeError for what no table can hold."""
    try:
        text = orjson.dumps(value, None, _ONLY_PLAIN)[:-1]
        # The fast path is wrong if orjson has written NaN as null, or a key looks like a tag.
        # Looking for one byte first is far faster. For more than one, `in` is slower than `find`.
        has_null = _U in text and _N in text and text.find(b"null") >= 0
        if not (has_null or (_DOLLAR in text and text.find(b'"$"') >= 0)):
            return text
    except TypeError:
        pass
    return compact_json([to_json(value)])[0]


def compact_json(values: Iterable[Any]) -> list[bytes]:
    """orjson leaves kilobytes of room in each result. Cutting off a line break copies the text."""
    dumps, newline = orjson.dumps, orjson.OPT_APPEND_NEWLINE
    return [dumps(value, None, newline)[:-1] for value in values]


def loads(text: bytes) -> Any:
    value = orjson.loads(text)
    return from_json(value) if b'"$"' in text else value


def has_array(text: bytes) -> bool:
    return b'{"$":["array"' in text


def to_json(value: Any, files: list[Any] | None = None) -> Any:
    """A value as JSON data.

    With `files`, each file in the value is appended there and replaced by its index. Without it, a
    file becomes its path.
    """
    kind = type(value)
    if kind in _AS_THEY_ARE:
        return value
    if kind is int:
        return value if value in _INT64 else _tagged("int", str(value))
    if kind is float:
        return value if math.isfinite(value) else _tagged("float", repr(value))
    if kind is Map:
        return _tagged("map", to_json(list(value), files))
    if isinstance(value, list | tuple):
        return [to_json(item, files) for item in value]
    if isinstance(value, Mapping):
        items = {_key(key): to_json(item, files) for key, item in value.items()}
        return _tagged("dict", list(items.items())) if _TAG in items else items
    if files is not None and hasattr(value, "read_bytes"):
        files.append(value)
        return _tagged("file", len(files) - 1)
    return _rare_to_json(value)


def _key(key: Any) -> str:
    if not isinstance(key, str):
        raise TypeError(f"the key {key!r} is not text")
    return str(key)


def fields_of(value: Any) -> dict[str, Any] | None:
    """The fields of a Pydantic model or a dataclass. None for anything else."""
    if isinstance(value, pydantic.BaseModel):
        return value.model_dump()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _rare_to_json(value: Any) -> Any:
    if type(value).__name__ in _NULLS:
        return None
    match value:
        case enum.Enum():
            return to_json(value.value)
        case np.datetime64() if _has_nanoseconds(value):
            return _tagged("datetime", np.datetime_as_string(value, "ns"), None)
        case np.timedelta64() if _has_nanoseconds(value):
            return _tagged("nanoseconds", int(value.astype("m8[ns]").astype(int)))
        case np.datetime64() | np.timedelta64():
            return to_json(value.astype(f"{value.dtype.kind}8[us]").item())
        case np.generic():
            return to_json(value.item())
        case np.ma.MaskedArray():
            return to_json(value.tolist())
        case np.ndarray() if value.dtype.kind in "Mm":  # `tolist` may give integers.
            return to_json(list(value) if value.ndim else value[()])
        case np.ndarray() if value.ndim == 0 or value.dtype.kind not in "biuf":
            return to_json(value.tolist())
        case np.ndarray():
            native = value.astype(value.dtype.newbyteorder("<"), copy=False)
            return _tagged("array", native.dtype.str, value.shape, _base64(native.tobytes()))
        case bytes() | bytearray() | memoryview():
            return _tagged("bytes", _base64(value))
        case datetime.datetime():
            return _tagged("datetime", value.isoformat(), _name_of(value.tzinfo))
        case datetime.date():
            return _tagged("date", value.isoformat())
        case datetime.time():
            return _tagged("time", value.isoformat())
        case datetime.timedelta() if getattr(value, "nanoseconds", 0):  # pandas' has them.
            return to_json(np.timedelta64(value.to_numpy()))  # pyright: ignore
        case datetime.timedelta():
            return _tagged("timedelta", value.days, value.seconds, value.microseconds)
        case Decimal():
            return _tagged("decimal", str(value))
        case str() | uuid.UUID() | os.PathLike():
            return str(value)
    if hasattr(value, "detach"):  # A tensor. NumPy has no bfloat16.
        tensor = value.detach().cpu()
        return to_json((tensor.float() if "bfloat" in str(tensor.dtype) else tensor).numpy())
    if hasattr(value, "getbands"):  # An image, which is stored as `datasets` stores it.
        value.save(content := io.BytesIO(), "PNG" if value.mode in _PNG_MODES else "TIFF")
        return to_json({"bytes": content.getvalue(), "path": None})
    if (fields := fields_of(value)) is not None:
        return to_json(fields)
    raise TypeError(f"a table cannot hold a {type(value).__name__}")


def _has_nanoseconds(moment: Any) -> bool:
    return not np.isnat(moment) and moment != moment.astype(f"{moment.dtype.kind}8[us]")


def _tagged(*parts: Any) -> dict[str, Any]:
    return {_TAG: list(parts)}


def _base64(content: Any) -> str:
    return base64.b64encode(content).decode()


def _name_of(zone: datetime.tzinfo | None) -> str | None:
    if zone is datetime.UTC:
        return "UTC"
    return getattr(zone, "key", None) or getattr(zone, "zone", None)  # zoneinfo's, or pytz's.


def _datetime(text: str, zone: str | None) -> datetime.datetime:
    is_finer = _NANOSECONDS.search(text)
    moment = _pandas().Timestamp(text) if is_finer else datetime.datetime.fromisoformat(text)
    return moment.astimezone(zoneinfo.ZoneInfo(zone)) if zone else moment


def _pandas() -> Any:
    """Python's own times end at microseconds, so Arrow too needs it for finer ones."""
    return importlib.import_module("pandas")


def _array(dtype: str, shape: list[int], content: str) -> np.ndarray:
    return np.frombuffer(bytearray(base64.b64decode(content)), dtype).reshape(shape)


_READERS: dict[str, Callable[..., Any]] = {
    "int": int,
    "float": float,
    "array": _array,
    "bytes": base64.b64decode,
    "datetime": _datetime,
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "timedelta": datetime.timedelta,
    "nanoseconds": lambda count: _pandas().Timedelta(count),
    "decimal": Decimal,
}


def from_json(value: Any, files: Sequence[Any] = ()) -> Any:
    if type(value) is list:
        return [from_json(item, files) for item in value]
    if type(value) is not dict:
        return value
    if _TAG not in value:
        return {key: from_json(item, files) for key, item in value.items()}
    kind, *parts = value[_TAG]
    if kind == "dict":
        return {key: from_json(item, files) for key, item in parts[0]}
    if kind == "map":
        return Map(map(tuple, from_json(parts[0], files)))
    return files[parts[0]] if kind == "file" else _READERS[kind](*parts)


def files_in(value: Any) -> Iterator[int]:
    """The indexes of the files in what `to_json` has made."""
    if type(value) is dict and value.get(_TAG, ())[:1] == ["file"]:
        yield value[_TAG][1]
    elif type(value) in (dict, list):
        for item in value.values() if type(value) is dict else value:
            yield from files_in(item)


def for_digest(text: bytes) -> bytes:
    """A map counts as the list of its pairs, as in the digests that ledgers already hold."""
    return orjson.dumps(_untagged(orjson.loads(text))) if text.find(b'{"$":["map",') >= 0 else text


def _untagged(value: Any) -> Any:
    if type(value) is list:
        return list(map(_untagged, value))
    if type(value) is not dict:
        return value
    if _TAG in value and value[_TAG][:1] == ["map"]:
        return _untagged(value[_TAG][1])
    return {key: _untagged(item) for key, item in value.items()}
