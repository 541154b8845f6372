"""The list of the rows that a shard holds. The ledger keeps it, and the shard may carry it."""

import base64
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import orjson
from isal import isal_zlib

Fields = TypeVar("Fields", bound=tuple)
_ROWS = "inventory"  # As published shards have it.


class PartInfo(NamedTuple):
    key: str
    digest: str | None
    """The digest of the part's record. None for a row that is yet to be adopted."""
    checksum: int | None = None
    size: int = 0
    result: str | None = None
    """The record's verdict and notes."""


class Label(NamedTuple):
    """The metadata that a shard carries, so that it can be adopted without its ledger."""

    recipe: str
    schema: dict[str, Any] | None
    rows: bytes

    def text(self) -> str:
        rows = base64.b64encode(self.rows).decode()
        return orjson.dumps({"recipe": self.recipe, "schema": self.schema, _ROWS: rows}).decode()

    @classmethod
    def of(cls, text: str) -> "Label":
        found = orjson.loads(text)
        return cls(found["recipe"], found["schema"], base64.b64decode(found[_ROWS]))


def pack_rows(rows: Sequence[Sequence[Any]]) -> bytes:
    """Compress rows column by column, since similar values compress best side by side."""
    return isal_zlib.compress(orjson.dumps(list(zip(*rows, strict=True))), 1)


def unpack_rows(kind: type[Fields], packed: bytes) -> list[Fields]:
    columns, new = orjson.loads(isal_zlib.decompress(packed)), tuple.__new__
    return [new(kind, row) for row in zip(*columns, strict=True)]
