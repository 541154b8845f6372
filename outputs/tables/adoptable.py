"""Finding the records of a job in a table or shard that is being adopted."""

from collections.abc import Iterable, Sequence

import numpy as np
import orjson

from ...db import Ledger
from ...db.packs import UNPROVEN
from ...db.rows import JobRow, ShardRow
from ...results.lookup import labels_of, results_in_shard
from ...results.reading import Parts, salvaging
from ...storage.hashing import HashIndex, hashes_of, paired
from ...storage.inputs.embedded import Embedded
from ...storage.paths import remap
from ...tasks import Record, Task


class Adoptable:
    """Rows are found by their ids, or in a table that does not tell those, by their positions."""

    def __init__(self, ledger: Ledger, job: JobRow, task: Task, shard: ShardRow) -> None:
        self.shard = shard
        self._results = results_in_shard(ledger, shard.id, job, task, UNPROVEN)
        self._members: _Members | None = None
        if shard.is_whole_table:
            # Without its records, as where the table lacks their columns, no member is taken.
            self._members = _Members(())
            with salvaging():
                records = task.adoptable_records(remap(shard.location) / shard.path)
                self._members = None if records is None else _Members(records)

    def parts_of(self, records: Sequence[Record], positions: Sequence[int]) -> Parts:
        if not self.shard.is_whole_table:
            return self._results.fetch(_labels([record.key for record in records]))[1]
        places = np.array(positions)
        if self._members is not None:
            places = self._members.find(records, places)
        # The last row may have been cut off, so a row counts only if another follows it.
        is_followed = self._results.find(_labels((places + 1).tolist())) >= 0
        return self._results.fetch(_labels(places.tolist()) * (is_followed & (places >= 0)))[1]


class _Members:
    """What each of a table's members was made from."""

    def __init__(self, records: Iterable[Record | None]) -> None:
        keys, inputs = _hashes(records)
        self._by_key = HashIndex([paired(keys, inputs)])
        self._by_position = HashIndex([paired(np.arange(len(inputs), dtype=np.uint64), inputs)])

    def find(self, records: Sequence[Record], positions: np.ndarray) -> np.ndarray:
        """For each record, the member with its cells and its id or else its position, or -1."""
        keys, inputs = _hashes(records)
        by_key = self._by_key.find(paired(keys, inputs))
        by_position = self._by_position.find(paired(positions.astype(np.uint64), inputs))
        return np.where(by_key >= 0, by_key, by_position)


def _labels(keys: Sequence[object]) -> np.ndarray:
    return labels_of(list(map(str, keys)), [None] * len(keys))


def _hashes(records: Iterable[Record | None]) -> np.ndarray:
    """Two rows: the hashes of the keys and of the inputs. Both are 0 where there is no record."""
    each = (
        hashes_of([str(record.key), _input_of(record)]) if record and not record.problem else (0, 0)
        for record in records
    )
    return np.fromiter(each, (np.uint64, 2)).T


def _input_of(record: Record) -> str:
    """A file counts by its name and its row's id, since the dataset may have been moved."""
    files = [file.digest if isinstance(file, Embedded) else file.name for file in record.files]
    return orjson.dumps([record.data, files and [*files, str(record.key)]]).decode()
