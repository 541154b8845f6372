"""Per-record files of a later step, which follow their rows to other ids, as from d#3 to d#4.

A row may take over only a file that no row holds, which is known once the steps before have ended.
Until then, a row waits if some file was made for equal content.
"""

import collections
import itertools
from collections.abc import Iterator, Sequence

from ...common import chunk_size
from ...db import Ledger, records
from ...db.schema import State
from ...results.content import content_of
from ...tasks import Record
from ..job_spec import JobSpec
from ..scan.entries import NOT_YET_KNOWN, Entry, entry_of, read_files
from ..scan.reading import InputReader
from .findings import Finding
from .freshness import Root
from .renumbering import LACKING, Holder, Renumbering


class Renaming(Renumbering):
    def __init__(self, ledger: Ledger, spec: JobSpec, job_id: int, input_: InputReader) -> None:
        super().__init__(ledger, spec, job_id)
        self._input = input_
        self._contents: set[int] | None = None
        self._unheld: dict[str, list[Holder]] | None = None

    def _may_move(self, entry: Entry) -> bool:
        return True

    def find_free(self, findings: Sequence[Finding], root: Root) -> set[int]:
        """Give rows the files that no row holds. Gives the positions of those that must wait."""
        wanting = [
            f
            for f in findings
            if f.reason in LACKING and not (f.is_copy or f.entry.problem)
            if f.entry.declared == 1 and f.entry.digest != NOT_YET_KNOWN
        ]
        if not (wanting and root.id):
            return set()
        if self._contents is None:
            self._contents = {hash(content) for content, _ in self._results(root.id)}
        equal = [f for f in wanting if hash(content_of(self._spec.task, f.entry)) in self._contents]
        if not (equal and self._input.is_complete):
            return {finding.entry.position for finding in equal}
        if self._unheld is None:
            self._unheld = self._unheld_results(root.id)
        self._give(equal, self._unheld, root, root.id)
        return set()

    def _results(self, root_id: int) -> Iterator[tuple[str, Holder]]:
        """Those of departed rows come last, since they may have been handed on by now."""
        gone: list[tuple[str, Holder]] = []
        for row in self._rows_with_results():
            holder = Holder(row.key, row.digest, row.outputs or "")
            result = content_of(self._spec.task, row), holder
            if row.state == State.GONE:
                gone.append(result)
            else:
                yield result
        yield from self._displaced(root_id)
        yield from gone

    def _unheld_results(self, root_id: int) -> dict[str, list[Holder]]:
        """By content. The last of each is given first."""
        keys, held = set(), set()
        for entry in self._rows_of_input():
            keys.add(hash(entry.key))
            held.add(hash((entry.key, entry.digest)))
        unheld = [each for each in self._results(root_id) if hash(each[1][:2]) not in held]
        departed = {holder.key for _, holder in unheld if hash(holder.key) not in keys}
        staying = self._staying(departed)
        found = collections.defaultdict(list)
        for content, holder in reversed(unheld):
            if holder.key not in staying:
                found[content].append(holder)
        return found

    def _staying(self, unmet: set[str]) -> set[str]:
        """Of some keys that the input lacks, those whose files stay in the output."""
        settings = self._spec.settings
        if not (unmet and settings.selects_all):
            return unmet
        if not settings.append:
            kept = (row.key for row in self._rows_with_results() if row.is_kept)
            unmet = set() if settings.prune else unmet.intersection(kept)
        return unmet - self._input.outdated(unmet)

    def _rows_of_input(self) -> Iterator[Entry]:
        for source in self._input.sources.values():
            listed = (
                entry_of(item, 0, source) for item in source.read() if isinstance(item, Record)
            )
            while some := list(itertools.islice(listed, chunk_size.ROWS)):
                with_files = [entry for entry in some if entry.paths]
                rows = self._ledger.read(records.by_key, self._job_id, [e.key for e in with_files])
                for entry in with_files:
                    read_files(entry, rows.get(entry.key), source)
                yield from some
