"""A task's input, read once, as windows of the records that the settings select."""

import collections
import contextlib
import itertools
import math
import os
import pickle
import tempfile
import traceback
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import numpy as np

from ...common import chunk_size
from ...common.errors import BatchmillError, InputError, describe
from ...db.rows import SourceRow
from ...db.sql import storable
from ...storage.cells import compact_json
from ...storage.digests import checksum, digest_files, digest_value, signature_of_files
from ...storage.inputs.remarks import collecting
from ...tasks import Record, Skipped, Source
from ...tasks.contract.records import PlainRecords, Unread
from ..job_spec import JobSpec
from ..settings import Settings
from .cutting import CHUNKS_PER_WINDOW, WINDOW_BYTES, UnreadWindow, cut_by_content
from .entries import Entry, PlainRows, entry_of

_FIRST_FILES = 256

Window = list[Entry] | PlainRows
Skip = Callable[[UnreadWindow], bool]
"""Takes a window by its digest alone. False if it must be read after all."""


def is_whole_table(source: Source) -> bool:
    return bool(source.gathered_into) and not source.shard_size


def sources_by_name(sources: Iterable[Source]) -> dict[str, Source]:
    """By the names that the ledger stores. A source that is named twice counts once."""
    found: dict[str, Source] = {}
    for source in sources:
        found.setdefault(storable(source.name), source)
    return found


def signature_of(source: Source) -> str:
    """The signature of the files that decide a source's records. Empty if one is missing."""
    try:
        signature = signature_of_files(source.deciding_files)
    except FileNotFoundError:
        return ""
    return signature if source.file else digest_value([signature, _names_of(source)])


def digest_of(source: Source) -> str:
    if source.file:
        return checksum(source.file).digest
    return digest_value([digest_files(source.deciding_files), _names_of(source)])


def _names_of(source: Source) -> list[str]:
    """The files' names without their common folder, which each machine may mount elsewhere."""
    names = list(map(str, [*source.deciding_files, *(source.table.listed if source.table else ())]))
    common = len(os.path.commonprefix(names).rpartition("/")[0])  # noqa: RUF071 - also for URLs
    return [name[common:] for name in names]


class InputReader:
    """A task's sources. Windows that the check before a scan has read are spooled for the scan."""

    is_derived = False
    """Whether its rows come from earlier steps."""

    def __init__(self, settings: Settings, sources: Iterable[Source]) -> None:
        self._settings = settings
        self.sources = sources_by_name(sources)
        self.is_reading_ahead = False
        self.skipped: dict[str, collections.Counter[str]] = {}
        self.remarks: dict[str, set[str]] = collections.defaultdict(set)
        self.lengths: dict[str, int] = {}
        """The number of records in each source that was read to its end."""
        self.cut: tuple[str, int] | None = None
        """The source in which --limit ran out, and the position at which it did."""
        self._allowance = settings.limit
        self._skip: Skip | None = None
        self._fingerprints: dict[str, dict[str, str]] = {}
        self._unread: dict[str, Iterator[Window]] = {}
        self._spooled: dict[str, list[int]] = collections.defaultdict(list)
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._spool.close)

    @classmethod
    def of(cls, spec: JobSpec) -> "InputReader":
        with _naming_the_line():
            return cls(spec.settings, map(spec.row_files.added_to, spec.task.sources()))

    @property
    def is_complete(self) -> bool:
        """Whether all of its rows can be read by now."""
        return True

    def is_beyond_limit(self, name: str) -> bool:
        is_needed = name in self._unread or is_whole_table(self.sources[name])
        return self._allowance == 0 and not is_needed

    def outdated(self, departed: Iterable[str]) -> set[str]:
        """Of some keys that are gone, those whose rows an earlier step has dropped or replaced."""
        return set()

    def fingerprint(self, name: str, known: SourceRow | None) -> dict[str, str]:
        """The signature and digest of a source's file, from before it was first read."""
        if name not in self._fingerprints:
            self._fingerprints[name] = self._take_fingerprint(self.sources[name], known)
        return self._fingerprints[name]

    def _take_fingerprint(self, source: Source, known: SourceRow | None) -> dict[str, str]:
        if not source.deciding_files:
            return {}
        if source.file and not source.file.is_file():
            raise InputError(f"{source.file} is not a file. Check the path.")
        signature = signature_of(source)
        if known and known.digest and known.signature == signature:
            return {"signature": signature, "digest": known.digest}
        is_of_use = self._settings.selects_all or is_whole_table(source) or (known and known.digest)
        return {"signature": signature, "digest": digest_of(source) if is_of_use else ""}

    def windows(self, name: str, skip: Skip | None = None) -> Iterator[Window]:
        self._skip = None if self.is_reading_ahead else skip
        if name not in self._unread:
            self.skipped[name] = collections.Counter()
            self._unread[name] = self._windows_of(name)
        for offset in self._spooled.pop(name, ()):
            self._spool.seek(offset)
            yield pickle.load(self._spool)
        while window := self._next_window(name):
            if self.is_reading_ahead:
                self._spooled[name].append(self._spool.seek(0, 2))
                pickle.dump(window, self._spool, pickle.HIGHEST_PROTOCOL)
            yield window

    def _next_window(self, name: str) -> Window | None:
        with collecting(self.remarks[name]), _naming_the_line():
            return next(self._unread[name], None)

    def _windows_of(self, name: str) -> Iterator[Window]:
        source = self.sources[name]
        if source.read_many and self._settings.selects_all:
            self.lengths[name] = yield from self._in_windows(name, source.read_many(), 0)
        else:
            yield from _windows(self._entries(name), source.shard_size or 1)

    def _in_windows(
        self, name: str, listed: Iterable[Any], position: int, unread: UnreadWindow | None = None
    ) -> Generator[Window, None, int]:
        """Returns the position after the last."""
        source = self.sources[name]
        for kind, items in itertools.groupby(as_json(listed), type):
            if kind is Unread:
                position = yield from self._unless_known(name, items, position)
                continue
            if kind is PlainRecords:
                windows = _plain_windows(items, position, unread)
            elif issubclass(kind, Record):
                entries = map(entry_of, items, itertools.count(position), itertools.repeat(source))
                windows = _windows(entries, 1)
            else:
                self.skipped[name].update(map(_skip_reason, items))
                continue
            for window in windows:
                position += len(window)
                yield window
        return position

    def _unless_known(
        self, name: str, groups: Iterator[Unread], position: int
    ) -> Generator[Window, None, int]:
        for some in cut_by_content(groups):
            unread = UnreadWindow.of(some, position)
            if not (self._skip and self._skip(unread)):
                listed = (item for group in some for item in group.read())
                yield from self._in_windows(name, listed, position, unread)
            position = unread.positions.stop
        return position

    def _entries(self, name: str) -> Iterator[Entry]:
        source, settings, position = self.sources[name], self._settings, -1
        selects_all, lists_all = settings.selects_all, is_whole_table(source)
        for item in source.read():
            if not isinstance(item, Record):
                self.skipped[name][_skip_reason(item)] += 1
                continue
            position += 1
            if selects_all:
                yield entry_of(item, position, source)
            elif settings.selects(position) and self._allowance != 0:
                if self._allowance:
                    self._allowance -= 1
                    if not self._allowance:
                        self.cut = (name, position + 1)
                yield entry_of(item, position, source)
            elif lists_all:  # A table needs to know its gaps.
                entry = entry_of(item, position, source)
                entry.selected = False
                yield entry
            elif position >= settings.start:
                return
        self.lengths[name] = position + 1


