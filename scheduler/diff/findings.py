"""The diff of one record: whether it is current, why not, and what is to become of it.

These are pure functions of what has been looked up. `reason_to_run` decides for files, tables,
shards and later steps alike. `plan` counts the answers, and a scan stores them. verdicts.py finds
by column the rows of a table whose answer is plain.
"""

from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from ...db.records import output_paths
from ...db.rows import ArtifactRow, RecordRow
from ...db.schema import OPEN, Mode, State
from ...results.files import Origin
from ..recipes import differs_only_in_code
from ..scan.entries import Entry
from ..settings import Settings


class Reason(StrEnum):
    NEW = "new"
    UNFINISHED = "not finished"
    INPUT_CHANGED = "input changed"
    RECIPE_CHANGED = "options or model changed"
    CODE_CHANGED = "code changed"
    OUTPUT_MISSING = "output missing"
    FAILED_BEFORE = "failed before"
    UNKNOWN_FILE = "unknown file"
    OUTPUT_CHANGED = "output changed"
    OTHER_INPUT = "another input has its id"


NEEDING_CONSENT = (
    Reason.RECIPE_CHANGED,
    Reason.CODE_CHANGED,
    Reason.UNKNOWN_FILE,
    Reason.OTHER_INPUT,
)


class History(NamedTuple):
    """How the ledger had a record."""

    state: str
    digest: str


class Evidence(NamedTuple):
    """What has been looked up for a record, in its files or in a store."""

    history: History | None
    has_result: bool = False
    """Whether one is there for its digest and the job's recipe."""
    obstacle: Reason | None = None
    """What is wrong with that which lies in its place."""


_CURRENT = Evidence(None, has_result=True)


def reason_to_run(digest: str, evidence: Evidence) -> Reason | None:
    """None if the record with this digest is current. Its history only names the reason."""
    history, has_result, obstacle = evidence
    if has_result:
        return None
    if obstacle:
        return obstacle
    if not history or history.state in (State.GONE, State.UNSELECTED):
        return Reason.NEW
    if history.digest != digest:
        return Reason.INPUT_CHANGED
    if history.state == State.DONE:
        return Reason.OUTPUT_MISSING
    return Reason.FAILED_BEFORE if history.state == State.FAILED else Reason.UNFINISHED


@dataclass(slots=True)
class Finding:
    entry: Entry
    row: RecordRow | None
    reason: Reason | None
    """None if the record is current."""
    outputs: str | None
    """The paths that the record declares, then those that it had before."""
    has_files: bool = False
    result: str | None = None
    is_copy: bool = False
    """Whether its result exists, and a worker has only to copy that."""
    origin: Origin | None = None
    """For a copy of files, where those lie."""
    is_renumbered: bool = False
    conflict: Reason | None = None
    """Why its row needs consent to be written, even if that takes no computing."""
    history: History | None = None
    shard: int | str | None = None
    """The id of its shard, or the path of one that is yet to be added."""


class Sibling(NamedTuple):
    """The record that another job on the same output has for a key."""

    row: RecordRow
    recipe: str


class Occupancy(NamedTuple):
    """What there is at some paths of an output."""

    present: Container[str]
    known: Mapping[str, ArtifactRow]
    edited: Container[str]


