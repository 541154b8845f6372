"""Which of a scan's records can have a result that was made for another, or in another output.

A row keeps its own result while its id and content stay. So a new or renamed row may take over a
result of equal content only if no other row holds that, which is known once the input has been
read. Until then such rows are put aside.
"""

import array
import collections
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ...db.rows import PackRow
from ...results.content import content_hashes
from ...results.lookup import StoredResults
from ...results.upkeep import Choose
from ...storage.formats.entries import Entries
from ...storage.hashing import HashIndex, hashes_of, paired
from ...tasks import Task
from ..scan.entries import Entry


class Handover:
    def __init__(
        self, task: Task, results: StoredResults, elsewhere: StoredResults | None, *, is_table: bool
    ) -> None:
        """`elsewhere` are the results of the output that --reuse names."""
        self._task, self._is_table = task, is_table
        self._results, self._stores = results, [results, *filter(None, [elsewhere])]
        self._met_keys: list[np.ndarray] = []
        self._held: list[np.ndarray] = []
        """The hash of key and content of each row that has changed."""
        self._met_labels: list[np.ndarray] = []
        self._wanting: list[tuple[np.ndarray, np.ndarray]] = []
        """The keys and contents of the rows that were put aside."""
        self._to_compute, self._first_keys = HashIndex(), array.array("Q")
        """The contents of the rows of a pure task that lack a result, and their keys."""
        self._spool, self._groups = tempfile.TemporaryFile(), 0  # noqa: SIM115
        weakref.finalize(self, self._spool.close)

    def _hashes(self, entries: Sequence[Entry]) -> tuple[np.ndarray, np.ndarray]:
        data, digests = [e.data for e in entries], [e.digest for e in entries]
        files = [entry.files for entry in entries]
        contents = content_hashes(self._task, data, digests, files, is_table=self._is_table)
        if any(files):
            # Adopted and migrated results lack their paths. They still follow rows without ids.
            bare = content_hashes(self._task, data, digests, (), is_table=self._is_table)
            is_numbered = [e.is_numbered or e.key == str(e.position + 1) for e in entries]
            is_adopted = (self._results.find(bare, "content alone") >= 0) & is_numbered
            is_adopted &= [not entry.has_new_files for entry in entries]
            contents = np.where(is_adopted, bare, contents)
        return hashes_of([entry.key for entry in entries]), contents

    def meet(self, keys: np.ndarray, labels: np.ndarray) -> None:
        """Note the rows of a window, whose own results no other row may take."""
        if self._results.count:
            self._met_keys.append(keys)
            self._met_labels.append(labels)

    def put_aside(self, entries: list[Entry], source_id: int) -> list[Entry]:
        """Of rows that have changed, give those that might take over a result, and keep them."""
        if not (entries and self._results.count):
            return []
        keys, contents = self._hashes(entries)
        self._held.append(under_key := paired(keys, contents))
        has_own = self._results.find(under_key, "content") >= 0
        has_own |= self._results.find(paired(keys, hashes_of([e.digest for e in entries]))) >= 0
        has_equal = self._results.find(contents, "content alone") >= 0
        task = self._task
        any_may = self._is_table or task.parts_ignore_keys or task.is_pure
        may_take = [(any_may or e.is_numbered) and not e.problem for e in entries]
        waits = has_equal & ~has_own & may_take
        if waiting := [entries[index] for index in np.flatnonzero(waits)]:
            self._wanting.append((keys[waits], contents[waits]))
            pickle.dump((source_id, waiting), self._spool, pickle.HIGHEST_PROTOCOL)
            self._groups += 1
        return waiting

    def settle(self, staying_keys: Callable[[], HashIndex]) -> Choose | None:
        """Give free results to the rows that were put aside, and say how to do that in the ledger.

        `staying_keys` are those of the rows that the scan has not met, and that stay in the output.
        """
        if not self._wanting:
            return None
        keys, contents = map(np.concatenate, zip(*self._wanting, strict=True))
        self._wanting, free = [], self._free_results(HashIndex([contents]), staying_keys)
        pairs = [
            (free[content].popleft(), key)
            for key, content in zip(keys.tolist(), contents.tolist(), strict=True)
            if free.get(content)
        ]
        if not pairs:
            return None
        holders, new_keys = np.array(pairs, np.uint64).T
        index = HashIndex([holders])

        def keys_after(_: PackRow | None, entries: Entries) -> np.ndarray:
            found = index.find(entries.hashes("content"))
            return np.where(found >= 0, new_keys[found], entries.fields["key"])

        self._results.change_keys(keys_after)
        return keys_after

    def _free_results(
        self, wanted: HashIndex, staying_keys: Callable[[], HashIndex]
    ) -> dict[int, collections.deque[int]]:
        """By content, the hashes of key and content of the results that no row holds."""

        def of_wanted(entries: Entries) -> Entries:
            return entries.only(wanted.has(entries.fields["content"]) & entries.is_live)

        results = self._results
        own = (of_wanted(results.entries(results.find(labels))) for labels in self._met_labels)
        held = HashIndex([*self._held, *(entries.hashes("content") for entries in own)])
        equal = Entries.joined([of_wanted(each.entries) for each in results.loaded])
        equal = equal.only(~held.has(equal.hashes("content")))
        keys = equal.fields["key"]
        sought = HashIndex([keys])
        is_met = HashIndex(some[sought.has(some)] for some in self._met_keys).has(keys)
        unheld = equal.only(is_met | ~staying_keys().has(keys))
        found = dict(
            zip(unheld.hashes("content").tolist(), unheld.fields["content"].tolist(), strict=True)
        )
        free = collections.defaultdict(collections.deque)
        for under_key, content in found.items():
            free[content].append(under_key)
        return free

    def rows_put_aside(self) -> Iterator[Any]:
        """Each group, with the id of its source."""
        groups, self._groups = self._groups, 0
        self._spool.seek(0)
        yield from (pickle.load(self._spool) for _ in range(groups))
        self._spool.seek(0)

    @property
    def shares_results(self) -> bool:
        return self._task.is_pure and not self._task.finds_repeats

    @property
    def may_copy(self) -> bool:
        return self.shares_results or any(results.count for results in self._stores)

    def has_equal(self, contents: np.ndarray) -> np.ndarray:
        """Whether rows with these contents might take over or copy another's result."""
        found = np.full(len(contents), self.shares_results)
        for results in self._stores:
            found |= results.find(contents, "content alone") >= 0
        return found

    def can_copy(self, entries: Sequence[Entry]) -> np.ndarray:
        """Of selected rows that lack a result, those that a worker need only copy one for."""
        can = np.full(len(entries), False)
        if not (entries and self.may_copy):
            return can
        keys, contents = self._hashes(entries)
        for results in self._stores:
            can |= results.find(paired(keys, contents), "content") >= 0
            if self.shares_results:
                can |= results.find(contents, "content alone") >= 0
        if self.shares_results:
            # The first row with some content is computed. A window may be compared twice.
            rest = np.flatnonzero(~can)
            self._to_compute.add(contents[rest])
            self._first_keys.extend(keys[rest].tolist())
            firsts = self._to_compute.find(contents[rest]).tolist()
            can[rest] = keys[rest] != np.array([self._first_keys[n] for n in firsts], np.uint64)
        return can
