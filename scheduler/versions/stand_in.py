"""A version's task without its code: enough to list its records, and to read and write results."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import create_model

from ...common.errors import BatchmillError, JobError
from ...tasks import Task
from ...tasks.models.pins import local_folder
from ...tasks.reading import ReadsImages
from ...tasks.registry import find_task
from ...tasks.rows.function import FunctionTask
from ...tasks.rows.parameters import KINDS, REQUIRED, Parameter


def described(task: Task) -> dict[str, Any] | None:
    """None for a task that is no function."""
    if not isinstance(task, FunctionTask):
        return None
    names = {kind: name for name, kind in KINDS.items()}
    parameters = [
        [each.name, names.get(each.kind), each.default is REQUIRED] for each in task.arguments()
    ]
    known = {"made": task.made_columns(), "is_pure": task.is_pure, "format_": task.shard_format}
    return {"parameters": parameters, **known}


def task_of(step: Mapping[str, Any], before: Sequence[Task] = ()) -> Task | None:
    """None for a class of the user's, or a function that an earlier release has run."""
    job = step["job"]
    if step["function"]:
        kind = _function_like(job, **step["function"])
    elif job["defined_in"] or job["code"]:
        return None
    else:
        try:
            kind = find_task(job["task"])
        except BatchmillError:
            return None
    task = kind.model_validate(job["options"])
    vars(task)["_steps_before"] = tuple(before)
    folders = {name: local_folder(pin) for name, pin in job["pins"].items() if pin}
    own = task.model_options(vars(task))
    return task.with_models({name: at for name, at in folders.items() if at and name in own})


def reader_of(step: Mapping[str, Any]) -> Task:
    """A task to read a version's results with. One of a user's class gives them as they are."""
    job = step["job"]
    if task := task_of(step):
        return task
    if {"as_text", "keep_columns", "shard_size", "id_column"} <= job["options"].keys():
        return _function_like(job, [], None, is_pure=False).model_validate(job["options"])
    kind = create_model(job["task"], __base__=Task, output=(Path, ...))
    kind.name = job["task"]
    return kind.model_validate({"output": job["output"]})


def _function_like(
    job: Mapping[str, Any],
    parameters: Sequence[Any],
    made: Sequence[str] | None,
    is_pure: bool,
    format_: str = "parquet",
) -> type[Task]:
    class StandIn(FunctionTask, ReadsImages):
        source_functions = (_compute_nothing,)
        function = staticmethod(_compute_nothing)

        @property
        def shard_format(self) -> str:
            return format_

        def made_columns(self) -> Sequence[str] | None:
            return made

    own = {name: (Any, None) for name in job["options"] if name not in StandIn.model_fields}
    kind: Any = create_model(job["task"], __base__=StandIn, **own)  # pyright: ignore
    kind.name, kind.version, kind.queue, kind.is_pure = job["task"], job["version"], "cpu", is_pure
    kind._only_stands_in = True
    kind._options, kind._load_options = [], []
    kind._parameters = [
        Parameter(name, KINDS.get(kind_name), REQUIRED if is_required else None)
        for name, kind_name, is_required in parameters
    ]
    return kind


def _compute_nothing(*_: Any) -> None:
    raise JobError("The version lacks a row's result, and is restored without its code.")
