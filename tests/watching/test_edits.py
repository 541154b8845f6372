"""What a user sees after an edit of code, a file, a variable or an option."""

import json
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from services import wait_until

HEAD = "import functools, os\nfrom pathlib import Path\nfrom batchmill.tasks import *\n"
STEP = ["t.py:step", "--input", "rows.jsonl", "--output", "out.jsonl"]
ASKING = """
from helpers import clean

@task
def step(text, *, ending: str = "!"):
    return {"made": clean(text) + Path("prompt.txt").read_text() + os.getenv("MODE", "") + ending}
"""


def write(mill, **files):
    for name, content in files.items():
        stem, _, suffix = name.rpartition("_")
        if suffix == "jsonl":
            content = "".join(json.dumps({"id": k, "text": v}) + "\n" for k, v in content.items())
        (mill.folder / f"{stem}.{suffix}").write_text(HEAD * (suffix == "py") + content)


def made(mill, name="out.jsonl"):
    return [json.loads(line)["made"] for line in (mill.folder / name).read_text().splitlines()]


def computed(mill, *flags, command=STEP, **settings):
    return mill.json("run", *command, "--workers", 0, *flags, **settings)["computed"]


def refusal(mill, *flags, **settings):
    return mill.json("plan", *STEP, *flags, **settings)["refusal"]


@pytest.fixture
def asking(mill):
    write(mill, t_py=ASKING, helpers_py="def clean(t): return t.upper()", prompt_txt="?")
    write(mill, rows_jsonl={"a": "one"})


def test_each_change_is_named_and_going_back_costs_nothing(any_mill, asking):
    mill = any_mill
    assert computed(mill) == 1 and made(mill) == ["ONE?!"]
    assert refusal(mill, MODE="x").startswith("$MODE has changed")
    assert "another --ending" in refusal(mill, "--ending", ".")
    write(mill, t_py=ASKING.replace('"!"', '"."'))
    assert refusal(mill).startswith("--ending has changed")
    write(mill, t_py=ASKING, helpers_py="def clean(t): return t.title()")
    assert refusal(mill).startswith("helpers.py: clean() has changed")
    write(mill, helpers_py="def clean(t):\n    return t.upper()  # Again.", prompt_txt="??")
    assert refusal(mill).startswith("prompt.txt has changed")
    assert computed(mill, "--overwrite") == 1 and made(mill) == ["ONE??!"]
    write(mill, prompt_txt="?")
    assert computed(mill, "--overwrite") == 0 and made(mill) == ["ONE?!"]
    listed = mill("plan", *STEP, "--explain").out
    assert all(
        name in listed for name in ["helpers.py: clean()", "prompt.txt", "$MODE", "--ending"]
    )


def test_keep_answers_a_file_and_an_option_once(mill, asking):
    computed(mill)
    write(mill, prompt_txt="??", rows_jsonl={"a": "one", "b": "two"})
    assert computed(mill, "--ending", ".", "--keep") == 1 and made(mill) == ["ONE?!", "TWO??."]
    assert computed(mill, "--ending", ".") == 0
    write(mill, prompt_txt="?")
    assert "prompt.txt" in refusal(mill, "--ending", ".")


def test_results_of_another_prompt_are_not_reused(mill, asking):
    computed(mill)
    lending = [*STEP[:-1], "copy.jsonl", "--reuse", "out.jsonl"]
    assert computed(mill, command=lending) == 0
    write(mill, prompt_txt="??")
    assert "prompt.txt has changed" in mill.json("plan", *lending[:-2])["refusal"]
    mill("run", *lending, "--overwrite", code=2)
    mill("run", *STEP[:-1], "third.jsonl", "--reuse", "out.jsonl", code=2)


