"""A function that gets a file's path may read the path itself, such as a label in it."""

import json
from pathlib import Path

import pytest
from chain_tasks import rows_in
from PIL import Image

from batchmill import api
from batchmill.tasks import task

each_output = pytest.mark.parametrize("output", ["out.parquet", "out", "out/{id}.json"])


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(mill, monkeypatch):
    monkeypatch.chdir(mill.folder)


def write(paths, table="rows.jsonl"):
    rows = (json.dumps({"id": id_, "path": path}) for id_, path in paths.items())
    Path(table).write_text("\n".join(rows))


def make(*names):
    for file in map(Path, names):
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (2, 2)).save(file, "PNG")


def run(last, **settings):
    job = api.run(last, workers=0, **settings)
    assert job.outcome.exit_code == 0, (job.outcome.why, list(job.failures()))
    return job


def labels(output):
    files = {f.stem: json.loads(f.read_text())["label"] for f in Path().glob("out/*.json")}
    return files or {row["id"]: row["label"] for row in rows_in(Path(output))}


@task
def labelled(path: Path):
    return {"label": path.parent.name}


@task
def sized(path: Image.Image):
    return {"label": path.width}


@task
def passed_on(id):
    return {"n": 1}


@each_output
@pytest.mark.parametrize("is_later_step", [False, True])
def test_a_row_that_names_a_copy_of_its_file_is_computed_for_that(output, is_later_step):
    make("cats/1", "dogs/1", "cats/2")
    rows = passed_on(input="rows.jsonl", output="first.parquet") if is_later_step else "rows.jsonl"
    for folder, computed in [("cats", 2), ("dogs", 1), ("cats", 0)]:
        write({"a": f"{folder}/1", "b": "cats/2"})
        job = run(labelled(input=rows, output=output))
        assert labels(output) == {"a": folder, "b": "cats"}
        assert job.outcome.own.computed == computed
        assert not job.verify().damaged


@each_output
def test_another_table_that_names_a_copy_gets_its_own_result(output):
    make("cats/1", "dogs/1")
    for folder in ("cats", "dogs"):
        write({"a": f"{folder}/1"}, f"{folder}.jsonl")
        run(labelled(input=f"{folder}.jsonl", output=output), overwrite=True)
        assert labels(output) == {"a": folder}


@each_output
def test_another_folder_with_the_same_files_gets_its_own_results(output):
    make("cats/1.png", "dogs/1.png")
    for folder in ("cats", "dogs"):
        run(labelled(input=folder, output=output), overwrite=True)
        assert labels(output) == {"1.png": folder}


@each_output
def test_a_function_that_gets_an_image_keeps_its_result_for_a_copy(output):
    make("cats/1", "dogs/1")
    for folder, computed in [("cats", 1), ("dogs", 0)]:
        write({"a": f"{folder}/1"})
        assert run(sized(input="rows.jsonl", output=output)).outcome.computed == computed


@each_output
@pytest.mark.parametrize("name", ["rows.jsonl", "cats"])
def test_a_dataset_that_moves_as_a_whole_stays_current(output, name):
    make("here/cats/1")
    write({"a": "cats/1"}, "here/rows.jsonl")
    assert run(labelled(input=f"here/{name}", output=output)).outcome.computed == 1
    Path("here").rename("there")
    assert run(labelled(input=f"there/{name}", output=output)).outcome.computed == 0


@pytest.mark.parametrize("output", ["named.parquet", "named", "named/{id}.json"])
def test_rows_without_ids_keep_the_results_for_their_paths_as_they_move(output):
    @task
    def named(path: Path):
        return {"name": path.name}

    for names, computed in [("ab", 2), ("cab", 1)]:
        for name in names:
            Path(name).write_text(name)
        Path("rows.jsonl").write_text("".join(f'{{"path": "{name}"}}\n' for name in names))
        assert run(named(input="rows.jsonl", output=output)).outcome.computed == computed
    files = [json.loads(file.read_text()) for file in sorted(Path().glob("named/*.json"))]
    rows = files or sorted(rows_in(Path(output)), key=lambda row: row.get("id", ""))
    assert [row["name"] for row in rows] == [*"cab"]


@pytest.mark.parametrize("output", ["read.parquet", "read", "read/{id}.json"])
def test_a_row_that_names_another_file_of_the_same_size_and_times_is_computed(output, monkeypatch):
    @task
    def read(path: Path):
        return {"said": path.read_text()}

    for module in ("scheduler.scan.entries", "worker.attempt.stages"):  # As within one tick.
        monkeypatch.setattr(f"batchmill.{module}.signature_of_files", lambda _: "equal")
    for name in "ab":
        Path(name).write_text(name)
        write({"r": name})
        run(read(input="rows.jsonl", output=output))
        files = [json.loads(file.read_text()) for file in Path().glob("read/*.json")]
        assert [row["said"] for row in files or rows_in(Path(output))] == [name]
