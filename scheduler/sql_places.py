"""A task whose input or output is a SQL table, as one that reads a file and writes shards.

The engine then does for it all that it does for shards. The table is made equal to those at the
end of the job.
"""

import atexit
import dataclasses
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from ..common.errors import InputError
from ..db import Ledger, jobs, sql_writes
from ..outputs.sql_access import keep_password, owner_of, reachable
from ..results.store import store_for
from ..storage.inputs.in_memory import SNAPSHOTS, is_snapshot
from ..storage.paths import PLACEHOLDER, absolute, to_path
from ..storage.sql.address import SqlTable, is_sql
from ..tasks import Task
from ..tasks.contract.introspection import as_list
from ..tasks.contract.task import output_of
from .settings import Settings

_SHARDS = "rows"


class Placed(NamedTuple):
    changes: dict[str, Any]
    """To the task's options."""
    table: SqlTable | None
    """Its output, if that is one."""
    settings: Settings


def output_named(ledger: Ledger, output: str | os.PathLike[str]) -> Path:
    """The path by which the ledger knows an output."""
    if not is_sql(output):
        return absolute(output)
    keep_password(table := SqlTable.parse(output))
    held = ledger.read(sql_writes.folder_of, table.label)
    return to_path(held) if held else _folder_for(table, None)


def _folder_for(table: SqlTable, store: Path | None) -> Path:
    if not store and table.file:
        store = store_for(table.file)
    return (store or platformdirs.user_state_path("batchmill") / "tables") / table.label / _SHARDS


class SqlPlaces:
    """For the steps of one command, earlier ones first."""

    def __init__(
        self, ledger: Ledger, tasks: Sequence[Task], settings: Settings, *, is_plan: bool
    ) -> None:
        self._ledger, self._query, self._is_plan = ledger, settings.query, is_plan
        self._folders: dict[SqlTable, Path] = {}
        self._snapshots: dict[SqlTable, Any] = {}
        outputs = (getattr(task, "output", None) for task in tasks)
        self._outputs = [each for each in outputs if isinstance(each, SqlTable)]
        inputs = [each for task in tasks for each in _inputs_of(task) if is_sql(each)]
        if self._query and all(SqlTable.parse(each).name for each in inputs):
            raise InputError("--query needs an --input that is a database's URL, without a #table.")

    def place(self, task: Task, settings: Settings) -> Placed:
        changes: dict[str, Any] = {}
        table = output if isinstance(output := getattr(task, "output", None), SqlTable) else None
        if table:
            settings = self._place_output(task, table, settings)
            changes["output"] = self._folders[table]
        if settings.reuse and is_sql(settings.reuse):
            lender = output_named(self._ledger, settings.reuse)
            settings = settings.model_copy(update={"reuse": lender})
        for name in (name for name in task.path_options() if name != "output"):
            if any(map(is_sql, given := as_list(value := getattr(task, name)))):
                writing = task.with_values(changes)
                paths = [self._input(each, writing, settings, changes) for each in given]
                changes[name] = tuple(paths) if isinstance(value, tuple | list) else paths[0]
        return Placed(changes, table, settings)

    def _place_output(self, task: Task, table: SqlTable, settings: Settings) -> Settings:
        from ..storage.sql.mirror import Mirror

        if "keep_columns" not in type(task).model_fields:
            raise InputError(
                f"{task.name} cannot write a SQL table. In a Python file, follow it with "
                "Join(input=[step], output=URL)."
            )
        if not table.name or table.is_query:
            raise InputError(f"The output {table} names no table. Put one after the #.")
        _refuse_to_write(table, _tables_read(task))
        keep_password(table)
        if table.file and not self._is_plan:  # Only here, lest a worker hide a missing mount.
            table.file.parent.mkdir(parents=True, exist_ok=True)
        if not (self._is_plan and table.file and not table.file.exists()):
            with reachable(str(table)).connected(may_create=True) as db:
                Mirror(db, table, owner_of(self._ledger, table)).require_consent(
                    may_adopt=settings.adopt
                )
        held = output_named(self._ledger, table)  # pyright: ignore[reportArgumentType]
        self._folders[table] = folder = (
            _folder_for(table, settings.store) if settings.store else held
        )
        if folder != held and any(
            j.done for j in self._ledger.read(jobs.newest_first, output=str(held))
        ):
            return settings.model_copy(update={"reuse": settings.reuse or held})
        return settings

    def _input(self, given: Any, task: Task, settings: Settings, changes: dict[str, Any]) -> Path:
        if not isinstance(given, SqlTable):
            return given
        if given in self._folders:  # It is the step before.
            return self._folders[given]
        from ..storage.sql.snapshot import take_snapshot

        table = dataclasses.replace(given, name=given.name or (self._query or "").strip())
        if table not in self._snapshots:
            folder = self._folder_for_snapshots(task, settings) / table.label
            self._snapshots[table] = take_snapshot(table, folder)
        file, key, read = self._snapshots[table]
        for output in self._outputs:
            _refuse_to_write(output, read)
        if key not in (None, "id") and getattr(task, "id_column", "") is None:
            changes["id_column"] = key
        return file

    def _folder_for_snapshots(self, task: Task, settings: Settings) -> Path:
        """Beside the store, where workers can reach them."""
        if self._is_plan:
            atexit.register(shutil.rmtree, scratch := tempfile.mkdtemp(SNAPSHOTS), True)
            return Path(scratch)
        output = output_of(task)
        store = store_for(
            output.parent if PLACEHOLDER.search(output.name) else output, settings.store
        )
        return store.with_name(store.name + SNAPSHOTS)


def _refuse_to_write(table: SqlTable, read: Sequence[SqlTable]) -> None:
    """Rows that left the input would be deleted from it."""
    if table.label in {each.label for each in read}:
        raise InputError(f"{table} is the input, so it is not written over. Name a new table.")


def _inputs_of(task: Task) -> list[Any]:
    return [
        each
        for name in task.path_options()
        if name != "output"
        for each in as_list(getattr(task, name))
    ]


def _tables_read(task: Task) -> list[SqlTable]:
    return [each for each in _inputs_of(task) if isinstance(each, SqlTable)]


def drop_older_snapshots(task: Task) -> None:
    for file in filter(is_snapshot, task.paths()):
        others = [each for each in file.parent.glob("*.parquet") if each != file]
        for other in others:
            other.unlink(missing_ok=True)
