"""`status`: the jobs and workers of a ledger, once or kept up to date."""

import dataclasses
import sys
import time
from typing import Any

from .. import api
from ..api.job import open_ledger
from ..common.wording import inert
from ..db import jobs
from ..db.status import store_bytes
from ..scheduler.status.status import WorkerStatus, describe_worker, live_workers
from ..scheduler.status.status_reader import statuses_of
from .summary import status_lines
from .terminal import say, say_json

_LOOKED_AT = 200
_AT_REST_SHOWN = 10
_REDRAW_SECONDS = 1
_LOG_SECONDS = 5


class Overview:
    def __init__(self, ledger: str | None, job_id: int | None) -> None:
        self._location = ledger
        self._ledger = open_ledger(ledger, create=False)
        self._job_id = job_id

    def _read(self) -> tuple[list[api.Status], list[WorkerStatus]]:
        if self._job_id is not None:
            status = api.job(self._job_id, ledger=self._ledger).status()
            return [status], list(status.workers)
        statuses = self._ledger.read(statuses_of, self._ledger.read(jobs.newest_first, _LOOKED_AT))
        shown = [s for n, s in enumerate(statuses) if n < _AT_REST_SHOWN or not s.is_at_rest]
        return shown, [describe_worker(row) for row in self._ledger.read(live_workers)]

    def lines(self) -> list[str]:
        statuses, workers = self._read()
        if not (statuses or workers):
            return [f"The ledger {self._ledger.name} has no jobs yet."]
        return status_lines(statuses, workers, self._store_bytes(statuses))

    def _store_bytes(self, statuses: list[api.Status]) -> dict[int, int]:
        return self._ledger.read(
            store_bytes, {s.job for each in statuses for s in each.steps or [each]}
        )

    def as_json(self) -> dict[str, Any]:
        """The job asked for; or else the latest, together with all jobs and workers."""
        shown, at_work = self._read()
        sizes, workers = self._store_bytes(shown), list(map(dataclasses.asdict, at_work))
        statuses = [dataclasses.asdict(each) | {"store_bytes": sizes[each.job]} for each in shown]
        latest = statuses[0] if statuses else {}
        return (
            latest if self._job_id is not None else {**latest, "jobs": statuses, "workers": workers}
        )

    def watch(self, as_json: bool) -> None:
        """Until interrupted; or, for one job, until it is at rest."""
        from rich.live import Live
        from rich.text import Text

        self._ledger = open_ledger(self._location)
        redraws = sys.stdout.isatty() and not as_json
        with Live(auto_refresh=False, transient=not redraws, redirect_stdout=False) as live:
            while True:
                is_over = self._job_id is not None and self._read()[0][0].is_at_rest
                if redraws:
                    live.update(Text("\n".join(map(inert, self.lines()))), refresh=True)
                elif as_json:
                    say_json(self.as_json())
                else:
                    say(time.strftime("%Y-%m-%d %H:%M:%S"), *self.lines(), "")
                if is_over:
                    return
                time.sleep(_REDRAW_SECONDS if redraws else _LOG_SECONDS)
