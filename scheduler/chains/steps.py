"""The steps of a chain: which task reads which, and how each makes records of rows."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Generic, TypeVar

from ...db import Ledger, jobs, links
from ...db.rows import JobRow
from ...storage.inputs.columns import Column
from ...storage.inputs.datasets import standing_in
from ...storage.inputs.media import kind_by_name
from ...storage.inputs.table import Media, Table
from ...storage.inputs.tables import cell_text
from ...tasks import Record, Source, Task
from ...tasks.contract.task import output_of
from ...tasks.models.pins import local_folder
from ..scan.entries import Entry, entry_of
from ..scan.reading import is_whole_table, sources_by_name
from ..task_spec import TaskSpec
from .rows import RowState, StepRow, StepTable

Key = TypeVar("Key")
Value = TypeVar("Value")
KindOf = Callable[[JobRow], type[Task]]
_MEDIA: tuple[Media, ...] = ("image", "audio")


class Step:
    """A step streams if it can read rows. Any other reads the finished output of the one before,
    and so is the first step for those after it."""

    def __init__(
        self, number: int, task: Task, job: JobRow | None, before: Sequence["Step"]
    ) -> None:
        """`number` is the id of its job, once the chain is recorded."""
        self.number, self.task, self.job, self.before = number, task, job, tuple(before)
        self.streams = bool(before) and task.reads_rows
        self.first: Step = before[0].first if self.streams else self
        self.earlier: list[Step] = with_earlier(before) if self.streams else []
        """The steps whose rows come to it, in order."""

    def __str__(self) -> str:
        return f"job {self.job.id} ({self.task.name})" if self.job else self.task.name

    @functools.cached_property
    def sources(self) -> dict[str, Source]:
        """The sources of a first step, by name."""
        return sources_by_name(self.task.sources())

    @functools.cached_property
    def table(self) -> StepTable:
        source = next(iter(self.first.sources.values()), None)
        table = source and source.table
        given = table.header(source.columns) if source and table else ["id", "path"]
        media: dict[str, Media] = {
            name: kind for kind in _MEDIA if table for name in table.media_columns(kind)
        }
        made = [name for step in self.earlier for name in step.task.made_columns() or ()]
        for step in self.earlier:
            if kind := kind_by_name(output_of(step.task).name):
                media |= dict.fromkeys(step.task.made_columns() or (), kind)
        return StepTable(self.inputs[0] if self.streams else Path(), given, made, media)

    @property
    def inputs(self) -> list[Path]:
        given = vars(self.task)["input"]
        return list(given) if isinstance(given, tuple | list) else [given]

    def reading(self, table: Table) -> AbstractContextManager[None]:
        """A context in which its task opens this table as its input."""
        return standing_in(dict.fromkeys(map(str, self.inputs), table))

    @functools.cached_property
    def source(self) -> Source:
        """Lists the records of the rows that its table shows."""
        with self.reading(self.table):
            (source,) = self.task.sources()
        on_clash = None if is_whole_table(source) else source.on_clash
        return dataclasses.replace(
            source, file=None, table=None, read_many=None, numbered=False, on_clash=on_clash
        )

    @property
    def columns(self) -> Sequence[Column]:
        if self.streams:
            return self.source.columns
        return next((source.columns for source in self.sources.values()), ())

    def records(self, rows: Sequence[StepRow], path: Path) -> Iterator[Record]:
        """A record for each row. Relative paths in the cells count from the folder of `path`."""
        source = self.source
        self.table.shown, self.table.path = rows, path
        listed = [record for record in source.read() if isinstance(record, Record)]
        is_unnamed = not any(column.is_id for column in source.columns)
        for row, record in zip(rows, listed, strict=True):
            if is_unnamed:
                record.key = cell_text(row.id) or record.key
            if row.state == RowState.BLOCKED:
                record.problem, record.files = row.why, ()
            yield record

    def entries(
        self, rows: Sequence[StepRow], chunk: "Chunk", *states: RowState
    ) -> list[tuple[Entry, StepRow]]:
        """Entries for the rows in these `states`. A row's place in the chunk gives its position."""
        source = dataclasses.replace(self.source, name=chunk.source)
        places = [place for place, row in enumerate(rows) if row.state in states]
        records = self.records([rows[place] for place in places], chunk.path)
        return [
            (entry_of(record, chunk.start + place, source), rows[place])
            for place, record in zip(places, records, strict=True)
        ]


@dataclasses.dataclass(frozen=True)
class Chunk:
    """A segment of a source of the first step. Each later step has a source for it."""

    source: str
    segment: int
    start: int
    path: Path
    digest: str
    """The digest of the input's cells that later steps read."""
    offset: int
    """Where those cells lie in the spool."""

    @property
    def name(self) -> str:
        return f"{self.source} (from record {self.start + 1})" if self.segment else self.source


class ChunkCache(Generic[Key, Value]):
    """A dictionary for each of the chunks that were used last."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._by_chunk: dict[str, dict[Key, Value]] = {}

    def of(self, chunk: Chunk) -> dict[Key, Value]:
        found = self._by_chunk.pop(chunk.name, {})
        self._by_chunk[chunk.name] = found
        if len(self._by_chunk) > self._size:
            del self._by_chunk[next(iter(self._by_chunk))]
        return found


def with_earlier(steps: Sequence[Step]) -> list[Step]:
    """These steps and all whose rows come to them, in order."""
    return list(dict.fromkeys(each for step in steps for each in (*step.earlier, step)))


def recorded_steps(ledger: Ledger, job_id: int, kind_of: KindOf) -> list[Step]:
    """A job and all that it needs, with the job last."""
    steps: dict[int, Step] = {}
    for id_, before in ledger.read(links.chain_of, job_id).items():
        job = ledger.read(jobs.get, id_)
        assert job
        steps[id_] = Step(id_, _task_of(job, kind_of(job)), job, [steps[each] for each in before])
    return list(steps.values())


def _task_of(job: JobRow, kind: type[Task]) -> Task:
    """A worker of one step has no need to fetch the models of the others."""
    task = TaskSpec.of(job)._replace(pins={}).make_task(kind)
    folders = {name: local_folder(pin) for name, pin in job.pins.items()}
    return task.with_models({name: folder for name, folder in folders.items() if folder})
