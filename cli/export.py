"""A manifest as CSV, JSON Lines or Parquet."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ..api import ManifestRow
from ..common.errors import InputError
from ..storage.formats.tables import table_bytes
from .terminal import inert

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
