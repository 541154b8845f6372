"""Calling a plain function on whole runs of rows, with no objects for a row while all goes well.

A row that raises, or that gives anything but new cells, becomes an item of its batch, and goes on
from there like any other record.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...db.claims import Claimed
from ...storage.formats.chunk import Chunk, positions_in

LOOK_SECONDS = 0.25
"""How often calls look whether they are to stop."""


class BulkRun:
    """The records of a claimed run, by column, in the order of their positions."""

    def __init__(self, run: Claimed, chunk: Chunk) -> None:
        chunk.load()  # A scan may remove it while the calls are under way.
        self.run, self._chunk = run, chunk
        self.positions, self.hashes = np.sort(positions_in(run)), chunk.hashes(run)
        self.parts: list[bytes] = []
        self._columns: dict[str, list[Any]] = {}
        self._kept: list[int] | None = None

    @property
    def size(self) -> int:
        return len(self.positions)

    def cells(self) -> list[list[Any]]:
        return self._chunk.cells(self.run)

    def column(self, name: str) -> list[Any]:
        if name not in self._columns:
            self._columns[name] = self._chunk.column(self.run, name)
        whole = self._columns[name]
        return whole if self._kept is None else [whole[index] for index in self._kept]

    def claimed(self, index: int) -> Claimed:
        names = ("key", "data", "line", "digest", "position")
        return self.run._replace(outputs=None, **{n: self.column(n)[index] for n in names})

    def keep_only(self, parts: Sequence[bytes | None]) -> None:
        """Take the parts, and drop the rows that have none."""
        self.parts = list(filter(None, parts))
        if len(self.parts) < self.size:
            self._kept = [index for index, part in enumerate(parts) if part is not None]
            self.positions, self.hashes = self.positions[self._kept], self.hashes[:, self._kept]
