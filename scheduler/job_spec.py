"""Which job a command means: its models pinned, and its digests worked out."""

import functools
import getpass
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..common.errors import InputError, flag
from ..db import Ledger, jobs
from ..db.migrations import old_pins
from ..db.rows import JobRow
from ..outputs.known import output_at
from ..storage.digests import digest_value
from ..storage.hub_datasets import HubPath
from ..storage.inputs.in_memory import is_saved_copy, is_snapshot, lasting_name
from ..storage.paths import to_path
from ..storage.sql.address import SqlTable
from ..tasks import Task, task_secrets
from ..tasks.contract.calls import CallingTask
from ..tasks.contract.introspection import is_built_in, map_paths
from ..tasks.contract.task import max_failed_of, output_of, steps_before
from ..tasks.models.pins import Pin, identity_of, local_folder, pin_model
from ..tasks.registry import definition_of, reference_to
from ..tasks.watching.dependencies import dependencies_of
from .recipes import Recipe, RecipeChoice
from .scan.row_files import RowFiles
from .settings import Settings
from .shaping import Shaping, input_options, not_at_default, shaping_options
from .task_spec import submitted_here


@dataclass(frozen=True)
class JobSpec:
    task: Task
    """The task, with its models as local folders where those are at hand."""
    settings: Settings
    fields: dict[str, Any]
    job: JobRow | None
    """The job, if this command was given before."""
    siblings: Sequence[JobRow]
    """The other jobs of this task on this output, newest first."""
    models: str
    """The digest of its models' files."""
    chosen: Recipe
    row_files: RowFiles
    is_in_chain: bool = False
    sql_table: SqlTable | None = None
    """The table that is to follow its output."""

    @property
    def recipe(self) -> str:
        return self.fields["recipe"]

    @property
    def is_later_step(self) -> bool:
        return bool(steps_before(self.task)) or bool(self.job and self.job.follow is not None)

    def differences_from(self, other: JobRow) -> list[str]:
        """The flags, or the version, by which another job of this task gives other results."""
        options, pins = self.fields["options"], self.fields["pins"]
        names = [
            n for n in shaping_options(self.task) if other.options.get(n, options[n]) != options[n]
        ]
        names += [n for n in pins if _files(pins[n]) != _files(other.pins.get(n))]
        flags = [flag(name) for name in names]
        return flags if other.version == self.task.version else [*flags, "task version"]


def make_job_spec(
    ledger: Ledger, task: Task, settings: Settings, queue: str | None, *, download: bool
) -> JobSpec:
    kind = type(task)
    if (settings.concurrency or settings.rate) and not isinstance(task, CallingTask):
        raise InputError(f"--concurrency and --rate are for functions, and {task.name} is none.")
    if isinstance(task.output_folder(), HubPath):
        raise InputError("A dataset on the hub cannot be an output. Name a folder or a bucket.")
    target = digest_value([task.name, task.options().get("output") or str(task.output_folder())])
    command = digest_value([target, _inputs_as_named(task)])
    related = ledger.read(jobs.newest_first, target=target)
    task = _with_pinned_datasets(task, next((j for j in related if j.command == command), None))
    pins = _pin_models(task, sorted(related, key=lambda job: job.command != command), download)

    shaping, found = Shaping(task, pins), dependencies_of(kind)
    known = [*related, *(_jobs_on(ledger, settings.reuse) if settings.reuse else ())]
    chosen = Recipe(f"{(basis := shaping.basis_in_use(ledger, known))}-")
    if not is_built_in(kind):
        known = [job for job in known if job.task == task.name]
        chosen = RecipeChoice(ledger, shaping, found, target, known).choose(
            basis, keep=settings.keep
        )
    recipe, task_secrets.given[command] = chosen.name, task.secrets()
    submitted_here.add((kind, found.digest))

    job = next((job for job in related if (job.command, job.recipe) == (command, recipe)), None)
    fields = {
        "task": task.name,
        "version": task.version,
        "code": found.digest,
        "worker_needs": {"copy": found.copy, "secrets": task_secrets.needs_of(task)},
        "reference": reference_to(kind),
        "defined_in": None if is_built_in(kind) else definition_of(kind),
        "submitter": submitter(),
        "options": task.options(),
        "inputs": [_as_shown(path) for path in task.paths() if path != output_of(task)],
        "output": str(output_of(task)),
        "pins": pins,
        "command": command,
        "target": target,
        "recipe": recipe,
        "queue": queue,
        "reuse": settings.reuse and str(settings.reuse),
        **settings.model_dump(include={"batch_size", "allow_partial", "prune"}),
        "max_failed": settings.max_failed or max_failed_of(task),
        "timeout": settings.timeout or task.default_timeout,
        **settings.model_dump(include={"concurrency", "rate", "max_outage"}),
        "prices": settings.prices or (job and job.prices),
        "budget": None,
    }
    folders = {name: local_folder(pin) for name, pin in pins.items() if pin}
    located = task.with_models({name: folder for name, folder in folders.items() if folder})
    siblings = [other for other in related if other is not job]
    models, row_files = digest_value(shaping.models), RowFiles(ledger, located, chosen.keys)
    return JobSpec(located, settings, fields, job, siblings, models, chosen, row_files)


