"""Finding GPUs, and a GPU that cannot be used. A script stands in for nvidia-smi."""

import os
import weakref

import ctranslate2
import pytest
import tiny_translators
from services import wait_until

from batchmill import api
from batchmill.tasks import task
from batchmill.tasks.ct2 import translator
from batchmill.tasks.ct2.translate import Translate
from batchmill.tasks.models.devices import visible_gpus
from batchmill.worker.blame import GpuFault, ProcessBroken, charge
from batchmill.worker.outcomes import Raised

SLICED = """GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-a)
  MIG 3g.20gb     Device  0: (UUID: MIG-1)
  MIG 1g.5gb      Device  1: (UUID: MIG-2)
GPU 1: NVIDIA A100-SXM4-40GB (UUID: GPU-b)"""
ONE_LOST = """Unable to determine the device handle for gpu 0000:3B:00.0: Unknown Error
GPU 1: NVIDIA A100-SXM4-40GB (UUID: GPU-b)"""


@pytest.mark.parametrize(
    ("listing", "code", "gpus"),
    [
        (SLICED, 0, ["MIG-1", "MIG-2", "GPU-b"]),
        (ONE_LOST, 255, ["GPU-b"]),
        ("Failed to initialize NVML: Driver/library version mismatch", 18, ["0"]),
        ("Failed to initialize NVML: Unknown Error", 255, ["0"]),
        ("NVIDIA-SMI has failed because it could not communicate with the driver.", 9, ["0"]),
        ("No devices found.", 6, []),
    ],
    ids=["slices", "one lost", "broken driver", "lost", "no driver", "none"],
)
def test_gpus_and_their_slices_are_found(tmp_path, monkeypatch, listing, code, gpus):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listing}'\nexit {code}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert visible_gpus() == gpus


@pytest.mark.parametrize(
    "message",
    [
        "The NVIDIA driver on your system is too old (found version 11040).",
        "CUDA failed with error CUDA driver version is insufficient for CUDA runtime version",
        "CUDA error: CUDA-capable device(s) is/are busy or unavailable",
        "CUDA error: no kernel image is available for execution on the device",
        "CUDA error: uncorrectable ECC error encountered",
        "CUDA error: unknown error",
    ],
)
def test_a_gpu_that_cannot_be_used_is_never_a_records_fault(message):
    with pytest.raises(GpuFault):
        charge(RuntimeError(message), debug=False)


def test_a_record_is_still_blamed_for_an_assert_or_for_words_in_its_text():
    with pytest.raises(ProcessBroken):
        charge(RuntimeError("CUDA error: device-side assert triggered"), debug=False)
    assert isinstance(charge(ValueError("bad text: my GPU is lost"), debug=False), Raised)


@pytest.mark.parametrize(
    "message",
    [
        "CUDA failure 700: an illegal memory access was encountered ; GPU=0",
        "cudaErrorIllegalAddress: an illegal memory access was encountered",
        "INTERNAL: Failed to launch CUDA kernel: CUDA_ERROR_ILLEGAL_ADDRESS",
        "Triton Error [CUDA]: an illegal memory access was encountered",
    ],
    ids=["onnxruntime", "CuPy", "JAX", "Triton"],
)
def test_a_sticky_error_of_any_library_replaces_the_child(message):
    with pytest.raises(ProcessBroken):
        charge(RuntimeError(message), debug=False)


@pytest.mark.parametrize(
    "message",
    [
        "parallel_for failed: cudaErrorInvalidDevice: invalid device ordinal",
        'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp":995',
        "RESOURCE_EXHAUSTED: CUDA_ERROR_OUT_OF_MEMORY",
    ],
    ids=["CTranslate2", "MIG", "JAX"],
)
def test_a_function_learns_a_smaller_batch_and_other_models_make_room(mill, message):
    sizes, loaded = [], weakref.WeakSet()

    class Model:
        def __init__(self):
            loaded.add(self)

    @task(load=Model)
    def first(model, text):
        return {"n": len(text)}

    @task(load=Model, batch_size=32)
    def hungry(model, n):
        sizes.append(len(n))
        if len(n) > 8 or len(loaded) > 1:
            raise RuntimeError(message)
        return {"twice": [2 * each for each in n]}

    (mill.folder / "in.csv").write_text("text\n" + "abc\n" * 500)
    before = first(input=mill.folder / "in.csv", output=mill.folder / "1.parquet")
    job = api.run(hungry(input=before, output=mill.folder / "2.parquet"), workers=0)
    assert job.to_arrow()["twice"].to_pylist() == [6] * 500
    assert max(sizes[20:]) == 8


def test_a_job_outlasts_a_lost_gpu_with_no_record_charged(sqlite_cluster):
    mill = sqlite_cluster
    task = mill.shout({f"r{n}": "lost-gpu" if n == 5 else "fine" for n in range(20)})
    assert "The GPU cannot be used" in mill.refuses("run", *task, code=1)
    mill.worker()
    mill("enqueue", *task)
    wait_until(lambda: "busy or unavailable" in "".join(mill.job().status().faults))
    mill.sign("mended")
    assert mill.json("wait")["failed"] == 0
    mill.assert_whole()
    charged = "SELECT count(*) FROM records WHERE tries + kills > 0 OR max_batch IS NOT NULL"
    assert mill.ledger.read(lambda db: db.exec_driver_sql(charged).scalar()) == 0
    assert len(set(mill.events("load"))) >= 3  # CUDA keeps the error, so the child was replaced.


@pytest.mark.parametrize(
    ("family", "chosen", "expected"),
    [("marian", None, "float16"), ("marian", "int8", "int8"), ("t5", None, "bfloat16")],
)
def test_ctranslate2_on_a_gpu_gets_lanes_and_half_precision(
    tmp_path, monkeypatch, captions, family, chosen, expected
):
    model = tiny_translators.build(family, tmp_path, list(captions.values()))[0]
    opened = {}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(translator, "load_cublas", lambda: None)
    monkeypatch.setattr(ctranslate2, "Translator", lambda _, **options: opened.update(options))
    types = {"int8", "float16", "bfloat16"}
    monkeypatch.setattr(ctranslate2, "get_supported_compute_types", lambda device: types)
    Translate(model=str(model), input="in", output="out", quantization=chosen).load()
    assert (opened["device"], opened["compute_type"]) == ("cuda", expected)
    assert opened["inter_threads"] > 1
