"""The commands that take a job. Without JOB, they take the latest."""

import dataclasses
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..common.wording import counted
from .flags import helpers_flag, job_argument, json_flag, ledger_flag, workers_flag
from .terminal import say, say_json, warn

if TYPE_CHECKING:
    from ..api import Job

_DAMAGE_SHOWN = 100
_File = click.Path(dir_okay=False, path_type=Path)


def _open(job_id: int | None, ledger: str | None) -> "Job":
    from .. import api

    return api.job(job_id, ledger=ledger)


@click.command()
@job_argument
@click.option("--watch", is_flag=True, help="Keep the view up to date.")
@ledger_flag
@json_flag
def status(job_id: int | None, watch: bool, ledger: str | None, as_json: bool) -> None:
    """Show jobs and workers, and why a job is not moving."""
    from .overview import Overview

    overview = Overview(ledger, job_id)
    if watch:
        overview.watch(as_json)
    elif as_json:
        say_json(overview.as_json())
    else:
        say(*overview.lines())


@click.command()
@job_argument
@ledger_flag
@json_flag
def wait(job_id: int | None, ledger: str | None, as_json: bool) -> int:
    """Follow a job to its end, and exit as `run` would."""
    from .progress import showing_progress
    from .summary import conclude

    job, started = _open(job_id, ledger), time.monotonic()
    job.count_anew()
    with showing_progress() as show:
        outcome = job.wait(on_progress=show)
    return conclude(job, outcome, as_json, since=started)


@click.command()
@job_argument
@click.option("--all", "every", is_flag=True, help="List each record, not a few per cause.")
@click.option("--tracebacks", is_flag=True, help="Show a traceback for each cause.")
@ledger_flag
@json_flag
def failures(
    job_id: int | None, every: bool, tracebacks: bool, ledger: str | None, as_json: bool
) -> None:
    """List the failed records, grouped by cause."""
    from ..scheduler.status.results import by_cause
    from .summary import cause_lines

    job = _open(job_id, ledger)
    failed = (failure for step in job.steps() for failure in step.failures())
    causes = by_cause(failed, examples=None if every or as_json else 10)
    if as_json:
        groups = [{"count": c.count, "records": [f._asdict() for f in c.examples]} for c in causes]
        say_json({"job": job.id, "failed": sum(cause.count for cause in causes), "causes": groups})
    else:
        say(*cause_lines(causes, tracebacks) if causes else [f"Job {job.id} has no failures."])


@click.command()
@click.argument("id_", metavar="ID")
@job_argument
@ledger_flag
@json_flag
def trace(id_: str, job_id: int | None, ledger: str | None, as_json: bool) -> None:
    """Show what each step of a chain did with one row."""
    from ..storage.cells import to_json
    from .chains import trace_lines

    job = _open(job_id, ledger)
    stops = job.trace(id_)
    if as_json:
        say_json({"job": job.id, "steps": [to_json(vars(stop)) for stop in stops]})
    else:
        say(*trace_lines(stops))


@click.command()
@job_argument
@workers_flag
@helpers_flag
@ledger_flag
@json_flag
def retry(job_id: int | None, ledger: str | None, as_json: bool, **processes: Any) -> int:
    """Try the failed records again."""
    job = _open(job_id, ledger)
    job.count_anew()
    warn(f"Trying {counted(job.retry(), 'record')} again.")
    status = job.status()  # What is blocked counts as failed until the step before has done it.
    if lasting := sum(step.failed for step in status.steps or [status] if not step.after):
        warn(f"{lasting:,} have bad input. Mend it, and give the job's command again.")
    return _go_on(job, as_json, **processes)


@click.command()
@job_argument
@workers_flag
@helpers_flag
@ledger_flag
@json_flag
def resume(job_id: int | None, ledger: str | None, as_json: bool, **processes: Any) -> int:
    """Go on with a paused, halted or stopped job."""
    job = _open(job_id, ledger)
    job.count_anew()
    return _go_on(job, as_json, **processes)


@click.command()
@job_argument
@click.option(
    "--matching",
    metavar="REGEX",
    required=True,
    help='Those whose key or data contains this. "." takes all.',
)
@workers_flag
@helpers_flag
@ledger_flag
@json_flag
def recompute(
    job_id: int | None, matching: str, ledger: str | None, as_json: bool, **processes: Any
) -> int:
    """Compute finished records again, although they are current."""
    job = _open(job_id, ledger)
    job.count_anew()
    say(f"{job.recompute(matching):,} records match.", err=as_json)
    return _go_on(job, as_json, **processes)


