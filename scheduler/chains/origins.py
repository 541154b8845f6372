"""The rows of a chain's input, with the cells that later steps read."""

import collections
import dataclasses
import itertools
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ...common import chunk_size
from ...common.errors import InputError
from ...db import Ledger, chunks, scans
from ...db.rows import SourceRow
from ...db.scope import selection_of
from ...storage.digests import digest_bytes, digest_value
from ...storage.inputs.columns import ABSENT, Column, cell_in
from ...storage.inputs.embedded import unpack_files
from ...storage.inputs.table import Table
from ...storage.scratch import Scratch
from ...tasks import Source
from ..diff.ownership import REPEATS
from ..scan.entries import Entry
from ..scan.reading import Input, digest_of, entries_in, stamp_of
from ..settings import Settings
from .rows import WHOLE_ROW, Origin, as_given
from .steps import Chunk, Step

# Formats that declare their columns. In others, the first step's columns identify the header.
_DECLARE_COLUMNS = ("parquet", "arrow", "tar", "files")


def table_of(source: Source) -> Table | None:
    """The table to read a source's cells from. A folder's listing is in the records themselves."""
    is_listing = source.table and source.table.format == "files" and not source.deciding_files
    return None if is_listing else source.table


class Origins:
    """The input is read once, and the wanted cells wait in a spool."""

    def __init__(self, step: Step, columns: Iterable[Column]) -> None:
        self.step = step
        self.chunks: list[Chunk] = []
        self.is_cut_short = False
        """Whether --limit has left rows out."""
        id_ = next((column for column in step.columns if column.is_id), Column("id", is_id=True))
        self._columns = list(dict.fromkeys(map(as_given, [id_, *columns])))
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        self.close = weakref.finalize(self, self._spool.close)

    def _add(self, name: str, segment: int, content: Any) -> None:
        source, packed = self.step.sources[name], pickle.dumps(content, pickle.HIGHEST_PROTOCOL)
        path = source.table.path if source.table else Path(name)
        offset = self._spool.seek(0, 2)
        self._spool.write(packed)
        self.chunks.append(
            Chunk(name, segment, segment * chunk_size.ROWS, path, digest_bytes(packed), offset)
        )

    def _load(self, chunk: Chunk) -> Any:
        self._spool.seek(chunk.offset)
        return pickle.load(self._spool)

    def _cells(self, source: Source, table: Table) -> Iterator[tuple[int | None, Sequence[Any]]]:
        """Each row's line, and its wanted cells."""
        named = [column for column in self._columns if column != WHOLE_ROW]
        lead = [] if table.format in _DECLARE_COLUMNS else list(source.columns)
        has_columns, skipped = table.has_columns(source.columns[:1]), len(lead)
        if has_columns and WHOLE_ROW not in self._columns:
            return ((row.line, row.values[skipped:]) for row in table.rows(lead + named))

        def cells_of(row: Any) -> list[Any]:
            whole = dict(zip(row.header, row.cells, strict=True))
            if not has_columns:
                return self._among(whole, table.path, {})
            values = dict(zip(named, row.values[skipped:], strict=True))
            return [values.get(column, whole) for column in self._columns]

        rows = table.rows(lead + named if has_columns else source.columns)
        return ((row.line, cells_of(row)) for row in rows)

    def _among(self, whole: dict[str, Any], path: Path, more: dict[str, Any]) -> list[Any]:
        """`more` are cells that can be read, and that a table does not keep."""
        found = (whole if c == WHOLE_ROW else cell_in(whole | more, c, path) for c in self._columns)
        return [None if cell is ABSENT else cell for cell in found]

    def _origin(self, chunk: Chunk, record: Any, given: Sequence[Any] | None) -> Origin:
        line, cells = given[record.position - chunk.start] if given else (record.line, None)
        if cells is None:
            table = self.step.sources[chunk.source].table
            file = unpack_files(record.files)[0] if record.files else None
            file = file or (table.path / record.key if table else None)
            names = table.header([])[1:] if table else ["path"]
            cells = self._among({"id": record.key}, chunk.path, dict.fromkeys(names, file))
        id_ = record.key if cells[0] in (None, "") else cells[0]
        return Origin(record.position, id_, line, dict(zip(self._columns, cells, strict=True)))


