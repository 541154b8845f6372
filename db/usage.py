"""The tokens that jobs have used.

Each worker child keeps running totals in a row of its own, so that writing it twice does no harm.
"""

import collections
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, select

from .rows import MeterRow
from .schema import jobs, meters
from .sql import among, now, upsert


def put(db: Connection, totals: Mapping[str, Any]) -> None:
    values = {"seen_at": now(), **totals}
    db.execute(
        upsert(db, meters).values(values).on_conflict_do_update(index_elements=["id"], set_=values)
    )


def of_recipes(db: Connection, recipes: Collection[str]) -> Sequence[MeterRow]:
    query = select(meters, (now() - meters.c.seen_at).label("silent_seconds"))
    return MeterRow.fetch_all(db, query.where(among(db, meters.c.recipe, recipes)))


def by_job(db: Connection, keys: Iterable[Sequence[str]]) -> dict[tuple[str, str], list[MeterRow]]:
    """A key is a job's command and recipe. `try` has those too, and they outlast `forget`."""
    wanted, found = {tuple(key) for key in keys}, collections.defaultdict(list)
    for row in of_recipes(db, {recipe for _, recipe in wanted}):
        if (row.command, row.recipe) in wanted:
            found[row.command, row.recipe].append(row)
    return found


def lock_budget(db: Connection, key: Sequence[str]) -> None:
    """Reservations against one budget take turns, on the row of the first job that shares it."""
    db.execute(select(jobs.c.id).filter_by(command=key[0], recipe=key[1]).with_for_update())


def copy(db: Connection, rows: Iterable[MeterRow]) -> None:
    for row in rows:
        put(db, {column.key: getattr(row, column.key) for column in meters.c})
