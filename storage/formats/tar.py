"""The pieces of a WebDataset shard."""

import tarfile
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

END = bytes(2 * tarfile.BLOCKSIZE)


def head(comment: str) -> bytes:
    """tar passes over a comment in silence, and warns of any other header that it does not know."""
    return tarfile.TarInfo.create_pax_global_header({"comment": comment})


def comment_in(shard: Path) -> str | None:
    with shard.open("rb") as file, tarfile.open(fileobj=file, mode="r|") as archive:
        return (archive.pax_headers or {}).get("comment")


def escaped(name: str) -> str:
    """WebDataset ends a key at its first dot, and skips names such as __this__."""
    return quote(name, safe="").replace(".", "%2E").replace("__", "_%5F")


def member(name: str, content: bytes) -> Iterator[bytes]:
    info = tarfile.TarInfo(name)
    info.size = len(content)
    yield from (info.tobuf(), content, bytes(-len(content) % tarfile.BLOCKSIZE))


def no_member() -> bytes:
    """Readers refuse a tar that has only a comment, and pass over a folder."""
    info = tarfile.TarInfo(".")
    info.type, info.mode = tarfile.DIRTYPE, 0o755
    return info.tobuf()


def members_in(shard: Path) -> Iterator[tuple[str, bytes]]:
    with shard.open("rb") as file, tarfile.open(fileobj=file, mode="r|") as archive:
        yield from ((i.name, own.read()) for i in archive if (own := archive.extractfile(i)))
