"""Rows without ids: keeping the numbers of two files apart."""

import dataclasses
import itertools
from collections.abc import Collection, Sequence
from pathlib import Path

from sqlalchemy import Connection

from ...db import artifacts, scans
from ...results.lookup import labels_of
from ...storage.digests import checksum, digest_value
from ...storage.paths import remap
from ..scan.entries import Entry
from .table_view import TableView

_ROWS_COMPARED = 256


def prefixes_for(name: str) -> list[str]:
    """The candidate prefixes for a file's rows: the empty one, then ever more of its path."""
    parts = name.partition("://")[2].split("/") if "://" in name else name.strip("/").split("/")
    return ["", *("/".join(parts[-count:]) + "/" for count in range(1, len(parts) + 1))]


def prefixes_in(table: TableView, name: str, entries: Sequence[Entry]) -> list[str]:
    """The prefixes under which the shards already hold some of these rows, best match first."""
    counts = {}
    for prefix in prefixes_for(name):
        named = [dataclasses.replace(entry) for entry in entries[:_ROWS_COMPARED]]
        for entry in named:
            entry.add_prefix(prefix)
        labels = labels_of([entry.key for entry in named], [entry.digest for entry in named])
        counts[prefix] = int((table.results.find(labels) >= 0).sum())
    return sorted(filter(counts.get, counts), key=lambda prefix: -counts[prefix])


def choose_prefix(
    db: Connection,
    root_id: int | None,
    name: str,
    digest: str | None,
    names: Collection[str],
    adopted: Collection[str],
    planned: Collection[str] = (),
) -> str:
    """The shortest free prefix for the rows of the source `name`, one of the job's `names`.

    A source takes over the prefix of a file with the same content that is not in the job, since it
    is probably that file, moved. `adopted` are prefixes under which the output has its rows.
    """
    holders = scans.numberings_in(db, root_id) if root_id else {}
    prefixes = prefixes_for(name)
    if len(names) > 1:  # Among several files, none goes without a prefix.
        prefixes.remove("")
    taken = [(prefix, holders[prefix]) for prefix in prefixes if prefix in holders]
    own = (prefix for prefix, holder in taken if holder.source == name)
    moved = (
        p
        for p, holder in taken
        if digest and holder.digest == digest and holder.source not in names
    )
    free = (p for p in [*adopted, *prefixes] if p not in holders and p not in planned)
    return next(itertools.chain(own, moved, free), f"{digest_value(name)[:8]}/")


def take_prefix(
    db: Connection,
    root_id: int,
    name: str,
    digest: str | None,
    names: Collection[str],
    adopted: Collection[str],
) -> str:
    artifacts.lock_root(db, root_id)
    prefix = choose_prefix(db, root_id, name, digest, names, adopted)
    holder = scans.numberings_in(db, root_id).get(prefix)
    # A copy takes the prefix over only if the file that holds it has changed or is gone.
    if not holder or holder.source == name or not _has_digest(remap(holder.source), digest):
        scans.set_numbering(db, root_id, prefix, source=name, digest=digest or "")
    return prefix


def _has_digest(file: Path, digest: str | None) -> bool:
    return file.is_file() and checksum(file).digest == digest