def _go_on(job: "Job", as_json: bool, **processes: Any) -> int:
    from .progress import showing_progress
    from .summary import conclude

    started = time.monotonic()
    with showing_progress() as show:
        job.resume(on_progress=show, **processes)
    if (outcome := job.outcome).is_at_rest:
        return conclude(job, outcome, as_json, since=started)
    _acknowledge(
        job, f"Job {job.id} is with its workers. Follow it: batchmill wait {job.id}", as_json
    )
    return 0


def _acknowledge(job: "Job", line: str, as_json: bool) -> None:
    say(line, err=as_json)
    if as_json:
        say_json(dataclasses.asdict(job.status()))


@click.command()
@job_argument
@ledger_flag
@json_flag
def pause(job_id: int | None, ledger: str | None, as_json: bool) -> None:
    """Let running batches finish, and start no more."""
    job = _open(job_id, ledger)
    job.pause()
    _acknowledge(job, f"Job {job.id} is {job.status().state}.", as_json)


@click.command()
@job_argument
@ledger_flag
@json_flag
def cancel(job_id: int | None, ledger: str | None, as_json: bool) -> None:
    """Stop a job at once. Finished work is kept."""
    job = _open(job_id, ledger)
    job.cancel()
    _acknowledge(job, f"Job {job.id} is {job.status().state}.", as_json)


@click.command()
@job_argument
@ledger_flag
@json_flag
def forget(job_id: int | None, ledger: str | None, as_json: bool) -> None:
    """Drop a job from the ledger. No artifact is deleted."""
    job = _open(job_id, ledger)
    job.forget()
    say(f"Job {job.id} is forgotten. Its artifacts stay where they are.", err=as_json)
    if as_json:
        say_json({"job": job.id, "state": "forgotten"})


@click.command()
@job_argument
@click.option("--repair", is_flag=True, help="Compute the damaged ones again, and wait for that.")
@workers_flag
@helpers_flag
@ledger_flag
@json_flag
def verify(
    job_id: int | None, repair: bool, ledger: str | None, as_json: bool, **processes: Any
) -> int:
    """Check a job's artifacts, and each row of its shards, against the ledger."""
    from .progress import showing_progress

    job = _open(job_id, ledger)
    job.count_anew()
    before = job.status()
    audit = job.verify(repair=repair)
    lines = [f"{damage.path}: {damage.problem}" for damage in audit.damaged[:_DAMAGE_SHOWN]]
    lines.append(f"{counted(audit.checked, 'artifact')} checked, {len(audit.damaged):,} damaged.")
    if missing := sum(step.total - step.done for step in before.steps or [before]):
        lines.append(f"{missing:,} records are not done, and have no artifact to check.")
    if audit.damaged and not repair:
        lines.append(f"To make them again: batchmill verify {job.id} --repair")
    say(*lines, err=as_json)
    is_whole = not audit.damaged
    if audit.reopened:
        with showing_progress() as show:
            job.resume(on_progress=show, **processes)
            after = job.wait(on_progress=show)
        is_no_worse = after.done >= before.done and after.exit_code <= before.exit_code
        is_whole = is_no_worse and after.state == "finished" and not audit.replaced
        say(
            f"{counted(after.computed, 'record')} computed again.",
            *filter(None, [after.why]),
            err=as_json,
        )
    if as_json:
        damaged = [damage._asdict() for damage in audit.damaged]
        computed = job.status().computed
        say_json(
            {"job": job.id, "checked": audit.checked, "damaged": damaged, "computed": computed}
        )
    return int(not is_whole)


@click.command()
@job_argument
@click.option("-o", "--output", type=_File, help="A file to write.  [default: stdout]")
@click.option(
    "--format",
    "kind",
    type=click.Choice(["csv", "jsonl", "parquet"]),
    help="[default: by the file's name, else csv]",
)
@ledger_flag
def export(job_id: int | None, output: Path | None, kind: str | None, ledger: str | None) -> None:
    """Write a manifest of a job's records and artifacts."""
    from .export import write_manifest

    write_manifest(_open(job_id, ledger).manifest(), output, kind)


@click.command()
@job_argument
@click.option("-o", "--output", type=_File, help="[default: batchmill-job-JOB.html]")
@ledger_flag
def report(job_id: int | None, output: Path | None, ledger: str | None) -> None:
    """Write one self-contained HTML page about a job."""
    from .export import replacing
    from .report import render

    job = _open(job_id, ledger)
    output = output or Path(f"batchmill-job-{job.id}.html")
    with replacing(output) as file:
        file.write(render(job).encode())
    say(str(output))


COMMANDS = [
    status,
    wait,
    failures,
    trace,
    retry,
    recompute,
    pause,
    resume,
    cancel,
    verify,
    export,
    report,
    forget,
]
