"""Rows, versions and their differences, for a terminal or as JSON."""

import dataclasses
import shutil
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import orjson
from rich.filesize import decimal

from ..api import Diff, Row, Version
from ..api.display import in_words, moment, spread_in_words
from ..scheduler.versions.changes import Spread, are_equal
from ..storage.formats.tables import json_line
from .terminal import table

_EDIT_LINES, _NARROWEST = 24, 100


def row_lines(rows: Sequence[Row], *, is_whole: bool = False) -> Iterator[str]:
    """Unless `is_whole`, a cell is cut to two lines."""
    most = 10**9 if is_whole else 2 * max(shutil.get_terminal_size().columns, _NARROWEST)
    for row in rows:
        yield row.id + (f"  {row.state}: {row.reason}" if row.reason else "")
        old, new = row.published, row.results if row.published is None else row.cells()
        cells = [(name, in_words(cell, most)) for name, cell in row.inputs.items()]
        compared = list((row.survivor or {}).values())[1:]
        cells += [("resembles", in_words(cell, most)) for cell in compared]
        for name in new | (old or {}):
            text = in_words(new[name], most) if name in new else "(none)"
            if old is not None and not (
                name in old and name in new and are_equal(old[name], new[name])
            ):
                was = in_words(old[name], most) if name in old else "(none)"
                if was == text and type(old.get(name)) is not type(new.get(name)):
                    was, text = repr(old.get(name)), repr(new.get(name))
                text = f"{was} → {text}"
            cells.append((name, text))
        width = max((len(name) for name, _ in cells), default=0)
        yield from (f"  {name:{width}}  {text}" for name, text in cells)
        yield from (f"    {line}" for line in (row.traceback or "").splitlines())


def version_lines(versions: Sequence[Version], *, is_whole: bool) -> Iterator[str]:
    header, *lines = table(
        ["version", "when", "state", "rows", "size", "changed"],
        [
            [
                *(each.number, moment(each.created_at)),
                each.state + ("" if each.is_kept else ", results not kept"),
                *(f"{each.rows:,}", decimal(each.bytes), ", ".join(each.changes)),
            ]
            for each in versions
        ],
    )
    yield header
    for line, version in zip(lines, versions, strict=True):
        yield line
        yield from [f"    used {version.usage}"] if version.usage else []
        yield from (f"    {each}" for each in version.edit[: None if is_whole else _EDIT_LINES])
        if not is_whole and len(version.edit) > _EDIT_LINES:
            yield "    … --all shows the rest"


def diff_lines(found: Diff) -> Iterator[str]:
    yield found.summary()
    for column in found.columns:
        only = f", only in {getattr(found, column.only_in)}" if column.only_in else ""
        yield f"{column.name}: {column.changed:,} changed ({column.share:.1%}){only}"
        if pairs := [] if only else column.labels + column.shapes:
            cells = [[in_words(old), in_words(new), f"{n:,}"] for old, new, n in pairs]
            yield from (f"  {line}" for line in table(["from", "to", "rows"], cells))
        for title, spread in {
            "new minus old": column.differences,
            "cosine": column.cosines,
        }.items():
            yield from [f"  {title}: {spread_in_words(spread)}"] if spread else []
    yield from ["Examples:", *row_lines(found.examples)] if found.examples else []


def as_data(value: Any) -> Any:
    """Cells are written as in a JSON output, and a file as its path."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, Row | Spread):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {name: as_data(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_data, value))
    if isinstance(value, str | int | None):
        return value
    return (
        str(value) if hasattr(value, "read_bytes") else orjson.loads(json_line([("", value)]))[""]
    )
