"""Reading an ordinary BERT checkpoint without transformers, whose import outlasts many a job.

Every setting of the tokenizer and of sentence-transformers must be listed here, and those of
config.json that are listed must be as usual. Anything else is left to that library.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..models.pins import read_settings
from .word_pieces import WordPieces

_ANY: Any = object()
_SPECIAL = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")}
_TOKENIZER = {
    **_SPECIAL,
    **dict.fromkeys(("do_lower_case", "strip_accents", "tokenize_chinese_chars"), _ANY),
    **dict.fromkeys(("model_max_length", "added_tokens_decoder", "backend"), _ANY),
    # These say where it came from, or how it decodes, or how it was last called.
    **dict.fromkeys(("name_or_path", "special_tokens_map_file", "is_local"), _ANY),
    **dict.fromkeys(("local_files_only", "clean_up_tokenization_spaces", "max_length"), _ANY),
    "tokenizer_class": "BertTokenizer",
    "do_basic_tokenize": True,
    "never_split": None,
    "extra_special_tokens": {},
    "padding_side": "right",
    "truncation_side": "right",
    "truncation_strategy": "longest_first",
    "stride": 0,
    "pad_to_multiple_of": None,
    "pad_token_type_id": 0,
}
_ADDED_TOKEN = {
    **dict.fromkeys(("id", "content"), _ANY),
    **dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized"), False),
    "special": True,
}
_SETTINGS = {
    "config_sentence_transformers.json": {
        **dict.fromkeys(("__version__", "similarity_fn_name"), _ANY),
        **dict.fromkeys(("prompts", "default_prompt_name"), _ANY),
        "model_type": "SentenceTransformer",
    },
    "sentence_bert_config.json": {
        "max_seq_length": _ANY,
        "do_lower_case": False,
        "transformer_task": "feature-extraction",
        "modality_config": {
            "text": {"method": "forward", "method_output_name": "last_hidden_state"}
        },
        "module_output_name": "token_embeddings",
    },
    "2_Normalize/config.json": dict.fromkeys(
        ("module_input_name", "module_output_name"), "sentence_embedding"
    ),
}
_MODULES = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
_OLD_POOLINGS = {"pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "cls"}
_DESCRIBES_POOLING = ("word_embedding_dimension", "embedding_dimension", "include_prompt")
_CONFIG = {
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
    **dict.fromkeys(("is_decoder", "is_causal", "add_cross_attention")),
    **dict.fromkeys(("auto_map", "quantization_config", "pruned_heads")),
}


class PlainBert(NamedTuple):
    config: Mapping[str, Any]
    tokenizer: WordPieces
    max_tokens: int
    pooling: str
    normalize: bool


def read_plain_bert(folder: Path) -> PlainBert | None:
    config = read_settings(folder / "config.json")
    if (config.get("model_type"), config.get("architectures")) != ("bert", ["BertModel"]):
        return None
    if any((config.get(name) or usual) != usual for name, usual in _CONFIG.items()):
        return None
    if not all(_is_within(read_settings(folder / f), known) for f, known in _SETTINGS.items()):
        return None
    modules = [_module(each) for each in read_settings(folder / "modules.json")]
    if modules not in ([], _MODULES[:2], _MODULES):
        return None
    if not modules and any(folder.glob("*sentence*.json")):
        return None
    pooling = _pooling(read_settings(folder / "1_Pooling/config.json")) if modules else "mean"
    settings = read_settings(folder / "tokenizer_config.json")
    positions = config.get("max_position_embeddings", 512)
    declared = read_settings(folder / "sentence_bert_config.json").get("max_seq_length")
    max_tokens = declared or int(min(settings.get("model_max_length") or positions, positions))
    if pooling and 2 < max_tokens <= positions and (tokenizer := _tokenizer(folder, settings)):
        return PlainBert(config, tokenizer, max_tokens, pooling, modules == _MODULES)
    return None


def _is_within(settings: Mapping[str, Any], known: Mapping[str, Any]) -> bool:
    return all(name in known and known[name] in (_ANY, value) for name, value in settings.items())


def _module(entry: Mapping[str, Any]) -> tuple[str, str] | None:
    is_plain = entry["type"].startswith("sentence_transformers.") and not entry.get("kwargs")
    return (entry["type"].rpartition(".")[2], entry["path"]) if is_plain else None


def _pooling(settings: Mapping[str, Any]) -> str | None:
    modes = [
        value if name == "pooling_mode" else _OLD_POOLINGS.get(name)
        for name, value in settings.items()
        if name not in _DESCRIBES_POOLING and (value or not name.startswith("pooling_mode_"))
    ]
    is_plain = modes in (["mean"], ["cls"]) and settings.get("include_prompt", True)
    return modes[0] if is_plain else None


def _tokenizer(folder: Path, settings: Mapping[str, Any]) -> WordPieces | None:
    """As transformers builds it: from the vocabulary and the settings, not the saved steps."""
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

    spec = read_settings(folder / "tokenizer.json")
    kind = (settings.get("tokenizer_class") or "BertTokenizer").removesuffix("Fast")
    named = read_settings(folder / "special_tokens_map.json")
    added = [*spec.get("added_tokens", []), *settings.get("added_tokens_decoder", {}).values()]
    added += [token for token in named.values() if isinstance(token, dict)]
    names = {name: t["content"] if isinstance(t, dict) else t for name, t in named.items()}
    vocabulary = spec.get("model", {}).get("vocab", {})
    is_ordinary = (
        spec.get("model", {}).get("type") == "WordPiece"
        and _is_within({**settings, "tokenizer_class": kind}, _TOKENIZER)
        and _is_within(names, _SPECIAL)
        and all((spec.get(s) or {}).get("direction") != "Left" for s in ("truncation", "padding"))
        and all(_is_within(t, _ADDED_TOKEN) and t["content"] in _SPECIAL.values() for t in added)
        and vocabulary.keys() >= {*_SPECIAL.values()}
        and not any([*folder.glob("*chat_template*"), *folder.glob("*processor_config.json")])
        and not (folder / "added_tokens.json").exists()
    )
    if not is_ordinary:
        return None
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens(list(_SPECIAL.values()))
    return WordPieces(tokenizer)
