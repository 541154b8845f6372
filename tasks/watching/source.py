"""A module's source: the text of its functions, and which statements make which of its globals."""

import ast
import collections
import copy
import functools
import re
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CodeType

from ...storage.digests import signature_of_files
from .uses import Import, Use, codes_in, instructions_of, uses_in

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")
_CONFIGURES = re.compile(r".*seed|set_.*|config.*|register.*|use_.*|add_.*")
_parsing = threading.Lock()  # In Python 3.11, two threads that parse at once can both fail.


@dataclass(frozen=True, eq=False)
class Statement:
    """One that runs at import, with the conditions and loops that it stands in."""

    node: ast.stmt
    around: tuple[ast.expr, ...]

    @property
    def is_definition(self) -> bool:
        return isinstance(self.node, _DEFINITIONS)

    @functools.cached_property
    def text(self) -> str:
        return "\n".join(map(text_of, [*self.around, self.node]))

    @functools.cached_property
    def uses(self) -> list[Use]:
        return uses_of([*self.around, self.node])

    @property
    def lines(self) -> list[range]:
        nodes = (*self.around, self.node)
        return [range(node.lineno, (node.end_lineno or node.lineno) + 1) for node in nodes]

    @property
    def configures(self) -> bool:
        """Whether it looks as if it sets a library up, as `random.seed(0)` does."""
        match self.node:
            case ast.Expr(value=ast.Call(func=ast.Attribute(attr=name))):
                return bool(_CONFIGURES.fullmatch(name))
        return isinstance(self.node, ast.Assign)

    @property
    def is_literal(self) -> bool:
        return isinstance(self.node, ast.Assign | ast.AnnAssign) and not self.uses

    def import_of(self, name: str) -> Import | None:
        """Where a name comes from, if this statement imports it."""
        for alias in self.node.names if isinstance(self.node, ast.Import | ast.ImportFrom) else ():
            if _bound_by(alias) not in (name, "*"):
                continue
            if isinstance(self.node, ast.ImportFrom):
                taken = name if alias.name == "*" else alias.name
                return Import(self.node.module or "", self.node.level, (taken,))
            return Import(alias.name if alias.asname else name)
        return None


class SourceFile:
    def __init__(self, text: str | bytes, file: str) -> None:
        with _parsing, warnings.catch_warnings(action="ignore"):
            self._tree = ast.parse(text, file)
        self._file = file
        self.statements = list(_statements(self._tree.body, ()))
        self._makers: dict[str, list[Statement]] = collections.defaultdict(list)
        for statement in self.statements:
            for name in _names_made_by(statement):
                self._makers[name].append(statement)

    def makers_of(self, name: str) -> Sequence[Statement]:
        """The statements that bind a global, or that may change it in place."""
        return self._makers.get(name) or self._makers.get("*", ())

    @functools.cached_property
    def text(self) -> str:
        return text_of(self._tree)

    @property
    def is_plain(self) -> bool:
        """Whether only its makers can give a global its value: no registry is filled at import."""
        own = {s.node.name for s in self.statements if isinstance(s.node, _DEFINITIONS)}
        for statement in self.statements:
            if any("__name__" in ast.unparse(each) for each in statement.around):
                continue
            called = getattr(statement.node, "decorator_list", [])
            called = [statement.node.value] if isinstance(statement.node, ast.Expr) else called
            if own & set(map(_root_of, called)):
                return False
        return True

    def definition_of(self, code: CodeType) -> Function | None:
        """None if the file has been edited since it was imported."""
        place = (code.co_qualname, code.co_firstlineno)
        if instructions_of(code) not in map(instructions_of, self._compiled.get(place, ())):
            return None
        found = [
            node
            for node in self._functions
            if getattr(node, "name", "<lambda>") == code.co_name
            if code.co_firstlineno
            in (n.lineno for n in (node, *getattr(node, "decorator_list", ())))
        ]
        return found[0] if len(found) == 1 else None

    @functools.cached_property
    def _functions(self) -> list[Function]:
        return [node for node in ast.walk(self._tree) if isinstance(node, Function)]

    @functools.cached_property
    def _compiled(self) -> dict[tuple[str, int], list[CodeType]]:
        found = collections.defaultdict(list)
        for code in codes_in(_compile(self._tree, self._file)):
            found[code.co_qualname, code.co_firstlineno].append(code)
        return found


def source_in(file: str | Path | None) -> SourceFile | None:
    try:
        is_source = str(file).endswith(".py")
        return _read(Path(str(file)), signature_of_files([Path(str(file))])) if is_source else None
    except (OSError, SyntaxError, ValueError):
        return None


@functools.cache
def _read(file: Path, signature: str) -> SourceFile:
    return SourceFile(file.read_bytes(), str(file))


def source_of_cells(cells: Iterable[str], name: str) -> SourceFile | None:
    """Of a notebook's cells that have run, the last that makes a global."""
    for cell in reversed([cell for cell in cells if name in cell]):
        try:
            source = SourceFile(cell, "<cell>")
        except SyntaxError:
            continue
        if any(not isinstance(each.node, ast.Expr) for each in source.makers_of(name)):
            return source
    return None


def text_of(node: ast.AST) -> str:
    """Without comments, layout, and the docstrings of modules and functions."""
    node = copy.deepcopy(node)
    for each in ast.walk(node):
        is_documented = isinstance(each, ast.Module | ast.FunctionDef | ast.AsyncFunctionDef)
        if is_documented and ast.get_docstring(each) is not None:
            each.body = each.body[1:]
    return ast.unparse(node)


def uses_of(nodes: Sequence[ast.expr | ast.stmt]) -> list[Use]:
    body = [ast.Expr(node) if isinstance(node, ast.expr) else node for node in nodes]
    # A statement such as `break` is valid only in its place.
    loop = ast.While(ast.Constant(True), [*body, ast.Break()], [])
    return list(uses_in(_compile(ast.fix_missing_locations(ast.Module([loop], [])), "")))


def _compile(tree: ast.Module, file: str) -> CodeType:
    with _parsing, warnings.catch_warnings(action="ignore"):
        return compile(tree, file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)


def _statements(nodes: Sequence[ast.AST], around: tuple[ast.expr, ...]) -> Iterator[Statement]:
    for node in nodes:
        blocks = [getattr(node, name) for name in _BLOCKS if hasattr(node, name)]
        if isinstance(node, ast.stmt) and (isinstance(node, _DEFINITIONS) or not blocks):
            if getattr(node, "module", None) != "__future__":
                yield Statement(node, around)
            continue
        heads = [getattr(node, name, None) for name in ("test", "iter", "subject")]
        heads += [item.context_expr for item in getattr(node, "items", ())]
        for block in blocks:
            yield from _statements(block, (*around, *filter(None, heads)))


def _names_made_by(statement: Statement) -> set[str]:
    node = statement.node
    if isinstance(node, ast.Import | ast.ImportFrom):
        return set(map(_bound_by, node.names))
    if isinstance(node, _DEFINITIONS):
        declared = (each.names for each in ast.walk(node) if isinstance(each, ast.Global))
        return {node.name}.union(*declared)
    if isinstance(node, ast.Expr):
        is_method = isinstance(getattr(node.value, "func", None), ast.Attribute)
        return {_root_of(node.value)} if is_method else set()
    stored = (each for each in ast.walk(node) if isinstance(getattr(each, "ctx", None), ast.Store))
    return set(map(_root_of, stored))


def _bound_by(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _root_of(node: ast.AST) -> str:
    """The `a` of `a.b[c](d)`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""
