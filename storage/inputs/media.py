"""Telling images from audio, and finding the file that a cell stands for."""

import re
from pathlib import Path
from typing import Any

from ..paths import is_url, to_path
from .audio import wav_of
from .table import Media

_SUFFIXES: dict[Media, str] = {
    "image": "jpg jpeg jpe jfif mpo png apng webp avif gif bmp tif tiff ppm pgm pbm pnm jp2 tga "
    "ico heic heif",
    "audio": "wav wave flac mp3 mp2 m4a m4b aac ogg oga opus spx wma aif aiff aifc au caf amr ac3 "
    "wv ape sph mka weba webm mp4 mkv mov 3gp",
}
_KINDS: dict[str, Media] = {
    f".{suffix}": kind for kind, all_ in _SUFFIXES.items() for suffix in all_.split()
}
_STARTS = {
    ".jpg": rb"\xff\xd8\xff",
    ".png": rb"\x89PNG",
    ".gif": rb"GIF8",
    ".bmp": rb"BM",
    ".tif": rb"II\*\0|MM\0\*",
    ".webp": rb".{8}WEBP",
    ".avif": rb".{8}avif",
    ".wav": rb"RIFF|RF64",
    ".flac": rb"fLaC",
    ".ogg": rb"OggS",
    ".mp3": rb"ID3|\xff[\xe0-\xff]",
    ".aiff": rb"FORM",
    ".webm": rb"\x1aE\xdf\xa3",
    ".sph": rb"NIST",
    ".m4a": rb".{0,4}ftyp",
}
_START = re.compile(b"|".join(b"(%b)" % start for start in _STARTS.values()), re.DOTALL)


def kind_by_name(name: str) -> Media | None:
    return _KINDS.get(name[name.rfind(".") :].lower())


def suffix_by_content(content: bytes) -> str | None:
    found = _START.match(content)
    return list(_STARTS)[found.lastindex - 1] if found and found.lastindex else None


def kind_by_content(content: bytes) -> Media | None:
    return _KINDS.get(suffix_by_content(content) or "")


def file_in(cell: Any, table: Path) -> Any:
    """The file or bytes that a cell stands for, or None.

    The cell may be a file, bytes, a path relative to the table's folder, or a media cell of
    `datasets`.
    """
    if isinstance(cell, dict):
        has_samples = cell.get("array") is not None and cell.get("sampling_rate")
        if has_samples and not (cell.get("bytes") or _is_file(cell.get("path"), table)):
            return wav_of(cell["array"], cell["sampling_rate"])
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, str) and cell:
        return to_path(cell) if is_url(cell) else table.parent / cell
    return cell if isinstance(cell, bytes) or hasattr(cell, "read_bytes") else None


def _is_file(path: Any, table: Path) -> bool:
    return bool(path) and file_in(str(path), table).is_file()
