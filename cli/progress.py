"""Progress on stderr: a bar on a terminal, and else a plain line now and then."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from ..api import Status
from ..common.wording import duration, inert
from ..scheduler.status.usage import money
from .terminal import rate, warn

_LINE_SECONDS = 10
_PATIENCE_SECONDS = 2


@contextlib.contextmanager
def showing_progress(*, enabled: bool = True) -> Iterator[Callable[[Status], None]]:
    if not enabled:
        yield lambda _: None
    elif sys.stderr.isatty():
        with _bar() as show:
            yield show
    else:
        yield _Lines().show


def figures(status: Status) -> str:
    more = "+" if status.state == "scanning" else ""
    parts = [f"{status.done:,}/{status.total:,}{more}"]
    if status.failed:
        parts.append(f"{status.failed:,} failed")
    if status.rate:
        parts.append(rate(status.rate))
    if status.seconds_left is not None:
        parts.append(f"{duration(status.seconds_left)} left")
    if status.usage and status.usage.cost is not None:
        parts.append(f"cost {money(status.usage.cost)}")
    doings = [child["doing"] for worker in status.workers for child in worker.children]
    if f"loading for job {status.job}" in doings and not status.rate:
        parts.append("loading the model")
    return " · ".join(parts)


@contextlib.contextmanager
def _bar() -> Iterator[Callable[[Status], None]]:
    from rich.console import Console, Group
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    live = Live(
        console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False
    )

    def show(status: Status) -> None:
        row = Table.grid(padding=(0, 1))
        for step in status.steps or [status]:
            bar = ProgressBar(max(step.total, 1), step.done + step.failed, width=24)
            row.add_row(Text(inert(f"job {step.job} {step.task}")), bar, Text(figures(step)))
        notes = [Text(inert(line), "yellow") for line in filter(None, [status.why, *status.faults])]
        live.start()  # Started late, since a model's download shows a bar of its own.
        live.update(Group(row, *notes), refresh=True)

    try:
        yield show
    finally:
        live.stop()


class _Lines:
    def __init__(self) -> None:
        self._started = self._shown = time.monotonic()
        self._said: set[str] = set()

    def show(self, status: Status) -> None:
        now = time.monotonic()
        if status.is_at_rest or now - self._started < _PATIENCE_SECONDS:
            return
        notes = set(filter(None, [status.why, *status.faults]))
        for note in sorted(notes - self._said):
            # The reason of a chain names its own step.
            warn(note if status.steps and note == status.why else f"job {status.job}: {note}")
        self._said = notes
        if now - self._shown >= _LINE_SECONDS:
            self._shown = now
            for step in status.steps or [status]:
                warn(f"job {step.job} {step.task}: {figures(step)}")