def examine(
    entry: Entry, row: RecordRow | None, sibling: Sibling | None, folder: Occupancy, recipe: str
) -> Finding:
    """For a record with files of its own. `row` is the job's own record for its key."""
    outputs = outputs_of(entry, row, sibling)
    alike = [row, sibling.row] if sibling and sibling.recipe == recipe else [row]
    done = next((each for each in alike if _is_done_for(each, entry)), None)
    expected = done.outputs if done else entry.outputs
    made = [folder.known.get(p) if p in folder.present else None for p in output_paths(expected)]
    is_made = bool(done or expected) and all(_is_from(each, entry, recipe) for each in made)
    is_edited = is_made and any(path in folder.edited for path in output_paths(expected))
    evidence, files = _CURRENT, []
    if is_edited or not is_made:  # Most records of a later scan are spared these looks.
        paths = output_paths(outputs)
        files = [folder.known.get(path) for path in paths if path in folder.present]
        history = History(row.state, row.digest) if row else None
        if done or (not row and any(path in folder.known for path in paths)):
            history = History(State.DONE, entry.digest)
        obstacle = Reason.OUTPUT_CHANGED if is_edited else _obstacle_among(files, entry, recipe)
        evidence = Evidence(history, has_result=False, obstacle=obstacle)
    if reason := reason_to_run(entry.digest, evidence):
        return Finding(entry, row, reason, outputs, any(files))
    result = next(each.result for each in (done, *made) if each)
    return Finding(entry, row, None, expected, bool(made), result)


def _obstacle_among(files: list[ArtifactRow | None], entry: Entry, recipe: str) -> Reason | None:
    """Of the `files` at a record's paths, None stands for one that the ledger does not know."""
    ours = [artifact for artifact in files if artifact]
    if others := [artifact.recipe for artifact in ours if artifact.recipe != recipe]:
        return how_recipes_differ(others, recipe)
    if len(ours) < len(files):
        return Reason.UNKNOWN_FILE
    return Reason.INPUT_CHANGED if any(each.digest != entry.digest for each in ours) else None


def state_for(finding: Finding, settings: Settings) -> tuple[State, Mode]:
    """How a scan is to store the record, whatever its kind of output."""
    entry, is_row = finding.entry, finding.shard is not None
    if is_row and entry.problem and entry.selected:  # Its shard's next write drops the old row.
        return State.FAILED, Mode.COMPUTE
    if not finding.reason:
        return State.DONE, Mode.COMPUTE
    if not entry.selected:
        return State.UNSELECTED, Mode.COMPUTE
    if entry.problem and finding.has_files:  # A worker must first move its old files away.
        return State.PENDING, Mode.REJECT
    if entry.problem:
        return State.FAILED, Mode.COMPUTE
    if finding.is_copy:
        return State.PENDING, Mode.MOVE
    if settings.adopt and finding.reason == Reason.UNKNOWN_FILE:
        return State.PENDING, Mode.ADOPT if finding.has_files or not is_row else Mode.COMPUTE
    return State.PENDING, Mode.OVERWRITE if settings.overwrite else Mode.COMPUTE


def _is_from(artifact: ArtifactRow | None, entry: Entry, recipe: str) -> bool:
    if not artifact or artifact.checksum is None or artifact.in_flight:
        return False
    return (artifact.digest, artifact.recipe) == (entry.digest, recipe)


def how_recipes_differ(others: Collection[str], recipe: str) -> Reason:
    in_code = all(differs_only_in_code(other, recipe) for other in others)
    return Reason.CODE_CHANGED if in_code else Reason.RECIPE_CHANGED


def needs_consent(finding: Finding) -> bool:
    """Whether doing this would replace work, and no earlier command has allowed that."""
    row = finding.row
    if row and row.mode in (Mode.OVERWRITE, Mode.ADOPT) and row.state in OPEN:
        return False
    if (
        row
        and row.mode == Mode.MOVE
        and row.state in OPEN
        and Origin.of(row.origin or "").may_overwrite
    ):
        return False
    return finding.reason in NEEDING_CONSENT


def _is_done_for(row: RecordRow | None, entry: Entry) -> bool:
    return row is not None and row.state == State.DONE and row.digest == entry.digest


def outputs_of(entry: Entry, row: RecordRow | None, sibling: Sibling | None) -> str | None:
    before = row.outputs if row else None
    if not sibling and before in (None, entry.outputs):
        return entry.outputs
    paths = (
        output_paths(entry.outputs)
        + output_paths(before)
        + output_paths(sibling.row.outputs if sibling else None)
    )
    return "\n".join(dict.fromkeys(paths)) or None
