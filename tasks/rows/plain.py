"""Rows whose cells JSON holds as they are, which can be listed a column at a time."""

import math
from collections.abc import Sequence
from typing import Any

from ...storage.inputs.columns import RowGroup
from ..contract.records import PlainRecords

_AS_THEY_ARE = {str, bool, type(None)}
_NUMBERS = {int, float}
_LONGEST_KEY = 250


def plain_records(rows: RowGroup, first_number: int, *, has_ids: bool) -> PlainRecords | None:
    """For a single table. The last of each row's values is its id. None if one needs care."""
    lines, (*columns, ids), problems = rows
    if any(problems) or not (lines and all(map(_is_plain, columns))):
        return None
    ids = ids if has_ids else range(first_number, first_number + len(lines))
    if not set(map(type, ids)) <= {str, int}:
        return None
    keys = list(map(str, ids))
    is_named = all(map(str.strip, keys)) and max(map(len, keys)) <= _LONGEST_KEY
    if not (is_named and "".join(keys).isprintable()):
        return None
    data = list(zip(*columns, strict=True)) or [()] * len(keys)
    return PlainRecords(keys, data, list(lines))


def _is_plain(column: Sequence[Any]) -> bool:
    if (kinds := set(map(type, column))) <= _AS_THEY_ARE:
        return True
    if not kinds - _AS_THEY_ARE <= _NUMBERS:
        return False
    numbers = column if kinds <= _NUMBERS else [cell for cell in column if type(cell) in _NUMBERS]
    return max(map(abs, numbers)) < 1 << 63 and not any(map(math.isnan, numbers))
