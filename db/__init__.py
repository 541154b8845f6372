"""The ledger: its schema, and every change of state as a named function of a connection.

Queries that are polled are built once, since building one costs more than running it.
"""

from .ledger import Ledger, LedgerAway, LedgerFull
from .scope import Scope

__all__ = ["Ledger", "LedgerAway", "LedgerFull", "Scope"]
