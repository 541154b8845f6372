"""What a location holds: one file, a folder or a pattern of them, or a dataset on the hub."""

import collections
import contextlib
import dataclasses
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...common.errors import InputError
from ..hub_datasets import HubPath
from ..paths import PLACEHOLDER, as_path, is_clutter, walk
from . import Skipped
from .columns import Column, Row
from .delimited import Quotes
from .folders import CLUTTER, FileKind, FileTable, kind_of
from .lakes import refuse_lake_tables
from .media import kind_by_name
from .partitions import Concatenation, Partition, above_partitions, partitions_of
from .table import Media, Table
from .tables import FORMATS, TableFile, suffix_of

_WILDCARD = re.compile(r"[*?]|\[.+\]")
_ABOUT_A_DATASET = re.compile(r"(readme|licen[sc]e)(\.\w+)?|dataset_infos?\.json", re.IGNORECASE)
_BOOKKEEPING = "READMEs, and files below a name that begins with _"
_NO_MATCH = "patterns that match no file"
_BINARY_FORMATS = {"parquet", "arrow", "tar"}
# Once images or recordings outnumber tables by this many, a folder's kind is decided.
_DECISIVE_LEAD = 100
_stand_ins: ContextVar[Mapping[str, Table]] = ContextVar("stand-ins")


class _NoMatch(InputError):
    pass


def read_table(
    path: Path | str,
    columns: Sequence[Column | str],
    encoding: str | None = None,
    *,
    names: Sequence[str] = (),
    quotes: Quotes = "auto",
) -> Iterator[Row]:
    """Stream the rows of a file, a folder or a pattern. `names` are for a file without a header.

    Plain lines, FASTA and FASTQ have no columns. Their text fills the first wanted column, and the
    line number or the sequence's name fills the second, unless a plain file has the wanted header.
    """
    wanted = [Column(column) if isinstance(column, str) else column for column in columns]
    location = as_path(path)
    return TableOpener(encoding, names, quotes).open(location).rows(wanted)


@contextlib.contextmanager
def standing_in(tables: Mapping[str, Table]) -> Iterator[None]:
    """Within the context, opening one of these locations gives its table instead of its files."""
    token = _stand_ins.set(tables)
    try:
        yield
    finally:
        _stand_ins.reset(token)


