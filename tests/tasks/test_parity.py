import json
import pickle
import shutil
import subprocess
import sys

import make_samples
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from batchmill import api
from batchmill.tasks.parity.cases import read_case
from batchmill.tasks.parity.check import OnnxParity
from batchmill.tasks.parity.runtimes import PaddleModel

CASE = "static_ds2online_inputs.pickle"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speech")
    subprocess.run([sys.executable, make_samples.__file__, folder, "parity"], check=True)
    return folder / "speech"


@pytest.fixture
def speech(mill, original):
    shutil.copytree(original, mill.folder, dirs_exist_ok=True)
    return mill.folder


def edit_export(folder, weight=None, change=None):
    model = onnx.load(folder / "model.old.onnx")
    for tensor in model.graph.initializer:
        if tensor.name == weight:
            tensor.CopyFrom(numpy_helper.from_array(change(numpy_helper.to_array(tensor)), weight))
    if weight is None:  # The slip that paddle2onnx makes: the states of the last layer alone.
        del next(node for node in model.graph.node if node.output == ["c"]).input[:-1]
    onnx.save(model, folder / "model.old.onnx")


def test_the_original_flags_and_pickle_pass_and_leave_a_report_and_a_profile(
    sqlite_cluster, speech
):
    sqlite_cluster.worker()
    flags = [
        "--input_file",
        CASE,
        "--model_dir",
        ".",
        "--model_prefix",
        "avg_1.jit",
        "--onnx_model",
        "./model.old.onnx",
    ]
    assert "the export agrees" in sqlite_cluster("enqueue", "onnx-parity", *flags, "--wait").out
    report = json.loads((speech / f"parity/{CASE}.json").read_text())
    assert [output["onnx_shape"] for output in report["outputs"]] == [
        [1, 7, 6],
        [1],
        [5, 1, 8],
        [5, 1, 8],
    ]
    assert "LSTM" in (speech / f"parity/{CASE}.profile.json").read_text()
    assert report["slowest_operators"] and all(report["milliseconds"].values())

    for weight, change, words in [
        (
            "out_w",
            lambda values: values * np.float32(1.01),
            "(letters in ONNX): 42 of 42 values differ",
        ),
        ("out_b", lambda values: values * np.float32("nan"), "(letters in ONNX): NaN from ONNX"),
        (None, None, "(c in ONNX): shape (1, 1, 8) in place of (5, 1, 8)"),
    ]:
        edit_export(speech, weight, change)
        assert words in sqlite_cluster("enqueue", "onnx-parity", "--wait", code=1).out
    again = sqlite_cluster.json("run", "onnx-parity", code=1)
    assert (again["computed"], again["failed"], again["differs"]) == (0, 0, 1)


def test_the_older_pdmodel_format_is_read(mill):
    program = """
import paddle
paddle.enable_static()
x = paddle.static.data("x", [None, 3])
y = paddle.static.nn.fc(x, 1, weight_attr=paddle.nn.initializer.Constant(1))
(executor := paddle.static.Executor()).run(paddle.static.default_startup_program())
paddle.static.save_inference_model("avg_1.jit", [x], [y], executor)
"""
    mill.spawn(sys.executable, "-c", program, FLAGS_enable_pir_api="0").finish()
    assert (mill.folder / "avg_1.jit.pdmodel").exists()
    export = """<ir_version: 9, opset_import: ["": 11]>
        g (float[N,3] x) => (float[N,1] y) { y = ReduceSum <axes = [1]> (x) }"""
    onnx.save(onnx.parser.parse_model(export), mill.folder / "model.old.onnx")
    np.savez(mill.folder / "case.npz", x=np.ones((2, 3)))
    assert "the export agrees" in mill("run", "onnx-parity", "--input-file", "case.npz").out


def test_a_folder_is_a_record_per_case_or_one_stream_of_chunks(mill, speech):
    case, chunks = read_case(speech / CASE), speech / "chunks"
    chunks.mkdir()
    for number in (1, 2, 10):
        np.savez(chunks / f"chunk_{number}.npz", **case)
    assert mill.json("run", "onnx-parity", "--input-file", chunks, "--workers", 1)["done"] == 3
    carry = ["--carry", "h=chunk_state_h_box", "--carry", "c=chunk_state_c_bos"]
    for number in (2, 10):  # So the states can only come from the chunk before.
        np.savez(
            chunks / f"chunk_{number}.npz", **{k: v for k, v in case.items() if "state" not in k}
        )
    assert "Drift" in mill("run", "onnx-parity", "--input-file", chunks, *carry, "--append").out
    drift = json.loads((speech / "parity/chunks.json").read_text())["drift"]
    assert [row["chunk"] for row in drift] == ["chunk_1.npz", "chunk_2.npz", "chunk_10.npz"]


def test_a_model_warms_up_once_for_cases_of_one_shape(mill, speech, monkeypatch):
    case, cases, lengths, run = read_case(speech / CASE), speech / "cases", [], PaddleModel.run
    cases.mkdir()
    for number, length in enumerate([7, 7, 7, 3]):
        np.savez(cases / f"{number}.npz", **case | {"audio_chunk": case["audio_chunk"][:, :length]})

    def counted(self, inputs):
        lengths.append(inputs["audio_chunk"].shape[1])
        return run(self, inputs)

    monkeypatch.setattr(PaddleModel, "run", counted)
    monkeypatch.chdir(speech)
    assert api.run(OnnxParity(input_file=cases), workers=0).status().done == 4
    assert sorted(lengths) == [3, 3, 7, 7, 7, 7]


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
def test_pickled_arrays_are_read_and_nothing_else_is(tmp_path, protocol):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    file, matrix = tmp_path / "case.pickle", np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    case = {
        "a": matrix,
        "f": matrix.T,
        "k": matrix.transpose(1, 0, 2),
        "n": np.int64(3),
        "l": [1, 2],
    }
    file.write_bytes(pickle.dumps(case, protocol))
    np.testing.assert_equal(
        read_case(file), {name: np.asarray(value) for name, value in case.items()}
    )
    for bad in [{"x": MakesAFile()}, {"x": np.array([MakesAFile()])}, {"x": "text"}, [matrix]]:
        file.write_bytes(pickle.dumps(bad, protocol))
        with pytest.raises(api.InputError, match="refused"):
            read_case(file)
    assert not (tmp_path / "ran").exists()


def test_a_missing_model_is_named_before_anything_starts(mill, speech):
    paths = {"input_file": speech / CASE, "model_dir": speech, "output": mill.output}
    with pytest.raises(api.InputError, match="--onnx-model"):
        api.run(OnnxParity(**paths, onnx_model=speech / CASE))
    with pytest.raises(api.InputError, match="--model-prefix"):
        api.run(OnnxParity(**paths, onnx_model=speech / "model.old.onnx", model_prefix="other"))
