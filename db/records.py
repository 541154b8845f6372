"""The changes that a scan, a retry or a repair makes to records."""

import collections
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, bindparam, delete, desc, func, select, tuple_, union_all, update
from sqlalchemy.exc import IntegrityError

from . import bad_input, counters
from .rows import RecordRow
from .schema import AttemptState, Mode, State, attempts, records
from .sql import among, insert_rows, now

RECORD_ROWS = select(records, bad_input.COLUMN)
PAGE_SIZE = 20_000
FIRST_PAGE = (0, 0)
_CLEAN_SLATE = {"tries": 0, "kills": 0, "max_batch": None, "not_before": None}
_CLEAN_SLATE |= {"refusals": 0, "refused_at": None}
_NO_RESULT = {"error": None, "result": None, "differs": 0}


class WriteConflict(Exception):
    """A record is no longer as a scan found it, or is already there."""


def last_id(db: Connection) -> int:
    return db.scalar(select(func.max(records.c.id))) or 0


def by_key(db: Connection, job_id: int, keys: Collection[str]) -> dict[str, RecordRow]:
    query = RECORD_ROWS.where(records.c.job_id == job_id, among(db, records.c.key, keys))
    return {row.key: row for row in RecordRow.fetch_all(db, query)}


def page(
    db: Connection,
    job_id: int,
    states: Collection[State],
    after: tuple[int, int],
    columns: Sequence[str],
) -> Sequence[RecordRow]:
    """Single records in some states, after a (chunk_number, id)."""
    chunk_number, id_ = records.c.chunk_number, records.c.id
    query = select(chunk_number, id_, *(RECORD_ROWS.selected_columns[name] for name in columns))
    query = query.filter_by(job_id=job_id, chunk_id=None).where(tuple_(chunk_number, id_) > after)
    query = query.order_by(chunk_number, id_).limit(PAGE_SIZE)
    # One query for each state, joined by UNION. With IN, the database would read and sort all the
    # rows behind the page.
    merged = union_all(*(select(query.filter_by(state=state).subquery()) for state in states))
    return RecordRow.fetch_all(db, merged.order_by("chunk_number", "id").limit(PAGE_SIZE))


def outputs_after(
    db: Connection, job_id: int, source_ids: Collection[int], after: tuple[int, int]
) -> tuple[str | None, tuple[int, int]] | None:
    """The outputs of a page of done records as one text, and where the page ends."""
    place = tuple_(records.c.chunk_number, records.c.id)
    done = (records.c.job_id == job_id, records.c.state == State.DONE, place > after)
    places = select(records.c.chunk_number, records.c.id).where(*done)
    last = db.execute(places.order_by(*place.clauses).offset(PAGE_SIZE - 1).limit(1)).first()
    last = last or db.execute(places.order_by(*map(desc, place.clauses)).limit(1)).first()
    if last is None:
        return None
    query = select(func.aggregate_strings(records.c.outputs, "\n")).where(
        *done, place <= tuple(last)
    )
    return db.scalar(query.where(among(db, records.c.source_id, source_ids))), (
        last.chunk_number,
        last.id,
    )


