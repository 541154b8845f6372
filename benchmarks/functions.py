"""A function over a table, and speech."""

import subprocess

import pyarrow.parquet
from measure import HERE, emptied, figures, in_turns, run, script

_VOICES = ("slt", "rms", "awb", "kal16")


def captions_table(file, inputs, count):
    captions = inputs.captions(5000)
    rows = {"id": [f"clip{n:08}" for n in range(count)]}
    rows["text"] = [f"{captions[n % len(captions)]} Take {n}." for n in range(count)]
    pyarrow.parquet.write_table(table := pyarrow.table(rows), file)
    return table


def function(work, inputs, scale):
    """A function of 20 µs over a million rows, from Parquet to Parquet."""
    count, source = int(1_000_000 * scale), work / "texts.parquet"
    texts = captions_table(source, inputs, count)["text"].to_pylist()

    def ours():
        task = [f"{HERE}/function_tasks.py:words", "--input", source]
        return run(emptied(work / "batchmill"), *task, "--output", work / "batchmill/out.parquet")

    def rival(name, processes):
        return lambda: script("words_datasets", source, emptied(work / name), processes)

    runs = in_turns(
        2, batchmill=ours, datasets=rival("datasets", 1), datasets_two=rival("datasets_two", 2)
    )
    for name in runs:
        words = pyarrow.parquet.read_table(work / name / "out.parquet")["words"].to_pylist()
        assert words == [len(text.split()) for text in texts]
    ours = runs["batchmill"].seconds
    times = {name: round(ours / runs[name].seconds, 2) for name in ("datasets", "datasets_two")}
    return {"records": count, "runs": figures(**runs), "times_as_long": times}


def cheap_function(work, inputs, scale):
    """A function that costs next to nothing over a million rows, and again after one edit."""
    count, source = int(1_000_000 * scale), work / "texts.parquet"
    texts = (table := captions_table(source, inputs, count))["text"].to_pylist()
    edited = [*texts[: count // 2], "An edited row.", *texts[count // 2 + 1 :]]
    task = [f"{HERE}/function_tasks.py:count", "--input", source, "--output"]

    def check(folder, texts):
        words = pyarrow.parquet.read_table(folder / "out.parquet").sort_by("id")["words"]
        assert words.to_pylist() == [len(text.split()) for text in texts]

    def ours(folder, texts):
        pyarrow.parquet.write_table(table.set_column(1, "text", [texts]), source, 65_536)
        ran = run(folder, *task, folder / "out.parquet")
        check(folder, texts)
        return ran

    runs = in_turns(
        3,
        batchmill=lambda: ours(emptied(work / "batchmill"), texts),
        after_edit=lambda: ours(work / "batchmill", edited),
        daft=lambda: script("count_daft", source, emptied(work / "daft")),
    )
    check(work / "daft", edited)
    ratios = {name: round(runs["daft"].seconds / ran.seconds, 2) for name, ran in runs.items()}
    return {"records": count, "runs": figures(**runs), "times_as_fast_as_daft": ratios}


def speak(text, file, voice="slt"):
    words = file.with_name(".words")
    words.write_text(text)
    source = ["-f", "lavfi", "-i", f"flite=textfile={words.name}:voice={voice}"]
    subprocess.run(["ffmpeg", "-v", "error", "-y", *source, file.name], cwd=file.parent, check=True)
    words.unlink()


def speech(work, inputs, scale):
    """Captions, spoken by flite, through whisper-tiny in int8 with a beam of 5."""
    import jiwer

    from batchmill.tasks.ct2.converter import convert
    from batchmill.tasks.models.pins import local_folder, pin_model

    count, clips, model = max(4, int(200 * scale)), emptied(work / "clips"), emptied(work / "model")
    captions = inputs.captions(count)
    for number, caption in enumerate(captions):
        speak(caption, clips / f"{number:04}.wav", _VOICES[number % len(_VOICES)])
    pin = pin_model("openai/whisper-tiny", None, weights=True, download=True)
    convert(local_folder(pin), model, "int8")

    def ours():
        task = ["transcribe", "--input", clips, "--model", model]
        return run(emptied(work / "batchmill"), *task, "--output", work / "batchmill/out.parquet")

    def rival(name, threads):
        return lambda: script("speech_faster_whisper", clips, emptied(work / name), model, threads)

    runs = in_turns(
        1,
        batchmill=ours,
        faster_whisper=rival("faster_whisper", 1),
        faster_whisper_two=rival("faster_whisper_two", 2),
    )
    plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation()])
    heard = {name: pyarrow.parquet.read_table(work / name / "out.parquet")["text"] for name in runs}
    ours = runs["batchmill"].seconds
    return {
        "records": count,
        "runs": figures(**runs),
        "ratios": {name: round(ran.seconds / ours, 2) for name, ran in list(runs.items())[1:]},
        "word_error_percent": {
            name: round(100 * jiwer.wer(plain(captions), plain(texts.to_pylist())), 1)
            for name, texts in heard.items()
        },
    }
