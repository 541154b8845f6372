"""generate through a server: prompts, typed answers, the bill and the budget."""

import base64
import datetime
import io
import json
import random
import time
from pathlib import Path
from typing import Literal

import pyarrow.parquet
import pytest
from harness import SHORT_LEASE
from mock_language_model import LanguageModel, reply
from PIL import Image
from pydantic import BaseModel, Field, field_validator
from services import wait_until

from batchmill import api
from batchmill.tasks import Generate, report_usage, task

PRICES = {"input_price": 2, "output_price": 10}


class Verdict(BaseModel):
    sentiment: Literal["good", "bad"]
    reason: str


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(mill, monkeypatch):
    monkeypatch.chdir(mill.folder)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def server():
    with LanguageModel() as server:
        yield server


def write_input(count):
    texts = [f"review {n}" for n in range(count)]
    Path("in.csv").write_text("text\n" + "".join(f"{text}\n" for text in texts))
    return texts


def generate(server, **options):
    usual = {"input": "in.csv", "output": "out.parquet", "prompt": "{{ text }}", "model": "mock"}
    return Generate(**usual | {"base_url": server.url} | options)


def command(server, verb="run"):
    files = ["--input", "in.csv", "--output", "out.parquet", "--prompt", "{{ text }}"]
    return [verb, "generate", *files, "--model", "mock", "--base-url", server.url]


def run(task, code=0, **settings):
    job = api.run(task, workers=0, **settings)
    assert job.outcome.exit_code == code, (job.outcome.why, list(job.failures())[:3])
    return job


def table(file="out.parquet"):
    return pyarrow.parquet.read_table(file).to_pydict()


def verdict(text):
    return json.dumps({"sentiment": "good", "reason": text})


@pytest.mark.parametrize("samples", [1, 2])
def test_a_table_of_answers_is_adopted_for_the_price_of_a_sample(server, samples):
    write_input(200)
    run(generate(server, samples=samples))
    before = table()
    job = run(generate(server, samples=samples), adopt=True, ledger="new.sqlite")
    assert table() == before and job.outcome.usage.calls < 50


def billed(usage):
    usage = usage if isinstance(usage, dict) else vars(usage)
    return {name: usage[name] for name in ("calls", "input_tokens", "output_tokens")}


def test_a_cell_is_data_and_the_options_reach_the_server(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-the-key")
    Path("in.jsonl").write_text(json.dumps({"Review Text": "{{ 7*7 }} <b>", "range": 3}))
    prompts = {"system": "Up to {{ range }}.", "prompt": "Judge: {{ review_text }}"}
    sampling = {"temperature": 0.5, "seed": 7, "max_tokens": 99}
    run(generate(server, input="in.jsonl", **prompts, **sampling, extra_body={"top_k": 3}))
    messages = [("system", "Up to 3."), ("user", "Judge: {{ 7*7 }} <b>")]
    messages = [{"role": role, "content": content} for role, content in messages]
    assert server.requests == [{"model": "mock", "messages": messages, "top_k": 3, **sampling}]
    assert server.keys == {"Bearer sk-the-key"}
    assert table()["answer"] == ["JUDGE: {{ 7*7 }} <B>"]


@pytest.mark.parametrize(
    ("prompt", "sent"),
    [
        ("{{ text }}", None),
        ("{{ text | upper }}", None),
        ("{{ 'a ' ~ text }}", None),
        ("{{ text or 'nothing' }}", "nothing"),
        ("{{ text | default('nothing') }}", "nothing"),
        ("{% if text is none %}nothing{% endif %}", "nothing"),
    ],
)
def test_a_null_is_never_sent_as_none(server, prompt, sent):
    Path("in.jsonl").write_text('{"text": null, "n": 1}')
    job = run(generate(server, input="in.jsonl", prompt=prompt), code=int(not sent))
    assert list(server.paid) == ([sent] if sent else [])
    assert all('"text" is null' in failure.error for failure in job.failures())


class Checked(BaseModel):
    reason: str

    @field_validator("reason")
    @classmethod
    def is_polite(cls, reason):
        return reason


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"prompt": "{{ txet }}"}, 'no column "txet"'),
        ({"prompt": "Judge {text}"}, "two braces"),
        ({"prompt": "{{ text"}, "no Jinja template"),
        ({"answer": {"sentiment": "string"}}, "no JSON Schema"),
        ({"answer": {"properties": {"a": {"$ref": "other.json"}}}}, "which it lacks"),
        ({"answer": {"properties": {"Text": {"type": "string"}}}}, "--column-prefix"),
        ({"answer": Checked}, "validator is_polite"),
        ({"samples": 2, "temperature": 0}, "all be alike"),
        ({"base_url": "localhost:8000"}, "whole address"),
        ({"extra_body": {"n": 3}}, "generate sets"),
    ],
)
def test_a_mistake_is_refused_before_any_call(server, options, words):
    write_input(3)
    with pytest.raises(api.InputError, match=words):
        run(generate(server, **options))
    assert not server.requests


