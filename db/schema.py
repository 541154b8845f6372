"""The tables. Times are seconds since 1970 by the database's clock."""

from enum import StrEnum

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
    false,
    text,
)

# Each `chunk_size.ROWS` positions of a source share a chunk number. Records are indexed by it, not
# by position, so that a slice is found quickly while each chunk keeps the order in which it batches
# best.


class JobState(StrEnum):
    ACTIVE = "active"
    PAUSED = "paused"
    CANCELLED = "cancelled"
    HALTED = "halted"


class State(StrEnum):
    """A record's state. docs/reference/internals.md has the diagram."""

    PENDING = "pending"
    RUNNING = "running"
    WAITING = "waiting"  # Backing off.
    DONE = "done"
    FAILED = "failed"
    UNSELECTED = "unselected"
    GONE = "gone"  # It has left the input.


class Mode(StrEnum):
    """What a worker is to do with a pending record."""

    COMPUTE = "compute"
    OVERWRITE = "overwrite"
    ADOPT = "adopt"
    REJECT = "reject"  # Move its outdated artifacts away, then fail it.
    # Its result exists and is only copied. Or it is gone, and its shard's next write leaves it out.
    MOVE = "move"
    PRUNE = "prune"  # It is gone, and is deleted once its shard's next write has left it out.


class Trouble(StrEnum):
    """What there is to say of a table or shard after its job's last write."""

    FAILED = "failed"
    WITHHELD = "withheld"  # It would have gaps.
    PARTIAL = "partial"  # It has placeholders for its gaps.
    THINNED = "thinned"  # It lacks only the failed rows that --max-failed allows.
    PREVIEW = "preview"  # It ends after the rows that --limit selected.
    DISPLACED = "displaced"  # It is whole, but rows that were there before had to make way.


class AttemptState(StrEnum):
    LIVE = "live"
    REVOKED = "revoked"  # It may not publish, but its staging may still exist.
    CLOSED = "closed"


UNCLOSED = (AttemptState.LIVE, AttemptState.REVOKED)
OPEN = (State.PENDING, State.RUNNING, State.WAITING)
COUNTED = (*OPEN, State.DONE, State.FAILED)
LISTED = (*COUNTED, State.UNSELECTED)
"""Every state but GONE."""

metadata = MetaData()
_Id = BigInteger().with_variant(Integer, "sqlite")


def _one_of(column: str, values: type[StrEnum]) -> CheckConstraint:
    # SQLite builds a table for each IN list on every row, which would double an insert's cost.
    return CheckConstraint(" OR ".join(f"{column} = '{value}'" for value in values))


def _counter(name: str) -> Column[int]:
    return Column(name, BigInteger, nullable=False, server_default="0")


def _flag(name: str) -> Column[bool]:
    return Column(name, Boolean, nullable=False, server_default=false())


def _partial_index(name: str, *columns: str, where: str) -> Index:
    return Index(name, *columns, sqlite_where=text(where), postgresql_where=text(where))


identity = Table("identity", metadata, Column("id", Text, primary_key=True))

roots = Table(
    "roots",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("location", Text, nullable=False, unique=True),
    Column("store", Text),  # Where its per-record files go when they leave it.
)

