"""Making a job's task from the ledger: checked, and with this machine's paths."""

import pickle
from typing import Any, NamedTuple

from pydantic import ValidationError

from ..common.errors import BatchmillError, InputError, WorkerFault, describe
from ..db.rows import JobRow
from ..storage.paths import remap
from ..tasks import Task
from ..tasks.contract.code import is_code_of
from ..tasks.contract.introspection import map_paths
from ..tasks.models.pins import Pin, folder_of, make_available
from ..tasks.registry import find_task, load_task, reference_to

PackedClass = str | bytes
"""A reference to a task's class, or the class itself, pickled."""


class TaskSpec(NamedTuple):
    task: str
    version: int
    code: str
    options: dict[str, Any]
    pins: dict[str, Pin]

    @classmethod
    def of(cls, job: JobRow) -> "TaskSpec":
        return cls(job.task, job.version, job.code, job.options, job.pins)

    def make_task(self, kind: type[Task]) -> Task:
        if kind.version != self.version:
            raise WorkerFault(
                f"The job needs version {self.version} of {self.task}, and this worker has version "
                f"{kind.version}. Install the same release on both."
            )
        # A class without a reference came by value, from the very process that recorded the job.
        if reference_to(kind) and not is_code_of(kind, self.code):
            raise WorkerFault(
                f"The code of {self.task} here differs from the job's. Restart the worker with the "
                "same file, or give the job's command again."
            )
        options = dict(self.options)
        for name in kind.path_options():
            if name in options:
                options[name] = map_paths(remap, options[name])
        try:
            task = kind.model_validate(options)
        except (ValidationError, BatchmillError) as error:
            raise WorkerFault(
                f"The job's options do not fit {self.task} here: {describe(error)}"
            ) from error
        return task.with_models({name: folder_of(pin) for name, pin in self.pins.items()})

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
        return reference
    import cloudpickle

    # For forward references, pydantic keeps all locals of the function that defines a class, which
    # need not pickle. The class has been instantiated, so its references are resolved.
    kind.__pydantic_parent_namespace__ = None
    return cloudpickle.dumps(kind)


def unpack_class(packed: PackedClass) -> type[Task]:
    return load_task(packed) if isinstance(packed, str) else pickle.loads(packed)
