import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import rivals
import torch
import transformers
from harness import REPOSITORY
from hypothesis import given
from hypothesis import strategies as st
from services import wait_until

from batchmill import api
from batchmill.scheduler.status.status import live_workers
from batchmill.tasks.encoders import t5_onnx, t5_torch
from batchmill.tasks.encoders.t5 import LoadedT5, T5Encode
from batchmill.tasks.models.pins import folder_of, pin_model
from batchmill.tasks.models.tokenizing import load_tokenizing

MODEL = "google/flan-t5-small"


@pytest.fixture(scope="module")
def model_folder():
    return folder_of(pin_model(MODEL, None, weights=True, download=True))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    output = tmp_path_factory.mktemp("plain")
    rivals.t5_plain(REPOSITORY / "examples/captions", output, MODEL)
    return output


@pytest.fixture
def data(mill):
    return Path(shutil.copytree(REPOSITORY / "examples/captions", mill.folder / "data"))


def states(folder):
    return {file.name: dict(np.load(file)) for file in folder.iterdir()}


def assert_matches(ours, plain, atol=1e-4):
    ours, plain = states(ours), states(plain)
    assert ours.keys() == plain.keys()
    for name, arrays in ours.items():
        assert list(arrays) == ["arr_0"]
        np.testing.assert_allclose(arrays["arr_0"], plain[name]["arr_0"], 0, atol, strict=True)


def write(data, rows):
    (data / "jsons/sample.json").write_text(json.dumps(rows))


def tiny_t5(folder, model_folder, kind="T5", **options):
    torch.manual_seed(0)
    sizes = {
        "d_model": 16,
        "d_kv": 4,
        "d_ff": 32,
        "num_layers": 2,
        "num_heads": 3,
        "vocab_size": 32128,
    }
    config = getattr(transformers, f"{kind}Config")(**sizes, **options)
    model = getattr(transformers, f"{kind}EncoderModel")(config).eval()
    model.save_pretrained(folder)
    for file in model_folder.glob("tokenizer*"):
        shutil.copy(file, folder)
    return model


def assert_encodes_like(model, encoder):
    random = np.random.default_rng(0)
    texts = [random.integers(0, 32000, n).tolist() for n in (1, 300, 2, 17, 17, 17, 140, 140)]
    for text, ours in zip(texts, encoder.start(texts, "fp32")(), strict=True):
        with torch.no_grad():
            expected = model(torch.tensor([text])).last_hidden_state[0].numpy()
        np.testing.assert_allclose(ours(), expected, atol=1e-4, strict=True)


def test_run_matches_the_plain_loop_and_resumes_by_content(mill, data, plain):
    task = ["t5-encode", "--save_dir", data, "--model", MODEL]
    assert mill.json("run", *task)["computed"] == 24
    assert_matches(data / "t5", plain)
    rows = json.loads((data / "jsons/sample.json").read_text())
    rows[0]["caption"] = "Something else."
    write(data, rows)
    (data / "t5/clip_05.npz").unlink()
    assert mill.json("run", *task, HF_HUB_OFFLINE="1")["computed"] == 2
    refusal = mill.refuses("run", *task[:-1], "google-t5/t5-small")
    assert "with another --model. Pass --overwrite" in refusal


def test_two_celery_workers_match_the_plain_loop_and_load_the_model_once_each(cluster, data, plain):
    workers = [cluster.worker("gpu", "-E"), cluster.worker("gpu", "-E")]
    cluster.ready(*workers)
    wait_until(lambda: [len(row.children) for row in cluster.ledger.read(live_workers)] == [1, 1])
    task = ["t5-encode", "--save-dir", data, "--model", MODEL, "--batch-size", 1, "--wait"]
    cluster("enqueue", *task)
    cluster("enqueue", *task, "--output", cluster.output)
    for output in (data / "t5", cluster.output):
        assert_matches(output, plain)
    assert [worker.text.count(f"Loaded {MODEL}") for worker in workers] == [1, 1]


def test_the_transformers_path_matches_the_plain_loop(mill, data, plain):
    api.run(T5Encode(save_dir=data, model=MODEL, runtime="transformers"), workers=0)
    assert_matches(data / "t5", plain)


