"""Writing packs. A file counts only once the ledger lists it, so it needs no staging."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from ..db.rows import PackRow
from ..storage.digests import digest_bytes
from ..storage.formats.entries import Entries
from ..storage.formats.pack import SUFFIX, pack_bytes
from ..storage.formats.sink import in_pieces
from ..storage.places.place import Place
from ..tasks import Task
from .lookup import StoredResults

MOST_BYTES = 64 << 20
MOST_RESULTS = 1 << 16
_LARGE_SHARD_BYTES, _LARGE_ROW_BYTES = 1 << 20, 1024


def bounded(sizes: np.ndarray, most_bytes: int = MOST_BYTES) -> Iterator[slice]:
    """Cut results with these sizes into stretches that are bounded in bytes and in number."""
    ends, start = sizes.cumsum(dtype=np.int64), 0
    while start < len(sizes):
        fitting = int(ends.searchsorted(ends[start] - sizes[start] + most_bytes, "right"))
        end = min(max(fitting, start + 1), start + MOST_RESULTS)
        yield slice(start, end)
        start = end


def write_pack(
    store: Place, token: str, entries: Entries, parts: Sequence[bytes]
) -> dict[str, Any]:
    """Write and sync a pack for the attempt with this token. Gives its columns for the ledger."""
    name = f"{token}-{secrets.token_hex(4)}{SUFFIX}"
    hasher = xxhash.xxh3_64()

    def hashed(piece: bytes) -> bytes:
        hasher.update(piece)
        return piece

    size = store.put(name, map(hashed, in_pieces(pack_bytes(entries, parts))))
    return {"file": name, "size": size, "file_digest": hasher.hexdigest(), **entries.columns()}


def copies_of(results: StoredResults, numbers: np.ndarray) -> Iterator[tuple[Entries, list[bytes]]]:
    """Those of some results that can be read, as much at a time as a pack may hold."""
    entries = results.entries(numbers)
    for some in bounded(entries.fields["size"]):
        parts = results.read(numbers[some])
        if read := [part for part in parts if part is not None]:
            copied = entries.only(some).only(np.array([part is not None for part in parts]))
            copied.describe(read)
            yield copied, read


def holds_large_arrays(task: Task, results: StoredResults, numbers: np.ndarray) -> bool:
    """A shard of such results is not stored twice."""
    size = int(results.entries(numbers).fields["size"].sum(dtype=np.int64))
    if size < max(_LARGE_SHARD_BYTES, _LARGE_ROW_BYTES * len(numbers)) or not task.ungathers():
        return False
    return task.holds_array(results.read(numbers[:1])[0] or b"")


def summary_of(labels: np.ndarray) -> str:
    return digest_bytes(labels.tobytes())


def edition_columns(entries: Entries, checksum: str, listing: bytes | None) -> list[dict[str, Any]]:
    """The ledger's rows for a published file. A table, which has no `listing`, may need several."""
    common = {"checksum": checksum, "summary": summary_of(entries.hashes("digest"))}
    step = max(entries.length, 1) if listing else MOST_RESULTS
    return [
        entries.only(slice(first, first + step)).columns()
        | common
        | {"first_row": first, "listing": listing}
        for first in range(0, max(entries.length, 1), step)
    ]


def reading_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a job's options that tell how its results lie in a file."""
    names = ("keep_columns", "as_text", "format", "save_dtype")
    return {name: options[name] for name in names if name in options}


def has_other_text_columns(edition: PackRow, options: Mapping[str, Any]) -> bool:
    theirs = options if edition.options is None else edition.options
    return set(theirs.get("as_text") or ()) != set(options.get("as_text") or ())
