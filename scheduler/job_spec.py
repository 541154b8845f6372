"""Which job a command means: its models pinned, and its digests worked out."""

import functools
import getpass
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..common.errors import InputError, flag
from ..db import Ledger, artifacts, jobs
from ..db.migrations import old_pins
from ..db.rows import JobRow
from ..results.outputs import output_at
from ..storage.digests import digest_files, digest_value
from ..storage.hub_datasets import HubPath
from ..storage.inputs.in_memory import is_saved_copy
from ..storage.paths import to_path
from ..tasks import Input, Task, Tuning
from ..tasks.contract.calls import CallingTask
from ..tasks.contract.code import code_digest, is_built_in, shallow_code_digest
from ..tasks.contract.introspection import map_paths
from ..tasks.contract.task import output_of, steps_before
from ..tasks.models.pins import Pin, identity_of, local_folder, pin_model
from ..tasks.registry import definition_of, reference_to
from .settings import Settings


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
    is_in_chain: bool = False

    @property
    def recipe(self) -> str:
        return self.fields["recipe"]

    @property
    def is_later_step(self) -> bool:
        return bool(steps_before(self.task)) or bool(self.job and self.job.follow is not None)

    def differences_from(self, other: JobRow) -> list[str]:
        """The flags, or the version, by which another job of this task gives other results."""
        options, pins = self.fields["options"], self.fields["pins"]
        names = [n for n in _shaping(self.task) if other.options.get(n, options[n]) != options[n]]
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
    options, code = task.options(), code_digest(kind)
    pins = _pin_models(task, sorted(related, key=lambda job: job.command != command), download)

    shaping = _changed(task, _shaping(task))
    if files := task.shaping_files():
        shaping["files"] = digest_files(files)
    models = {name: identity_of(pin) if pin else options[name] for name, pin in pins.items()}
    lenders = _jobs_on(ledger, settings.reuse) if settings.reuse else []
    basis = _basis(ledger, task, shaping, models, [*related, *lenders])
    recipe = _recipe(basis, type(task), [*related, *lenders], settings.keep)

    job = next((job for job in related if (job.command, job.recipe) == (command, recipe)), None)
    fields = {
        "task": task.name,
        "version": task.version,
        "code": code,
        "reference": reference_to(kind),
        "defined_in": None if is_built_in(kind) else definition_of(kind),
        "submitter": submitter(),
        "options": options,
        "inputs": [str(path) for path in task.paths() if path != output_of(task)],
        "output": str(output_of(task)),
        "pins": pins,
        "command": command,
        "target": target,
        "recipe": recipe,
        "queue": queue,
        "reuse": settings.reuse and str(settings.reuse),
        **settings.model_dump(
            include={"batch_size", "timeout", "allow_partial", "concurrency", "rate", "prune"}
        ),
    }
    folders = {name: local_folder(pin) for name, pin in pins.items() if pin}
    located = task.with_models({name: folder for name, folder in folders.items() if folder})
    siblings = [other for other in related if other is not job]
    return JobSpec(located, settings, fields, job, siblings, digest_value(models))


def spec_of(ledger: Ledger, job: JobRow, task: Task, settings: Settings) -> JobSpec:
    """The spec of a later step that is already recorded."""
    related = ledger.read(jobs.newest_first, target=job.target)
    siblings = [other for other in related if other.id != job.id]
    models = {name: identity_of(pin) for name, pin in job.pins.items()}
    return JobSpec(
        task, settings, job._asdict(), job, siblings, digest_value(models), is_in_chain=True
    )


def submitter() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container may run as a user that has no name.
        user = ""
    return f"{user}@{socket.gethostname()}"


def differs_only_in_code(recipe: str, other: str) -> bool:
    return recipe.partition("-")[0] == other.partition("-")[0]