jobs = Table(
    "jobs",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("task", Text, nullable=False),
    Column("version", Integer, nullable=False),
    Column("code", Text, nullable=False),
    Column("reference", Text),  # How the submitter imports the task. Workers never use it.
    Column("submitter", Text, nullable=False),
    Column("options", JSON, nullable=False),
    Column("pins", JSON, nullable=False),
    Column("command", Text, nullable=False),  # Digest of the task, its inputs and its output.
    Column("target", Text, nullable=False),  # Digest of the task and its output.
    Column("recipe", Text, nullable=False),  # Digest of all that shapes the results.
    Column("queue", Text),  # None: only `run` works on it.
    Column("state", Text, nullable=False),
    Column("halt_reason", Text),
    Column("batch_size", Integer),
    Column("batch_ceiling", Integer),  # Learned from running out of memory.
    Column("timeout", Double),
    Column("allow_partial", Boolean, nullable=False),
    Column("max_failed", Text),  # A number, or a share such as "1%".
    Column("defined_in", Text),  # What BATCHMILL_TASKS needs for a user's own task.
    Column("worker_needs", JSON(none_as_null=True)),  # What its copy must have; which secrets.
    Column("concurrency", Integer),
    Column("rate", Double),
    Column("next_call", Double),  # When its rate allows the next call.
    Column("not_before", Double),  # A service has asked it to wait until then.
    Column("wait_reason", Text),
    Column("down_since", Double),  # See outages.py.
    Column("max_outage", Double),
    Column("prices", JSON(none_as_null=True)),  # Of a million input tokens, and output tokens.
    Column("budget", JSON(none_as_null=True)),  # "tokens", "cost", and the "jobs" that share it.
    _counter("refused_before"),  # The records that had failed by refusals when it was submitted.
    Column("follow", JSON(none_as_null=True)),  # A later step's settings for its scan.
    Column("derived_from", Text),  # Digest of all that came to a later step at its last scan.
    Column("inputs", JSON(none_as_null=True)),  # `inputs` and `output` are only for display.
    Column("output", Text),
    Column("reuse", Text),  # Another output, whose results it may take.
    _flag("prune"),
    Column("selection", JSON(none_as_null=True)),  # The scope of its last scan, if partial.
    Column("created_at", Double, nullable=False),
    Column("submitted_at", Double, nullable=False),
    *map(_counter, ["total", "done", "failed", "differs"]),  # See counters.py.
    *map(_counter, ["computed", "alarms", "pruned"]),
    _one_of("state", JobState),
    UniqueConstraint("command", "recipe"),
    sqlite_autoincrement=True,
)

# See versions.py for these two.
versions = Table(
    "versions",
    metadata,
    Column("target", Text, primary_key=True),
    Column("recipe", Text, primary_key=True),
    Column("facts", JSON, nullable=False),
    Column("libraries", JSON, nullable=False),
)

