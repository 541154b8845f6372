"""The columns that a function returns, where its source shows them all."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


def returned_columns(function: Any) -> list[str] | None:
    """None unless each `return` and `yield` spells out its dicts."""
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):
        return None
    is_wrapped = (
        hasattr(function, "__wrapped__") or definition.__dict__.get("name") != function.__name__
    )
    names = [name for value in _returned(definition) for name in _keys_of(value)]
    return None if is_wrapped or None in names else list(dict.fromkeys(filter(None, names)))


def _returned(node: ast.AST) -> Iterator[ast.AST | None]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return | ast.Yield | ast.YieldFrom):
            yield child.value
        elif not isinstance(child, _SCOPES):
            yield from _returned(child)


def _keys_of(value: ast.AST | None) -> list[str | None]:
    """None stands for keys that only running it would tell."""
    match value:
        case None | ast.Call(func=ast.Name(id="Drop")):
            return []
        case ast.Dict(keys=keys):
            return [str(key.value) if isinstance(key, ast.Constant) else None for key in keys]
        case ast.IfExp(body=one, orelse=other):
            return _keys_of(one) + _keys_of(other)
        case ast.ListComp(elt=item) | ast.GeneratorExp(elt=item):
            return _keys_of(item)
        case ast.List(elts=items):
            return [key for item in items for key in _keys_of(item)]
    return [None]
