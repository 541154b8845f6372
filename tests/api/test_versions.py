"""Trying a change, comparing versions and going back. Calls are counted, and outputs are read."""

import collections
import json
from pathlib import Path

import numpy as np
import pytest
import random_models
import torch
from pyarrow.parquet import read_table

from batchmill import api
from batchmill.scheduler.versions.texts import text_to_keep
from batchmill.tasks import Drop, InputError, Join, task

CALLS = []
TEXTS = {f"r{n}": "word " * (n % 7) + str(n) for n in range(60)}


@pytest.fixture(autouse=True)
def reviews(mill, monkeypatch):
    monkeypatch.chdir(mill.folder)
    write(TEXTS)
    CALLS.clear()


def write(texts, name="in.jsonl"):
    rows = ({"id": id_, "text": t} for id_, t in texts.items()) if type(texts) is dict else texts
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def calls():
    counts = collections.Counter(CALLS)
    CALLS.clear()
    return counts


def published(output, column="label"):
    """Read without batchmill."""
    if "{" in output:
        return {
            f.stem: json.loads(f.read_text())[column] for f in Path(output).parent.glob("*.json")
        }
    return {row["id"]: row[column] for row in read_table(output).to_pylist()}


def run(step, **settings):
    job = api.run(step, workers=0, **settings)
    assert job.outcome.exit_code == 0, (job.outcome.why, list(job.failures()))


def tried(step, **arguments):
    return api.try_sample(step, workers=0, **arguments)


def labels(above):
    return {id_: "long" if len(t.split()) > above else "short" for id_, t in TEXTS.items()}


@task
def judge(text, *, above: int = 3):
    CALLS.append("judge")
    count = len(text.split())
    return {"label": "long" if count > above else "short", "excess": float(count - above)}


