"""Continuous batching: a finished answer leaves the batch at once, and a waiting one joins it."""

import collections
import inspect
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import psutil
import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from .. import InputError
from .running_cache import RunningCache, States

# Reading a few prompts costs about as much as reading one, so they wait for company this long.
_STEPS_TO_GATHER, _ENOUGH_TO_JOIN = 4, 8
_PROMPT_TOKENS_AT_ONCE = {"cpu": 1024, "cuda": 8192}


@dataclass(eq=False)
class Answer:
    tokens: list[int]
    """The prompt's, and then its own."""
    longest: int
    choose: Callable[[list[int], torch.Tensor], int | None] | None
    """Gives the next token from the logits, or None to end. By default the likeliest is taken."""
    is_whole: Future[bool] = field(default_factory=Future)


class Decoder:
    """Its thread lives only while there are answers to write, so that a dropped model is freed."""

    def __init__(self, model: Any, stop_tokens: set[int]) -> None:
        layers = DynamicCache(config=model.config).layers
        if {type(layer) for layer in layers} - {DynamicLayer, DynamicSlidingWindowLayer}:
            raise InputError(
                f"A {model.config.model_type} model has layers that are not plain attention. "
                "Serve it with vLLM or llama.cpp, and pass --base-url."
            )
        self._model, self._stop_tokens, self._device = model, stop_tokens, model.device
        self._accepted = inspect.signature(model.forward).parameters
        self._cache_name = "cache" if "cache" in self._accepted else "past_key_values"
        self._waiting = collections.deque[Answer]()
        self._running: list[Answer] = []
        self._lock, self._is_at_work, self._steps_waited = threading.Lock(), False, 0
        self._last_read: tuple[list[int], States] = ([], [])
        """The latest prompt, whose beginning the next ones are likely to share."""
        with torch.inference_mode():
            (self._one_token,) = self._read([[0]])
        self._cache = RunningCache(self._one_token)
        self._most_tokens = self._spare_bytes() // sum(
            t.nbytes for kv in self._one_token for t in kv
        )

    def _spare_bytes(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.mem_get_info()[0] // 2
        return psutil.virtual_memory().available // 3

    def begin(self, answer: Answer) -> None:
        with self._lock:
            self._waiting.append(answer)
            if not self._is_at_work:
                self._is_at_work, threads = True, torch.get_num_threads()
                threading.Thread(target=self._work, args=[threads], daemon=True).start()

    def _has_work(self) -> bool:
        with self._lock:
            self._is_at_work = bool(self._running or self._waiting)
            return self._is_at_work

    @torch.inference_mode()
    def _work(self, threads: int) -> None:
        torch.set_num_threads(threads)
        while self._has_work():
            try:
                self._admit()
                if self._running:
                    self._step()
            except Exception as error:
                self._start_over(error)

    def _start_over(self, error: Exception) -> None:
        """After a lack of memory, the answers go on in a smaller batch."""
        stopped, self._running, self._cache = self._running, [], RunningCache(self._one_token)
        if isinstance(error, torch.OutOfMemoryError) and len(stopped) > 1:
            self._most_tokens = len(stopped) * max(each.longest for each in stopped) // 2
            self._waiting.extendleft(stopped)
            return
        for answer in stopped:
            with suppress(InvalidStateError):
                answer.is_whole.set_exception(error)

    def _admit(self) -> None:
        self._steps_waited = self._steps_waited + 1 if self._waiting else 0
        is_few = len(self._waiting) < _ENOUGH_TO_JOIN and self._steps_waited < _STEPS_TO_GATHER
        if self._running and is_few:
            return
        self._steps_waited = 0
        while joining := self._next_to_join():
            # The last token is left to the next step, which then has logits for every row.
            self._cache.add(self._read([answer.tokens[:-1] for answer in joining]))

    def _next_to_join(self) -> list[Answer]:
        joining: list[Answer] = []
        longest, widest = max((each.longest for each in self._running), default=0), 0
        while self._waiting:
            answer = self._waiting[0]
            longest, widest = max(longest, answer.longest), max(widest, len(answer.tokens))
            is_full = (len(self._running) + 1) * longest > self._most_tokens
            is_much = (len(joining) + 1) * widest > _PROMPT_TOKENS_AT_ONCE[self._device.type]
            if (self._running and is_full) or (joining and is_much):
                break
            joining.append(self._waiting.popleft())
            self._running.append(answer)
        return joining

    def _read(self, prompts: list[list[int]]) -> list[States]:
        """Padding on the right needs no mask, since no token looks ahead."""
        known, states = self._last_read
        columns = zip(known, *(prompt[:-1] for prompt in prompts), strict=False)
        shared = sum(1 for _ in itertools.takewhile(lambda each: len(set(each)) == 1, columns))
        cache, count = DynamicCache(), len(prompts)
        for layer, pair in enumerate(states if shared else ()):
            keys, values = (each[:, :shared].expand(count, -1, -1, -1) for each in pair)
            cache.update(keys, values, layer)
        width = max(map(len, prompts))
        padded = torch.tensor([p[shared:] + [0] * (width - len(p)) for p in prompts])
        self._forward(cache, input_ids=padded)
        layers: list[Any] = cache.layers
        rows: list[States] = [
            [(each.keys[row, :, : len(p)], each.values[row, :, : len(p)]) for each in layers]
            for row, p in enumerate(prompts)
        ]
        self._last_read = prompts[-1], rows[-1]
        return rows

    def _forward(self, cache: Any, **inputs: torch.Tensor) -> torch.Tensor:
        given: dict[str, Any] = {name: each.to(self._device) for name, each in inputs.items()}
        given = {n: v for n, v in (given | {"logits_to_keep": 1}).items() if n in self._accepted}
        return self._model(**given, **{self._cache_name: cache}, use_cache=True).logits[:, -1]

    def _step(self) -> None:
        mask, positions = self._cache.begin_step()
        last = torch.tensor([answer.tokens[-1:] for answer in self._running])
        logits = self._forward(
            self._cache.for_model, input_ids=last, attention_mask=mask, position_ids=positions
        )
        self._cache.end_step()
        likeliest = logits.argmax(-1).tolist()
        if any(answer.choose for answer in self._running):
            logits = logits.float().cpu()
        for row, answer in reversed(list(enumerate(self._running))):
            token = answer.choose(answer.tokens, logits[row]) if answer.choose else likeliest[row]
            answer.tokens += [] if token is None else [token]
            is_whole = token is None or token in self._stop_tokens
            if is_whole or len(answer.tokens) >= answer.longest or answer.is_whole.cancelled():
                self._running[row] = self._running[-1]
                self._running.pop()
                self._cache.remove(row)
                with suppress(InvalidStateError):
                    answer.is_whole.set_result(is_whole)