@pytest.mark.parametrize("output", ["out.jsonl", "shards", "files/{id}.json"])
@pytest.mark.parametrize("is_later_step", [False, True])
def test_a_file_that_a_cell_names_belongs_to_its_row(mill, output, is_later_step):
    code = f"""
@task
def first(text):
    return {{"name": text}}

@task
def step(name):
    file = Path(f"note-{{name}}.txt")
    return {{"made": (file.read_text() if file.exists() else "") + Path("all.txt").read_text()}}

before = first(input="rows.jsonl", output="first.parquet") if {is_later_step} else "rows.jsonl"
last = step(input=before, output="{output}", name_column="name" if {is_later_step} else "text")
"""
    write(mill, t_py=code, all_txt="!", rows_jsonl={"a": "x", "b": "y", "c": "x"})
    write(mill, **{"note-x_txt": "X", "note-y_txt": "Y"})

    def results():
        if output.startswith("files"):
            return sorted(
                json.loads(f.read_text())["made"] for f in mill.folder.glob("files/*.json")
            )
        return sorted(mill.job(1 + is_later_step).to_arrow()["made"].to_pylist())

    assert computed(mill, command=["t.py:last"]) == 3 * (1 + is_later_step)
    for text, count in [("Z", 2), ("Z", 0), ("W", 2), ("X", 0)]:
        write(mill, **{"note-x_txt": text})
        assert computed(mill, command=["t.py:last"]) == count
        assert results() == sorted([f"{text}!", f"{text}!", "Y!"])
    (mill.folder / "note-y.txt").unlink()
    assert computed(mill, command=["t.py:last"]) == 1 and results() == ["!", "X!", "X!"]
    write(mill, all_txt="?")
    assert "all.txt has changed" in mill.json("plan", "t.py:last")["refusal"]


def test_a_row_whose_file_was_missing_can_be_tried_again(mill):
    code = "@task\ndef step(text): return {'made': open(text).read()}"
    write(mill, t_py=code, x_txt="X", rows_jsonl={"a": "x.txt", "b": "y.txt"})
    mill("run", *STEP, "--workers", 0, code=1)
    write(mill, y_txt="Y")
    mill("retry", "--workers", 0)
    assert made(mill) == ["X", "Y"]


def test_what_a_task_writes_itself_is_no_edit(mill):
    code = """
import subprocess, tempfile
SEEN = []

@task
def step(text):
    SEEN.append(text)
    count = Path("count.txt")
    count.write_text(str(int(count.read_text()) + 1))
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["cp", "count.txt", f"{folder}/copy"], check=True)
        return {"made": Path(folder, "copy").read_text()}
"""
    write(mill, t_py=code, count_txt="0", rows_jsonl={"a": "x", "b": "y"})
    assert [computed(mill), computed(mill)] == [2, 0] and made(mill) == ["1", "2"]


def test_an_edit_during_a_run_does_not_mix_two_prompts(mill):
    code = """
import subprocess

@task
def step(text):
    if text == "edit":
        subprocess.run("echo new > prompt.txt", shell=True, check=True)
    return {"made": Path("prompt.txt").read_text()}
"""
    write(mill, t_py=code, prompt_txt="old", rows_jsonl={"a": "x", "b": "edit"})
    ended = mill("run", *STEP, "--workers", 0, code=2)
    assert "prompt.txt" in ended.err + ended.out and not (mill.folder / "out.jsonl").exists()


def test_depends_on_names_what_cannot_be_seen(mill):
    code = "@task(depends_on=['native.bin', 'v1'])\ndef step(text): return {'made': text}"
    write(mill, t_py=code, native_bin="1", rows_jsonl={"a": "x"})
    computed(mill)
    write(mill, native_bin="2")
    assert refusal(mill).startswith("depends_on native.bin has changed")
    write(mill, native_bin="1", t_py=code.replace("v1", "v2"))
    assert "depends_on v2" in refusal(mill)


def test_a_helpers_reads_count(mill):
    code = """
class Step(Task):
    output: Path
    def records(self): return [Record(name, outputs=[name]) for name in ("a", "b")]
    def decode_record(self, record):
        return open("all.txt").read() + open(f"{record.key}.txt").read()
    def process(self, model, batch): return [Artifact(r, r.key, r.decoded) for r in batch]
"""
    write(mill, t_py=code, all_txt="!", a_txt="A", b_txt="B")
    command = ["t.py:Step", "--output", "out", "--helpers", 1]
    computed(mill, command=command)
    write(mill, a_txt="AA")
    assert computed(mill, command=command) == 1 and mill.outputs() == {"a": "!AA", "b": "!B"}
    write(mill, all_txt="?")
    assert "all.txt has changed" in mill.json("plan", *command[:3])["refusal"]


