"""@task: what a function reads, what it gives, and what the output then holds."""

import csv
import dataclasses
import gzip
import io
import json
import os
import subprocess
import sys
import wave
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated
from zoneinfo import ZoneInfo

import numpy as np
import openpyxl
import pandas as pd
import PIL.Image
import pyarrow as pa
import pydantic
import pytest
from pyarrow.parquet import read_table as read_parquet
from pyarrow.parquet import write_table as write_parquet
from services import wait_until

from batchmill import api
from batchmill.storage import cells
from batchmill.storage.formats.column_types import MadeType, TypeClash
from batchmill.tasks import Audio, Drop, Image, InputError, read_table, task

TOKYO = datetime(2024, 3, 1, 9, tzinfo=ZoneInfo("Asia/Tokyo"))
CALLS = []


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(mill, monkeypatch):
    monkeypatch.chdir(mill.folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(mill.folder / "cache"))
    CALLS.clear()


@task
def words(text):
    CALLS.append(text)
    return {"words": len(text.split())}


def jsonl(rows):
    Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "in.jsonl"


def texts(*each):
    return jsonl({"text": text} for text in each)


def run(kind, input_, output: str | None = "out.parquet", code=0, **arguments):
    job = api.run(kind, input=input_, output=output, workers=0, **arguments)
    assert job.outcome.exit_code == code, (job.outcome.why, list(job.failures()))
    return job


def rows_of(name="out.parquet"):
    """Read without batchmill."""
    file = Path(name)
    if file.suffix in (".parquet", ""):
        return read_parquet(file).to_pylist()
    if file.suffix == ".xlsx":
        header, *rows = openpyxl.load_workbook(file).worksheets[0].values
        return [dict(zip(header, row, strict=True)) for row in rows]
    text = gzip.decompress(file.read_bytes()).decode() if file.suffix == ".gz" else file.read_text()
    if file.suffix in (".csv", ".tsv"):
        return list(csv.DictReader(io.StringIO(text), delimiter="," if "csv" in name else "\t"))
    return json.loads(text) if file.suffix == ".json" else list(map(json.loads, text.splitlines()))


def column(name, file="out.parquet"):
    return [row[name] for row in rows_of(file)]


def errors(job):
    return {failure.key: failure.error for failure in job.failures()}


# Parameters and options


@pytest.mark.parametrize("suffix", ["parquet", "csv", "tsv", "json", "jsonl.gz", "xlsx"])
def test_a_table_follows_its_input_and_only_read_columns_make_a_row_stale(suffix):
    output, form = f"out.{suffix}", str if suffix in ("csv", "tsv") else int
    rows = [{"text": text, "stars": 1} for text in ["b", 'say "a,\tb"', "two\nlines", "é"]]
    run(words, jsonl(rows), output)
    CALLS.clear()
    rows[0]["stars"], rows[3]["text"] = 5, "now it is longer"
    rows.reverse()
    assert api.plan(words, input=jsonl(rows), output=output).to_run == 1
    job = run(words, "in.jsonl", output)
    assert CALLS == ["now it is longer"]
    assert rows_of(output) == [
        row | {"stars": form(row["stars"]), "words": form(len(row["text"].split()))} for row in rows
    ]
    assert job.to_arrow().to_pylist() == rows_of(output)


def test_annotations_parse_the_text_of_a_csv_and_a_bad_cell_fails_alone():
    @task
    def cost(price: float, day: date, count: int = 1, note: str | None = None):
        return {"cost": price * count, "month": day.month, "noted": note is not None}

    Path("in.csv").write_text(
        "eur,day,count\n1.5,2024-03-01,2\n2,2024-04-01,\nx,2024-05-01,1\n,,\n"
    )
    with pytest.raises(api.InputError, match="--price-column"):
        run(cost, "in.csv")
    job = run(cost, "in.csv", code=1, price_column="eur", allow_partial=True)
    assert "is 'x', which is no float" in errors(job)["3"]
    assert [(r["cost"], r["month"], r["noted"]) for r in rows_of()[:3]] == [
        (3.0, 3, False),
        (2.0, 4, False),
        (None, None, None),
    ]


