"""The two ways in which results are deleted: --prune, and `clean`."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..common.errors import InputError
from ..db import Ledger, jobs, packs, records, runs, scans, shards, stored_files
from ..db.chunks import ChunkReader
from ..db.paging import with_members
from ..db.rows import JobRow, PackRow, TableRow
from ..db.schema import LISTED, OPEN, Mode, State
from ..db.tokens import upkeep_token
from ..outputs.known import output_at
from ..outputs.tables.published import Published
from ..results import upkeep
from ..results.content import content_hashes
from ..results.files import delete_from_store, delete_unlisted
from ..results.lookup import labels_of
from ..results.upkeep import Choose
from ..storage.formats.entries import Entries
from ..storage.hashing import HashIndex, hashes_of
from .job_spec import JobSpec
from .recovery import recover
from .status.status_reader import is_at_work


class Cleaning(NamedTuple):
    results: int
    """How many results and files were deleted, or would be."""
    bytes: int
    kept_unpublished: int
    """The results of the output's latest job that wait to be published, and so stay."""


def clean(ledger: Ledger, output: Path, *, dry_run: bool) -> Cleaning:
    """Delete the results that are not published."""
    recover(ledger)
    if not (known := ledger.read(output_at, output)):
        raise InputError(
            f"The ledger {ledger.name} has no output {output}. See `batchmill status`."
        )
    job_ids = ledger.read(known.job_ids)
    users = [job for job in ledger.read(jobs.newest_first) if job.id in job_ids]
    if busy := next((job for job in users if is_at_work(ledger, job)), None):
        raise InputError(f"Job {busy.id} is writing there. Wait for it: batchmill wait {busy.id}")
    totals = [_clean_table(ledger, table, dry_run=dry_run) for table in known.tables]
    if known.has_files:
        totals.append(_clean_files(ledger, known.root_id, users[:1], dry_run=dry_run))
    return _sum_of(totals)


def _clean_files(
    ledger: Ledger, root_id: int, latest: Sequence[JobRow], *, dry_run: bool
) -> Cleaning:
    found = []
    for some in stored_files.pages(ledger, root_id):
        awaited = {
            (row.key, row.digest, job.recipe)
            for job in latest
            for row in ledger.read(records.by_key, job.id, {file.key for file in some}).values()
            if row.state in OPEN and row.mode == Mode.MOVE
        }
        going = [file for file in some if (file.key, file.digest, file.recipe) not in awaited]
        found.append(Cleaning(len(going), sum(f.size for f in going), len(some) - len(going)))
        if not dry_run:
            delete_from_store(ledger, root_id, [file.name for file in going])
    if not dry_run:
        delete_unlisted(ledger, root_id)
    return _sum_of(found)


def _clean_table(ledger: Ledger, table: TableRow, *, dry_run: bool) -> Cleaning:
    on_table = ledger.read(scans.jobs_on_table, table.id)
    users = [job for job in ledger.read(jobs.newest_first) if job.id in on_table]
    latest = [job for job in users if job.recipe == users[0].recipe]
    before = size_of_packs(ledger, table.id)
    each = [
        # A single table has one input. Shards may have one for each job.
        _clean_shard(ledger, shard.id, latest[:1] if shard.is_whole_table else latest, dry_run)
        for shard in ledger.read(shards.of_table, table.id)
    ]
    found = _sum_of(each)
    if dry_run:
        return found
    _free_space(ledger, table)
    return found._replace(bytes=max(0, before - size_of_packs(ledger, table.id)))


def _sum_of(some: Sequence[Cleaning]) -> Cleaning:
    return Cleaning(*map(sum, zip(Cleaning(0, 0, 0), *some, strict=True)))


def _clean_shard(
    ledger: Ledger, shard_id: int, latest: Sequence[JobRow], dry_run: bool
) -> Cleaning:
    published = Published(ledger, shard_id)
    in_file = HashIndex([published.entries().hashes("digest")])
    done = HashIndex(_done_labels(ledger, [job.id for job in latest], shard_id))

    def list_packs() -> list[PackRow]:
        return [pack for pack in ledger.read(packs.of_shard, shard_id) if pack.file]

    def is_unpublished(pack: PackRow, entries: Entries) -> np.ndarray:
        is_in_file = in_file.has(entries.hashes("digest")) & (pack.recipe == published.recipe)
        return entries.is_live & ~is_in_file

    def goes(pack: PackRow, entries: Entries) -> np.ndarray:
        is_latest = any(pack.recipe == job.recipe for job in latest)
        return is_unpublished(pack, entries) & ~(done.has(entries.hashes("digest")) & is_latest)

    found = []
    for pack, entries in _with_entries(ledger, list_packs()):
        going, sizes = goes(pack, entries), entries.fields["size"] + 1.0
        share, count = sizes[going | ~entries.is_live].sum() / sizes.sum(), int(going.sum())
        waiting = int(is_unpublished(pack, entries).sum()) - count
        found.append(Cleaning(count, int(pack.size * share), waiting))
    if not dry_run:
        upkeep.erase(ledger, list_packs, goes)
    return _sum_of(found)


