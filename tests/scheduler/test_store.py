"""Results have a store of their own: none is paid for twice, and none is lost in silence."""

import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from chain_tasks import rows_in

from batchmill import api
from batchmill.common.failpoints import Failpoint
from batchmill.storage.places.folder import LocalFolder
from batchmill.tasks import Artifact, Drop, InputError, Part, Record, Source, Task, task
from batchmill.tasks.rows import base
from batchmill.worker.saving import publish

TABLE, SHARDS, FILES = "out.jsonl", "out", "out/{id}.json"
each_output = pytest.mark.parametrize("output", [TABLE, SHARDS, FILES])
each_folder = pytest.mark.parametrize("output", [SHARDS, FILES])
CALLS = []
pytestmark = pytest.mark.usefixtures("small_chunks_in_a_folder_of_its_own")


def sample(text, prompt):
    CALLS.append(text)
    if text == "bad":
        raise InputError("it is bad")
    return {"said": f"{prompt}:{text}", "number": random.SystemRandom().random()}


@task
def ask(text, *, prompt: str = "first"):
    return sample(text, prompt)


@task(pure=True)
def ask_once(text):
    return Drop("unwanted") if text == "drop" else sample(text, "")


@task
def vector(text, *, scale: int = 1):
    CALLS.append(text)
    return {"vector": np.random.default_rng().random(100_000, "float32") * scale}


