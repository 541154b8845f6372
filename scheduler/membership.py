"""Which gathered file each record belongs to."""

from ..db.records import RecordRow
from ..storage.digests import digest_value
from ..tasks import Source
from .currency import Currency
from .entries import Entry, gather_entry


def assign_gathers(
    entries: list[Entry], rows: dict[str, RecordRow], source: Source, currency: Currency
) -> list[Entry]:
    """Tell members their file. Gives the entries of the shards that they belong to."""
    name, size = source.gathered_into, source.shard_size
    if not name:
        return []
    if not size:
        for entry in entries:
            entry.gathered_into = None if entry.is_gather else name
        return []
    # A record stays in its shard for good, whichever job put it there.
    siblings = currency.from_siblings([e.key for e in entries if e.key not in rows])
    for entry in entries:
        sibling = siblings.get(entry.key)
        row = rows.get(entry.key) or (sibling.row if sibling else None)
        entry.gathered_into = row.gathered_into if row else None
    homeless = [entry for entry in entries if not entry.gathered_into]
    for first in range(0, len(homeless), size):
        members = homeless[first : first + size]
        keys = digest_value([member.key for member in members])[:8]
        path = name.format(f"{members[0].position:08d}-{keys}")
        for member in members:
            member.gathered_into = path
    shards = dict.fromkeys(entry.gathered_into or "" for entry in entries)
    return [gather_entry(path, source) for path in shards]
