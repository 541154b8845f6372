"""The steps of a chain: which task reads which, and what each is known to make."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from ...db import Ledger, jobs, links
from ...db.rows import JobRow
from ...db.versions import VersionKey
from ...storage.digests import digest_value
from ...storage.inputs.columns import Column, fold
from ...storage.inputs.datasets import standing_in
from ...storage.inputs.media import kind_by_name
from ...storage.inputs.table import Media, Table
from ...tasks import Source, Task
from ...tasks.contract.task import output_of
from ...tasks.dedupe.dedupe import Dedupe
from ...tasks.models.pins import local_folder
from ..scan.reading import is_whole_table, sources_by_name
from ..scan.row_files import RowFiles
from ..task_spec import TaskSpec
from .step_table import StepTable

KindOf = Callable[[JobRow], type[Task]]
_MEDIA: tuple[Media, ...] = ("image", "audio")


class Step:
    """A step streams if it can read rows. Any other reads the finished output of the one before,
    and so is the first step for those after it."""

    def __init__(
        self,
        number: int,
        task: Task,
        job: JobRow | None,
        before: Sequence["Step"],
        row_files: RowFiles,
    ) -> None:
        """`number` is the id of its job, once the chain is recorded."""
        self.number, self.task, self.job, self.needs = number, task, job, tuple(before)
        self.compares = isinstance(task, Dedupe)
        """If so, it waits for all rows, and the steps `against` give it signatures and no rows."""
        self.before = self.needs[:1] if self.compares else self.needs
        self.against = self.needs[len(self.before) :]
        self.row_files = row_files
        self.streams = bool(before) and task.reads_rows
        self.first: Step = before[0].first if self.streams else self
        self.earlier: list[Step] = with_earlier(self.before) if self.streams else []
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
        numbers = [name for s in self.earlier for name in getattr(s.task, "whole_numbers", ())]
        return StepTable(self.inputs[0] if self.streams else Path(), given, made, media, numbers)

    @functools.cached_property
    def column_for_pieces(self) -> str:
        """Where its pieces get their ids. A column "id" that does not name the rows is spared."""
        own, first = (getattr(step.task, "id_column", None) for step in (self, self.first))
        return own or (first if first and "id" in self.table.given else "id")

    @property
    def output(self) -> str:
        return str(output_of(self.task))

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
        source = self.row_files.added_to(source)
        on_clash = None if is_whole_table(source) else source.on_clash
        return dataclasses.replace(source, file=None, table=None, numbered=False, on_clash=on_clash)

    @property
    def columns(self) -> Sequence[Column]:
        if self.streams:
            return self.source.columns
        return next((source.columns for source in self.sources.values()), ())

    @functools.cached_property
    def submission(self) -> str:
        """It changes whenever this step, or one whose rows come to it, is submitted anew."""
        return digest_value(
            [step.job and step.job.submitted_at for step in (*self.earlier, *self.against, self)]
        )

    @functools.cached_property
    def makers(self) -> "Makers":
        return Makers([self])

    @functools.cached_property
    def branch_makers(self) -> "Makers":
        """With the steps before it, for a join that takes them all as one."""
        return Makers([*self.earlier, self])


class Makers:
    """What is known of some steps' new columns before any result is read."""

    def __init__(self, steps: Sequence[Step]) -> None:
        made = [step.task.made_columns() for step in steps]
        self.columns = None if None in made else {fold(n) for names in made for n in names or ()}
        """None if only the results tell."""
        self.as_text = {name for step in steps for name in getattr(step.task, "as_text", ())}
        self._id_columns = {fold(s.column_for_pieces) for s in steps if not s.task.keeps_rows}

    def may_make(self, name: str) -> bool:
        names = {fold(name), fold(name.partition(".")[0])}
        return self.columns is None or bool(names & (self.columns | self._id_columns))

    def may_clash_with(self, other: "Makers") -> bool:
        if self.columns is None or other.columns is None:
            return set() not in (self.columns, other.columns)
        return bool(self.columns & other.columns)


def clash_of(one: Step, other: Step, column: str) -> str:
    return f'{one} and {other} both make a column "{column}". Have one call it otherwise'


def with_earlier(steps: Sequence[Step]) -> list[Step]:
    """These steps and all whose rows come to them, in order."""
    return list(dict.fromkeys(each for step in steps for each in (*step.earlier, step)))


def recorded_steps(ledger: Ledger, job_id: int, kind_of: KindOf) -> list[Step]:
    """A job and all that it needs, with the job last."""
    steps: dict[int, Step] = {}
    for id_, before in ledger.read(links.chain_of, job_id).items():
        job = ledger.read(jobs.get, id_)
        assert job
        task = _task_of(job, kind_of(job))
        row_files = RowFiles(ledger, task, [VersionKey(job.target, job.recipe)])
        steps[id_] = Step(id_, task, job, [steps[each] for each in before], row_files)
    return list(steps.values())


def _task_of(job: JobRow, kind: type[Task]) -> Task:
    """A worker of one step has no need to fetch the models of the others."""
    task = TaskSpec.of(job)._replace(pins={}).make_task(kind, computes=False)
    folders = {name: local_folder(pin) for name, pin in job.pins.items()}
    return task.with_models({name: folder for name, folder in folders.items() if folder})
