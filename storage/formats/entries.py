"""What the ledger knows of each result in a pack, in a published table or in a shard."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import orjson
from isal import isal_zlib

from ..hashing import paired

FIELDS = np.dtype(
    [
        ("key", "<u8"),  # The hash of the key of the record that holds the result.
        ("digest", "<u8"),  # The hash of that record's digest.
        ("content", "<u8"),  # The hash of what the task read of it.
        ("checksum", "<u4"),
        ("size", "<u4"),
    ]
)
_WHOLE = np.dtype(f"V{FIELDS.itemsize}")  # NumPy copies these far faster than field by field.
ERASED = 0
"""In place of a key, for a result that no record may have any more."""

part_checksum = isal_zlib.crc32


class Entries(NamedTuple):
    fields: np.ndarray
    notes: np.ndarray
    """Each result's verdict and notes as JSON, or None."""

    @classmethod
    def blank(cls, count: int) -> "Entries":
        return cls(np.zeros(count, FIELDS), np.empty(count, object))

    @classmethod
    def joined(cls, some: Sequence["Entries"]) -> "Entries":
        return cls(*map(np.concatenate, zip(cls.blank(0), *some, strict=True)))

    @classmethod
    def unpacked(cls, fields: bytes, notes: bytes | None) -> "Entries":
        writable = np.frombuffer(bytearray(fields), FIELDS)
        entries = cls(writable, np.empty(len(writable), object))
        if notes:
            entries.notes[:] = orjson.loads(isal_zlib.decompress(notes))
        return entries

    def columns(self) -> dict[str, object]:
        """As the ledger's table `packs` has them."""
        notes = self.notes.tolist()
        return {
            "entries": self.fields.tobytes(),
            "notes": isal_zlib.compress(orjson.dumps(notes), 1) if any(notes) else None,
            "length": self.length,
            "live": int(self.is_live.sum()),
        }

    def only(self, chosen: np.ndarray | slice) -> "Entries":
        return Entries(self.fields.view(_WHOLE)[chosen].view(FIELDS), self.notes[chosen])

    def put(self, places: np.ndarray | slice, entries: "Entries") -> None:
        self.fields.view(_WHOLE)[places] = entries.fields.view(_WHOLE)
        self.notes[places] = entries.notes

    def describe(self, parts: Sequence[bytes]) -> None:
        """Set the checksums and sizes."""
        self.fields["checksum"] = np.fromiter(map(part_checksum, parts), np.uint32, len(parts))
        self.fields["size"] = np.fromiter(map(len, parts), np.uint32, len(parts))

    @property
    def length(self) -> int:
        return len(self.fields)

    @property
    def is_live(self) -> np.ndarray:
        return self.fields["key"] != ERASED

    def hashes(self, field: str) -> np.ndarray:
        """Of each key together with its "digest" or its "content". Erased entries get 0."""
        return paired(self.fields["key"], self.fields[field]) * self.is_live
