"""The other jobs on an output: what they count on, and which of them read the same input."""

import fnmatch
import functools
import itertools
import re
from collections.abc import Mapping
from pathlib import Path

from ...db.rows import JobRow, SourceRow
from ...storage.inputs.embedded import Embedded, unpack_files
from ...storage.paths import is_url, to_path
from ...tasks import Input, Source
from ...tasks.contract.task import output_of
from ..job_spec import JobSpec

_WILDCARD = re.compile(r"[*?\[]")
_SAMPLED_FILES = 1000


class SameInput:
    """A changed pattern or one more file makes another job, but not another input."""

    def __init__(self, spec: JobSpec, sources: Mapping[str, Source]) -> None:
        self._spec, self._sources = spec, sources
        self._paths = [path for path in spec.task.paths() if path != output_of(spec.task)]
        self._folder_of = functools.cache(_folder_of)
        self._folders = {folder for path in self._paths if (folder := _folder_of(str(path)))}
        self._shares_files = functools.cache(self._reads_one_of)

    def _reads_alike(self, job: JobRow) -> bool:
        """Another id column gives the same rows other names."""
        ours = self._spec.fields["options"]
        names = [name for name in self._spec.task.options_marked(Input) if name != "id_column"]
        is_later_step = job.follow is not None or self._spec.is_later_step
        return not is_later_step and all(job.options.get(n, ours[n]) == ours[n] for n in names)

    def is_read_whole(self, job: JobRow, source: SourceRow) -> bool:
        """Whether all that this source still holds is in our input."""
        if job.command == self._spec.fields["command"]:
            return True
        return self._reads_alike(job) and source.name in self._sources and _is_path(source.name)

    def overlaps(self, job: JobRow, source: SourceRow) -> bool:
        """Whether its records are ours, where they have our ids."""
        is_our_folder = self._reads_alike(job) and self._folder_of(source.name) in self._folders
        return is_our_folder or self.is_read_whole(job, source)

    def was_deleted(self, job: JobRow, source: SourceRow, key: str, files: str | None) -> bool:
        """Whether a record came from a file in our input's folders that is there no more."""
        first = unpack_files(files, to_path)[0] if files else None
        if first is not None and not isinstance(first, Embedded):
            file = first
        elif not _is_path(source.name):
            return False
        else:
            folder = self._folder_of(source.name)
            file = folder / key if folder else to_path(source.name)
        return self._reads_alike(job) and self._covers(job, file) and not file.exists()

    def _covers(self, job: JobRow, file: Path) -> bool:
        """Last week's files, deleted since, are not ours only because they lay in our folder."""
        for path in self._paths:
            if file.is_relative_to(path) or fnmatch.fnmatchcase(str(file), str(path)):
                return True
        is_near = any(map(file.is_relative_to, self._folders))
        return is_near and self._shares_files(tuple(job.inputs or ()))

    def _reads_one_of(self, inputs: tuple[str, ...]) -> bool:
        ours = (source.deciding_files[:_SAMPLED_FILES] for source in self._sources.values())
        return any(
            fnmatch.fnmatchcase(name, theirs) or f"{name}/".startswith(f"{theirs}/")
            for name in map(str, itertools.chain(self._paths, *ours))
            for theirs in inputs
        )


def _is_path(name: str) -> bool:
    return name.startswith("/") or is_url(name)


def _folder_of(name: str) -> Path | None:
    """Where the files of a folder or a pattern lie. None for a single file."""
    if not _is_path(name):
        return None
    path = to_path(name)
    if _WILDCARD.search(name) and not path.exists():
        return next(above for above in path.parents if not _WILDCARD.search(str(above)))
    return path if path.is_dir() else None
