"""Chains in words: the graph of their steps, and one row's way through them."""

import reprlib
from collections.abc import Iterator, Sequence
from typing import Any

from ..api import Status, Stop
from ..common.wording import duration
from .terminal import place, rate, table

_CELL = reprlib.Repr()
_CELL.maxstring = _CELL.maxother = 100
_CELL.maxlist = 3
# By whether a lane goes on downwards, and whether a line from the left crosses it.
_JUNCTIONS = {(False, False): "└─", (True, False): "├─", (False, True): "┴─", (True, True): "┼─"}
_PASSING = {(False, False): "  ", (True, False): "│ ", (False, True): "──", (True, True): "│─"}


def graph_lines(steps: Sequence[Status], *, with_places: bool = False) -> list[str]:
    header = ["job", "task", "state", "done", "total", "failed", "rate", "left", ""]
    header += ["input", "output"] if with_places else []
    rows = [
        [
            f"{lanes} {s.job}",
            *(s.task, s.state_in_words, f"{s.done:,}", f"{s.total:,}", f"{s.failed:,}"),
            *(busy_rate(s), duration(s.seconds_left), "slowest" if s.is_slowest else ""),
            *(places_of(s) if with_places else ()),
        ]
        for s, lanes in zip(steps, drawn(steps), strict=True)
    ]
    return table(header, rows)


def places_of(status: Status) -> tuple[str, str]:
    """Its input and its output."""
    first, *others = [*map(place, status.inputs)] or ["-"]
    inputs = f"{first} and {len(others)} more" if others else first
    if status.after:
        inputs = ", ".join(f"job {job_id}" for job_id in status.after)
    return inputs, place(status.output or "-")


def busy_rate(step: Status) -> str:
    """A step's rate while it had work, so that waiting for rows does not make it look slow."""
    return rate(1 / step.seconds_per_record) if step.seconds_per_record else "-"


def drawn(steps: Sequence[Status]) -> list[str]:
    """A line for each step. Each has a lane of its own, which runs down to the last that reads it.

    ●
    ├─●
    └─│─●
      └─┴─●
    """
    lanes = {step.job: lane for lane, step in enumerate(steps)}
    last_reader = {lanes[job]: lane for lane, step in enumerate(steps) for job in step.after}
    lines = []
    for own, step in enumerate(steps):
        read, line = {lanes[job] for job in step.after}, ""
        for lane in range(own):
            goes_on, is_crossed = last_reader.get(lane, 0) > own, lane > min(read, default=own)
            if lane in read:
                line += _JUNCTIONS[goes_on, is_crossed]
            else:
                line += _PASSING[goes_on, is_crossed]
        lines.append(f"{line}●".ljust(2 * len(steps) - 1))
    return lines


def trace_lines(stops: Sequence[Stop]) -> Iterator[str]:
    for stop in stops:
        yield f"job {stop.job} ({stop.task}), {stop.id}: {stop.state}"
        models = (f"{name} at {revision}" for name, revision in stop.models.items())
        facts = {
            "why": filter(None, [stop.why]),
            "input": _cells(stop.input),
            "result": (cell for row in stop.result for cell in _cells(row)),
            "file": stop.files,
            "model": models if stop.state in ("done", "dropped", "failed") else (),
            "worker": filter(None, [stop.worker]),
        }
        yield from (f"  {label:<7} {fact}" for label, some in facts.items() for fact in some)


def _cells(row: dict[str, Any]) -> Iterator[str]:
    for name, cell in row.items():
        is_array = hasattr(cell, "shape")
        yield f"{name} = {f'{cell.dtype} {list(cell.shape)}' if is_array else _CELL.repr(cell)}"