@pytest.mark.parametrize("output", ["out.parquet", "shards", "files/{id}.json"])
def test_the_loop_pays_for_each_result_once(any_mill, output):
    one, two = (judge(input="in.jsonl", output=output, above=n, shard_size=16) for n in (3, 5))
    sample = [row.id for row in tried(one, n=8).rows]
    assert calls() == {"judge": 8} and not list(Path().glob(output.replace("{id}", "*") + "/*"))
    assert not Path("out.parquet").exists() and len({int(id_[1:]) // 20 for id_ in sample}) == 3
    assert [row.id for row in tried(one, n=8).rows] == sample and not calls()
    run(one)
    assert calls() == {"judge": 52} and published(output) == labels(3)

    trial = tried(two, n=8)
    assert calls() == {"judge": 8} and published(output) == labels(3)
    assert [(r.id, r.published["label"], r.results["label"]) for r in trial.rows] == [
        (id_, labels(3)[id_], labels(5)[id_]) for id_ in sample
    ]
    assert (api.diff(output).compared, api.diff(output).only_old) == (8, 52)
    with pytest.raises(InputError, match="lacks 52 rows"):
        api.restore(output, 2)
    with pytest.raises(InputError, match="--overwrite"):
        run(two)
    run(two, overwrite=True)
    assert calls() == {"judge": 52} and published(output) == labels(5)
    first, second = api.versions(output)
    assert (first.state, second.state, second.changes) == ("stored", "published", ["--above 3 → 5"])
    assert [row.id for row in api.show(output, ids=["r7"]).rows] == ["r7"]
    found, moved = api.diff(output, 1, 2), sum(labels(3)[i] != labels(5)[i] for i in TEXTS)
    label, excess = found.columns
    assert (found.compared, found.changed, label.labels) == (60, 60, [("long", "short", moved)])
    assert (label.share, excess.differences.min, excess.differences.max) == (moved / 60, -2, -2)
    assert api.restore(output, 1).outcome.exit_code == 0
    assert not calls() and published(output) == labels(3)
    assert not api.job().verify().damaged
    assert [each.state for each in api.versions(output)] == ["published", "stored"]


@task
def pieces(text, *, most: int = 2):
    CALLS.append("pieces")
    words = text.split()[:most]
    return [{"word": word} for word in words] if len(words) > 1 else Drop("one word")


@task
def shout(word, text, *, ending: str = "!"):
    CALLS.append("shout")
    return {"label": word.upper() + ending + text[-1]}


def chain(most=2, ending="!", output="shouted.parquet"):
    split = pieces(input="in.jsonl", output="pieces.parquet", most=most)
    return shout(input=split, output=output, ending=ending)


def by_a_loop(most=2, ending="!"):
    split = {id_: text.split()[:most] for id_, text in TEXTS.items() if " " in text}
    return {
        f"{id_}#{n}": word.upper() + ending + TEXTS[id_][-1]
        for id_, words in split.items()
        for n, word in enumerate(words)
    }


@pytest.mark.parametrize("output", ["shouted.parquet", "shouted"])
def test_in_a_chain_only_the_changed_steps_cost(output):
    trial = tried(chain(output=output), ids=["r0", "r1", "r5"])
    assert [(row.state, row.reason) for row in trial.steps[0].rows[:1]] == [("dropped", "one word")]
    assert {r.id: r.results["label"] for r in trial.rows}.items() < by_a_loop().items()
    assert calls() == {"pieces": 3, "shout": 4}
    run(chain(output=output))
    assert calls() == {"pieces": 57, "shout": len(by_a_loop()) - 4}
    trial = tried(chain(ending="?", output=output), ids=["r5"])
    assert calls() == {"shout": 2} and trial.rows[0].published == {"label": "WORD!5"}

    run(chain(most=3, output=output), overwrite=True)
    assert published(output) == by_a_loop(3) and calls()["pieces"] == 60
    assert api.versions(output)[2].changes == ["pieces: --most 2 → 3", "shout: --ending '?' → '!'"]
    found = api.diff(output, 1, 3)
    assert (found.compared, found.changed) == (len(by_a_loop()), 0)
    assert found.only_new == len(by_a_loop(3)) - len(by_a_loop())
    assert api.restore(output, 1).outcome.exit_code == 0
    assert not calls() and published(output) == by_a_loop()
    assert published("pieces.parquet", "word").keys() == by_a_loop().keys()


def test_a_long_chain_goes_back_and_a_join_names_the_steps_to_compare():
    def joined(most):
        judged = judge(input="in.jsonl", output="judged.parquet")
        marked = mark(input=chain(most), output="marked.parquet")
        return Join(input=[marked, judged], output="all.parquet")

    @task
    def mark(word):
        return {"marked": word + "*"}

    @task
    def judge(text):
        return {"length": len(text)}

    run(joined(2))
    first = read_table("all.parquet")
    run(joined(3), overwrite=True)
    with pytest.raises(InputError, match=r"diff \S+pieces.parquet 1 2"):
        api.diff("all.parquet")
    assert "pieces.parquet 1 2" in api.diff("shouted.parquet").summary()
    assert api.restore("all.parquet", 1).outcome.exit_code == 0
    assert read_table("all.parquet") == first and published("all.parquet") == by_a_loop()


def test_branches_are_joined_in_a_sample():
    judged = judge(input="in.jsonl", output="a.parquet")
    both = Join(input=[judged, pieces(input="in.jsonl", output="b.parquet")], output="c.parquet")
    last = shout(input=both, output="d.parquet")
    assert {r.id: r.results["label"] for r in tried(last, n=5).rows}.items() < by_a_loop().items()
    first = calls()
    run(last)
    assert first + calls() == {"judge": 60, "pieces": 60, "shout": len(by_a_loop())}


@pytest.mark.parametrize("form", ["parquet", "files"])
def test_two_models_are_compared_by_their_cosines(mill, form):
    for seed in (1, 2):
        random_models.bert(mill.folder / f"model{seed}", tiny=True)
    weights = mill.folder / "model2/model.safetensors"
    from safetensors.torch import load_file, save_file

    torch.manual_seed(0)
    shaken = {n: w + torch.randn_like(w) / 20 for n, w in load_file(weights).items()}
    save_file(shaken, weights, {"format": "pt"})
    given = {"input": "in.jsonl", "output": "vectors", "format": form, "workers": 0}

    def vectors():
        if form == "files":
            return {file.stem: np.load(file) for file in Path("vectors").glob("*.npy")}
        return published("vectors", "embedding")

    api.run("embed", model="./model1", **given)
    old = vectors()
    trial = api.try_sample("embed", model="./model2", n=6, **given)
    found, sample = api.diff("vectors"), [row.id for row in trial.rows]
    assert (trial.computed, found.compared, found.changed) == (6, 6, 6)
    assert api.run("embed", model="./model2", overwrite=True, **given).outcome.computed == 54
    new = vectors()
    cosines = [
        np.dot(old[i], new[i]) / np.linalg.norm(old[i]) / np.linalg.norm(new[i]) for i in sample
    ]
    assert found.columns[0].cosines.mean == pytest.approx(np.mean(cosines), abs=1e-5)
    assert "model1" in api.versions("vectors")[1].changes[0]
    assert api.restore("vectors", 1).outcome.exit_code == 0
    assert all(np.array_equal(vector, old[id_]) for id_, vector in vectors().items())
    api.clean("vectors")
    assert [each.is_kept for each in api.versions("vectors")] == [True, False]
    with pytest.raises(InputError, match="not kept"):
        api.diff("vectors", 1, 2)
    with pytest.raises(InputError, match="lacks 60 rows"):
        api.restore("vectors", 2)


def test_rows_without_ids_are_compared_by_content_after_they_have_moved():
    rows = [{"text": text} for text in TEXTS.values()]
    write(rows)
    run(judge(input="in.jsonl", output="out.parquet"))
    write([{"text": "new"}, *rows])
    run(judge(input="in.jsonl", output="out.parquet", above=4), overwrite=True)
    found = api.diff("out.parquet")
    assert (found.compared, found.only_new) == (60, 1)
    assert found.columns[0].changed == sum(labels(3)[i] != labels(4)[i] for i in TEXTS)
    before = Path("out.parquet").read_bytes()
    with pytest.raises(InputError, match="lacks 1 row "):
        api.restore("out.parquet", 1)
    assert Path("out.parquet").read_bytes() == before
    write(rows[5:])
    api.restore("out.parquet", 1)
    assert read_table("out.parquet")["label"].to_pylist() == [*labels(3).values()][5:]


def test_a_trial_gives_no_consent_to_replace_an_unknown_file():
    Path("out.csv").write_text("mine")
    tried(step := judge(input="in.jsonl", output="out.csv"))
    with pytest.raises(InputError, match="does not know"):
        run(step)
    write(dict(list(TEXTS.items())[:3]))
    tried(step)
    with pytest.raises(InputError, match="only been tried"):
        api.restore("out.csv", 1)
    assert Path("out.csv").read_text() == "mine"


def test_two_outputs_are_compared_by_id():
    run(judge(input="in.jsonl", output="a.parquet"))
    write(dict(reversed(list(TEXTS.items())[10:])), "other.jsonl")
    run(judge(input="other.jsonl", output="b", above=4))
    found = api.diff("a.parquet", "b")
    assert (found.compared, found.only_old, found.only_new) == (50, 10, 0)
    changed = {r.id for r in found.changed_rows() if r.published["label"] != r.results["label"]}
    assert changed == {id_ for id_ in [*TEXTS][10:] if labels(3)[id_] != labels(4)[id_]}


ASKING = """
from pathlib import Path
from batchmill.tasks import Drop, task
API_KEY = __import__("os").getenv("ASK_KEY", "a-key-that-nobody-may-see")

@task
def ask(text):
    if text == "0":
        return Drop("nothing to ask")
    return {"label": Path("prompt.txt").read_text() + str(1 // (text != "BAD"))}
"""


def test_the_commands_show_edits_and_restore_without_the_code(mill):
    command = ["ask.py:ask", "--input", "in.jsonl", "--output", "out.parquet", "--workers", 0]
    Path("ask.py").write_text(ASKING)
    Path("prompt.txt").write_text("=old")
    mill("run", *command)
    Path("prompt.txt").write_text("=new")
    assert "=old1 → =new1" in mill("try", *command, "-n", 3).out
    assert mill.json("run", *command, "--overwrite")["computed"] == 57
    Path("ask.py").write_text(ASKING.replace('"BAD"', '"word 1"').replace("may-see", "may-read"))
    said = mill("try", *command, "--ids", "r1,r2", code=1).out
    assert "ZeroDivisionError" in said and 'ask.py", line 10' in said
    assert "no row with the id" in mill.refuses("try", *command, "--ids", "nobody")
    mill("run", *command, "--overwrite", code=1)
    assert "r1  failed: ZeroDivisionError" in mill("show", "out.parquet", "--failed").out
    listed = mill.json("versions", "out.parquet")["versions"]
    assert [each["state"] for each in listed] == ["stored"] * 3  # A table with gaps is withheld.
    assert (listed[1]["changes"], listed[1]["edit"][-2:]) == (["prompt.txt"], ["-=old", "+=new"])
    assert "word 1" in listed[2]["edit"][-1]
    stored = b"".join(file.read_bytes() for file in Path().glob("ledger.sqlite*"))
    assert b"nobody-may" not in stored

    found = mill.json("diff", "out.parquet", 1, 2, "--output", "changed.csv")
    assert (found["compared"], found["changed"]) == (60, 59)
    assert Path("changed.csv").read_text().splitlines()[:2] == [
        "id,text,label_old,label_new",
        "r1,word 1,'=old1,'=new1",
    ]
    assert "Name a new file" in mill.refuses("diff", "out.parquet", "--output", "in.jsonl")
    Path("ask.py").unlink()
    Path("prompt.txt").unlink()
    assert "lacks 1 row " in mill.refuses("restore", "out.parquet", 3)
    assert mill.json("restore", "out.parquet", 1)["computed"] == 0
    assert set(published("out.parquet").values()) == {"=old1"}
    assert "r0  dropped: nothing to ask" in mill("show", "out.parquet", "--dropped").out
    shown = mill.json("show", "out.parquet", "--id", "r3", "--columns", "label")["rows"]
    assert [(row["id"], row["results"]) for row in shown] == [("r3", {"label": "=old1"})]
    dropped = [(r.key, r.error) for r in api.job().manifest() if r.state == "dropped"]
    assert dropped == [("r0", "nothing to ask")]


@pytest.mark.parametrize(
    "line",
    [
        'PASSWORD = "my hidden words"',
        'API_KEYS = [\n    "other-one",\n    "hidden-one",\n]',
        'os.environ.setdefault("HF_TOKEN", "hidden-one")',
        'headers = {"x-api-key": "hidden"}',
    ],
)
def test_the_kept_text_has_no_secrets(line):
    Path("a.py").write_text(f'{line}\nMODEL = "gpt-4o-mini-2024"\n')
    kept = text_to_keep(Path("a.py"))
    assert "hidden" not in kept and 'MODEL = "gpt-4o-mini-2024"' in kept


def test_the_jobs_of_a_ledger_without_versions_get_their_numbers(mill):
    for above in (3, 5):
        run(judge(input="in.jsonl", output="out.parquet", above=above), overwrite=True)
    mill.ledger.write(lambda db: db.exec_driver_sql("DELETE FROM history"))
    assert [each.state for each in api.versions("out.parquet")] == ["stored", "published"]
    assert api.diff("out.parquet").changed == 60


def test_a_notebook_gets_html_in_which_text_stays_text():
    write({"<b>": "<script>alert(1)</script>"})
    one, two = (judge(input="in.jsonl", output="out.parquet", above=n) for n in (3, 5))
    run(one)
    for shown in (tried(two), api.show("out.parquet"), api.diff("out.parquet")):
        assert "&lt;script&gt;" in shown._repr_html_() and "<script" not in shown._repr_html_()
    assert "--above 3 → 5" in api.versions("out.parquet")._repr_html_()
