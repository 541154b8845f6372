"""Each built-in workload beside its plain loop and its best peer, with the outputs compared."""

import json
import shutil

import make_samples
import numpy as np
from measure import emptied, figures, in_turns, run, script

SIGLIP = "google/siglip-base-patch16-224"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PREFIX = "translate English to German: "


def _worst_difference(ours, theirs, read):
    names = sorted(path.name for path in theirs.iterdir())
    assert names == sorted(path.name for path in ours.iterdir())
    pairs = ((read(ours / name), read(theirs / name)) for name in names)
    return max(float(np.abs(a - b).max()) if a.shape == b.shape else np.inf for a, b in pairs)


def _t5(work, inputs, count, model, peers):
    captions = inputs.captions(count)
    inputs.caption_folder(work / "one", captions[:1])
    inputs.caption_folder(work, captions)
    run(work, "t5-encode", "--save-dir", work / "one", "--model", model)  # Warms the caches.
    shutil.rmtree(work / "one/t5")
    start_up = run(work, "t5-encode", "--save-dir", work / "one", "--model", model)
    ours = run(work, "t5-encode", "--save-dir", work, "--model", model)
    rivals = {name: script(f"t5_{name}", work, work / name, model) for name in ["plain", *peers]}
    errors = [
        _worst_difference(work / "t5", work / name, lambda file: np.load(file)["arr_0"])
        for name in rivals
    ]
    assert max(errors) < 1e-4
    return captions, {
        "records": len(captions),
        "runs": figures(batchmill=ours, start_up=start_up, **rivals),
        "ratios": {name: round(rival.seconds / ours.seconds, 2) for name, rival in rivals.items()},
        "worst_difference": errors[0],
    }


def t5_small(work, inputs, scale):
    return _t5(work, inputs, int(4875 * scale), "google/flan-t5-small", ["datasets", "daft"])[1]


def t5_large(work, inputs, scale):
    from transformers import AutoConfig, AutoTokenizer

    model = "google/flan-t5-large"
    captions, result = _t5(work, inputs, int(1200 * scale), model, ["datasets"])
    rates = json.loads(script("matrix_rate").output)
    config = AutoConfig.from_pretrained(model)
    weights = (
        config.num_layers * config.d_model * (4 * config.d_kv * config.num_heads + 3 * config.d_ff)
    )
    tokens = sum(map(len, AutoTokenizer.from_pretrained(model)(list(set(captions)))["input_ids"]))
    achieved = 2 * weights * tokens / result["runs"]["batchmill"]["seconds"] / 1e9
    result["gflops"] = {
        name: round(rate) for name, rate in (rates | {"batchmill": achieved}).items()
    }
    result["ratios"]["matrix_rate"] = round(achieved / max(rates.values()), 2)
    return result


def dna(work, inputs, scale):
    """The plain loop gets a tenth of the rows. Its time is scaled up, but not its start-up."""
    count, table = int(1_000_000 * scale), work / "data/group/task/train.csv"
    inputs.dna_table(table, count)
    tokenizer = make_samples.dna_tokenizer(work / "tokenizer")
    ours = run(work, "dna-tokenize", "--data-dir", work / "data", "--tokenizer", tokenizer)
    plain = {}
    for name, rows in {"plain_start_up": 1, "plain_tenth": count // 10}.items():
        inputs.dna_table(work / name / "train.csv", rows)
        plain[name] = script("dna_plain", work / name / "train.csv", work / "plain.json", tokenizer)
    theirs = (work / "plain.json").read_bytes()
    assert table.with_name("train_NT.json").read_bytes().startswith(theirs[:-1] + b", ")
    start_up, tenth = (ran.seconds for ran in plain.values())
    ratios = {"plain": round((start_up + 10 * (tenth - start_up)) / ours.seconds, 1)}
    return {"records": count, "runs": figures(batchmill=ours, **plain), "ratios": ratios}


def siglip(work, inputs, scale):
    count = int(6000 * scale)
    inputs.images(work / "images", count)
    task = ["siglip-preprocess", "--data-dir", work / "images", "--pytorch-ckpt-path", SIGLIP]

    def ours(name, *flags):
        return run(emptied(work / name), *task, "--image-save-dir", work / name / "out", *flags)

    runs = in_turns(
        3,
        plain=lambda: script("siglip_plain", work / "images", emptied(work / "plain"), SIGLIP),
        batchmill=lambda: ours("batchmill"),
        fast_resize=lambda: ours("fast_resize", "--fast-resize"),
    )
    levels, ratios = {}, {}
    for name in ("batchmill", "fast_resize"):
        worst = _worst_difference(
            work / name / "out", work / "plain", lambda file: np.fromfile(file, "<f4")
        )
        levels[name] = worst * 255 / 2
        ratios[name] = round(runs["plain"].seconds / runs[name].seconds, 2)
    assert levels["batchmill"] == 0 and levels["fast_resize"] < 2.01
    return {
        "records": count,
        "runs": figures(**runs),
        "ratios": ratios,
        "levels_off": round(levels["fast_resize"]),
    }


def translate(work, inputs, scale):
    lines, source, model = inputs.lines(int(3000 * scale)), work / "in.txt", work / "model"
    source.write_text("".join(line + "\n" for line in lines))
    output = work / "ours/out.txt"
    run(work, "ct2-convert", "--model", "google-t5/t5-small", "--output", model)
    task = ["translate", "--model", model, "--input", source, "--prefix", PREFIX]
    limit = ["--max-output-tokens", 256, "--allow-cut"]  # As the bare call has it.
    call = ["translate_bare", source, work / "bare.txt", model, PREFIX]
    bare = in_turns(
        2,
        batchmill=lambda: run(emptied(work / "ours"), *task, "--output", output, *limit),
        bare_2048_tokens=lambda: script(*call, "tokens", 2048),
    )
    bare["bare_32_examples"] = script(*call, "examples", 32)
    ours = bare.pop("batchmill")
    outputs = [file.read_text().splitlines() for file in (output, work / "bare.txt")]
    same = sum(a == b for a, b in zip(*outputs, strict=True)) / len(lines)
    assert same > 0.9  # With int8, a sentence's batch-mates can tip a near tie.
    return {
        "records": len(lines),
        "runs": figures(batchmill=ours, **bare),
        "ratios": {"bare": round(min(call.seconds for call in bare.values()) / ours.seconds, 2)},
        "identical": round(same, 3),
    }


def embed(work, inputs, scale):
    count = int(4875 * scale)
    table = inputs.caption_folder(work, inputs.captions(count))
    columns = ["--id-column", "segment_id", "--text-column", "caption"]
    ours = run(work, "embed", "--input", table, "--output", work / "ours", *columns)
    theirs = script("embed_sentence_transformers", work, work / "theirs", MINILM)
    worst = _worst_difference(work / "ours", work / "theirs", np.load)
    assert worst < 1e-4
    return {
        "records": count,
        "runs": figures(batchmill=ours, sentence_transformers=theirs),
        "ratios": {"sentence_transformers": round(theirs.seconds / ours.seconds, 2)},
        "worst_difference": worst,
    }
