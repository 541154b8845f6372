"""Artifacts in object storage, where nothing can be renamed.

An attempt uploads to hidden keys and publishes by a copy within the store. Withdrawing deletes
the hidden keys, so a late worker has nothing to copy; and each copy is conditional on the final
key being as it was before the token was checked, so a late copy cannot replace a newer result.
"""

import contextlib
import dataclasses
import itertools
import json
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import xxhash

from ...common import processes
from ...common.errors import InputError, JobError, MissingExtra, WorkerFault, describe
from ...common.parallel import fan_out
from ..digests import Checksum
from ..paths import STAGING_FOLDER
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
from .s3 import S3

_MAX_COPY_BYTES = 5 << 30
_SIGN_AGAIN_SECONDS = SILENT_SECONDS / 4
_LOST_THE_RACE = {"PreconditionFailed", "ConditionalRequestConflict"}


class Bucket(Place):
    def __init__(self, root: Path) -> None:
        super().__init__(root)
        located: Any = root
        self.fs, self.prefix = located.fs, located.path.rstrip("/")
        self.s3 = S3(self.fs) if hasattr(self.fs, "call_s3") else None

    def create(self) -> None:
        try:
            if self.s3:
                self.s3.listing("list_objects_v2", self.prefix, MaxKeys=1)
            else:
                self.fs.makedirs(self.prefix, exist_ok=True)
        except Exception as error:
            raise InputError(
                f"Cannot use {self.root} ({describe(error)}). "
                "Check the bucket, the credentials and AWS_ENDPOINT_URL."
            ) from error
        if self.s3:
            self.s3.require_conditions()

    def is_reachable(self) -> bool:
        try:
            self.create()
        except MissingExtra:
            raise
        except InputError:
            return False
        return True

    def names(self, folder: str) -> Iterator[str]:
        prefix = f"{self.prefix}/{folder}".rstrip("/")
        with self.outages(), contextlib.suppress(FileNotFoundError):
            listed = (
                self.s3.keys(prefix, Delimiter="/") if self.s3 else self.fs.ls(prefix, detail=False)
            )
            yield from (key.rstrip("/").rpartition("/")[2] for key in listed)

    def holding(self, paths: Sequence[str]) -> set[str]:
        with self.outages():
            return set(itertools.compress(paths, fan_out(self.version_of, paths)))

    def version_of(self, path: str) -> str | None:
        key = f"{self.prefix}/{path}"
        with contextlib.suppress(FileNotFoundError):
            return self.s3.call("head_object", key)["ETag"] if self.s3 else self.fs.ukey(key)
        return None

    def put(self, path: str, chunks: Iterable[bytes]) -> int:
        with self.outages():
            if not self.s3:
                self.fs.makedirs(f"{self.prefix}/{path}".rpartition("/")[0], exist_ok=True)
            with self.fs.open(f"{self.prefix}/{path}", "wb") as file:
                return sum(map(file.write, chunks))

    def take_copy(self, path: str, original: Any) -> None:
        if self.s3 and getattr(original, "fs", None) is self.fs:
            try:
                with self.outages():
                    self.s3.call("copy_object", f"{self.prefix}/{path}", CopySource=original.path)
            except WorkerFault as error:  # Stores differ in their answer to a missing source.
                if isinstance(error.__cause__, OSError) and not self._has_key(original.path):
                    raise FileNotFoundError(original.path) from error
                raise
        else:
            super().take_copy(path, original)

    def _has_key(self, key: str) -> bool:
        with self.outages():
            return self.fs.isfile(key)

    def delete(self, paths: Sequence[str]) -> None:
        def delete_one(path: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                self.fs.rm_file(f"{self.prefix}/{path}")

        with self.outages():
            fan_out(delete_one, paths)

    def free_bytes(self) -> None:
        return None

    def stage(self, token: str, owner: StagingOwner) -> Staging:
        self._sign(token, owner)
        return self.join(token)

    def join(self, token: str) -> Staging:
        return BucketStaging(self, self._hidden(token))

    def withdraw(self, token: str) -> None:
        prefix = self._hidden(token)
        with self.outages(), contextlib.suppress(FileNotFoundError):
            if self.s3:
                self.s3.delete_below(prefix)
                self.s3.abort_uploads(prefix)
                return
            for key in self.fs.find(prefix):
                with contextlib.suppress(FileNotFoundError):
                    self.fs.rm_file(key)
            # Other file systems have real folders.
            for folder in (prefix, prefix.rpartition("/")[0]):
                with contextlib.suppress(OSError):
                    self.fs.rmdir(folder)

    def stagings(self) -> dict[str, StagingOwner | None]:
        tokens, hidden = set(self.names(STAGING_FOLDER)), f"{self.prefix}/{STAGING_FOLDER}"
        with self.outages():  # A worker that woke late may have left only an upload.
            uploads = self.s3.uploads(hidden) if self.s3 else ()
            tokens.update(path.split("/")[-2] for path, _ in uploads)
        return {token: self._live_owner(token) for token in filter(is_token, tokens)}

    def _live_owner(self, token: str, *, silent_for: float = -math.inf) -> StagingOwner | None:
        with self.outages(), contextlib.suppress(FileNotFoundError):
            signed = json.loads(self.fs.cat_file(f"{self._hidden(token)}/{OWNER_FILE}"))
            if silent_for < time.time() - signed.pop("at") < SILENT_SECONDS:
                return None if processes.died_here(signed["process"]) else StagingOwner(**signed)
        return None

    def touch(self, token: str) -> None:
        """Renew the owner file, but only if it still exists.

        The attempt may end meanwhile, and must then leave nothing behind.
        """
        with contextlib.suppress(WorkerFault), self.outages():
            owner = self._live_owner(token, silent_for=_SIGN_AGAIN_SECONDS)
            if owner and (version := self.version_of(f"{STAGING_FOLDER}/{token}/{OWNER_FILE}")):
                self._sign(token, owner, IfMatch=version)

    def _sign(self, token: str, owner: StagingOwner, **condition: Any) -> None:
        """Write the staging's owner file, with the time as a heartbeat."""
        signed = json.dumps({**dataclasses.asdict(owner), "at": time.time()}).encode()
        key = f"{self._hidden(token)}/{OWNER_FILE}"
        with self.outages():
            if self.s3:
                self.s3.call("put_object", key, Body=signed, **condition)
            else:
                self.fs.makedirs(self._hidden(token), exist_ok=True)
                self.fs.pipe_file(key, signed)

    def _hidden(self, token: str) -> str:
        return f"{self.prefix}/{STAGING_FOLDER}/{token}"

    @contextlib.contextmanager
    def outages(self) -> Iterator[None]:
        """Turn any error of the store into a fault of the worker, since no record is to blame."""
        try:
            yield
        except (Withdrawn, WorkerFault, JobError):
            raise
        except Exception as error:
            raise WorkerFault(f"The store at {self.root} failed: {describe(error)}") from error


class BucketStaging(Staging):
    def __init__(self, output: Bucket, prefix: str) -> None:
        super().__init__()
        self._output = output
        self._fs, self._s3 = output.fs, output.s3
        self._prefix = prefix
        self._versions: dict[str, str | None] = {}

    def write(self, path: str, chunks: Iterable[bytes]) -> Staged:
        location = f"{self._prefix}/{next(self._names)}"
        hasher, size = xxhash.xxh3_64(), 0
        with self._output.outages():
            file = self._fs.open(location, "wb")
        try:
            # The task's iterator is outside `outages`: its errors are the record's.
            for chunk in chunks:
                hasher.update(chunk)
                size += len(chunk)
                if size > _MAX_COPY_BYTES:
                    raise InputError("an artifact in object storage may have at most 5 GiB")
                with self._output.outages():
                    file.write(chunk)
            with self._output.outages():
                file.close()
        except BaseException:
            file.closed = True  # Closing would complete the upload.
            # If this fails, `withdraw` aborts the upload later.
            with contextlib.suppress(Exception):
                file.discard()
            raise
        return Staged(path, location, Checksum(size, hasher.hexdigest()))

    def build_folder(self, path: str, build: Callable[[Path], object]) -> Staged:
        raise JobError(
            f"{self._output.root} cannot replace a folder in one step. "
            "Write to a local folder, and upload that."
        )

    def read(self, artifact: Staged) -> bytes:
        with self._fenced():
            return self._fs.cat_file(artifact.location)

    def prepare(self, paths: Sequence[str]) -> None:
        with self._output.outages():
            if self._s3:
                self._s3.require_conditions()
            self._versions = dict(zip(paths, fan_out(self._output.version_of, paths), strict=True))

    def publish(self, artifacts: Sequence[Staged]) -> dict[str, str]:
        with self._fenced():
            fan_out(self._copy, artifacts)
        return {}

    def _copy(self, artifact: Staged) -> None:
        final = f"{self._output.prefix}/{artifact.path}"
        if not self._s3:
            self._fs.makedirs(final.rpartition("/")[0], exist_ok=True)
            self._fs.mv(artifact.location, final)
            return
        version = self._versions[artifact.path]
        condition: dict[str, Any] = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        self._s3.call("copy_object", final, CopySource=artifact.location, **condition)

    def retire(self, path: str, *, is_whole_output: bool = False) -> str | None:
        final, target = (f"{self._output.prefix}{end}/{path}" for end in ("", ".outdated"))
        if not self._versions.get(path):
            return None
        if is_whole_output:
            target = f"{final}.outdated"
        elif "/" not in self._output.prefix:  # The folder must go inside a whole bucket.
            target = f"{self._output.prefix}/.outdated/{path}"
        with self._fenced():
            target = unused_name(target, self._fs.isfile)
            if self._s3:
                self._s3.call("copy_object", target, CopySource=final)
            else:
                self._fs.makedirs(target.rpartition("/")[0], exist_ok=True)
                self._fs.cp_file(final, target)
        self.remove(path)
        return self._fs.unstrip_protocol(target)

    def remove(self, path: str) -> None:
        final, version = f"{self._output.prefix}/{path}", self._versions.get(path)
        with self._fenced():
            if version and self._s3:
                self._s3.call("delete_object", final, IfMatch=version)
            elif version:
                self._fs.rm_file(final)
        self._versions[path] = None

    def discard(self) -> None:
        self._output.withdraw(self._prefix.rpartition("/")[2])

    @contextlib.contextmanager
    def _fenced(self) -> Iterator[None]:
        """Raise Withdrawn if an error shows that the attempt has lost its right to publish."""
        with self._output.outages():
            try:
                yield
            except OSError as error:
                answer = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
                if answer in _LOST_THE_RACE or not self._fs.exists(f"{self._prefix}/{OWNER_FILE}"):
                    raise Withdrawn from error
                raise
