"""How many records the engine takes together. Tests lower it, to cross many edges with few rows.

A ledger finds records by their chunk, so all processes on one ledger must agree on it.
"""

from .settings import number

ROWS = int(number("BATCHMILL_CHUNK_ROWS") or 8192)
