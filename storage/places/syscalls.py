"""The file system calls that Python lacks, with portable fallbacks."""

import ctypes
import errno
import os
import weakref
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_FEW_FILES = 4


def fsync(path: Path | str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


class TreeSync:
    """Makes all that is in a folder durable. For many files, one syncfs is far cheaper.

    Create this before the writes, since syncfs reports only the errors that came after its
    descriptor was opened.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._descriptor = os.open(folder, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def sync(self, files: int) -> None:
        if files <= _FEW_FILES or not hasattr(_libc, "syncfs"):
            fsync_all(self._folder)
        elif _libc.syncfs(self._descriptor) != 0:
            raise _last_error(self._folder)


def fsync_all(folder: Path) -> None:
    for path in folder.rglob("*"):
        fsync(path)


def exchange(new: str, old: str) -> None:
    """Put `new` in the place of `old`, in one step where the system can, keeping the old one."""
    if hasattr(_libc, "renameat2"):
        paths = (_AT_FDCWD, os.fsencode(new), _AT_FDCWD, os.fsencode(old))
        if _libc.renameat2(*paths, _RENAME_EXCHANGE) == 0:
            return
        if ctypes.get_errno() not in (errno.EINVAL, errno.ENOSYS):
            raise _last_error(old)
    os.rename(old, f"{new}.replaced")
    os.rename(new, old)


def _last_error(path: Path | str) -> OSError:
    code = ctypes.get_errno()
    return OSError(code, os.strerror(code), str(path))
