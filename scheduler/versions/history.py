"""Numbering an output's versions. One is known by the recipes of its step and of those before."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from sqlalchemy import Connection

from ...common.errors import InputError
from ...common.secrets import masked
from ...db import Ledger, history, jobs, links, versions
from ...db.rows import HistoryRow, JobRow
from ...storage.digests import digest_value
from ...tasks.rows.base import RowTask
from ...tasks.watching.dependencies import as_imported
from ...tasks.watching.outside import Outside
from ..chains.specs import StepSpecs
from ..chains.steps import Step
from ..job_spec import JobSpec
from ..shaping import input_options, shaping_options
from .listing import VersionRecord, VersionRecords, pack_listing
from .stand_in import described
from .texts import text_to_keep

_JOB_FIELDS = (
    *("task", "version", "code", "worker_needs", "reference", "defined_in", "submitter"),
    *("options", "inputs", "output", "pins", "command", "target", "recipe", "prices"),
)


class StepNote(TypedDict):
    """A version of an earlier release has nothing but `job` and `before`."""

    job: dict[str, Any]
    before: list[str]
    """The outputs of the steps that it reads."""
    options: dict[str, Any]
    """Those that shape its results, or choose its columns."""
    reads: list[str]
    """The names of its records' cells."""
    function: dict[str, Any] | None
    """What it takes to list those records without the code."""
    texts: dict[str, str]
    """Of its code and prompts, by the names of their files."""


def versions_of(ledger: Ledger, output: str) -> Sequence[HistoryRow]:
    _number_older_jobs(ledger, output)
    if found := ledger.read(history.of_output, output):
        return found
    raise InputError(
        f"The ledger {ledger.name} has no output {output}. Name it as --output did; "
        "`batchmill status` lists the outputs."
    )


def version_numbered(known: Sequence[HistoryRow], number: int) -> HistoryRow:
    if not 1 <= number <= len(known):
        raise InputError(
            f"{known[0].output} has no version {number}. Its last is {len(known)}: "
            "see `batchmill versions`."
        )
    return known[number - 1]


class NewVersion:
    """The version of one step's output that a command is about to run or to try."""

    def __init__(self, ledger: Ledger, notes: Sequence[StepNote], output: str) -> None:
        """`notes` are those of its whole chain."""
        steps = _up_to(notes, output)
        self._ledger, job, self.reads = ledger, steps[-1]["job"], steps[-1]["reads"]
        self._output, self._recipe = job["output"], job["recipe"]
        self._identity = _identity_of(steps)
        _number_older_jobs(ledger, self._output)
        self._known = ledger.read(history.of_output, self._output)
        self._own = next((v for v in self._known if v.identity == self._identity), None)
        # --keep goes on with a version, whose text stays what has made its first results.
        for step, first in zip(steps, self._own.steps if self._own else (), strict=False):
            step["texts"] = step["texts"] | first["texts"]
        self._values = {"recipe": self._recipe, "steps": steps}
        self._displaced: list[tuple[HistoryRow, dict[str, Any]]] = []

    def note_displaced_rows(self) -> None:
        """After an edit of an earlier step, the job's records will be another version's."""
        for other in self._known:
            if other.job_id and other.recipe == self._recipe and other is not self._own:
                rows = VersionRecords.of(self._ledger, other).all()
                self._displaced.append((other, {"job_id": None, **pack_listing(rows)}))

    def record_run(self, db: Connection, job_id: int) -> None:
        for other, values in self._displaced:
            history.change(db, other, values)
        history.put(
            db, self._output, self._identity, self._values | {"job_id": job_id, "was_run": True}
        )

    def record_trial(self, rows: Sequence[VersionRecord]) -> HistoryRow:
        earlier = VersionRecords.noted(self._ledger, self._own) if self._own else []
        merged = {row.key: row for row in (*earlier, *rows)}
        values = pack_listing(list(merged.values())) | self._values
        if self._own and self._own.job_id:  # It stays with the input that it was run on.
            del values["steps"]
        return self._ledger.write(history.put, self._output, self._identity, values)


def version_within(ledger: Ledger, version: HistoryRow, output: str) -> HistoryRow | None:
    """The version of an earlier step's output that belongs to this one."""
    identity = _identity_of(_up_to(version.steps, output))
    return next((v for v in ledger.read(history.of_output, output) if v.identity == identity), None)


