"""The engine's promises for tables and shards, with tasks that have no model."""

import concurrent.futures
import json
import shutil
import threading

import pytest
from services import wait_until
from toy_tasks import Shout, ShoutLines, ShoutShards, ShoutTable

from batchmill import api
from batchmill.common.failpoints import Failpoint
from batchmill.db import runs
from batchmill.tasks import Artifact, Note, Part, Record, Source, Task, read_lines


def run(task, code=0, **settings):
    job = api.run(task, workers=0, **settings)
    assert job.outcome.exit_code == code, (job.outcome, list(job.failures()))
    return job


def errors(job):
    return {failure.key: failure.error for failure in job.failures()}


def shards(mill, rows, /, name="rows.jsonl", kind=ShoutShards, **options):
    if not isinstance(rows, dict):
        rows = {f"r{number}": f"text {number}" for number in rows}
    file = mill.folder / name
    file.write_text("".join(json.dumps({"id": k, "text": t}) + "\n" for k, t in rows.items()))
    return kind(**{"input": file, "output": mill.output} | options)


def shouted(numbers):
    return {f"r{number}": f"TEXT {number}" for number in numbers}


def table(mill, *lines, kind=ShoutTable):
    (mill.folder / "in.txt").write_text("".join(f"{line}\n" for line in lines))
    return kind(input=mill.folder / "in.txt", output=mill.output / "all.txt")


def test_two_jobs_that_scan_at_the_same_moment_give_each_id_one_row(any_mill):
    def wait_for_the_other():
        if threading.get_ident() not in arrived:
            arrived.add(threading.get_ident())
            both.wait(30)

    both, arrived = threading.Barrier(2), set()
    tasks = [shards(any_mill, range(first, first + 400), f"{first}.jsonl") for first in (0, 200)]
    together = Failpoint.BEFORE_ROWS_APPLIED.calling(wait_for_the_other)
    with together, concurrent.futures.ThreadPoolExecutor() as threads:
        jobs = list(threads.map(run, [task.model_copy(update={"rows": 150}) for task in tasks]))
    assert any_mill.shard_rows() == shouted(range(600))
    assert not any(job.verify().damaged for job in jobs)


class Careless(ShoutShards):
    def process(self, model, batch):
        for record in batch:
            yield Note(record, "records seen")
            yield from (Part(record, word.upper().encode()) for word in record.data.split())


def test_a_record_without_a_part_or_with_two_fails_alone(mill):
    job = run(shards(mill, {"a": "one", "b": " ", "c": "two words"}, kind=Careless), code=1)
    assert "no Part" in errors(job)["b"] and "two Parts" in errors(job)["c"]
    assert mill.shard_rows() == {"a": "ONE"}


class Misplacing(Shout):
    def records(self):
        yield Record("both", None, ["1.txt", "2.txt"])
        yield Record("part")

    def process(self, model, batch):
        for record in batch:
            yield Part(record, b"") if record.key == "part" else Artifact(record, "1.txt", b"")


def test_a_declared_output_must_come_and_a_part_must_have_a_place(mill):
    found = errors(run(shards(mill, [], kind=Misplacing), code=1))
    assert "2.txt" in found["both"] and "gathered_into" in found["part"]
    assert mill.outputs() == {}


def test_records_of_one_run_raise_crash_and_are_retried_alone(any_mill):
    mill, bad = any_mill, {"r3": "raise it", "r9": "segfault", "r10": "reject"}
    task = shards(mill, {f"r{n}": f"text {n}" for n in range(12)} | bad)
    command = ["run", "shout-shards", "--input", task.input, "--output", mill.output]
    found = mill.json(*command, code=1)
    assert (found["total"], found["done"], found["failed"]) == (12, 9, 3)
    assert mill.shard_rows() == shouted(set(range(12)) - {3, 9, 10})
    assert errors(mill.job()).keys() == bad.keys()
    exported = {row.key: row.state for row in mill.job().manifest()}
    assert len(exported) == 12 and {k for k in exported if exported[k] == "failed"} == bad.keys()


