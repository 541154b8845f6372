"""What there is of each version of an output, from the ledger's sums alone."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass

from ...db import Ledger, history, jobs, packs, shards, usage
from ...db.rows import HistoryRow
from ...outputs.known import KnownOutput
from ..status.usage import Usage, usage_of
from .results import known_output
from .texts import changes_between

PUBLISHED, PARTLY_PUBLISHED = "published", "partly published"


@dataclass
class Version:
    number: int
    created_at: float
    state: str
    """"published", "partly published", "tried" or "stored"."""
    rows: int
    bytes: int
    is_kept: bool
    """False if results of some of its rows are gone."""
    changes: list[str]
    """Since the version before."""
    edit: list[str]
    """The lines of a unified diff of its code and prompts."""
    usage: Usage | None


def standings(ledger: Ledger, known: Sequence[HistoryRow]) -> list[Version]:
    output = ledger.read(known_output, known[0].output)
    counts, sizes, published = _holdings(ledger, output)
    published &= {version.recipe for version in known}  # A folder may hold other outputs too.
    meters, found = ledger.read(usage.of_recipes, [version.recipe for version in known]), []
    for version, before in zip(known, [None, *known], strict=False):
        job = ledger.read(jobs.get, version.job_id or 0)
        rows = job.done if job and job.done >= min(version.noted, job.total) else version.noted
        state = "stored" if version.was_run else "tried"
        if version.job_id and version.recipe in published:
            is_whole = len(published) == 1 and not (job and job.done + job.failed < job.total)
            state = PUBLISHED if is_whole else PARTLY_PUBLISHED
        changes = changes_between(before.steps, version.steps) if before else ([], [])
        is_kept = counts[version.recipe] >= rows - _dropped_files(ledger, version, output)
        size = sizes[version.recipe]
        noted = version.steps[-1]["job"]
        own = [m for m in meters if (m.target, m.recipe) == (noted["target"], version.recipe)]
        used = usage_of(own, (job and job.prices) or noted.get("prices"))
        found.append(
            Version(version.number, version.created_at, state, rows, size, is_kept, *changes, used)
        )
    return found


def _dropped_files(ledger: Ledger, version: HistoryRow, output: KnownOutput | None) -> int:
    """A dropped row leaves no file."""
    in_files = output and not output.tables
    return ledger.read(history.done_without_files, version.job_id or 0) if in_files else 0


def _holdings(
    ledger: Ledger, output: KnownOutput | None
) -> tuple[collections.Counter[str], collections.Counter[str], set[str]]:
    """By recipe, the number of results and their bytes. And the recipes that are published."""
    counts, sizes, published = collections.Counter[str](), collections.Counter[str](), set[str]()
    for table in output.tables if output else ():
        files = {shard.id: shard for shard in ledger.read(shards.of_table, table.id)}
        published |= {shard.file_recipe for shard in files.values() if shard.file_recipe}
        for pack in ledger.read(packs.of_tables, [table.id]):
            if pack.file or pack.is_only_copy:
                counts[pack.recipe] += pack.live
                sizes[pack.recipe] += pack.size or files[pack.shard_id].file_size or 0
    for stored in (False, True) if output and output.has_files else ():
        assert output
        totals = ledger.read(history.files_by_recipe, output.root_id, stored=stored)
        published |= set() if stored else totals.keys()
        for recipe, (count, size) in totals.items():
            counts[recipe] += count
            sizes[recipe] += size
    return counts, sizes, published


def shown_version(ledger: Ledger, known: Sequence[HistoryRow]) -> HistoryRow:
    """The published one. Failing that, the last that was run, or else tried."""
    states = [each.state for each in standings(ledger, known)]
    return max(
        known,
        key=lambda v: (states[v.number - 1].endswith(PUBLISHED), bool(v.job_id), v.used_at),
    )
