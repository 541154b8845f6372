"""A job's output as an Arrow table."""

import collections
from pathlib import Path
from typing import Any

from ..common.errors import InputError
from ..db import Ledger, runs, writes
from ..db.paging import with_members
from ..db.rows import JobRow, WriteRow
from ..db.schema import State
from ..outputs.manifest import manifest
from ..outputs.tables.published import Published
from ..storage.formats.tables import as_text
from ..storage.inputs.datasets import TableOpener
from ..storage.inputs.table import Frame
from ..storage.inputs.tables import suffix_of
from ..storage.inputs.text import read_lines
from ..storage.paths import remap


def _written_files(ledger: Ledger, job: JobRow) -> dict[Path, WriteRow]:
    """Its table, or the shards that hold its rows. No files, if it writes one for each record."""
    own = ledger.read(writes.of_job, job.id)
    files = {remap(write.location) / write.path: write for write in own if write.file_recipe}
    for write in own:
        is_rewritten = write.is_whole_table and write.file_checksum != write.checksum
        if is_rewritten or write.file_recipe not in (None, job.recipe):
            raise InputError(f"Another job has replaced {write.path}. Run job {job.id} again.")
    if own and not files and own[0].is_whole_table:
        raise InputError(f"Job {job.id} has not written {own[0].path}. See `batchmill status`.")
    for file in files:
        if not file.is_file():
            raise InputError(f"{file} is missing. Run job {job.id} again.")
    return dict(sorted(files.items()))


def arrow_table(ledger: Ledger, job: JobRow, *, partial: bool) -> Any:
    import pyarrow

    if not (files := _written_files(ledger, job)):
        done = (row for row in manifest(ledger, job) if row.state == State.DONE and row.path)
        pairs = [{"id": row.key, "path": row.path} for row in done]
        return pyarrow.Table.from_pylist(pairs, pyarrow.schema({"id": "string", "path": "string"}))
    tables = []
    for file, write in files.items():
        if suffix_of(file) in ("tar", "safetensors"):
            raise InputError(f"Job {job.id} wrote {file.suffix} shards. Read them as such.")
        is_own = {} if write.is_whole_table else _ownership(ledger, job, write, partial)
        tables += (_own_rows(table, is_own, file) for table in _tables_in(file))
    return pyarrow.concat_tables(tables, promote_options="permissive")


def _ownership(ledger: Ledger, job: JobRow, write: WriteRow, partial: bool) -> dict[str, bool]:
    """For each key in a shard, whether it has this job's current result.

    A shard also holds the rows of other jobs, and of records that have left the input.
    """
    done_runs = [r for r in ledger.read(runs.of_shard, job.id, write.id) if r.state == State.DONE]
    done = {m.key: m.digest for _, members in with_members(ledger, done_runs) for m in members}
    rows = Published(ledger, write.id).rows.values()
    is_own = {info.key: done.get(info.key) == info.digest for info in rows}
    if not partial and (lost := [key for key in done if not is_own.get(key)]):
        raise InputError(
            f'Another job has replaced the row "{lost[0]}" in {write.path}. Run job {job.id} again.'
        )
    return is_own


def _own_rows(table: Any, is_own: dict[str, bool], file: Path) -> Any:
    import pyarrow

    if all(is_own.values()):
        return table
    if "id" not in table.column_names:
        raise InputError(
            f'{file} also has rows that are not this job\'s, and no column "id" to tell them by. '
            "Read the file itself."
        )
    ids = table["id"].cast("string").to_pylist()
    # A row that was split from a record has the id KEY#0, KEY#1 and so on.
    unsplit, kept = set(ids), []
    for id_ in ids:
        parent = id_.rpartition("#")[0]
        keys = [id_] if parent in unsplit and id_ in is_own else [id_, parent]
        owned = {is_own[key] for key in keys if key in is_own}
        if len(owned) > 1:
            raise InputError(
                f'In {file}, "{id_}" may be a record or a row split from "{parent}", and only one '
                'of them is this job\'s. Run the job with --prune, or use ids without "#".'
            )
        kept.append(True in owned)
    return table.filter(pyarrow.array(kept, pyarrow.bool_()))


def _tables_in(file: Path) -> list[Any]:
    import pyarrow

    table = TableOpener("utf-8", quotes="csv").open(file)
    if (schema := table.arrow_schema()) is not None:
        batches = (pyarrow.record_batch(list(f.values()), schema=schema) for f in table.frames([]))
        return [pyarrow.Table.from_batches(batches, schema)]
    if table.format == "lines":
        return [pyarrow.table({"text": list(read_lines(file, "utf-8"))})]
    return _typed(list(table.frames([])))


def _typed(frames: list[Frame]) -> list[Any]:
    """A column whose cells are of several types becomes text, as it does in Parquet."""
    import pyarrow

    from ..storage.formats.column_types import ColumnType

    types: dict[str, ColumnType] = collections.defaultdict(ColumnType)
    for frame in frames:
        for name, column in frame.items():
            types[name].observe(column)
    return [
        pyarrow.table({n: types[n].array(column, as_text) for n, column in f.items()})
        for f in frames or [{}]
    ]
