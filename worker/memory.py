"""Memory: how much a container or a batch system leaves, and how a child takes or lacks it."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path

import psutil

from ..common.cgroups import counters_in, memory_group
from ..common.settings import number

_SCARCE_SHARE = 0.02
# By default, glibc faults in the pages of each large buffer anew, and 4 KB at a time.
_MALLOC = {"mmap_threshold": 16 << 20, "trim_threshold": 128 << 20, "hugetlb": 1}
# Each attempt has a new thread, and an arena for each would keep that much for itself.
_MALLOC["arena_max"] = 1
_MALLOPT = {"trim_threshold": -1, "mmap_threshold": -3, "arena_max": -8}


def allocator_settings() -> dict[str, str]:
    """Environment variables for a child. The user's own settings come last, and so win."""
    ours = [f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items()]
    return {
        "GLIBC_TUNABLES": ":".join(filter(None, [*ours, os.environ.get("GLIBC_TUNABLES")])),
        # Arrow's own allocator would keep a second store of freed memory.
        "ARROW_DEFAULT_MEMORY_POOL": os.environ.get("ARROW_DEFAULT_MEMORY_POOL", "system"),
    }


def tune_own_allocator() -> None:
    """Give a command, which scans, a child's settings as far as a running process can take them."""
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    if "GLIBC_TUNABLES" not in os.environ and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        for name, parameter in _MALLOPT.items():
            libc.mallopt(parameter, _MALLOC[name])


def is_too_much(sizes: Sequence[int]) -> bool:
    """Whether the largest of some processes should be killed, before the kernel picks one."""
    total, available = total_and_available()
    limit = number("BATCHMILL_CHILD_MEMORY_GB")
    exhausts = available < _SCARCE_SHARE * total and sum(sizes) > total / 2
    return exhausts or bool(limit and max(sizes) > limit * 1e9)


def total_and_available() -> tuple[int, int]:
    host = psutil.virtual_memory()
    if group := memory_group():
        return min(group.limit, host.total), min(group.limit - group.used(), host.available)
    return host.total, host.available


def kernel_kills() -> int:
    """How many processes the kernel has killed for memory."""
    group = memory_group()
    return group.kills() if group else counters_in(Path("/proc/vmstat")).get("oom_kill", 0)
