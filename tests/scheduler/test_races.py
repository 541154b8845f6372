"""Two invocations at once, with the second one put into the worst moment of the first."""

import signal

import pytest
from services import wait_until

from batchmill import api
from batchmill.api.local import LocalWorker
from batchmill.cli.main import batchmill
from batchmill.common.failpoints import Failpoint
from batchmill.db import Ledger, attempts, workers
from batchmill.db import status as status_rows
from batchmill.storage.places.folder import LocalFolder
from batchmill.tasks.registry import find_task


@pytest.fixture
def mill_run(any_mill):
    def run(rows=None, **settings):
        if rows:
            any_mill.shout(rows)
        task = find_task("shout")(input=any_mill.input, output=any_mill.output)
        return api.run(task, ledger=any_mill.ledger, workers=0, **settings).outcome

    return run


@pytest.fixture
def just_before(monkeypatch):
    """Do something once, right before the next transaction of a given name."""
    waiting, write = {}, Ledger.write

    def interrupted(self, change, *args, **kwargs):
        waiting.pop(change.__name__, lambda: None)()
        return write(self, change, *args, **kwargs)

    monkeypatch.setattr(Ledger, "write", interrupted)
    yield waiting.__setitem__
    assert not waiting


def test_an_edit_that_another_scan_has_dealt_with_is_not_done_again(
    any_mill, mill_run, just_before
):
    mill_run({"a": "old", "b": "same"})
    just_before("apply", lambda: mill_run(end=2))
    assert mill_run({"a": "new", "b": "same"}).done == 2
    assert sorted(any_mill.events("compute")) == ["a", "a", "b"]
    any_mill.assert_whole()


def test_a_slice_leaves_alone_a_record_that_has_moved_into_another(any_mill, mill_run, just_before):
    mill_run({"a": "a", "b": "b"})
    just_before("set_aside", lambda: mill_run(start=1))
    mill_run({"b": "b", "a": "a"}, end=1)
    assert any_mill.job().status().done == 2


def test_a_record_that_changes_its_state_during_a_scan_leaves_all_the_same(
    any_mill, mill_run, just_before
):
    mill_run({"a": "stays", "b": "leaves", "c": "reject"})
    just_before("set_aside", lambda: any_mill.job().retry())
    status = mill_run({"a": "stays"})
    assert (status.total, status.done, status.failed) == (1, 1, 0)


def test_a_manifest_has_each_record_once_while_they_change_their_states(any_mill, mill_run):
    mill_run({"a": "fine", "b": "reject"})
    manifest = any_mill.job().manifest()
    keys = [next(manifest).key]
    any_mill.job().retry()
    keys.append(next(manifest).key)
    mill_run()
    assert keys + [row.key for row in manifest] == ["a", "b"]


def test_a_run_does_not_start_on_unfinished_records_that_have_left_the_input(
    any_mill, mill_run, just_before, monkeypatch
):
    just_before("_seal", lambda: any_mill.job().cancel())
    mill_run({"a": "old", "b": "leaves"})
    totals = []
    monkeypatch.setattr(
        LocalWorker, "work_on", lambda *_, **__: totals.append(any_mill.job().row().total)
    )
    mill_run({"a": "edited"})
    assert set(totals) == {1}


def test_a_scan_that_was_overtaken_does_not_vouch_for_its_source(any_mill, mill_run, just_before):
    def edit_and_undo():
        mill_run({"a": "second"}, end=1)
        any_mill.shout({"a": "first"})

    just_before("_seal", edit_and_undo)
    mill_run({"a": "first"})
    mill_run()
    any_mill.assert_whole()


def test_a_slice_does_not_pass_for_the_scan_that_broke_off(any_mill, mill_run, just_before):
    def interrupt():
        raise KeyboardInterrupt

    just_before("apply", interrupt)
    with pytest.raises(KeyboardInterrupt):
        mill_run({"a": "a", "b": "b"})
    assert mill_run(end=1).state == "finished"
    assert any_mill.job().status().state == "incomplete"
    assert mill_run().state == "finished"
    any_mill.assert_whole()


def test_a_slice_that_has_ended_is_not_blamed_for_the_file_that_another_gathers(
    any_mill, just_before, capsys
):
    def let_the_other_gather():
        any_mill.sign("trap-gathering")
        any_mill.sign("open-g")
        any_mill.await_event("trapped")

    any_mill.input.write_text("a\ngate g\n")
    output = any_mill.output / "all.txt"
    command = ["run", "shout-lines", "--input", str(any_mill.input), "--output", str(output)]
    other = any_mill.start(*command, "--start", 1)
    any_mill.await_event("at-g")
    just_before("check_out", let_the_other_gather)
    code = batchmill.main([*command, "--end", "1", "--workers", "0"], standalone_mode=False)
    assert code == 0 and "finished: 1 of 1 done" in capsys.readouterr().out
    any_mill.sign("release")
    other.finish()
    assert any_mill.tables() == {"all.txt": "A\nGATE G\n"}


