"""The text of a version's code and prompts, and how one version differs from another."""

import difflib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ...common.errors import flag
from ...common.secrets import MASK, names_a_secret, redact
from ...tasks.models.pins import identity_of, revision_of

# Settings files are left out, since they often hold keys.
_KEPT = {".py", ".txt", ".md", ".j2", ".jinja", ".jinja2", ".prompt", ".tmpl", ".sql"}
_MOST_BYTES = 256 << 10
_LONE_WORD = re.compile(r"\A\s*[!-~]{16,}\s*\Z")
"""A file with nothing else is more likely a key than a prompt."""
_AFTER_A_SECRETS_NAME = re.compile(
    r"(key|secret|passw[a-z]*|pwd|token|credential|cookie)s?\b([^\n\[({]*[\[({][^\])}]*)?.*",
    re.IGNORECASE,
)
"""The rest of the line, and of a bracket that opens there."""
_GIVEN_TEXT = re.compile(r"""\A(\w+["'\]]*\s*(?::\s*\w+\s*)?[=:]\s*\w?["'])[^"'\n]+""")
_QUOTED_WORD = re.compile(r"""(["'])(?![A-Z_]+\1)[^\s"']{6,}\1""")


def text_to_keep(file: Path) -> str | None:
    if file.suffix not in _KEPT or names_a_secret(file.stem):
        return None
    if not file.is_file() or file.stat().st_size > _MOST_BYTES:
        return None
    text = file.read_text("utf-8", "replace")
    return redact(_LONE_WORD.sub(MASK, _AFTER_A_SECRETS_NAME.sub(_without_words, text)))


def _without_words(found: re.Match[str]) -> str:
    return _GIVEN_TEXT.sub(rf"\1{MASK}", _QUOTED_WORD.sub(rf"\1{MASK}\1", found[0]))


def changes_between(old: Sequence[Any], new: Sequence[Any]) -> tuple[list[str], list[str]]:
    """For two versions' steps: what has changed, and the lines of a unified diff."""
    earlier = {step["job"]["output"]: step for step in old}
    changes, edit = [], {}
    for step in new:
        job, before = step["job"], earlier.pop(step["job"]["output"], None)
        if before is None:
            changes.append(f"new step {job['task']}")
        elif before["job"]["recipe"] != job["recipe"]:
            edits = _edits(_texts_of(before), _texts_of(step))
            found = [*_other_options(before, step), *edits] or ["its code, or what that reads"]
            changes += [f"{job['task']}: {each}" if len(new) > 1 else each for each in found]
            edit |= edits
    changes += [f"no step {step['job']['task']}" for step in earlier.values()]
    return changes, [line for lines in edit.values() for line in lines]


def _texts_of(step: Any) -> dict[str, str]:
    """With the options that are too long for a line, such as a prompt or a schema."""
    texts = dict(step["texts"])
    for name, value in step["options"].items():
        if isinstance(value, dict):
            texts[flag(name)] = json.dumps(value, indent=1, ensure_ascii=False)
        elif isinstance(value, str) and ("\n" in value or "{{" in value):
            texts[flag(name)] = value
    return texts


def _other_options(before: Any, step: Any) -> Iterator[str]:
    old, new = before["job"], step["job"]
    shown_as_edits = _texts_of(before).keys() & _texts_of(step).keys()
    if old["task"] != new["task"]:
        yield f"{old['task']} → {new['task']}"
        return
    if old["version"] != new["version"]:
        yield f"task version {old['version']} → {new['version']}"
    for name in step["options"] or new["options"]:
        was, now = old["options"].get(name), new["options"][name]
        pins = old["pins"].get(name), new["pins"].get(name)
        if flag(name) in shown_as_edits:
            continue
        if was != now:
            yield f"{flag(name)} {was!r} → {now!r}"
        elif all(pins) and identity_of(pins[0]) != identity_of(pins[1]):
            yield f"{flag(name)} at {revision_of(pins[0])} → {revision_of(pins[1])}"


def _edits(old: dict[str, str], new: dict[str, str]) -> dict[str, list[str]]:
    return {
        name: [f"{name}:", *_changed_lines(old[name], text)]
        for name, text in new.items()
        if old.get(name, text) != text
    }


def _changed_lines(old: str, new: str) -> list[str]:
    """Without the two lines that name the files."""
    return list(difflib.unified_diff(old.splitlines(), new.splitlines(), n=1, lineterm=""))[2:]
