"""dedupe, against loops that compare every pair."""

import csv
import io
import json
import random
import re
import signal
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pyarrow.parquet
import pytest
import webdataset
from chain_tasks import rows_in
from harness import REPOSITORY, SHORT_LEASE
from PIL import Image, ImageFilter
from sklearn.datasets import load_sample_images
from sql_tasks import loud, words

from batchmill import api
from batchmill.tasks import Dedupe, InputError
from batchmill.tasks.dedupe import search


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(mill, monkeypatch):
    monkeypatch.chdir(mill.folder)


def write(rows, name="in.jsonl"):
    rows = [{"id": k, "text": v} for k, v in rows.items()] if isinstance(rows, dict) else rows
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def kept(task=Dedupe, code=0, **arguments):
    if task is Dedupe:
        arguments = {"input": "in.jsonl", "output": "out.parquet"} | arguments
    job = api.run(task, workers=0, **arguments)
    assert job.outcome.exit_code == code, (job.outcome.why, list(job.failures()))
    return [row["id"] for row in rows_in(Path(job.outcome.output))]


def survivors(cells, resembles):
    found = []
    for key, cell in cells.items():
        if not any(resembles(cell, cells[other]) for other in found):
            found.append(key)
    return found


def runs_of_three(text):
    each = re.findall(r"[^\W_]+", text.lower())
    return set(zip(each, each[1:], each[2:], strict=False))


def jaccard(one, other):
    return len(one & other) / len(one | other)


@pytest.mark.parametrize("threshold", [0.7, 0.9])
def test_minhash_drops_what_a_loop_over_all_pairs_drops(threshold):
    drawn, paragraphs = random.Random(0), "\n\n".join(topics.values()).split("\n\n")
    texts = [" ".join(w) for p in paragraphs if len(w := re.findall("[A-Za-z]+", p)) > 50][:300]
    for text in drawn.choices(texts, k=400):
        edited = text.split()
        for _ in range(drawn.randint(1, 5)):
            edited[drawn.randrange(len(edited))] = drawn.choice(["cat", "dog"])
        texts.append(" ".join(edited).upper() + "!")
    drawn.shuffle(texts)
    write(texts := {f"t{n}": text for n, text in enumerate(texts)})
    runs = {key: runs_of_three(text) for key, text in texts.items()}
    wanted = survivors(runs, lambda a, b: jaccard(a, b) >= threshold)
    assert 200 < len(wanted) < 650
    assert kept(method="minhash", threshold=threshold) == wanted


def test_minhash_reads_scripts_without_spaces_and_texts_without_words():
    chinese = "今天早上我去市场买了很多新鲜的蔬菜和水果然后回家给全家人做了一顿丰盛的午饭"
    texts = [chinese, chinese + "吗", "किताब", "कताब", "...", "!!!", "!!!", None, None]
    write(dict(zip("abcdefghi", texts, strict=True)))
    assert kept(method="minhash") == list("acdefhi")


def test_cosine_does_not_drop_through_a_chain_of_look_alikes(monkeypatch):
    monkeypatch.setattr(search, "_ROWS_AT_ONCE", 7)
    angles = np.random.default_rng(0).uniform(0, 6, 100)
    vectors = {f"v{n}": [3 * np.cos(a), 3 * np.sin(a)] for n, a in enumerate(angles)}
    write([{"id": key, "embedding": vector} for key, vector in vectors.items()])
    assert kept(method="cosine") == survivors(vectors, lambda a, b: np.dot(a, b) / 9 >= 0.95)
    write([{"id": "a", "embedding": [1, 0]}, {"id": "b", "embedding": [1, 0, 0]}])
    job = api.run(Dedupe, input="in.jsonl", method="cosine", workers=0)
    assert "vectors of 2 and 3 numbers" in job.outcome.why


