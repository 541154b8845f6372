"""A task's records in the form in which the ledger keeps them."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import orjson

from ...db import bad_input
from ...db.sql import storable, storable_message
from ...storage.cells import for_digest
from ...storage.digests import digest_bytes, signature_of_files
from ...storage.formats.chunk import by_chunk_number
from ...storage.hashing import hashes_of
from ...storage.inputs.embedded import listed_files, pack_files
from ...storage.paths import path_problem
from ...storage.record_digests import (
    contents_part,
    paths_part,
    with_contents,
    without_paths,
)
from ...tasks import Record, Source
from ...tasks.contract.records import PlainRecords
from .cutting import UnreadWindow

Item = TypeVar("Item")

MAX_KEY_BYTES = 1000
NOT_YET_KNOWN = "?"
"""In a plan, the digest of a row that an earlier step has yet to make."""
NO_LINE = 0
"""The line of a row that comes from an earlier step. Only its id tells where it began."""


@dataclass(slots=True)
class Entry:
    key: str
    position: int
    line: int | None
    data: str
    digest: str
    outputs: str | None
    weight: int
    problem: str | None = None
    """Why its input is bad, if it is. Such a record fails without being tried."""
    files: str | None = None
    paths: Sequence[Path] = ()
    signature: str | None = None
    selected: bool = True
    is_numbered: bool = False
    of_paths: str = ""
    """What its digest gains for the paths of its files, once those are read."""
    has_new_files: bool = False
    """Whether the job has had records before, and none with these files."""

    @property
    def declared(self) -> int | None:
        return self.outputs.count("\n") + 1 if self.outputs else None

    def add_prefix(self, prefix: str) -> None:
        """Put a prefix before the key and the outputs of a numbered row."""
        self.key = prefix + self.key
        self.outputs = self.outputs and prefix + self.outputs.replace("\n", f"\n{prefix}")
        if not self.problem:
            self.digest = digest_bytes(f"{self.key}\0".encode() + for_digest(self.data.encode()))

    def reject(self, problem: str, source: Source) -> None:
        self.problem = storable_message(f"{self.place(source.name)}: {problem}")
        self.digest = bad_input.digest_for(self.problem)

    def place(self, source_name: str) -> str:
        return place(source_name, self.position, self.line, self.files)


@dataclass
class PlainRows:
    """Records of a single table that have only a key, data and a line, by column."""

    positions: np.ndarray
    """In ascending order."""
    keys: list[str]
    lines: Sequence[int | None]
    data: list[bytes]
    hashes: np.ndarray
    """Two rows: the hashes of the keys, and of the digests."""
    window: UnreadWindow | None = None
    """The one that they were read with, by whose digest a later scan may skip it."""

    @classmethod
    def of(
        cls, records: PlainRecords, positions: np.ndarray, window: UnreadWindow | None = None
    ) -> Self:
        """The data of the `records` is JSON."""
        keys, data, lines = records
        hashes = np.stack([hashes_of(keys), hashes_of(map(digest_bytes, data))])
        return cls(positions, keys, lines, data, hashes, window)

    def __len__(self) -> int:
        return len(self.keys)

    def by_chunk(self, chosen: np.ndarray) -> Iterator["PlainRows"]:
        """The rows at the `chosen` indexes, a chunk at a time."""
        return map(self._only, by_chunk_number(chosen, self.positions[chosen]))

    def _only(self, chosen: np.ndarray) -> "PlainRows":
        first, end = int(chosen[0]), int(chosen[-1]) + 1

        def taken(column: Sequence[Any]) -> Any:
            if end - first == len(chosen):
                return column[first:end]
            return [column[index] for index in chosen.tolist()]

        keys, lines, data = map(taken, (self.keys, self.lines, self.data))
        hashes = self.hashes[:, chosen]
        return PlainRows(self.positions[chosen], keys, lines, data, hashes, self.window)

    def entries(self) -> list[Entry]:
        data, digests = map(bytes.decode, self.data), map(digest_bytes, self.data)
        columns = (self.keys, self.positions.tolist(), self.lines, data, digests)
        return [Entry(*fields, None, 0) for fields in zip(*columns, strict=True)]


def place(source_name: str, position: int, line: int | None, files: str | None) -> str:
    if listed := listed_files(files, str):
        return str(listed[0])
    if line == NO_LINE:
        return source_name
    # A JSON array may lie on a single line.
    return f"{source_name}, " + (f"line {line}" if (line or 0) > 1 else f"record {position + 1}")


def entry_of(record: Record, position: int, source: Source) -> Entry:
    key, problem, outputs = record.key, record.problem, record.outputs
    is_numbered = False
    if type(key) is not str:
        is_numbered, key = source.numbered and type(key) is int, str(key)
    if len(key) > MAX_KEY_BYTES // 4 or not key.isprintable():
        if len(key.encode(errors="replace")) > MAX_KEY_BYTES:
            problem = f"its key is longer than {MAX_KEY_BYTES} bytes"
            key = f"{key[:100]}… {digest_bytes(key.encode(errors='replace'))}"
        key = storable(key)
    try:
        data = orjson.dumps(record.data)
    except TypeError as error:
        data, problem = b"null", problem or f"its data cannot be stored as JSON ({error})"
    joined = None
    if outputs:
        for path in outputs:
            if why := path_problem(path):
                problem = problem or f'it cannot be saved as "{path[:100]}": {why}'
                break
        else:
            joined = "\n".join(outputs)
    # The lines of a file are known by their content, so that moving one recomputes nothing.
    is_line = source.gathered_into and not source.shard_size
    digest = digest_bytes((b"" if is_line else key.encode() + b"\0") + for_digest(data))
    entry = Entry(key, position, record.line, data.decode(), digest, joined, record.weight)
    entry.is_numbered = is_numbered
    if record.files:
        try:
            entry.files = pack_files(record.files)
            entry.paths = record.files
        except TypeError:
            problem = "the name of its file is not valid Unicode. Rename the file"
        if entry.files and source.of_paths:
            entry.of_paths = source.of_paths(entry.data, entry.files)
    if problem:
        entry.reject(problem, source)
    return entry


def with_row_number(key: str, position: int) -> str:
    """The key of a table's row whose id an earlier row has too."""
    return f"{key} (row {position + 1})"


