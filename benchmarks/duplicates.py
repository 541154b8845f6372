"""dedupe by minhash, beside text-dedup, which gets an environment of its own."""

import random
import subprocess
import sys

import pyarrow.parquet
from measure import PROGRAMS, emptied, figures, measure, run

_CAPTIONS_PER_TEXT, _SHARE_COPIED = 10, 0.05


def planted(captions, count):
    """Texts of about a hundred words. A copy has one word changed, and its id ends in "c"."""
    drawn, ids, texts = random.Random(0), [], []
    for number in range(count):
        if is_copy := texts and drawn.random() < _SHARE_COPIED:
            words = drawn.choice(texts).split()
            words[drawn.randrange(len(words))] = "zebra"
        ids.append(f"{number}c" if is_copy else str(number))
        texts.append(" ".join(words if is_copy else drawn.sample(captions, _CAPTIONS_PER_TEXT)))
    return pyarrow.table({"id": ids, "text": texts})


def minhash(work, inputs, scale):
    count, source = int(500_000 * scale), work / "in.parquet"
    table, result = planted(inputs.captions(5000), count + count // 100), {"records": count}

    def ours(rows):
        pyarrow.parquet.write_table(rows, source, 65_536)
        files = ["--input", source, "--output", work / "out.parquet"]
        ran = run(work, "dedupe", *files, "--method", "minhash")
        kept = set(pyarrow.parquet.read_table(work / "out.parquet")["id"].to_pylist())
        copies = {id_ for id_ in rows["id"].to_pylist() if id_.endswith("c")}
        result["share_of_copies_found"] = round(len(copies - kept) / len(copies), 4)
        result["others_dropped"] = len(rows) - len(kept | copies)
        return ran

    runs = {"batchmill": ours(table[:count])}
    runs["text_dedup"] = _text_dedup(emptied(work / "theirs"), source)
    runs["after_more_rows"] = ours(table)
    seconds = {name: ran.seconds for name, ran in runs.items()}
    return result | {
        "runs": figures(**runs),
        "times_as_fast": round(seconds["text_dedup"] / seconds["batchmill"], 2),
        "share_of_first_run": round(seconds["after_more_rows"] / seconds["batchmill"], 2),
    }


def _text_dedup(work, source):
    python, uv = work / "venv/bin/python", [PROGRAMS / "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--python", sys.executable, work / "venv"], check=True)
    subprocess.run([*uv, "pip", "install", "--python", python, "text-dedup==0.4.0"], check=True)
    places = ["--data_files", source, "--output", work / "out", "--cache_dir", work / "cache"]
    alike = ["--column", "text", "--ngram", 3, "--num_perm", 128, "--threshold", 0.7]
    command = [python, "-m", "text_dedup.minhash", "--path", "parquet", "--split", "train"]
    return measure(*command, *places, *alike, HF_HUB_OFFLINE=1, HF_HOME=work / "hub")
