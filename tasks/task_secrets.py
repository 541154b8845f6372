"""Getting the values of secret options to the processes of a job, past the ledger."""

import json
import os
from collections.abc import Mapping
from typing import Any

from ..common.errors import WorkerFault, flag
from . import Task

given: dict[str, dict[str, Any]] = {}
"""By their job's command, those given to this process. Its children get them through pipes."""


def variable_for(option: str) -> str:
    return f"BATCHMILL_SECRET_{option.upper()}"


def needs_of(task: Task) -> dict[str, bool]:
    """For each option with a secret, whether it is at its default, which a worker has too."""
    fields = type(task).model_fields
    return {
        name: fields[name].get_default(call_default_factory=True) in (getattr(task, name), value)
        for name, value in task.secrets().items()
    }


def with_secrets(
    kind: type[Task],
    options: Mapping[str, Any],
    needs: Mapping[str, bool],
    at_hand: Mapping[str, Any],
) -> dict[str, Any]:
    found = dict(options)
    for name, is_default in needs.items():
        field = kind.model_fields.get(name)
        if name in at_hand:
            found[name] = at_hand[name]
        elif text := os.environ.get(variable_for(name)):
            found[name] = text if isinstance(options[name], str) else json.loads(text)
        elif (
            is_default
            and field
            and not field.is_required()
            and field.get_default(call_default_factory=True)
        ):
            del found[name]
        else:
            raise WorkerFault(
                f"{flag(name)} has a secret, which the ledger does not keep. "
                f"Set {variable_for(name)} to its value here."
            )
    return found
