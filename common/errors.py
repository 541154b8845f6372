"""The errors that users see. Each message names the thing, the cause and the way out."""

import errno
import importlib.util

from .secrets import redact, redact_url


class BatchmillError(Exception):
    """Base of every error that is shown as one line, without a traceback."""


class InputError(BatchmillError):
    """An option or a file cannot be used as it is. Raised for one record, it fails that record."""


class HaltIfCommon(InputError):
    """It fails its record. If most records of a job fail so, the job halts with the `advice`."""

    def __init__(self, cause: str, advice: str = "Mend the cause") -> None:
        super().__init__(cause)
        self.advice = advice


class ScanError(BatchmillError):
    """An error in the input came to light after the job had started."""


class JobError(BatchmillError):
    """Going on would be wrong for every record, so the job halts and no record is charged."""


class WorkerFault(BatchmillError):
    """This worker cannot do the job right now. Another may, so no record is charged."""


class RetryLater(WorkerFault):
    """A service asks for patience. The job pauses, and no record is charged."""

    def __init__(self, seconds: float | None = None, reason: str = "a service is busy") -> None:
        """Without `seconds`, the pauses grow from a quarter of a second to fifteen."""
        super().__init__(seconds, reason)
        self.seconds, self.reason = seconds, reason

    def __str__(self) -> str:
        return self.reason


class MissingConnection(InputError, WorkerFault):
    """A database that a job reads or writes cannot be used from this machine just now."""


class MissingExtra(InputError, WorkerFault):
    """An optional part is not installed on this machine."""


_MACHINE_ERRNOS = {
    errno.EDQUOT,
    errno.EMFILE,
    errno.ENFILE,
    errno.ENOSPC,
    errno.ENOTCONN,
    errno.EROFS,
    errno.ESTALE,
}


def blames_the_machine(error: BaseException) -> bool:
    """Whether the machine caused the error, so that any other record would have met it too."""
    if isinstance(error, OSError):
        return error.errno in _MACHINE_ERRNOS
    return isinstance(error, WorkerFault | ImportError)


def describe(error: BaseException) -> str:
    """An error as one line, without secrets. Other libraries' messages get their type in front."""
    message = redact(" ".join(str(error).split()))
    if isinstance(error, BatchmillError):
        return message
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def malformed_url(what: str, url: str) -> InputError:
    return InputError(
        f"The {what} {redact_url(url)} is malformed. Check its port, and in a password write "
        "@ as %40, / as %2F, ? as %3F and # as %23."
    )


def flag(option: str) -> str:
    """An option as a user types it."""
    return "--" + option.replace("_", "-")


def require_extra(extra: str, *modules: str, needed_for: str) -> None:
    """Check that an optional part is installed, without importing it."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise MissingExtra(
                f"{needed_for} needs {module}, which is not installed. {install_hint(extra)}"
            )


def install_hint(extra: str) -> str:
    return f'In your batchmill checkout, run: pip install ".[{extra}]"'


def was_replaced(error: OSError) -> bool:
    """Whether a writer has removed or replaced a file under its reader. s3fs says EBUSY."""
    return error.errno == errno.EBUSY or isinstance(error, FileNotFoundError)
