"""Celery's settings. Retries, back-off and recovery all come from the ledger, not from Redis."""

from typing import Any

from kombu.entity import Exchange, Queue

from ..scheduler.broker import broker_url, transport_options


def celery_settings() -> dict[str, Any]:
    return {
        "imports": [f"{__package__}.service"],
        "broker_url": broker_url(),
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
