"""try, run, enqueue and plan: the commands that take a task and its options."""

import dataclasses
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from .flags import (
    broker_flag,
    build,
    flags_of,
    helpers_flag,
    json_flag,
    ledger_flag,
    out_of_the_way,
    rebuild,
    respell,
    set_flag,
    workers_flag,
)
from .terminal import say, say_json, warn

if TYPE_CHECKING:
    from ..tasks import Task


class _ForTask(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, respell(args, self.params))


class _ByTask(click.Group):
    """A command whose subcommands are the tasks."""

    def __init__(self, action: Callable[..., int]) -> None:
        self._plain = click.command(action.__name__.rstrip("_"))(action)
        super().__init__(
            self._plain.name,
            help=f"{self._plain.help}\n\nTASK is a name from `batchmill tasks`, or file.py:name. "
            f"For its options, see `batchmill {self._plain.name} TASK --help`.",
            subcommand_metavar="TASK [OPTIONS]",
            options_metavar="",
        )

    def list_commands(self, ctx: click.Context) -> list[str]:
        from ..tasks.registry import task_names

        return task_names()

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        from ..scheduler.settings import Settings
        from ..tasks import Task
        from ..tasks.contract.overriding import overridden
        from ..tasks.registry import resolve_task

        named, action = resolve_task(cmd_name), self._plain.callback
        # A task that has its options already, such as a chain's last step, takes only --set.
        kind = named if isinstance(named, type) else Task
        task_flags = flags_of(kind)
        own_flags, settings_flags = self._plain.params, flags_of(Settings)
        task_flags += [] if kind is named else [set_flag]
        general = {
            each.name or "": out_of_the_way(each, task_flags)
            for each in (*settings_flags, *own_flags)
        }

        def call(**values: Any) -> int:
            assert action
            ours = {name: values[option.name or ""] for name, option in general.items()}
            settings = build(Settings, ours).model_dump()
            own = {name: value for name, value in ours.items() if name not in settings}
            if isinstance(named, Task):
                return action(overridden(named, values["assignments"], rebuild), settings, **own)
            return action(build(kind, values), settings, **own)

        return _ForTask(
            cmd_name, params=[*task_flags, *general.values()], callback=call, help=named.__doc__
        )


@_ByTask
@workers_flag
@helpers_flag
@click.option("--debug", is_flag=True, help="Run in this process, and open pdb at an exception.")
@ledger_flag
@json_flag
def run(task: "Task", settings: Any, as_json: bool, debug: bool, **where: Any) -> int:
    """Do a job here and now, with no services."""
    from ..worker.memory import tune_own_allocator
    from ..worker.service.spawning import start_spare

    tune_own_allocator()
    if not debug and where["workers"] != 0:
        start_spare(for_tables=getattr(task, "form", None) in ("table", "shards"))

    from .. import api
    from .progress import showing_progress
    from .summary import conclude

    started = time.monotonic()
    with showing_progress(enabled=not debug) as show:
        job = api.run(task, debug=debug, on_progress=show, **where, **settings)
    return conclude(job, job.outcome, as_json, since=started, tracebacks=bool(settings["limit"]))


@_ByTask
@click.option("--wait", is_flag=True, help="Follow the job to its end.")
@click.option("--queue", metavar="NAME", help="The Celery queue.  [default: the task's]")
@broker_flag
@ledger_flag
@json_flag
def enqueue(task: "Task", settings: Any, as_json: bool, wait: bool, **where: Any) -> int:
    """Record a job for Celery workers, and print its id."""
    from .. import api
    from .progress import showing_progress
    from .summary import conclude, secrets_lines

    started = time.monotonic()
    with showing_progress() as show:
        job = api.enqueue(task, on_progress=show, **where, **settings)
        for line in secrets_lines(task):
            warn(line)
        status = job.wait(on_progress=show) if wait else job.status()
    if wait:
        return conclude(job, status, as_json, since=started, tracebacks=bool(settings["limit"]))
    if as_json:
        say_json(dataclasses.asdict(status))
    else:
        say(str(job.id))
    first = status.steps[0] if status.steps else status
    left = first.total - first.done - first.failed
    which = f"is the last of {len(status.steps)} steps. The first " * bool(status.steps)
    warn(
        f"Job {job.id} {which}has {left:,} of {first.total:,} records to do. "
        f"Follow it: batchmill wait {job.id}"
    )
    if status.why:
        warn(status.why)
    return 0


@_ByTask
@click.option("--explain", is_flag=True, help="List all that the results depend on.")
@ledger_flag
@json_flag
def plan(task: "Task", settings: Any, as_json: bool, explain: bool, ledger: str | None) -> int:
    """Show what would run, and why. Changes nothing."""
    from .. import api
    from .summary import plan_lines, watched_lines

    found = api.plan(task, ledger=ledger, **settings)
    if as_json:
        say_json(dataclasses.asdict(found))
    else:
        say(*plan_lines(found), *(watched_lines(found) if explain else ()))
    return 0


@_ByTask
@click.option("-n", type=int, default=10, show_default=True, help="How many rows to try.")
@click.option("--sample-seed", type=int, default=0, help="Another number draws another sample.")
@click.option("--ids", metavar="A,B", default="", help="Try the rows with these ids.")
@workers_flag
@click.option("--debug", is_flag=True, help="Run in this process, and open pdb at an exception.")
@ledger_flag
@json_flag
def try_(task: "Task", settings: Any, as_json: bool, ids: str, **how: Any) -> int:
    """Compute a sample, and print it beside the output, which stays as it is."""
    import csv

    from .. import api
    from .progress import showing_progress
    from .row_lines import as_data, row_lines

    named = next(csv.reader([ids], skipinitialspace=True), [])
    with showing_progress(enabled=not how["debug"]) as show:
        found = api.try_sample(task, ids=named, on_progress=show, **how, **settings)
    if as_json:
        say_json(as_data(found) | {"computed": found.computed, "failed": found.failed})
    for step in () if as_json else found.steps:
        is_news = step.computed or any(row.reason or row.published for row in step.rows)
        if is_news or step is found.steps[-1]:
            say(*row_lines(step.rows, is_whole=bool(named)))
        say(step.summary())
    return int(found.failed > 0)


COMMANDS = [try_, run, enqueue, plan]
