"""The options of the built-in tasks that read tables or images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import field_validator

from ..common.errors import require_extra
from ..storage.inputs.datasets import TableOpener
from ..storage.inputs.delimited import Quotes
from ..storage.inputs.images import STORED
from ..storage.inputs.media import file_in
from ..storage.inputs.table import Media, Table
from ..storage.inputs.tables import TableFile
from . import Column, Encoding, Input, InputError, Task
from .contract.task import output_of


class ReadsTables(Task):
    encoding: Encoding = None
    columns: Annotated[tuple[str, ...], Input] = ()
    """The names of the columns in order, for a table without a header, such as id,text."""
    quotes: Annotated[Quotes, Input] = "auto"
    """Whether quotes enclose cells, as in csv, or are literal text. auto asks if in doubt."""

    @field_validator("columns", mode="before")
    @classmethod
    def _split_at_commas(cls, names: Any) -> Any:
        joined = names if isinstance(names, str) else ",".join(names)
        return tuple(name.strip() for name in joined.split(",")) if joined else ()

    def table_file(self, path: Path) -> TableFile:
        return TableFile(path, self.encoding, self.columns, self.quotes)

    def opener(self, media: Media | None = None, *, insists: bool = False) -> TableOpener:
        """For inputs that may also be folders, patterns and steps."""
        skip = (output_of(self),)
        return TableOpener(self.encoding, self.columns, self.quotes, media, insists, skip)


class ReadsImages(Task):
    background: str | None = None
    """The colour behind transparent images, such as #808080, or stored. By default white."""
    stretch_levels: bool = False
    """Spread each image of floats or of over 8 bits from its darkest value to its brightest."""

    @field_validator("background")
    @classmethod
    def _check_colour(cls, colour: str | None) -> str | None:
        if colour not in (None, STORED):
            require_extra("images", "PIL", needed_for="--background")
            from PIL import ImageColor

            try:
                ImageColor.getrgb(str(colour))
            except ValueError as error:
                raise InputError(f'--background "{colour}" is no colour. Try white.') from error
        return colour


def media_column(table: Table, kind: Media, usual: str, flag: str) -> str | None:
    """The table's only column of images, or of audio; or else the one with the `usual` name."""
    found = table.media_columns(kind)
    if len(found) > 1 and usual not in found:
        raise InputError(
            f"{table.path} has several {kind} columns ({', '.join(found)}). Name one with {flag}."
        )
    is_only = len(found) == 1 and usual not in table.header([])
    return found[0] if is_only or found == [usual] else usual if usual in found else None


def image_in(cell: Any, column: Column, table: Table) -> tuple[Sequence[Path], str | None]:
    """The files for the record of a cell that is to hold an image, and what is wrong with it."""
    file = file_in(cell, table.path)
    if isinstance(file, bytes):
        return (), f'its "{column.name}" is not in a file. Have the step before write files'
    return ([file], None) if file else ((), f'its "{column.name}" holds no image')