@dataclass(frozen=True)
class TableOpener:
    encoding: str | None = None
    names: Sequence[str] = ()
    quotes: Quotes = "auto"
    media: Media | None = None
    """The kind of media that the task reads, for a folder that holds several kinds of files."""
    insists: bool = False
    """Whether `media` files are preferred to Parquet, Arrow and tar files that they outnumber."""
    skip: tuple[Path, ...] = ()
    """The task's outputs, which may lie in its input."""
    flag: str = "--input"
    every_file: tuple[str, ...] | None = None
    """If set, each file is a row, and none a table. Any suffixes here choose among the files."""

    def open_all(self, locations: Sequence[Path]) -> Table:
        tables = self.open_each(locations)
        if len(set(locations)) == 1:
            return tables[locations[0]]
        for location, table in tables.items():
            if isinstance(table, FileTable) and table.path == location:
                table.prefix = f"{location.name}/"
        unmatched = [Skipped(_NO_MATCH)] * (len(set(locations)) - len(tables))
        return Concatenation(locations[0], list(tables.values()), unmatched)

    def open_each(self, locations: Sequence[Path]) -> dict[Path, Table]:
        """One of several patterns may match nothing."""
        tables, unmatched = {}, None
        for location in dict.fromkeys(locations):
            try:
                tables[location] = self.open(location)
            except _NoMatch as error:
                unmatched = unmatched or error
        if unmatched and not tables:
            raise unmatched
        return tables

    def open(self, location: Path) -> Table:
        if (table := _stand_ins.get({}).get(str(location))) is not None:
            return table
        path = location.fetch() if isinstance(location, HubPath) else location
        if path.is_dir():
            # A hub dataset may have pictures for its README, which must not outvote its tables.
            opener = self if path is location else dataclasses.replace(self, insists=False)
            return opener._open_folder(path)
        if _WILDCARD.search(str(path)) and not path.exists():
            return self._open_pattern(path)
        if self.every_file is not None and path.is_file():
            return FileTable(path.parent, "file", listed=[path], location=path)
        if (kind := kind_by_name(path.name)) and path.is_file():
            return FileTable(path.parent, kind, listed=[path], location=path)
        if path is not location and not path.exists():
            raise InputError(f"The dataset of {location} has no {path.name}. Check the path.")
        if (self.insists or self.every_file is not None) and not path.exists():
            raise InputError(f"{path} is not a folder and not a file. Check {self.flag}.")
        return TableFile(path, self.encoding, self.names, self.quotes)

    def _open_folder(self, folder: Path) -> Table:
        if self.every_file is not None:
            skip = self._outputs_below(folder)
            return FileTable(folder, "file", skip=skip, flag=self.flag, suffixes=self.every_file)
        refuse_lake_tables([folder])
        if saved := list(_saved_to_disk(folder)):
            return self._of_tables(folder, *zip(*saved, strict=True), beside=[])
        skip = self._outputs_below(folder)
        kind = self._choose_kind(folder, walk(folder, skip=skip))
        if kind in FORMATS.values():
            return self._of_format(folder, list(walk(folder, skip=skip)), kind, folder)
        kept_out = (*skip, folder) if kind == "image" and folder in self.skip else skip
        return FileTable(
            folder, _file_kind(kind), skip=kept_out, encoding=self.encoding, flag=self.flag
        )

    def _open_pattern(self, pattern: Path) -> Table:
        root = next(above for above in pattern.parents if not _WILDCARD.search(str(above)))
        files, skip = [], self._outputs_below(root)
        for match in sorted(root.glob("/".join(pattern.parts[len(root.parts) :]))):
            is_hidden = any(map(is_clutter, match.parts[len(root.parts) :]))
            if not (is_hidden or any(map(match.is_relative_to, skip))):
                files += walk(match, skip=skip) if match.is_dir() else [match]
        if not (files := list(dict.fromkeys(files))):
            # A folder that is not there may be a missing mount, whose rows must not leave.
            error = _NoMatch if root.is_dir() else InputError
            raise error(f"No file matches {pattern}. Check the pattern.")
        if self.every_file is not None:
            return FileTable(root, "file", listed=files, location=pattern, suffixes=self.every_file)
        if (kind := self._choose_kind(root, iter(files))) in FORMATS.values():
            return self._of_format(root, files, kind, above_partitions(root))
        return FileTable(
            root, _file_kind(kind), listed=files, location=pattern, encoding=self.encoding
        )

    def _outputs_below(self, root: Path) -> tuple[Path, ...]:
        places = (path.parent if PLACEHOLDER.search(path.name) else path for path in self.skip)
        return tuple(path for path in places if path != root and path.is_relative_to(root))

    def _choose_kind(self, folder: Path, files: Iterator[Path]) -> str:
        """What a folder holds: a table format, or a kind of file of which each is one row."""
        own = [path for path in self.skip if path.parent == folder]
        made = {_kind_of(path): path for path in own if PLACEHOLDER.search(path.name)}
        counts = self._count_kinds(folder, files)
        others = collections.Counter({k: n for k, n in counts.items() if k not in made})
        # Otherwise the first run's outputs could be taken for the second run's input.
        if (kind := self._kind_among(folder, others or counts)) in made:
            raise InputError(
                f"--output {made[kind]} would lie among input files of the same kind. "
                "Name another folder."
            )
        return kind

    def _count_kinds(self, folder: Path, files: Iterator[Path]) -> collections.Counter[str]:
        counts: collections.Counter[str] = collections.Counter()
        for file in files:
            if file not in self.skip and not _is_bookkeeping(file, folder):
                counts[_kind_of(file)] += 1
                if self._lead_of_media(counts) >= _DECISIVE_LEAD:
                    break
        return counts

    def _lead_of_media(self, counts: collections.Counter[str]) -> int:
        if not (self.insists and self.media):
            return 0
        return counts[self.media] - sum(counts[kind] for kind in _BINARY_FORMATS)

    def _kind_among(self, folder: Path, counts: collections.Counter[str]) -> str:
        if self.media and self._lead_of_media(counts) > 0:
            return self.media
        formats = sorted(counts.keys() & set(FORMATS.values()))
        if "tar" in formats:  # Downloaders leave their tables of statistics beside the tars.
            return "tar"
        if not _BINARY_FORMATS & {*formats}:
            if self.media and (counts[self.media] or not (formats or counts["text"])):
                return self.media
            if not counts:
                raise InputError(f"{folder} holds no files to read. Check the path.")
            if (commonest := counts.most_common(1)[0][0]) not in formats:
                return (commonest == "file" and self.media) or commonest
        if len(formats) > 1:
            raise InputError(
                f"{folder} holds tables of several formats ({', '.join(formats)}). "
                f"Name those that you want with a pattern, such as '{folder}/**/*.{formats[-1]}*'."
            )
        return formats[0]

    def _of_format(self, root: Path, files: list[Path], kind: str, top: Path) -> Table:
        """The tables of one format among `files`.

        The folders below `top` may be hive partitions.
        """
        chosen, beside = [], []
        for file in itertools.filterfalse(self.skip.__contains__, files):
            if _is_bookkeeping(file, root):
                beside.append(Skipped(CLUTTER if is_clutter(file.name) else _BOOKKEEPING))
            elif _kind_of(file) == kind:
                chosen.append(file)
            else:
                beside.append(Skipped(f"files other than {kind} tables"))
        if kind == "parquet":
            holders = {above_partitions(folder) for folder in {file.parent for file in chosen}}
            refuse_lake_tables({above for each in holders for above in (each, *each.parents)})
        return self._of_tables(root, chosen, partitions_of(chosen, top), beside)

    def _of_tables(
        self, root: Path, files: Sequence[Path], cells: Sequence[dict], beside: list[Skipped]
    ) -> Table:
        tables = (TableFile(file, self.encoding, self.names, self.quotes) for file in files)
        noticed = itertools.chain([beside], itertools.repeat([]))
        return Concatenation(root, list(map(Partition, tables, cells, noticed)))


