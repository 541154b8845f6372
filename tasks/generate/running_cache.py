"""The keys and values of a batch whose rows come and go.

Rows are padded on the left, as in transformers' own batches, so that every kind of mask holds. The
columns in use are a window that moves through a larger buffer, and a step copies nothing.
"""

from collections.abc import Sequence
from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicLayer

_SPARE_COLUMNS, _SPARE_ROWS = 64, 8
States = Sequence[tuple[torch.Tensor, torch.Tensor]]
"""For each layer, one row's keys and values, each of the shape (heads, tokens, width)."""


class _Layer(DynamicLayer):
    def __init__(self, batch: "RunningCache", like: tuple[torch.Tensor, torch.Tensor]) -> None:
        super().__init__()
        self._batch, self.is_initialized = batch, True
        self.buffers = [each.new_zeros(0, each.shape[0], 0, each.shape[2]) for each in like]

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> Any:
        rows, start, end = len(self._batch.lengths), self._batch.start, self._batch.end
        for buffer, new in zip(self.buffers, (key_states, value_states), strict=True):
            buffer[:rows, :, end : end + 1] = new
        return tuple(buffer[:rows, :, start : end + 1] for buffer in self.buffers)

    def get_seq_length(self) -> int:
        return self._batch.end - self._batch.start


class RunningCache:
    def __init__(self, like: States) -> None:
        self.lengths: list[int] = []
        self.end = self._rows = self._columns = 0
        self._layers = [_Layer(self, each) for each in like]
        self.for_model = Cache(layers=list(self._layers))

    @property
    def start(self) -> int:
        return self.end - max(self.lengths, default=0)

    def add(self, rows: Sequence[States]) -> None:
        lengths = [states[0][0].shape[1] for states in rows]
        self._make_room(len(self.lengths) + len(rows), max(lengths))
        for states, length in zip(rows, lengths, strict=True):
            for layer, new in zip(self._layers, states, strict=True):
                for buffer, tokens in zip(layer.buffers, new, strict=True):
                    buffer[len(self.lengths), :, self.end - length : self.end] = tokens
            self.lengths.append(length)

    def remove(self, row: int) -> None:
        """The last row takes its place."""
        length, last = self.lengths.pop(), len(self.lengths)
        if row < last:
            self.lengths[row], used = length, slice(self.end - length, self.end)
            for buffer in (buffer for layer in self._layers for buffer in layer.buffers):
                buffer[row, :, used] = buffer[last, :, used]

    def begin_step(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The attention mask, and the position of each row's next token."""
        self._make_room(len(self.lengths), 0)
        lengths, width = torch.tensor(self.lengths)[:, None], self.end - self.start
        return (torch.arange(width + 1) >= width - lengths).long(), lengths

    def end_step(self) -> None:
        self.lengths, self.end = [length + 1 for length in self.lengths], self.end + 1

    def _make_room(self, rows: int, longest_new: int) -> None:
        if rows <= self._rows and longest_new <= self.end < self._columns:
            return
        kept, width = len(self.lengths), self.end - self.start
        end = max(width, longest_new)
        self._rows, self._columns = rows + _SPARE_ROWS, end + _SPARE_COLUMNS
        for layer in self._layers:
            for index, old in enumerate(layer.buffers):
                new = old.new_zeros(self._rows, old.shape[1], self._columns, old.shape[3])
                new[:kept, :, end - width : end] = old[:kept, :, self.start : self.end]
                layer.buffers[index] = new
        self.end = end
