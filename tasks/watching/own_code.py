"""Telling the user's own code from the standard library, installed packages and batchmill."""

import functools
import os
import site
import sys
import sysconfig
from collections.abc import Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

LAYERS = (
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
)

_packages: set[str] = set()
"""Installed packages that define a task, and so are the user's too."""


@functools.cache
def library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages()]
    folders += [each for entry in {*sys.path} - {*folders} for each in _installed_in(Path(entry))]
    package = Path(__file__).parents[2]
    folders += [str(package / layer) for layer in LAYERS]
    return tuple({f"{form(each)}/" for each in folders for form in (str, os.path.realpath)})


def _installed_in(folder: Path) -> set[str]:
    """The packages that an installer has put on the path, as `pip --target` and Spack do."""
    listings = (record.read_text() for record in folder.glob("*.dist-info/RECORD"))
    names = {line.partition("/")[0] for listing in listings for line in listing.splitlines()}
    return {str(folder.absolute() / name) for name in names - {"", ".."}}


def count_as_own(module: str) -> None:
    _packages.add(module.partition(".")[0])


def is_own(module: str, file: str | None) -> bool:
    """Code without a file, as in a notebook, is the user's."""
    package = module.partition(".")[0]
    if package in _packages and package != "batchmill":
        return True
    if package == "batchmill" or (not file and package in sys.stdlib_module_names):
        return False
    return not (file or "").startswith((*library_folders(), "<frozen"))


def is_own_namespace(names: Mapping[str, Any]) -> bool:
    """Given the globals of a module."""
    file = names.get("__file__") or next(iter(names.get("__path__") or ()), None)
    name = str(names.get("__name__"))
    # A library may make modules on the fly.
    if not file and (package := sys.modules.get(name.partition(".")[0])):
        file = vars(package).get("__file__")
    return is_own(name, file and f"{file}")


def own_file_of(module: str) -> Path | None:
    """The source of one of the user's modules, found without importing anything."""
    if loaded := sys.modules.get(module):
        file = vars(loaded).get("__file__")
    else:
        file, folders, parts = None, None, module.split(".")
        for end in range(1, len(parts) + 1):
            name = ".".join(parts[:end])
            finders = (f for f in sys.meta_path if hasattr(f, "find_spec") and not folders)
            specs = (finder.find_spec(name, None) for finder in finders)
            spec = (
                PathFinder.find_spec(parts[end - 1], folders)
                if folders
                else next(filter(None, specs), None)
            )
            if not spec or (end < len(parts) and not spec.submodule_search_locations):
                return None
            file, folders = spec.origin, list(spec.submodule_search_locations or ())
    return Path(file) if file and file.endswith(".py") and is_own(module, file) else None
