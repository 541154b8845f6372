"""Locations: local paths and URLs, their names on other machines, and safe artifact paths."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from ..common.errors import InputError, require_extra
from . import hub_datasets
from .sql.address import SqlTable, is_sql

STAGING_FOLDER = ".batchmill"
MAX_NAME_BYTES = 255
MAX_PATH_BYTES = 1000
PLACEHOLDER = re.compile(r"\{(id|stem)\}")
"""Marks an output name such as out/{id}.json, which means one file for each row."""

_URL = re.compile(r"[a-z][a-z0-9+]+://")
_PLAINLY_SAFE = re.compile(r"[A-Za-z0-9_-][A-Za-z0-9_. -]{0,200}").fullmatch
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "lost+found", "$recycle.bin", "@eadir"}


def is_url(location: object) -> bool:
    return bool(_URL.match(str(location)))


def as_path(path: Path | str) -> Path:
    return to_path(path) if isinstance(path, str) else path


def to_path(location: str | os.PathLike[str]) -> Path:
    """A local path, or for a URL an object that acts like one."""
    if not is_url(location):
        return Path(location)
    if str(location).startswith(hub_datasets.PREFIX):
        return cast(Path, hub_datasets.HubPath(location))
    require_extra("s3", "upath", needed_for=f"The URL {location}")
    from upath import UPath

    # Cloudflare's R2 takes only uploads whose parts are of one size.
    options: Any = {"fixed_upload_size": True} if str(location).startswith(("s3:", "s3a:")) else {}
    try:
        path = UPath(str(location).rstrip("/"), use_listings_cache=False, **options)
        path.fs  # noqa: B018 - fails now if no library serves this kind of URL
    except (ImportError, ValueError) as error:
        raise InputError(f"Cannot open {location}: {error}") from error
    return cast(Path, path)


def absolute(location: str | os.PathLike[str]) -> Path:
    if is_sql(location):  # It gives way to a path before any job is recorded.
        return cast(Path, SqlTable.parse(location))
    return to_path(location) if is_url(location) else Path(location).expanduser().resolve()


def remap(location: str) -> Path:
    """Where this machine mounts a location from the ledger, by BATCHMILL_PATH_MAP."""
    for rule in filter(None, os.environ.get("BATCHMILL_PATH_MAP", "").split(",")):
        theirs, equals, ours = (part.rstrip("/") for part in rule.partition("="))
        if not equals:
            raise InputError(f'BATCHMILL_PATH_MAP has "{rule}". Write it as /there=/here.')
        if location == theirs or location.startswith(theirs + "/"):
            return to_path(ours + location.removeprefix(theirs))
    path = to_path(location)
    return hub_datasets.own_copy(path) if "/datasets--" in location else path


def path_problem(path: str) -> str | None:
    """Why an artifact cannot have this relative path, or None if it can."""
    if _PLAINLY_SAFE(path):
        return None
    if _UNPRINTABLE.search(path):
        return "it holds a control character or is not valid Unicode"
    parts = path.split("/")
    if {"", ".", ".."} & set(parts):
        return "it would not stay inside the output folder"
    if STAGING_FOLDER in parts:
        return f"the name {STAGING_FOLDER} is reserved"
    if max(len(part.encode()) for part in parts) > MAX_NAME_BYTES:
        return f"a file name may have at most {MAX_NAME_BYTES} bytes"
    if len(path.encode()) > MAX_PATH_BYTES:
        return f"a path may have at most {MAX_PATH_BYTES} bytes"
    return None


def is_clutter(name: str) -> bool:
    """Hidden files, and what file managers and office programs leave behind."""
    return name.startswith((".", "~$")) or name.lower() in _CLUTTER


def walk(folder: Path, *, skip: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every file below a folder, sorted. A clutter folder is yielded itself, and not entered."""
    if not isinstance(folder, Path):
        names = sorted(folder.fs.find(folder.path))
        below = (name.removeprefix(folder.path).lstrip("/") for name in names)
        paths = (folder / name for name in below if STAGING_FOLDER not in name.split("/"))
        yield from (path for path in paths if not any(map(path.is_relative_to, skip)))
        return
    real = folder.resolve()
    if real in skip:
        return
    with os.scandir(folder) as listing:
        entries = sorted((entry.name, entry.is_dir()) for entry in listing)
    for name, is_folder in entries:
        if is_folder and not is_clutter(name):
            # Skipping the folders above ends a loop of symbolic links.
            yield from walk(folder / name, skip=(*skip, real))
        elif name != STAGING_FOLDER:
            yield folder / name


def require_folder(folder: Path, flag: str) -> None:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Check {flag}.")


def require_file(file: Path, flag: str) -> None:
    if not file.is_file():
        raise InputError(f"{file} is not a file. Check {flag}.")
