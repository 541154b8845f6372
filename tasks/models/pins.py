"""A model is the files that a task loads. A pin names them by digest, so workers can check."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import platformdirs

from ...common.errors import InputError, WorkerFault
from ...storage.digests import checksum, digest_value, signature_of_files
from ...storage.paths import is_clutter, remap, walk
from . import hub
from .model_files import Read, has_weights, loaded_files, matching, other_files

_PREPROCESSORS = ("*token*", "*vocab*", "*processor*", "*.model")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_WORTH_REMEMBERING_BYTES = 50_000_000


class Pin(TypedDict):
    name: str
    commit: str | None  # None for a local folder.
    revision: str | None  # What the user asked for.
    files: dict[str, str]
    size: int
    # The fewer files by which ledger schema 0001 knew the same model. Its pins lack this key.
    known_as: NotRequired[dict[str, str] | None]


def read_settings(file: Path) -> Any:
    """One of a model's JSON files; empty if it is absent."""
    try:
        return json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except ValueError as error:
        raise InputError(f"{file} is not valid JSON ({error}). Fetch the model again.") from error


def is_folder_name(name: str) -> bool:
    return os.path.isdir(name) or not _HUB_NAME.fullmatch(name)


def pin_model(
    name: str,
    revision: str | None,
    *,
    weights: bool,
    download: bool,
    any_kind: bool = False,
    skip: Sequence[Path] = (),
) -> Pin | None:
    """Resolve a folder or hub name. None if that takes a download and `download` is off.

    `any_kind` is for a user's own task, which may load the model with any library. Its inputs and
    outputs are to `skip`, should they lie in the model's folder.
    """
    any_kind &= weights
    if is_local := is_folder_name(name):
        if not (folder := Path(name)).is_dir():
            raise InputError(f"The model folder {name} does not exist. Check the path.")
    elif not (folder := _snapshot(name, revision, weights, any_kind, download)):
        return None
    present, read = _files_in(folder), _reader_of(folder)
    files, is_usual = loaded_files(present, read, weights=weights), has_weights(present, read)
    if any_kind and (is_local or not is_usual):
        others = other_files(present, beside_usual=is_usual)
        others = [f for f in others if not any(map((folder / f).is_relative_to, skip))]
        files = sorted({*files, *others})
    if not files or (weights and not (is_usual or any_kind)):
        what = "model weights, or not all of them" if files else "model files"
        raise InputError(f"{name} holds no {what}. Name a transformers model or its folder.")
    return Pin(
        name=name,
        commit=None if is_local else folder.name,
        revision=revision,
        files={file: remembered_digest(folder / file) for file in files},
        size=sum((folder / file).stat().st_size for file in files),
        known_as=None,
    )


def identity_of(pin: Pin) -> dict[str, str]:
    """What a job's recipe knows the model by."""
    return pin.get("known_as") or pin["files"]


def revision_of(pin: Pin) -> str:
    """The hub's commit, or for a folder the digest of its files."""
    return pin["commit"] or f"xxh3:{digest_value(identity_of(pin))}"


def local_folder(pin: Pin) -> Path | None:
    """None for a hub model of which this machine has nothing."""
    return hub.cached_snapshot(pin["name"], pin["commit"]) if pin["commit"] else remap(pin["name"])


def folder_of(pin: Pin) -> Path:
    """Where a pinned model lies on this machine, or will once all of it is fetched."""
    small = matching(pin["files"], ["*config.json"]) or list(pin["files"])
    return local_folder(pin) or _fetch(pin, small[:1])


def make_available(pin: Pin) -> None:
    """Fetch a pinned model if need be, and check it."""
    folder = _fetch(pin, list(pin["files"])) if pin["commit"] else folder_of(pin)
    for file, digest in pin["files"].items():
        if not (folder / file).is_file() or remembered_digest(folder / file) != digest:
            raise WorkerFault(
                f"{folder / file} is missing or differs from the model that the job began with. "
                "Restore it, or give the job's command again to take the model as it is now."
            )


def _fetch(pin: Pin, files: list[str]) -> Path:
    try:
        return hub.fetch(pin["name"], pin["commit"], files)
    except InputError as error:
        raise WorkerFault(str(error)) from error


def _files_in(folder: Path) -> list[str]:
    files = (file for file in walk(folder) if file.is_file() and not is_clutter(file.name))
    return [file.relative_to(folder).as_posix() for file in files]


def _reader_of(folder: Path) -> Read:
    return functools.cache(lambda file: read_settings(folder / file))


def _snapshot(
    name: str, revision: str | None, weights: bool, any_kind: bool, download: bool
) -> Path | None:
    folder = hub.cached_snapshot(name, revision)
    is_marked = folder is not None and _download_marker(folder, weights, any_kind).exists()
    # A branch may have moved, and other programs fetch only some files. Offline, go on.
    if folder and download and (revision not in (None, folder.name) or not is_marked):
        with contextlib.suppress(InputError):
            return _download(name, revision or folder.name, weights, any_kind)
    if folder and ((any_kind and is_marked) or _looks_complete(folder, weights)):
        return folder
    # Not the cached commit: all that is here of it is a part, and the hub may have lost it.
    return _download(name, revision, weights, any_kind) if download else None


def _looks_complete(folder: Path, weights: bool) -> bool:
    files, read = _files_in(folder), _reader_of(folder)
    if not matching(files, _PREPROCESSORS) or (weights and not has_weights(files, read)):
        return False
    sees_images = "vision_config" in read("config.json")
    return "config.json" in files and (not sees_images or bool(matching(files, ["*processor*"])))


def _download(name: str, revision: str | None, weights: bool, any_kind: bool) -> Path:
    listed = [file for file in hub.list_files(name, revision) if not file.startswith(".")]
    read = functools.cache(lambda file: read_settings(hub.fetch_file(name, revision, file)))
    files = loaded_files(listed, read, weights=weights)
    if any_kind and not has_weights(listed, read):
        files += other_files(listed, beside_usual=False)
    folder = hub.fetch(name, revision, files)
    with contextlib.suppress(OSError):
        _download_marker(folder, weights, any_kind).mkdir(parents=True)
    return folder


def _download_marker(snapshot: Path, *wanted: bool) -> Path:
    entry = digest_value([str(snapshot), *wanted])
    return platformdirs.user_cache_path("batchmill") / "fetched" / entry


def remembered_digest(file: Path) -> str:
    """Weights are large and rarely change, so their digests are kept by size and time."""
    if file.stat().st_size < _WORTH_REMEMBERING_BYTES:
        return checksum(file).digest
    entry = digest_value([str(file.resolve()), signature_of_files([file])])
    memo = platformdirs.user_cache_path("batchmill") / "digests" / entry
    with contextlib.suppress(OSError):
        return os.readlink(memo)
    digest = checksum(file).digest
    with contextlib.suppress(OSError):
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.symlink_to(digest)  # Unlike a file, a link is never half written.
    return digest
