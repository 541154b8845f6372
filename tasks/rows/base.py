"""The base of the tasks that add columns: their records, and their three kinds of output."""

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import orjson
import platformdirs
from pydantic import PositiveInt

from ...storage import cells
from ...storage.digests import digest_value
from ...storage.formats.tables import is_table_name, names_a_file
from ...storage.inputs.columns import ArrowGroup, Row, RowGroup, holds_all
from ...storage.inputs.datasets import TableOpener
from ...storage.inputs.in_memory import is_saved_copy
from ...storage.inputs.media import file_in
from ...storage.inputs.table import Table
from ...storage.inputs.tables import cell_text
from ...storage.paths import PLACEHOLDER, is_url
from ...storage.record_digests import part_for_paths
from .. import (
    Artifact,
    Column,
    Input,
    InputError,
    Member,
    Members,
    Note,
    Omission,
    Outcome,
    Part,
    Record,
    Rejection,
    Source,
    Tuning,
)
from ..contract.records import PlainRecords, Unread
from ..contract.task import Cells
from ..reading import ReadsTables, media_column
from ..watching.dependencies import dependencies_of
from ..watching.old.code import code_digest
from .files import file_content, path_for
from .kept_media import KeptMedia, with_its_bytes, with_its_file
from .numbers import NumberColumn
from .parameters import REQUIRED, Parameter
from .pieces import SOURCE_ID
from .plain import plain_records

_AS_THEY_ARE = {str, bool, type(None)}
DROPPED = "rows dropped ("
_Numbers = dict[int, NumberColumn]
"""By the places of their cells."""


def drop_reason(notes: Iterable[str]) -> str | None:
    """The reason that a function gave to `Drop`, from the notes on its record."""
    return next((note[len(DROPPED) : -1] for note in notes if note.startswith(DROPPED)), None)


class _Shape(NamedTuple):
    """How the rows of one table become records."""

    table: Table
    columns: list[Column]
    files: list[int]
    """The places of the cells that name files."""
    has_lines: bool
    has_ids: bool
    source_id: int | None
    numbers: _Numbers
    media: Sequence[int]
    """The places of the kept cells whose files go into the shards."""


