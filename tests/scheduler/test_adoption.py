"""--adopt takes over only what a plain loop over today's input would have written."""

import csv
from pathlib import Path

import pyarrow.parquet
import pytest
from PIL import Image

from batchmill import api
from batchmill.common import chunk_size
from batchmill.tasks import Drop, InputError, task

CALLS = []
COUNT = 400


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(mill, monkeypatch):
    monkeypatch.chdir(mill.folder)


@task
def scaled(text, times: int):
    CALLS.append(text)
    return {"size": len(text) * times}


@task
def split(text):
    CALLS.append(text)
    return Drop("unwanted") if text == "drop" else [{"word": word} for word in text.split()]


@task
def file_size(path: Path):
    CALLS.append(path)
    return {"size": path.stat().st_size}


@task
def doubled(size):
    CALLS.append(size)
    return {"double": 2 * size}


def write(rows):
    with Path("in.csv").open("w") as file:
        csv.writer(file).writerows([("id", "text", "times", "path"), *rows])


def rows_of(texts):
    return [(f"r{n}", text, 2, f"files/{text}") for n, text in enumerate(texts)]


def run(kind, output, input="in.csv", **arguments):
    CALLS.clear()
    job = api.run(kind, input=input, output=output, workers=0, **arguments)
    assert job.outcome.exit_code == 0, job.outcome.why
    return pyarrow.parquet.read_table(output).to_pylist()


def adopt(kind, output, input="in.csv"):
    return run(kind, output, input, adopt=True, ledger="new.sqlite")


@pytest.mark.parametrize("kind", [scaled, split, file_size])
def test_a_row_of_a_table_is_adopted_only_if_it_has_the_records_cells(kind):
    texts = ["a b"] * COUNT
    texts[100], texts[200] = "drop", "other words"
    Path("files").mkdir()
    for text in {*texts, "new one"}:
        Path("files", text).write_text(text)
    write(rows := rows_of(texts))
    run(kind, "out/rows.parquet")
    for at in (100, 200):
        rows[at], rows[at + 1] = rows[at + 1], rows[at]
    rows[300] = ("r300", "new one", 2, "files/new one")
    write(rows)
    adopted = adopt(kind, "out/rows.parquet")
    assert len(CALLS) < COUNT / 8
    assert adopted == run(kind, "fresh/rows.parquet")


@task
def by_color(color):
    CALLS.append(color)
    return {"size": len(color)}


def test_a_table_without_the_tasks_columns_gives_no_row_and_is_kept():
    write(rows_of(["a b"] * COUNT))
    before = run(scaled, "rows.parquet")
    Path("in.csv").write_text("id,color\n" + "".join(f"r{n},red\n" for n in range(COUNT)))
    assert adopt(by_color, "rows.parquet") == run(by_color, "fresh.parquet")
    assert pyarrow.parquet.read_table("rows.parquet.outdated").to_pylist() == before


@pytest.mark.parametrize("kind", [scaled, split])
def test_rows_that_have_moved_are_adopted_by_their_ids(kind):
    rows = rows_of(f"text {'x' * n}" if n % 50 else "drop" for n in range(COUNT))
    write(rows)
    run(kind, "rows.parquet")
    write([("top", "a new row", 3, ""), *reversed(rows[5:])])
    adopted = adopt(kind, "rows.parquet")
    assert len(CALLS) < COUNT / 8
    assert adopted == run(kind, "fresh.parquet")


def test_the_table_of_a_folder_of_files_is_adopted():
    Path("files").mkdir()
    for n in range(COUNT):
        Path(f"files/{n}.txt").write_text("x" * n)
    before = run(file_size, "out/rows.parquet", "files")
    assert adopt(file_size, "out/rows.parquet", "files") == before and len(CALLS) < COUNT / 8


def test_the_table_of_a_folder_of_images_is_adopted():
    @task
    def width(image: Image.Image):
        CALLS.append(image)
        return {"width": image.width}

    Path("images").mkdir()
    for n in range(1, 101):
        Image.new("RGB", (n, 1)).save(f"images/{n}.png")
    before = run(width, "out/rows.parquet", "images")
    assert adopt(width, "out/rows.parquet", "images") == before and len(CALLS) < 50


