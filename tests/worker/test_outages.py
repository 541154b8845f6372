"""An outage costs no row, a row that is always refused fails alone, and answers are saved early."""

import math
import random
import threading
import time
from pathlib import Path

import pytest
import requests
from harness import SHORT_LEASE
from mock_service import Service
from services import wait_until
from test_async_calls import (
    SOURCE,
    answer_in,
    column,
    in_a_folder_of_its_own,  # noqa: F401
    question,
    run,
    with_httpx,
    with_requests,
    write_input,
)

from batchmill import api
from batchmill.tasks import Artifact, Record, Task, task
from batchmill.worker.calls import service_watch


@pytest.fixture
def service():
    with Service() as service:
        yield service


@pytest.fixture
def brief_patience(monkeypatch):
    """With workers=0, the task runs in this process."""
    monkeypatch.setattr(service_watch, "_BRIEF_PATIENCE", 0.5)
    monkeypatch.setattr(service_watch, "_PATIENCE", 3)
    monkeypatch.setattr(service_watch, "_LONGEST_DELAY", 0.25)


def ask(url, text):
    return answer_in(requests.post(url, json=question(text), timeout=60))


@task
def one_by_one(text, *, base_url):
    return ask(base_url, text)


@task(batch_size=16)
def in_groups(text, *, base_url):
    answers = ask(base_url, "|".join(text))["answer"]
    return {"answer": answers.split("|")}


@task
def mostly_without_the_service(text, *, base_url):
    return ask(base_url, text) if text.endswith(("0", "5")) else {"answer": text.upper()}


def down(service, trouble, *, after, seconds):
    """Refuse every call for a while, once so many were paid for."""
    until = []

    def during(text):
        if not until and service.paid.total() >= after:
            until.append(time.monotonic() + seconds)
        return trouble if until and time.monotonic() < until[0] else None

    service.trouble = during


