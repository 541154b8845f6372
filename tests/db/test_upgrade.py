"""What a release stored, and what was written against it, works with today's code."""

import csv
import json
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import make_samples
import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest
import random_models
from harness import REPOSITORY

from batchmill import api
from batchmill.tasks.ct2.translate import Translate
from batchmill.tasks.encoders.embed import Embed

SCRIPT = REPOSITORY / "tests/released/user_script.py"
UPGRADING = REPOSITORY / "CHANGELOG.md"
NUMBERS = range(100, 112)
LINES = [f"I have {number} books." for number in NUMBERS]


def unpacked(commit, folder):
    """A folder from which a released commit is imported as batchmill."""
    archive = ["git", "archive", "--prefix=batchmill/", "-o", folder / "code.tar", commit]
    assert not subprocess.run(archive, cwd=REPOSITORY).returncode, "Run: git fetch --unshallow"
    subprocess.run(["tar", "-xf", "code.tar"], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    return unpacked("c73379a", tmp_path_factory.mktemp("first-release"))


@pytest.fixture(scope="session")
def second_release(tmp_path_factory):
    return unpacked("9e6de21", tmp_path_factory.mktemp("second-release"))


def published(folder):
    return {
        file: (file.stat().st_ino, file.stat().st_mtime_ns)
        for name in ("finished", "halved", "killed")
        for file in (folder / name).rglob("*")
        if file.is_file() and ".batchmill" not in file.parts
    }


def states(file):
    return np.load(file)["arr_0"][0]


def assert_right(folder, reference):
    upper = [line.upper() for line in LINES]
    files = {file.name: file.read_text() for file in (folder / f"{folder.name}-files").iterdir()}
    assert files == {f"{number}.txt": line for number, line in enumerate(upper)}
    assert (folder / f"lines/{folder.name}.txt").read_text().splitlines() == upper
    german = (folder / "german/de.txt").read_text().splitlines()
    assert german == [f"Ich habe {number} Bücher." for number in NUMBERS]
    shards = pd.read_parquet(folder / "shards")
    assert sorted(map(int, shards["id"])) == list(NUMBERS)
    for key, row in zip(shards["id"], shards["states"], strict=True):
        for found in (np.stack(row), states(folder / f"states/{key}.npz")):
            np.testing.assert_allclose(found, states(reference / f"{key}.npz"), atol=1e-4)


@pytest.mark.parametrize(
    ("release", "database"),
    [("released", "sqlite"), ("released", "postgres"), ("second_release", "sqlite")],
)
def test_todays_code_finishes_what_a_release_began(mill, release, database, request):
    folder, released = mill.folder, request.getfixturevalue(release)
    mill.settings["BATCHMILL_TASKS"] = ""
    if database == "postgres":
        mill.use_ledger(request.getfixturevalue("postgres").new_database())
    (folder / "lines.txt").write_text("".join(f"{line}\n" for line in LINES))
    rows = (json.dumps({"segment_id": n, "caption": t}) for n, t in enumerate(LINES, 100))
    (folder / "rows.jsonl").write_text("\n".join(rows))

    began = mill.spawn(sys.executable, SCRIPT, "begin", PYTHONPATH=str(released))
    assert began.finish(-signal.SIGKILL).out.startswith(str(released))
    before = published(folder)
    assert (folder / "killed/.batchmill").is_dir() and any((folder / "halved/shards").iterdir())

    jobs = mill.spawn(sys.executable, SCRIPT, "finish").finish().json
    assert jobs == {
        "finished": [[job, 12, 0] for job in range(1, 6)],
        "halved": [[job, 12, 6] for job in range(6, 11)],
        "killed": [[11, 12, 6]],
    }
    assert before.items() <= published(folder).items()
    computed = (folder / "computed.log").read_text().splitlines()
    assert len(computed) == len(set(computed)) == 5 * 12
    for name in ("finished", "halved"):
        assert_right(folder / name, reference=folder / "finished/states")
    assert len(list((folder / "killed").iterdir())) == 12

    task = [f"{SCRIPT.with_name('user_tasks.py')}:Upper", "--input", "lines.txt", "--output"]
    assert mill.json("run", *task, "killed")["computed"] == 0
    assert mill.json("run", *task, "new", "--helpers", "its own option")["computed"] == 12
    assert mill.json("status", 1)["state"] == "finished"
    mill("report", 1)


def rows_by_output(folder):
    tables = ["table.parquet", "shards", "arrays", "first"]
    found = {name: pyarrow.parquet.read_table(folder / name).to_pylist() for name in tables}
    found["csv"] = list(csv.DictReader((folder / "table.csv").read_text().splitlines()))
    found["chain"] = list(map(json.loads, (folder / "chain.jsonl").read_text().splitlines()))
    found["files"] = [{"id": f.stem} | json.loads(f.read_text()) for f in folder.glob("files/*")]
    return {name: {row["id"]: row for row in rows} for name, rows in found.items()}


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_functions_and_chains_of_the_second_release_go_on(mill, second_release, database, request):
    def script(*arguments, **settings):
        file = SCRIPT.with_name("function_script.py")
        return mill.spawn(sys.executable, file, *arguments, **settings).finish().json

    def count_misread():
        """Now and then that release passed a 1 on as 1.0. Such a row is rightly computed again."""
        return (mill.folder / "computed.log").read_text().splitlines().count("1.0")

    def write_input():
        rows = (json.dumps({"id": f"r{n}", "text": text}) + "\n" for n, text in enumerate(texts))
        (mill.folder / "rows.jsonl").write_text("".join(rows))
        (mill.folder / "lines.txt").write_text("".join(f"{line}\n" for line in lines))

    if database == "postgres":
        mill.use_ledger(request.getfixturevalue("postgres").new_database())
    texts = ["text 1", "text 2", "same", "same", "drop", *(f"text {n}" for n in range(5, 12))]
    lines = list(LINES)
    write_input()
    script("finished", PYTHONPATH=str(second_release))
    misread = count_misread()
    script("halved", "half", PYTHONPATH=str(second_release))
    files, before = published(mill.folder), rows_by_output(mill.folder / "finished")
    done = [job.status().own.done for job in reversed(api.jobs(ledger=mill.ledger))][8:]

    computed = script("finished")
    assert computed.pop("chain") == misread and set(computed.values()) == {0}
    *single, first, last = done
    left = [12 - count for count in single] + [12 - first + 11 - last + count_misread() - misread]
    assert list(script("halved").values()) == left and all(0 < count < 12 for count in single)
    changed = {path.name for path, _ in files.items() - published(mill.folder).items()}
    assert changed <= ({"chain.jsonl"} if misread else set())

    texts[7], lines = "edited", ["A new first line.", *lines]
    write_input()
    computed = script("finished")
    assert computed.pop("chain") == 2 and set(computed.values()) == {1}
    for name, rows in rows_by_output(mill.folder / "finished").items():
        assert rows.keys() == before[name].keys()
        assert [key for key in rows if rows[key] != before[name][key]] == ["r7"], name


ASKING = """
import json, pathlib
from batchmill import api
from batchmill.tasks import task
from helpers import clean

@task
def ask(text, *, api_key: str):
    return {"made": pathlib.Path("prompt.txt").read_text() + clean(text)}

job = api.run(ask, input="rows.csv", output="out.csv", api_key="made-up-key", workers=0)
print(json.dumps(job.outcome.computed))
"""


@pytest.mark.parametrize("edited", ["prompt.txt", "helpers.py"])
def test_results_of_the_second_release_are_watched_from_now_on(mill, second_release, edited):
    files = {"go.py": ASKING, "helpers.py": "def clean(t): return t", "prompt.txt": "?"}
    for name, text in (files | {"rows.csv": "id,text\na,one\n"}).items():
        (mill.folder / name).write_text(text)
    assert mill.spawn(sys.executable, "go.py", PYTHONPATH=str(second_release)).finish().json == 1
    assert mill.spawn(sys.executable, "go.py").finish().json == 0
    assert mill.job().row().options["api_key"] == "***"
    (mill.folder / edited).write_text(files[edited] + " * 2")
    assert edited in mill.spawn(sys.executable, "go.py").finish(1).text


DAMAGE = """
from unittest import mock
from batchmill import api
from batchmill.scheduler.currency import Currency
from batchmill.tasks.ct2.translate import Translate
from batchmill.tasks.encoders.embed import Embed

# As when two jobs scan at the same moment, neither sees where the other puts an id.
with mock.patch.object(Currency, "from_siblings", return_value={}):
    for name in "ab":
        api.run(Embed(input=[f"{name}.csv"], output="shards", model="./bert", format="parquet",
                      shard_size=4), workers=0)
for name in ("mon", "tue"):
    api.run(Embed(input=[f"{name}.txt"], output="days", model="./bert"), workers=0)
for column in "aba":
    api.run(Translate(input="two.csv", output="de/out.txt", text_column=column, device="cpu",
                      model="google-t5/t5-small", prefix="translate English to German: "),
            workers=0)
"""


def test_what_the_release_got_wrong_is_mended_without_doing_it_all_again(mill, released):
    folder, model = mill.folder, str(random_models.bert(mill.folder / "bert", tiny=True))
    for name, numbers in {"a": range(8), "b": range(6, 12)}.items():
        (folder / f"{name}.csv").write_text("id,text\n" + "".join(f"{n},{n}\n" for n in numbers))
    (folder / "mon.txt").write_text("1\n2\n")
    (folder / "tue.txt").write_text("3\n")
    (folder / "two.csv").write_text(f"a,b\n{LINES[0]},{LINES[1]}\n")
    mill.spawn(sys.executable, "-c", DAMAGE, PYTHONPATH=str(released)).finish()
    assert len(pd.read_parquet(folder / "shards")) == 14

    job = mill.job(2)
    assert sorted((row.key, row.problem[-7:]) for row in job.verify(repair=True).damaged) == [
        ("6", "doubled"),
        ("7", "doubled"),
    ]
    job.resume(workers=0)
    assert sorted(map(int, pd.read_parquet(folder / "shards")["id"])) == list(range(12))
    assert not job.verify().damaged and not mill.job(1).verify().damaged

    days = [
        Embed(input=[folder / f"{n}.txt"], output=folder / "days", model=model)
        for n in ("tue", "mon")
    ]
    assert [api.run(task, workers=0).outcome.computed for task in days] == [0, 1]
    assert len(list(folder.glob("days/mon.txt/*"))) == 2

    german = {"model": "google-t5/t5-small", "prefix": "translate English to German: "}
    files = {"input": folder / "two.csv", "output": folder / "de/out.txt", "device": "cpu"}
    for column, number, computed in [("a", 100, 0), ("b", 101, 1), ("a", 100, 1)]:
        assert files["output"].read_text() != f"Ich habe {number} Bücher.\n"
        job = api.run(Translate(**files, **german, text_column=column), workers=0)
        assert files["output"].read_text() == f"Ich habe {number} Bücher.\n"
        assert job.outcome.computed <= computed


NOTEBOOK = """
import json, sys
from pathlib import Path
from batchmill import api
from batchmill.tasks import Artifact, Record, Task
from batchmill.tasks.ct2.translate import Translate

class Say(Task):
    model: str = "./model"
    output: Path = Path("said")

    def records(self):
        return [Record("a", outputs=["a"])]

    def process(self, model, batch, word=sys.argv[1]):
        yield Artifact(batch[0], "a", word)

german = {"model": "google-t5/t5-small", "prefix": "translate English to German: "}
for task in [Say(), Translate(input="in.txt", output="de/out.txt", **german)][: int(sys.argv[2])]:
    print(api.run(task, workers=0, overwrite=isinstance(task, Say)).outcome.computed)
"""


def test_work_stays_current_although_more_is_watched_and_paragraphs_can_be_redone(mill, released):
    def computed(word, tasks=1, **settings):
        ran = mill.spawn(sys.executable, "-c", NOTEBOOK, word, tasks, **settings)
        return list(map(int, ran.finish().out.split()))

    (model := mill.folder / "model").mkdir()
    for name in ("model.safetensors", "chat_template.jinja"):
        (model / name).write_text("old")
    (mill.folder / "in.txt").write_text(f"{LINES[0]}\n{' '.join(LINES)}\n")
    assert computed("one", 2, PYTHONPATH=str(released)) == [1, 2]
    assert (mill.folder / "de/out.txt").read_text().count("Bücher") < 13
    assert computed("one", 2) == [0, 0]

    (command,) = re.findall(r"`batchmill (recompute JOB --matching '\[.*?)`", UPGRADING.read_text())
    assert mill.json(*shlex.split(command.replace("JOB", "2")), "--workers", 0)["computed"] == 1
    assert (mill.folder / "de/out.txt").read_text().count("Bücher") == 13
    assert computed("two") == [1]
    (model / "chat_template.jinja").write_text("new")
    assert computed("two") == [1]


LABELLING = """
import sys
from pathlib import Path
from batchmill import api
from batchmill.tasks import task

@task
def labelled(path: Path):
    with open("calls", "a") as calls:
        calls.write(".")
    return {"label": path.parent.name}

for output in ("table.jsonl", "shards", "files/{id}.json"):
    job = api.run(labelled(input=sys.argv[1], output=output), workers=0)
    assert job.outcome.exit_code == 0
"""


@pytest.mark.parametrize("has_ids", [False, True])
def test_results_for_paths_stay_current_until_a_row_names_another(mill, second_release, has_ids):
    def calls(table, paths, **settings):
        rows = ({"path": path} | ({"id": Path(path).name} if has_ids else {}) for path in paths)
        (folder / table).write_text("\n".join(map(json.dumps, rows)))
        (folder / "calls").write_text("")
        mill.spawn(sys.executable, "labelling.py", table, **settings).finish()
        expected = [Path(path).parent.name for path in paths]
        assert list(pd.read_json(folder / "table.jsonl", lines=True)["label"]) == expected
        assert sorted(pd.read_parquet(folder / "shards")["label"]) == sorted(expected)
        in_files = (json.loads(file.read_text()) for file in folder.glob("files/*.json"))
        assert sorted(each["label"] for each in in_files) == sorted(expected)
        return len((folder / "calls").read_text())

    folder, mill.settings["BATCHMILL_TASKS"] = mill.folder, ""
    (folder / "labelling.py").write_text(LABELLING)
    for file in (folder / kind / name for kind in ("cats", "dogs") for name in "abc"):
        file.parent.mkdir(exist_ok=True)
        file.write_text(file.name)
    assert calls("rows.jsonl", ["cats/a", "cats/b"], PYTHONPATH=str(second_release)) == 6
    (folder / "cats/a").touch()
    assert calls("rows.jsonl", ["cats/a", "cats/b"]) == 0
    assert calls("rows.jsonl", ["cats/c", "cats/a", "cats/b"]) == 3
    if not has_ids:
        assert calls("rows.jsonl", ["cats/c", "dogs/a", "cats/b"]) == 3
    else:
        (folder / "rows.jsonl").unlink()
        assert calls("renamed.jsonl", ["cats/c", "cats/a", "cats/b"]) == 0
        assert calls("renamed.jsonl", ["cats/c", "dogs/a", "cats/b"]) == 3
        assert calls("renamed.jsonl", ["cats/c", "cats/b", "dogs/a"]) == 0


BUILT_IN_JOBS = """
import sys
from batchmill import api
from batchmill.tasks.ct2.translate import Translate
from batchmill.tasks.encoders.embed import Embed
from batchmill.tasks.encoders.t5 import T5Encode
from batchmill.tasks.siglip.preprocess import SiglipPreprocess

out, settings = sys.argv[1], {"helpers": int(sys.argv[2])} if sys.argv[2:] else {}
german = {"model": "google-t5/t5-small", "prefix": "translate English to German: "}
for task in [
    T5Encode(save_dir="captions", output=f"{out}/t5", model="google/flan-t5-small"),
    Embed(input=["english.txt"], output=f"{out}/texts"),
    Embed(input=["images"], output=f"{out}/images", model="./clip"),
    Translate(input="english.txt", output=f"{out}/de/de.txt", **german),
    SiglipPreprocess(data_dir="images", image_save_dir=f"{out}/pixels",
                     classnames_file="classes.txt", text_save_dir=f"{out}/names"),
]:
    job = api.run(task, ledger=f"{out}.sqlite", workers=0, batch_size=24, **settings)
    assert job.outcome.exit_code == 0
"""


def test_the_built_in_tasks_give_the_bytes_of_the_release_through_helpers(mill, released):
    make_samples.text(mill.folder)
    make_samples.siglip(mill.folder)
    random_models.clip(mill.folder / "clip", tiny=True)
    mill.spawn(sys.executable, "-c", BUILT_IN_JOBS, "then", PYTHONPATH=str(released)).finish()
    mill.spawn(sys.executable, "-c", BUILT_IN_JOBS, "now", 1).finish()
    then, now = (
        {file.relative_to(folder): file.read_bytes() for file in folder.glob("[!.]*/[!.]*")}
        for folder in (mill.folder / "then", mill.folder / "now")
    )
    assert len(then) == 24 + 8 + 6 + 1 + 6 + 1 and now.keys() == then.keys()
    vectors = [path for path in then if path.parent.name == "texts"]
    assert [path for path in then if now[path] != then[path] and path not in vectors] == []
    for path in vectors:  # These come from another runtime now, which rounds otherwise.
        old, new = (np.load(mill.folder / side / path) for side in ("then", "now"))
        np.testing.assert_allclose(new, old, atol=1e-6, strict=True)
