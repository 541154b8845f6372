"""The Python API. Everything that the commands do is done through it."""

from ..common.errors import BatchmillError, InputError, WorkerFault
from ..scheduler.chains.trace import Stop
from ..scheduler.erasing import Cleaning
from ..scheduler.plan import Plan
from ..scheduler.status.audit import Audit, ManifestRow
from ..scheduler.status.results import Failure, Results
from ..scheduler.status.row_audit import Damage
from ..scheduler.status.status import Status
from .job import Job, job, jobs
from .stores import clean
from .submit import enqueue, plan, run

__all__ = [
    "Audit",
    "BatchmillError",
    "Cleaning",
    "Damage",
    "Failure",
    "InputError",
    "Job",
    "ManifestRow",
    "Plan",
    "Results",
    "Status",
    "Stop",
    "WorkerFault",
    "clean",
    "enqueue",
    "job",
    "jobs",
    "plan",
    "run",
]
