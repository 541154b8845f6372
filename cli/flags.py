"""Flags from the fields of a Pydantic model, and the flags that many commands share."""

import copy
import json
import types
from collections.abc import Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import click

from ..common.errors import InputError, flag
from ..common.secrets import masked

if TYPE_CHECKING:
    from pydantic import BaseModel

Model = TypeVar("Model", bound="BaseModel")

ledger_flag = click.option(
    "--ledger", metavar="URL", help="SQLAlchemy URL or SQLite file.  [default: BATCHMILL_LEDGER]"
)
broker_flag = click.option(
    "--broker", metavar="URL", help="Redis URL.  [default: BATCHMILL_BROKER, else local Redis]"
)
json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
workers_flag = click.option(
    "--workers",
    type=click.IntRange(min=0),
    metavar="N",
    help="Worker children; 0 works in this process.  [default: one per GPU, or per core]",
)
helpers_flag = click.option(
    "--helpers",
    type=click.IntRange(min=0),
    metavar="N",
    help="Processes that decode and encode for each child; 0 leaves that to the child.  "
    "[default: BATCHMILL_HELPERS, else as many as the model needs]",
)
set_flag = click.Option(
    ["--set", "assignments"],
    multiple=True,
    metavar="STEP.OPTION=VALUE...",
    help="Change an option of one step, which is given by its name or its number.",
)
job_argument = click.argument("job_id", metavar="[JOB]", type=int, required=False)

_METAVARS = {int: "N", float: "NUMBER", Path: "PATH", dict: "JSON"}


def flags_of(model: "type[BaseModel]") -> list[click.Option]:
    """Values stay text here. The model converts and checks them."""
    options = []
    for name, field in model.model_fields.items():
        kind = _bare(field.annotation)
        is_list = (get_origin(kind) or kind) in (list, tuple, set)
        item = _bare(next(iter(get_args(kind)), str)) if is_list else kind
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        note = "  [required]" if field.is_required() else ""
        if default not in (None, False, "", [], ()):
            shown = default.value if isinstance(default, Enum) else masked(name, default)
            note = f"  [default: {shown}]"
        settings: dict[str, Any] = {"default": None, "help": (field.description or "") + note}
        declared = flag(name)
        if kind is bool:
            settings["is_flag"] = True
            declared += "" if default is False else f"/{flag('no_' + name)}"
        elif get_origin(item) is Literal:
            settings["type"] = click.Choice(get_args(item))
        else:
            settings["type"] = json.loads if (get_origin(item) or item) is dict else _Text(item)
            metavar = _METAVARS.get(get_origin(item) or item, "TEXT")
            settings["metavar"] = f"{metavar}..." if is_list else metavar
        options.append(click.Option([name, declared], multiple=is_list, **settings))
    return options


def out_of_the_way(ours: click.Parameter, theirs: Sequence[click.Parameter]) -> click.Parameter:
    """A task's option keeps its name. Our flag of that name then gets "batchmill-" in front."""
    if not any(ours.name == each.name or {*ours.opts} & {*each.opts} for each in theirs):
        return ours
    renamed = copy.copy(ours)
    renamed.name = f"batchmill_{ours.name}"
    renamed.opts = [f"--batchmill-{name.removeprefix('--')}" for name in ours.opts]
    return renamed


def build(model: type[Model], values: Mapping[str, Any]) -> Model:
    given = {name: values[name] for name in model.model_fields if values[name] not in (None, ())}
    return _validated(model, given)


def _validated(model: type[Model], given: Mapping[str, Any]) -> Model:
    from pydantic import ValidationError

    try:
        return model.model_validate(given)
    except ValidationError as error:
        raise InputError(" ".join(map(_explain, error.errors()))) from error


def rebuild(
    model: type[Model], options: Mapping[str, Any], texts: Mapping[str, Sequence[str]]
) -> Model:
    """With some `options` replaced by `texts`, which are read as the options' flags would be."""
    values = dict(options)
    for option in (option for option in flags_of(model) if option.name in texts):
        name = option.name or ""
        try:
            read = [option.type(text, option) for text in texts[name]]
        except click.BadParameter as error:
            raise InputError(f"{flag(name)}: {error.message}") from error
        values[name] = read if option.multiple else read[-1]
    return _validated(model, values)


def respell(arguments: Sequence[str], options: Sequence[click.Parameter]) -> list[str]:
    """Take --save_dir for --save-dir, and --input a b for --input a --input b."""
    known = {name: option for option in options for name in (*option.opts, *option.secondary_opts)}
    respelled: list[str] = []
    current, awaits_value = None, False
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if awaits_value:
            respelled.append(argument)
            awaits_value = False
        elif name.startswith("--"):
            name = name.replace("_", "-")
            current = known.get(name)
            respelled.append(name + equals + value)
            awaits_value = bool(current) and not (equals or getattr(current, "is_flag", False))
        elif current and current.multiple and not argument.startswith("-"):
            respelled += [current.opts[0], argument]
        else:
            respelled.append(argument)
    return respelled


class _Text(click.types.StringParamType):
    def __init__(self, kind: Any) -> None:
        self._kind = kind

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> Any:
        return click.Path().shell_complete(ctx, param, incomplete) if self._kind is Path else []


def _bare(annotation: Any) -> Any:
    """A type without its annotations and without `| None`."""
    if get_origin(annotation) in (Annotated, Union, types.UnionType):
        return _bare(next(kind for kind in get_args(annotation) if kind is not type(None)))
    return annotation


def _explain(problem: Any) -> str:
    message = problem["msg"].removeprefix("Value error, ").rstrip(".")
    if not problem["loc"]:
        return message + "."
    name = flag(str(problem["loc"][0]))
    if problem["type"] == "missing":
        return f"{name} is required."
    given = masked(str(problem["loc"][0]), problem["input"])
    return f"{name} {given}: {message[0].lower()}{message[1:]}."
