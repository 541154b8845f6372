"""Each built-in workload beside its plain loop and its best peer, with the outputs compared."""

import functools
import json

import make_samples
import numpy as np
from measure import emptied, figures, in_turns, run, scaled_up, script, start_up

T5_LARGE = "google/flan-t5-large"
SIGLIP = "google/siglip-base-patch16-224"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PREFIX = "translate English to German: "


def _worst_difference(ours, theirs, read):
    names = sorted(path.name for path in theirs.iterdir())
    assert names == sorted(path.name for path in ours.iterdir())
    pairs = ((read(ours / name), read(theirs / name)) for name in names)
    return max(float(np.abs(a - b).max()) if a.shape == b.shape else np.inf for a, b in pairs)


def _ratios(runs, *rivals):
    return {name: round(runs[name].seconds / runs["batchmill"].seconds, 2) for name in rivals}


def _ours(work, *task):
    """A contender whose ledger and output lie in a folder that each round empties."""
    return lambda: run(emptied(work / "ours"), *task, "--output", work / "ours/out")


def _t5(work, inputs, count, model, peers, rounds):
    table = inputs.caption_folder(work, inputs.captions(count))
    one = inputs.caption_folder(work / "one", inputs.captions(1))
    task = ["t5-encode", "--model", model, "--input"]

    def rival(name):
        return script(f"t5_{name}", work, emptied(work / name), model)

    runs = start_up(_ours(work, *task, one))
    runs |= in_turns(
        rounds,
        batchmill=_ours(work, *task, table),
        **{name: functools.partial(rival, name) for name in peers},
    )
    runs["plain"] = rival("plain")
    errors = [
        _worst_difference(work / "ours/out", work / name, lambda file: np.load(file)["arr_0"])
        for name in ["plain", *peers]
    ]
    assert max(errors) < 1e-4
    return {
        "records": count,
        "runs": figures(**runs),
        "ratios": _ratios(runs, "plain", *peers),
        "worst_difference": errors[0],
    }


def t5_small(work, inputs, scale):
    return _t5(work, inputs, int(4875 * scale), "google/flan-t5-small", ["datasets", "daft"], 2)


def t5_large(work, inputs, scale):
    return _t5(work, inputs, int(1200 * scale), T5_LARGE, ["datasets"], 1)


def t5_limit(work, inputs, scale):
    """All the captions, beside the best matrix product before and after. No rival is as quick."""
    from transformers import AutoConfig, AutoTokenizer

    captions = inputs.captions(int(4875 * scale))
    inputs.caption_folder(work, captions)
    before = json.loads(script("matrix_rate").output)
    ours = run(work, "t5-encode", "--save-dir", work, "--model", T5_LARGE)
    after = json.loads(script("matrix_rate").output)
    rates = {name: max(before[name], after[name]) for name in before}
    config = AutoConfig.from_pretrained(T5_LARGE)
    per_layer = config.d_model * (4 * config.d_kv * config.num_heads + 3 * config.d_ff)
    tokens = sum(map(len, AutoTokenizer.from_pretrained(T5_LARGE)(list(set(captions))).input_ids))
    achieved = 2 * config.num_layers * per_layer * tokens / ours.seconds / 1e9
    return {
        "records": len(captions),
        "tokens": tokens,
        "runs": figures(batchmill=ours),
        "gflops": {name: round(rate) for name, rate in (rates | {"batchmill": achieved}).items()},
        "ratios": {"matrix_rate": round(achieved / max(rates.values()), 2)},
    }


