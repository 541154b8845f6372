"""The recipes of earlier releases, which kept only a digest of a task's own file.

Each passes to the first code that has its digest, and is from then on a version like any other.
"""

import re
from collections.abc import Collection, Iterator, Sequence

from ..common.secrets import masked
from ..db import Ledger, artifacts
from ..db.rows import JobRow
from ..db.versions import VersionKey
from ..tasks.watching.old.code import code_digest, shallow_code_digest
from ..tasks.watching.outside import Outside
from ..tasks.watching.reach import Reach
from .shaping import Shaping

_WRITES_A_FILE = re.compile(r"open\(.*'[awx]|\.(write_\w+|to_(csv|json|parquet)|save\w*|dump)\(")


class OldRecipes:
    def __init__(
        self,
        ledger: Ledger,
        shaping: Shaping,
        target: str,
        jobs: Sequence[JobRow],
        known: Collection[VersionKey],
    ) -> None:
        self._ledger, self._shaping, self._target, self._known = ledger, shaping, target, known
        self._jobs = [job for job in jobs if VersionKey(job.target, job.recipe) not in known]

    def own(self) -> str | None:
        of_jobs = (
            job.recipe for job in self._jobs if job.target == self._target and self._fits(job)
        )
        return next(of_jobs, None) or self._of_forgotten_job()

    def lent(self) -> Iterator[str]:
        return (job.recipe for job in self._jobs if job.target != self._target and self._fits(job))

    def _fits(self, job: JobRow) -> bool:
        shaping, kind = self._shaping, type(self._shaping.task)
        if any(masked(n, job.options.get(n, v)) != v for n, v in shaping.options.items()):
            return False
        # They stored the values of secrets, and counted them in, as they did the kept columns.
        secrets = {
            name: job.options[name] for name in shaping.task.secrets() if name in job.options
        }
        kept = {"keep_columns": columns} if (columns := job.options.get("keep_columns")) else {}
        bases = [shaping.basis(**one, **other) for one in ({}, secrets) for other in ({}, kept)]
        if job.recipe.partition("-")[0] not in bases:
            return False
        is_alone = {other.code for other in self._jobs if other.recipe == job.recipe} == {job.code}
        return job.code == code_digest(kind) or (is_alone and job.code == shallow_code_digest(kind))

    def _of_forgotten_job(self) -> str | None:
        task = self._shaping.task
        used = self._ledger.read(artifacts.recipes_in, str(task.output_folder()))
        used -= {job.recipe for job in self._jobs} | {key.recipe for key in self._known}
        basis = self._shaping.basis_in_use(self._ledger, self._jobs)
        is_likely = any(recipe.startswith(basis) for recipe in used)
        name = is_likely and f"{basis}-{code_digest(type(task))}"
        return name if name and name in used else None


def likely_reads(reach: Reach, outside: Outside) -> dict[str, str]:
    """Nobody has watched these results, so the files that the code names stand in."""
    code, texts = "\n".join(reach.function_texts), reach.texts
    if _WRITES_A_FILE.search(code):
        texts = {text for text in texts if f"open({text!r})" in code or f"{text!r}).read" in code}
    names = (name for name in outside.files_among(texts) if not name.endswith(".log"))
    return {name: outside.digest_of(name) for name in names}
