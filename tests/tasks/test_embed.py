import functools
import json
import sys
from pathlib import Path

import huggingface_hub
import make_samples
import numpy as np
import pytest
import random_models
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from batchmill import api
from batchmill.tasks.encoders.embed import Embed
from batchmill.tasks.encoders.plain_bert import read_plain_bert

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def table(mill, texts):
    mill.input.write_text(
        "".join(json.dumps({"id": k, "text": t}) + "\n" for k, t in texts.items())
    )
    return {"input": [mill.input], "output": mill.output}


def vectors(mill, keys):
    return np.stack([np.load(mill.output / f"{key}.npy") for key in keys])


@pytest.mark.parametrize("precision", ["fp32", "tf32"], ids=["onnxruntime", "torch"])
def test_it_matches_sentence_transformers(mill, captions, precision):
    from sentence_transformers import SentenceTransformer

    texts = captions | {"long": "word " * 6000, "late": "a" + " " * 33_000 + "dog barks"}
    job = api.run(Embed(**table(mill, texts), precision=precision), workers=0)
    expected = SentenceTransformer(MINILM, device="cpu").encode(list(texts.values()))
    np.testing.assert_allclose(vectors(mill, texts), expected, atol=1e-4, strict=True)
    notes = {text: n for text, n in job.results().notes.items() if "tf32 is within" not in text}
    assert notes == {"texts cut at the model's 256 tokens": 1}


def test_an_ordinary_bert_runs_without_transformers_or_torch(mill, captions):
    table(mill, captions)
    program = (
        "import sys; from batchmill import api\n"
        "job = api.run('embed', input=['rows.jsonl'], output='out', workers=0)\n"
        "print(job.outcome.done, *{'torch', 'transformers'} & set(sys.modules))"
    )
    assert mill.spawn(sys.executable, "-c", program).finish().out.split() == [str(len(captions))]


@functools.cache
def both_tokenizers():
    folder = Path(huggingface_hub.snapshot_download(MINILM, allow_patterns=["*.json"]))
    return read_plain_bert(folder).tokenizer, transformers.AutoTokenizer.from_pretrained(folder)


PIECES = st.sampled_from(
    [" ", "  ", "\t", "\u0301", "Σ", "[SEP]", "[sep]", "東", "it's", "a" * 101]
)


@given(st.lists(st.lists(PIECES | st.text(max_size=4)).map("".join), min_size=1))
def test_tokens_that_are_kept_by_word_are_those_of_the_whole_text(texts):
    ours, theirs = both_tokenizers()
    assert list(map(list, ours.encode(texts))) == theirs(texts)["input_ids"]


