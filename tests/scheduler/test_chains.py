"""Chains as users meet them. test_chain_machine.py has edits, kills and retries in any order."""

import json
import os
import re
import shutil
import signal
from pathlib import Path

import make_samples
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chain_tasks import assert_fresh, chain, clean, cut, loud, measure, rows_in
from harness import REPOSITORY, SHORT_LEASE
from services import wait_until
from toy_tasks import is_signed, log

from batchmill import api
from batchmill.cli.chains import drawn
from batchmill.common import chunk_size
from batchmill.common.errors import InputError
from batchmill.tasks import Artifact, Join, Record, RetryLater, Task, task

LAST = "pipeline.py:last"


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(mill, monkeypatch):
    monkeypatch.chdir(mill.folder)
    (mill.folder / "pipeline.py").write_text("import chain_tasks\nlast = chain_tasks.chain('.')\n")
    mill.settings |= {"PYTHONPATH": str(REPOSITORY / "tests"), "BATCHMILL_TASKS": LAST}


def write(texts, name="rows.jsonl"):
    texts = {f"r{n}": f"text {n}|b" for n in range(texts)} if isinstance(texts, int) else texts
    Path(name).write_text(
        "".join(json.dumps({"id": k, "text": t}) + "\n" for k, t in texts.items())
    )
    return texts


def run(last, code=0, **settings):
    job = api.run(last, workers=0, **settings)
    assert job.outcome.exit_code == code, (job.outcome.why, list(job.failures()))
    return job


def computed(job):
    return [step.computed for step in job.outcome.steps]


def test_workers_alone_carry_rows_on_while_the_first_step_works_and_through_kills(cluster, redis):
    mill = cluster
    mill.settings |= SHORT_LEASE
    texts = write({f"r{n}": f"{'wait' if n == 20 else 'text'} {n}|b" for n in range(30)})
    mill("enqueue", LAST, "--batch-size", 2)
    assert 'No worker of this ledger listens on the queue "other"' in mill.job().status().why
    first, other = mill.worker("cpu"), mill.worker("other")
    child = int(mill.await_event("at-clean"))
    mill.await_event("measure")
    assert mill.job().status().steps[0].done < 30
    other.kill()
    redis.restart()
    os.kill(child, signal.SIGKILL)
    mill.await_event("at-clean", 2)
    mill.freeze(first)  # Its scans wake to find others in their place.
    mill.sign("open-clean")
    mill.worker("cpu,other")
    mill.await_event("loud", 40)
    first.signal_all(signal.SIGCONT)
    outcome = mill.json("wait")
    assert [step["done"] for step in outcome["steps"]] == [30, 30, 60, 30, 60]
    assert_fresh(mill.folder, texts)
    mill("verify")


def test_workers_keep_each_draw_of_rows_that_move_with_their_chunks(cluster):
    mill = cluster
    Path("pipeline.py").write_text(
        "from chain_tasks import double, draw\n"
        "last = double(input=draw(input='in.parquet', output='n.parquet'), output='2n/{id}.json')\n"
    )
    mill.settings["BATCHMILL_CHUNK_ROWS"] = "4"
    mill.worker("cpu")
    ids, drawn = [f"r{n}" for n in range(150)], {}
    for new, gone in [([], 0), (["top"], 0), ([], 7)]:
        ids = new + ids[gone:]
        pq.write_table(pa.table({"id": ids, "text": ["equal"] * len(ids)}), "in.parquet")
        mill("enqueue", LAST, "--wait")
        before, drawn = drawn, {row["id"]: row["n"] for row in rows_in(Path("n.parquet"))}
        assert list(drawn) == ids and len(set(drawn.values())) == len(ids)
        assert all(before.get(id_, n) == n for id_, n in drawn.items())
        doubled = {f.stem: json.loads(f.read_text())["double"] for f in Path("2n").glob("*.json")}
        assert doubled == {id_: 2 * n for id_, n in drawn.items()}


