"""Printing. Users' text stays text: it cannot move the cursor, and is never read as markup."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import click

from ..common.secrets import redact
from ..common.wording import inert


def say(*lines: str, err: bool = False) -> None:
    for line in lines:
        click.echo(inert(line), err=err)


def warn(line: str) -> None:
    say(line, err=True)


def say_json(value: Any) -> None:
    click.echo(json.dumps(_redacted(value)))


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {_redacted(key): _redacted(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_redacted, value))
    return redact(value) if isinstance(value, str) else value


def place(location: str) -> str:
    """A path as short as it can be typed from here."""
    return location.removeprefix(f"{Path.cwd()}/")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [[inert(cell) for cell in row] for row in (header, *rows)]
    widths = [max(len(cell) for cell in column) for column in zip(*cells, strict=False)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def rate(per_second: float) -> str:
    return f"{per_second:,.0f}/s" if per_second >= 10 else f"{per_second:.2g}/s"
