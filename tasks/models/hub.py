"""Models on the Hugging Face hub, and in its cache."""

import contextlib
import glob
from collections.abc import Iterator
from pathlib import Path

from ...common.errors import InputError, describe

_TIMEOUT_SECONDS = 10


def cached_snapshot(name: str, revision: str | None) -> Path | None:
    """It may hold only some of the files. Its name is the commit."""
    from huggingface_hub import snapshot_download

    with contextlib.suppress(FileNotFoundError):
        found = snapshot_download(name, revision=revision, allow_patterns=[], local_files_only=True)
        return Path(str(found))
    return None


def list_files(name: str, revision: str | None) -> list[str]:
    from huggingface_hub import HfApi

    try:
        info = HfApi().model_info(name, revision=revision, timeout=_TIMEOUT_SECONDS)
    except Exception as error:
        at = f' at revision "{revision}"' if revision else ""
        raise InputError(
            f'The model "{name}"{at} is not a folder, is not in the local cache, and the hub '
            f"did not give it ({type(error).__name__}). Check the name, the network and HF_TOKEN."
        ) from error
    return [sibling.rfilename for sibling in info.siblings or []]


def fetch_file(name: str, revision: str | None, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    with _downloading(name):
        return Path(str(hf_hub_download(name, file, revision=revision)))


def fetch(name: str, revision: str | None, files: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    folder = cached_snapshot(name, revision)
    if folder and folder.name == revision and all((folder / file).exists() for file in files):
        return folder
    with _downloading(name):
        patterns = list(map(glob.escape, files))
        folder = Path(str(snapshot_download(name, revision=revision, allow_patterns=patterns)))
        for file in files:  # When the hub does not answer, that settles for whatever is cached.
            (folder / file).stat()
        return folder


@contextlib.contextmanager
def _downloading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(
            f'Could not download "{name}" ({describe(error)[:200]}). Check the network and HF_HOME.'
        ) from error
