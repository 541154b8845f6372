"""The rows that a task has made, on their way from parts into columns.

A part is a dict of new cells, or a list of such dicts: none for a row that was dropped, and
several for a row that was split.
"""

import base64
import functools
import itertools
import pickle
import tempfile
import zlib
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import orjson

from ...storage import cells
from ...storage.formats.column_types import MadeType
from ...storage.formats.flat_parts import flat_columns
from ...storage.formats.tables import as_text
from ...storage.inputs.table import Frame, as_list, length_of, taken
from ...storage.inputs.tables import cell_text
from .. import Members
from .pieces import SOURCE_ID, piece_id, refuse_taken_ids

ONE_ROW = -1
"""In place of a count, for a part that is a dict."""


class Layout(NamedTuple):
    """What it takes to find the parts in a file again."""

    format: str
    texts: list[str]
    """The new columns that hold text."""
    columns: dict[str, str | None]
    """The new columns, each with its dtype if it holds arrays."""
    counts: list[list[int]]
    """How many rows each member has, with how many members in a row have that many."""
    keys: list[str] | None
    """Of a shard's members."""
    uneven: dict[str, bool] | None = None
    """The new columns that some rows did not give, and whether the input has each."""

    def text(self) -> str:
        return base64.b64encode(zlib.compress(orjson.dumps(list(self)))).decode()

    @classmethod
    def of(cls, text: str | bytes) -> "Layout":
        return cls(*orjson.loads(zlib.decompress(base64.b64decode(text))))

    def each_count(self) -> Iterator[int]:
        return _each_count(self.counts)


def _each_count(counts: list[list[int]]) -> Iterator[int]:
    return (count for count, times in counts for _ in range(times))


class _Made(NamedTuple):
    """What some members have made, by column."""

    keys: Sequence[str]
    counts: list[int] | None
    """How many rows each member has. None if each is one dict."""
    columns: Frame
    lacking: dict[str, set[int]]
    """For each of the columns, the rows that do not give it. Gaps give nulls."""
    gaps: set[int]

    @property
    def starts(self) -> Sequence[int]:
        """The first row of each member, and the end of the last."""
        if self.counts is None:
            return range(len(self.keys) + 1)
        return list(itertools.accumulate(map(abs, self.counts), initial=0))