def test_another_option_or_other_content_of_its_file_needs_consent():
    @task
    def known(text, *, vocabulary: Path, weight=1):
        return {"known": weight * (text in vocabulary.read_text().split())}

    Path("list.txt").write_text("a")
    run(known, texts("a", "b"), vocabulary="list.txt")
    Path("list.txt").write_text("b c")
    with pytest.raises(api.InputError, match="--overwrite"):
        run(known, "in.jsonl", vocabulary="list.txt")
    run(known, "in.jsonl", vocabulary="list.txt", overwrite=True)
    with pytest.raises(api.InputError, match="--overwrite"):
        run(known, "in.jsonl", vocabulary="list.txt", weight=2)
    assert column("known") == [0, 1]


@pytest.mark.parametrize(
    ("function", "settings", "message"),
    [
        (lambda: {"a": 1}, {}, "each column that it reads"),
        (lambda **row: {}, {}, "each column that it reads"),
        (lambda text: {}, {"load": dict}, "the model, and then"),
        (lambda text, *, output: {}, {}, '"output", which batchmill uses'),
        (lambda text: {}, {"batch_size": 0}, "above 0"),
    ],
)
def test_a_function_that_cannot_be_a_task_is_refused_at_once(function, settings, message):
    with pytest.raises(api.InputError, match=message):
        task(function, **settings)


def test_load_runs_once_and_batches_come_as_lists():
    def load(factor: int = 2):
        CALLS.append("load")
        return factor

    @task(load=load, batch_size=4)
    def scaled(factor, n):
        CALLS.append(len(n))
        return {"scaled": np.array(n) * factor}

    run(scaled, jsonl({"n": n} for n in range(30)), factor=3)
    assert column("scaled") == list(range(0, 90, 3))
    assert (CALLS.count("load"), max(CALLS[1:]), sum(CALLS[1:])) == (1, 4, 30)
    assert (scaled.queue, words.queue) == ("gpu", "cpu")


@pytest.mark.parametrize(
    "gives", [[{"a": 1}], {"a": [1, 2], "b": [1, 2, 3]}, {"a": "xy"}, None], ids=str
)
def test_a_batch_of_the_wrong_length_halts_the_job(gives):
    job = run(task(lambda text: gives, batch_size=2), texts("a", "b"), code=2)
    assert "for 2 rows" in (job.outcome.why or "")
    assert not Path("out.parquet").exists()


def test_a_bad_row_of_a_batch_fails_alone_and_its_input_does_not_pass_for_its_result():
    @task(batch_size=8)
    def upper(text):
        if "" in text:
            raise api.InputError("it is empty")
        return pd.DataFrame({"text": list(map(str.upper, text))}).set_axis(text)

    job = run(upper, jsonl({"text": t, "n": 0} for t in ["a", "b", "", "d"]), code=1)
    assert list(errors(job)) == ["3"]
    assert not Path("out.parquet").exists()
    run(upper, "in.jsonl", code=1, allow_partial=True)
    assert rows_of() == [{"text": text, "n": 0} for text in ["A", "B", None, "D"]]


def test_images_and_audio_arrive_decoded_and_a_damaged_file_fails_alone():
    @task
    def measure(photo: Image, clip: Annotated[Audio, 8000]):
        return {"pixel": photo.getpixel((0, 0)), "samples": len(clip.samples)}

    PIL.Image.new("L", (3, 2), 77).save(png := io.BytesIO(), "PNG")
    with wave.open("clip.wav", "wb") as clip:
        clip.setparams((2, 2, 16000, 0, "NONE", ""))
        clip.writeframes(bytes(4 * 16000))
    photos = [{"bytes": content, "path": None} for content in (png.getvalue(), b"broken")]
    write_parquet(pa.table({"photo": photos, "clip": ["clip.wav"] * 2}), "in.parquet")
    assert list(errors(run(measure, "in.parquet", code=1, allow_partial=True))) == ["2"]
    assert rows_of()[0] == {
        "photo": photos[0],
        "clip": "clip.wav",
        "pixel": [77] * 3,
        "samples": 8000,
    }


