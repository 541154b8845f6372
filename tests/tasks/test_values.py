"""Cells come through a function as they were, and files are read as their authors meant."""

import base64
import io
import json
import tarfile
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import PIL.Image
import pyarrow as pa
import pytest
from pyarrow.parquet import read_table as read_parquet
from pyarrow.parquet import write_table as write_parquet
from test_functions import (
    CALLS,
    in_a_folder_of_its_own,  # noqa: F401
    jsonl,
    rows_of,
    run,
    texts,
    words,
)

from batchmill import api
from batchmill.storage import cells
from batchmill.storage.inputs import json_values
from batchmill.tasks import Image, InputError, read_table, task


@task
def echo(cell):
    return {"copy": cell}


@task
def again(copy):
    return {"second": copy}


def parquet(name="in.parquet", **columns):
    write_parquet(pa.table(columns), name)
    return name


def column(name, output="out.parquet"):
    return [row[name] for row in rows_of(output)]


NANOSECONDS = [1_600_000_000_123_456_789, 1_600_000_000_000_000_000, None]
COUNTS = pa.map_(pa.string(), pa.int64())


@pytest.mark.parametrize("output", ["out.parquet", "shards"])
@pytest.mark.parametrize(
    "given",
    [
        pa.array(NANOSECONDS, pa.timestamp("ns")),
        pa.array([[moment] for moment in NANOSECONDS], pa.list_(pa.timestamp("ns", "Asia/Tokyo"))),
        pa.array(NANOSECONDS, pa.duration("ns")),
        pa.array([[], [("a", 1), ("b", None)], None], COUNTS),
        pa.array([[(1, "x")], [(2, "y")]], pa.map_(pa.int64(), pa.string())),
        pa.array([{"inner": [[("a", 1)]]}], pa.struct({"inner": pa.list_(COUNTS)})),
    ],
    ids=lambda given: str(given.type),
)
def test_a_cell_that_two_steps_hand_on_keeps_its_value_and_type(given, output):
    first = echo(input=parquet(cell=given), output="first.parquet")
    assert api.run(again(input=first, output=output), workers=0).outcome.exit_code == 0
    assert read_parquet(output)["second"].combine_chunks().equals(given)


def test_a_map_has_the_digest_that_its_pairs_had():
    pairs = [("a", cells.Map([(1, b"x")]))]
    as_map, as_list = (cells.dumps([each]) for each in (cells.Map(pairs), [("a", [(1, b"x")])]))
    assert as_map != as_list == cells.for_digest(as_map)


def test_numpys_nanoseconds_and_empty_dicts_are_kept():
    @task
    def make(text):
        moment = np.array([text], "datetime64[ns]")
        return {
            "one": moment[0],
            "many": moment,
            "empty": {},
            "some": {"a": 1} if text < "2021" else {},
        }

    run(make, texts("2020-01-01T00:00:00.000000001", "2021-01-01"))
    moments = [pd.Timestamp("2020-01-01T00:00:00.000000001"), pd.Timestamp("2021-01-01")]
    assert (column("one"), column("many")) == (moments, [[moment] for moment in moments])
    assert (column("empty"), column("some")) == ([[], []], [{"a": 1}, {"a": None}])


@pytest.mark.parametrize("turned", [False, True])
def test_a_tensor_column_gives_arrays_of_its_shape(turned):
    tensors = np.arange(48, dtype=np.float32).reshape(2, 2, 3, 4)
    tensors = tensors.transpose(0, 1, 3, 2) if turned else tensors
    given = pa.FixedShapeTensorArray.from_numpy_ndarray(tensors)
    run(echo, parquet(cell=given), "out.jsonl")
    assert column("copy", "out.jsonl") == column("cell", "out.jsonl") == tensors.tolist()


def test_a_tensor_column_whose_order_of_axes_is_in_doubt_is_refused():
    tensors = np.zeros((2, 2, 3, 4), np.float32).transpose(0, 2, 3, 1)
    with pytest.raises(InputError, match="ascontiguousarray"):
        run(echo, parquet(cell=pa.FixedShapeTensorArray.from_numpy_ndarray(tensors)), "out.jsonl")


@pytest.mark.parametrize(
    ("moments", "unit"),
    [
        ([datetime(1, 1, 1), datetime(9999, 12, 31, 1, 2, 3, 4), None], "us"),
        ([pd.Timestamp("2020-01-01 00:00:00.123456789")], "ns"),
    ],
)
def test_sparks_times_keep_their_years_and_impalas_their_nanoseconds(moments, unit):
    times = pa.array(
        [{"at": [each]} for each in moments], pa.struct({"at": pa.list_(pa.timestamp(unit))})
    )
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    write_parquet(pa.table({"cell": times}), "in.parquet", **options)
    run(echo, "in.parquet")
    assert column("cell") == column("copy") == times.to_pylist()


