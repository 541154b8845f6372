"""The shape of the project: its layers, its schema, and what gets installed."""

import ast
import graphlib
import re
import shutil
import site
import sys
import zipfile
from pathlib import Path

import make_samples
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from harness import PROGRAMS, REPOSITORY

from batchmill import api
from batchmill.api.submit import SettingsArguments
from batchmill.db import Ledger, migrate
from batchmill.db.schema import metadata
from batchmill.scheduler.settings import Settings

LAYERS = [
    "common",
    "storage",
    "tasks",
    "db",
    "results",
    "outputs",
    "scheduler",
    "worker",
    "api",
    "cli",
]
FORBIDDEN = {
    "common": {"celery", "sqlalchemy"},
    "storage": {"celery", "sqlalchemy"},
    "tasks": {"celery", "sqlalchemy"},
    "db": {"celery", "numpy", "torch"},
}
ML_LIBRARIES = {"torch", "transformers", "onnxruntime", "ctranslate2", "paddle", "tokenizers"}


def sources(layer):
    return [
        file
        for file in (REPOSITORY / layer).rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    ]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_folder_imports_only_those_below_it(layer):
    barred = {*LAYERS[LAYERS.index(layer) + 1 :], *FORBIDDEN.get(layer, ()), "batchmill"}
    for file in (file for file in sources(layer) if file.suffix == ".py"):
        depth = len(file.relative_to(REPOSITORY).parts)
        for node in ast.walk(ast.parse(file.read_text())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom) and node.level in (0, depth):
                names = [node.module] if node.module else [alias.name for alias in node.names]
            allowed = {"sqlalchemy"} if file.parent == REPOSITORY / "storage/sql" else set()
            assert not {name.partition(".")[0] for name in names} & barred - allowed, file


def imported_files(file):
    when_run = re.sub(r"\nif TYPE_CHECKING:\n(    .*\n|\n)+", "\n", file.read_text())
    for node in ast.walk(ast.parse(when_run)):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                places = [f"{module}/{alias.name}", module]
                files = (Path(f"{p}{end}") for p in places for end in (".py", "/__init__.py"))
                yield next(filter(Path.exists, files))


def test_no_modules_import_each_other_in_a_circle():
    files = [file for layer in LAYERS for file in sources(layer) if file.suffix == ".py"]
    imports = {file: set(imported_files(file)) for file in files}
    assert set(graphlib.TopologicalSorter(imports).static_order()) == set(files)


@pytest.mark.parametrize(
    "command", ["--help", "tasks", "status", "plan t5-encode --save-dir captions"]
)
def test_commands_import_no_ml_library(mill, command):
    make_samples.text(mill.folder)
    lines = mill(*command.split(), PYTHONPROFILEIMPORTTIME="1").err.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "click" in imported and not imported & ML_LIBRARIES


def test_the_migrations_give_the_declared_schema(any_mill):
    def differences(db):
        context = MigrationContext.configure(db, opts={"version_table": migrate.VERSION_TABLE})
        return context.get_current_revision(), compare_metadata(context, metadata)

    assert any_mill.ledger.read(differences) == (migrate.HEAD, [])
    any_mill.ledger.write(
        lambda db: db.exec_driver_sql("UPDATE batchmill_version SET version_num = '9999'")
    )
    with pytest.raises(api.InputError, match="Upgrade batchmill"):
        Ledger(any_mill.ledger_url)


def test_the_api_takes_every_setting():
    assert set(SettingsArguments.__annotations__) == set(Settings.model_fields)


def test_completion_offers_commands_tasks_and_flags(mill):
    assert "_BATCHMILL_COMPLETE" in mill("completion", "bash").out
    for words, offer in [
        ("ve", "verify"),
        ("run t5", "t5-encode"),
        ("run t5-encode --sa", "--save-dir"),
    ]:
        asking = {"COMP_WORDS": f"batchmill {words}", "COMP_CWORD": str(len(words.split()))}
        assert offer in mill(_BATCHMILL_COMPLETE="bash_complete", **asking).out


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_install_runs_the_main_job_both_ways_beside_a_users_own_modules(sqlite_cluster, origin):
    mill, uv = sqlite_cluster, PROGRAMS / "uv"
    copy, venv = mill.folder / "copy", mill.folder / "venv"
    made = shutil.ignore_patterns(".*", "demo", "data", "build", "*.egg-info", "__pycache__")
    shutil.copytree(REPOSITORY, copy, ignore=made)
    if origin == "wheel":  # Built as the image does, from what .dockerignore lets through.
        let_through = re.findall(r"^!(.+)", (REPOSITORY / ".dockerignore").read_text(), re.M)
        for path in [path for path in copy.iterdir() if path.name not in let_through]:
            path.rename(mill.folder / f"ignored-{path.name}")
        mill.spawn(uv, "build", "--wheel", "--python", sys.executable, cwd=copy).finish()
        (wanted,) = (copy / "dist").glob("*.whl")
        packed = {name for name in zipfile.ZipFile(wanted).namelist() if ".dist-info" not in name}
        assert packed == {
            f"batchmill/{f.relative_to(REPOSITORY)}" for layer in LAYERS for f in sources(layer)
        }
    else:
        commit = "git init && git add . && git -c user.name=t -c user.email=t@t commit -m copy"
        mill.spawn("sh", "-c", commit, cwd=copy).finish()
        wanted = f"git+{copy.as_uri()}"
    mill.spawn(uv, "venv", "--python", sys.executable, venv).finish()
    mill.spawn(uv, "pip", "install", "--no-deps", "--python", venv, wanted).finish()
    shutil.rmtree(copy)
    # The libraries are borrowed, which leaves out the checkout: its own .pth file is not read.
    (next(venv.glob("lib/*/site-packages")) / "libraries.pth").write_text(site.getsitepackages()[0])
    for name in LAYERS:
        (mill.folder / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    make_samples.text(mill.folder)
    mill.settings |= {"BATCHMILL_TASKS": "", "CELERY_APP": "batchmill.worker"}
    python, command = venv / "bin/python", venv / "bin/batchmill"
    assert (
        str(venv)
        in mill.spawn(python, "-c", "import batchmill.api as a; print(a.__file__)").finish().out
    )
    assert mill.spawn(command, "--version").finish().out.startswith("batchmill 0.")
    mill.spawn(python, "-m", "celery", "worker", "-Q", "gpu")
    task = ["t5-encode", "--save-dir", "captions", "--model", "google/flan-t5-small", "--json"]
    assert mill.spawn(command, "run", *task, "--end", 10).finish().json["computed"] == 10
    assert mill.spawn(command, "enqueue", *task, "--wait").finish().json["computed"] == 14
