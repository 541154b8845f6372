"""A chain before it is recorded: the spec of each step, what is refused, and what it would do."""

import dataclasses
import itertools
from collections.abc import Callable
from pathlib import Path

from ...common.errors import InputError
from ...db import Ledger
from ...results.store import store_for
from ...storage.inputs.columns import Column, fold, holds_all, missing_column
from ...storage.paths import PLACEHOLDER
from ...tasks import Task
from ...tasks.contract.calls import CallingTask
from ...tasks.contract.overriding import in_order
from ...tasks.contract.task import max_failed_of, output_of, steps_before
from ...tasks.dedupe.dedupe import VERDICT, Dedupe
from ...tasks.rows.join import ALL_COLUMNS, Join
from ...tasks.rows.pieces import SOURCE_ID
from ..job_spec import JobSpec, first_inputs, make_job_spec
from ..plan import Plan, check_consent, make_plan
from ..scan.reading import is_whole_table
from ..scan.row_files import RowFiles
from ..settings import Settings
from ..sql_places import Placed, SqlPlaces
from .all_columns import columns_to_keep
from .derive import Deriver
from .origins import table_of
from .step_input import StepInput
from .steps import Step, clash_of

StepSpecs = dict[Step, JobSpec]
"""In order, earlier steps first."""


def make_step_specs(
    ledger: Ledger,
    last: Task,
    settings: Settings,
    queue_of: Callable[[Task], str | None],
    *,
    download: bool,
) -> StepSpecs:
    """A task that follows no other is a chain of one."""
    tasks = in_order(last)
    is_chain = len(tasks) > 1 or isinstance(last, Dedupe)
    if is_chain and (settings.start or settings.end):
        raise InputError("--start and --end are not for chains. To try a few rows, use --limit.")
    has_calls = any(map(_makes_calls, tasks))
    specs: StepSpecs = {}
    steps: dict[int, Step] = {}
    places = SqlPlaces(ledger, tasks, settings, is_plan=not download)

    def add(task: Task, placed: Placed, before: list[Step]) -> Step:
        own_task = _as_placed(ledger, task, placed, before)
        spec = make_job_spec(ledger, own_task, placed.settings, queue_of(task), download=download)
        spec = dataclasses.replace(spec, is_in_chain=is_chain, sql_table=placed.table)
        same = (s for s, d in specs.items() if _is_same_job(d, spec) and [*s.needs] == before)
        step = next(same, None) or Step(len(specs), spec.task, spec.job, before, spec.row_files)
        specs.setdefault(step, spec)
        return step

    for task in tasks:
        own = settings
        if has_calls and not _makes_calls(task):
            own = settings.model_copy(update={"concurrency": None, "rate": None})
        before = [steps[id(each)] for each in steps_before(task)]
        placed = places.place(task, own)
        if isinstance(task, Dedupe):
            before, placed = _with_signatures(task, placed, before, add)
        steps[id(task)] = add(task, placed, before)
    if settings.has_budget:
        _share_budget([spec for spec in specs.values() if _makes_calls(spec.task)], settings)
    if len(specs) > 1:
        _check_outputs(list(specs))
        for step in specs:
            _check_input(step)
            _check_that_all_rows_meet(step, settings)
            _check_room_for_id(step)
    return specs


def _with_signatures(
    task: Dedupe, placed: Placed, before: list[Step], add: Callable[..., Step]
) -> tuple[list[Step], Placed]:
    """Add the steps that a dedupe step reads. Their outputs lie beside its store."""
    if len(before) > 1:
        raise InputError("dedupe has several steps as its input. Put them together with Join.")
    task, settings = task.with_values(placed.changes), placed.settings
    vars(task)["_steps_before"] = tuple(step.task for step in before)
    store = store_for(output_of(task), settings.store)
    folder = store.with_name(f"{store.name}.signatures")
    own, *against = task.signature_steps(
        folder, first_inputs(task.with_values({"against": None})), is_first=not before
    )
    limit = settings.max_failed or max_failed_of(task)
    settings = settings.model_copy(update={"max_failed": limit, "reuse": None})
    # A row of a test set that was left out would let its twins through.
    whole = settings.model_copy(update={"limit": None, "max_failed": None})
    steps = [add(own, Placed({}, None, settings), before)]
    steps += [add(each, Placed({}, None, whole), []) for each in against]
    changes = {"input": (own.output,)} | ({} if before else {"id_column": None})
    return steps, placed._replace(changes=placed.changes | changes)


def _as_placed(ledger: Ledger, task: Task, placed: Placed, before: list[Step]) -> Task:
    changes = dict(placed.changes)
    keeps_all = placed.table or (isinstance(task, Dedupe) and task.form == "shards")
    if keeps_all and not getattr(task, "keep_columns", ()):
        draft = task.with_values(changes)
        step = Step(0, draft, None, before, RowFiles(ledger, draft, []))
        changes["keep_columns"] = columns_to_keep(step, with_media=not placed.table)
    own = task.with_values(changes)
    vars(own)["_steps_before"] = tuple(step.task for step in before)
    return own


def _makes_calls(task: Task) -> bool:
    return isinstance(task, CallingTask) and not isinstance(task, Join)