# What a function gives


def test_rows_are_dropped_with_counted_reasons_and_lists_split_them():
    @task
    def split(text):
        if text == "spam":
            raise Drop("spam")
        return Drop("short") if len(text) == 1 else [{"word": word} for word in text.split()]

    rows = [{"id": k, "text": t} for k, t in enumerate(["to be", "a", "spam", "b", "  ", "or"])]
    expected = [("0#0", "to"), ("0#1", "be"), ("5#0", "or")]
    for output in ("out.parquet", "shards"):
        job = run(split, jsonl(rows), output)
        assert [(row["id"], row["word"]) for row in rows_of(output)] == expected
        assert job.results().notes == {
            "rows dropped (short)": 2,
            "rows dropped (spam)": 1,
            "rows dropped (it gave no rows)": 1,
        }
    rows[1]["text"] = "a few"
    assert run(split, jsonl(rows)).outcome.computed == 1
    assert column("text") == ["to be", "to be", "a few", "a few", "or"]


def test_a_function_that_yields_may_return_a_row_or_a_drop_instead():
    @task
    def split(text):
        if text == "spam":
            return Drop("spam")
        if " " not in text:
            return {"word": text}
        yield from ({"word": word} for word in text.split())

    job = run(split, texts("to be", "spam", "or"))
    assert column("word") == ["to", "be", "or"]
    assert job.results().notes == {"rows dropped (spam)": 1}


def test_what_a_function_that_yields_returns_is_never_lost_in_silence():
    @task
    def split(text):
        if text == "list":
            return [{"word": "listed"}]
        yield {"word": text}
        return {"late": Drop("late"), "both": {"word": "last"}}.get(text)

    job = run(split, texts("list", "late", "both", "plain"))
    assert column("word") == ["listed", "both", "plain"]
    assert job.results().notes == {
        "rows dropped (late)": 1,
        "its returned dict is ignored. Yield every row": 1,
    }


def test_shards_are_not_read_back_when_an_id_may_be_of_a_record_that_has_left():
    @task
    def split(text):
        return [{"word": word} for word in text.split()] if " " in text else {"word": text}

    kept = [{"id": "a", "text": "x y"}, {"id": "b", "text": "z"}]
    run(split, jsonl([*kept, {"id": "a#7", "text": "k"}, {"id": "b#0", "text": "l"}]), "shards")
    job = run(split, jsonl(kept), "shards", append=True)
    with pytest.raises(InputError, match='"a#7" may be a record or a row split from "a"'):
        job.to_arrow()

    job = run(split, jsonl([*kept, {"id": "a#7", "text": "k"}]), "shards", append=True)
    assert sorted(job.to_arrow()["word"].to_pylist()) == ["k", "x", "y", "z"]


@pytest.mark.parametrize("id_", [str, int])
def test_shards_are_read_back_with_only_the_current_rows_of_the_job(id_):
    @task
    def split(text):
        return [{"word": word} for word in text.split()] if " " in text else {"word": text}

    def into_shards(name, by_id, **settings):
        rows = (json.dumps({"id": id_(n), "text": text}) for n, text in by_id.items())
        Path(name).write_text("\n".join(rows))
        return run(split, name, "shards", **settings)

    def words_of(job, **arguments):
        return sorted(job.to_arrow(**arguments)["word"].to_pylist())

    into_shards("ours.jsonl", {1: "a", 2: "b", 3: "c d", 4: "e f"})
    ours = into_shards("ours.jsonl", {1: "a", 3: "c d"}, append=True)
    assert len(rows_of("shards")) == 6
    assert words_of(ours) == ["a", "c", "d"]

    assert words_of(into_shards("theirs.jsonl", {1: "x"}, overwrite=True)) == ["x"]
    with pytest.raises(InputError, match='Another job has replaced the row "1"'):
        ours.to_arrow()
    assert words_of(ours, partial=True) == ["c", "d"]


