"""Datasets in their usual forms: folders of tables, Arrow, media columns, tars and the hub."""

import contextlib
import gzip
import hashlib
import io
import json
import sqlite3
import sys
import tarfile
from pathlib import Path

import dataset_tasks
import datasets
import make_samples
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import random_models
import webdataset
from dataset_tasks import look, shout
from harness import SHORT_LEASE
from mock_hub import NAME, Hub
from PIL import Image
from services import wait_until

from batchmill import api
from batchmill.common.errors import InputError
from batchmill.storage.paths import to_path
from batchmill.tasks import read_table

TASKS = dataset_tasks.__file__
ROWS = [{"id": f"r{n}", "text": f"a dog barks {n}", "year": 2020 + n // 2} for n in range(6)]
LOUD = [row | {"loud": row["text"].upper()} for row in ROWS]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(mill, monkeypatch):
    monkeypatch.chdir(mill.folder)
    mill.settings["BATCHMILL_TASKS"] = f"{TASKS}:shout,{TASKS}:look"
    mill.settings["PYTHONPATH"] = str(Path(TASKS).parent)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return str(random_models.bert(tmp_path_factory.mktemp("bert"), tiny=True))


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return str(random_models.clip(tmp_path_factory.mktemp("clip"), tiny=True))


def write(name, content):
    (file := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content.encode() if isinstance(content, str) else content)


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), content := io.BytesIO())
    return content.getvalue()


def tar(members):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for name, member in members.items():
            (info := tarfile.TarInfo(name)).size = len(member)
            archive.addfile(info, io.BytesIO(member))
    return content.getvalue()


def run(function, input, output="out.parquet", **options):
    return api.run(function, input=input, output=output, workers=0, **options)


def rows_of(function, input, **options):
    assert run(function, input, **options).outcome.exit_code == 0
    return pq.read_table("out.parquet").to_pylist()


def errors_of(job):
    return {failure.key: failure.error for failure in job.failures()}


def save_rows(form):
    """ROWS as the usual writer of a form saves them. Gives the input that names them."""
    table, halves = pa.Table.from_pylist(ROWS), dict(enumerate([ROWS[:3], ROWS[3:]]))
    match form:
        case "parquet folder" | "pattern":
            for n, rows in halves.items():
                write(f"data/train-{n}.parquet", parquet(rows))
            write("data/README.md", "# Dogs")
            write("data/_SUCCESS", "")
            if form == "pattern":
                write("data/test-0.parquet", parquet(ROWS[:1]))
                return "data/train-*.parquet"
        case "jsonl folder":
            for n, rows in halves.items():
                write(f"data/{n}/part.jsonl.gz", gzip.compress(jsonl(rows)))
        case "hive parquet" | "hive csv":
            layout = {"partitioning": ["year"], "partitioning_flavor": "hive"}
            pyarrow.dataset.write_dataset(table, "data", format=form.split()[1], **layout)
        case "feather":
            pyarrow.feather.write_feather(table, "data.feather", chunksize=4)
            return "data.feather"
        case "save_to_disk":
            datasets.Dataset(table).save_to_disk("data", num_shards=2)
            datasets.load_from_disk("data").map(dict)  # This leaves a cache file beside them.
    return "data"


TABLES = ["parquet folder", "pattern", "jsonl folder", "hive parquet", "hive csv", "feather"]


@pytest.mark.parametrize("form", [*TABLES, "save_to_disk"])
def test_each_form_of_a_table_gives_its_rows_in_order(form):
    source = save_rows(form)
    assert rows_of(shout, source) == LOUD
    assert [tuple(row.values) for row in read_table(source, ["id", "year"])] == [
        (row["id"], row["year"]) for row in ROWS
    ]
    assert run(shout, source).outcome.computed == 0


def test_the_splits_of_a_saved_dataset_become_a_column():
    splits = {"train": ROWS[:4], "test": ROWS[4:]}
    saved = {name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}
    datasets.DatasetDict(saved).save_to_disk("data")
    expected = [row | {"split": "train" if n < 4 else "test"} for n, row in enumerate(LOUD)]
    assert rows_of(shout, "data") == expected


