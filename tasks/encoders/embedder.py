"""What makes vectors of texts and images, whichever library loads it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..models import Deferred
from ..models.checkpoints import watching_weights
from ..models.grouping import groups_of
from ..models.loading import require_usable_adapter
from ..models.pixels import Inputs
from ..models.torch_device import TorchDevice
from .batching import in_order
from .embed_inputs import Choices, Text, load_inputs

_TOKENS_PER_IMAGE = 256


class Embedder(ABC):
    def __init__(self, folder: Path, device: str, choices: Choices) -> None:
        self.checked: set[Any] = set()
        self._device, self._choices = TorchDevice(device), choices
        self._inputs = load_inputs(folder, choices.trusted)
        require_usable_adapter(folder)
        with watching_weights() as self._missing:
            self._model = self._load(folder).eval().to(self._device.name)
        config = getattr(self._model, "config", None)
        width = getattr(getattr(config, "text_config", config), "hidden_size", 1024)
        self._budget = self._device.token_budget(width)

    @abstractmethod
    def _load(self, folder: Path) -> Any: ...

    @abstractmethod
    def _of_texts(self, texts: list[Text], prefix: str | None) -> torch.Tensor: ...

    @abstractmethod
    def _of_images(self, images: Sequence[Inputs]) -> torch.Tensor: ...

    def own_tokens(self, texts: list[str], prefix: str | None) -> list[Text] | None:
        """None if those from `EmbedInputs` are right."""
        return None

    def encode_texts(
        self, texts: Sequence[Text], precision: str, prefix: str | None = None
    ) -> list[Deferred]:
        groups = groups_of([text.tokens for text in texts], self._budget)
        with self._device.computing(precision):
            vectors = (self._of_texts([texts[i] for i in group], prefix) for group in groups)
            return in_order(groups, map(self._fetch, vectors))

    def encode_images(self, images: Sequence[Inputs], precision: str) -> list[Deferred]:
        size, results = max(1, self._budget // _TOKENS_PER_IMAGE), []
        with self._device.computing(precision):
            for first in range(0, len(images), size):
                results += self._fetch(self._of_images(images[first : first + size]))
        return results

    def _fetch(self, vectors: torch.Tensor) -> list[Deferred]:
        self._missing.refuse_if_in(vectors)
        if self._choices.normalize:
            vectors = torch.nn.functional.normalize(vectors.float(), dim=-1)
        fetched = self._device.fetch(vectors)
        return [lambda row=row: fetched()[row] for row in range(len(vectors))]