def add(db: Connection, job_id: int, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Insert single records. Without a column "state", they are pending."""
    if not rows:
        return
    try:
        insert_rows(db, records, columns, rows)
    except IntegrityError as error:
        if "unique" not in str(error.orig).lower():
            raise
        raise WriteConflict from error
    if "state" in columns:
        state_and_differs = operator.itemgetter(columns.index("state"), columns.index("differs"))
        sizes = collections.Counter(map(state_and_differs, rows))
        groups = [(state, differs, size) for (state, differs), size in sizes.items()]
    else:
        groups = [(State.PENDING, 0, len(rows))]
    counters.count_inserted(db, job_id, groups)


def move(db: Connection, places: Sequence[Mapping[str, Any]]) -> None:
    """Set what does not invalidate a record, such as its position. Each has a `record_id`."""
    if places:
        change = update(records).where(records.c.id == bindparam("record_id"))
        db.execute(change.values(changes=records.c.changes + 1), list(places))


def revise(db: Connection, revisions: Sequence[Mapping[str, Any]]) -> None:
    """Give records new content or a new state.

    Each revision has under "were" the digest and state that the scan saw. If the record has changed
    since, this raises WriteConflict.
    """
    found = _lock(db, [revision["record_id"] for revision in revisions])
    changes = []
    for revision in map(dict, revisions):
        row, (digest, state) = found.get(revision["record_id"]), revision.pop("were")
        # An edit of the input applies whatever workers have done since. Any other revision depends
        # on the state that the scan saw.
        is_edit = digest != revision["digest"] and revision["state"] != State.DONE
        if row is None or row.digest != digest or not (is_edit or row.state == state):
            raise WriteConflict
        # An attempt may be replacing the artifact that the scan found current.
        if row.attempt and revision["state"] == State.DONE:
            revision["state"] = State.PENDING
        changes.append(revision | _CLEAN_SLATE | {"attempt": row.attempt})
    revoke_attempts(db, {change["attempt"] for change in changes})
    for change in changes:
        # The record stays running until its revoked attempt is taken back, so that no two attempts
        # can publish it.
        if change["attempt"] and change["state"] == State.PENDING:
            change["state"] = State.RUNNING
        else:
            change["attempt"] = None
    move(db, changes)


def set_aside(db: Connection, unmet: Sequence[RecordRow], state: State) -> None:
    """Mark records as gone or unselected, except those that another scan has just moved."""
    places = {(row.id, row.source_id, row.position) for row in unmet}
    locked = _lock(db, [row.id for row in unmet]).values()
    rows = [row for row in locked if (row.id, row.source_id, row.position) in places]
    revoke_attempts(db, {row.attempt for row in rows})
    change = update(records).where(among(db, records.c.id, [row.id for row in rows]))
    db.execute(change.values(state=state, attempt=None, is_kept=False, **_NO_RESULT))


def reopen(db: Connection, ids: Collection[int]) -> int:
    """Have finished records done again."""
    change = update(records).where(among(db, records.c.id, ids))
    change = change.where(records.c.state.in_([State.DONE, State.FAILED]))
    change = change.values(state=State.PENDING, mode=Mode.COMPUTE, **_CLEAN_SLATE, **_NO_RESULT)
    return sum(db.scalars(change.returning(records.c.size)))


def keep_gone(db: Connection, ids: Collection[int]) -> None:
    change = update(records).filter_by(state=State.GONE).where(among(db, records.c.id, ids))
    db.execute(change.values(is_kept=True, mode=Mode.COMPUTE))


def drop_gone(db: Connection, ids: Collection[int]) -> None:
    db.execute(delete(records).filter_by(state=State.GONE).where(among(db, records.c.id, ids)))


def hold(db: Connection, job_id: int) -> None:
    """Have the pending records wait, with no time set, until `release`."""
    change = update(records).filter_by(job_id=job_id, state=State.PENDING)
    db.execute(change.values(state=State.WAITING, not_before=None))


def release(db: Connection, job_id: int) -> None:
    change = update(records).filter_by(job_id=job_id, state=State.WAITING, not_before=None)
    db.execute(change.values(state=State.PENDING))


def any_backing_off(db: Connection, job_id: int) -> bool:
    query = select(records.c.id).filter_by(job_id=job_id, state=State.WAITING)
    return db.scalar(query.where(records.c.not_before.is_not(None)).limit(1)) is not None


def end_back_off(db: Connection, job_id: int) -> None:
    """Make pending the records that have waited long enough."""
    change = update(records).filter_by(job_id=job_id, state=State.WAITING)
    db.execute(change.where(records.c.not_before <= now()).values(state=State.PENDING))


def _lock(db: Connection, ids: Collection[int]) -> dict[int, RecordRow]:
    if not ids:
        return {}
    columns = records.c["id", "state", "digest", "attempt", "source_id", "position"]
    query = select(*columns).where(among(db, records.c.id, ids)).with_for_update()
    return {row.id: row for row in RecordRow.fetch_all(db, query)}


def revoke_attempts(db: Connection, tokens: set[str | None]) -> None:
    if tokens := tokens - {None}:
        change = update(attempts).where(among(db, attempts.c.token, tokens))
        change = change.where(attempts.c.state == AttemptState.LIVE)
        db.execute(change.values(state=AttemptState.REVOKED))


def output_paths(outputs: str | None) -> list[str]:
    return outputs.split("\n") if outputs else []
