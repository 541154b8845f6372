import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import compiled_sql
import hypothesis
import pytest
from databases import Database
from fork_server import ForkServer
from harness import Mill
from hypothesis.internal.conjecture import providers
from services import S3, Postgres, PostgresWithVectors, Redis

from batchmill.common import chunk_size
from batchmill.db import Ledger

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
# Or examples would draw on the constants of whichever modules earlier tests have imported.
providers._get_local_constants = providers.Constants
compiled_sql.share()

for name in list(os.environ):
    if name.startswith(("BATCHMILL_", "CELERY_", "AWS_", "OMP_", "PYTHONDONTWRITEBYTECODE")):
        del os.environ[name]
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # Any test may be the first to need a model.
# In a shell's background job SIGINT is ignored, and every command of a test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["PATH"] = os.pathsep.join(
    [
        str(Path(sys.executable).parent),
        os.environ["PATH"],
        f"{Path(__file__).parents[1]}/.services/bin",
    ]
)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def own_environment():
    """Importing paddle, for one, sets OMP_NUM_THREADS, which later workers would inherit."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def pgvector():
    with PostgresWithVectors() as server:
        yield server


@pytest.fixture(scope="session")
def s3():
    with S3() as server:
        yield server


@pytest.fixture
def redis():
    with Redis() as server:
        yield server


@pytest.fixture(scope="session")
def fork_server():
    return ForkServer()


@pytest.fixture
def mill(tmp_path, monkeypatch, fork_server):
    """batchmill on a SQLite ledger of its own."""
    with Mill(tmp_path, f"sqlite:///{tmp_path}/ledger.sqlite", fork_server) as mill:
        for name, value in mill.settings.items():
            monkeypatch.setenv(name, value)
        yield mill


@pytest.fixture(params=["sqlite", "postgres"])
def any_mill(request, mill, monkeypatch):
    """The same, once on each kind of ledger."""
    if request.param == "postgres":
        mill.use_ledger(request.getfixturevalue("postgres").new_database())
        monkeypatch.setenv("BATCHMILL_LEDGER", mill.ledger_url)
    Ledger(mill.ledger_url).close()  # Here, Alembic is imported already.
    return mill


@pytest.fixture
def small_chunks_in_a_folder_of_its_own(mill, monkeypatch):
    monkeypatch.chdir(mill.folder)
    monkeypatch.setattr(chunk_size, "ROWS", 4)
    monkeypatch.setenv("BATCHMILL_CHUNK_ROWS", "4")


@pytest.fixture
def cluster(any_mill, redis):
    any_mill.settings["BATCHMILL_BROKER"] = redis.url
    return any_mill


@pytest.fixture
def sqlite_cluster(mill, redis):
    mill.settings["BATCHMILL_BROKER"] = redis.url
    return mill


@pytest.fixture(scope="session")
def captions():
    sample = Path(__file__).parents[1] / "examples/captions/jsons/sample.json"
    return {str(row["segment_id"]): row["caption"] for row in json.loads(sample.read_text())}


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    if request.param == "sqlite":
        return Database(f"sqlite:///{tmp_path}/app.db")
    return Database(request.getfixturevalue("pgvector").new_database())
