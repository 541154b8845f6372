"""Rows whose cells JSON holds as they are, which can be listed a column at a time."""

import math
from collections.abc import Sequence
from typing import Any

from ...storage.inputs.columns import RowGroup
from ..contract.records import PlainRecords

_AS_THEY_ARE = {str, bool, type(None)}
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
    kinds = set(map(type, column)) - _AS_THEY_ARE
    if not kinds <= {int, float}:
        return False
    numbers = [cell for cell in column if type(cell) in kinds] if kinds else ()
    return all(abs(number) < 1 << 63 and not math.isnan(number) for number in numbers)
