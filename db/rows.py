"""The types of the rows that the ledger's queries give. `schema.py` explains the columns.

At run time each row is SQLAlchemy's own `Row`, so the types cost nothing per row. These classes
only tell the type checker its columns; tests/db/test_row_types.py holds them to the queries.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self, dataclass_transform

from sqlalchemy import Connection, Executable


@dataclass_transform(frozen_default=True)  # Read-only, so that a subclass may narrow a column.
class TypedRow:
    if TYPE_CHECKING:

        def _asdict(self) -> dict[str, Any]: ...

    @classmethod
    def fetch_all(cls, db: Connection, query: Executable, **values: Any) -> Sequence[Self]:
        return cls._execute(db, query, **values).all()

    @classmethod
    def fetch_first(cls, db: Connection, query: Executable, **values: Any) -> Self | None:
        return cls._execute(db, query, **values).first()

    @classmethod
    def fetch_one(cls, db: Connection, query: Executable, **values: Any) -> Self:
        return cls._execute(db, query, **values).one()

    @classmethod
    def _execute(cls, db: Connection, query: Executable, **values: Any) -> Any:
        return db.execute(query, values)


class JobProgressRow(TypedRow):
    """The columns of a job that change when anything happens to it."""

    id: int
    state: str
    submitted_at: float
    selection: dict[str, Any] | None
    total: int
    done: int
    failed: int
    computed: int


class JobRow(JobProgressRow):
    task: str
    version: int
    code: str
    reference: str | None
    submitter: str
    options: dict[str, Any]
    pins: dict[str, Any]
    command: str
    target: str
    recipe: str
    queue: str | None
    halt_reason: str | None
    batch_size: int | None
    batch_ceiling: int | None
    timeout: float | None
    allow_partial: bool
    max_failed: str | None
    defined_in: str | None
    worker_needs: dict[str, Any] | None
    concurrency: int | None
    rate: float | None
    next_call: float | None
    not_before: float | None
    wait_reason: str | None
    down_since: float | None
    max_outage: float | None
    prices: list[float] | None
    budget: dict[str, Any] | None
    refused_before: int
    follow: dict[str, Any] | None
    derived_from: str | None
    inputs: list[str] | None
    output: str | None
    reuse: str | None
    prune: bool
    created_at: float
    differs: int
    alarms: int
    pruned: int


class QueuedJobRow(JobRow):
    is_backing_off: bool


class JobStatusRow(JobRow):
    has_work: bool
    has_trouble: bool
    sql_table: str | None
    last_batch_at: float | None
    clock: float


class MeterRow(TypedRow):
    id: str
    command: str
    target: str
    recipe: str
    process: str
    seen_at: float
    calls: int
    known_calls: int
    unknown_calls: int
    open_calls: int
    input_tokens: int
    output_tokens: int
    guessed_input: int
    guessed_output: int
    held_input: int
    held_output: int
    silent_seconds: float


class HistoryRow(TypedRow):
    output: str
    number: int
    identity: str
    recipe: str
    job_id: int | None
    created_at: float
    used_at: float
    steps: list[Any]
    was_run: bool
    noted: int


class ScanRow(TypedRow):
    token: str
    job_id: int
    process: str
    selection: str
    lease_until: float
    error: str | None
    lapsed: bool


class SourceRow(TypedRow):
    id: int
    job_id: int
    name: str
    root_id: int
    table_id: int | None
    signature: str | None
    digest: str | None
    skipped: dict[str, int] | None
    remarks: list[str] | None
    scanned: dict[str, str] | None
    rank: int | None
    location: str


class NumberingRow(TypedRow):
    root_id: int
    prefix: str
    source: str
    digest: str | None


class _RecordColumns(TypedRow):
    id: int
    job_id: int
    source_id: int
    position: int
    chunk_number: int
    line: int | None
    data: str
    files: str | None
    signature: str | None
    digest: str
    outputs: str | None
    declared: int | None
    origin: str | None
    size: int
    chars: int | None
    state: str
    mode: str
    attempt: str | None
    tries: int
    kills: int
    refusals: int
    refused_at: float | None
    max_batch: int | None
    not_before: float | None
    error: str | None
    result: str | None
    differs: int
    changes: int
    worker_id: str | None
    is_kept: bool
    shift: int
    is_bad_input: bool
    """A scan has refused it, and only an edit of the input can mend that."""


class RecordRow(_RecordColumns):
    """A single record. A row of `records.page` has only the columns that were asked for."""

    key: str
    chunk_id: None
    shard_id: None
    members: None


class RunRow(_RecordColumns):
    key: None
    chunk_id: int
    shard_id: int
    members: bytes


RecordOrRun = RecordRow | RunRow


class ResultRow(TypedRow):
    """A verdict with its notes, how many records have it, and one record or run that does."""

    result: str
    records: int
    key: str | None
    id: int


class _AttemptColumns(TypedRow):
    token: str
    job_id: int
    root_id: int
    worker_id: str
    process: str
    state: str


class AttemptRow(_AttemptColumns):
    isolated: bool
    record_ids: list[int]
    reserved: list[str] | None
    lease_until: float
    started_at: float
    closed_at: float | None
    done: int
    seconds: dict[str, float] | None


class UnclosedAttemptRow(_AttemptColumns):
    location: str
    lapsed: bool
    parent: str | None
    """The process of its worker's parent."""


