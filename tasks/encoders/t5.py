"""t5-encode: captions to the hidden states of a T5 encoder."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Protocol, Self

import numpy as np
from pydantic import PositiveInt, model_validator

from ...storage.formats.npz import npz_bytes
from ...storage.inputs.table import Table
from ...storage.inputs.tables import suffix_of
from ...storage.paths import is_clutter, require_folder
from .. import (
    Column,
    Input,
    InputError,
    Model,
    Note,
    Outcome,
    Record,
    Rejection,
    Result,
    Source,
    Tuning,
)
from ..models.devices import choose_device
from ..models.loading import kept_while_unchanged
from ..models.pins import read_settings
from ..models.tokenizing import UNKNOWN_CHARACTERS, load_tokenizing
from .base import EncoderTask, array_in, distinct, text_of
from .batching import Started, Tokens

_CHARS_PER_TOKEN = 4.2
_MOST_CHARS_PER_TOKEN = 100
_DEFLATED_SHARE = 0.93


class Encoder(Protocol):
    width: int

    def start(self, texts: Sequence[Tokens], precision: str) -> Started:
        """For the states of each text, as (tokens, width). This itself does not block."""
        ...


class _Started(NamedTuple):
    records: list[list[Record]]
    """Those of each distinct text."""
    texts: list[Tokens]
    finish: Started


_tokenizing_in = kept_while_unchanged(load_tokenizing)


class LoadedT5:
    def __init__(self, folder: Path, encoder: Encoder) -> None:
        tokenizing = _tokenizing_in(folder)
        self.tokenize, self.unknown_id = tokenizing.encode, tokenizing.unknown_id
        self.encoder = encoder
        self.checked: set[Any] = set()


class T5Encode(EncoderTask):
    """Save the T5 encoder states of each caption as <id>.npz."""

    name = "t5-encode"
    reads_rows = True
    column = "states"
    suffix = ".npz"

    save_dir: Path | None = None
    """A folder whose jsons/*.json are read, and whose t5/ is written."""
    input: tuple[Path, ...] = ()
    """Tables, or folders or patterns of them, in place of --save-dir."""
    output: Path | None = None
    """The folder to write to."""
    id_column: Annotated[str, Input] = "segment_id"
    """The column that names each output."""
    text_column: Annotated[str, Input] = "caption"
    """The column to encode."""
    model: Model = "google/flan-t5-large"
    """A hub name or a folder."""
    max_tokens: Annotated[PositiveInt, Tuning] = 4096
    """A longer caption fails. None is ever truncated."""
    runtime: Annotated[Literal["auto", "transformers"], Tuning] = "auto"
    """auto takes a faster forward pass of our own, where that covers the model."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.save_dir) == bool(self.input) or (self.input and not self.output):
            raise InputError(
                "Give either --save-dir FOLDER, or --input FILE... and --output FOLDER."
            )
        return self

    def output_folder(self) -> Path:
        return self.output or (self.save_dir or Path()) / "t5"

    def sources(self) -> Iterable[Source]:
        columns = Column(self.text_column, "--text-column"), Column(self.id_column, "--id-column")
        tables = map(self.opener().open, self._tables())
        return [self._source(part, *columns) for table in tables for part in table.parts]

    def _source(self, table: Table, text: Column, id_: Column) -> Source:
        is_step = table.format == "step" and id_.name not in table.header([])
        if (is_step or table.format in ("files", "tar")) and id_.name == "segment_id":
            id_ = Column("id", id_.flag)
        if table.format == "files":
            text = Column("text", text.flag)
        return self.table_source(table, text, id_)

    def _tables(self) -> list[Path]:
        if not self.save_dir:
            return sorted(self.input)
        require_folder(self.save_dir, "--save-dir")
        folder = self.save_dir / "jsons"
        listed = folder.iterdir() if folder.is_dir() else ()
        tables = [
            path for path in listed if suffix_of(path) == "json" and not is_clutter(path.name)
        ]
        if not tables:
            raise InputError(f"{folder} holds no .json file. Check --save-dir.")
        return sorted(tables)

    def load_key(self) -> Any:
        return [self.device, self.runtime, self.precision]

    def load(self) -> LoadedT5:
        folder = Path(self.model)
        config = read_settings(folder / "config.json")
        if "t5" not in config.get("model_type", ""):
            raise InputError(
                f'--model is a "{config.get("model_type")}" model, not a T5. For others, use embed.'
            )
        is_auto = self.runtime == "auto"
        is_plain = self.precision != "bf16" and choose_device(self.device) == "cpu"
        if is_auto and is_plain:
            from . import t5_onnx

            if encoder := t5_onnx.open_encoder(folder, config):
                return LoadedT5(folder, encoder)
        from . import t5_torch

        may_fuse = is_auto and not is_plain
        return LoadedT5(
            folder, t5_torch.open_encoder(folder, self.device, self.precision, may_fuse=may_fuse)
        )

    @functools.cached_property
    def _tokenize(self) -> Callable[[list[str]], list[list[int]]]:
        return _tokenizing_in(Path(self.model)).encode

    def decode_records(self, records: list[Record], /) -> Iterator[Tokens | Rejection]:
        longest = self.max_tokens * _MOST_CHARS_PER_TOKEN  # A longer text is not tokenized whole.
        tokenized = self._tokenize([text_of(record)[:longest] for record in records])
        reason = f"its caption has over {self.max_tokens:,} tokens. Raise --max-tokens"
        for record, tokens in zip(records, tokenized, strict=True):
            fits = len(tokens) <= self.max_tokens and len(text_of(record)) <= longest
            yield tokens if fits else Rejection(record, reason)

    def prepare(self, model: LoadedT5, batch: list[Record], /) -> _Started:
        records, texts = distinct(batch)
        return _Started(records, texts, model.encoder.start(texts, self.precision))

    def process(self, model: LoadedT5, started: _Started, /) -> Iterator[Outcome]:
        yield from self.check_precision(
            model.checked,
            lambda sample, precision: model.encoder.start(sample, precision)(),
            started.texts,
            started.records[0][0],
        )
        computed = zip(started.records, started.texts, started.finish(), strict=True)
        for records, tokens, states in computed:
            for record in records:
                yield Result(record, states)
                if model.unknown_id in tokens:
                    yield Note(record, UNKNOWN_CHARACTERS)

    def file_bytes(self, array: np.ndarray) -> bytes:
        return npz_bytes(array[None])

    def fits(self, model: LoadedT5, record: Record, file: Path, /) -> bool:
        states = array_in(file.read_bytes())
        shape = (1, len(model.tokenize([text_of(record)])[0]), model.encoder.width)
        return (
            states.shape == shape
            and states.dtype == self.save_dtype
            and bool(np.isfinite(states).all())
        )

    def expected_bytes(self, record: Record, /) -> int | None:
        width = read_settings(Path(self.model, "config.json")).get("d_model")
        tokens = record.weight / _CHARS_PER_TOKEN + 1
        return width and self.saved_bytes(tokens * width * _DEFLATED_SHARE)
