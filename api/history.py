"""An output's versions: listing them, comparing two, and going back to one."""

import dataclasses
import os
from collections.abc import Iterator

import numpy as np

from ..common.errors import InputError
from ..db import Ledger
from ..db.rows import HistoryRow
from ..scheduler.sql_places import output_named
from ..scheduler.versions.changes import ColumnChange
from ..scheduler.versions.compare import Comparison, Side
from ..scheduler.versions.history import version_numbered, version_within, versions_of
from ..scheduler.versions.restoring import specs_to_restore
from ..scheduler.versions.results import Row
from ..scheduler.versions.standing import Version, shown_version, standings
from .display import Displayed
from .job import Job, LedgerLike, OnProgress, open_ledger
from .submit import run_again

PathLike = str | os.PathLike[str]
_ROWS_AT_ONCE = 4096


class Versions(list[Version], Displayed):
    """Oldest first."""


@dataclasses.dataclass
class Diff(Displayed):
    old: str
    new: str
    compared: int
    changed: int
    only_old: int
    only_new: int
    """Rows that the other side lacks. One whose input was edited in between counts as both."""
    not_kept: int
    """Rows that both have, and whose results are gone on one side."""
    columns: list[ColumnChange]
    examples: list[Row]
    earlier: list[str]
    """The commands that compare the columns of earlier steps, where those have changed too."""
    comparison: dataclasses.InitVar[Comparison]

    def __post_init__(self, comparison: Comparison) -> None:
        self._comparison = comparison

    def summary(self) -> str:
        earlier = " and ".join(self.earlier)
        share = self.changed / max(self.compared, 1)
        others = {f"only in {self.old}": self.only_old, f"only in {self.new}": self.only_new}
        others["whose results are not kept"] = self.not_kept
        left_out = ", ".join(f"{count:,} {what}" for what, count in others.items() if count)
        return (
            f"From {self.old} to {self.new}, {self.changed:,} of {self.compared:,} rows have "
            f"changed ({share:.1%})."
            + (f" Not compared: {left_out}." if left_out else "")
            + f" For the changes in earlier steps' columns, see {earlier}." * bool(earlier)
        )

    def changed_rows(self) -> Iterator[Row]:
        """All of them. Each has the old results as `published`."""
        changed = self._comparison.changed
        for first in range(0, len(changed), _ROWS_AT_ONCE):
            yield from self._comparison.rows(changed[first : first + _ROWS_AT_ONCE])


def versions(output: PathLike, *, ledger: LedgerLike = None) -> Versions:
    opened = open_ledger(ledger, create=False)
    return Versions(standings(opened, versions_of(opened, str(output_named(opened, output)))))


def diff(
    output: PathLike,
    old: int | PathLike | None = None,
    new: int | None = None,
    *,
    examples: int = 5,
    ledger: LedgerLike = None,
) -> Diff:
    """Compare two versions, or with a path as `old`, what two outputs have published.

    One number is compared with the published version. Without any, so is the latest other one.
    """
    opened = open_ledger(ledger, create=False)
    pair = _sides(opened, output, old, new)
    earlier = list(_earlier_diffs(opened, *pair))
    sides = [Side(opened, version) for version in pair]
    found = Comparison(*sides)
    if earlier and not found.columns():
        raise InputError(f"Its last step adds no column to compare. See {' and '.join(earlier)}.")
    names = [f"version {v.number}" if pair[0].output == pair[1].output else v.output for v in pair]
    spread = np.linspace(0, len(found.changed) - 1, min(examples, len(found.changed))).astype(int)
    return Diff(
        *(names[0], names[1], found.compared, len(found.changed)),
        only_old=max(len(sides[0].listing) - found.paired, 0),
        only_new=len(sides[1].listing) - found.paired,
        not_kept=found.paired - found.compared,
        columns=found.columns(),
        examples=list(found.rows(found.changed[spread])),
        earlier=earlier,
        comparison=found,
    )


def _earlier_diffs(ledger: Ledger, old: HistoryRow, new: HistoryRow) -> Iterator[str]:
    theirs = {step["job"]["output"] for step in old.steps[:-1]}
    for output in (step["job"]["output"] for step in new.steps[:-1]):
        if output in theirs:
            one, other = (version_within(ledger, each, output) for each in (old, new))
            if one and other and one.number != other.number:
                yield f"`batchmill diff {output} {one.number} {other.number}`"


def _sides(
    ledger: Ledger, output: PathLike, old: int | PathLike | None, new: int | None
) -> list[HistoryRow]:
    known = versions_of(ledger, str(output_named(ledger, output)))
    if isinstance(old, int) and new is not None:
        return [version_numbered(known, old), version_numbered(known, new)]
    shown = shown_version(ledger, known)
    if not isinstance(old, int | None):
        if new is not None:
            raise InputError("Name two versions of one output, or two outputs.")
        return [shown, shown_version(ledger, versions_of(ledger, str(output_named(ledger, old))))]
    if (number := new if old is None else old) is not None:
        other = version_numbered(known, number)
    elif others := [each for each in known if each is not shown]:
        other = max(others, key=lambda each: each.used_at)
    else:
        raise InputError(f"{shown.output} has only one version. `batchmill try` makes another.")
    return sorted([shown, other], key=lambda each: each.number)


def restore(
    output: PathLike,
    number: int,
    *,
    ledger: LedgerLike = None,
    on_progress: OnProgress | None = None,
) -> Job:
    """Publish an earlier version from the store. If it lacks rows, raise InputError."""
    opened = open_ledger(ledger, create=False)
    version = version_numbered(versions_of(opened, str(output_named(opened, output))), number)
    specs = specs_to_restore(opened, version)
    return run_again(opened, specs, version.steps, on_progress)
