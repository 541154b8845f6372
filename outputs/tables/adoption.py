"""Reading a shard or table that the ledger has no record of, so that it can be taken over."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import Connection

from ...common.errors import blames_the_machine
from ...db import artifacts, packs, shards
from ...db.artifacts import Reservation
from ...db.packs import UNPROVEN
from ...db.rows import ShardRow
from ...results.writing import edition_columns
from ...storage.digests import Checksum, checksum
from ...storage.formats.entries import Entries, part_checksum
from ...storage.formats.label import Label, PartInfo, pack_rows, unpack_rows
from ...storage.hashing import hashes_of
from ...tasks import Task


class Found(NamedTuple):
    path: str
    checksum: Checksum
    recipe: str
    schema: dict[str, Any] | None
    rows: Sequence[PartInfo]
    is_damaged: bool = False

    def entries(self) -> Entries:
        """What its records' content was is not known, so no other record can have its results."""
        entries, rows = Entries.blank(len(self.rows)), self.rows
        entries.fields["key"] = hashes_of([info.key for info in rows])
        digests = hashes_of([info.digest or "" for info in rows])
        has_digest = np.array([info.digest is not None for info in rows], bool)
        entries.fields["digest"] = entries.fields["content"] = digests * has_digest
        entries.fields["checksum"] = [info.checksum or 0 for info in rows]
        entries.fields["size"] = [info.size for info in rows]
        entries.notes[:] = [info.result for info in rows]
        return entries


def examine(task: Task, root: Path, path: str, *, is_table: bool, closely: bool) -> Found | None:
    """None if the task cannot read it. Unless `closely`, a label is believed as it stands."""
    file = root / path
    try:
        text = None if is_table else task.shard_label(file)
        found = checksum(file) if closely else Checksum(0, "")
        if text is None:
            rows = _unlabelled_rows(task, file, is_table)
            # A shard whose ids cannot be read would stay beside new rows with the same ids.
            is_read = task.ungathers() and (rows or is_table)
            return Found(path, found, UNPROVEN, None, rows) if is_read else None
        label = Label.of(text)
        listed = sound = unpack_rows(PartInfo, label.rows)
        is_damaged = False
        if closely:
            rows = [(key, part_checksum(part or b"")) for key, part in task.ungather(file)]
            held = set(rows)
            sound = [info for info in listed if (info.key, info.checksum) in held]
            is_damaged = len(sound) != len(listed) or len(listed) != len(rows)
        return Found(path, found, label.recipe, label.schema, sound, is_damaged)
    except Exception as error:
        if blames_the_machine(error):
            raise
        return None


def _unlabelled_rows(task: Task, file: Path, is_table: bool) -> list[PartInfo]:
    return [
        PartInfo(
            str(number) if is_table else key, None, part_checksum(part or b""), len(part or b"")
        )
        for number, (key, part) in enumerate(task.ungather(file))
    ]


def register(db: Connection, found: Found, shard: ShardRow, job_id: int, token: str) -> None:
    size, digest = found.checksum
    kept = (found.schema or {}).get("--keep-columns")
    own = {
        "shard_id": shard.id,
        "recipe": found.recipe,
        "options": None if found.schema is None else {"keep_columns": _names(kept or ())},
        "is_only_copy": True,
    }
    listing = None if shard.is_whole_table else pack_rows(found.rows)
    packs.add(
        db, token, [piece | own for piece in edition_columns(found.entries(), digest, listing)]
    )
    packs.settle_edition(db, shard.id, token)
    shards.set_signature(db, shard.id, None)
    row = Reservation(
        shard.root_id, found.path, job_id, "", "", found.recipe, size, digest, token, True, None
    )
    artifacts.remove(db, shard.root_id, [found.path])
    artifacts.reserve(db, [row], replaced=())


def _names(kept: Sequence[str]) -> list[str]:
    """The schema of Parquet shards of arrays has each column's type after its name."""
    return [column.partition(": ")[0] for column in kept]
