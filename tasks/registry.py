"""Finding a task by its name: installed ones, and those in a user's own file."""

import difflib
import functools
import importlib
import importlib.metadata
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from ..common.errors import InputError, describe
from ..storage.digests import digest_bytes
from .contract.task import Task, steps_before
from .watching.dependencies import as_imported

_ENTRY_POINTS = "batchmill.tasks"
_FILE_MODULE_PREFIX = "batchmill_task_"
_exports: Path | None = None


@functools.cache
def _installed() -> dict[str, importlib.metadata.EntryPoint]:
    return {entry.name: entry for entry in importlib.metadata.entry_points(group=_ENTRY_POINTS)}


def _configured() -> dict[str, type[Task]]:
    references = filter(None, os.environ.get("BATCHMILL_TASKS", "").split(","))
    return {kind.name: kind for each in references for kind in _classes_in(load_named(each))}


def _classes_in(named: type[Task] | Task) -> list[type[Task]]:
    if isinstance(named, type):
        return [named]
    return [type(named), *(kind for step in steps_before(named) for kind in _classes_in(step))]


def task_names() -> list[str]:
    return sorted({*_installed(), *_configured()})


def find_task(name: str) -> type[Task]:
    """An installed task, or one in BATCHMILL_TASKS. Workers run no others."""
    if task := _configured().get(name):
        return task
    if entry := _installed().get(name):
        task = load_task(entry.value)
        task.name = name
        return task
    close = difflib.get_close_matches(name, task_names(), n=1)
    raise InputError(
        f'No task "{name}" is installed here. '
        + (f"Did you mean {close[0]}? " if close else "")
        + "`batchmill tasks` lists them. Name your own as file.py:name, "
        "and for workers in BATCHMILL_TASKS."
    )


def resolve_task(reference: str) -> type[Task] | Task:
    """A task by its name; or a task or a chain, as file.py:name or module:name."""
    is_code = ":" in reference or reference.endswith(".py")
    return load_named(reference) if is_code else find_task(reference)


def load_task(reference: str) -> type[Task]:
    named = load_named(reference)
    return named if isinstance(named, type) else type(named)


@functools.cache
def load_named(reference: str) -> type[Task] | Task:
    """A task, or one that has its options already."""
    location, colon, name = reference.strip().rpartition(":")
    if not colon:
        raise InputError(f"Name the task too, as {reference}:my_task.")
    try:
        is_file = location.endswith(".py")
        module = _import_file(Path(location)) if is_file else _import_module(location)
    except Exception as error:
        raise InputError(f"Cannot import {location}: {describe(error)}") from error
    named = getattr(module, name, None)
    if not (isinstance(named, Task) or (isinstance(named, type) and issubclass(named, Task))):
        raise InputError(
            f"{location} has no task named {name}. "
            "Mark a function with @task, or write a subclass of batchmill.tasks.Task."
        )
    for kind in _classes_in(named):
        as_imported(kind)
    return named


def reference_to(task: type[Task]) -> str | None:
    """How another process can import a task. None for one in a notebook or a main script."""
    return None if task.__module__ == "__main__" else definition_of(task)


def definition_of(task: type[Task]) -> str | None:
    """What BATCHMILL_TASKS takes for a task. None for one in a notebook or within a function."""
    members = vars(sys.modules[task.__module__]) if task.__module__ in sys.modules else {}
    names = (name for name, member in list(members.items()) if member is task)
    name = task.__name__ if members.get(task.__name__) is task else next(names, None)
    is_file = task.__module__.startswith((_FILE_MODULE_PREFIX, "__main__"))
    file = members.get("__file__", "")
    if not name or (is_file and not file.endswith(".py")):
        return None
    return f"{os.path.abspath(file) if is_file else task.__module__}:{name}"


def export_task_files(folder: Path) -> None:
    """Let the processes that multiprocessing spawns from this one import the tasks' files.

    They inherit sys.path, and look there for the module of each function that they are given.
    """
    global _exports
    _exports = folder / f"modules-{os.getpid()}"
    _exports.mkdir(exist_ok=True)
    sys.path.append(str(_exports))


def _export(name: str, path: Path) -> None:
    if _exports:
        (_exports / f"{name}.py").write_text(
            f"import pathlib, sys, {__name__} as registry\n"
            "del sys.modules[__name__]\n"
            f"registry._import_file(pathlib.Path({str(path)!a}))\n"
        )


def _import_module(name: str) -> ModuleType:
    """The script that began a job may have imported its task from the working folder."""
    package = name.partition(".")[0]
    if importlib.util.find_spec(package) is None and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return importlib.import_module(name)


@functools.cache
def _import_file(path: Path) -> ModuleType:
    path = path.expanduser().resolve()
    name = _FILE_MODULE_PREFIX + digest_bytes(os.fsencode(path))
    if name in sys.modules:
        return sys.modules[name]
    source = path.read_bytes()
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    _export(name, path)
    sys.path.append(str(path.parent))  # The file may import its neighbours.
    # Not through cached bytecode, which misses an edit of the same size within a second.
    exec(compile(source, path, "exec"), module.__dict__)
    return module
