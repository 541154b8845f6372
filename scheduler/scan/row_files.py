"""The files that a task has opened by a row's cell, without the record listing them.

One that has changed joins the files of each record with that cell. From there on it is an input
like any other, and the record is computed again.
"""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import orjson

from ...db import Ledger, versions
from ...db.versions import VersionKey
from ...storage.inputs.embedded import NAMED_FILES
from ...tasks import Record, Source, Task
from ...tasks.watching.cells import names_in, owner_named
from ...tasks.watching.outside import Outside


class RowFiles:
    def __init__(self, ledger: Ledger, task: Task, keys: Sequence[VersionKey]) -> None:
        self._ledger, self._task, self._keys = ledger, task, keys

    @functools.cached_property
    def changed(self) -> dict[str, set[Path]]:
        """By their owner."""
        outside, found = Outside(type(self._task), self._task), collections.defaultdict(set)
        for key in self._keys:
            after = ""
            while page := self._ledger.read(versions.of_single_rows, key, after):
                for name, owner, digest, signature in page:
                    if outside.has_changed(name, digest, signature):
                        found[owner].add(outside.path_of(name))
                after = page[-1].name
        return dict(found)

    def added_to(self, source: Source) -> Source:
        if not self.changed:
            return source
        read = functools.partial(self._with_files, source.read)
        return dataclasses.replace(source, read=read, read_many=None)

    def _with_files(self, read: Callable[[], Iterable[Any]]) -> Iterator[Any]:
        for record in read():
            if isinstance(record, Record) and (paths := self._changed_of(record)):
                there = [path for path in sorted(paths) if path.exists()]
                record.files = [*record.files, NAMED_FILES, *there]
            yield record

    def _changed_of(self, record: Record) -> set[Path]:
        with contextlib.suppress(TypeError):  # Such a record fails anyway.
            data = orjson.loads(orjson.dumps(record.data))
            owners = map(owner_named, names_in(self._task, record.key, data, record.files))
            return {path for owner in owners for path in self.changed.get(owner, ())}
        return set()
