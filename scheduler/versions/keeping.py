"""Moving what a job of a scratch ledger has computed into an output's store."""

from types import SimpleNamespace
from typing import Any

from sqlalchemy import Connection

from ...db import Ledger, artifacts, attempts, packs, scans, shards, stored_files, versions
from ...db.records import output_paths
from ...db.rows import SourceRow
from ...db.schema import State
from ...db.tokens import upkeep_token
from ...results.reading import file_of
from ...results.store import store_for
from ...storage.formats.pack import SUFFIX
from ...storage.paths import remap
from ...storage.places import open_place
from ...storage.places.place import Place
from ...tasks import Source
from ..job_spec import JobSpec
from ..scan.reading import is_whole_table
from .listing import VersionRecords


def keep_results(
    ledger: Ledger, spec: JobSpec, source: Source, scratch: Ledger, job_id: int
) -> None:
    """`source` is one of the real job's. What the task was seen to read is noted first."""
    if version := spec.chosen.version:
        ledger.write(
            versions.observe, version.key, scratch.read(versions.all_observed, version.key)
        )
    root_id = ledger.write(scans.open_root, str(source.output or spec.task.output_folder()))
    for theirs in scratch.read(scans.sources_of, job_id):
        if theirs.table_id:
            _keep_packs(ledger, spec, source, root_id, scratch, theirs.table_id)
        _keep_files(ledger, spec, source, root_id, scratch, theirs)


def _keep_packs(
    ledger: Ledger, spec: JobSpec, source: Source, root_id: int, scratch: Ledger, table_id: int
) -> None:
    name, folder = source.gathered_into or "", source.output or spec.task.output_folder()
    is_whole = is_whole_table(source)
    wanted = store_for(folder / name if is_whole else folder, spec.settings.store)

    def open_shard(db: Connection) -> tuple[int, str]:
        table, path = (
            shards.lock_table(db, root_id, name),
            name if is_whole else name.format(packs.TRIED),
        )
        if not table.store:
            shards.set_store(db, table.id, str(wanted))
        known = next((each.id for each in shards.of_table(db, table.id) if each.path == path), None)
        keys = None if is_whole else shards.pack_keys([])
        return known or shards.add(db, table.id, path, keys), table.store or str(wanted)

    def list_packs(db: Connection) -> None:
        attempts.require_live(db, token)
        packs.add(db, token, new)

    if not (made := [pack for pack in scratch.read(packs.of_tables, [table_id]) if pack.file]):
        return
    shard_id, location = ledger.write(open_shard)
    store, new = _created(location), []
    with upkeep_token(ledger, root_id) as token:
        for pack in made:
            entries, (their_store, their_name) = scratch.read(packs.entries_of, pack), file_of(pack)
            assert entries
            store.take_copy(file := f"{token}-{pack.id}{SUFFIX}", remap(their_store) / their_name)
            same = {n: getattr(pack, n) for n in ("recipe", "options", "size", "file_digest")}
            new.append({"shard_id": shard_id, "file": file, **same, **entries.columns()})
        ledger.write(list_packs)


def _keep_files(
    ledger: Ledger, spec: JobSpec, source: Source, root_id: int, scratch: Ledger, theirs: SourceRow
) -> None:
    done = VersionRecords.of_job(scratch, theirs.job_id, [State.DONE]).all()
    paths = [path for row in done for path in output_paths(row.outputs)]
    root, made = remap(theirs.location), scratch.read(artifacts.at, theirs.root_id, paths).values()
    files: list[Any] = [
        SimpleNamespace(**file._asdict() | {"root_id": root_id})
        for file in made
        if file.checksum and (root / file.path).is_file()
    ]
    if not files:
        return
    if not (location := ledger.read(scans.store_of, root_id)):
        location = str(store_for(source.output or spec.task.output_folder(), spec.settings.store))
        ledger.write(scans.set_store, root_id, location)
    store = _created(location)
    store.delete(list(map(stored_files.name_for, files)))  # A kill may have left them unlisted.
    for file in files:
        store.take_copy(stored_files.name_for(file), root / file.path)
    ledger.write(stored_files.add, files)


def _created(location: str) -> Place:
    (store := open_place(remap(location))).create()
    return store