def test_the_commands_show_a_failed_row_and_retry_lets_it_go_on(mill):
    texts = write({"a": "one|two", "b": "fail me", "c": "drop me"})
    plan = mill("plan", LAST).out
    assert "clean: 3 records to run" in plan
    assert "cut: at most 3 records to run" in plan
    summary = mill("run", LAST, "--workers", 1, code=1).out
    assert "b: blocked, since job 1 (clean) failed on it" not in summary.split("failed: ")[1]
    assert "blocked, since job 1 (clean) failed on it: ValueError: it will not clean" in summary
    assert summary.count("slowest") == 1
    assert not Path("out/all.jsonl").exists()
    assert sorted(os.listdir("out/loud")) == ["a#0.json", "a#1.json"]

    def way(id_):
        return [(stop.task, stop.state) for stop in mill.job().trace(id_)]

    assert way("b")[:2] == [("clean", "failed"), ("cut", "blocked")]
    assert way("c")[:2] == [("clean", "dropped"), ("cut", "not reached")]
    assert mill.job().trace("c")[0].why == "unwanted"
    stop = mill.json("trace", "a#1")["steps"][2]
    assert (stop["input"], stop["result"]) == ({"piece": "two"}, [{"loud": "TWO"}])
    assert stop["worker"].startswith("run@")
    with pytest.raises(InputError, match='no row with the id "z"'):
        way("z")
    mill("report", "-o", "report.html")
    assert "└─┴─●" in Path("report.html").read_text()

    mill.sign("mended")
    mill("retry", 1, "--workers", 0)  # The first step alone is named.
    assert_fresh(mill.folder, texts)
    assert mill.events("clean").count("one|two") == 1


def test_an_edit_goes_only_as_far_as_it_changes_anything_across_chunks(mill):
    texts = write({f"r{n}": f"text {n}" for n in range(chunk_size.ROWS + 50)})
    last = measure(input=clean(input="rows.jsonl", output="clean"), output="lengths")
    run(last)
    write(texts | {"r3": "text 3 ", "r8200": "another"})
    assert computed(run(last)) == [2, 1]
    texts = write({"new": "first"} | texts)
    assert computed(run(last)) == [1, 1]  # The edits are undone, which costs nothing.
    del texts["r5"], texts["r6"]
    write(texts)
    job = run(last, prune=True)
    assert (computed(job), job.pruned) == ([0, 0], 4)
    found = [(row["id"], row["length"]) for row in rows_in(Path("lengths"))]
    assert sorted(found) == sorted((key, len(text)) for key, text in texts.items())


def test_a_column_that_only_a_later_step_reads_is_followed_and_keeps_its_type():
    @task
    def weigh(clean, weight):
        return {"weighed": len(clean) * weight}

    def table(weights):
        columns = {"id": [7, 8], "text": ["ab", "c"], "weight": pa.array(weights, pa.int16())}
        pq.write_table(pa.table(columns), "rows.parquet")

    last = weigh(input=clean(input="rows.parquet", output="clean"), output="out.parquet")
    table([1, 2])
    run(last)
    table([1, 5])
    assert computed(run(last)) == [0, 1]
    out = pq.read_table("out.parquet")
    assert out["weighed"].to_pylist() == [2, 5]
    assert (out["id"].type, out["weight"].type) == (pa.int64(), pa.int16())


def test_a_file_that_is_made_again_under_its_name_is_read_again():
    @task
    def save(clean):
        return {"content": clean}

    @task
    def size(save: Path):
        return {"size": len(save.read_text())}

    saved = save(input=clean(input="rows.jsonl", output="clean"), output="saved/{id}.txt")
    last = size(input=saved, output="sizes.jsonl")
    for text in ("x", "longer"):
        write({"a": text, "b": "same"})
        job = run(last)
        assert [row["size"] for row in rows_in(Path("sizes.jsonl"))] == [len(text), 4]
    assert computed(job) == [1, 1, 1]


