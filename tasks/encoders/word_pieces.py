"""BERT's tokens, word by word. None spans a space, so each word is tokenized once and kept."""

import itertools
from array import array
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_MOST_KEPT_CHARS = 2_000_000


class WordPieces:
    def __init__(self, tokenizer: "Tokenizer") -> None:
        self._tokenizer = tokenizer
        self._first, self._last = (_packed(tokenizer.encode(t).ids) for t in ("[CLS]", "[SEP]"))
        self._known: dict[str, bytes] = {}
        self._kept_chars = 0

    def encode(self, texts: list[str]) -> "list[array[int]]":
        if self._kept_chars > _MOST_KEPT_CHARS:
            self._known, self._kept_chars = {}, 0
        known, split = self._known, [text.split(" ") for text in texts]
        if new := list(set(itertools.chain.from_iterable(split)).difference(known)):
            found = self._tokenizer.encode_batch_fast(new, add_special_tokens=False)
            known.update(zip(new, [_packed(encoding.ids) for encoding in found], strict=True))
            self._kept_chars += sum(map(len, new))
        first, last, pieces_of = self._first, self._last, known.__getitem__
        return [array("i", b"".join([first, *map(pieces_of, words), last])) for words in split]


def _packed(ids: list[int]) -> bytes:
    return array("i", ids).tobytes()
