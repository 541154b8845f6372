"""`report`: one HTML page about a job, with no script and nothing to fetch."""

import collections
import contextlib
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..api import Diff, Job
from ..api.display import templates
from ..api.showing import Data, data_of
from ..common.errors import BatchmillError
from ..common.secrets import MASK, masked, names_a_secret
from ..db import progress
from ..db.rows import ClosedAttemptRow, JobRow
from ..scheduler.status.results import by_cause
from ..tasks.models.pins import revision_of
from .chains import busy_rate, drawn
from .summary import model_line
from .terminal import rate

_BARS = 60
_STAGES = ("load", "decode", "prepare", "process", "encode", "write")
_FIRST_RELEASE_NAMES = {"read": "prepare", "compute": "process"}
_MAX_VERDICTS = 500


class Throughput(NamedTuple):
    rates: list[float]
    began: float
    ended: float


def render(job: Job) -> str:
    row, history = job.row(), job.ledger.read(progress.history, job.id)
    stages = dict.fromkeys(_STAGES, 0.0)
    workers: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for attempt in history:
        for name, seconds in (attempt.seconds or {}).items():
            if (stage := _FIRST_RELEASE_NAMES.get(name, name)) in stages:
                stages[stage] += seconds
        lost = attempt.seconds is None
        workers[attempt.name or "?"].update(records=attempt.done, batches=not lost, lost=lost)
    environment = templates(Path(__file__).parent)
    environment.filters["rate"] = rate
    status, results = job.status(), job.results()
    return environment.get_template("report.html").render(
        status=status,
        graph=zip(status.steps, drawn(status.steps), map(busy_rate, status.steps), strict=True),
        model_line=model_line(status),
        throughput=_throughput(history),
        moments=_moments(row, history),
        stages=stages,
        workers=workers,
        causes=by_cause(job.failures(), examples=10),
        notes=results.notes,
        verdicts=results.verdicts[:_MAX_VERDICTS],
        more_verdicts=len(results.verdicts) - _MAX_VERDICTS,
        options={name: _shown(name, value) for name, value in row.options.items()},
        row=row,
        data=_data_of(job, row),
        revision=revision_of,
    )


def render_diff(output: str, found: Diff) -> str:
    page = templates(Path(__file__).parent).get_template("diff.html")
    return page.render(output=output, found=found)


def _data_of(job: Job, row: JobRow) -> Data | None:
    """The rest of a report needs only the ledger, and not the output's disk."""
    with contextlib.suppress(BatchmillError, OSError):
        return data_of(job.ledger, row.output, job.id) if row.output else None
    return None


def _moments(job: JobRow, history: Sequence[ClosedAttemptRow]) -> dict[str, float]:
    moments = {"first submitted": job.created_at, "last submitted": job.submitted_at}
    if history:
        moments["first batch began"] = min(attempt.started_at for attempt in history)
        moments["last batch ended"] = history[-1].closed_at
    moments["this report"] = time.time()
    return dict(sorted(moments.items(), key=lambda moment: moment[1]))


def _shown(name: str, value: Any) -> str:
    value = masked(name, value)  # An earlier release has stored it as it was.
    if not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    return MASK if value and names_a_secret(name) else value


def _throughput(history: Sequence[ClosedAttemptRow]) -> Throughput | None:
    """Each batch's records are spread over the time that it took."""
    if not (useful := [attempt for attempt in history if attempt.done]):
        return None
    began, ended = min(attempt.started_at for attempt in useful), useful[-1].closed_at
    step, rates = max(ended - began, 0.001) / _BARS, [0.0] * _BARS
    for attempt in useful:
        span = (attempt.started_at, attempt.closed_at)
        first, last = (min(int((moment - began) / step), _BARS - 1) for moment in span)
        for bar in range(first, last + 1):
            rates[bar] += attempt.done / (last + 1 - first) / step
    return Throughput(rates, began, ended)
