"""What a task has read of a record. Records with equal content could have the same result."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..storage.cells import for_digest
from ..storage.digests import digest_bytes
from ..storage.hashing import hashes_of
from ..tasks import Task


def content_hashes(
    task: Task,
    data: Sequence[str],
    digests: Sequence[str],
    files: Sequence[str | None],
    *,
    is_table: bool,
) -> np.ndarray:
    """A record has the same in a table, in shards, under any key and with any kept columns."""
    contents = digests  # In a table, a digest covers nothing else.
    if not is_table:
        own = task.without_kept_cells(data)
        contents = [digest_bytes(for_digest(each.encode())) for each in own]
        if "+" in "".join(digests):
            contents = [a + _of_files(b) for a, b in zip(contents, digests, strict=True)]
    if any(files):
        each = zip(contents, data, files, strict=True)
        contents = [content + _paths(task, cells, packed) for content, cells, packed in each]
    return hashes_of(contents)


def content_of(task: Task, record: Any) -> str:
    """The same for a record with files of its own, as text."""
    paths = _paths(task, record.data, record.files)
    return digest_bytes((record.data + paths).encode()) + _of_files(record.digest)


def _of_files(digest: str) -> str:
    return "".join(digest.partition("+")[1:])


def _paths(task: Task, data: str, files: str | None) -> str:
    return task.paths_seen(data, files) if files else ""