def test_text_formats_hold_bytes_as_base64_and_json_is_strict():
    @task
    def odd(text):
        return {"raw": text.encode(), "score": float(text), "all": np.array([float(text)])}

    def refuse(constant):
        raise AssertionError(constant)

    for output in ("out.jsonl", "out.csv"):
        run(odd, texts("nan", "-inf", "1.5"), output)
        assert list(map(base64.b64decode, column("raw", output))) == [b"nan", b"-inf", b"1.5"]
    lines = Path("out.jsonl").read_text().splitlines()
    rows = [json.loads(line, parse_constant=refuse) for line in lines]
    assert [(row["score"], *row["all"]) for row in rows] == [(None, None)] * 2 + [(1.5, 1.5)]


def test_a_time_of_day_keeps_its_nanoseconds_in_text():
    run(words, parquet(text=["a", "b"], at=pa.array([1, 10**9], pa.time64("ns"))), "out.csv")
    assert column("at", "out.csv") == ["00:00:00.000000001", "00:00:01"]


def test_the_cells_of_json_that_no_function_reads_are_not_changed():
    Path("in.jsonl").write_text(
        '{"id": 2.50, "text": "x", "flags": [true], "count": "", "none": {}}\n'
        '{"id": 2.5, "text": "y", "flags": [0.5], "count": 3, "none": null}\n'
    )
    run(words, "in.jsonl")
    found = [column(name) for name in ("id", "flags", "count", "none")]
    assert found == [["2.50", "2.5"], ["[true]", "[0.5]"], ["", "3"], [[], None]]


def test_half_a_surrogate_pair_stays_or_is_refused(monkeypatch):
    monkeypatch.setattr(json_values, "_SMALL_CHARS", 10)
    rows = [{"text": "a", "note": note} for note in ("\U0001f600", "cut \ud83d", "\ud83d\ud83d")]
    Path("in.json").write_text(json.dumps(rows))
    run(words, "in.json", "out.jsonl")
    assert column("note", "out.jsonl") == [row["note"] for row in rows]
    assert "half a surrogate pair" in run(words, "in.json", code=1).outcome.why


def test_names_that_differ_in_case_are_two_columns():
    @task
    def lower(n):
        return {"text": "lower"}

    @task
    def upper(n):
        return {"Text": "UPPER"}

    @task
    def show(text):
        return {"seen": text}

    run(show, jsonl([{"Text": "A"}, {"Text": "B", "text": "b"}, {"Text": "C"}]))
    assert column("seen") == [None, "b", None]
    first = lower(input=jsonl([{"n": 1}]), output="1.parquet")
    api.run(show(input=upper(input=first, output="2.parquet"), output="3.parquet"), workers=0)
    assert column("seen", "3.parquet") == ["lower"]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_generator_may_change_what_it_has_yielded(is_async):
    def count(text):
        row = {"so_far": [], "sum": np.zeros(1)}
        for word in text.split():
            row["so_far"].append(word)
            row["sum"] += 1
            yield row

    async def count_slowly(text):
        for row in count(text):
            yield row

    run(task(count_slowly if is_async else count), texts("p q"))
    assert (column("so_far"), column("sum")) == ([["p"], ["p", "q"]], [[1], [2]])


@pytest.mark.parametrize(("as_series", "is_named"), [(False, False), (True, False), (False, True)])
def test_a_shuffled_index_is_refused(as_series, is_named):
    @task(batch_size=8)
    def ranked(text):
        frame = pd.DataFrame({"upper": [each.upper() for each in text]}, text if is_named else None)
        frame = frame.sort_values("upper")
        return {"upper": frame["upper"]} if as_series else frame

    assert "sort_index()" in run(ranked, texts("b", "c", "a"), code=2).outcome.why
    assert not Path("out.parquet").exists()


@pytest.mark.parametrize("output", ["out.parquet", "shards"])
def test_returned_images_are_images_in_a_dataset(output):
    @task
    def paint(text):
        image = PIL.Image.new("RGB", (3, 2), text)
        return {
            "image": image,
            "crops": [image.convert("CMYK"), image],
            "other": {"bytes": b"%PDF", "path": None},
        }

    (row,) = run(paint, texts("red"), output).to_dataset()
    assert {image.convert("RGB").getpixel((0, 0)) for image in (row["image"], *row["crops"])} == {
        (255, 0, 0)
    }
    assert row["other"] == {"bytes": b"%PDF", "path": None}


@task
def priced(price: Decimal):
    return {"plain": str(price)}


