"""The store of results that each output has."""

import os

from ..scheduler import erasing
from ..scheduler.erasing import Cleaning
from ..scheduler.sql_places import output_named
from .job import LedgerLike, open_ledger


def clean(
    output: str | os.PathLike[str], *, ledger: LedgerLike = None, dry_run: bool = False
) -> Cleaning:
    """Delete an output's results that are not published. With `dry_run`, only count them."""
    opened = open_ledger(ledger, create=False)
    return erasing.clean(opened, output_named(opened, output), dry_run=dry_run)