def write(texts, name="in.jsonl"):
    """By id, or as a number of rows that all differ."""
    texts = {f"r{n}": f"text {n}" for n in range(texts)} if isinstance(texts, int) else texts
    Path(name).parent.mkdir(exist_ok=True)
    rows = ({"id": key, "text": text, "length": len(text)} for key, text in texts.items())
    Path(name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return texts


def run(output, kind=ask, input="in.jsonl", code=0, **arguments):
    """Gives the number of calls, which `plan` must have foreseen."""
    arguments = {"input": input, "output": output, "shard_size": 3} | arguments
    planned = api.plan(kind, **arguments)
    CALLS.clear()
    job = api.run(kind, workers=0, **arguments)
    assert job.outcome.exit_code == code, (job.outcome.why, list(job.failures()))
    assert code or planned.to_run == job.outcome.computed
    return len(CALLS)


def read(output):
    if "{id}" in output:
        return {file.stem: json.loads(file.read_text()) for file in Path(output).parent.iterdir()}
    rows = rows_in(Path(output))
    assert len({row["id"] for row in rows}) == len(rows)
    return {row.pop("id"): row for row in rows}


def numbers(output):
    return {key: row["number"] for key, row in read(output).items()}


def stored_bytes():
    return b"".join(file.read_bytes() for file in Path(".batchmill").rglob("*") if file.is_file())


def delete(output):
    Path(output).unlink() if output == TABLE else shutil.rmtree(output)


@each_output
def test_trying_other_prompts_on_a_few_rows_loses_no_result(any_mill, output):
    write(12)
    assert run(output) == 12
    first = read(output)
    for prompt in ("second", "third"):
        assert run(output, prompt=prompt, limit=2, overwrite=True) == 2
        assert read(output)["r0"]["said"] == f"{prompt}:text 0"
    with pytest.raises(InputError, match="--overwrite"):
        run(output)
    assert run(output, overwrite=True) == 0
    assert read(output) == first and not api.job().verify().damaged
    assert not list(Path().glob("*.outdated*"))


@each_output
def test_an_edit_that_is_undone_costs_nothing(output):
    texts = write(6)
    run(output)
    first = read(output)
    write(texts | {"r2": "edited"})
    assert run(output) == 1
    write(texts)
    assert run(output) == 0 and read(output) == first


@pytest.mark.parametrize("output", [TABLE, SHARDS])
def test_a_deleted_output_is_written_again_from_the_store(output):
    write(7)
    run(output)
    first = read(output)
    delete(output)
    assert run(output) == 0 and read(output) == first


@pytest.mark.parametrize("output", [TABLE, SHARDS])
def test_a_deleted_store_is_filled_again_from_the_output(output):
    texts = write(7)
    run(output)
    first = numbers(output)
    shutil.rmtree(".batchmill")
    write(texts | {"r1": "edited"})
    assert run(output) == 1
    assert [key for key, number in numbers(output).items() if number != first[key]] == ["r1"]


def test_other_kept_columns_cost_nothing():
    write(7)
    run(SHARDS, keep_columns=["text"])
    first = numbers(SHARDS)
    for kept in (["length"], [], ["length", "text"]):
        assert run(SHARDS, keep_columns=kept) == 0
        assert numbers(SHARDS) == first
        assert {tuple(row) for row in read(SHARDS).values()} == {(*kept, "said", "number")}


def test_a_result_that_replaces_a_kept_column_survives_a_change_of_those():
    shout = task(lambda text: {"text": text.upper()})
    write(3)
    for kept in (["text"], ["length"]):
        run(SHARDS, shout, keep_columns=kept)
        assert read(SHARDS)["r1"]["text"] == "TEXT 1"


@pytest.mark.parametrize("output", ["out.parquet", SHARDS])
def test_as_text_changes_an_output_that_is_written_already(output):
    write(5)
    run(output)
    first = numbers(output)
    assert run(output, as_text=["number"]) == 0
    assert numbers(output) == {key: repr(number) for key, number in first.items()}
    assert run(output) == 0 and numbers(output) == first


@pytest.mark.parametrize(
    ("output", "other"),
    [(TABLE, "b.csv"), (TABLE, "b"), (SHARDS, "b.jsonl"), (SHARDS, "b"), (FILES, "b/{id}.json")],
)
def test_another_output_takes_the_results_only_when_told_to(output, other):
    texts = write(6)
    run(output)
    write(texts | {"new": "new"})
    assert api.plan(ask, input="in.jsonl", output=other).reusable == [str(Path(output).absolute())]
    with pytest.raises(InputError, match="no results of this task with this code"):
        run(other, reuse=output, prompt="second")
    assert run(other, reuse=output) == 1
    taken = api.job().to_arrow().to_pylist() if "{" not in other else None
    found = {row["id"]: float(row["number"]) for row in taken} if taken else numbers(other)
    assert numbers(output).items() < found.items()


def test_a_limit_never_shortens_a_table():
    texts = write(9)
    run(TABLE)
    first = read(TABLE)
    write({"r0": "edited"} | {key: f"{text}!" for key, text in texts.items()})
    assert run(TABLE, limit=2) == 2 and read(TABLE) == first
    assert "keeps its 9 rows" in api.job().status().why
    assert run(TABLE) == 7 and read(TABLE)["r8"]["said"] == "first:text 8!"


@each_output
def test_equal_rows_each_have_their_own_result_and_keep_it(output):
    write(dict.fromkeys("abcdefghi", "same"))
    assert run(output) == 9
    first = numbers(output)
    assert len(set(first.values())) == 9
    write(dict.fromkeys("zihgfedcba", "same"))
    assert run(output) == 1
    assert first.items() < numbers(output).items() and len(set(numbers(output).values())) == 10


@pytest.mark.parametrize("output", [TABLE, SHARDS])
def test_a_renamed_row_takes_its_result_along_and_leaves_none_behind(any_mill, output):
    others = {"c": "other", "d": "more"}
    write({"a": "same"} | others)
    run(output)
    first = numbers(output)["a"]
    write({"b": "same"} | others)
    assert run(output) == 0 and numbers(output)["b"] == first
    write({"a": "same", "b": "same"} | others)
    assert run(output) == 1 and numbers(output)["a"] != numbers(output)["b"] == first


@each_output
def test_rows_without_ids_move_with_their_own_results(output):
    def run_on(lines):
        Path("in.txt").write_text("".join(f"{line}\n" for line in lines))
        calls = run(output, input="in.txt")
        rows = rows_in(Path(output)) if output == TABLE else list(read(output).values())
        assert sorted(row["said"][6:] for row in rows) == sorted(lines)
        return calls, {row["number"] for row in rows}

    _, first = run_on("xyxzxy")
    calls, now = run_on("wxyxzxyx")
    assert calls == 2 and first < now and len(now) == 8


@each_output
def test_a_pure_function_computes_equal_rows_once(any_mill, output):
    texts = write({f"r{n}": ["x", "y", "drop"][n % 3] for n in range(18)})
    run(output, ask_once)
    assert sorted(CALLS) == ["x", "y"] and len(read(output)) == 12
    assert api.job().results().notes == {"rows dropped (unwanted)": 6}
    write({"new": "x"} | texts)
    assert run(output, ask_once) == 0 and len(set(numbers(output).values())) == 2


@each_output
def test_a_row_leaves_with_its_record_and_returns_for_free(any_mill, output):
    texts = write(8)
    run(output)
    first = read(output)
    write({key: texts[key] for key in ["r0", "r1", "r2", "r6", "r7"]})
    assert run(output) == 0 and sorted(read(output)) == ["r0", "r1", "r2", "r6", "r7"]
    write(texts)
    assert run(output) == 0 and read(output) == first


@each_folder
@pytest.mark.parametrize("selection", [{"limit": 2}, {"start": 1}, {"end": 3}])
def test_a_selection_removes_nothing(output, selection):
    write(6)
    run(output)
    write(4)
    run(output, **selection)
    assert len(read(output)) == 6


@each_folder
def test_a_deleted_document_leaves_although_the_pattern_has_changed_too(output):
    Path("docs").mkdir()
    for name in ["a.txt", "b.txt", "c.txt", "d.md"]:
        Path("docs", name).write_text(name)
    run(output, input="docs/*.txt")
    Path("docs/b.txt").unlink()
    assert run(output, input="docs/*") == 1
    assert sorted(read(output)) == ["a.txt", "c.txt", "d.md"]
    run(output, input="docs/a*")  # A narrower pattern leaves the others where they are.
    assert len(read(output)) == 3


@each_folder
def test_the_rows_of_another_input_stay_even_once_that_is_deleted(output):
    write({"a": "a"}, "days/mon.jsonl")
    run(output, input="days/mon*.jsonl")
    Path("days/mon.jsonl").unlink()
    write({"b": "b"}, "days/tue.jsonl")
    run(output, input="days/tue*.jsonl", prune=True)
    assert sorted(read(output)) == ["a", "b"]


@each_folder
def test_most_rows_leave_only_when_asked_and_append_keeps_them(output):
    write(5)
    run(output)
    write({"r0": "text 0", "tue": "tue"})
    with pytest.raises(InputError, match=r"4 of the input's 5 rows.*--prune.*--append"):
        run(output)
    assert len(read(output)) == 5
    assert run(output, append=True) == 1
    write({"r0": "text 0", "tue": "tue", "wed": "wed"})
    assert run(output) == 1 and len(read(output)) == 7
    run(output, prune=True)
    assert sorted(read(output)) == ["r0", "tue", "wed"]


def test_append_is_refused_where_it_could_not_keep_the_rows():
    write(2)
    with pytest.raises(InputError, match="single table"):
        run(TABLE, append=True)
    Path("in.txt").write_text("mon\n")
    run(SHARDS, input="in.txt", append=True)
    Path("in.txt").write_text("tue\n")
    with pytest.raises(InputError, match="needs rows with ids"):
        run(SHARDS, input="in.txt", append=True)


@each_output
@pytest.mark.parametrize("has_ids", [True, False])
def test_prune_erases_a_row_from_every_version_and_no_other_row(any_mill, output, has_ids):
    def run_on(lines, **arguments):
        write({line: line for line in lines})
        Path("in.txt").write_text("".join(f"{line}\n" for line in lines))
        return run(output, input="in.jsonl" if has_ids else "in.txt", overwrite=True, **arguments)

    lines = ["one", "two", "three", "secret"]
    for prompt in ("first", "second"):
        run_on(lines, prompt=prompt)
    assert run_on(lines[:3], prompt="second") == 0
    assert b"first:secret" in stored_bytes() and b"second:secret" in stored_bytes()
    assert run_on(lines[:3], prompt="second", prune=True) == 0
    assert b"secret" not in stored_bytes()
    assert run_on(lines[:3], prompt="first") == 0


@each_output
def test_prune_erases_the_result_that_its_own_run_replaces(output):
    write({"a": "one", "b": "secret"})
    run(output)
    write({"a": "one", "b": "redacted"})
    assert run(output, prune=True) == 1
    assert b"secret" not in stored_bytes()


@each_output
def test_prune_erases_what_a_lost_ledger_has_stored(output):
    write({"a": "one", "b": "secret"})
    for prompt in ("first", "second"):
        run(output, prompt=prompt, overwrite=True, ledger="lost.sqlite")
    assert b"secret" in stored_bytes()
    write({"a": "one"})
    run(output, overwrite=True, prune=True)
    assert b"secret" not in stored_bytes()


def test_reading_another_column_of_the_same_input_leaves_no_backup():
    write(3)
    assert [run(TABLE, text_column=name) for name in ("text", "id", "text")] == [3, 3, 0]
    assert not list(Path().glob("*.outdated*"))


def test_a_table_that_cannot_be_adopted_is_kept():
    write(2)
    mine = "id,text,length,said,number,notes\nr0,text 0,6,a,1,mine\nr1,text 1,6,b,2,too\n"
    Path("out.csv").write_text(mine)
    api.run(ask, workers=0, input="in.jsonl", output="out.csv", adopt=True)
    assert "r0,text 0,6,first:text 0," in Path("out.csv").read_text()
    assert Path("out.csv.outdated").read_text() == mine


@pytest.mark.parametrize("append", [True, False])
def test_other_kept_columns_do_not_put_appended_rows_out_unasked(append):
    for day in ("mon", "tue"):
        write({day: day})
        run(SHARDS, append=True)
    with pytest.raises(InputError, match="another --keep-columns"):
        run(SHARDS, append=append, keep_columns=["text"])
    assert sorted(read(SHARDS)) == ["mon", "tue"]


@each_output
def test_clean_frees_what_is_not_published(mill, output):
    write(9)
    run(output)
    run(output, prompt="second", overwrite=True)
    published, size = read(output), len(stored_bytes())
    assert api.job().store_bytes() == mill.json("status")["store_bytes"] == size
    assert mill.json("clean", output, "--dry-run")["results"] == 9 and len(stored_bytes()) == size
    found = mill.json("clean", output)
    assert found["results"] == 9 and found["bytes"] == size - len(stored_bytes())
    assert b"first:" not in stored_bytes() and read(output) == published
    assert run(output, prompt="second") == 0 and run(output, overwrite=True) == 9


def test_clean_spares_the_results_that_wait_for_their_table():
    texts = write(write(5) | {"r2": "bad"})
    run(TABLE, code=1)
    assert api.clean(TABLE) == (0, 0, 4)
    write(texts | {"r2": "mended"})
    assert run(TABLE) == 1


def test_small_packs_are_merged_and_unlisted_ones_collected():
    write(20)
    run(TABLE, batch_size=1)
    (pack,) = Path(".batchmill", TABLE).iterdir()
    assert len(pyarrow.ipc.open_file(pack).read_all()) == 20
    of_a_killed_worker = shutil.copy(pack, pack.with_name(f"{api.job().ledger.id}0-0.arrow"))
    of_another_ledger = shutil.copy(pack, pack.with_name("0-0.arrow"))
    run(TABLE)
    assert not of_a_killed_worker.exists() and of_another_ledger.exists()


@each_output
def test_the_store_moves_where_it_is_told_to(output):
    write(5)
    run(output)
    first = read(output)
    run(output, prompt="second", overwrite=True)
    run(output, prompt="second", store="elsewhere")
    assert not stored_bytes()
    assert run(output, overwrite=True) == 0 and read(output) == first
    assert not stored_bytes()


def test_the_store_of_a_mount_lies_inside_it(monkeypatch):
    monkeypatch.setattr(os.path, "ismount", lambda path: Path(path).name == SHARDS)
    write(2)
    run(SHARDS)
    assert list(Path("out/.batchmill/store").iterdir()) and not Path(".batchmill").exists()


def test_large_arrays_are_stored_once_and_are_still_never_lost():
    def vectors():
        return {key: row["vector"][:9] for key, row in read(SHARDS).items()}

    texts = write(9)
    run(SHARDS, vector, batch_size=2)
    first = vectors()
    assert not stored_bytes()
    write({key: text for key, text in texts.items() if key != "r4"} | {"r0": "edited"})
    assert run(SHARDS, vector, keep_columns=["length"]) == 1
    assert run(SHARDS, vector, scale=2, overwrite=True) == 8
    write(texts)
    assert run(SHARDS, vector, overwrite=True) == 0 and vectors() == first
    assert not Path("out.outdated").exists()


@each_output
def test_an_output_that_was_edited_is_made_right_and_each_edit_is_kept(output):
    write(3)
    run(output)
    file = Path(output) if output == TABLE else min(Path("out").iterdir())
    os.utime(file, (1, 1))
    assert run(output) == 0 and not list(Path().glob("*.outdated*"))
    for edit in (b"one", b"two"):
        file.write_bytes(edit)
        assert run(output) == (output == FILES) and len(read(output)) == 3
    backups = [*Path().glob("out.jsonl.outdated*"), *Path().glob("out.outdated/*")]
    assert sorted(each.read_bytes() for each in backups) == [b"one", b"two"]


@pytest.mark.parametrize("output", [TABLE, FILES])
def test_an_unknown_file_that_is_overwritten_is_kept(output):
    write(1)
    Path("out").mkdir()
    Path(output.format(id="r0")).write_text("mine")
    run(output, overwrite=True)
    assert (
        Path("out.outdated/r0.json" if output == FILES else f"{TABLE}.outdated").read_text()
        == "mine"
    )


def test_a_second_input_replaces_rows_only_when_told_to_in_either_direction():
    write({"1": "mon"}, "mon.jsonl")
    write({"1": "tue"}, "tue.jsonl")
    run(SHARDS, input="mon.jsonl")
    for day, calls in [("tue", 1), ("mon", 0)]:
        with pytest.raises(InputError, match=r"1 row of another input.*--overwrite"):
            run(SHARDS, input=f"{day}.jsonl")
        assert run(SHARDS, input=f"{day}.jsonl", overwrite=True) == calls
        assert read(SHARDS)["1"]["said"] == f"first:{day}"


@pytest.mark.parametrize("input_", ["folder", "folder/*.jsonl"])
def test_a_file_of_the_input_is_never_written_over(input_):
    write({"a": "a"}, "folder/a.jsonl")
    write({"b": "b"}, "folder/b.jsonl")
    with pytest.raises(InputError, match="is a file of the input"):
        run("folder/b.jsonl", input=input_, overwrite=True)
    for text in ("a", "edited"):
        write({"a": text}, "folder/a.jsonl")
        run("folder/new.jsonl", input=input_)
        assert list(read("folder/new.jsonl")) == ["a", "b"]
        Path("folder/new.jsonl").write_text('{"id": "by hand", "text": ""}\n')


class Sidecars(Task):
    queue = "cpu"
    output: Path
    mark: str = ""

    def sources(self):
        return [Source("rows", lambda: [Record("a")], gathered_into="all.txt")]

    def process(self, model, batch):
        content = f"{self.mark}{random.SystemRandom().random()}".encode()
        yield from (Part(batch[0], content), Artifact(batch[0], "a.txt", content))


def test_a_part_is_not_taken_from_the_store_without_the_file_that_was_made_with_it():
    for mark in ("", "other", ""):
        api.run(Sidecars(output="out", mark=mark), workers=0, overwrite=True)
        assert Path("out/all.txt").read_text() == Path("out/a.txt").read_text()


def test_an_option_keeps_its_name_and_the_flag_of_that_name_gets_another(mill):
    Path("shop.py").write_text(
        "from batchmill.tasks import task\n"
        "@task\n"
        "def shop(text, *, store: str, limit: int, workers: int):\n"
        "    return {'options': [store, str(limit), str(workers)]}\n"
    )
    write(5)
    command = ["run", "shop.py:shop", "--input", "in.jsonl", "--output", TABLE]
    theirs = ["--store", "corner", "--limit", 7, "--workers", 9]
    mill(*command, *theirs, "--batchmill-limit", 2, "--batchmill-workers", 0)
    assert [row["options"] for row in read(TABLE).values()] == [["corner", "7", "9"]] * 2


@pytest.mark.parametrize("has_ids", [True, False])
def test_a_parquet_input_is_followed_through_edits_while_known_windows_are_skipped(
    has_ids, monkeypatch
):
    pick, unpacked, plain_records = random.Random(3), [], base.plain_records
    monkeypatch.setattr(
        base, "plain_records", lambda *a, **k: unpacked.append(1) or plain_records(*a, **k)
    )
    rows = [{"id": f"r{n}", "text": f"text {n}", "other": n} for n in range(130)]

    def bring_up_to_date():
        table = pyarrow.Table.from_pylist(rows).drop_columns([] if has_ids else ["id"])
        pyarrow.parquet.write_table(table, "in.parquet", row_group_size=4)
        calls = run(TABLE, input="in.parquet")
        found = rows_in(Path(TABLE))
        assert [row.pop("said") for row in found] == [f"first:{row['text']}" for row in rows]
        assert len({row.pop("number") for row in found}) == len(rows)
        assert found == table.to_pylist()
        return calls

    assert bring_up_to_date() == 130
    at_first, rows[70]["other"] = len(unpacked), -1
    assert bring_up_to_date() == 0
    assert len(unpacked) - at_first < at_first / 4
    for number in range(12):
        row, other = pick.sample(rows, 2)
        if number % 4 == 0:
            row["text"] = f"edit {number}"
        elif number % 4 == 1:
            row["id"] = other["id"]
        elif number % 4 == 2:
            rows.pop()
        else:
            rows.append({"id": other["id"], "text": f"new {number}", "other": 0})
        assert bring_up_to_date() == (number % 4 in (0, 3))


@pytest.mark.parametrize("output", [TABLE, SHARDS])
def test_the_first_write_after_the_store_is_lost_puts_all_of_its_results_back(output):
    texts = write(12)
    run(output, shard_size=20)
    before = numbers(output)
    shutil.rmtree(".batchmill")
    write(texts | {"r0": "edited"})
    assert run(output, shard_size=20) == 1
    write(texts)
    delete(output)
    assert run(output, shard_size=20) == 0
    assert numbers(output) == before


def test_a_table_that_comes_out_the_same_stays_when_its_job_was_forgotten():
    @task
    def keep(text):
        return Drop("unwanted") if text.startswith("drop") else {"kept": True}

    for text in ("drop one", "drop another"):
        write({"a": "text", "b": text})
        job = api.run(keep, input="in.jsonl", output=TABLE, workers=0)
        assert job.outcome.exit_code == 0
        assert [*Path().glob("out*")] == [Path(TABLE)] and [*read(TABLE)] == ["a"]
        job.forget()


def interrupt():
    raise KeyboardInterrupt


def test_a_stop_while_a_file_comes_back_from_the_store_loses_nothing():
    for text in ("first", "second"):
        write({"a": text})
        assert run(FILES) == 1
    write({"a": "first"})
    with Failpoint.BEFORE_COMMIT.calling(interrupt), pytest.raises(KeyboardInterrupt):
        run(FILES)
    assert run(FILES) == 0


def test_a_second_command_with_the_same_consent_leaves_pending_rows_to_the_workers():
    """Listing them anew would revoke the batch of a worker that has claimed them meanwhile."""
    write(4)
    with Failpoint.BEFORE_DEPARTURES.calling(interrupt), pytest.raises(KeyboardInterrupt):
        run(SHARDS, overwrite=True)
    listings = []
    with Failpoint.BEFORE_ROWS_APPLIED.calling(lambda: listings.append(1)):
        assert run(SHARDS, overwrite=True) == 4
    assert not listings


def numbers_by_text(*texts):
    """Runs on rows without ids, into a file for each."""
    Path("in.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    run(FILES)
    rows = [json.loads(Path(f"out/{n}.json").read_text()) for n in range(1, len(texts) + 1)]
    assert [row["said"] for row in rows] == [f"first:{text}" for text in texts]
    return [row["number"] for row in rows]


@pytest.mark.parametrize("point", [Failpoint.BEFORE_SEAL, Failpoint.BEFORE_COMMIT])
def test_files_follow_their_rows_through_a_stop_a_clean_and_another_renumbering(point):
    numbers = numbers_by_text("a", "b", "c")
    with point.calling(interrupt), pytest.raises(KeyboardInterrupt):
        numbers_by_text("new", "a", "b", "c")
    api.clean(FILES)
    assert numbers_by_text("c", "b", "a") == numbers[::-1]


def test_a_row_that_comes_back_under_another_number_has_its_file_again():
    a, b, c = numbers_by_text("a", "b", "c")
    assert numbers_by_text("a", "edited", "c")[::2] == [a, c]
    assert numbers_by_text("c", "a") == [c, a]
    assert numbers_by_text("new", "a", "c", "b")[1:] == [a, c, b]


def test_a_row_that_moves_beyond_a_limit_keeps_its_file():
    numbers = numbers_by_text("a", "b", "c")
    Path("in.jsonl").write_text("".join(f'{{"text": "{text}"}}\n' for text in "xabc"))
    assert run(FILES, limit=2) == 1
    assert numbers_by_text(*"xabc")[1:] == numbers


def test_a_row_that_has_moved_leaves_no_copy_for_an_equal_row_to_share():
    _, drawn = numbers_by_text("other", "same")
    assert numbers_by_text("same") == [drawn]
    first, second = numbers_by_text("same", "same")
    assert first == drawn != second


def test_a_worker_stores_no_second_copy_of_a_file_that_a_scan_moves_meanwhile(monkeypatch, redis):
    (drawn,) = numbers_by_text("same")
    usual = publish.copy_to_store

    def after_a_scan(*arguments):
        monkeypatch.setattr(publish, "copy_to_store", usual)
        Path("in.jsonl").write_text('{"text": "other"}\n{"text": "same"}\n')
        CALLS.clear()
        api.enqueue(ask, input="in.jsonl", output=FILES, shard_size=3, broker=redis.url)
        return usual(*arguments)

    monkeypatch.setattr(publish, "copy_to_store", after_a_scan)
    Path("in.jsonl").write_text('{"text": "other"}\n')
    CALLS.clear()
    api.run(ask, input="in.jsonl", output=FILES, shard_size=3, workers=0)
    assert numbers_by_text("other", "same")[1] == drawn
    first, second = numbers_by_text("same", "same")
    assert second == drawn != first


@pytest.fixture
def overtaken(monkeypatch, redis):
    """Has a second scan run to its end, just as the next one copies a file into the store."""

    def arm():
        usual = LocalFolder.take_copy

        def after_a_scan(*arguments):
            monkeypatch.setattr(LocalFolder, "take_copy", usual)
            api.enqueue(ask, input="in.jsonl", output=FILES, shard_size=3, broker=redis.url)
            return usual(*arguments)

        monkeypatch.setattr(LocalFolder, "take_copy", after_a_scan)

    return arm


def test_the_slower_of_two_scans_keeps_the_file_that_the_other_has_stored(overtaken):
    write(2)
    run(FILES)
    before = numbers(FILES)
    write(1)
    overtaken()
    run(FILES)
    write(2)
    assert run(FILES) == 0 and numbers(FILES) == before


def test_a_file_is_stored_though_another_job_removes_its_empty_folder(monkeypatch):
    def late_link(original, copy):
        monkeypatch.setattr(os, "link", link)
        copy.parent.rmdir()
        link(original, copy)

    link, store = os.link, LocalFolder(Path("store"))
    Path("result").write_text("drawn")
    monkeypatch.setattr(os, "link", late_link)
    store.take_copy("files/ab/result", Path("result"))
    assert Path("store/files/ab/result").read_text() == "drawn"


def test_rows_that_another_scan_has_set_aside_still_count_as_of_the_input(redis):
    write(6)
    run(SHARDS)
    write(4)
    api.enqueue(ask, input="in.jsonl", output=SHARDS, shard_size=3, broker=redis.url)
    write(3)  # That is half of the six in the output, and over half of the four in the job.
    assert run(SHARDS) == 0 and numbers(SHARDS).keys() == {"r0", "r1", "r2"}


def test_the_slower_of_two_scans_keeps_the_file_that_the_other_has_renumbered(overtaken):
    (drawn,) = numbers_by_text("a")
    numbers_by_text("b")
    overtaken()
    assert numbers_by_text("b", "a")[1] == drawn


def test_a_file_that_was_edited_does_not_follow_its_row_and_is_kept():
    numbers_by_text("a", "b")
    Path("out/1.json").write_text("by hand")
    numbers_by_text("b", "a")
    assert "by hand" in [file.read_text() for file in Path("out.outdated").rglob("1.json")]
