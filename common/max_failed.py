"""--max-failed: how many failed records a job may leave out."""

import re
from fractions import Fraction

from .errors import InputError


def as_limit(given: object) -> str | None:
    if given is None:
        return None
    if not re.fullmatch(r"[0-9]+|[0-9]*\.?[0-9]+%", limit := str(given).replace(" ", "")):
        raise InputError(f"--max-failed {given} is no whole number, and no share such as 1%.")
    return limit


def is_within(limit: str | None, failed: int, total: int) -> bool:
    if limit and limit.endswith("%"):
        return failed * 100 <= Fraction(limit[:-1]) * total
    return failed <= int(limit or 0)
