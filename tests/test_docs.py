"""The commands in the manual work as typed, and its links lead somewhere."""

import inspect
import re
import shutil
import subprocess
import sys

import make_samples
import pytest
from harness import REPOSITORY

from batchmill import api, tasks
from batchmill.scheduler.settings import Settings

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]


def commands(page):
    return "".join(re.findall(r"```bash\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    subprocess.run([sys.executable, make_samples.__file__, folder], check=True)
    return folder


@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands(page)], ids=lambda page: page.stem
)
def test_the_commands_of_a_page_work(sqlite_cluster, demo, page):
    shutil.copytree(demo, sqlite_cluster.folder / "demo")
    printed = sqlite_cluster.spawn("bash", "-e", "-c", commands(page)).finish().out
    shown = re.findall(r"```bash\n[^`]*```\n\n```text\n(.*?)\n```", page.read_text(), re.DOTALL)
    assert shown, "The page does not show what its commands write."
    rest = printed
    for line in "\n".join(shown).splitlines():
        _, found, rest = rest.partition(line)
        assert found, f"{line}\nis not in\n{printed}"


def links_in(page):
    found = re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text())
    return {((page.parent / file).resolve() if file else page, anchor) for file, anchor in found}


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere_and_the_index_lists_every_page():
    assert not [
        (page.name, target.name, anchor)
        for page in [*PAGES, REPOSITORY / "CHANGELOG.md"]
        for target, anchor in links_in(page)
        if not target.exists() or (anchor and anchor not in anchors_in(target))
    ]
    index = REPOSITORY / "docs/README.md"
    assert {*PAGES[1:]} <= {index, *(target for target, _ in links_in(index))}


def names_in_code_spans(page):
    spans = re.findall(r"`(.*?)`", (REPOSITORY / "docs/reference" / page).read_text())
    return set(re.findall(r"\w+", " ".join(spans)))


def test_the_reference_has_every_exported_name_hook_and_argument():
    functions = [f for name in api.__all__ if inspect.isfunction(f := getattr(api, name))]
    arguments = {name for f in functions for name in inspect.signature(f).parameters}
    of_api = {*api.__all__, *arguments, *Settings.model_fields}
    assert not of_api - names_in_code_spans("api.md")

    members = [*vars(tasks.Task), *tasks.Task.__class_vars__]
    hooks = {name for name in members if not name.startswith(("_", "model_"))}
    assert not {*tasks.__all__, *hooks} - names_in_code_spans("tasks.md")


def test_make_gpu_prints_its_table_when_rehearsed_on_the_cpu(mill):
    """test_gpu.py has run its tests already."""
    rehearsal = ["make", "-s", "gpu", "ARGS=--tiny --skip-tests --only texts"]
    lines = mill.spawn(*rehearsal, cwd=REPOSITORY).finish(seconds=380).out.splitlines()
    assert "GPU busy" in lines[1]
    assert [line.split()[2] for line in lines[2:]] == ["64"]
