"""What the writing of tables and shards has from its attempt, and what it gives back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ...db import Ledger
from ...db.artifacts import Reservation
from ...db.chunks import ChunkReader
from ...db.rows import JobRow
from ...db.writes import Written
from ...storage.hashing import HashIndex
from ...storage.places.place import Staged, Staging


@dataclass
class ShardFiles:
    """What an attempt changes in tables and shards, and in their store."""

    written: list[Written] = field(default_factory=list)
    packs: list[dict[str, Any]] = field(default_factory=list)
    shards: list[Staged] = field(default_factory=list)
    only_copies: dict[int, HashIndex] = field(default_factory=dict)
    """By shard, the results that its new file is to hold alone."""
    reservations: dict[str, Reservation] = field(default_factory=dict)
    retired: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    vacated: list[str] = field(default_factory=list)


class WriteContext(NamedTuple):
    ledger: Ledger
    job: JobRow
    chunks: ChunkReader
    token: str
    root: Path
    staging: Staging
    files: ShardFiles
    """Nothing of this is visible before the attempt's fence."""
