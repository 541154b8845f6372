"""A claimed batch, and what has come of each of its records so far."""

import collections
import contextlib
import copy
import time
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from ...db.claims import Claim, Claimed
from ...db.rows import ArtifactRow
from ...db.schema import Mode
from ...outputs.tables.context import ShardFiles
from ...results.files import Copy
from ...storage.places.place import Place, Staging
from ..calls.bulk import BulkRun
from ..helpers.hooks import StoredRecord, record_of
from ..outcomes import Done, Item, Rejected


class ClaimedItem(Item):
    __slots__ = ("row", "stored")

    def __init__(self, row: Claimed) -> None:
        self.row = row
        self.stored: StoredRecord = row[:5]
        self.record = record_of(self.stored)
        self.outcome = Done()


class Batch:
    def __init__(
        self,
        claim: Claim,
        rows: list[Claimed],
        bulk: list[BulkRun],
        output: Place,
        staging: Staging,
    ) -> None:
        self.claim = claim
        self.output = output
        self.staging = staging
        self.items = list(map(ClaimedItem, rows))
        self.bulk = bulk
        """The records that need no item of their own."""
        self.mode: str = claim.rows[0].mode if claim.rows else Mode.COMPUTE
        self.needs_model = bool(claim.rows) and self.mode not in (Mode.REJECT, Mode.MOVE)
        self.may_overwrite = self.mode in (Mode.OVERWRITE, Mode.ADOPT)
        self.model: Any = None
        self.prepared: list[Any] = []
        """What `Task.prepare` gave for the whole batch, if it has run and did not raise."""
        self.calls: list[Future[None]] = []
        """The calls under way, for a task that makes several at once."""
        self.ended: list[ClaimedItem] = []
        """The records whose calls have ended, and which could so be saved before the others."""
        self.saved_early = 0
        self.started = time.time()
        self.fault: Exception | None = None
        """It is raised once the batch has committed the answers that it had by then."""
        self.held_bytes = 0
        """The size of its decoded values and results."""
        self.written_bytes = 0
        self.write_cpu_seconds = self.write_wait_seconds = 0.0
        """The two parts of the time that writing its encoded results has taken."""
        self.paths: list[str] = []
        """The paths in the output that it may change."""
        self.occupied: set[str] = set()
        """The `paths` at which something lies."""
        self.stored: list[ArtifactRow] = []
        """The old artifacts at those paths, of which the store now has copies."""
        self.irreplaceable: set[str] = set()
        """Those of the paths whose files are unknown or edited, and so must be kept."""
        self.moved: list[Copy] = []
        """The files that its records have taken over, whose originals are to be deleted."""
        self.outdated: list[tuple[ClaimedItem, str]] = []
        """The artifacts that the fence has found outdated, which are to be moved away."""
        self.vacated: list[str] = []
        self.shard_files = ShardFiles()
        self.changed_shards: set[int] = set()
        """The shards that it has records for, but has not written."""
        self.sql_written: tuple[int, dict[str, int]] | None = None
        self.seconds: dict[str, float] = collections.defaultdict(float)
        if self.mode == Mode.REJECT:
            for item in self.items:
                item.outcome = Rejected(item.row.error or "it failed too often")

    @property
    def size(self) -> int:
        """Its number of records. 0 if the attempt only writes a shard."""
        return len(self.items) + sum(run.size for run in self.bulk)

    def live_items(self) -> list[ClaimedItem]:
        return [item for item in self.items if item.is_done]

    def done(self) -> list[tuple[ClaimedItem, Done]]:
        return [(item, item.outcome) for item in self.items if type(item.outcome) is Done]

    def only(self, items: list[ClaimedItem]) -> "Batch":
        """Some of the records, in the same attempt."""
        part = copy.copy(self)
        part.items, part.prepared, part.ended = items, [], []
        return part

    @contextlib.contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[stage] += time.perf_counter() - started
