"""What runs on a GPU, on models that need no network. Each test runs on the CPU too."""

import json
import shutil

import make_samples
import numpy as np
import pytest
import random_models
import rivals
import tiny_translators
import torch
import transformers
from harness import TOYS
from services import wait_until

from batchmill import api
from batchmill.storage.inputs.audio import wav_of
from batchmill.tasks.ct2.translate import Translate
from batchmill.tasks.encoders.embed import Embed
from batchmill.tasks.encoders.t5 import T5Encode
from batchmill.tasks.generate.generate import Generate
from batchmill.tasks.speech.transcribe import Transcribe

LOOK_UP = f"{TOYS.with_name('gpu_tasks.py')}:LookUp"

pytestmark = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
)


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t5")
    rivals.t5_plain(make_samples.CAPTIONS, folder / "plain", random_models.t5(folder, tiny=True))
    return folder


def worst_difference(ours, plain):
    assert {file.name for file in ours.iterdir()} == {file.name for file in plain.iterdir()}
    return max(
        np.abs(np.load(file)["arr_0"] - np.load(ours / file.name)["arr_0"]).max()
        for file in plain.iterdir()
    )


@pytest.mark.parametrize("runtime", ["auto", "transformers"])
@pytest.mark.parametrize(("precision", "bound"), [("fp32", 1e-4), ("tf32", 0.03), ("bf16", 0.3)])
def test_t5_matches_the_plain_loop(mill, t5, device, runtime, precision, bound):
    options = {"device": device, "runtime": runtime, "precision": precision, "model": str(t5)}
    api.run(T5Encode(save_dir=make_samples.CAPTIONS, output=mill.output, **options), workers=0)
    assert worst_difference(mill.output, t5 / "plain") < bound


def test_a_celery_worker_with_helpers_encodes(sqlite_cluster, t5, device):
    mill = sqlite_cluster
    shutil.copytree(make_samples.CAPTIONS, mill.folder / "data")
    mill.worker("gpu", "-E", BATCHMILL_HELPERS="2")
    task = ["t5-encode", "--save-dir", "data", "--model", t5, "--device", device]
    (worker,) = mill.json("enqueue", *task, "--wait")["workers"]
    assert device == "cpu" or all("cuda" in child["device"] for child in worker["children"])
    assert worst_difference(mill.folder / "data/t5", t5 / "plain") < 1e-4


def test_embed_matches_transformers_on_texts(mill, captions, device):
    folder = random_models.bert(mill.folder / "model", tiny=True)
    mill.input.write_text("\n".join(json.dumps({"id": k, "text": t}) for k, t in captions.items()))
    task = Embed(input=[mill.input], output=mill.output, model=str(folder), device=device)
    api.run(task, workers=0, helpers=1)
    model = transformers.AutoModel.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for key, text in captions.items():
        with torch.no_grad():
            states = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0]
        np.testing.assert_allclose(np.load(mill.output / f"{key}.npy"), states.mean(0), atol=1e-4)


def test_embed_matches_transformers_on_images(mill, device):
    from PIL import Image  # The other tests run without it.

    folder = random_models.clip(mill.folder / "model", tiny=True)
    files = make_samples.images(mill.folder / "images", 12)
    task = Embed(input=[files[0].parent], output=mill.output, model=str(folder), device=device)
    api.run(task, workers=0, helpers=2)
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    inputs = processor(images=[Image.open(file) for file in files], return_tensors="pt")
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(folder)(**inputs).pooler_output
    ours = [np.load(mill.output / f"{file.name}.npy") for file in files]
    np.testing.assert_allclose(ours, expected, atol=1e-4)


