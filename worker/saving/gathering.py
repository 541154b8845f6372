"""Giving `Task.gather` the inputs whose cells a table copies, as its scan found them."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

from ...common.errors import InputError
from ...scheduler.chains.step_scanner import STEPS_BEFORE
from ...scheduler.chains.steps import recorded_steps
from ...scheduler.chains.whole_table import WholeTable
from ...scheduler.scan.reading import digest_of
from ...storage.digests import checksum
from ...storage.paths import remap
from ...tasks import Task
from ...tasks.rows.base import RowTask
from ..attempt.job_context import JobContext


@contextlib.contextmanager
def gathering(
    job: JobContext, task: Task, digests: Mapping[str, str]
) -> Iterator[Callable[[], str | None]]:
    """Gives a function that names a changed input, if there is one."""
    in_turn = contextlib.nullcontext() if task.gathers_side_by_side else job.lock("gather")
    with in_turn, _table_inputs(job, task, digests) as find_changed:
        yield find_changed


@contextlib.contextmanager
def _table_inputs(
    job: JobContext, task: Task, digests: Mapping[str, str]
) -> Iterator[Callable[[], str | None]]:
    if isinstance(task, RowTask) and not task.copies_input:
        yield lambda: None
        return
    if STEPS_BEFORE not in digests:
        yield lambda: next((n for n, d in digests.items() if not _is_unchanged(task, n, d)), None)
        return
    step = recorded_steps(job.ledger, job.id, job.child.kind_of)[-1]
    with contextlib.closing(WholeTable(job.ledger, step)) as table, step.reading(table):
        yield lambda: None if table.digest() == digests[STEPS_BEFORE] else STEPS_BEFORE


def _is_unchanged(task: Task, name: str, digest: str) -> bool:
    """`name` is that of a file, or of a source that has several."""
    if (file := remap(name)).is_file():
        return checksum(file).digest == digest
    with contextlib.suppress(InputError, FileNotFoundError):
        return any(digest_of(s) == digest for s in task.sources() if s.deciding_files)
    return False
