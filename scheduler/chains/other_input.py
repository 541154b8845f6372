"""A joined branch that begins at another input. Its rows are found by the id they began with."""

import itertools
import pickle
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...common.errors import InputError
from ...storage.scratch import Scratch
from ..diff.ownership import REPEATS
from .cells import RowCells
from .results import Made, Outcomes
from .rows import ONE_ROW, Endings, RowState, as_objects
from .steps import Step

if TYPE_CHECKING:
    from .derive import Deriver


class _Ending(NamedTuple):
    state: int
    why: str | None
    version: int
    size: int


class OtherInput:
    """It has finished before the join begins."""

    def __init__(self, branch: Step, deriver: "Deriver") -> None:
        self._branch, self.deriver = branch, deriver
        self._index: tuple[Scratch, Scratch] | None = None
        self.digest = ""
        self.look()

    def look(self) -> None:
        self.deriver.look(is_settled=True)
        before, self.digest = (
            self.digest,
            self.deriver.digest([*self._branch.earlier, self._branch]),
        )
        if self.digest != before:
            self._index = None

    def outcomes(self, ids: Sequence[str | None]) -> Outcomes:
        """As if the branch were one step, to which the rows with these ids have come."""
        endings, made = self._index = self._index or self._read()
        why = f"{self._branch} has no row with its id. Give both inputs a column of the same ids"
        found, lacking = (
            endings.get([id_ or "" for id_ in ids]),
            _Ending(RowState.BLOCKED, why, 0, 0),
        )
        return _OutcomesById(ids, [found.get(id_ or "", lacking) for id_ in ids], made)

    def _read(self) -> tuple[Scratch, Scratch]:
        endings, made = Scratch(len(_Ending._fields)), Scratch(1)
        for id_, rows in itertools.chain.from_iterable(map(_by_origin, self._cells())):
            content = pickle.dumps(_made_of(rows))
            if not made.add([(id_, content)]):
                raise InputError(
                    f'{self._branch} has several rows with the id "{id_}", so they cannot be '
                    "joined by it. Give each row its own id, or begin both branches at one step."
                )
            stopped = (row for row in rows if row.state not in (RowState.READY, RowState.DROPPED))
            state, why = max(((row.state, row.why) for row in stopped), default=(0, None))
            version = sum(row.lineage for row in rows) % 2**63
            endings.add([(id_, *_Ending(state, why, version, len(content)))])
        return endings, made

    def _cells(self) -> Iterator[Iterator[RowCells]]:
        """By section."""
        deriver, branch = self.deriver, self._branch
        for section in deriver.origins.sections.values():
            rows = deriver.rows_from(branch, section)
            portions = deriver.in_portions(rows, np.arange(len(rows)))
            yield (deriver.cells(branch.first, section, rows.take(some)) for some in portions)


class _Row(NamedTuple):
    origin: int
    first_id: str
    state: int
    why: str | None
    lineage: int
    is_piece: bool
    id: Any
    cells: dict[str, Any]


def _by_origin(portions: Iterator[RowCells]) -> Iterator[tuple[str, list[_Row]]]:
    rows = itertools.chain.from_iterable(map(_rows_in, portions))
    for _, group in itertools.groupby(rows, lambda row: row.origin):
        some = list(group)
        if some[0].why != REPEATS:
            yield some[0].first_id or "", some


def _rows_in(cells: RowCells) -> Iterator[_Row]:
    rows, made = cells.rows, cells.made()
    is_piece = np.any([link[:, 1] != ONE_ROW for link in rows.links.values()], axis=0)
    states = np.where(cells.is_lost, RowState.WAITING, rows.states)
    first_ids = cells.source_ids()
    columns = (states, rows.whys, rows.lineages, is_piece)
    fields = (rows.origins.tolist(), first_ids, *(c.tolist() for c in columns), cells.ids(), made)
    return map(_Row._make, zip(*fields, strict=True))


def _made_of(rows: list[_Row]) -> Made:
    ready = [row for row in rows if row.state == RowState.READY]
    if len(ready) == 1 and not ready[0].is_piece:
        return ready[0].cells
    return [row.cells | {"id": row.id} for row in ready]


class _OutcomesById(Outcomes):
    def __init__(self, ids: Sequence[str | None], endings: list[Any], made: Scratch) -> None:
        self._ids, self._made = [id_ or "" for id_ in ids], made
        states, whys, versions, sizes = list(zip(*endings, strict=True)) or [()] * 4
        self.states = np.array(states, np.uint8)
        self._endings = Endings(
            self.states,
            as_objects(list(whys)),
            np.array(versions, np.uint64),
            np.array(sizes, int),
        )

    @property
    def endings(self) -> Endings:
        return self._endings

    def _read(self, places: np.ndarray) -> list[Made | None]:
        ids = [self._ids[place] for place in places.tolist()]
        found = self._made.get(ids)
        return [pickle.loads(found[id_][0]) for id_ in ids]