@pytest.mark.parametrize("family", ["marian", "t5"])
def test_translate_matches_generate_and_is_current_on_any_device(
    mill, captions, monkeypatch, family, device
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(mill.folder / "cache"))
    texts = list(captions.values())
    folder, model, tokenizer = tiny_translators.build(family, mill.folder, texts)
    (mill.folder / "in.txt").write_text("\n".join(texts))
    options = {"model": str(folder), "input": mill.folder / "in.txt", "device": device}
    options |= {"max_output_tokens": 6, "allow_cut": True, "beam_size": 1}
    exact = Translate(**options, output=mill.folder / "exact.txt", quantization="float32")
    usual = Translate(**options, output=mill.folder / "usual.txt")
    assert [api.run(t, workers=0).outcome.exit_code for t in (exact, usual)] == [0, 0]
    limits = {"forced_eos_token_id": None, "max_new_tokens": 6}
    outputs = (model.generate(**tokenizer(text, return_tensors="pt"), **limits) for text in texts)
    expected = [tokenizer.decode(ids[0], skip_special_tokens=True) for ids in outputs]
    assert exact.output.read_text().splitlines() == expected and len(set(expected)) > 1
    # Random weights leave many near ties, which a lower precision tips. For this T5 in int8, it
    # depends on the processor whether any are left; test_translate checks a trained one.
    pairs = list(zip(usual.output.read_text().splitlines(), expected, strict=True))
    if (family, device) != ("t5", "cpu"):
        assert sum(ours == theirs for ours, theirs in pairs) >= len(texts) / 4
    assert api.plan(usual.model_copy(update={"device": "auto"})).to_run == 0


def test_transcribe_gives_in_batches_what_the_cpu_gives_for_each_clip(mill, monkeypatch, device):
    monkeypatch.setenv("XDG_CACHE_HOME", str(mill.folder / "cache"))
    (folder := mill.folder / "clips").mkdir()
    for n in range(1, 5):
        times = np.arange(n * 16_000) / 16_000
        (folder / f"{n}.wav").write_bytes(wav_of(np.sin(2000 * n * times**2) * times / n, 16_000))
    options = {"input": [folder], "model": str(random_models.whisper(mill.folder / "model"))}

    def texts(name, batch_size, **more):
        task = Transcribe(**options, **more, beam_size=1, output=mill.folder / f"{name}.parquet")
        return api.run(task, workers=0, batch_size=batch_size).to_arrow()["text"].to_pylist()

    expected = texts("alone", 1, device="cpu", quantization="float32")
    assert texts("exact", 4, device=device, quantization="float32") == expected
    assert len(set(expected)) > 1 and any(texts("usual", 4, device=device))


def test_generate_gives_in_a_running_batch_what_transformers_gives_alone(mill, captions, device):
    folder = random_models.llama(mill.folder / "model")
    mill.input.write_text("\n".join(json.dumps({"text": text}) for text in captions.values()))
    options = {"prompt": "{{ text }}", "model": str(folder), "device": device, "max_tokens": 500}
    job = api.run(
        Generate(input=mill.input, output=mill.folder / "a.parquet", **options), workers=0
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer, expected = transformers.AutoTokenizer.from_pretrained(folder), []
    for text in captions.values():
        prompt = tokenizer(text, add_special_tokens=False, return_tensors="pt")
        own = model.generate(**prompt, max_new_tokens=500)[0, prompt["input_ids"].shape[1] : -1]
        expected.append(tokenizer.decode(own, skip_special_tokens=True))
    assert job.to_arrow()["answer"].to_pylist() == expected and len(set(expected)) > 1


def test_a_killed_run_is_continued(mill, t5, device):
    shutil.copytree(make_samples.CAPTIONS, mill.folder / "data")
    task = ["run", "t5-encode", "--save-dir", "data", "--model", t5, "--device", device]
    running, output = mill.start(*task, "--batch-size", 1), mill.folder / "data/t5"
    wait_until(lambda: any(output.glob("*.npz")), what="a first result")
    running.kill()
    mill(*task)
    assert worst_difference(output, t5 / "plain") < 1e-4


def test_an_assert_on_the_device_in_mid_job_fails_its_record_alone(mill, device):
    task = mill.shout({f"r{n}": "beyond" if n == 9 else "fine" for n in range(16)})[1:]
    mill("run", LOOK_UP, *task, "--device", device, "--workers", 1, "--batch-size", 4, code=1)
    (failure,) = mill.job().failures()
    assert ("device-side assert" if device == "cuda" else "out of range") in failure.error
    mill.assert_whole(but=["r9"])
    assert set(mill.events("load")) == {device}


def test_running_out_of_memory_in_mid_job_fails_nothing(mill, device):
    task = mill.shout({f"r{n}": "fine" if n < 50 else "large" for n in range(400)})[1:]
    mill("run", LOOK_UP, *task, "--device", device, "--workers", 1)
    mill.assert_whole()
    sizes = list(map(int, mill.events("batch")))
    assert max(sizes) > 10 >= sizes[-1] and mill.events("load") == [device]