def test_shards_of_rows_without_ids_are_read_back_without_a_row_that_has_moved():
    run(words, texts("one", "two two", "three 3 3"), "shards")
    job = run(words, texts("three 3 3", "one"), "shards")
    assert sorted(job.to_arrow()["words"].to_pylist()) == [1, 3]


def test_what_is_not_a_row_fails_its_record():
    class Verdict(pydantic.BaseModel):
        label: str

    gives = [Verdict(label="a"), None, "text", {"label": {1}}]
    job = run(
        task(lambda n: gives[n]), jsonl({"n": n} for n in range(4)), code=1, allow_partial=True
    )
    assert column("label") == ["a", None, None, None]
    assert "Return a dict" in errors(job)["2"]
    assert "Return a dict" in errors(job)["3"]
    assert "cannot hold a set" in errors(job)["4"]


def test_parquet_keeps_the_types_of_the_input_and_of_the_new_columns():
    @task
    def enrich(blob, tags, when):
        return {
            "reversed": blob[::-1],
            "more": [*tags, "new"],
            "later": when + timedelta(hours=1),
            "matrix": np.full((2, 3), len(tags), np.float32),
            "score": float("inf") if tags else 1,
        }

    table = pa.table(
        {
            "blob": [b"\xff\x00", b""],
            "tags": [["a"], []],
            "when": pa.array([TOKYO] * 2, pa.timestamp("ms", "Asia/Tokyo")),
            "exact": pa.array([1, None], pa.timestamp("ns")),
            "small": pa.array([None, -1], pa.int8()),
            "kind": pa.array(["x", "y"]).dictionary_encode(),
            "money": [Decimal("1.10"), None],
            "pairs": pa.array([[("k", 1)], None], pa.map_(pa.string(), pa.int16())),
        }
    )
    write_parquet(table, "in.parquet")
    run(enrich, "in.parquet")
    written = read_parquet("out.parquet")
    assert written.select(range(table.num_columns)).equals(read_parquet("in.parquet"))
    assert written.drop_columns(table.column_names).to_pydict() == {
        "reversed": [b"\x00\xff", b""],
        "more": [["a", "new"], ["new"]],
        "later": [TOKYO + timedelta(hours=1)] * 2,
        "matrix": [[[1] * 3] * 2, [[0] * 3] * 2],
        "score": [float("inf"), 1],
    }
    assert written["later"].type.tz == "Asia/Tokyo"
    assert written["matrix"].type == pa.list_(pa.list_(pa.float32()))


@dataclasses.dataclass
class Span:
    start: int


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        *((v, v) for v in [{"$": ["bytes", ""]}, "null", 2**70, [b"\0", -np.inf], Decimal("0.10")]),
        ([pd.NaT, pd.NA, np.datetime64("NaT", "s")], [None] * 3),
        (np.ma.array([1, 2], mask=[False, True]), [1, None]),
        (np.array(["2024-03-01"], "M8[ns]"), [datetime(2024, 3, 1)]),
        (np.timedelta64(5000, "ns"), timedelta(microseconds=5)),
        ([Span(1)], [{"start": 1}]),
    ],
    ids=repr,
)
def test_a_cell_comes_back_from_its_part(given, kept):
    assert repr(cells.loads(cells.dumps({"cell": given}))) == repr({"cell": kept})


