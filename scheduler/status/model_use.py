"""How much of the time a job's model was busy, what it waited for, and what would help.

Each attempt stores seconds by name: those of each stage's work, and those for which the model
stood idle because of a stage.
"""

import collections
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import NamedTuple

_IDLE = "idle for "
_HELPER_SECONDS, _CORE_SECONDS = "helpers", "cores"
_WELL_FED = 0.85
_NOTICEABLE_SECONDS = 1
_IDLE_SECONDS_WORTH_ADVICE = 4


class Stage(StrEnum):
    CLAIM = "claim"
    LOAD = "load"
    DECODE = "decode"
    PREPARE = "prepare"
    PROCESS = "process"
    FETCH = "fetch"
    ENCODE = "encode"
    WRITE = "write"
    LEDGER = "ledger"


class ModelUse(NamedTuple):
    busy: float | None = None
    bottleneck: str | None = None
    advice: str | None = None


def idle_key(stage: Stage) -> str:
    return _IDLE + (Stage.LEDGER if stage == Stage.CLAIM else stage)


def shared_seconds(seconds: Mapping[str, float], helpers: int, cores: int) -> dict[str, float]:
    """The child's helpers and cores, as seconds, so that they add up over attempts."""
    elapsed = seconds.get(Stage.PROCESS, 0) + sum(_idle(seconds).values())
    return {_HELPER_SECONDS: helpers * elapsed, _CORE_SECONDS: cores * elapsed}


def model_use(attempts: Iterable[Mapping[str, float]]) -> ModelUse:
    seconds: dict[str, float] = collections.defaultdict(float)
    for attempt in attempts:
        for name, amount in attempt.items():
            seconds[name] += amount
    idle, busy = _idle(seconds), seconds[Stage.PROCESS]
    elapsed = busy + sum(idle.values())
    if elapsed < _NOTICEABLE_SECONDS or not seconds[_CORE_SECONDS]:
        return ModelUse()
    # A helper writes what it has encoded, in the same call.
    if seconds[Stage.WRITE] > seconds[Stage.ENCODE]:
        idle[Stage.WRITE] = idle.get(Stage.WRITE, 0) + idle.pop(Stage.ENCODE, 0)
    share = round(busy / elapsed, 3)
    if share >= _WELL_FED or elapsed - busy < _IDLE_SECONDS_WORTH_ADVICE:
        return ModelUse(share)
    stage = max(idle, key=idle.__getitem__)
    helpers, cores = (round(seconds[name] / elapsed) for name in (_HELPER_SECONDS, _CORE_SECONDS))
    return ModelUse(share, str(stage), _advice(stage, helpers, cores))


def _idle(seconds: Mapping[str, float]) -> dict[str, float]:
    return {name.removeprefix(_IDLE): s for name, s in seconds.items() if name.startswith(_IDLE)}


def _advice(stage: str, helpers: int, cores: int) -> str:
    if stage == Stage.LEDGER:
        return "Larger batches would help, or a ledger that is nearer or on a faster disk."
    if stage == Stage.PREPARE:
        return "Moving that work to decode_record would spread it over helpers."
    if stage == Stage.WRITE:
        return "A faster output would help or, if it has a file for each record, shards."
    if max(helpers, 1) < cores:
        return (
            f"More helpers would help: a child has {cores} cores and had {helpers}. "
            "Pass --helpers, or set BATCHMILL_HELPERS on workers."
        )
    return "More cores would help or, if it waits for a network, more --helpers than cores."
