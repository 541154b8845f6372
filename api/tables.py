"""A job's output as an Arrow table."""

import collections
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..common.errors import InputError
from ..db import Ledger, writes
from ..db.rows import JobRow
from ..db.schema import State
from ..scheduler import audit
from ..storage.inputs.datasets import TableOpener
from ..storage.inputs.table import Frame
from ..storage.inputs.tables import suffix_of
from ..storage.inputs.text import read_lines
from ..storage.outputs.table_writer import as_text
from ..storage.paths import remap


def table_files(ledger: Ledger, job: JobRow) -> list[Path]:
    """Its table, or the shards that hold its rows. No files, if it writes one for each record."""
    own = ledger.read(writes.of_job, job.id)
    files = [remap(write.location) / write.path for write in own if write.file_recipe]
    for write in own:
        is_rewritten = write.is_whole_table and write.file_checksum != write.checksum
        if is_rewritten or write.file_recipe not in (None, job.recipe):
            raise InputError(f"Another job has replaced {write.path}. Run job {job.id} again.")
    if own and not files and own[0].is_whole_table:
        raise InputError(f"Job {job.id} has not written {own[0].path}. See `batchmill status`.")
    for file in files:
        if not file.is_file():
            raise InputError(f"{file} is missing. Run job {job.id} again.")
    return sorted(files)


def arrow_table(ledger: Ledger, job: JobRow) -> Any:
    import pyarrow

    if not (files := table_files(ledger, job)):
        done = (row for row in audit.manifest(ledger, job) if row.state == State.DONE and row.path)
        pairs = [{"id": row.key, "path": row.path} for row in done]
        return pyarrow.Table.from_pylist(pairs, pyarrow.schema({"id": "string", "path": "string"}))
    if suffix_of(files[0]) in ("tar", "safetensors"):
        raise InputError(f"Job {job.id} wrote {files[0].suffix} shards. Read them as such.")
    return pyarrow.concat_tables(_tables_in(files), promote_options="permissive")


def _tables_in(files: list[Path]) -> Iterator[Any]:
    import pyarrow

    for file in files:
        table = TableOpener("utf-8", quotes="csv").open(file)
        if (schema := table.arrow_schema()) is not None:
            batches = (
                pyarrow.record_batch(list(f.values()), schema=schema) for f in table.frames([])
            )
            yield pyarrow.Table.from_batches(batches, schema)
        elif table.format == "lines":
            yield pyarrow.table({"text": list(read_lines(file, "utf-8"))})
        else:
            yield from _typed(list(table.frames([])))


def _typed(frames: list[Frame]) -> list[Any]:
    """A column whose cells are of several types becomes text, as it does in Parquet."""
    import pyarrow

    from ..storage.outputs.column_types import ColumnType, for_arrow

    types: dict[str, ColumnType] = collections.defaultdict(ColumnType)
    for frame in frames:
        for name, column in frame.items():
            types[name].observe(for_arrow(column))
    return [
        pyarrow.table({n: types[n].array(for_arrow(column), as_text) for n, column in f.items()})
        for f in frames or [{}]
    ]
