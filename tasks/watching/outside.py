"""Files and environment variables: their names in the ledger, and their digests here and now."""

import contextlib
import fnmatch
import functools
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

import platformdirs

from ...common.errors import flag
from ...common.secrets import is_secret_variable, secret_remover
from ...storage.digests import digest_bytes, digest_value
from ...storage.paths import PLACEHOLDER, STAGING_FOLDER, is_clutter, remap
from ..contract.introspection import as_list
from ..contract.task import Task, output_of
from ..models.devices import THREAD_VARIABLES
from ..models.pins import remembered_digest
from .observing import Read, state_of
from .source import source_in

ABSENT = "absent"
_REMEMBERED_NAMES = 1024
_OF_THE_MACHINE = re.compile(
    r"(BATCHMILL|CELERY|SLURM|XDG|CUDA|NVIDIA)_\w+|\w+_(HOME|CACHE|PROXY|proxy)"
    r"|HOME|USER|HOSTNAME|PATH|PYTHONPATH|PWD|TMPDIR|TERM|(LOCAL_)?RANK"
)
_SYSTEM_FOLDERS = (
    "/proc/",
    "/sys/",
    "/dev/",
    "/etc/",
    "/run/",
    "/lib/",
    "/usr/lib/",
    "/usr/share/",
)


class Outside:
    """A file is named from the option or the task's folder that holds it, which workers may have
    elsewhere. A variable is named as $NAME."""

    def __init__(
        self, kind: type[Task], task: Task | None = None, covered: Iterable[str] = ()
    ) -> None:
        """`covered` are files and folders that are watched in another way."""
        self._covered = tuple(f"{os.path.abspath(each)}/" for each in covered)
        self.name_of = functools.lru_cache(_REMEMBERED_NAMES)(self._name_of)
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        self.folder = Path(file).resolve().parent if file else Path.cwd()
        self._has_folder = bool(file)
        self._options: dict[str, Path] = {}
        self._output = output_of(task) if task else None
        for option in kind.path_options() if task else ():
            for number, path in enumerate(as_list(getattr(task, option))):
                if isinstance(path, Path) and option != "output":
                    self._options[flag(option) + f"[{number + 1}]" * bool(number)] = path
        models = [getattr(task, name) for name in kind.model_options(vars(task))] if task else []
        caches = [
            platformdirs.user_cache_dir(),
            *filter(None, map(os.environ.get, ["HF_HOME", "HF_HUB_CACHE"])),
        ]
        folders = (f"{each}/" for each in (*caches, *models) if str(each).startswith("/"))
        self._skipped = (*_SYSTEM_FOLDERS, f"{Path.home()}/.", *folders)

    def _name_of(self, read: Read) -> str | None:
        """None for what does not count."""
        if read.kind == "variable":
            is_local = _OF_THE_MACHINE.fullmatch(read.name) or read.name in THREAD_VARIABLES
            return None if is_local or is_secret_variable(read.name) else f"${read.name}"
        return None if f"{read.name}/".startswith(self._covered) else self.name_of_file(read.name)

    def name_of_file(self, file: str) -> str | None:
        path = Path(file)
        for option, place in self._options.items():
            if path.is_relative_to(place):
                return None if self._is_ours(path) else str(option / path.relative_to(place))
        is_near = self._has_folder and path.is_relative_to(self.folder)
        if self._is_ours(path) or (file.startswith(self._skipped) and not self._is_beside(path)):
            return None
        return str(path.relative_to(self.folder)) if is_near else file

    def _is_beside(self, path: Path) -> bool:
        """The task's own folder may lie within one that is skipped."""
        hides_us = (each for each in self._skipped if f"{self.folder}/".startswith(each))
        others = tuple({*self._skipped} - {*hides_us})
        return path.is_relative_to(self.folder) and not str(path).startswith(others)

    def _is_ours(self, path: Path) -> bool:
        """The output, or a folder whose listing the job itself changes."""
        if not isinstance(output := self._output, Path):
            return STAGING_FOLDER in path.parts
        is_output = fnmatch.fnmatchcase(str(path), PLACEHOLDER.sub("*", str(output)))
        is_within = path.is_relative_to(output) and not self.folder.is_relative_to(output)
        is_around = is_within or output.is_relative_to(path)
        return is_output or is_around or STAGING_FOLDER in path.parts

    def path_of(self, name: str) -> Path:
        option, _, within = name.partition("/")
        if name.startswith("--"):
            return self._options.get(option, Path(os.devnull)) / within
        if name.startswith("./"):
            return Path(name)
        return remap(name) if name.startswith("/") else self.folder / name

    def digest_of(self, name: str) -> str:
        if name.startswith("$"):
            value = os.environ.get(name[1:])
            return ABSENT if value is None else digest_bytes(os.fsencode(secret_remover()(value)))
        return digest_of_file(self.path_of(name))

    def has_changed(self, name: str, digest: str, signature: str) -> bool:
        if not name.startswith("$") and signature == str(state_of(str(self.path_of(name)))):
            return False
        return self._can_tell(name) and self.digest_of(name) != digest

    def files_among(self, texts: Iterable[str]) -> set[str]:
        """The names of the files that some texts could stand for."""
        paths = (
            os.path.abspath(p)
            for text in texts
            if "\0" not in text
            for p in (text, self.folder / text)
        )
        return {
            name for path in paths if os.path.isfile(path) and (name := self.name_of_file(path))
        }

    def _can_tell(self, name: str) -> bool:
        """False for a file that only workers have, or only another working folder."""
        if name.startswith("./"):
            return Path(name).exists()
        return not name.startswith("/") or self.path_of(name).parent.exists()


def digest_of_file(path: Path) -> str:
    """Of a folder, only the names in it count."""
    if source := source_in(path):
        return digest_value(source.text)
    with contextlib.suppress(OSError):
        if path.is_dir():
            return digest_value(
                sorted(
                    ascii(n) for n in os.listdir(path) if not is_clutter(n) and n != "__pycache__"
                )
            )
        if path.name.startswith(".env") or path.suffix == ".env":
            pairs = (line.partition("=") for line in path.read_text(errors="replace").splitlines())
            return digest_value(
                [
                    [k, secret_remover()(v)]
                    for k, _, v in pairs
                    if not is_secret_variable(k.split()[-1] if k.strip() else k)
                ]
            )
        if path.is_file():
            return remembered_digest(path)
    return ABSENT
