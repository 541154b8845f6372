"""What has come of a record in an attempt. Each record has one such value."""

import collections
import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import orjson

from ..common.errors import JobError
from ..common.secrets import redact
from ..storage.paths import path_problem
from ..storage.places.place import Staged, Staging
from ..tasks import Artifact, Folder, Note, Omission, Part, Record, Rejection, Result, Verdict
from .helpers.values import snapshot
from .refusals import Refusal


@dataclass(slots=True)
class Done:
    """Nothing has gone wrong so far. Values are encoded, and contents written, on the way."""

    values: tuple[Any, ...] = ()
    contents: tuple[Artifact | Part, ...] = ()
    staged: tuple[Staged, ...] = ()
    part: bytes | None = None
    verdict: Verdict | None = None
    notes: tuple[Note, ...] = ()
    adopted: bool = False
    is_omitted: bool = False
    is_reused: bool = False
    """Its result existed already."""
    is_reusable: bool = True
    """Whether an equal record could have its part."""
    carried: str | None = None
    """The verdict and notes that came with that result."""

    @property
    def result(self) -> str | None:
        """The verdict and the notes, as the ledger keeps them."""
        has_files = bool(self.staged) and self.part is not None
        if self.verdict or self.notes or has_files:
            return _as_json(self.verdict, self.notes, has_files)
        return self.carried


@dataclass(slots=True)
class Rejected:
    """It fails, and is not tried again."""

    reason: str
    changes: dict[str, Any] | None = None


@dataclass(slots=True)
class Refused:
    """A service has not answered for it. `ServiceWatch` decides whether that counts against it."""

    refusal: Refusal
    error: str

    @property
    def summary(self) -> str:
        line, reason = self.error.partition("\n")[0][:300].rstrip("."), self.refusal.reason
        return line if reason.removeprefix("HTTP ") in line else f"{reason}; {line}"


@dataclass(slots=True)
class Raised:
    """It is charged one try."""

    error: str


@dataclass(slots=True)
class Postponed:
    """It waits a moment and is tried again, and this try does not count."""

    changes: dict[str, Any] | None = None
    """Columns to set in the record's row in the ledger."""
    delay: float = 0.25


@dataclass(slots=True)
class Unstarted:
    """It is pending again at once, as when the batch had no memory left for it."""

    changes: dict[str, Any] | None = None


RecordOutcome = Done | Rejected | Refused | Raised | Postponed | Unstarted


@dataclass(slots=True)
class Item:
    record: Record
    outcome: RecordOutcome = field(default_factory=Done)

    @property
    def is_done(self) -> bool:
        return type(self.outcome) is Done

    @property
    def is_untouched(self) -> bool:
        """Whether the task has yielded nothing for it."""
        if not isinstance(done := self.outcome, Done):
            return False
        given = done.values or done.contents or done.staged or done.verdict or done.notes
        return not (given or done.is_omitted)

    def take(self, yielded: object, staging: Staging) -> None:
        """Add something that the task has yielded for this record."""
        done = self.outcome
        if not isinstance(done, Done):
            return
        match yielded:
            case Result():
                done.values += (snapshot(yielded.value),)
            case Artifact() | Folder():
                self._take_file(done, yielded, staging)
            case Part():
                done.contents += (yielded,)
            case Verdict():
                done.verdict = yielded
            case Note():
                done.notes += (yielded,)
            case Omission():
                done.is_omitted = True
            case Rejection():
                self.outcome = rejected(yielded)

    def _take_file(self, done: Done, file: Artifact | Folder, staging: Staging) -> None:
        path = file.path = os.fspath(file.path)
        if why := path_problem(path):
            self.outcome = Rejected(f'it cannot be saved as "{path[:100]}": {why}')
        elif isinstance(file, Folder):
            done.staged += (staging.build_folder(path, file.build),)
        elif isinstance(file.content, bytes | str) or callable(file.content):
            done.contents += (file,)
        elif hasattr(file.content, "__next__"):  # It may use the model, so it runs now.
            done.staged += (staging.write(path, file.content),)
        else:
            raise JobError(
                f"The content of {path} is a {type(file.content).__name__}. Give bytes or text."
            )

    def merge(self, encoded: RecordOutcome) -> None:
        """Add what came of encoding this record's values."""
        done = self.outcome
        if isinstance(done, Done) and isinstance(encoded, Done):
            done.values = ()
            done.staged += encoded.staged
            done.notes += encoded.notes
            done.verdict = encoded.verdict or done.verdict
            done.part, done.is_reusable = encoded.part, encoded.is_reusable
            done.is_omitted |= encoded.is_omitted
        else:
            self.outcome = encoded


_redacted = functools.lru_cache(1024)(redact)


def _as_json(verdict: Verdict | None, notes: Sequence[Note], has_files: bool) -> str:
    counts: collections.Counter[str] = collections.Counter()
    for note in notes:
        counts[_redacted(note.text)] += int(note.count)
    result: dict[str, object] = {"notes": counts}
    if has_files:  # The part alone is then not the whole result.
        result["has_files"] = True
    if verdict:
        result |= {"summary": verdict.summary, "differs": bool(verdict.differs)}
        result["tables"] = verdict.tables
    return orjson.dumps(result, default=str).decode()


def rejected(rejection: Rejection) -> Rejected:
    return Rejected(rejection.reason or "it was rejected")


def not_an_outcome(hook: str, yielded: object) -> JobError:
    return JobError(
        f"{hook} gave a {type(yielded).__name__} that is not an outcome of a record that it was "
        "given. Yield Artifact(record, path, content), or the like."
    )
