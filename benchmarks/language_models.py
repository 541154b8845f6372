"""generate: how full it keeps a server, and a resident model beside a batched pipeline."""

import json
import random

import numpy as np
import pyarrow.parquet
from measure import emptied, figures, run, script
from mock_language_model import LanguageModel

_SLOTS = 256
_SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MAX_TOKENS = 128
_REQUESTS = [
    "Is there a person in this recording? Answer with yes or no. Recording: {}",
    "Name the main sound in one word. Recording: {}",
    "Rewrite this in one short sentence: {}",
    "Describe the scene in two sentences: {}",
]


def _generate(work, *arguments):
    files = ["--input", work.parent / "in.parquet", "--output", work / "out.parquet"]
    return run(work, "generate", *files, "--prompt", "{{ text }}", *arguments, no_proxy="127.0.0.1")


def full_server(work, inputs, scale):
    """Latency is log-normal, with a median of 0.8 s and a tenth of the calls over 1.7 s."""
    count, captions = int(40_000 * scale), inputs.captions(5000)
    texts = [f"{captions[n % len(captions)]} Take {n}." for n in range(count)]
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), work / "in.parquet")
    result = {"records": count}
    for name, status in {"queues": None, "refuses": 429}.items():
        with LanguageModel(_SLOTS, status) as server:
            server.seconds = lambda text: 0.8 * random.Random(text).lognormvariate(0, 0.6)
            _generate(emptied(work / name), "--model", "mock", "--base-url", server.url)
        assert server.paid == dict.fromkeys(texts, 1)
        began, ended = np.array(server.served).T
        result[name] = {
            "full_until_the_last_call_begins": _share_full(began, ended, began.max()),
            "full_until_the_last_answer": _share_full(began, ended, ended.max()),
            "refused": server.refused,
        }
    return result


def _share_full(began, ended, until):
    busy = (np.minimum(ended, until) - began).sum()
    return round(float(busy / (until - began.min()) / _SLOTS), 3)


def resident(work, inputs, scale):
    """Both decode greedily in float32. The pipeline gets its prompts sorted by length."""
    captions = inputs.captions(int(384 * scale))
    texts = [_REQUESTS[n % len(_REQUESTS)].format(text) for n, text in enumerate(captions)]
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), work / "in.parquet")
    options = ["--input", work / "in.parquet", "--prompt", "{{ text }}", "--model", _SMOL]
    options += ["--max-tokens", _MAX_TOKENS]
    # This fetches the model for all.
    run(emptied(work / "one"), "generate", *options, "--limit", 1, code=None)
    runs = {}
    for size in (32, 64):
        file = work / f"{size}.json"
        runs[f"pipeline_{size}"] = script(
            "chat_pipeline", _SMOL, work / "in.parquet", file, size, _MAX_TOKENS
        )
    # An answer that is cut off fails its row, and the command then exits with 1.
    output = ["--output", work / "out.parquet", "--allow-partial"]
    runs["batchmill"] = run(work, "generate", *options, *output, code=None)
    ours = pyarrow.parquet.read_table(work / "out.parquet")["answer"].to_pylist()
    theirs = json.loads((work / "32.json").read_text())
    whole = [pair for pair in zip(ours, theirs, strict=True) if pair[0] is not None]
    best = min(ran.seconds for name, ran in runs.items() if name != "batchmill")
    return {
        "records": len(texts),
        "cut_off": len(texts) - len(whole),
        "unequal_answers": sum(one != other for one, other in whole),
        "runs": figures(**runs),
        "times_as_fast": round(best / runs["batchmill"].seconds, 2),
    }
