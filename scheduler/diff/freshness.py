"""Looking up what the ledger and the output folder have for per-record files."""

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...common.errors import InputError
from ...common.parallel import fan_out
from ...db import Ledger, artifacts, records, scans
from ...db.rows import ArtifactRow, JobRow, RecordRow
from ...db.schema import OPEN, State
from ...results.files import is_as_written, looks_as_written
from ...storage.places import open_place
from ...storage.places.listing import Listing
from ..job_spec import JobSpec
from ..scan.entries import Entry
from .findings import Finding, Occupancy, Sibling, examine, outputs_of


class Root:
    """An output folder, listed once for all of a diff."""

    def __init__(self, path: Path, root_id: int | None) -> None:
        self.id = root_id
        self.location = str(path)
        self.output = open_place(path)
        self.listing = Listing(self.output)

    @functools.cached_property
    def was_empty(self) -> bool:
        return self.listing.is_empty()


class Freshness:
    def __init__(self, ledger: Ledger, spec: JobSpec, other_writers: Sequence[JobRow]) -> None:
        self._ledger = ledger
        self._recipe = spec.recipe
        self.other_recipes: set[str] = set()
        """The recipes of the artifacts that this job would replace."""
        self.touched: list[tuple[ArtifactRow, int]] = []
        """The files that are as they were written but for their time, each with its new time."""
        self._siblings = sorted(spec.siblings, key=lambda job: job.recipe != spec.recipe)
        self._other_writers = other_writers

    def _from_siblings(self, keys: Sequence[str]) -> dict[str, Sibling]:
        """The rows that other jobs on this output have for these keys. A done row is preferred."""
        found: dict[str, Sibling] = {}
        for job in self._siblings if keys else ():
            for key, row in self._ledger.read(records.by_key, job.id, keys).items():
                is_first_done = key in found and found[key].row.state == State.DONE
                if key not in found or (row.state == State.DONE and not is_first_done):
                    found[key] = Sibling(row, job.recipe)
        return found

    def all_new(self, root: Root) -> bool:
        """Whether a record that the job does not know is sure to have no outputs yet."""
        return root.was_empty and not self._siblings

    def examine(
        self, entries: Sequence[Entry], rows: Mapping[str, RecordRow], root: Root
    ) -> list[Finding]:
        self._refuse_other_writers(entries)
        siblings = self._from_siblings([entry.key for entry in entries if not entry.outputs])
        outputs = [outputs_of(e, rows.get(e.key), siblings.get(e.key)) for e in entries]
        paths = "\n".join(filter(None, outputs)).split("\n") if any(outputs) else []
        # List the files before reading the ledger. A file of ours gets its row before it is
        # renamed, so none can then look unknown.
        present = set(root.listing.present(paths))
        if present and not root.id:  # Another invocation may have registered the folder since.
            root.id = self._ledger.read(scans.root_ids).get(root.location)
        known = self._ledger.read(artifacts.at, root.id, paths) if root.id else {}
        present |= root.output.holding([path for path in known if path not in present])
        edited = self.edited_among(root, [known[path] for path in present if path in known])
        folder = Occupancy(present, known, edited)
        findings = [
            examine(entry, rows.get(entry.key), siblings.get(entry.key), folder, self._recipe)
            for entry in entries
        ]
        self.other_recipes |= {known[path].recipe for path in present if path in known} - {
            self._recipe
        }
        return findings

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

    def _refuse_other_writers(self, entries: Sequence[Entry]) -> None:
        for job in self._other_writers:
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
