"""What a worker child tells its parent, through files that outlive a crash or a hang."""

import contextlib
import faulthandler
import json
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ..common import processes

STOP_FILE = "stop"
_NOTE_BYTES = 4096


@dataclass
class ChildNote:
    process: str
    device: str = "cpu"
    models: list[str] = field(default_factory=list)
    job: int | None = None
    loading: bool = False
    tokens: list[str] = field(default_factory=list)
    """The attempts whose leases the parent is to renew."""
    deadline: float | None = None
    """By the monotonic clock, which processes on one machine share."""
    timeout: float | None = None
    exit_reason: str | None = None


class Heartbeat:
    """The child's side."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock = threading.Lock()
        self._is_stopping = False
        self._deadlines: dict[object, float] = {}
        self.note = ChildNote(processes.identify())
        self._file = os.open(folder / f"{os.getpid()}.note", os.O_WRONLY | os.O_CREAT, 0o600)
        self.update()

    def record_crashes(self) -> None:
        crash = os.open(self.folder / f"{os.getpid()}.crash", os.O_WRONLY | os.O_CREAT, 0o600)
        faulthandler.enable(crash)

    def update(self, **changes: object) -> None:
        with self._lock:
            vars(self.note).update(changes)
            self.note.deadline = min(self._deadlines.values(), default=None)
            # One write in place, of one size: it needs no free space.
            os.pwrite(self._file, json.dumps(vars(self.note)).encode().ljust(_NOTE_BYTES), 0)

    def acquire(self, token: str) -> None:
        with self._lock:
            self.note.tokens.append(token)
        self.update()

    def release(self, token: str) -> None:
        with self._lock:
            self.note.tokens.remove(token)
        self.update()

    @contextlib.contextmanager
    def within(self, timeout: float | None) -> Iterator[None]:
        """Have the parent kill this child if the block takes longer."""
        if timeout is None:
            yield
            return
        with self._lock:
            self._deadlines[section := object()] = time.monotonic() + timeout
        self.update(timeout=timeout)
        try:
            yield
        finally:
            with self._lock:
                del self._deadlines[section]
            self.update()

    def stop_soon(self) -> None:
        self._is_stopping = True

    def must_stop(self) -> bool:
        return self._is_stopping or (self.folder / STOP_FILE).exists()


def read_notes(folder: Path) -> list[ChildNote]:
    notes = []
    for file in sorted(folder.glob("*.note")):
        for _ in range(3):  # A read may meet a write.
            with contextlib.suppress(OSError, ValueError):
                notes.append(ChildNote(**json.loads(file.read_bytes())))
                break
    return notes


def crash_report(folder: Path, pid: int, exit_code: int | None) -> str | None:
    report = b""
    with contextlib.suppress(OSError):
        report = (folder / f"{pid}.crash").read_bytes()
    return describe_crash("the worker child", report, exit_code)


def describe_crash(who: str, faulthandler_report: bytes, exit_code: int | None) -> str | None:
    """The exit or fatal signal that ended a process, and where Python was. None for a kill."""
    if not (report := faulthandler_report.decode(errors="replace")):
        has_exited = exit_code is not None and exit_code >= 0
        return f"{who} exited with code {exit_code}" if has_exited else None
    signal = report.partition("\n")[0].removeprefix("Fatal Python error: ")
    stack = report.partition("Current thread")[2].partition("\n\n")[0].partition("\n")[2]
    return f"{who} crashed ({signal})\n{stack}"


def has_note(folder: Path, pid: int) -> bool:
    return (folder / f"{pid}.note").exists()


def erase(folder: Path, pid: int) -> None:
    for kind in ("note", "crash"):
        (folder / f"{pid}.{kind}").unlink(missing_ok=True)
