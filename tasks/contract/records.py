"""What a task lists: records, and the sources that they come from."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from ...storage.inputs import Skipped
from ...storage.inputs.columns import ArrowGroup, Column, RowGroup
from ...storage.inputs.table import Table
from ...storage.paths import as_path

Chunk = tuple[Sequence[str], Sequence[bytes | None]]
"""The keys of some members, and their parts."""

_MEMBERS_PER_CHUNK = 1024


@dataclass(slots=True)
class Record:
    """One unit of work. It is computed again when its `data` or its `files` change."""

    key: str
    """Names the record within its job, such as an id or a relative path."""
    data: Any = None
    """A small input, which the ledger stores. Anything that JSON can hold."""
    outputs: Sequence[str] | None = None
    """The paths of its artifacts, if known in advance. `plan` and `--adopt` need them."""
    weight: int = 0
    """Its cost, such as a text's length. Records of similar weight share a batch."""
    line: int | None = None
    """Its line in the input, for error messages."""
    files: Sequence[Path] = ()
    """Large inputs, which stay where they are."""
    problem: str | None = None
    """Why it cannot be computed. It then fails alone, with this reason."""
    decoded: Any = field(default=None, repr=False, compare=False)
    """In `prepare` and `process`, what `decode_record` gave for it."""

    @classmethod
    def of_file(
        cls,
        path: Path | str,
        key: str | None = None,
        *,
        data: Any = None,
        outputs: Sequence[str] | None = None,
    ) -> Self:
        """The record of one file. The key defaults to the file's name."""
        path = as_path(path)
        return cls(key or path.name, data, outputs, files=(path,))

    @property
    def path(self) -> Path:
        return self.files[0]


class PlainRecords(NamedTuple):
    """Many records that have only a key, data and a line, by column. Each key is printable."""

    keys: list[str]
    data: list[Any]
    lines: list[int | None]

    @classmethod
    def joined(cls, some: Iterable["PlainRecords"]) -> Self:
        whole = cls([], [], [])
        for keys, data, lines in some:
            whole.keys.extend(keys)
            whole.data.extend(data)
            whole.lines.extend(lines)
        return whole

    def each(self) -> list[Record]:
        return [Record(key, data, line=line) for key, data, line in zip(*self, strict=True)]


class Unread(NamedTuple):
    """Rows of a table that are still in Arrow, and become records only on demand."""

    rows: ArrowGroup
    """Their ids are the last column."""
    number: int
    """That of the first row. Without ids, it gives the keys."""
    has_ids: bool
    manner: str
    """All else that decides the records, such as the columns' names."""
    to_records: Callable[[RowGroup, int], Sequence[PlainRecords | Record]]

    def read(self) -> Sequence[PlainRecords | Record]:
        return self.to_records(self.rows.read(), self.number)

    def between(self, start: int, stop: int) -> "Unread":
        rows = ArrowGroup([array[start:stop] for array in self.rows.arrays])
        return self._replace(rows=rows, number=self.number + start)

    def names(self) -> Iterable[str]:
        """The rows' ids, or else their numbers."""
        numbers = range(self.number, self.number + self.rows.length)
        return map(str, self.rows.arrays[-1].to_pylist() if self.has_ids else numbers)


@dataclass(frozen=True)
class Source:
    """A sequence of records, such as one table. `--start` and `--end` slice each source."""

    name: str
    read: Callable[[], Iterable[Record | Skipped]]
    file: Path | None = None
    """The one file that the records come from. While it is unchanged, it is not read again."""
    output: Path | None = None
    """The folder for its artifacts, if not the task's."""
    gathered_into: str | None = None
    """The artifact that `Task.gather` makes from the parts of all its records, in their order.

    A record of a table may take over the part of an equal one, so it must not depend on its key.
    """
    shard_size: int | None = None
    """Gather this many records to a file. `gathered_into` then has {} for each shard's name."""
    on_clash: str | None = "Give one of them another id"
    """The advice in the error of a record whose key is taken. With None, a table keeps both."""
    schema: Callable[[Mapping[str, Any] | None], dict[str, Any]] | None = None
    """What all shards of a folder must agree on, as JSON. Shards that differ are refused.

    It is called before `read`, with the schema that the folder has. That is None for a new folder.
    """
    numbered: bool = False
    """Whether keys of type int are row numbers. A result must then not depend on its key.

    Results then follow their rows when these move. Where the output holds another file's rows,
    keys and outputs get this file's name in front.
    """
    table: Table | None = None
    """The table with one row for each record, in order. Later steps can read its columns."""
    columns: Sequence[Column] = ()
    """The columns of `table` that the records are made from."""
    read_many: Callable[[], Iterable[Unread | PlainRecords | Record | Skipped]] | None = None
    """For a single table: what `read` gives, with many records at a time where it can."""
    of_paths: Callable[[str, str], str] | None = None
    """Given a record's data and files as JSON, what its digest gains for `Task.paths_seen`."""

    @property
    def deciding_files(self) -> Sequence[Path]:
        """The files that the records come from. While these are unchanged, so are the records."""
        return [self.file] if self.file else self.table.files if self.table else ()

    @classmethod
    def of_table(
        cls,
        table: Table,
        columns: Sequence[Column],
        read: Callable[[], Iterable[Record | Skipped]],
        **fields: Any,
    ) -> Self:
        """A source with one record for each row of a table."""
        fields = {"name": table.name, **fields}
        file = table.path if list(table.files) == [table.path] else None
        return cls(read=read, file=file, table=table, columns=columns, **fields)


class Member(NamedTuple):
    """One record of a table or shard. Its part is None if it failed or was not selected."""

    key: str
    part: bytes | None


class Members(Iterator[Member]):
    """What `Task.gather` is given: an iterator over the members, and metadata for their file."""

    def __init__(
        self,
        read: Callable[[], Iterator[Member]],
        schema: Mapping[str, Any] | None = None,
        label: Callable[[], str] = str,
        types_beside: Sequence[str] = (),
    ) -> None:
        self.again = read
        """Goes through the members once more, for a format whose header comes first."""
        self.schema = schema
        self.label = label
        """Returns a text to store in the shard, which `Task.shard_label` reads back."""
        self.layout: str | None = None
        """`gather` may set this to what `Task.read_back` needs."""
        self.types_beside = types_beside
        """The `types` of the folder's other shards."""
        self.taken_ids: Sequence[str] = ()
        """Ids in the folder's other shards that the pieces of a member must not get."""
        self.types: tuple[str, str] | None = None
        """`gather` may set this to the packed column types of these members, and of the file."""
        self.chunks: Callable[[], Iterator[Chunk]] = lambda: _in_chunks(read())
        """Goes through the members many at a time, which is faster."""
        self._members = read()

    @classmethod
    def of_chunks(cls, chunks: Callable[[], Iterator[Chunk]], *arguments: Any) -> Self:
        members = cls(lambda: (m for chunk in chunks() for m in map(Member, *chunk)), *arguments)
        members.chunks = chunks
        return members

    def __next__(self) -> Member:
        return next(self._members)


def _in_chunks(members: Iterator[Member]) -> Iterator[Chunk]:
    while some := list(itertools.islice(members, _MEMBERS_PER_CHUNK)):
        yield [member.key for member in some], [member.part for member in some]
