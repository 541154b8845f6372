"""Artifacts in a folder: staged inside it, synced, and renamed into place."""

import contextlib
import dataclasses
import errno
import itertools
import json
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import platformdirs
import xxhash

from ...common import processes
from ...common.errors import InputError
from ...common.parallel import fan_out
from ..digests import Checksum, checksum, digest_value
from ..paths import STAGING_FOLDER
from . import direct, syscalls
from .place import (
    OWNER_FILE,
    SILENT_SECONDS,
    Place,
    Staged,
    Staging,
    StagingOwner,
    Withdrawn,
    is_token,
    unused_name,
)

_WITHDRAWN = ".withdrawn"
# These are the fault of one artifact's name, not of the disk.
_BAD_NAME = {errno.EEXIST, errno.EILSEQ, errno.EISDIR, errno.ENAMETOOLONG, errno.ENOTDIR}


class LocalFolder(Place):
    @property
    def _hidden(self) -> Path:
        return self.root / STAGING_FOLDER

    def create(self) -> None:
        try:
            self.root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"Cannot make the output folder {self.root}: {error.strerror}. Choose another."
            ) from error

    def is_reachable(self) -> bool:
        return self.root.is_dir()

    def names(self, folder: str) -> Iterator[str]:
        with (
            contextlib.suppress(FileNotFoundError, NotADirectoryError),
            os.scandir(self.root / folder) as entries,
        ):
            yield from (entry.name for entry in entries)

    def holding(self, paths: Sequence[str]) -> set[str]:
        root = f"{self.root}/"
        found = fan_out(lambda path: os.access(root + path, os.F_OK), paths)
        return set(itertools.compress(paths, found))

    def put(self, path: str, chunks: Iterable[bytes]) -> int:
        _delete(file := self.root / path)
        file.parent.mkdir(parents=True, exist_ok=True)
        found, _ = _write(str(file), chunks)
        fan_out(syscalls.fsync, [file, file.parent])
        return found.size

    def take_copy(self, path: str, original: Path) -> None:
        """By a link where that can be, so the original must not be changed in place afterwards."""
        if not isinstance(original, Path):
            super().take_copy(path, original)
            return
        (file := self.root / path).parent.mkdir(parents=True, exist_ok=True)
        if original.is_dir():
            shutil.copytree(original, file, copy_function=_link_or_copy)
            return
        try:
            _link_or_copy(original, file)
        except FileNotFoundError:
            if not original.exists():
                raise
            self.take_copy(path, original)  # `delete` has just removed the empty folder.

    def delete(self, paths: Sequence[str]) -> None:
        fan_out(lambda path: _delete(self.root / path), paths)
        folders = {above for path in paths for above in Path(path).parents[:-1]}
        for folder in sorted(folders, reverse=True):
            with contextlib.suppress(OSError):  # rmdir fails unless the folder is now empty.
                (self.root / folder).rmdir()

    def free_bytes(self) -> int:
        existing = next(path for path in (self.root, *self.root.parents) if path.exists())
        return shutil.disk_usage(existing).free

    def stage(self, token: str, owner: StagingOwner) -> Staging:
        folder = self._hidden / token
        while True:
            # Do not create the root: if it is missing, a mount is missing.
            with contextlib.suppress(FileExistsError):
                os.mkdir(self._hidden)
            # Another attempt, on its way out, may just have removed the hidden folder.
            with contextlib.suppress(FileNotFoundError):
                folder.mkdir()
                break
        staging = FolderStaging(self.root, folder)
        staging.begin(owner)
        return staging

    def join(self, token: str) -> Staging:
        return FolderStaging(self.root, self._hidden / token)

    def withdraw(self, token: str) -> None:
        # Deleting in place would race with a worker that is renaming files out of the folder.
        withdrawn = self._hidden / (token + _WITHDRAWN)
        shutil.rmtree(withdrawn, ignore_errors=True)
        with contextlib.suppress(FileNotFoundError):
            (self._hidden / token).rename(withdrawn)
        _remove(withdrawn)

    def stagings(self) -> dict[str, StagingOwner | None]:
        tokens = {name.removesuffix(_WITHDRAWN) for name in self.names(STAGING_FOLDER)}
        if not tokens:
            with contextlib.suppress(OSError):
                self._hidden.rmdir()
        return {token: self._live_owner(token) for token in filter(is_token, tokens)}

    def _live_owner(self, token: str) -> StagingOwner | None:
        folder = self._hidden / token
        try:
            if time.time() - folder.stat().st_mtime > SILENT_SECONDS:
                return None
            owner = StagingOwner(**json.loads((folder / OWNER_FILE).read_bytes()))
        except (OSError, ValueError):
            return None
        return None if processes.died_here(owner.process) else owner

    def touch(self, token: str) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._hidden / token)