def test_partitions_keep_their_text_and_their_nulls():
    rows = [{"text": "a", "code": "007"}, {"text": "b", "code": "x/y z"}, {"text": "c"}]
    pq.write_to_dataset(pa.Table.from_pylist(rows), "data", ["code"])
    found = {row["text"]: row["code"] for row in rows_of(shout, "data")}
    assert found == {"a": "007", "b": "x/y z", "c": None}
    assert [row["code"] for row in rows_of(shout, "data/code=007/*.parquet")] == ["007"]


@pytest.mark.parametrize("output", ["out.parquet", "out"])
def test_a_folder_that_changes_costs_only_its_new_rows(output):
    run(shout, save_rows("parquet folder"), output)
    write("data/train-1.parquet", parquet([ROWS[3] | {"text": "edited"}, *ROWS[4:]]))
    write("data/train-2.parquet", parquet([{"id": "new", "text": "new", "year": 1}]))
    assert run(shout, "data", output).outcome.computed == 2
    expected = {row["id"]: row["loud"] for row in LOUD} | {"r3": "EDITED", "new": "NEW"}
    assert sorted(pd.read_parquet(output)[["id", "loud"]].itertuples(False)) == sorted(
        expected.items()
    )


@pytest.mark.parametrize("output", ["out.parquet", "out"])
def test_rows_without_ids_stay_apart_though_their_files_number_them_alike(output):
    for n in range(3):
        write(f"data/{n}/part.csv", f"text\nfirst {n}\nsecond {n}\n")
    assert run(shout, "data", output).outcome.exit_code == 0
    expected = [f"{place} {n}" for place in ("FIRST", "SECOND") for n in range(3)]
    assert sorted(pd.read_parquet(output).loud) == expected


