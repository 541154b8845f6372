"""What a job found, beyond its artifacts: verdicts, notes and failures."""

import collections
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import orjson

from ...common.secrets import redact
from ...db import Ledger, progress, runs, scans, sql_writes, writes
from ...db.paging import pages, runs_of, with_members
from ...db.schema import State, Trouble
from ...db.scope import WHOLE
from ...tasks import Table

_VARYING = re.compile(r"""  "[^"]*" | '[^']*' | \S*/\S+ | \S*\d\S*  """, re.VERBOSE)
_PLACE = re.compile(r"^(/|\w+://|records,).*?: ")
_MAX_CAUSES = 1000
_EXAMPLES = 3


class Judgement(NamedTuple):
    key: str
    summary: str
    differs: bool
    tables: Sequence[Table]


@dataclass
class Results:
    notes: dict[str, int] = field(default_factory=collections.Counter)
    verdicts: list[Judgement] = field(default_factory=list)
    """Those that differ come first."""
    examples: dict[str, list[str]] = field(default_factory=dict)
    """For a note about records, the keys of a few."""
    departed: int = 0
    """The records that have left the input, and whose results --prune has not erased."""


class Failure(NamedTuple):
    key: str
    error: str
    traceback: str


@dataclass
class Cause:
    """Failures whose messages differ only in names and numbers."""

    count: int
    examples: list[Failure]


def results_of(ledger: Ledger, job_id: int) -> Results:
    results = Results(departed=int(ledger.read(progress.departed, job_id)))
    sources = ledger.read(scans.sources_of, job_id)
    if len(sources) == 1:
        for row in ledger.read(scans.numberings_in, sources[0].root_id).values():
            if row.prefix and row.source == sources[0].name:
                text = (
                    f'rows named "{row.prefix}<number>", apart from another file\'s in the output'
                )
                results.notes[text] = ledger.read(progress.counts, job_id, WHOLE).done
    for write in ledger.read(writes.in_trouble, job_id):
        if write.trouble == Trouble.PARTIAL:
            results.verdicts.append(Judgement(write.path, write.message, True, []))
    for source in sources:
        for reason, count in (source.skipped or {}).items():
            results.notes[f"{reason} skipped"] += count
        for text in source.remarks or ():
            results.notes[text] += 1
    for row in ledger.read(progress.results, job_id):
        result = orjson.loads(row.result)
        for text, count in result["notes"].items():
            results.notes[text] += count * row.records
            if len(keys := results.examples.setdefault(text, [])) < _EXAMPLES:
                keys += _some_keys(ledger, job_id, row.result)[: _EXAMPLES - len(keys)]
        if "summary" in result:
            key = row.key or "".join(_some_keys(ledger, job_id, row.result)[:1])
            key += f" and {row.records - 1:,} more" if row.records > 1 else ""
            verdict = Judgement(key, result["summary"], result["differs"], result["tables"])
            results.verdicts.append(verdict)
    sql_write = ledger.read(sql_writes.of_job, job_id)
    notes = {**results.notes, **((sql_write and sql_write.notes) or {})}
    results.notes = {text: count for text, count in notes.items() if count}
    return results


def _some_keys(ledger: Ledger, job_id: int, result: str) -> list[str]:
    keys = []
    for row_id, key in ledger.read(progress.with_result, job_id, result, _EXAMPLES):
        if key is not None:
            keys.append(key)
        else:
            for _, members in with_members(ledger, [ledger.read(runs.get, row_id)]):
                keys += [member.key for member in members[:_EXAMPLES]]
    return keys


def failures_of(ledger: Ledger, job_id: int) -> Iterator[Failure]:
    """Ledger schema 0001 stored secrets, so they are hidden here too."""
    for rows in pages(ledger, job_id, [State.FAILED], "key", "error"):
        for row in rows:
            error, _, traceback = redact(row.error or "").partition("\n")
            yield Failure(row.key, error, traceback)
    for run, members in with_members(ledger, runs_of(ledger, job_id, [State.FAILED])):
        error, _, traceback = redact(run.error or "").partition("\n")
        yield from (Failure(member.key, error, traceback) for member in members)


def by_cause(failures: Iterator[Failure], examples: int | None = 1) -> list[Cause]:
    causes: dict[str, Cause] = {}
    for failure in failures:
        pattern = _VARYING.sub("_", _PLACE.sub("", failure.error))
        if len(causes) >= _MAX_CAUSES and pattern not in causes:
            pattern = ""
        cause = causes.setdefault(pattern, Cause(0, []))
        cause.count += 1
        if len(cause.examples) != examples:
            cause.examples.append(failure)
    return sorted(causes.values(), key=lambda cause: -cause.count)
