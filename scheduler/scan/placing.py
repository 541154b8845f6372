"""Giving an output its store before workers need it, and keeping outputs off inputs."""

from collections.abc import Callable, Iterable
from pathlib import Path

from ...common.errors import InputError
from ...db import Ledger, artifacts, packs, scans, shards, stored_files
from ...db.rows import TableRow
from ...results.store import store_for
from ...storage.paths import remap
from ...storage.places import open_place
from ...tasks.contract.task import output_of
from ..diff.freshness import Root
from ..job_spec import JobSpec


def place_packs(ledger: Ledger, spec: JobSpec, root: Root, table: TableRow) -> bool:
    """True if the ledger now has another store for it."""

    def names() -> Iterable[str]:
        listed = ledger.read(packs.of_tables, [table.id])
        return [pack.file for pack in listed if pack.file and not pack.is_migrated]

    file = root.output.root / table.name
    output = file if file == output_of(spec.task) else root.output.root
    store = _place(
        spec, output, table.store, names, lambda at: ledger.write(shards.set_store, table.id, at)
    )
    open_place(store).create()
    return store != (table.store and remap(table.store))


def place_files(ledger: Ledger, spec: JobSpec, root: Root) -> None:
    """The store is made only once there are files that might go into it."""

    def names() -> Iterable[str]:
        return (file.name for some in stored_files.pages(ledger, root_id) for file in some)

    root_id = root.id or 0
    held = ledger.read(scans.store_of, root_id)
    if held or spec.settings.store or not root.was_empty:
        store = _place(
            spec,
            root.output.root,
            held,
            names,
            lambda at: ledger.write(scans.set_store, root_id, at),
        )
        open_place(store).create()


def _place(
    spec: JobSpec,
    output: Path,
    held: str | None,
    names: Callable[[], Iterable[str]],
    note: Callable[[str], object],
) -> Path:
    """An output keeps its store until --store names another, and its results then move there."""
    if held and not spec.settings.store:
        return remap(held)
    wanted = store_for(output, spec.settings.store)
    if str(wanted) != held:
        new, old = open_place(wanted), open_place(remap(held) if held else wanted)
        new.create()
        moving = [name for name in names() if held and (old.root / name).exists()]
        new.delete(moving)  # A kill may have left some.
        for name in moving:
            new.take_copy(name, old.root / name)
        note(str(wanted))
        old.delete(moving)
    return wanted


def refuse_to_replace_an_input(ledger: Ledger, spec: JobSpec, root: Root, name: str) -> None:
    """Readers leave a job's output out of its input, so a file of the input could pass for it."""
    file = root.output.root / name
    inputs = [path for path in spec.task.paths() if path != output_of(spec.task)]
    is_named = file in inputs or spec.task.paths().count(file) > 1
    holder = next((p for p in inputs if file.is_relative_to(p) or file.match(str(p))), None)
    if is_named or (
        holder and file.is_file() and not ledger.read(artifacts.at, root.id or 0, [name])
    ):
        where = "the input" if is_named else f"a file of the input {holder}"
        advice = "" if is_named else " If it is an old output, move it away or pass --adopt."
        if is_named or not spec.settings.adopt:
            raise InputError(
                f"{file} is {where}, so it is not written over. Name a new file.{advice}"
            )