@pytest.mark.parametrize(
    "pair",
    [
        (2.5, True),
        (b"a", "a"),
        (TOKYO, datetime(2024, 1, 1)),
        ([date(2024, 1, 1)], [datetime(2024, 1, 1, 5)]),
        ([datetime(2024, 1, 1)], [datetime(2024, 1, 1, tzinfo=UTC)]),
        ({"a": 2.5}, {"a": True}),
        ([{"a": [b"a"]}], [None, {"a": ["a"]}]),
    ],
    ids=repr,
)
def test_no_value_is_bent_to_the_type_of_another_row(pair):
    with pytest.raises(TypeClash, match=r'for "first", and .* for "second"'):
        MadeType("made").observe([None, *pair], ["null", "first", "second"])


@pytest.mark.parametrize("output", ["out.parquet", "shards"])
def test_a_type_that_changes_is_named_and_loses_no_work(output):
    @task
    def answer(n):
        CALLS.append(n)
        return {"answer": "unknown" if n == 5 else n}

    job = run(answer, jsonl({"n": n} for n in range(6)), output, code=1, shard_size=4)
    assert "--as-text answer" in (job.outcome.why or "")
    run(answer, "in.jsonl", output, shard_size=4, as_text=["answer"])
    assert column("answer", output) == ["0", "1", "2", "3", "4", "unknown"]
    assert sorted(CALLS) == list(range(6))


@pytest.mark.parametrize("output", ["out.parquet", "shards"])
def test_hashes_of_64_bits_are_kept_as_integers(output):
    hashes = [1, 2, 2**64 - 1, 3]
    kind = task(lambda n: {"hash": hashes[n], "bands": [hashes[n]]})
    run(kind, jsonl({"n": n} for n in range(4)), output, shard_size=2)
    assert column("hash", output) == hashes
    assert column("bands", output) == [[each] for each in hashes]


def test_a_column_that_only_some_rows_replace_keeps_the_cells_of_the_others():
    @task
    def clip(score, name):
        return {"score": 1, "name": None} if score > 1 else {}

    run(clip, pa.table({"score": [0.5, 2.5], "name": ["a", "b"]}))
    assert rows_of() == [{"score": 0.5, "name": "a"}, {"score": 1, "name": None}]


def test_an_edit_keeps_values_that_the_file_cannot_give_back_exactly():
    gives = {"a": np.ones(1, np.uint8), "b": [300], "c": [0.1]}
    kind = task(lambda text: {"vector": gives[text]})
    run(kind, texts("a", "b"))
    assert run(kind, texts("a", "b", "c")).outcome.computed == 1
    assert column("vector") == [[1], [300], [0.1]]


def test_two_columns_of_one_name_are_refused_and_not_merged():
    job = run(words, pa.table([["a"], [1], [2]], names=["text", "x", "x"]), code=1)
    assert 'two columns named "x"' in (job.outcome.why or "")


# Shards and files


def test_shards_hold_each_id_once_and_verify_finds_a_damaged_one():
    rows = [{"id": n, "text": "w " * n, "lang": "en", "other": 0} for n in range(10)]
    job = run(words, jsonl(rows), "shards", shard_size=4, keep_columns=["lang"])
    expected = [{"id": n, "lang": "en", "words": n} for n in range(10)]
    assert rows_of("shards") == expected
    assert not job.verify().damaged
    last = sorted(Path("shards").iterdir())[2]
    last.write_bytes(last.read_bytes()[:-9])
    CALLS.clear()
    assert job.verify(repair=True).damaged
    job.resume(workers=0)
    assert rows_of("shards") == expected
    assert CALLS == []