@pytest.mark.parametrize("output", ["out.parquet", "shards"])
def test_numbers_are_read_as_spreadsheets_save_them(output):
    clear = {"4,5": "4.5", "-0,125": "-0.125", "1,200.5": "1200.5", "1.200,5": "1200.5"}
    clear |= {"1\u202f200,50": "1200.50", "1'200": "1200", "1,20,000": "120000", "1.25": "1.25"}
    Path("in.csv").write_text("n;price\n" + "".join(f"0;{n}\n" for n in ["1.200", *clear, "1,200"]))
    job = run(priced, "in.csv", output, code=1)
    assert ["--decimal-mark" in failure.error for failure in job.failures()] == [True, True]
    run(priced, "in.csv", output, decimal_mark="comma")
    assert sorted(column("plain", output)) == sorted(["1200", *clear.values(), "1.200"])
    Path("parts").mkdir()
    Path("parts/a.csv").write_text("price\n1.200\n")
    run(priced, "parts", "other.parquet")
    assert column("plain", "other.parquet") == ["1.200"]
    Path("parts/b.csv").write_text("price\n4,5\n")
    assert run(priced, "parts", "other.parquet", code=1).outcome.failed == 1


@pytest.mark.parametrize("name", ["in.tar", "in.tar.gz"])
def test_members_of_a_tar_that_lie_apart_make_one_row(name):
    names = ["a.txt", "b.txt", "c.txt", "c.cls", "a.cls", "b.cls", "a.json", "c.txt", "c.cls"]
    with tarfile.open(name, "w:gz" if name.endswith("gz") else "w") as tar:
        for number, member in enumerate(names):
            (info := tarfile.TarInfo(member)).size = 1
            tar.addfile(info, io.BytesIO(b"%d" % number))
    rows = [tuple(row.values) for row in read_table(name, ["id", "txt", "cls"])]
    assert rows == [("c", "2", 3), ("b", "1", 5), ("a", "0", 4), ("c", "7", 8)]


@pytest.mark.parametrize(
    "input_", ["lake/table", "lake/table/data/**/*.parquet", "lake/**/*.parquet"]
)
@pytest.mark.parametrize(
    ("sign", "name"),
    [
        ("_delta_log/0.json", "Delta"),
        (".hoodie/x", "Hudi"),
        ("metadata/1.metadata.json", "Iceberg"),
    ],
)
def test_a_lakes_table_is_refused_by_name(input_, sign, name):
    for file in map(Path("lake/table").joinpath, [sign, "data/day=1/0.parquet"]):
        file.parent.mkdir(parents=True)
        parquet(str(file), text=["deleted"])
    with pytest.raises(InputError, match=name):
        run(words, input_)


@task
def described(image: Image, caption):
    CALLS.append(caption)
    return {"about": f"{caption} {image.width}"}


def test_a_folders_metadata_gives_columns_and_the_table_follows_both():
    def describe(split, *lines):
        Path(f"in/{split}/metadata.csv").write_text("\n".join(["file_name,caption,id", *lines]))

    for width, name in enumerate(["test/a.png", "train/b.png", "train/c.png"], 1):
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        PIL.Image.new("RGB", (width, 1)).save(f"in/{name}")
    describe("test", "a.png,kettle,7")
    describe("train", "c.png,oven,9", "./b.png,toaster,8")
    run(described, "in")
    assert (column("about"), column("id.1")) == (["kettle 1", "toaster 2", "oven 3"], [*"789"])
    describe("test", "a.png,kettle,70")
    run(described, "in")
    assert (column("id.1"), len(CALLS)) == (["70", "8", "9"], 3)
    PIL.Image.new("RGB", (5, 1)).save("in/train/b.png")
    run(described, "in")
    Path("in/train/c.png").rename("in/train/a.png")
    run(described, "in")
    assert column("about") == ["kettle 1", "None 3", "toaster 5"]
    last = echo(input=described(input="in", output="out.parquet"), cell_column="caption")
    assert api.run(last, workers=0).to_arrow()["copy"].to_pylist() == ["kettle", None, "toaster"]


def test_a_black_drawing_on_a_clear_ground_is_seen_on_white():
    @task
    def corners(image: Image):
        return {"levels": [image.getpixel((x, 0))[0] for x in (0, 1)]}

    (drawing := PIL.Image.new("RGBA", (2, 1))).putpixel((0, 0), (0, 0, 0, 255))
    drawing.save("drawing.png")
    run(corners, "drawing.png")
    run(corners, "drawing.png", "old.parquet", background="stored")
    assert (column("levels"), column("levels", "old.parquet")) == ([[0, 255]], [[0, 0]])


def test_advice_to_copy_is_for_files_that_are_cut_off():
    whole = Path(parquet(text=["a"] * 100)).read_bytes()
    for content, is_cut in [(whole[:-20], True), (whole[:-200] + bytes(192) + whole[-8:], False)]:
        Path("in.parquet").write_bytes(content)
        with pytest.raises(InputError) as refused:
            run(words, "in.parquet")
        assert ("Copy it again" in str(refused.value)) == is_cut


def test_a_name_of_a_file_does_not_become_a_folder_of_shards():
    with pytest.raises(InputError, match="names no table"):
        run(words, texts("a"), "out.sqlite")
    assert not Path("out.sqlite").exists()
