"""Inserts are counted in Python and updates by a trigger, and both must follow one rule."""

from toy_tasks import Shout

from batchmill import api
from batchmill.db import Scope, counters, progress, records, runs
from batchmill.db.schema import State


def test_a_record_counts_the_same_whether_it_is_inserted_in_a_state_or_comes_to_it(any_mill):
    any_mill.shout(1)
    job = api.run(Shout(input=any_mill.input, output=any_mill.output), workers=0)

    def counts_after(db, inserted, updated):
        row = {"job_id": job.id, "key": "new", "source_id": 1, "position": 1, "chunk_number": 0}
        row |= {"data": "", "digest": "", "error": "", **inserted}
        records.add(db, job.id, list(row), [list(row.values())])
        ids = [records.last_id(db)]
        runs.set_state(db, ids, **updated)
        counts = progress.counts(db, job.id, Scope())
        assert counts == progress.counts(db, job.id, Scope(end=2))._replace(differs=counts.differs)
        counters.delete_records(db, ids)
        assert progress.counts(db, job.id, Scope()) == (1, 1, 0, 0)
        return counts

    for state in set(State) - {State.RUNNING}:
        for differs in (0, 1):
            values = {"state": state.value, "differs": differs}
            inserted = job.ledger.write(counts_after, values, values)
            assert inserted == job.ledger.write(counts_after, {}, values)
