"""The tokens under which attempts and commands write files."""

import contextlib
import secrets
from collections.abc import Iterator

from ..common import processes
from . import attempts
from .ledger import Ledger


def new_token(ledger: Ledger) -> str:
    """A token starts with its ledger's id, so that a staging folder shows whose it is."""
    return ledger.id + secrets.token_hex(7)


@contextlib.contextmanager
def upkeep_token(ledger: Ledger, root_id: int) -> Iterator[str]:
    """Under this token a command may write packs, and none is collected before it is listed."""
    token = new_token(ledger)
    ledger.write(attempts.begin_upkeep, token, root_id, processes.identify())
    try:
        yield token
    finally:
        # Also for a scan that has lost its lease.
        ledger.guarded(lambda db: None).write(attempts.end_upkeep, token)
