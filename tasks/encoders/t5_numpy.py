"""The T5 encoder on NumPy, whose matrix product is the fastest on a CPU.

Tokens are packed end to end, and texts of one length attend together, so nothing is padded.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from safetensors import safe_open

from ..grouping import groups_of
from .base import Deferred
from .batching import Started, Tokens, in_order, unpacked
from .lanes import Lanes

_TOKEN_BUDGET = 1024
_QUERIES_AT_ONCE = 128  # All the scores of a long text would take a gigabyte.
_VALUES_IN_CACHE = 65_536
_POSITIONS = "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
_EMBEDDINGS = ("shared.weight", "encoder.embed_tokens.weight")


def _relu(values: np.ndarray) -> np.ndarray:
    return np.maximum(values, 0)


def _gelu(values: np.ndarray) -> np.ndarray:
    """The usual form with tanh, in fewer passes over the values."""
    scale = -2 * math.sqrt(2 / math.pi)
    return values / (np.exp((values * values * (0.044715 * scale) + scale) * values) + 1)


_ACTIVATIONS = {"relu": _relu, "gelu_new": _gelu}


def open_encoder(folder: Path, config: Mapping[str, Any]) -> "NumpyEncoder | None":
    """None for a model that this does not cover."""
    projection = config.get("feed_forward_proj", "relu")
    activation = config.get("dense_act_fn", {"gated-gelu": "gelu_new"}.get(projection, projection))
    if config["model_type"] not in ("t5", "mt5") or activation not in _ACTIVATIONS:
        return None
    checkpoint = _Checkpoint(folder)
    return NumpyEncoder(config, checkpoint, activation) if checkpoint.is_readable() else None


class _Checkpoint:
    """Read, not mapped, so that a resident model outlives a change to its files."""

    def __init__(self, folder: Path) -> None:
        files = [
            safe_open(path, "np", backend="pread") for path in folder.glob("model*.safetensors")
        ]
        self.files = {name: file for file in files for name in file.offset_keys()}

    def is_readable(self) -> bool:
        """NumPy has no bfloat16."""
        dtypes = {file.get_slice(name).get_dtype() for name, file in self.files.items()}
        return _POSITIONS in self.files and dtypes <= {"F32", "F16"}

    def read(self, *names: str) -> np.ndarray:
        """Several matrices are stacked, so that one product does for all."""
        tensors = [self.files[name].get_tensor(name) for name in names]
        return np.concatenate(tensors, dtype=np.float32)


class _Block(NamedTuple):
    attention_norm: np.ndarray
    query_key_value: np.ndarray
    attention_out: np.ndarray
    feed_norm: np.ndarray
    feed_in: np.ndarray
    """In a gated model, the activated half and then the linear one."""
    feed_out: np.ndarray


def _read_block(checkpoint: _Checkpoint, number: int) -> _Block:
    def read(layer: int, *names: str) -> np.ndarray:
        return checkpoint.read(*(f"{prefix}.{layer}.{name}.weight" for name in names))

    prefix = f"encoder.block.{number}.layer"
    is_gated = f"{prefix}.1.DenseReluDense.wi_0.weight" in checkpoint.files
    return _Block(
        read(0, "layer_norm"),
        read(0, *(f"SelfAttention.{name}" for name in "qkv")),
        read(0, "SelfAttention.o"),
        read(1, "layer_norm"),
        read(1, *(f"DenseReluDense.{name}" for name in (["wi_0", "wi_1"] if is_gated else ["wi"]))),
        read(1, "DenseReluDense.wo"),
    )


class _Run(NamedTuple):
    """Neighbouring texts of one length."""

    rows: slice
    bias: np.ndarray
    """By head, query and key."""


class NumpyEncoder:
    def __init__(self, config: Mapping[str, Any], checkpoint: _Checkpoint, activation: str) -> None:
        self._embeddings = checkpoint.read(next(n for n in _EMBEDDINGS if n in checkpoint.files))
        self._positions = checkpoint.read(_POSITIONS)
        self._blocks = [_read_block(checkpoint, number) for number in range(config["num_layers"])]
        self._final_norm = checkpoint.read("encoder.final_layer_norm.weight")
        self._activate = _ACTIVATIONS[activation]
        self._epsilon = float(config.get("layer_norm_epsilon", 1e-6))
        self._max_distance = config.get("relative_attention_max_distance", 128)
        self._lanes = Lanes()
        self.width: int = self._embeddings.shape[1]

    def start(self, texts: Sequence[Tokens], precision: str) -> Started:
        """Queued behind the running batch, so that no lane waits for that one's last group."""
        groups = groups_of(texts, _TOKEN_BUDGET, self._lanes.count)
        members = ([texts[index] for index in group] for group in groups)
        return functools.partial(in_order, groups, self._lanes.map(self._encode_group, members))

    # GELU overflows by design, and a state that is not finite fails its record later.
    @np.errstate(all="ignore")
    def _encode_group(self, texts: list[Tokens]) -> list[Deferred]:
        hidden, runs = self._embeddings[np.concatenate(texts)], list(self._runs(texts))
        for block in self._blocks:
            projected = self._norm(hidden, block.attention_norm) @ block.query_key_value.T
            hidden += _attend(projected, runs) @ block.attention_out.T
            hidden += self._feed_forward(self._norm(hidden, block.feed_norm), block)
        states = self._norm(hidden, self._final_norm)
        return unpacked(lambda: states, texts)

    def _runs(self, texts: list[Tokens]) -> Iterator[_Run]:
        first = 0
        for length, alike in itertools.groupby(map(len, texts)):
            buckets = _buckets(
                np.arange(1 - length, length), len(self._positions), self._max_distance
            )
            # The bias depends on the offset alone, so each query's row is a view of one line.
            by_offset = np.ascontiguousarray(self._positions[buckets].T)
            rows = slice(first, first + sum(alike))
            yield _Run(rows, sliding_window_view(by_offset, length, axis=1)[:, ::-1])
            first = rows.stop

    def _feed_forward(self, normed: np.ndarray, block: _Block) -> np.ndarray:
        inner, width = normed @ block.feed_in.T, block.feed_out.shape[1]
        for rows in _slices(len(inner), max(1, _VALUES_IN_CACHE // width)):
            values, gates = inner[rows, :width], inner[rows, width:]
            values[:] = self._activate(values) * gates if gates.size else self._activate(values)
        return inner[:, :width] @ block.feed_out.T

    def _norm(self, hidden: np.ndarray, weight: np.ndarray) -> np.ndarray:
        variance = np.vecdot(hidden, hidden)[:, None] / self.width
        normed = hidden / np.sqrt(variance + self._epsilon)
        normed *= weight
        return normed


def _attend(projected: np.ndarray, runs: list[_Run]) -> np.ndarray:
    """From each token's query, key and value, side by side. The result replaces the query."""
    for rows, bias in runs:
        heads, length, _ = bias.shape
        split = projected[rows].reshape(-1, length, 3, heads, projected.shape[1] // 3 // heads)
        queries, keys, values = split.transpose(2, 0, 3, 1, 4)
        for some in _slices(length, _QUERIES_AT_ONCE):
            scores = queries[:, :, some] @ keys.mT + bias[:, some]
            scores = np.exp(scores - scores.max(-1, keepdims=True))
            queries[:, :, some] = (scores / scores.sum(-1, keepdims=True)) @ values
    return projected[:, : projected.shape[1] // 3]


def _slices(length: int, step: int) -> Iterator[slice]:
    return (slice(first, first + step) for first in range(0, length, step))


def _buckets(offsets: np.ndarray, buckets: int, max_distance: int) -> np.ndarray:
    """T5's bucket for each offset from a query to a key: exact when near, by logarithm when far."""
    half, distance = buckets // 2, np.abs(offsets)
    exact = half // 2
    # In float32 and in this order, so that the borders fall where torch puts them.
    ratio = np.maximum(distance, 1).astype(np.float32) / np.float32(exact)
    logarithm = np.log(ratio.astype(np.float64)).astype(np.float32)
    scaled = logarithm / np.float32(math.log(max_distance / exact)) * np.float32(half - exact)
    far = np.minimum(exact + scaled.astype(np.int64), half - 1)
    return (offsets > 0) * half + np.where(distance < exact, distance, far)
