"""Bringing a ledger's schema up to date. Alembic is imported only when there is work for it."""

from sqlalchemy import Connection, inspect, text

from ..common.errors import InputError
from .sql import is_sqlite

HEAD = "0012"
VERSION_TABLE = "batchmill_version"


def is_current(db: Connection) -> bool:
    if not inspect(db).has_table(VERSION_TABLE):
        return False
    found = db.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))
    if found and found > HEAD:
        raise InputError(
            f"The ledger has schema {found}, and this batchmill knows only {HEAD}. "
            "Upgrade batchmill."
        )
    return found == HEAD


def upgrade(db: Connection) -> None:
    from alembic import command
    from alembic.config import Config

    if not is_sqlite(db):
        db.execute(text("SELECT pg_advisory_xact_lock(hashtext('batchmill migration'))"))
        db.execute(text("SET LOCAL idle_in_transaction_session_timeout = 0"))
    config = Config(attributes={"connection": db})
    config.set_main_option("script_location", f"{__package__}:migrations")
    command.upgrade(config, "head")