def test_the_fields_of_a_class_become_typed_columns(server):
    class Place(BaseModel):
        city: str
        since: datetime.date | None = None

    class Found(BaseModel):
        score: float = Field(le=5)
        count: int = 4
        places: list[Place]

    answer = {"score": 1, "places": [{"city": "Oslo", "since": "2020-02-03", "other": 1}], "x": 0}
    server.answer = lambda text, tries: json.dumps(answer | {"score": 1 if tries else 6})
    write_input(1)
    run(generate(server, answer=Found, column_prefix="my_"))
    places = [{"city": "Oslo", "since": datetime.date(2020, 2, 3)}]
    made = {"my_score": [1.0], "my_count": [4], "my_places": [places]}
    assert table() == {"text": ["review 0"], **made}
    assert pyarrow.parquet.read_schema("out.parquet").field("my_score").type == "double"


BAD_ANSWERS = {
    "cut off at --max-tokens": reply(verdict("whole, but for its ending"), "length"),
    "refused": reply(None, refusal="I cannot."),
    "no JSON": f"```json\n{verdict('fenced')}\n```",
    "does not fit": '{"sentiment": "fine", "reason": "no such label"}',
    "is empty": reply(None),
    "broken off": reply(verdict("aborted"), "abort"),
}


def test_no_bad_answer_is_taken_and_the_usage_is_the_bill_through_an_outage(any_mill, server):
    chance, outage = random.Random(0), []

    def answer(text, tries):
        if not outage and server.bill["calls"] == 150:
            outage.append(time.monotonic() + 1.5)
        if outage and time.monotonic() < outage[0]:
            return chance.choice([500, 503, 429, "reset"])
        is_bad = tries < 2 and chance.random() < 0.3
        return chance.choice([*BAD_ANSWERS.values()]) if is_bad else verdict(text)

    server.answer, texts = answer, write_input(300)
    usage = run(generate(server, answer=Verdict), **PRICES).outcome.usage
    assert table() == {"text": texts, "sentiment": ["good"] * 300, "reason": texts}
    assert billed(usage) == server.bill and usage.calls > 380
    assert usage.cost == pytest.approx((2 * usage.input_tokens + 10 * usage.output_tokens) / 1e6)


def test_a_row_whose_answers_stay_bad_fails_with_the_cause_and_the_text(server):
    texts = write_input(30)
    bad = dict(zip(texts, BAD_ANSWERS.values(), strict=False))
    server.answer = lambda text, tries: bad.get(text) or verdict(text)
    job = run(generate(server, answer=Verdict), code=1)
    errors = {int(failure.key): failure.error for failure in job.failures()}
    assert [cause in errors[n] for n, cause in enumerate(BAD_ANSWERS, 1)] == [True] * 6
    assert "no such label" in errors[4] and "I cannot." in errors[2]
    assert server.paid == {text: 3 if text in bad else 1 for text in texts}
    assert not Path("out.parquet").exists()


