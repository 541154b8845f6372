"""The row types are written apart from the tables and the queries, and must agree with both."""

import typing
from types import NoneType, UnionType

import pytest
from sqlalchemy import JSON, Column
from toy_tasks import Shout, ShoutTable

from batchmill import api
from batchmill.cli.report import render
from batchmill.db import jobs, records, rows, scans, shards, stored_files, writes
from batchmill.db.rows import TypedRow

KINDS = {
    kind
    for name, kind in vars(rows).items()
    if isinstance(kind, type) and issubclass(kind, TypedRow) and not name.startswith("_")
} - {TypedRow}
# Columns that may be NULL in their table, but not in the rows of these queries.
NEVER_NULL = {
    rows.RecordRow: {"key"},
    rows.RunRow: {"chunk_id", "shard_id", "members"},
    rows.ResultRow: {"result"},
    rows.AttemptRow: {"record_ids"},
    rows.ClosedAttemptRow: {"closed_at"},
    rows.ShardTypesRow: {"own_types", "written_types"},
    rows.TroubledWriteRow: {"trouble", "message"},
}


@pytest.fixture
def queries(monkeypatch):
    """For each row type, the columns of each query that has given such rows."""
    found = {}

    def noting(kind, db, query, **values):
        found.setdefault(kind, []).append(dict(query.exported_columns.items()))
        return db.execute(query, values)

    monkeypatch.setattr(TypedRow, "_execute", classmethod(noting))
    return found


def use_every_row_type(mill):
    mill.shout(3)
    render(api.run(Shout(input=mill.input, output=mill.output), workers=0))
    job = api.run(ShoutTable(input=mill.input, output=mill.folder / "all.txt"), workers=0)
    for query, *arguments in [
        (jobs.on_queues, ["cpu"]),
        (jobs.progress_of, [1]),
        (scans.numberings_in, 1),
        (shards.types_in, 1, ""),
        (stored_files.of_keys, 1, ["r0"]),
        (records.by_key, 1, ["r0"]),
        (writes.held_by, 1, ""),
        (writes.in_trouble, 1),
    ]:
        job.ledger.read(query, *arguments)


def test_each_row_type_has_the_columns_of_its_queries(mill, queries):
    use_every_row_type(mill)
    assert queries.keys() >= KINDS
    for kind, selections in queries.items():
        hints = typing.get_type_hints(kind)
        # Only `records.page` selects fewer, and then no others.
        whole = [max(selections, key=len)] if kind is rows.RecordRow else selections
        assert all(columns.keys() == hints.keys() for columns in whole), kind
        for name, column in whole[0].items():
            hint = hints[name]
            options = typing.get_args(hint) if isinstance(hint, UnionType) else (hint,)
            if hint is not NoneType and not isinstance(column.type, JSON):
                assert column.type.python_type in options, (kind, name)
            if isinstance(column, Column) and column.nullable:
                assert NoneType in options or name in NEVER_NULL.get(kind, ()), (kind, name)
