"""How the ledger stores that a record's input is bad, so that trying it again would not help.

Such a record has no content to digest. The ledger stores "!" and a digest of the error in its
place, so a scan sees a change both when the input is mended and when the error is another. Only
this module knows that form. Other code reads `is_bad_input` of a row, or `problem` of an entry.
"""

from sqlalchemy import func

from ..storage.digests import digest_bytes
from .schema import records

_MARK = "!"

RUN_DIGEST = _MARK
"""The digest of a run of such records. Their own digests are in the run's chunk."""

COLUMN = (func.substr(records.c.digest, 1, 1) == _MARK).label("is_bad_input")


def digest_for(problem: str) -> str:
    return _MARK + digest_bytes(problem.encode())


def is_marked(digest: str) -> bool:
    return digest.startswith(_MARK)
