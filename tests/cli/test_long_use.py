"""A ledger that has been in use for months: many jobs, and a long past."""

import os
from pathlib import Path

import pytest
from sqlalchemy import event, func, select, update
from toy_tasks import Shout

from batchmill import api
from batchmill.cli.metrics import exposition
from batchmill.cli.overview import Overview
from batchmill.common.errors import InputError
from batchmill.db import workers as worker_rows
from batchmill.db.expiry import HISTORY_SECONDS, expire
from batchmill.db.schema import attempts, faults, workers
from batchmill.tasks import Record, Task


def test_the_past_expires_and_finished_work_stays_current(any_mill):
    mill, ledger = any_mill, any_mill.ledger

    def run(rows):
        mill.shout(rows)
        return api.run(Shout(input=mill.input, output=mill.output), ledger=ledger, workers=0)

    def counts():
        tables = (attempts, workers, faults)
        return [
            ledger.read(lambda db, t=t: db.scalar(select(func.count()).select_from(t)))
            for t in tables
        ]

    def age(db):
        for column in (attempts.c.closed_at, workers.c.seen_at, faults.c.at):
            db.execute(update(column.table).values({column: column - HISTORY_SECONDS - 1}))

    job = run(3)
    ledger.write(worker_rows.report_fault, job.id, "gone", "The disk is full.")
    expire(ledger)
    assert counts() == [1, 1, 1]
    ledger.write(age)
    assert run(4).outcome.computed == 1
    assert counts() == [1, 1, 0]  # Those of this run.
    mill.assert_whole()


def test_a_scrape_and_status_take_no_more_queries_for_more_jobs(sqlite_cluster):
    mill, statements = sqlite_cluster, []
    mill.shout(2)

    def queries_with(count):
        for number in range(count):
            task = Shout(input=mill.input, output=mill.folder / f"out{number}")
            api.enqueue(task, ledger=mill.ledger, broker=mill.settings["BATCHMILL_BROKER"])
        statements.clear()
        assert f'backlog_records{{queue="cpu"}} {2.0 * count}' in exposition(mill.ledger)
        assert len(Overview(mill.ledger, None).as_json()["jobs"]) == count
        return len(statements)

    event.listen(mill.ledger._engine, "before_cursor_execute", lambda *_: statements.append(1))
    assert queries_with(2) == queries_with(12) > 0


def test_status_shows_where_a_job_reads_and_writes_and_that_all_of_it_failed(mill):
    summary = mill("run", *mill.shout({"a": "", "b": ""}), code=1).out
    assert "(shout) failed: 0 of 2 done" in summary
    (line,) = mill("status").out.splitlines()[1:]
    assert (line.split()[2], line.split()[-2:]) == ("failed", ["rows.jsonl", "out"])
    status = mill.job().status()
    assert (status.state, status.inputs, status.output) == (
        "finished",
        [str(mill.input)],
        str(mill.output),
    )


class Careless(Task):
    output: Path

    def records(self):
        yield Record("first")
        yield Record(os.environ["NO_SUCH_NAME"])


def test_an_error_in_listing_records_is_refused_with_its_line(mill):
    with pytest.raises(InputError) as caught:
        api.run(Careless(output=mill.output))
    assert "Careless.records raised KeyError: 'NO_SUCH_NAME', at " in str(caught.value)
    assert str(caught.value).endswith('yield Record(os.environ["NO_SUCH_NAME"])')
    assert not api.jobs()
