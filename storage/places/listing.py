"""Which artifacts exist, from one listing per folder in place of one stat per file."""

from collections.abc import Sequence

import numpy as np

from ..paths import STAGING_FOLDER
from .place import Place


class Listing:
    """A snapshot of an output. It keeps hashes, not names: ten million fit in 80 MB."""

    def __init__(self, output: Place) -> None:
        self._output = output
        self._folders: dict[str, np.ndarray] = {}

    def is_empty(self) -> bool:
        return all(name == STAGING_FOLDER for name in self._output.names(""))

    def present(self, paths: Sequence[str]) -> list[str]:
        return self._select(paths, listed=True)

    def absent(self, paths: Sequence[str]) -> list[str]:
        return self._select(paths, listed=False)

    def _select(self, paths: Sequence[str], *, listed: bool) -> list[str]:
        by_folder: dict[str, Sequence[str]] = {"": paths}
        if "/" in "".join(paths):
            by_folder = groups = {}
            for path in paths:
                groups.setdefault(path[: path.rfind("/") + 1], []).append(path)
        return [
            group[index]
            for folder, group in by_folder.items()
            for index in np.flatnonzero(self._are_listed(folder, group) == listed).tolist()
        ]

    def _are_listed(self, folder: str, paths: Sequence[str]) -> np.ndarray:
        if folder not in self._folders:
            names = self._output.names(folder)
            listed = (folder + name for name in names) if folder else names
            self._folders[folder] = hashes = np.fromiter(map(hash, listed), np.int64)
            hashes.sort()
        hashes = self._folders[folder]
        if not len(hashes):
            return np.zeros(len(paths), bool)
        wanted = np.fromiter(map(hash, paths), np.int64, len(paths))
        return hashes.take(hashes.searchsorted(wanted), mode="clip") == wanted
