"""One real operation in a runtime, for `doctor`: python -m batchmill.cli.probes RUNTIME DEVICE."""

import importlib.metadata
import sys
import tempfile
from typing import Any

import numpy as np

_MATRIX = np.arange(16, dtype=np.float32).reshape(4, 4)


def _check(product: Any) -> None:
    np.testing.assert_allclose(product, _MATRIX @ _MATRIX)


def torch(device: str) -> str:
    import torch

    matrix = torch.from_numpy(_MATRIX).to(device)
    _check((matrix @ matrix).cpu().numpy())
    return f"{torch.__version__} multiplies matrices"


def onnxruntime(_: str) -> str:
    import onnx.parser
    import onnxruntime

    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 17]> '
        "square (float[4,4] x) => (float[4,4] y) { y = MatMul(x, x) }"
    )
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    _check(session.run(None, {"x": _MATRIX})[0])
    return f"{onnxruntime.__version__} multiplies matrices"


def paddle(_: str) -> str:
    import paddle

    matrix = paddle.to_tensor(_MATRIX)
    _check(paddle.matmul(matrix, matrix).numpy())
    return f"{importlib.metadata.version('paddlepaddle')} multiplies matrices"


def ctranslate2(device: str) -> str:
    import ctranslate2
    from ctranslate2.specs import model_spec, transformer_spec

    from ..tasks.ct2.translator import load_cublas

    spec: Any = transformer_spec.TransformerSpec.from_config(1, 1)

    def fill(layer: Any, path: str, value: Any) -> None:
        name = path.rpartition("/")[2]
        if value is None:
            rows = 4 * (3 if path.endswith("self_attention/linear_0/weight") else 1)
            rows *= 2 if path.endswith("/attention/linear_1/weight") else 1
            setattr(layer, name, np.ones((rows, 4) if name == "weight" else 4, np.float32))

    model_spec.visit_spec(spec, fill)
    for register in (spec.register_source_vocabulary, spec.register_target_vocabulary):
        register(["<unk>", "<s>", "</s>", "a"])
    spec.validate()
    if device == "cuda":
        load_cublas()
    with tempfile.TemporaryDirectory() as folder:
        spec.save(folder)
        ctranslate2.Translator(folder, device=device).translate_batch(
            [["a"]], max_decoding_length=2
        )
    return f"{ctranslate2.__version__} translates with a tiny model"


if __name__ == "__main__":
    probes = {probe.__name__: probe for probe in (torch, onnxruntime, paddle, ctranslate2)}
    print(probes[sys.argv[1]](sys.argv[2]))