@pytest.mark.parametrize(
    ("suffix", "cell", "read"),
    [
        ("json", [1, "é"], lambda file: json.loads(file.read_text())["made"]),
        ("txt", "é\n", Path.read_text),
        ("npy", [[1.5, 2]], lambda file: np.load(file).tolist()),
        ("png", PIL.Image.new("RGB", (2, 1), "red"), lambda file: PIL.Image.open(file).copy()),
    ],
    ids=["json", "txt", "npy", "png"],
)
def test_a_pattern_gives_a_file_for_each_row(suffix, cell, read):
    rows = [{"id": "a/b.c", "keep": True}, {"id": "d", "keep": False}, {"id": "../e", "keep": True}]
    kind = task(lambda keep: {"made": cell} if keep else Drop())
    job = run(kind, jsonl(rows), f"out/{{stem}}.{suffix}", code=1)
    assert list(errors(job)) == ["../e"]
    (file,) = (path for path in Path("out").rglob("*") if path.is_file())
    assert (file, read(file)) == (Path(f"out/a/b.{suffix}"), cell)


@pytest.mark.parametrize(
    ("output", "message"),
    [("in.jsonl", "is the input"), ("out.npy", "names no table"), ("{id}/a.json", "last part")],
)
def test_an_output_that_makes_no_sense_is_refused(output, message):
    with pytest.raises(api.InputError, match=message):
        run(words, texts("a"), output)


# Data in memory


def test_a_dataframe_comes_back_with_its_index_and_types():
    frame = pd.DataFrame(
        {
            "text": ["a b", "c"],
            "kind": pd.Categorical(["x", "y"]),
            "count": pd.array([1, None], "Int32"),
            "when": [TOKYO, TOKYO],
        },
        index=pd.Index([7, 3], name="row"),
    )
    pd.testing.assert_frame_equal(run(words, frame, None).to_pandas(), frame.assign(words=[2, 1]))
    first = run(words, frame)
    frame.loc[3, "text"] = "c d e"
    assert run(words, frame).outcome.computed == 1
    assert column("words") == [2, 3] == list(first.to_pandas()["words"])


def test_a_slice_of_a_dataframe_keeps_its_labels_when_rows_are_dropped():
    @task
    def nonempty(text):
        return {"n": len(text)} if text else Drop("empty")

    frame = pd.DataFrame({"text": ["a", "", "bb", "ccc"]}).iloc[1:]
    assert run(nonempty, frame).to_pandas()["n"].to_dict() == {2: 2, 3: 3}


def test_a_number_is_a_date_only_if_it_spells_one():
    @task
    def year(when: datetime):
        return {"year": when.year}

    job = run(year, jsonl({"when": w} for w in ["20200101", 20210101, 86400]), "out", code=1)
    assert [row["year"] for row in rows_of("out")] == [2020, 2021]
    assert "is no datetime" in errors(job)["3"]


def test_the_summary_counts_records_that_left_until_they_are_pruned(mill, source):
    for count in (200, 198):
        Path("in.csv").write_text("id,n\n" + "".join(f"r{n},{n}\n" for n in range(count)))
        shards = mill("run", *DOUBLE[:3], "--output", "out", "--workers", 0)
        table = mill("run", *DOUBLE, "--workers", 0)
    assert "left the input: 2." in shards.text and "left the input" not in table.text
    assert len(rows_of("out")) == 198
    assert mill.json("run", *DOUBLE[:3], "--output", "out", "--prune")["departed"] == 0
    assert len(rows_of("out")) == 198


SCALING = """
import argparse, pathlib, pyarrow
from batchmill import api
from batchmill.tasks import task

SETTINGS = {}
SETTINGS["offset"] = int(pathlib.Path("offset").read_text())
flags = argparse.Namespace(factor=int(pathlib.Path("factor").read_text()))
calls = 0

@task
def scale(n: int):
    global calls
    calls += 1
    return {"y": n * flags.factor + SETTINGS["offset"]}

if __name__ == "__main__":
    for _ in range(2):
        job = api.run(scale, input="in.csv", output="out.parquet", overwrite=True, workers=0)
    assert job.outcome.computed == 0
"""


