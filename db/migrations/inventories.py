"""The data of migration 0005. Like a migration, this imports nothing that may change.

Up to schema 0004, a result lay in the published file or in a hidden file of joined parts, and an
inventory listed each of those. Here each inventory becomes a row of `packs` with `is_migrated`. No
output is touched, since it may not be mounted. The shard's next write moves its results into packs.
"""

import array
import collections
import itertools
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import orjson
import sqlalchemy as sa
import xxhash

_ENTRY = struct.Struct("<QQQII")
_BAND = 8192
_OPTIONS = ("keep_columns", "as_text", "format", "save_dtype")


class _Part(NamedTuple):
    key: str
    digest: str | None
    checksum: int | None
    size: int
    result: str | None


def read_joined_parts(
    file: IO[bytes], listing: bytes, rows: Sequence[int], sizes: Sequence[int]
) -> Iterator[bytes]:
    offsets = array.array("q", listing)
    for row, size in zip(rows, sizes, strict=True):
        file.seek(offsets[row])
        yield file.read(size)


def carry_over(db: sa.Connection) -> None:
    packs = sa.Table("packs", sa.MetaData(), autoload_with=db)
    jobs = sa.table("jobs", sa.column("id"), sa.column("options", sa.JSON))
    options = dict(db.execute(sa.select(jobs)).all())
    query = 'SELECT id, "keys" IS NULL FROM shards WHERE id IN (SELECT shard_id FROM inventories)'
    for shard_id, is_table in _all(db, query):
        for job_id, row in _Shard(db, shard_id, is_table).packs():
            if job_id in options:
                row["options"] = {n: options[job_id][n] for n in _OPTIONS if n in options[job_id]}
            db.execute(packs.insert().values(shard_id=shard_id, is_migrated=True, **row))
    _carry_over_moves(db)


def _all(db: sa.Connection, query: str, **values: Any) -> Sequence[Any]:
    return db.execute(sa.text(query), values).all()


def _columns(packed: bytes) -> list[list[Any]]:
    return orjson.loads(zlib.decompress(packed))


def _label(entry: tuple[int, ...]) -> int:
    return (entry[0] * 0x9E3779B97F4A7C15 + entry[1]) % 2**64


class _Shard:
    def __init__(self, db: sa.Connection, shard_id: int, is_table: bool) -> None:
        self._db, self._id, self._is_table = db, shard_id, is_table
        self._keys: dict[str, dict[str, None]] = collections.defaultdict(dict)
        """For a table: the done records with each digest, which shared one part."""
        self._contents: dict[str, str] = {}
        """For a shard: each record's digest without its key."""
        query = "SELECT DISTINCT block_id FROM records WHERE shard_id = :id AND state = 'done'"
        for (block_id,) in _all(db, query, id=shard_id):
            self._note_records(block_id)

    def _note_records(self, block_id: int) -> None:
        (block,) = _all(self._db, "SELECT * FROM blocks WHERE id = :id", id=block_id)
        query = "SELECT * FROM records WHERE block_id = :id AND shard_id = :at AND state = 'done'"
        done = {
            block.band * _BAND + offset: run
            for run in _all(self._db, query, id=block_id, at=self._id)
            for offset in array.array("H", run.members)
        }
        data = zlib.decompress(block.data).split(b"\n")
        for position, key, digest, text in zip(*_columns(block.listing)[:3], data, strict=True):
            if run := done.get(position):
                digest = run.digest if run.stamp else digest
                self._keys[digest][key] = None
                of_files = "".join(digest.partition("+")[1:])
                self._contents[digest] = xxhash.xxh3_64_hexdigest(text) + of_files

    def packs(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Hidden files come first, since they have the parts that a file gives back inexactly."""
        query = "SELECT * FROM inventories WHERE shard_id = :id AND file IS NOT NULL ORDER BY id"
        for row in reversed(_all(self._db, query, id=self._id)):
            yield row.job_id, self._of_hidden_file(row)
        query = "SELECT * FROM inventories WHERE shard_id = :id AND file IS NULL ORDER BY id"
        versions = _all(self._db, query, id=self._id)
        for _, grouped in itertools.groupby(versions, lambda row: row.attempt):
            segments = list(grouped)
            yield from ((segments[0].job_id, row) for row in self._of_version(segments))

    def _of_hidden_file(self, row: Any) -> dict[str, Any]:
        parts, offsets, offset = [], array.array("q"), 0
        for part in self._parts(row):
            sharing = self._keys.get(part.digest or "", {}) if self._is_table else {}
            for key in {part.key: None} | sharing:
                parts.append(part._replace(key=key))
                offsets.append(offset)
            offset += part.size
        own = {"file": row.file, "content": row.content, "listing": offsets.tobytes()}
        return self._common(row, parts) | own | {"size": offset}

    def _of_version(self, segments: Sequence[Any]) -> Iterator[dict[str, Any]]:
        first = segments[0]
        own = {"checksum": first.checksum, "layout": first.layout, "is_only_copy": True}
        pieces: list[dict[str, Any]]
        if not self._is_table:
            parts = [part for segment in segments for part in self._parts(segment)]
            listing = zlib.compress(orjson.dumps(list(zip(*parts, strict=True))))
            pieces = [self._common(first, parts) | own | {"listing": listing}]
        else:
            pieces = [self._common(first, self._parts(segment)) | own for segment in segments]
        summary, first_row = xxhash.xxh3_64(), 0
        for piece in pieces:
            piece["first_row"], first_row = first_row, first_row + piece["length"]
            summary.update(array.array("Q", map(_label, _ENTRY.iter_unpack(piece["entries"]))))
        yield from (piece | {"summary": summary.hexdigest()} for piece in pieces)

    def _parts(self, row: Any) -> list[_Part]:
        return list(map(_Part._make, zip(*_columns(row.parts), strict=True)))

    def _common(self, row: Any, parts: Sequence[_Part]) -> dict[str, Any]:
        entries, notes = list(map(self._entry, parts)), [part.result for part in parts]
        return {
            "attempt": row.attempt,
            "recipe": row.recipe,
            "entries": b"".join(entries),
            "notes": zlib.compress(orjson.dumps(notes)) if any(notes) else None,
            "length": len(parts),
            "live": sum(map(any, entries)),
        }

    def _entry(self, part: _Part) -> bytes:
        is_gap = part.digest is None and part.checksum is None
        if is_gap or (part.digest or "").startswith("disowned"):
            return _ENTRY.pack(0, 0, 0, 0, 0)
        content = part.digest if self._is_table else self._contents.get(part.digest or "")
        texts = (part.key, part.digest, content or part.digest)
        hashes = (
            xxhash.xxh3_64_intdigest(text.encode()) if text is not None else 0 for text in texts
        )
        return _ENTRY.pack(*hashes, part.checksum or 0, part.size)


def _carry_over_moves(db: sa.Connection) -> None:
    """A record that takes over a file now names the folder of that file too."""
    query = """
        SELECT records.id, origin, outputs, location FROM records
        JOIN sources ON sources.id = source_id JOIN roots ON roots.id = root_id
        WHERE origin IS NOT NULL AND mode = 'move'
    """
    for id_, origin, outputs, location in _all(db, query):
        copy, checksum, result = orjson.loads(origin)
        files = [[outputs.partition("\n")[0], location, copy, checksum]]
        origin = orjson.dumps([files, result, True, False]).decode()
        change = sa.text("UPDATE records SET origin = :origin WHERE id = :id")
        db.execute(change, {"origin": origin, "id": id_})
