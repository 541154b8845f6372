"""ct2-benchmark."""

import itertools
import json
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import PositiveInt

from ...common.errors import require_extra
from ...storage.inputs.tables import cell_text
from ...storage.paths import require_file
from .. import (
    Artifact,
    Column,
    InputError,
    Model,
    ModelFiles,
    Outcome,
    Record,
    Table,
    Verdict,
    torch_device,
)
from ..models.loading import load_whole_model
from ..models.pins import pin_model
from .converter import is_converted, require_apart
from .tokens import Translation, too_long
from .translator import TranslationTask, Translator

_PHRASES = (
    "Good morning, how are you today?",
    "The train to the coast leaves at nine.",
    "Two children are playing with a dog in the park.",
    "Please close the window before it rains.",
    "I would like a cup of tea and a slice of bread.",
)
_OUTPUT = "benchmark.json"
_SAMPLES = 5
_GENERATE_BATCH = 32


class Models(NamedTuple):
    source: Any
    converted: Translator


class Ct2Benchmark(TranslationTask):
    """Compare a transformers model with its conversion: size, speed and translations."""

    model: Model
    """The transformers model: a hub name or a folder."""
    converted: Annotated[str | None, ModelFiles()] = None
    """Its conversion. By default one is made."""
    input: Path | None = None
    """A text file or a table. By default, five built-in phrases."""
    references: Path | None = None
    """A right translation for each line, for BLEU and chrF."""
    text_column: str = "text"
    """The column of a table to translate."""
    sentences: PositiveInt | None = None
    """Take only the first so many."""
    output: Path
    """The folder that gets benchmark.json."""

    def records(self) -> Iterator[Record]:
        if is_converted(Path(self.model)):
            raise InputError(
                f"{self.model} is converted. Give it as --converted, and its source as --model."
            )
        if self.references and not self.input:
            raise InputError("--references needs --input, the lines that they translate.")
        for model in (self.model, self.converted):
            require_apart(self.output / _OUTPUT, model)
        self._pairs()
        files = [file for file in (self.input, self.references) if file]
        yield Record("benchmark", outputs=[_OUTPUT], files=files)

    def _pairs(self) -> list[tuple[str, str]]:
        texts = self._read(self.input, "--input") if self.input else list(_PHRASES)
        references = self._read(self.references, "--references") if self.references else texts
        if len(references) != len(texts):
            raise InputError(
                f"--input has {len(texts):,} lines and --references {len(references):,}. "
                "Give one reference for each line."
            )
        if not (pairs := [pair for pair in zip(texts, references, strict=True) if pair[0].strip()]):
            raise InputError(f"{self.input} has no text. Check --input.")
        return pairs

    def _read(self, file: Path, flag: str) -> list[str]:
        require_file(file, flag)
        table, columns = self.table_file(file), [Column(self.text_column, "--text-column")]
        if table.has_columns(columns):
            lines = (cell_text(row.values[0]) or "" for row in table.rows(columns))
        else:
            lines = table.lines()
        texts = list(itertools.islice(lines, self.sentences))
        while texts and not texts[-1].strip():
            texts.pop()
        return texts

    def load(self) -> Models:
        require_extra("translate", "sacrebleu", needed_for=self.name)
        compute_type = self.quantization or "default"  # The conversion is measured as it is.
        converted = self.open_translator(self.converted or self.model, compute_type)
        source = load_whole_model("AutoModelForSeq2SeqLM", Path(self.model), dtype="float32")
        return Models(source.eval().to(torch_device(self.device)), converted)

    def process(self, model: Models, batch: list[Record], /) -> Iterator[Outcome]:
        texts, references = (list(column) for column in zip(*self._pairs(), strict=True))
        translator = model.converted

        def with_ctranslate2(texts: Sequence[str]) -> list[Translation]:
            most = self.max_input_tokens or translator.tokens.max_tokens
            found = translator.tokens.sources(texts, self.prefix, most)
            if None in found:
                raise InputError(f"a line cannot be translated: {too_long(most)}")
            pending = translator.start([source or [] for source in found], self)
            return list(map(translator.tokens.translation, pending))

        converted = _measure(with_ctranslate2, texts, translator.folder)
        source = _measure(lambda texts: self._generate(model, texts), texts, Path(self.model))
        outputs = [side.pop("translations") for side in (source, converted)]
        for side, translations in zip((source, converted), outputs, strict=True):
            side |= _scores(translations, references) if self.references else {}
        same = sum(map(str.__eq__, *outputs)) / len(texts)
        comparison = {
            "sentences": len(texts),
            "device": translator.device,
            "beam_size": self.beam_size,
            "source": source,
            "converted": converted,
            "agreement": {"identical": round(same, 4), **_scores(outputs[1], outputs[0])},
            "samples": [
                dict(zip(("text", "source", "converted"), row, strict=True))
                for row in itertools.islice(zip(texts, *outputs, strict=True), _SAMPLES)
            ],
        }
        yield Artifact(batch[0], _OUTPUT, json.dumps(comparison, indent=2, ensure_ascii=False))
        yield _verdict(batch[0], comparison)

    def _generate(self, models: Models, texts: Sequence[str]) -> list[Translation]:
        """The source model at its best too: in batches, sorted by length."""
        tokens = models.converted.tokens
        tokenizer, prefix = tokens.tokenizing.full, tokens.target_prefix
        found = {}
        ordered = sorted(set(texts), key=len)
        for first in range(0, len(ordered), _GENERATE_BATCH):
            some = ordered[first : first + _GENERATE_BATCH]
            inputs = tokenizer(
                [tokens.whole_prefix(self.prefix) + text for text in some],
                padding=True,
                return_tensors="pt",
            )
            outputs = models.source.generate(
                **inputs.to(models.source.device),
                num_beams=self.beam_size,
                do_sample=False,
                max_length=self.max_output_tokens or tokens.max_tokens,
                forced_eos_token_id=None,
                forced_bos_token_id=tokenizer.convert_tokens_to_ids(prefix[0]) if prefix else None,
            )
            for text, ids in zip(some, outputs[:, 1 + len(prefix) :].tolist(), strict=True):
                ends = tokenizer.eos_token_id in ids
                count = ids.index(tokenizer.eos_token_id) + 1 if ends else len(ids)
                found[text] = Translation(
                    tokenizer.decode(ids, skip_special_tokens=True), count, not ends
                )
        return [found[text] for text in texts]


