"""Kept columns of images and audio. Shards hold their bytes, in the form that `datasets` reads."""

from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from ...storage.inputs.embedded import Embedded
from ...storage.inputs.media import file_in
from ...storage.inputs.table import Table

_HOLDS_FILES = "holds files"


class KeptMedia:
    def __init__(
        self, kept: Sequence[str], format_: str, table: Table, read: Sequence[str]
    ) -> None:
        """`read` are the columns that the task takes for images or audio."""
        names = {*table.media_columns("image"), *table.media_columns("audio")} if kept else set()
        if format_ == "webdataset":
            names |= {"image", "audio", *read}
        self._wanted = self.places = [at for at, name in enumerate(kept) if name in names]
        self._schema = {"format": format_, "--keep-columns": list(kept)}

    def schema(self, theirs: Mapping[str, Any] | None) -> dict[str, Any]:
        """A folder that has paths in these columns goes on that way, so that its shards agree."""
        is_older = theirs and _HOLDS_FILES not in theirs and self._schema.items() <= theirs.items()
        self.places = [] if is_older else self._wanted
        return self._schema | ({_HOLDS_FILES: True} if self.places else {})


def with_its_file(cell: Any, table: Path, format_: str) -> Any:
    """For a record, which holds only the file's address. In Parquet, text stays text."""
    has_bytes = isinstance(cell, dict) and cell.get("bytes") is not None
    is_text = isinstance(cell, str) and format_ == "parquet"
    if has_bytes or is_text or (file := file_in(cell, table)) is None:
        return cell
    if isinstance(file, bytes) or (isinstance(file, Embedded) and not file.suffix):
        return {"bytes": file, "path": None}
    return {"bytes": file, "path": PurePosixPath(file.name).name}


def with_its_bytes(cell: Any) -> Any:
    has_file = isinstance(cell, dict) and hasattr(cell.get("bytes"), "read_bytes")
    return cell | {"bytes": cell["bytes"].read_bytes()} if has_file else cell
