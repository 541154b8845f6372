"""The values that pass between a task's stages: how large they are, and keeping them intact."""

import copy
import sys
from collections.abc import MutableMapping
from typing import Any

import numpy as np

_SAMPLED_ITEMS = 8
_SAMPLED_DEPTH = 4
_IMMUTABLE = (int, float, bool, str, bytes)


def size_of(value: Any, depth: int = _SAMPLED_DEPTH) -> int:
    """Roughly the bytes that a value holds. Long lists are judged by their first item."""
    if type(size := getattr(value, "nbytes", None)) is int:
        return size
    if isinstance(value, bytes | bytearray | str):
        return len(value)
    if hasattr(value, "getbands"):  # Pillow keeps four bytes for a pixel.
        return 4 * value.width * value.height
    parts = getattr(value, "__dict__", value)
    parts = list(parts.values()) if isinstance(parts, dict) else parts
    if not (depth and isinstance(parts, list | tuple) and parts):
        return sys.getsizeof(value)
    sample = parts[: 1 if len(parts) > _SAMPLED_ITEMS else None]
    return len(parts) * sum(size_of(part, depth - 1) for part in sample) // len(sample)


def snapshot(value: Any) -> Any:
    """A copy of the arrays in a value. It is read later, and a task may reuse its buffers."""
    kind = type(value)
    if isinstance(value, np.ndarray):
        return value.copy("K") if value.flags.writeable else value
    if kind is list or kind is tuple:
        return kind([part if type(part) in _IMMUTABLE else snapshot(part) for part in value])
    if hasattr(kind, "_make"):  # A named tuple.
        return kind._make(map(snapshot, value))
    if isinstance(value, MutableMapping):
        copied = copy.copy(value)
        for key, part in value.items():
            copied[key] = snapshot(part)
        return copied
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        return value.detach().clone()
    return value
