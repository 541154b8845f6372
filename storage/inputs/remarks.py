"""What a reader had to guess, on its way to the job's summary.

Readers are called deep inside tasks, users' own among them, so the remarks travel in a context
variable and not as an argument.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_remarks: ContextVar[set[str]] = ContextVar("remarks")


def remark(text: str) -> None:
    """Note a guess about the current file.

    The summary counts files, so the text names them in the plural: "files read as cp1250".
    """
    _remarks.get(set()).add(text)


@contextlib.contextmanager
def collecting(remarks: set[str]) -> Iterator[None]:
    token = _remarks.set(remarks)
    try:
        yield
    finally:
        _remarks.reset(token)
