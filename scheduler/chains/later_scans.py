"""The scans of later steps. Any worker of a step may take its scan, under a lease."""

import contextlib
import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Sequence

from sqlalchemy import Connection

from ...common import processes
from ...common.errors import InputError, WorkerFault, describe
from ...common.periodic import Periodic
from ...common.settings import lease_seconds
from ...db import Ledger, jobs, links, progress, records, scans, workers, writes
from ...db.links import LeaseLost
from ...db.rows import JobProgressRow, JobRow
from ...db.schema import OPEN, JobState
from ...db.scope import selection_of
from ..job_spec import JobSpec, spec_of
from ..plan import check_consent
from ..scan.bulk import exclusive_bulk_work
from ..scan.reading import InputReader
from ..scan.scan import prepare_outputs
from ..scan.scanner import Scanner
from ..settings import Settings
from ..status.status_reader import status_of
from .derive import Deriver
from .step_scanner import Revised, StepScanner, checked_sections
from .steps import KindOf, Step, recorded_steps

_log = logging.getLogger("batchmill")

_POLL_SECONDS = 0.1
# A scan rests this many times as long as it has spent beyond what its new rows are worth.
_REST_PER_WASTE = 4
_SECONDS_PER_ROW = 1e-4
_EXIT_SECONDS = 5


class LaterScans:
    def __init__(
        self, ledger: Ledger, worker_id: str, kind_of: KindOf, on_work: Callable[[], object]
    ) -> None:
        self.ledger, self.worker_id = ledger, worker_id
        self.kind_of, self.on_work = kind_of, on_work
        self.stopping = threading.Event()
        self._threads: dict[int, threading.Thread] = {}

    def start_for(self, some: Iterable[JobRow]) -> None:
        """Start a thread for each job that owes a scan which no live process holds."""
        self._threads = {id_: thread for id_, thread in self._threads.items() if thread.is_alive()}
        for job in some:
            if job.follow is None or job.state != JobState.ACTIVE or job.id in self._threads:
                continue
            scan, holder = self.ledger.read(links.owed_scan, job.id), secrets.token_hex(8)
            if not scan or scan.error or not (scan.lapsed or processes.died_here(scan.process)):
                continue
            fault = self.ledger.read(workers.fault_of, job.id, self.worker_id)
            if self.stopping.is_set() or (fault and workers.is_recent(fault)):
                continue
            if self.ledger.write(
                links.acquire, scan, holder, processes.identify(), lease_seconds()
            ):
                if scan.process:
                    _log.info("Scanning for job %d in place of a process that fell silent", job.id)
                run = _LaterScan(self, job.id, holder).run
                self._threads[job.id] = threading.Thread(target=run, daemon=True)
                self._threads[job.id].start()

    def close(self) -> None:
        self.stopping.set()
        for thread in list(self._threads.values()):
            thread.join(_EXIT_SECONDS)


