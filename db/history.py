"""The numbered versions of each output. They outlast the jobs."""

from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, func, select, update

from .rows import HistoryRow
from .schema import State, artifacts, history, records, stored_files
from .sql import now, upsert


def of_output(db: Connection, output: str) -> Sequence[HistoryRow]:
    query = select(*(column for column in history.c if column.name != "listing"))
    return HistoryRow.fetch_all(db, query.filter_by(output=output).order_by(history.c.number))


def listing_of(db: Connection, version: HistoryRow) -> bytes | None:
    query = select(history.c.listing).filter_by(output=version.output, number=version.number)
    return db.scalar(query)


def put(db: Connection, output: str, identity: str, values: Mapping[str, Any]) -> HistoryRow:
    """Give a version the next number, or change the one that has this identity."""
    values = {"used_at": now(), **values}
    while True:
        known = of_output(db, output)
        if own := next((each for each in known if each.identity == identity), None):
            change(db, own, values)
            return own
        # Another process may take the number first.
        key = {"output": output, "identity": identity, "number": len(known) + 1}
        row = upsert(db, history).values({"created_at": now(), **key, **values})
        db.execute(row.on_conflict_do_nothing())


def change(db: Connection, version: HistoryRow, values: Mapping[str, Any]) -> None:
    own = update(history).filter_by(output=version.output, number=version.number)
    db.execute(own.values(values))


def files_by_recipe(db: Connection, root_id: int, *, stored: bool) -> dict[str, tuple[int, int]]:
    """How many records have files of their own, in the store or in the output, and their bytes."""
    table = stored_files if stored else artifacts
    query = select(table.c.recipe, func.count(table.c.key.distinct()), func.sum(table.c.size))
    query = query.filter_by(root_id=root_id).where(table.c.key != "").group_by(table.c.recipe)
    return {recipe: (count, int(size)) for recipe, count, size in db.execute(query)}


def done_without_files(db: Connection, job_id: int) -> int:
    query = select(func.count()).select_from(records).filter_by(job_id=job_id, state=State.DONE)
    is_noted = records.c.result.is_not(None)  # An index has just these.
    return db.scalar(query.where(is_noted, func.coalesce(records.c.outputs, "") == "")) or 0
