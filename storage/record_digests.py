"""The digest of a record that has files, which is DATA+CONTENTS or DATA+CONTENTS@PATHS.

DATA is known before the files are read. PATHS is there only if the task is given their paths.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

from .digests import digest_files, digest_value


def without_contents(digest: str) -> str:
    return digest.partition("+")[0]


def without_paths(digest: str) -> str:
    return digest.partition("@")[0]


def contents_part(digest: str) -> str:
    return without_paths(digest).removeprefix(without_contents(digest))


def paths_part(digest: str) -> str:
    return digest.removeprefix(without_paths(digest))


def with_contents(digest: str, files: Sequence[Path]) -> str:
    """As the files are now."""
    return f"{without_contents(digest)}+{digest_files(files)}{paths_part(digest)}"


def part_for_paths(paths: Iterable[str], input_: Path) -> str:
    """They count from the folder that holds the input, so that this can move."""
    relative = [path.removeprefix(f"{input_.parent}/") for path in paths]
    return f"@{digest_value(relative)}" if relative else ""
