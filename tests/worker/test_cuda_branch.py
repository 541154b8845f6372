"""The encoders' code for GPUs, on a stand-in device."""

import json

import make_samples
import numpy as np
import pytest
import random_models
import torch
from stand_in_gpu import StandInGpu

from batchmill import api
from batchmill.tasks.encoders.embed import Embed
from batchmill.tasks.encoders.t5 import T5Encode
from batchmill.tasks.models.torch_device import TorchDevice

pytestmark = pytest.mark.filterwarnings("ignore:.*CUDA is not available")


@pytest.fixture
def gpu():
    with StandInGpu().plugged_in() as gpu:
        yield gpu


@pytest.fixture
def task_of(mill, captions):
    def make(kind, device, **options):
        model, options = mill.folder / "model", options | {"device": device}
        options |= {"model": str(model), "output": mill.folder / device}
        if not model.exists():
            getattr(random_models, kind)(model, tiny=True)
        if kind == "t5":
            return T5Encode(save_dir=make_samples.CAPTIONS, **options)
        if kind == "clip":
            return Embed(
                input=[make_samples.images(mill.folder / "images", 6)[0].parent], **options
            )
        rows = (json.dumps({"id": key, "text": text}) for key, text in captions.items())
        mill.input.write_text("\n".join(rows))
        return Embed(input=[mill.input], **options)

    return make


def values_of(task):
    job = api.run(task, workers=0)
    assert job.outcome.exit_code == 0, (job.outcome.why, list(job.failures())[:1])
    arrays = map(np.load, sorted(task.output.glob("*.np[yz]")))
    return np.concatenate([(a if hasattr(a, "shape") else a["arr_0"]).ravel() for a in arrays])


@pytest.mark.parametrize(
    ("kind", "options", "bound"),
    [
        ("t5", {}, 1e-4),
        ("t5", {"precision": "bf16"}, 0.3),
        ("t5", {"runtime": "transformers", "precision": "tf32"}, 1e-4),
        ("bert", {}, 1e-4),
        ("clip", {}, 1e-4),
    ],
)
def test_no_tensor_is_misplaced_and_the_host_never_waits(task_of, kind, options, bound):
    expected, task = values_of(task_of(kind, "cpu")), task_of(kind, "cuda", **options)
    with StandInGpu().plugged_in() as gpu:
        np.testing.assert_allclose(values_of(task), expected, atol=bound)
    assert gpu.waits == []
    assert set(gpu.attention) == {"other"}


@pytest.mark.parametrize("kind", ["t5", "bert", "clip"])
def test_the_stand_in_catches_a_tensor_that_is_left_on_the_host(task_of, monkeypatch, kind):
    task = task_of(kind, "cuda")
    monkeypatch.setattr(TorchDevice, "send", lambda _, array: torch.from_numpy(array))
    with StandInGpu().plugged_in():
        job = api.run(task, workers=0, limit=1)
    assert "on the same device" in next(job.failures()).error


def test_torchs_cache_counts_as_free_memory(gpu):
    assert TorchDevice("cuda").token_budget(width=1) == (5 << 20) // 2 // (4 * 48)


@pytest.mark.parametrize("precision", ["fp32", "tf32"])
def test_the_tf32_settings_of_other_tasks_are_restored(gpu, request, precision):
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    request.addfinalizer(lambda: setattr(matmul, "allow_tf32", False))
    matmul.allow_tf32 = precision == "fp32"
    with TorchDevice("cuda").computing(precision):
        assert matmul.allow_tf32 == cudnn.allow_tf32 == (precision == "tf32")
    assert (matmul.allow_tf32, cudnn.allow_tf32) == (precision == "fp32", True)
