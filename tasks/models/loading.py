"""Loading from transformers: quietly, from local files, and never running a model's own code."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from ...common.errors import InputError, describe
from ...storage.digests import signature_of_files
from .checkpoints import watching_weights

Loaded = TypeVar("Loaded")

_KEPT = 8


def quiet_transformers() -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


@contextlib.contextmanager
def explaining_failure(folder: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{folder} needs its own code to be run. If you trust it, use embed with "
                "--trust-remote-code, or load it in a task of your own."
            ) from error
        raise InputError(f"{folder} does not load as {kind}: {describe(error)[:300]}") from error


def load_pretrained(
    kind: str, folder: Path, *, trust_remote_code: bool = False, **options: Any
) -> Any:
    loader = getattr(quiet_transformers(), kind)
    with explaining_failure(folder, kind):
        return loader.from_pretrained(folder, trust_remote_code=trust_remote_code, **options)


def load_whole_model(kind: str, folder: Path, **options: Any) -> Any:
    """For a model of which every part is used."""
    require_usable_adapter(folder)
    with watching_weights() as missing:
        model = load_pretrained(kind, folder, **options)
    missing.refuse()
    return model


def has_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").is_file()


def require_usable_adapter(folder: Path) -> None:
    """Without peft, transformers passes over an adapter in silence."""
    if has_adapter(folder) and not importlib.util.find_spec("peft"):
        raise InputError(
            f"{folder} holds an adapter, which needs peft. Run: pip install peft. "
            "Or merge it into the weights with merge_and_unload(), and save that."
        )


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in ("tokenizer.json", "*vocab*", "*.model"))


def load_tokenizer(folder: Path, **options: Any) -> Any:
    """transformers makes an empty tokenizer of a folder without one, so that is checked here."""
    if not has_tokenizer(folder):
        raise InputError(f"{folder} holds no tokenizer. Save the model's tokenizer into it.")
    return load_pretrained("AutoTokenizer", folder, **options)


def load_image_processor(folder: Path, **options: Any) -> Any:
    """Always Pillow's, so that results do not depend on whether torchvision is installed."""
    return load_pretrained("AutoImageProcessor", folder, backend="pil", **options)


def kept_while_unchanged(load: Callable[..., Loaded]) -> Callable[..., Loaded]:
    """Cache what is loaded from a folder, the first argument, until a file in it changes."""

    @functools.lru_cache(maxsize=_KEPT)
    def cached(signature: str, *arguments: Any) -> Loaded:
        return load(*arguments)

    def load_or_reuse(folder: Path, *arguments: Any) -> Loaded:
        files = sorted(
            file for file in [*folder.glob("*"), *folder.glob("[0-9]*/*")] if file.is_file()
        )
        return cached(signature_of_files(files), folder, *arguments)

    return load_or_reuse