def test_two_chains_share_a_step_and_a_changed_step_needs_consent(mill):
    write(4)
    pieces = cut(input=clean(input="rows.jsonl", output="clean"), output="pieces")
    run(loud(input=pieces, output="one.jsonl"))
    other = run(loud(input=pieces, output="other.jsonl", mark="!"))
    assert computed(other) == [0, 0, 8]
    with pytest.raises(InputError, match="Forget that one first"):
        other.steps()[1].forget()

    def ending(mark):
        said = loud(input=pieces, output="said", mark=mark)
        return measure(input=said, output="lengths.jsonl", clean_column="loud")

    run(ending(""))
    with pytest.raises(InputError, match="another --mark"):
        run(ending("?"))
    assert computed(run(ending("?"), overwrite=True))[:3] == [0, 0, 8]
    assert [row["length"] for row in rows_in(Path("lengths.jsonl"))] == [7, 2] * 4


def test_a_finished_step_is_not_in_the_way_while_the_step_before_it_works(sqlite_cluster):
    write(1)
    cleaned = clean(input="rows.jsonl", output="clean")
    run(loud(input=cleaned, output="said", piece_column="clean"))
    write(2)
    api.enqueue(cleaned, broker=sqlite_cluster.settings["BATCHMILL_BROKER"])
    other = loud(input=cleaned, output="said", piece_column="clean", mark="!")
    assert api.plan(other, overwrite=True).to_run == 2


def test_pause_and_cancel_cover_a_chain_but_spare_what_another_waits_for(sqlite_cluster):
    mill, broker = sqlite_cluster, sqlite_cluster.settings["BATCHMILL_BROKER"]
    write(3)
    cleaned = clean(input="rows.jsonl", output="clean")
    one = api.enqueue(loud(input=cut(input=cleaned, output="cut"), output="loud"), broker=broker)
    one.pause()
    assert [step.state for step in one.status().steps] == ["paused"] * 3
    one.resume()
    other = api.enqueue(measure(input=cleaned, output="lengths"), broker=broker)
    one.cancel()
    assert [step.state for step in one.status().steps] == ["waiting", "cancelled", "cancelled"]
    assert one.status().state == "cancelled"
    other.cancel()
    assert mill.json("wait", code=1)["state"] == "cancelled"


@pytest.mark.parametrize("rest", ["", "b,drop me\n"])
def test_when_no_row_is_left_the_table_is_empty(rest):
    last = measure(input=clean(input="rows.csv", output="clean"), output="lengths.jsonl")
    for rows, lengths in [("a,one\n", [3]), (rest, [])]:
        Path("rows.csv").write_text(f"id,text\n{rows}")
        run(last, prune=True)
        assert [row["length"] for row in rows_in(Path("lengths.jsonl"))] == lengths


def test_arrays_reach_later_functions_and_tables_with_their_type():
    @task
    def count(text):
        return {"vector": np.arange(len(text), dtype=np.float32), "grid": np.eye(2, dtype=np.int8)}

    @task
    def total(vector: np.ndarray, grid):
        return {"total": float(vector.sum() + grid.sum())}

    write({"a": "one", "b": "three"})
    run(total(input=count(input="rows.jsonl", output="counts"), output="totals.parquet"))
    table = pq.read_table("totals.parquet")
    assert table["total"].to_pylist() == [5, 12]
    assert table["vector"].type.value_type == pa.float32()
    assert table["grid"][0].as_py() == [[1, 0], [0, 1]]


def test_a_repeated_id_fails_unless_the_whole_row_is_a_repeat():
    last = measure(input=clean(input="rows.csv", output="clean"), output="lengths.jsonl")
    Path("rows.csv").write_text("id,text,stars\na,one,1\na,one,1\nb,two,2\n")
    run(last)
    assert [row["id"] for row in rows_in(Path("lengths.jsonl"))] == ["a", "b"]
    Path("rows.csv").write_text("id,text,stars\na,one,1\na,one,5\nb,two,2\n")
    (failure,) = run(last, code=1).failures()
    assert (failure.key, "Give each its own id" in failure.error) == ("a (record 2)", True)


