"""Texts and images as an embedding model takes them. None of this loads the model's weights."""

import copy
import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .. import InputError, JobError
from ..models.loading import has_tokenizer, kept_while_unchanged, load_pretrained, load_tokenizer
from ..models.pins import read_settings
from ..models.pixels import Inputs, Pixels
from .plain_bert import PlainBert, read_plain_bert

if TYPE_CHECKING:
    from PIL.Image import Image

NO_LIMIT = sys.maxsize // 1000

_MOST_CHARS_PER_TOKEN = 100
_BYTES_PER_TOKEN = 28


@dataclass(slots=True)
class Text:
    tokens: Sequence[int]
    was_cut: bool
    raw: str | None = None
    """Set if the model tokenizes it itself. Only the number of the tokens then counts."""

    @property
    def nbytes(self) -> int:
        return _BYTES_PER_TOKEN * len(self.tokens)


class Choices(NamedTuple):
    """The user's. None leaves it to the checkpoint."""

    pooling: str | None
    normalize: bool | None
    trusted: bool


def takes_none(what: str, cause: object = "") -> JobError:
    return JobError(
        f"--input holds {what}, and this model takes none. {cause} Choose another --model."
    )


def is_for_sentence_transformers(folder: Path) -> bool:
    """All but the plain checkpoints of image encoders, and of models with two towers."""
    config = read_settings(folder / "config.json")
    is_bare = (config.get("architectures") or ["Model"])[0].endswith("Model")
    has_towers = is_bare and {"text_config", "vision_config"} <= config.keys()
    return (folder / "modules.json").is_file() or (has_tokenizer(folder) and not has_towers)


class EmbedInputs:
    """For sentence-transformers, the tokens are a guess, which the model first checks."""

    def __init__(self, folder: Path, trusted: bool) -> None:
        self._folder, self._trusted = folder, trusted
        self._is_guess = is_for_sentence_transformers(folder)
        general = read_settings(folder / "config_sentence_transformers.json")
        self._prompt: str = (general.get("prompts") or {}).get(
            general.get("default_prompt_name")
        ) or ""

    def image(self, image: "Image") -> Inputs:
        return np.asarray(image) if self._is_guess else self.pixels.inputs(image)

    @functools.cached_property
    def pixels(self) -> Pixels:
        try:
            return Pixels(self._folder, trusted=self._trusted)
        except InputError as error:
            raise takes_none("images", error) from error

    @functools.cached_property
    def plain_bert(self) -> PlainBert | None:
        return read_plain_bert(self._folder)

    @functools.cached_property
    def tokenizer(self) -> Any:
        if self._is_guess and not (has_tokenizer(self._folder) and self._has_config):
            return None
        try:
            return load_tokenizer(self._folder, trust_remote_code=self._trusted)
        except InputError as error:
            raise takes_none("texts", error) from error

    @property
    def _has_config(self) -> bool:
        return "model_type" in read_settings(self._folder / "config.json")

    @functools.cached_property
    def _config(self) -> Any:
        return load_pretrained("AutoConfig", self._folder, trust_remote_code=self._trusted)

    @functools.cached_property
    def _max_tokens(self) -> int:
        config = getattr(self._config, "text_config", self._config)
        limits = [self.tokenizer.model_max_length, getattr(config, "max_position_embeddings", 0)]
        declared = read_settings(self._folder / "sentence_bert_config.json").get("max_seq_length")
        return declared or min(limit for limit in [*limits, NO_LIMIT] if (limit or 0) > 0)

    @functools.cached_property
    def _backend(self) -> Any:
        """The Rust tokenizer alone, if the class adds nothing. The wrapper doubles its time."""
        from transformers import TokenizersBackend

        tokenizer, kind = self.tokenizer, type(self.tokenizer)
        is_plain = all(
            getattr(kind, name, None) is getattr(TokenizersBackend, name, None)
            for name in ("__call__", "_encode_plus", "_switch_to_input_mode")
        )
        if not (isinstance(tokenizer, TokenizersBackend) and is_plain):
            return None
        backend = copy.deepcopy(tokenizer.backend_tokenizer)
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = tokenizer.split_special_tokens
        return backend

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if self._backend is None:
            return self.tokenizer(texts, verbose=False)["input_ids"]
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts)]

    def tokenize(self, texts: list[str], prefix: str | None) -> list[Text]:
        prefix = self._prompt if prefix is None else prefix
        if self.plain_bert:
            return _tokenize_for(self.plain_bert, [prefix + text for text in texts])
        if (tokenizer := self.tokenizer) is None:
            return [Text((), False)] * len(texts)
        most = self._max_tokens
        texts = [prefix + text for text in texts]
        keeps_heads = tokenizer.truncation_side == "right"
        texts, found = (
            _encode_heads(self._encode, texts, most)
            if keeps_heads
            else (texts, self._encode(texts))
        )
        is_padded = "siglip" in self._config.model_type  # It pools the last of a fixed length.
        results = []
        for text, ids in zip(texts, found, strict=True):
            if was_cut := len(ids) > most:
                ids = tokenizer(text, truncation=True, max_length=most)["input_ids"]
            elif is_padded:
                ids += [tokenizer.pad_token_id] * (most - len(ids))
            results.append(Text(ids, was_cut))
        return results


def _encode_heads(
    encode: Callable[[list[str]], list[Any]], texts: list[str], most: int
) -> tuple[list[str], list[Any]]:
    """Only the head of a very long text is tokenized, if that has tokens enough and to spare."""
    heads = [text[: most * _MOST_CHARS_PER_TOKEN] for text in texts]
    found = encode(heads)
    for number, (head, text) in enumerate(zip(heads, texts, strict=True)):
        if len(head) < len(text) and len(found[number]) < 2 * most + _MOST_CHARS_PER_TOKEN:
            heads[number], found[number] = text, encode([text])[0]
    return heads, found


def _tokenize_for(bert: PlainBert, texts: list[str]) -> list[Text]:
    most = bert.max_tokens
    _, found = _encode_heads(bert.tokenizer.encode, texts, most)
    return [
        Text(ids, False) if len(ids) <= most else Text(ids[: most - 1] + ids[-1:], True)
        for ids in found
    ]


load_inputs = kept_while_unchanged(EmbedInputs)
