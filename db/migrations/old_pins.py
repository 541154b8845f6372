"""Pins of ledger schema 0001 named fewer of a model's files.

Only the model's own files can complete them, so that happens when a job's command is next given.
"""

import contextlib
from collections.abc import Callable, Sequence

from ...common.errors import InputError
from ...tasks.models.model_files import was_always_pinned
from ...tasks.models.pins import Pin, identity_of


def completed(pin: Pin, resolve: Callable[[str | None], Pin | None]) -> Pin:
    """A kept pin of a hub's commit, with all of that commit's files."""
    if "known_as" not in pin:
        with contextlib.suppress(InputError):
            if found := resolve(pin["commit"]):
                return Pin(**{**found, "revision": pin["revision"], "known_as": pin["files"]})
    return pin


def continuing(pin: Pin, earlier: Sequence[Pin]) -> Pin:
    """Keep the identity that this model had before pins named all of its files."""
    for other in earlier:
        if other.get("known_as") and other["files"] == pin["files"]:
            return {**pin, "known_as": identity_of(other)}
    taken = [other.get("known_as") for other in earlier]  # Since then, a change would have shown.
    for other in earlier:
        added = pin["files"].keys() - other["files"].keys()
        is_same = other["files"].items() <= pin["files"].items()
        is_old = "known_as" not in other and other["files"] not in taken
        if is_old and is_same and added and not any(map(was_always_pinned, added)):
            return {**pin, "known_as": other["files"]}
    return pin
