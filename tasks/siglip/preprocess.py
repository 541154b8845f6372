"""The task."""

import functools
import string
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import model_validator

from ...common.errors import require_extra
from ...storage.inputs.datasets import TableOpener
from ...storage.inputs.images import Opened, open_rgb
from ...storage.inputs.tables import cell_text
from ...storage.paths import require_file
from .. import (
    Artifact,
    Column,
    Encoding,
    Input,
    InputError,
    Note,
    Outcome,
    Preprocessor,
    Record,
    Rejection,
    Result,
    Revision,
    Skipped,
    Source,
)
from ..models.loading import load_tokenizer
from ..models.pins import read_settings
from ..models.pixels import Pixels
from ..reading import ReadsImages, image_in, media_column
from .class_names import read_class_names

_TEXT_FILE = "IMAGENET_CLASSNAMES_10000.bin"
_PROMPT_TOKENS = 64
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


class SiglipPreprocess(ReadsImages):
    """Save images and class prompts as the raw tensors that a SigLIP model takes."""

    queue = "cpu"
    batch_size = 64

    data_dir: Path
    """A folder of images, whose sub-folders are kept; or a dataset that has images."""
    image_save_dir: Path
    """Gets <name up to its first dot>.bin for each image."""
    text_save_dir: Path | None = None
    """Gets IMAGENET_CLASSNAMES_10000.bin."""
    classnames_file: Path | None = None
    """A dict literal, a JSON list or object, or one name per line."""
    pytorch_ckpt_path: Preprocessor = "google/siglip-base-patch16-224"
    """A hub name or a folder. Its weights are not needed."""
    revision: Revision = None
    template: str = "This is a photo of {}."
    """The prompt, with {} for the class."""
    canonical_text: bool = False
    """Lower-case the prompts and drop punctuation, as in SigLIP2's training."""
    full_names: Annotated[bool, Input] = False
    """Name a.1.jpg's tensor a.1.jpg.bin, not a.bin."""
    raw_pixels: bool = False
    """Ignore EXIF rotation and transparency, and let 16-bit images turn white."""
    fast_resize: bool = False
    """Resize with SIMD. A value may then be off by 2 of its 255 levels."""
    encoding: Encoding = None
    image_column: Annotated[str | None, Input] = None
    """Of a dataset. By default, its only column of images."""
    id_column: Annotated[str | None, Input] = None
    """The column of a dataset that names each tensor. By default "id", or else the row's number."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.text_save_dir) != bool(self.classnames_file):
            raise InputError("Give --text-save-dir and --classnames-file together, or neither.")
        if "{}" not in self.template:
            raise InputError(
                f'--template "{self.template}" has no place for the class. Put in {{}}.'
            )
        return self

    def output_folder(self) -> Path:
        return self.image_save_dir

    def sources(self) -> Iterable[Source]:
        advice = "Rename one of them" if self.full_names else "Pass --full-names, or rename one"
        images = Source(str(self.data_dir), self._images, on_clash=advice)
        if not (file := self.classnames_file):
            return [images]
        require_file(file, "--classnames-file")
        return [
            Source(str(file), functools.partial(self._classes, file), file, self.text_save_dir),
            images,
        ]

    def _classes(self, file: Path) -> list[Record]:
        return [Record("[class names]", read_class_names(file, self.encoding), [_TEXT_FILE])]

    def _images(self) -> Iterator[Record | Skipped]:
        outputs = tuple(filter(None, [self.image_save_dir, self.text_save_dir]))
        opener = TableOpener(
            self.encoding,
            media="image",
            insists=not self.image_column,
            skip=outputs,
            flag="--data-dir",
        )
        table = opener.open(self.data_dir)
        name = self.image_column or media_column(table, "image", "image", "--image-column")
        image = Column(name or "image", "--image-column", by_reference=True)
        id_ = Column(self.id_column or "id", "--id-column", bool(self.id_column), is_id=True)
        for number, row in enumerate(table.rows([image, id_]), 1):
            key = cell_text(row.values[1]) or str(number)
            if table.format == "files" and not self.full_names:
                folder, slash, name = key.rpartition("/")
                key = folder + slash + name.partition(".")[0]
            files, problem = image_in(row.values[0], image, table)
            yield Record(key, None, [f"{key}.bin"], 0, row.line, files, row.problem or problem)
        yield from table.skipped()

    def load_key(self) -> Any:
        return self.fast_resize

    def load(self) -> Pixels:
        """There is no model to hold, but a checkpoint without a processor is to halt the job."""
        require_extra("images", "PIL", needed_for=self.name)
        try:
            return self._pixels
        except InputError as error:
            raise InputError(f"{error} Check --pytorch-ckpt-path.") from error

    @functools.cached_property
    def _pixels(self) -> Pixels:
        return Pixels(Path(self.pytorch_ckpt_path), fast=self.fast_resize)

    def decode_record(self, record: Record, /) -> Any:
        if not record.files:
            return record.data
        try:
            image, corrections, doubts = self._open(record)
        except InputError as error:
            return Rejection(record, str(error))
        undoable = [f"{text} (--raw-pixels turns that off)" for text in corrections]
        return self._pixels.inputs(image), undoable + doubts

    def _open(self, record: Record) -> Opened:
        return open_rgb(
            record.path,
            raw=self.raw_pixels,
            background=self.background,
            stretch=self.stretch_levels,
        )

    def process(self, model: Pixels, batch: list[Record], /) -> Iterator[Outcome]:
        return (Result(record, record.decoded) for record in batch)

    def encode_result(self, record: Record, value: Any, /) -> Iterator[Outcome]:
        if not record.files:
            yield from self._tokenize(record)
            return
        inputs, notes = value
        yield Artifact(record, f"{record.key}.bin", self._pixels.tensor(inputs))
        yield from (Note(record, text) for text in notes)

    def _tokenize(self, record: Record) -> Iterator[Outcome]:
        """Only the process that gets the class list pays for importing transformers."""
        tokenizer = load_tokenizer(Path(self.pytorch_ckpt_path))
        prompts = [self.template.replace("{}", name) for name in record.data]
        if self.canonical_text:
            prompts = [
                " ".join(prompt.translate(_NO_PUNCTUATION).lower().split()) for prompt in prompts
            ]
        elif "Gemma" in type(tokenizer).__name__:
            advice = "SigLIP2 was trained on lower case without punctuation (--canonical-text)"
            yield Note(record, f"prompts taken as written, though {advice}", len(prompts))
        shape = {"padding": "max_length", "truncation": True, "max_length": _PROMPT_TOKENS}
        ids = np.array(tokenizer(prompts, **shape)["input_ids"], "<i8")
        yield Artifact(record, _TEXT_FILE, ids.tobytes())
        whole = tokenizer(prompts, verbose=False)["input_ids"]
        if cut := sum(len(tokens) > _PROMPT_TOKENS for tokens in whole):
            yield Note(record, f"prompts cut at {_PROMPT_TOKENS} tokens", cut)

    def fits(self, model: Pixels, record: Record, file: Path, /) -> bool:
        """The script's tensor is wrong for an image that needs a correction, so each is opened."""
        if not record.files or file.stat().st_size != self.expected_bytes(record):
            return False
        ours, as_stored = self._open(record).image, open_rgb(record.path, raw=True).image
        return (ours.size, ours.tobytes()) == (as_stored.size, as_stored.tobytes())

    def expected_bytes(self, record: Record, /) -> int | None:
        if not record.files:
            return len(record.data) * _PROMPT_TOKENS * 8
        size = read_settings(Path(self.pytorch_ckpt_path, "preprocessor_config.json")).get("size")
        return (
            size["height"] * size["width"] * 3 * 4
            if isinstance(size, dict) and "width" in size
            else None
        )
