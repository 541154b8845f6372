"""A model as sentence-transformers loads and runs it.

That library tokenizes in the model's own process. Helpers do it instead wherever some trial texts
show that they give the same tokens.
"""

import contextlib
import functools
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

from .. import InputError
from ..models.loading import explaining_failure, quiet_transformers
from ..models.pins import read_settings
from .batching import padded
from .embed_inputs import Text, takes_none
from .embedder import Embedder

_SETTINGS = {
    *("__version__", "model_type", "requirements", "similarity_fn_name"),
    *("prompts", "default_prompt_name", "truncate_dim"),
}
_PASSED_OVER = re.compile(r"ignor|falling back|^Converting", re.IGNORECASE)
_TRIAL_TEXTS = ("A dog.", "  ΟΔΟΣ, Łódź & 東京:\n[SEP] </s> It's 3.5!  ")
_LONGEST_TRIAL = 1 << 16
_CHARS_PER_TOKEN = 4
_PLAIN_TENSORS = {"input_ids", "attention_mask", "token_type_ids"}


class SentenceEmbedder(Embedder):
    def _load(self, folder: Path) -> Any:
        quiet_transformers()
        settings = read_settings(folder / "config_sentence_transformers.json")
        if unknown := settings.keys() - _SETTINGS:
            raise _not_understood(folder, f'"{min(unknown)}" in config_sentence_transformers.json')
        with explaining_failure(folder, "a sentence-transformers model"), _warnings() as warnings:
            model = SentenceTransformer(
                str(folder),
                device="cpu",
                trust_remote_code=self._choices.trusted,
                local_files_only=True,
                model_kwargs={"dtype": "float32"},
            )
        if passed_over := next(filter(_PASSED_OVER.search, warnings), None):
            raise _not_understood(folder, passed_over)
        tokenizer: Any = getattr(model[0], "tokenizer", None)
        if getattr(tokenizer, "pad_token", "") is None:  # As GPT-2's. Padding is masked anyway.
            tokenizer.pad_token = tokenizer.eos_token
        if self._choices.pooling:
            _choose_pooling(model, self._choices.pooling)
        if self._choices.normalize is not None:
            _remove(model, Normalize)
        self._trial = functools.cache(self._try_tokens)
        return model

    def _features(self, texts: Sequence[str], prefix: str | None) -> dict[str, Any]:
        model = self._model
        if not model.supports("text"):
            raise takes_none("texts")
        # A model for several media would take a text such as "cat.jpg" for that file.
        is_ambiguous = any(map(model.supports, ("image", "audio", "video")))
        inputs = [{"text": text} for text in texts] if is_ambiguous else list(texts)
        return model.preprocess(inputs, prompt=self._prompt(prefix))

    def _prompt(self, prefix: str | None) -> str | None:
        default = self._model.prompts.get(self._model.default_prompt_name)
        return default if prefix is None else prefix

    def _try_tokens(self, prefix: str | None) -> tuple[dict[str, Any], bool]:
        """The features of a text beyond the limit, and whether helpers get them right."""
        length = min(getattr(self._model, "max_seq_length", None) or _LONGEST_TRIAL, _LONGEST_TRIAL)
        texts = [*_TRIAL_TEXTS, " ".join(map(str, range(length)))]
        theirs = [self._features([text], prefix) for text in texts]
        first = self._model[0]
        is_plain = type(first) is Transformer and first.transformer_task == "feature-extraction"
        ours = self._inputs.tokenize(texts, prefix)
        return theirs[-1], is_plain and all(map(_are_features_of, theirs, ours))

    def own_tokens(self, texts: list[str], prefix: str | None) -> list[Text] | None:
        longest, is_right = self._trial(prefix)
        if is_right:
            return None
        if "attention_mask" not in longest:
            return [Text(range(len(text) // _CHARS_PER_TOKEN + 1), False, text) for text in texts]
        limit = int(longest["attention_mask"].sum())
        lengths = [int(self._features([text], prefix)["attention_mask"].sum()) for text in texts]
        return [Text(range(n), n == limit, text) for n, text in zip(lengths, texts, strict=True)]

    def _of_texts(self, texts: list[Text], prefix: str | None) -> torch.Tensor:
        if texts[0].raw is not None:
            return self._forward(self._features([text.raw or "" for text in texts], prefix))
        like, _ = self._trial(prefix)
        ids, mask = padded([text.tokens for text in texts], self._model.tokenizer.pad_token_id)
        arrays = {"input_ids": ids, "attention_mask": mask.astype(np.int64)}
        if "token_type_ids" in like:
            arrays["token_type_ids"] = np.zeros_like(ids)
        return self._forward({**like, **arrays})

    def _of_images(self, images: Sequence[Any]) -> torch.Tensor:
        from PIL import Image

        if not self._model.supports("image"):
            raise takes_none("images")
        inputs = list(map(Image.fromarray, images))
        return self._forward(self._model.preprocess(inputs, prompt=self._prompt(None)))

    def _forward(self, features: dict[str, Any]) -> torch.Tensor:
        sent = {
            name: self._device.send(np.asarray(value)) if hasattr(value, "shape") else value
            for name, value in features.items()
        }
        return self._model(sent)["sentence_embedding"][:, : self._model.truncate_dim]


def _are_features_of(features: dict[str, Any], text: Text) -> bool:
    tensors = {name for name, value in features.items() if hasattr(value, "shape")}
    return (
        {"input_ids", "attention_mask"} <= tensors <= _PLAIN_TENSORS
        and features["input_ids"].tolist() == [list(text.tokens)]
        and bool(features["attention_mask"].all())
        and not ("token_type_ids" in tensors and features["token_type_ids"].any())
    )


def _choose_pooling(model: Any, pooling: str) -> None:
    modules = [module for module in model if isinstance(module, Pooling)]
    if not modules:
        raise InputError("This model gives whole vectors, with nothing to pool. Drop --pooling.")
    if pooling != "pooler":
        modules[0].pooling_mode = pooling
        return
    if getattr(model.transformers_model, "pooler", None) is None:
        raise InputError("This model has no pooler. Choose another --pooling.")
    _remove(model, Pooling)
    model[0].module_output_name = "sentence_embedding"
    model[0].modality_config = {
        modality: {**call, "method_output_name": "pooler_output"}
        for modality, call in model[0].modality_config.items()
    }


def _remove(model: Any, kind: type) -> None:
    for name, module in list(model.named_children()):
        if isinstance(module, kind):
            delattr(model, name)


def _not_understood(folder: Path, what: str) -> InputError:
    return InputError(
        f"{folder} has a setting that sentence-transformers would pass over ({what.rstrip('.')}). "
        "Upgrade that library, or remove the setting."
    )


@contextlib.contextmanager
def _warnings() -> Iterator[list[str]]:
    """The library's own, which are then not printed."""
    logger, handler, found = logging.getLogger("sentence_transformers"), logging.Handler(), []
    handler.emit = lambda record: found.append(record.getMessage())
    before = logger.level, logger.propagate
    logger.setLevel(logging.WARNING)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield found
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before[0])
        logger.propagate = before[1]
