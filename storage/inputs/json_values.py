"""The values in a JSON file. Decimal numbers come as Decimal, which keeps their digits."""

import itertools
import json
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, TextIO

import ijson

from ...common.errors import InputError
from .text import bounded_lines, open_text

_SMALL_CHARS = 4 << 20
_MAX_DEPTH = 1000
_decode = json.JSONDecoder(parse_float=Decimal).raw_decode
_next_token = re.compile(r"[^ \t\r\n\ufeff\x1a]").search
_LINE_BREAK = re.compile(r"[\r\n]")
_LONE_HIGH_SURROGATE = re.compile(
    rb"\\ud[89ab]..(?=[^\\]|\\[^u]|\\u[^d]|\\ud[^c-f])", re.IGNORECASE
)
_LONGEST_PAIR = len(r"\ud83d\ude00")
_NOT_A_NUMBER = re.compile(r"[:,\[]\s*(NaN|-?Infinity)")


def read_values(path: Path, encoding: str) -> Iterator[tuple[int | None, Any]]:
    """The values at the top of a file, with their lines. A long array comes as an iterator."""
    with open_text(path, encoding) as file:
        head = file.read(_SMALL_CHARS).lstrip()
        is_small = not file.read(1)
    if _has_a_value_per_line(head):
        with open_text(path, encoding) as file:
            for line, text in enumerate(bounded_lines(file, path), 1):
                yield from _values_in(text, line, path)
    elif head.startswith("[") and not is_small:
        yield None, _stream_array(path, encoding)
    else:
        yield from _read_whole(path, encoding)


def plain(value: Any) -> Any:
    """A JSON value with floats in place of its Decimals."""
    if type(value) is dict:
        return {key: plain(part) for key, part in value.items()}
    if type(value) is list:
        return list(map(plain, value))
    return float(value) if type(value) is Decimal else value


def _has_a_value_per_line(head: str) -> bool:
    first, *rest = _LINE_BREAK.split(head, 1)
    try:
        return bool(rest and _next_token(rest[0]) and _decode(first))
    except (ValueError, RecursionError):
        return False


def _read_whole(path: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    with open_text(path, encoding) as file:
        return _values_in(file.read(), 1, path)


def _values_in(text: str, line: int, path: Path) -> Iterator[tuple[int, Any]]:
    start = end = 0
    while token := _next_token(text, end):
        line, start = line + text.count("\n", start, token.start()), token.start()
        try:
            value, end = _decode(text, start)
        except json.JSONDecodeError as error:
            line += text[start : error.pos].rstrip().count("\n")
            raise _malformed(f"{path}, line {line}", error.msg) from error
        except (RecursionError, ValueError) as error:
            cause = "A value is nested too deeply or is too long"
            raise _malformed(f"{path}, line {line}", cause) from error
        yield line, value


def _stream_array(path: Path, encoding: str) -> Iterator[Any]:
    count = 0
    with open_text(path, encoding) as file:
        try:
            for item in ijson.items(_Utf8(file), "item"):
                yield item
                count += 1
            return
        except ijson.JSONError as error:
            if not _NOT_A_NUMBER.search(cause := " ".join(str(error).split())):
                cause = cause.partition(" (right here)")[0]
                raise _malformed(f"{path}, after item {count:,}", cause) from error
        except (UnicodeError, RecursionError):
            pass
    # ijson has failed on NaN, a lone surrogate or deep nesting. Python's parser reads the rest.
    for _, items in _read_whole(path, encoding):
        yield from itertools.islice(items, count, None)


class _Utf8:
    def __init__(self, file: TextIO) -> None:
        self._file, self._tail = file, b""

    def read(self, size: int) -> bytes:
        chunk = self._file.read(size).encode().rstrip(b"\x1a")
        opened, closed = (sum(map(chunk.count, brackets)) for brackets in (b"[{", b"]}"))
        if opened - closed > _MAX_DEPTH:  # ijson's memory grows with the square of the depth.
            raise RecursionError
        if _LONE_HIGH_SURROGATE.search(text := self._tail + chunk):  # ijson would give "?".
            raise UnicodeError
        self._tail = text[-_LONGEST_PAIR:]
        return chunk


def _malformed(place: str, cause: str) -> InputError:
    return InputError(f"{place}: malformed JSON ({cause}). Repair the file.")