class MadeRows:
    """They wait in a spool, since the last of them may change a column's type."""

    def __init__(
        self, members: Members, text_columns: Collection[str], *, adds_sources: bool = False
    ) -> None:
        """With `adds_sources`, pieces bring a `source_id`, as if the input had that column."""
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        self.key_groups: list[Sequence[str]] = []
        self._text_columns, self._adds_sources = text_columns, adds_sources
        self.types: dict[str, MadeType] = {}
        self.counts: list[list[int]] = []
        self._shapes: set[tuple[str, ...]] = set()
        """The names that each row gives."""
        for keys, parts in members.chunks():
            pickle.dump(self._observe(keys, parts)[1:], self._spool, pickle.HIGHEST_PROTOCOL)
            self.key_groups.append(keys)
        self.size = self._spool.tell()
        """Roughly, in bytes."""
        self.has_split = any(count > 0 for count, _ in self.counts)
        if self.has_split:
            keys = functools.partial(itertools.chain.from_iterable, self.key_groups)
            refuse_taken_ids(keys, _each_count(self.counts), members.taken_ids)

    def _observe(self, keys: Sequence[str], parts: Sequence[bytes | None]) -> _Made:
        has_gaps = None in parts or b"" in parts
        if not (has_gaps or self._text_columns) and (flat := flat_columns(parts)):  # pyright: ignore
            self._count(None, len(parts))
            self._shapes.add(tuple(flat))
            for name, column in flat.items():  # The first cell tells the type of all.
                self.types.setdefault(name, MadeType(name)).observe(column[:1].to_pylist(), keys)
            return _Made(keys, None, flat, {}, set())
        filled = [part or b"{}" for part in parts] if has_gaps else parts
        made = cells.loads(b"[" + b",".join(filled) + b"]")  # pyright: ignore[reportArgumentType]
        rows, indexes, counts = made, range(len(made)), None
        if list in set(map(type, made)):
            counts = [ONE_ROW if type(each) is dict else len(each) for each in made]
            groups = [[each] if type(each) is dict else each for each in made]
            indexes = [index for index, group in enumerate(groups) for _ in group]
            rows = [row for group in groups for row in group]
        self._count(counts, len(made))
        gaps = {n for n, index in enumerate(indexes) if not parts[index]} if has_gaps else set()
        given = [row for n, row in enumerate(rows) if n not in gaps] if gaps else rows
        shapes = _shapes_of(given)
        self._shapes.update(shapes)
        owners = keys if counts is None else list(map(list(keys).__getitem__, indexes))
        columns, lacking = {}, {}
        for name in dict.fromkeys(itertools.chain.from_iterable(shapes)):
            columns[name] = self._column(name, [row.get(name) for row in rows])
            self.types.setdefault(name, MadeType(name)).observe(columns[name], owners)
            if any(name not in shape for shape in shapes):
                lacking[name] = {n for n, row in enumerate(rows) if name not in row} - gaps
        return _Made(keys, counts, columns, lacking, gaps)

    def _count(self, counts: list[int] | None, members: int) -> None:
        grouped = ((count, len(list(alike))) for count, alike in itertools.groupby(counts or ()))
        for count, times in grouped if counts else [(ONE_ROW, members)]:
            if not (self.counts and self.counts[-1][0] == count):
                self.counts.append([count, 0])
            self.counts[-1][1] += times

    def keeps_input_cells(self, name: str) -> bool:
        """Whether some row does not give the column, and so has the input's cell as it is."""
        return name not in self._text_columns and self._is_uneven(name)

    def _is_uneven(self, name: str) -> bool:
        return any(name not in each for each in self._shapes)

    def _column(self, name: str, column: list[Any]) -> list[Any]:
        return list(map(as_text, column)) if name in self._text_columns else column

    def _made(self) -> Iterator[_Made]:
        self._spool.seek(0)
        return (_Made(keys, *pickle.load(self._spool)) for keys in self.key_groups)

    def layout(self, format_: str, keys: list[str] | None, given: Container[str] = ()) -> str:
        """`given` are the input's columns."""
        texts = [name for name, each in self.types.items() if each.type == "string"]
        columns = {name: each.array_dtype for name, each in self.types.items()}
        uneven = {name: name in given for name in self.types if self._is_uneven(name)}
        return Layout(format_, texts, columns, self.counts, keys, uneven).text()

    def keys(self) -> list[str]:
        return [key for keys in self.key_groups for key in keys]

    def beside(self, frames: Iterable[Frame], id_column: str) -> Iterator[Frame]:
        """The input's rows with their new cells, up to the last member."""
        rest, frame, used = iter(frames), None, 0
        for made in self._made():
            first, starts = 0, made.starts
            while first < len(made.keys):
                while frame is None or used == length_of(frame):
                    if (frame := next(rest, None)) is None:
                        return
                    used = 0
                count = min(len(made.keys) - first, length_of(frame) - used)
                some = {name: column[used : used + count] for name, column in frame.items()}
                own, rows = range(first, first + count), range(starts[first], starts[first + count])
                yield self._joined(some, made, own, rows, id_column)
                first, used = first + count, used + count

    def _joined(self, frame: Frame, made: _Made, own: range, rows: range, id_column: str) -> Frame:
        """The `frame` has the input's rows for the members `own`, which have made the `rows`."""
        counts = made.counts[own.start : own.stop] if made.counts else [ONE_ROW] * len(own)
        if made.counts:
            frame = taken(frame, [n for n, count in enumerate(counts) for _ in range(abs(count))])
        ids: list[str] = []
        if self.has_split:
            keys = made.keys[own.start : own.stop]
            ids, sources = _ids_and_sources(keys, counts, frame.get(id_column))
            frame[id_column] = ids
            if self._adds_sources:
                frame.setdefault(SOURCE_ID, sources)
        for name in self.types:
            is_given = name in made.columns
            column = made.columns[name][rows.start : rows.stop] if is_given else [None] * len(rows)
            lacking = made.lacking.get(name) if is_given else set(rows) - made.gaps
            if lacking and name in frame:
                old = self._column(name, as_list(frame[name]))
                column = [
                    o if n in lacking else c for n, c, o in zip(rows, column, old, strict=True)
                ]
            frame[name] = column
        if self.has_split and id_column in self.types:  # Some rows have returned a new id.
            returned = map(cell_text, as_list(frame[id_column]))
            frame[id_column] = [new or old for new, old in zip(returned, ids, strict=True)]
        return frame

    def close(self) -> None:
        self._spool.close()


def _shapes_of(rows: list[dict[str, Any]]) -> Collection[tuple[str, ...]]:
    """The names that the rows give. Mostly all give the same, which is quicker to check."""
    if rows and set(map(len, rows)) == {len(set().union(*rows))}:
        return [tuple(rows[0])]
    return dict.fromkeys(map(tuple, rows))


def _ids_and_sources(
    keys: Sequence[str], counts: list[int], id_cells: Any
) -> tuple[list[str], list[str]]:
    """For each row that some members have made: its id, and that of the row it came from."""
    pairs = zip(keys, counts, strict=True)
    rows = [(key, id_) for key, count in pairs for id_ in _ids_of(key, count)]
    given = [None] * len(rows) if id_cells is None else map(cell_text, as_list(id_cells))
    sources = [_own_id(key, cell) for (key, _), cell in zip(rows, given, strict=True)]
    ids = [own if id_ == key else id_ for (key, id_), own in zip(rows, sources, strict=True)]
    return ids, sources


def _own_id(key: str, cell: str | None) -> str:
    """The key of a row that repeats an id has the row's number too."""
    return cell if cell and key.startswith(f"{cell} (row ") else key


def _ids_of(key: str, count: int) -> list[str]:
    return [key] if count == ONE_ROW else [piece_id(key, number) for number in range(count)]
