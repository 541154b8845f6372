"""The models that a worker child keeps loaded, across batches and jobs."""

import gc
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import psutil

from ...common.settings import number
from ..blame import is_out_of_memory
from ..memory import total_and_available

_MAX_MODELS = 8


class _Resident(NamedTuple):
    name: str
    model: Any
    size: int


class ModelCache:
    def __init__(self, children: int) -> None:
        gigabytes = number("BATCHMILL_MODEL_MEMORY_GB")
        self._budget = gigabytes * 1e9 if gigabytes else total_and_available()[0] / 2 / children
        self._by_recency: OrderedDict[str, _Resident] = OrderedDict()

    @property
    def names(self) -> list[str]:
        return [resident.name for resident in list(self._by_recency.values())]

    def __contains__(self, key: str) -> bool:
        return key in self._by_recency

    def get(self, key: str) -> Any:
        self._by_recency.move_to_end(key)
        return self._by_recency[key].model

    def load(self, key: str, name: str, expected_size: int, load: Callable[[], Any]) -> None:
        self._make_room(expected_size, keep=0)
        before = psutil.Process().memory_info().rss
        try:
            model = load()
        except Exception as error:
            if not (is_out_of_memory(error) and self._by_recency):
                raise
            model = error
        if isinstance(model, Exception):  # Outside the handler, whose traceback holds memory.
            del model
            self._make_room(sys.maxsize, keep=0)
            model = load()
        size = max(expected_size, psutil.Process().memory_info().rss - before)
        self._by_recency[key] = _Resident(name, model, size)
        self._make_room(0, keep=1)

    def keep_only(self, key: str) -> bool:
        """True if there were others."""
        others = self._by_recency.keys() - {key}
        for other in others:
            del self._by_recency[other]
        _collect()
        return bool(others)

    def _make_room(self, size: int, keep: int) -> None:
        residents = self._by_recency
        while len(residents) > keep and (
            len(residents) > _MAX_MODELS
            or size + sum(resident.size for resident in list(residents.values())) > self._budget
        ):
            del residents[next(iter(residents))]
            _collect()


def _collect() -> None:
    gc.collect()
    torch: Any = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
