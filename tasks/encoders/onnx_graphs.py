"""Graphs for onnxruntime that are built from a checkpoint's weights, with no export step."""

import json
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

from .. import thread_count
from ..models.loading import has_adapter
from ..models.pins import read_settings

MICROSOFT = "com.microsoft"
TOKEN_BUDGET = 1024
"""Of a group of texts. Its states then stay in a core's cache."""

_MOST_LANES = 4
_DTYPES = {"F32": "<f4", "F16": "<f2"}

Weights = dict[str, np.ndarray]


def read_weights(folder: Path, is_wanted: Callable[[str], bool]) -> Weights:
    """Empty for a model in bf16, or one that is not all in its usual safetensors files."""
    if has_adapter(folder) or "transformers_weights" in read_settings(folder / "config.json"):
        return {}
    index = read_settings(folder / "model.safetensors.index.json").get("weight_map", {})
    single, weights = folder / "model.safetensors", {}
    for file in [single] if single.exists() else {folder / name for name in index.values()}:
        content = np.memmap(file, np.uint8, "r")  # The safetensors library would copy it.
        start = 8 + int.from_bytes(content[:8].tobytes(), "little")
        for name, entry in json.loads(content[8:start].tobytes()).items():
            if name == "__metadata__" or not is_wanted(name):
                continue
            if entry["dtype"] not in _DTYPES:
                return {}
            raw = content[start:][slice(*entry["data_offsets"])].view(_DTYPES[entry["dtype"]])
            weights[name] = np.asarray(raw.reshape(entry["shape"]), np.float32)
    return weights


class Graph:
    """Its output is that of the last node. `inputs` gives each one's dtype and rank."""

    def __init__(self, inputs: Mapping[str, tuple[str, int]]) -> None:
        self._inputs = inputs
        self._nodes: list[Any] = []
        self.constants: Weights = {}

    def add(self, operator: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        output = f"value_{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def _constant(self, array: np.ndarray) -> str:
        self.constants[name := f"weight_{len(self.constants)}"] = np.ascontiguousarray(array)
        return name

    def serialized(self) -> bytes:
        value, real = helper.make_tensor_value_info, TensorProto.FLOAT
        inputs = [
            value(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), [None] * rank)
            for name, (dtype, rank) in self._inputs.items()
        ]
        # The weights are named here and handed over as arrays: a protobuf holds only 2 GB.
        initializers = [
            TensorProto(
                name=name,
                data_type=real,
                dims=array.shape,
                data_location=TensorProto.EXTERNAL,
                external_data=[{"key": "location", "value": "memory"}],
            )
            for name, array in self.constants.items()
        ]
        outputs = [value(self._nodes[-1].output[0], real, None)]
        graph = helper.make_graph(self._nodes, "encoder", inputs, outputs, initializers)
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid(MICROSOFT, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()


class Session:
    """Groups side by side beat all cores on one group, where each operator ends in a wait."""

    def __init__(self, graph: Graph) -> None:
        self.lanes = min(thread_count(), _MOST_LANES)
        self.threads = ThreadPoolExecutor(self.lanes, "encoder")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count() - self.lanes + 1
        options.enable_mem_pattern = False  # No two batches have one shape.
        options.log_severity_level = 3
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.force_spinning_stop", "1")
        values = list(map(onnxruntime.OrtValue.ortvalue_from_numpy, graph.constants.values()))
        options.add_external_initializers(list(graph.constants), values)
        self._session = onnxruntime.InferenceSession(
            graph.serialized(), options, ["CPUExecutionProvider"]
        )

    def run(self, **inputs: np.ndarray) -> Any:
        return self._session.run(None, inputs)[0]