@pytest.mark.parametrize(
    ("files", "source", "words"),
    [
        ({"a.csv": "text\na", "b.jsonl": jsonl(ROWS)}, "data", "several formats"),
        ({"a.csv": "text\na"}, "data/*.jsonl", "No file matches"),
        ({".hidden": ""}, "data", "holds no files"),
        ({"a.parquet": parquet(ROWS), "b.parquet": parquet(ROWS)[:-9]}, "data", "b.parquet is not"),
        ({"a.jsonl": jsonl(ROWS), "b.jsonl": jsonl([{"a": "b"}])}, "data", "b.jsonl has no column"),
        (
            {"a.parquet": parquet(ROWS), "b.parquet": parquet([{"text": "a", "year": "b"}])},
            "data",
            "b.parquet does not fit",
        ),
        ({"dataset_dict.json": '{"splits": ["train"]}'}, "data", "Save or copy it again"),
        ({"dataset_info.json": "{}", "state.json": '{"_data'}, "data", "Save or copy it again"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_folder_that_is_no_whole_table_is_refused(files, source, words):
    for name, content in files.items():
        write(f"data/{name}", content)
    with pytest.raises(InputError, match=words):
        run(shout, source)
    assert not Path("out.parquet").exists()


def test_a_folder_of_texts_has_a_row_for_each_file():
    write("data/a.txt", "one\r\ntwo\r\n")
    write("data/deep/b.md", "café".encode("utf-16"))
    write("data/c.txt.gz", gzip.compress(b"packed"))
    write("data/.DS_Store", b"\0")
    found = {row["id"]: row["loud"] for row in rows_of(shout, "data")}
    assert found == {"a.txt": "ONE\nTWO\n", "c.txt.gz": "PACKED", "deep/b.md": "CAFÉ"}
    write("data/d.txt.gz", gzip.compress(b"cut off")[:-9])
    job = run(shout, "data")
    assert list(errors_of(job)) == ["d.txt.gz"] and job.outcome.done == 3


@pytest.mark.parametrize("output", ["data/loud/{id}", "data/loud.csv", "data/shards", "{id}.json"])
@pytest.mark.parametrize("source", ["data", "data/**/*.txt"])
def test_an_output_within_or_above_the_input_is_not_read_as_input(source, output):
    write("data/a.txt", "one")
    for computed in (1, 0):
        outcome = run(shout, source, output).outcome
        assert (outcome.total, outcome.done, outcome.computed) == (1, 1, computed)


def test_files_that_would_be_taken_for_input_or_replace_it_are_refused():
    write("data/a.txt", "one")
    with pytest.raises(InputError, match="Name another folder"):
        run(shout, "data", "data/{stem}.txt", overwrite=True)
    assert Path("data/a.txt").read_text() == "one"


def test_texts_give_the_same_vectors_and_states_in_every_form(bert):
    t5 = str(random_models.t5(Path("t5").resolve(), tiny=True))
    write("one.jsonl", jsonl(ROWS))
    write("one.tar", tar({f"{row['id']}.txt": row["text"].encode() for row in ROWS}))
    for row in ROWS:
        write(f"texts/{row['id']}.txt", row["text"])
    found = []
    for source in ("one.jsonl", "one.tar", "texts", save_rows("hive parquet")):
        run("embed", source, f"{source}-out", model=bert)
        run("t5-encode", source, f"{source}-t5", model=t5, id_column="id", text_column="text")
        vectors = [np.load(file) for file in sorted(Path(f"{source}-out").iterdir())]
        states = [np.load(file)["arr_0"] for file in sorted(Path(f"{source}-t5").iterdir())]
        assert len(vectors) == len(states) == 6
        found.append(np.concatenate([array.ravel() for array in vectors + states]))
    np.testing.assert_allclose(found[1:], found[:1] * 3, atol=1e-4)


def test_dna_tokenize_takes_each_table_of_a_folder():
    tokenizer = str(make_samples.dna_tokenizer(Path("tokenizer").resolve()))
    write("data/a.csv", "sequence,label\nACGTAC,1\n")
    write("data/deep/b.csv", "sequence,label\nTTTTTTGG,0\n")
    run("dna-tokenize", "data", "all", tokenizer=tokenizer)
    run("dna-tokenize", "data/deep/b.csv", "one", tokenizer=tokenizer)
    (alone,) = Path("one").iterdir()
    assert len(list(Path("all").rglob("*.*"))) == 2
    assert Path("all/deep", alone.name).read_bytes() == alone.read_bytes()


def photographs(count=5):
    """Their files' contents by their keys. Each has a width of its own, and one is a PNG."""
    chance, found = np.random.default_rng(0), {}
    for n in range(count):
        image = Image.fromarray(chance.integers(0, 256, (200, 240 + n, 3), np.uint8))
        image.save(content := io.BytesIO(), "png" if n == 3 else "jpeg")
        found[f"p{n:02}"] = content.getvalue()
    return found


def name_of(key, content):
    return key + (".png" if content.startswith(b"\x89PNG") else ".jpg")


def seen(photos):
    """What `look` is to give for them."""
    images = {key: Image.open(io.BytesIO(content)) for key, content in photos.items()}
    return {key: hashlib.sha1(image.tobytes()).hexdigest() for key, image in images.items()}


def pixels_in(output):
    table = pq.read_table(output).to_pylist()
    assert len({row["id"] for row in table}) == len(table)
    return {row["id"].partition(".")[0]: row["pixels"] for row in table}


def save_photographs(form, photos):
    files = {name_of(key, content): content for key, content in photos.items()}
    cells = {"id": list(photos), "photo": [{"bytes": c, "path": n} for n, c in files.items()]}
    dataset = datasets.Dataset.from_dict(cells).cast_column("photo", datasets.Image())
    Path(form).mkdir()
    match form:
        case "folder":
            for name, content in files.items():
                write(f"{form}/{name}", content)
        case "parquet":
            for n in range(2):
                dataset.shard(2, n).to_parquet(f"{form}/{n}.parquet", batch_size=2)
        case "bytes":
            write(f"{form}/0.parquet", parquet([{"id": k, "jpg": c} for k, c in photos.items()]))
        case "save_to_disk":
            dataset.save_to_disk(form)
        case "webdataset":
            with webdataset.ShardWriter(f"{form}/%d.tar", maxcount=3, verbose=0) as writer:
                for key, content in photos.items():
                    suffix = name_of("", content)[1:]
                    writer.write({"__key__": key, suffix: content, "txt": "a dog", "cls": 1})
        case "gzipped":
            write(f"{form}/0.tar.gz", gzip.compress(tar(files)))
    return form


PHOTO_FORMS = ["folder", "parquet", "bytes", "save_to_disk", "webdataset", "gzipped"]


def assert_ledger_lacks(mill, photos):
    """They are noise, so they could not be packed into less room."""
    with contextlib.closing(sqlite3.connect(mill.folder / "ledger.sqlite")) as ledger:
        stored = sum(len(line) for line in ledger.iterdump() if line.startswith("INSERT"))
    assert 0 < stored < sum(map(len, photos.values())) / 3


@pytest.fixture(scope="module")
def expected_vectors(clip):
    import torch
    import transformers

    images = [Image.open(io.BytesIO(content)) for content in photographs().values()]
    pixels = transformers.CLIPImageProcessorPil.from_pretrained(clip)(images, return_tensors="pt")
    with torch.no_grad():
        vectors = transformers.CLIPVisionModel.from_pretrained(clip)(**pixels).pooler_output
    return pixels["pixel_values"].numpy(), vectors.numpy()


@pytest.mark.parametrize("form", PHOTO_FORMS)
def test_the_same_photographs_give_the_same_results_in_every_form(
    mill, form, clip, expected_vectors
):
    save_photographs(form, photos := photographs())
    run("embed", form, "vectors", model=clip)
    preprocess = {"data_dir": form, "image_save_dir": "tensors", "pytorch_ckpt_path": clip}
    api.run("siglip-preprocess", **preprocess, workers=0)
    run(look, form)
    tensors, vectors = (sorted(Path(name).iterdir()) for name in ("tensors", "vectors"))
    assert [file.name[:3] for file in tensors + vectors] == list(photos) * 2
    found = [np.fromfile(file, np.float32).reshape(3, 224, 224) for file in tensors]
    np.testing.assert_allclose(found, expected_vectors[0], atol=1e-5)
    np.testing.assert_allclose(list(map(np.load, vectors)), expected_vectors[1], atol=1e-4)
    assert pixels_in("out.parquet") == seen(photos)
    assert_ledger_lacks(mill, photos)


@pytest.mark.parametrize("form", PHOTO_FORMS)
def test_a_damaged_photograph_fails_alone_and_is_all_that_its_repair_costs(form):
    photos = photographs()
    save_photographs(form, photos | {"p01": photos["p01"][:700]})
    job = run(look, form, "out")
    ((key, error),) = errors_of(job).items()
    assert key.startswith("p01") and "damaged" in error and form in error
    assert (job.outcome.done, job.outcome.exit_code) == (4, 1)
    Path(form).rename("before")
    save_photographs(form, photos)
    assert run(look, form, "out").outcome.computed == 1
    assert pixels_in("out") == seen(photos)


def test_a_table_keeps_its_image_column_as_datasets_reads_it():
    run(look, save_photographs("parquet", photographs()))
    dataset = datasets.Dataset(pq.read_table("out.parquet"))
    assert [row["photo"].width for row in dataset] == list(dataset["width"]) == [*range(240, 245)]


@pytest.mark.parametrize("form", ["parquet", "webdataset"])
@pytest.mark.parametrize("task", ["function", "images", "texts"])
def test_photographs_that_are_kept_in_shards_bypass_the_ledger(mill, form, task, clip, bert):
    photos = photographs(3)
    column = "photo" if form == "parquet" else "jpg"
    embed = {"format": "parquet", "model": clip if task == "images" else bert}
    embed |= {"text_column": "id"} if task == "texts" else {}
    options = {} if task == "function" else embed
    source = save_photographs(form, photos)
    job = run(
        look if task == "function" else "embed", source, "out", keep_columns=[column], **options
    )
    kept = {row["id"]: row[column] for row in pq.read_table("out").to_pylist()}
    assert {k: c["bytes"] if form == "parquet" else c for k, c in kept.items()} == photos
    assert not job.verify().damaged
    assert_ledger_lacks(mill, photos)


def test_of_two_image_columns_one_must_be_named():
    photos = photographs(2)
    write("data.parquet", parquet([{"id": "a", "left": photos["p00"], "right": photos["p01"]}]))
    write("data.tar", tar({"a.left.jpg": photos["p00"], "a.right.jpg": photos["p01"]}))
    for source, column in {"data.parquet": "right", "data.tar": "right.jpg"}.items():
        with pytest.raises(InputError, match=r"several image columns \(left.*--image-column"):
            run(look, source)
        assert rows_of(look, source, image_column=column, overwrite=True)[0]["width"] == 241


def test_a_column_of_paths_counts_from_its_table_and_a_missing_file_fails_alone():
    write("data/pictures/a.jpg", photographs(1)["p00"])
    write("data/list.csv", "id,image\na,pictures/a.jpg\nb,pictures/b.jpg\nc,\n")
    job = run(look, "data/list.csv", "out")
    assert sorted(errors_of(job)) == ["b", "c"]
    assert pd.read_parquet("out").width.tolist() == [240]


@pytest.mark.parametrize("form", ["parquet", "webdataset", "folder"])
def test_a_stray_file_does_not_decide_what_a_folder_is(form, clip):
    save_photographs(form, photos := photographs())
    stray = {"labels.parquet": parquet(ROWS), "old.tar": tar({"a.jpg": photos["p00"]})}
    for name, content in (stray if form == "folder" else {"cover.jpg": photos["p00"]}).items():
        write(f"{form}/{name}", content)
    run("embed", form, "out", model=clip)
    assert sorted(file.name[:3] for file in Path("out").iterdir()) == list(photos)


def test_a_tar_gives_the_samples_that_webdataset_gives():
    members = {
        "a/1.txt": b"one",
        "a/1.json": b'{"score": 0.5}',
        "a/._1.txt": b"left by macOS",
        "b/1.TXT": "zwölf".encode(),
        "b/1.json": b'{"score": 2}',
    }
    write("data.tar", tar(members))
    samples = webdataset.WebDataset("data.tar", shardshuffle=False).decode()
    expected = [(s["__key__"], s["txt"], s["json"]["score"]) for s in samples if "txt" in s]
    rows = read_table("data.tar", ["id", "text", "json.score"])
    assert [tuple(row.values) for row in rows] == expected and len(expected) == 2


@pytest.mark.parametrize("damage", ["header", "zeros", "cut in a member", "cut between", "text"])
def test_damage_in_a_tar_is_reported_and_spares_the_other_samples(damage):
    members = {f"{n}.txt": b"\xff" if (damage, n) == ("text", 2) else b"a" * 99 for n in range(5)}
    content, third = bytearray(tar(members)), 2 * 1024
    if damage == "header":
        content[third : third + 512] = b"?" * 512
    elif damage == "zeros":
        content[third : third + 1024] = bytes(1024)
    elif damage != "text":
        del content[third + 550 * (damage == "cut in a member") :]
    write("data.tar", bytes(content))
    job = run(shout, "data.tar", "out", allow_partial=True)
    (error,) = errors_of(job).values()
    assert "damaged" in error and job.outcome.exit_code == 1
    assert sorted(pd.read_parquet("out").id) == list("01" if "cut" in damage else "0134")


def test_tars_that_were_joined_are_read_as_one():
    write("data.tar", tar({"a.txt": b"one"}) + tar({"b.txt": b"two"}))
    assert [row["loud"] for row in rows_of(shout, "data.tar")] == ["ONE", "TWO"]


PEAK = """
import sys
from batchmill.tasks import Column, read_table
def read(file):
    rows = read_table(file, [Column("jpg", by_reference=True)])
    return sum(len(row.values[0].read_bytes()) for row in rows)
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
for suffix in sys.argv[1:]:
    read("small" + suffix)
before = peak()
print(*(read("large" + suffix) for suffix in sys.argv[1:]), peak() - before)
"""


def test_memory_does_not_grow_with_the_size_of_a_file(mill):
    chance, size = np.random.default_rng(0), 50_000
    for name, count in {"small": 600, "large": 3000}.items():
        photos = [chance.bytes(size) for _ in range(count)]
        table = pa.table({"jpg": photos})
        pq.write_table(table, f"{name}.parquet", write_batch_size=16, compression=None)
        pyarrow.feather.write_feather(table, f"{name}.arrow", compression="uncompressed")
        write(f"{name}.tar", tar({f"{n}.jpg": photo for n, photo in enumerate(photos)}))
    ran = mill.spawn(sys.executable, "-c", PEAK, ".parquet", ".arrow", ".tar").finish()
    *sizes, more_megabytes = map(int, ran.out.split())
    assert sizes == [3000 * size] * 3 and more_megabytes < 40
    for file in Path().glob("large.*"):
        file.unlink()


@pytest.mark.parametrize("form", ["parquet", "webdataset"])
def test_a_job_over_photographs_survives_a_kill(sqlite_cluster, redis, form):
    """Once in `run` and once in a Celery worker."""
    mill, photos = sqlite_cluster, photographs(12)
    job = ["look", "--input", save_photographs(form, photos), "--output", "out.parquet"]
    job += ["--stop-at-width", 248, "--batch-size", 2]
    if form == "parquet":
        victim = mill.start("run", *job, "--workers", 1, **SHORT_LEASE)
    else:
        victim = mill.worker(**SHORT_LEASE)
        mill("enqueue", *job)
    mill.await_event("at-picture")
    done = wait_until(lambda: mill.job().status().done)
    victim.kill()
    assert not Path("out.parquet").exists()
    mill.sign("open-picture")
    if form == "parquet":
        assert mill.json("run", *job, "--workers", 1)["computed"] <= 12 - done
    else:
        mill.worker(**SHORT_LEASE)
        assert mill.job().wait(90).exit_code == 0
    assert list(pixels_in("out.parquet").items()) == list(seen(photos).items())
    assert_ledger_lacks(mill, photos)


@pytest.fixture
def hub(mill):
    with Hub() as hub:
        mill.settings |= {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(mill.folder / "hub"),
            "XDG_CACHE_HOME": str(mill.folder / "cache"),
        }
        yield hub


def test_a_job_keeps_the_commit_of_a_dataset_until_another_is_named(mill, hub):
    files = {"README.md": b"# Dogs", "data/test-0.parquet": parquet(ROWS[:1])}
    first = hub.commit(files | {"data/train-0.parquet": parquet(ROWS)})

    def command(revision="", **expected):
        source = f"hf://datasets/{NAME}{revision}/data/train-*"
        job = ["shout", "--input", source, "--output", "out.parquet", "--workers", 0]
        return mill.json("run", *job, *["--overwrite"] * bool(revision), **expected)

    assert command()["computed"] == 6 and pq.read_table("out.parquet").to_pylist() == LOUD
    assert hub.downloads == ["data/train-0.parquet"] and first in str(mill.job().row().options)
    hub.commit(files | {"data/train-0.parquet": parquet([*ROWS, ROWS[0] | {"text": "new"}])})
    hub.is_down = True
    assert command()["computed"] == 0 and pq.read_table("out.parquet").to_pylist() == LOUD
    hub.is_down = False
    assert command("@main")["computed"] == 1
    assert pd.read_parquet("out.parquet").loud.tolist() == [*(r["loud"] for r in LOUD), "NEW"]


@pytest.mark.parametrize("output", ["out.parquet", "out"])
def test_a_worker_with_a_cache_of_its_own_fetches_the_same_commit(sqlite_cluster, hub, output):
    mill, photos = sqlite_cluster, photographs()
    rows = [{"id": key, "image": {"bytes": c, "path": None}} for key, c in photos.items()]
    hub.commit({"cover.jpg": photos["p00"], "data/0.parquet": parquet(rows)})
    mill("enqueue", "look", "--input", f"hf://datasets/{NAME}", "--output", output)
    hub.commit({"data/0.parquet": parquet(rows[:1])})
    Path("hub").rename("out of reach")
    mill.worker(HF_HOME=str(mill.folder / "another hub"))
    assert mill.job().wait(60).exit_code == 0
    assert pixels_in(output) == seen(photos)


@pytest.mark.parametrize(
    ("name", "words"), [("acme/other", "Check the name"), (f"{NAME}/train.csv", "has no train.csv")]
)
def test_what_the_hub_lacks_is_refused(mill, hub, name, words):
    hub.commit({"test.csv": b"text\na\n"})
    job = ["shout", "--input", f"hf://datasets/{name}", "--output", "out.csv"]
    assert words in mill("run", *job, code=2).text.splitlines()[-1]


@pytest.mark.parametrize("name", ["hf://datasets/acme", "hf://datasets/a b/c"])
def test_a_name_that_is_no_dataset_is_refused_as_it_is_parsed(name):
    with pytest.raises(InputError, match="hf://datasets/owner/name"):
        to_path(name).at(None)


def test_a_part_of_a_dataset_in_the_cache_is_not_taken_for_the_whole(mill, hub):
    commit = hub.commit({f"{n}.csv": b"text\nrow %d\n" % n for n in range(2)})
    cached = Path("hub/hub", f"datasets--{NAME.replace('/', '--')}", "snapshots", commit)
    cached.mkdir(parents=True)
    (cached / "0.csv").write_bytes(hub.commits[commit]["0.csv"])
    Path("same.py").write_text("from batchmill.tasks import task\nsame = task(lambda text: {})\n")
    arguments = ["run", "same.py:same", "--input", f"hf://datasets/{NAME}@{commit}"]
    arguments += ["--output", "out.csv", "--workers", 0]
    hub.is_down = True
    assert "The hub did not give" in mill.refuses(*arguments)
    hub.is_down = False
    assert mill.json(*arguments)["done"] == 2
