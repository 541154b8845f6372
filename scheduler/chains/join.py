"""Putting together the rows that the branches of a chain have made of one row of the input."""

import collections
import itertools
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ...common.errors import InputError
from ...storage import cells
from ...storage.inputs.tables import cell_text
from ...storage.scratch import Scratch
from .rows import Layer, Origin, RowState, StepRow, as_saved
from .steps import Step

# If a row is in one of these states in either branch, the joined row is too. The first wins.
_PRECEDENCE = (RowState.WAITING, RowState.DROPPED, RowState.BLOCKED)
_SPLIT_TWICE = "its branches have each split it in their own way. Split it once, before they part"


def by_origin(rows: Iterable[StepRow]) -> list[list[StepRow]]:
    return [list(group) for _, group in itertools.groupby(rows, lambda row: row.origin.position)]


class Index:
    """The rows of a branch that begins at another step, by the id that they began with."""

    def __init__(self, branch: Step, chunks: Iterable[Sequence[StepRow]]) -> None:
        self._branch, self._groups = branch, Scratch(1)
        for rows in chunks:
            for group in by_origin(rows):
                id_ = _text(group[0].origin.id)
                if not self._groups.add([(id_, pickle.dumps([row[1:] for row in group]))]):
                    raise InputError(
                        f'{branch} has several rows with the id "{id_}", so they cannot be joined '
                        "by it. Give each row its own id, or begin both branches at one step."
                    )

    def groups(self, origins: Sequence[Origin]) -> list[list[StepRow]]:
        found = self._groups.get([_text(origin.id) for origin in origins])
        why = f"{self._branch} has no row with its id. Give both inputs a column of the same ids"
        return [
            [StepRow(origin, *rest) for rest in pickle.loads(found[id_][0])]
            if (id_ := _text(origin.id)) in found
            else [StepRow(origin, origin.id, (), RowState.BLOCKED, why)]
            for origin in origins
        ]


class Joiner:
    def __init__(self, steps: Iterable[Step]) -> None:
        self._steps: Mapping[int, Step] = {step.number: step for step in steps}

    def join(self, ours: list[StepRow], theirs: list[StepRow]) -> list[StepRow]:
        """Pair each row with the row of the same id, or with the row that it was split from."""
        if len(ours) == 1 or len(theirs) == 1:
            return [self._pair(one, other) for one in ours for other in theirs]
        pairs = related_pairs([_text(row.id) for row in ours], [_text(row.id) for row in theirs])
        if (len({a for a, _ in pairs}), len({b for _, b in pairs})) == (len(ours), len(theirs)):
            return [self._pair(ours[a], theirs[b]) for a, b in pairs]
        origin = ours[0].origin
        if any(row.state == RowState.WAITING for row in ours + theirs):
            return [StepRow(origin, origin.id, (), RowState.WAITING)]
        return [StepRow(origin, origin.id, (), RowState.BLOCKED, _SPLIT_TWICE)]

    def _pair(self, one: StepRow, other: StepRow) -> StepRow:
        shared = {layer.step for layer in one.layers}
        added = tuple(layer for layer in other.layers if layer.step not in shared)
        id_ = other.id if len(_text(other.id)) > len(_text(one.id)) else one.id
        row = StepRow(one.origin, id_, one.layers + added)
        for state in _PRECEDENCE:
            for side in (one, other):
                if side.state == state:
                    return row.stopped(state, side.why)
        own = [layer for layer in one.layers if all(layer.step != o.step for o in other.layers)]
        for first, second in itertools.product(own, added):
            if first.is_split and second.is_split:
                return row.stopped(RowState.BLOCKED, _SPLIT_TWICE)
            if why := self._clash(first, second):
                return row.stopped(RowState.BLOCKED, why)
        return row

    def _clash(self, one: Layer, other: Layer) -> str | None:
        for name in (one.cells.keys() & other.cells.keys()) - {"id"}:
            saved = (as_saved({name: layer.cells[name]}) for layer in (one, other))
            if len(set(map(cells.dumps, saved))) > 1:
                return clash_of(self._steps[one.step], self._steps[other.step], name)
        return None


def clash_of(one: Step, other: Step, column: str) -> str:
    return f'{one} and {other} both make a column "{column}". Have one call it otherwise'


def _text(id_: object) -> str:
    return id_ if type(id_) is str else cell_text(id_) or ""


def related_pairs(ours: Sequence[str], theirs: Sequence[str]) -> list[tuple[int, int]]:
    """The indexes of each pair of ids that `are_related`, in order."""

    def descents(ids: Sequence[str], others: Sequence[str]) -> Iterator[tuple[int, int]]:
        places = collections.defaultdict(list)
        for index, id_ in enumerate(others):
            places[id_].append(index)
        for index, id_ in enumerate(ids):
            for forebear in itertools.accumulate(id_.split("#"), "{}#{}".format):
                yield from ((index, other) for other in places.get(forebear, ()))

    return sorted({*descents(ours, theirs), *((a, b) for b, a in descents(theirs, ours))})


def are_related(one: str, other: str) -> bool:
    return one == other or one.startswith(f"{other}#") or other.startswith(f"{one}#")
