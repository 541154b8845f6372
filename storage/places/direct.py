"""Writing past the page cache.

An artifact is synced at once and not read again, so for a large one the cache only costs CPU time.
"""

import errno
import fcntl
import mmap
import os
import queue

_O_DIRECT = getattr(os, "O_DIRECT", 0)
_BLOCK_BYTES = 4096
# Smaller files gain nothing. Larger ones would need several writes, each waiting for the last.
_LEAST_BYTES, _MOST_BYTES = 512 << 10, 2 << 20
_BUFFERS = 16

# O_DIRECT needs aligned memory, which mmap gives. A mapping takes no memory until it is used.
_buffers: queue.LifoQueue[mmap.mmap] = queue.LifoQueue()
for _ in range(_BUFFERS):
    _buffers.put(mmap.mmap(-1, _MOST_BYTES, mmap.MAP_PRIVATE))


def write_blocks(descriptor: int, content: bytes, offset: int) -> int:
    """Append whole blocks of `content` to a file of `offset` bytes, bypassing the page cache.

    Returns the bytes written, which may be 0. The caller writes the rest.
    """
    if offset % _BLOCK_BYTES or not (_O_DIRECT and _LEAST_BYTES <= len(content) <= _MOST_BYTES):
        return 0
    size = len(content) - len(content) % _BLOCK_BYTES
    flags, buffer = fcntl.fcntl(descriptor, fcntl.F_GETFL), _buffers.get()
    try:
        buffer[:size] = memoryview(content)[:size]
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | _O_DIRECT)
        return os.write(descriptor, memoryview(buffer)[:size])
    except OSError as error:
        if error.errno != errno.EINVAL:  # EINVAL: no O_DIRECT here, or the blocks are larger.
            raise
        return 0
    finally:
        _buffers.put(buffer)
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
