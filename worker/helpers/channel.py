"""Messages between a child and a helper, in shared memory.

Each message is an anonymous file in memory, whose descriptor crosses a socket. Large arrays are
written there once and read in place. Such a file has no name and is not in /dev/shm, so Docker's
limit on that folder does not apply, and the kernel frees it with its last user.
"""

import mmap
import os
import pickle
import socket
import sys
import tempfile
from typing import IO, Any

import cloudpickle
import numpy as np

from ...common.errors import JobError, describe

_ALIGNMENT = 64
# A smaller array costs less to copy than to keep apart.
_SHARED_FROM_BYTES = 4096
_OFFSET_BYTES = 8
_BUFFER_BYTES = 1 << 16


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection

    def send(self, message: object) -> None:
        """The file holds the pickle, then the large arrays, then where each of those lies."""
        arrays: list[memoryview] = []

        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes < _SHARED_FROM_BYTES:
                return True
            arrays.append(raw)
            return False

        with _anonymous_file() as file:
            try:
                _Pickler(file, protocol=5, buffer_callback=is_in_band).dump(message)
            except OSError:
                raise
            except Exception as error:
                raise _cannot_cross(error) from error
            spans, end = [], file.tell()
            for array in arrays:
                start = end + file.write(bytes(-end % _ALIGNMENT))
                end = start + file.write(array)
                spans.append((start, end))
            pickle.dump(spans, file)
            file.flush()
            socket.send_fds(self.connection, [end.to_bytes(_OFFSET_BYTES)], [file.fileno()])

    def receive(self) -> Any:
        """Raises EOFError once the other side is gone."""
        offset, descriptors, _, _ = socket.recv_fds(self.connection, _OFFSET_BYTES, 1)
        if not offset:
            raise EOFError
        if not descriptors:
            raise OSError("No more files can be opened. Raise the limit with ulimit -n")
        try:
            flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
            memory = memoryview(mmap.mmap(descriptors[0], 0, flags))
        finally:
            os.close(descriptors[0])
        spans = pickle.loads(memory[int.from_bytes(offset) :])
        try:
            return pickle.loads(memory, buffers=[memory[start:end] for start, end in spans])
        except Exception as error:
            raise _cannot_cross(error) from error


def _anonymous_file() -> IO[bytes]:
    if sys.platform == "linux":
        return open(os.memfd_create("batchmill"), "wb", _BUFFER_BYTES)
    return tempfile.TemporaryFile()


def _cannot_cross(error: Exception) -> JobError:
    return JobError(
        f"A decoded value or a result cannot pass between processes ({describe(error)[:200]}). "
        "Give arrays, bytes or other values that pickle, or pass --helpers 0."
    )


class _Pickler(cloudpickle.Pickler):
    # A ChainMap is slow to miss.
    dispatch_table = dict(cloudpickle.Pickler.dispatch_table)  # noqa: RUF012

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is np.ndarray:
            return NotImplemented
        if not isinstance(obj, getattr(sys.modules.get("torch"), "Tensor", ())):
            return super().reducer_override(obj)
        # torch would pickle all of the storage that a row is a view of, and keep it on the GPU.
        import torch

        flat = torch.empty(obj.numel(), dtype=obj.dtype).copy_(obj.detach().flatten())
        raw = flat.view(torch.uint8).numpy() if len(flat) else None
        return _tensor, (raw, obj.dtype, tuple(obj.shape))


def _tensor(raw: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    import torch

    if raw is None:
        return torch.empty(shape, dtype=dtype)
    return torch.from_numpy(raw).view(dtype).reshape(shape)
