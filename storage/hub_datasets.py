"""Datasets on the Hugging Face hub, named as hf://datasets/owner/name[@revision][/path]."""

import contextlib
import functools
import re
import urllib.parse
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import platformdirs

from ..common.errors import InputError, WorkerFault, describe
from .digests import digest_value

PREFIX = "hf://datasets/"
_URL = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@(refs/\w+/\w+|[^/]+))?(?:/(.*))?")
_IN_CACHE = re.compile(r".*/datasets--([\w.-]+?)--([\w.-]+)/snapshots/([0-9a-f]{40})/(.+)")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_TIMEOUT_SECONDS = 10


class HubPath(PurePosixPath):
    """A path in a hub dataset, which is downloaded when it is first used as a file or a folder."""

    def __str__(self) -> str:
        return re.sub("^hf:/+", "hf://", super().__str__())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # pathlib relies on this error to fill its private caches.
            raise AttributeError(name)
        return getattr(self.fetch(), name)

    def _split(self) -> tuple[str, str | None, str]:
        if not (match := _URL.fullmatch(str(self))):
            raise InputError(f"{self} is no dataset. Name one as {PREFIX}owner/name.")
        return match[1], match[2] and urllib.parse.unquote(match[2]), match[3] or ""

    def at(self, revision: str | None) -> "HubPath":
        name, _, inside = self._split()
        return HubPath(f"{PREFIX}{name}{f'@{revision}' if revision else ''}/{inside}")

    def pinned(self) -> "HubPath":
        """This path at its revision's current commit; offline, at the last cached commit."""
        from huggingface_hub import HfApi

        name, revision, _ = self._split()
        if _COMMIT.fullmatch(revision or ""):
            return self
        with _explaining(self):
            try:
                commit = HfApi().dataset_info(name, revision=revision, timeout=_TIMEOUT_SECONDS).sha
            except Exception:
                if not (cached := _cached_snapshot(name, revision)):
                    raise
                commit = cached.name
        return self.at(commit)

    def fetch(self) -> Path:
        return _fetch(*self.pinned()._split())


@functools.cache
def _fetch(name: str, commit: str, inside: str) -> Path:
    from huggingface_hub import HfApi, constants, snapshot_download
    from huggingface_hub.utils import filter_repo_objects

    # Other programs may have cached only some of the files, so trust only our own marker.
    snapshot = _cached_snapshot(name, commit)
    if snapshot and _download_marker(snapshot, inside).exists():
        return snapshot / inside
    patterns = [inside, f"{inside}/*", inside.replace("**/", "")] if inside else None
    with _explaining(f"{PREFIX}{name}"):
        found = snapshot_download(
            name, repo_type="dataset", revision=commit, allow_patterns=patterns
        )
        snapshot = Path(str(found))
        if constants.HF_HUB_OFFLINE:  # The user vouches for the cache, for this time.
            return snapshot / inside
        # When the hub does not answer, `snapshot_download` settles for whatever is cached.
        listed = HfApi().list_repo_files(name, repo_type="dataset", revision=commit)
        for file in filter_repo_objects(listed, allow_patterns=patterns):
            (snapshot / file).stat()
    with contextlib.suppress(OSError):
        _download_marker(snapshot, inside).mkdir(parents=True)
    return snapshot / inside


def _download_marker(snapshot: Path, inside: str) -> Path:
    """A marker that `inside` was downloaded whole. Its name changes with the snapshot's files."""
    files = sorted(map(str, snapshot.rglob("*")))
    entry = digest_value([inside, files])
    return platformdirs.user_cache_path("batchmill") / "checked" / entry


def _cached_snapshot(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import snapshot_download

    with contextlib.suppress(FileNotFoundError):
        local = {"allow_patterns": [], "local_files_only": True}
        return Path(str(snapshot_download(name, repo_type="dataset", revision=revision, **local)))
    return None


@contextlib.contextmanager
def _explaining(dataset: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(
            f"The hub did not give {dataset} ({describe(error)[:200]}). "
            "Check the name, the network and HF_TOKEN. If the cache has all of it, "
            "set HF_HUB_OFFLINE=1."
        ) from error


def own_copy(file: Path) -> Path:
    """This machine's copy of a file in another machine's hub cache, downloaded if need be."""
    if not (match := _IN_CACHE.fullmatch(str(file))) or file.exists():
        return file
    from huggingface_hub import hf_hub_download

    owner, name, commit, inside = match.groups()
    try:
        found = hf_hub_download(f"{owner}/{name}", inside, repo_type="dataset", revision=commit)
    except Exception as error:
        raise WorkerFault(
            f"The hub did not give {inside} of {owner}/{name} ({describe(error)[:200]}). "
            "Check the network and HF_TOKEN."
        ) from error
    return Path(str(found))
