"""The ledger: its schema, and every change of state as a named function of a connection."""

from .ledger import Ledger, LedgerAway, LedgerFull
from .scope import Scope

__all__ = ["Ledger", "LedgerAway", "LedgerFull", "Scope"]