def test_slices_of_a_stopped_job_do_their_own_records_alone(any_mill):
    def stop(status):
        if threading.current_thread() is threading.main_thread():  # Another reports on the scan.
            raise KeyboardInterrupt

    task = shards(any_mill, range(10), rows=100)
    with pytest.raises(KeyboardInterrupt):
        run(task, on_progress=stop)
    assert run(task, start=2, end=5).outcome.computed == 3
    assert any_mill.shard_rows() == shouted([2, 3, 4]) and any_mill.job().status().total == 10
    assert run(task).outcome.computed == 7 and any_mill.shard_rows() == shouted(range(10))


def test_a_repeated_id_is_skipped_or_fails_and_the_first_owner_keeps_it(mill):
    task = shards(mill, range(3))
    run(task)
    rows = [{"id": "r2", "text": "usurper"}, {"id": "r0", "text": "text 0"}]
    task.input.write_text("".join(json.dumps(row) + "\n" for row in rows) + task.input.read_text())
    job = run(task, code=1)
    assert job.outcome.computed == 0 and mill.shard_rows() == shouted(range(3))
    assert ["is taken by" in error for error in errors(job).values()] == [True]
    assert job.results().notes == {"repeats of a record skipped": 1}


def test_the_input_is_read_once_even_where_the_output_must_be_checked_first(mill):
    class Counting(Task):
        queue = "cpu"
        output: str

        def records(self):
            readings.append(1)
            return (Record(str(number)) for number in range(9000))

        def process(self, model, batch):
            return ()

    readings = []
    mill.output.mkdir()
    (mill.output / "other.txt").touch()
    assert run(Counting(output=str(mill.output))).outcome.done == 9000 and len(readings) == 1


@pytest.mark.parametrize("harm", ["delete", "garble"])
def test_packs_that_are_lost_are_computed_again(mill, harm):
    task = table(mill, "a", "b", "c")
    run(task, end=2)
    (file,) = mill.output.glob(".batchmill/all.txt/*")
    file.unlink() if harm == "delete" else file.write_bytes(b"??")
    assert run(task).outcome.computed == 3
    assert mill.outputs() == {"all.txt": "A\nB\nC\n"}


@pytest.mark.parametrize("kind", [ShoutTable, ShoutLines])
def test_a_limit_shows_its_rows_and_an_edit_that_fails_loses_no_others(mill, kind):
    task = table(mill, *"abcde", kind=kind)
    assert "first 2 of 5 rows" in run(task, limit=2).outcome.why
    assert mill.tables() == {"all.txt": "A\nB\n"} and mill.job().status().exit_code == 1
    assert run(task).outcome.computed == 3
    assert run(task, limit=2).outcome.why is None
    assert "withheld" in run(table(mill, "a", "reject", *"cde", kind=kind), code=1).outcome.why
    assert mill.tables() == {}
    assert run(table(mill, "a", "x", *"cd", kind=kind)).outcome.computed == 1
    assert mill.tables() == {"all.txt": "A\nX\nC\nD\n"}


def test_a_table_that_was_edited_by_hand_is_not_taken_for_results(mill):
    run(table(mill, *"abc"))
    (mill.output / "all.txt").write_text("A\nWRONG\nC\n")
    assert run(table(mill, *"abcd")).outcome.computed == 1
    assert mill.outputs() == {"all.txt": "A\nB\nC\nD\n", "all.txt.outdated": "A\nWRONG\nC\n"}


class Opaque(ShoutShards):
    ungather = Task.ungather


def test_a_shard_that_cannot_be_read_back_keeps_another_jobs_rows_when_it_is_rewritten(mill):
    run(shards(mill, range(4), kind=Opaque))
    run(shards(mill, {"r1": "edited"}, "other.jsonl", Opaque), overwrite=True)
    assert mill.shard_rows() == shouted(range(4)) | {"r1": "EDITED"}


