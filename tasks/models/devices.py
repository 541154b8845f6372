"""The cores and GPUs that this process may use, found without importing an ML library."""

import math
import os
import re
import shutil
import subprocess
from typing import Literal

from ...common.cgroups import core_quota
from ...common.errors import WorkerFault

_UUID = re.compile(r"\(UUID: (\S+)\)")
_NO_DEVICES = re.compile(r"No devices (were )?found")
# A GPU that is there but does not answer is to show as a fault, not as a slow run on the CPU.
_UNNAMED_GPU = ["0"]
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "RAYON_NUM_THREADS",
)


def core_set() -> list[int]:
    affinity = getattr(os, "sched_getaffinity", None)
    return sorted(affinity(0) if affinity else range(os.cpu_count() or 1))


def allotted_cores() -> int:
    """The cores that Slurm, taskset or a container leaves us."""
    return math.ceil(min(len(core_set()), core_quota()))


def thread_count() -> int:
    """This worker child's share of the cores. Pass it to runtimes that ignore OMP_NUM_THREADS."""
    share = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(share)) if share.isdigit() else allotted_cores()


def visible_gpus() -> list[str]:
    """What CUDA_VISIBLE_DEVICES must hold to select each GPU."""
    if (named := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in named.replace(" ", "").split(",") if gpu not in ("", "-1")]
    if not shutil.which("nvidia-smi"):
        return []
    try:
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30)
    except (subprocess.TimeoutExpired, OSError):
        return _UNNAMED_GPU
    gpus = []
    for gpu, *slices in map(_UUID.findall, filter(_UUID.search, listed.stdout.split("\nGPU "))):
        gpus += slices or [gpu]  # A GPU that is cut into MIG slices can be used only through them.
    is_broken = listed.returncode and not _NO_DEVICES.match(listed.stdout + listed.stderr)
    return gpus or (_UNNAMED_GPU if is_broken else [])


def choose_device(wanted: str) -> Literal["cpu", "cuda"]:
    if wanted == "cuda" and not visible_gpus():
        raise WorkerFault("--device cuda was given, but no GPU is visible. Pass --device cpu.")
    return "cuda" if wanted != "cpu" and visible_gpus() else "cpu"


def torch_device(wanted: str = "auto") -> str:
    """A device for torch. A visible GPU that does not work is a fault, not a slow CPU run."""
    import torch

    device = choose_device(wanted)
    if device == "cuda" and not torch.cuda.is_available():
        raise WorkerFault(
            f"A GPU is visible, but torch {torch.__version__} cannot use it. "
            "Check that nvidia-smi works and that torch suits the driver, or pass --device cpu."
        )
    return device