def test_a_run_whose_own_lease_lapses_goes_on(mill_run, just_before, any_mill, monkeypatch):
    def as_after_a_long_sleep():
        monkeypatch.setattr(workers, "check_in", lambda *_, **__: None)
        any_mill.ledger.write(lambda db: db.exec_driver_sql("UPDATE workers SET lease_until = 0"))

    just_before("_seal", as_after_a_long_sleep)
    assert mill_run({"a": "a"}).exit_code == 0
    any_mill.assert_whole()


def test_leases_are_renewed_while_the_output_hangs(any_mill, mill_run, monkeypatch):
    def lease_end():
        query = "SELECT max(lease_until) FROM attempts"
        return any_mill.ledger.read(lambda db: db.exec_driver_sql(query).scalar())

    def hang(*_):
        before = lease_end()
        try:
            renewals.append(wait_until(lambda: lease_end() > before, seconds=30))
        finally:
            any_mill.sign("open-g")

    renewals = []
    monkeypatch.setattr(LocalFolder, "touch", hang)
    mill_run({"a": "gate g"})
    assert renewals


def test_enqueue_counts_what_workers_do_the_moment_its_job_is_recorded(any_mill, mill_run, redis):
    any_mill.shout(3)
    task = find_task("shout")(input=any_mill.input, output=any_mill.output)
    # A slice does not wait for the other scan.
    with Failpoint.AFTER_JOB_RECORDED.calling_once(lambda: mill_run(end=3)):
        job = api.enqueue(task, ledger=any_mill.ledger, broker=redis.url)
    assert job.status().computed == 3


def test_a_run_that_ends_while_its_status_is_read_is_not_taken_for_stopped(any_mill, monkeypatch):
    run = any_mill.start("run", *any_mill.shout({"a": "gate g"}))
    any_mill.await_event("at-g")
    wait_until(lambda: any_mill.job().status().state == "running")
    read_jobs = status_rows.jobs_with_status

    def after_the_end(*arguments):
        any_mill.sign("open-g")
        wait_until(lambda: run.popen.poll() is not None)
        return read_jobs(*arguments)

    monkeypatch.setattr(status_rows, "jobs_with_status", after_the_end)
    assert any_mill.job().wait().exit_code == run.finish().popen.returncode == 0


def test_a_first_run_knows_the_files_of_another_that_overtakes_it(any_mill, mill_run):
    with Failpoint.BEFORE_SOURCES_READ.calling_once(mill_run):
        assert mill_run({"a": "a"}).done == 1
    assert any_mill.events("compute") == ["a"]


def test_a_record_that_leaves_the_input_in_mid_batch_leaves_no_staging(sqlite_cluster):
    mill = sqlite_cluster
    mill.sign("trap-fenced")
    worker = mill.worker(BATCHMILL_LEASE_SECONDS="3600")
    mill("enqueue", *mill.shout({"a": "t"}))
    mill.await_event("trapped")
    mill.freeze(worker)
    mill("enqueue", *mill.shout({"b": None}), "--wait", code=1)
    assert mill.outputs() == {}


def test_what_a_child_stages_after_its_withdrawal_goes_with_its_death(mill):
    run = mill.start("run", *mill.shout({"a": "gate g"}))
    mill.await_event("at-g")
    (staging,) = (mill.output / ".batchmill").iterdir()
    mill.freeze(run)
    mill("cancel")
    staging.mkdir(parents=True)
    run.signal_all(signal.SIGCONT)
    assert "cancelled" in run.finish(1).out
    assert mill.outputs() == {}


def test_who_cannot_reach_a_staging_does_not_free_its_records(mill):
    mill.sign("trap-fenced")
    run = mill.start("run", *mill.shout({"a": "t"}))
    mill.await_event("trapped")
    mill.freeze(run)
    mill("cancel", BATCHMILL_PATH_MAP=f"{mill.output}=/not/mounted")
    assert len(mill.ledger.read(attempts.unclosed)) == 1
    mill("cancel")
    assert not mill.ledger.read(attempts.unclosed) and mill.outputs() == {}


def test_what_another_job_publishes_during_a_sync_is_not_replaced(mill, just_before):
    def run(word, ending):
        (folder := mill.folder / word).mkdir()
        (folder / f"{word}.txt").write_text("x")
        task = find_task("shout-files")(folder=folder, output=mill.output, ending=ending)
        return api.run(task, ledger=mill.ledger, workers=0).status()

    just_before("reserve", lambda: run("quick", "!"))
    assert "--overwrite" in run("slow", "?").why
    assert mill.outputs() == {"x": "X!"}


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_two_who_find_a_ledger_empty_end_up_with_the_same(kind, request, tmp_path, just_before):
    url = tmp_path / "new.sqlite"
    if kind == "postgres":
        url = request.getfixturevalue("postgres").new_database()
    ledgers = []
    just_before("upgrade", lambda: ledgers.append(Ledger(url)))
    ledgers.append(Ledger(url))
    first, second = (ledger.id for ledger in ledgers)
    assert first == second
