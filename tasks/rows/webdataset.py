"""Rows in WebDataset shards. Images, audio and arrays are members, and the rest is KEY.json."""

import contextlib
import io
import itertools
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from ...storage.formats import tar
from ...storage.formats.tables import json_line
from ...storage.inputs.media import kind_by_name, suffix_by_content
from ...storage.inputs.table import as_list
from .. import Members
from ..contract.task import Cells
from .results import Layout, MadeRows

FORMAT = "tar"
# Their members are KEY.jpg, as trainers expect, and any other column's are KEY.column.jpg.
_UNNAMED = ("image", "audio")


def write_shard(members: Members, text_columns: Collection[str]) -> Iterator[bytes]:
    with contextlib.closing(MadeRows(members, text_columns)) as results:
        members.layout = results.layout(FORMAT, results.keys())
        yield tar.head(f"{members.label()}\n{members.layout}")
        if not any(count for count, _ in results.counts):
            yield tar.no_member()
        for frame in results.beside(({"id": list(keys)} for keys in results.key_groups), "id"):
            names = list(dict.fromkeys(["id", *results.types]))
            for cells in zip(*(as_list(frame[name]) for name in names), strict=True):
                yield from _sample(dict(zip(names, cells, strict=True)))
        yield tar.END


def _sample(row: Cells) -> Iterator[bytes]:
    key, files = tar.escaped(str(row["id"])), []
    for name, cell in list(row.items()):
        if not (file := _as_file(cell)):
            continue
        suffix, content = file
        is_unnamed = name in _UNNAMED and kind_by_name(suffix) == name
        files.append((key + ("" if is_unnamed else f".{tar.escaped(name)}") + suffix, content))
        if isinstance(cell, dict):
            row[name] = cell.get("path")
        else:
            del row[name]
    for name, content in [(f"{key}.json", json_line(list(row.items()))), *files]:
        yield from tar.member(name, content)


def _as_file(cell: Any) -> tuple[str, bytes] | None:
    """Its suffix and content, unless JSON is to hold it."""
    if isinstance(cell, np.ndarray):
        np.save(array := io.BytesIO(), cell)
        return ".npy", array.getvalue()
    is_media = isinstance(cell, dict) and cell.keys() == {"bytes", "path"}
    content, name = (cell["bytes"], str(cell["path"])) if is_media else (cell, "")
    if not isinstance(content, bytes):
        return None
    suffix = Path(name).suffix.lower() if kind_by_name(name) else suffix_by_content(content)
    return (suffix, content) if suffix else None


def label_and_layout(shard: Path) -> tuple[str, ...]:
    return (tar.comment_in(shard) or "").partition("\n")[::2]


def rows_in(shard: Path, layout: Layout) -> Iterator[Cells]:
    for _, files in itertools.groupby(tar.members_in(shard), lambda f: f[0].partition(".")[0]):
        (_, fields), *others = files
        row = json.loads(fields)
        for name, content in others:
            _, *column, suffix = name.split(".")
            name = unquote(column[0]) if column else kind_by_name(f".{suffix}") or ""
            if suffix == "npy":
                row[name] = np.load(io.BytesIO(content))
            else:
                row[name] = {"bytes": content, "path": row[name]} if name in row else content
        yield {name: row[name] for name in layout.columns}
