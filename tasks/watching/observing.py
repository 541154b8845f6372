"""Seeing which files and environment variables the user's code reads, as it reads them."""

import collections
import contextlib
import inspect
import os
import sys
import threading
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from types import FrameType
from typing import Any, Literal, NamedTuple

from .own_code import LAYERS, is_own_namespace, library_folders

_EVENTS = {"open", "os.listdir", "os.scandir", "os.mkdir", "os.rename", "os.putenv", "exec"}
_WRITING = os.O_WRONLY | os.O_CREAT
_COMPUTING = ("batchmill.worker.attempt", "batchmill.worker.calls", "batchmill.worker.helpers")
_LOADING = "batchmill.worker.attempt.job_context"
_LONGEST_ARGUMENT = 1000
_ENGINE = tuple(f"batchmill.{name}" for name in LAYERS[LAYERS.index("tasks") + 1 :])
_READING_ON_ITS_OWN = ("importlib", "linecache", "tokenize", "zipimport")
_PROBING_ON_ITS_OWN = ("shutil", "tempfile", "inspect")
_PASSING_ON = ("get", "getenv", "__contains__")
_MOST_AT_ONE_LINE = 1000


class Read(NamedTuple):
    kind: Literal["file", "variable"]
    name: str
    """A file's absolute path."""


class Sighting(NamedTuple):
    read: Read
    as_opened: str = ""
    state: tuple[int, int] | None = None
    """The size and the time of change that a file had then."""
    keepers: tuple[str, ...] = ()
    """The functions that may keep what was read: cached ones, and those without arguments."""
    is_for_all: bool = False
    """Whether it was read where no row is at hand."""
    arguments: tuple[str, ...] | None = None
    """Those of the outermost of the user's calls. None if it may have several rows."""
    at_import: tuple[str, int] | None = None
    """The file and line, if a module that a call imports has read it."""
    named_by: str | None = None
    """The cell that an earlier job has found to name the file."""
    is_probe: bool = False
    """The task has only found that there is no such file."""
    may_write: bool = False
    is_write: bool = False
    makes_folder: bool = False


_at_import: dict[str, dict[int, set[Read]]] = collections.defaultdict(dict)
_variables_seen: set[str] = set()
_warmed: dict[Read, Sighting] = {}
_caches: dict[str, Any] = {}
_watchers: list["Watcher"] = []
_strays: list[Sighting] = []
"""What helpers have reported between turns."""
_local = threading.local()
_stat = os.stat


def reads_at_import(file: str, lines: Iterable[range]) -> set[Read]:
    """What these lines of a module have read while it was imported."""
    by_line = _at_import.get(file, {})
    return {read for some in lines for line in some for read in by_line.get(line, ())}


class Watcher:
    """While it is entered, it gets all that tasks read as they compute, on whichever thread."""

    def __init__(self) -> None:
        self.seen: collections.deque[Sighting] = collections.deque()

    def __enter__(self) -> "Watcher":
        _watchers.append(self)
        _variables_seen.clear()
        self.seen.extend(_strays.pop(0) for _ in range(len(_strays)))
        os.stat = _stat_and_note
        return self

    def __exit__(self, *_: object) -> None:
        _watchers.remove(self)
        os.stat = _stat_and_note if _watchers else _stat

    def take(self) -> list[Sighting]:
        _variables_seen.clear()
        return [self.seen.popleft() for _ in range(len(self.seen))]


def _stat_and_note(path: Any, **options: Any) -> os.stat_result:
    """Python has no audit event for asking whether a file exists."""
    try:
        return _stat(path, **options)
    except FileNotFoundError:
        name = os.fsdecode(path)
        if options.get("dir_fd") is None and not name.startswith(library_folders()):
            _note(
                Sighting(Read("file", os.path.abspath(name)), name, is_probe=True), sys._getframe(1)
            )
        raise


def take_warmed() -> list[Sighting]:
    """What cached functions have read before any job, such as at import."""
    return [_warmed.pop(read) for read in list(_warmed)]


def add_sightings(seen: Sequence[Sighting]) -> None:
    for queue in [watcher.seen for watcher in _watchers] or [_strays]:
        queue.extend(seen)


def clear_caches(keepers: Iterable[str]) -> None:
    for name in _caches.keys() & keepers:
        _caches[name].cache_clear()


def state_of(path: str) -> tuple[int, int] | None:
    try:
        status = _stat(path)
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_ctime_ns


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS:
        return
    if event == "os.putenv":
        _note(
            Sighting(Read("variable", os.fsdecode(arguments[0])), is_write=True), sys._getframe(1)
        )
        return
    path = arguments[1 if event == "os.rename" else 0]
    if event == "exec":  # A module that a call imports by a name that it works out.
        path = getattr(path, "co_filename", "<") if _watchers else "<"
    if isinstance(path, int) or (path := os.fsdecode(path or ".")).startswith(
        ("<", *library_folders())
    ):
        return
    if event == "os.mkdir" and state_of(path):
        return
    is_write = event in ("os.mkdir", "os.rename") or (
        event == "open" and bool(arguments[2] & _WRITING)
    )
    with contextlib.suppress(OSError, ValueError):  # The working folder is gone, or no code runs.
        read = Read("file", os.path.abspath(path))
        seen = Sighting(read, path, is_write=is_write, makes_folder=event == "os.mkdir")
        seen = (
            seen._replace(may_write=True) if event == "open" and arguments[2] & os.O_RDWR else seen
        )
        _note(seen, sys._getframe(1), is_import=event == "exec")


