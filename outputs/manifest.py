"""A job's records, each with its files and its state."""

from collections.abc import Iterator
from typing import NamedTuple

from ..common.secrets import redact
from ..db import Ledger
from ..db.rows import JobRow
from ..db.schema import State
from ..results.notes import reason_dropped
from ..tasks.models.pins import revision_of
from .files import is_replaced, record_files


class ManifestRow(NamedTuple):
    key: str
    path: str | None
    bytes: int | None
    checksum: str | None
    state: str
    adopted: bool
    model_revision: str | None
    error: str | None


def manifest(ledger: Ledger, job: JobRow) -> Iterator[ManifestRow]:
    pin = next(iter(job.pins.values()), None)
    revision = revision_of(pin) if pin else None
    for items in record_files(ledger, job.id, list(State), rows=True):
        for item in items:
            row, state, artifact = item.row, item.row.state, item.artifact
            if state not in (State.DONE, State.GONE):
                artifact = None
            is_theirs = state == State.DONE and artifact and is_replaced(item, job)
            reason = reason_dropped(row.result) if state == State.DONE else None
            yield ManifestRow(
                key=item.key,
                path=item.path and f"{item.location}/{item.path}",
                bytes=artifact.size if artifact else None,
                checksum=artifact.checksum if artifact else None,
                state="replaced" if is_theirs else "dropped" if reason else state,
                adopted=bool(artifact and artifact.adopted),
                model_revision=None if is_theirs else revision,
                error=(why := row.error or reason) and redact(why).partition("\n")[0],
            )