def _identity_of(steps: Sequence[StepNote]) -> str:
    return digest_value([step["job"]["recipe"] for step in steps])


def _up_to(notes: Sequence[StepNote], output: str) -> list[StepNote]:
    needed, found = {output}, []
    for note in reversed(notes):
        if note["job"]["output"] in needed:
            needed.update(note["before"])
            found.append(note.copy())
    return found[::-1]


def notes_of(ledger: Ledger, specs: StepSpecs) -> list[StepNote]:
    return [_note_of(ledger, step, spec) for step, spec in specs.items()]


def _note_of(ledger: Ledger, step: Step, spec: JobSpec) -> StepNote:
    task, options = spec.task, spec.fields["options"]
    names = [*shaping_options(task), *task.model_options(vars(task)), *input_options(task)]
    return StepNote(
        job={name: spec.fields[name] for name in _JOB_FIELDS},
        before=[each.output for each in step.needs],
        options={name: options[name] for name in names if name not in ("input", "output")},
        reads=_names_of_cells(step),
        function=described(task),
        texts=_texts_of(ledger, spec),
    )


def _names_of_cells(step: Step) -> list[str]:
    task = step.task
    if isinstance(task, RowTask) and task.arguments():
        return [task.column_for(each) or each.name for each in task.arguments()]
    named = (getattr(task, f"{kind}_column", None) for kind in ("image", "audio", "text"))
    return [name for name in named if name][:1]


def _texts_of(ledger: Ledger, spec: JobSpec) -> dict[str, str]:
    if not (version := spec.chosen.version):
        return {}
    kind = type(spec.task)
    outside, found = Outside(kind, spec.task), as_imported(kind)
    observed = (each.name for each in ledger.read(versions.of_all_rows, version.key))
    names = [name for name in (*found.shaping, *spec.chosen.observed, *observed) if ":" not in name]
    code = [name for name in (found.reach.files if found.reach else ()) if name.endswith(".py")]
    files = {*map(outside.path_of, names), *spec.task.shaping_files(), *map(Path, code)}
    texts = {
        outside.name_of_file(str(f)) or f.name: text_to_keep(f) for f in sorted(files, key=str)
    }
    return {name: text for name, text in texts.items() if text is not None}


def note_texts_read(ledger: Ledger, specs: StepSpecs) -> None:
    """Add the prompts that the code was seen to open as it ran."""
    by_output = {s.fields["output"]: s for s in specs.values() if s.chosen.version}
    texts = {output: _texts_of(ledger, spec) for output, spec in by_output.items()}
    for version in (v for s in specs for v in ledger.read(history.of_output, s.output)):
        is_changed = False
        for step in version.steps:
            spec = by_output.get(step["job"]["output"])
            if spec and spec.recipe == step["job"]["recipe"] and step["texts"]:
                whole = texts[step["job"]["output"]] | step["texts"]
                is_changed |= whole != step["texts"]
                step["texts"] = whole
        if is_changed:
            ledger.write(history.change, version, {"steps": version.steps})


def _number_older_jobs(ledger: Ledger, output: str) -> None:
    """Releases without versions have left only jobs."""
    if ledger.read(history.of_output, output):
        return
    for job in sorted(ledger.read(jobs.newest_first, output=output), key=lambda j: j.submitted_at):
        chain = ledger.read(links.chain_of, job.id)
        rows = {id_: row for id_ in chain if (row := ledger.read(jobs.get, id_))}
        steps = [_note_of_job(row, chain[id_], rows) for id_, row in rows.items()]
        values = {"recipe": job.recipe, "steps": steps, "job_id": job.id, "was_run": True}
        values |= {"created_at": job.created_at, "used_at": job.submitted_at}
        ledger.write(history.put, output, _identity_of(steps), values)


def _note_of_job(job: JobRow, before: Sequence[int], rows: Mapping[int, JobRow]) -> StepNote:
    fields = {name: getattr(job, name) for name in _JOB_FIELDS}
    fields["options"] = {name: masked(name, value) for name, value in job.options.items()}
    outputs = [rows[id_].output or "" for id_ in before if id_ in rows]
    return StepNote(job=fields, before=outputs, options={}, reads=[], function=None, texts={})
