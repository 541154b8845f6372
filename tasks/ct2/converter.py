"""From a transformers model to a CTranslate2 folder. The source is only ever read."""

import fcntl
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any, Literal

import platformdirs

from ...common.errors import describe, require_extra
from ...storage.digests import digest_value
from ...storage.places.syscalls import fsync_all
from .. import InputError
from ..models.loading import has_adapter, load_tokenizer, load_whole_model, quiet_transformers
from ..models.pins import pin_model, read_settings

Quantization = Literal[
    "int8",
    "int8_float32",
    "int8_float16",
    "int8_bfloat16",
    "int16",
    "float16",
    "bfloat16",
    "float32",
]

MARK_FILE = "batchmill.json"
_CACHE_VERSION = 2  # Conversions before it may hold random weights.
# The first language that mBART-50 has and mBART-25 lacks.
_MBART_50_LANGUAGE = b"af_ZA"
_MBART_50_VOCABULARY = 250_054


def require_ctranslate2(needed_for: str) -> None:
    require_extra("translate", "ctranslate2", needed_for=needed_for)


def is_converted(folder: Path) -> bool:
    return (folder / "model.bin").is_file()


def convert(source: Path, target: Path, quantization: str) -> list[str]:
    """Fill the empty folder `target`. Gives what had to be repaired."""
    quiet_transformers()
    from ctranslate2.converters import TransformersConverter

    if has_adapter(source):
        raise InputError(
            f"{source} holds an adapter, which CTranslate2 would pass over. "
            "Merge it into the weights with peft's merge_and_unload(), and save that."
        )
    config = read_settings(source / "config.json")
    repairs = _repairs(source, config)
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "source")
        copy.mkdir()
        for file in source.iterdir():
            if file.name != "config.json":
                (copy / file.name).symlink_to(file)
        (copy / "config.json").write_text(json.dumps(config | repairs))
        tokenizer = load_tokenizer(copy)
        try:
            # The converter deletes the folder that it is given, so it gets one of its own.
            converted = target / "converted"
            converter: Any = TransformersConverter(str(copy))
            converter.load_tokenizer = lambda *_, **__: _with_whole_vocabulary(load_tokenizer(copy))
            converter.load_model = _load_whole
            converter.convert(str(converted), quantization=quantization)
        except ValueError as error:
            raise InputError(
                f"CTranslate2 cannot convert {source}: {describe(error)[:200]}"
            ) from error
        tokenizer.save_pretrained(target)
    for file in converted.iterdir():
        file.rename(target / file.name)
    converted.rmdir()
    positions = config.get("max_position_embeddings")
    mark = {"quantization": quantization, "positions": positions, "repairs": repairs}
    (target / MARK_FILE).write_text(json.dumps(mark, indent=2))
    return [
        f"repairs in a copy of config.json ({key} set to {json.dumps(value)})"
        for key, value in repairs.items()
    ]


def _load_whole(kind: Any, folder: str, **options: Any) -> Any:
    return load_whole_model(kind.__name__, Path(folder), **options)


def _with_whole_vocabulary(tokenizer: Any) -> Any:
    """M2M100's tokenizer keeps its language tokens apart, and mBART-50's may not name its <s>."""
    whole = tokenizer.get_vocab() | getattr(tokenizer, "lang_token_to_id", {})
    if tokenizer.bos_token is None and "<s>" in whole:
        tokenizer.bos_token = "<s>"
    tokenizer.get_vocab = lambda: whole
    return tokenizer


def _repairs(source: Path, config: dict[str, Any]) -> dict[str, Any]:
    """Keys that transformers no longer saves, and that the converter still reads."""
    wanted: dict[str, Any] = {}
    kind = config.get("model_type")
    if kind in ("mbart", "bart", "pegasus"):
        wanted["normalize_before"] = kind != "bart"
    if kind == "mbart" and _is_mbart_50(source, config):
        wanted["tokenizer_class"] = "MBart50Tokenizer"
    return {key: value for key, value in wanted.items() if config.get(key) is None}


def _is_mbart_50(source: Path, config: dict[str, Any]) -> bool:
    if named := read_settings(source / "tokenizer_config.json").get("tokenizer_class"):
        return named.startswith("MBart50")
    mentions = (_MBART_50_LANGUAGE in file.read_bytes() for file in source.glob("*token*.json"))
    return config.get("vocab_size") == _MBART_50_VOCABULARY or any(mentions)


def cached_conversion(source: Path, quantization: str) -> Path:
    """Convert on first use. The cache is keyed by the model's files, so it is never stale."""
    pin = pin_model(str(source), None, weights=True, download=False)
    cache = platformdirs.user_cache_path("batchmill", ensure_exists=True) / "converted"
    folder = cache / digest_value([pin and pin["files"], quantization, _CACHE_VERSION])
    if folder.is_dir():
        return folder
    cache.mkdir(exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.is_dir():
            draft = folder.with_suffix(".draft")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            convert(source, draft, quantization)
            fsync_all(draft)
            draft.rename(folder)
    return folder


def require_apart(output: Path, model: str | None) -> None:
    if model and (folder := Path(model)).is_dir():
        folder = folder.resolve()
        if output.is_relative_to(folder) or folder.is_relative_to(output):
            raise InputError(
                f"--output {output} is, holds or lies in the model's folder {folder}. "
                "Choose a place beside it."
            )
