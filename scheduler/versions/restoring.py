"""The specs with which an earlier version is published again, once it is known to be whole."""

from ...common.errors import InputError
from ...common.wording import counted
from ...db import Ledger, history, jobs
from ...db.rows import HistoryRow
from ...db.versions import VersionKey
from ...storage.digests import digest_value
from ...storage.formats.tables import is_table_name
from ...storage.inputs.in_memory import is_snapshot
from ...tasks.contract.introspection import as_list
from ...tasks.models.pins import identity_of
from ..chains.specs import StepSpecs, plan_steps
from ..chains.steps import Step
from ..job_spec import JobSpec
from ..recipes import Recipe
from ..scan.row_files import RowFiles
from ..settings import Settings
from ..task_spec import submitted_here
from .history import StepNote, version_within
from .stand_in import task_of
from .standing import standings


def specs_to_restore(ledger: Ledger, version: HistoryRow) -> StepSpecs:
    """A chain's earlier steps go back too, so that its outputs agree with each other."""
    specs: StepSpecs = {}
    steps: dict[str, Step] = {}
    for note in version.steps:
        before = [steps[output] for output in note["before"]]
        spec = _spec_of(ledger, version, note, before)
        steps[note["job"]["output"]] = step = Step(
            len(specs), spec.task, spec.job, before, spec.row_files
        )
        specs[step] = spec
    _refuse_gaps(ledger, version, specs)
    return specs


def _spec_of(ledger: Ledger, version: HistoryRow, note: StepNote, before: list[Step]) -> JobSpec:
    fields = note["job"] | {"queue": None, "reuse": None, "prune": False, "allow_partial": False}
    fields.pop("prices", None)  # The job may have newer ones.
    if any(map(is_snapshot, as_list(fields["options"].get("input")))):  # Only the latest is kept.
        for latest in ledger.read(jobs.newest_first, 1, command=fields["command"]):
            fields["options"] = fields["options"] | {"input": latest.options["input"]}
        note = note | {"job": fields}  # pyright: ignore[reportAssignmentType]
    if not (task := task_of(note, [step.task for step in before])):
        raise InputError(
            f"Version {version.number} needs the code of {fields['task']} to list its records. "
            "Run that code with --overwrite, which computes only what the store lacks."
        )
    submitted_here.add((type(task), fields["code"]))
    fields["worker_needs"] = (fields["worker_needs"] or {"copy": {}}) | {"secrets": {}}
    related = ledger.read(jobs.newest_first, target=fields["target"])
    same = (fields["command"], fields["recipe"])
    job = next((job for job in related if (job.command, job.recipe) == same), None)
    _refuse_other_inputs(ledger, fields)
    _refuse_unknown_output(ledger, fields["output"])
    return JobSpec(
        task,
        Settings(overwrite=True),
        fields,
        job,
        [other for other in related if other is not job],
        digest_value({name: identity_of(pin) for name, pin in fields["pins"].items()}),
        Recipe(fields["recipe"]),
        RowFiles(ledger, task, [VersionKey(fields["target"], fields["recipe"])]),
        is_in_chain=len(version.steps) > 1,
    )


def _refuse_other_inputs(ledger: Ledger, fields: dict[str, str]) -> None:
    """Today's input is that of the output's latest job. A folder may have several."""
    users = ledger.read(jobs.newest_first, output=fields["output"])
    for job in users[:1] if is_table_name(fields["output"]) else users:
        if job.inputs and job.follow is None and job.inputs != fields["inputs"]:
            raise InputError(
                f"Job {job.id} has written {fields['output']} from another input than this "
                "version's. Run the version's code on today's input with --overwrite, which "
                "computes only what the store lacks."
            )


def _refuse_unknown_output(ledger: Ledger, output: str) -> None:
    """Only a run can have had consent to replace what lies there."""
    if not any(each.was_run for each in ledger.read(history.of_output, output)):
        raise InputError(f"{output} has only been tried. To publish it, run its task.")


def _refuse_gaps(ledger: Ledger, version: HistoryRow, specs: StepSpecs) -> None:
    whole = plan_steps(ledger, specs)
    for spec, plan in zip(specs.values(), whole.steps or [whole], strict=True):
        if plan.is_upper_bound and _was_whole(ledger, version, spec):
            continue
        failed = spec.job.failed if spec.job and plan.current == spec.job.done else 0
        if lacking := max(plan.to_run + plan.bad_input, failed):
            keys = [key for reason in plan.reasons for key in plan.examples[reason]][:3]
            raise InputError(
                f"Version {version.number} lacks {counted(lacking, 'row')} of today's input"
                + (f" in {spec.task.name}" if whole.steps else "")
                + (f", such as {', '.join(keys)}" if keys else "")
                + ". Nothing was changed. Run its code with --overwrite, which computes only those."
            )
        if plan.refusal:
            raise InputError(plan.refusal)


def _was_whole(ledger: Ledger, version: HistoryRow, spec: JobSpec) -> bool:
    """A plan cannot see past a step whose records another version has taken over.

    The steps up to there lack nothing, so the same rows will come as when the version was run.
    """
    own = version_within(ledger, version, spec.fields["output"])
    if not (own and own.was_run):
        return False
    return standings(ledger, ledger.read(history.of_output, own.output))[own.number - 1].is_kept