def test_answers_that_are_mostly_cut_off_halt_the_job_and_more_room_keeps_the_others(server):
    texts = write_input(600)
    short = set(texts[::10])
    server.answer = lambda text, tries: "ok" if text in short else reply("and so", "length")
    halted = run(generate(server, max_tokens=5), code=1).outcome
    assert halted.state == "halted" and "--max-tokens" in halted.why and len(server.paid) < 450
    server.answer = lambda text, tries: "ok"
    run(generate(server, max_tokens=500))
    assert table()["answer"] == ["ok"] * 600
    assert {server.paid[text] for text in short} == {1}


def test_samples_become_rows_and_a_refusal_between_them_loses_none(server):
    refused = set()

    def answer(text, tries):
        if tries == 2 and text not in refused and not refused.add(text):
            return 500
        return f"{text}, take {tries}"

    server.answer, texts = answer, write_input(3)
    run(generate(server, samples=3, seed=10))
    assert table()["answer"] == [f"{text}, take {n}" for text in texts for n in range(3)]
    assert {request["seed"] for request in server.requests} == {10, 11, 12}


def test_sampling_belongs_to_the_recipe_and_the_address_does_not(server):
    write_input(3)
    run(generate(server))
    with LanguageModel() as other:
        assert run(generate(other)).outcome.computed == 0
    for change in ({"temperature": 1}, {"model": "llama3:8b"}, {"system": "Be brief."}):
        with pytest.raises(api.InputError, match="--overwrite"):
            run(generate(server, **change))


def test_an_image_is_sent_as_it_is_unless_it_must_be_turned(server):
    Path("photos").mkdir()
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (8, 4), "red").save("photos/a.jpg")
    Image.new("RGB", (6, 2), "red").save("photos/b.jpg", exif=exif)
    run(generate(server, input="photos", prompt="Describe it.", image_column="image"))
    urls = [request["messages"][0]["content"][0]["image_url"]["url"] for request in server.requests]
    sent = [base64.b64decode(url.removeprefix("data:image/jpeg;base64,")) for url in urls]
    assert Path("photos/a.jpg").read_bytes() in sent
    assert {Image.open(io.BytesIO(content)).size for content in sent} == {(8, 4), (2, 6)}


def test_prompts_with_one_beginning_are_sent_together(server):
    rows = "".join(f"question {n},document {n % 5}\n" for n in range(50))
    Path("in.csv").write_text(f"a,z\n{rows}")
    run(generate(server, prompt="{{ z }}: {{ a }}"), concurrency=1)
    assert [text[:10] for text in server.paid] == [f"document {n // 10}" for n in range(50)]
    assert table()["answer"] == [f"DOCUMENT {n % 5}: QUESTION {n}" for n in range(50)]


def test_concurrency_grows_to_fill_a_server_and_falls_to_what_it_takes():
    texts = write_input(1200)
    with LanguageModel(slots=100, when_full=429) as server:
        server.seconds = lambda text: 0.5
        run(generate(server))
    assert server.paid == dict.fromkeys(texts, 1)
    assert 0 < server.refused < 300


def test_unknown_usage_is_null(mill, server):
    server.tells_usage = False
    write_input(4)
    usage = mill.json(*command(server), "--input-price", 1, "--output-price", 1)["usage"]
    assert usage == {"calls": 4, "unknown_calls": 4} | dict.fromkeys(
        ["input_tokens", "output_tokens", "cost"]
    )


def test_a_try_projects_the_cost_and_every_view_has_the_whole_bill(mill, server):
    write_input(200)
    Path("prompt.j2").write_bytes(b"\xef\xbb\xbfJudge:\r\n{{ text }}\r\n")
    labelling = generate(server, prompt="", prompt_file="prompt.j2")
    (tried,) = api.try_sample(labelling, workers=0, **PRICES).steps
    assert billed(tried.usage) == server.bill
    usage = run(labelling, **PRICES).outcome.usage
    assert billed(usage) == server.bill and usage.calls == 200 and "Judge:\nreview 0" in server.paid
    assert tried.projected_usage.cost == pytest.approx(usage.cost, rel=0.1)
    mill("report", "--output", "report.html")
    views = [mill("status").out, mill("versions", "out.parquet").out]
    assert all(str(usage) in view for view in [*views, Path("report.html").read_text()])
    assert f'task="generate"}} {usage.input_tokens}.0' in mill("metrics").out

    first = table()
    run(generate(server, prompt="Rate:\n{{ text }}"), overwrite=True)
    assert {"-Judge:", "+Rate:"} <= set(api.versions("out.parquet")[1].edit)
    api.restore("out.parquet", 1)
    assert table() == first and server.bill["calls"] == 400