def _note(seen: Sighting, frame: FrameType, *, is_import: bool = False) -> None:
    unasked = () if is_import else _READING_ON_ITS_OWN + _PROBING_ON_ITS_OWN * seen.is_probe
    own, caller = _own_frames(frame, unasked)
    if not own:
        return
    if _watchers and (caller.startswith(_COMPUTING) or not (caller or _is_top_level(own[-1]))):
        add_sightings([seen if seen.is_write else _in_its_setting(seen, own, caller)])
        if seen.read.kind == "variable":
            _variables_seen.add(seen.read.name)
    elif not (seen.is_write or seen.is_probe):
        _note_outside_a_job(seen, own)


def _note_outside_a_job(seen: Sighting, own: list[FrameType]) -> None:
    if top := next(filter(_is_top_level, own), None):
        reads = _at_import[top.f_code.co_filename].setdefault(top.f_lineno, set())
        if len(reads) < _MOST_AT_ONE_LINE:
            reads.add(seen.read)
    if keepers := tuple(frame.f_code.co_qualname for frame in own if _is_cached(frame)):
        state = state_of(seen.read.name) if seen.as_opened else None
        _warmed[seen.read] = seen._replace(state=state, keepers=keepers, is_for_all=True)


def _is_cached(frame: FrameType) -> bool:
    first, *rest = frame.f_code.co_qualname.split(".")
    found: Any = frame.f_globals.get(first)
    for name in rest:
        found = getattr(found, name, None) if isinstance(found, type) else None
    if is_cached := hasattr(found, "cache_clear"):
        _caches[frame.f_code.co_qualname] = found
    return is_cached


def _own_frames(frame: FrameType | None, unasked: tuple[str, ...]) -> tuple[list[FrameType], str]:
    """The user's frames, innermost first, and the module of the engine that has called them.

    There are none for what the `unasked` modules do on their own.
    """
    own: list[FrameType] = []
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_ENGINE):
            return own, module
        if not own and module.startswith(unasked) and not is_own_namespace(frame.f_globals):
            if not module.startswith("importlib.resources"):
                return [], ""
        elif is_own_namespace(frame.f_globals):
            own.append(frame)
        frame = frame.f_back
    return own, ""


def _is_top_level(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>"


def _in_its_setting(seen: Sighting, own: list[FrameType], caller: str) -> Sighting:
    keepers, is_for_all = [], caller == _LOADING
    for frame in own:
        code = frame.f_code
        is_bare = not (code.co_argcount or code.co_kwonlyargcount or code.co_freevars)
        is_bare = is_bare and not code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        if _is_cached(frame) or is_bare or caller == _LOADING:
            keepers.append(code.co_qualname)
        is_for_all |= is_bare
    state = state_of(seen.read.name) if seen.as_opened and not seen.is_probe else None
    arguments = None if is_for_all or not seen.as_opened else _arguments_of(own[-1])
    line = next(((f.f_code.co_filename, f.f_lineno) for f in own if _is_top_level(f)), None)
    return seen._replace(
        state=state,
        keepers=tuple(keepers),
        is_for_all=is_for_all,
        arguments=arguments,
        at_import=line,
    )


def _arguments_of(frame: FrameType) -> tuple[str, ...] | None:
    code = frame.f_code
    values = list(map(frame.f_locals.get, code.co_varnames[: code.co_argcount]))
    if not values or any(
        isinstance(v, list | tuple | dict) or hasattr(type(v), "key") for v in values
    ):
        return None
    return tuple(
        str(value)[-_LONGEST_ARGUMENT:]
        for value in values
        if isinstance(value, str | int | PurePath)
    )


class _Environment(type(os.environ)):
    """Python has no audit event for reading a variable."""

    def __getitem__(self, name: str) -> str:
        copied = getattr(_local, "copied", None)
        if copied and copied[-1] == name:  # A copy of all of them, as for a subprocess.
            copied.pop()
        elif not (_watchers and name in _variables_seen):
            frame = sys._getframe(1)
            while frame.f_back and frame.f_code.co_name in _PASSING_ON and _is_standard(frame):
                frame = frame.f_back
            # What libraries read for themselves says where they run, and not what they give.
            if isinstance(name, str) and is_own_namespace(frame.f_globals):
                _note(Sighting(Read("variable", name)), frame)
        return super().__getitem__(name)

    def keys(self) -> Any:
        if is_own_namespace(sys._getframe(1).f_globals):
            _local.copied = list(self)[::-1]
        return super().keys()


def _is_standard(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") in ("os", "collections.abc", "_collections_abc")


# From the first import of batchmill.tasks on, since a task's file reads as soon as it is imported.
library_folders()
for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
    abilities.update([_stat_and_note] if _stat in abilities else ())
sys.addaudithook(_on_event)
os.environ.__class__ = _Environment
