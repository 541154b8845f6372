"""A scan of a job's input, from the check that it may start to its seal."""

from collections.abc import Callable, Iterable

from sqlalchemy import Connection

from ...common import processes
from ...common.errors import InputError, describe
from ...common.periodic import Periodic
from ...common.settings import lease_seconds
from ...db import Ledger, Scope, attempts, scans
from ...db.rows import JobRow
from ...db.tokens import new_token
from ...storage.places import open_place
from ...tasks import Source
from ..job_spec import JobSpec
from ..plan import check_consent
from .bulk import tuned_for_bulk
from .reading import InputReader
from .scanner import Scanner


class Scan:
    """Checking, beginning and running are apart, so that a chain is checked before it starts."""

    def __init__(self, ledger: Ledger, spec: JobSpec, input_: InputReader | None = None) -> None:
        """Check that the job may start."""
        self._ledger, self._spec, self.token = ledger, spec, new_token(ledger)
        self._selection = str([spec.settings.start, spec.settings.end, spec.settings.limit])
        self._input = input_ or InputReader.of(spec)
        check_consent(ledger, spec, self._input)
        prepare_outputs(ledger, spec, self._input.sources.values())
        self.pruned = 0
        """How many files and rows --prune has removed."""

    def begin(self, db: Connection, job: JobRow) -> None:
        """Record the scan, in the transaction that records its job."""
        self.job = job
        self._renew(db, job.id)

    def _renew(self, db: Connection, job_id: int) -> None:
        fields = {"job_id": job_id, "process": processes.identify(), "selection": self._selection}
        scans.renew(db, self.token, lease_seconds(), **fields)

    def run(self, on_work: Callable[[], object] = lambda: None) -> Scope:
        """Scan and seal. `on_work` is called when there may be new work, and none that is stale."""
        ledger, lease = self._ledger, lease_seconds()
        renewal = Periodic(lease / 3, lambda: ledger.write(self._renew, self.job.id), None)
        try:
            with renewal, tuned_for_bulk():
                scanner = Scanner(ledger, self._spec, self.job.id, self._input, self.token, on_work)
                scanner.scan()
            ledger.write(self._seal, scanner)
        except BaseException as error:
            cause = describe(error) if isinstance(error, Exception) else "It was interrupted."
            ledger.write(scans.break_off, self.token, cause)
            raise
        self.pruned = scanner.pruned
        on_work()
        return scanner.scope

    def _seal(self, db: Connection, scanner: Scanner) -> None:
        scanner.close(db)
        # This scan has covered the records of any broken scan with the same selection, so seal
        # those too. A scan that is alive on another machine records itself again when it renews its
        # lease.
        completed = [
            scan.token
            for scan in scans.unsealed(db, self.job.id)
            if scan.selection == self._selection or self._spec.settings.selects_all
            if scan.error or not processes.find(scan.process)
        ]
        scans.seal(db, [self.token, *completed])


def prepare_outputs(ledger: Ledger, spec: JobSpec, sources: Iterable[Source]) -> None:
    """Make the output folders, refuse those that another ledger is writing, and tidy up."""
    task = spec.task
    for folder in {source.output or task.output_folder() for source in sources}:
        output = open_place(folder)
        output.create()
        stagings = output.stagings()
        unclosed = {attempt.token for attempt in ledger.read(attempts.unclosed)}
        for token, owner in stagings.items():
            if token.startswith(ledger.id):
                if token not in unclosed:
                    output.withdraw(token)
            # It has no known owner. If one wakes, it only has to repeat its batch.
            elif owner is None:
                output.withdraw(token)
            elif owner.target == spec.fields["target"] and owner.recipe != spec.recipe:
                raise InputError(
                    f"A job of another ledger is writing to {folder} with another model or "
                    "options. Wait for it, or use the same --ledger for both."
                )
