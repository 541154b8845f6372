"""Checksums of bytes, files and folders."""

import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import orjson
import xxhash

digest_bytes = xxhash.xxh3_64_hexdigest

_CHUNK_BYTES = 1 << 20


class Checksum(NamedTuple):
    size: int
    digest: str


def digest_value(value: Any) -> str:
    """The digest of anything that JSON can hold, whatever the order of its keys."""
    return digest_bytes(orjson.dumps(value, option=orjson.OPT_SORT_KEYS))


def checksum(path: Path) -> Checksum:
    """Size and digest of a file, or of a folder's names and contents."""
    if path.is_dir():
        sums = {name: checksum(file) for name, file in _files_below(path).items()}
        digests = {name: found.digest for name, found in sums.items()}
        return Checksum(sum(found.size for found in sums.values()), digest_value(digests))
    hasher, size = xxhash.xxh3_64(), 0
    for chunk in chunks_of(path):
        hasher.update(chunk)
        size += len(chunk)
    return Checksum(size, hasher.hexdigest())


def chunks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(_CHUNK_BYTES), b"")


def _files_below(folder: Path) -> dict[str, Path]:
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file for file in files}


def digest_files(paths: Iterable[Path]) -> str:
    return digest_value([_known_digest(path) or checksum(path).digest for path in paths])


def _known_digest(path: Path) -> str | None:
    """The digest of an embedded file, which checks it on each read. None for other files."""
    return getattr(path, "digest", None)


def signature_of_files(paths: Iterable[Path]) -> str:
    """A digest of files' sizes and times, so that only files that were touched are hashed again."""
    signatures = []
    for path in paths:
        if digest := _known_digest(path):
            signatures.append(digest)
            continue
        status = path.stat()
        # A folder's times do not change when one of its files is edited.
        if stat.S_ISDIR(status.st_mode):
            files = _files_below(path)
            signatures.append([list(files), signature_of_files(files.values())])
        elif isinstance(path, Path):
            # ctime catches an edited file that was copied in with its old mtime.
            signatures.append((status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        else:
            signatures.append(path.fs.ukey(path.path))
    return digest_value(signatures)