@pytest.mark.usefixtures("brief_patience")
@pytest.mark.parametrize(
    ("kind", "trouble", "after"),
    [
        (with_httpx, 529, 30),
        (with_requests, "reset", 30),
        (one_by_one, 500, 0),
        (one_by_one, 429, 30),
        (in_groups, 502, 2),
        (mostly_without_the_service, 500, 5),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_an_outage_costs_no_row_and_few_calls(service, kind, trouble, after):
    down(service, trouble, after=after, seconds=10 if trouble == 429 else 4)
    texts = write_input(200)
    run(kind, base_url=service.url)
    assert column() == [text.upper() for text in texts]
    assert set(service.paid.values()) == {1}
    assert 0 < service.refused <= 36


@pytest.mark.usefixtures("brief_patience")
@pytest.mark.parametrize(
    ("kind", "status"),
    [(with_httpx, 500), (one_by_one, 429), (in_groups, 500), (with_requests, 403)],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_row_that_is_always_refused_fails_alone_also_as_the_last(service, kind, status):
    service.trouble = lambda text: status if "cursed" in text else None
    texts = write_input(20, "cursed one", *(f"more {n}" for n in range(20)), "the last is cursed")
    job = run(kind, code=1, base_url=service.url, allow_partial=True)
    assert [str(status) in failure.error for failure in job.failures()] == [True, True]
    assert column() == ["" if "cursed" in text else text.upper() for text in texts]
    assert set(service.paid.values()) == {1}


@pytest.mark.usefixtures("brief_patience")
def test_many_bad_rows_in_a_row_are_no_outage_nor_when_only_they_are_tried_again(service):
    service.trouble = lambda text: "reset" if text.startswith("dead") else None
    texts = write_input(5, *(f"dead {n}" for n in range(24)), *(f"more {n}" for n in range(100)))
    for _ in range(2):
        job = run(with_httpx, code=1, base_url=service.url, allow_partial=True)
        assert (job.outcome.state, job.outcome.failed) == ("finished", 24)
    assert column() == ["" if "dead" in text else text.upper() for text in texts]


def test_a_service_that_fails_at_random_costs_no_row(service, monkeypatch):
    monkeypatch.setattr(service_watch, "_LONGEST_DELAY", 0.25)
    chance = random.Random(0)
    service.trouble = lambda text: 500 if chance.random() < 0.4 else None
    texts = write_input(300)
    run(with_httpx, base_url=service.url)
    assert column() == [text.upper() for text in texts]


@pytest.mark.parametrize(
    ("status", "after", "limit", "cause"),
    [(401, 58, None, "denies"), (403, 20, None, "denies"), (503, 20, 1, "--max-outage")],
)
def test_a_denial_or_a_long_outage_halts_the_job_ready_to_go_on(
    service, status, after, limit, cause
):
    down(service, status, after=after, seconds=math.inf)
    texts, reasons = write_input(60), set()
    arguments = {"base_url": service.url, "max_outage": limit}
    job = run(one_by_one, code=1, on_progress=lambda s: reasons.add(s.why or ""), **arguments)
    assert (job.outcome.state, job.outcome.done, job.outcome.failed) == ("halted", after, 0)
    assert cause in job.outcome.why and str(status) in job.outcome.why
    assert any(f"does not answer (HTTP {status})" in why for why in reasons)
    service.trouble = lambda text: None
    run(one_by_one, **arguments)
    assert column() == [text.upper() for text in texts]
    assert service.paid == dict.fromkeys(texts, 1)


class Asking(Task):
    name, queue = "asking", "cpu"
    output: Path
    url: str

    def records(self):
        return [Record(key, key, [f"{key}.txt"]) for key in [*map(str, range(60)), "cursed"]]

    def process(self, model, records):
        for record in records:
            yield Artifact(record, record.outputs[0], ask(self.url, record.data)["answer"])


@pytest.mark.usefixtures("brief_patience")
def test_a_class_outlasts_an_outage_and_loses_only_the_row_that_is_always_refused(service):
    down(service, 500, after=10, seconds=4)
    outage = service.trouble
    service.trouble = lambda text: 500 if text == "cursed" else outage(text)
    job = api.run(Asking(output="out", url=service.url), workers=0)
    assert [failure.key for failure in job.failures()] == ["cursed"]
    assert {file.read_text() for file in Path("out").glob("*.txt")} == set(map(str, range(60)))
    assert set(service.paid.values()) == {1}


def test_celery_workers_wait_out_an_outage_together(cluster, service):
    mill, texts = cluster, write_input(300)
    Path("ask.py").write_text(SOURCE)
    mill.ready(*(mill.worker(BATCHMILL_TASKS="ask.py:ask") for _ in range(2)))
    down(service, 529, after=100, seconds=5)
    files = ["--input", "in.csv", "--output", "out.csv"]
    waiting = mill.start("enqueue", "ask.py:ask", *files, "--url", service.url, "--wait")
    assert "does not answer (HTTP 529)" in waiting.finish(seconds=120).text
    assert column() == [text.upper() for text in texts]
    assert service.paid == dict.fromkeys(texts, 1)
    assert service.refused <= 40


@pytest.mark.parametrize("output", ["out.csv", "shards", "out/{id}.json"])
def test_slow_calls_hold_up_neither_other_calls_nor_the_saving_of_their_answers(
    mill, service, output
):
    texts, released = write_input(200), threading.Event()
    slow = {"text 1", "text 50", "text 120"}
    service.answer = lambda text: (text not in slow or released.wait(90)) and text.upper()
    Path("ask.py").write_text(SOURCE)
    arguments = ["run", "ask.py:ask", "--input", "in.csv", "--output", output]
    arguments += ["--url", service.url, "--concurrency", 4]
    running = mill.start(*arguments, **SHORT_LEASE)
    wait_until(lambda: len(service.paid) == 200 and mill.job().status().done == 197)
    running.kill()
    released.set()
    mill(*arguments)
    assert service.paid == {text: 2 if text in slow else 1 for text in texts}
    mill("verify")
    if output == "out.csv":
        assert column() == [text.upper() for text in texts]
