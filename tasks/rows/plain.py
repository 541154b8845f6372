"""Rows whose cells JSON holds as they are, which can be listed a column at a time."""

import math
from collections.abc import Sequence
from typing import Any

from ...storage.inputs.columns import RowGroup
from ..contract.records import PlainRecords

_AS_THEY_ARE = {str, bool, type(None)}
_NUMBERS = {int, float}
_LONGEST_KEY = 250
_INT64_END = 1 << 63


def plain_records(rows: RowGroup, first_number: int, *, has_ids: bool) -> PlainRecords | None:
    """For a single table. The last of each row's values is its id. None if one needs care."""
    lines, (*columns, ids), problems = rows
    if any(problems) or not (lines and all(map(_is_plain, columns))):
        return None
    ids = ids if has_ids else range(first_number, first_number + len(lines))
    if not (kinds := set(map(type, ids))) <= {str, int}:
        return None
    if not _are_names(keys := list(ids if kinds == {str} else map(str, ids))):
        return None
    data = list(zip(*columns, strict=True)) or [()] * len(keys)
    return PlainRecords(keys, data, list(lines))


def _are_names(keys: list[str]) -> bool:
    lengths, joined = set(map(len, keys)), "".join(keys)
    if 0 in lengths or max(lengths) > _LONGEST_KEY or not joined.isprintable():
        return False
    return " " not in joined or not any(map(str.isspace, keys))  # No other space is printable.


def _is_plain(column: Sequence[Any]) -> bool:
    if (kinds := set(map(type, column))) <= _AS_THEY_ARE:
        return True
    if not kinds - _AS_THEY_ARE <= _NUMBERS:
        return False
    numbers = column if kinds <= _NUMBERS else [cell for cell in column if type(cell) in _NUMBERS]
    is_small = min(numbers) > -_INT64_END and max(numbers) < _INT64_END
    return is_small and not (float in kinds and math.isnan(sum(numbers)))
