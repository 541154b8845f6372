"""The Python API. Everything that the commands do is done through it."""

from ..common.errors import BatchmillError, InputError, WorkerFault
from ..outputs.damage import Audit, Damage
from ..outputs.manifest import ManifestRow
from ..scheduler.chains.trace import Stop
from ..scheduler.erasing import Cleaning
from ..scheduler.plan import Plan
from ..scheduler.status.results import Failure, Results
from ..scheduler.status.status import Status
from ..scheduler.status.usage import Usage
from ..scheduler.versions.changes import ColumnChange
from ..scheduler.versions.results import Row
from ..scheduler.versions.standing import Version
from .history import Diff, diff, restore, versions
from .job import Job, job, jobs
from .showing import Rows, show
from .stores import clean
from .submit import enqueue, plan, run
from .trial import Trial, try_sample

__all__ = [
    "Audit",
    "BatchmillError",
    "Cleaning",
    "ColumnChange",
    "Damage",
    "Diff",
    "Failure",
    "InputError",
    "Job",
    "ManifestRow",
    "Plan",
    "Results",
    "Row",
    "Rows",
    "Status",
    "Stop",
    "Trial",
    "Usage",
    "Version",
    "WorkerFault",
    "clean",
    "diff",
    "enqueue",
    "job",
    "jobs",
    "plan",
    "restore",
    "run",
    "show",
    "try_sample",
    "versions",
]
