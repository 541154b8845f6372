"""The verdicts of a dedupe step, from the signatures of all the rows that come to it."""

import contextlib
import dataclasses
import datetime
import tempfile
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np
import orjson

from ...common.errors import InputError
from ...storage.digests import digest_value
from ...tasks.dedupe.dedupe import Dedupe, verdict_for
from ...tasks.dedupe.methods import METHODS
from ...tasks.dedupe.search import Search
from ...tasks.dedupe.signatures import Signatures
from ...tasks.rows.numbers import NumberColumn
from .listing import show
from .records import picked
from .results import StepOutcomes
from .rows import RowState, SectionRows
from .sections import Section
from .steps import Step

if TYPE_CHECKING:
    from .derive import Deriver


class _Unknown(Exception):
    """A row has no signature yet."""


class _Signed(NamedTuple):
    """The rows of a section that have a signature."""

    step: Step
    deriver: "Deriver"
    section: Section
    places: np.ndarray
    signatures: np.ndarray

    def outcomes(self) -> StepOutcomes:
        outcomes = self.deriver.outcomes(self.step, self.section)
        assert isinstance(outcomes, StepOutcomes)
        return outcomes


class Duplicates:
    def __init__(self, step: Step, deriver: "Deriver", against: Sequence["Deriver"]) -> None:
        assert isinstance(step.task, Dedupe)
        self._step, self._task, self._deriver = step, step.task, deriver
        self._verdicts: dict[str, dict[int, str]] = {}
        """By section, and by the place there."""
        self._new_ids: dict[str, dict[int, str]] = {}
        self.are_known = False
        with contextlib.suppress(_Unknown):
            sides = zip([*step.against, *step.before], [*against, deriver], strict=True)
            self._signed = [each for side in sides for each in _signed_rows(*side)]
            self._starts = np.cumsum([0, *(len(each.places) for each in self._signed)])
            self._search()
            self.are_known = True

    def at(self, section: Section, places: Sequence[int]) -> list[str | None]:
        return list(map(self._verdicts.get(section.name, {}).get, places))

    def digest(self, section: Section) -> str:
        found = (each.get(section.name, {}) for each in (self._verdicts, self._new_ids))
        return digest_value([sorted(each.items()) for each in found])

    def with_own_ids(self, section: Section, rows: SectionRows) -> SectionRows:
        ids = rows.ids.copy()
        for place, id_ in self._new_ids.get(section.name, {}).items():
            ids[place] = id_
        return dataclasses.replace(rows, ids=ids)

    def _search(self) -> None:
        if not self._signed:
            return
        _require_one_length({each.signatures.shape[1] for each in self._signed})
        own = [each for each in self._signed if each.step in self._step.before]
        fixed = int(self._starts[len(self._signed) - len(own)])
        order = np.append(np.arange(fixed), fixed + self._preference(own))
        signatures = np.concatenate([each.signatures for each in self._signed])
        self._signed = [each._replace(signatures=np.empty(0)) for each in self._signed]
        if self._task.ranked_by:
            signatures = signatures[order]
        with tempfile.TemporaryFile() as spool:
            likeness = self._task.least_likeness
            search = Search(
                signatures, fixed, likeness, lambda at: self._cells_at(order[at], spool)
            )
            twins = METHODS[self._task.method].search(search)[fixed:]
        rows, twins = order[fixed:][twins >= 0], order[twins[twins >= 0]]
        verdicts = {
            at: verdict_for(key, is_against=twins[at] < fixed)
            for at, key in self._column_at("key", twins)
        }
        for signed, among, places in self._by_section(rows):
            found = (verdicts[at] for at in among.tolist())
            self._verdicts[signed.section.name] = dict(zip(places.tolist(), found, strict=True))
        if self._task.form == "shards":
            self._set_repeated_ids_apart(own, fixed, rows)

    def _set_repeated_ids_apart(self, own: list[_Signed], fixed: int, dropped: np.ndarray) -> None:
        """In shards an id names one record, which must be the survivor's."""
        outcomes = ((each.outcomes(), each.places) for each in own)
        ids = np.concatenate([o.records.bare_keys[o.found[places]] for o, places in outcomes])
        _, groups, counts = np.unique(ids, return_inverse=True, return_counts=True)
        repeated = fixed + np.flatnonzero(counts[groups] > 1)
        kept = np.setdiff1d(repeated, dropped)
        _, firsts, counts = np.unique(ids[kept - fixed], return_index=True, return_counts=True)
        for _, key in self._column_at("key", kept[firsts[counts > 1]]):
            raise InputError(
                f'The id "{key}" is that of several rows which are no duplicates. Give each its '
                "own id, or name a table as --output."
            )
        repeated = np.intersect1d(repeated, dropped)
        keys = dict(self._column_at("key", repeated))
        for signed, among, places in self._by_section(repeated):
            ids = (f"{keys[at]} (duplicate)" for at in among.tolist())
            self._new_ids[signed.section.name] = dict(zip(places.tolist(), ids, strict=True))

    def _by_section(self, rows: np.ndarray) -> Iterator[tuple[_Signed, np.ndarray, np.ndarray]]:
        """Each with which of the rows it has, and their places in it."""
        order = rows.argsort()
        groups = np.split(order, rows[order].searchsorted(self._starts[1:-1]))
        for signed, start, among in zip(self._signed, self._starts, groups, strict=False):
            if len(among):
                yield signed, among, signed.places[rows[among] - start]

    def _column_at(self, name: str, rows: np.ndarray) -> Iterator[tuple[int, str]]:
        """Of the records whose results the signatures are, each with its index in `rows`."""
        for signed, among, places in self._by_section(rows):
            outcomes = signed.outcomes()
            cells = picked(outcomes.records.column(name), outcomes.found[places])
            yield from zip(among.tolist(), cells, strict=True)

    def _cells_at(self, rows: np.ndarray, spool: IO[bytes]) -> Callable[[int], Any]:
        task, starts = self._step.before[0].task, np.empty(len(rows), int)
        assert isinstance(task, Signatures)
        for at, data in self._column_at("data", rows):
            starts[at] = spool.tell()
            spool.write(f"{data}\n".encode())

        def read(at: int) -> Any:
            spool.seek(starts[at])
            return task.compared_cell(orjson.loads(spool.readline()))

        return read

    def _preference(self, own: Sequence[_Signed]) -> np.ndarray:
        """The rows from the best to the worst. Those without a value come last."""
        if not self._task.ranked_by:
            return np.arange(sum(len(each.places) for each in own))
        cells = [cell for each in own for cell in self._ranked_cells_in(each)]
        numbers = NumberColumn(self._task.ranked_by, self._task.decimal_mark, lambda: cells)
        values = [self._rank_of(numbers.plain(cell)) for cell in cells]
        ranked = [at for at, value in enumerate(values) if value is not None]
        try:
            ranked.sort(key=values.__getitem__, reverse=self._task.prefer.startswith("max"))
        except TypeError as error:
            raise InputError(
                f"--prefer {self._task.prefer} needs one kind of values ({error})."
            ) from error
        return np.array(ranked + [at for at, value in enumerate(values) if value is None], int)

    def _ranked_cells_in(self, signed: _Signed) -> Iterator[Any]:
        step, deriver = self._step, self._deriver
        rows = deriver.rows_from(signed.step, signed.section)
        for some in deriver.in_portions(rows, signed.places):
            show(step, cells := deriver.cells(step, signed.section, rows.take(some)))
            (found,) = step.table.row_groups(step.columns[1:2])
            if problem := next(filter(None, found.problems), None):
                raise InputError(f"--prefer {self._task.prefer} fails on a row, since {problem}.")
            if cells.is_lost.any():
                raise _Unknown
            yield from found.values[0]

    def _rank_of(self, cell: Any) -> Any:
        """A CSV has only text, in which 9 would be more than 10."""
        if isinstance(cell, str) and cell.strip():
            for parse in (Decimal, datetime.datetime.fromisoformat):
                with contextlib.suppress(ValueError, ArithmeticError):
                    return self._rank_of(parse(cell.strip()))
            raise InputError(
                f"--prefer {self._task.prefer} needs numbers such as 4.5, or ISO dates, "
                f'and "{cell[:60]}" is neither.'
            )
        return None if isinstance(cell, str) or cell != cell else cell


def _signed_rows(step: Step, deriver: "Deriver") -> Iterator[_Signed]:
    for section in deriver.origins.sections.values():
        rows, outcomes = deriver.rows_from(step, section), deriver.outcomes(step, section)
        assert isinstance(outcomes, StepOutcomes)
        places = rows.places_of(RowState.READY)
        if RowState.WAITING in rows.states or None in (parts := list(outcomes.parts(places))):
            raise _Unknown
        sizes = np.fromiter(map(len, parts), int, len(parts))
        if len(places := places[sizes > 0]):
            _require_one_length({*sizes[sizes > 0].tolist()})
            signatures = np.frombuffer(b"".join(parts), np.uint8).reshape(len(places), -1)
            yield _Signed(step, deriver, section, places, signatures)


def _require_one_length(sizes: set[int]) -> None:
    if len(sizes) > 1:
        lengths = " and ".join(str(size // 4) for size in sorted(sizes)[:2])
        raise InputError(f"There are vectors of {lengths} numbers. Make all with one model.")