def test_a_filter_that_is_put_in_prunes_what_it_drops_and_rows_keep_the_first_steps_ids():
    Path("rows.csv").write_text("id,key,text\n1,a,drop me\n2,b,stay\n")
    first = measure(input="rows.csv", output="first", clean_column="text", id_column="key")
    run(loud(input=first, output="said", piece_column="text"))
    kept = clean(input=first, output="clean")
    job = run(loud(input=kept, output="said", piece_column="text"), prune=True)
    assert (rows_in(Path("said")), computed(job)) == ([{"id": "b", "loud": "STAY"}], [0, 2, 0])
    preview = run(measure(input=kept, output="lengths.jsonl"), limit=1)
    assert "only the first 0 rows" in preview.outcome.why


def test_a_dataframe_keeps_its_index():
    frame = pd.DataFrame({"text": ["one", "three"]}, pd.Index([7, 3], name="number"))
    out = run(measure(input=clean(input=frame, output="clean"), output="out.parquet")).to_pandas()
    assert out["length"].to_dict() == {7: 3, 3: 5}


def test_a_later_step_gets_the_results_and_not_what_someone_has_put_in_their_shard():
    write({"a": "one", "b": "three"})
    cleaned = clean(input="rows.jsonl", output="clean")
    run(cleaned)
    (shard,) = Path("clean").iterdir()
    pq.write_table(pq.read_table(shard).take([1, 0]), shard)
    run(measure(input=cleaned, output="lengths.jsonl"))
    assert [row["length"] for row in rows_in(Path("lengths.jsonl"))] == [3, 5]


def test_limit_tries_the_first_rows_through_every_step():
    texts = write(6)
    job = run(chain("."), limit=2)
    assert "only the first 4 rows" in job.outcome.why
    assert [row["id"] for row in rows_in(Path("out/all.jsonl"))] == ["r0#0", "r0#1", "r1#0", "r1#1"]
    assert computed(run(chain(".")))[:2] == [4, 4]
    assert_fresh(".", texts)


def test_the_summary_of_a_chain_into_shards_says_which_rows_it_has_left_alone(mill):
    write(6)
    Path("steps.py").write_text(
        "from chain_tasks import clean, cut\n"
        "last = cut(input=clean(input='rows.jsonl', output='clean'), output='cut')\n"
    )
    assert "With --limit" not in mill("run", "steps.py:last").out
    assert "only the first rows were brought" in mill("run", "steps.py:last", "--limit", 2).out
    write(5)
    summary = mill("run", "steps.py:last").out
    assert re.findall(r"job (\d): records that have left the input: 1\.", summary) == ["1", "2"]
    assert mill.json("run", "steps.py:last", "--prune")["pruned"] == 2


def test_set_changes_an_option_of_one_step(mill):
    texts = write(3)
    mill("run", LAST, "--workers", 0, "--set", "loud.mark=!", "2.shard-size=2")
    assert_fresh(mill.folder, texts, "!")
    assert len(list(Path("out/pieces").glob("*.parquet"))) == 2
    assert "--overwrite" in mill("run", LAST, "--set", "loud.mark=?", code=2).err
    summary = mill("run", LAST, "--workers", 0, "--set", "loud.mark=?", "--overwrite").out
    assert re.search(r"Computed: 6 by job \d+ \(loud\)", summary)
    assert_fresh(mill.folder, texts, "?")
    for assignment, message in {
        "loud": "STEP.OPTION=VALUE",
        "quiet.mark=!": "1 (clean), 2 (cut), 3 (loud)",
        "loud.marks=!": "no such option",
        "loud.input=other.jsonl": "the step before",
        "cut.shard_size=0": "greater than 0",
    }.items():
        assert message in mill("plan", LAST, "--set", assignment, code=2).err


class Tally(Task):
    """It knows nothing of rows, and reads a folder."""

    queue = "cpu"
    input: Path
    output: Path

    def records(self):
        return [Record.of_file(file) for file in sorted(self.input.glob("*.json"))]

    def process(self, model, batch):
        return [Artifact(r, f"{r.path.stem}.txt", r.path.read_bytes().lower()) for r in batch]


