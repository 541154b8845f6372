"""What a task's results depend on, as far as that can be told before it runs.

Each dependency has a name for people, and a digest. `observing.py` sees the rest as it is read.
"""

import contextlib
import functools
import importlib.metadata
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ...common.errors import InputError
from ...common.secrets import secret_remover
from ...storage.digests import digest_files, digest_value
from ..contract.introspection import is_built_in
from ..contract.task import Task
from .outside import Outside
from .reach import WITHOUT_SOURCE, Reach, Reached

_READ_NATIVELY = (".parquet", ".arrow", ".feather", ".onnx", ".safetensors", ".faiss", ".model")
"""Python does not see these being opened, so one that a function names counts as read."""
_filled: dict[tuple[str, str], str | None] = {}
"""For what a task has itself changed in this process, such as a cache: the digest that it had."""


class Dependencies(NamedTuple):
    shaping: dict[str, str]
    """Code, values, and what was read to make objects that have no value."""
    copy: dict[str, str]
    """What a worker's copy must have alike. Most values are not: a device may rightly differ."""
    reach: Reach | None = None

    @property
    def digest(self) -> str:
        return digest_value(self.shaping) if self.shaping else ""

    def libraries(self) -> dict[str, str]:
        """The version of each that the code names."""
        names = self.reach.libraries - {*sys.stdlib_module_names, "batchmill"} if self.reach else ()
        return {name: version for name in sorted(names) if (version := _version_of(name))}


def dependencies_of(kind: type[Task]) -> Dependencies:
    """A built-in task has none: it raises its `version` when its results change.

    Nor has one that stands in for code which is gone, and computes nothing.
    """
    if is_built_in(kind) or getattr(kind, "_only_stands_in", False) is True:
        return Dependencies({}, {})
    found, copy, reach = _found(kind)
    unfilled = {name: _filled.get((name, digest), digest) for name, digest in found.items()}
    shaping = {name: digest for name, digest in unfilled.items() if digest}
    literals = {f"{name} =" for name in reach.literals}
    alike = {n: digest for n, digest in shaping.items() if n in literals or not n.endswith(" =")}
    return Dependencies(shaping, copy | alike, reach)


def _found(kind: type[Task]) -> tuple[dict[str, str], dict[str, str], Reach]:
    """What shapes results, and what has made the values among that."""
    reach, outside = Reach(kind), Outside(kind)
    code = _digests(reach.shaping, outside) | dict(_declared(kind, outside))
    if hasattr(kind, "source_functions"):
        native = outside.files_among(text for text in reach.texts if text.endswith(_READ_NATIVELY))
        code |= {name: outside.digest_of(name) for name in native}
    values = {f"{name} =": digest for name, digest in reach.values.items()}
    return code | values, _digests(reach.behind_values, outside), reach


as_imported = functools.cache(dependencies_of)
"""As they were when first asked for, whatever is saved over the files later."""


@contextlib.contextmanager
def allowing_for_caches(kinds: Iterable[type[Task]]) -> Iterator[None]:
    """What tasks change while they run in this process is no edit."""
    before = {kind: dependencies_of(kind).shaping for kind in kinds}
    try:
        yield
    finally:
        for kind, shaping in before.items():
            for name, digest in _found(kind)[0].items() if shaping else ():
                if shaping.get(name) != digest and not _is_code_or_file(name, shaping):
                    _filled[name, digest] = shaping.get(name)


def _is_code_or_file(name: str, before: Mapping[str, str]) -> bool:
    """Of those, a task can only come to reach more."""
    return name in before and not (name.endswith(" =") or name.startswith("$"))


def differences(theirs: Mapping[str, str], ours: Mapping[str, str]) -> list[str]:
    """Between two copies of a task, among the names that both have."""
    return [
        name
        for name in sorted(theirs.keys() & ours.keys())
        if theirs[name] != ours[name]
        if not (theirs[name].startswith(WITHOUT_SOURCE) or ours[name].startswith(WITHOUT_SOURCE))
    ]


def in_words(name: str, kind: type[Task]) -> str:
    """Such as "helpers.py: clean()"."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    name = name.removesuffix(" =").removesuffix(" class")
    if name.startswith(": "):
        return os.path.basename(file) + name if file else name[2:]
    return name.removeprefix("./")


def _digests(reached: Reached, outside: Outside) -> dict[str, str]:
    names = filter(None, map(outside.name_of, reached.reads))
    code = {name: _as_one(digests) for name, digests in reached.code.items()}
    return code | {name: outside.digest_of(name) for name in names}


def _as_one(digests: set[str]) -> str:
    is_bytecode = any(digest.startswith(WITHOUT_SOURCE) for digest in digests)
    return WITHOUT_SOURCE * is_bytecode + digest_value(sorted(digests))


def _declared(kind: type[Task], outside: Outside) -> Iterator[tuple[str, str]]:
    declared = kind.depends_on
    for each in [declared] if isinstance(declared, str | os.PathLike) else declared:
        places = (outside.folder / each, Path(each)) if isinstance(each, str | os.PathLike) else ()
        if found := next((path for path in places if each and os.path.exists(path)), None):
            yield f"depends_on {os.path.basename(each)}", digest_files([found])
        elif isinstance(each, os.PathLike):
            raise InputError(f"{kind.name} depends on {each}, which is not there. Check the path.")
        else:
            yield f"depends_on {secret_remover()(str(each))}", "a text"


@functools.cache
def _version_of(package: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError, ValueError):
        return importlib.metadata.version(package)
    version = vars(module).get("__version__") if (module := sys.modules.get(package)) else None
    return version if isinstance(version, str) else None
