"""Whom an error counts against: a record, the job, the worker, or the child's process."""

import pdb
import re
import traceback

from ..common.errors import (
    InputError,
    JobError,
    RetryLater,
    WorkerFault,
    blames_the_machine,
    describe,
)
from ..common.secrets import redact
from ..storage.places.place import Withdrawn
from .outcomes import Raised, Refused, Rejected
from .refusals import is_remote, refusal_in

_TRACEBACK_CHARS = 3000
_OUT_OF_MEMORY = re.compile(
    "|".join(
        [
            "out[ _]of[ _]memory",
            "can(not|'t) allocate memory",
            "failed to allocate",
            "bad_alloc",
            "ALLOC_FAILED",
            "cudaErrorMemoryAllocation",
            "NVML_SUCCESS == r INTERNAL ASSERT FAILED",  # torch, on a MIG slice.
            # CTranslate2 says this every other time.
            "(cudaErrorInvalidDevice:|CUDA failed with error) invalid device ordinal",
        ]
    ),
    re.I,
)
_BROKEN_CUDA = re.compile(
    "|".join(
        [
            "CUDA (error|failed)|device-side assert|CU(BLAS|DNN)_STATUS",
            "CU(DA|BLAS|DNN) failure",  # onnxruntime
            "cudaError[A-Z]|CUDA_ERROR_",  # CuPy and JAX
            r"Triton Error \[CUDA\]",
        ]
    )
)
# In the words of the CUDA runtime, and of torch's checks before it.
_UNUSABLE_GPU = re.compile(
    "|".join(
        [
            "driver version is insufficient",
            "NVIDIA driver on your system is too old",
            "unsupported display driver",
            "forward compatibility was attempted",
            "Found no NVIDIA driver",
            "not compiled with CUDA",
            "no kernel image is available",
            "unsupported toolchain",
            "CUDA-capable device",  # None is detected, or all are busy or unavailable.
            "No CUDA GPUs are available",
            "invalid device ordinal",
            "system not yet initialized",
            "CUDA driver initialization failed",
            "CUDA unknown error",
            "CUDA (error:|failed with error) (initialization|unknown) error",
            "uncorrectable (ECC|NVLink) error",
            "GPU is lost",
            "fallen off the bus",
        ]
    ),
    re.I,
)


class GpuFault(WorkerFault):
    """The GPU cannot be used. CUDA keeps such an error for the life of the process."""

    def __init__(self, cause: BaseException) -> None:
        super().__init__(
            f"The GPU cannot be used ({describe(cause)[:200]}). "
            "Check it with nvidia-smi and `batchmill doctor`."
        )


class ProcessBroken(WorkerFault):
    """After most CUDA errors every later call fails too, and any record may have been the cause."""


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or _says(error, _OUT_OF_MEMORY)


def is_unusable_gpu(error: BaseException) -> bool:
    return _says(error, _UNUSABLE_GPU) and not _may_quote_input(error)


def _says(error: BaseException, words: re.Pattern[str]) -> bool:
    return bool(words.search(str(error))) and not is_remote(error)


def _may_quote_input(error: BaseException) -> bool:
    """A record's text may hold any words."""
    return isinstance(error, ValueError | LookupError | TypeError | InputError)


def require_record_fault(error: Exception) -> None:
    """Raise an error again, unless a record or a service could be its cause."""
    if isinstance(error, JobError | Withdrawn):
        raise error
    if blames_the_machine(error) and not isinstance(error, RetryLater):
        raise error
    if refusal_in(error) or is_out_of_memory(error):
        return
    if is_unusable_gpu(error):
        raise GpuFault(error) from error
    if _says(error, _BROKEN_CUDA) and not _may_quote_input(error):
        raise ProcessBroken(describe(error)) from error


def charge(error: Exception, *, debug: bool) -> Rejected | Refused | Raised:
    """The outcome of a record that has raised. An error that is not its fault is raised again."""
    require_record_fault(error)
    if isinstance(error, InputError):
        return Rejected(describe(error) or "it was refused")
    stack = redact("".join(traceback.format_exception(error)))[-_TRACEBACK_CHARS:]
    text = f"{describe(error)[:900]}\n{stack}"
    refusal = refusal_in(error)
    if refusal and (refusal.asks_for_a_pause or refusal.is_declared or not debug):
        return Refused(refusal, text)
    if not debug:
        return Raised(text)
    traceback.print_exception(error)
    pdb.post_mortem(error.__traceback__)
    return Rejected(text)  # Once in the debugger is enough.
