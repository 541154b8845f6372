"""The first half of dedupe. Its results stay in its store, where the second half reads them."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from ...storage import cells
from ...storage.inputs.table import Table
from .. import Input, InputError, Member, Members, Outcome, Part, Record, Rejection
from ..contract.task import Cells
from ..reading import ReadsImages, media_column
from ..rows.base import RowTask
from ..rows.parameters import Parameter
from .methods import METHODS, MethodName

_NAME_FILES = ("image", "audio", "path")
_TEXT, _IMAGE = Parameter("text", str), Parameter("image", "image")


class Signatures(RowTask, ReadsImages):
    """The step that dedupe puts before itself, to make a signature of each row."""

    queue = "cpu"
    batch_size = 8192
    keeps_rows = True
    copies_input = False

    column: Annotated[str | None, Input] = None
    method: MethodName = "exact"

    def open_input(self) -> Table:
        name = self.column or METHODS[self.method].column
        if name == "path" and self.method == "exact":
            return self.open_files(name)
        media: Any = "image" if self.method == "image" else name in ("image", "audio") and name
        return self.opener(media or None).open_all(self.input)

    def parameters(self, table: Table) -> Sequence[Parameter]:
        name, media = self._column_in(table), table.media_columns
        is_file = self.method == "exact" and name in (
            *_NAME_FILES,
            *media("image"),
            *media("audio"),
        )
        return [Parameter(name, Path if is_file or self.method == "image" else None)]

    def _column_in(self, table: Table) -> str:
        usual = METHODS[self.method].column
        if self.column:
            return self.column
        if self.method == "image":
            return media_column(table, "image", usual, "--column") or usual
        if self.method == "exact" and usual not in table.header([]):
            others = [*table.media_columns("image"), *table.media_columns("audio")]
            return next(iter(others), "path" if table.format == "files" else usual)
        return usual

    def column_for(self, parameter: Parameter) -> str | None:
        return parameter.name

    def flag_for(self, parameter: Parameter) -> str:
        return "--column"

    def arguments(self) -> Sequence[Parameter]:
        return [Parameter(self.column or METHODS[self.method].column)]

    def parameter_count(self) -> int:
        return 1

    def load_key(self) -> Any:
        return None

    def process(self, model: None, batch: list[Record], /) -> Iterator[Outcome]:
        sign = METHODS[self.method].sign
        for record in batch:
            try:
                cell = self.compared_cell(record.data, record.files)
                yield Part(record, b"" if cell is None else sign(cell))
            except InputError as error:
                yield Rejection(record, str(error))

    def compared_cell(self, data: Sequence[Any], files: Sequence[Any] = ()) -> Any:
        if self.method == "image":
            opening = {"background": self.background, "stretch": self.stretch_levels}
            return _IMAGE.argument(data[0], files, [], **opening)
        if self.method == "minhash":
            return _TEXT.argument(data[0], files, [])
        return cells.from_json(data[0], files)

    def gather(self, path: str, members: Members, /) -> Iterator[bytes]:
        yield b'"The signatures are in the store of this file."\n'

    def read_back(self, shard: Path, layout: str | None, /) -> Iterable[Member]:
        return ()

    def made_columns(self) -> Sequence[str]:
        return []

    def cells_in(self, parts: Sequence[bytes]) -> list[Cells | list[Cells]]:
        return [{} for _ in parts]
