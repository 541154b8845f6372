"""The compose file, started as plain processes, and the two pages that people look at."""

import json
import os
import re
import shutil
import subprocess
import urllib.error
import urllib.request
import wave

import make_samples
import PIL.Image
import pytest
from harness import REPOSITORY
from playwright.sync_api import expect, sync_playwright
from services import free_port, program, wait_until

HOSTILE = "<img src=x onerror=document.title='run'>"


@pytest.fixture(scope="module")
def browser():
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=quiet)
        yield browser
        browser.close()


@pytest.fixture
def compose(tmp_path):
    shutil.copy(REPOSITORY / "Makefile", tmp_path)
    subprocess.run(["make", ".env"], cwd=tmp_path, check=True, capture_output=True)

    def config(*overrides, **settings):
        files = [f"--file={REPOSITORY}/docker-compose{name}.yml" for name in ("", *overrides)]
        command = [
            program("docker-compose"),
            *files,
            "--env-file",
            tmp_path / ".env",
            "--profile",
            "*",
        ]
        text = subprocess.check_output(
            [*command, "config", "--format", "json"], env=os.environ | settings
        )
        return json.loads(text)["services"]

    return config


def test_the_compose_files_and_the_dockerfile_are_valid(compose):
    services = compose()
    assert {
        port["host_ip"] for service in services.values() for port in service.get("ports", [])
    } == {"127.0.0.1"}
    assert services["gpu-worker"]["user"] == f"{os.getuid()}:{os.getgid()}"
    assert services["gpu-worker"]["environment"].get("AWS_ENDPOINT_URL") is None
    passed = {"AWS_ENDPOINT_URL": "http://store", "BATCHMILL_PATH_MAP": "/a=/data"}
    assert compose(**passed)["gpu-worker"]["environment"].items() >= passed.items()
    (device,) = compose(".gpu")["gpu-worker"]["deploy"]["resources"]["reservations"]["devices"]
    assert device["driver"] == "nvidia"
    remote = compose(".remote", SERVER="10.0.0.5")
    assert "10.0.0.5" in {port["host_ip"] for port in remote["postgres"]["ports"]}
    assert re.fullmatch(
        r"redis://:\w{32}@10.0.0.5:6379/0", remote["gpu-worker"]["environment"]["BATCHMILL_BROKER"]
    )
    assert not subprocess.check_output(
        [program("dockerfile-utils"), "lint", REPOSITORY / "Dockerfile"]
    )


def test_the_stacks_own_commands_finish_a_job_that_flower_shows(mill, compose, postgres, browser):
    services, redis_port, flower_port = compose(), free_port(), free_port()
    password = services["postgres"]["environment"]["POSTGRES_PASSWORD"]
    with postgres.connect() as connection:
        connection.execute(f"CREATE USER batchmill PASSWORD '{password}'")
        connection.execute("CREATE DATABASE batchmill OWNER batchmill")

    def local(text):
        places = {
            "postgres:5432": f"127.0.0.1:{postgres.port}",
            "redis:6379": f"127.0.0.1:{redis_port}",
        }
        for theirs, ours in (
            places | {"0.0.0.0": "127.0.0.1", "5555": str(flower_port), "$$": "$"}
        ).items():
            text = re.sub(rf"(?<![0-9a-f]){re.escape(theirs)}", ours, text)
        return text

    def start(name, *command):
        service = services[name]
        settings = {key: local(value) for key, value in service["environment"].items() if value}
        command = command or service["command"]
        return mill.spawn(*map(local, map(str, command)), **settings)

    def is_healthy(name):
        kind, *test = services[name]["healthcheck"]["test"]
        return (
            start(name, *["sh", "-c"] * (kind == "CMD-SHELL"), *test).finish(None).popen.returncode
            == 0
        )

    start("redis", *services["redis"]["command"], "--port", redis_port, "--bind", "127.0.0.1")
    start("migrate").finish()
    flower = start("flower")
    wait_until(lambda: is_healthy("flower"))
    # Containers have host names of their own. Here, one worker must take another.
    workers = [
        start("gpu-worker"),
        start("cpu-worker", *services["cpu-worker"]["command"], "-n", "cpu@test"),
    ]
    mill.ready(*workers)
    assert is_healthy("gpu-worker")
    make_samples.text(mill.folder)
    enqueue = [*services["batchmill"]["entrypoint"], "enqueue"]
    start(
        "batchmill",
        *enqueue,
        "t5-encode",
        "--save-dir",
        "captions",
        "--model",
        "google/flan-t5-small",
        "--wait",
    ).finish()
    assert len(list((mill.folder / "captions/t5").iterdir())) == 24
    start("batchmill", *enqueue, *mill.shout({"a": "gate g"})).finish()
    mill.await_event("at-g")

    address = f"http://127.0.0.1:{flower_port}"
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(address)
    user, secret = services["flower"]["environment"]["FLOWER_BASIC_AUTH"].split(":")
    page = browser.new_page(http_credentials={"username": user, "password": secret})
    page.goto(address)
    expect(page.locator("tr", has_text="cpu@test")).to_contain_text("Online", timeout=30_000)
    page.goto(f"{address}/tasks")
    row = page.locator("tr", has_text="t5-encode").filter(has_text="'records': 24")
    expect(row).to_contain_text(re.compile("'job': 1.*'failed': 0"), timeout=30_000)
    seen = [process.text for process in (flower, *workers)]
    for path in ("broker", "worker/cpu@test"):
        seen.append(page.goto(f"{address}/{path}").text())
    assert not [
        text for text in seen if password in text or services["redis"]["command"][-1] in text
    ]


