"""Made-up secrets reach the task, and nothing that is stored or shown."""

import hashlib
import json
import stat

import pytest
from services import wait_until

from batchmill.common.secrets import is_secret, masked

KEY, SALT, PASSWORD, VARIABLE = "made-up-key", "made up salt", "made-up-password", "plain words"
TASK = """
import hashlib, os
from pydantic import SecretStr
from batchmill.tasks import Drop, task

@task
def step(text, *, api_key: str, salt: SecretStr, url: str, password=os.environ["DB_PASSWORD"]):
    secrets = f"{api_key} {salt.get_secret_value()} {url} {password}"
    if text == "fail":
        raise RuntimeError(f"refused {secrets} {os.environ['SERVICE_TOKEN']}")
    return Drop(secrets) if text == "drop" else {"hash": hashlib.md5(secrets.encode()).hexdigest()}
"""
URL = "https://user:in-the-url@service.invalid/v1"
STEP = ["t.py:step", "--input", "rows.csv", "--output", "out"]
FLAGS = ["--api-key", KEY, "--salt", SALT, "--url", URL]


@pytest.fixture(autouse=True)
def project(mill):
    (mill.folder / "t.py").write_text(TASK)
    (mill.folder / "rows.csv").write_text("id,text\na,fine\nb,drop\n")
    mill.settings |= {"DB_PASSWORD": PASSWORD, "SERVICE_TOKEN": VARIABLE}


def assert_right_and_hidden(mill, *shown):
    expected = hashlib.md5(f"{KEY} {SALT} {URL} {PASSWORD}".encode()).hexdigest()
    assert mill.job(1).to_arrow(partial=True)["hash"].to_pylist() == [expected]
    stored = [file.read_bytes() for file in mill.folder.rglob("*") if file.is_file()]
    for secret in (KEY, SALT, PASSWORD, VARIABLE, "in-the-url"):
        assert not any(secret in each.out + each.err for each in shown), secret
        assert not any(secret.encode() in content for content in stored), secret


def test_a_run_has_the_secrets_and_leaves_none_behind(mill):
    (mill.folder / "rows.csv").write_text("id,text\na,fine\nb,drop\nc,fail\n")
    ran = mill("run", *STEP, *FLAGS, code=1)
    later = ["failures", "report --output r.html", "export --output m.csv", "run t.py:step --help"]
    assert "refused ***" in ran.out + ran.err
    assert_right_and_hidden(mill, ran, *(mill(*each.split()) for each in later))
    assert stat.S_IMODE((mill.folder / "ledger.sqlite").stat().st_mode) == 0o600


def test_a_new_key_costs_nothing(mill):
    mill("run", *STEP, *FLAGS, "--workers", 0)
    flags = ["--api-key", "another", "--salt", "another", "--url", URL.replace("in-the", "new")]
    plan = mill.json("plan", *STEP, *flags, DB_PASSWORD="another", SERVICE_TOKEN="another")
    assert (plan["to_run"], plan["current"]) == (0, 2)


def test_workers_take_secrets_from_their_own_environment(sqlite_cluster):
    mill = sqlite_cluster
    mill.settings["BATCHMILL_TASKS"] = "t.py:step"
    enqueued = mill("enqueue", *STEP, *FLAGS)
    assert "BATCHMILL_SECRET_API_KEY" in enqueued.err
    lacking = mill.worker()
    wait_until(lambda: "Set BATCHMILL_SECRET_" in json.dumps(mill.job(1).status().why))
    lacking.kill()
    values = {"API_KEY": KEY, "SALT": SALT, "URL": URL}
    mill.worker(**{f"BATCHMILL_SECRET_{n}": v for n, v in values.items()})
    assert_right_and_hidden(mill, enqueued, mill("wait", 1))


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("api_key", "x", True),
        ("hf_token", "x", True),
        ("openai_key", "0a1b2c3d4e5f6a7b8c", True),
        ("openai_key", "name", False),
        ("cache_key", "9d8e7f6a5b4c3d2e1f", False),
        ("token", "[SEP]", False),
        ("source_key", "runs/2024-05-01/a81f3c9e7b.json", False),
        ("pad_token", "<pad>", False),
        ("max_tokens", 16, False),
        ("tokens", ["cat", "dog"], False),
    ],
)
def test_an_option_that_only_sounds_like_a_secret_still_shapes_results(name, value, expected):
    assert is_secret(name, value) == expected == (masked(name, value) != value)


def test_secrets_in_a_constant_a_connection_string_and_depends_on_stay_out(mill):
    code = """
import os
from batchmill.tasks import task
API_KEY = "made-up" + "-constant"

@task(depends_on=[os.environ["DATABASE_URL"]])
def step(text, *, dsn: str):
    raise ValueError(f"{API_KEY} {len(dsn)}")
"""
    (mill.folder / "t.py").write_text(code)
    dsn = "host=db password=in-the-dsn"
    ran = mill("run", *STEP, "--dsn", dsn, code=1, DATABASE_URL=URL)
    stored = b"".join(file.read_bytes() for file in mill.folder.glob("ledger*"))
    assert f"*** {len(dsn)}" in ran.text
    assert not any(each in stored for each in (b"made-up-constant", b"in-the-dsn", b"in-the-url"))
