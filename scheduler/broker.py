"""Redis, which only carries the call to work. Losing or repeating a message costs time alone."""

import collections
import functools
import os
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import urlsplit

from celery import Celery
from kombu.connection import Connection

from ..common.errors import InputError, describe, malformed_url
from ..common.secrets import redact, redact_url
from ..db import Ledger, Scope, attempts, progress
from ..db.rows import JobRow
from .status.status import live_workers

TURN = "batchmill.turn"
DEFAULT_URL = "redis://localhost:6379/0"

_SPARE_CALLS = 4
_MAX_WINDOW = 1024
_LONG_QUEUE = 64
_TIMEOUT_SECONDS = 5
_MARK = re.compile(rb"<\w+/\d+>")


def broker_url(url: str | None = None) -> str:
    named = os.environ.get("BATCHMILL_BROKER") or os.environ.get("CELERY_BROKER_URL")
    url = url or named or DEFAULT_URL
    if not url.startswith(("redis://", "rediss://", "redis+socket://")):
        raise InputError(f"{redact_url(url)} is not a broker. Name one as redis://host:6379/0.")
    if not _is_well_formed(url):
        raise malformed_url("broker", url)
    if url.startswith("rediss://") and "ssl_cert_reqs" not in url:
        # Left to itself, kombu would accept any certificate.
        url += ("&" if "?" in url else "?") + "ssl_cert_reqs=required"
    return url


def _is_well_formed(url: str) -> bool:
    """A bare /, ? or # in a password ends the address, and makes a host of what came before."""
    try:
        parts = urlsplit(url)
        parts.port  # noqa: B018 - raises unless it is a number
    except ValueError:
        return False
    return (
        not parts.netloc or "@" not in parts.path + parts.query.partition("=")[0] + parts.fragment
    )


def transport_options() -> dict[str, Any]:
    return {
        "socket_timeout": 3 * _TIMEOUT_SECONDS,
        "socket_connect_timeout": _TIMEOUT_SECONDS,
        "socket_keepalive": True,
    }


class Broker:
    def __init__(self, url: str | None = None) -> None:
        self.url = broker_url(url)
        self.name = redact_url(self.url)
        self._app = Celery("batchmill", set_as_current=False)
        self._app.conf.update(task_ignore_result=True, task_publish_retry=False)
        self._connection: Any = None
        self._lock = threading.Lock()

    def check(self) -> None:
        self.length_of("gpu")

    def eviction_policy(self) -> str:
        memory = self._use(lambda connection: connection.default_channel.client.info("memory"))
        return memory.get("maxmemory_policy", "noeviction")

    def length_of(self, queue: str) -> int:
        return self._use(lambda connection: connection.default_channel.client.llen(queue))

    def waiting(self, queue: str) -> collections.Counter[bytes]:
        """How many messages in a queue bear each job's mark."""
        messages = self._use(
            lambda connection: connection.default_channel.client.lrange(queue, 0, 8 * _MAX_WINDOW)
        )
        return collections.Counter(m[0] for each in messages if (m := _MARK.search(each)))

    def announce(self, ledger: Ledger, jobs: Sequence[JobRow]) -> None:
        """Call workers to new jobs at once.

        If the queue is long, the workers' upkeep does it later.
        """
        due = [job for job in jobs if job.queue and self.length_of(job.queue) < _LONG_QUEUE]
        self.top_up(ledger, due)

    def top_up(self, ledger: Ledger, jobs: Sequence[JobRow]) -> None:
        """For each job, keep a message waiting for each child that is not at it, and no more."""
        if not jobs:
            return
        alive, unclosed = ledger.read(live_workers), ledger.read(attempts.unclosed)
        waiting = functools.cache(self.waiting)
        for job in jobs:
            listeners = {row.id: row.concurrency for row in alive if job.queue in row.queues}
            busy = {a.process for a in unclosed if a.job_id == job.id and a.worker_id in listeners}
            # Busy children get no message, so that the next one they take may be another job's.
            window = min(max(sum(listeners.values()), 1), _MAX_WINDOW) - len(busy)
            if job.batch_size == 1:
                window += _SPARE_CALLS
            if (sent := waiting(job.queue)[_mark(ledger, job).encode()]) < window:
                for _ in range(ledger.read(progress.claimable, job.id, Scope(), window) - sent):
                    self._send(ledger, job)

    def _send(self, ledger: Ledger, job: JobRow) -> None:
        self._use(
            lambda connection: self._app.send_task(
                TURN,
                kwargs={"ledger": ledger.id, "job": job.id},
                queue=job.queue,
                shadow=job.task,
                headers={"batchmill": _mark(ledger, job)},
                connection=connection,
                retry=False,
            )
        )

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.collect()

    def _use(self, action: Callable[[Any], Any]) -> Any:
        with self._lock:
            try:
                if self._connection is None:
                    options = transport_options() | {"max_retries": 0}
                    self._connection = Connection(self.url, transport_options=options)
                    self._connection.ensure_connection(max_retries=0)
                return action(self._connection)
            except Exception as error:
                self.close()
                cause = describe(error).partition(": ")[2].rstrip(".")
                raise InputError(
                    redact(f"Cannot reach the broker {self.name} ({cause}). ")
                    + "Start Redis or check --broker; `batchmill run` needs no broker."
                ) from error


def _mark(ledger: Ledger, job: JobRow) -> str:
    return f"<{ledger.id}/{job.id}>"
