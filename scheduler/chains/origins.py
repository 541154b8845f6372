"""The rows of a chain's input: their sections, and their records in the first step."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...common import chunk_size
from ...common.errors import InputError
from ...db import Ledger, scans
from ...db.extents import Extent
from ...db.rows import SourceRow
from ...db.scope import selection_of
from ...storage.digests import digest_bytes
from ...storage.hashing import hashes_of
from ...storage.inputs.table import Table
from ...storage.scratch import ColumnSpool, Scratch
from ...tasks import Source
from ...tasks.rows.pieces import parent_of
from ..diff.ownership import REPEATS
from ..scan.reading import InputReader, digest_of, entries_in, signature_of
from ..settings import Settings
from .listing import hashes_in
from .records import Records, StepRecords, identities_of, picked
from .sections import Section, cut
from .steps import Step


def table_of(source: Source) -> Table | None:
    """The table to read a source's cells from. A folder's listing is in the records themselves."""
    is_listing = source.table and source.table.format == "files" and not source.deciding_files
    return None if is_listing else source.table


class Origins(ABC):
    is_cut_short = False
    """Whether --limit has left rows out."""

    def __init__(self, step: Step, records: StepRecords) -> None:
        self.step, self._records = step, records

    @abstractmethod
    def _keys_by_source(self) -> dict[str, np.ndarray]:
        """The hash of each row's key."""

    @abstractmethod
    def match(self, section: Section) -> tuple[Records, np.ndarray]:
        """Some records of the first step, and for each row the index of its own, or -1."""

    @abstractmethod
    def field(self, section: Section, name: str) -> Sequence[Any]:
        """The "key" or the "files" of each row's record."""

    def repeats_in(self, section: Section) -> np.ndarray:
        """Whether each row equals an earlier one in all its cells, where the scan found repeats."""
        return np.full(section.length, False)

    def require_unchanged(self) -> None:  # noqa: B027
        """Raise if the input's rows may no longer be those of the records."""

    @functools.cached_property
    def sections(self) -> dict[str, Section]:
        by_source = self._keys_by_source()
        found = [
            Section(name, number, start, stop, self._path_of(name))
            for name, keys in by_source.items()
            for number, (start, stop) in enumerate(cut(keys))
        ]
        # An empty input still gives an empty table.
        empty = [Section(name, 0, 0, 0, self._path_of(name)) for name in list(by_source)[:1]]
        return {section.name: section for section in found or empty}

    def has_origin_of(self, key: str) -> bool:
        """Whether the input has the row with this key, or the row that it is a piece of."""
        while key not in self._departed_keys:
            if int(hashes_of([key])[0]) in self._key_hashes:
                return True
            if (parent := parent_of(key)) is None:
                break
            key = parent
        return False

    @functools.cached_property
    def _key_hashes(self) -> set[int]:
        return {key for keys in self._keys_by_source().values() for key in keys.tolist()}

    @functools.cached_property
    def _departed_keys(self) -> set[str]:
        """Those of the input that only look like a piece's."""
        keys = (key for key in self._records.departed_keys() if "#" in key)
        return {key for key in keys if int(hashes_of([key])[0]) not in self._key_hashes}

    def _path_of(self, name: str) -> Path:
        table = self.step.sources[name].table
        return table.path if table else Path(name)

    def extents_in(self, section: Section, margin: int = 0) -> list[Extent]:
        first, last = section.start // chunk_size.ROWS, (section.stop - 1) // chunk_size.ROWS
        extents = self._records.extents_of(section.source)
        return [
            extent for extent in extents if first - margin <= extent.chunk_number <= last + margin
        ]