def _measure(
    translate: Callable[[Sequence[str]], list[Translation]], texts: list[str], folder: Path
) -> dict[str, Any]:
    translate(texts[:_SAMPLES])  # The first call pays for allocating.
    started = time.perf_counter()
    translations = translate(texts)
    seconds = time.perf_counter() - started
    pin = pin_model(str(folder), None, weights=True, download=False)
    return {
        "size_mb": round(pin["size"] / 1e6, 1) if pin else None,
        "sentences_per_second": round(len(texts) / seconds, 2),
        "tokens_per_second": round(sum(found.tokens for found in translations) / seconds, 1),
        "cut_at_limit": sum(found.was_cut for found in translations),
        "translations": [found.text for found in translations],
    }


def _scores(translations: list[str], references: list[str]) -> dict[str, float]:
    from sacrebleu.metrics.bleu import BLEU
    from sacrebleu.metrics.chrf import CHRF

    metrics = {"bleu": BLEU(), "chrf": CHRF()}
    return {
        name: round(m.corpus_score(translations, [references]).score, 2)
        for name, m in metrics.items()
    }


def _verdict(record: Record, comparison: dict[str, Any]) -> Verdict:
    source, converted = comparison["source"], comparison["converted"]
    names = {
        "size_mb": "size (MB)",
        "sentences_per_second": "sentences/s",
        "tokens_per_second": "tokens/s",
    }
    names |= {"bleu": "BLEU", "chrf": "chrF", "cut_at_limit": "cut at the limit"}
    figures = [
        [name, f"{source[key]:,}", f"{converted[key]:,}"]
        for key, name in names.items()
        if key in source
    ]
    samples = [[role, text] for sample in comparison["samples"] for role, text in sample.items()]
    speed, agreement = (
        converted["sentences_per_second"] / source["sentences_per_second"],
        comparison["agreement"],
    )
    title = f"{comparison['sentences']:,} sentences on the {comparison['device']}, warm"
    return Verdict(
        record,
        f"the conversion is {speed:.1f} times as fast; {agreement['identical']:.0%} of its "
        f"translations equal the source's (chrF {agreement['chrf']:.1f} between them)",
        tables=[
            Table(title=title, header=["", "source", "converted"], rows=figures),
            Table(title="Samples", header=["", ""], rows=samples),
        ],
    )