class _LaterScan:
    def __init__(self, owner: LaterScans, job_id: int, holder: str) -> None:
        self._owner, self._job_id, self._holder = owner, job_id, holder
        self._token = links.token_of(job_id)
        self._submitted: dict[int, float] = {}
        self._has_lost_lease = False
        self._progress: object = None
        self._ledger = owner.ledger.guarded(self._require_lease)

    def _require_lease(self, db: Connection) -> None:
        links.renew(db, self._job_id, self._holder, lease_seconds())
        self._require_same_chain(db)

    def _require_same_chain(self, db: Connection) -> Sequence[JobProgressRow]:
        """Give the earlier steps' progress, or raise LeaseLost if this scan must stop.

        It must if any step was submitted anew, since a new scan may be changing that step's
        records.
        """
        found = jobs.progress_of(db, self._submitted)
        is_stopped = any(job.id == self._job_id and job.state != JobState.ACTIVE for job in found)
        is_same = {job.id: job.submitted_at for job in found} == self._submitted
        if is_stopped or not is_same or self._has_lost_lease or self._owner.stopping.is_set():
            raise LeaseLost
        return [job for job in found if job.id != self._job_id]

    def _renew(self) -> None:
        try:
            self._ledger.write(lambda db: None)
        except LeaseLost:
            self._has_lost_lease = True

    def run(self) -> None:
        owner, job_id = self._owner, self._job_id
        try:
            with contextlib.suppress(LeaseLost), Periodic(lease_seconds() / 3, self._renew):
                self._scan_or_break_off()
        except Exception as error:
            _log.error("Cannot scan for job %d: %s", job_id, describe(error))
            owner.ledger.write(workers.report_fault, job_id, owner.worker_id, describe(error))
        finally:
            owner.ledger.write(links.release, job_id, self._holder)
            owner.on_work()

    def _scan_or_break_off(self) -> None:
        try:
            self._scan()
        except (LeaseLost, WorkerFault, OSError):
            raise
        except Exception as error:
            if not isinstance(error, InputError):
                _log.exception("The scan of job %d breaks off", self._job_id)
            self._ledger.write(scans.break_off, self._token, describe(error))

    def _scan(self) -> None:
        *earlier, step = steps = recorded_steps(self._ledger, self._job_id, self._owner.kind_of)
        self._submitted = {each.job.id: each.job.submitted_at for each in steps if each.job}
        assert step.job and step.job.follow is not None
        spec = spec_of(
            self._ledger, step.job, step.task, Settings(**step.job.follow), step.row_files
        )
        # Steps that share our first step pass rows on as they make them. Others must finish first.
        streaming = [each for each in step.earlier if each.first is step.first]
        awaited = [each for each in earlier if step.compares or each not in streaming]
        while not self._may_begin(step, awaited):
            self._poll()
        scanner = self._stream(step, spec) if step.streams else self._scan_output(step, spec)
        self._ledger.write(self._seal, scanner)

    def _may_begin(self, step: Step, awaited: Sequence[Step]) -> bool:
        if step.streams:
            is_scanned = not self._ledger.read(scans.unsealed, step.first.number)
            if not is_scanned or {} in self._ledger.read(checked_sections, step):
                return False
        return self._ledger.read(_are_settled, awaited, are_written=True)

    def _poll(self) -> Sequence[JobProgressRow]:
        self._owner.stopping.wait(_POLL_SECONDS)
        return self._ledger.read(self._require_same_chain)

    def _await_more(self, step: Step, rest: float) -> None:
        """Wait until the earlier steps settle, or have progressed and `rest` is over."""
        until = time.monotonic() + rest
        while True:
            earlier = self._poll()
            if time.monotonic() > until:
                latest = (earlier, self._ledger.read(checked_sections, step))
                if latest != self._progress:
                    self._progress = latest
                    return
            if all(map(_may_have_ended, earlier)) and self._ledger.read(_are_settled, step.earlier):
                return

    def _stream(self, step: Step, spec: JobSpec) -> Scanner:
        for first in (each for each in step.earlier if not each.streams):
            scope = self._ledger.read(selection_of, first.number)
            if scope.start or scope.end or not (scope.is_whole or spec.settings.limit):
                raise InputError(
                    f"The last scan of {first} took a part of its input. Give the command again."
                )
        prepare_outputs(self._ledger, spec, [step.source])
        deriver = Deriver(self._ledger, step)
        while True:
            with contextlib.suppress(Revised):
                return self._take_all(step, spec, deriver)

    def _take_all(self, step: Step, spec: JobSpec, deriver: Deriver) -> Scanner:
        deriver.look(is_settled=self._ledger.read(_are_settled, step.earlier))
        with exclusive_bulk_work():
            scanner = StepScanner(self._ledger, spec, step, deriver, self._token)
        while True:
            began = time.thread_time()
            listed = scanner.scan_new_rows(self._owner.on_work)
            if deriver.is_settled:
                scanner.finish()
                return scanner
            waste = time.thread_time() - began - listed * _SECONDS_PER_ROW
            self._await_more(step, _REST_PER_WASTE * waste)
            deriver.look(is_settled=self._ledger.read(_are_settled, step.earlier))

    def _scan_output(self, step: Step, spec: JobSpec) -> Scanner:
        for earlier in step.before:
            scope = self._ledger.read(selection_of, earlier.first.number)
            status = self._ledger.read(status_of, earlier.number, scope)
            if gap := next((each for each in status.steps or [status] if each.exit_code), None):
                raise InputError(
                    f"{step.task.name} reads the whole output of {earlier}, and job {gap.job} has "
                    f"gaps. See `batchmill failures {gap.job}`, and then `batchmill retry`."
                )
        input_ = InputReader.of(spec)
        check_consent(self._ledger, spec, input_)
        prepare_outputs(self._ledger, spec, input_.sources.values())
        scanner = Scanner(
            self._ledger, spec, self._job_id, input_, self._token, self._owner.on_work
        )
        scanner.scan()
        return scanner

    def _seal(self, db: Connection, scanner: Scanner) -> None:
        scanner.close(db)
        scans.seal(db, [self._token])
        records.release(db, self._job_id)
        workers.clear_fault(db, self._job_id, self._owner.worker_id)
        # Consent was given for this scan. A later one, such as after a retry, has none.
        links.set_settings(
            db, self._job_id, scanner.settings.model_dump(include={"limit", "append"})
        )


def _may_have_ended(job: JobProgressRow) -> bool:
    """A cheap test that spares most calls of `_are_settled`.

    The counters cover all of a job's records, so under a selection they rule nothing out.
    """
    return bool(job.selection) or job.done + job.failed >= job.total


def _are_settled(db: Connection, steps: Sequence[Step], *, are_written: bool = False) -> bool:
    """Whether no step has anything left to compute. With `are_written`, nor a table to write.

    They must be in order, since a busy one feeds those after it. Shards are always awaited, since
    results may move into them.
    """
    owes = writes.any_owed if are_written else writes.owes_shards
    for step in steps:
        scope = selection_of(db, step.number)
        if scans.unsealed(db, step.number) or progress.has(db, step.number, *OPEN, scope=scope):
            return False
        if owes(db, step.number, scope):
            return False
    return True
