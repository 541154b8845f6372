"""The base class of every task."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, get_origin

from pydantic import ConfigDict, ValidationInfo, field_validator, model_validator

from ...common.errors import InputError, JobError, flag
from ...common.max_failed import as_limit
from ...storage.inputs import Skipped
from ...storage.inputs.in_memory import is_in_memory, save_copy
from ...storage.paths import absolute, to_path
from ...storage.sql.address import SqlTable, is_sql
from ..models.pins import is_folder_name
from .introspection import Introspection, as_list, map_paths
from .outcomes import Outcome
from .records import Member, Members, Record, Source

Cells = dict[str, Any]

_WITH_PASSWORD = re.compile(r"\w+://[^/:@]*:[^/]*@")


class Task(Introspection):
    """Lists records, loads a model, and turns batches into artifacts.

    The fields are the options: they give the flags, the help and the stored job. A task defines
    `records` or `sources`, and `process`; everything else has a default.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        validate_default=True,
        use_attribute_docstrings=True,
        protected_namespaces=(),
    )

    name: ClassVar[str]
    """The name in commands. By default, MyTask is my-task."""
    version: ClassVar[int] = 1
    """Raise it when the same input would now give another result."""
    depends_on: ClassVar[Sequence[str | Path]] = ()
    """What batchmill cannot see it use: files that native code opens, or a text such as "v2"."""
    queue: ClassVar[str] = "gpu"
    """`gpu` gets a child per GPU, or one with all cores. `cpu` gets a child per core."""
    batch_size: ClassVar[int] = 256
    """The most records in a batch. Slow work gets fewer, so that a kill costs seconds."""
    default_timeout: ClassVar[float | None] = None
    """The seconds after which a batch counts as hung, unless --timeout gives others."""
    gathers_side_by_side: ClassVar[bool] = False
    """Whether `gather` may run for several shards at once, on threads."""

    reads_rows: ClassVar[bool] = False
    """Whether it takes an earlier step's rows as they come, instead of its finished output."""
    keeps_rows: ClassVar[bool] = False
    """Set this if `made_cells` never returns a list.

    Later steps then need to read only the results that they use.
    """

    is_pure: ClassVar[bool] = False
    """Set this if equal records give equal results. They are then computed once."""
    finds_repeats: ClassVar[bool] = False
    """Set this if a pure task computes the equal records of a batch once, and that is enough."""
    parts_ignore_keys: ClassVar[bool] = False
    """Set this if no part depends on its record's key. A renamed record then keeps its result."""

    left_out_part: ClassVar[bytes | None] = None
    """What `gather` gets for a failed record that a table is to leave out."""

    if TYPE_CHECKING:  # It is a job's setting, which a step of a chain may have for itself.
        max_failed: int | str | None = None

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if taken := {"name", "version", "queue", "batch_size"} & set(cls.model_fields):
            raise InputError(
                f"{cls.__name__}.{min(taken)} has a meaning of its own, so it cannot be an option. "
                "Rename the field, or set it without a type annotation."
            )
        if "name" not in cls.__dict__:
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", cls.__name__).lower()

    @classmethod
    def queue_for(cls, options: Mapping[str, Any]) -> str:
        """Define this where the options decide the `queue`."""
        return cls.queue

    def records(self) -> Iterable[Record | Skipped]:
        """List the records, in the same order each time. Runs without the model."""
        raise InputError(f"The task {self.name} lists no records. Define records() or sources().")

    def sources(self) -> Iterable[Source]:
        """Define this in place of `records` for input files, several outputs or a gathered file."""
        return [Source("records", self.records)]

    def output_folder(self) -> Path:
        """Where artifacts go: the option `output`, or else a folder beside the first input."""
        if output := getattr(self, "output", None):
            return to_path(output)
        for path in self.paths():
            return path.with_name(f"{path.stem}-{self.name}")
        raise InputError(f"The task {self.name} has no output. Give it a field `output: Path`.")

    def load(self) -> Any:
        """Load the model, once per worker child. Import heavy libraries here."""
        return None

    def load_key(self) -> Any:
        """What `load` depends on, as JSON. Jobs with equal keys share one resident model."""
        return self.options()

    def decode_record(self, record: Record, /) -> Any:
        """Read, decode or tokenize a record. The value is `record.decoded` in `process`.

        This may run in a helper process, which has neither the model nor a GPU.
        """
        return None

    def decode_records(self, records: list[Record], /) -> Iterable[Any]:
        """Define this in place of `decode_record` where many records at once are faster.

        Return one value for each record, in order.
        """
        return [self.decode_record(record) for record in records]

    def prepare(self, model: Any, batch: list[Record], /) -> Any:
        """Ready a batch for `process`, on a thread, while the last one computes.

        It may stack the decoded values, or queue work on the model's own threads.
        """
        return batch

    def process(self, model: Any, batch: Any, /) -> Iterable[Outcome]:
        """Yield the outcomes of a batch. If this raises, the batch is split and tried again."""
        raise NotImplementedError(f"The task {self.name} must define process().")

    def encode_result(self, record: Record, value: Any, /) -> Iterable[Outcome]:
        """Yield the outcomes for a `Result` of `process`. This too may run in a helper."""
        raise JobError(f"{self.name}.process gave a Result. Define encode_result to save it.")

    def gather(self, path: str, members: Members, /) -> Iterator[bytes]:
        """The content of a gathered file, from its members in order."""
        return (member.part or b"" for member in members)

    def ungather(self, shard: Path, /) -> Iterable[Member]:
        """The members of a published shard or table, for `verify` and `--adopt`.

        A table's members are matched by their order, and need no keys.
        """
        return ()

    def read_back(self, shard: Path, layout: str | None, /) -> Iterable[Member]:
        """Define this too where `ungather` needs the `members.layout` that `gather` has set."""
        return self.ungather(shard)

    def without_kept_cells(self, data: Sequence[str], /) -> Sequence[str]:
        """The data of some records, as JSON, without the cells that only pass into a shard."""
        return data

    def paths_seen(self, data: str, files: str, /) -> Sequence[str]:
        """The paths of a record's files, if they may shape its result as their bytes do."""
        return ()

    def reused_part(self, record: Record, part: bytes, kept: Sequence[str] | None, /) -> bytes:
        """An equal record's part, for this one. That has `kept` columns, or None if of a table."""
        return part

    def holds_array(self, part: bytes, /) -> bool:
        """If parts do, a large shard is the only copy of them, and `ungather` reads it back."""
        return False

    def made_columns(self) -> Sequence[str] | None:
        """The columns that a later step gets from this one. None if only its results tell."""
        return [self.name]

    def made_cells(self, part: bytes | None, files: Sequence[Path], /) -> Cells | list[Cells]:
        """A finished record's new cells, for later steps. A list makes that many rows of it."""
        return {self.name: files[0] if files else (part or b"").decode(errors="replace")}

    def shaping_files(self) -> Sequence[Path]:
        """Files whose content affects every result. A change to one needs --overwrite."""
        return ()

    def shard_label(self, shard: Path, /) -> str | None:
        """The `members.label()` that `gather` stored in a shard.

        With it, `--adopt` need not recompute a sample.
        """
        return None

    def adoptable_records(self, table: Path, /) -> Iterable[Record | None] | None:
        """For each member of a table to adopt, its record, or None if the table does not tell.

        Define this if tables hold the cells of their input. Without it, their order must do.
        """
        return None

    def fits(self, model: Any, record: Record, file: Path, /) -> bool:
        """Whether a file could be this record's.

        `--adopt` asks this of each unknown file, and recomputes a sample of those that fit.
        """
        return file.is_dir() or file.stat().st_size > 0

    def agrees(self, theirs: bytes, ours: bytes, /) -> bool:
        """Whether a file or part to adopt matches a recomputed one."""
        return theirs == ours

    def expected_bytes(self, record: Record, /) -> int | None:
        """Roughly what a record's artifacts will take, for `plan`. Runs without the model."""
        return None

    @model_validator(mode="wrap")
    @classmethod
    def _take_steps_and_data(cls, options: Any, validate: Any) -> Any:
        """Turn tasks and data in memory, given as path options, into paths.

        A task stands for its output, and data for a saved copy, so that the options can be stored.
        """
        if not isinstance(options, dict):
            return validate(options)
        options = dict(options)
        max_failed = None if "max_failed" in cls.model_fields else options.pop("max_failed", None)
        given = {name: options[name] for name in cls.path_options() if name in options}
        steps = tuple(e for value in given.values() for e in as_list(value) if isinstance(e, Task))
        for name, value in given.items():
            if name != "input" and "input" in cls.model_fields and _has_step(value):
                raise InputError(f"{cls.name} has a step as its {name}. Only its input can be one.")
            takes_several = get_origin(cls.model_fields[name].annotation) in (tuple, list)
            is_one = isinstance(value, str | os.PathLike | SqlTable | Task) or is_in_memory(value)
            given[name] = map_paths(_location_of, [value] if takes_several and is_one else value)
        task = validate(options | given)
        # A Pydantic private attribute would add a method to each subclass, and so change the digest
        # that earlier releases gave tasks in notebooks.
        vars(task).update(_steps_before=steps, _max_failed=as_limit(max_failed))
        return task

    @field_validator("*", mode="wrap")
    @classmethod
    def _locate(cls, value: Any, validate: Any, info: ValidationInfo) -> Any:
        """Make paths absolute, so that a command means the same from any folder."""
        if info.field_name in cls.path_options():
            # Path would collapse the // of a URL, so Pydantic only checks the value's shape.
            shaped = validate(map_paths(str, value))
            paths = (each for each in as_list(value) if not is_sql(each))
            if any(_WITH_PASSWORD.match(str(each)) for each in paths):
                raise InputError(
                    f"{flag(info.field_name or '')} has a password in its URL, and paths are "
                    "stored. Leave it out, and give the credentials in the environment."
                )
            located = map_paths(absolute, value)
            return tuple(located) if isinstance(shaped, tuple) else located
        value = validate(os.fspath(value) if isinstance(value, Path) else value)
        if info.field_name in cls.model_options(info.data) and value and is_folder_name(value):
            return str(absolute(value))
        return value


def steps_before(task: Task) -> tuple[Task, ...]:
    """The tasks that were given as its `input`."""
    return vars(task).get("_steps_before", ())


def max_failed_of(task: Task) -> str | None:
    return vars(task).get("_max_failed")


def output_of(task: Task) -> Path:
    output = getattr(task, "output", None)
    return absolute(output) if output else task.output_folder()


def _has_step(value: Any) -> bool:
    return any(isinstance(each, Task) for each in as_list(value))


def _location_of(input_: Any) -> Any:
    if isinstance(input_, Task):
        is_pattern = "{" in output_of(input_).name and not is_sql(output_of(input_))
        return input_.output_folder() if is_pattern else output_of(input_)
    return save_copy(input_) if is_in_memory(input_) else input_
