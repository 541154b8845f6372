"""The form that an answer must have, and the cells that a good one gives."""

import copy
import datetime
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson
from pydantic import BaseModel

from .. import InputError, read_text
from ..contract.task import Cells

Schema = dict[str, Any]
TEXT_COLUMN = "answer"
_PARSERS = {"date": datetime.date.fromisoformat, "date-time": datetime.datetime.fromisoformat}


class BadAnswer(Exception):
    """Its message completes "the answer ..."."""


def schema_of(answer: Any) -> Schema:
    """From a Pydantic class, a JSON Schema, or a file that holds one."""
    from jsonschema import SchemaError, validators

    if isinstance(answer, type) and issubclass(answer, BaseModel):
        if check := next(_own_checks(answer.__pydantic_core_schema__), None):
            raise InputError(
                f"{answer.__name__} has the validator {check}, which a JSON Schema cannot hold. "
                "Use Field(...) constraints, or check the answers in a later step."
            )
        answer = answer.model_json_schema()
    elif isinstance(answer, str | os.PathLike):
        is_inline = str(answer).lstrip().startswith("{")
        try:
            answer = json.loads(str(answer) if is_inline else read_text(Path(answer).expanduser()))
        except (OSError, ValueError) as error:
            raise InputError(
                f"--answer {answer} is no JSON file that can be read: {error}"
            ) from error
    given: Any = answer
    try:
        validators.validator_for(given).check_schema(given)
    except (SchemaError, TypeError) as error:
        cause = getattr(error, "message", "it is no object")
        raise InputError(f"--answer is no JSON Schema: {cause}.") from error
    if not isinstance(answer, dict) or not answer.keys() & {"type", "properties", "enum", "$ref"}:
        raise InputError(
            '--answer is no JSON Schema. Write {"type": "object", "properties": {...}}, with a '
            "schema for each field."
        )
    for part in _parts(answer):
        _resolved(part, answer)
    return answer


def _own_checks(part: Any) -> Iterator[str]:
    """The user's functions within a class's validation."""
    if isinstance(part, dict):
        if str(part.get("type")).startswith("function-") and isinstance(part["function"], dict):
            function = part["function"]["function"]
            package = (getattr(function, "__module__", None) or "builtins").partition(".")[0]
            if package not in {*sys.stdlib_module_names, "pydantic"}:
                yield getattr(function, "__name__", repr(function))
        part = [value for name, value in part.items() if name != "serialization"]
    for inner in part if isinstance(part, list | tuple) else ():
        yield from _own_checks(inner)


def _parts(schema: Any) -> Iterator[Schema]:
    """A schema, and those within it that describe a whole value."""
    if isinstance(schema, dict):
        yield schema
        named = (schema.get(key, {}).values() for key in ("properties", "$defs", "definitions"))
        listed = (schema.get(key, ()) for key in ("anyOf", "oneOf", "prefixItems"))
        single = [schema.get("items"), schema.get("additionalProperties")]
        for inner in (each for some in (*named, *listed, single) for each in some):
            yield from _parts(inner)


def _resolved(part: Any, root: Schema) -> Schema:
    if not isinstance(part, dict) or "$ref" not in part:
        return part if isinstance(part, dict) else {}
    first, *steps = part["$ref"].split("/")
    found: Any = root if first == "#" else None
    for step in steps:
        found = found.get(step) if isinstance(found, dict) else None
    if not isinstance(found, dict):
        raise InputError(f"--answer refers to {part['$ref']}, which it lacks. Put that into $defs.")
    return found | {key: value for key, value in part.items() if key != "$ref"}


class AnswerForm:
    def __init__(self, schema: Schema | None) -> None:
        self._schema = schema
        self._fields = schema and _resolved(schema, schema).get("properties")
        self.columns: list[str] = list(self._fields or [TEXT_COLUMN])
        self._validator: Any = None

    def to_ask_for(self) -> tuple[Schema, bool] | None:
        """The schema without room for fields that nobody reads, and whether it requires all."""
        if self._schema is None:
            return None
        closed, is_strict = copy.deepcopy(self._schema), bool(self._fields)
        for part in _parts(closed):
            if "properties" in part:
                part.setdefault("type", "object")
                part.setdefault("additionalProperties", False)
                is_strict &= set(part["properties"]) == set(part.get("required", ()))
            is_strict &= part.get("type") != "object" or part.get("additionalProperties") is False
        return closed, is_strict

    def cells(self, text: str) -> Cells:
        if not text.strip():
            raise BadAnswer("is empty")
        if self._schema is None:
            return {TEXT_COLUMN: text}
        try:
            value = orjson.loads(text)
        except ValueError as error:
            raise BadAnswer("is no JSON") from error
        if problem := self._problem_with(value):
            raise BadAnswer(f"does not fit --answer ({problem})")
        try:
            typed = self._typed(value, self._schema)
        except ValueError as error:
            raise BadAnswer(f"does not fit --answer ({error})") from error
        return typed if self._fields else {TEXT_COLUMN: typed}

    def _problem_with(self, value: Any) -> str | None:
        import referencing
        from jsonschema import exceptions, validators

        if self._fields and not (isinstance(value, dict) and value.keys() & self._fields.keys()):
            return "it has none of the fields"
        if self._validator is None:
            assert self._schema
            kind = validators.validator_for(self._schema)
            # With a registry of its own, it fetches nothing that a schema names.
            self._validator = kind(
                self._schema, format_checker=kind.FORMAT_CHECKER, registry=referencing.Registry()
            )
        error = exceptions.best_match(self._validator.iter_errors(value))
        return error and f"at {error.json_path}, {error.message[:200]}"

    def _typed(self, value: Any, part: Any) -> Any:
        """JSON has one kind of number and no dates, while a column has one type."""
        part = _resolved(part, self._schema or {})
        choices = [each for each in part.get("anyOf", ()) if each != {"type": "null"}]
        if len(choices) == 1:
            return self._typed(value, choices[0])
        kinds = part.get("type", ())
        if isinstance(value, dict) and (fields := part.get("properties")):
            defaults = {
                n: _resolved(f, self._schema or {}).get("default") for n, f in fields.items()
            }
            return {n: self._typed(value.get(n, defaults[n]), fields[n]) for n in fields}
        if isinstance(value, list):
            return [self._typed(item, part.get("items")) for item in value]
        if type(value) is int and "number" in kinds:
            return float(value)
        if isinstance(value, int | float) and "integer" in kinds and "number" not in kinds:
            if abs(value) >= 2**63:
                raise ValueError(f"{value} is too large for a column of integers")
            return int(value) if isinstance(value, float) else value
        if isinstance(value, str) and (parse := _PARSERS.get(part.get("format", ""))):
            return parse(value)
        return value