def test_bf16_is_compared_with_fp32_first(mill, data, plain):
    options = {"save_dir": data, "model": MODEL, "precision": "bf16"}
    refused = api.run(T5Encode(**options, tolerance=1e-5), workers=0).status()
    assert (refused.state, refused.done) == ("halted", 0) and "--tolerance" in refused.why
    job = api.run(T5Encode(**options), workers=0)
    assert any("bf16 is within" in note for note in job.results().notes)
    assert_matches(data / "t5", plain, atol=0.05)


@pytest.mark.parametrize(
    ("kind", "projection", "is_covered"),
    [
        ("T5", "relu", True),
        ("MT5", "gated-gelu", True),
        ("T5", "gated-silu", False),
        ("UMT5", "gated-gelu", False),
    ],
)
def test_each_kind_of_t5_matches_at_any_length(
    tmp_path, model_folder, kind, projection, is_covered
):
    model = tiny_t5(tmp_path, model_folder, kind, feed_forward_proj=projection)
    encoder = T5Encode(save_dir=tmp_path, model=str(tmp_path), device="cpu").load().encoder
    assert isinstance(encoder, t5_onnx.OnnxEncoder) == is_covered
    assert_encodes_like(model, encoder)


@pytest.mark.parametrize("projection", ["relu", "gated-gelu", "gated-silu"])
def test_the_fused_forward_pass_matches_at_any_length(tmp_path, model_folder, projection):
    model = tiny_t5(tmp_path, model_folder, feed_forward_proj=projection)
    assert_encodes_like(model, t5_torch.FusedEncoder(model, "cpu", "fp32"))


def test_the_fused_forward_pass_keeps_the_bound_of_fp32_on_real_weights(mill, data, plain):
    class Fused(T5Encode):
        def load(self):
            folder = Path(self.model)
            return LoadedT5(folder, t5_torch.open_encoder(folder, "cpu", "fp32", may_fuse=True))

    api.run(Fused(save_dir=data, model=MODEL), workers=0)
    assert_matches(data / "t5", plain)


@pytest.mark.parametrize(("dtype", "is_covered"), [(torch.float16, True), (torch.bfloat16, False)])
def test_a_half_size_checkpoint_in_shards_is_computed_in_fp32(
    tmp_path, model_folder, dtype, is_covered
):
    model = tiny_t5(tmp_path, model_folder).to(dtype)
    (tmp_path / "model.safetensors").unlink()
    model.save_pretrained(tmp_path, max_shard_size=4000)
    encoder = T5Encode(save_dir=tmp_path, model=str(tmp_path), device="cpu").load().encoder
    assert isinstance(encoder, t5_onnx.OnnxEncoder) == is_covered
    assert_encodes_like(model.float(), encoder)


def test_a_resident_model_outlives_its_file(tmp_path, model_folder):
    model = tiny_t5(tmp_path, model_folder)
    encoder = T5Encode(save_dir=tmp_path, model=str(tmp_path), device="cpu").load().encoder
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(bytes(weights.stat().st_size))
    assert_encodes_like(model, encoder)


def test_the_quick_tokenizer_equals_transformers(model_folder):
    quick = load_tokenizing(model_folder)
    full = transformers.AutoTokenizer.from_pretrained(model_folder)
    pieces = st.sampled_from(
        [" ", "  ", "\n", "\t", "</s>", "<extra_id_3>", "<pad>", "▁", "dog", "é", "\xa0"]
    )

    @given(st.lists(pieces | st.text(max_size=8), max_size=12).map("".join))
    def check(text):
        assert quick.encode([text]) == [full(text)["input_ids"]]

    check()
    assert "full" not in vars(quick)


def test_repeats_are_computed_once(mill, data, monkeypatch):
    seen, start = [], t5_onnx.OnnxEncoder.start
    monkeypatch.setattr(
        t5_onnx.OnnxEncoder,
        "start",
        lambda self, texts, p: seen.extend(texts) or start(self, texts, p),
    )
    write(data, [{"segment_id": n, "caption": f"Caption {n % 3}."} for n in range(30)])
    api.run(T5Encode(save_dir=data, model=MODEL, device="cpu"), workers=0, batch_size=10)
    assert (len(seen), len(states(data / "t5"))) == (3, 30)


