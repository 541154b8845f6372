"""The globals and the imports that some code uses, by its bytecode, which has the scopes right."""

import dis
import itertools
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple

_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")


class Import(NamedTuple):
    module: str
    level: int = 0
    names: tuple[str, ...] = ()
    """What is taken from the module."""


class Use(NamedTuple):
    names: tuple[str, ...]
    """A global, and then the attributes that are read from it."""
    is_called: bool = False
    within: Import | None = None
    """For what the code has imported itself, the module that the `names` start from."""


def uses_in(code: CodeType, outer: Mapping[str, Import] = {}) -> Iterator[Use]:
    steps = [s for s in dis.get_instructions(code) if s.opname not in ("EXTENDED_ARG", "NOP")]
    own = dict(_imports_in(steps))
    imports, found = {**outer, **own}, []
    for index, step in enumerate(steps):
        is_global = step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
        if not (is_global or step.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))):
            continue
        read = list(itertools.takewhile(lambda s: s.opname in _ATTRIBUTES, steps[index + 1 :]))
        attributes = tuple(each.argval for each in read)
        is_called = any(map(_prepares_a_call, steps[max(index - 1, 0) : index + len(read) + 1]))
        *before, name = step.argval if isinstance(step.argval, tuple) else [step.argval]
        found += [
            Use(imports[each].names, within=imports[each]) for each in before if each in imports
        ]
        if name in imports:
            found.append(Use(imports[name].names + attributes, is_called, imports[name]))
        elif is_global:
            found.append(Use((name, *attributes), is_called))
    for constant in code.co_consts:
        found += uses_in(constant, imports) if isinstance(constant, CodeType) else ()
    used = {use.within for use in found}
    yield from dict.fromkeys(found)
    # What is imported and never used is there for what importing it does.
    yield from (Use(each.names, within=each) for each in own.values() if each not in used)


def _prepares_a_call(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_METHOD", "PUSH_NULL") or "NULL" in step.argrepr


def _imports_in(steps: list[dis.Instruction]) -> Iterator[tuple[str, Import]]:
    """Each with the name that it is bound to."""
    for index, step in enumerate(steps):
        if step.opname != "IMPORT_NAME":
            continue
        level, wanted = steps[index - 2].argval, steps[index - 1].argval
        stores = (s.argval for s in steps[index:] if s.opname.startswith("STORE_"))
        bound = (name[0] if isinstance(name, tuple) else name for name in stores)
        if wanted:
            for name, alias in zip(wanted, bound, strict=False):
                yield alias, Import(step.argval, level, (name,))
        else:
            is_renamed = steps[index + 1].opname == "IMPORT_FROM"
            yield next(bound), Import(step.argval if is_renamed else step.argval.partition(".")[0])


def instructions_of(code: CodeType) -> Any:
    """What code does, wherever its lines lie, and without its docstring."""
    steps = list(dis.get_instructions(code))
    counts = itertools.accumulate(step.opname not in ("NOP", "EXTENDED_ARG") for step in steps)
    places = dict(zip([step.offset for step in steps], [0, *counts], strict=False))

    def argument(step: dis.Instruction) -> Any:
        return places.get(step.argval) if step.opcode in dis.hasjrel else _constant(step.argval)

    kept = (step for step in steps if step.opname not in ("NOP", "EXTENDED_ARG"))
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return [arguments, [[step.opname, argument(step)] for step in kept]]


def _constant(value: Any) -> Any:
    if isinstance(value, CodeType):
        return instructions_of(value)
    if isinstance(value, tuple | frozenset):
        parts = list(map(_constant, value))
        return parts if isinstance(value, tuple) else sorted(parts, key=str)
    return ascii(value)  # A literal, so this is how the source has it.


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        yield from codes_in(constant) if isinstance(constant, CodeType) else ()
