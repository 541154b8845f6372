"""Which recipe a command's results belong to.

A recipe is a name. A user's task goes on under an earlier name for as long as all that the ledger
has under that name still holds: code, values and options, and what the task was seen to read.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection

from ..common.errors import InputError, flag
from ..db import Ledger, versions
from ..db.rows import JobRow
from ..db.versions import Observation, RecipeFacts, VersionKey
from ..storage.digests import digest_value
from ..tasks import Task
from ..tasks.watching.dependencies import Dependencies, in_words
from ..tasks.watching.outside import Outside
from .old_recipes import OldRecipes, likely_reads
from .shaping import Shaping

_OPTION = "option "
_IN_WORDS = {"model": "the model", "version": "the task's version"}
NEVER_KEPT = tuple(_IN_WORDS.values())
"""The changes that --keep does not answer."""


@dataclass(frozen=True)
class Recipe:
    name: str
    version: RecipeFacts | None = None
    """None for a built-in task, whose name says it all."""
    observed: Mapping[str, str] = field(default_factory=dict)
    """Digests that are to be noted for what all rows read."""
    lender: str | None = None
    """The target whose results of this recipe it may take."""
    changes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By each other recipe of the output, what has changed since."""
    watched: Sequence[str] = ()
    new_libraries: Sequence[str] = ()

    @property
    def keys(self) -> list[VersionKey]:
        """Under which the ledger has its observations."""
        own = [self.version.key] if self.version else []
        return own + ([VersionKey(self.lender, self.name)] if self.lender else [])

    def record(self, db: Connection) -> None:
        if self.version:
            versions.put(db, self.version)
            versions.replace(db, self.version.key, self.observed)
            if self.lender:
                versions.take_over(db, self.version.key, self.lender)


def differs_only_in_code(recipe: str, other: str) -> bool:
    return recipe.partition("-")[0] == other.partition("-")[0]