def test_a_task_that_reads_files_waits_for_the_whole_output_and_feeds_the_next(mill):
    @task
    def size(tally: Path):
        return {"size": len(tally.read_bytes())}

    write({"a": "one", "b": "fail"})
    tally = Tally(input=clean(input="rows.jsonl", output="clean/{id}.json"), output="tally")
    last = size(input=tally, output="sizes.jsonl")
    assert api.plan(last).is_upper_bound
    assert "job 1 has gaps" in run(last, code=1).outcome.why
    assert not Path("tally").exists()
    mill.sign("mended")
    run(last)
    sizes = {row["id"]: row["size"] for row in rows_in(Path("sizes.jsonl"))}
    assert sizes == {file.name: file.stat().st_size for file in Path("clean").iterdir()}
    write({"a": "one", "b": "fail", "c": "three", "d": "four", "e": "five"})
    run(last)
    write({"a": "one", "b": "drop it", "c": "three", "e": "five"})
    run(last)
    assert sorted(os.listdir("tally")) == ["a.txt", "c.txt", "e.txt"]
    assert [row["id"] for row in rows_in(Path("sizes.jsonl"))] == ["a.json", "c.json", "e.json"]


def test_branches_of_different_inputs_are_joined_by_id():
    write({"a": "x", "b": "y", "c": "z"})
    write({"c": "see", "a": "drop", "b": "be"}, "other.jsonl")
    left = measure(input="rows.jsonl", output="left", clean_column="text")
    last = Join(input=[left, clean(input="other.jsonl", output="right")], output="both")
    run(last)
    rows = [(row["id"], row["text"], row["clean"]) for row in rows_in(Path("both"))]
    assert rows == [("b", "y", "be"), ("c", "z", "see")]
    write({"c": "sea", "a": "drop"}, "other.jsonl")
    (failure,) = run(last, code=1).failures()
    assert (failure.key, "has no row with its id" in failure.error) == ("b", True)
    assert [row["clean"] for row in rows_in(Path("both"))] == ["sea"]


def test_what_cannot_work_is_refused_before_any_work(mill):
    write(2)
    cleaned = clean(input="rows.jsonl", output="clean/{id}.txt")
    refused = {
        'no column "piece"': loud(input=cleaned, output="out"),
        "both write to": cut(input=cleaned, output="clean/{stem}.txt"),
        "together with Join": cut(input=[cleaned, clean(input=cleaned, output="x")], output="out"),
        "both steps and files": cut(input=[cleaned, "rows.jsonl"], output="out"),
        'both make a column "clean"': Join(
            input=[cleaned, clean(input="rows.jsonl", output="again/{id}.txt")], output="out"
        ),
        "lies in": cut(input=clean(input=".", output="../clean"), output="out"),
    }
    for message, last in refused.items():
        with pytest.raises(InputError, match=message):
            run(last)
    with pytest.raises(InputError, match="not for chains"):
        run(chain("."), start=1)
    assert not api.jobs()


def test_what_only_results_can_tell_fails_its_rows():
    @task
    def name(text, *, mark: str):
        return {text: mark}

    @task
    def initials(text):
        return [{"initial": word[0]} for word in text.split()]

    write({"a": "one"})
    cleaned = clean(input="rows.jsonl", output="clean")
    named = [name(input=cleaned, output=f"named{mark}", mark=mark) for mark in "12"]
    (failure,) = run(loud(input=named[0], output="loud"), code=1).failures()
    assert 'no column "piece" (it has: id, text, clean, one)' in failure.error
    (failure,) = run(Join(input=named, output="both"), code=1).failures()
    assert 'both make a column "one"' in failure.error
    pieces = [initials(input=cleaned, output="initials"), cut(input=cleaned, output="cut")]
    (failure,) = run(Join(input=pieces, output="zipped"), code=1).failures()
    assert "Split it once" in failure.error


