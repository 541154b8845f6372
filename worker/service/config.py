"""Celery's settings. Retries, back-off and recovery all come from the ledger, not from Redis."""

import os
from typing import Any

import click
from click.core import ParameterSource
from kombu.entity import Exchange, Queue

from ...scheduler.broker import broker_url, transport_options

# Celery prefers each of these to its settings, and puts the value of -b into the first.
_OVERRIDES = ("CELERY_BROKER_URL", "CELERY_BROKER_READ_URL", "CELERY_BROKER_WRITE_URL")


def celery_settings() -> dict[str, Any]:
    return {
        "imports": [f"{__package__}.service"],
        "worker_consumer": f"{__package__}.consumer:Consumer",
        "broker_url": _choose_broker(),
        "broker_transport_options": transport_options(),
        "broker_connection_retry_on_startup": True,
        "broker_connection_max_retries": None,
        "broker_channel_error_retry": True,
        "task_queues": [Queue(name, Exchange(name), name) for name in ("gpu", "cpu")],
        "task_default_queue": "gpu",
        "accept_content": ["json"],
        "task_ignore_result": True,
        # A late acknowledgement would strand a killed worker's messages for an hour.
        "task_acks_late": False,
        "worker_prefetch_multiplier": 1,
        "worker_disable_prefetch": True,
        # CUDA, OpenMP and tokenizers do not survive a fork.
        "worker_pool_start_method": "spawn",
        "worker_proc_alive_timeout": 600,
        "worker_lost_wait": 0.5,
        "worker_send_task_events": True,
        "worker_cancel_long_running_tasks_on_connection_loss": False,
    }


def _choose_broker() -> str:
    """-b, or else the broker that `enqueue` would take, with its certificate checked."""
    context = click.get_current_context(silent=True)
    command = context.find_root() if context else None
    is_typed = command and command.get_parameter_source("broker") == ParameterSource.COMMANDLINE
    url = broker_url(command.params["broker"] if command and is_typed else None)
    os.environ.update(
        {name: url for name in (*_OVERRIDES, "BATCHMILL_BROKER") if name in os.environ}
    )
    return url
