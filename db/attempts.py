"""An attempt after its claim: it fences and commits, or it is revoked and its records freed."""

import collections
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, case, delete, func, insert, select, update

from . import artifacts, counters, jobs, links, runs, sql_writes, stored_files, writes
from .rows import AttemptRow, UnclosedAttemptRow, WriteRow
from .schema import UNCLOSED, AttemptState, Mode, State, attempts, records, roots, workers
from .scope import Scope
from .sql import among, now, storable_message, upsert
from .writes import Written

MAX_TRIES = 3
# A kill with no known cause is most likely pre-emption, so it takes many to fail a record.
MAX_KILLS = 20
_BACK_OFF_SECONDS = (0.25, 1.0)
_ALARMS_PER_CRASH = 10
_UPKEEP_SECONDS = 24 * 3600
_UNCLOSED = (
    select(*attempts.c["token", "job_id", "worker_id", "process", "state", "root_id"])
    .add_columns(roots.c.location, (attempts.c.lease_until < now()).label("lapsed"))
    .add_columns(workers.c.process.label("parent"))
    .join(roots, roots.c.id == attempts.c.root_id)
    .join(workers, workers.c.id == attempts.c.worker_id, isouter=True)
    .where(attempts.c.state.in_(UNCLOSED))
)


class Death(NamedTuple):
    """How a worker child ended. Without a cause, it was killed from outside."""

    cause: str | None
    out_of_memory: bool = False


class Ending(NamedTuple):
    """The state in which an attempt leaves a record. WAITING with an error counts as a try."""

    state: State
    error: str | None = None
    changes: tuple[tuple[str, Any], ...] = ()
    """Further columns to set in the record's row."""
    delay: float = _BACK_OFF_SECONDS[0]
    """How long it waits, if that counts as no try."""


@dataclass
class Report:
    endings: dict[tuple[int, Ending], list[int]] = field(default_factory=dict)
    """The positions of the records, by their row's id and their ending."""
    computed: int = 0
    changed_shards: set[int] = field(default_factory=set)
    """The shards that the batch has records for, but has not written."""
    written: list[Written] = field(default_factory=list)
    vacated: list[str] = field(default_factory=list)
    """Reserved paths at which no artifact lies."""
    restored: list[str] = field(default_factory=list)
    """The files that have come back from the store."""
    seconds: dict[str, float] = field(default_factory=dict)
    sql_written: tuple[int, dict[str, int]] | None = None
    """Up to which of the job's changes its SQL table is now written, and the notes on that."""


class Revoked(Exception):
    """The attempt no longer holds its records."""


def require_live(db: Connection, token: str) -> None:
    attempt = _lock(db, token)
    if not attempt or attempt.state != AttemptState.LIVE:
        raise Revoked


def begin_upkeep(db: Connection, token: str, root_id: int, process: str) -> None:
    """An attempt of no job, under which a command rewrites packs. Nothing renews its lease."""
    row = upsert(db, attempts).values(
        token=token,
        job_id=0,
        root_id=root_id,
        worker_id="",
        process=process,
        state=AttemptState.LIVE,
        isolated=False,
        record_ids=[],
        started_at=now(),
        lease_until=now() + _UPKEEP_SECONDS,
    )
    db.execute(row.on_conflict_do_nothing())


def end_upkeep(db: Connection, token: str) -> None:
    db.execute(delete(attempts).filter_by(token=token))


def acquire_shards(
    db: Connection, job_id: int, token: str, shard_ids: Collection[int], scope: Scope
) -> list[WriteRow]:
    """Lock the shards whose last open records this batch holds, so that it can write them."""
    require_live(db, token)
    return writes.acquire(
        db, job_id, token, writes.completed_by(db, job_id, token, shard_ids, scope)
    )


def hand_over(
    db: Connection, token: str, new_token: str, places: Mapping[int, Sequence[int]]
) -> list[int]:
    """Give some of an attempt's records to a new attempt, which can then commit by itself.

    `places` has their positions by the ids of their rows. Gives the new ids of those rows.
    """
    if earlier := _lock(db, new_token):  # The transaction is being repeated.
        return earlier.record_ids
    attempt = _lock(db, token)
    if not attempt or attempt.state != AttemptState.LIVE:
        raise Revoked
    ids = []
    for id_, positions in places.items():
        row = runs.get(db, id_)
        ids += [id_] if row.size == len(positions) else runs.split(db, row, [positions])
    db.execute(update(records).where(among(db, records.c.id, ids)).values(attempt=new_token))
    shared = ("job_id", "root_id", "worker_id", "process", "state", "started_at", "lease_until")
    row = {name: getattr(attempt, name) for name in shared}
    db.execute(insert(attempts).values(**row, token=new_token, isolated=False, record_ids=ids))
    return ids


