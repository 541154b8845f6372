"""One row's way through a chain."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import orjson

from ...common.errors import InputError
from ...common.secrets import redact
from ...db import Ledger, scans, workers
from ...db.records import output_paths
from ...db.schema import State
from ...storage.inputs.tables import cell_text
from ...storage.paths import remap
from ...tasks.dedupe.dedupe import VERDICT
from ...tasks.models.pins import revision_of
from ...tasks.rows.base import drop_reason
from ..diff.ownership import REPEATS
from .cells import RowCells
from .derive import Deriver
from .join import are_related
from .listing import show
from .results import Made, StepOutcomes
from .rows import RowState, SectionRows
from .step_table import as_saved
from .steps import Step


@dataclass(frozen=True)
class Stop:
    """What one step did with a row."""

    job: int
    task: str
    id: str
    state: Literal["done", "dropped", "failed", "blocked", "waiting", "not reached"]
    input: dict[str, Any]
    """The cells that the step read."""
    result: list[dict[str, Any]]
    """The cells that it made, for each row that it made."""
    files: list[str]
    models: dict[str, str]
    """The revision of each."""
    worker: str | None
    why: str | None


def trace(ledger: Ledger, steps: Sequence[Step], id_: str) -> list[Stop]:
    """The stops of the row with this id, of the rows split from it, and of its parents."""
    stops: list[Stop] = []
    for step in steps:
        if ledger.read(scans.sources_of, step.first.number):
            stops += _stops_at(ledger, step, id_)
    if not stops:
        raise InputError(f'{steps[-1]} has no row with the id "{id_}". `export` lists its ids.')
    return stops


def _stops_at(ledger: Ledger, step: Step, id_: str) -> Iterator[Stop]:
    def is_wanted(found: Any) -> bool:
        return are_related(cell_text(found) or "", id_)

    deriver = Deriver(ledger, step)
    deriver.look(is_settled=False)
    for section in deriver.origins.sections.values():
        begun = deriver.cells(step, section, SectionRows.of_input(section.length)).ids()
        if not any(map(is_wanted, [*begun, *deriver.origins.field(section, "key")])):
            continue
        rows, outcomes = deriver.rows_into(step, section), deriver.outcomes(step, section)
        assert isinstance(outcomes, StepOutcomes)
        names = zip(deriver.cells(step, section, rows).ids(), outcomes.keys(), strict=True)
        for place, (row_id, key) in enumerate(names):
            if (is_wanted(row_id) or (key and is_wanted(key))) and rows.whys[place] != REPEATS:
                cells = deriver.cells(step, section, rows.take(np.array([place])))
                yield _stop(ledger, step, cells, outcomes, place)


def _stop(ledger: Ledger, step: Step, cells: RowCells, outcomes: StepOutcomes, place: int) -> Stop:
    assert step.job
    came, why, record = cells.rows.states[0], cells.rows.whys[0], outcomes.row_at(place)
    given, made = {}, None
    if came == RowState.READY:
        given, (made,) = _cells_read(step, cells), outcomes.made(np.array([place]))
        state = _state_of(outcomes.endings.states[place], made)
    else:
        state = "blocked" if came == RowState.BLOCKED else "not reached"
        why = f"dropped by {why}" if came == RowState.DROPPED else why
    if record and record.state == State.FAILED:
        why = redact(record.error or "").partition("\n")[0]
    if record and record.result and state == "dropped":
        why = drop_reason(orjson.loads(record.result)["notes"])
        if step.compares:
            why = orjson.loads(outcomes.records.column("data")[outcomes.found[place]])[0]
    worker = record and record.worker_id and ledger.read(workers.get, record.worker_id)
    files = []
    if record and record.state == State.DONE:
        root = remap(outcomes.sources[record.source_id].location)
        files = [str(root / path) for path in output_paths(record.outputs)]
    return Stop(
        job=step.job.id,
        task=step.task.name,
        id=cell_text(cells.ids()[0]) or "",
        state=state,
        input=as_saved(given),
        result=list(map(as_saved, [made] if isinstance(made, dict) else made or [])),
        files=files,
        models={pin["name"]: revision_of(pin) for pin in step.job.pins.values()},
        worker=worker.name if worker else None,
        why=why,
    )


def _state_of(ended: int, made: Made | None) -> Any:
    if ended == RowState.BLOCKED:
        return "failed"
    if made is None:
        return "waiting"
    return "dropped" if made == [] else "done"


def _cells_read(step: Step, cells: RowCells) -> dict[str, Any]:
    columns = [column for column in step.columns if not column.is_id and column.name != VERDICT]
    show(step, cells)
    (read,) = step.table.rows(columns)
    return {column.name: cell for column, cell in zip(columns, read.values, strict=True)}