class FolderStaging(Staging):
    def __init__(self, root: Path, folder: Path) -> None:
        super().__init__()
        self._root = root
        self._folder = folder
        self._tree: syscalls.TreeSync | None = None

    def begin(self, owner: StagingOwner) -> None:
        """Called once, by the attempt's own process. Helpers that join the staging only write."""
        with self._fenced():
            self._tree = syscalls.TreeSync(self._folder)
            (self._folder / OWNER_FILE).write_text(json.dumps(dataclasses.asdict(owner)))

    def write(self, path: str, chunks: Iterable[bytes]) -> Staged:
        location = f"{self._folder}/{next(self._names)}"
        with self._fenced():
            found, mtime = _write(location, chunks)
        return Staged(path, location, found, mtime=mtime)

    def build_folder(self, path: str, build: Callable[[Path], object]) -> Staged:
        location = self._folder / next(self._names)
        with self._fenced():
            location.mkdir()
            build(location)
            return Staged(path, str(location), checksum(location), is_folder=True)

    def read(self, artifact: Staged) -> bytes:
        with self._fenced():
            return Path(artifact.location).read_bytes()

    def prepare(self, paths: Sequence[str]) -> None:
        with self._fenced():
            assert self._tree
            self._tree.sync(files=len(paths))

    def publish(self, artifacts: Sequence[Staged]) -> dict[str, str]:
        with self._fenced():
            outcomes = zip(artifacts, fan_out(self._rename, artifacts), strict=True)
            refused = {artifact.path: why for artifact, why in outcomes if why}
            parents = {a.path.rpartition("/")[0] for a in artifacts if a.path not in refused}
            folders = {above for parent in parents for above in Path(parent, "x").parents}
            fan_out(syscalls.fsync, [self._root / folder for folder in folders])
        return refused

    def _rename(self, artifact: Staged) -> str | None:
        final = f"{self._root}/{artifact.path}"
        try:
            if artifact.is_folder and os.path.isdir(final):
                syscalls.exchange(artifact.location, final)
                return None
            try:
                os.rename(artifact.location, final)
            except FileNotFoundError:
                os.stat(artifact.location)
                os.makedirs(os.path.dirname(final), exist_ok=True)
                os.rename(artifact.location, final)
        except OSError as error:
            if error.errno not in _BAD_NAME:
                raise
            return error.strerror
        return None

    def retire(self, path: str, *, is_whole_output: bool = False) -> str | None:
        # The file leaves through the staging folder. Once that is withdrawn the rename fails, so a
        # late attempt cannot take away a newer artifact. It is copied first, in case of a kill.
        aside, file = self._folder / f"{next(self._names)}.outdated", self._root / path
        backup = (
            Path(f"{file}.outdated") if is_whole_output else Path(f"{self._root}.outdated", path)
        )
        with self._fenced():
            if not os.path.lexists(file):
                return None
            try:
                backup = _copy_to_backup(file, backup)
            except OSError:  # The output's parent folder may not be writable.
                state = platformdirs.user_state_path("batchmill")
                backup = _copy_to_backup(
                    file, state / "outdated" / digest_value(str(self._root)) / path
                )
            os.rename(file, aside)
        return str(backup)

    def remove(self, path: str) -> None:
        with self._fenced():
            if os.path.lexists(self._root / path):
                os.rename(self._root / path, self._folder / next(self._names))

    def discard(self) -> None:
        self._tree = None
        _remove(self._folder)

    @contextlib.contextmanager
    def _fenced(self) -> Iterator[None]:
        """Raise Withdrawn in place of any error, if the staging folder has been taken away."""
        try:
            yield
        except Exception as error:
            if not self._folder.exists():
                raise Withdrawn from error
            raise


def _write(file: str, chunks: Iterable[bytes]) -> tuple[Checksum, int]:
    """Gives the new file's checksum and its time."""
    hasher, size = xxhash.xxh3_64(), 0
    descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        for chunk in chunks:
            written = direct.write_blocks(descriptor, chunk, size)
            hasher.update(chunk)
            size += len(chunk)
            while written < len(chunk):
                written += os.write(descriptor, memoryview(chunk)[written:])
        return Checksum(size, hasher.hexdigest()), os.fstat(descriptor).st_mtime_ns
    finally:
        os.close(descriptor)


def _link_or_copy(original: str | Path, copy: str | Path) -> None:
    try:
        os.link(original, copy)
    except FileExistsError:
        raise
    except OSError:  # They lie on two disks, or on one without links.
        shutil.copyfile(original, copy)


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _copy_to_backup(file: Path, wanted: Path) -> Path:
    backup = Path(unused_name(str(wanted), os.path.lexists))
    LocalFolder(backup.parent).take_copy(backup.name, file)
    return backup


def _remove(staging: Path) -> None:
    shutil.rmtree(staging, ignore_errors=True)
    with contextlib.suppress(OSError):  # rmdir fails while other attempts have stagings here.
        staging.parent.rmdir()
