"""A model's tokenizer. T5's needs no transformers, whose import takes longer than many a job."""

import functools
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .loading import load_tokenizer
from .pins import read_settings

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_SPACES = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
_SPLIT_AT_SPACES = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, _SPACES]}
# What clean_up_tokenization_spaces joins to the word before, in its order.
_CLINGING = (".", "?", "!", ",", "' ", "n't", "'m", "'s", "'ve", "'re")


UNKNOWN_CHARACTERS = (
    "texts with characters that the tokenizer does not know, and the model never sees"
)


class Tokenizing:
    """By way of transformers."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @functools.cached_property
    def full(self) -> Any:
        """transformers' own tokenizer."""
        return load_tokenizer(self._folder)

    @property
    def end_piece(self) -> str:
        return self.full.eos_token

    @property
    def unknown_id(self) -> int | None:
        return self.full.unk_token_id

    @property
    def is_t5(self) -> bool:
        return "T5" in type(self.full).__name__

    @property
    def max_length(self) -> float:
        """T5's positions are relative, so the length that it declares is no limit."""
        return math.inf if self.is_t5 else self.full.model_max_length

    def added_pieces(self) -> list[str]:
        """Those that were added to the vocabulary, such as language codes."""
        languages = getattr(self.full, "lang_token_to_id", [])
        return [*self.full.get_added_vocab(), *self.full.all_special_tokens, *languages]

    def target_codes(self) -> list[str]:
        """Those such as >>fra<<, with which a text for a Marian model begins."""
        pieces = getattr(self.full, "encoder", ()) if "Marian" in type(self.full).__name__ else ()
        return [piece for piece in pieces if piece.startswith(">>") and piece.endswith("<<")]

    def encode(self, texts: list[str]) -> list[list[int]]:
        return self.full(texts, verbose=False)["input_ids"]

    def pieces_of(self, ids: list[int]) -> list[str]:
        return self.full.convert_ids_to_tokens(ids)

    def text_of(self, pieces: list[str]) -> str:
        """Without the special pieces."""
        return self.full.decode(self.full.convert_tokens_to_ids(pieces), skip_special_tokens=True)


class _T5Tokenizing(Tokenizing):
    def __init__(self, folder: Path, quick: "Tokenizer", *, cleans_up: bool) -> None:
        super().__init__(folder)
        self._quick = quick
        self._clinging = _CLINGING if cleans_up else ()

    @property
    def end_piece(self) -> str:
        return "</s>"

    @property
    def unknown_id(self) -> int | None:
        return self._quick.token_to_id("<unk>")

    @property
    def is_t5(self) -> bool:
        return True

    def added_pieces(self) -> list[str]:
        return [token.content for token in self._quick.get_added_tokens_decoder().values()]

    def target_codes(self) -> list[str]:
        return []

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._quick.encode_batch_fast(texts)]

    def pieces_of(self, ids: list[int]) -> list[str]:
        return [self._quick.id_to_token(id_) or "<unk>" for id_ in ids]

    def text_of(self, pieces: list[str]) -> str:
        ids = [id_ for id_ in map(self._quick.token_to_id, pieces) if id_ is not None]
        text = self._quick.decode(ids, skip_special_tokens=True)
        for ending in self._clinging:
            text = text.replace(f" {ending}", ending.rstrip())
        return text


def load_tokenizing(folder: Path) -> Tokenizing:
    settings = read_settings(folder / "tokenizer_config.json")
    if quick := _as_transformers_builds_it(folder, settings):
        cleans_up = bool(settings.get("clean_up_tokenization_spaces"))
        return _T5Tokenizing(folder, quick, cleans_up=cleans_up)
    tokenizing = Tokenizing(folder)
    tokenizing.full = load_tokenizer(folder)  # A fault shows as the model loads, not at a record.
    return tokenizing


def _as_transformers_builds_it(folder: Path, settings: Mapping[str, Any]) -> "Tokenizer | None":
    """None unless this is the ordinary T5 tokenizer, with no tokens added to it."""
    from tokenizers import Tokenizer

    spec = read_settings(folder / "tokenizer.json")
    family = read_settings(folder / "config.json").get("model_type")  # A converted model has none.
    kind = settings.get("tokenizer_class") or ("T5Tokenizer" if family else "")
    added = [*spec.get("added_tokens", []), *settings.get("added_tokens_decoder", {}).values()]
    normalizer = spec.get("normalizer") or {}
    steps = [
        s for s in normalizer.get("normalizers", [normalizer]) if s.get("type") == "Precompiled"
    ]
    is_ordinary = (
        family in ("t5", None)
        and kind.removesuffix("Fast") == "T5Tokenizer"
        and spec.get("model", {}).get("type") == "Unigram"
        and "</s>" in (spec.get("post_processor") or {}).get("special_tokens", {})
        and all(
            token["content"].startswith(("<extra_id_", "<pad>", "</s>", "<unk>")) for token in added
        )
    )
    if not (is_ordinary and steps):
        return None
    spec |= {"normalizer": steps[0], "pre_tokenizer": _SPLIT_AT_SPACES, "decoder": _SPACES}
    return Tokenizer.from_str(json.dumps(spec | {"truncation": None, "padding": None}))
