"""What a task has read of a record. Records with equal content could have the same result."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..storage.cells import for_digest
from ..storage.digests import digest_bytes
from ..storage.hashing import hashes_of
from ..storage.record_digests import contents_part, without_paths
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
    if is_table:  # There, a digest covers nothing else.
        contents = list(map(without_paths, digests))
    else:
        own = task.without_kept_cells(data)
        contents = [digest_bytes(for_digest(each.encode())) for each in own]
        if "+" in "".join(digests):
            contents = [a + contents_part(b) for a, b in zip(contents, digests, strict=True)]
    if any(files):
        each = zip(contents, data, files, strict=True)
        contents = [content + _paths(task, cells, packed) for content, cells, packed in each]
    return hashes_of(contents)


def content_of(task: Task, record: Any) -> str:
    """The same for a record with files of its own, as text."""
    paths = _paths(task, record.data, record.files)
    return digest_bytes((record.data + paths).encode()) + contents_part(record.digest)


def _paths(task: Task, data: str, files: str | None) -> str:
    return "".join(f"\0{path}" for path in task.paths_seen(data, files)) if files else ""
