"""Recognising a refusal in the errors that real clients raise."""

import asyncio
import email.utils
import json
import socket
import time
import urllib.request

import aiohttp
import anthropic
import botocore.config
import botocore.session
import httpx
import openai
import pytest
import requests
from mock_server import MockHandler, MockServer

from batchmill.tasks import InputError, JobError
from batchmill.worker.blame import charge
from batchmill.worker.outcomes import Raised, Refused, Rejected
from batchmill.worker.refusals import refusal_in

QUESTION = [{"role": "user", "content": "hello"}]


class Troubled(MockHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        trouble = self.server.trouble
        if trouble == "hang":
            self.rfile.read(1)  # Until the client gives up.
        elif trouble == "cut":
            self.reply(200, b"{", {"Content-Length": 100})
        elif trouble != "reset":
            body = json.dumps({"error": self.server.error}).encode()
            self.reply(trouble, body, {"Retry-After": 7, "Content-Type": "application/json"})


@pytest.fixture(scope="module")
def server():
    with MockServer(Troubled) as server:
        yield server


@pytest.fixture(autouse=True)
def without_a_proxy(monkeypatch, server):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server.error = {"message": "CUDA error: out of memory"}


def by_openai(url, timeout):
    client = openai.OpenAI(base_url=url, api_key="mock", max_retries=0, timeout=timeout)
    client.chat.completions.create(model="mock", messages=QUESTION)


def by_anthropic(url, timeout):
    client = anthropic.Anthropic(base_url=url, api_key="mock", max_retries=0, timeout=timeout)
    client.messages.create(model="mock", max_tokens=1, messages=QUESTION)


def by_httpx(url, timeout):
    httpx.post(url, json={}, timeout=timeout).raise_for_status()


def by_requests(url, timeout):
    requests.post(url, json={}, timeout=timeout).raise_for_status()


def by_urllib(url, timeout):
    urllib.request.urlopen(url, b"{}", timeout).read()


def by_aiohttp(url, timeout):
    async def post():
        limit = aiohttp.ClientTimeout(timeout)
        async with aiohttp.ClientSession(raise_for_status=True, timeout=limit) as session:
            await (await session.post(url, json={})).read()

    asyncio.run(post())


def by_botocore(url, timeout):
    config = botocore.config.Config(
        read_timeout=timeout, retries={"total_max_attempts": 1}, defaults_mode="legacy"
    )
    client = botocore.session.Session().create_client(
        "comprehend",
        "us-east-1",
        endpoint_url=url,
        aws_access_key_id="mock",
        aws_secret_access_key="mock",
        config=config,
    )
    client.detect_sentiment(Text="hello", LanguageCode="en")


CLIENTS = [by_openai, by_anthropic, by_httpx, by_requests, by_urllib, by_aiohttp, by_botocore]


def error_of(client, server, trouble):
    server.trouble = trouble
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))  # Our own port, at which nothing listens.
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}" if trouble == "refused" else server.url
        with pytest.raises(Exception) as raised:
            client(url, 0.2 if trouble == "hang" else 30)
    return raised.value


@pytest.mark.parametrize("client", CLIENTS)
def test_each_clients_errors_are_told_apart(client, server):
    cut = [] if client is by_botocore else ["cut"]  # It would parse what it has got.
    for trouble in ["refused", "reset", "hang", *cut]:
        outcome = charge(error_of(client, server, trouble), debug=False)
        assert isinstance(outcome, Refused), (trouble, outcome)
    for status in [401, 408, 429, 500, 502, 529]:
        outcome = charge(error_of(client, server, status), debug=False)
        assert isinstance(outcome, Refused), (status, outcome)
        assert (outcome.refusal.status, outcome.refusal.seconds) == (status, 7)
    # Its text speaks of the server's GPU, not of ours.
    assert isinstance(charge(error_of(client, server, 400), debug=False), Raised)


@pytest.mark.parametrize(
    ("client", "status", "error"),
    [
        (by_openai, 429, {"type": "insufficient_quota", "code": "billing", "message": "No."}),
        (by_httpx, 429, {"type": "insufficient_quota"}),
        (by_anthropic, 400, {"message": "Your credit balance is too low to access the API."}),
    ],
)
def test_spent_credit_halts(client, status, error, server):
    server.error = error
    with pytest.raises(JobError, match="quota is spent"):
        charge(error_of(client, server, status), debug=False)


def raised_while_handling(error, wrapper):
    try:
        try:
            raise error
        except Exception:
            raise wrapper from None
    except Exception as outer:
        return outer


def test_a_refusal_is_found_in_any_wrapper_unless_the_task_blames_the_row(server):
    error = error_of(by_httpx, server, 503)
    for wrapped in [
        raised_while_handling(error, RuntimeError("the call failed")),
        RuntimeError(error),
        ExceptionGroup("of a TaskGroup", [KeyError(), error]),
    ]:
        assert isinstance(charge(wrapped, debug=False), Refused)
    blamed = raised_while_handling(error, InputError("it is too long"))
    assert isinstance(charge(blamed, debug=False), Rejected)
    assert isinstance(charge(BrokenPipeError(), debug=False), Raised)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "7"}, 7),
        ({"Retry-After": "7", "retry-after-ms": "1500"}, 1.5),
        ({"Retry-After": email.utils.formatdate(4e9, usegmt=True)}, 24 * 3600),
        ({"Retry-After": "Thu Jan  1 00:10:00 1970"}, 600),
        *(({"Retry-After": odd}, None) for odd in ["", "-1", "nan", "soon"]),
    ],
)
def test_retry_after_is_read_in_each_form(headers, seconds, monkeypatch):
    request = httpx.Request("POST", "http://127.0.0.1/never-sent")
    response = httpx.Response(429, headers=headers, request=request)
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EST5")
        patch.setattr(time, "time", lambda: 0)
        time.tzset()
        refusal = refusal_in(httpx.HTTPStatusError("", request=request, response=response))
    time.tzset()
    assert refusal
    assert refusal.seconds == seconds
