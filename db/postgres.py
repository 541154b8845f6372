"""PostgreSQL as a ledger: its connections, and keeping a silent client from holding its locks."""

from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event, text
from sqlalchemy.exc import DBAPIError

from ..common.errors import InputError
from ..common.settings import lease_seconds

_APPLICATION = "batchmill"
_DISK_FULL = "53100"
_POOLED = "is behind a pooler"
_CONNECT_SECONDS = 5
_CONNECTIONS = 5
_LEAST_STALL_SECONDS = 5
_END_STALLED = text("""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = current_user AND application_name = :name
      AND state = 'active' AND wait_event_type = 'Client' AND backend_xid IS NOT NULL
      AND date_part('epoch', clock_timestamp() - state_change) > :seconds
""")


def open_engine(url: URL) -> Engine:
    stall_ms = int(_stall_seconds() * 1000)
    settings = {
        "lock_timeout": 2 * stall_ms,
        "idle_in_transaction_session_timeout": stall_ms,
        # Statistics lag far behind a queue table, and every query here has its index.
        "enable_seqscan": "off",
        "enable_bitmapscan": "off",
        "jit": "off",
    }
    defaults = {"connect_timeout": _CONNECT_SECONDS, "tcp_user_timeout": stall_ms}
    defaults |= {"keepalives_idle": 5, "keepalives_interval": 2}
    arguments = {name: value for name, value in defaults.items() if name not in url.query}
    # Without a client encoding, a SQL_ASCII database would give bytes in place of text.
    fixed = {"application_name": _APPLICATION, "client_encoding": "UTF8"}
    # A process's threads share a few connections and keep them: each new one forks the server.
    pool = {"pool_size": _CONNECTIONS, "max_overflow": 0, "pool_timeout": None}
    engine = create_engine(url, connect_args=arguments | fixed, **pool)

    @event.listens_for(engine, "connect")
    def configure(connection: Any, entry: Any) -> None:
        """By statements, since PgBouncer refuses or drops start-up options."""
        _require_unicode(connection.info.parameter_status("server_encoding"), url)
        (backend,) = connection.execute("SELECT pg_backend_pid()").fetchone()
        # A pooler names a process id of its own, and may give each transaction another session.
        entry.info[_POOLED] = backend != connection.info.backend_pid
        if entry.info[_POOLED]:
            connection.prepare_threshold = None
        else:
            connection.execute(_setting(settings, "SESSION"))
        connection.commit()

    @event.listens_for(engine, "begin")
    def configure_transaction(db: Connection) -> None:
        if db.connection.info[_POOLED]:
            db.exec_driver_sql(_setting(settings, "LOCAL"))

    return engine


def _setting(settings: dict[str, Any], scope: str) -> str:
    return "; ".join(f"SET {scope} {name} = {value}" for name, value in settings.items())


def _require_unicode(encoding: str, url: URL) -> None:
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise InputError(
            f'The database "{url.database}" is in {encoding}, which cannot hold every text. '
            "Make one with: createdb --encoding UTF8 --locale C --template template0"
        )


def end_stalled_sessions(db: Connection) -> None:
    """No timeout before PostgreSQL 17 ends a client that stops within a statement, such as COPY."""
    db.execute(_END_STALLED, {"name": _APPLICATION, "seconds": _stall_seconds()})


def _stall_seconds() -> float:
    return max(lease_seconds(), _LEAST_STALL_SECONDS)


def is_full(error: DBAPIError) -> bool:
    return getattr(error.orig, "sqlstate", None) == _DISK_FULL
