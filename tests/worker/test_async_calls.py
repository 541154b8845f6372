"""Functions that call a service: many at once, at a rate, and pausing when it says "later"."""

import asyncio
import collections
import csv
import threading
import time
from pathlib import Path

import httpx
import pytest
import requests
from harness import REPOSITORY, SHORT_LEASE
from mock_service import Service
from services import wait_until

from batchmill import api
from batchmill.tasks import Drop, RetryLater, task

LABEL = f"{REPOSITORY}/tests/openai_tasks.py:label"


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(mill, monkeypatch):
    monkeypatch.chdir(mill.folder)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("OPENAI_API_KEY", "mock")


@pytest.fixture
def service():
    with Service() as service:
        yield service


def write_input(count, *more):
    texts = [*(f"text {n}" for n in range(count)), *more]
    Path("in.csv").write_text("text\n" + "".join(f"{text}\n" for text in texts))
    return texts


def run(kind, code=0, **arguments):
    job = api.run(kind, input="in.csv", output="out.csv", workers=0, **arguments)
    assert job.outcome.exit_code == code, (job.outcome.why, list(job.failures()))
    return job


def column(name="answer"):
    with open("out.csv") as file:
        return [row[name] for row in csv.DictReader(file)]


def question(text):
    return {"messages": [{"role": "user", "content": text}]}


def answer_in(response):
    response.raise_for_status()
    return {"answer": response.json()["choices"][0]["message"]["content"]}


@task(load=httpx.AsyncClient)
async def with_httpx(client, text, *, base_url):
    return answer_in(await client.post(base_url, json=question(text)))


@task(concurrency=4)
def with_requests(text, *, base_url):
    return answer_in(requests.post(base_url, json=question(text), timeout=60))


@pytest.mark.parametrize(("concurrency", "most"), [(None, 8), (20, 20)])
def test_as_many_calls_run_at_once_as_the_concurrency_says(concurrency, most):
    running, peaks, is_full = set(), [], asyncio.Event()

    @task
    async def slow(text):
        running.add(text)
        peaks.append(len(running))
        if len(running) == most:  # One call too many would begin in this time.
            asyncio.get_running_loop().call_later(0.1, is_full.set)
        await asyncio.wait_for(is_full.wait(), 20)
        running.remove(text)
        return Drop("first") if text == "text 0" else {"answer": text.upper()}

    texts = write_input(100)
    run(slow, concurrency=concurrency)
    assert max(peaks) == most
    assert column() == [text.upper() for text in texts[1:]]


@pytest.mark.parametrize(
    ("kind", "options", "status"),
    [(with_httpx, {}, 429), (with_requests, {}, 503), (LABEL, {"model": "mock"}, 429)],
    ids=["httpx", "requests", "openai"],
)
def test_a_service_that_says_later_pauses_the_job_and_no_answer_is_paid_twice(
    service, kind, options, status
):
    service.allowed, service.window, service.status = 6, 0.4, status
    texts = write_input(18)
    run(kind, base_url=service.url, **options)
    assert column() == [text.upper() for text in texts]
    assert service.paid == dict.fromkeys(texts, 1)
    # Each pause costs the calls that were under way, at most eight, and follows six answers.
    assert service.refused <= 8 * 3


def test_a_record_is_never_charged_for_later_and_status_says_why_the_job_waits():
    refusals, reasons = [], set()

    @task
    def patient(text):
        if text == "text 1" and len(refusals) < 4:
            refusals.append(time.monotonic())
            raise RetryLater(0.5 if len(refusals) == 1 else 0.05, "the mill is busy")
        return {"answer": text}

    texts = write_input(3)
    run(patient, on_progress=lambda status: reasons.add(status.why))
    assert column() == texts
    assert refusals[1] - refusals[0] >= 0.5
    assert any("the mill is busy" in (why or "") for why in reasons)


def test_a_call_that_fails_or_hangs_repeats_no_other(service):
    @task(load=httpx.AsyncClient)
    async def ask(client, text):
        if text == "hangs":
            await asyncio.Event().wait()
        if text == "exits":
            raise SystemExit
        return answer_in(await client.post(service.url, json=question(text)))

    texts = write_input(5, "bad", "exits", "hangs", "last")
    job = run(ask, code=1, timeout=1, max_outage=2, allow_partial=True)
    errors = {texts[int(failure.key) - 1]: failure.error for failure in job.failures()}
    assert errors.keys() == {"bad", "exits", "hangs"}
    assert "400" in errors["bad"]
    assert "--timeout" in errors["hangs"]
    assert column() == ["" if text in errors else text.upper() for text in texts]
    assert {service.paid[text] for text in texts if text not in errors} == {1}


BLOCKING = """
import pathlib, time
from batchmill.tasks import task

@task
async def stuck(text):
    if not (sign := pathlib.Path(__file__).with_name("has-blocked")).exists():
        sign.touch()
        time.sleep(3600)
    return {"answer": text}
"""


def test_the_timeout_also_ends_a_call_that_blocks_the_event_loop(mill):
    texts = write_input(2)
    Path("stuck.py").write_text(BLOCKING)
    files = ["--input", "in.csv", "--output", "out.csv"]
    running = mill.start("run", "stuck.py:stuck", *files, "--timeout", 0.5, "--workers", 1)
    assert "timed out" in running.finish(seconds=90).text
    assert column() == texts


def test_a_spent_quota_halts_the_job_and_the_example_goes_on_afterwards(service):
    service.allowed, service.window, service.error_type = 5, 3600, "insufficient_quota"
    service.answer = lambda text: "Positive." if text < "text 5" else "Hard to say"
    texts = write_input(10)
    job = run(LABEL, code=1, base_url=service.url, model="mock")
    assert (job.outcome.state, job.outcome.failed) == ("halted", 0)
    assert "quota is spent" in (job.outcome.why or "")
    service.allowed = 100
    run(LABEL, base_url=service.url, model="mock")
    assert column("label") == ["positive"] * 5 + [""] * 5
    assert service.paid == dict.fromkeys(texts, 1)


SOURCE = """
import json, os, urllib.request
from batchmill.tasks import task

@task(concurrency=2)
def ask(text, *, url):
    question = json.dumps({"messages": [{"content": text}]}).encode()
    with urllib.request.urlopen(url, question) as response:
        answer = json.load(response)["choices"][0]["message"]["content"]
    return {"answer": answer, "child": os.getpid()}
"""


def test_celery_workers_share_one_rate_and_one_of_them_may_be_killed(sqlite_cluster, service):
    mill, rate, texts = sqlite_cluster, 40, write_input(160)
    Path("ask.py").write_text(SOURCE)
    workers = [mill.worker(BATCHMILL_TASKS="ask.py:ask", **SHORT_LEASE) for _ in range(2)]
    mill.ready(*workers)
    killed = threading.Event()
    service.answer = lambda text: (len(service.paid) < 120 or killed.wait(60)) and text.upper()
    job = api.enqueue(
        f"{mill.folder}/ask.py:ask",
        broker=mill.settings["BATCHMILL_BROKER"],
        input="in.csv",
        output="out.csv",
        url=service.url,
        rate=rate,
        batch_size=4,
    )
    wait_until(lambda: len(service.paid) >= 120)
    workers[0].kill()
    killed.set()
    assert job.wait(90).exit_code == 0
    assert column() == [text.upper() for text in texts]
    assert len(collections.Counter(column("child"))) == 2
    assert service.paid.total() <= len(texts) + 20
    # Load can only slow the calls. Two workers that each kept the rate would take half of this.
    assert service.arrivals[119] - service.arrivals[0] > 0.8 * 120 / rate