class RowTask(ReadsTables):
    """Defines `parameters`, and gives what it makes of each record to `outcomes`."""

    gathers_side_by_side = True
    reads_rows = True
    parts_ignore_keys = True
    left_out_part = b"[]"
    copies_input: ClassVar[bool] = True
    """Whether its table has the cells of its input."""
    default_suffix: ClassVar[str] = ".parquet"
    """Of the output, if none is named. Without one, that is a folder of shards."""
    splits_rows: ClassVar[bool] = False
    has_fixed_types: ClassVar[bool] = False
    """Whether all results have the same fields and types, which a table then gives back."""
    whole_numbers: ClassVar[Sequence[str]] = ()
    """New columns that hold integers, or nulls."""

    input: tuple[Path, ...]
    """Tables, folders or patterns, or hf://datasets/owner/name."""
    output: Path | None = None
    """A table such as out.parquet, a folder for shards, or files such as out/{id}.json."""
    id_column: Annotated[str | None, Input] = None
    """The column that names each row. By default "id", or else the row's number."""
    keep_columns: Annotated[tuple[str, ...], Tuning] = ()
    """Columns of the input to carry into shards. A table keeps them all."""
    shard_size: Annotated[PositiveInt, Tuning] = 2048
    """Records per new shard."""
    as_text: Annotated[tuple[str, ...], Tuning] = ()
    """New columns to save as text, since their type changes between rows."""

    def model_post_init(self, context: Any, /) -> None:
        if self.output is None and self.input:
            vars(self)["output"] = self._default_output()

    def _default_output(self) -> Path:
        first = self.input[0]
        if is_saved_copy(first):  # Named by all that shapes it, so that no other job replaces it.
            folder, kind = platformdirs.user_cache_path("batchmill") / "results", type(self)
            codes = (code_digest(kind), dependencies_of(kind).digest)
            old, new = (folder / f"{digest_value([c, self.options()])}.parquet" for c in codes)
            return old if old.exists() else new
        if is_url(first) or re.search(r"[*?{]", str(first)):
            raise InputError("Name an --output: a table such as out.parquet, or a folder.")
        return first.with_name(f"{first.name.partition('.')[0]}-{self.name}{self.default_suffix}")

    def parameters(self, table: Table) -> Sequence[Parameter]:
        raise NotImplementedError

    def column_for(self, parameter: Parameter) -> str | None:
        """The column that the user has named for a parameter."""
        return getattr(self, f"{parameter.name}_column", None)

    def flag_for(self, parameter: Parameter) -> str:
        return f"--{parameter.name.replace('_', '-')}-column"

    def arguments(self) -> Sequence[Parameter]:
        """Its `parameters`, if those do not depend on the table."""
        return ()

    @functools.cached_property
    def _output(self) -> Path:
        assert self.output
        return self.output

    @functools.cached_property
    def form(self) -> Literal["table", "shards", "files"]:
        if PLACEHOLDER.search(self._output.name):
            return "files"
        return "table" if is_table_name(self._output.name) else "shards"

    def output_folder(self) -> Path:
        return self._output if self.form == "shards" else self._output.parent

    def open_input(self) -> Table:
        raise NotImplementedError

    def open_files(self, column: str, suffixes: tuple[str, ...] = ()) -> Table:
        """A table that has this column of paths, or else the files themselves."""
        with contextlib.suppress(InputError):
            table = self.opener().open_all(self.input)
            is_listing = table.format in ("files", "lines")
            names_columns = table.format == "step" or holds_all([Column(column)], table.header([]))
            is_one_table = all(path.is_file() and is_table_name(path.name) for path in self.input)
            if not is_listing and (names_columns or is_one_table):
                return table
        return dataclasses.replace(self.opener(), every_file=suffixes).open_all(self.input)

    def sources(self) -> Iterable[Source]:
        self._check_output()
        table = self.open_input()
        numbers = self._number_columns(table)
        if self.form == "table":
            table.arrow_schema()  # Files that do not fit together are refused now.
            if len({part.format == "files" for part in table.parts}) > 1:
                raise InputError("--input has both tables and other files. Give only one kind.")
            name = table.name if len(self.input) == 1 else ", ".join(map(str, self.input))
            return [
                self._source(
                    table, name, numbers, None, gathered_into=self._output.name, on_clash=None
                )
            ]
        fields: dict[str, Any] = {"numbered": True}
        media = KeptMedia(self.keep_columns, self.shard_format, table, self.media_read())
        if self.form == "shards":
            name = "part-{}.parquet" if self.shard_format == "parquet" else "part-{}.tar"
            fields |= {"gathered_into": name, "shard_size": self.shard_size, "schema": media.schema}
        return [self._source(part, part.name, numbers, media, **fields) for part in table.parts]

    @property
    def shard_format(self) -> str:
        return "parquet"

    def media_read(self) -> Sequence[str]:
        """The columns that it takes for images or audio, whatever the table calls them."""
        return [self.column_for(each) or each.name for each in self.arguments() if each.media]

    def _check_output(self) -> None:
        output = self._output
        if not self.input:
            raise InputError("--input is empty. Name a table or a folder.")
        if sum(map(is_saved_copy, self.input)) > 1:
            raise InputError("The input has several tables in memory. Concatenate them first.")
        if output in self.input:
            raise InputError(f"--output {output} is the input. Name a new file or folder.")
        if "{" in str(self.output_folder()) + PLACEHOLDER.sub("", output.name, 1):
            raise InputError(f"--output {output} takes one {{id}} or {{stem}}, in its last part.")
        if self.form == "shards" and names_a_file(output):
            raise InputError(
                f"--output {output} names no table. Name a .parquet, .jsonl, .csv or .xlsx file, "
                f"a folder for shards, or files such as 'out/{{id}}{output.suffix}'."
            )
        if self.form == "table" and (output.is_dir() or output.suffix.lower() == ".zip"):
            raise InputError(f"--output {output} is a folder or a zip archive. Name a new file.")
        if self.shard_format != "parquet" and self.form != "shards":
            raise InputError(f"--format {self.shard_format} needs a folder as --output.")
        if self.keep_columns and self.form == "files":
            raise InputError("--keep-columns needs shards. Name a folder as --output.")

    def _source(
        self, table: Table, name: str, numbers: _Numbers, media: KeptMedia | None, **fields: Any
    ) -> Source:
        columns = self._columns(table)
        read = functools.partial(self._records, table, columns, numbers, media)
        if self.form == "table":
            fields["read_many"] = functools.partial(read, many=True)

        def of_paths(data: str, files: str) -> str:
            return part_for_paths(self.paths_seen(data, files), table.path)

        return Source.of_table(table, columns, read, name=name, of_paths=of_paths, **fields)

    def _columns(self, table: Table) -> list[Column]:
        """Those of the parameters, then those that are kept, then the id."""
        columns = []
        for parameter in self.parameters(table):
            name, flag = self.column_for(parameter), self.flag_for(parameter)
            if parameter.media and not name:
                name = media_column(table, parameter.media, parameter.name, flag)
            elif parameter.kind is Path and not name and table.format == "files":
                name = None if holds_all([Column(parameter.name)], table.header([])) else "path"
            is_required = parameter.default is REQUIRED or name is not None
            columns.append(Column(name or parameter.name, flag, is_required, by_reference=True))
        if self.form == "shards":
            columns += [
                Column(name, "--keep-columns", name != SOURCE_ID, by_reference=True)
                for name in self.keep_columns
            ]
        if len(columns) != 1 and not table.has_columns(columns):
            raise InputError(
                f"{table.path} has no columns, and {self.name} reads {len(columns)}. "
                "If it is a table without a header, name its columns with --columns."
            )
        id_ = Column(self.id_column or "id", "--id-column", bool(self.id_column), is_id=True)
        return [*columns, id_]

    def _records(
        self,
        table: Table,
        columns: list[Column],
        numbers: _Numbers,
        media: KeptMedia | None,
        *,
        many: bool = False,
    ) -> Iterator[Any]:
        parameters, number = self.parameters(table), 0
        files = [index for index, parameter in enumerate(parameters) if parameter.names_a_file]
        for part in table.parts:
            has_lines = part.format == "lines" and not part.has_columns(columns[:1])
            has_ids = not has_lines and (
                part.format in ("fasta", "fastq")
                or holds_all([Column(columns[-1].name.partition(".")[0])], part.header(columns))
            )
            source_id = self._place_for_source_id(part, columns)
            kept = [self.parameter_count() + at for at in (media.places if media else ())]
            shape = _Shape(part, columns, files, has_lines, has_ids, source_id, numbers, kept)
            if not many or files or has_lines or part.format in ("files", "tar"):
                for row in part.rows(columns):
                    yield self._record_of(row, number := number + 1, shape)
                continue
            to_records = functools.partial(self._records_in, shape)
            manner = repr([columns, has_ids, self._decimal_mark])
            for group in part.row_groups(columns):
                if isinstance(group, ArrowGroup):
                    yield Unread(group, number + 1, has_ids, manner, to_records)
                    number += group.length
                else:
                    yield from to_records(group, number + 1)
                    number += len(group.lines)
        yield from table.skipped()

    @property
    def _decimal_mark(self) -> Any:
        return getattr(self, "decimal_mark", None)

    def _number_columns(self, table: Table) -> _Numbers:
        def cells_at(place: int) -> Iterator[Any]:
            return (row.values[place] for row in table.rows(self._columns(table)))

        return {
            n: NumberColumn(each.name, self._decimal_mark, functools.partial(cells_at, n))
            for n, each in enumerate(self.parameters(table))
            if each.is_number
        }

    def _records_in(
        self, shape: _Shape, rows: RowGroup, first: int
    ) -> Sequence[PlainRecords | Record]:
        is_as_written = all(each.are_plain(rows.values[n]) for n, each in shape.numbers.items())
        if is_as_written and (plain := plain_records(rows, first, has_ids=shape.has_ids)):
            return [plain]
        return [self._record_of(row, n, shape) for n, row in enumerate(rows.rows(), first)]

    def _record_of(self, row: Row, number: int, shape: _Shape) -> Record:
        table, columns, files, has_lines, has_ids, source_id, numbers, media = shape
        id_ = row.values[-1] if has_ids else None
        record = self._record(row, id_, row.values[-1] if has_lines else number, has_ids)
        values = list(row.values[:-1])
        for index in files:
            values[index] = self._file(record, values[index], columns[index], table)
        for index in media:
            values[index] = with_its_file(values[index], table.path, self.shard_format)
        for index, column in numbers.items():
            try:
                values[index] = column.plain(values[index])
            except InputError as error:
                record.problem = record.problem or str(error)
        if source_id is not None and values[source_id] is None:
            values[source_id] = str(record.key)
        if type(id_) is int and self.form == "shards":
            values.append(id_)  # A key is text, and the shard is to have the integer.
        self._fill(record, values)
        return record

    def _place_for_source_id(self, table: Table, columns: list[Column]) -> int | None:
        """Its place among a record's cells, if shards are to keep it and the table lacks it."""
        is_kept = self.form == "shards" and SOURCE_ID in self.keep_columns
        if not is_kept or holds_all([Column(SOURCE_ID)], table.header(columns)):
            return None
        return self.parameter_count() + self.keep_columns.index(SOURCE_ID)

    def _record(self, row: Row, id_: Any, number: int, has_ids: bool) -> Record:
        key: Any = id_ if type(id_) is str else cell_text(id_)
        problem = row.problem
        if not key or key.isspace():
            key = str(number) if self.form == "table" else number
            if has_ids and self.form != "table":
                key = f"row {number}"
                problem = problem or f'its "{self.id_column or "id"}" is missing or empty'
        outputs = [path_for(self._output.name, key)] if self.form == "files" else None
        return Record(key, None, outputs, 0, row.line, (), problem)

    def _file(self, record: Record, cell: Any, column: Column, table: Table) -> Any:
        file = file_in(cell, table.path)
        is_null = not (any(v is not None for v in cell.values()) if type(cell) is dict else cell)
        if file is None and not is_null:
            record.problem = record.problem or f'its "{column.name}" is neither a file nor a path'
        return file

    def _fill(self, record: Record, values: list[Any]) -> None:
        if _AS_THEY_ARE.issuperset(map(type, values)):
            record.data = values
            return
        try:
            record.data = cells.to_json(values, files := [])
            record.files = files
        except TypeError as error:
            record.problem = record.problem or str(error)

    def outcomes(self, record: Record, made: Cells | list[Cells]) -> list[Outcome]:
        """For a record's new cells, or for the rows that it becomes."""
        try:
            if self.form == "files":
                return [self._as_file(record, made)]
            return [Part(record, self._part(record, made), not self._replaces_kept_cells(made))]
        except (TypeError, InputError) as error:
            return [Rejection(record, str(error))]

    def _part(self, record: Record, made: Cells | list[Cells]) -> bytes:
        if self.form == "shards" or type(made) is list:
            made = self._with_kept_cells(record, made)
        return cells.dumps(made)

    def _replaces_kept_cells(self, made: Cells | list[Cells]) -> bool:
        rows = made if isinstance(made, list) else [made]
        return any(name in row for name in self.keep_columns for row in rows)

    def without_kept_cells(self, data: Sequence[str], /) -> Sequence[str]:
        count = self.parameter_count()
        return [orjson.dumps((orjson.loads(each) or [])[:count]).decode() for each in data]

    def reused_part(self, record: Record, part: bytes, kept: Sequence[str] | None, /) -> bytes:
        if kept is None and self.form == "table":
            return part
        made, passed_on = cells.loads(part), () if kept is None else {"id", *kept}
        rows = made if isinstance(made, list) else [made]
        for row in rows:
            for name in passed_on:
                row.pop(name, None)
        return self._part(record, made)

    def holds_array(self, part: bytes, /) -> bool:
        return cells.has_array(part)

    def dropped(self, record: Record, reason: str) -> list[Outcome]:
        return [*self.outcomes(record, []), Note(record, f"{DROPPED}{reason[:200]})")]

    def _as_file(self, record: Record, made: Cells | list[Cells]) -> Outcome:
        if isinstance(made, list):
            if made:
                raise InputError("it gave a list of rows. Name a table or shards as --output")
            return Omission(record)
        content = self.file_content(self._output.suffix.lower(), made)
        return Artifact(record, path_for(self._output.name, record.key), content)

    def file_content(self, suffix: str, made: Cells) -> bytes:
        return file_content(suffix, made)

    def _with_kept_cells(self, record: Record, made: Cells | list[Cells]) -> Cells | list[Cells]:
        id_ = "id" if self.form == "shards" else self.id_column or "id"
        if any(id_ in row for row in (made if isinstance(made, list) else [made])):
            raise InputError(f'it gave a column "{id_}", which names the rows. Call it otherwise')
        if self.form != "shards":
            return made
        names = [*self.keep_columns, "id"]
        stored = record.data[self.parameter_count() :]
        kept = {n: _KEPT.argument(c, record.files, []) for n, c in zip(names, stored, strict=False)}
        kept = {name: with_its_bytes(cell) for name, cell in kept.items()} if record.files else kept
        if isinstance(made, dict):
            return ({"id": kept.pop("id")} if "id" in kept else {}) | kept | made
        kept.pop("id", None)
        return [kept | row for row in made]

    def parameter_count(self) -> int:
        """How many of a record's cells are arguments."""
        raise NotImplementedError

    def gather(self, path: str, members: Members, /) -> Iterator[bytes]:
        from . import tables, webdataset

        if self.form == "shards":
            format_ = tables if self.shard_format == "parquet" else webdataset
            return format_.write_shard(members, self.as_text)
        table = self.open_input()
        return tables.write_table(path, members, table, self._columns(table), self.as_text)

    def ungather(self, shard: Path, /) -> Iterable[Member]:
        return self.read_back(shard, None)

    def read_back(self, shard: Path, layout: str | None, /) -> Iterable[Member]:
        from . import tables

        return tables.read_back(shard, layout)

    def shard_label(self, shard: Path, /) -> str | None:
        from . import tables

        return tables.label_and_layout(shard)[0] or None

    def adoptable_records(self, table: Path, /) -> Iterator[Record | None]:
        from .adopting import sure_records

        opened = TableOpener().open(table)
        columns, header = self._columns(opened), opened.header([])
        for index, parameter in enumerate(self.parameters(opened)):
            # The table of a folder has the paths of its images or recordings.
            if parameter.media and "path" in header and not holds_all([columns[index]], header):
                columns[index] = Column("path", by_reference=True)
        listed = self._records(opened, columns, self._number_columns(opened), None)
        return sure_records(
            table, listed, columns, self.as_text, has_fixed_types=self.has_fixed_types
        )

    def made_columns(self) -> Sequence[str] | None:
        return None

    def cells_in(self, parts: Sequence[bytes]) -> list[Cells | list[Cells]]:
        """As `made_cells`, for many parts at once."""
        made = cells.loads(b"[%b]" % b",".join(parts))
        for each in made if self.form == "shards" else ():
            if isinstance(each, dict):
                self.without_own_id(each)
        return made

    def without_own_id(self, made: Cells) -> Cells:
        if self.form == "shards":
            made.pop("id", None)  # A shard's part has it only to keep its type.
        return made

    def made_cells(self, part: bytes | None, files: Sequence[Path], /) -> Cells | list[Cells]:
        if part is not None:
            return self.cells_in([part])[0]
        if files and files[0].suffix.lower() == ".json":
            return json.loads(files[0].read_bytes())
        return {self.name: files[0]} if files else []


class ChoosesFormat(RowTask):
    """Apart from RowTask, since a user's function may have an option of this name."""

    format: Annotated[Literal["parquet", "webdataset"], Tuning] = "parquet"
    """That of shards. webdataset gives tars, with images, audio and arrays as members."""

    @property
    def shard_format(self) -> str:
        return self.format


_KEPT = Parameter("kept")
