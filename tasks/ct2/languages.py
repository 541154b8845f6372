"""The language codes of mBART, NLLB, M2M100 and Marian, as their tokenizers spell them."""

import difflib
import re
from typing import NamedTuple

from .. import InputError
from ..models.tokenizing import Tokenizing

_LANGUAGE_TOKEN = re.compile(r"[a-z]{2}_[A-Z]{2}|[a-z]{3}_[A-Z][a-z]{3}|__[a-z]{2,3}__")


class Prefixes(NamedTuple):
    """The tokens that tell a model the target language, by where it expects them."""

    source: list[str]
    target: list[str]


def set_languages(tokenizing: Tokenizing, source: str | None, target: str | None) -> Prefixes:
    """Make a tokenizer mark the source language, if it does so."""
    codes = {token.strip("<>"): token for token in tokenizing.target_codes()}
    if codes and (target or len(codes) > 1):
        if source:
            raise InputError("This model takes no source language. Leave out --source-lang.")
        return Prefixes([codes[_check(target and target.strip("<>"), "--target-lang", codes)]], [])
    known = tokenizing.added_pieces()
    tokens = {token.strip("_"): token for token in known if _LANGUAGE_TOKEN.fullmatch(token)}
    if not tokens:
        if source or target:
            raise InputError(
                "This model takes no language codes. Leave out --source-lang and --target-lang. "
                'T5 takes --prefix "translate English to German: ".'
            )
        return Prefixes([], [])
    source, target = (
        _check(source, "--source-lang", tokens),
        _check(target, "--target-lang", tokens),
    )
    tokenizing.full.src_lang = source
    if tokens[source] not in tokenizing.pieces_of(*tokenizing.encode(["a"])):
        raise InputError(
            f"The model's tokenizer ignores --source-lang {source}, as happens when its folder "
            "lacks tokenizer_config.json. Name the original model with --tokenizer."
        )
    return Prefixes([], [tokens[target]])


def _check(code: str | None, flag: str, tokens: dict[str, str]) -> str:
    if code and code.strip("_") in tokens:
        return code.strip("_")
    if not code:
        raise InputError(f"This model needs {flag}, such as {', '.join(sorted(tokens)[:3])}.")
    by_lower = {known.lower(): known for known in sorted(tokens)}
    wanted = code.lower().replace("-", "_")
    close = difflib.get_close_matches(wanted, by_lower, n=3)
    close += [known for known in by_lower if known.startswith(wanted[:2])]
    suggestions = [by_lower[known] for known in dict.fromkeys(close or by_lower)][:6]
    raise InputError(
        f'{flag} "{code}" is unknown to this model. Try one of: {", ".join(suggestions)}.'
    )