@contextlib.contextmanager
def _naming_the_line() -> Iterator[None]:
    """Turn an error in a user's code that lists records into an InputError that names its line."""
    try:
        yield
    except (BatchmillError, OSError):
        raise
    except Exception as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        called = next((f for f in frames if f.f_globals["__name__"] != __name__), None)
        if called is None or called.f_globals["__name__"].startswith("batchmill."):
            raise
        lines = traceback.extract_tb(error.__traceback__)
        last = [line for line in lines if line.filename == called.f_code.co_filename][-1]
        raise InputError(
            f"{called.f_code.co_qualname} raised {describe(error)}, at {last.filename}, "
            f"line {last.lineno}: {last.line}"
        ) from error


def _windows(entries: Iterator[Entry], shard: int) -> Iterator[list[Entry]]:
    """Windows of whole shards. Those of files, which are slow to read, start small."""
    sizes = (min(_FIRST_FILES, chunk_size.ROWS), chunk_size.ROWS)
    step, full = (math.ceil(size / shard) * shard for size in sizes)
    window, size, taken = [], 0, 0
    while some := list(itertools.islice(entries, min(step, full - len(window)))):
        window += some
        size += sum([len(entry.data) for entry in some])
        is_early = len(window) >= taken and any(entry.paths for entry in some)
        if len(window) == full or size > WINDOW_BYTES or is_early:
            yield window
            window, size, taken = [], 0, taken + len(window)
    if window:
        yield window


def as_json(items: Iterable[Any]) -> Iterator[Any]:
    """With the data of plain records as JSON. Text that JSON cannot hold fails in `entry_of`."""
    for item in items:
        if type(item) is not PlainRecords:
            yield item
            continue
        try:
            dumped = [item._replace(data=compact_json(item.data))]
        except TypeError:
            dumped = item.each()
        yield from dumped


def _end_of_window(first: int) -> int:
    """Each is a transaction, so they grow. The first is one chunk, so that workers start soon."""
    chunks = first // chunk_size.ROWS
    return (chunks + min(max(chunks, 1), CHUNKS_PER_WINDOW)) * chunk_size.ROWS


def _plain_windows(
    groups: Iterable[PlainRecords], first: int, unread: UnreadWindow | None
) -> Iterator[PlainRows]:
    window, size = PlainRecords([], [], []), 0
    for group in groups:
        while group.keys:
            room = _end_of_window(first) - first - len(window.keys)
            window.keys.extend(group.keys[:room])
            window.data.extend(group.data[:room])
            window.lines.extend(group.lines[:room])
            size += sum(map(len, group.data[:room]))
            is_full = len(group.keys) >= room or size > WINDOW_BYTES
            group = PlainRecords._make(column[room:] for column in group)
            if is_full:
                yield PlainRows.of(window, first + np.arange(len(window.keys)), unread)
                window, size, first = PlainRecords([], [], []), 0, first + len(window.keys)
    if window.keys:
        yield PlainRows.of(window, first + np.arange(len(window.keys)), unread)


def entries_in(window: Window) -> list[Entry]:
    return window.entries() if isinstance(window, PlainRows) else window


def _skip_reason(item: object) -> str:
    if isinstance(item, Skipped):
        return item.reason
    raise InputError(f"The task listed a {type(item).__name__}. Yield batchmill.tasks.Record.")
