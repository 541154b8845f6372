"""A model is the files that a task loads, and one that does not load whole is refused."""

import json
import re
import shutil
from pathlib import Path

import make_samples
import numpy as np
import pytest
import random_models
import safetensors.torch
import tiny_translators
import transformers

from batchmill import api
from batchmill.tasks import Artifact, InputError, Record, Task
from batchmill.tasks.ct2.convert import Ct2Convert
from batchmill.tasks.ct2.translate import Translate
from batchmill.tasks.encoders.embed import Embed
from batchmill.tasks.encoders.t5 import T5Encode
from batchmill.tasks.models.pins import pin_model


def drop_weights(folder, part):
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    kept = {name: weight.clone() for name, weight in weights.items() if part not in name}
    assert len(kept) < len(weights)
    safetensors.torch.save_file(kept, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def assert_refused(mill, task, words="lacks"):
    status = api.run(task, workers=0).status()
    assert status.state == "halted" and words in status.why, status
    assert not status.done and not [path for path in mill.output.rglob("*") if path.is_file()]


@pytest.fixture
def texts(mill):
    mill.input.write_text('{"id": "a", "segment_id": "a", "text": "A dog.", "caption": "A dog."}')
    return {"input": [mill.input], "output": mill.output}


@pytest.mark.parametrize("part", ["block.1.", "wi_0", "final_layer_norm"])
def test_t5_refuses_a_checkpoint_that_lacks_weights(mill, texts, part):
    model = drop_weights(random_models.t5(mill.folder / "t5", tiny=True), part)
    assert_refused(mill, T5Encode(**texts, model=model), part)


def test_embed_refuses_missing_weights_unless_they_are_never_used(mill, texts):
    folder = random_models.bert(mill.folder / "bert", tiny=True)
    api.run(Embed(**texts | {"output": mill.folder / "whole"}, model=str(folder)), workers=0)
    model = drop_weights(folder, "pooler")
    assert_refused(mill, Embed(**texts, model=model, pooling="pooler"), "pooler.dense")
    api.run(Embed(**texts | {"output": mill.folder / "mean"}, model=model), workers=0)
    assert (mill.folder / "mean/a.npy").read_bytes() == (mill.folder / "whole/a.npy").read_bytes()
    assert_refused(mill, Embed(**texts, model=drop_weights(folder, "self.key.weight")))


def test_embed_refuses_an_image_model_that_lacks_its_last_layer(mill):
    images = make_samples.images(mill.folder / "images", 1)[0].parent
    model = drop_weights(random_models.clip(mill.folder / "clip", tiny=True), "post_layernorm")
    assert_refused(mill, Embed(input=[images], output=mill.output, model=model))


def test_embed_refuses_a_network_without_its_batch_statistics(mill):
    images, folder = (
        make_samples.images(mill.folder / "images", 1)[0].parent,
        mill.folder / "resnet",
    )
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    transformers.ResNetModel(config).save_pretrained(folder)
    transformers.CLIPImageProcessorPil().save_pretrained(folder)
    model = drop_weights(folder, "running_var")
    assert_refused(mill, Embed(input=[images], output=mill.output, model=model), "running_var")


def test_no_conversion_is_made_of_missing_weights(mill, captions, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(mill.folder / "cache"))
    folder = tiny_translators.build("marian", mill.folder, list(captions.values()))[0]
    model, source = drop_weights(Path(folder), "decoder.layers.0.fc1"), mill.folder / "in.txt"
    source.write_text("A dog.")
    assert_refused(mill, Translate(input=source, output=mill.output / "de.txt", model=model))
    assert_refused(mill, Ct2Convert(model=model, output=mill.output / "converted"))


class Classify(Task):
    model: str
    output: Path
    brings_its_head: bool = False
    by_parts: bool = False

    def records(self):
        return [Record("a")]

    def load(self):
        model = transformers.AutoModelForSequenceClassification.from_pretrained(self.model)
        for weight in model.classifier.parameters() if self.brings_its_head else ():
            weight.data.fill_(0)
        return model

    def process(self, model, batch):
        if self.by_parts:
            logits = model.classifier(model.bert(**model.dummy_inputs).pooler_output)
        else:
            logits = model(**model.dummy_inputs).logits
        yield Artifact(batch[0], "a", str(int(logits.argmax())))


def test_a_users_own_task_gets_no_random_head_but_may_bring_one(mill):
    options = {
        "model": str(random_models.bert(mill.folder / "bert", tiny=True)),
        "output": mill.output,
    }
    assert_refused(mill, Classify(**options), "classifier")
    assert_refused(mill, Classify(**options, by_parts=True), "classifier")
    api.run(Classify(**options, brings_its_head=True), workers=0)
    assert mill.outputs() == {"a": "0"}


def test_an_adapter_is_never_passed_over(mill, texts):
    folder = random_models.t5(mill.folder / "t5", tiny=True)
    (folder / "adapter_config.json").write_text("{}")
    for kind in (T5Encode, Embed):
        assert_refused(mill, kind(**texts, model=str(folder)), "holds an adapter")


class ReadModel(Task):
    model: str
    output: Path

    def records(self):
        return [Record("a", outputs=["a"])]

    def process(self, model, batch):
        yield Artifact(batch[0], "a", "made")


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return str(folder)


USUAL = {"config.json": {}, "model.safetensors": 0}


@pytest.mark.parametrize(
    ("files", "shaping"),
    [
        (USUAL, "adapter_model.safetensors"),
        (USUAL, "chat_template.jinja"),
        (USUAL, "additional_chat_templates/query.jinja"),
        (USUAL, "bpe.codes"),
        (USUAL, "2_Dense/pytorch_model.bin"),
        (USUAL, "onnx/model.onnx"),
        (USUAL, "labels.csv"),
        (USUAL | {"modules.json": [{"path": "head"}]}, "head/model.safetensors"),
        ({"config.json": {}, "2_Dense/model.safetensors": 0}, "pytorch_model.bin"),
        ({"model.safetensors.index.json": {"weight_map": {"w": "a.safetensors"}}}, "a.safetensors"),
        ({"labels.txt": 0}, "model.onnx"),
        ({"model.onnx": 0}, "labels.txt"),
    ],
)
def test_each_file_that_shapes_results_is_pinned(mill, files, shaping):
    task = ReadModel(model=fill(mill.folder / "model", files | {shaping: 1}), output=mill.output)
    assert api.run(task, workers=0).outcome.computed == 1
    fill(
        mill.folder / "model", dict.fromkeys(["README.md", "optimizer.pt", "checkpoint-5/a.bin"], 0)
    )
    assert api.plan(task).to_run == 0
    fill(mill.folder / "model", {shaping: 2})
    assert api.plan(task).reasons == {"options or model changed": 1}


def test_outputs_in_the_models_folder_are_no_part_of_it(mill):
    model = fill(mill.folder / "model", {"model.onnx": 0})
    task = ReadModel(model=model, output=Path(model, "out"))
    assert [api.run(task, workers=0).outcome.computed for _ in range(2)] == [1, 0]


def test_every_file_that_a_tokenizer_of_transformers_names_is_pinned(tmp_path):
    sources = Path(transformers.__file__).parent.glob("models/*/tokenization_*.py")
    names = {n for f in sources for n in re.findall(r'"\w+_file": "([\w.-]+)"', f.read_text())}
    assert len(names) > 20
    folder = fill(tmp_path, dict.fromkeys(names, 0))
    assert pin_model(folder, None, weights=False, download=False)["files"].keys() == names


def test_a_built_in_task_ignores_exports_and_misses_no_shard(mill, texts):
    folder = mill.folder / "bert"
    whole = transformers.AutoModel.from_pretrained(random_models.bert(folder, tiny=True))
    task = Embed(**texts, model=str(folder))
    api.run(task, workers=0)
    fill(folder, {"onnx/model.onnx": 0})
    assert api.plan(task).to_run == 0
    sharded = Path(
        shutil.copytree(folder, mill.folder / "sharded", ignore=lambda *_: ["model.safetensors"])
    )
    whole.save_pretrained(sharded, max_shard_size="1MB")
    task = Embed(**texts | {"output": mill.folder / "again"}, model=str(sharded))
    api.run(task, workers=0)
    np.testing.assert_array_equal(
        np.load(mill.folder / "again/a.npy"), np.load(mill.output / "a.npy")
    )
    min(sharded.glob("model-*")).unlink()
    with pytest.raises(InputError, match="not all of them"):
        api.plan(task)
