"""`--set STEP.OPTION=VALUE`: a chain with some of its steps' options changed."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...common.errors import InputError
from .task import Task, max_failed_of, steps_before

Make = Callable[[type[Task], dict[str, Any], dict[str, list[str]]], Task]
"""Makes a task from its class, the options that it had, and the texts that were given."""


def in_order(task: Task) -> list[Task]:
    """A task and those before it, earlier steps first."""

    def walk(step: Task) -> Iterator[Task]:
        for earlier in steps_before(step):
            yield from walk(earlier)
        yield step

    return list({id(step): step for step in walk(task)}.values())


def overridden(last: Task, assignments: Sequence[str], make: Make) -> Task:
    steps = in_order(last)
    given: dict[int, dict[str, list[str]]] = collections.defaultdict(dict)
    for assignment in assignments:
        step, option, value = _parse(assignment, steps)
        given[id(step)].setdefault(option, []).append(value)
    made: dict[int, Task] = {}
    for step in steps:
        before = [made[id(each)] for each in steps_before(step)]
        if id(step) not in given and list(map(id, before)) == list(map(id, steps_before(step))):
            made[id(step)] = step
            continue
        options = {name: getattr(step, name) for name in step.model_fields_set}
        if limit := given[id(step)].get("max_failed", [max_failed_of(step)])[-1]:
            options["max_failed"] = limit
        if before:
            name = _option_with_steps(step)
            takes_several = isinstance(options[name], tuple | list)
            options[name] = before if takes_several else before[0]
        try:
            made[id(step)] = make(type(step), options, given.get(id(step), {}))
        except InputError as error:
            raise InputError(f"--set for {step.name}: {error}") from error
    return made[id(last)]


def _option_with_steps(step: Task) -> str:
    holding = (name for name in step.path_options() if name != "output" and getattr(step, name))
    return "input" if "input" in type(step).model_fields else next(holding)


def _parse(assignment: str, steps: Sequence[Task]) -> tuple[Task, str, str]:
    target, equals, value = assignment.partition("=")
    name, dot, option = target.rpartition(".")
    if not (equals and dot):
        raise InputError(f"--set {assignment} is not of the form STEP.OPTION=VALUE.")
    numbered = list(enumerate(steps, 1))
    wanted = name.replace("_", "-")
    found = [step for n, step in numbered if wanted in (str(n), step.name.replace("_", "-"))]
    if len(found) != 1:
        listed = ", ".join(f"{number} ({step.name})" for number, step in numbered)
        problem = "several steps have that name" if found else "there is no such step"
        raise InputError(f"--set {target}: {problem}. Give the name or number of one of {listed}.")
    (step,), option = found, option.replace("-", "_")
    if option not in (fields := dict.fromkeys([*type(step).model_fields, "max_failed"])):
        raise InputError(
            f"--set {target}: {step.name} has no such option. It has {', '.join(fields)}."
        )
    if steps_before(step) and option == _option_with_steps(step):
        raise InputError(f"--set {target}: that is the step before. Change it in the chain's file.")
    return step, option, value