def test_prune_deletes_only_files_that_are_this_jobs_alone_and_unchanged(any_mill):
    mill = any_mill
    run(shards(mill, range(5), kind=Shout))
    run(shards(mill, [1], "other.jsonl", Shout))
    (mill.output / "r2.txt").write_text("mine now")
    (mill.output / "notes.txt").write_text("mine")
    task = shards(mill, [0], kind=Shout)
    plan = api.plan(task, prune=True)
    assert (plan.left_the_input, plan.to_prune) == (3, 3)
    with pytest.raises(api.InputError, match="whole input"):
        run(task, prune=True, limit=1)
    assert run(task, prune=True).pruned == 3
    assert sorted(mill.outputs()) == ["notes.txt", "r0.txt", "r1.txt"]
    assert (mill.folder / "out.outdated/r2.txt").read_text() == "mine now"


def test_prune_deletes_a_file_whose_worker_was_killed_before_its_commit(mill):
    mill.sign("trap-renamed")
    killed = mill.start("run", *mill.shout({"leaves": "text"}))
    mill.await_event("trapped")
    killed.kill()
    assert mill.outputs()["leaves.txt"] == "TEXT"
    mill("run", *mill.shout({"stays": "text"}), "--prune")
    mill.assert_whole()


def test_a_shard_that_another_job_has_pruned_to_nothing_is_not_missing(mill):
    for keys in ([0, 1], [0, 1, 2]):  # The last record gets a shard of its own.
        for name in ("left.jsonl", "right.jsonl"):
            run(shards(mill, keys, name))
    jobs = [run(shards(mill, [0, 1], name), prune=True) for name in ("left.jsonl", "right.jsonl")]
    assert mill.shard_rows() == shouted([0, 1]) and len(list(mill.output.glob("part-*"))) == 1
    assert [job.verify().damaged for job in jobs] == [[], []]


def test_a_moved_dataset_is_adopted_from_its_labels_and_a_damaged_row_is_not(mill):
    run(shards(mill, range(10)))
    moved = shutil.move(mill.output, mill.folder / "moved")
    mill.output, first = moved, min(moved.iterdir())
    first.write_text(first.read_text().replace("TEXT 1", "WRONG"))
    task = shards(mill, range(11), "moved.jsonl")
    with pytest.raises(api.InputError, match="--adopt"):
        run(task)
    with pytest.raises(api.InputError, match="--overwrite"):
        run(shards(mill, range(11), "moved.jsonl", ending="!"), adopt=True)
    assert api.plan(task, adopt=True).reasons == {"new": 1}
    assert run(task, adopt=True).outcome.computed == 2
    assert mill.shard_rows() == shouted(range(11))


class Unlabelled(ShoutShards):
    shard_label = Task.shard_label


class Unjudging(Shout):
    fits = Task.fits


@pytest.mark.parametrize("kind", [Unlabelled, Unjudging, ShoutTable])
def test_after_a_lost_ledger_a_sample_is_enough(mill, kind):
    if kind is ShoutTable:
        task = table(mill, *map("text {}".format, range(600)))
    else:
        task = shards(mill, range(600), kind=kind, **{"rows": 200} if kind is Unlabelled else {})
    run(task, ledger=mill.folder / "lost.sqlite")
    before = mill.outputs()
    with pytest.raises(api.InputError, match="--adopt"):
        run(task)
    other = task.model_copy(update={"ending": "!"})
    assert (
        "differ" in run(other, code=2, adopt=True, ledger=mill.folder / "wrong.sqlite").outcome.why
    )
    computed = len(mill.events("compute"))
    assert not run(task, adopt=True).verify().damaged
    assert 0 < len(mill.events("compute")) - computed <= 30
    assert (
        mill.shard_rows() == shouted(range(600)) if kind is Unlabelled else mill.outputs() == before
    )


def test_forget_frees_the_ledger_and_the_shards_stay_current(any_mill):
    def stored(db):
        names = ("records", "chunks", "writes")
        return sum(db.exec_driver_sql(f"SELECT count(*) FROM {name}").scalar() for name in names)

    run(task := shards(any_mill, range(10))).forget()
    assert any_mill.ledger.read(stored) == 0
    assert run(task).outcome.computed == 0 and any_mill.shard_rows() == shouted(range(10))


