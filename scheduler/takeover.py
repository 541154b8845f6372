"""Reading a shard or table that the ledger has no record of, so that it can be taken over."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy import Connection

from ..common import chunk_size
from ..common.errors import blames_the_machine
from ..db import artifacts, shards
from ..db.artifacts import Reservation
from ..db.shards import Inventory
from ..storage.digests import Checksum, checksum
from ..storage.outputs.inventory import Label, PartInfo, pack_rows, part_checksum, unpack_rows
from ..tasks import Task
from .shard_parts import UNPROVEN


class Found(NamedTuple):
    path: str
    checksum: Checksum
    recipe: str
    schema: dict[str, Any] | None
    segments: Sequence[bytes]
    """Its inventory, packed."""
    is_damaged: bool = False

    def parts(self) -> list[PartInfo]:
        return [info for packed in self.segments for info in unpack_rows(PartInfo, packed)]


def examine(task: Task, root: Path, path: str, *, is_table: bool, closely: bool) -> Found | None:
    """None if the task cannot read it. Unless `closely`, a label is believed as it stands."""
    file = root / path
    try:
        text = None if is_table else task.shard_label(file)
        found = checksum(file) if closely else Checksum(0, "")
        if text is None:
            return _unlabelled(task, file, path, found, is_table) if task.ungathers() else None
        label = Label.of(text)
        listed = sound = unpack_rows(PartInfo, label.inventory)
        is_damaged = False
        if closely:
            rows = [(key, part_checksum(part or b"")) for key, part in task.ungather(file)]
            held = set(rows)
            sound = [info for info in listed if (info.key, info.checksum) in held]
            is_damaged = len(sound) != len(listed) or len(listed) != len(rows)
        return Found(path, found, label.recipe, label.schema, [pack_rows(sound)], is_damaged)
    except Exception as error:
        if blames_the_machine(error):
            raise
        return None


def _unlabelled(task: Task, file: Path, path: str, found: Checksum, is_table: bool) -> Found:
    rows = (
        PartInfo(
            str(number) if is_table else key, None, part_checksum(part or b""), len(part or b"")
        )
        for number, (key, part) in enumerate(task.ungather(file))
    )
    segments = iter(lambda: list(itertools.islice(rows, chunk_size.ROWS)), [])
    return Found(path, found, UNPROVEN, None, list(map(pack_rows, segments)) or [pack_rows([])])


def register(
    db: Connection, found: Found, root_id: int, shard_id: int, job_id: int, token: str
) -> None:
    size, digest = found.checksum
    segments = [
        Inventory(shard_id, job_id, token, found.recipe, None, digest, packed)
        for packed in found.segments
    ]
    shards.record(db, segments)
    shards.settle_version(db, shard_id, token, has_label=found.recipe != UNPROVEN)
    row = Reservation(
        root_id, found.path, job_id, "", "", found.recipe, size, digest, token, True, None
    )
    artifacts.remove(db, root_id, [found.path])
    artifacts.reserve(db, [row], replaced=())