def _share_budget(callers: list[JobSpec], settings: Settings) -> None:
    """One budget holds for all the steps of a command together."""
    if not callers:
        raise InputError("A budget is for generate, and for functions that call report_usage.")
    keys = [[spec.fields["command"], spec.recipe] for spec in callers]
    budget = {"tokens": settings.max_total_tokens, "cost": settings.max_cost, "jobs": keys}
    for spec in callers:
        spec.fields["budget"] = budget


def _is_same_job(one: JobSpec, other: JobSpec) -> bool:
    return (one.fields["command"], one.recipe) == (other.fields["command"], other.recipe)


def _check_outputs(steps: list[Step]) -> None:
    for one, other in itertools.combinations(steps, 2):
        first, second = (_without_placeholder(output_of(step.task)) for step in (one, other))
        if first == second:
            raise InputError(
                f"The steps {one.task.name} and {other.task.name} both write to "
                f"{output_of(one.task)}. Give each an output of its own."
            )
    for reader, writer in itertools.permutations(steps, 2):
        output = output_of(writer.task)
        for path in () if reader.before else reader.task.paths():
            if path != output_of(reader.task) and output.is_relative_to(path):
                raise InputError(
                    f"The output of {writer.task.name} lies in {path}, which {reader.task.name} "
                    "reads. Name an output elsewhere."
                )


def _without_placeholder(path: Path) -> str:
    return PLACEHOLDER.sub("{}", str(path))


def _check_input(step: Step) -> None:
    name = step.task.name
    if len(step.before) > 1 and not isinstance(step.task, Join):
        raise InputError(f"{name} has several steps as its input. Put them together with Join.")
    if not step.streams:
        return
    if len(step.inputs) > len(step.before):
        raise InputError(f"{name} has both steps and files as its input. Give only steps.")
    for one, other in itertools.combinations(step.before, 2):
        _check_clash({one, *one.earlier}, {other, *other.earlier})
    if _can_be_read(step) and all(each.task.made_columns() is not None for each in step.earlier):
        header = step.table.header([])
        always_there = (ALL_COLUMNS, SOURCE_ID, VERDICT)
        for column in (c for c in step.columns if c.required and c.name not in always_there):
            names = (column.name, column.name.partition(".")[0])
            if not any(holds_all([Column(each)], header) for each in names):
                raise missing_column(Path(f"The input of {name}"), [column], header)


def _check_that_all_rows_meet(step: Step, settings: Settings) -> None:
    if step.compares and settings.append:
        raise InputError(
            "dedupe compares only the rows of its input, so --append would let duplicates in. "
            "Name a folder or a pattern that has the earlier files too."
        )
    if step.compares and settings.limit and step.job and step.job.done and not step.job.selection:
        raise InputError(
            f"--limit would let duplicates into {step.output}, which was made from all rows. "
            "Leave it out, or use `batchmill try`."
        )


def _check_room_for_id(step: Step) -> None:
    """A join promises all columns. One that has been made stays as it is."""
    task = step.task
    if not isinstance(task, Join) or task.form == "table" or step.job or "id" in task.keep_columns:
        return
    id_column = getattr(step.first.task, "id_column", None) or "id"
    if fold(id_column) == "id" or not _can_be_read(step):
        return
    if any(map(table_of, step.first.sources.values())) and "id" in step.table.given:
        raise InputError(
            f'The input has a column "id", and join needs that name for its "{id_column}". '
            "Rename the column, or name a single table, such as out.parquet, as its output."
        )


def _check_clash(ours: set[Step], theirs: set[Step]) -> None:
    for one, other in itertools.product(ours - theirs, theirs - ours):
        if both := {*(one.task.made_columns() or ())} & {*(other.task.made_columns() or ())}:
            raise InputError(f"{clash_of(one, other, min(both))}.")


def _can_be_read(step: Step) -> bool:
    """Whether its input's columns are known.

    They are not if a step before awaits a whole output.
    """
    return not any(each.before and not each.streams for each in step.earlier)


def check_later_step(ledger: Ledger, step: Step, spec: JobSpec) -> None:
    """Refuse what would replace work unasked. The rows are read only if the output has any."""
    if not (step.streams and _can_be_read(step)) or spec.settings.overwrite:
        return
    source, folder = step.source, step.task.output_folder()
    place = (
        folder / source.gathered_into if source.gathered_into and is_whole_table(source) else folder
    )
    if (spec.job is None or spec.siblings) and place.exists():
        check_consent(ledger, spec, _planned_input(ledger, step, spec))


def _planned_input(ledger: Ledger, step: Step, spec: JobSpec) -> StepInput:
    deriver = Deriver(ledger, step, planning=spec.settings)
    return StepInput(step, deriver, deriver.origins.sections, spec.settings)


def plan_steps(ledger: Ledger, specs: StepSpecs) -> Plan:
    """The last step's plan, which holds those of all steps."""
    plans: dict[Step, Plan] = {}
    for step, spec in specs.items():
        waited_for = [s for e in (*step.earlier, step) if not e.streams for s in e.before]
        if any(plans[each].to_run for each in waited_for):
            rows = plans[step.before[0]].to_run + plans[step.before[0]].current
            plan = Plan(
                spec.job.id if spec.job else None, rows, task=step.task.name, is_upper_bound=True
            )
        elif step.streams:
            plan = make_plan(ledger, spec, input_ := _planned_input(ledger, step, spec))
            plan.is_upper_bound = input_.has_unknown_rows
        else:
            plan = make_plan(ledger, spec)
        plans[step] = plan
    return Plan.of_chain(list(plans.values()))
