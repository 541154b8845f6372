"""All the code and values that a task can reach in the user's own modules.

What is imported is followed as it is in memory. A module that only a call imports is followed
in its source, since importing it here may be slow or impossible.
"""

import ast
import copy
import dataclasses
import enum
import importlib.util
import inspect
import os
import re
import sys
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import pydantic

from ...common.secrets import hide, is_secret
from ...storage.digests import digest_value
from ..contract.task import Task
from .observing import Read, reads_at_import
from .own_code import count_as_own, is_own_namespace, own_file_of
from .source import Function, SourceFile, Statement, source_in, source_of_cells, text_of, uses_of
from .uses import Import, Use, codes_in, instructions_of, uses_in
from .values import Values

Namespace = Mapping[str, Any]
WITHOUT_SOURCE = "~"
"""In front of a digest of bytecode, which cannot be compared with one of source."""

_VARIABLE = re.compile(r"(?:environ(?:\.get\(|\[)|getenv\()'(\w+)'")
_ALL_VARIABLES = re.compile(
    r"environ\.(items|keys)\(|in (os\.)?environ\b|dict\((os\.)?environ|expandvars"
)
_PER_PROCESS = re.compile(r"\b(time|monotonic|perf_counter|uuid[14]|getpid)\(\)|\bmkdtemp\(")
_SEES_ALL_GLOBALS = ("globals", "eval", "exec")
_READS_DOCSTRINGS = {"__doc__", "getdoc"}
_SHAPES_NOTHING = {"name", "queue", "batch_size", "is_pure", "depends_on", "_abc_impl"}
_OF_A_FIELD = ("annotation", "default", "default_factory", "description", "title", "alias")
_definitions: dict[int, tuple[CodeType, Function | None]] = {}
"""As they were when first seen, whatever is saved over their files later."""


@dataclass
class Reached:
    """Digests by names such as "helpers.py: clean()". The task's own file goes unnamed."""

    code: dict[str, set[str]] = field(default_factory=dict)
    reads: set[Read] = field(default_factory=set)
    lines: set[tuple[str, int]] = field(default_factory=set)
    """Of the statements that run at import."""

    def add(self, name: str, digest: str) -> None:
        self.code.setdefault(name, set()).add(digest)


