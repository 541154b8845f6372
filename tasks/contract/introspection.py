"""What the engine asks about any task. A task defines none of this."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self, get_args

from pydantic import BaseModel, Secret, SecretBytes, SecretStr

from ...common.secrets import MASK, hide, is_secret, masked
from .options import ModelFiles

_HIDDEN = (Secret, SecretStr, SecretBytes)


class Introspection(BaseModel):
    @classmethod
    def summary(cls) -> str:
        return inspect.cleandoc(cls.__doc__ or "").partition("\n")[0]

    @classmethod
    def decodes(cls) -> bool:
        return _overrides(cls, "decode_record") or _overrides(cls, "decode_records")

    @classmethod
    def encodes(cls) -> bool:
        return _overrides(cls, "encode_result")

    @classmethod
    def ungathers(cls) -> bool:
        return _overrides(cls, "ungather")

    @classmethod
    def path_options(cls) -> list[str]:
        return [
            name for name, field in cls.model_fields.items() if _holds(field.annotation, [Path])
        ]

    @classmethod
    def options_marked(cls, mark: type) -> list[str]:
        return [name for name, field in cls.model_fields.items() if mark in field.metadata]

    @classmethod
    def model_options(cls, values: Mapping[str, Any]) -> dict[str, ModelFiles]:
        """The options that name a model: the marked ones, and a plain `model: str`."""
        found = {}
        for name, field in cls.model_fields.items():
            marks = [mark for mark in field.metadata if isinstance(mark, ModelFiles)]
            if marks or (name == "model" and field.annotation is str and not field.metadata):
                found[name] = marks[0] if marks else ModelFiles()
        return {name: mark for name, mark in found.items() if not values.get(mark.unless or "")}

    def paths(self) -> list[Path]:
        values = [getattr(self, name) for name in self.path_options()]
        return [path for value in values for path in as_list(value)]

    def options(self) -> dict[str, Any]:
        """The options as JSON, with their secrets masked."""
        paths = self.path_options()
        options = self.model_dump(mode="json", exclude=set(paths))
        for name, value in options.items():
            if isinstance(hidden := getattr(self, name, None), _HIDDEN):
                hide(_text_of(hidden))
                options[name] = MASK
            else:
                options[name] = masked(name, value)
        return options | {name: map_paths(str, getattr(self, name)) for name in paths}

    def is_secret(self, option: str) -> bool:
        """Whether all of it is. A URL with a password is not."""
        value, field = getattr(self, option, None), type(self).model_fields.get(option)
        return is_secret(option, value) or (field is not None and _holds(field.annotation, _HIDDEN))

    def secrets(self) -> dict[str, Any]:
        """The true values of the options that `options` has masked."""
        shown, paths = self.options(), set(self.path_options())
        dumped = self.model_dump(mode="json", exclude=paths)
        true = {name: _revealed(getattr(self, name, None), each) for name, each in dumped.items()}
        return {name: value for name, value in true.items() if value != shown[name]}

    def with_options(self, options: Mapping[str, Any]) -> Self:
        """The task as another job had it, to read that job's files. Paths and models stay ours."""
        kind, own = type(self), self.options()
        fixed = {*kind.path_options(), *kind.model_options(own)}
        other = {n: v for n, v in options.items() if n not in fixed and own.get(n, v) != v}
        if not other:
            return self
        return kind.model_validate({name: getattr(self, name) for name in own} | other)

    def with_values(self, changes: Mapping[str, Any]) -> Self:
        """A copy, without what this one has worked out from its options. Nothing is validated."""
        copy = self.model_copy(update=changes)
        for name in list(vars(copy)):
            if isinstance(getattr(type(self), name, None), functools.cached_property):
                del vars(copy)[name]
        return copy

    def with_models(self, folders: Mapping[str, Path]) -> Self:
        return self.model_copy(update={name: str(path) for name, path in folders.items()})


def _overrides(kind: type[Introspection], method: str) -> bool:
    """Whether a task replaces a hook's default, which is the last definition in the MRO."""
    definitions = [vars(base)[method] for base in kind.__mro__ if method in vars(base)]
    return definitions[0] is not definitions[-1]


def map_paths(function: Any, value: Any) -> Any:
    """Apply a function to a path option, which may hold one path, several or none."""
    if isinstance(value, list | tuple):
        return [function(item) for item in value]
    return None if value is None else function(value)


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _holds(annotation: Any, kinds: Sequence[type]) -> bool:
    return annotation in kinds or any(_holds(each, kinds) for each in get_args(annotation))


def _text_of(hidden: Any) -> str:
    value = hidden.get_secret_value()
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _revealed(value: Any, dumped: Any) -> Any:
    """As Pydantic has dumped a value, but with the text of each SecretStr in it."""
    if isinstance(value, _HIDDEN):
        hide(text := _text_of(value))
        return text
    if isinstance(value, list | tuple) and isinstance(dumped, list):
        return list(map(_revealed, value, dumped))
    if isinstance(value, BaseModel | dict) and isinstance(dumped, dict):
        parts = dict(value)
        return {name: _revealed(parts.get(name), each) for name, each in dumped.items()}
    return dumped


def is_built_in(definition: Any) -> bool:
    return definition.__module__.startswith("batchmill.tasks.")
