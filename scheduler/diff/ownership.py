"""Which record owns a key that several have: the one in the ledger, or else the first."""

import collections
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from ...db.rows import RecordRow
from ...db.schema import State
from ...storage.digests import digest_bytes
from ...storage.record_digests import without_contents
from ...tasks import Record, Source
from ..scan.entries import Entry, entry_of, place

REPEATS = "repeats of a record"


@dataclass
class KeyResolution:
    owners: list[Entry]
    conflicts: list[Entry] = field(default_factory=list)
    """Records with an owner's key but other content. Each gets a new key, to fail under."""
    repeats: int = 0
    crosses_sources: bool = False


class Ownership:
    def __init__(
        self,
        sources: Mapping[str, Source],
        source_names: Mapping[int, str],
        was_seen: Callable[[int], bool],
    ) -> None:
        self._sources = sources
        self._source_names = source_names
        self._was_seen = was_seen
        self._contents: dict[str, np.ndarray] = {}

    def resolve_keys(
        self, entries: list[Entry], rows: Mapping[str, RecordRow], source: Source, source_id: int
    ) -> KeyResolution:
        claims = collections.Counter([entry.key for entry in entries])
        if not rows and len(claims) == len(entries):
            return KeyResolution(entries)
        resolution, firsts = KeyResolution([]), {}
        for entry in entries:
            row = rows.get(entry.key)
            if owner := firsts.get(entry.key):
                where = owner.place(source.name)
            elif row and self._keeps_key(row, entry, source_id, claims[entry.key] > 1):
                name = self._source_names.get(row.source_id, "the input")
                owner, where = row, place(name, row.position, row.line, row.files)
                resolution.crosses_sources |= row.source_id != source_id
            else:
                firsts[entry.key] = entry
                continue
            if (owner.data, owner.files) == (entry.data, entry.files):
                resolution.repeats += 1
            else:
                resolution.conflicts.append(as_key_conflict(entry, where, source))
        resolution.owners = list(firsts.values())
        return resolution

    def _keeps_key(self, row: RecordRow, entry: Entry, source_id: int, is_duplicated: bool) -> bool:
        """Whether the row belongs to another record with this key, which is still in the input."""
        same_source = row.source_id == source_id
        same_content = (row.data, row.files) == (entry.data, entry.files)
        if same_source and row.position == entry.position and (same_content or not is_duplicated):
            return False
        if self._was_seen(row.id):
            return True
        if row.state == State.GONE or (same_source and (same_content or entry.is_numbered)):
            return False
        return self.is_in_input(row.source_id, row.key, row.digest, row.files)

    def is_in_input(self, source_id: int, key: str, digest: str, files: str | None) -> bool:
        """Whether a source still has a record that the ledger has from it."""
        source = self._sources.get(self._source_names.get(source_id, ""))
        if source is None:
            return False
        contents, wanted = self._contents_of(source), hash((key, without_contents(digest), files))
        return bool(contents.searchsorted(wanted, "right") > contents.searchsorted(wanted))

    def _contents_of(self, source: Source) -> np.ndarray:
        """Read a source once more, keeping eight bytes of each record."""
        if source.name not in self._contents:
            listed = (item for item in source.read() if isinstance(item, Record))
            entries = (entry_of(record, number, source) for number, record in enumerate(listed))
            hashes = (hash((entry.key, entry.digest, entry.files)) for entry in entries)
            self._contents[source.name] = np.sort(np.fromiter(hashes, np.int64))
        return self._contents[source.name]


def as_key_conflict(entry: Entry, owners_place: str, source: Source) -> Entry:
    here = entry.place(source.name)
    short = here.rpartition("/")[2][-200:]
    conflict = Entry(
        f"{entry.key} ({short}, {digest_bytes(here.encode())[:4]})",
        entry.position,
        entry.line,
        "null",
        "",
        None,
        0,
    )
    conflict.files, conflict.selected = entry.files, entry.selected
    conflict.reject(f'its key "{entry.key}" is taken by {owners_place}. {source.on_clash}', source)
    return conflict
