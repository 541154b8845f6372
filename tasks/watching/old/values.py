"""The bytecode and the values that went into the digest of an earlier release."""

import argparse
import dataclasses
import dis
import functools
import inspect
import re
from collections.abc import Iterable
from enum import Enum
from pathlib import PurePath
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from ....storage.digests import digest_bytes

_NOT_CODE = re.compile(r"__(?!init__|call__)\w+__|_abc_impl|model_config|queue|batch_size")
_WRAPPED: dict[str, Any] = {
    "__wrapped__": (staticmethod, classmethod, type(functools.cache(print))),
    "fget": property,
    "func": functools.cached_property,
}
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, PurePath, Enum, re.Pattern)


@functools.cache
def _first_found_empty(task: type) -> dict[str, bool]:
    """For each name that a task uses, whether it was an empty container when first seen."""
    return {}


class UsedValues:
    """Describes the defaults, constants and functions that a task uses now, for a digest."""

    def __init__(self, task: type, *, with_code: bool = True) -> None:
        self._task, self._module, self._with_code = task, task.__module__, with_code
        self._was_empty = _first_found_empty(task)
        self._seen: set[int] = set()

    def of_class(self) -> list[Any]:
        task: Any = self._task
        defaults = {name: field.default for name, field in task.model_fields.items()}
        private = task.__private_attributes__
        defaults |= {name: attribute.default for name, attribute in private.items()}
        return [self._of(task), self._of(defaults)]

    def of_function(self, function: Any) -> Any:
        # After @task, the function's name refers to the task class. Do not follow it.
        self._seen.add(id(self._task))
        return self._of(function)

    def of_closure(self, function: Any) -> list[Any]:
        cells = (cell.cell_contents for cell in function.__closure__ or ())
        return self._of_named(zip(function.__code__.co_freevars, cells, strict=True))

    def _of(self, value: Any) -> Any:
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            return [str(value.dtype), value.shape, digest_bytes(value.tobytes())]
        if isinstance(value, set | frozenset):
            return sorted(repr(self._of(item)) for item in value)
        if isinstance(value, tuple):
            return list(map(self._of, value))
        if id(value) in self._seen:
            return None
        if isinstance(value, list | dict):
            self._seen.add(id(value))
            found = list(map(self._of, value.items() if isinstance(value, dict) else value))
            self._seen.remove(id(value))
            return found
        if _is_settings(value):
            self._seen.add(id(value))
            return self._of_named(_fields(value))
        if isinstance(value, functools.partial):
            return [self._of(part) for part in (value.func, value.args, value.keywords)]
        wrapped = next(
            (getattr(value, n) for n in _WRAPPED if isinstance(value, _WRAPPED[n])), None
        )
        return self._of(wrapped) if wrapped else self._of_definition(value)

    def _of_definition(self, value: Any) -> Any:
        if not (inspect.isclass(value) or inspect.isfunction(value)):
            if inspect.isroutine(value) or isinstance(value, np.ufunc | ModuleType):
                return getattr(value, "__name__", None)
            # The state of an object such as a client or a model is not watched.
            return type(value).__name__
        if value.__module__ != self._module:
            return value.__qualname__
        self._seen.add(id(value))
        if inspect.isclass(value):
            members = vars(value).items()
            return self._of_named((n, m) for n, m in members if not _NOT_CODE.fullmatch(n))
        code = value.__code__
        used = [(n, value.__globals__[n]) for n in _names_in(code) if n in value.__globals__]
        used += zip(
            code.co_freevars, (c.cell_contents for c in value.__closure__ or ()), strict=True
        )
        overloads = dict(getattr(value, "registry", {}))  # Set by functools.singledispatch.
        defaults = (value.__defaults__, value.__kwdefaults__, overloads)
        return [self._with_code and bytecode(code), self._of(defaults), self._of_named(used)]

    def _of_named(self, pairs: Iterable[tuple[str, Any]]) -> list[Any]:
        """Describe named values, except containers that were empty when first seen.

        Such a container is a log or a cache that the task fills, so its content is no edit.
        """
        found = []
        for name, value in pairs:
            is_empty = isinstance(value, list | dict | set) and not value
            if not self._was_empty.setdefault(name, is_empty):
                found.append([name, self._of(value)])
        return found


def _is_settings(value: Any) -> bool:
    is_dataclass = dataclasses.is_dataclass(type(value))
    return is_dataclass or isinstance(value, argparse.Namespace | SimpleNamespace)


def _fields(settings: Any) -> list[tuple[str, Any]]:
    names = getattr(settings, "__dataclass_fields__", None) or vars(settings)
    return [(name, getattr(settings, name, None)) for name in names]


def _names_in(code: CodeType) -> list[str]:
    """The globals that code reads, in nested functions too.

    A global that the code also assigns is left out, as the task's own state.
    """
    steps = list(dis.get_instructions(code))
    names = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    names -= {step.argval for step in steps if step.opname == "STORE_GLOBAL"}
    inner = (_names_in(value) for value in code.co_consts if isinstance(value, CodeType))
    return sorted(names.union(*inner))


def bytecode(code: CodeType) -> Any:
    def constant(value: Any) -> Any:
        if isinstance(value, frozenset):
            return sorted(map(repr, value))
        return bytecode(value) if isinstance(value, CodeType) else repr(value)

    return [code.co_code.hex(), code.co_names, [constant(value) for value in code.co_consts]]