def fence(db: Connection, token: str, paths: Collection[str]) -> None:
    """Check that an attempt may publish, and note the paths that it is about to change."""
    change = update(attempts).filter_by(token=token, state=AttemptState.LIVE)
    if not db.execute(change.values(reserved=list(paths))).rowcount:
        raise Revoked


def commit(db: Connection, token: str, report: Report) -> None:
    attempt = _lock(db, token)
    if attempt and attempt.state == AttemptState.CLOSED and attempt.seconds is not None:
        return  # The transaction is being repeated, and its first run did commit.
    if not attempt or attempt.state != AttemptState.LIVE:
        raise Revoked
    artifacts.remove(db, attempt.root_id, report.vacated)
    stored_files.remove(db, report.restored)
    _end_records(db, attempt, report.endings)
    for written in report.written:
        writes.finish(db, written)
    if any(written.lost for written in report.written):
        links.request_later_scans(db, attempt.job_id)
    writes.request(db, attempt.job_id, report.changed_shards)
    if report.written:
        sql_writes.request(db, attempt.job_id)
    if report.sql_written:
        sql_writes.finish(db, token, *report.sql_written)
    _close(db, attempt, done=report.computed, seconds=report.seconds)
    counters.count_computed(db, attempt.job_id, attempt.worker_id, report.computed)


def _end_records(
    db: Connection, attempt: AttemptRow, endings: Mapping[tuple[int, Ending], list[int]]
) -> None:
    by_row = collections.defaultdict(list)
    for id_, ending in endings:
        by_row[id_].append(ending)
    by_state: dict[State, list[int]] = collections.defaultdict(list)
    by_delay: dict[float, list[int]] = collections.defaultdict(list)
    changes, raised = {}, {}
    for row_id, own in by_row.items():
        ids = [row_id]
        if len(own) > 1:
            ids = runs.split(db, runs.get(db, row_id), [endings[row_id, each] for each in own])
        for id_, (state, error, columns, delay) in zip(ids, own, strict=True):
            if columns or error:
                changes[id_] = {**dict(columns), "error": error and storable_message(error)}
            if state == State.WAITING and error:
                raised[id_] = error
            elif state == State.WAITING:
                by_delay[delay].append(id_)
            else:
                by_state[state].append(id_)
    _set_each(db, changes)
    _back_off(db, attempt.job_id, raised)
    token = attempt.token
    _set(db, token, by_state[State.PENDING], state=State.PENDING)
    for delay, ids in by_delay.items():
        _set(db, token, ids, state=State.WAITING, not_before=now() + delay)
    ended = {"mode": Mode.COMPUTE, "worker_id": attempt.worker_id, "changes": records.c.changes + 1}
    _set(db, token, by_state[State.FAILED], state=State.FAILED, **ended)
    _set(db, token, by_state[State.DONE], state=State.DONE, error=None, **ended)


def _back_off(db: Connection, job_id: int, errors: Mapping[int, str]) -> None:
    """Count a try against each record. After the last, it goes to a worker to be rejected."""
    if not errors:
        return
    tries = records.c.tries
    is_last = tries + 1 >= MAX_TRIES
    change = update(records).where(among(db, records.c.id, errors))
    change = change.values(
        state=case((is_last, State.PENDING), else_=State.WAITING),
        mode=case((is_last, Mode.REJECT), else_=records.c.mode),
        attempt=None,
        tries=tries + 1,
        not_before=now() + case((tries == 0, _BACK_OFF_SECONDS[0]), else_=_BACK_OFF_SECONDS[1]),
    )
    charged = db.execute(change.returning(tries, records.c.size)).all()
    if first_tries := sum(row.size for row in charged if row.tries == 1):
        cause = next(iter(errors.values())).partition("\n")[0]
        jobs.raise_alarms(db, job_id, first_tries, cause)


def renew(db: Connection, tokens: Collection[str], lease: float) -> None:
    change = update(attempts).where(among(db, attempts.c.token, tokens))
    db.execute(change.values(lease_until=now() + lease))


