"""Each format of shards, read back by its own library."""

import datetime
import decimal
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import random_models
import safetensors
import torch
import webdataset

from batchmill import api
from batchmill.tasks.encoders.embed import Embed

TEXTS = ["A dog barks.", "A man speaks.", "Water runs.", "A door shuts.", "Birds sing."]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(random_models.bert(tmp_path_factory.mktemp("bert"), tiny=True))


@pytest.fixture
def embed(mill, model):
    def run(*files, output="out", code=0, settings=None, **options):
        inputs = [mill.folder / file for file in files]
        task = Embed(
            input=inputs, output=mill.folder / output, model=model, shard_size=2, **options
        )
        job = api.run(task, workers=0, **settings or {})
        assert job.outcome.exit_code == code, list(job.failures())
        assert not job.verify().damaged
        return job

    return run


def write_rows(file, ids, texts=TEXTS, **columns):
    rows = zip(ids, texts, *columns.values(), strict=False)
    names = ["id", "text", *columns]
    file.write_text("".join(json.dumps(dict(zip(names, row, strict=True))) + "\n" for row in rows))


def from_parquet(folder):
    rows = pq.read_table(folder)
    vectors = rows["embedding"].combine_chunks().flatten().to_numpy().reshape(len(rows), -1)
    return {
        r["id"]: (torch.tensor(v), r["n"]) for r, v in zip(rows.to_pylist(), vectors, strict=True)
    }


def from_webdataset(folder):
    samples = webdataset.WebDataset(sorted(map(str, folder.iterdir())), shardshuffle=False).decode()
    return {s["json"]["id"]: (torch.tensor(s["npy"]), s["json"]["n"]) for s in samples}


def from_safetensors(folder):
    found = {}
    for shard in folder.iterdir():
        with safetensors.safe_open(shard, "pt") as file:
            columns = json.loads(file.metadata()["columns"])
            found |= {key: (file.get_tensor(key), cells["n"]) for key, cells in columns.items()}
    return found


@pytest.mark.parametrize(
    ("kind", "dtype", "read"),
    [
        ("parquet", "float16", from_parquet),
        ("webdataset", "float32", from_webdataset),
        ("safetensors", "bfloat16", from_safetensors),
    ],
)
def test_a_format_survives_an_edit_and_a_lost_ledger(mill, embed, kind, dtype, read):
    ids, file = ["a.1", "a.2", "b/c", "__d__", "é " * 60 + "e"], mill.folder / "in.jsonl"
    options = {"format": kind, "save_dtype": dtype, "keep_columns": ["n"]}
    write_rows(file, ids, n=range(5))
    embed("in.jsonl", **options)
    write_rows(file, ids, ["Edited.", *TEXTS[1:]], n=range(5))
    assert embed("in.jsonl", **options).outcome.computed == 1
    anew = {"adopt": True, "ledger": mill.folder / "new.sqlite"}
    assert embed("in.jsonl", settings=anew, **options).outcome.computed == 0
    embed("in.jsonl", output="files")
    found = read(mill.output)
    assert {key: n for key, (_, n) in found.items()} == dict(zip(ids, range(5), strict=True))
    for key, (vector, _) in found.items():
        exact = torch.tensor(np.load(mill.folder / f"files/{key}.npy"))
        torch.testing.assert_close(vector, exact.to(getattr(torch, dtype)))


