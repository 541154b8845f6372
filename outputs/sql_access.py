"""Reaching a SQL table that the ledger names without its password."""

import dataclasses
import os

from ..db import Ledger
from ..storage.sql.address import SqlTable
from ..tasks import task_secrets


def keep_password(table: SqlTable) -> None:
    if table.password:
        task_secrets.given[str(table)] = {"password": table.password}


def reachable(address: str) -> SqlTable:
    """A table from the ledger, with its password if this process has that."""
    password = task_secrets.given.get(address, {}).get("password")
    table = dataclasses.replace(SqlTable.parse(address), password=password)
    return table.with_password_of(os.environ.get(task_secrets.variable_for("output")))


def owner_of(ledger: Ledger, table: SqlTable) -> str:
    """One table may have two URLs, and then has two stores."""
    return f"{ledger.id} {table.label}"