class ClosedAttemptRow(TypedRow):
    started_at: float
    closed_at: float
    done: int
    seconds: dict[str, float] | None
    """None if the attempt was taken back."""
    name: str | None
    """Its worker's name."""


class ArtifactRow(TypedRow):
    root_id: int
    path: str
    job_id: int
    key: str
    digest: str
    recipe: str
    size: int
    checksum: str | None
    attempt: str
    adopted: bool
    result: str | None
    mtime: int | None
    in_flight: bool
    """Its attempt has not closed, so the file may or may not have been renamed yet."""


class StoredFileRow(TypedRow):
    name: str
    root_id: int
    path: str
    key: str
    digest: str
    recipe: str
    size: int
    checksum: str
    result: str | None
    content: str | None


class TableRow(TypedRow):
    id: int
    root_id: int
    name: str
    schema: dict[str, Any] | None
    store: str | None


class ShardRow(TypedRow):
    """A shard with its table. The `file_` columns are those of its artifact, if it has one."""

    id: int
    table_id: int
    path: str
    writer: str | None
    signature: str | None
    extended: int
    taken_ids: list[str] | None
    is_whole_table: bool
    root_id: int
    table_name: str
    table_schema: dict[str, Any] | None
    store: str | None
    location: str
    file_recipe: str | None
    file_checksum: str | None
    file_size: int | None
    file_job_id: int | None
    file_digest: str | None


class ShardTypesRow(TypedRow):
    id: int
    own_types: str
    written_types: str


class WriteRow(ShardRow):
    """A shard, with what one job owes it."""

    job_id: int
    changes: int
    written: int
    tries: int
    not_before: float | None
    scan: str | None
    schema: str | None
    inputs: dict[str, str] | None
    may_overwrite: bool
    must_rewrite: bool
    may_preview: bool
    checksum: str | None
    trouble: str | None
    message: str | None


class WriteProgressRow(WriteRow):
    has_done: bool
    """Whether any of the job's records in the shard is done."""


class TroubledWriteRow(WriteRow):
    trouble: str
    message: str


class PackRow(TypedRow):
    """A pack or an edition, without its large columns, and with the place of its shard."""

    id: int
    shard_id: int
    attempt: str
    recipe: str
    options: dict[str, Any] | None
    file_digest: str | None
    file: str | None
    checksum: str | None
    length: int
    live: int
    size: int
    revision: int
    first_row: int
    layout: str | None
    summary: str | None
    is_only_copy: bool
    is_migrated: bool
    path: str
    is_whole_table: bool
    store: str | None
    location: str


class WorkerRow(TypedRow):
    id: str
    name: str
    process: str
    queues: list[str]
    tasks: list[str] | None
    cores: str
    concurrency: int
    children: list[dict[str, Any]]
    seen_at: float
    lease_until: float
    computed: int
    silent_seconds: float


class FaultRow(TypedRow):
    job_id: int
    worker_id: str
    message: str
    at: float
    name: str
    """Its worker's name."""
    age: float