def test_kept_columns_and_integer_ids_keep_their_types(mill, embed):
    noon = datetime.datetime(2024, 5, 1, 12, tzinfo=datetime.UTC)
    kept = {
        "when": pa.array([noon, None, noon], pa.timestamp("ms", "Europe/Berlin")),
        "raw": [b"\xff\x00", b"", None],
        "score": pa.array([0.1, float("inf"), None], pa.float32()),
        "price": [decimal.Decimal("1.50"), None, decimal.Decimal("2.25")],
        "tags": [["a"], [], None],
        "box": [{"x": 1, "y": None}, None, {"x": 2, "y": "b"}],
        "label": pa.array(["007", "", "007"]).dictionary_encode(),
    }
    for texts in (TEXTS[:3], ["Edited.", *TEXTS[1:3]]):
        rows = pa.table({"id": pa.array([7, 8, 9], pa.int32()), "text": texts, **kept})
        pq.write_table(rows, mill.folder / "in.parquet")
        job = embed("in.parquet", format="parquet", keep_columns=["text", *kept])
        found, expected = pq.read_table(mill.output), pq.read_table(mill.folder / "in.parquet")
        assert found.drop_columns("embedding").schema == expected.schema
        assert found.drop_columns("embedding").to_pylist() == expected.to_pylist()
    assert job.outcome.computed == 1


def test_a_row_that_does_not_fit_the_folders_types_fails_alone(mill, embed):
    write_rows(mill.folder / "a.jsonl", [1, 2], n=[1, None])
    write_rows(mill.folder / "b.jsonl", [3, 4], n=[3, 4.5])
    embed("a.jsonl", format="parquet", keep_columns=["n"])
    (failure,) = embed("b.jsonl", format="parquet", keep_columns=["n"], code=1).failures()
    assert failure.key == "4" and "int64" in failure.error
    rows = pq.read_table(mill.output).sort_by("id").select(["id", "n"])
    assert rows.to_pydict() == {"id": [1, 2, 3], "n": [1, None, 3]}


def test_a_folder_of_another_format_or_schema_is_refused(mill, embed):
    write_rows(mill.folder / "a.jsonl", [1, 2, 3])
    write_rows(mill.folder / "b.jsonl", ["x", "y"])
    embed("a.jsonl", format="parquet")
    embed("a.jsonl", output="files")
    for file, options, cause in [
        ("b.jsonl", {"format": "parquet"}, "id type.*--overwrite"),
        ("a.jsonl", {"format": "parquet", "save_dtype": "float16"}, "--save-dtype.*--overwrite"),
        ("a.jsonl", {"format": "webdataset"}, "another format"),
        ("a.jsonl", {}, "another format"),
        ("a.jsonl", {"format": "parquet", "output": "files"}, "another format"),
        ("a.jsonl", {"format": "parquet", "save_dtype": "bfloat16"}, "safetensors"),
    ]:
        with pytest.raises(api.InputError, match=cause):
            embed(file, **options)
    embed("b.jsonl", format="parquet", settings={"overwrite": True})
    assert sorted(pq.read_table(mill.output)["id"].to_pylist()) == ["1", "2", "3", "x", "y"]
    embed("b.jsonl", format="parquet", save_dtype="float16", settings={"overwrite": True})
    assert pq.read_table(mill.output)["id"].to_pylist() == ["x", "y"]
    assert len(pq.read_table(mill.folder / "out.outdated")) == 3


@pytest.mark.parametrize("kind", ["files", "parquet"])
def test_two_files_without_ids_share_a_folder(mill, embed, kind):
    (mill.folder / "mon.txt").write_text("\n".join(TEXTS[:3]))
    (mill.folder / "tue.txt").write_text("\n".join(TEXTS[3:]))
    embed("mon.txt", format=kind)
    assert "tue.txt/<number>" in str(embed("tue.txt", format=kind).results().notes)
    if kind == "files":
        ids = [str(file.relative_to(mill.output))[:-4] for file in mill.output.rglob("*.npy")]
    else:
        ids = pq.read_table(mill.output)["id"].to_pylist()
    assert sorted(ids) == ["1", "2", "3", "tue.txt/1", "tue.txt/2"]


def test_a_kept_column_that_parquet_cannot_type_is_text(mill, tmp_path):
    model = str(random_models.bert(tmp_path / "bert", tiny=True))
    mill.input.write_text('{"id": "a", "text": "A dog.", "more": {}}')
    options = {"format": "parquet", "keep_columns": ["more"], "model": model}
    api.run(Embed(input=[mill.input], output=mill.output, **options), workers=0)
    assert pq.read_table(mill.output)["more"].to_pylist() == ["{}"]
