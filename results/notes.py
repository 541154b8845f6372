"""Reading the notes that are kept with a record's result, and the error of one without."""

import orjson

from ..tasks.rows.base import DROPPED, drop_reason

BLOCKED = "blocked, since"
"""The words that mark the error of a record on which an earlier step has failed."""


def differs(result: str | None) -> bool:
    return bool(result) and orjson.loads(result).get("differs", False)


def reason_dropped(result: str | None) -> str | None:
    return drop_reason(orjson.loads(result)["notes"]) if result and DROPPED in result else None


def has_files(result: str | None) -> bool:
    """Whether a record of a table has files too, without which its part is not its whole result."""
    return bool(result) and '"has_files"' in result and "has_files" in orjson.loads(result)
