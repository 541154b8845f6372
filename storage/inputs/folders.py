"""A folder of images, recordings, texts or other files as a table, with a row for each."""

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from ...common.errors import InputError
from ..paths import is_clutter, walk
from . import Skipped
from .columns import ABSENT, Column, Row, cell_in, find_nested, missing_column
from .folder_metadata import FolderMetadata
from .images import image_files
from .media import kind_by_name
from .table import Frame, Media, Table
from .tables import suffix_of
from .text import read_text

FileKind = Media | Literal["text", "file"]
CLUTTER = "hidden files and other clutter"
_SEVERAL_ROWS = (
    "the folder's metadata has several rows for it. To get a row for each, name that file as "
    "--input, and file_name as the column of images or audio"
)
_NO_FILE = "rows of the folder's metadata whose file is missing"
_PLURALS = {"image": "images", "audio": "recordings", "text": "texts", "file": "files"}


def kind_of(file: Path) -> FileKind:
    return kind_by_name(file.name) or ("text" if suffix_of(file) in ("txt", "md") else "file")


class FileTable(Table):
    """Its columns are `id`, the path below the folder; `path`; and `image`, `audio` or `text`.

    Images and recordings also have those of the folder's metadata.
    """

    def __init__(
        self,
        path: Path,
        kind: FileKind,
        *,
        listed: Sequence[Path] | None = None,
        location: Path | None = None,
        skip: tuple[Path, ...] = (),
        encoding: str | None = None,
        flag: str = "--input",
        suffixes: tuple[str, ...] = (),
    ) -> None:
        """With `listed`, the table has only those files, which the pattern `location` named."""
        self._location, self._flag, self._suffixes = location, flag, suffixes
        self.path, self.kind = path, kind
        self._listed, self._skip, self._encoding = listed, skip, encoding
        self._skipped: collections.Counter[str] = collections.Counter()
        self.prefix = ""
        """Put before each id, to keep the ids apart from those of other input folders."""

    @property
    def format(self) -> str:
        return "files"

    @property
    def name(self) -> str:
        return str(self._location or self.path)

    @functools.cached_property
    def files(self) -> Sequence[Path]:  # pyright: ignore[reportIncompatibleMethodOverride]
        if self.kind == "text":
            return list(self._walk())
        return self._metadata.files if self.has_metadata else ()

    @functools.cached_property
    def listed(self) -> Sequence[Path]:  # pyright: ignore[reportIncompatibleMethodOverride]
        return list(self._walk()) if self.has_metadata else ()

    @functools.cached_property
    def _metadata(self) -> FolderMetadata:
        return FolderMetadata(self.path, self._own_names, self._encoding)

    @property
    def has_metadata(self) -> bool:
        return self.kind in ("image", "audio") and bool(self._metadata.files)

    @property
    def _own_names(self) -> list[str]:
        return ["id", "path", self.kind]

    def skipped(self) -> Iterable[Skipped]:
        return map(Skipped, self._skipped.elements())

    def header(self, columns: Sequence[Column]) -> list[str]:
        return self._own_names + (self._metadata.header if self.has_metadata else [])

    def file_with(self, id_: str) -> Path | None:
        return self.path / id_.removeprefix(self.prefix) if id_.startswith(self.prefix) else None

    def media_columns(self, kind: Media) -> list[str]:
        return [kind] if kind == self.kind else []

    def rows(self, columns: Sequence[Column]) -> Iterator[Row]:
        header, depth = self.header(columns), len(self.path.parts)
        for column in columns:
            if column.required and cell_in(dict.fromkeys(header), column, self.path) is ABSENT:
                raise missing_column(self.path, [column], header)
        described = header[len(self._own_names) :]
        kept = ("id", "path", "text") if self.kind == "text" else ("id", "path", *described)
        reads_metadata = any(find_nested(c, described, self.path)[0] is not None for c in columns)
        unmet = set(self._metadata.rows if described and self._listed is None else ())
        for file in self.listed or self.files or self._walk():
            name, problem = "/".join(file.parts[depth:]), None
            cells: dict[str, Any] = {"id": self.prefix + name, "path": file, self.kind: file}
            if self.kind == "text":
                cells["text"], problem = self._text_of(file)
            elif described:
                unmet.discard(name)
                about = self._metadata.rows.get(name, [])
                cells |= dict.fromkeys(described) | (about[0] if len(about) == 1 else {})
                problem = _SEVERAL_ROWS if len(about) > 1 and reads_metadata else None
            found = (cell_in(cells, column, self.path) for column in columns)
            values = [None if value is ABSENT else value for value in found]
            cells["path"] = str(file)
            yield Row(None, values, kept, [cells[name] for name in kept], problem)
        if unmet:
            self._skipped[_NO_FILE] = len(unmet)

    def _text_of(self, file: Path) -> tuple[str | None, str | None]:
        try:
            return read_text(file, self._encoding).replace("\r\n", "\n"), None
        except InputError as error:
            return None, str(error)

    def _walk(self) -> Iterator[Path]:
        self._skipped.clear()
        is_empty = True
        for found in self._candidates():
            if isinstance(found, Skipped):
                self._skipped[found.reason] += 1
            else:
                is_empty = False
                yield found
        if is_empty:
            kinds = ", ".join(self._suffixes) + " files" if self._suffixes else _PLURALS[self.kind]
            raise InputError(f"{self.name} holds no {kinds}. Check {self._flag}.")

    def _candidates(self) -> Iterator[Path | Skipped]:
        if self._listed is None and self.kind == "image":  # Images are also found without a suffix.
            images = image_files(self.path, self._flag, self._skip)
            yield from (each if isinstance(each, Skipped) else each.file for each in images)
            return
        listed = walk(self.path, skip=self._skip) if self._listed is None else self._listed
        for file in itertools.filterfalse(self._skip.__contains__, listed):
            if is_clutter(file.name):
                yield Skipped(CLUTTER)
            elif self._suffixes and not file.name.lower().endswith(self._suffixes):
                yield Skipped(f"{file.suffix.lower() or 'unknown'} files")
            elif self.kind in (kind_of(file), "file") or listed == [file]:
                yield file
            else:
                yield Skipped(f"files other than {_PLURALS[self.kind]}")


def listing_of(table: Table, ids: Sequence[str]) -> Frame:
    """The columns of a table of files whose contents are not among its cells."""

    def path_of(id_: str) -> str | None:
        files = (part.file_with(id_) for part in table.parts if isinstance(part, FileTable))
        found = [file for file in files if file]
        return next((str(file) for file in found if len(found) == 1 or file.exists()), None)

    return {"id": (ids := list(ids)), "path": list(map(path_of, ids))}
