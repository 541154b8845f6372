"""The T5 encoder on onnxruntime, whose matrix product beats torch's and rounds less than NumPy's.

Tokens are packed end to end, so that only attention, a small part of the work, sees any padding.
"""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..models import Deferred
from ..models.grouping import groups_of
from .batching import Started, Tokens, in_order, padded, unpacked
from .onnx_graphs import MICROSOFT, TOKEN_BUDGET, Graph, Session, Weights, read_weights
from .t5_positions import buckets

_ACTIVATIONS = {"relu": ("Relu", ""), "gelu_new": ("FastGelu", MICROSOFT)}
_POSITIONS = "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
_EMBEDDINGS = ("shared.weight", "encoder.embed_tokens.weight")
_INPUTS = {
    "embedded": ("float32", 2),
    "to_padded": ("int64", 2),
    "to_packed": ("int64", 2),
    "bias": ("float32", 4),
}


def open_encoder(folder: Path, config: Mapping[str, Any]) -> "OnnxEncoder | None":
    """None for a model that this graph does not cover, or that lacks a weight."""
    default = "gated-gelu" if config["model_type"] == "mt5" else "relu"
    projection = config.get("feed_forward_proj", default)
    activation = config.get("dense_act_fn", {"gated-gelu": "gelu_new"}.get(projection, projection))
    if config["model_type"] not in ("t5", "mt5") or activation not in _ACTIVATIONS:
        return None
    weights = read_weights(folder, lambda name: name.startswith("encoder.") or name in _EMBEDDINGS)
    if _POSITIONS not in weights or not weights.keys() & {*_EMBEDDINGS}:
        return None
    try:
        graph = _T5Graph(config, weights, activation, is_gated=projection.startswith("gated"))
    except KeyError:
        return None
    return OnnxEncoder(config, weights, graph)


class OnnxEncoder:
    def __init__(self, config: Mapping[str, Any], weights: Weights, graph: Graph) -> None:
        self._embeddings = next(weights[name] for name in _EMBEDDINGS if name in weights).copy()
        self._positions = weights[_POSITIONS].copy()
        self._max_distance = config.get("relative_attention_max_distance", 128)
        self.width: int = self._embeddings.shape[1]
        self._session = Session(graph)

    def start(self, texts: Sequence[Tokens], precision: str) -> Started:
        """Queued behind the running batch, so that no lane waits for that one's last group."""
        groups = groups_of(texts, TOKEN_BUDGET, self._session.lanes)
        members = ([texts[index] for index in group] for group in groups)
        started = self._session.threads.map(self._encode_group, members)
        return functools.partial(in_order, groups, started)

    def _encode_group(self, texts: list[Tokens]) -> list[Deferred]:
        ids, mask = padded(texts, 0)
        found = buckets(ids.shape[1], len(self._positions), self._max_distance)
        bias = self._positions[found].transpose(2, 0, 1)
        states = self._session.run(
            embedded=self._embeddings[ids[mask]],
            to_padded=(mask.cumsum() - 1).reshape(mask.shape),
            to_packed=np.argwhere(mask),
            bias=bias + np.where(mask, 0, -1e30).astype(np.float32)[:, None, None, :],
        )
        return unpacked(lambda: states, texts)


class _T5Graph(Graph):
    def __init__(
        self, config: Mapping[str, Any], weights: Weights, activation: str, *, is_gated: bool
    ) -> None:
        super().__init__(_INPUTS)
        self._config, self._weights, self._activation = config, weights, activation
        self._is_gated = config.get("is_gated_act", is_gated)
        hidden = "embedded"
        for block in range(config["num_layers"]):
            hidden = self._attend(hidden, f"encoder.block.{block}.layer.0")
            hidden = self._feed_forward(hidden, f"encoder.block.{block}.layer.1")
        self._norm(hidden, "encoder.final_layer_norm")

    def _attend(self, hidden: str, layer: str) -> str:
        normed = self._norm(hidden, f"{layer}.layer_norm")
        projections = [self._linear(normed, f"{layer}.SelfAttention.{name}") for name in "qkv"]
        spread = [self.add("Gather", projection, "to_padded") for projection in projections]
        attended = self.add(
            "MultiHeadAttention", *spread, "", "", "bias",
            domain=MICROSOFT, num_heads=self._config["num_heads"], scale=1.0,
        )  # fmt: skip
        packed = self.add("GatherND", attended, "to_packed")
        return self._linear(packed, f"{layer}.SelfAttention.o", plus=hidden)

    def _feed_forward(self, hidden: str, layer: str) -> str:
        normed, dense = self._norm(hidden, f"{layer}.layer_norm"), f"{layer}.DenseReluDense"
        operator, domain = _ACTIVATIONS[self._activation]
        inner = self._linear(normed, f"{dense}.wi_0" if self._is_gated else f"{dense}.wi")
        inner = self.add(operator, inner, domain=domain)
        if self._is_gated:
            inner = self.add("Mul", inner, self._linear(normed, f"{dense}.wi_1"))
        return self._linear(inner, f"{dense}.wo", plus=hidden)

    def _linear(self, value: str, name: str, plus: str | None = None) -> str:
        weight = self._weights[f"{name}.weight"]
        return self.add("Gemm", value, weight, *filter(None, [plus]), transB=1)

    def _norm(self, value: str, name: str) -> str:
        epsilon = float(self._config.get("layer_norm_epsilon", 1e-6))
        weight = self._weights[f"{name}.weight"]
        return self.add("SimplifiedLayerNormalization", value, weight, epsilon=epsilon)
