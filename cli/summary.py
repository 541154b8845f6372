"""Jobs, plans and failures in words."""

import dataclasses
import itertools
import shlex
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence

from rich.filesize import decimal

from ..api import Job, Plan, Results, Status
from ..common.errors import flag
from ..common.wording import counted, duration
from ..scheduler.status.results import Cause, by_cause
from ..scheduler.status.status import WorkerStatus
from ..tasks import Task
from ..tasks.contract.overriding import in_order
from ..tasks.task_secrets import needs_of, variable_for
from .chains import graph_lines, places_of
from .terminal import rate, say, say_json, table

_VERDICTS_SHOWN = 10
_VERDICTS_WITH_TABLES = 3
_FAILURES_SAMPLED = 1000
_CAUSES_SHOWN = 5
_STAGE_NAMES = {
    "decode": "decoding",
    "prepare": "the task's prepare",
    "encode": "encoding",
    "write": "writing",
    "ledger": "the ledger",
}


def conclude(
    job: Job, status: Status, as_json: bool, *, since: float, tracebacks: bool = False
) -> int:
    """Print the closing summary, and give the exit code."""
    results = job.results()
    computed = f"{status.computed:,} computed" + (" by all steps" if status.steps else "")
    lines = [f"{headline(status)}; {computed} in {duration(time.monotonic() - since)}."]
    lines += [_computed_by_step(status.steps)] if status.steps and status.computed else []
    lines += graph_lines(status.steps) if status.steps else []
    lines += filter(None, [status.why, model_line(status) if status.computed else None])
    lines += [f"Usage so far: {status.usage}."] if status.usage else []
    if status.steps and not job.scope.is_whole:
        lines.append(
            "With --limit, only the first rows were brought up to date. The counts of later steps "
            "may include older results."
        )
    for step in job.steps()[:-1] if status.steps else ():
        lines += _of_step(step.id, _count_lines(step.results()))
    lines += _of_step(job.id, _count_lines(results)) if status.steps else _count_lines(results)
    if job.pruned:
        of_all = " in all steps" if status.steps else ""
        lines.append(f"  records whose results were erased{of_all}: {job.pruned:,}")
    if failed := sum(step.failed for step in status.steps or [status]):
        samples = (itertools.islice(step.failures(), _FAILURES_SAMPLED) for step in job.steps())
        causes = by_cause(itertools.chain.from_iterable(samples))[:_CAUSES_SHOWN]
        for failure in (cause.examples[0] for cause in causes):
            lines.append(f"  failed: {failure.key}: {failure.error}")
            lines += [f"    {line}" for line in failure.traceback.splitlines() if tracebacks]
        if not status.exit_code:
            lines.append("The failed records are left out, as --max-failed allows.")
        if failed > len(causes):
            lines.append(f"For all failures: batchmill failures {job.id}")
    say(*lines, err=as_json)
    if as_json:
        verdicts = [verdict._asdict() for verdict in results.verdicts[:_VERDICTS_SHOWN]]
        found = {"notes": results.notes, "verdicts": verdicts, "pruned": job.pruned}
        found |= {"departed": results.departed, "examples": results.examples}
        say_json(dataclasses.asdict(status) | found)
    return status.exit_code


def _computed_by_step(steps: Sequence[Status]) -> str:
    counts = (f"{s.computed:,} by job {s.job} ({s.task})" for s in steps if s.computed)
    return f"Computed: {', '.join(counts)}."


def _count_lines(results: Results) -> Iterator[str]:
    yield from result_lines(results)
    if results.departed:
        yield (
            f"  records that have left the input: {results.departed:,}. "
            "Their results are kept until --prune."
        )


def _of_step(job_id: int, lines: Iterable[str]) -> Iterator[str]:
    return (f"  job {job_id}:{line[1:]}" for line in lines if line)


def headline(status: Status) -> str:
    line = f"Job {status.job} ({status.task}) {status.state_in_words}: "
    line += f"{status.done:,} of {status.total:,} done"
    if status.failed:
        line += f", {status.failed:,} failed"
    if status.differs:
        line += f", {status.differs:,} did not hold"
    return line


def model_line(status: Status) -> str | None:
    if status.model_busy is None:
        return None
    line = f"The model was busy {status.model_busy:.0%} of the time"
    if not status.bottleneck:
        return f"{line}."
    return f"{line}, and waited most for {_STAGE_NAMES[status.bottleneck]}. {status.advice}"


def result_lines(results: Results) -> Iterator[str]:
    for text, count in results.notes.items():
        examples = ", ".join(key[:80] for key in results.examples.get(text, ()))
        yield f"  {text}: {count:,}" + (f" (such as {examples})" if examples else "")
    for number, verdict in enumerate(results.verdicts[:_VERDICTS_SHOWN]):
        yield f"  {verdict.key}: {verdict.summary}"
        for shown in verdict.tables if number < _VERDICTS_WITH_TABLES else ():
            yield from ["", f"    {shown['title']}"]
            yield from (f"    {line}" for line in table(shown["header"], shown["rows"]))
        if verdict.tables and number < _VERDICTS_WITH_TABLES:
            yield ""
    if (more := len(results.verdicts) - _VERDICTS_SHOWN) > 0:
        yield f"  and {more:,} more, which `batchmill report` shows"