def test_the_table_of_a_later_step_is_adopted(monkeypatch):
    monkeypatch.setattr(chunk_size, "ROWS", 32)  # So that there are several sections.
    write(rows_of("x" * n for n in range(1, COUNT)))
    first = scaled(input="in.csv", output="first.parquet")
    before = run(doubled, "last.parquet", first)
    assert adopt(doubled, "last.parquet", first) == before and len(CALLS) < COUNT / 4


@task
def replaces(text):
    return [{"text": word} for word in text.split()]


@task
def passes_on(text):
    return {"size": len(text)} | ({} if text == "odd" else {"path": "new"})


@task
def varies_in_columns(text):
    return {"number": 1, "about": "x"} | ({"rare": 1} if text == "rare" else {})


@task
def varies_in_fields(text):
    return {"number": 1, "about": {"a": 1} | ({} if text == "few" else {"b": 2})}


@task
def varies_in_numbers(text):
    return {"number": 7 if text == "odd" else 0.5, "about": None}


@task
def spells(number, about):
    return {"spelt": f"{number} {about}"}


@pytest.mark.parametrize(
    ("kind", "old", "new"),
    [(replaces, ("a b", "old"), ("a", "old")), (passes_on, ("odd", "old"), ("odd", "edited"))],
)
def test_a_cell_that_the_function_may_have_replaced_is_not_taken_for_the_inputs(kind, old, new):
    rows = rows_of(["x"] * COUNT)
    write([*rows[:9], ("r9", old[0], 2, old[1]), *rows[10:]])
    run(kind, "rows.parquet")
    write([*rows[:9], ("r9", new[0], 2, new[1]), *rows[10:]])
    assert adopt(kind, "rows.parquet") == run(kind, "fresh.parquet")


@pytest.mark.parametrize("kind", [varies_in_columns, varies_in_fields, varies_in_numbers])
def test_later_steps_get_from_an_adopted_table_what_the_function_returned(kind):
    def spelt(folder, **arguments):
        first = kind(input="in.csv", output=f"{folder}/first.parquet")
        return run(spells, f"{folder}/spelt.parquet", first, **arguments)

    write(rows_of(["x"] * 9 + ["odd", "few", "rare"] + ["x"] * COUNT))
    before = spelt("out")
    Path("out/spelt.parquet").unlink()
    assert spelt("out", adopt=True, ledger="new.sqlite") == before


def test_a_gap_is_not_adopted():
    write(rows_of(["a b"] * COUNT))
    places = {"input": "in.csv", "output": "rows.parquet", "workers": 0}

    @task
    def refuses(id):
        return {"size": 1 // (id != "r9")}

    assert api.run(refuses, allow_partial=True, **places).outcome.failed == 1
    outcome = api.run(refuses, adopt=True, ledger="new.sqlite", **places).outcome
    assert (outcome.failed, outcome.exit_code) == (1, 1) and outcome.computed < COUNT / 8


@pytest.mark.parametrize("name", [None, "part-0.parquet"])
def test_a_shard_whose_ids_cannot_be_read_is_refused_and_doubles_no_row(name):
    write(rows_of(["a", "b c"]))
    before, (shard,) = run(scaled, "out"), Path("out").glob("part-*")
    table = pyarrow.table({"id": ["r0", "r1"], "size": [0, 0]})
    pyarrow.parquet.write_table(table, shard := shard.rename(Path("out", name or shard.name)))
    with pytest.raises(InputError, match=f"cannot read back, such as {shard.name}"):
        adopt(scaled, "out")
    assert run(scaled, "out", overwrite=True, ledger="new.sqlite") == before
    assert pyarrow.parquet.read_table(Path("out.outdated", shard.name)) == table


def test_a_shard_with_its_label_and_no_sound_row_is_computed_again():
    write(rows_of(["a", "b c"]))
    before, (shard,) = run(scaled, "out"), Path("out").glob("part-*")
    footer = pyarrow.parquet.read_metadata(shard).metadata
    label = {key: text for key, text in footer.items() if key.startswith(b"batchmill")}
    edited = pyarrow.table({"id": ["r0", "r1"], "size": [0, 0]}, metadata=label)
    pyarrow.parquet.write_table(edited, shard)
    assert adopt(scaled, "out") == before and len(CALLS) == 2
