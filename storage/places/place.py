"""What the engine needs from a place that holds artifacts, be it a folder or a bucket."""

import fnmatch
import itertools
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ...common.parallel import fan_out
from ..digests import Checksum, chunks_of

OWNER_FILE = "writer.json"
# A staging whose heartbeat is older than this counts as abandoned.
SILENT_SECONDS = 120
# Only a folder that is named like a token is a staging. Nothing else may be removed.
is_token = re.compile(r"[0-9a-f]{24}").fullmatch


class Staged(NamedTuple):
    """An artifact that is written but not yet visible."""

    path: str
    location: str
    checksum: Checksum
    is_folder: bool = False
    mtime: int | None = None


@dataclass(frozen=True)
class StagingOwner:
    """Who owns a staging. It is saved there for users of other ledgers, who cannot read ours."""

    process: str
    target: str
    recipe: str


def unused_name(name: str, exists: Callable[[str], object]) -> str:
    """A backup never replaces an earlier one."""
    names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
    return next(itertools.filterfalse(exists, names))


class Withdrawn(Exception):
    """The attempt lost its right to publish while it was at work."""


class Staging(ABC):
    """One attempt's hidden workspace. Once it is withdrawn, nothing in it can be published."""

    def __init__(self) -> None:
        # Several processes write into one staging, so each gives its files a random prefix.
        self._names = map(f"{secrets.token_hex(6)}-{{}}".format, itertools.count())

    @abstractmethod
    def write(self, path: str, chunks: Iterable[bytes]) -> Staged: ...

    @abstractmethod
    def build_folder(self, path: str, build: Callable[[Path], object]) -> Staged: ...

    @abstractmethod
    def read(self, artifact: Staged) -> bytes: ...

    @abstractmethod
    def prepare(self, paths: Sequence[str]) -> None:
        """Make what is staged durable, and get ready to change these paths."""

    @abstractmethod
    def publish(self, artifacts: Sequence[Staged]) -> dict[str, str]:
        """Give each artifact its final name, durably. Returns each refused path with the reason."""

    @abstractmethod
    def retire(self, path: str, *, is_whole_output: bool = False) -> str | None:
        """Move a file out of the output, and say where it went, if it was there.

        The file that is the whole output gets .outdated after its name. Others go into a folder
        that has it after the output's name.
        """

    @abstractmethod
    def remove(self, path: str) -> None:
        """Delete an artifact, unless the attempt has been withdrawn."""

    @abstractmethod
    def discard(self) -> None: ...


class Place(ABC):
    def __init__(self, root: Path) -> None:
        self.root = root

    @abstractmethod
    def create(self) -> None: ...

    @abstractmethod
    def is_reachable(self) -> bool: ...

    @abstractmethod
    def names(self, folder: str) -> Iterator[str]:
        """The names directly in a folder below the root; none if it is absent."""

    def matching(self, pattern: str) -> set[str]:
        """The paths that match, where only the last part has wildcards."""
        folder, slash, last = pattern.rpartition("/")
        return {folder + slash + name for name in fnmatch.filter(self.names(folder), last)}

    def holding(self, paths: Sequence[str]) -> set[str]:
        """The paths that exist right now."""
        found = fan_out(lambda path: (self.root / path).exists(), paths)
        return set(itertools.compress(paths, found))

    @abstractmethod
    def put(self, path: str, chunks: Iterable[bytes]) -> int:
        """Write a file durably, but not in one step. Gives its size."""

    def take_copy(self, path: str, original: Path) -> None:
        """Copy a file from any disk or bucket to a free path."""
        self.put(path, chunks_of(original))

    @abstractmethod
    def delete(self, paths: Sequence[str]) -> None:
        """Delete artifacts. Missing ones are ignored."""

    @abstractmethod
    def free_bytes(self) -> int | None: ...

    @abstractmethod
    def stage(self, token: str, owner: StagingOwner) -> Staging: ...

    @abstractmethod
    def join(self, token: str) -> Staging:
        """Open an attempt's existing staging from another process. This creates nothing."""

    @abstractmethod
    def withdraw(self, token: str) -> None:
        """Take an attempt's staging away, so that it cannot publish if it wakes late."""

    @abstractmethod
    def stagings(self) -> dict[str, StagingOwner | None]:
        """Each staging's token, with its owner, or with None if the owner is dead or silent."""

    @abstractmethod
    def touch(self, token: str) -> None:
        """Renew a staging's heartbeat, which users of other ledgers look at."""