class RecipeChoice:
    """For a user's task."""

    def __init__(
        self,
        ledger: Ledger,
        shaping: Shaping,
        found: Dependencies,
        target: str,
        jobs: Sequence[JobRow],
    ) -> None:
        """`jobs` are those of the target and of the one that --reuse names, newest first."""
        self._ledger, self._shaping, self._found = ledger, shaping, found
        self._target, self._jobs, self._task = target, jobs, shaping.task
        self._outside = Outside(type(self._task), self._task)
        self._facts = found.shaping | _facts_of(shaping)
        targets = dict.fromkeys([target, *(job.target for job in jobs)])
        known = {v.key: v for each in targets for v in ledger.read(versions.of_target, each)}
        recent = [VersionKey(job.target, job.recipe) for job in jobs]
        self._known = {key: known[key] for key in [*recent, *known] if key in known}
        self._old = OldRecipes(ledger, shaping, target, jobs, self._known)
        self._observed = functools.cache(self._read_observed)
        self._differences = functools.cache(self._find_differences)
        self._changed_reads = functools.cache(self._find_changed_reads)

    def choose(self, basis: str, *, keep: bool) -> Recipe:
        holding = [key for key in self._known if not self._differences(key)]
        kept = self._kept() if keep else None
        own, lent = (
            [k.recipe for k in holding if (k.target == self._target) == o] for o in (True, False)
        )
        name = kept or next(iter(own), None) or self._old.own() or self._lent(lent)
        observed = {}
        if not name:
            name, observed = self._new_name(f"{basis}-{digest_value(self._facts)}")
        elif (key := VersionKey(self._target, name)) in self._known:
            observed = self._changed_reads(key)
        elif name not in lent and self._found.reach:
            observed = likely_reads(self._found.reach, self._outside)
        key = VersionKey(self._target, name)
        libraries = self._found.libraries()
        before = self._known[key].libraries if key in self._known else libraries
        return Recipe(
            name,
            RecipeFacts(key, self._facts, libraries),
            observed,
            self._lender_of(name, holding),
            {k.recipe: self._changes(k) for k in self._known if k.target == self._target},
            self._watched(key, observed, libraries),
            [f"{n} {v}, was {before[n]}" for n, v in libraries.items() if before.get(n, v) != v],
        )

    def _kept(self) -> str | None:
        """--keep goes on with the latest results, unless another model has made them."""
        alike = [job for job in self._jobs if self._shaping.has_models_of(job)]
        return next((job.recipe for job in [job for job in alike if job.done] or alike), None)

    def _lent(self, holding: Iterable[str]) -> str | None:
        names = (*holding, *self._old.lent())
        return next((n for n in names if VersionKey(self._target, n) not in self._known), None)

    def _lender_of(self, name: str, holding: Sequence[VersionKey]) -> str | None:
        theirs = [key for key in self._known if key.recipe == name and key.target != self._target]
        for key in theirs:
            if key not in holding and self._changed_reads(key):
                raise InputError(
                    f"{', '.join(self._changes(key))} has changed since the results that --reuse "
                    "names were made. Undo that, or leave out --reuse."
                )
        return theirs[0].target if theirs else None

    def _new_name(self, name: str) -> tuple[str, dict[str, str]]:
        """With the reads that set it apart from others of the same code."""
        alike = [key for key in self._known if key.recipe.startswith(name)]
        reads = {n: digest for key in alike for n, digest in self._changed_reads(key).items()}
        name += f".{digest_value(reads)}" if reads else ""
        while any(key.recipe == name for key in alike):
            name += "+"
        return name, reads

    def _read_observed(self, key: VersionKey) -> list[Observation]:
        return self._ledger.read(versions.of_all_rows, key)

    def _find_changed_reads(self, key: VersionKey) -> dict[str, str]:
        """With the digests that they have now."""
        return {
            name: self._outside.digest_of(name)
            for name, _, digest, signature in self._observed(key)
            if self._outside.has_changed(name, digest, signature)
        }

    def _find_differences(self, key: VersionKey) -> list[str]:
        """An option that only one side has, at its default, is new or has come to be tuning."""
        own = self._made_by_the_task(key)
        theirs, ours = (
            {n: d for n, d in facts.items() if n not in own}
            for facts in (self._known[key].facts, self._facts)
        )
        given = {_OPTION + name for name in self._shaping.given}
        both = [name for name in sorted(theirs.keys() & ours.keys()) if theirs[name] != ours[name]]
        one = [
            name
            for name in sorted(theirs.keys() ^ ours.keys())
            if name in given or not name.startswith(_OPTION)
        ]
        return both or one or list(self._changed_reads(key))

    def _made_by_the_task(self, key: VersionKey) -> set[str]:
        """Files that it writes, such as a cache, and the values that it loads from just those."""
        made_from = self._found.reach.made_from if self._found.reach else {}
        files = {
            f"{name} =": {self._outside.name_of(read) or "" for read in reads}
            for name, reads in made_from.items()
            if reads
        }
        names = {*self._facts, *self._known[key].facts}.union(*files.values())
        written = self._ledger.read(versions.written_among, key, names)
        return written | {name for name, some in files.items() if some <= written}

    def _changes(self, key: VersionKey) -> list[str]:
        names, reach = self._differences(key), self._found.reach
        telling = [name for name in names if not (reach and name.removesuffix(" =") in reach.links)]
        return list(dict.fromkeys(map(self._in_words, telling or names)))

    def _watched(
        self, key: VersionKey, observed: Iterable[str], libraries: Mapping[str, str]
    ) -> list[str]:
        links = self._found.reach.links if self._found.reach else ()
        names = [name for name in self._facts if name.removesuffix(" =") not in links]
        names += [*observed, *(each.name for each in self._observed(key))]
        shown = [f"{name} {version} (a library: shown only)" for name, version in libraries.items()]
        return [*sorted(set(map(self._in_words, names))), *shown]

    def _in_words(self, name: str) -> str:
        if name.startswith(_OPTION):
            return flag(name.removeprefix(_OPTION))
        if name == "files":
            return ", ".join(path.name for path in self._task.shaping_files()) or "an option's file"
        if name.startswith("--"):
            return f"{self._outside.path_of(name).name} ({name.partition('/')[0]})"
        return _IN_WORDS.get(name) or in_words(name, type(self._task))


def _facts_of(shaping: Shaping) -> dict[str, str]:
    task: Task = shaping.task
    facts: dict[str, Any] = {_OPTION + name: value for name, value in shaping.options.items()}
    facts |= {"version": task.version, "model": shaping.models, "files": shaping.files}
    return {n: digest_value(v) for n, v in facts.items() if v or n not in ("model", "files")}
