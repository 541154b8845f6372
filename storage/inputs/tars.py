"""Rows from a WebDataset tar. The members with one key make a row, with a cell for each suffix."""

import functools
import itertools
import json
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...common.errors import InputError
from ..digests import signature_of_files
from ..paths import is_clutter
from .columns import ABSENT, Column, Row, cell_in, fold, missing_column
from .compression import open_bytes
from .embedded import Embedded, digest_of
from .media import kind_by_name
from .table import Media

_SAMPLED_ROWS = 100
_PARSERS = {"txt": bytes.decode, "text": bytes.decode, "cls": int, "json": json.loads}
_TABLES = ("csv", "tsv", "jsonl", "parquet", "xlsx")
_DAMAGED = "the tar is damaged or cut off here, so samples may be missing. Replace it"


class _Member(NamedTuple):
    name: str
    offset: int
    content: bytes


_Sample = tuple[str, dict[str, _Member]]


def read_tar(path: Path, columns: Sequence[Column]) -> Iterator[Row]:
    samples = _whole_samples(path)
    head = list(itertools.islice(samples, _SAMPLED_ROWS))
    parsed = [_cells_of(*sample)[0] for sample in head if sample[1]]
    for column in columns if parsed else ():
        if column.required and all(_cell(cells, column, path) is ABSENT for cells in parsed):
            if table := next((head[0][1][s].name for s in _TABLES if s in head[0][1]), None):
                raise InputError(f"{path} is a tar of tables (such as {table}). Unpack it.")
            raise missing_column(path, [column], parsed[0])
    for key, members in itertools.chain(head, samples):
        cells, unreadable = _cells_of(key, members)
        values = [_value(cells, column, members, path) for column in columns]
        problems = (_problem(cells, column, unreadable) for column in columns)
        problem = next(filter(None, problems), None if members else _DAMAGED)
        yield Row(None, values, list(cells), list(cells.values()), problem)


def tar_media_columns(path: Path, kind: Media) -> list[str]:
    """The columns of a kind of media: just "image" or "audio", unless a sample has several."""
    head = itertools.islice(_whole_samples(path), _SAMPLED_ROWS)
    most = max((_of_kind(members, kind) for _, members in head), key=len, default=[])
    return [kind] if len(most) == 1 else most


def _of_kind(names: Iterable[str], kind: str) -> list[str]:
    if kind == "text":
        return [name for name in names if name.rpartition(".")[2] == "txt"]
    return [name for name in names if kind_by_name(f".{name}") == kind]


def _cell(cells: dict[str, Any], column: Column, path: Path) -> Any:
    """The columns image, audio and text are a sample's only such member, whatever its suffix."""
    value = cell_in(cells, column, path)
    if value is ABSENT and len(names := _of_kind(cells, column.name)) == 1:
        return cells[names[0]]
    return value


def _problem(cells: dict[str, Any], column: Column, unreadable: dict[str, str]) -> str | None:
    names = [] if column.name in cells else _of_kind(cells, column.name)
    if len(names) > 1:
        return f"it has several such members ({', '.join(names)}). Name one with {column.flag}"
    wanted = f"{fold(names[0] if names else column.name)}."
    return next((why for n, why in unreadable.items() if wanted.startswith(f"{fold(n)}.")), None)


def _value(cells: dict[str, Any], column: Column, members: dict[str, _Member], path: Path) -> Any:
    value = _cell(cells, column, path)
    if column.by_reference and type(value) is bytes:
        member = next(member for member in members.values() if member.content is value)
        return Embedded(path, member.name, member.offset, len(value), (), digest_of(value))
    return None if value is ABSENT else value


def _cells_of(key: str, members: dict[str, _Member]) -> tuple[dict[str, Any], dict[str, str]]:
    """A sample's cells, and for each member that cannot be parsed, the reason."""
    cells: dict[str, Any] = {"id": key}
    unreadable = {}
    for column, member in members.items():
        try:
            cells[column] = _PARSERS.get(column.rpartition(".")[2], bytes)(member.content)
        except ValueError as error:
            cells[column], unreadable[column] = None, f"{member.name} is damaged ({error})"
    return cells, unreadable


def _whole_samples(path: Path) -> Iterator[_Sample]:
    """Where the members of a key lie apart, its sample comes with the last of them."""
    sequels, waiting = _sequels(path, signature_of_files([path])), {}
    for number, (key, members) in enumerate(_samples(path)):
        members = waiting.pop(number, {}) | members
        if number in sequels:
            waiting[sequels[number]] = members
        else:
            yield key, members


@functools.lru_cache(4096)
def _sequels(path: Path, signature: str) -> dict[int, int]:
    """For each run of members that a later one continues, the number of that."""
    latest: dict[str, tuple[int, set[str]]] = {}
    sequels = {}
    for number, (key, members) in enumerate(_samples(path, has_contents=False)):
        before, names = latest.get(key, (None, set()))
        if before is not None and members and names.isdisjoint(members):
            sequels[before] = number
        else:  # A key that comes again with the same suffixes is another sample.
            names = set()
        latest[key] = number, names.union(members)
    return sequels


def _samples(path: Path, *, has_contents: bool = True) -> Iterator[_Sample]:
    """Each run of members with one key. One without members marks damage in the tar."""
    key, members = "", {}
    for member in _members(path, has_contents):
        folder, slash, name = (member.name if member else "").removeprefix("./").rpartition("/")
        stem, _, column = name.partition(".")
        if members and (folder + slash + stem != key or column.lower() in members):
            yield key, members
            members = {}
        if member:
            key, members[column.lower() or "file"] = folder + slash + stem, member
        else:
            yield f"{path.name} after {key or 'its start'}", {}
    if members:
        yield key, members


def _members(path: Path, has_contents: bool) -> Iterator[_Member | None]:
    """The tar's files, and None for each damaged stretch, where tarfile would silently stop."""
    flaws: list[type[Exception]] = []

    class Noting(tarfile.TarInfo):
        @classmethod
        def fromtarfile(cls, tarfile: tarfile.TarFile) -> Any:
            try:
                return super().fromtarfile(tarfile)
            except Exception as error:
                flaws.extend({type(error)} - set(flaws))
                raise

    errors: Any = tarfile  # Its stubs lack these classes.
    with open_bytes(path) as file:
        mode: Any = "r|" if has_contents or not file.seekable() else "r:"
        try:
            with tarfile.open(fileobj=file, mode=mode, ignore_zeros=True, tarinfo=Noting) as tar:
                while info := tar.next():
                    vars(tar)["members"].clear()  # tarfile would keep every header in memory.
                    # Zeros end a tar and pad it to a whole record, where another tar may be
                    # appended. Zeros that end anywhere else are damage.
                    is_hole = errors.EOFHeaderError in flaws and info.offset % tarfile.RECORDSIZE
                    if is_hole or errors.InvalidHeaderError in flaws:
                        yield None
                    flaws.clear()
                    if info.isreg() and not any(map(is_clutter, Path(info.name).parts)):
                        content = has_contents and tar.extractfile(info)
                        yield _Member(
                            info.name, info.offset_data, content.read() if content else b""
                        )
        except tarfile.TarError:
            flaws.clear()
    if errors.EOFHeaderError not in flaws or errors.InvalidHeaderError in flaws:
        yield None
