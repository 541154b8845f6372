"""A list of classes, in any of the spellings in which ImageNet's goes around."""

import ast
import json
import re
from pathlib import Path
from typing import Any

from .. import InputError, read_text

_SYNSET = re.compile(r"n\d{8}([\s,:;]+|$)")
_ASSIGNMENT = re.compile(r"\A(\s*#.*\n)*\s*(\w+\s*=\s*(?=[{\[(]))?")
_NUMBERED = re.compile(r"(\d+)[\s,:;]+(.+)")
_MAX_CHARS = 8 << 20


def read_class_names(file: Path, encoding: str | None) -> list[str]:
    text = read_text(file, encoding).replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    if len(text) > _MAX_CHARS:
        raise InputError(f"{file} is too long for a class list. Check --classnames-file.")
    literal = _ASSIGNMENT.sub("", text).strip()
    listed = _parse(literal, file) if literal.startswith(("{", "[")) else _lines(text, file)
    is_literal = literal.startswith("{") and not literal[1:].lstrip().startswith(('"', "'"))
    names = [_name(entry, file) for entry in listed]
    if not is_literal:  # In the script's own format, the whole string is the name.
        names = [name.replace("_", " ") for name in names]
    if not names:
        raise InputError(f"{file} names no classes. Check --classnames-file.")
    return names


def _lines(text: str, file: Path) -> list[str]:
    lines = [line.strip() for line in text.strip().split("\n")] if text.strip() else []
    if "" in lines:
        raise InputError(
            f"{file}, line {lines.index('') + 1}: a blank line would shift every later class. "
            "Remove it, or name the class."
        )
    numbered = [(match[1], match[2]) for line in lines if (match := _NUMBERED.fullmatch(line))]
    return _by_key(tuple(numbered), file) if len(numbered) == len(lines) > 1 else lines


def _parse(literal: str, file: Path) -> list[Any]:
    """Keys are kept as pairs: a dict would drop one of two equal keys without a word."""
    try:
        try:
            parsed = json.loads(literal, object_pairs_hook=tuple)
        except ValueError:
            node = ast.parse(literal, mode="eval").body
            if not isinstance(node, ast.Dict):
                return list(ast.literal_eval(node))
            parsed = tuple(
                (ast.literal_eval(key or node), ast.literal_eval(value))
                for key, value in zip(node.keys, node.values, strict=True)
            )
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        line = f", line {error.lineno}" if isinstance(error, SyntaxError) else ""
        raise InputError(
            f"{file}{line} is neither JSON nor a Python literal. Repair it."
        ) from error
    return parsed if isinstance(parsed, list) else _by_key(parsed, file)


def _by_key(pairs: tuple[tuple[Any, Any], ...], file: Path) -> list[Any]:
    if all(_SYNSET.fullmatch(str(key)) for key, _ in pairs):  # ImageNet numbers them in this order.
        return [name for _, name in sorted(pairs)]
    numbered: dict[int, Any] = {}
    for key, name in pairs:
        if not str(key).isdecimal():
            raise InputError(f'{file} has the key "{key}". Number the classes from 0.')
        if int(key) in numbered:
            raise InputError(f"{file} has the key {key} twice. Give each class its own number.")
        numbered[int(key)] = name
    if gaps := set(range(len(numbered))) - set(numbered):
        raise InputError(
            f"{file} has a gap: no class {min(gaps)}. Number the classes from 0 without gaps."
        )
    return [numbered[number] for number in range(len(numbered))]


def _name(entry: Any, file: Path) -> str:
    if isinstance(entry, list | tuple) and len(entry) == 2 and _SYNSET.fullmatch(str(entry[0])):
        entry = entry[1]
    if not isinstance(entry, str) or not entry.strip():
        raise InputError(
            f"{file} has {entry!r:.80} in place of a class name. Give each class a name."
        )
    synset = _SYNSET.match(entry)
    return (entry[synset.end() :] if synset else "") or entry
