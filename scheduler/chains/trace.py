"""One row's way through a chain."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import orjson

from ...common.errors import InputError
from ...common.secrets import redact
from ...db import Ledger, scans, workers
from ...db.schema import State
from ...storage.inputs.tables import cell_text
from ...storage.paths import remap
from ...tasks.models.pins import revision_of
from ...tasks.rows.base import drop_reason
from ..diff.freshness import output_paths
from .feed import Feed
from .join import are_related
from .results import LedgerRecord
from .rows import RowState, StepRow, as_saved
from .steps import Chunk, Step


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

    with contextlib.closing(Feed(ledger, [step], step.columns, reads_all=True)) as feed:
        feed.look(is_settled=False)
        for chunk in feed.chunks_with(is_wanted):
            for row, held, made in feed.rows_through(step, chunk):
                if is_wanted(row.id) or (held and is_wanted(held.key)):
                    yield _stop(ledger, feed, step, chunk, row, held, made)


def _stop(
    ledger: Ledger,
    feed: Feed,
    step: Step,
    chunk: Chunk,
    row: StepRow,
    held: LedgerRecord | None,
    made: Sequence[StepRow],
) -> Stop:
    assert step.job
    state, why, given = _STATES[made[0].state], None, {}
    if row.state == RowState.READY:
        given = _cells_read(step, row)
    else:
        state = "blocked" if row.state == RowState.BLOCKED else "not reached"
        why = f"dropped by {row.why}" if row.state == RowState.DROPPED else row.why
    if held and held.row.state == State.FAILED:
        why = redact(held.row.error or "").partition("\n")[0]
    if held and held.row.result and state == "dropped":
        why = drop_reason(orjson.loads(held.row.result)["notes"])
    worker = held and held.row.worker_id and ledger.read(workers.get, held.row.worker_id)
    root = remap(feed.results[step].location(chunk)) if held else None
    own = (each.layers[-1].cells for each in made if each.state == RowState.READY)
    return Stop(
        job=step.job.id,
        task=step.task.name,
        id=cell_text(row.id) or "",
        state=state,
        input=as_saved(given),
        result=list(map(as_saved, own)),
        files=[str(root / path) for path in output_paths(held.outputs)]
        if root and held and held.is_done
        else [],
        models={pin["name"]: revision_of(pin) for pin in step.job.pins.values()},
        worker=worker.name if worker else None,
        why=why,
    )


def _cells_read(step: Step, row: StepRow) -> dict[str, Any]:
    columns = [column for column in step.columns if not column.is_id]
    step.table.shown = [row]
    (read,) = step.table.rows(columns)
    return {column.name: cell for column, cell in zip(columns, read.values, strict=True)}


_STATES: dict[RowState, Any] = {
    RowState.READY: "done",
    RowState.DROPPED: "dropped",
    RowState.BLOCKED: "failed",
    RowState.WAITING: "waiting",
}
