"""Calling a task's decode and encode hooks on a chunk of records.

A helper and the child run the same code here, on records of their own. So a hook cannot come to
depend on where it runs.
"""

import inspect
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson

from ...common.errors import JobError
from ...storage.inputs.embedded import listed_files
from ...storage.paths import remap
from ...storage.places import open_place
from ...storage.places.place import Staging
from ...tasks import Note, Outcome, Record, Rejection, Result, Task
from ..blame import charge, require_record_fault
from ..outcomes import Item, Raised, RecordOutcome, Refused, Rejected, not_an_outcome, rejected
from .contents import write_contents
from .values import size_of, snapshot

StoredRecord = tuple[str, str, str | None, int | None, str | None]
"""A record as the ledger holds it: its key, data, outputs, line and files."""

_STACKED_BYTES = 16 << 10
_DECODED_TOGETHER = 64


class HookReply(NamedTuple):
    answers: list[Any]
    """One for each record. Decoding gives fewer if it runs out of room."""
    size: int = 0
    seconds: float = 0
    """Spent in the hook."""
    write_seconds: float = 0
    write_cpu_seconds: float = 0


class ResultChunk(list[tuple[StoredRecord, Sequence[Any]]]):
    """Small arrays of one shape and type cross to a helper far faster as the rows of one."""

    def __reduce__(self) -> Any:
        values = [value for _, values in self for value in values]
        if len(values) == len(self) and _are_alike(values):
            return _unstacked, ([stored for stored, _ in self], np.array(values, values[0].dtype))
        return list, (list(self),)


def _are_alike(values: list[Any]) -> bool:
    if set(map(type, values)) != {np.ndarray} or values[0].nbytes > _STACKED_BYTES:
        return False
    return values[0].ndim > 0 and len({(value.shape, value.dtype) for value in values}) == 1


def _unstacked(records: list[StoredRecord], rows: np.ndarray) -> list[Any]:
    return [(stored, (row,)) for stored, row in zip(records, rows, strict=True)]


def record_of(stored: StoredRecord) -> Record:
    key, data, outputs, line, files = stored
    paths = listed_files(files) if files else ()
    return Record(key, orjson.loads(data), outputs.split("\n") if outputs else None, 0, line, paths)


class Hooks:
    def __init__(self, task: Task, *, debug: bool = False) -> None:
        self._task, self._debug = task, debug

    def decode(self, chunk: Sequence[StoredRecord], room: int) -> HookReply:
        """Each record's value, or else its failure, until the values fill `room` bytes."""
        started, answers, size = time.perf_counter(), [], 0
        step = 1 if type(self._task).decode_records is Task.decode_records else _DECODED_TOGETHER
        for first in range(0, len(chunk), step):
            for value in self._decode(list(map(record_of, chunk[first : first + step]))):
                answers.append(rejected(value) if type(value) is Rejection else value)
                size += size_of(value)
            if size > room:
                break
        return HookReply(answers, size, time.perf_counter() - started)

    def _decode(self, records: list[Record]) -> list[Any]:
        try:
            values = list(map(snapshot, self._task.decode_records(list(records))))
        except Exception as error:
            require_record_fault(error)
            if (half := len(records) // 2) == 0:
                return [charge(error, debug=self._debug)]
            return self._decode(records[:half]) + self._decode(records[half:])
        if len(values) != len(records):
            raise JobError(
                f"{self._task.name}.decode_records gave {len(values)} values for {len(records)} "
                "records. Give one for each, in their order."
            )
        if inspect.isgenerator(values[0]):
            raise JobError(f"{self._task.name}.decode_record must return its value, not yield it.")
        return values

    def encode(
        self, chunk: Sequence[tuple[StoredRecord, Sequence[Any]]], location: str, token: str
    ) -> HookReply:
        """Encode each record's values into the attempt's staging, and give its outcome."""
        staging = open_place(remap(location)).join(token)
        started, items = time.perf_counter(), []
        for stored, values in chunk:
            items.append(item := Item(record_of(stored)))
            try:
                for value in values:
                    self._encode(item, value, staging)
            except Exception as error:
                item.outcome = charge(error, debug=self._debug)
        encoded, cpu = time.perf_counter(), time.thread_time()
        size = write_contents(items, staging, debug=self._debug)
        outcomes: list[RecordOutcome] = [item.outcome for item in items]
        writing = (time.perf_counter() - encoded, time.thread_time() - cpu)
        return HookReply(outcomes, size, encoded - started, *writing)

    def _encode(self, item: Item, value: Any, staging: Staging) -> None:
        hook = f"{self._task.name}.encode_result"
        if type(value) is Rejection:
            item.take(value, staging)
            return
        outcomes = self._task.encode_result(item.record, value)
        if isinstance(outcomes, Outcome):
            raise JobError(f"{hook} must yield its outcomes, not return one.")
        is_saved = False
        for outcome in outcomes or ():
            if getattr(outcome, "record", None) is not item.record or type(outcome) is Result:
                raise not_an_outcome(hook, outcome)
            item.take(outcome, staging)
            is_saved = is_saved or type(outcome) is not Note
        if item.is_done and not is_saved:
            item.outcome = Rejected(f"{hook} gave no artifact, part or verdict for its result")


def is_failure(answer: object) -> bool:
    return type(answer) in (Rejected, Raised, Refused)
