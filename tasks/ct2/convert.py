"""ct2-convert."""

from collections.abc import Iterator
from pathlib import Path

from ...storage.paths import is_url
from .. import Folder, InputError, Model, Note, Outcome, Record, Revision, Task
from .converter import (
    MARK_FILE,
    Quantization,
    convert,
    is_converted,
    require_apart,
    require_ctranslate2,
)


class Ct2Convert(Task):
    """Convert a transformers model to a CTranslate2 folder, with its tokenizer."""

    queue = "cpu"

    model: Model
    """A hub name or a folder. It is only read."""
    revision: Revision = None
    output: Path
    """The folder to make."""
    quantization: Quantization = "int8"
    """The type of the weights."""

    def output_folder(self) -> Path:
        return self.output.parent

    def records(self) -> Iterator[Record]:
        self._check_paths()
        yield Record(self.output.name, outputs=[self.output.name])

    def _check_paths(self) -> None:
        output = self.output
        if is_url(output):
            raise InputError(
                "Object storage cannot replace a folder in one step. Give a local --output."
            )
        require_apart(output, self.model)
        if is_converted(Path(self.model)):
            raise InputError(f"{self.model} is converted already. Name the transformers model.")
        is_free = not output.exists() or (output.is_dir() and not any(output.iterdir()))
        if not (is_free or (output / MARK_FILE).is_file()):
            raise InputError(
                f"{output} exists, and batchmill did not make it. Choose another --output."
            )

    def load(self) -> None:
        require_ctranslate2(self.name)

    def process(self, model: None, batch: list[Record], /) -> Iterator[Outcome]:
        (record,), repairs = batch, []
        self._check_paths()

        def build(folder: Path) -> None:
            repairs.extend(convert(Path(self.model), folder, self.quantization))

        yield Folder(record, self.output.name, build)
        yield from (Note(record, repair) for repair in repairs)
