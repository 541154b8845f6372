"""An ordinary BERT with its pooling, on onnxruntime."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..models import Deferred
from ..models.grouping import groups_of
from .batching import Tokens, in_order, padded
from .embed_inputs import Choices, Text, load_inputs, takes_none
from .onnx_graphs import MICROSOFT, TOKEN_BUDGET, Graph, Session, Weights, read_weights
from .plain_bert import PlainBert

_INPUTS = {
    "ids": ("int64", 2),
    "positions": ("int64", 1),
    "lengths": ("int32", 1),
    "shares": ("float32", 3),
}
_PROJECTIONS = ("query", "key", "value")


def open_embedder(folder: Path, choices: Choices) -> "BertEmbedder | None":
    """None for a model that this graph does not cover, or that lacks a weight."""
    bert = load_inputs(folder, choices.trusted).plain_bert
    if not bert or choices.pooling not in (None, "mean", "cls"):
        return None
    try:
        graph = _BertGraph(bert, read_weights(folder, lambda name: not name.endswith("_ids")))
    except KeyError:
        return None
    normalize = bert.normalize if choices.normalize is None else choices.normalize
    if normalize:
        graph.add("LpNormalization", graph.pooled)
    return BertEmbedder(graph, choices.pooling or bert.pooling)


class BertEmbedder:
    def __init__(self, graph: Graph, pooling: str) -> None:
        self.checked: set[Any] = set()
        self._session, self._pooling = Session(graph), pooling

    def own_tokens(self, texts: list[str], prefix: str | None) -> None:
        return None

    def encode_texts(
        self, texts: Sequence[Text], precision: str, prefix: str | None = None
    ) -> list[Deferred]:
        """Queued behind the running batch, so that no lane waits for that one's last group."""
        tokens = [text.tokens for text in texts]
        groups = groups_of(tokens, TOKEN_BUDGET, self._session.lanes)
        return in_order(groups, (self._start([tokens[i] for i in group]) for group in groups))

    def encode_images(self, images: Sequence[Any], precision: str) -> list[Deferred]:
        raise takes_none("images")

    def _start(self, texts: list[Tokens]) -> list[Deferred]:
        vectors = functools.cache(self._session.threads.submit(self._encode_group, texts).result)
        return [lambda row=row: vectors()[row, 0] for row in range(len(texts))]

    def _encode_group(self, texts: list[Tokens]) -> np.ndarray:
        ids, mask = padded(texts, 0)
        lengths = mask.sum(1, dtype=np.int32)
        if self._pooling == "cls":
            mask[:, 1:] = False
        shares = mask / mask.sum(1, keepdims=True, dtype=np.float32)
        return self._session.run(
            ids=ids, positions=np.arange(ids.shape[1]), lengths=lengths, shares=shares[:, None]
        )


class _BertGraph(Graph):
    def __init__(self, bert: PlainBert, weights: Weights) -> None:
        super().__init__(_INPUTS)
        self._weights, self._heads = weights, bert.config["num_attention_heads"]
        self._epsilon = float(bert.config.get("layer_norm_eps", 1e-12))
        hidden = self._embed()
        for layer in range(bert.config["num_hidden_layers"]):
            hidden = self._attend(hidden, f"encoder.layer.{layer}.attention")
            hidden = self._feed_forward(hidden, f"encoder.layer.{layer}")
        self.pooled = self.add("MatMul", "shares", hidden)

    def _embed(self) -> str:
        words, positions, kinds = (
            self._weights[f"embeddings.{name}_embeddings.weight"]
            for name in ("word", "position", "token_type")
        )
        placed = self.add("Gather", positions + kinds[0], "positions")
        return self._norm(self.add("Gather", words, "ids"), placed, "embeddings")

    def _attend(self, hidden: str, layer: str) -> str:
        weights, biases = zip(*(self._pair(f"{layer}.self.{n}") for n in _PROJECTIONS), strict=True)
        attended = self.add(
            "Attention", hidden, np.concatenate(weights).T, np.concatenate(biases), "lengths",
            domain=MICROSOFT, num_heads=self._heads, mask_filter_value=-1e30,
        )  # fmt: skip
        return self._output(attended, hidden, f"{layer}.output")

    def _feed_forward(self, hidden: str, layer: str) -> str:
        weight, bias = self._pair(f"{layer}.intermediate.dense")
        inner = self.add("BiasGelu", self.add("MatMul", hidden, weight.T), bias, domain=MICROSOFT)
        return self._output(inner, hidden, f"{layer}.output")

    def _output(self, value: str, skipped: str, name: str) -> str:
        weight, bias = self._pair(f"{name}.dense")
        return self._norm(self.add("Add", self.add("MatMul", value, weight.T), bias), skipped, name)

    def _norm(self, value: str, plus: str, name: str) -> str:
        """The fused SkipLayerNormalization takes four times as long."""
        summed, learned = self.add("Add", value, plus), self._pair(f"{name}.LayerNorm")
        return self.add("LayerNormalization", summed, *learned, epsilon=self._epsilon)

    def _pair(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        return self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]