class NumberedFiles(Shout):
    def sources(self):
        return [Source(str(self.input), self.records, self.input, numbered=True)]

    def records(self):
        for number, text in enumerate(read_lines(self.input), 1):
            yield Record(number, text, [f"{number}.txt"])


class NumberedShards(ShoutShards):
    def sources(self):
        shards = {"gathered_into": "part-{}.jsonl", "shard_size": 4, "numbered": True}
        return [Source(str(self.input), self.records, self.input, **shards)]

    def records(self):
        return (Record(number, text) for number, text in enumerate(read_lines(self.input), 1))


@pytest.mark.parametrize("kind", [NumberedFiles, NumberedShards])
def test_rows_without_ids_follow_their_lines_and_files_do_not_collide(any_mill, kind):
    def lines(name, texts, **settings):
        (file := mill.folder / name).parent.mkdir(exist_ok=True)
        file.write_text("".join(f"{text}\n" for text in texts))
        task = kind(input=file, output=mill.output)
        planned, job = api.plan(task).to_run, run(task, **settings)
        assert planned == job.outcome.computed
        return planned

    def rows():
        if kind is NumberedShards:
            return mill.shard_rows()
        return {path.removesuffix(".txt"): text for path, text in mill.outputs().items() if text}

    def numbered(prefix, texts):
        return {f"{prefix}{number}": text.upper() for number, text in enumerate(texts, 1)}

    mill = any_mill
    assert lines("mon.txt", "abcdefghij") == 10
    assert lines("a/tue.txt", "kl") + lines("b/tue.txt", "mn") == 4
    others = numbered("tue.txt/", "kl") | numbered("b/tue.txt/", "mn")
    assert lines("mon.txt", "aXbcdefghij", batch_size=2) == 1
    assert rows() == numbered("", "aXbcdefghij") | others
    assert lines("mon.txt", "jihgXa", prune=True) == 0
    assert rows() == numbered("", "jihgXa") | others
    assert lines("copy/mon.txt", "jihgXa") == 0
    assert lines("copy/mon.txt", "z") == 1
    assert rows() == numbered("", "jihgXa") | others | numbered("mon.txt/", "z")
    assert not (mill.output / ".batchmill").exists()


def test_a_file_that_was_rotated_keeps_its_rows(mill):
    def lines(name, text=None):
        if text:
            (mill.folder / name).write_text("".join(f"{line}\n" for line in text))
        return run(NumberedShards(input=mill.folder / name, output=mill.output)).outcome.computed

    lines("today.txt", "ab")
    (mill.folder / "today.txt").rename(mill.folder / "mon.txt")
    (mill.folder / "today.txt").write_text("x\n")
    assert [lines("mon.txt"), lines("today.txt")] == [0, 1]
    expected = {"1": "A", "2": "B", "today.txt/1": "X"}
    assert mill.shard_rows() == expected
    mill.output = mill.output.rename(mill.folder / "moved")
    for name in ("today.txt", "mon.txt"):
        task = NumberedShards(input=mill.folder / name, output=mill.output)
        assert run(task, adopt=True).outcome.computed == 0 and mill.shard_rows() == expected


def test_rows_that_make_way_for_another_job_are_kept_and_named(mill):
    run(table(mill, "a", "b"))
    (mill.folder / "other.txt").write_text("z\n")
    job = run(ShoutTable(input=mill.folder / "other.txt", output=mill.output / "all.txt"))
    assert ".outdated" in job.outcome.why
    assert (mill.folder / "out/all.txt.outdated").read_text() == "A\nB\n"
    run(shards(mill, range(4)))
    job = run(shards(mill, [0], "one.jsonl", ending="!"), overwrite=True, prune=True)
    assert ".outdated" in job.outcome.why


def test_a_slice_of_an_edited_table_counts_its_own_rows(mill):
    run(table(mill, *"abc"))
    assert run(table(mill, *"xabe"), end=2).outcome.total == 2


