"""The metadata.csv or .jsonl of an ImageFolder or AudioFolder, which has columns for its files."""

import collections
import contextlib
import functools
import itertools
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...common.errors import InputError
from ..paths import is_clutter
from .columns import Column, distinct_names
from .tables import TableFile

_NAMES = ("metadata.csv", "metadata.jsonl")
_FILE_NAME = Column("file_name")
# Splits lie in a few folders near the top. Looking further would list every file before the scan.
_DEEPEST, _MOST_ENTRIES = 2, 32


class FolderMetadata:
    def __init__(self, folder: Path, taken: list[str], encoding: str | None) -> None:
        """A column whose name is `taken` gets a number, as in id.1."""
        self._folder, self._taken = folder, taken
        tables = (TableFile(file, encoding) for file in _candidates(folder, _DEEPEST))
        self._tables = list(filter(_names_files, tables))
        self.files = [table.path for table in self._tables]

    @functools.cached_property
    def rows(self) -> dict[str, list[dict[str, Any]]]:
        """By the path of their file below the folder."""
        found = collections.defaultdict(list)
        for table in self._tables:
            above = table.path.parts[len(self._folder.parts) : -1]
            for row in table.rows([_FILE_NAME]):
                if row.problem:
                    raise InputError(f"{table.path}, line {row.line}: {row.problem}.")
                names = distinct_names([*self._taken, *row.header])[len(self._taken) :]
                name = posixpath.join(*above, str(row.values[0]).replace("\\", "/"))
                found[posixpath.normpath(name)].append(dict(zip(names, row.cells, strict=True)))
        return dict(found)

    @functools.cached_property
    def header(self) -> list[str]:
        rows = itertools.chain.from_iterable(self.rows.values())
        return list(dict.fromkeys(itertools.chain.from_iterable(rows)))


def _candidates(folder: Path, depth: int) -> Iterator[Path]:
    if found := [folder / name for name in _NAMES if (folder / name).is_file()]:
        yield from found
    elif depth and folder.is_dir():
        entries = list(itertools.islice(folder.iterdir(), _MOST_ENTRIES + 1))
        for entry in sorted(entries) if len(entries) <= _MOST_ENTRIES else ():
            if not (is_clutter(entry.name) or entry.suffix):
                yield from _candidates(entry, depth - 1)


def _names_files(table: TableFile) -> bool:
    """Other datasets have a metadata.csv of their own kind."""
    with contextlib.suppress(InputError):
        return bool(table.header([_FILE_NAME]))
    return False