def spec_of(
    ledger: Ledger, job: JobRow, task: Task, settings: Settings, row_files: RowFiles
) -> JobSpec:
    """The spec of a later step that is already recorded."""
    related = ledger.read(jobs.newest_first, target=job.target)
    siblings = [other for other in related if other.id != job.id]
    models = {name: identity_of(pin) for name, pin in job.pins.items()}
    return JobSpec(
        task,
        settings,
        job._asdict(),
        job,
        siblings,
        digest_value(models),
        Recipe(job.recipe),
        row_files,
        is_in_chain=True,
    )


def submitter() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container may run as a user that has no name.
        user = ""
    return f"{user}@{socket.gethostname()}"


def _jobs_on(ledger: Ledger, output: Path) -> list[JobRow]:
    if not (known := ledger.read(output_at, output)):
        raise InputError(
            f"--reuse {output} is no output of the ledger {ledger.name}. "
            "`batchmill status` lists its outputs."
        )
    job_ids = ledger.read(known.job_ids)
    return [job for job in ledger.read(jobs.newest_first) if job.id in job_ids]


def _inputs_as_named(task: Task) -> dict[str, Any]:
    """The inputs as they identify a job. Editing a DataFrame or inserting a step changes none."""
    inputs = not_at_default(task, input_options(task))
    for name in inputs.keys() & task.path_options():
        inputs[name] = map_paths(_as_named, inputs[name])
    if steps_before(task):
        inputs["follows"] = True
        if task.reads_rows:
            inputs["input"] = first_inputs(task)
    return inputs


def _as_named(path: Any) -> str:
    return "data" if is_saved_copy(path) else lasting_name(path)


def _as_shown(path: Path) -> str:
    return lasting_name(path) if is_snapshot(path) else str(path)


def first_inputs(task: Task) -> list[str]:
    """Where the rows that come to a task begin."""
    if not (task.reads_rows and steps_before(task)):
        return [_as_named(path) for path in task.paths() if path != output_of(task)]
    return list(dict.fromkeys(path for step in steps_before(task) for path in first_inputs(step)))


def _with_pinned_datasets(task: Task, earlier: JobRow | None) -> Task:
    """Without a revision, a job keeps the commit that it began with."""
    pinned = {}
    for name in task.path_options():
        before = earlier.options.get(name) if earlier else None
        kept = [
            to_path(each) for each in (before if isinstance(before, list) else [before]) if each
        ]

        def pin(path: Any, kept: list[Any] = kept) -> Any:
            if not isinstance(path, HubPath):
                return path
            same = (old for old in kept if isinstance(old, HubPath) and old.at(None) == path)
            return next(same, None) or path.pinned()

        value = getattr(task, name)
        if (located := map_paths(pin, value)) != map_paths(lambda path: path, value):
            pinned[name] = tuple(located) if isinstance(value, tuple) else located
    return task.model_copy(update=pinned) if pinned else task


def _files(pin: Pin | None) -> dict[str, str] | None:
    return identity_of(pin) if pin else None


def _pin_models(task: Task, related: Sequence[JobRow], download: bool) -> dict[str, Pin | None]:
    pins: dict[str, Pin | None] = {}
    paths = [path for path in (*task.paths(), task.output_folder()) if isinstance(path, Path)]
    for option, kind in task.model_options(vars(task)).items():
        if not (name := getattr(task, option)):
            continue
        # --revision is for the first model only.
        revision = None if pins else getattr(task, "revision", None)
        earlier = [pin for job in related if (pin := job.pins.get(option))]
        resolve = functools.partial(
            pin_model,
            name,
            weights=kind.weights,
            download=download,
            any_kind=not is_built_in(type(task)),
            skip=[path for path in paths if path.is_relative_to(name)],
        )
        kept = (
            pin
            for pin in earlier
            if pin["commit"] and pin["name"] == name and revision in (None, pin["revision"])
        )
        if (pin := next(kept, None)) is None:
            pin = (found := resolve(revision)) and old_pins.continuing(found, earlier)
        else:
            pin = old_pins.completed(pin, resolve)
        pins[option] = pin
    return pins
