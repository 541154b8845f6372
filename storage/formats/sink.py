"""Turning a library's writes to a file into a stream of bytes."""

import io
from collections.abc import Iterable, Iterator
from typing import Any

_PIECE_BYTES = 2 << 20


class Sink(io.RawIOBase):
    """A file whose bytes are passed on as they come."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, chunk: Any) -> int:
        self._chunks.append(bytes(chunk))
        return len(self._chunks[-1])

    def take(self) -> list[bytes]:
        chunks, self._chunks = self._chunks, []
        return chunks


def in_pieces(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Pieces of one size, which spare system calls and can be written past the page cache."""
    pending: list[memoryview] = []
    room = _PIECE_BYTES
    for chunk in chunks:
        rest = memoryview(chunk)
        while len(rest) >= room:
            yield b"".join([*pending, rest[:room]])
            pending, rest, room = [], rest[room:], _PIECE_BYTES
        # A task may go on to change a buffer that it has yielded.
        pending.append(rest if rest.readonly else memoryview(bytes(rest)))
        room -= len(rest)
    yield b"".join(pending)
