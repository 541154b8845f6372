"""Text files as people save them: in Unicode or a Windows code page, with any line ending."""

import codecs
import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from ...common.errors import InputError
from ..paths import as_path
from .compression import open_bytes
from .remarks import remark

MAX_RECORD_CHARS = 64 << 20
END_OF_FILE_MARK = "\x1a"

_CHUNK_BYTES = 1 << 20
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *(f"cp{page}" for page in (*range(1250, 1259), 874, 932, 949)),
    *("gb18030", "big5hkscs"),  # These contain the code pages 936 and 950.
)


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Open a file as text. Line ends are left as they are, and only CR and LF end a line."""
    encoding = choose_encoding(path, encoding)
    try:
        with open_bytes(path) as file:
            yield io.TextIOWrapper(file, encoding=encoding, newline="")
    except UnicodeError as error:
        raise _undecodable(path, encoding) from error


def read_text(path: Path | str, encoding: str | None = None) -> str:
    """All of a file that is a single record."""
    path = as_path(path)
    with open_text(path, encoding) as file:
        text = file.read(MAX_RECORD_CHARS + 1)
    if len(text) > MAX_RECORD_CHARS:
        raise _too_long(path, 1)
    return text


def read_lines(path: Path | str, encoding: str | None = None) -> Iterator[str]:
    """Every line, blank ones too. As for `wc -l`, U+2028 and a stray CR do not end a line."""
    path = as_path(path)
    encoding = choose_encoding(path, encoding)
    with open_text(path, encoding) as file:
        has_line_feeds = "\n" in file.read(1 << 16)
    with open_text(path, encoding) as file:
        if has_line_feeds and isinstance(file, io.TextIOWrapper):
            file.reconfigure(newline="\n")
        for line in bounded_lines(file, path):
            if line != END_OF_FILE_MARK:
                yield line.rstrip("\r\n")


def bounded_lines(file: TextIO, path: Path) -> Iterator[str]:
    """Lines with their ends. One endless line is refused before it fills the memory."""
    number = 0
    while line := file.readline(MAX_RECORD_CHARS + 1):
        number += 1
        if len(line) > MAX_RECORD_CHARS:
            raise _too_long(path, number)
        yield line


def _too_long(path: Path, line: int) -> InputError:
    return InputError(
        f"{path}, line {line}: a record is longer than {MAX_RECORD_CHARS:,} characters. "
        "Look for a missing quote or line break, or split the record."
    )


def choose_encoding(path: Path, named: str | None) -> str:
    try:
        encoding = codecs.lookup(named or _detect_encoding(path)).name
        "".encode(encoding)
    except LookupError as error:
        raise InputError(
            f'"{named}" is not a text encoding. Pass one such as --encoding cp1250.'
        ) from error
    return "utf-8-sig" if encoding == "utf-8" else encoding


def _detect_encoding(path: Path) -> str:
    if not (sample := _beyond_ascii(path)):
        return "utf-8"
    import chardet

    found = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)
    if not (encoding := found["encoding"]):
        raise InputError(
            f"{path} is a binary file ({found['mime_type']}), not text or a table. "
            "Check the path, or unpack or convert the file."
        )
    if not encoding.startswith("utf"):
        as_unicode = sample.decode(errors="replace")
        flaws = as_unicode.count("\ufffd")
        if len(as_unicode) - len(as_unicode.encode("ascii", "ignore")) > 2 * flaws:
            # Mostly valid UTF-8: report the stray bytes, rather than misread it all.
            return "utf-8"
        remark(f"files read as {encoding}, which is a guess (--encoding names another)")
    return encoding


def _beyond_ascii(path: Path) -> bytes:
    """The first non-ASCII lines of a file, from which to guess its encoding.

    ASCII lines are left out, because many of them would drown out the evidence.
    """
    with open_bytes(path) as file:
        chunk = file.read(_CHUNK_BYTES)
        if b"\0" in chunk:
            return chunk
        while chunk and chunk.isascii():
            chunk = file.read(_CHUNK_BYTES)
        # Else the chunk might end within its only non-ASCII character.
        chunk += file.read(_CHUNK_BYTES)
    return b"".join(line for line in chunk.splitlines(keepends=True) if not line.isascii())


def _first_bad_line(path: Path, encoding: str) -> int:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with open_bytes(path) as file, contextlib.suppress(UnicodeError):
        try:
            while chunk := file.read(_CHUNK_BYTES):
                line += decoder.decode(chunk).count("\n")
        except UnicodeDecodeError as error:
            line += error.object[: error.start].count(b"\n")
    return line


def _undecodable(path: Path, encoding: str) -> InputError:
    return InputError(
        f"{path}, line {_first_bad_line(path, encoding)}: the text is not valid "
        f"{encoding.removesuffix('-sig').upper()}. Mend that line, or pass the file's --encoding "
        "(cp1252 for Western, cp1250 for Central European, cp1251 for Cyrillic text)."
    )
