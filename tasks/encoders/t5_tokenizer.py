"""T5's tokenizer without importing transformers, which takes longer than many a job."""

import functools
import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from ...storage.models import read_settings
from ..pretrained import load_tokenizer

_SPLIT_AT_SPACES = {
    "type": "Sequence",
    "pretokenizers": [
        {"type": "WhitespaceSplit"},
        {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True},
    ],
}


class T5Tokens:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._quick = _as_transformers_builds_it(folder)

    def encode(self, texts: list[str]) -> list[list[int]]:
        if self._quick is None:
            return self._full(texts, verbose=False)["input_ids"]
        return [encoding.ids for encoding in self._quick.encode_batch_fast(texts)]

    @functools.cached_property
    def _full(self) -> Any:
        return load_tokenizer(self._folder)


def _as_transformers_builds_it(folder: Path) -> Tokenizer | None:
    """None unless this is the ordinary T5 tokenizer, with no tokens added to it."""
    settings, spec = (read_settings(folder / f"tokenizer{kind}.json") for kind in ("_config", ""))
    added = [*spec.get("added_tokens", []), *settings.get("added_tokens_decoder", {}).values()]
    normalizer = spec.get("normalizer") or {}
    steps = [
        s for s in normalizer.get("normalizers", [normalizer]) if s.get("type") == "Precompiled"
    ]
    is_ordinary = (
        read_settings(folder / "config.json").get("model_type") == "t5"
        and settings.get("tokenizer_class", "T5Tokenizer").removesuffix("Fast") == "T5Tokenizer"
        and spec.get("model", {}).get("type") == "Unigram"
        and "</s>" in (spec.get("post_processor") or {}).get("special_tokens", {})
        and all(
            token["content"].startswith(("<extra_id_", "<pad>", "</s>", "<unk>")) for token in added
        )
    )
    if not (is_ordinary and steps):
        return None
    spec |= {"normalizer": steps[0], "pre_tokenizer": _SPLIT_AT_SPACES}
    return Tokenizer.from_str(json.dumps(spec | {"truncation": None, "padding": None}))
