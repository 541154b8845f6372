"""Whether a record's outputs are current, and if not, why not."""

import contextlib
import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from ...common.errors import InputError
from ...common.parallel import fan_out
from ...db import Ledger, artifacts, records, scans
from ...db.rows import ArtifactRow, JobRow, RecordRow
from ...db.schema import OPEN, Mode, State
from ...results.files import Origin, is_as_written, looks_as_written
from ...storage.outputs import open_output
from ...storage.outputs.listing import Listing
from ..job_spec import JobSpec, differs_only_in_code
from ..scan.entries import Entry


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


class Root:
    """An output folder, listed once for all of a diff."""

    def __init__(self, path: Path, root_id: int | None) -> None:
        self.id = root_id
        self.location = str(path)
        self.output = open_output(path)
        self.listing = Listing(self.output)

    @functools.cached_property
    def was_empty(self) -> bool:
        return self.listing.is_empty()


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
    digest_before: str | None = None
    shard: int | str | None = None
    """The id of its shard, or the path of one that is yet to be added."""


class _Sibling(NamedTuple):
    row: RecordRow
    recipe: str


class Freshness:
    def __init__(self, ledger: Ledger, spec: JobSpec, rivals: Sequence[JobRow]) -> None:
        self._ledger = ledger
        self._recipe = spec.recipe
        self.other_recipes: set[str] = set()
        """The recipes of the artifacts that this job would replace."""
        self.touched: list[tuple[ArtifactRow, int]] = []
        """The files that are as they were written but for their time, each with its new time."""
        self._siblings = sorted(spec.siblings, key=lambda job: job.recipe != spec.recipe)
        self._rivals = rivals

    def _from_siblings(self, keys: Sequence[str]) -> dict[str, _Sibling]:
        """The rows that other jobs on this output have for these keys. A done row is preferred."""
        found: dict[str, _Sibling] = {}
        for job in self._siblings if keys else ():
            for key, row in self._ledger.read(records.by_key, job.id, keys).items():
                is_first_done = key in found and found[key].row.state == State.DONE
                if key not in found or (row.state == State.DONE and not is_first_done):
                    found[key] = _Sibling(row, job.recipe)
        return found

    def all_new(self, root: Root) -> bool:
        """Whether a record that the job does not know is sure to have no outputs yet."""
        return root.was_empty and not self._siblings

    def examine(
        self, entries: Sequence[Entry], rows: Mapping[str, RecordRow], root: Root
    ) -> list[Finding]:
        self._refuse_rivals(entries)
        siblings = self._from_siblings([entry.key for entry in entries if not entry.outputs])
        outputs = [_outputs(e, rows.get(e.key), siblings.get(e.key)) for e in entries]
        paths = "\n".join(filter(None, outputs)).split("\n") if any(outputs) else []
        # List the files before reading the ledger. A file of ours gets its row before it is
        # renamed, so none can then look unknown.
        present = set(root.listing.present(paths))
        if present and not root.id:  # Another invocation may have registered the folder since.
            root.id = self._ledger.read(scans.root_ids).get(root.location)
        known = self._ledger.read(artifacts.at, root.id, paths) if root.id else {}
        present |= root.output.holding([path for path in known if path not in present])
        edited = self.edited_among(root, [known[path] for path in present if path in known])
        return [
            self._examine(
                entry, rows.get(entry.key), siblings.get(entry.key), joined, present, known, edited
            )
            for entry, joined in zip(entries, outputs, strict=True)
        ]

    def edited_among(self, root: Root, some: Sequence[ArtifactRow]) -> set[str]:
        """The paths of those files whose size or time has changed, and whose content has too."""
        folder = root.output.root
        if not isinstance(folder, Path):  # In a bucket, a look at each file would take too long.
            return set()

        def is_suspect(file: ArtifactRow) -> bool:
            is_settled = file.checksum is not None and not file.in_flight
            return is_settled and not looks_as_written(
                f"{folder}/{file.path}", file.size, file.mtime
            )

        edited = set()
        for file in itertools.compress(some, fan_out(is_suspect, some)):
            with contextlib.suppress(FileNotFoundError):
                mtime = (folder / file.path).stat().st_mtime_ns
                if is_as_written(folder, file):
                    self.touched.append((file, mtime))
                else:
                    edited.add(file.path)
        return edited

    def _examine(
        self,
        entry: Entry,
        row: RecordRow | None,
        sibling: _Sibling | None,
        outputs: str | None,
        present: set[str],
        known: Mapping[str, ArtifactRow],
        edited: set[str],
    ) -> Finding:
        done_row = row if _is_done_for(row, entry) else None
        if (
            not done_row
            and sibling
            and sibling.recipe == self._recipe
            and _is_done_for(sibling.row, entry)
        ):
            done_row = sibling.row
        expected = done_row.outputs if done_row else entry.outputs
        if done_row or expected:
            made = [known.get(path) if path in present else None for path in output_paths(expected)]
            if all(artifact and self._is_from(artifact, entry) for artifact in made):
                if edited and not edited.isdisjoint(output_paths(expected)):
                    return Finding(entry, row, Reason.OUTPUT_CHANGED, outputs, True)
                result = next(row.result for row in (done_row, *made) if row)
                return Finding(entry, row, None, expected, bool(made), result)

        files = [known.get(path) for path in output_paths(outputs) if path in present]
        ours = [artifact for artifact in files if artifact]
        others = [artifact.recipe for artifact in ours if artifact.recipe != self._recipe]
        if others:
            self.other_recipes.update(others)
            reason = how_recipes_differ(others, self._recipe)
        elif len(ours) < len(files):
            reason = Reason.UNKNOWN_FILE
        elif any(artifact.digest != entry.digest for artifact in ours):
            reason = Reason.INPUT_CHANGED
        elif done_row or (not row and any(path in known for path in output_paths(outputs))):
            reason = Reason.OUTPUT_MISSING
        else:
            reason = _by_history(entry, row)
        return Finding(entry, row, reason, outputs, bool(ours))

    def _is_from(self, artifact: ArtifactRow, entry: Entry) -> bool:
        is_whole = artifact.checksum is not None and not artifact.in_flight
        return is_whole and (artifact.digest, artifact.recipe) == (entry.digest, self._recipe)

    def _refuse_rivals(self, entries: Sequence[Entry]) -> None:
        for job in self._rivals:
            theirs = self._ledger.read(records.by_key, job.id, [entry.key for entry in entries])
            for entry in entries:
                row = theirs.get(entry.key)
                same_outputs = row and (row.outputs == entry.outputs or not entry.outputs)
                if row and same_outputs and row.state in OPEN:
                    raise still_writing(job.id)


