"""An artifact has the same bytes whether or not the file system takes writes past its cache."""

import errno
import fcntl
import os
import random

import pytest

from batchmill.storage.digests import checksum
from batchmill.storage.places.folder import FolderStaging

KB = 1024
write = os.write


def refuse(descriptor, content):
    raise OSError(errno.EINVAL, "Invalid argument")


def write_some(descriptor, content):
    return write(descriptor, content[: 8 * KB])


@pytest.fixture
def direct_writes(monkeypatch):
    """Have a function stand in for the writes that bypass the cache."""

    def replace(direct):
        def choose(descriptor, content):
            is_direct = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT
            return (direct if is_direct else write)(descriptor, content)

        monkeypatch.setattr(os, "write", choose)

    return replace


@pytest.mark.parametrize("direct", [write, refuse, write_some])
def test_every_size_arrives_whole(tmp_path, direct_writes, direct):
    direct_writes(direct)
    staging, chance = FolderStaging(tmp_path, tmp_path), random.Random(0)
    single = [[size + odd] for size in (512 * KB, 2048 * KB) for odd in (-1, 0, 1)]
    for sizes in [*single, [0], [600 * KB + 1, 600 * KB], [1, 600 * KB], [0, 600 * KB]]:
        chunks = [chance.randbytes(size) for size in sizes]
        staged = staging.write("a", chunks)
        assert staging.read(staged) == b"".join(chunks)
        assert staged.checksum == checksum(tmp_path / staged.location)


def test_a_full_disk_is_raised_each_time(tmp_path, direct_writes):
    def fill(descriptor, content):
        raise OSError(errno.ENOSPC, "No space left on device")

    direct_writes(fill)
    staging = FolderStaging(tmp_path, tmp_path)
    for _ in range(40):  # More often than there are buffers.
        with pytest.raises(OSError, match="No space"):
            staging.write("a", [bytes(600 * KB)])
