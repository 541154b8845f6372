"""Opening a file that may be compressed, with a limit on how far it expands."""

import bz2
import contextlib
import io
import lzma
import re
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from isal import igzip, isal_zlib

from ...common.errors import InputError
from ..paths import is_clutter

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_EXPANSION = 200
ALWAYS_ALLOWED_BYTES = 256 << 20

_SUFFIX = re.compile(r"\.(gz|bz2|xz|zstd?|zip)$", re.IGNORECASE)
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<bzip2>BZh[1-9](1AY&SY|\x17rE8P))|(?P<xz>\xfd7zXZ)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)|(?P<zip>PK\x03\x04|PK\x05\x06)"
)
_LONG_WINDOW: Any = {zstd.DecompressionParameter.window_log_max: 31}  # For `zstd --long=31`.
_STREAMS: dict[str, Any] = {
    "gzip": igzip.open,
    "bzip2": lambda file: _Streams(file, bz2.BZ2Decompressor),
    "xz": lambda file: _Streams(file, lzma.LZMADecompressor),
    "zstd": lambda file: zstd.open(file, options=_LONG_WINDOW),
}
_DAMAGE: Any = (
    *(EOFError, zlib.error, isal_zlib.error, igzip.BadGzipFile),
    *(lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile),
)
_WORKBOOK_PART = "[Content_Types].xml"
_BUFFER_BYTES = 1 << 17


def uncompressed_name(name: str) -> str:
    return _SUFFIX.sub("", name)


def content_name(path: Path) -> str:
    """The file name that tells the format. For a zip archive, it is that of the file inside."""
    with _opened(path) as file:
        member = _member(file, path) if _kind(file) == "zip" else None
    return member or uncompressed_name(path.name)


@contextlib.contextmanager
def open_bytes(path: Path, *, unzip: bool = True) -> Iterator[IO[bytes]]:
    """A file's content, decompressed by its first bytes and not its name.

    A workbook stays zipped.
    """
    with _opened(path) as file:
        kind = _kind(file)
        if kind in _STREAMS:
            content = _STREAMS[kind](file)
        elif kind == "zip" and unzip and (member := _member(file, path)):
            try:
                content = zipfile.ZipFile(file).open(member)  # noqa: SIM115
            except RuntimeError as error:  # It is encrypted, or packed by a rare method.
                raise InputError(f"{path} cannot be unzipped here. Unpack it first.") from error
        else:
            yield file
            return
        with content:
            yield io.BufferedReader(_Expanding(content, path, kind), _BUFFER_BYTES)


@contextlib.contextmanager
def open_seekable(path: Path) -> Iterator[IO[bytes]]:
    """Open a file for a format that needs to seek.

    A compressed file is unpacked to a temporary one.
    """
    with open_bytes(path) as file:
        if file.seekable():
            yield file
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            yield copy


def check_expansion(path: Path, size: int, packed_size: int) -> None:
    if size > max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * packed_size):
        raise InputError(
            f"{path} expands to over {ALWAYS_ALLOWED_BYTES >> 20} MiB and over {MAX_EXPANSION} "
            "times its size. If you trust it, unpack it first, or save it as a plain .csv."
        )


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    try:
        file = path.open("rb")
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    with file:
        yield file


def _kind(file: IO[bytes]) -> str:
    match = _MAGIC.match(file.read(16))
    file.seek(0)
    return (match and match.lastgroup) or ""


def _member(file: IO[bytes], path: Path) -> str | None:
    """The one file in a zip archive. None for a workbook."""
    try:
        names = zipfile.ZipFile(file).namelist()
    except zipfile.BadZipFile as error:
        raise InputError(
            f"{path} is not a whole .xlsx workbook or zip archive. Save it again."
        ) from error
    file.seek(0)
    if _WORKBOOK_PART in names:
        return None
    files = [n for n in names if n[-1] != "/" and not any(map(is_clutter, n.split("/")))]
    if len(files) != 1:
        raise InputError(
            f"{path} is a zip archive of {len(files):,} files ({', '.join(files[:3]) or 'none'}). "
            "Unpack it, and name those that you want."
        )
    return files[0]


class _Streams(io.BufferedIOBase):
    """Concatenated bzip2 or xz streams.

    bz2.open and lzma.open would silently stop at a damaged stream after the first.
    """

    def __init__(self, file: IO[bytes], make_decompressor: Callable[[], Any]) -> None:
        self._file, self._make, self._stream = file, make_decompressor, make_decompressor()

    def read(self, size: int | None = None, /) -> bytes:
        while True:
            if self._stream.eof:
                packed = self._stream.unused_data
                while not (packed := packed.lstrip(b"\0")):  # xz allows this padding.
                    if not (packed := self._file.read(_BUFFER_BYTES)):
                        return b""
                self._stream = self._make()
            elif not self._stream.needs_input:
                packed = b""
            elif not (packed := self._file.read(_BUFFER_BYTES)):
                raise EOFError("it ends too early")
            if chunk := self._stream.decompress(packed, size):
                return chunk


class _Expanding(io.RawIOBase):
    """Decompressed content, which raises InputError if it is damaged or expands too far."""

    def __init__(self, content: IO[bytes], path: Path, kind: str) -> None:
        self._content, self._path, self._kind = content, path, kind
        self._size, self._packed_size = 0, path.stat().st_size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        try:
            chunk = self._content.read(len(buffer))
        except (*_DAMAGE, OSError) as error:
            # A real I/O error: bz2's own have no errno.
            if isinstance(error, OSError) and error.errno:
                raise
            advice = "Copy it again" if isinstance(error, EOFError) else "Replace it"
            raise InputError(
                f"{self._path} is a damaged {self._kind} file ({error}). {advice}."
            ) from error
        self._size += len(chunk)
        check_expansion(self._path, self._size, self._packed_size)
        buffer[: len(chunk)] = chunk
        return len(chunk)