def still_writing(job_id: int) -> InputError:
    return InputError(
        f"Job {job_id} is still writing these outputs, with another model, options or code. "
        f"Wait for it, or stop it with `batchmill cancel {job_id}`."
    )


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


def output_paths(outputs: str | None) -> list[str]:
    return outputs.split("\n") if outputs else []


def _is_done_for(row: RecordRow | None, entry: Entry) -> bool:
    return row is not None and row.state == State.DONE and row.digest == entry.digest


def _outputs(entry: Entry, row: RecordRow | None, sibling: _Sibling | None) -> str | None:
    before = row.outputs if row else None
    if not sibling and before in (None, entry.outputs):
        return entry.outputs
    paths = (
        output_paths(entry.outputs)
        + output_paths(before)
        + output_paths(sibling.row.outputs if sibling else None)
    )
    return "\n".join(dict.fromkeys(paths)) or None


def _by_history(entry: Entry, row: RecordRow | None) -> Reason:
    return by_history(entry, row.state, row.digest) if row else Reason.NEW


def by_history(entry: Entry, state: str, digest: str) -> Reason:
    """Why a record that is not current has to run, given how the ledger had it."""
    if state in (State.GONE, State.UNSELECTED):
        return Reason.NEW
    if digest != entry.digest:
        return Reason.INPUT_CHANGED
    if state == State.DONE:
        return Reason.OUTPUT_MISSING
    return Reason.FAILED_BEFORE if state == State.FAILED else Reason.UNFINISHED
