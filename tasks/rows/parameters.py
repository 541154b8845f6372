"""What a task reads of each row, and the form in which it is given each cell."""

import datetime
import functools
import inspect
import re
import types
import typing
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args, get_origin

import numpy as np
import pydantic

from ...storage import cells
from ...storage.inputs.audio import DEFAULT_RATE, Audio, open_audio
from ...storage.inputs.embedded import Embedded
from ...storage.inputs.images import open_rgb
from ...storage.inputs.table import Media
from ...storage.inputs.tables import cell_text
from .. import InputError

REQUIRED = inspect.Parameter.empty
_PARSED = (int, float, bool, Decimal, datetime.datetime, datetime.date)
KINDS: dict[str, Any] = {"image": "image", "audio": "audio"} | {
    kind.__name__: kind for kind in (*_PARSED, str, bytes, Path, np.ndarray)
}
"""What a cell can be converted to, by name."""
_NUMBER = re.compile(r"\s*[-+]?[\d.]+\s*")
_BY_NAME = {"Image": "image", "Audio": "audio"}


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Any = None
    """A type to convert to, or "image" or "audio". With None, the cell comes as it is."""
    default: Any = REQUIRED
    may_be_null: bool = True
    rate: int = DEFAULT_RATE

    @property
    def media(self) -> Media | None:
        return self.kind if self.kind in ("image", "audio") else None

    @property
    def names_a_file(self) -> bool:
        return self.kind in ("image", "audio", Path)

    @property
    def is_number(self) -> bool:
        return self.kind in (int, float, Decimal)

    def takes_as_they_are(self, stored: Iterable[Any]) -> bool:
        """Whether `argument` would give each of these cells unchanged."""
        kinds = set(map(type, stored))
        return kinds <= {str, int, float, bool} and (self.kind is None or kinds == {self.kind})

    def argument(self, stored: Any, files: Sequence[Any], notes: list[str], **image: Any) -> Any:
        """`image` says how an image is opened. What was noticed in one is added to `notes`."""
        cell = cells.from_json(stored, files) if type(stored) in (dict, list) else stored
        if cell is None or (self.kind in _PARSED and type(cell) is str and not cell):
            if self.default is REQUIRED and not self.may_be_null:
                raise InputError(f'its "{self.name}" is null or empty')
            return None if self.default is REQUIRED else self.default
        if self.media:
            file: Any = Content(cell, self.name) if type(cell) is bytes else cell
            if self.media == "audio":
                return open_audio(file, self.rate)
            opened = open_rgb(file, **image)
            notes += opened.corrections + opened.doubts
            return opened.image
        if self.kind is Path:
            return cell
        cell = _with_contents(cell) if files else cell
        return cell if self.kind is None or type(cell) is self.kind else self._converted(cell)

    def _converted(self, cell: Any) -> Any:
        """A CSV has nothing but text."""
        try:
            if self.kind is np.ndarray:
                return np.asarray(cell)
            if self.kind is bytes:
                content = cell["bytes"] if isinstance(cell, dict) else cell
                return (
                    content.read_bytes() if isinstance(content, Path) else _parser(bytes)(content)
                )
            if issubclass(self.kind, datetime.date) and _NUMBER.fullmatch(digits := str(cell)):
                # Pydantic would take 20200101 for seconds since 1970.
                return self.kind.fromisoformat(digits if len(digits) == len("YYYYMMDD") else "")
            return _parser(self.kind)(cell_text(cell) if self.kind is str else cell)
        except (ValueError, KeyError):
            raise InputError(
                f'its "{self.name}" is {cell!r:.60}, which is no {self.kind.__name__}'
            ) from None


class Content(NamedTuple):
    """Bytes that the step before has made."""

    content: bytes
    column: str

    def read_bytes(self) -> bytes:
        return self.content

    def __str__(self) -> str:
        return f'its "{self.column}"'


@functools.cache
def _parser(kind: type) -> Any:
    return pydantic.TypeAdapter(kind).validate_python


def _with_contents(cell: Any) -> Any:
    if type(cell) is dict:
        return {key: _with_contents(part) for key, part in cell.items()}
    if type(cell) is list:
        return list(map(_with_contents, cell))
    return cell.value() if type(cell) is Embedded else cell


def parameter_of(declared: inspect.Parameter, annotation: Any, *, is_listed: bool) -> Parameter:
    """With `is_listed`, the function takes a list of such cells."""
    if is_listed and get_origin(annotation) in (list, Sequence):
        (annotation,) = get_args(annotation)
    may_be_null, rate = False, DEFAULT_RATE
    while get_origin(annotation) in (Annotated, typing.Union, types.UnionType):
        if get_origin(annotation) is Annotated:
            annotation, *marks = get_args(annotation)
            rate = next((mark for mark in marks if type(mark) is int), rate)
        else:
            kinds = [kind for kind in get_args(annotation) if kind is not types.NoneType]
            may_be_null |= len(kinds) < len(get_args(annotation))
            annotation = kinds[0] if len(kinds) == 1 else None
    kind = _kind_of(annotation)
    return Parameter(declared.name, kind, declared.default, may_be_null or kind is None, rate)


def _kind_of(annotation: Any) -> Any:
    if isinstance(annotation, str):  # It is imported only for type checkers.
        return _BY_NAME.get(annotation.rstrip("]").rpartition("[")[2].rpartition(".")[2])
    module = getattr(annotation, "__module__", None) or getattr(annotation, "__name__", None)
    if module == "PIL.Image":  # People write the module's name for the class's.
        return "image"
    if annotation is Audio:
        return "audio"
    return annotation if annotation in (*_PARSED, str, bytes, Path, np.ndarray) else None
