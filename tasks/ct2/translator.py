"""A resident CTranslate2 translator with its tokenizer, and the options that describe one."""

import contextlib
import ctypes
import importlib.util
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import PositiveInt

from ...common.errors import install_hint
from .. import (
    Device,
    Model,
    ModelFiles,
    Revision,
    Tuning,
    WorkerFault,
    thread_count,
)
from ..models.devices import choose_device
from ..models.grouping import groups_of
from ..models.pins import read_settings
from ..reading import ReadsTables
from .converter import Quantization, cached_conversion, is_converted, require_ctranslate2
from .tokens import TranslationTokens, marian_code_in

Pending = Iterator[list[str] | None]
"""Waits for the tokens of each translation in turn. A blank text has None."""

_BATCH_TOKENS = {"cpu": 2048, "cuda": 8192}
# While one lane waits for the host between steps of its search, the others use the GPU.
_GPU_LANES = 3


class TranslationTask(ReadsTables):
    """The options that translate and ct2-benchmark share."""

    model: Model
    """A converted folder; or a transformers model, which is converted on first use."""
    revision: Revision = None
    tokenizer: Annotated[str | None, ModelFiles(weights=False)] = None
    """The original model, for a converted folder that lacks a whole tokenizer."""
    source_lang: str | None = None
    """Such as en_XX for mBART-50, eng_Latn for NLLB, or en for M2M100."""
    target_lang: str | None = None
    """Likewise, or such as fra for a Marian model with several target languages."""
    prefix: str = ""
    """Put before each text, such as "translate English to German: " for T5."""
    beam_size: PositiveInt = 2
    """1 is greedy search."""
    quantization: Quantization | None = None
    """The type to compute in. By default float16 on a GPU, and the model's own on the CPU."""
    max_input_tokens: Annotated[PositiveInt | None, Tuning] = None
    """A longer text fails; none is cut. By default the model's limit, at most 1,024."""
    max_output_tokens: PositiveInt | None = None
    """A text whose translation gets longer fails. By default the same limit."""
    allow_cut: bool = False
    """Keep and count translations that reach --max-output-tokens."""
    device: Device = "auto"

    def load_key(self) -> Any:
        return [
            self.source_lang,
            self.target_lang,
            marian_code_in(self.prefix),
            self.quantization,
            self.device,
        ]

    def converted_folder(self, model: str) -> Path:
        folder = Path(model)
        if is_converted(folder):
            return folder
        return cached_conversion(folder, self.quantization or "int8")

    def tokens_in(self, folder: Path) -> TranslationTokens:
        target = marian_code_in(self.prefix) or self.target_lang
        return TranslationTokens(folder, self.tokenizer, self.source_lang, target)

    def open_translator(self, model: str, compute_type: str | None) -> "Translator":
        """Without a `compute_type`, the device's fastest is taken."""
        require_ctranslate2(self.name)
        folder = self.converted_folder(model)
        return Translator(folder, self.tokens_in(folder), choose_device(self.device), compute_type)


class Translator:
    def __init__(
        self, folder: Path, tokens: TranslationTokens, device: str, compute_type: str | None
    ) -> None:
        import ctranslate2

        self.folder, self.tokens, self.device = folder, tokens, device
        if device == "cuda":
            load_cublas()
            compute_type = compute_type or _half_precision(folder)
        # On a CPU, one batch per core beats all cores on one batch. Lanes share the weights.
        self._lanes = thread_count() if device == "cpu" else _GPU_LANES
        self._engine: Any = ctranslate2.Translator(
            str(folder),
            device=device,
            compute_type=compute_type or "default",
            inter_threads=self._lanes,
            intra_threads=1,
            max_queued_batches=-1,
        )

    def start(self, sources: Sequence[list[str]], options: TranslationTask) -> Pending:
        """Hand texts to CTranslate2's own threads. Repeats and blank lines cost nothing."""
        distinct = list(dict.fromkeys(tuple(source) for source in sources if source))
        prefix, results = self.tokens.target_prefix, {}
        for group in groups_of(distinct, _BATCH_TOKENS[self.device], self._lanes):
            members = [distinct[index] for index in group]
            started = self._engine.translate_batch(
                list(map(list, members)),
                target_prefix=[prefix] * len(members) if prefix else None,
                beam_size=options.beam_size,
                max_input_length=0,
                min_decoding_length=0 if prefix else 1,
                max_decoding_length=options.max_output_tokens or self.tokens.max_tokens,
                return_end_token=True,
                asynchronous=True,
            )
            results.update(zip(members, started, strict=True))
        return (results[tuple(s)].result().hypotheses[0] if s else None for s in sources)


def _half_precision(folder: Path) -> str | None:
    """On a GPU this beats int8. None if the GPU lacks it."""
    import ctranslate2

    # T5 and Pegasus, which begin their output with padding, overflow in float16.
    overflows = read_settings(folder / "config.json").get("decoder_start_token") == "<pad>"
    wanted = "bfloat16" if overflows else "float16"
    return wanted if wanted in ctranslate2.get_supported_compute_types("cuda") else None


def load_cublas() -> None:
    """CTranslate2 needs CUDA 12's cuBLAS, while torch brings CUDA 13's."""
    spec = importlib.util.find_spec("nvidia")
    for root in (spec and spec.submodule_search_locations) or ():
        for name in ("libcublasLt.so.12", "libcublas.so.12"):
            with contextlib.suppress(OSError):
                ctypes.CDLL(f"{root}/cublas/lib/{name}", ctypes.RTLD_GLOBAL)
    try:
        ctypes.CDLL("libcublas.so.12")
    except OSError as error:
        raise WorkerFault(
            f"CTranslate2 needs libcublas.so.12 for the GPU. {install_hint('translate-gpu')}"
        ) from error