def test_an_input_that_is_edited_before_a_later_step_reads_it_is_not_mixed_up(sqlite_cluster):
    mill = sqlite_cluster
    write(3)
    job = api.enqueue(chain("."), broker=mill.settings["BATCHMILL_BROKER"])
    texts = write({"r2": "moved", "r0": "up"})
    mill.worker("cpu,other")
    wait_until(lambda: job.status().is_at_rest, what="the chain to stop")
    assert "has changed since job 1 (clean) read it" in job.status().why
    assert (job.status().exit_code, mill.events("cut")) == (1, [])
    mill("enqueue", LAST, "--prune", "--wait")
    assert_fresh(".", texts)


def test_each_step_has_a_lane_that_runs_to_its_last_reader():
    class Step:
        def __init__(self, job, *after):
            self.job, self.after = job, after

    lines = drawn([Step(1), Step(2, 1), Step(3, 1), Step(4, 1, 2, 3)])
    assert [line.rstrip() for line in lines] == ["●", "├─●", "├─│─●", "└─┴─┴─●"]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return make_samples.speech(tmp_path_factory.mktemp("demo")).parent


def states_by_transformers(text):
    import torch
    import transformers

    name = "google/flan-t5-small"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
    with torch.no_grad():
        return transformers.T5EncoderModel.from_pretrained(name)(**tokens)[0].numpy()


def test_the_speech_example(mill, demo):
    example = REPOSITORY / "examples/speech_chain.py"
    assert len(example.read_text().splitlines()) <= 15
    shutil.copytree(demo, "demo")
    mill("run", f"{example}:dataset")
    rows = {row["id"]: row for row in rows_in(Path("out/train.jsonl"))}
    assert list(rows) == [f"{name}.wav" for name in make_samples.SPOKEN]
    water = rows["water.wav"]
    assert (water["text"], water["translation"]) == (
        "The water is very cold.",
        "Das Wasser ist sehr kalt.",
    )
    states = np.load(water["states"])["arr_0"]
    np.testing.assert_allclose(states, states_by_transformers(water["text"]), atol=1e-4)


def test_the_capspeech_example(mill, demo):
    shutil.copytree(demo, "demo")
    mill("run", f"{REPOSITORY}/examples/capspeech_chain.py:manifest", "--workers", 1)
    rows = rows_in(Path("out/manifest.jsonl"))
    assert [row["segment_id"] for row in rows] == ["garden", "library", "train"]
    assert sorted(os.listdir("out/t5")) == ["garden.npz", "library.npz", "train.npz"]
    train = rows[2]
    seconds = len(make_samples.spoken(train["text"])) / make_samples.VOICE_RATE
    assert train["duration"] == pytest.approx(seconds, abs=0.01)
    assert train["phonemes"].split()[2] == "tɹˈeɪn"  # noqa: RUF001
    states = np.load(train["states"])["arr_0"]
    np.testing.assert_allclose(states, states_by_transformers(train["caption"]), atol=1e-4)


def test_what_a_stopped_step_has_left_undone_waits_for_its_next_scan(mill):
    """Or it would pay for rows that have left, and twice for those that have moved."""

    def stop_once_rows_are_listed(status):
        if status.steps[-1].total == 12:
            raise KeyboardInterrupt

    @task(queue="other")
    def shout(piece):
        if not is_signed("open"):
            raise RetryLater(0.2)
        log("shout", piece)
        return {"loud": piece.upper()}

    last = shout(input=cut(input="rows.jsonl", output="cut", clean_column="text"), output="o.csv")
    write({f"r{n}": f"a{n}|b{n}" for n in range(6)})
    with pytest.raises(KeyboardInterrupt):
        api.run(last, workers=0, on_progress=stop_once_rows_are_listed)
    write({f"r{n}": f"a{n}|b{n}" for n in range(2, 6)})
    mill.sign("open")
    run(last)
    assert sorted(mill.events("shout")) == [f"{side}{n}" for side in "ab" for n in range(2, 6)]
