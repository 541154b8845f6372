"""embed: one vector per text or image, from any transformers encoder."""

import functools
import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np

from ...storage.formats.tables import is_table_name, names_a_file
from ...storage.inputs.columns import holds_all
from ...storage.inputs.folders import FileTable
from ...storage.inputs.images import open_rgb
from ...storage.inputs.table import Table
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
)
from ..models.devices import choose_device
from ..models.pins import read_settings
from ..reading import ReadsImages, media_column
from .base import EncoderTask, array_in, distinct, is_image, text_of
from .embed_inputs import Choices, EmbedInputs, is_for_sentence_transformers, load_inputs

if TYPE_CHECKING:
    from .bert_onnx import BertEmbedder
    from .embedder import Embedder

    Loaded = Embedder | BertEmbedder

_NPY_HEADER_BYTES = 128


class Embed(EncoderTask, ReadsImages):
    """Save one embedding per text or image, pooled and normalised as the checkpoint declares."""

    column = "embedding"
    reads_rows = True
    suffix = ".npy"

    input: tuple[Path, ...]
    """Tables, texts or images: files, folders, patterns or hf://datasets/owner/name."""
    output: Path
    """The folder to write to."""
    model: Model = "sentence-transformers/all-MiniLM-L6-v2"
    """A hub name or a folder."""
    text_column: Annotated[str, Input] = "text"
    """The column to embed."""
    image_column: Annotated[str | None, Input] = None
    """A column of images, or of their paths, to embed in its place."""
    id_column: Annotated[str | None, Input] = None
    """The column that names each output. By default "id", or else the row's number."""
    prefix: str | None = None
    """Put before each text, such as "query: ". By default, the checkpoint's own prompt."""
    pooling: Literal["mean", "cls", "max", "lasttoken", "pooler"] | None = None
    """By default the checkpoint's; where it declares none, the mean, or for images its pooler."""
    normalize: bool | None = None
    """Scale to length 1. By default, as the checkpoint does."""
    trust_remote_code: bool = False
    """Run the code that comes with the model."""

    def sources(self) -> Iterable[Source]:
        if names_a_file(self.output):
            raise InputError(f"--output {self.output} names a file. Name a folder to write to.")
        if self.format == "files" and is_table_name(self.output.name) and not self.output.is_dir():
            raise InputError(
                f"--output {self.output} names a table. Name a folder, and for Parquet shards in "
                "it pass --format parquet."
            )
        id_ = Column(self.id_column or "id", "--id-column", required=bool(self.id_column))
        is_for_texts = self.text_column != "text"
        opener = self.opener("image", insists=not (is_for_texts or self.image_column))
        sources = []
        for path, table in opener.open_each(sorted(self.input)).items():
            if isinstance(table, FileTable):
                table.prefix = self.key_prefix(path) if table.path == path else ""
                id_of_file = Column("id", id_.flag)
                sources.append(self.table_source(table, self._column_in(table), id_of_file))
            else:
                column = self._column_in(table)
                sources += [self.table_source(part, column, id_) for part in table.parts]
        return sources

    def _column_in(self, table: Table) -> Column:
        """Texts, unless the table has images alone."""
        text, name = Column(self.text_column, "--text-column"), self.image_column
        if isinstance(table, FileTable):
            if self.text_column != "text" and table.has_metadata:
                return text
            return Column("image", by_reference=True) if table.kind == "image" else Column("text")
        has_images = not name and self.text_column == "text" and table.media_columns("image")
        if has_images and not holds_all([text], table.header([])):
            name = media_column(table, "image", "image", "--image-column")
        return Column(name, "--image-column", by_reference=True) if name else text

    def load_key(self) -> Any:
        return [self.device, self.pooling, self.normalize, self.trust_remote_code, self.precision]

    def load(self) -> "Loaded":
        folder = Path(self.model)
        choices = Choices(self.pooling, self.normalize, self.trust_remote_code)
        if self.precision == "fp32" and choose_device(self.device) == "cpu":
            from .bert_onnx import open_embedder

            if quick := open_embedder(folder, choices):
                return quick
        if is_for_sentence_transformers(folder):
            from .sentence_embedder import SentenceEmbedder as Kind
        else:
            from .vision_embedder import VisionEmbedder as Kind
        return Kind(folder, self.device, choices)

    @functools.cached_property
    def _inputs(self) -> EmbedInputs:
        return load_inputs(Path(self.model), self.trust_remote_code)

    def decode_records(self, records: list[Record], /) -> list[Any]:
        """An image comes with the notes about it."""
        texts = [text_of(record) for record in records if not is_image(record)]
        tokenized = iter(self._inputs.tokenize(texts, self.prefix) if texts else ())
        return [self._image(record) if is_image(record) else next(tokenized) for record in records]

    def _image(self, record: Record) -> tuple[Any, list[str]] | Rejection:
        try:
            opened = open_rgb(record.path, background=self.background, stretch=self.stretch_levels)
        except InputError as error:
            return Rejection(record, str(error))
        return self._inputs.image(opened.image), [*opened.corrections, *opened.doubts]

    def process(self, model: "Loaded", batch: list[Record], /) -> Iterator[Outcome]:
        if texts := [record for record in batch if not is_image(record)]:
            groups, values = distinct(texts)
            own = model.own_tokens([text_of(records[0]) for records in groups], self.prefix)
            encode = functools.partial(model.encode_texts, prefix=self.prefix)
            yield from self._results(model, encode, groups, own or values)
            for records, text in zip(groups, own or values, strict=True):
                if text.was_cut:
                    note = f"texts cut at the model's {len(text.tokens)} tokens"
                    yield from (Note(record, note) for record in records)
        if images := list(filter(is_image, batch)):
            groups, values = distinct(images)
            pixels = [image for image, _ in values]
            yield from self._results(model, model.encode_images, groups, pixels)
            yield from (Note(record, note) for record in images for note in record.decoded[1])

    def _results(
        self, model: "Loaded", encode: Any, groups: list[list[Record]], inputs: list[Any]
    ) -> Iterator[Outcome]:
        yield from self.check_precision(model.checked, encode, inputs, groups[0][0])
        for records, vector in zip(groups, encode(inputs, self.precision), strict=True):
            for record in records:
                yield Result(record, vector)

    def file_bytes(self, array: np.ndarray) -> bytes:
        np.save(buffer := io.BytesIO(), array)
        return buffer.getvalue()

    def fits(self, model: "Loaded", record: Record, file: Path, /) -> bool:
        vector = array_in(file.read_bytes())
        return (
            vector.ndim == 1 and vector.dtype == self.save_dtype and bool(np.isfinite(vector).all())
        )

    def expected_bytes(self, record: Record, /) -> int | None:
        config = read_settings(Path(self.model, "config.json"))
        width = config.get("text_config", config).get("hidden_size")
        return width and self.saved_bytes(width) + _NPY_HEADER_BYTES