@pytest.mark.parametrize("is_script", [True, False])
def test_a_global_that_comes_from_outside_the_code_makes_results_stale(mill, is_script):
    Path("scaling.py").write_text(SCALING)
    Path("in.csv").write_text("n\n10\n")
    command = ["run", "scaling.py:scale", "--input", "in.csv", "--output", "out.parquet"]
    for factor, offset in [(2, 0), (3, 0), (3, 1)]:
        Path("factor").write_text(str(factor))
        Path("offset").write_text(str(offset))
        if is_script:
            subprocess.run([sys.executable, "scaling.py"], check=True)
        else:
            assert factor == 2 or "has changed since" in mill.refuses(*command)
            mill(*command, "--overwrite", "--workers", 1)
        assert column("y") == [10 * factor + offset]


def test_a_dataset_keeps_its_selection_and_the_features_that_are_not_replaced():
    import datasets

    labels = datasets.ClassLabel(names=["no", "yes"])
    dataset = datasets.Dataset.from_dict(
        {"label": [0, 1, 0], "old": [1, 1, 0]}, datasets.Features(label=labels, old=labels)
    )
    made = run(task(lambda label: {"old": label + 5}), dataset.select([2, 1]), None).to_dataset()
    assert made[:] == {"label": [0, 1], "old": [5, 6]}
    assert made.features == {"label": labels, "old": datasets.Value("int64")}


def test_a_job_that_is_not_whole_gives_its_table_only_on_request():
    rows = [{"text": "a", "mixed": 1}, {"text": None, "mixed": "one"}]
    kind = task(lambda text: text and {"words": 1})
    job = run(kind, jsonl(rows), "out.jsonl", code=1, allow_partial=True)
    with pytest.raises(api.InputError, match="partial=True"):
        job.to_pandas()
    table = job.to_arrow(partial=True).to_pydict()
    assert (table["words"], table["mixed"]) == ([1, None], ["1", "one"])


# Commands, notebooks and workers

SOURCE = '''
import os, time
from pathlib import Path
from batchmill.tasks import Image, task

FACTOR = 2

def log(kind, line):
    with open(Path(os.environ["TOY_SIGNS"], kind), "a") as file:
        print(line, file=file)

def times(n):
    return n * FACTOR

@task(batch_size=5)
def double(n: list[int], *, offset: int = 0, negate: bool = False):
    """Double a number."""
    while 150 in n and Path(os.environ["TOY_SIGNS"], "hold").exists():
        log("held", "")
        time.sleep(0.05)
    log("compute", "\\n".join(map(str, n)))
    return [{"double": (-1 if negate else 1) * times(each) + offset} for each in n]

@task
def width(image: Image):
    return {"width": image.width}
'''
DOUBLE = ["mine.py:double", "--input", "in.csv", "--output", "out.parquet"]


@pytest.fixture
def source():
    Path("in.csv").write_text("n\n" + "".join(f"{n}\n" for n in range(200)))
    Path("mine.py").write_text(SOURCE)
    return Path("mine.py").resolve()


def test_a_command_repairs_a_job_whose_script_imported_its_task(mill, source):
    Path("script.py").write_text(
        "from batchmill import api\nfrom mine import double\n"
        "api.run(double, input='in.csv', output='out.parquet', workers=0)\n"
    )
    mill.spawn(sys.executable, "script.py").finish()
    Path("out.parquet").unlink()
    mill("verify", "--repair", "--workers", 1)
    assert column("double") == [2 * n for n in range(200)]


def test_a_command_takes_flags_survives_a_kill_and_notices_an_edit(mill, source):
    command = [*DOUBLE, "--offset", 1, "--negate"]
    mill.sign("hold")
    killed = mill.start("run", *command, "--workers", 1, "--batch-size", 10)
    mill.await_event("held")
    wait_until(lambda: mill.job().status().done >= 100)
    killed.kill()
    assert not Path("out.parquet").exists()
    (mill.signs / "hold").unlink()
    mill("resume", "--workers", 0)
    assert column("double") == [1 - 2 * n for n in range(200)]
    assert len(mill.events("compute")) < 300

    source.write_text(SOURCE.replace("Double a", "Twice a").replace("size=5", "size=9") + "# Hm.")
    assert mill.json("plan", *command)["to_run"] == 0
    source.write_text(SOURCE.replace("FACTOR = 2", "FACTOR = 3"))
    assert "--keep" in mill.refuses("run", *command)


