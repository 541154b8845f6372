"""transcribe, with whisper-tiny and synthesized speech whose words are known."""

import io
import json
import re
import shutil
import wave
from pathlib import Path

import av
import make_samples
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import SHORT_LEASE
from make_samples import SPOKEN, VOICE_RATE
from services import wait_until
from test_datasets import tar, write

from batchmill import api
from batchmill.common.errors import InputError
from batchmill.storage.inputs.audio import open_audio
from batchmill.tasks.speech.features import log_mel

TINY = "openai/whisper-tiny"
QUICK = {"language": "en", "beam_size": 1}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(mill, monkeypatch):
    monkeypatch.chdir(mill.folder)


def said(name):
    return make_samples.spoken(SPOKEN[name]).astype(np.float32) / 32768


def silence(seconds):
    return np.zeros(round(seconds * VOICE_RATE), np.float32)


def encoded(samples, container="wav", codec="pcm_s16le", rate=VOICE_RATE, layout="mono"):
    """`samples` are at VOICE_RATE: one row for all channels, or a row for each."""
    planes = np.broadcast_to(samples, (av.AudioLayout(layout).nb_channels, samples.shape[-1]))
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(planes), "fltp", layout)
    frame.sample_rate, frame.pts = VOICE_RATE, 0
    with av.open(content := io.BytesIO(), "w", container) as file:
        stream = file.add_stream(codec, rate, layout=layout)
        file.mux(stream.encode(frame) + stream.encode(None))
    return content.getvalue()


def transcribe(input="audio", output="out.parquet", model=TINY, **options):
    return api.run("transcribe", input=input, output=output, model=model, workers=0, **options)


def rows_of(output="out.parquet"):
    return {row["id"]: row for row in pq.read_table(output).to_pylist()}


def words(text):
    return re.findall(r"[\w']+", text.lower())


def test_clips_give_their_words_and_those_of_transformers():
    import transformers

    make_samples.speech(Path())
    Path("audio/deep").mkdir()
    Path("audio/water.wav").rename("audio/deep/water.wav")
    write("audio/notes.txt", "no recording")
    assert transcribe().outcome.exit_code == 0
    names = ["id", "path", "text", "language", "duration", "segments"]
    assert pq.read_schema("out.parquet").names == names
    rows = rows_of()
    assert list(rows) == ["deep/water.wav", *(f"{name}.wav" for name in list(SPOKEN)[:-1])]
    for key, row in rows.items():
        with wave.open(f"audio/{key}") as file:
            assert row["duration"] == pytest.approx(file.getnframes() / VOICE_RATE, abs=0.002)
        assert (words(row["text"]), row["language"]) == (words(SPOKEN[Path(key).stem]), "en")
        assert " ".join(segment["text"] for segment in row["segments"]) == row["text"]
        assert all(0 <= s["start"] < s["end"] <= row["duration"] for s in row["segments"])
    assert sum(row["duration"] < 3 for row in rows.values()) == 3
    assert transcribe().outcome.computed == 0
    reference = transformers.pipeline("automatic-speech-recognition", TINY, device="cpu")
    samples = open_audio(Path("audio/train.wav")).samples
    heard = reference(samples, generate_kwargs={"language": "en", "num_beams": 1})
    assert words(heard["text"]) == words(rows["train.wav"]["text"])


@pytest.mark.parametrize(("count", "bands"), [(20_001, 80), (479_900, 128), (480_000, 80)])
def test_the_spectrum_is_that_of_transformers(count, bands):
    import transformers

    samples = np.resize(said("train"), count)
    expected = transformers.WhisperFeatureExtractor(bands)(samples, sampling_rate=16_000)
    np.testing.assert_allclose(log_mel(samples, bands), expected.input_features[0], atol=1e-3)


FORMS = {
    "8k.wav": ("wav", "pcm_mulaw", 8000, "mono"),
    "24-bit.WAV": ("wav", "pcm_s24le", 96_000, "stereo"),
    "float.wav": ("wav", "pcm_f32le", 16_000, "7.1"),
    "a.flac": ("flac", "flac", 44_100, "5.1"),
    "a.mp3": ("mp3", "libmp3lame", 44_100, "stereo"),
    "a.m4a": ("mp4", "aac", 48_000, "stereo"),
    "a.opus": ("ogg", "libopus", 48_000, "mono"),
    "a.webm": ("webm", "libopus", 24_000, "stereo"),
    "a.aiff": ("aiff", "pcm_s16be", 11_025, "mono"),
}


