"""The limits that a container or a batch system sets through control groups, version 1 or 2."""

import contextlib
import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_OWN_GROUPS, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class MemoryGroup(NamedTuple):
    limit: int
    folder: Path

    def used(self) -> int:
        """The bytes in use, without the page cache, which the kernel can reclaim."""
        found = counters_in(self.folder / "memory.stat")
        names = ("anon", "shmem") if "anon" in found else ("total_rss", "total_shmem")
        return sum(found.get(name, 0) for name in names)

    def kills(self) -> int:
        """How many processes the kernel has killed in this group for lack of memory."""
        # Version 1 counts a kill only in the victim's own group, so look there too.
        own = (folder / "memory.oom_control" for folder in _folders("memory"))
        files = filter(Path.exists, [self.folder / "memory.events", *own])
        return next((counters_in(file).get("oom_kill", 0) for file in files), 0)


@functools.cache
def core_quota() -> float:
    """The lowest CPU limit among this process's groups, in cores. Infinite if there is none."""
    quotas = [math.inf]
    for folder in _folders("cpu"):
        words = _words(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas)


@functools.cache
def memory_group() -> MemoryGroup | None:
    """The group with the lowest memory limit. Version 1 writes "no limit" as a huge number."""
    groups = [
        MemoryGroup(int(limit), folder)
        for folder in _folders("memory")
        for limit in _words(folder, "memory.max", "memory.limit_in_bytes")
        if limit.isdigit() and int(limit) < 1 << 60
    ]
    return min(groups, default=None)


def counters_in(file: Path) -> dict[str, int]:
    words = _words(file.parent, file.name)
    return dict(zip(words[::2], map(int, words[1::2]), strict=False))


def _folders(controller: str) -> Iterator[Path]:
    """The folders of this process's group and its ancestors.

    A container sees its own group as the root.
    """
    for line in _words(_OWN_GROUPS.parent, _OWN_GROUPS.name, separator="\n"):
        _, controllers, own = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, group = _MOUNT / controller if controllers else _MOUNT, Path(own.lstrip("/"))
            yield from (mount / each for each in (group, *group.parents))


def _words(folder: Path, *files: str, separator: str | None = None) -> list[str]:
    words = []
    for file in files:
        with contextlib.suppress(OSError):
            words += (folder / file).read_text().strip().split(separator)
    return words
