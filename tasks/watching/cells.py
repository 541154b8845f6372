"""Telling whether a file belongs to a row: it does if one of the row's cells names it."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any

from ...storage.digests import digest_bytes
from ..contract.task import Task

_WORD = re.compile(r"[^\W_]+")
_LONGEST_NAME = 1000


def names_in(task: Task, key: object, data: Any, files: Iterable[Any]) -> Iterator[str]:
    """All in a record by which a task could find a file. `data` is as JSON gives it back."""
    if not task.parts_ignore_keys:
        yield from _with_stem(str(key))
    for file in files:
        yield from _with_stem(os.path.basename(file.name))
    for cell in _cells_in(data):
        yield from _with_stem(os.path.normpath(cell))


def _with_stem(name: str) -> tuple[str, str]:
    """So that a.jpg names a.txt too."""
    name = re.sub(r"^(\.\./|~/)+", "", name)
    return name, os.path.splitext(name)[0]


def _cells_in(data: Any) -> Iterator[str]:
    if isinstance(data, dict | list):
        for part in data.values() if isinstance(data, dict) else data:
            yield from _cells_in(part)
    elif type(data) is int or (type(data) is str and 0 < len(data) < _LONGEST_NAME):
        yield str(data)


def names_for(path: str) -> list[str]:
    """The stretches of whole words that end in the file's name or its folder's, longest first."""
    words, parts = list(_WORD.finditer(path)), PurePath(path).parts
    near = len(path) - len("/".join(parts[-2:]))
    starts = {
        0,
        *(word.start() for word in words),
        *(slash.end() for slash in re.finditer("/", path)),
    }
    ends = {len(path), len(os.path.splitext(path)[0]), *(word.end() for word in words)}
    found = {path[start:end] for end in ends if end > near for start in starts if start < end}
    found |= {name.lstrip("0") for name in found if name.isdecimal()} - {""}
    found |= {"0" for name in found if not name.strip("0")}
    return sorted(found, key=lambda name: (-len(name), name))


def owner_named(name: str) -> str:
    """What the ledger keeps in place of the cell."""
    return digest_bytes(name.encode(errors="surrogatepass"))