def test_bad_records_fail_alone_with_their_reasons(mill, data):
    rows = [
        (1, "fine"),
        ("null", None),
        ("blank", " "),
        ("../x", "t"),
        (1, "clash"),
        (None, "t"),
        ("long", "a " * 99),
    ]
    write(data, [{"segment_id": id_, "caption": text} for id_, text in rows] + ["not an object"])
    job = api.run(T5Encode(save_dir=data, model=MODEL, max_tokens=50), workers=0)
    assert list(states(data / "t5")) == ["1.npz"] and job.status().exit_code == 1
    errors = " ".join(failure.error for failure in job.failures())
    for words in [
        "null or empty",
        "inside the output",
        "taken by",
        "is missing",
        "--max-tokens",
        "JSON object",
    ]:
        assert words in errors


def test_bad_input_gives_one_line_and_starts_nothing(mill, data):
    task = ["t5-encode", "--save-dir", data]
    assert "--save-dir" in mill.refuses(
        "run", "t5-encode", "--save-dir", "absent", "--model", MODEL
    )
    assert "nobody/nothing" in mill.refuses(
        "run", *task, "--model", "nobody/nothing", HF_HUB_OFFLINE="1"
    )
    (data / "jsons/z.json").write_text('[{"segment_id": 1,\n"caption": }]')
    assert "z.json, line 2: malformed JSON" in mill.refuses("run", *task, "--model", MODEL)
    assert not (data / "t5").exists()


def test_a_cached_part_of_a_commit_that_the_hub_lacks_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository, lost = tmp_path / "models--google--flan-t5-small", "0" * 40
    (repository / "snapshots" / lost).mkdir(parents=True)
    (repository / "snapshots" / lost / "config.json").write_text("{}")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(lost)
    pin = pin_model(MODEL, None, weights=False, download=True)
    assert pin["commit"] != lost and (folder_of(pin) / "tokenizer.json").is_file()


def test_a_local_model_is_its_files(mill, data, model_folder):
    tiny_t5(mill.folder / "tiny", model_folder)
    task = T5Encode(save_dir=data, model=str(mill.folder / "tiny"))
    api.run(task, workers=0)
    (mill.folder / "tiny/README.md").write_text("Notes change nothing.")
    assert api.plan(task).to_run == 0
    tiny_t5(mill.folder / "tiny", model_folder, initializer_factor=2.0)
    assert api.plan(task).reasons == {"options or model changed": 24}


def test_adopt_takes_over_what_fits_and_recomputes_the_rest(mill, data, plain):
    shutil.copytree(plain, data / "t5")
    (data / "t5/clip_01.npz").write_bytes((plain / "clip_01.npz").read_bytes()[:500])
    shutil.copy(plain / "clip_04.npz", data / "t5/clip_02.npz")
    (data / "t5/clip_03.npz").unlink()
    job = api.run(T5Encode(save_dir=data, model=MODEL), workers=0, adopt=True)
    assert (job.status().done, job.status().computed) == (24, 3)
    assert {row.key for row in job.manifest() if not row.adopted} == {
        "clip_01",
        "clip_02",
        "clip_03",
    }
    assert (data / "t5/clip_00.npz").read_bytes() == (plain / "clip_00.npz").read_bytes()
    assert_matches(data / "t5", plain)
    assert not job.verify().damaged


def test_adopt_refuses_the_files_of_another_model(mill, data, plain):
    shutil.copytree(plain, data / "t5")
    task = T5Encode(save_dir=data, model="google-t5/t5-small")
    status = api.run(task, workers=0, adopt=True).status()
    assert (status.state, status.done) == ("halted", 0)
    assert_matches(data / "t5", plain, atol=0)
    assert api.run(task, workers=0, overwrite=True).status().computed == 24


def test_characters_that_the_tokenizer_lacks_are_counted_with_examples(mill, data):
    write(data, [{"segment_id": n, "caption": t} for n, t in enumerate(["A dog.", "To Łódź."])])
    command = ["run", "t5-encode", "--save-dir", data, "--model", MODEL, "--workers", 0]
    assert "never sees: 1 (such as 1)" in mill(*command, "--format", "parquet").out
