"""Numbers as spreadsheets save them, with a decimal comma or with groups of thousands."""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any, Literal

from .. import InputError

DecimalMark = Literal["point", "comma"]

_SPACES = " '\u2019\u00a0\u202f"


def _written_with(mark: str, group_marks: str) -> re.Pattern[str]:
    # Groups of two are India's: 1,20,000.
    grouped = rf"[1-9]\d{{0,2}}(?:[{group_marks}]\d{{2,3}})*[{group_marks}]\d{{3}}"
    return re.compile(rf"[-+]?(?:{grouped}|\d+)(?:[{mark}]\d+)?(?:[eE][-+]?\d+)?", re.ASCII)


_WITH_POINT, _WITH_COMMA = _written_with(".", "," + _SPACES), _written_with(",", "." + _SPACES)
_GROUP_MARK = re.compile(f"[,{_SPACES}]")
_POINT_THAT_MAY_GROUP = re.compile(r"\.\d{3}\b")
_SEVERAL_POINTS = re.compile(r"\.\d+\.")


class NumberColumn:
    """Rewrites a column's numbers as Python reads them. Other cells stay as they are."""

    def __init__(
        self, name: str, mark: DecimalMark | None, cells: Callable[[], Iterable[Any]]
    ) -> None:
        """`cells` reads the column anew from its start."""
        self._name, self._mark, self._cells = name, mark, cells
        self._has_met_decimal_comma = False

    def are_plain(self, cells: Iterable[Any]) -> bool:
        """Whether `plain` would leave them all as they are."""
        joined = "\n".join([cell for cell in cells if type(cell) is str])
        if _GROUP_MARK.search(joined) or _SEVERAL_POINTS.search(joined):
            return False
        is_point = self._mark == "point" or not _POINT_THAT_MAY_GROUP.search(joined)
        return is_point or not (self._mark or self._has_decimal_commas)

    def plain(self, cell: Any) -> Any:
        if type(cell) is not str:
            return cell
        text = cell.strip()
        by_point = _WITH_POINT.fullmatch(text) and _GROUP_MARK.sub("", text)
        by_comma = _WITH_COMMA.fullmatch(text) and _GROUP_MARK.sub(
            "", text.replace(".", "").replace(",", ".")
        )
        if by_point and by_comma and by_point != by_comma:
            chosen = self._choose(text, by_point, by_comma)
        else:
            chosen = by_point or by_comma or text
            self._has_met_decimal_comma |= bool(by_comma and not by_point)
        return cell if chosen == text else chosen

    def _choose(self, text: str, by_point: str, by_comma: str) -> str:
        if self._mark:
            return by_comma if self._mark == "comma" else by_point
        if by_point == text and not self._has_decimal_commas:
            return text
        raise InputError(
            f'its "{self._name}" is {text}, which may mean {by_point} or {by_comma}. '
            "Say which with --decimal-mark point or --decimal-mark comma"
        )

    @property
    def _has_decimal_commas(self) -> bool:
        return self._has_met_decimal_comma or self._has_decimal_comma_anywhere

    @functools.cached_property
    def _has_decimal_comma_anywhere(self) -> bool:
        texts = (str(cell).strip() for cell in self._cells() if type(cell) is str and "," in cell)
        return any(_WITH_COMMA.fullmatch(t) and not _WITH_POINT.fullmatch(t) for t in texts)