def size_of_packs(ledger: Ledger, table_id: int) -> int:
    return sum(pack.size for pack in ledger.read(packs.of_tables, [table_id]))


def _done_labels(ledger: Ledger, job_ids: Iterable[int], shard_id: int) -> Iterator[np.ndarray]:
    for job_id in job_ids:
        done = (r for r in ledger.read(runs.of_shard, job_id, shard_id) if r.state == State.DONE)
        for _, members in with_members(ledger, done):
            yield labels_of([m.key for m in members], [m.digest for m in members])


def _with_entries(ledger: Ledger, some: Iterable[PackRow]) -> Iterator[tuple[PackRow, Entries]]:
    for pack in some:
        if entries := ledger.read(packs.entries_of, pack):
            yield pack, entries


def _free_space(ledger: Ledger, table: TableRow) -> None:
    with upkeep_token(ledger, table.root_id) as token:
        upkeep.tidy(ledger, ledger.read(packs.of_tables, [table.id]), token)
    upkeep.claim(ledger, table)


def departed_results(
    ledger: Ledger, spec: JobSpec, job_id: int, table: TableRow, keys: HashIndex, labels: HashIndex
) -> Choose:
    """Choose the results, of any recipe, of content that has left the input.

    `keys` and `labels` are those of the rows that stay. A row's number stays when its content
    leaves, so in other recipes such content is known by what this one has had.
    """
    current, unheld = list(_unfinished(ledger, spec, job_id, table)), []
    own = [pack for pack in ledger.read(packs.of_tables, [table.id]) if pack.recipe == spec.recipe]
    for _, entries in _with_entries(ledger, own):
        is_held = labels.has(entries.hashes("digest"))
        current.append(entries.only(is_held))
        unheld.append(entries.fields["content"][entries.is_live & ~is_held])
    held, earlier = HashIndex(each.hashes("content") for each in current), HashIndex(unheld)
    in_input = HashIndex(each.fields["content"] for each in current)

    def is_departed(pack: PackRow, entries: Entries) -> np.ndarray:
        has_key, contents = keys.has(entries.fields["key"]), entries.fields["content"]
        is_held = labels.has(entries.hashes("digest")) | held.has(entries.hashes("content"))
        if pack.recipe != spec.recipe:  # Its rows may have had other numbers.
            is_held |= in_input.has(contents) | (has_key & ~earlier.has(contents))
        return entries.is_live & ~is_held

    return is_departed


def _unfinished(ledger: Ledger, spec: JobSpec, job_id: int, table: TableRow) -> Iterator[Entries]:
    """The keys and contents of the job's open records, which may be about to copy a result."""
    reader = ChunkReader(ledger)
    for source in ledger.read(scans.sources_of, job_id):
        for run in runs.of_source(ledger, source.id, OPEN) if source.table_id == table.id else ():
            chunk = reader.of(run)
            keys, *read = (chunk.column(run, n) for n in ("key", "data", "digest", "files"))
            entries, is_table = Entries.blank(len(keys)), "{}" not in table.name
            entries.fields["key"] = hashes_of(keys)
            entries.fields["content"] = content_hashes(spec.task, *read, is_table=is_table)
            yield entries


def prune_results(ledger: Ledger, table: TableRow, is_departed: Choose) -> int:
    count = upkeep.erase(ledger, lambda: ledger.read(packs.of_tables, [table.id]), is_departed)
    _free_space(ledger, table)
    return count


def prune_files(ledger: Ledger, root_id: int, job_ids: Collection[int]) -> None:
    """Delete the stored files, of any recipe, whose records none of these jobs has any more."""
    for some in stored_files.pages(ledger, root_id):
        keys = {file.key for file in some}
        listed = (ledger.read(records.by_key, job_id, keys).values() for job_id in job_ids)
        held = {(row.key, row.digest) for rows in listed for row in rows if row.state in LISTED}
        departed = [file.name for file in some if (file.key, file.digest) not in held]
        delete_from_store(ledger, root_id, departed)
    delete_unlisted(ledger, root_id)