class ScannedOrigins(Origins):
    """The input as the first step's scan has listed it. Rows and records pair up by position."""

    def __init__(self, ledger: Ledger, step: Step, records: StepRecords) -> None:
        super().__init__(step, records)
        self._scope = ledger.read(selection_of, step.number)
        self.is_cut_short = bool(self._scope.cut and self._scope.cut[0])
        ranked = (row for row in ledger.read(scans.sources_of, step.number) if row.rank is not None)
        self._known = [
            row for row in sorted(ranked, key=lambda row: row.rank or 0) if self._end_of(row) != 0
        ]
        self.require_unchanged()

    def _end_of(self, source: SourceRow) -> int | None:
        if self._scope.sources is None or source.id in self._scope.sources:
            return None
        return self._scope.cut[1] if self._scope.cut and self._scope.cut[0] == source.id else 0

    @property
    def versions(self) -> list[Any]:
        """The name, digest and selected length of each of the input's files."""
        return [[row.name, _as_scanned(row)["digest"], self._end_of(row)] for row in self._known]

    def require_unchanged(self) -> None:
        for row in self._known:
            source, scanned = self.step.sources.get(row.name), _as_scanned(row)
            if source and not table_of(source):
                continue
            signature = source and signature_of(source)
            if not (source and signature) or (
                signature != scanned["signature"] and digest_of(source) != scanned["digest"]
            ):
                raise InputError(
                    f"{row.name} has changed since {self.step} read it. Give the command again."
                )

    def _keys_by_source(self) -> dict[str, np.ndarray]:
        return {row.name: self._keys_of(row)[: self._end_of(row)] for row in self._known}

    def _keys_of(self, source: SourceRow) -> np.ndarray:
        each = (self._records.within([extent]) for extent in self._records.extents_of(source.name))
        listed = [(records.positions, records.keys) for records in each if len(records.keys)]
        repeats = self._repeats.get(source.name, ())
        keys = np.zeros(max([len(repeats), *(at.max() + 1 for at, _ in listed)]), np.uint64)
        for positions, hashes in listed:
            keys[positions[::-1]] = hashes[::-1]
        return keys

    @functools.cached_property
    def _repeats(self) -> dict[str, np.ndarray]:
        if not any(REPEATS in (row.skipped or ()) for row in self._known):
            return {}
        seen, found = Scratch(0), {}
        for known in self._known:
            source = self.step.sources[known.name]
            rows = table.rows(source.columns) if (table := table_of(source)) else ()
            digests = (digest_bytes(repr([*row.cells]).encode()) for row in rows)
            found[known.name] = np.fromiter((not seen.add([(each,)]) for each in digests), bool)
        return found

    def repeats_in(self, section: Section) -> np.ndarray:
        if section.source not in self._repeats:
            return super().repeats_in(section)
        found = self._repeats[section.source][section.start : section.stop]
        return np.pad(found, (0, section.length - len(found)), constant_values=True)

    def match(self, section: Section) -> tuple[Records, np.ndarray]:
        records = self._records.within(self.extents_in(section))
        return records, records.at(np.arange(section.start, section.stop))

    def field(self, section: Section, name: str) -> Sequence[Any]:
        records, found = self.match(section)
        return picked(records.column(name), found).tolist()


class ListedOrigins(Origins):
    """The input read afresh. For a plan, which cannot wait for the first step's scan."""

    def __init__(self, step: Step, records: StepRecords, settings: Settings) -> None:
        super().__init__(step, records)
        input_ = InputReader(settings, map(step.row_files.added_to, step.sources.values()))
        self._spool = ColumnSpool()
        self._hashes: dict[str, np.ndarray] = {}
        for name in input_.sources:
            hashes = [np.empty((2, 0), np.uint64)]
            for window in input_.windows(name):
                if entries := [entry for entry in entries_in(window) if entry.selected]:
                    hashes.append(hashes_in(entries, with_times=True))
                    self._spool.add(name, [[e.key for e in entries], [e.files for e in entries]])
            self._hashes[name] = np.hstack(hashes)
        self.is_cut_short = bool(input_.cut)

    def _keys_by_source(self) -> dict[str, np.ndarray]:
        return {name: keys for name, (keys, _) in self._hashes.items()}

    def match(self, section: Section) -> tuple[Records, np.ndarray]:
        records = self._records.within(self.extents_in(section, margin=1))
        keys, contents = self._hashes[section.source][:, section.start : section.stop]
        found = records.find(identities_of(keys, contents), np.arange(section.start, section.stop))
        return records, records.or_equal(found, contents)

    def field(self, section: Section, name: str) -> Sequence[Any]:
        positions = np.arange(section.start, section.stop)
        return self._spool.take(section.source, ("key", "files").index(name), positions)


def _as_scanned(source: SourceRow) -> dict[str, Any]:
    return source.scanned or {"signature": source.signature, "digest": source.digest}
