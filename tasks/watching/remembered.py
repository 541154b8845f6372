"""What a process has read for earlier jobs, and may still hold in a model or a cache.

A later job does not read it again, and depends on it all the same.
"""

from typing import NamedTuple

from ..contract.task import Task
from .observing import Sighting, clear_caches, state_of, take_warmed
from .reach import Reach

_MOST_OF_ROWS = 1000


class _Memory(NamedTuple):
    task: Task | None
    sighting: Sighting
    counts: bool


_memories: dict[tuple[type | None, str], _Memory] = {}


def add(task: Task, sighting: Sighting, cell: str | None) -> None:
    """`cell` is empty for what all rows read, and None for a file that its record lists."""
    is_likely_kept = sighting.keepers or cell == ""
    if sighting.is_probe and not sighting.keepers:
        return
    if is_likely_kept or (cell and len(_memories) < _MOST_OF_ROWS):
        memory = _Memory(task, sighting._replace(named_by=cell or None), cell is not None)
        _memories[type(task), sighting.read.name] = memory


def drop_outdated() -> bool:
    """Empty the caches that may hold what has changed since. True if anything has."""
    _memories.update({(None, s.read.name): _Memory(None, s, True) for s in take_warmed()})
    files = [(key, m.sighting) for key, m in list(_memories.items()) if m.sighting.as_opened]
    outdated = [(key, each) for key, each in files if state_of(each.read.name) != each.state]
    for key, sighting in outdated:
        clear_caches(sighting.keepers)
        del _memories[key]
    return bool(outdated)


def still_in_use(task: Task, reach: Reach) -> list[Sighting]:
    functions = {name.rpartition(": ")[2].removesuffix("()") for name in reach.shaping.code}
    return [
        sighting
        for earlier, sighting, counts in list(_memories.values())
        if counts and not (earlier and _is_of_other_option(sighting, earlier, task))
        if type(earlier) is type(task)
        or functions.intersection(sighting.keepers)
        or sighting.at_import in reach.shaping.lines
    ]


def _is_of_other_option(sighting: Sighting, earlier: Task, task: Task) -> bool:
    others = {*map(str, earlier.paths())} - {*map(str, task.paths())}
    return any(f"{sighting.read.name}/".startswith(f"{path}/") for path in others)
