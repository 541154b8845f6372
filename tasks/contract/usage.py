"""Telling the ledger what calls to a language model have cost."""

import contextlib
import numbers
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ...common.errors import JobError


class Tokens(NamedTuple):
    input: int = 0
    output: int = 0


@dataclass(eq=False)
class PaidCall:
    """The caller sets what it learns. A call that has taught it nothing has an unknown cost."""

    most: Tokens
    is_sent: bool = False
    """False again once it is refused, since that costs nothing."""
    is_answered: bool = False
    used: Tokens | None = None
    is_closed: bool = False
    times: int = 1
    """For how many such calls it reserves."""

    @property
    def reserved(self) -> Tokens:
        return Tokens(self.most.input * self.times, self.most.output * self.times)


class Meter:
    """Outside a job nothing is counted, so that a function can be called in a test."""

    has_budget = False

    def open(self, call: PaidCall) -> bool:
        """Reserve what it may cost. False means not yet. At the budget, this raises JobError."""
        return True

    def close(self, call: PaidCall) -> None:
        pass


_meter = Meter()  # Not a context variable, which a function's own threads would not see.


def current_meter() -> Meter:
    return _meter


@contextlib.contextmanager
def metered_by(meter: Meter) -> Iterator[None]:
    global _meter
    before, _meter = _meter, meter
    try:
        yield
    finally:
        _meter = before


def report_usage(input_tokens: int | None, output_tokens: int | None = 0) -> None:
    """Add one answered call to the job's usage, even if its row then fails. None means unknown."""
    used = None
    if input_tokens is not None and output_tokens is not None:
        if not all(
            isinstance(n, numbers.Integral) and n >= 0 for n in (input_tokens, output_tokens)
        ):
            raise JobError(
                f"report_usage was given {input_tokens!r:.60} and {output_tokens!r:.60}. "
                "Give the numbers of input and output tokens."
            )
        used = Tokens(int(input_tokens), int(output_tokens))
    _meter.close(PaidCall(Tokens(), is_sent=True, is_answered=True, used=used))
