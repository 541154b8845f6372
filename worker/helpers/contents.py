"""Turning the contents that a task has yielded into bytes, and those into staged files."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

from ...common.errors import JobError
from ...common.parallel import fan_out
from ...storage.places.place import Staging
from ...tasks import Artifact, Part
from ..blame import charge
from ..outcomes import Done, Item, Rejected

_BYTES_AT_ONCE = 64 << 20


def write_contents(
    items: Sequence[Item],
    staging: Staging,
    *,
    debug: bool,
    packing: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext,
) -> int:
    """Give the bytes made. Deferred contents are made within `packing`, a few at a time.

    Packing is apart from writing, so that `fan_out` sees how long the storage alone takes.
    """
    waiting, total = _take_contents(items), 0
    while True:
        with packing():
            files, size = _pack_some(waiting, debug)
        staged = fan_out(lambda file: staging.write(file[1], (file[2],)), files)
        for (done, _, _), each in zip(files, staged, strict=True):
            done.staged += (each,)
        total += size
        if size < _BYTES_AT_ONCE:
            return total


def _take_contents(items: Sequence[Item]) -> Iterator[tuple[Item, Done, Artifact | Part]]:
    for item in items:
        if isinstance(done := item.outcome, Done) and done.contents:
            contents, done.contents = done.contents, ()
            yield from ((item, done, content) for content in contents if item.is_done)


def _pack_some(
    waiting: Iterator[tuple[Item, Done, Artifact | Part]], debug: bool
) -> tuple[list[tuple[Done, str, bytes]], int]:
    files, size = [], 0
    for item, done, outcome in waiting:
        try:
            content = _bytes_of(outcome)
        except Exception as error:
            item.outcome = charge(error, debug=debug)
            continue
        if isinstance(outcome, Part) and done.part is not None:
            item.outcome = Rejected("it gave two Parts, and has one place in its file. Join them")
        elif isinstance(outcome, Part):
            done.part, done.is_reusable = content, outcome.is_reusable
        else:
            files.append((done, outcome.path, content))
        size += len(content)
        if size >= _BYTES_AT_ONCE:
            break
    return files, size


def _bytes_of(outcome: Artifact | Part) -> bytes:
    content = outcome.content() if callable(outcome.content) else outcome.content
    content = content.encode() if isinstance(content, str) else content
    if not isinstance(content, bytes):
        raise JobError("The task gave content that is not bytes. Give bytes.")
    return content
