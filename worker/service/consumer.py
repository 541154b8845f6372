"""Celery's consumer, which would wait up to half a minute before it tries the broker again."""

import functools
from typing import Any

from celery.worker import consumer

_PAUSES = {"interval_start": 0.5, "interval_step": 0.5, "interval_max": 2}


class Consumer(consumer.Consumer):
    def ensure_connected(self, conn: Any) -> Any:
        conn.ensure_connection = functools.partial(conn.ensure_connection, **_PAUSES)
        return super().ensure_connected(conn)
