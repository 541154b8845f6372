"""Between texts and the tokens that a translator takes and gives. This needs no model loaded."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .. import InputError
from ..models.loading import kept_while_unchanged
from ..models.pins import read_settings
from ..models.tokenizing import Tokenizing, load_tokenizing
from .converter import MARK_FILE
from .languages import Prefixes, set_languages

_MOST_TOKENS = 1024
_MOST_CHARS_PER_TOKEN = 100


class Translation(NamedTuple):
    text: str
    tokens: int = 0
    was_cut: bool = False


class TranslationTokens:
    def __init__(
        self, folder: Path, tokenizer: str | None, source_lang: str | None, target_lang: str | None
    ) -> None:
        self.tokenizing, (self.source_prefix, self.target_prefix) = _load(
            Path(tokenizer or folder), source_lang, target_lang
        )
        marian = read_settings(Path(tokenizer or folder, "tokenizer_config.json"))
        code = source_lang or marian.get("source_lang") or "en"
        self.language = code.strip("_").partition("_")[0]
        positions = read_settings(folder / MARK_FILE).get("positions") or _MOST_TOKENS
        self.max_tokens = int(min(self.tokenizing.max_length, positions, _MOST_TOKENS))

    def sources(self, texts: Sequence[str], prefix: str, most: int) -> list[list[str] | None]:
        """The tokens of each text: none for a blank one, and None for one with too many."""
        prefix = self.whole_prefix(prefix)
        longest = most * _MOST_CHARS_PER_TOKEN
        encoded = self.tokenizing.encode([prefix + text[:longest] for text in texts])
        sources: list[list[str] | None] = []
        for text, ids in zip(texts, encoded, strict=True):
            if not text.strip():
                sources.append([])
            elif len(ids) <= most and len(text) <= longest:
                sources.append(self.tokenizing.pieces_of(ids))
            else:
                sources.append(None)
        return sources

    def whole_prefix(self, prefix: str) -> str:
        """The user's, after the code of the target language unless it has one itself."""
        return prefix if marian_code_in(prefix) else " ".join([*self.source_prefix, prefix])

    def has_unknown(self, source: Sequence[str]) -> bool:
        return self._unknown_piece in source

    @functools.cached_property
    def _unknown_piece(self) -> str | None:
        unknown = self.tokenizing.unknown_id
        return None if unknown is None else self.tokenizing.pieces_of([unknown])[0]

    def translation(self, tokens: list[str] | None) -> Translation:
        """A blank text has None."""
        if tokens is None:
            return Translation("")
        was_cut = tokens[-1:] != [self.tokenizing.end_piece]
        if tokens[: len(self.target_prefix)] == self.target_prefix:
            tokens = tokens[len(self.target_prefix) :]
        return Translation(self.tokenizing.text_of(tokens), len(tokens), was_cut)


def marian_code_in(prefix: str) -> str | None:
    return prefix[2:].partition("<<")[0] if prefix.startswith(">>") and "<<" in prefix else None


def too_long(most: int) -> str:
    return f"it has over {most:,} tokens. Split it, or raise --max-input-tokens"


@kept_while_unchanged
def _load(
    folder: Path, source_lang: str | None, target_lang: str | None
) -> tuple[Tokenizing, Prefixes]:
    try:
        tokenizing = load_tokenizing(folder)
    except InputError as error:
        raise InputError(f"{error} Or name the original model with --tokenizer.") from error
    return tokenizing, set_languages(tokenizing, source_lang, target_lang)
