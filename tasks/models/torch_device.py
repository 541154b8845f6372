"""Feeding a torch model so that a GPU never waits for the host.

Copies in both directions use pinned memory and do not block. A result is handed on as a function
that waits for its copy, so the caller queues the next batch while another thread does the waiting.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from . import Deferred
from .devices import thread_count, torch_device

_CPU_TOKENS = 2048
_MAX_GPU_TOKENS = 65_536
# A generous count of the float32 vectors that a layer holds per token at its peak.
_VECTORS_PER_TOKEN = 48
# Not cuDNN's, which plans anew for each shape. Batches that are sorted by length have many.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class TorchDevice:
    def __init__(self, wanted: str) -> None:
        self.name = torch_device(wanted)
        self._copies: Any = torch.cuda.Stream() if self.name == "cuda" else None
        torch.set_num_threads(thread_count())

    def token_budget(self, width: int) -> int:
        """To be asked once the model is loaded: half of the memory that it leaves free."""
        if self.name == "cpu":
            return _CPU_TOKENS
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        free = torch.cuda.mem_get_info()[0] + cached
        return max(1, min(_MAX_GPU_TOKENS, free // 2 // (4 * width * _VECTORS_PER_TOKEN)))

    @contextlib.contextmanager
    def computing(self, precision: str) -> Iterator[None]:
        """The precision is that of the matrix products. Weights, sums and norms stay in fp32."""
        with contextlib.ExitStack() as settings:
            settings.enter_context(torch.inference_mode())
            settings.enter_context(torch.autocast(self.name, torch.bfloat16, precision == "bf16"))
            if self.name == "cuda":
                settings.enter_context(_with_tf32(precision == "tf32"))
                settings.enter_context(sdpa_kernel(_ATTENTION_KERNELS))
                settings.enter_context(_masks_unread())
            yield

    def send(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to("cuda", non_blocking=True) if self._copies else tensor

    def fetch(self, tensor: torch.Tensor) -> Deferred:
        tensor = tensor.float()
        if self._copies is None:
            return functools.cache(tensor.numpy)
        host = torch.empty(tensor.shape, dtype=torch.float32, pin_memory=True)
        copied = torch.cuda.Event(blocking=True)
        self._copies.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._copies):
            host.copy_(tensor, non_blocking=True)
            copied.record(self._copies)
        tensor.record_stream(self._copies)

        @functools.cache
        def wait() -> np.ndarray:
            copied.synchronize()
            return host.numpy()

        return wait


@contextlib.contextmanager
def _with_tf32(is_allowed: bool) -> Iterator[None]:
    """By default, cuDNN rounds to tf32's 10 bits. The child's next job may be a user's own task."""
    settings: Any = torch.backends
    matmul, cudnn = settings.cuda.matmul, settings.cudnn
    backends = [matmul, cudnn.conv, cudnn.rnn, settings.mkldnn.matmul]
    before = [backend.fp32_precision for backend in backends]
    # `allow_tf32` sets both of torch's interfaces, but raises when it is read after the newer.
    matmul.allow_tf32 = cudnn.allow_tf32 = is_allowed
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = (precision == "tf32" for precision in before[:2])
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


@contextlib.contextmanager
def _masks_unread() -> Iterator[None]:
    """transformers would wait for the GPU to learn whether a mask hides anything."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS as makers

    usual = makers["sdpa"]

    def make_mask(*arguments: Any, **options: Any) -> Any:
        if options.get("attention_mask") is not None:
            options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return usual(*arguments, **options)

    makers["sdpa"] = make_mask
    try:
        yield
    finally:
        makers["sdpa"] = usual