def unclosed(db: Connection) -> Sequence[UnclosedAttemptRow]:
    return UnclosedAttemptRow.fetch_all(db, _UNCLOSED)


def locations(db: Connection, tokens: Collection[str]) -> dict[str, str]:
    """The output of each of these attempts, closed or not."""
    query = select(attempts.c.token, roots.c.location).join(roots, roots.c.id == attempts.c.root_id)
    return dict(db.execute(query.where(among(db, attempts.c.token, tokens))).all())


def revoke(db: Connection, token: str, *, only_if_lapsed: bool = False) -> bool:
    """Forbid an attempt to publish or commit. False if it has closed, or is still live."""
    change = update(attempts).filter_by(token=token, state=AttemptState.LIVE)
    if only_if_lapsed:
        change = change.where(attempts.c.lease_until < now())
    db.execute(change.values(state=AttemptState.REVOKED))
    return db.scalar(select(attempts.c.state).filter_by(token=token)) == AttemptState.REVOKED


def free(db: Connection, token: str, death: Death | None = None) -> None:
    """Make a revoked attempt's records pending. Its staging must have been withdrawn."""
    attempt = _lock(db, token)
    if not attempt or attempt.state != AttemptState.REVOKED:
        return
    artifacts.distrust(db, attempt.root_id, attempt.reserved or [], written_by=token)
    if death and attempt.record_ids:
        _narrow_down_crash(db, attempt, death)
    elif death and death.cause:
        for write in writes.held_by(db, attempt.job_id, token):
            writes.charge(db, write, death.cause)
        if sql_writes.is_held_by(db, token):
            jobs.halt(db, attempt.job_id, f"Its SQL table was not written: {death.cause}.")
    _set(db, token, attempt.record_ids, state=State.PENDING)
    _close(db, attempt)


def _narrow_down_crash(db: Connection, attempt: AttemptRow, death: Death) -> None:
    """Give a dead child's records smaller batches. Only a record that was alone is charged."""
    ids = attempt.record_ids
    own = (among(db, records.c.id, ids), records.c.attempt == attempt.token)
    change = update(records).where(*own)
    size = db.scalar(select(func.sum(records.c.size)).where(*own))
    if not size:
        return
    if size > 1 or not attempt.isolated:
        share = 4 if death.cause and not death.out_of_memory else 2
        db.execute(change.values(max_batch=max(1, size // share)))
        if death.out_of_memory and attempt.isolated:
            jobs.lower_batch_ceiling(db, attempt.job_id, max(1, size // 2))
    elif death.cause:
        db.execute(change.values(max_batch=1, error=storable_message(death.cause)))
        _back_off(db, attempt.job_id, {ids[0]: death.cause})
        jobs.raise_alarms(db, attempt.job_id, _ALARMS_PER_CRASH, death.cause)
    else:
        db.execute(change.values(kills=records.c.kills + 1))
        error = f"its worker child was killed {MAX_KILLS} times while it had this record alone"
        db.execute(change.where(records.c.kills >= MAX_KILLS).values(mode=Mode.REJECT, error=error))


def _lock(db: Connection, token: str) -> AttemptRow | None:
    return AttemptRow.fetch_first(db, select(attempts).filter_by(token=token).with_for_update())


def _close(db: Connection, attempt: AttemptRow, **values: Any) -> None:
    writes.release(db, token := attempt.token)
    if not attempt.record_ids:
        sql_writes.release(db, attempt.job_id, token)
    change = update(attempts).filter_by(token=token).values(values)
    db.execute(
        change.values(state=AttemptState.CLOSED, closed_at=now(), record_ids=[], reserved=[])
    )


def _set(db: Connection, token: str, ids: Collection[int], **values: Any) -> None:
    if ids:
        change = update(records).where(among(db, records.c.id, ids), records.c.attempt == token)
        db.execute(change.values(attempt=None, **values))


def _set_each(db: Connection, values: Mapping[int, Mapping[str, Any]]) -> None:
    by_columns: dict[tuple[str, ...], list[dict[str, Any]]] = {}
    for id_, columns in values.items():
        by_columns.setdefault(tuple(columns), []).append({**columns, "record_id": id_})
    for rows in by_columns.values():
        db.execute(update(records).where(records.c.id == bindparam("record_id")), rows)