@pytest.mark.parametrize("output", ["out.parquet", "out"])
def test_after_any_edits_the_result_is_that_of_a_fresh_run(output, monkeypatch):
    drawn, rows = random.Random(1), {}
    for _ in range(6):
        for number in drawn.sample(range(30), 8):
            rows[number] = {"id": f"r{number}", "text": drawn.choice("abcdefghijkl")}
            rows[number]["score"] = drawn.choice([None, 9, 10, 11])
        best = sorted(rows.values(), key=lambda row: -(row["score"] or 0))
        wanted = survivors({row["id"]: row["text"] for row in best}, str.__eq__)
        write(rows.values())
        unique = Dedupe(input="in.jsonl", output=output, prefer="max:score")
        assert sorted(kept(loud(input=unique, output="loud.jsonl"))) == sorted(wanted)
        found = sorted(rows_in(Path(output)), key=lambda row: row["id"])
        found = [{name: row[name] for name in ("id", "text", "score")} for row in found]
        assert found == [rows[int(key[1:])] for key in sorted(wanted)]
        del rows[int(wanted[0][1:])]


def test_a_twin_comes_back_and_signatures_are_made_once(mill):
    write({"a": "same", "b": "same", "c": "other"})
    command = ["dedupe", "--input", "in.jsonl", "--output", "out.jsonl"]
    assert "rows dropped (duplicates): 1" in mill("run", *command).out
    assert 'dropped: a duplicate of "a"' in mill("show", "out.jsonl", "--dropped").out
    assert 'a duplicate of "a"' in mill("trace", "b").out
    assert mill.json("plan", *command)["to_run"] == 0
    write({"b": "same", "c": "other"})
    assert mill.json("run", *command)["steps"][0]["computed"] == 0
    assert rows_in(Path("out.jsonl")) == [{"id": "b", "text": "same"}, {"id": "c", "text": "other"}]
    mill("verify")


def test_numbers_in_a_csv_rank_as_numbers_and_other_text_is_refused():
    def run(*scores):
        with open("in.csv", "w", newline="") as file:
            csv.writer(file).writerows([("text", "score"), *(("same", s) for s in scores)])
        return api.run(Dedupe, input="in.csv", prefer="max:score", workers=0)

    assert run("", "9", "10").to_arrow().to_pylist() == [{"text": "same", "score": "10"}]
    assert run("4,25", "4,5").to_arrow()["score"].to_pylist() == ["4,5"]
    assert "--decimal-mark" in run("1.200", "4,5").outcome.why
    assert '"n/a" is neither' in run("n/a", "10").outcome.why
    with pytest.raises(InputError, match="stars"):
        api.run(Dedupe, input="in.csv", prefer="max:stars", workers=0)


def test_the_lines_of_a_text_file_are_rows():
    Path("in.txt").write_text("one\ntwo\none\n")
    job = api.run(Dedupe, input="in.txt", workers=0)
    assert job.to_arrow()["text"].to_pylist() == ["one", "two"]


def test_against_drops_the_rows_of_a_test_set_and_follows_it():
    write({"a": "one", "b": "two", "c": "two", "d": "three"})
    options = {"against": write([{"question": "two"}], "test.jsonl"), "against_column": "question"}
    assert kept(**options) == ["a", "d"]
    row = api.show("out.parquet", dropped=True).rows[0]
    assert (row.reason, row.inputs) == ('a duplicate of "1" in --against', {"text": "two"})
    assert row.survivor == {"id": "1", "question": "two"}
    write([{"question": "x"}, {"question": "one"}], "test.jsonl")
    assert kept(**options) == ["b", "d"]


def test_in_shards_a_repeated_id_goes_to_the_survivor():
    rows = [{"id": "a", "text": "same", "score": score} for score in (1, 5, 3)]
    write(rows)
    assert kept(output="out", prefer="max:score") == ["a"]
    assert rows_in(Path("out")) == [rows[1]]
    write([rows[0], rows[0] | {"text": "y"}, {"id": "c", "text": "y", "score": 0}])
    job = api.run(Dedupe, input="in.jsonl", output="other", max_failed=1, workers=0)
    assert job.outcome.exit_code and "no duplicates" in job.outcome.why


def test_a_part_of_the_rows_cannot_let_duplicates_into_a_finished_output():
    write({"a": "same", "b": "other", "c": "same"})
    assert kept(output="out", limit=1) == kept(output="out", limit=1) == ["a"]
    assert sorted(kept(output="out")) == ["a", "b"]
    for setting in ({"limit": 1}, {"append": True}):
        with pytest.raises(InputError, match="let duplicates in"):
            kept(output="out", **setting)


