"""The rules that keep a job's counters right, so that `status` never has to walk its records.

`total`, `done`, `failed` and `differs` are sums over the job's rows in `records`, by `_counted_in`.
A row counts for its `size`, which is 1 unless it is a run.

- An UPDATE needs no care. The trigger `count_records` (migration 0002) applies the same rule.
- An INSERT must be followed by `count_inserted`. A trigger would double the cost of a scan.
- A DELETE has no trigger either, so it goes through `delete_records`, unless the rows are gone
  already, and so count for nothing.

`computed` is no sum over records. It counts work that was done, and only grows.
"""

from collections.abc import Collection, Iterable

from sqlalchemy import Connection, bindparam, delete, update

from .schema import COUNTED, State, jobs, records, workers
from .sql import among

_SUMS = ("total", "done", "failed", "differs")
_ADD = (
    update(jobs)
    .filter_by(id=bindparam("job"))
    .values({name: jobs.c[name] + bindparam(f"more_{name}") for name in _SUMS})
)


def _counted_in(state: str, differs: int) -> list[str]:
    if state == State.DONE:
        return ["total", "done", "differs"] if differs else ["total", "done"]
    if state == State.FAILED:
        return ["total", "failed"]
    return ["total"] if state in COUNTED else []


def count_inserted(db: Connection, job_id: int, groups: Iterable[tuple[str, int, int]]) -> None:
    """Each group is a state, a value of `differs`, and the number of new records that have both."""
    added: dict[str, int] = dict.fromkeys(_SUMS, 0)
    for state, differs, size in groups:
        for name in _counted_in(state, differs):
            added[name] += size
    db.execute(_ADD, {"job": job_id} | {f"more_{name}": count for name, count in added.items()})


def delete_records(db: Connection, ids: Collection[int]) -> set[int]:
    """Gives the chunks that the rows had."""
    chosen = among(db, records.c.id, ids)
    db.execute(update(records).where(chosen).values(state=State.GONE))  # This fires the trigger.
    return set(db.scalars(delete(records).where(chosen).returning(records.c.chunk_id)))


def count_computed(db: Connection, job_id: int, worker_id: str, count: int) -> None:
    if count:
        db.execute(update(jobs).filter_by(id=job_id).values(computed=jobs.c.computed + count))
        change = update(workers).filter_by(id=worker_id)
        db.execute(change.values(computed=workers.c.computed + count))