def test_the_report_is_self_contained_and_keeps_text_as_text(mill, browser):
    rows = {f"r{n}": "fine" for n in range(50)} | {HOSTILE: f"raise {HOSTILE}"}
    mill("run", *mill.shout(rows), "--ending", f"</table>{HOSTILE}", code=1)
    report = mill.folder / mill("report").out.strip()
    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(report.as_uri())
    assert (page.title(), requests, page.locator("img").count()) == (
        "Job 1: shout",
        [report.as_uri()],
        0,
    )
    text = page.inner_text("body")
    for words in ["50\ndone", f"cannot shout {HOSTILE}", f"</table>{HOSTILE}", "process", "run@"]:
        assert words in text
    assert page.locator("svg rect").count() > 10 and page.locator("svg").is_visible()


MEASURING = """
from batchmill.tasks import Audio, Drop, Image, task

@task
def measure(image: Image, audio: Audio, text, *, scale: int = 1):
    if image.width == 40:
        return Drop(text)
    return {"width": image.width * scale, "said": text * scale}
"""


@pytest.mark.parametrize("width", [1280, 360])
def test_the_report_and_the_diff_show_the_data(mill, browser, width):
    with wave.open(str(mill.folder / "tone.wav"), "wb") as tone:
        tone.setparams((1, 2, 8000, 0, "NONE", ""))
        tone.writeframes(bytes(range(200)) * 80)
    with (mill.folder / "rows.jsonl").open("w") as rows:
        for number in range(1, 13):
            PIL.Image.new("RGB", (40 * number, 90), "teal").save(mill.folder / f"{number}.png")
            row = {"id": f"{HOSTILE}{number}", "image": f"{number}.png", "audio": "tone.wav"}
            print(json.dumps(row | {"text": HOSTILE}), file=rows)
    (mill.folder / "m.py").write_text(MEASURING)
    command = ["m.py:measure", "--input", "rows.jsonl", "--output", "out.parquet", "--workers", 0]
    mill("run", *command)
    mill("run", *command, "--scale", 2, "--overwrite")
    mill("report", "--output", "report.html")
    mill("diff", "out.parquet", "--html", "diff.html")
    for name, words in {"report.html": f"dropped: {HOSTILE}", "diff.html": "11 of 12 rows"}.items():
        page, requests = browser.new_page(viewport={"width": width, "height": 900}), []
        page.on("request", lambda request, requests=requests: requests.append(request.url))
        page.goto((mill.folder / name).as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [page.url]
        assert page.title() != "run" and words in page.inner_text("body")
        widths = page.locator("img").evaluate_all("all => all.map(each => each.naturalWidth)")
        assert len(widths) >= 11 and 0 < min(widths) <= max(widths) <= 192
        expect(page.locator("audio").first).to_have_js_property("duration", 1)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    old, new = (page.locator(tag).first.bounding_box() for tag in ("del", "ins"))
    assert (old["y"] == new["y"]) == (width == 1280)