def test_pieces_are_compared_a_threshold_is_a_version_and_later_steps_can_be_tried():
    write({"a": "x y", "b": "y z"})
    unique = Dedupe(input=words(input="in.jsonl"), column="word", output="out.parquet")
    assert kept(unique) == ["a#0", "a#1", "b#1"]
    assert len(api.try_sample(loud(input=unique, output="loud.csv"), workers=0).rows) == 4
    with pytest.raises(InputError, match="compares all rows"):
        api.try_sample(unique)

    write({"a": "a b c d e f g h i j", "b": "a b c d e f g h i k"})
    assert kept(method="minhash", output="near.parquet") == ["a"]
    assert kept(method="minhash", output="near.parquet", threshold=0.9, overwrite=True) == [*"ab"]
    api.restore("near.parquet", 1)
    assert [row["id"] for row in rows_in(Path("near.parquet"))] == ["a"]


@pytest.fixture
def photos():
    """Details of two photographs. Each has a smaller and a blurred copy."""
    (folder := Path("photos")).mkdir()
    corners = [(x, y) for x in range(0, 481, 160) for y in (0, 140, 280)]
    for number, whole in enumerate(map(Image.fromarray, load_sample_images().images)):
        for x, y in corners:
            detail, name = whole.crop((x, y, x + 160, y + 140)), f"{number}-{x}-{y}"
            if np.asarray(detail.convert("L")).std() > 15:
                detail.save(folder / f"{name}-sharp.PNG")
                detail.resize((120, 105)).save(folder / f"{name}-small.jpg", quality=70)
                detail.filter(ImageFilter.GaussianBlur(1)).save(folder / f"{name}-blurred.webp")
    for colour in ("red", "blue"):
        Image.new("RGB", (80, 80), colour).save(folder / f"{colour}-sharp.PNG")
    return folder


def test_the_example_writes_the_sharpest_photographs_as_tars(sqlite_cluster, photos):
    mill, example = sqlite_cluster, f"{REPOSITORY}/examples/curate_photos.py:unique"
    (photos / "broken.jpg").write_bytes(b"\xff\xd8\xff no picture")
    mill.worker("cpu", BATCHMILL_TASKS=example)
    mill("enqueue", example, "--wait", "--set", "score.max_failed=5%")
    tars = sorted(map(str, Path("train").glob("*.tar")))
    samples = list(webdataset.WebDataset(tars, shardshuffle=False).decode())
    found = {sample["json"]["id"]: sample["png"] for sample in samples if "png" in sample}
    assert len(found) == len(samples) > 10
    assert found == {file.name: file.read_bytes() for file in photos.glob("*-sharp.PNG")}
    assert all(sample["json"].keys() == {"id", "image", "sharpness"} for sample in samples)
    assert "broken.jpg" in mill("failures").out
    mill("verify")
    mill("report", "--output", "report.html")
    assert re.search(r"resembles.*?<img", Path("report.html").read_text(), re.DOTALL)


def test_exact_compares_files_and_parquet_shards_load_as_images(photos):
    import datasets

    (photos / "zz.png").write_bytes((photos / "red-sharp.PNG").read_bytes())
    assert set(kept(input="photos", output="out")) == {f.name for f in photos.iterdir()} - {
        "zz.png"
    }
    loaded = datasets.Dataset(pyarrow.parquet.read_table("out"))[0]
    assert loaded["image"].size == Image.open(io.BytesIO(Path(loaded["path"]).read_bytes())).size


def test_the_same_command_finishes_after_a_kill(mill):
    write({f"r{n}": f"text {n % 40}" for n in range(100)})
    command = ["run", "dedupe", "--input", "in.jsonl", "--output", "out", "--workers", 0]
    mill.settings |= SHORT_LEASE
    mill.start(*command, BATCHMILL_KILL_AFTER_ROWS_PASSED_ON="1").finish(-signal.SIGKILL)
    mill(*command)
    assert {row["id"] for row in rows_in(Path("out"))} == {f"r{n}" for n in range(40)}
