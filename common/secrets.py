"""Keeping passwords, keys and tokens out of every message that is stored or shown."""

import re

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


def redact(text: str) -> str:
    for pattern in _SECRETS:
        text = pattern.sub(r"\1***", text)
    return text


def names_a_secret(name: str) -> bool:
    return bool(re.search(rf"({_NAME})$", name, re.IGNORECASE))


def redact_url(url: str) -> str:
    """Redact a URL that may be malformed: anything up to its last @ may be the password."""
    return redact(re.sub(r"(^|://)([^:/@]*:)(?!//).*@", r"\1\2***@", url, count=1, flags=re.DOTALL))
