"""transcribe."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import PositiveInt

from ...common.errors import require_extra
from ...storage.inputs.table import Table
from .. import Device, Input, InputError, JobError, Model, Note, Outcome, Record, Revision
from ..contract.task import Cells
from ..ct2.converter import Quantization, cached_conversion, is_converted
from ..models.devices import choose_device
from ..models.pins import read_settings
from ..rows.base import RowTask
from ..rows.parameters import Parameter
from .features import RATE, log_mel
from .subtitles import SUFFIXES, transcript_file
from .whisper import Choices, Recording, Whisper

_AUDIO = Parameter("audio", "audio", may_be_null=False)
_COLUMNS = ("text", "language", "duration", "segments")
_DOUBTFUL = "transcripts that the model was unsure of, or in which it repeats itself"


class Transcribe(RowTask):
    """Turn speech into text with Whisper, with its language, duration and timed segments."""

    batch_size = 256
    has_fixed_types = True

    model: Model = "openai/whisper-small"
    """A transformers model, which is converted on first use; or a converted folder."""
    revision: Revision = None
    audio_column: Annotated[str | None, Input] = None
    """A column of audio, or of paths. By default, the table's only one."""
    language: str | None = None
    """A code such as en or de. By default it is detected for each recording."""
    to_english: bool = False
    """Translate the speech into English."""
    beam_size: PositiveInt = 5
    """1 is greedy search."""
    quantization: Quantization | None = None
    """The type to compute in. By default int8 on the CPU, and the fastest on a GPU."""
    device: Device = "auto"

    def parameters(self, table: Table) -> Sequence[Parameter]:
        return [_AUDIO]

    def parameter_count(self) -> int:
        return 1

    def open_input(self) -> Table:
        if self.form == "files" and self._suffix not in (*SUFFIXES, ".json"):
            raise InputError(f"--output {self.output} must end in .txt, .srt, .vtt or .json.")
        return self.opener("audio", insists=not self.audio_column).open_all(self.input)

    @property
    def _suffix(self) -> str:
        return self._output.suffix.lower()

    @property
    def _choices(self) -> Choices:
        return Choices(self.language, self.to_english, self.beam_size)

    def load_key(self) -> Any:
        return [self.quantization, self.device]

    def load(self) -> Whisper:
        require_extra("audio", "av", "ctranslate2", needed_for=self.name)
        folder, config = Path(self.model), read_settings(Path(self.model, "config.json"))
        if config.get("model_type") != "whisper" and "suppress_ids" not in config:
            raise InputError(f"--model {folder} is no Whisper model. Try openai/whisper-small.")
        if not is_converted(folder):
            folder = cached_conversion(folder, self.quantization or "int8")
        if not (tokenizer := folder / "tokenizer.json").is_file():
            raise InputError(f"{folder} has no tokenizer.json. Copy in the original model's.")
        return Whisper(folder, tokenizer, choose_device(self.device), self.quantization)

    @functools.cached_property
    def _bands(self) -> int:
        return read_settings(Path(self.model, "preprocessor_config.json")).get("feature_size", 80)

    def decode_record(self, record: Record, /) -> Recording:
        samples = _AUDIO.argument(record.data[0], record.files, []).samples
        return Recording(samples, log_mel(samples, self._bands) if len(samples) else None)

    def process(self, model: Whisper, batch: list[Record], /) -> Iterator[Outcome]:
        try:
            model.check(self._choices)
        except InputError as error:
            raise JobError(str(error)) from error
        model.transcribe([record.decoded for record in batch], self._choices)
        for record in batch:
            yield from self.outcomes(record, _transcript(record.decoded))
            if record.decoded.is_doubtful:
                yield Note(record, _DOUBTFUL)
            if not record.decoded.segments:
                yield Note(record, "recordings without speech")

    def file_content(self, suffix: str, made: Cells) -> bytes:
        if suffix in SUFFIXES:
            return transcript_file(suffix, made).encode()
        return super().file_content(suffix, made)

    def made_columns(self) -> Sequence[str] | None:
        if self.form == "files" and self._suffix != ".json":
            return ["text" if self._suffix == ".txt" else self.name]
        return _COLUMNS

    def made_cells(self, part: bytes | None, files: Sequence[Path], /) -> Cells | list[Cells]:
        if files and self._suffix == ".txt":
            return {"text": files[0].read_bytes().decode().removesuffix("\n")}
        return super().made_cells(part, files)


def _transcript(recording: Recording) -> Cells:
    segments = recording.segments
    return {
        "text": "".join(segment["text"] for segment in segments).strip(),
        "language": recording.language if segments else None,
        "duration": round(len(recording.samples) / RATE, 3),
        "segments": [segment | {"text": segment["text"].strip()} for segment in segments],
    }