class ScannedOrigins(Origins):
    """The input's rows, matched with the records that the first step's scan has listed."""

    def __init__(self, ledger: Ledger, step: Step, columns: Iterable[Column]) -> None:
        super().__init__(step, columns)
        assert step.job
        self.scope = ledger.read(selection_of, step.job.id)
        self.is_cut_short = bool(self.scope.cut and self.scope.cut[0])
        ranked = (row for row in ledger.read(scans.sources_of, step.job.id) if row.rank is not None)
        self._repeats: dict[str, set[int]] = collections.defaultdict(set)
        """By source, the positions of the rows that equal an earlier one in all their cells."""
        self._known = [
            row for row in sorted(ranked, key=lambda row: row.rank or 0) if self._end_of(row) != 0
        ]
        self.require_unchanged()
        extents = ledger.read(chunks.extents, step.job.id)
        for row in self._known:
            source, end = step.sources[row.name], self._end_of(row)
            if table := table_of(source):
                rows = itertools.islice(self._cells(source, table), end)
                for segment, some in enumerate(_segments(rows)):
                    self._add(row.name, segment, some)
            else:
                for segment in (each.segment for each in extents if each.source_id == row.id):
                    if end is None or segment * chunk_size.ROWS < end:
                        self._add(row.name, segment, None)
        self._has_repeats = any(REPEATS in (row.skipped or ()) for row in self._known)
        if self._has_repeats:
            self._find_repeats()
        if self._known and not self.chunks:  # An empty input still gives an empty table.
            self._add(self._known[0].name, 0, None)
        self.require_unchanged()

    def _find_repeats(self) -> None:
        seen = Scratch(0)
        for known in self._known:
            source = self.step.sources[known.name]
            rows = table.rows(source.columns) if (table := table_of(source)) else ()
            for position, row in enumerate(rows):
                if not seen.add([(digest_bytes(repr([*row.cells]).encode()),)]):
                    self._repeats[known.name].add(position)
        # Whether a row counts as a repeat may have changed with a cell that no step reads.
        self.chunks = [
            dataclasses.replace(c, digest=digest_value([c.digest, sorted(self._repeats[c.source])]))
            for c in self.chunks
        ]

    def _end_of(self, source: SourceRow) -> int | None:
        if self.scope.sources is None or source.id in self.scope.sources:
            return None
        return self.scope.cut[1] if self.scope.cut and self.scope.cut[0] == source.id else 0

    @property
    def versions(self) -> list[Any]:
        """The name, digest and selected length of each of the input's files."""
        return [[row.name, _as_scanned(row)["digest"], self._end_of(row)] for row in self._known]

    def require_unchanged(self) -> None:
        """Refuse an input edited since its scan: rows are matched to records by position."""
        for row in self._known:
            source, scanned = self.step.sources.get(row.name), _as_scanned(row)
            if source and not table_of(source):
                continue
            stamp = source and stamp_of(source)
            if not (source and stamp) or (
                stamp != scanned["stamp"] and digest_of(source) != scanned["digest"]
            ):
                raise InputError(
                    f"{row.name} has changed since {self.step} read it. Give the command again."
                )

    def of(self, chunk: Chunk, records: Sequence[Any]) -> list[Origin]:
        """The rows of some of a chunk's records."""
        given = self._load(chunk)
        end = self._end_of(next(row for row in self._known if row.name == chunk.source))
        selected = (record for record in records if end is None or record.position < end)
        return [self._origin(chunk, record, given) for record in selected]

    def left_out(self, chunk: Chunk, records: Sequence[Any]) -> list[Origin]:
        """The rows that the first step took for repeats, though they differ in other columns."""
        if not self._has_repeats:
            return []
        given: Sequence[Any] = self._load(chunk) or []
        known = {record.position for record in records} | self._repeats[chunk.source]
        return [
            Origin(
                position,
                f"{cells[0]} (record {position + 1})",
                line,
                dict(zip(self._columns, cells, strict=True)),
            )
            for position, (line, cells) in enumerate(given, chunk.start)
            if position not in known
        ]


class ListedOrigins(Origins):
    """The input's rows, read afresh. For a plan, which cannot wait for the first step's scan."""

    def __init__(self, step: Step, columns: Iterable[Column], settings: Settings) -> None:
        super().__init__(step, columns)
        input_ = Input(settings, step.sources.values())
        for name, source in input_.sources.items():
            entries = (
                e for window in input_.windows(name) for e in entries_in(window) if e.selected
            )
            cells = self._cells(source, table) if (table := table_of(source)) else ()
            for segment, some in enumerate(_segments(entries)):
                self._add(name, segment, (some, list(itertools.islice(cells, len(some)))))
        self.is_cut_short = bool(input_.cut)

    def listed(self, chunk: Chunk) -> list[tuple[Entry, Origin]]:
        entries, given = self._load(chunk)
        return [(entry, self._origin(chunk, entry, given)) for entry in entries]


def _as_scanned(source: SourceRow) -> dict[str, Any]:
    return source.scanned or {"stamp": source.stamp, "digest": source.digest}


def _segments(items: Iterator[Any]) -> Iterator[list[Any]]:
    while some := list(itertools.islice(items, chunk_size.ROWS)):
        yield some
