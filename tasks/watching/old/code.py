"""The digest of a task's own file, as the releases of schemas 0001 and 0004 made it."""

import ast
import functools
import inspect
import re
import sys
import threading
from pathlib import Path
from typing import Any

from ....storage.digests import digest_value
from ...contract.introspection import is_built_in
from ...contract.task import Task
from .values import UsedValues, bytecode

_parsing = threading.Lock()  # In Python 3.11, two threads that parse at once can both fail.
_Definition = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_TASK = re.compile(r"(\w+\.)*task\b").match


def code_digest(task: type[Task]) -> str:
    """Changes with the code of a user's task, but not with comments, docstrings or layout.

    Built-in tasks give none: they raise their `version` when their results change.
    """
    digest = _digest_definitions(task)
    if "source_functions" not in vars(task):
        return digest
    # A worker imports a file afresh, so only the globals' first values count. A script's
    # globals are sent to the workers with their current values, so those count.
    of_globals = _digest_globals if task.__module__ == "__main__" else _digest_first_globals
    return f"{digest}.{of_globals(task)}"


def is_code_of(task: type[Task], digest: str) -> bool:
    """Whether a worker's copy of a task has the code of a job's digest.

    The globals' part is ignored, since a device or a folder may rightly differ on a worker.
    """
    return digest.partition(".")[0] in (_digest_definitions(task), shallow_code_digest(task))


def _digest_definitions(task: type[Task]) -> str:
    values = list(map(_values_of, _own_classes(task)))
    shallow = shallow_code_digest(task)
    return digest_value([shallow, values]) if any(values) else shallow


def _digest_globals(task: Any) -> str:
    """A digest of the values of a function's globals, which the source does not show.

    They may come from a file, a flag or a later assignment.
    """
    used = UsedValues(task, with_code=False)
    return digest_value([used.of_function(inspect.unwrap(f)) for f in task.source_functions])


_digest_first_globals = functools.cache(_digest_globals)


@functools.cache
def shallow_code_digest(task: type[Task]) -> str:
    """A digest of the task's source alone, without the values that its names refer to.

    Jobs from ledger schema 0001 have only this digest.
    """
    classes = _own_classes(task)
    return digest_value([_code_of(base) for base in classes]) if classes else ""


def _values_of(task: type) -> Any:
    """What affects the task beyond its class's source: functions, closures and import aliases."""
    if functions := vars(task).get("source_functions"):
        used = UsedValues(task)
        return [
            [_lines_of(each), used.of_closure(inspect.unwrap(each))]
            if _lines_of(each)
            else used.of_function(each)
            for each in functions
        ]
    return _renamed_imports(task) if _file_of(task) else UsedValues(task).of_class()


@functools.cache
def _lines_of(function: Any) -> list[str]:
    """The source of a @task function and of what it uses, as it was when first imported.

    Empty for a function that has no file or no name.
    """
    function = inspect.unwrap(function)
    file = _file_of(function) if inspect.isfunction(function) else None
    if not (file and function.__name__.isidentifier()):
        return []
    module = _parse(file)
    for node in ast.walk(module):
        # Drop @task itself: its batch size or queue affects no result.
        if isinstance(node, _FUNCTIONS):
            node.decorator_list = [d for d in node.decorator_list if not _TASK(ast.unparse(d))]
    lines = _definitions(module, function.__name__, (ast.ClassDef, *_FUNCTIONS))
    return lines + _imports_used_by(lines, module)


def _own_classes(task: type[Task]) -> list[type]:
    return [base for base in task.__mro__ if issubclass(base, Task) and not is_built_in(base)]


def _file_of(task: Any) -> Path | None:
    file = getattr(sys.modules.get(task.__module__), "__file__", None)
    return Path(file) if file and Path(file).suffix == ".py" and Path(file).is_file() else None


def _parse(file: Path) -> ast.Module:
    with _parsing:
        return ast.parse(file.read_bytes())


def _code_of(task: type) -> Any:
    if "source_functions" in vars(task):
        return None
    if file := _file_of(task):
        return _definitions(_parse(file), task.__name__, (ast.ClassDef, ast.FunctionDef))
    methods = [member for member in vars(task).values() if inspect.isfunction(member)]
    return [bytecode(method.__code__) for method in methods]  # A notebook has no file.


@functools.cache
def _renamed_imports(task: type) -> list[str]:
    file = _file_of(task)
    return _imports_used_by(_code_of(task), _parse(file)) if file else []


def _imports_used_by(lines: list[str], module: ast.Module) -> list[str]:
    """The import aliases that these lines use.

    With `from a import b as c`, the lines alone do not show what `c` is.
    """
    nodes, words = ast.walk(module), set(re.findall(r"\w+", " ".join(lines)))
    aliases = [alias for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names]
    return sorted(ast.unparse(alias) for alias in aliases if alias.asname in words)


def _definitions(module: ast.Module, name: str, kinds: tuple[type[_Definition], ...]) -> list[str]:
    """The source of a definition, and of all in its file that it uses, however indirectly."""
    for node in ast.walk(module):
        if isinstance(node, kinds):
            node.body = [line for line in node.body if not _is_docstring(line)]
    defined: dict[str, list[ast.AST]] = {}
    for statement in module.body:
        nodes = [statement] if hasattr(statement, "name") else ast.walk(statement)
        assigns = isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign)
        for node in nodes:
            if isinstance(node, kinds):
                defined.setdefault(node.name, []).append(node)
            elif assigns and isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined.setdefault(node.id, []).append(statement)
    if name not in defined:
        defined[name] = [n for n in ast.walk(module) if getattr(n, "name", None) == name]
    used, wanted = [], [name]
    while wanted:
        for definition in defined.pop(wanted.pop(), []):
            used.append(ast.unparse(definition))
            wanted += [node.id for node in ast.walk(definition) if isinstance(node, ast.Name)]
    return sorted(used)


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
