"""Numbers that the environment may set."""

import math
import os

from .errors import InputError


def number(variable: str) -> float | None:
    if not (text := os.environ.get(variable)):
        return None
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise InputError(f'{variable} is "{text}". Set it to a number above 0.')
    return value


def lease_seconds() -> float:
    """How long a worker keeps its records without a heartbeat."""
    return number("BATCHMILL_LEASE_SECONDS") or 30


def helper_setting() -> int | None:
    """How many helpers each worker child gets. None lets each job's needs decide."""
    if not (text := os.environ.get("BATCHMILL_HELPERS")):
        return None
    if not text.isdecimal():
        raise InputError(f'BATCHMILL_HELPERS is "{text}". Set it to a whole number, 0 or more.')
    return int(text)
