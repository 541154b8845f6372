"""Deleting old attempts, workers and faults, so that a ledger does not grow with time alone."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Column, ColumnElement, Connection, delete, exists, select

from .ledger import Ledger
from .schema import attempts, faults, workers
from .sql import among, now

_DAY_SECONDS = 24 * 3600
HISTORY_SECONDS = 30 * _DAY_SECONDS
_ROWS_PER_WRITE = 5000


def expire(ledger: Ledger) -> None:
    """Uses short transactions, and takes no write lock if nothing has expired."""
    # A worker that has a fault reports it anew every few seconds.
    is_stale = faults.c.at < now() - _DAY_SECONDS
    is_old = attempts.c.closed_at < now() - HISTORY_SECONDS
    is_long_gone = workers.c.seen_at < now() - HISTORY_SECONDS
    # An attempt that is still open needs its worker, to tell whether that lives.
    is_needed = exists().where(attempts.c.worker_id == workers.c.id, attempts.c.closed_at.is_(None))
    _drop(ledger, faults.c.worker_id, is_stale)
    _drop(ledger, attempts.c.token, is_old)
    _drop(ledger, workers.c.id, is_long_gone & ~is_needed)


def _drop(ledger: Ledger, key: Column[Any], is_expired: ColumnElement[bool]) -> None:
    def find(db: Connection) -> Sequence[str]:
        return db.scalars(select(key).where(is_expired).limit(_ROWS_PER_WRITE)).all()

    def drop(db: Connection, keys: Sequence[str]) -> None:
        db.execute(delete(key.table).where(among(db, key, keys), is_expired))

    while keys := ledger.read(find):
        ledger.write(drop, keys)