def _jobs_on(ledger: Ledger, output: Path) -> list[JobRow]:
    if not (known := ledger.read(output_at, output)):
        raise InputError(
            f"--reuse {output} is no output of the ledger {ledger.name}. "
            "`batchmill status` lists its outputs."
        )
    job_ids = ledger.read(known.job_ids)
    return [job for job in ledger.read(jobs.newest_first) if job.id in job_ids]


def _basis(
    ledger: Ledger,
    task: Task,
    shaping: dict[str, Any],
    models: dict[str, Any],
    related: Sequence[JobRow],
) -> str:
    """The digest of all that shapes results, but for the code.

    Earlier releases counted the kept columns in. An output that they made goes on with its digest.
    """

    def with_kept(columns: Any) -> str:
        kept = {"keep_columns": list(columns)} if columns else {}
        return digest_value([task.name, task.version, shaping | kept, models])

    if "keep_columns" in task.options_marked(Tuning):
        ever_kept = [job.options.get("keep_columns") for job in related]
        if candidates := list(filter(None, [task.options()["keep_columns"], *ever_kept])):
            used = {job.recipe for job in related}
            used |= ledger.read(artifacts.recipes_in, str(task.output_folder()))
            bases = {recipe.partition("-")[0] for recipe in used}
            return next(filter(bases.__contains__, map(with_kept, candidates)), with_kept(()))
    return with_kept(())


def _recipe(basis: str, kind: type[Task], related: Sequence[JobRow], keep: bool) -> str:
    """The recipe of an earlier job that this code may continue, or else a new one.

    A recipe ends in the digest of the code that began it. With --keep, edited code goes on under
    the old recipe.
    """
    alike = [job for job in related if differs_only_in_code(job.recipe, basis)]
    if keep:
        alike = [job for job in alike if job.done] or alike
    code, shallow = code_digest(kind), shallow_code_digest(kind)
    # Older releases stored the shallow digest. Such a recipe passes to the first code that matches
    # it, and to no other.
    taken = {job.recipe for job in alike if job.code != shallow}
    accepted = (
        job.recipe
        for job in alike
        if keep or job.code == code or (job.code == shallow and job.recipe not in taken)
    )
    return next(accepted, f"{basis}-{code}")


def _inputs(task: Task) -> list[str]:
    return [*task.path_options(), *task.options_marked(Input)]


def _inputs_as_named(task: Task) -> dict[str, Any]:
    """The inputs as they identify a job. Editing a DataFrame or inserting a step changes none."""
    inputs = _changed(task, _inputs(task))
    for name in inputs.keys() & task.path_options():
        inputs[name] = map_paths(_as_named, inputs[name])
    if steps_before(task):
        inputs["follows"] = True
        if task.reads_rows:
            inputs["input"] = _first_inputs(task)
    return inputs


def _as_named(path: Any) -> str:
    return "data" if is_saved_copy(path) else str(path)


def _first_inputs(task: Task) -> list[str]:
    """Where the rows that come to a task begin."""
    if not (task.reads_rows and steps_before(task)):
        return [_as_named(path) for path in task.paths() if path != output_of(task)]
    return list(dict.fromkeys(path for step in steps_before(task) for path in _first_inputs(step)))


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


def _shaping(task: Task) -> list[str]:
    """The options that shape a result, apart from models."""
    others = {*_inputs(task), *task.options_marked(Tuning), *task.model_options()}
    return [name for name in task.options() if name not in others]


def _files(pin: Pin | None) -> dict[str, str] | None:
    return identity_of(pin) if pin else None


def _changed(task: Task, names: Sequence[str]) -> dict[str, Any]:
    """Defaults are left out, so that a release which adds an option invalidates nothing."""
    options, fields = task.options(), type(task).model_fields
    return {name: options[name] for name in names if getattr(task, name) != fields[name].default}


def _pin_models(task: Task, related: Sequence[JobRow], download: bool) -> dict[str, Pin | None]:
    pins: dict[str, Pin | None] = {}
    paths = [path for path in (*task.paths(), task.output_folder()) if isinstance(path, Path)]
    for option, kind in task.model_options().items():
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
