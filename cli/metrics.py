"""Prometheus metrics, read from the ledger at each scrape."""

import collections
import threading
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, generate_latest, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..common.errors import InputError
from ..db import Ledger, jobs
from ..scheduler.status.status import live_workers
from ..scheduler.status.status_reader import statuses_of

_USAGE = {
    "calls": "Calls that a language model has answered.",
    "unknown_calls": "Calls whose tokens are not known.",
    "input_tokens": "Tokens of prompts.",
    "output_tokens": "Tokens of answers.",
    "cost": "What the tokens cost, at the job's prices.",
}


class _LedgerCollector(Collector):
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def collect(self) -> Iterator[Metric]:
        per_job = ["job_id", "task"]  # Prometheus keeps the label "job" for itself.
        records = GaugeMetricFamily(
            "batchmill_records", "Records by state.", labels=[*per_job, "state"]
        )
        computed = CounterMetricFamily(
            "batchmill_computed_records", "Records computed.", labels=per_job
        )
        faults = GaugeMetricFamily(
            "batchmill_faults", "Workers that cannot do a job.", labels=per_job
        )
        usage = {
            name: CounterMetricFamily(f"batchmill_{name}", about, labels=per_job)
            for name, about in _USAGE.items()
        }
        backlog = collections.Counter({"gpu": 0, "cpu": 0})
        rows = self._ledger.read(jobs.newest_first)
        queues = {job.id: job.queue for job in rows}
        for each in self._ledger.read(statuses_of, rows, with_rates=False):
            status, queue = each.own, queues[each.job]
            labels = [str(status.job), status.task]
            left = status.total - status.done - status.failed
            for state, count in [("done", status.done), ("failed", status.failed), ("left", left)]:
                records.add_metric([*labels, state], count)
            computed.add_metric(labels, status.computed)
            faults.add_metric(labels, len(status.faults))
            for name, counter in usage.items():
                if (count := getattr(status.usage, name, None)) is not None:
                    counter.add_metric(labels, count)
            if queue and not status.is_at_rest and status.state != "paused":
                backlog[queue] += max(left, 1)  # Writing a table may be all that is left.
        children = collections.Counter(dict.fromkeys(backlog, 0))
        for worker in self._ledger.read(live_workers):
            children.update(dict.fromkeys(worker.queues, worker.concurrency))
        yield from (records, computed, faults, *usage.values())
        yield _per_queue("batchmill_backlog_records", "Records that wait for a queue.", backlog)
        yield _per_queue("batchmill_worker_children", "Children that listen on a queue.", children)


def _per_queue(name: str, description: str, counts: dict[str, int]) -> Metric:
    gauge = GaugeMetricFamily(name, description, labels=["queue"])
    for queue, count in counts.items():
        gauge.add_metric([queue], count)
    return gauge


def _registry(ledger: Ledger) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_LedgerCollector(ledger))
    return registry


def exposition(ledger: Ledger) -> str:
    return generate_latest(_registry(ledger)).decode()


def serve(ledger: Ledger, host: str, port: int) -> None:
    ledger.patience = 2
    try:
        start_http_server(port, host, _registry(ledger))
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Check --port."
        ) from error
    threading.Event().wait()
