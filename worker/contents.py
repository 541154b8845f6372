"""Turning what a task has yielded into bytes, and those into staged files."""

import threading
from collections.abc import Iterator

from ..storage.errors import JobError
from ..storage.parallel import fan_out
from ..tasks import Artifact, Part
from ..tasks.hardware import allotted_cores
from .assignment import Assignment
from .batch import Batch, Item
from .compute import charge, require_record_fault

_BYTES_AT_ONCE = 64 << 20
# Writers outnumber the cores. Those beyond them would only fight for the interpreter.
_cores = threading.Semaphore(allotted_cores())

_File = tuple[Item, str, bytes]


def write_contents(work: Assignment, batch: Batch, items: list[Item]) -> None:
    """Packing is apart from writing, so that `fan_out` sees how long the storage alone takes."""
    waiting = iter(items)
    while files := _pack_some(work, waiting):
        staged = fan_out(lambda file: batch.staging.write(file[1], (file[2],)), files)
        for (item, _, _), each in zip(files, staged, strict=True):
            item.staged.append(each)


def _pack_some(work: Assignment, items: Iterator[Item]) -> list[_File]:
    files: list[_File] = []
    size = 0
    with _cores, work.child.pulse.within(work.job.timeout):
        for item in items:
            if not item.is_done:
                continue
            try:
                contents = [(each, _bytes_of(work, each)) for each in item.unwritten]
            except Exception as error:
                require_record_fault(work, error)
                charge(work, item, error)
                continue
            item.unwritten = []
            for outcome, content in contents:
                if isinstance(outcome, Part):
                    item.part = content
                else:
                    files.append((item, outcome.path, content))
                    size += len(content)
            if size >= _BYTES_AT_ONCE:
                break
    return files


def _bytes_of(work: Assignment, outcome: Artifact | Part) -> bytes:
    content = outcome.content() if callable(outcome.content) else outcome.content
    content = content.encode() if isinstance(content, str) else content
    if not isinstance(content, bytes):
        raise JobError(f"{work.task.name} gave content that is not bytes. Give bytes.")
    return content
