"""A manifest, or the changed rows of a diff, as a table."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..api import Diff, ManifestRow, Row
from ..api.job import open_ledger
from ..common.errors import InputError
from ..common.wording import inert
from ..db import jobs
from ..scheduler.versions.results import absent
from ..storage.formats.tables import is_table_name, table_bytes
from ..storage.inputs.tables import suffix_of
from ..storage.paths import absolute

# What a spreadsheet would run as a formula, or read as another number than it shows.
_NOT_TEXT = re.compile(r"\s*[=+\-@]|'|0\d+$|\d{12,}$|\d+[eE]\d+$")
_TYPES = dict.fromkeys(ManifestRow._fields, "string") | {"bytes": "int64", "adopted": "bool"}


def write_manifest(rows: Iterator[ManifestRow], output: Path | None, kind: str | None) -> None:
    kind = kind or (output.suffix.lower().removeprefix(".") if output else "csv")
    if kind not in ("csv", "jsonl", "parquet"):
        raise InputError(f"The name {output} does not tell a format. Pass --format.")
    if kind == "parquet" and output is None and sys.stdout.isatty():
        raise InputError("Parquet is not for a terminal. Pass --output manifest.parquet.")
    header = ManifestRow._fields
    values = (map(_for_a_spreadsheet, row) for row in rows) if kind == "csv" else rows
    named = (list(zip(header, row, strict=True)) for row in values)
    with replacing(output) if output else contextlib.nullcontext(sys.stdout.buffer) as file:
        file.writelines(table_bytes(f"manifest.{kind}", named, header=header, types=_TYPES))


def write_changed_rows(found: Diff, output: Path) -> None:
    """Each row has its id and inputs, and each column as NAME_old and NAME_new."""
    if not is_table_name(output.name):
        raise InputError(f"{output} names no table. Name a .parquet, .jsonl, .csv or .xlsx file.")
    is_for_a_spreadsheet = suffix_of(output) in ("csv", "tsv")

    def saved(cell: Any) -> Any:
        cell = str(cell) if hasattr(cell, "read_bytes") else cell
        if is_for_a_spreadsheet and isinstance(cell, str) and _NOT_TEXT.match(cell):
            return f"'{cell}"
        return cell.tolist() if isinstance(cell, np.ndarray) else cell

    def cells_of(row: Row) -> list[tuple[str, Any]]:
        sides = {"old": row.published or {}, "new": row.cells()}
        both = {
            f"{column.name}_{side}": cells.get(column.name, absent(column.name))
            for column in found.columns
            for side, cells in sides.items()
        }
        return [(name, saved(cell)) for name, cell in ({"id": row.id} | row.inputs | both).items()]

    with replacing(output) as file:
        rows = map(cells_of, found.changed_rows())
        file.writelines(table_bytes(output.name, rows, header=() if found.changed else ["id"]))


def refuse_known_file(path: Path, ledger: str | None) -> None:
    for job in open_ledger(ledger, create=False).read(jobs.newest_first):
        if str(absolute(path)) in (job.output, *(job.inputs or ())):
            raise InputError(f"{path} is the input or output of job {job.id}. Name a new file.")


def _for_a_spreadsheet(value: object) -> str | None:
    if value is None:
        return None
    return f"'{inert(value)}" if _NOT_TEXT.match(str(value)) else inert(value)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("wb") as file:
            yield file
        draft.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Check --output.") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