def _kind_of(file: Path) -> str:
    return FORMATS.get(suffix_of(file)) or kind_of(file)


def _file_kind(kind: str) -> FileKind:
    assert kind in ("image", "audio", "text", "file")
    return kind


def _is_bookkeeping(file: Path, root: Path) -> bool:
    """Whether a file is clutter, a README, or metadata of Spark or Hive, which begins with _."""
    below = file.parts[len(root.parts) :]
    is_marked = any(name.startswith("_") and "=" not in name for name in below)
    is_media = kind_by_name(file.name) is not None
    return (
        is_clutter(file.name)
        or (is_marked and not is_media)
        or bool(_ABOUT_A_DATASET.fullmatch(file.name))
    )


def _saved_to_disk(folder: Path) -> Iterator[tuple[Path, dict[str, str]]]:
    """The files that `save_to_disk` wrote, each with its split. Caches may lie beside them."""
    if (listing := folder / "dataset_dict.json").is_file():
        for split in _listed_in(listing, "splits"):
            yield from ((file, {"split": split}) for file in _data_files(folder / split))
    elif (folder / "dataset_info.json").is_file() and (folder / "state.json").is_file():
        yield from ((file, {}) for file in _data_files(folder))


def _data_files(folder: Path) -> list[Path]:
    return [folder / file["filename"] for file in _listed_in(folder / "state.json", "_data_files")]


def _listed_in(file: Path, key: str) -> list[Any]:
    try:
        return json.loads(file.read_bytes())[key]
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{file} is missing or damaged, so the dataset is not whole. Save or copy it again."
        ) from error
