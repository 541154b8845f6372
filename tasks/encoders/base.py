"""What t5-encode and embed share: their options, records from tables, and files or shards."""

import dataclasses
import functools
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, cast

import numpy as np
import orjson
from pydantic import PositiveFloat, PositiveInt, model_validator

from ...storage.inputs.table import Table
from ...storage.inputs.tables import cell_text, why_not_text
from ...storage.sql.address import is_sql
from .. import (
    Artifact,
    Column,
    Device,
    InputError,
    JobError,
    Member,
    Members,
    Note,
    Outcome,
    Part,
    Record,
    Revision,
    Skipped,
    Source,
    Tuning,
)
from ..models import Deferred
from ..reading import ReadsTables, image_in
from . import cells, parquet_shards, safetensors_shards, webdataset_shards
from .parts import PartFormat, SaveDtype, narrowed, widened
from .shard_columns import ShardColumns

_PRECISION_SAMPLE = 16
_FORMATS = {
    "parquet": parquet_shards,
    "webdataset": webdataset_shards,
    "safetensors": safetensors_shards,
}
_AGREEMENT = {"fp32": 1e-3, "tf32": 0.02, "bf16": 0.1}
_ROUNDING = {"float32": 0, "float16": 2**-10, "bfloat16": 2**-7}