def dna(work, inputs, scale):
    """The rivals get a tenth of the rows."""
    count, tokenizer = int(1_000_000 * scale), make_samples.dna_tokenizer(work / "tokenizer")
    tables = {name: work / name / "group/task/train.csv" for name in ("all", "tenth", "one")}
    for table, rows in zip(tables.values(), (count, count // 10, 1), strict=True):
        inputs.dna_table(table, rows)

    def ours(name):
        tables[name].with_name("train_NT.json").unlink(missing_ok=True)
        task = ["dna-tokenize", "--data-dir", work / name, "--tokenizer", tokenizer]
        return run(emptied(work / "ledger"), *task)

    def rival(name, part):
        return script(f"dna_{name}", tables[part], emptied(work / name) / "out.json", tokenizer)

    rivals = ("plain", "datasets")
    runs = in_turns(
        2,
        start_up=lambda: ours("one"),
        batchmill=lambda: ours("all"),
        **{
            f"{name}_{part}": functools.partial(rival, name, part)
            for name in rivals
            for part in ("one", "tenth")
        },
    )
    whole, ratios = tables["all"].with_name("train_NT.json").read_bytes(), {}
    for name in rivals:
        assert whole.startswith((work / name / "out.json").read_bytes()[:-1] + b", ")
        seconds = scaled_up(runs[f"{name}_tenth"], runs[f"{name}_one"])
        ratios[name] = round(seconds / runs["batchmill"].seconds, 1)
    return {"records": count, "runs": figures(**runs), "ratios": ratios}


def siglip(work, inputs, scale):
    count = int(6000 * scale)
    inputs.images(work / "images", count)
    inputs.images(work / "one", 1)

    def ours(name, *flags, images="images"):
        folders = ["--data-dir", work / images, "--image-save-dir", work / name / "out"]
        task = ["siglip-preprocess", *folders, "--pytorch-ckpt-path", SIGLIP]
        return run(emptied(work / name), *task, *flags)

    def rival(name):
        return script(f"siglip_{name}", work / "images", emptied(work / name) / "out", SIGLIP)

    runs = start_up(lambda: ours("start", images="one"))
    runs |= in_turns(
        3,
        plain=lambda: rival("plain"),
        batchmill=lambda: ours("batchmill"),
        datasets=lambda: rival("datasets"),
        fast_resize=lambda: ours("fast_resize", "--fast-resize"),
    )
    exact, peer, fast = (
        _worst_difference(work / name / "out", work / "plain/out", _levels)
        for name in ("batchmill", "datasets", "fast_resize")
    )
    assert exact == peer == 0 and fast < 2.01
    fast_ratio = round(runs["plain"].seconds / runs["fast_resize"].seconds, 2)
    return {
        "records": count,
        "runs": figures(**runs),
        "ratios": _ratios(runs, "plain", "datasets") | {"fast_resize": fast_ratio},
        "levels_off": round(fast),
    }


def _levels(file):
    return np.fromfile(file, "<f4").astype(float) * 255 / 2


def translate(work, inputs, scale):
    """The plain loop gets every tenth line."""
    lines, model = inputs.lines(int(3000 * scale)), work / "model"
    for name, some in {"all": lines, "tenth": lines[::10], "one": lines[:1]}.items():
        (work / f"{name}.txt").write_text("".join(line + "\n" for line in some))
    run(work, "ct2-convert", "--model", "google-t5/t5-small", "--output", model)
    limit = ["--max-output-tokens", 256, "--allow-cut"]  # As the bare call has it.
    task = ["translate", "--model", model, "--prefix", PREFIX, *limit, "--input"]

    def rival(name, part, *arguments):
        files = work / f"{part}.txt", work / f"{name}.txt"
        return script(f"translate_{name}", *files, model, PREFIX, *arguments)

    def same(ours, name):
        theirs = (work / f"{name}.txt").read_text().splitlines()
        return round(sum(a == b for a, b in zip(ours, theirs, strict=True)) / len(ours), 3)

    runs = start_up(_ours(work, *task, work / "one.txt"))
    runs |= in_turns(
        3,
        bare_1024=lambda: rival("bare", "all", 1024),
        batchmill=_ours(work, *task, work / "all.txt"),
        bare_2048=lambda: rival("bare", "all", 2048),
    )
    runs |= {f"plain_{part}": rival("plain", part) for part in ("one", "tenth")}
    ours = (work / "ours/out").read_text().splitlines()
    identical = {"bare": same(ours, "bare"), "plain": same(ours[::10], "plain")}
    # With int8, a sentence's batch-mates can tip a near tie. The plain loop's is a small sample.
    assert identical["bare"] > 0.9 and identical["plain"] > 0.8
    plain = scaled_up(runs["plain_tenth"], runs["plain_one"])
    return {
        "records": len(lines),
        "runs": figures(**runs),
        "ratios": {
            "bare": min(_ratios(runs, "bare_1024", "bare_2048").values()),
            "plain": round(plain / runs["batchmill"].seconds, 2),
        },
        "identical": identical,
    }


def embed(work, inputs, scale):
    count = int(4875 * scale)
    table = inputs.caption_folder(work, inputs.captions(count))
    one = inputs.caption_folder(work / "one", inputs.captions(1))
    task = ["embed", "--id-column", "segment_id", "--text-column", "caption", "--input"]
    runs = start_up(_ours(work, *task, one))
    runs |= in_turns(
        2,
        batchmill=_ours(work, *task, table),
        sentence_transformers=lambda: script(
            "embed_sentence_transformers", work, emptied(work / "theirs"), MINILM
        ),
    )
    worst = _worst_difference(work / "ours/out", work / "theirs", np.load)
    assert worst < 1e-4
    return {
        "records": count,
        "runs": figures(**runs),
        "ratios": _ratios(runs, "sentence_transformers"),
        "worst_difference": worst,
    }


def parity(work, inputs, scale):
    count, atol = int(2000 * scale), 1e-4
    program, export, like = inputs.exported_model(work)
    cases, one = inputs.cases(work / "cases", like, count), inputs.cases(work / "one", like, 1)
    models = ["--model-dir", program.parent, "--model-prefix", program.stem, "--onnx-model", export]
    task = ["onnx-parity", *models, "--atol", atol, "--input-file"]
    runs = start_up(_ours(work, *task, one))
    runs |= in_turns(
        2,
        batchmill=_ours(work, *task, cases),
        plain=lambda: script("parity_plain", cases, emptied(work / "plain"), program, export, atol),
    )
    for case in cases.iterdir():
        ours, theirs = (
            json.loads((work / side / f"{case.name}.json").read_text())
            for side in ("ours/out", "plain")
        )
        assert ours["agrees"] and theirs["agrees"]
    return {"records": count, "runs": figures(**runs), "ratios": _ratios(runs, "plain")}