@pytest.mark.parametrize(
    "mode", ["cls", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens"]
)
def test_it_follows_the_pooling_prompt_and_dense_layer_that_a_checkpoint_declares(
    mill, captions, mode
):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling

    modules = [
        SentenceTransformer(MINILM, device="cpu")[0],
        Pooling(384, mode, include_prompt=mode not in ("max", "cls")),
        Dense(384, 384, use_residual=True),
        Dense(384, 7),
    ]
    model = SentenceTransformer(
        modules=modules, prompts={"q": "query: "}, default_prompt_name="q", device="cpu"
    )
    model.save(str(mill.folder / "model"), create_model_card=False)
    api.run(Embed(**table(mill, captions), model=str(mill.folder / "model")), workers=0)
    np.testing.assert_allclose(
        vectors(mill, captions), model.encode(list(captions.values())), atol=1e-4
    )


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture
def saved(mill):
    """A tiny model as sentence-transformers saves it."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize

    model = SentenceTransformer(
        str(random_models.bert(mill.folder / "bert", tiny=True)), device="cpu"
    )
    model.append(Normalize())
    model.save(str(mill.folder / "model"), create_model_card=False)
    return mill.folder / "model"


def text_call(**call):
    return {"modality_config": {"text": {"method": "forward", **call}}}


TEMPLATE = "{% for message in messages %}a dog {{ message.content }} barks {% endfor %}"
SETTINGS = {
    "truncated": ("config_sentence_transformers.json", {"truncate_dim": 5}),
    "layer": ("sentence_bert_config.json", text_call(method_output_name=["hidden_states", 0])),
    "short": ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 6}}}),
    "bare": (
        "sentence_bert_config.json",
        {"processing_kwargs": {"text": {"add_special_tokens": False}}},
    ),
    "left": ("tokenizer_config.json", {"truncation_side": "left", "model_max_length": 6}),
    "saved left": (
        "tokenizer.json",
        {
            "truncation": {
                "direction": "Left",
                "max_length": 6,
                "strategy": "LongestFirst",
                "stride": 0,
            }
        },
    ),
    "cased": ("tokenizer_config.json", {"do_lower_case": False}),
    "relu": ("config.json", {"hidden_act": "relu"}),
    "causal": ("config.json", {"is_decoder": True}),
    "cls": ("1_Pooling/config.json", {"pooling_mode": "cls"}),
    "max": ("1_Pooling/config.json", {"pooling_mode": "max"}),
    "prompt": (
        "config_sentence_transformers.json",
        {"prompts": {"q": "a dog "}, "default_prompt_name": "q"},
    ),
    "chat": ("tokenizer_config.json", {"chat_template": TEMPLATE}),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_each_setting_gives_what_sentence_transformers_gives(mill, captions, saved, setting):
    from sentence_transformers import SentenceTransformer

    def expected():
        return SentenceTransformer(str(saved), device="cpu").encode(list(captions.values()))

    assert read_plain_bert(saved)
    if setting == "saved left":
        edit(saved / "sentence_bert_config.json", max_seq_length=6)
    before, (file, changes) = expected(), SETTINGS[setting]
    edit(saved / file, **changes)
    if setting == "chat":
        call = {"method": "forward", "method_output_name": "last_hidden_state", "format": "flat"}
        edit(saved / "sentence_bert_config.json", modality_config={"message": call, "text": call})
    job = api.run(Embed(**table(mill, captions), model=str(saved)), workers=0)
    assert job.outcome.exit_code == 0, job.outcome.why
    after = expected()
    assert not np.array_equal(after, before)
    np.testing.assert_allclose(vectors(mill, captions), after, atol=1e-5, strict=True)
    assert bool(job.results().notes) == (setting in ("short", "left", "saved left"))


@pytest.mark.parametrize(
    "file",
    ["config_sentence_transformers.json", "sentence_bert_config.json", "3_Dense/config.json"],
)
def test_a_setting_that_is_not_understood_is_refused(mill, saved, file):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense

    if "Dense" in file:
        model = SentenceTransformer(str(saved), device="cpu").append(Dense(32, 32))
        model.save(str(saved := mill.folder / "dense"), create_model_card=False)
    edit(saved / file, whiten=True)
    status = api.run(Embed(**table(mill, {"a": "t"}), model=str(saved)), workers=0).status()
    assert status.state == "halted" and "whiten" in status.why


@pytest.mark.parametrize("pooling", ["cls", "pooler"])
def test_the_flags_override_the_checkpoint(mill, captions, pooling):
    folder = random_models.bert(mill.folder / "bert", tiny=True)
    options = {"pooling": pooling, "normalize": True, "prefix": "a "}
    api.run(Embed(**table(mill, captions), model=str(folder), **options), workers=0)
    tokenize = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenize(
        [f"a {text}" for text in captions.values()], padding=True, return_tensors="pt"
    )
    output = transformers.AutoModel.from_pretrained(folder)(**inputs)
    raw = output.pooler_output if pooling == "pooler" else output.last_hidden_state[:, 0]
    expected = torch.nn.functional.normalize(raw).detach()
    np.testing.assert_allclose(vectors(mill, captions), expected, atol=1e-5)


@pytest.mark.parametrize("is_resaved", [False, True], ids=["transformers", "sentence-transformers"])
def test_it_matches_siglip_on_images_and_texts(mill, captions, is_resaved):
    name, folder = "google/siglip-base-patch16-224", mill.folder / "model"
    tower = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    model = transformers.SiglipModel(
        transformers.SiglipConfig(text_config=tower, vision_config=tower)
    ).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    for part in (model, tokenizer, processor):
        part.save_pretrained(folder)
    files = make_samples.images(mill.folder / "images")
    captions = captions | {"path": str(files[0])}  # It is to stay a text.
    if is_resaved:
        from sentence_transformers import SentenceTransformer

        fixed = {"text": {"padding": "max_length"}}
        resaved = SentenceTransformer(str(folder), device="cpu")
        resaved[0].processing_kwargs, folder = fixed, mill.folder / "resaved"
        resaved.save(str(folder), create_model_card=False)
    table(mill, captions)
    inputs = [mill.input, mill.folder / "images"]
    options = {"normalize": True} if is_resaved else {}
    api.run(Embed(input=inputs, output=mill.output, model=str(folder), **options), workers=0)
    with torch.no_grad():
        expected = model(
            input_ids=tokenizer(
                list(captions.values()), padding="max_length", return_tensors="pt"
            ).input_ids,
            **processor(images=[Image.open(file) for file in files], return_tensors="pt"),
        )
    np.testing.assert_allclose(vectors(mill, captions), expected.text_embeds, atol=1e-4)
    np.testing.assert_allclose(
        vectors(mill, [f"images/{file.name}" for file in files]), expected.image_embeds, atol=1e-4
    )


def test_a_models_own_code_runs_only_when_asked_for(mill):
    folder = mill.folder / "model"
    folder.mkdir()
    (folder / "model.safetensors").touch()
    (folder / "custom.py").write_text(f"open({str(mill.signs / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    (folder / "config.json").write_text(
        json.dumps({"model_type": "custom-kind", "auto_map": classes})
    )
    status = api.run(Embed(**table(mill, {"a": "t"}), model=str(folder)), workers=0).status()
    assert "--trust-remote-code" in status.why and not (mill.signs / "ran").exists()


def test_a_model_that_takes_no_images_or_no_texts_halts_the_job(mill):
    images = make_samples.images(mill.folder / "images")[0].parent
    status = api.run(Embed(input=[images], output=mill.folder / "a"), workers=0).status()
    assert status.state == "halted" and "holds images, and this model takes none" in status.why
    model = str(random_models.clip(mill.folder / "model", tiny=True))
    status = api.run(Embed(**table(mill, {"a": "t"}), model=model), workers=0).status()
    assert status.state == "halted" and "holds texts, and this model takes none" in status.why


def test_a_tables_name_does_not_become_a_folder_of_single_vectors(mill):
    mill.shout(2)
    line = mill.refuses("run", "embed", "--input", mill.input, "--output", "vectors.parquet")
    assert "--format parquet" in line and not (mill.folder / "vectors.parquet").exists()
