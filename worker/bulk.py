"""Calling a plain function on whole runs of rows, with no objects for a row while all goes well.

A row that raises, or that gives anything but new cells, becomes an item of its batch, and goes on
from there like any other record.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import orjson

from ..db.claims import Claimed
from ..db.runs import BlockReader, Listed

LOOK_SECONDS = 0.25
"""How often calls look whether they are to stop."""


class BulkRun:
    """The records of a claimed run, by column, in the order of their positions."""

    def __init__(self, run: Claimed, blocks: BlockReader) -> None:
        self.run = run
        self.positions, self.keys, self.digests, self.lines = (
            blocks.column([run], name) for name in ("position", "key", "digest", "line")
        )
        self.data = blocks.column([run], "data")
        self.parts: list[bytes] = []

    @staticmethod
    def suits(run: Claimed, blocks: BlockReader) -> bool:
        if run.block_id is None:
            return False
        return not any(blocks.columns(run.block_id)[Listed._fields.index("files")])

    def cells(self) -> list[list[Any]]:
        return orjson.loads(f"[{','.join(self.data)}]")

    def claimed(self, index: int) -> Claimed:
        own = {"key": self.keys, "data": self.data, "line": self.lines, "digest": self.digests}
        values = {name: column[index] for name, column in own.items()}
        return self.run._replace(position=self.positions[index], outputs=None, **values)

    def keep_only(self, parts: Sequence[bytes | None]) -> None:
        """Take the parts, and drop the rows that have none."""
        self.parts = [part for part in parts if part is not None]
        if len(self.parts) < len(self.keys):
            kept = [index for index, part in enumerate(parts) if part is not None]
            columns = (self.positions, self.keys, self.digests, self.lines, self.data)
            self.positions, self.keys, self.digests, self.lines, self.data = (
                [column[index] for index in kept] for column in columns
            )


def call_each(
    call: Callable[[Any], Any], rows: Iterator[Any], parts: list[Any], until: float
) -> Any:
    """Add parts until a row gives something else, which is returned, or until some time."""
    clock, add = time.monotonic, parts.append
    for cells in rows:
        if type(answer := call(cells)) is not bytes:
            return answer
        add(answer)
        if clock() > until:
            break
    return None