def test_enqueue_names_the_worker_that_a_function_needs_and_that_one_does_it(
    sqlite_cluster, source
):
    mill, line = sqlite_cluster, f"BATCHMILL_TASKS={source}:double celery"
    mill.ready(mill.worker())
    assert line in mill("enqueue", *DOUBLE).text
    assert line in mill("status", 1, code=None).text
    mill.worker(BATCHMILL_TASKS=f"{source}:double")
    assert mill.job().wait(90).exit_code == 0
    assert column("double") == list(range(0, 400, 2))

    broker, table = mill.settings["BATCHMILL_BROKER"], pa.table({"n": [4, 3]})
    job = api.enqueue(f"{source}:double", input=table, offset=1, broker=broker)
    assert job.wait(90).exit_code == 0
    assert job.to_arrow().to_pydict() == {"n": [4, 3], "double": [9, 7]}


def test_helpers_decode_the_images_of_a_folder(mill, source, monkeypatch):
    Path("photos").mkdir()
    for width in range(1, 41):
        PIL.Image.new("RGB", (width, 2)).save(f"photos/{width:02}.png")
    source.write_text(
        SOURCE + "import PIL.Image\nopen_ = PIL.Image.open\n"
        "PIL.Image.open = lambda *a, **k: log('decode', os.getpid()) or open_(*a, **k)\n"
    )
    monkeypatch.setattr(PIL.Image, "open", PIL.Image.open)  # To be put back.
    run(f"{source}:width", "photos", "out.csv", helpers=1)
    files = sorted(Path("photos").resolve().iterdir())
    assert rows_of("out.csv") == [
        {"id": file.name, "path": str(file), "width": str(n)} for n, file in enumerate(files, 1)
    ]
    assert set(mill.events("decode")) - {str(os.getpid())}


NOTEBOOK = """
import pandas
from batchmill import api
from batchmill.tasks import task

frame, FACTOR = pandas.DataFrame({"n": [1, 2]}), 2

@task
def scale(n):
    return {"scaled": n * FACTOR}

def show(**arguments):
    job = api.run(scale, input=frame, **arguments)
    print(job.to_pandas()["scaled"].tolist(), job.outcome.computed)

show(workers=1)
show()
FACTOR = 3
show(workers=0)

@task
def scale(n):
    return {"scaled": n + FACTOR}

show(workers=0)
"""


def test_a_notebook_gets_fresh_results_after_each_edit(mill):
    lines = mill.spawn(sys.executable, "-c", NOTEBOOK).finish().out.splitlines()
    assert lines == ["[2, 4] 2", "[2, 4] 0", "[3, 6] 2", "[4, 5] 2"]


def test_built_in_tasks_are_imported_only_when_used(mill):
    program = (
        "import sys, batchmill.tasks as tasks\n"
        "assert 'batchmill.tasks.encoders.embed' not in sys.modules\n"
        "[getattr(tasks, name) for name in tasks.__all__]\n"
        "print(tasks.Embed.name, {'torch', 'transformers', 'ctranslate2'} & set(sys.modules))"
    )
    assert mill.spawn(sys.executable, "-c", program).finish().out == "embed set()\n"


def test_a_task_is_run_by_its_name_and_read_table_takes_plain_names(mill):
    mill.shout(3)
    api.run("shout", input=mill.input, output=mill.output, workers=0, limit=2)
    mill.assert_whole(but=["r2"])
    rows = read_table(mill.input, ["text", "id"])
    assert [tuple(row.values) for row in rows] == [(text, id_) for id_, text in mill.rows.items()]
