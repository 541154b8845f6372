"""DataFrames, Arrow tables and `datasets.Dataset`s, saved so that a job can outlive its process."""

import contextlib
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs

from ...common.errors import InputError
from ..digests import checksum

SNAPSHOTS = ".snapshots"
"""Ends the name of a folder that has a folder of snapshots for each SQL input."""
_FOLDER = "in-memory"
_KEPT_SECONDS = 30 * 24 * 3600
_ROWS_PER_BATCH = 1000


def is_in_memory(value: object) -> bool:
    return hasattr(type(value), "__arrow_c_stream__") or _is_dataset(value)


def _is_dataset(value: object) -> bool:
    return hasattr(type(value), "with_format") and hasattr(type(value), "features")


def is_saved_copy(location: object) -> bool:
    return Path(str(location)).parent.parts[-2:] == ("batchmill", _FOLDER)


def is_snapshot(location: object) -> bool:
    return Path(str(location)).parent.parent.name.endswith(SNAPSHOTS)


def lasting_name(location: Any) -> str:
    """A copy has a new path after each edit, and is still the same input."""
    if is_snapshot(location):
        return Path(str(location)).parent.name
    return "the input" if is_saved_copy(location) else str(location)


def save_copy(data: Any) -> Path:
    """Save data to the cache folder.

    The file is named by its digest, so it never changes under a job.
    """
    import pyarrow

    folder = platformdirs.user_cache_path("batchmill") / _FOLDER
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f".{secrets.token_hex(8)}"
    try:
        schema, batches = _batches_of(data)
        with pyarrow.ipc.new_stream(str(draft), schema) as writer:
            for batch in batches:
                writer.write(batch)
        copy = folder / f"{checksum(draft).digest}.arrow"
        draft.replace(copy)
    except (pyarrow.ArrowException, ValueError) as error:
        raise InputError(
            f"The input does not fit an Arrow table ({error}). Give each column one type."
        ) from error
    finally:
        draft.unlink(missing_ok=True)
    _remove_old_copies(folder)
    return copy


def _batches_of(data: Any) -> tuple[Any, Iterator[Any]]:
    import pyarrow

    if _is_dataset(data):
        schema = data.features.arrow_schema
        tables = data.with_format("arrow").iter(_ROWS_PER_BATCH)
        return schema, (table.cast(schema) for table in tables)
    # Arrow keeps a RangeIndex only as metadata, which becomes wrong once rows are dropped. So any
    # range but the default one is saved as a column.
    index: Any = getattr(data, "index", None)
    if hasattr(index, "step") and (index.start, index.step, index.name) != (0, 1, None):
        data = pyarrow.Table.from_pandas(data, preserve_index=True)
    table = pyarrow.table(data)
    return table.schema, iter(table.to_batches(_ROWS_PER_BATCH))


def _remove_old_copies(folder: Path) -> None:
    for entry in os.scandir(folder):
        with contextlib.suppress(OSError):
            if time.time() - entry.stat().st_mtime > _KEPT_SECONDS:
                os.unlink(entry)
