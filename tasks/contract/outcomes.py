"""What a task yields for the records of a batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from .records import Record


@dataclass(slots=True)
class Result:
    """What the model gave for a record, for `encode_result` to save.

    The value must be picklable, and its arrays are copied when it is yielded. It may also be a
    function that returns the value, as by waiting for the GPU, which runs during the next batch.
    """

    record: Record
    value: Any


@dataclass(slots=True)
class Artifact:
    """A file, at a path relative to the output folder.

    The content is bytes or text, or an iterator of bytes for a file larger than memory, or a
    function that returns bytes. That function runs on another thread, beside the next batch.
    """

    record: Record
    path: str
    content: bytes | str | Iterator[bytes] | Callable[[], bytes]


@dataclass(slots=True)
class Folder:
    """A folder that is published whole. `build` is given an empty one to fill."""

    record: Record
    path: str
    build: Callable[[Path], object]


@dataclass(slots=True)
class Part:
    """A record's share of a table or shard.

    A function as the content runs on another thread, while the next batch computes.
    """

    record: Record
    content: bytes | Callable[[], bytes]
    is_reusable: bool = True
    """False if `Task.reused_part` could not make another record's part of it."""


class Table(TypedDict):
    """A table of text for a `Verdict` to show."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(slots=True)
class Verdict:
    """A finding to show. If it differs, the record is still done, but the job exits 1."""

    record: Record
    summary: str
    differs: bool = False
    tables: Sequence[Table] = ()


@dataclass(slots=True)
class Note:
    """Something that the summary should count, such as a correction and the flag to undo it."""

    record: Record
    text: str
    count: int = 1


@dataclass(slots=True)
class Rejection:
    """The record cannot be computed, and trying again would not help."""

    record: Record
    reason: str


@dataclass(slots=True)
class Omission:
    """The record is done without the files that it declares, as when a filter drops it."""

    record: Record


Outcome = Result | Artifact | Folder | Part | Verdict | Note | Rejection | Omission