observations = Table(
    "observations",
    metadata,
    Column("target", Text, primary_key=True),
    Column("recipe", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("owner", Text, primary_key=True),
    Column("digest", Text, nullable=False),
    Column("signature", Text, nullable=False),
)

# An output's versions, as users number them.
history = Table(
    "history",
    metadata,
    Column("output", Text, primary_key=True),
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("identity", Text, nullable=False),  # Digest of the recipes along its chain.
    Column("recipe", Text, nullable=False),
    Column("job_id", Integer),  # The job whose records are its rows.
    Column("created_at", Double, nullable=False),
    Column("used_at", Double, nullable=False),
    Column("steps", JSON, nullable=False),  # See scheduler/versions/history.py.
    _flag("was_run"),
    _counter("noted"),  # The rows in `listing`.
    Column("listing", LargeBinary),  # Rows that were tried, or that its job no longer has.
    UniqueConstraint("output", "identity"),
)

# The tokens that one worker child has used for a job. See usage.py.
meters = Table(
    "meters",
    metadata,
    Column("id", Text, primary_key=True),
    *(Column(name, Text, nullable=False) for name in ["command", "target", "recipe", "process"]),
    Column("seen_at", Double, nullable=False),
    *map(_counter, ["calls", "known_calls", "unknown_calls", "open_calls"]),
    *map(_counter, ["input_tokens", "output_tokens"]),
    *map(_counter, ["guessed_input", "guessed_output"]),  # What a budget takes unknown calls for.
    *map(_counter, ["held_input", "held_output"]),  # The most that its open calls can use.
    Index("meters_by_recipe", "recipe"),
)

# A row stands for a scan that is not sealed.
scans = Table(
    "scans",
    metadata,
    Column("token", Text, primary_key=True),
    Column("job_id", Integer, nullable=False),
    Column("process", Text, nullable=False),
    Column("selection", Text, nullable=False),
    Column("lease_until", Double, nullable=False),
    Column("error", Text),
)

# A job's input is the rows of these jobs.
links = Table(
    "links",
    metadata,
    Column("job_id", Integer, primary_key=True),
    Column("place", Integer, primary_key=True),
    Column("upstream_id", Integer, nullable=False),
    Index("links_by_upstream", "upstream_id"),
)

# The rows that come to a later step from one section of its chain's input.
sections = Table(
    "sections",
    metadata,
    Column("job_id", Integer, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("version", Text, nullable=False),  # Digest of all that they were derived from.
    Column("submission", Text),  # Digest of the submissions under which a scan has checked them.
    Column("content", LargeBinary, nullable=False),  # See scheduler/chains/rows.py.
)

sources = Table(
    "sources",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("job_id", Integer, nullable=False),
    Column("name", Text, nullable=False),
    Column("root_id", Integer, nullable=False),
    Column("table_id", Integer),
    Column("signature", Text),
    Column("digest", Text),  # Set while the records mirror the whole file.
    Column("skipped", JSON),
    Column("remarks", JSON),
    Column("scanned", JSON(none_as_null=True)),  # The signature and digest at its last scan.
    Column("rank", Integer),  # Its place in the input, as of the last scan.
    UniqueConstraint("job_id", "name"),
)

# The content of records that go into a table or shards, compressed.
chunks = Table(
    "chunks",
    metadata,
    Column("id", _Id, primary_key=True),
    Column("source_id", Integer, nullable=False),
    # That of its first row. A chunk that has moved may have a run under the next number too.
    Column("chunk_number", Integer, nullable=False),
    Column("listing", LargeBinary, nullable=False),
    Column("data", LargeBinary, nullable=False),
    Index("chunks_by_place", "source_id", "chunk_number"),
    sqlite_autoincrement=True,
)

# For a chunk of plain rows, the hashes of their keys and then those of their digests.
chunk_hashes = Table(
    "chunk_hashes",
    metadata,
    Column("chunk_id", _Id, primary_key=True),
    Column("window_digest", Text, key="window"),  # Of the rows that the scan read together.
    Column("hashes", LargeBinary, nullable=False),
    Column("window_start", BigInteger),  # The position at which those rows then began.
    Column("first_position", BigInteger),  # As listed, if the others follow without a gap.
)

# A row is one record, or a run: those records of a chunk that share a shard and a state.
records = Table(
    "records",
    metadata,
    Column("id", _Id, primary_key=True),
    Column("job_id", Integer, nullable=False),
    Column("key", Text),
    Column("source_id", Integer, nullable=False),
    Column("position", BigInteger, nullable=False),  # A run has its lowest position here.
    Column("chunk_number", Integer, nullable=False),
    Column("line", BigInteger),
    Column("data", Text, nullable=False),  # JSON
    Column("files", Text),  # JSON
    Column("signature", Text),
    Column("digest", Text, nullable=False),
    Column("outputs", Text),  # One path per line.
    Column("declared", Integer),  # How many of them, from the first, it must give.
    Column("origin", Text),  # The files that hold its result, in the mode "move".
    Column("chunk_id", _Id),
    Column("shard_id", Integer),
    Column("members", LargeBinary),  # A run's positions within its chunk_number, in batch order.
    Column("size", Integer, nullable=False, server_default="1"),
    Column("chars", Integer),  # The mean length of a run's data.
    Column("state", Text, nullable=False, server_default=State.PENDING),
    Column("mode", Text, nullable=False, server_default=Mode.COMPUTE),
    Column("attempt", Text),
    Column("tries", Integer, nullable=False, server_default="0"),
    Column("kills", Integer, nullable=False, server_default="0"),
    Column("refusals", Integer, nullable=False, server_default="0"),  # Those outside outages.
    Column("refused_at", Double),  # When a service first refused it.
    Column("max_batch", Integer),  # Narrows down which record crashes a worker child.
    Column("not_before", Double),
    Column("error", Text),
    Column("result", Text),  # JSON: the verdict and the notes.
    Column("differs", Integer, nullable=False, server_default="0"),
    _counter("changes"),  # How often it has ended or moved, so that later steps can tell.
    Column("worker_id", Text),  # The one that ended it.
    _flag("is_kept"),  # It is gone, and --append has kept its output.
    # How far a run's records have moved since their chunk was listed.
    Column("shift", BigInteger, nullable=False, server_default="0"),
    _one_of("state", State),
    _one_of("mode", Mode),
    CheckConstraint("(state = 'running') = (attempt IS NOT NULL)"),
    CheckConstraint("state <> 'failed' OR error IS NOT NULL"),
    CheckConstraint("(key IS NULL) = (chunk_id IS NOT NULL)"),
    UniqueConstraint("job_id", "key"),
    Index("records_by_state", "job_id", "state", "chunk_number", "id"),
    _partial_index("runs_by_chunk", "chunk_id", where="chunk_id IS NOT NULL"),
    _partial_index("runs_by_shard", "shard_id", "job_id", "state", where="shard_id IS NOT NULL"),
    _partial_index("records_with_result", "job_id", "differs", where="result IS NOT NULL"),
    sqlite_autoincrement=True,
)

attempts = Table(
    "attempts",
    metadata,
    Column("token", Text, primary_key=True),
    Column("job_id", Integer, nullable=False),
    Column("root_id", Integer, nullable=False),
    Column("worker_id", Text, nullable=False),
    Column("process", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("isolated", Boolean, nullable=False),  # Its child works on nothing else.
    Column("record_ids", JSON),
    Column("reserved", JSON),  # The paths that it may be renaming.
    Column("lease_until", Double, nullable=False),
    Column("started_at", Double, nullable=False),
    Column("closed_at", Double),
    _counter("done"),
    Column("seconds", JSON),
    _one_of("state", AttemptState),
    Index("attempts_by_state", "state"),
    Index("attempts_by_time", "job_id", "closed_at"),
)

# An output has one row, whichever jobs ask for it. The row outlives its job.
artifacts = Table(
    "artifacts",
    metadata,
    Column("root_id", Integer, primary_key=True),
    Column("path", Text, primary_key=True),
    Column("job_id", Integer, nullable=False),
    Column("key", Text, nullable=False),
    Column("digest", Text, nullable=False),  # The digest of the record that it was made from.
    Column("recipe", Text, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("checksum", Text),  # None: the file is ours, but not to be trusted.
    Column("attempt", Text, nullable=False),
    Column("adopted", Boolean, nullable=False),
    Column("result", Text),  # Its record's result, for a job that finds the artifact current.
    Column("mtime", BigInteger),  # In nanoseconds, for a per-record file on a disk.
    sqlite_with_rowid=False,
)

# A per-record file that has left its output. Its other columns are as they were in `artifacts`.
stored_files = Table(
    "stored_files",
    metadata,
    Column("name", Text, primary_key=True),  # Its path in the store.
    Column("root_id", Integer, nullable=False),
    *(Column(name, Text, nullable=False) for name in ["path", "key", "digest", "recipe"]),
    Column("size", BigInteger, nullable=False),
    Column("checksum", Text, nullable=False),
    Column("result", Text),
    Column("content", Text),  # Of a row without an id, once its number has gone to another row.
    Index("stored_files_by_key", "root_id", "key"),
)

# One file, or a folder of shards. Like an artifact, it belongs to the output and to no job.
tables = Table(
    "tables",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("root_id", Integer, nullable=False),
    Column("name", Text, nullable=False),  # A pattern with {} in it, for a folder of shards.
    Column("schema", JSON(none_as_null=True)),
    Column("store", Text),  # The folder of its packs.
    UniqueConstraint("root_id", "name"),
)

# A table that is one file has one shard, without keys.
shards = Table(
    "shards",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("table_id", Integer, nullable=False),
    Column("path", Text, nullable=False),
    Column("keys", LargeBinary),  # The ids that belong in this shard, for good.
    _counter("extended"),  # How often ids were added to these.
    Column("writer", Text),  # The one attempt that may write it.
    Column("signature", Text),  # The size and times with which its file was last found right.
    # The ids in the folder that a piece of one of its rows would get, such as a#0 beside a.
    Column("taken_ids", JSON(none_as_null=True)),
    Column("own_types", Text),  # The types of the columns that its task made.
    Column("written_types", Text),  # `own_types`, widened to fit the other shards too.
    UniqueConstraint("table_id", "path"),
    _partial_index("shards_by_writer", "writer", where="writer IS NOT NULL"),
    sqlite_autoincrement=True,
)

# A pack has a `file`. A row with a `checksum` is an edition of the shard's own file, or a piece of
# a table's edition.
packs = Table(
    "packs",
    metadata,
    Column("id", _Id, primary_key=True),
    Column("shard_id", Integer, nullable=False),
    Column("attempt", Text, nullable=False),
    Column("recipe", Text, nullable=False),  # Empty for a file that is yet to be adopted.
    Column("options", JSON(none_as_null=True)),  # Those with which the task can read the parts.
    Column("file", Text),
    Column("file_digest", Text),
    Column("checksum", Text),
    *map(_counter, ["length", "live"]),  # Its results, and those of them that are not erased.
    _counter("size"),
    _counter("revision"),
    _counter("first_row"),  # Where a piece begins in its table.
    Column("layout", Text),  # What the task needs to read the edition back.
    Column("summary", Text),  # The digest of all entries of an edition, as they were written.
    _flag("is_only_copy"),  # No pack has this edition's results.
    _flag("is_migrated"),  # See migrations/inventories.py, also for `content`.
    # These come last, since SQLite reads through a large value to reach what follows it.
    Column("listing", LargeBinary),  # The ids and digests of a shard's rows.
    Column("notes", LargeBinary),
    Column("entries", LargeBinary, nullable=False),  # See storage/formats/entries.py.
    Column("content", LargeBinary),
    CheckConstraint("(file IS NULL) = (checksum IS NOT NULL)"),
    Index("packs_by_shard", "shard_id"),
    Index("packs_by_file", "file"),
    sqlite_autoincrement=True,
)

# What a job owes a shard. The shard is to be written while `changes` exceeds `written`.
writes = Table(
    "writes",
    metadata,
    Column("job_id", Integer, primary_key=True),
    Column("shard_id", Integer, primary_key=True),
    *map(_counter, ["changes", "written", "tries"]),
    Column("not_before", Double),
    Column("scan", Text),  # It waits until this scan is sealed.
    Column("schema", Text),  # Digest of the schema that the job writes.
    Column("inputs", JSON(none_as_null=True)),  # The digest of each file that a table follows.
    *map(_flag, ["may_overwrite", "must_rewrite", "may_preview"]),
    Column("checksum", Text),  # The file's checksum, as this job last left it.
    Column("trouble", Text),
    Column("message", Text),
    _partial_index("writes_owed", "job_id", where="changes > written"),
    _partial_index("writes_in_trouble", "job_id", where="trouble IS NOT NULL"),
)

# A SQL table, and the folder of shards that it follows. The row outlives the jobs.
sql_tables = Table(
    "sql_tables",
    metadata,
    Column("label", Text, primary_key=True),
    Column("address", Text, nullable=False),
    Column("folder", Text, nullable=False),
)

# What a job owes such a table. It is to be written while `changes` exceeds `written`.
sql_writes = Table(
    "sql_writes",
    metadata,
    Column("job_id", Integer, primary_key=True),
    Column("address", Text, nullable=False),
    _flag("may_adopt"),
    *map(_counter, ["changes", "written"]),
    Column("writer", Text),  # The one attempt that may write it.
    Column("notes", JSON(none_as_null=True)),
)

# Which input file's rows an output knows as <prefix><row number>.
numberings = Table(
    "numberings",
    metadata,
    Column("root_id", Integer, primary_key=True),
    Column("prefix", Text, primary_key=True),
    Column("source", Text, nullable=False),
    Column("digest", Text),
)

workers = Table(
    "workers",
    metadata,
    Column("id", Text, primary_key=True),
    Column("name", Text, nullable=False),
    Column("process", Text, nullable=False),
    Column("queues", JSON, nullable=False),
    Column("tasks", JSON(none_as_null=True)),  # The names of those that it can run.
    Column("cores", Text, nullable=False),  # Equal for workers that compete for the same ones.
    Column("concurrency", Integer, nullable=False),
    Column("children", JSON, nullable=False),
    Column("seen_at", Double, nullable=False),
    Column("lease_until", Double, nullable=False),
    _counter("computed"),
)

faults = Table(
    "faults",
    metadata,
    Column("job_id", Integer, primary_key=True),
    Column("worker_id", Text, primary_key=True),
    Column("message", Text, nullable=False),
    Column("at", Double, nullable=False),
)
