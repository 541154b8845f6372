"""How the cells of one column differ between two versions. Pure functions of the cells."""

import collections
import itertools
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

_MOST_PAIRS, _PAIRS_SHOWN, _LABEL_CHARS = 2000, 20, 60
_MOST_LABELS, _MOST_GRADES = 100, 11
_PLAIN = {str, int, bool, type(None)}


class Spread(NamedTuple):
    min: float
    p5: float
    median: float
    p95: float
    max: float
    mean: float

    @classmethod
    def of(cls, values: np.ndarray) -> "Spread | None":
        if not len(finite := values[np.isfinite(values)]):
            return None
        return cls._make(map(float, [*np.percentile(finite, [0, 5, 50, 95, 100]), finite.mean()]))


@dataclass
class ColumnChange:
    name: str
    changed: int = 0
    share: float = 0
    """Of the rows that were compared."""
    only_in: str | None = None
    """"old" or "new", if the other side has no such column."""
    labels: list[tuple[Any, Any, int]] = field(default_factory=list)
    """For a column of few values: the old one, the new one and the count, commonest first."""
    differences: Spread | None = None
    """New minus old, among the changed numbers."""
    cosines: Spread | None = None
    """Among the changed vectors."""
    shapes: list[tuple[Any, Any, int]] = field(default_factory=list)
    """As `labels`, for arrays whose shape has changed."""


def are_equal(old: Any, new: Any) -> bool:
    """NaN equals NaN, and True is not 1."""
    if isinstance(old, np.ndarray) or isinstance(new, np.ndarray):
        is_both = isinstance(old, np.ndarray) and isinstance(new, np.ndarray)
        return is_both and np.array_equal(old, new, equal_nan=old.dtype.kind == "f")
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(are_equal(old[key], new[key]) for key in old)
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        return len(old) == len(new) and all(map(are_equal, old, new))
    if isinstance(old, bool) != isinstance(new, bool):
        return False
    return bool(old == new or (old != old and new != new))


class ColumnTally:
    """Takes a column a stretch at a time."""

    def __init__(self, name: str) -> None:
        self._change = ColumnChange(name)
        self._pairs: collections.Counter[tuple[Any, Any]] | None = collections.Counter()
        self._shapes: collections.Counter[tuple[Any, Any]] = collections.Counter()
        self._differences, self._cosines = [np.empty(0)], [np.empty(0)]

    def add(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        """Gives whether each cell has changed."""
        differs = _differs(old, new)
        old, new = old[differs], new[differs]
        self._change.changed += len(old)
        kinds = _kinds_in(old) | _kinds_in(new)
        if kinds <= {int, float, type(None)}:
            exact = object if kinds == {int} else float
            with np.errstate(all="ignore"):
                self._differences.append((new.astype(exact) - old.astype(exact)).astype(float))
        elif kinds & {np.ndarray, list}:
            self._cosines.append(np.fromiter(map(self._cosine, old, new), float, len(old)))
        if self._pairs is not None and kinds <= _PLAIN:
            self._pairs.update(zip(old.tolist(), new.tolist(), strict=True))
        if not kinds <= _PLAIN or len(self._pairs or ()) > _MOST_PAIRS:
            self._pairs = None
        return differs

    def _cosine(self, old: Any, new: Any) -> float:
        old, new = _vector(old), _vector(new)
        if old is None or new is None:
            return math.nan
        if old.shape != new.shape:
            self._shapes[old.shape, new.shape] += 1
            return math.nan
        lengths = np.linalg.norm(old) * np.linalg.norm(new)
        return float(np.vdot(old, new) / lengths) if lengths else math.nan

    def conclude(self, compared: int) -> ColumnChange:
        change, labels = self._change, set(itertools.chain(*self._pairs or ()))
        change.share = change.changed / max(compared, 1)
        is_short = all(len(str(label)) <= _LABEL_CHARS for label in labels)
        most = _MOST_GRADES if set(map(type, labels)) == {int} else _MOST_LABELS
        if self._pairs and len(labels) <= most and is_short:
            change.labels = [(*pair, n) for pair, n in self._pairs.most_common(_PAIRS_SHOWN)]
        change.shapes = [(*pair, n) for pair, n in self._shapes.most_common(_PAIRS_SHOWN)]
        change.differences = Spread.of(np.concatenate(self._differences))
        change.cosines = Spread.of(np.concatenate(self._cosines))
        return change


def _kinds_in(column: np.ndarray) -> set[type]:
    return set(map(type, column if column.dtype == object else column[:1].tolist()))


def _differs(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    kinds = _kinds_in(old) | _kinds_in(new)
    if kinds <= {str, int, float, type(None)} or kinds <= {str, bool, type(None)}:
        return (old != new) & ((old == old) | (new == new))
    return ~np.fromiter(map(are_equal, old.tolist(), new.tolist()), bool, len(old))


def _vector(cell: Any) -> np.ndarray | None:
    is_listed = isinstance(cell, list) and len(cell) > 1 and set(map(type, cell)) == {float}
    return np.asarray(cell, np.float64) if is_listed or isinstance(cell, np.ndarray) else None
