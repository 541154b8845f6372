"""Making a job's task from the ledger: checked, and with this machine's paths."""

import pickle
from collections.abc import Container
from typing import Any, NamedTuple

from pydantic import ValidationError

from ..common.errors import BatchmillError, InputError, WorkerFault, describe
from ..db.rows import JobRow
from ..storage.paths import remap
from ..tasks import Task, task_secrets
from ..tasks.contract.introspection import map_paths
from ..tasks.models.pins import Pin, folder_of, make_available
from ..tasks.registry import find_task, load_task, reference_to
from ..tasks.watching.dependencies import as_imported, differences, in_words
from ..tasks.watching.old.code import is_code_of
from ..tasks.watching.sending import SentValue, take_values, values_to_send

submitted_here: set[tuple[type[Task], str]] = set()
"""Each with the digest of its code. These need no check."""


class PackedClass(NamedTuple):
    definition: str | bytes
    """A reference to a task's class, or the class itself, pickled."""
    values: list[SentValue]


class TaskSpec(NamedTuple):
    task: str
    version: int
    code: str
    options: dict[str, Any]
    pins: dict[str, Pin]
    needs: dict[str, Any] | None
    secrets: dict[str, Any]

    @classmethod
    def of(cls, job: JobRow) -> "TaskSpec":
        secrets = task_secrets.given.get(job.command, {})
        return cls(
            job.task, job.version, job.code, job.options, job.pins, job.worker_needs, secrets
        )

    def without(self, names: Container[str]) -> "TaskSpec":
        """Some files need not be alike in a worker's copy."""
        if not self.needs:
            return self
        copy = {name: digest for name, digest in self.needs["copy"].items() if name not in names}
        return self._replace(needs=self.needs | {"copy": copy})

    def make_task(self, kind: type[Task], *, computes: bool = True) -> Task:
        """One that only lists records or reads results needs just the code."""
        if kind.version != self.version:
            raise WorkerFault(
                f"The job needs version {self.version} of {self.task}, and this worker has version "
                f"{kind.version}. Install the same release on both."
            )
        # A class without a reference came by value, from the very process that recorded the job.
        if reference_to(kind) and (kind, self.code) not in submitted_here:
            self._check_copy(kind, computes)
        needs = (self.needs or {}).get("secrets", {}) if computes else {}
        options = task_secrets.with_secrets(kind, self.options, needs, self.secrets)
        for name in kind.path_options():
            if name in options:
                options[name] = map_paths(remap, options[name])
        try:
            task = kind.model_validate(options)
        except (ValidationError, BatchmillError) as error:
            raise WorkerFault(
                f"The job's options do not fit {self.task} here: {describe(error)}"
            ) from error
        task.options()  # From here on, its secrets are hidden in messages.
        return task.with_models({name: folder_of(pin) for name, pin in self.pins.items()})

    def _check_copy(self, kind: type[Task], computes: bool) -> None:
        if self.needs is None:  # The job is of an earlier release.
            names = [] if is_code_of(kind, self.code) else [f": the code of {self.task}"]
        else:
            names = differences(self.needs["copy"], as_imported(kind).copy)
        if names := [in_words(name, kind) for name in names if computes or ": " in name]:
            raise WorkerFault(
                f"{', '.join(list(dict.fromkeys(names))[:3])} here differs from the job's. Restart "
                "the worker with the same, or give the job's command again."
            )

    def check_model_files(self) -> None:
        for pin in self.pins.values():
            make_available(pin)


def configured_task(job: JobRow) -> type[Task]:
    """The job's task class. A worker that lacks it has a fault; the job is not to blame."""
    try:
        return find_task(job.task)
    except InputError as error:
        raise WorkerFault(str(error)) from error


def pack_class(kind: type[Task]) -> PackedClass:
    """A task from a script or a notebook goes to our own processes alone, never through Redis."""
    if reference := reference_to(kind):
        return PackedClass(reference, values_to_send(kind))
    import cloudpickle

    # For forward references, pydantic keeps all locals of the function that defines a class, which
    # need not pickle. The class has been instantiated, so its references are resolved.
    kind.__pydantic_parent_namespace__ = None
    return PackedClass(cloudpickle.dumps(kind), values_to_send(kind))


def unpack_class(packed: PackedClass) -> type[Task]:
    definition = packed.definition
    kind = load_task(definition) if isinstance(definition, str) else pickle.loads(definition)
    take_values(kind, packed.values)
    return kind
