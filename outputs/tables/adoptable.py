"""Finding the records of a job in a table or shard that is being adopted."""

from collections.abc import Sequence

import numpy as np
import orjson
import xxhash

from ...db import Ledger
from ...db.packs import UNPROVEN
from ...db.rows import JobRow, ShardRow
from ...results.lookup import labels_of, results_in_shard
from ...results.reading import Parts, salvaging
from ...storage.inputs.embedded import Embedded
from ...storage.paths import remap
from ...tasks import Record, Task


class Adoptable:
    """A shard's rows are found by their ids, and a table's by their positions."""

    def __init__(self, ledger: Ledger, job: JobRow, task: Task, shard: ShardRow) -> None:
        self.shard = shard
        self._results = results_in_shard(ledger, shard.id, job, task, UNPROVEN)
        self._inputs: list[int] | None = None
        """For each of a table's members, a hash of what it was made from, if the table tells."""
        if shard.is_whole_table:
            self._inputs = []
            with salvaging():
                records = task.adoptable_records(remap(shard.location) / shard.path)
                self._inputs = None if records is None else list(map(_hash_of, records))

    def parts_of(self, records: Sequence[Record], positions: Sequence[int]) -> Parts:
        if not self.shard.is_whole_table:
            return self._results.fetch(_labels([record.key for record in records]))[1]
        # The last row may have been cut off, so a row counts only if another follows it.
        is_followed = self._results.find(_labels([at + 1 for at in positions])) >= 0
        is_same = list(map(self._was_made_from, records, positions))
        return self._results.fetch(_labels(positions) * (is_followed & is_same))[1]

    def _was_made_from(self, record: Record, position: int) -> bool:
        return self._inputs is None or self._inputs[position : position + 1] == [_hash_of(record)]


def _labels(keys: Sequence[object]) -> np.ndarray:
    return labels_of(list(map(str, keys)), [None] * len(keys))


def _hash_of(record: Record | None) -> int:
    """A file counts by its name and its row's id, since the dataset may have been moved."""
    if record is None or record.problem:
        return 0
    files = [file.digest if isinstance(file, Embedded) else file.name for file in record.files]
    return xxhash.xxh3_64_intdigest(
        orjson.dumps([record.data, files and [*files, str(record.key)]])
    )
