"""read-documents: the text and title of each document."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from ...common.errors import require_extra
from ...storage.inputs.table import Table
from .. import Input, InputError, Note, Outcome, Record, Rejection
from ..rows.base import RowTask
from ..rows.parameters import Parameter
from .formats import READERS

_PATH = Parameter("path", Path, may_be_null=False)


class ReadDocuments(RowTask):
    """Read the text and title of Markdown, text, HTML, PDF and DOCX files."""

    queue = "cpu"
    batch_size = 128
    default_timeout = 60
    default_suffix = ""
    keeps_rows = True

    path_column: Annotated[str | None, Input] = None
    """For a table as the input, the column with each document's path. By default "path"."""

    def parameters(self, table: Table) -> Sequence[Parameter]:
        return [_PATH]

    def parameter_count(self) -> int:
        return 2

    def made_columns(self) -> Sequence[str]:
        return ["text", "title", "path"]

    def open_input(self) -> Table:
        require_extra("documents", "pypdfium2", "markdownify", "mammoth", needed_for=self.name)
        return self.open_files(self.path_column or "path", tuple(READERS))

    def _fill(self, record: Record, values: list[Any]) -> None:
        # The path is among the results, so a copy of a file cannot take over another's.
        super()._fill(record, [values[0], str(values[0]), *values[1:]])

    def process(self, model: None, batch: list[Record], /) -> Iterator[Outcome]:
        for record in batch:
            try:
                yield from self._read(record)
            except InputError as error:
                yield Rejection(record, str(error))

    def _read(self, record: Record) -> list[Outcome]:
        file, path = _PATH.argument(record.data[0], record.files, []), record.data[1]
        if not (read := READERS.get(Path(path).suffix.lower())):
            raise InputError(f"it is of no known kind. Those are {', '.join(READERS)}")
        text, title, blank_pages = read(file, self.encoding)
        title = " ".join(_storable(title or "").split()) or Path(path).stem
        notes = [Note(record, "PDF pages without text, such as scans", blank_pages)]
        made = {"text": _storable(text), "title": title, "path": path}
        return self.outcomes(record, made) + notes * bool(blank_pages)


def _storable(text: str) -> str:
    """PostgreSQL takes no NUL, which some PDFs have for a glyph that is no letter."""
    return re.sub("\r\n?", "\n", text).replace("\0", "")