def status_lines(
    statuses: Sequence[Status], workers: Sequence[WorkerStatus], store_bytes: Mapping[int, int]
) -> list[str]:
    """A chain is drawn by itself, and its steps are not listed again."""
    earlier = {step.job for status in statuses for step in status.steps[:-1]}
    shown = [status for status in statuses if status.job not in earlier]
    single = [status for status in shown if not status.steps]
    tables = [graph_lines(status.steps, with_places=True) for status in shown if status.steps]
    tables += [_job_lines(single)] if single or not tables else []
    lines = [line for each in tables for line in ["", *each]][1:]
    statuses = list({s.job: s for each in shown for s in each.steps or [each]}.values())
    notes = [f"job {s.job}: {note}" for s in statuses for note in [s.why, *s.faults] if note]
    # In a list, the advice for jobs that have ended would bury what needs attention.
    advised = [s for s in statuses if s.bottleneck and (len(shown) == 1 or not s.is_at_rest)]
    notes += [f"job {s.job}: {model_line(s)}" for s in advised]
    notes += [f"job {s.job} has used {s.usage}." for s in statuses if s.usage]
    stores = {s.output: store_bytes[s.job] for s in statuses if store_bytes[s.job]}
    notes += [
        f"{output} has {decimal(size)} of results in its store." for output, size in stores.items()
    ]
    lines += ["", *notes] if notes else []
    if workers:
        header = ["worker", "queues", "device", "models", "doing", "computed", "last seen"]
        lines += ["", *table(header, _worker_rows(workers))]
    return lines


def _job_lines(statuses: Sequence[Status]) -> list[str]:
    return table(
        [
            "job",
            "task",
            "state",
            "done",
            "total",
            "failed",
            "rate",
            "left",
            "model busy",
            "input",
            "output",
        ],
        [
            [
                *(s.job, s.task, _state_and_caveat(s)),
                *(f"{s.done:,}", f"{s.total:,}", f"{s.failed:,}"),
                *(rate(s.rate) if s.rate else "-", duration(s.seconds_left)),
                "-" if s.model_busy is None else f"{s.model_busy:.0%}",
                *places_of(s),
            ]
            for s in statuses
        ],
    )


def _worker_rows(workers: Sequence[WorkerStatus]) -> Iterator[list[str]]:
    for worker in workers:
        for child in worker.children or [{"device": "-", "models": [], "doing": ""}]:
            yield [
                *(worker.name, ",".join(worker.queues), child["device"]),
                *(", ".join(child["models"]) or "-", child["doing"] or "idle"),
                *(f"{worker.computed:,}", f"{duration(worker.silent_seconds)} ago"),
            ]


def cause_lines(causes: Iterable[Cause], tracebacks: bool) -> Iterator[str]:
    for cause in causes:
        yield f"{cause.count:,} failed like this:"
        for failure in cause.examples:
            yield f"  {failure.key}: {failure.error}"
        if tracebacks:
            yield from (f"    {line}" for line in cause.examples[0].traceback.splitlines())


def plan_lines(plan: Plan) -> Iterator[str]:
    if not plan.steps:
        yield from _lines_of_plan(plan)
    for step in plan.steps:
        first, *rest = _lines_of_plan(step)
        yield f"{step.task}: {first}"
        yield from (f"  {line.lstrip()}" for line in rest)
    if any(step.is_upper_bound for step in plan.steps):
        yield (
            '"At most" counts rows that an earlier step has yet to make. It may drop them, or make '
            "them as they were. One that splits rows makes more."
        )


def _lines_of_plan(plan: Plan) -> Iterator[str]:
    bound = "at most " if plan.is_upper_bound else ""
    yield f"{bound}{counted(plan.to_run, 'record')} to run, {plan.current:,} current."
    for reason, count in {**plan.reasons, "bad input": plan.bad_input}.items():
        if count:
            yield f"  {count:,} {reason}, such as {', '.join(plan.examples[reason])}"
    if plan.renumbered:
        yield f"  {plan.renumbered:,} of the current ones get another row number"
    if plan.to_run:
        size = "of unknown size" if plan.bytes is None else f"about {decimal(plan.bytes)}"
        free = "" if plan.free_bytes is None else f"; {decimal(plan.free_bytes)} free"
        yield f"To write: {counted(plan.files, 'file')}, {size}{free}."
    if plan.free_bytes is not None and (plan.bytes or 0) > plan.free_bytes:
        yield "That will not fit. Free some space, or choose another output."
    if plan.to_write:
        missing = counted(len(plan.to_write), "file")
        yield f"{missing} to write again from the store, such as {plan.to_write[0]}."
    if plan.left_the_input:
        left, examples = counted(plan.left_the_input, "record"), plan.examples["left the input"]
        yield f"{left} gone from the input would leave the output, such as {', '.join(examples)}."
    if plan.to_prune:
        examples = ", ".join(plan.examples["to prune"])
        records = counted(plan.to_prune, "record")
        yield f"--prune erases the results of {records}, such as {examples}."
    for output in plan.reusable:
        yield f"{output} has results of this recipe. To take them: --reuse {shlex.quote(output)}"
    if plan.new_libraries:
        yield f"New libraries, which make nothing stale: {'; '.join(plan.new_libraries)}."
    yield from filter(None, [plan.refusal])


def secrets_lines(last: Task) -> Iterator[str]:
    for task in in_order(last):
        for name, is_default in needs_of(task).items():
            otherwise = ", or else use their own default" * is_default
            yield f"{flag(name)} is not stored. Workers read {variable_for(name)}{otherwise}."


def watched_lines(plan: Plan) -> Iterator[str]:
    for step in plan.steps or [plan]:
        yield f"The results of {step.task} depend on:"
        yield from (f"  {each}" for each in step.watched or ["its options and its model"])


def _state_and_caveat(status: Status) -> str:
    """`differs` counts tables with gaps too, and only those give a finished job a `why`."""
    if not status.differs:
        return status.state_in_words
    has_gaps = status.state == "finished" and status.why
    return f"{status.state_in_words}, {'with gaps' if has_gaps else 'differs'}"