def test_each_container_rate_and_number_of_channels_gives_the_same_words():
    clip = said("water")
    for name, form in FORMS.items():
        write(f"audio/{name}", encoded(clip, *form))
    write("audio/right only.wav", encoded(np.stack([0 * clip, clip]), layout="stereo"))
    write("audio/reversed.wav", encoded(np.stack([clip, -clip]), layout="stereo"))
    write("audio/misnamed.wav", encoded(clip, *FORMS["a.mp3"]))
    transcribe(**QUICK)
    rows = rows_of()
    assert len(rows) == len(FORMS) + 3
    for key, row in rows.items():
        assert words(row["text"]) == words(SPOKEN["water"]), key
        assert row["duration"] == pytest.approx(len(clip) / VOICE_RATE, abs=0.05), key


@pytest.mark.parametrize("name", FORMS)
def test_a_recording_that_is_cut_off_is_refused(name):
    whole = encoded(said("garden"), *FORMS[name])
    write(name, whole[: len(whole) * 2 // 3])
    with pytest.raises(InputError, match="Copy it again"):
        open_audio(Path(name))


def test_a_wav_is_refused_for_a_small_cut_and_for_a_second_one_behind_it():
    whole = encoded(said("garden"))
    for content, cause in ((whole[:-3200], "0.1 s too early"), (whole * 2, "several WAV files")):
        write("a.wav", content)
        with pytest.raises(InputError, match=cause):
            open_audio(Path("a.wav"))


def test_tags_within_an_mp3_and_a_wav_from_a_pipe_cost_no_sound():
    clip, mp3 = said("garden"), encoded(said("garden"), *FORMS["a.mp3"])
    write("joined.mp3", mp3 + b"TAG" + b"title".ljust(125) + mp3 + b"APETAGEX" + bytes(500))
    size = (wav := encoded(clip)).index(b"data") + 4
    write("piped.wav", wav[:size] + b"\xff" * 4 + wav[size + 4 :])
    durations = [open_audio(Path(name)).duration for name in ("joined.mp3", "piped.wav")]
    assert durations == pytest.approx(np.array([2, 1]) * len(clip) / VOICE_RATE, abs=0.15)


def test_a_long_recording_comes_out_whole_with_each_sentence_at_its_time():
    """Sentences lie across the edges of windows, and after a pause that is longer than one."""
    names = [*SPOKEN, *list(SPOKEN)[::-1], "garden", "train"]
    pauses = {0: 12, len(names) - 2: 41}
    pieces, starts = [], []
    for number, name in enumerate(names):
        pieces.append(silence(pauses.get(number, 0.6)))
        starts.append(sum(map(len, pieces)) / VOICE_RATE)
        pieces.append(said(name))
    write("audio/long.flac", encoded(np.concatenate(pieces), "flac", "flac"))
    write("audio/short.wav", encoded(said("door")))
    transcribe(**QUICK)
    long, short = rows_of().values()
    assert words(short["text"]) == words(SPOKEN["door"])
    assert words(long["text"]) == words(" ".join(map(SPOKEN.get, names)))
    times = [segment[edge] for segment in long["segments"] for edge in ("start", "end")]
    assert times == sorted(times) and times[-1] == pytest.approx(long["duration"], abs=1)
    for number in pauses:
        assert min(abs(s["start"] - starts[number]) for s in long["segments"]) < 1


def test_silence_gives_empty_text_and_a_corrupt_file_fails_alone():
    hiss = np.random.default_rng(0).normal(0, 0.002, 3 * VOICE_RATE).astype(np.float32)
    good = {"silent": silence(35), "hiss": hiss, "click": hiss[:50], "speech": said("door")}
    for name, samples in good.items():
        write(f"audio/{name}.wav", encoded(samples))
    with wave.open("audio/no samples.wav", "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
    bad = {
        "empty.wav": b"",
        "page.mp3": b"<html>Not found</html>",
        "cut.wav": encoded(said("garden"))[:50_000],
        "nan.wav": encoded(hiss * np.nan, codec="pcm_f32le"),
    }
    for name, content in bad.items():
        write(f"audio/{name}", content)
    job = transcribe(output="out", shard_size=2)
    assert {f.key for f in job.failures() if f.key in f.error} == set(bad)
    assert (job.outcome.done, job.outcome.exit_code) == (5, 1)
    rows = rows_of("out")
    assert words(rows.pop("speech.wav")["text"]) == words(SPOKEN["door"])
    for row in rows.values():
        assert (row["text"], row["language"], row["segments"]) == ("", None, [])
    assert len(rows) == job.results().notes["recordings without speech"] == 4
    assert rows["silent.wav"]["duration"] == 35


def test_text_and_subtitle_files_say_the_same():
    write("audio/talk/a.wav", encoded(np.concatenate([silence(61), said("door")])))
    write("audio/quiet.wav", encoded(silence(1)))
    for suffix in ("json", "txt", "srt", "vtt"):
        assert transcribe(output=f"audio/{{stem}}.{suffix}", **QUICK).outcome.total == 2
    (segment,) = json.loads(Path("audio/talk/a.json").read_text())["segments"]
    assert words(segment["text"]) == words(SPOKEN["door"]) and 60 <= segment["start"] <= 61.2
    assert Path("audio/talk/a.txt").read_text() == segment["text"] + "\n"
    for suffix in ("srt", "vtt"):
        with av.open(f"audio/talk/a.{suffix}") as file:
            (cue,) = (packet for packet in file.demux() if packet.size)
            times = [float(tick * cue.time_base) for tick in (cue.pts, cue.pts + cue.duration)]
            assert [*times, bytes(cue).decode()] == list(segment.values())
    quiet = [Path(f"audio/quiet.{suffix}").read_text() for suffix in ("txt", "srt", "vtt")]
    assert quiet == ["", "", "WEBVTT\n\n"]


@pytest.mark.parametrize("form", ["column", "paths", "tar"])
def test_the_audio_of_a_dataset_is_found_without_a_flag(form):
    clips = {"door": encoded(said("door")), "water": encoded(said("water"), *FORMS["a.mp3"])}
    if form == "column":
        rows = [{"id": k, "speech": {"bytes": c, "path": None}, "n": 7} for k, c in clips.items()]
        about = {"info": {"features": {"speech": {"_type": "Audio"}}}}
        table = pa.Table.from_pylist(rows, metadata={"huggingface": json.dumps(about)})
        pq.write_table(table, source := "data.parquet")
    elif form == "paths":
        write("data/door.wav", clips["door"])
        write("data/water.mp3", clips["water"])
        write(source := "data/list.csv", "id,audio\ndoor,door.wav\nwater,water.mp3\n")
    else:
        write(source := "data.tar", tar({"door.wav": clips["door"], "water.mp3": clips["water"]}))
    transcribe(source, **QUICK)
    found = {key: words(row["text"]) for key, row in rows_of().items()}
    assert found == {name: words(SPOKEN[name]) for name in clips}
    if form == "column":
        assert pq.read_table("out.parquet", columns=table.column_names).to_pylist() == rows


def test_a_converted_folder_serves_as_the_model():
    write("audio/a.wav", encoded(said("door")))
    api.run("ct2-convert", model=TINY, output="converted", workers=0)
    (model,) = (file.parent for file in Path("converted").rglob("model.bin"))
    transcribe(model=str(model), **QUICK)
    assert words(rows_of()["a.wav"]["text"]) == words(SPOKEN["door"])
    (model / "tokenizer.json").unlink()
    outcome = transcribe(output="other.parquet", model=str(model)).outcome
    assert outcome.exit_code and "has no tokenizer.json" in outcome.why
    shutil.rmtree(model)


def test_options_that_cannot_work_are_refused():
    write("audio/a.wav", encoded(silence(1)))
    with pytest.raises(InputError, match=r"must end in \.txt, \.srt"):
        transcribe(output="out/{id}.doc")
    outcome = transcribe(language="english").outcome
    assert outcome.exit_code and 'no --language "english"' in outcome.why


def test_a_celery_worker_is_killed_and_run_finishes_the_job(sqlite_cluster):
    mill = sqlite_cluster
    names = {f"{n:02}.wav": ("door", "water", "morning")[n % 3] for n in range(9)}
    for n, (key, name) in enumerate(names.items()):
        write(f"audio/{key}", encoded(np.concatenate([said(name), silence(n / 100)])))
    job = ["transcribe", "--input", "audio", "--output", "out.parquet", "--model", TINY]
    job += ["--language", "en", "--beam-size", 1, "--batch-size", 1]
    worker = mill.worker("gpu", **SHORT_LEASE)
    mill("enqueue", *job)
    wait_until(lambda: mill.job().status().done)
    worker.kill()
    done = mill.job().status().done
    assert done < 9 and not Path("out.parquet").exists()
    assert mill.json("run", *job, "--workers", 1, "--helpers", 1)["computed"] == 9 - done
    found = {key: words(row["text"]) for key, row in rows_of().items()}
    assert found == {key: words(SPOKEN[name]) for key, name in names.items()}


def test_a_table_of_transcripts_is_adopted():
    Path("audio").mkdir()
    for n in range(5):
        Path(f"audio/{n}.wav").write_bytes(encoded(np.append(said("water"), silence(n / 2))))
    assert transcribe(**QUICK).outcome.exit_code == 0
    before = rows_of()
    job = transcribe(adopt=True, ledger="new.sqlite", **QUICK)
    assert job.outcome.exit_code == 0, job.outcome.why
    assert rows_of() == before and job.results().notes["records adopted"] == 4
