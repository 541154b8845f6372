"""`doctor`: whether this machine can do jobs, and what to do where it cannot."""

import contextlib
import importlib.util
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from rich.filesize import decimal

from ..common.errors import BatchmillError, install_hint
from ..db import Ledger
from ..db.migrate import HEAD
from ..db.sqlite import has_wal_fix
from ..scheduler.broker import DEFAULT_URL, Broker
from ..tasks.models.devices import visible_gpus

_EXTRAS = {
    "audio": ["av", "ctranslate2"],
    "images": ["PIL"],
    "translate": ["ctranslate2", "sacrebleu"],
    "paddle": ["paddle"],
    "parquet": ["pyarrow"],
    "excel": ["openpyxl"],
    "s3": ["s3fs", "upath"],
    "flower": ["flower"],
}
# Each runtime, with the extra that mends it on the CPU and the fix for a GPU, if it uses one.
_RUNTIMES = {
    "torch": (None, "Install a CUDA build of torch that suits the driver."),
    "onnxruntime": (None, None),
    "ctranslate2": ("translate", install_hint("translate-gpu")),
    "paddle": ("paddle", None),
}
_LOW_DISK_BYTES = 1e9
_PROBE_SECONDS = 180


class Check(NamedTuple):
    subject: str
    outcome: Literal["ok", "absent", "warning", "FAILED"]
    detail: str


def examine(ledger: str | None, broker: str | None, path: str) -> Iterator[Check]:
    yield from _ledger(ledger)
    yield _broker(broker)
    yield _disk(Path(path).resolve())
    for extra, modules in _EXTRAS.items():
        if all(map(importlib.util.find_spec, modules)):
            yield Check(f"extra {extra}", "ok", "installed")
        else:
            yield Check(f"extra {extra}", "absent", install_hint(extra))
    for runtime, (extra, gpu_fix) in _RUNTIMES.items():
        if extra is None or importlib.util.find_spec(runtime):
            fix = install_hint(extra) if extra else "Install batchmill again."
            yield _runtime(runtime, "cpu", "", fix)
            for index, gpu in enumerate(visible_gpus() if gpu_fix else []):
                yield _runtime(runtime, f"cuda:{index}", gpu, gpu_fix or "")


def _ledger(url: str | None) -> Iterator[Check]:
    try:
        ledger = Ledger(url)
    except BatchmillError as error:
        yield Check("ledger", "FAILED", str(error))
        return
    yield Check("ledger", "ok", f"{ledger.name}, schema {HEAD}")
    if ledger.is_sqlite and not has_wal_fix():
        yield Check(
            "sqlite",
            "warning",
            f"{sqlite3.sqlite_version} lacks 3.51.3's fix for a rare corruption when several "
            "processes write. For long jobs, use a Python with a newer SQLite, or PostgreSQL.",
        )


def _broker(url: str | None) -> Check:
    is_named = True
    try:
        with contextlib.closing(Broker(url)) as broker:
            is_named = bool(url) or broker.url != DEFAULT_URL
            broker.check()
            policy = broker.eviction_policy()
    except BatchmillError as error:
        return Check("broker", "FAILED" if is_named else "absent", str(error))
    if policy != "noeviction":
        return Check(
            "broker", "FAILED", f"It may drop queues ({policy}). Set maxmemory-policy noeviction."
        )
    return Check("broker", "ok", broker.name)


def _disk(folder: Path) -> Check:
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(b"batchmill")
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        return Check("disk", "FAILED", f"Cannot write in {folder}: {error.strerror}. Check --path.")
    free = shutil.disk_usage(folder).free
    if free < _LOW_DISK_BYTES:
        return Check("disk", "FAILED", f"{folder} has only {decimal(free)} free. Make room.")
    return Check("disk", "ok", f"{folder} has {decimal(free)} free")


def _runtime(runtime: str, device: str, gpu: str, fix: str) -> Check:
    """Probe a runtime in a process of its own, since a broken one may crash or hang."""
    subject = f"{runtime} on {device}"
    command = [
        sys.executable,
        "-P",
        "-m",
        f"{__package__}.probes",
        runtime,
        device.partition(":")[0],
    ]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": gpu}
    try:
        ran = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=_PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return Check(subject, "FAILED", f"It hung. {fix}")
    if ran.returncode:
        cause = ran.stderr.strip().rpartition("\n")[2] or f"exit code {ran.returncode}"
        return Check(subject, "FAILED", f"{cause[:300]}. {fix}")
    return Check(subject, "ok", ran.stdout.strip().rpartition("\n")[2])
