"""Arrays in WebDataset shards: a tar with <key>.json and <key>.npy for each record."""

import io
import tarfile
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

import numpy as np
import orjson

from .. import Member, Members
from .parts import PartFormat

SUFFIX = ".tar"


def write(members: Members, layout: PartFormat) -> Iterator[bytes]:
    schema = members.schema or {}
    names, has_number = list(schema.get("--keep-columns", ())), schema.get("id type") != "string"
    # tar passes over a comment in silence, and warns of any other header that it does not know.
    yield tarfile.TarInfo.create_pax_global_header({"comment": members.label()})
    for key, part in members:
        assert part is not None
        kept = zip(names, orjson.loads(layout.split(part)[1]), strict=True)
        np.save(array := io.BytesIO(), layout.array(part))
        # WebDataset ends a key at its first dot.
        stem = quote(key, safe="").replace(".", "%2E").replace("__", "_%5F")
        yield from _file(
            f"{stem}.json", orjson.dumps({"id": int(key) if has_number else key, **dict(kept)})
        )
        yield from _file(f"{stem}.npy", array.getvalue())
    yield bytes(2 * tarfile.BLOCKSIZE)


def _file(name: str, content: bytes) -> Iterator[bytes]:
    info = tarfile.TarInfo(name)
    info.size = len(content)
    yield from (info.tobuf(), content, bytes(-len(content) % tarfile.BLOCKSIZE))


def label(shard: Path) -> str | None:
    with shard.open("rb") as file, tarfile.open(fileobj=file, mode="r|") as archive:
        return (archive.pax_headers or {}).get("comment")


def read(shard: Path, layout: PartFormat) -> Iterator[Member]:
    with shard.open("rb") as file, tarfile.open(fileobj=file, mode="r|") as archive:
        contents = (own.read() for own in map(archive.extractfile, archive) if own)
        for fields, array in zip(contents, contents, strict=True):
            key, *kept = orjson.loads(fields).values()
            yield Member(str(key), layout.pack(np.load(io.BytesIO(array)), orjson.dumps(kept)))