def without_row_number(key: str, position: int) -> str:
    return key.removesuffix(with_row_number("", position))


def read_files(entry: Entry, known: Any, source: Source) -> None:
    """Bring an entry's files into its digest, unless that of its `known` record still holds."""
    try:
        entry.signature = signature_of_files(entry.paths)
        # Another file may have the same size and times.
        has_same_files = known and known.files == entry.files and contents_part(known.digest)
        is_untouched = has_same_files and known.signature == entry.signature
        if is_untouched and known.digest.startswith(entry.digest):
            entry.digest = known.digest
        else:
            of_paths = paths_part(known.digest) if has_same_files else entry.of_paths
            entry.digest = with_contents(entry.digest, entry.paths) + of_paths
    except (FileNotFoundError, PermissionError, NotADirectoryError) as error:
        entry.reject(f"it cannot be read ({error.strerror or 'not found'})", source)


def keep_digests_without_paths(
    entries: Iterable[Entry], have_results: Callable[[list[Entry], list[str]], Iterable[Any]]
) -> None:
    """For records that are new to their job, since adopted and migrated results name no paths."""
    if with_paths := [entry for entry in entries if paths_part(entry.digest)]:
        shorter = [without_paths(entry.digest) for entry in with_paths]
        found = have_results(with_paths, shorter)
        for entry, digest in itertools.compress(zip(with_paths, shorter, strict=True), found):
            entry.digest = digest


def in_batch_order(items: Sequence[Item], path: str = "") -> Sequence[Item]:
    """Heavy records first, so that a lack of memory shows at once; and repeats side by side."""
    weight = operator.attrgetter(path + "weight")
    if not any(map(weight, items)):
        return items
    by_content = sorted(items, key=operator.attrgetter(path + "data"))
    return sorted(by_content, key=weight, reverse=True)