class Reach:
    def __init__(self, kind: type[Task]) -> None:
        self.shaping, self.behind_values = Reached(), Reached()
        """The second is what has made the `values`. It only tells whether two copies are alike."""
        self.values: dict[str, str] = {}
        self.links: set[str] = set()
        """Those of the `values` that only say which function, class or module a name stands for."""
        self.places: dict[str, tuple[str, str]] = {}
        """The module and the global of each value."""
        self.literals: set[str] = set()
        self.made_from: dict[str, set[Read]] = {}
        """What the statements that have made a value have read."""
        self.libraries: set[str] = set()
        self.files: set[str] = set()
        self.function_texts: list[str] = []
        self._kind, self._home = kind, kind.__module__
        self._describer = Values(self._of_code, self._is_own_class)
        self._seen: dict[Any, Any] = {}
        self._todo: list[Callable[[], object]] = []
        self._documented: dict[str, str] = {}
        self._is_called = self._reads_docstrings = False
        self._reads_all_variables = self._asks_for_subclasses = False
        self._classes: list[type] = []
        self._roots = [inspect.unwrap(each) for each in getattr(kind, "source_functions", ())]
        for base in kind.__mro__:
            if issubclass(base, Task):
                count_as_own(base.__module__)
        self._follow_task()

    @property
    def texts(self) -> set[str]:
        return self._describer.texts

    def passes_by(self, file: str, line: int) -> bool:
        """Whether a statement is known to make nothing that the task uses."""
        return file in self.files and (file, line) not in self.shaping.lines

    def _follow_task(self) -> None:
        self._is_called = True
        described = self._describer.describe(getattr(self._kind, "source_functions", self._kind))
        self.values[": the task"] = digest_value(described)
        self.links.add(": the task")
        while self._todo:
            self._is_called = False
            with self._describer.apart():
                self._todo.pop()()
            while self._asks_for_subclasses and self._classes:
                self._follow_subclasses(self._classes.pop())
        if self._reads_all_variables:
            self.shaping.reads.update(_variables_named_by(self.texts))
        for name, docstring in self._documented.items() if self._reads_docstrings else ():
            self._add_docstring(name, docstring)

    def _follow_subclasses(self, kind: type) -> None:
        name = self._name(kind.__module__, f"{kind.__qualname__}'s subclasses")
        self._add_value(name, type.__subclasses__(kind), is_link=False)

    def _once(self, key: Any, follow: Callable[..., object], *arguments: Any) -> None:
        if key not in self._seen:
            self._seen[key] = arguments  # Holding them keeps their ids from being used again.
            self._todo.append(lambda: follow(*arguments))

    def _name(self, module: str, name: str, file: object = "") -> str:
        if module == self._home:
            return f": {name}"
        suffix = "/__init__.py" if str(file).endswith("__init__.py") else ".py"
        is_named_by_path = module == "__main__" or module.startswith("batchmill_task_")
        label = (
            str(file).rpartition("/")[2] if is_named_by_path else module.replace(".", "/") + suffix
        )
        return f"{label}: {name}"

    def _name_in(self, names: Namespace, name: str) -> str:
        return self._name(str(names.get("__name__")), name, names.get("__file__", ""))

    def _is_own_class(self, kind: type) -> bool:
        module = sys.modules.get(kind.__module__)
        return is_own_namespace(vars(module) if module else {"__name__": kind.__module__})

    def _of_code(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            if is_own_namespace(vars(value)):
                self._follow_all(vars(value))
            return self._of_library(value.__name__)
        if isinstance(value, FunctionType) and is_own_namespace(value.__globals__):
            return self._of_function(value)
        if inspect.isclass(value) and self._is_own_class(value):
            return self._of_class(value)
        wrapped = getattr(value, "__wrapped__", None) or getattr(value, "func", None)
        overloads = (
            list(getattr(value, "registry", {}).values()) if inspect.isfunction(value) else []
        )
        self._describer.lacks_value |= bool(getattr(value, "__closure__", None))
        if inspect.isroutine(value) and wrapped:
            return self._describer.describe([wrapped, *overloads])
        name = getattr(value, "__qualname__", type(value).__qualname__)
        return [self._of_library(getattr(value, "__module__", None) or ""), name]

    def _of_library(self, module: str) -> str:
        """Only its package, since libraries move their code about."""
        self.libraries.add(package := module.partition(".")[0])
        return package

    def _of_function(self, function: FunctionType) -> Any:
        code, names = function.__code__, function.__globals__
        name = self._name_in(names, f"{code.co_qualname}()")
        self._once(("function", id(function)), self._follow_function, function, name)
        self._note_docstring(name, function.__doc__, is_passed_on=not self._is_called)
        defaults = inspect.signature(function, follow_wrapped=False).parameters.values()
        held = {each.name: each.default for each in defaults if each.default is not each.empty}
        if function in self._roots:  # Its options count by their values.
            held = {n: default for n, default in held.items() if n not in self._kind.model_fields}
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            held[variable] = _content_of(cell)
        # A lambda has no name to tell it from its neighbours.
        text = self._text_of(function) if code.co_name == "<lambda>" else None
        return [name, text, self._describer.of_named((held | vars(function)).items())]

    def _follow_function(self, function: FunctionType, name: str) -> None:
        code, names, text = function.__code__, function.__globals__, self._text_of(function)
        definition = _definition_of(code)
        self.files.add(code.co_filename)
        self.function_texts.append(str(text))
        self.shaping.add(
            name, digest_value(text) if definition else WITHOUT_SOURCE + digest_value(text)
        )
        self.shaping.reads.update(Read("variable", each) for each in _VARIABLE.findall(str(text)))
        self._reads_all_variables |= bool(_ALL_VARIABLES.search(str(text)))
        for each in codes_in(code):
            self._asks_for_subclasses |= "__subclasses__" in each.co_names
            self._reads_docstrings |= not _READS_DOCSTRINGS.isdisjoint(each.co_names)
            self.texts.update(c for c in each.co_consts if isinstance(c, str) and len(c) < 256)
        decorators = getattr(self._without_settings(definition, function), "decorator_list", [])
        self._follow_uses(names, [*uses_in(code), *uses_of(decorators)])
        annotations = dict(function.__annotations__)
        for option in self._kind.model_fields if function in self._roots else ():
            annotations.pop(option, None)
        if annotations:
            self._add_value(f"{name} annotations", annotations, is_link=True)

    def _text_of(self, function: FunctionType) -> Any:
        definition = self._without_settings(_definition_of(function.__code__), function)
        return text_of(definition) if definition else instructions_of(function.__code__)

    def _without_settings(self, node: Function | None, function: FunctionType) -> Function | None:
        """Without @task, whose batch size or queue shapes nothing, and without the options."""
        if node is None or isinstance(node, ast.Lambda):
            return node
        node = copy.copy(node)
        is_task = re.compile(r"(\w+\.)*task\b").match
        node.decorator_list = [d for d in node.decorator_list if not is_task(ast.unparse(d))]
        if function in self._roots:
            every = [*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs]
            kept = [each for each in every if each.arg not in self._kind.model_fields]
            node.args = ast.arguments([], kept, None, [], [], None, [])
        return node

    def _of_class(self, kind: Any) -> Any:
        if "source_functions" in vars(kind):  # Another step, whose function may be called.
            return self._describer.describe(kind.source_functions)
        module = sys.modules.get(kind.__module__)
        name = self._name(kind.__module__, kind.__qualname__, getattr(module, "__file__", ""))
        self._once(("class", id(kind)), self._follow_class, kind, name)
        is_schema = issubclass(kind, pydantic.BaseModel | enum.Enum) or not self._is_called
        if not issubclass(kind, Task):
            self._note_docstring(name, vars(kind).get("__doc__"), is_passed_on=is_schema)
        return name

    def _follow_class(self, kind: Any, name: str) -> None:
        self._is_called = True
        members = {n: each for n, each in vars(kind).items() if _is_written_by_hand(kind, n, each)}
        if issubclass(kind, Task):
            members = {n: each for n, each in members.items() if n not in _SHAPES_NOTHING}
            members["options"] = [each.annotation for each in kind.model_fields.values()]
            members["options"] = [each for each in members["options"] if self._is_own_type(each)]
        else:
            members["fields"] = _fields_of(kind)
            self._classes.append(kind)
        if any(base.__name__ == "BaseSettings" for base in kind.__mro__):
            prefix = getattr(kind, "model_config", {}).get("env_prefix", "")
            fields = {prefix + name for name in getattr(kind, "model_fields", ())}
            self.shaping.reads.update(_variables_named_by(fields))
        private = getattr(kind, "__private_attributes__", {})
        members["private"] = {
            n: (each.default, each.default_factory) for n, each in private.items()
        }
        members["bases"] = kind.__bases__
        self._add_value(f"{name} class", dict(sorted(members.items())), is_link=False)
        if self._describer.lacks_value and (module := sys.modules.get(kind.__module__)):
            self._follow_makers(vars(module), kind.__qualname__.partition(".")[0])

    def _is_own_type(self, annotation: Any) -> bool:
        own = inspect.isclass(annotation) and self._is_own_class(annotation)
        return own or any(map(self._is_own_type, getattr(annotation, "__args__", ())))

    def _note_docstring(self, name: str, docstring: Any, *, is_passed_on: bool) -> None:
        """A library may read that of anything that it is given, as a prompt."""
        if isinstance(docstring, str):
            self._documented[name] = docstring
            if is_passed_on:
                self._add_docstring(name, docstring)

    def _add_docstring(self, name: str, docstring: str) -> None:
        self.shaping.add(f"{name} docstring", self._describer.digest(inspect.cleandoc(docstring)))

    def _add_value(self, name: str, value: Any, *, is_link: bool) -> None:
        digest = self._describer.digest(value)
        self.values[name] = digest_value(sorted({digest, self.values.get(name, digest)}))
        self.links.update([name] if is_link else ())

    def _follow_uses(self, names: Namespace, uses: Iterable[Use]) -> None:
        for use in uses:
            if use.within:
                module = _absolute(use.within, str(names.get("__package__") or ""))
                self._follow_source(self.shaping, module, use.names)
            elif use.names[0] in names:
                self._once((id(names), *use), self._follow_global, names, use)
            elif use.names[0] in _SEES_ALL_GLOBALS:
                self._follow_all(names)

    def _follow_all(self, names: Namespace) -> None:
        self._follow_uses(names, [Use((name,), is_called=True) for name in list(names)])

    def _follow_global(self, names: Namespace, use: Use) -> None:
        root, *rest = use.names
        if root.startswith("__") and root.endswith("__") and root != "__doc__":
            return
        value, path = names[root], [root]
        if isinstance(value, ModuleType) and is_own_namespace(vars(value)) and rest:
            self._add_value(self._name_in(names, root), value.__name__, is_link=True)
            if rest[0] in vars(value):
                self._follow_uses(vars(value), [use._replace(names=tuple(rest))])
                return
        while rest and _holds_as_data(value, rest[0]):
            path.append(rest.pop(0))
            value = getattr(value, path[-1])
        if is_secret(path[-1], value):
            hide(value if isinstance(value, str) else "")
            return
        if isinstance(value, Task) and not rest:
            return
        is_code = (
            inspect.isroutine(value) or inspect.isclass(value) or isinstance(value, ModuleType)
        )
        self._is_called = is_code and (use.is_called or bool(rest))
        name = self._name_in(names, ".".join(path))
        if not is_code and (steady := self._steady_part(value, names, root)) is not value:
            self._add_value(name, steady, is_link=True)
            self._follow_makers(names, root)
            return
        self._add_value(name, value, is_link=is_code)
        if self._describer.lacks_value or isinstance(value, ModuleType):
            self._follow_makers(names, root)
        elif not is_code:
            self.places[name] = (str(names.get("__name__")), root)
            self._follow_source(self.behind_values, str(names.get("__name__")), (root,))
            origin, makers = _makers_of(names, root)
            self.literals.update([name] if makers and all(m.is_literal for m in makers) else ())
            file = str(origin.get("__file__"))
            self.made_from[name] = {r for m in makers for r in reads_at_import(file, m.lines)}

    def _steady_part(self, value: Any, names: Namespace, name: str) -> Any:
        """Some values differ in each process: a start time, or a pattern joined from a set."""
        origin, makers = _makers_of(names, name)
        if isinstance(value, str | float | int | PurePath | uuid.UUID):
            return None if any(_PER_PROCESS.search(each.text) for each in makers) else value
        used = (origin.get(use.names[0]) for each in makers for use in each.uses)
        if isinstance(value, re.Pattern) and any(isinstance(u, set | frozenset) for u in used):
            return ["".join(sorted(str(value.pattern))), value.flags]
        return value

    def _follow_makers(self, names: Namespace, name: str) -> None:
        """For what has no value to go by: the code that has made it, and what that has read."""
        file = names.get("__file__")
        source = source_in(file) if file else source_of_cells(names.get("In", ()), name)
        is_library = isinstance(names.get(name), ModuleType)
        for statement in source.makers_of(name) if source else ():
            if origin := statement.import_of(name):
                module = sys.modules.get(_absolute(origin, str(names.get("__package__") or "")))
                if origin.names and module and is_own_namespace(vars(module)):
                    key = ("makers", id(module), origin.names[0])
                    self._once(key, self._follow_makers, vars(module), origin.names[0])
            elif statement.is_definition and not inspect.isclass(names.get(name)):
                defined = getattr(statement.node, "name", name)
                self._follow_uses(
                    names, [Use((defined,), is_called=True)] if defined != name else []
                )
            elif statement.configures or not is_library:
                self._add_statement(self.shaping, self._name_in(names, name), statement, file)
                self._follow_uses(names, statement.uses)

    def _add_statement(self, into: Reached, name: str, statement: Statement, file: object) -> None:
        into.add(name, digest_value(statement.text))
        into.lines.update((str(file), line) for lines in statement.lines for line in lines)
        into.reads.update(reads_at_import(str(file), statement.lines))
        into.reads.update(Read("variable", each) for each in _VARIABLE.findall(statement.text))

    def _follow_source(self, into: Reached, module: str, path: Sequence[str]) -> None:
        """Of a global and its attributes, or without a `path`, of a whole module."""
        self._once((id(into), module, *path), self._follow_in_source, into, module, path)

    def _follow_in_source(self, into: Reached, module: str, path: Sequence[str]) -> None:
        if path and own_file_of(inner := f"{module}.{path[0]}"):
            self._follow_source(into, inner, path[1:])
        file = own_file_of(module)
        if not (source := source_in(file)):
            self._of_library(module)
            return
        self.files.add(str(file))
        package = module if str(file).endswith("__init__.py") else module.rpartition(".")[0]
        if not path or (into is self.shaping and not source.is_plain):
            self._follow_whole_source(into, module, package, source, file)
        elif not is_secret(path[0], ""):
            for statement in source.makers_of(path[0]):
                if origin := statement.import_of(path[0]):
                    into.add(self._name(module, path[0], file), digest_value(list(origin)))
                    self._follow_source(
                        into, _absolute(origin, package), (*origin.names, *path[1:])
                    )
                else:
                    self._add_statement(into, self._name(module, path[0], file), statement, file)
                    self._follow_uses_in_source(into, module, package, statement.uses)

    def _follow_whole_source(
        self, into: Reached, module: str, package: str, source: SourceFile, file: object
    ) -> None:
        for statement in source.statements:
            self._add_statement(into, self._name(module, "its code", file), statement, file)
            if not isinstance(statement.node, ast.Import | ast.ImportFrom):
                self._follow_uses_in_source(into, module, package, statement.uses)
        into.add(self._name(module, "its code", file), digest_value(source.text))

    def _follow_uses_in_source(
        self, into: Reached, module: str, package: str, uses: Iterable[Use]
    ) -> None:
        for use in uses:
            within = _absolute(use.within, package) if use.within else module
            sees_all = not use.within and use.names[0] in _SEES_ALL_GLOBALS
            self._follow_source(into, within, () if sees_all else use.names)


def _makers_of(names: Namespace, name: str) -> tuple[Namespace, Sequence[Statement]]:
    """With the module that they are in, which another may have imported the global from."""
    makers = source.makers_of(name) if (source := source_in(names.get("__file__"))) else ()
    if len(makers) == 1 and (origin := makers[0].import_of(name)) and origin.names:
        module = sys.modules.get(_absolute(origin, str(names.get("__package__") or "")))
        if module and vars(module) is not names and is_own_namespace(vars(module)):
            return _makers_of(vars(module), origin.names[0])
    return names, makers


def _definition_of(code: CodeType) -> Function | None:
    if id(code) not in _definitions:
        source = source_in(code.co_filename)
        _definitions[id(code)] = code, source and source.definition_of(code)
    return _definitions[id(code)][1]


def _variables_named_by(texts: Iterable[str]) -> list[Read]:
    """For code that goes through all of them: those that it has the name or a prefix of."""
    names = {name.upper() for text in texts for name in (text, *re.findall(r"\$\{?(\w+)", text))}
    prefixes = tuple(name for name in names if len(name) > 1 and name.endswith("_"))
    found = (
        name for name in os.environ if name.upper() in names or name.upper().startswith(prefixes)
    )
    return [Read("variable", name) for name in found]


def _absolute(origin: Import, package: str) -> str:
    try:
        return importlib.util.resolve_name("." * origin.level + origin.module, package)
    except ImportError:
        return ""


def _content_of(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # It is yet to be assigned.
        return None


def _holds_as_data(holder: Any, name: str) -> bool:
    """Whether reading the attribute can involve nothing else of its holder."""
    if isinstance(holder, ModuleType | enum.EnumType) or inspect.isroutine(holder):
        return False
    held = getattr(holder, "__dict__", {})
    if name not in held or callable(held[name]) or hasattr(held[name], "__get__"):
        return False
    return not hasattr(inspect.getattr_static(type(holder), name, None), "__set__")


def _is_written_by_hand(kind: type, name: str, member: Any) -> bool:
    """Dataclasses, enums and Pydantic add members of their own, which change between releases."""
    code = (
        getattr(inspect.unwrap(getattr(member, "__func__", member)), "__code__", None)
        if inspect.isroutine(member)
        else None
    )
    if code:
        return "__create_fn__" not in code.co_qualname and is_own_namespace(_globals_of(member))
    is_internal = (name.startswith("_") and name.endswith("_")) or name in (
        "model_config",
        "_abc_impl",
    )
    return not (
        is_internal or (inspect.isdatadescriptor(member) and not isinstance(member, property))
    )


def _globals_of(member: Any) -> Namespace:
    return inspect.unwrap(getattr(member, "__func__", member)).__globals__


def _fields_of(kind: Any) -> Any:
    if issubclass(kind, enum.Enum):
        return {name: member.value for name, member in kind.__members__.items()}
    if issubclass(kind, pydantic.BaseModel):
        fields = {
            name: [*(getattr(each, n) for n in _OF_A_FIELD), each.metadata, each.json_schema_extra]
            for name, each in kind.model_fields.items()
        }
        return [fields, dict(kind.model_config)]
    if dataclasses.is_dataclass(kind):
        each_field = dataclasses.fields(kind)
        return [(each.name, each.type, each.default, each.default_factory) for each in each_field]
    return vars(kind).get("__annotations__")
