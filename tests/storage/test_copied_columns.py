"""A Parquet table takes the columns of a large Parquet input as they are encoded.

The inputs here have zstd and new columns get Snappy, which tells what was copied.
"""

import datetime
import decimal
import io
import random
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchmill import api
from batchmill.common import chunk_size
from batchmill.common.errors import InputError, ScanError
from batchmill.storage.formats import parquet_copying, thrift
from batchmill.tasks import Drop, task

ROWS = 300
USUAL_LEAST = parquet_copying._LEAST_BYTES_PER_FOOTER_BYTE


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(mill, monkeypatch):
    monkeypatch.chdir(mill.folder)
    monkeypatch.setattr(chunk_size, "ROWS", 16)
    monkeypatch.setattr(parquet_copying, "_LEAST_BYTES_PER_FOOTER_BYTE", 0)


def rows(first=0):
    numbers = range(first, first + ROWS)
    day = datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC)
    return pa.table(
        {
            "id": [f"k{n}" for n in numbers],
            "tags": [[{"a.b": n, "c": [str(n)] * (n % 3)}] if n % 5 else None for n in numbers],
            "text": [f"row {n}" + " ä" * (n % 7) for n in numbers],
            "kind": pa.array([f"kind {n % 4}" for n in numbers]).dictionary_encode(),
            "blob": [random.Random(n).randbytes(n % 50) for n in numbers],
            "when": [day + datetime.timedelta(n) for n in numbers],
            "price": [decimal.Decimal(n) / 4 for n in numbers],
            "hash": pa.array([2**64 - 10 - n for n in numbers], "uint64"),
            "pairs": pa.array([[("n", n)] for n in numbers], pa.map_(pa.string(), pa.int32())),
            "nothing": pa.nulls(ROWS),
        }
    )


def save(table, file="in.parquet", **settings):
    pq.write_table(table, file, **{"compression": "zstd", "row_group_size": 70} | settings)


def run(last):
    job = api.run(last, workers=0)
    assert job.outcome.exit_code == 0, job.outcome.why
    assert not job.verify().damaged


def copied(file):
    group = pq.read_metadata(file).row_group(0)
    chunks = map(group.column, range(group.num_columns))
    return {c.path_in_schema.partition(".")[0] for c in chunks if c.compression == "ZSTD"}


def assert_has(file, expected):
    assert pq.read_table(file).to_pylist() == expected


def with_words(table):
    return [row | {"words": len(row["text"].split())} for row in table.to_pylist()]


@task
def words(text):
    return {"words": len(text.split())}


@task
def shouts(text, words):
    return {"text": text.upper(), "parts": [{"n": words}]} if words > 3 else {"parts": []}


@task
def drops_long(words):
    return {"is_short": True} if words < 8 else Drop("long")


@task
def evens_out(id):
    """As many rows leave as come, but not the same."""
    return {"k0": [], "k1": [{"n": 1}, {"n": 2}]}.get(id, {"n": 0})


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"row_group_size": 1000, "data_page_size": 64, "write_batch_size": 8},
        {"write_page_index": True, "write_page_checksum": True, "data_page_version": "2.0"},
        {"use_dictionary": False, "write_statistics": False},
    ],
)
def test_copied_columns_give_the_table_that_encoding_them_gives(settings, monkeypatch):
    save(table := rows(), **settings)
    run(words(input="in.parquet", output="copied.parquet"))
    monkeypatch.setattr(parquet_copying, "_MOST_NEW_BYTES", 0)
    run(words(input="in.parquet", output="encoded.parquet"))
    assert copied("copied.parquet") == set(table.column_names) and not copied("encoded.parquet")
    assert_has("copied.parquet", with_words(table))
    ours, theirs = (pq.ParquetFile(f"{name}.parquet") for name in ("copied", "encoded"))
    assert ours.schema.equals(theirs.schema)
    assert ours.metadata.metadata == theirs.metadata.metadata
    last = pq.read_table("copied.parquet", filters=[("id", "=", "k299"), ("words", ">", 0)])
    assert last.to_pylist() == with_words(table)[-1:]


def test_a_column_that_one_file_stores_in_another_way_is_encoded_anew():
    Path("in").mkdir()
    one, other = rows(), rows(ROWS)
    save(one, "in/1.parquet")
    save(one.slice(0, 0), "in/2.parquet")
    save(other, "in/3.parquet", store_decimal_as_integer=True)
    run(words(input="in", output="out.parquet"))
    assert copied("out.parquet") == set(one.column_names) - {"price"}
    assert_has("out.parquet", with_words(one) + with_words(other))


