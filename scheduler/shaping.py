"""All that shapes a task's results, but for the user's code and what that reads."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..db import Ledger, artifacts
from ..db.rows import JobRow
from ..storage.digests import digest_files, digest_value
from ..tasks import Input, Task, Tuning
from ..tasks.models.pins import Pin, identity_of


class Shaping:
    def __init__(self, task: Task, pins: Mapping[str, Pin | None]) -> None:
        self.task, options = task, task.options()
        self.options = {name: options[name] for name in shaping_options(task)}
        self.given = not_at_default(task, self.options)
        self.files = digest_files(files) if (files := task.shaping_files()) else None
        self.models = {n: identity_of(pin) if pin else options[n] for n, pin in pins.items()}

    def has_models_of(self, job: JobRow) -> bool:
        """And its task, of its version."""
        theirs = {name: identity_of(pin) for name, pin in job.pins.items() if pin}
        return (job.task, job.version, theirs) == (self.task.name, self.task.version, self.models)

    def basis(self, **further: Any) -> str:
        """The first part of a recipe."""
        given = self.given | ({"files": self.files} if self.files else {}) | further
        return digest_value([self.task.name, self.task.version, given, self.models])

    def basis_in_use(self, ledger: Ledger, jobs: Sequence[JobRow]) -> str:
        """Earlier releases counted the kept columns in. An output of theirs goes on that way."""
        task = self.task
        if "keep_columns" in task.options_marked(Tuning):
            ever_kept = [job.options.get("keep_columns") for job in jobs]
            if candidates := list(filter(None, [task.options()["keep_columns"], *ever_kept])):
                used = {job.recipe for job in jobs}
                used |= ledger.read(artifacts.recipes_in, str(task.output_folder()))
                bases = {recipe.partition("-")[0] for recipe in used}
                old = (self.basis(keep_columns=list(columns)) for columns in candidates)
                return next(filter(bases.__contains__, old), self.basis())
        return self.basis()


def input_options(task: Task) -> list[str]:
    return [*task.path_options(), *task.options_marked(Input)]


def shaping_options(task: Task) -> list[str]:
    """Apart from models."""
    others = {*input_options(task), *task.options_marked(Tuning), *task.model_options(vars(task))}
    return [name for name in task.options() if name not in others and not task.is_secret(name)]


def not_at_default(task: Task, names: Iterable[str]) -> dict[str, Any]:
    """Defaults are left out, so that a release which adds an option invalidates nothing."""
    options, fields = task.options(), type(task).model_fields
    return {name: options[name] for name in names if getattr(task, name) != fields[name].default}
