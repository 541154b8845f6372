"""Rows without ids: keeping the numbers of two files apart, and following a row that has moved."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import orjson
from sqlalchemy import Connection

from ..common.errors import WorkerFault
from ..db import Ledger, artifacts, runs, scans
from ..db.runs import BlockReader
from ..db.schema import State
from ..storage.digests import checksum, digest_bytes, digest_value
from ..storage.paths import STAGING_FOLDER, remap
from ..storage.scratch import Scratch
from .entries import Entry, without_contents
from .freshness import Finding, Reason, Root
from .paging import pages
from .table_view import TableView

_COPY_SUFFIX = ".moved"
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
        for shard_id in set(table.homes_of([entry.key for entry in named]).values()):
            table.contents_of(shard_id)
        counts[prefix] = len(table.parts([entry.digest for entry in named]))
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


class EarlierResults:
    """Where the results of a source's rows lie, by the rows' content, from before its scan."""

    def __init__(self, ledger: Ledger, job_id: int, source_id: int) -> None:
        self._ledger, self._job_id, self._source_id = ledger, job_id, source_id
        self._by_content: Scratch | None = None

    def find(self, findings: Sequence[Finding]) -> None:
        """Mark the numbered rows whose content had a result under another number."""
        reasons = (Reason.NEW, Reason.INPUT_CHANGED)
        moved = [f for f in findings if f.reason in reasons and f.entry.is_numbered]
        if not (moved := [finding for finding in moved if not finding.entry.problem]):
            return
        if self._by_content is None:
            self._by_content = Scratch(2)
            for state in (State.DONE, State.GONE):
                self._by_content.add(self._finished(state))
        contents = [_content(finding.entry.data, finding.entry.digest) for finding in moved]
        found = self._by_content.get(contents)
        for finding, content in zip(moved, contents, strict=True):
            if content in found:
                finding.reason = Reason.RENUMBERED
                finding.origin = orjson.dumps(found[content]).decode()

    def _finished(self, state: State) -> Iterator[tuple[str, int | str, str]]:
        """For each record: its content's digest, its shard or file, and its own digest."""
        ledger, reader = self._ledger, BlockReader(self._ledger)
        for run in runs.of_source(ledger, self._source_id, [state]):
            data = reader.data(run.block_id)
            for member in reader.members(run):
                yield _content(data[member.position], member.digest), run.shard_id, member.digest
        columns = ("source_id", "data", "outputs", "digest")
        for rows in pages(ledger, self._job_id, [state], *columns):
            for row in rows:
                if row.source_id == self._source_id and row.outputs and "\n" not in row.outputs:
                    yield _content(row.data, row.digest), row.outputs, row.digest


def _content(data: str, digest: str) -> str:
    """A record's digest without its key: that of its data, and that of its files."""
    return digest_bytes(data.encode()) + digest.removeprefix(without_contents(digest))


def keep_origins(
    ledger: Ledger, job_id: int, recipe: str, root: Root, findings: Sequence[Finding]
) -> None:
    """Link the files of renumbered rows aside, since other rows are about to take their names."""
    moved = [(finding, *orjson.loads(finding.origin)) for finding in findings if finding.origin]
    if not moved:
        return
    known = ledger.read(artifacts.at, root.id or 0, {path for _, path, _ in moved})
    for finding, path, digest in moved:
        artifact, finding.origin = known.get(path), None
        if not artifact or (artifact.digest, artifact.recipe) != (digest, recipe):
            continue
        copy = f"{STAGING_FOLDER}/{ledger.id}-{job_id}-{finding.entry.digest}{_COPY_SUFFIX}"
        try:
            root.output.keep_copy(path, copy)
        except (OSError, WorkerFault):  # Without the copy, the record is computed again.
            continue
        finding.origin = orjson.dumps([copy, artifact.checksum, artifact.result]).decode()
