"""A job's bill, from the totals of the children that have worked on it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ...common import processes
from ...common.settings import lease_seconds
from ...common.wording import counted
from ...db.rows import MeterRow

Prices = Sequence[float]
"""Of a million input tokens, and of a million output tokens."""
_SILENCE_SECONDS = 5


@dataclass(frozen=True)
class Usage:
    calls: int
    """Those that were answered, whether or not the answer was taken."""
    input_tokens: int | None
    output_tokens: int | None
    """None if no call has told."""
    unknown_calls: int
    """Those whose tokens are not in the sums: the server gave none, or no answer arrived."""
    cost: float | None

    def __str__(self) -> str:
        parts = [counted(self.calls, "call")]
        if self.input_tokens is not None:
            parts.append(f"{self.input_tokens:,} input and {self.output_tokens:,} output tokens")
        if self.cost is not None:
            parts.append(f"cost {money(self.cost)}")
        if self.unknown_calls:
            parts.append(f"unknown usage for {counted(self.unknown_calls, 'call')}")
        return ", ".join(parts)

    def scaled(self, factor: float) -> "Usage":
        tokens = [n and round(n * factor) for n in (self.input_tokens, self.output_tokens)]
        cost = self.cost and self.cost * factor
        calls, unknown = round(self.calls * factor), round(self.unknown_calls * factor)
        return Usage(calls, tokens[0], tokens[1], unknown, cost)


def money(amount: float) -> str:
    """In the currency of the prices."""
    return f"{amount:,.2f}" if amount >= 1 else f"{amount:.6f}".rstrip("0").ljust(4, "0")


def cost_of(input_tokens: float, output_tokens: float, prices: Prices) -> float:
    return (input_tokens * prices[0] + output_tokens * prices[1]) / 1e6


def is_abandoned(meter: MeterRow) -> bool:
    """Whether its child has ended with calls under way."""
    is_silent = meter.silent_seconds > max(lease_seconds(), _SILENCE_SECONDS)
    return bool(meter.open_calls) and (is_silent or processes.died_here(meter.process))


def usage_of(meters: Sequence[MeterRow], prices: Prices | None) -> Usage | None:
    calls = sum(each.calls for each in meters)
    unknown = sum(each.unknown_calls + each.open_calls * is_abandoned(each) for each in meters)
    if not any(each.known_calls for each in meters):
        return Usage(calls, None, None, unknown, None) if calls or unknown else None
    inputs, outputs = sum(m.input_tokens for m in meters), sum(m.output_tokens for m in meters)
    cost = cost_of(inputs, outputs, prices) if prices else None
    return Usage(calls, inputs, outputs, unknown, cost)


def total_of(usages: Iterable[Usage | None]) -> Usage | None:
    def known_sum(name: str) -> float | None:
        values = [value for each in some if (value := getattr(each, name)) is not None]
        return sum(values) if values else None

    some = list(filter(None, usages))
    sums = {name: known_sum(name) for name in Usage.__annotations__}
    return Usage(**sums) if some else None  # pyright: ignore[reportArgumentType]
