"""A helper process. It decodes and encodes for one worker child, and dies with it."""

import faulthandler
import os
import socket
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from ...common.errors import BatchmillError, JobError, WorkerFault, describe
from ...scheduler.task_spec import PackedClass, TaskSpec, unpack_class
from ...storage.digests import Checksum
from ...storage.paths import remap
from ...storage.places import open_place
from ...storage.places.place import Staged, Withdrawn
from ...tasks.contract.introspection import is_built_in
from ...tasks.watching.observing import Watcher
from ..blame import GpuFault
from ..service import descendants
from .channel import Channel
from .hooks import Hooks

# Where they compete for a core, the model's threads go first: each of its steps waits for them all.
_NICENESS = 5


class _Server:
    """A request names a method, of this class or of the open job's hooks, with its arguments."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._hooks: Hooks | None = None
        self._watcher, self._is_watching = Watcher(), False

    def open(self, import_path: Sequence[str], packed: PackedClass, spec: TaskSpec) -> None:
        sys.path[:] = import_path
        task = spec.make_task(unpack_class(packed))
        spec.check_model_files()
        self._hooks, self._is_watching = Hooks(task), not is_built_in(type(task))

    def holding(self, paths: Sequence[str], location: str) -> set[str]:
        return open_place(remap(location)).holding(paths)

    def publish(self, moves: Sequence[Any], location: str, token: str) -> dict[str, str]:
        """Rename only out of the staging, so that this fails once the staging is withdrawn."""
        artifacts = [
            Staged(path, staged, Checksum(0, ""), is_folder) for path, staged, is_folder in moves
        ]
        return open_place(remap(location)).join(token).publish(artifacts)

    def answer(self) -> None:
        try:
            method, *arguments = self._channel.receive()
            target = self if hasattr(self, method) else self._hooks
            with self._watcher if self._is_watching and target is not self else nullcontext():
                answer = getattr(target, method)(*arguments)
            self._channel.send((answer, self._watcher.take()))
        except (EOFError, ConnectionError):
            os._exit(0)
        except Exception as error:
            self._channel.send(_for_the_child(error))


def _for_the_child(error: Exception) -> Any:
    """An error that no record has caused, as a plain one that is sure to pickle."""
    if isinstance(error, Withdrawn):
        return Withdrawn()
    if isinstance(error, GpuFault):
        return JobError(
            "decode_record or encode_result uses the GPU, which helpers do not see. "
            "Move that work to process, or pass --helpers 0."
        )
    if isinstance(error, JobError):
        return JobError(str(error))
    return WorkerFault(str(error) if isinstance(error, BatchmillError) else describe(error))


def main() -> None:
    parent, connection, crash_report = map(int, sys.argv[1:])
    descendants.die_with(parent)
    descendants.outlast_stop_signals()
    faulthandler.enable(crash_report)
    os.nice(_NICENESS)
    server = _Server(Channel(socket.socket(fileno=connection)))
    while True:
        server.answer()


if __name__ == "__main__":
    main()