def test_each_step_of_a_chain_copies_the_columns_that_it_leaves_alone():
    last = shouts(input=words(input="in.parquet", output="1.parquet"), output="2.parquet")
    for table in (rows(), rows(-5)):
        save(table)
        run(last)
        expected = [r | shouts.function(r["text"], r["words"]) for r in with_words(table)]
        assert_has("2.parquet", expected)
        assert copied("2.parquet") == set(table.column_names) - {"text"}


def test_nothing_is_copied_once_a_step_has_dropped_rows():
    save(table := rows())
    short = drops_long(input=words(input="in.parquet", output="1.parquet"), output="2.parquet")
    run(words(input=short, output="3.parquet"))
    expected = [row | {"is_short": True} for row in with_words(table) if row["words"] < 8]
    assert_has("2.parquet", expected)
    assert_has("3.parquet", expected)


def test_nothing_is_copied_where_pieces_make_up_for_dropped_rows():
    save(table := rows())
    run(words(input=evens_out(input="in.parquet", output="1.parquet"), output="2.parquet"))
    texts = table["text"].to_pylist()
    for file in ("1.parquet", "2.parquet"):
        assert pq.read_table(file)["text"].to_pylist() == [texts[1], *texts[1:]]


@pytest.mark.parametrize("is_chain", [False, True])
@pytest.mark.parametrize("column", ["text", "blob"])
def test_a_damaged_column_is_never_copied(column, is_chain):
    save(rows())
    group = pq.read_metadata("in.parquet").row_group(2)
    chunks = map(group.column, range(group.num_columns))
    with open("in.parquet", "r+b") as file:
        file.seek(next(c.dictionary_page_offset for c in chunks if c.path_in_schema == column))
        file.write(bytes(40))
    first = words(input="in.parquet", output="shards") if is_chain else "in.parquet"
    last = words(input=first, output="out.parquet")
    if column == "text":
        with pytest.raises((InputError, ScanError), match="cannot read"):
            api.run(last, workers=0)
    else:
        assert api.run(last, workers=0).outcome.exit_code == 1
    assert not Path("out.parquet").exists()


def test_a_preview_has_only_the_first_rows():
    save(table := rows())
    api.run(words(input="in.parquet", output="out.parquet"), workers=0, limit=100)
    assert_has("out.parquet", with_words(table)[:100])


def test_a_dataframe_keeps_its_index_and_its_categories():
    frame = pd.DataFrame({"text": ["a b", "c"], "size": pd.Categorical(["s", "l"], ["s", "l"])})
    frame.index = pd.Index(["x", "y"], name="name")
    frame.to_parquet("in.parquet", compression="zstd")
    run(words(input="in.parquet", output="out.parquet"))
    assert copied("out.parquet") == {"text", "size", "name"}
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet"), frame.assign(words=[2, 1]))


def test_a_file_of_another_writer_is_encoded_anew():
    save(table := rows())
    content = Path("in.parquet").read_bytes()
    Path("in.parquet").write_bytes(content.replace(b"parquet-cpp-arrow", b"some-other-writer"))
    run(words(input="in.parquet", output="out.parquet"))
    assert not copied("out.parquet")
    assert_has("out.parquet", with_words(table))


def test_only_a_file_that_is_large_beside_its_footer_is_copied_from(monkeypatch):
    monkeypatch.setattr(parquet_copying, "_LEAST_BYTES_PER_FOOTER_BYTE", USUAL_LEAST)
    for size, expected in [(10, set()), (10_000, {"text", "blob"})]:
        blobs = [random.Random(n).randbytes(size) for n in range(ROWS)]
        save(table := pa.table({"text": ["a b"] * ROWS, "blob": blobs}))
        run(words(input="in.parquet", output="out.parquet"))
        assert copied("out.parquet") == expected
        assert_has("out.parquet", with_words(table))


def test_a_footer_is_written_back_byte_for_byte():
    save(rows(), file := io.BytesIO(), row_group_size=10, write_page_index=True)
    content = file.getvalue()
    footer = content[-8 - int.from_bytes(content[-8:-4], "little") : -8]
    assert thrift.dumps(thrift.loads(footer)) == footer