def test_a_limit_while_adopting_a_table_loses_none_of_it(mill):
    task = table(mill, *"abcde")
    run(task, ledger=mill.folder / "lost.sqlite")
    run(task, adopt=True, limit=2)
    assert (mill.folder / "out/all.txt.outdated").read_text() == "A\nB\nC\nD\nE\n"


def test_a_slice_writes_its_shard_although_another_slices_scan_broke_off(any_mill):
    def break_off():
        raise KeyboardInterrupt

    run(shards(any_mill, range(4)))
    task = shards(any_mill, {f"r{number}": "new" for number in range(4)})
    with Failpoint.BEFORE_DEPARTURES.calling(break_off), pytest.raises(KeyboardInterrupt):
        run(task, end=3)
    run(task, end=2)
    assert any_mill.shard_rows() == shouted([2, 3]) | {"r0": "NEW", "r1": "NEW"}


def test_a_scan_replaces_the_rows_that_a_claim_is_just_splitting_off(
    mill, postgres, redis, monkeypatch
):
    mill.use_ledger(postgres.new_database())
    task = ShoutLines(input=mill.input, output=mill.output / "all.txt")
    isolate, has_split = runs.isolate, threading.Event()

    def split_as_a_claim_does(db):
        run_id = db.exec_driver_sql("SELECT id FROM records").scalar_one()
        runs.split(db, runs.get(db, run_id), [[0, 1]])
        has_split.set()
        wait_until(lambda: is_a_session_blocked(postgres), what="the scan to wait for the claim")

    def isolate_during_a_claim(db, places, *states):
        if places and not has_split.is_set():
            threading.Thread(target=mill.ledger.write, args=[split_as_a_claim_does]).start()
            assert has_split.wait(60)
        return isolate(db, places, *states)

    monkeypatch.setattr(runs, "isolate", isolate_during_a_claim)
    for lines in ("one\ntwo\nthree\n", "four\nfive\nsix\n"):
        mill.input.write_text(lines)
        api.enqueue(task, ledger=mill.ledger, broker=redis.url)
    assert has_split.is_set()
    run(task, ledger=mill.ledger)
    assert task.output.read_text() == "FOUR\nFIVE\nSIX\n"


def test_two_transactions_that_remove_the_last_runs_of_a_chunk_remove_it_too(mill, postgres):
    mill.use_ledger(postgres.new_database())
    mill.input.write_text("one\ntwo\n")
    run(ShoutLines(input=mill.input, output=mill.output / "all.txt"), ledger=mill.ledger)
    (chunk,) = mill.ledger.read(chunk_ids)
    ours, theirs = (mill.ledger.write(runs.isolate, {chunk: [position]}) for position in (0, 1))
    # Records that are gone count for nothing, so the job's counters do not order the two.
    mill.ledger.write(runs.set_state, ours + theirs, state="gone")
    other = threading.Thread(target=mill.ledger.write, args=[runs.remove, theirs])

    def remove_beside_the_other(db):
        runs.remove(db, ours)
        other.start()
        wait_until(lambda: is_a_session_blocked(postgres) or not other.is_alive())

    mill.ledger.write(remove_beside_the_other)
    other.join()
    assert not mill.ledger.read(chunk_ids)


@pytest.mark.timeout(60)
def test_a_scan_passes_over_a_chunk_that_an_earlier_release_left_without_runs(mill):
    task = ShoutLines(input=mill.input, output=mill.output / "all.txt")
    mill.input.write_text("one\n")
    run(task)
    copy = "INSERT INTO chunks (source_id, chunk_number, listing, data) "
    copy += "SELECT source_id, chunk_number, listing, data FROM chunks"
    mill.ledger.write(lambda db: db.exec_driver_sql(copy))
    mill.input.write_text("two\n")
    run(task)
    assert task.output.read_text() == "TWO\n"


def is_a_session_blocked(postgres):
    with postgres.connect() as db:
        return db.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchall()


def chunk_ids(db):
    return db.exec_driver_sql("SELECT id FROM chunks").scalars().all()
