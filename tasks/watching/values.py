"""The content of any Python object, in a form that is the same in each process."""

import collections
import contextlib
import dataclasses
import enum
import functools
import inspect
import os
import random
import re
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import PurePath
from types import CodeType, MappingProxyType, ModuleType
from typing import Any

import numpy as np
import orjson
import pydantic

from ...common.secrets import hide, is_secret, secret_remover
from ...storage.digests import digest_bytes, digest_value
from .uses import instructions_of

_MANY_ITEMS = 1000
# An object of a library that is larger than this, such as a model, counts as having no value.
_MOST_PARTS, _MOST_BYTES = 50_000, 256 << 20
_WITHOUT_VALUE = (random.Random, np.random.Generator, np.random.RandomState, type(os.environ))
_ONLY_PLAIN = orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_PASSTHROUGH_SUBCLASS


class NoValue(Exception):
    """Such as a lock or a connection."""


class Values:
    def __init__(self, of_code: Callable[[Any], Any], is_own: Callable[[type], bool]) -> None:
        """`of_code` describes functions, classes and modules."""
        self._of_code, self._is_own = of_code, is_own
        self._without_secrets = secret_remover()
        self._open: set[int] = set()
        self._room: list[int] | None = None
        """Within an object of a library, the parts and bytes that it may yet have."""
        self.lacks_value = False
        """Whether something that was described is known only by its type."""
        self.texts: set[str] = set()
        """The short texts and paths that were met."""

    def digest(self, value: Any) -> str:
        return digest_value(self.describe(value))

    def describe(self, value: Any) -> Any:
        if self._room:
            self._spend(1, 0)
        if value is None or type(value) in (bool, int, float, complex):
            return [type(value).__name__, hex(value) if type(value) is int else str(value)]
        if type(value) is str or isinstance(value, PurePath):
            self.texts.update([str(value)] if len(str(value)) < 256 else ())
            return digest_bytes(self._without_secrets(str(value)).encode(errors="surrogatepass"))
        if type(value) in (bytes, bytearray):
            self._spend(0, len(value))
            return ["bytes", digest_bytes(value)]
        if id(value) in self._open:
            return "itself"
        self._open.add(id(value))
        try:
            return self._of_object(value)
        finally:
            self._open.discard(id(value))

    def of_named(self, pairs: Iterable[tuple[Any, Any]]) -> list[Any]:
        described = []
        for name, value in list(pairs):
            if type(name) is str and is_secret(name, value) and not _is_words(value):
                hide(value if isinstance(value, str) else "")
            else:
                described.append([self.describe(name), self.describe(value)])
        return described

    def _of_object(self, value: Any) -> Any:
        kind = type(value)
        if kind in (list, tuple, dict) and len(value) > _MANY_ITEMS:
            with contextlib.suppress(TypeError):
                if b"null" not in (text := orjson.dumps(value, option=_ONLY_PLAIN)):  # Or a NaN.
                    self._spend(0, len(text))
                    return [kind.__name__, digest_bytes(text)]
        if kind in (list, tuple, collections.deque):
            return [kind.__name__, self._folded(map(self.describe, list(value)))]
        if kind in (set, frozenset):
            return ["set", self._folded(sorted(map(self.digest, list(value))))]
        if kind in (dict, MappingProxyType):
            return ["dict", self._folded(self.of_named(value.items()))]
        if (known := self._of_known_kind(value)) is not None:
            return known
        if (
            self._is_own(kind)
            or isinstance(value, pydantic.BaseModel)
            or dataclasses.is_dataclass(kind)
        ):
            return [self._of_code(kind), self._items_of(value), self.of_named(_attributes(value))]
        return self._of_library_object(value)

    def _folded(self, parts: Iterable[Any]) -> str:
        return digest_value(list(parts))

    def _items_of(self, value: Any) -> Any:
        """Of an instance of a class that derives from a built-in one."""
        bases: Sequence[Any] = (dict, list, tuple, set, frozenset, str, bytes, int, float)
        base: Any = next((base for base in bases if isinstance(value, base)), None)
        return base and self.describe(base(value))

    def _of_known_kind(self, value: Any) -> Any:
        library = type(value).__module__.partition(".")[0]
        if isinstance(value, pydantic.SecretStr | pydantic.SecretBytes):
            return "a secret"
        if (origin := typing.get_origin(value)) is not None:
            return [self._of_code(origin), self.describe(typing.get_args(value))]
        if inspect.ismethod(value) or (inspect.isbuiltin(value) and _is_bound(value)):
            return [
                value.__name__,
                self.describe((value.__self__, getattr(value, "__func__", None))),
            ]
        if inspect.isclass(value) or inspect.isroutine(value) or isinstance(value, ModuleType):
            return self._of_code(value)
        if isinstance(value, property | functools.cached_property):
            return [self.describe(getattr(value, name, None)) for name in ("fget", "fset", "func")]
        if isinstance(value, CodeType):
            return digest_value(instructions_of(value))
        if isinstance(value, enum.Enum):
            return [self._of_code(type(value)), value.name]
        if isinstance(value, re.Pattern):
            return ["pattern", self.describe(value.pattern), value.flags]
        if isinstance(value, np.ndarray | np.generic):
            return self._of_array(np.asarray(value))
        if library == "pandas" and hasattr(value, "to_numpy"):
            columns = [column for _, column in value.items()] if value.ndim == 2 else [value]
            labels = [axis.tolist() for axis in getattr(value, "axes", ())]
            return [
                "pandas",
                self.describe(labels),
                [self._of_array(c.to_numpy()) for c in columns],
            ]
        if library in ("pyarrow", "polars") and hasattr(value, "schema"):
            return self.describe(value.to_pylist() if library == "pyarrow" else value.to_dicts())
        if library == "torch" and hasattr(value, "detach"):
            self._spend(0, value.numel() * value.element_size())
            with contextlib.suppress(Exception):  # Such as one without data.
                return [str(value.dtype), self._of_array(value.detach().cpu().double().numpy())]
        return None

    def _of_array(self, array: np.ndarray) -> Any:
        if array.dtype.hasobject:
            return self.describe(array.tolist())
        self._spend(0, array.nbytes)
        return [str(array.dtype), array.shape, digest_bytes(np.ascontiguousarray(array).tobytes())]

    def _of_library_object(self, value: Any) -> Any:
        """It has a value if all its parts have: as it would be pickled, and without addresses."""
        is_outermost = self._room is None
        self._room = self._room or [_MOST_PARTS, _MOST_BYTES]
        try:
            return self._of_parts(value)
        except (NoValue, RecursionError):
            if not is_outermost:
                raise
            self.lacks_value = True
            return ["a", type(value).__qualname__]
        finally:
            self._room = None if is_outermost else self._room

    def _of_parts(self, value: Any) -> Any:
        if isinstance(value, _WITHOUT_VALUE):
            raise NoValue
        if callable(value) and (wrapped := inspect.getattr_static(value, "__wrapped__", None)):
            return [type(value).__qualname__, self.describe(wrapped)]
        try:
            parts = value.__reduce_ex__(4)
            if isinstance(parts, str):
                return parts
            make, arguments, state, items, pairs = [*parts, None, None, None][:5]
            items, pairs = list(items or ()), list(pairs or ())
        except Exception as error:
            raise NoValue from error
        return [self.describe((make, arguments, state, items)), self.of_named(pairs)]

    def _spend(self, parts: int, size: int) -> None:
        if self._room:
            self._room[:] = self._room[0] - parts, self._room[1] - size
            if min(self._room) < 0:
                raise NoValue

    @contextlib.contextmanager
    def apart(self) -> typing.Iterator[None]:
        """For a value that is no part of the one at hand."""
        outer = self._open, self._room, self.lacks_value
        self._open, self._room, self.lacks_value = set(), None, False
        try:
            yield
        finally:
            self._open, self._room, self.lacks_value = outer


def _is_words(value: Any) -> bool:
    """A glossary may have the key "password"."""
    return isinstance(value, str) and value.replace(" ", "").isalpha()


def _is_bound(builtin: Any) -> bool:
    return not (builtin.__self__ is None or isinstance(builtin.__self__, ModuleType | type))


def _attributes(value: Any) -> Iterable[tuple[str, Any]]:
    slots = (getattr(base, "__slots__", ()) for base in type(value).__mro__)
    names = {name for each in slots for name in ([each] if isinstance(each, str) else each)}
    names -= {"__dict__", "__weakref__", "__pydantic_fields_set__"}
    found: Mapping[str, Any] = getattr(value, "__dict__", {})
    return [*found.items(), *((name, getattr(value, name, None)) for name in sorted(names))]
