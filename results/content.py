"""What a task has read of a record. Records with equal content could have the same result."""

from collections.abc import Sequence

import numpy as np

from ..storage.cells import for_digest
from ..storage.digests import digest_bytes
from ..storage.hashing import hashes_of
from ..tasks import Task


def content_hashes(
    task: Task, data: Sequence[str], digests: Sequence[str], *, is_table: bool
) -> np.ndarray:
    """A record has the same in a table, in shards, under any key and with any kept columns."""
    if is_table:  # There, a digest covers nothing else.
        return hashes_of(digests)
    contents = [digest_bytes(for_digest(each.encode())) for each in task.without_kept_cells(data)]
    if "+" in "".join(digests):  # The digest of a record's files follows that sign.
        pairs = zip(contents, digests, strict=True)
        contents = [content + "".join(digest.partition("+")[1:]) for content, digest in pairs]
    return hashes_of(contents)
