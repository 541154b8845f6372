"""Counting a job's tokens in one worker child, and holding the job to its budget."""

import collections
import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from sqlalchemy import Connection

from ...common.errors import JobError
from ...common.periodic import Periodic
from ...db import Ledger, usage
from ...db.rows import JobRow
from ...scheduler.status.usage import cost_of, is_abandoned, money
from ...tasks.contract.usage import Meter, PaidCall, Tokens, metered_by

_SAVE_SECONDS = 0.25
_WAIT_SECONDS = 0.05


class _Standing(NamedTuple):
    """Of all the jobs and children that share a budget."""

    spent: Tokens
    held: Tokens
    open_calls: int


def _sum(*amounts: Tokens) -> Tokens:
    return Tokens(*map(sum, zip(*amounts, strict=True)))


class JobMeter(Meter):
    def __init__(self, ledger: Ledger, job: JobRow, process: str) -> None:
        self._ledger, self._job, self._budget = ledger, job, job.budget or {}
        self.has_budget = bool(job.budget)
        self._names = {"id": uuid.uuid4().hex, "process": process, "target": job.target}
        self._names |= {"command": job.command, "recipe": job.recipe}
        self._totals = collections.Counter[str]()
        self._open: set[PaidCall] = set()
        self._is_saved = True
        self._largest: Tokens | None = None
        self._usual_elsewhere: Tokens | None = None
        self._function_calls = 0
        """Those that have returned or raised since the first report."""
        self._counting = threading.Lock()
        self._saving = threading.RLock()  # Totals must reach the ledger in their order.

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        try:
            with metered_by(self), Periodic(_SAVE_SECONDS, self.save):
                yield
        finally:
            self.save()

    def save(self) -> None:
        """While calls are open, this also shows that the child lives."""
        with self._saving:
            if self._open or not self._is_saved:
                self._write(usage.put)

    def open(self, call: PaidCall) -> bool:
        with self._saving if self.has_budget else contextlib.nullcontext():
            if self.has_budget and not self._write(self._reserve, call):
                return False
            with self._counting:
                self._is_saved = False
                if not call.is_closed:  # Its caller may have been cancelled meanwhile.
                    self._open.add(call)
        return True

    def close(self, call: PaidCall) -> None:
        with self._counting:
            call.is_closed, totals = True, self._totals
            self._is_saved &= not (call.is_sent or call in self._open)
            self._open.discard(call)
            totals["calls"] += call.is_answered
            if used := call.used:
                totals.update(known_calls=1, input_tokens=used.input, output_tokens=used.output)
                self._largest = Tokens(*map(max, used, self._largest or used))
            elif call.is_sent:
                # Lest an outage use up the budget, a lost call counts only as a usual one does.
                guess = self._mean(totals["known_calls"]) or (call.is_answered and call.most)
                guess = guess or Tokens()
                totals.update(
                    unknown_calls=1, guessed_input=guess.input, guessed_output=guess.output
                )

    @contextlib.contextmanager
    def around_function(self, must_stop: Callable[[], bool]) -> Iterator[bool]:
        """Reserve what a function has usually reported. False if it is not to be called after all.

        Until it has reported anything, calls under a budget go one at a time.
        """
        if not (self.has_budget or self._totals["calls"]):
            yield True
            self._function_calls += bool(self._totals["calls"])
            return
        while not self.open(call := PaidCall(self._usual_for_a_function())):
            if must_stop():
                yield False
                return
            time.sleep(_WAIT_SECONDS)
        try:
            yield True
        finally:
            self._function_calls += 1
            self.close(call)

    def _usual_for_a_function(self) -> Tokens:
        """One call of it may report several."""
        mean = self._mean(self._function_calls) or Tokens()
        return Tokens(*map(max, mean, self._largest or mean))

    def _mean(self, calls: int) -> Tokens | None:
        totals = self._totals
        if not (calls and totals["known_calls"]):
            return None
        return Tokens(totals["input_tokens"] // calls, totals["output_tokens"] // calls)

    def _write(self, change: Any, *arguments: Any) -> Any:
        with self._counting:
            held = _sum(Tokens(), *(call.reserved for call in self._open))
            row = {**self._names, **self._totals, "open_calls": len(self._open)}
            row |= {"held_input": held.input, "held_output": held.output}
            self._is_saved = True
        try:
            return self._ledger.write(change, row, *arguments)
        except BaseException:
            self._is_saved = False
            raise

    def _reserve(self, db: Connection, row: dict[str, Any], call: PaidCall) -> bool:
        usage.lock_budget(db, self._budget["jobs"][0])
        usage.put(db, row)
        spent, held, open_calls = self._standing(db)
        # Only the server knows what an image or its own template costs.
        if seen := self._largest or self._usual_elsewhere:
            call.most = call.most._replace(input=max(call.most.input, seen.input))
        if open_calls:
            is_a_guess = not (any(call.most) or self._function_calls)
            if is_a_guess or self._exceeded(_sum(spent, held, call.reserved)):
                return False
        # Few answers are as long as they may be, so a lone call needs room only for a large one.
        elif limit := self._exceeded(_sum(spent, self._largest or self._lone_guess(spent, call))):
            raise JobError(
                f"The budget is spent ({limit}). Give the command again with a higher one."
            )
        more = dict(zip(("held_input", "held_output"), call.reserved, strict=True), open_calls=1)
        usage.put(db, row | {name: row[name] + count for name, count in more.items()})
        return True

    def _lone_guess(self, spent: Tokens, call: PaidCall) -> Tokens:
        """For a child that has seen no call yet. A job at its budget must not creep past it."""
        return (self._usual_elsewhere or call.most) if any(spent) else Tokens()

    def _standing(self, db: Connection) -> _Standing:
        rows = [row for own in usage.by_job(db, self._budget["jobs"]).values() for row in own]
        known = _sum(*(Tokens(row.input_tokens, row.output_tokens) for row in rows))
        count = sum(row.known_calls for row in rows)
        self._usual_elsewhere = Tokens(*(n // count for n in known)) if count else None
        spent, held, open_calls = known, Tokens(), 0
        for row in rows:
            spent = _sum(spent, Tokens(row.guessed_input, row.guessed_output))
            reserved = Tokens(row.held_input, row.held_output)
            if not is_abandoned(row):
                held, open_calls = _sum(held, reserved), open_calls + row.open_calls
            elif usual := self._usual_elsewhere:
                spent = _sum(spent, Tokens(*(n * row.open_calls for n in usual)))
            else:
                spent = _sum(spent, reserved)
        return _Standing(spent, held, open_calls)

    def _exceeded(self, tokens: Tokens) -> str | None:
        most_tokens, most_cost = self._budget["tokens"], self._budget["cost"]
        if most_tokens and sum(tokens) > most_tokens:
            return f"--max-total-tokens {most_tokens}"
        if most_cost and cost_of(*tokens, self._job.prices or (0, 0)) > most_cost:
            return f"--max-cost {money(most_cost)}"
        return None
