"""Steps for chains. A row's text says what becomes of it, and each call is logged."""

import json
import random
import time
from pathlib import Path

import pyarrow.parquet
from toy_tasks import is_signed, log, wait_at

from batchmill.tasks import Drop, Join, task


@task
def clean(text):
    log("clean", text)
    if "wait" in text:
        wait_at("clean")
    if "slow" in text:
        time.sleep(0.02)
    if "fail" in text and not is_signed("mended"):
        raise ValueError("it will not clean")
    return Drop("unwanted") if "drop" in text else {"clean": text.strip()}


@task
def cut(clean):
    log("cut", clean)
    return [{"piece": piece} for piece in clean.split("|")]


@task
def sift(text):
    cleaned = clean.function(text)
    return cleaned if isinstance(cleaned, Drop) else cut.function(cleaned["clean"])


@task
def loud(piece, *, mark: str = ""):
    log("loud", piece)
    return {"loud": piece.upper() + mark}


@task(queue="other")
def measure(clean):
    log("measure", clean)
    return {"length": len(clean)}


@task
def draw(text):
    return {"n": random.SystemRandom().getrandbits(40)}


@task
def double(n):
    return {"double": 2 * n}


STEPS = ("clean", "cut", "loud", "measure")


def chain(folder, input="rows.jsonl", mark="", output=None):
    """Two branches, one of which splits rows, with each kind of output."""
    out = output or Path(folder, "out")
    cleaned = clean(input=Path(folder, input), output=f"{out}/clean", shard_size=4)
    pieces = cut(input=cleaned, output=f"{out}/pieces", shard_size=4)
    said = loud(input=pieces, output=f"{out}/loud/{{id}}.json", mark=mark)
    lengths = measure(input=cleaned, output=f"{out}/lengths.parquet")
    return Join(input=[said, lengths], output=f"{out}/all.jsonl")


def expected(texts, mark=""):
    """What the joined table holds, worked out without batchmill."""
    return [
        {"id": f"{key}#{number}", "text": text, "clean": text.strip(), "piece": piece}
        | {"loud": piece.upper() + mark, "length": len(text.strip()), "source_id": key}
        for key, text in texts.items()
        if "drop" not in text
        for number, piece in enumerate(text.strip().split("|"))
    ]


def rows_in(path):
    if path.suffix == ".jsonl":
        return list(map(json.loads, path.read_text().splitlines()))
    files = sorted(path.glob("*.parquet")) if path.is_dir() else [path]
    return [row for file in files for row in pyarrow.parquet.read_table(file).to_pylist()]


def assert_fresh(folder, texts, mark=""):
    """The outputs are those of a first run."""
    out, rows = Path(folder, "out"), expected(texts, mark)
    assert rows_in(out / "all.jsonl") == rows
    kept = {key: text.strip() for key, text in texts.items() if "drop" not in text}
    lengths = [(row["id"], row["length"]) for row in rows_in(out / "lengths.parquet")]
    assert lengths == [(key, len(text)) for key, text in kept.items()]
    said = [(file.stem, json.loads(file.read_text())["loud"]) for file in out.glob("loud/*.json")]
    for found, wanted in [
        ([(row["id"], row["clean"]) for row in rows_in(out / "clean")], kept),
        ([(row["id"], row["piece"]) for row in rows_in(out / "pieces")], by_id(rows, "piece")),
        (said, by_id(rows, "loud")),
    ]:
        assert len(dict(found)) == len(found)
        assert dict(found) == wanted


def by_id(rows, column):
    return {row["id"]: row[column] for row in rows}