def test_a_budget_holds_across_workers_and_a_higher_one_goes_on(cluster, server):
    mill, texts = cluster, write_input(400)
    server.seconds = lambda text: 0.05
    mill.ready(mill.worker(), mill.worker())
    enqueue = [*command(server, "enqueue"), "--wait", "--max-tokens", 20, "--max-total-tokens"]
    for _ in range(2):
        halted = mill.json(*enqueue, 2500, code=1)
        assert "--max-total-tokens" in halted["why"] and 2400 < server.tokens <= 2500
    assert billed(mill.json(*enqueue, 9000)["usage"]) == server.bill
    assert server.paid == dict.fromkeys(texts, 1)


def test_a_budget_cuts_no_row_between_its_samples(server):
    texts, server.seconds = write_input(20), lambda text: 0.02
    drawing = generate(server, samples=4, max_tokens=20)
    run(drawing, code=1, max_total_tokens=600, concurrency=16)
    assert 500 < server.tokens <= 650
    run(drawing)
    assert server.paid == dict.fromkeys(texts, 4)


def test_a_null_within_a_cell_is_not_sent_as_none_and_a_zero_stays(server):
    Path("in.jsonl").write_text('{"tags": [0, "a"]}\n{"tags": [null, "b"]}\n')
    job = run(generate(server, input="in.jsonl", prompt="{{ tags | join }}"), code=1)
    assert 'tags[0] | default("")' in next(job.failures()).error
    prompt = '{{ tags[0] | default("-") }} {{ tags | tojson }}'
    run(generate(server, input="in.jsonl", prompt=prompt), overwrite=True)
    assert server.paid.keys() == {"0a", '0 [0, "a"]', '- [null, "b"]'}


def test_a_kill_leaves_unknown_calls_which_count_against_the_budget(mill, server):
    texts = write_input(600)
    server.seconds = lambda text: 2 if server.bill["calls"] > 100 else 0.01
    budget = ["--max-tokens", 20, "--input-price", 1000, "--output-price", 1000, "--max-cost"]
    running = mill.start(*command(server), *budget, 4, **SHORT_LEASE)
    wait_until(lambda: server.bill["calls"] > 100 and server.waiting >= 20)
    running.kill()
    server.seconds = lambda text: 0
    halted = mill.json(*command(server), *budget, 4, code=1)
    wait_until(lambda: not server.waiting)
    usage = halted["usage"]
    assert usage["unknown_calls"] >= 20
    assert usage["calls"] < server.bill["calls"] <= usage["calls"] + usage["unknown_calls"]
    assert 3000 < server.tokens <= 4050
    mill(*command(server))
    assert table()["answer"] == [text.upper() for text in texts]


@pytest.mark.parametrize("concurrency", [1, 16])
def test_a_function_reports_its_usage_and_shares_a_budget_with_its_chain(server, concurrency):
    paid = []

    @task(concurrency=concurrency)
    def own(answer):
        paid.append(answer)
        report_usage(30, 10)
        return {"length": len(answer)}

    write_input(100)
    chain = own(input=generate(server, max_tokens=20), output="lengths.parquet")
    run(chain, code=1, max_total_tokens=3000)
    assert 2800 < server.tokens + 40 * len(paid) <= 3040
    usage = run(chain, overwrite=True).outcome.usage
    assert usage.calls == server.bill["calls"] + len(paid)
    assert usage.output_tokens == server.bill["output_tokens"] + 10 * len(paid)
