"""Rows from JSON: listed, one to a line, keyed by id, stored by column, or wrapped in an object."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, cast

from ...common.errors import InputError
from .columns import ABSENT, Column, Row, cell_in, missing_column, names_within
from .json_values import plain, read_values
from .remarks import remark

# If none of this many first items has the columns, a flag is wrong, and not just some rows.
_SAMPLED_ITEMS = 1000
_KEY_NAMES = ("id", "key")
_AS_THEY_ARE = {str, int}


class JsonTable:
    def __init__(self, path: Path, columns: Sequence[Column], names: Sequence[str]) -> None:
        """`names` are the column names, for rows that are lists."""
        self._path, self._columns, self._names = path, columns, names
        self._spelled: set[str] = set()
        """The wanted names that some row has exactly. Another spelling is then another column."""

    def rows(self, encoding: str, *, is_lines: bool) -> Iterator[Row]:
        items = self._items(encoding, is_lines)
        head: list[tuple[int | None, Any]] = []
        for line, item in itertools.islice(items, _SAMPLED_ITEMS):
            head.append((line, item))
            if self._is_row(item):
                break
        else:
            if head:
                first = head[0][1]
                names = names_within("", first) if type(first) is dict else first
                is_list = type(first) is list
                names = names if is_list or type(first) is dict else ()
                raise missing_column(self._path, self._columns, names, may_be_data=is_list)
        wanted = [column.name for column in self._columns]
        head += itertools.islice(items, _SAMPLED_ITEMS if self._is_respelled(head) else 0)
        for _, item in head:
            self._spelled.update(item.keys() & wanted if type(item) is dict else ())
        id_name = next((column.name for column in self._columns if column.is_id), "id")
        for line, item in itertools.chain(head, items):
            try:
                values = [item[name] for name in wanted]
            except (KeyError, TypeError):
                if (item := self._as_object(item)) is None:
                    yield Row(line, [None] * len(wanted), (), (), "the item is not a JSON object")
                    continue
                values = [None if value is ABSENT else value for value in self._values(item)]
            if not _AS_THEY_ARE.issuperset(map(type, values)):
                values = list(map(_for_column, values, self._columns))
            if type(id_ := item.get(id_name)) is Decimal and _is_changed_by_float(id_):
                item = item | {id_name: str(id_)}  # As a float, 1.10 would be the id 1.1.
            yield Row(line, values, cast(Any, item), map(plain, item.values()))

    def _is_respelled(self, head: list[tuple[int | None, Any]]) -> bool:
        """Whether the first row has a wanted column, but not under its exact name."""
        item = self._as_object(head[-1][1] if head else None) or {}
        others = (column for column in self._columns if column.name not in item)
        return any(self._value(item, column) is not ABSENT for column in others)

    def _items(self, encoding: str, is_lines: bool) -> Iterator[tuple[int | None, Any]]:
        values = read_values(self._path, encoding)
        first = list(itertools.islice(values, 2))
        if not (first or is_lines):
            raise InputError(f"{self._path} is empty, which is malformed JSON. Repair the file.")
        only = first[0][1] if len(first) == 1 else None
        is_flat = type(only) is dict and not {dict, list} & set(map(type, only.values()))
        if len(first) == 1 and not (is_lines and (is_flat or self._is_row(only))):
            return ((None, item) for item in self._unwrap(only))
        return itertools.chain(first, values)

    def _unwrap(self, document: Any) -> Iterable[Any]:
        """Find the rows in a file that is one JSON value."""
        if isinstance(document, list | Iterator):
            return document
        if type(document) is not dict:
            return [document]
        if (rows := _from_columns(document)) and self._has_rows(rows):
            return rows
        if self._is_row(document):
            remark("JSON files read as a single record, since their object has the columns")
            return [document]
        if (rows := self._from_keys(document)) and self._has_rows(rows):
            return rows
        tables = dict(self._tables_within("", document))
        if len(tables) > 1:
            raise InputError(
                f"{self._path} has such rows in several places ({', '.join(list(tables)[:5])}). "
                "Save each one that you want as a file of its own."
            )
        if tables:
            return tables.popitem()[1]
        # No rows were found. Return what looks most like a table, so that the error lists its
        # columns.
        lists = [part for part in document.values() if type(part) is list and part]
        return max(lists, key=len, default=rows or [document])

    def _tables_within(self, place: str, wrapper: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        for key, part in wrapper.items():
            if type(part) is list and self._has_rows(part):
                yield place + key, part
            elif type(part) is dict:
                found = (_from_columns(part), self._from_keys(part, texts=False))
                if rows := next(filter(self._has_rows, found), None):
                    yield place + key, rows
                else:
                    yield from self._tables_within(f"{place}{key}.", part)

    def _from_keys(self, document: dict[str, Any], *, texts: bool = True) -> list[Any]:
        """Rows from an object keyed by id, whose values are objects or texts.

        The key goes into an id column that the rows do not have yet.
        """
        kinds = set(map(type, document.values())) - {type(None)}
        ids = [column for column in self._columns if column.is_id]
        # An object with some of the columns is a row that lacks the others.
        is_row = any(value is not ABSENT for value in self._values(document))
        if texts and kinds == {str} and not is_row:
            remark("JSON objects read as texts, each under its id")
            name = ids[0].name if ids else _KEY_NAMES[0]
            return [{name: key, self._columns[0].name: text} for key, text in document.items()]
        if kinds != {dict}:
            return []
        first = next(row for row in document.values() if row is not None)
        named = [*ids, *(Column(name, "") for name in _KEY_NAMES)]
        free = next((c.name for c in named if self._value(first, c) is ABSENT), _KEY_NAMES[-1])
        return [{free: key, **(row or {})} for key, row in document.items()]

    def _has_rows(self, items: list[Any]) -> bool:
        return any(map(self._is_row, items[:_SAMPLED_ITEMS]))

    def _is_row(self, item: Any) -> bool:
        if (item := self._as_object(item)) is None:
            return False
        pairs = zip(self._columns, self._values(item), strict=True)
        return not any(column.required and value is ABSENT for column, value in pairs)

    def _as_object(self, item: Any) -> dict[str, Any] | None:
        if type(item) is list and len(item) == len(self._names) > 0:
            return dict(zip(self._names, item, strict=True))
        if type(item) is str and len(self._names) == 1:
            return {self._names[0]: item}
        return item if type(item) is dict else None

    def _values(self, item: dict[str, Any]) -> list[Any]:
        return [self._value(item, column) for column in self._columns]

    def _value(self, item: dict[str, Any], column: Column) -> Any:
        if column.name in self._spelled:
            return item.get(column.name, ABSENT)
        return cell_in(item, column, self._path)


def _from_columns(document: dict[str, Any]) -> list[Any]:
    """Rows from an object of columns: lists of one length, or pandas' default or "split" layout."""
    names, columns = list(document), list(document.values())
    if not columns or not all(type(column) is type(columns[0]) for column in columns):
        return []
    is_split = {"columns", "data"} <= set(names) <= {"columns", "data", "index"}
    if type(columns[0]) is list and is_split:
        names, rows = list(map(str, document["columns"])), document["data"]
        if (index := document.get("index")) and index != list(range(len(rows))):
            names = ["index", *names]
            rows = ([i, *row] for i, row in zip(index, rows, strict=False))
    elif type(columns[0]) is list and len(set(map(len, columns))) == 1:
        rows = zip(*columns, strict=True)
    elif type(columns[0]) is dict and all(c.keys() == columns[0].keys() for c in columns):
        rows = ([column[index] for column in columns] for index in columns[0])
    else:
        return []
    return [
        dict(zip(names, row, strict=False)) if isinstance(row, list | tuple) else row
        for row in rows
    ]


def _is_changed_by_float(number: Decimal) -> bool:
    return "E" not in str(number) and str(number) != repr(float(number))


def _for_column(value: Any, column: Column) -> Any:
    if column.is_id and type(value) is Decimal and "E" not in str(value):
        return str(value)
    return plain(value)