class EncoderTask(ReadsTables):
    batch_size = 32_768  # Time, tokens and bytes bound a batch well before this does.
    gathers_side_by_side = True
    keeps_rows = True
    is_pure = True
    finds_repeats = True  # Reading another shard for one row would cost more than computing it.
    parts_ignore_keys = True
    column: ClassVar[str]
    """Of the arrays in a shard."""
    suffix: ClassVar[str]

    revision: Revision = None
    device: Device = "auto"
    precision: Literal["fp32", "tf32", "bf16"] = "fp32"
    """tf32 and bf16 are faster on a GPU, and are first compared with fp32."""
    tolerance: Annotated[PositiveFloat, Tuning] = 0.1
    """The relative error of any one vector beyond which a job refuses tf32 or bf16."""
    format: Literal["files", "parquet", "webdataset", "safetensors"] = "files"
    """One file per record, or shards of one of these kinds."""
    save_dtype: SaveDtype = "float32"
    """The type in which arrays are saved. Only safetensors has bfloat16."""
    keep_columns: Annotated[tuple[str, ...], Tuning] = ()
    """Columns of the input to carry into the shards."""
    string_ids: Annotated[bool, Tuning] = False
    """Save ids as text in new shards, even if they are integers."""
    shard_size: Annotated[PositiveInt, Tuning] = 2048
    """Records per new shard."""

    @model_validator(mode="after")
    def _check_saving(self) -> Self:
        if is_sql(getattr(self, "output", None)):
            if self.format not in ("files", "parquet"):
                raise InputError(f"A SQL table has no --format {self.format}. Leave that out.")
            vars(self)["format"] = "parquet"
        if self.save_dtype == "bfloat16" and self.format != "safetensors":
            raise InputError(
                f"--format {self.format} has no bfloat16. "
                "Pass --format safetensors, or --save-dtype float16."
            )
        if self.keep_columns and self.format == "files":
            raise InputError("--keep-columns needs shards. Pass --format parquet, or another.")
        if taken := {"id", self.column} & set(self.keep_columns):
            raise InputError(
                f'Shards have a column "{min(taken)}" anyway. Leave it out of --keep-columns.'
            )
        return self

    def file_bytes(self, array: np.ndarray) -> bytes:
        raise NotImplementedError

    @functools.cached_property
    def _part_format(self) -> PartFormat:
        return PartFormat(self.column, self.save_dtype, bool(self.keep_columns))

    @functools.cached_property
    def _columns(self) -> ShardColumns:
        fixed = {"format": self.format, "--save-dtype": self.save_dtype}
        kept = list(dict.fromkeys(self.keep_columns))
        return ShardColumns(fixed, kept, string_ids=self.string_ids)

    def source(
        self, path: Path, read: Callable[[], Iterable[Record | Skipped]], *, is_table: bool = True
    ) -> Source:
        source = Source(str(path), read, path if is_table else None)
        if self.format == "files":
            return source
        if not is_table:
            self._columns.add_files(path)
        name, schema = "part-{}" + _FORMATS[self.format].SUFFIX, self._columns.schema
        return dataclasses.replace(
            source, gathered_into=name, shard_size=self.shard_size, schema=schema
        )

    def key_prefix(self, path: Path) -> str:
        """Keeps apart the file names of several inputs."""
        return f"{path.name}/" if len(getattr(self, "input", ())) > 1 else ""

    def outputs_of(self, key: str) -> Sequence[str] | None:
        return (key + self.suffix,) if self.format == "files" else None

    def table_source(self, table: Path | Table, text: Column, id_: Column) -> Source:
        """`text` is taken by reference if it holds images."""
        table = table if isinstance(table, Table) else self.table_file(table)
        columns = [text, dataclasses.replace(id_, is_id=True)]
        self._columns.add_table(table, *columns)
        read = functools.partial(self._records_of, table, *columns)
        saving = self.source(table.path, read)
        return Source.of_table(
            table,
            self._columns.wanted(table, columns),
            read,
            numbered=table.format != "files",
            gathered_into=saving.gathered_into,
            shard_size=saving.shard_size,
            schema=saving.schema,
        )

    def _records_of(
        self, table: Table, text_column: Column, id_column: Column
    ) -> Iterator[Record | Skipped]:
        suffix, columns = self.suffix if self.format == "files" else None, self._columns
        kind, id_problem = table.format, columns.id_problem
        has_lines = kind == "lines" and not table.has_columns([text_column])
        rows = table.rows(columns.wanted_for_records(table, [text_column, id_column]))
        for number, row in enumerate(rows, 1):
            text, key, problem, files = row.values[0], row.values[1], row.problem, ()
            if type(key) is not str:
                if has_lines or (key is None and not id_column.required):
                    key = key or number
                else:
                    key = str(key) if kind == "json" and type(key) is float else cell_text(key)
            if not key or (type(key) is str and key.isspace()):
                key = f"{table.path.name}, record {number}"
                problem = problem or f'its "{id_column.name}" is missing or empty'
            if text_column.by_reference:
                text, files, unfit = None, *image_in(text, text_column, table)
            elif type(text) is str and text and not text.isspace():
                unfit = None
            else:
                text, unfit = _text_in(text, text_column)
            data, problem = text, problem or unfit
            if columns.kept:
                kept, unfit = columns.cells_of(row, files := list(files))
                data, problem = [text, *kept], problem or unfit
            outputs, weight = (f"{key}{suffix}",) if suffix else None, len(text or "")
            yield Record(
                cast(str, key), data, outputs, weight, row.line, files, problem or id_problem(key)
            )
        yield from table.skipped()

    def encode_result(self, record: Record, value: np.ndarray, /) -> Iterable[Outcome]:
        return [self._saving(record, self._content(record, value))]

    def _content(self, record: Record, array: np.ndarray) -> bytes:
        array = narrowed(array, self.save_dtype)
        if self.format == "files":
            return self.file_bytes(array)
        return self._part(record, array)

    def _part(self, record: Record, array: np.ndarray) -> bytes:
        if not self.keep_columns:
            return self._part_format.pack(array, b"")
        kept = [cells.resolve(cell, record.files) for cell in record.data[1:]]
        return self._part_format.pack(array, orjson.dumps(kept))

    def without_kept_cells(self, data: Sequence[str], /) -> Sequence[str]:
        if not self.keep_columns:
            return data
        return [orjson.dumps((orjson.loads(each) or [None])[0]).decode() for each in data]

    def reused_part(self, record: Record, part: bytes, kept: Sequence[str] | None, /) -> bytes:
        return self._part(record, self._part_format._replace(has_cells=bool(kept)).array(part))

    def holds_array(self, part: bytes, /) -> bool:
        return True

    def _saving(self, record: Record, content: bytes | Callable[[], bytes]) -> Outcome:
        if self.format == "files":
            return Artifact(record, record.key + self.suffix, content)
        return Part(record, content)

    def check_precision(
        self,
        checked: set[Any],
        encode: Callable[[Any, str], Sequence[Deferred]],
        sample: Sequence[Any],
        record: Record,
    ) -> Iterator[Note]:
        """Before a child's first batch of a job, compare a sample with fp32."""
        if self.precision == "fp32" or (job := repr(self.options())) in checked:
            return
        sample = sample[:_PRECISION_SAMPLE]
        pairs = zip(encode(sample, "fp32"), encode(sample, self.precision), strict=True)
        errors = [
            np.linalg.norm(low() - exact(), axis=-1) / np.linalg.norm(exact(), axis=-1)
            for exact, low in pairs
        ]
        error = float(np.max([np.max(each) for each in errors]))
        if not error <= self.tolerance:
            raise JobError(
                f"{self.precision} differs from fp32 by {error:.2g} on a sample, which is beyond "
                f"--tolerance {self.tolerance:g}. Use --precision fp32, or raise the tolerance."
            )
        checked.add(job)
        yield Note(
            record,
            f"sampled records on which {self.precision} is within {error:.2%} of fp32",
            len(sample),
        )

    def gather(self, path: str, members: Iterator[Member], /) -> Iterator[bytes]:
        if not isinstance(members, Members):  # A subclass has put members of its own in between.
            members = Members(list(members).__iter__)
        return _FORMATS[self.format].write(members, self._part_format)

    def ungather(self, shard: Path, /) -> Iterable[Member]:
        return _FORMATS[self.format].read(shard, self._part_format)

    def shard_label(self, shard: Path, /) -> str | None:
        return _FORMATS[self.format].label(shard)

    def made_columns(self) -> Sequence[str]:
        return [self.column]

    def made_cells(self, part: bytes | None, files: Sequence[Path], /) -> dict[str, Any]:
        """The path of its file, or else its array."""
        if part is None:
            return {self.column: files[0]}
        array = self._part_format.array(part)
        return {self.column: widened(array) if self.save_dtype == "bfloat16" else array}

    def agrees(self, theirs: bytes, ours: bytes, /) -> bool:
        if self.format == "files":
            arrays = [array_in(content) for content in (theirs, ours)]
        elif self._part_format.split(theirs)[1] == self._part_format.split(ours)[1]:
            arrays = [widened(self._part_format.array(part)) for part in (theirs, ours)]
        else:
            return False
        bounds = _ROUNDING[self.save_dtype], _AGREEMENT[self.precision]
        return arrays[0].shape == arrays[1].shape and np.allclose(arrays[0], arrays[1], *bounds)

    def saved_bytes(self, values: float) -> int:
        return int(values * (4 if self.save_dtype == "float32" else 2))


def _text_in(cell: Any, column: Column) -> tuple[str, str | None]:
    """And what is wrong with it."""
    text, problem = cell_text(cell), why_not_text(cell, column)
    if text and not text.isspace():
        return text, problem
    return "", problem or f'its "{column.name}" is null or empty'


def text_of(record: Record) -> str:
    """Kept cells follow the text."""
    return record.data[0] if type(record.data) is list else record.data


def is_image(record: Record) -> bool:
    """A text has files too, if it keeps a column of them."""
    return bool(record.files) and not text_of(record)


def array_in(content: bytes) -> np.ndarray:
    """Of an .npy or .npz file."""
    found = np.load(io.BytesIO(content))
    return found if isinstance(found, np.ndarray) else found["arr_0"]


def distinct(batch: list[Record]) -> tuple[list[list[Record]], list[Any]]:
    """The records of each distinct input, and its decoded value. Repeats are computed once."""
    groups: dict[Any, list[Record]] = {}
    values = []
    for record in batch:
        same = groups.setdefault(record.path if is_image(record) else text_of(record), [])
        same.append(record)
        if len(same) == 1:
            values.append(record.decoded)
    return list(groups.values()), values
