"""Keeping passwords, keys and tokens out of everything that is stored or shown."""

import functools
import logging
import os
import re
from collections.abc import Callable
from typing import Any

MASK = "***"

_KEY = r"(?:api|access|secret|private|account|subscription|auth)[-_]?key(?:[-_]?id)?"
_VARIABLE = r"(?-i:[A-Z]_(?:KEY|PASS))"
_NAME = rf"password|passwd|pwd|secret|token|credential|signature|cookie|{_KEY}|{_VARIABLE}"
_QUOTE = r"""\\?["']"""
# In each pattern, the first group is kept, and the rest of the match is the secret.
_SECRETS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(://[^\s:/]*:)\S*(?=@)",
        r"(://)[\w.~-]{20,}(?=@)",  # A token in place of a user's name.
        rf"((?:(?:{_NAME})(?:=|{_QUOTE}: ?)|--(?:{_NAME}){_QUOTE}, )b?({_QUOTE}))(?:(?!\2).)+",
        rf"""((?:{_NAME}|[?&]key|[?&]sig)=|--(?:{_NAME}) (?!-))[^\s&"']+""",
        rf"""((?:{_KEY}|password|cookie): )[^\s&"']+""",
        rf"""(authorization(?:{_QUOTE})?[:,] ?b?(?:{_QUOTE})?\w+ |\bBearer (?=\S{{16}}))[^\s"']+""",
        r"(\b(?:sk-|hf_|gh[pos]_|github_pat_))(?=[\w-]*(?-i:[A-Z]))[\w-]{20,}",
        r"(?s)(BEGIN [A-Z ]*PRIVATE KEY-----)[^-]+",
    )
]
_IN_AN_ADDRESS = re.compile(
    r"(://[^\s:/@]*:)[^\s/]+(?=@)"
    r"|([?&](?:api[-_]?key|key|token|sig)=|\b(?i:password|pwd)=)[^\s&;{}]+"
)

_SURELY_SECRET = re.compile(
    rf"(.*[-_])?(password|passwd|passphrase|secret|credentials?|authorization|cookie|{_KEY}"
    r"|(api|access|auth|bearer|bot|github|hf|hub|refresh|session)[-_]?token)|pgpassword|token",
    re.IGNORECASE,
)
_PERHAPS_SECRET = re.compile(
    r"(?!(.*[-_])?(cache|column|field|group|id|join|object|partition|primary|row|sort|text)[-_]key$)"
    r"(?!(.*[-_])?(bos|cls|end|eos|image|mask|pad|sep|special|start|stop|unk)[-_]token$)"
    r"((.*[-_])?(key|token)|.*[-_](pass|pwd))",
    re.IGNORECASE,
)
_LOOKS_RANDOM = re.compile(r"(?!.*\.\w{1,8}$)(?=.*\d)(?=.*[A-Za-z])[\w.~+/=-]{16,}|sk-\S{6,}")
_MARKER = re.compile(r"<[\w/|]+>|\[\w+\]")  # A tokenizer's.
_SWITCHES = {"true", "false", "none", "null"}
_SHORTEST, _SHORTEST_WITHIN_WORDS, _SHORTEST_IN_DIGESTS = 4, 8, 12

_given: set[str] = set()
"""The values of secret options."""


def is_secret(name: str, value: object) -> bool:
    """By its name. Where that leaves it open, by whether the value looks random."""
    if not (isinstance(value, str | bytes) or value is None):
        return False
    if _SURELY_SECRET.fullmatch(name):
        return not _MARKER.fullmatch(str(value))
    return bool(_PERHAPS_SECRET.fullmatch(name) and _LOOKS_RANDOM.fullmatch(str(value)))


def names_a_secret(name: str) -> bool:
    """For what is only shown, where masking too much costs nothing."""
    return bool(re.search(rf"({_NAME})$", name, re.IGNORECASE))


def is_secret_variable(name: str) -> bool:
    """In the environment, a name that could be a secret's nearly always is."""
    return bool(_SURELY_SECRET.fullmatch(name) or _PERHAPS_SECRET.fullmatch(name))


def masked(name: str, value: Any) -> Any:
    """An option's value as JSON, without its secrets. These are from now on hidden in messages."""
    if isinstance(value, dict):
        return {key: masked(str(key), part) for key, part in value.items()}
    if isinstance(value, list):
        one = name if name.lower() == "tokens" else name.removesuffix("s")  # Those are a text's.
        return [masked(one, part) for part in value]
    if value and is_secret(name, value):
        hide(value)
        return MASK
    return secret_remover()(value) if isinstance(value, str) else value


def hide(value: str) -> None:
    _given.update([value, value.rpartition(" ")[2]] if value not in ("", MASK) else ())


def secret_remover() -> Callable[[str], str]:
    """For values, where `redact` would take out too much."""
    known = [each for each in _known_values() if len(each) >= _SHORTEST_IN_DIGESTS]

    def remove(text: str) -> str:
        for secret in known:
            text = text.replace(secret, MASK)
        return _IN_AN_ADDRESS.sub(rf"\1\2{MASK}", text) if "://" in text or "=" in text else text

    return remove


def redact(text: str) -> str:
    for secret in _known_values():
        if secret in text:
            edge = "" if len(secret) >= _SHORTEST_WITHIN_WORDS else r"\w"
            pattern = f"(?<!{edge}){re.escape(secret)}(?!{edge})" if edge else re.escape(secret)
            text = re.sub(pattern, MASK, text)
    for pattern in _SECRETS:
        text = pattern.sub(rf"\1{MASK}", text)
    return text


def _known_values() -> list[str]:
    return _values_among(tuple(os.environb.items()), frozenset(_given))


@functools.lru_cache(1)
def _values_among(variables: tuple[tuple[bytes, bytes], ...], given: frozenset[str]) -> list[str]:
    """Longest first, since one may hold another."""
    values = {os.fsdecode(v) for name, v in variables if is_secret_variable(os.fsdecode(name))}
    found = {each.strip() for each in values | given}
    telling = (each for each in found if len(each) >= _SHORTEST and each.lower() not in _SWITCHES)
    return sorted(telling, key=len, reverse=True)


def redact_url(url: str) -> str:
    """Redact a URL that may be malformed: anything up to its last @ may be the password."""
    return redact(re.sub(r"(^|://)([^:/@]*:)(?!//).*@", r"\1\2***@", url, count=1, flags=re.DOTALL))


def _redact_log(record: logging.LogRecord) -> bool:
    text = logging.Formatter().format(record)
    record.msg, record.args, record.exc_info, record.exc_text = redact(text), (), None, None
    return True


logging.getLogger("batchmill").addFilter(_redact_log)