def test_children_get_the_globals_that_a_script_has_set(mill):
    script = """
import config, t
from batchmill import api

config.MODE = "set"
api.run(t.step, input="rows.jsonl", output="out.jsonl", workers=1)
"""
    code = "import config\n@task\ndef step(text): return {'made': config.MODE}"
    write(mill, t_py=code, config_py="MODE = 'usual'", go_py=script, rows_jsonl={"a": "x"})
    mill.spawn(sys.executable, "go.py").finish()
    assert made(mill) == ["set"]
    assert refusal(mill).startswith("config.py: MODE has changed")


def test_a_resident_model_serves_no_job_with_another_prompt(sqlite_cluster):
    mill = sqlite_cluster
    code = """
def load(): return Path("prompt.txt").read_text()

@task(load=load, queue="cpu")
def step(prompt, text): return {"made": prompt}
"""
    write(mill, t_py=code, prompt_txt="old", rows_jsonl={"a": "x"})
    mill.settings["BATCHMILL_TASKS"] = "t.py:step"
    mill.worker()
    second = [*STEP[:-1], "second.jsonl"]
    for command in (STEP, second):
        mill("enqueue", *command, "--wait")
    write(mill, prompt_txt="new")
    assert "prompt.txt has changed" in mill.json("plan", *second)["refusal"]
    mill("enqueue", *second, "--wait", "--overwrite")
    assert made(mill, "second.jsonl") == ["new"]


def test_a_worker_with_another_copy_refuses_and_is_named(sqlite_cluster, asking):
    mill = sqlite_cluster
    mill.settings["BATCHMILL_TASKS"] = "t.py:step"
    mill.worker()
    mill("enqueue", *STEP, "--wait")
    write(mill, helpers_py="def clean(t): return t.title()")
    job = mill.job(mill.json("enqueue", *STEP, "--overwrite")["job"])
    wait_until(lambda: "helpers.py: clean() here differs" in (job.status().why or ""))
    assert made(mill) == ["ONE?!"]


WAYS = {
    "warm cache": ("@functools.cache\ndef get(): return open('x.txt').read()\nget()", "get()"),
    "for update": ("", "open('x.txt', 'r+').read()"),
    "new file": ("", "Path('new.txt').read_text() if Path('new.txt').exists() else 'old'"),
    "all variables": ("", "[v for k, v in os.environ.items() if k.startswith('APP_')][0]"),
    "expanded": ("", "os.path.expandvars('$APP_TONE')"),
    "subclass": ("class A: pass\nclass B(A): x = '~'", "A.__subclasses__()[0].x"),
    "parquet": ("import pyarrow.parquet as pq", "str(pq.read_table('x.parquet')['x'][0])"),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_roundabout_way_to_a_text_is_watched(mill, way):
    def prepare(text):
        code = "{}\n@task\ndef step(text): return {{'made': {}}}".format(*WAYS[way])
        write(mill, t_py=code.replace("~", text), x_txt=text, rows_jsonl={"a": "x"})
        pq.write_table(pa.table({"x": [text]}), mill.folder / "x.parquet")
        mill.settings["APP_TONE"] = text

    prepare("old")
    assert [computed(mill), computed(mill)] == [1, 0] and made(mill) == ["old"]
    prepare("new")
    write(mill, new_txt="new")
    assert computed(mill, "--overwrite") == 1 and made(mill) == ["new"]


def test_what_differs_in_each_process_is_no_edit(mill):
    code = """
import json, re, tempfile, time, uuid
BEGAN, RUN, SCRATCH = time.time(), uuid.uuid4().hex, tempfile.mkdtemp(dir=".")
WORDS = {"one", "two", "three", "four", "five"}
PATTERN = re.compile("|".join(WORDS))
MEMO = json.load(open("memo.json")) if os.path.exists("memo.json") else {}

@task
def step(text):
    print(BEGAN, RUN, SCRATCH)
    MEMO[text] = PATTERN.sub("#", text)
    Path("memo.json").write_text(json.dumps(MEMO))
    return {"made": MEMO[text]}
"""
    write(mill, t_py=code, rows_jsonl={"a": "one six"})
    assert mill.json("run", *STEP, PYTHONHASHSEED="1")["computed"] == 1
    assert mill.json("run", *STEP, PYTHONHASHSEED="2")["computed"] == 0
    write(mill, t_py=code.replace("five", "six"))
    assert "WORDS" in refusal(mill)
