"""The same command again does just what is not current, and never replaces work unasked."""

import os
import shutil
import stat

import pytest

from batchmill.db import jobs


def counts(result):
    return result["total"], result["done"], result["failed"], result["computed"]


def test_a_finished_job_computes_nothing_and_loads_no_model(any_mill):
    mill = any_mill
    assert counts(mill.json("run", *mill.shout(40), "--workers", 1)) == (40, 40, 0, 40)
    mill.assert_whole()
    relative = ["shout", "--input", "../rows.jsonl", "--output", "../out", "--batch_size", 3]
    again = mill.json("run", *relative, cwd=mill.signs)
    assert (again["job"], *counts(again)) == (1, 40, 40, 0, 0)
    assert len(mill.events("load")) == 1


def test_an_edit_and_a_deleted_output_are_computed_and_a_move_is_not(any_mill):
    mill = any_mill
    mill("run", *mill.shout(30))
    mill.shout(dict(reversed(mill.rows.items())) | {"r3": "edited", "late": "new"})
    del mill.rows["r9"]
    (mill.output / "r4.txt").unlink()
    plan = mill.json("plan", *mill.shout(mill.rows))
    assert plan["reasons"] == {"input changed": 1, "output missing": 1, "new": 1}
    assert (plan["to_run"], plan["current"], plan["left_the_input"]) == (3, 27, 1)
    assert counts(mill.json("run", *mill.shout())) == (30, 30, 0, 3)
    mill.assert_whole()
    mill.rows["r9"] = "text 9"
    assert counts(mill.json("run", *mill.shout(mill.rows))) == (31, 31, 0, 0)
    mill.assert_whole()


def test_a_deleted_output_is_seen_when_the_input_is_untouched(any_mill):
    mill = any_mill
    mill("run", *mill.shout(10))
    (mill.output / "r4.txt").unlink()
    plan = mill.json("plan", *mill.shout())
    assert (plan["reasons"], plan["current"]) == ({"output missing": 1}, 9)
    assert mill.json("run", *mill.shout())["computed"] == 1
    mill.assert_whole()


def test_between_commands_a_sqlite_ledger_is_one_file_that_can_be_copied(mill):
    mill("run", *mill.shout(5))
    shutil.copy(mill.folder / "ledger.sqlite", mill.folder / "copy.sqlite")
    assert mill.json("status", "--ledger", "copy.sqlite", 1)["done"] == 5


def test_plan_changes_nothing(mill):
    text = mill("plan", *mill.shout(5)).out
    assert "5 records to run" in text and "5 new, such as r0" in text
    assert sorted(path.name for path in mill.folder.iterdir()) == ["rows.jsonl", "signs"]
    assert not mill.events("load")


def test_other_options_need_overwrite_in_both_directions(any_mill):
    mill = any_mill
    mill("run", *mill.shout(6))
    refusal = mill.refuses("run", *mill.shout(), "--ending", "!")
    assert refusal.startswith("The results of 6 records")
    assert "with another --ending. Pass --overwrite" in refusal
    assert mill.json("plan", *mill.shout(), "--ending", "!")["reasons"] == {
        "options or model changed": 6
    }
    assert mill.json("run", *mill.shout(), "--ending", "!", "--overwrite")["computed"] == 6
    assert "replaced by another job" in mill("verify", 1, code=1).out
    assert "--overwrite" in mill.refuses("run", *mill.shout())
    assert mill.json("run", *mill.shout(), "--overwrite")["computed"] == 0
    mill.assert_whole()


def test_unknown_files_need_a_flag_and_unrelated_ones_do_not(mill):
    mill.output.mkdir()
    (mill.output / "notes.md").write_text("mine")
    (mill.output / "r1.txt").write_text("theirs")
    refusal = mill.refuses("run", *mill.shout(3))
    assert "--adopt" in refusal and "--overwrite" in refusal
    assert mill.outputs() == {"notes.md": "mine", "r1.txt": "theirs"}
    mill("run", *mill.shout(), "--overwrite")
    (mill.output / "notes.md").unlink()
    mill.assert_whole()


def test_a_file_that_came_between_two_runs_is_not_replaced(mill):
    mill("run", *mill.shout({"a": "raise it", "b": "fine"}), code=1)
    (mill.output / "a.txt").write_text("mine")
    (mill.output / ".batchmill").mkdir()
    (mill.output / ".batchmill/notes").write_text("mine too")
    mill.sign("mended")
    assert "--overwrite" in mill("run", *mill.shout(), code=1).out
    assert (mill.outputs()["a.txt"], mill.outputs()[".batchmill/notes"]) == ("mine", "mine too")


def test_adopt_halts_before_it_replaces_files_of_which_none_fits(mill):
    mill.output.mkdir()
    for number in range(9):
        (mill.output / f"r{number}.txt").write_text("from another model")
    assert "--overwrite" in mill("run", *mill.shout(9), "--adopt", "--workers", 1, code=2).out
    assert set(mill.outputs().values()) == {"from another model"}


def test_an_output_is_current_for_every_job_even_after_forget(any_mill):
    mill = any_mill
    mill("run", *mill.shout(8))
    mill("forget")
    mill.assert_whole()
    mill.input = mill.input.rename(mill.folder / "renamed.jsonl")
    assert counts(mill.json("run", *mill.shout())) == (8, 8, 0, 0)


def test_a_job_whose_forgetting_was_cut_short_counts_right_when_run_again(mill, monkeypatch):
    mill("run", *mill.shout(8))
    monkeypatch.setattr(jobs, "_FORGET_STEP", 3)
    assert not mill.ledger.write(jobs.forget_some, mill.job().id)
    mill("run", *mill.shout())
    assert counts(mill.json("status", 1))[:3] == (8, 8, 0)


def test_totals_and_exit_codes_cover_the_selection(any_mill):
    mill = any_mill
    task = mill.shout({f"r{n}": "reject" if n == 1 else "fine" for n in range(12)})
    assert counts(mill.json("run", *task, "--start", 4, "--end", 9)) == (5, 5, 0, 5)
    assert counts(mill.json("run", *task, "--limit", 3, code=1)) == (3, 2, 1, 2)
    assert counts(mill.json("run", *task, "--start", 6)) == (6, 6, 0, 3)
    assert counts(mill.json("run", *task, code=1)) == (12, 11, 1, 1)
    assert len(mill.job().manifest().__next__().checksum) == 16


def test_overlapping_runs_at_once_publish_each_record_once(any_mill):
    mill = any_mill
    task = mill.shout(3000)
    slices = [["--end", 2000], ["--start", 1000], []]
    runs = [mill.start("run", *task, *part, "--workers", 1, "--json") for part in slices]
    results = [run.finish().json for run in runs]
    assert [result["done"] for result in results] == [2000, 2000, 3000]
    assert sum(result["computed"] for result in results) == len(mill.events("compute")) == 3000
    mill.assert_whole()


@pytest.mark.parametrize("other_ledger", [False, True])
def test_an_output_that_is_being_written_otherwise_is_refused(mill, other_ledger):
    first = mill.start("run", *mill.shout({"a": "gate g"}))
    mill.await_event("at-g")
    ledger = ["--ledger", "other.sqlite"] * other_ledger
    assert "writing" in mill.refuses("run", *mill.shout(), "--ending", "!", "--overwrite", *ledger)
    mill.sign("open-g")
    first.finish()
    mill.assert_whole()


def test_in_a_clash_the_existing_owner_wins_and_a_true_repeat_is_one_record(any_mill):
    mill = any_mill
    mill("run", *mill.shout({"a": "old", "b": "b"}))
    line = '{"id": "%s", "text": "%s"}\n'
    mill.input.write_text(line % ("a", "new") + mill.input.read_text() + line % ("b", "b"))
    assert counts(mill.json("run", *mill.shout(), code=1)) == (3, 2, 1, 0)
    (failure,) = mill.job().failures()
    assert "record 1" in failure.error and "taken by" in failure.error
    mill.assert_whole()
    assert counts(mill.json("run", *mill.shout({"a": "new", "b": "b"}))) == (2, 2, 0, 1)
    mill.assert_whole()


def test_a_clash_across_windows_is_found(mill):
    mill.shout(9000)
    with mill.input.open("a") as file:
        file.write('{"id": "r1", "text": "other"}\n{"id": "r2", "text": "text 2"}\n')
    assert counts(mill.json("run", *mill.shout(), code=1)) == (9001, 9000, 1, 9000)
    mill.assert_whole()


@pytest.mark.parametrize("edit", [None, "reject", "raise now"])
def test_the_outdated_artifact_of_a_failed_record_is_moved_out(mill, edit):
    mill("run", *mill.shout({"a": "good", "b": "good"}))
    text = mill("run", *mill.shout({"a": edit, "b": "good"}), code=1).out
    assert mill.outputs() == {"b.txt": "GOOD"}
    assert str(mill.folder / "out.outdated/a.txt") in text
    assert (mill.folder / "out.outdated/a.txt").read_text() == "GOOD"


def test_awkward_keys_fail_alone_or_are_kept_as_text(any_mill):
    mill = any_mill
    bad = ["../x", "/etc/x", "nul\0", "\ud800", "k" * 300, "k" * 5000, ".batchmill/x", "\x1b[2J"]
    good = ["ünï 文", "'; DROP TABLE records; --", "=1+1", "[red]x"]
    ran = mill("run", *mill.shout(dict.fromkeys(bad + good, "t")), code=1)
    mill.assert_whole(but=bad)
    assert mill.job().status().failed == len(bad)
    assert "\x1b" not in ran.text + mill("failures", "--all").text + mill("export").text
    assert "'=1+1," in mill("export").out


def test_files_honour_umask_and_setgid(mill):
    mill.output.mkdir()
    group = 12345 if os.geteuid() == 0 else os.getgroups()[-1]
    os.chown(mill.output, -1, group)
    mill.output.chmod(0o2775)
    before = os.umask(0o007)
    try:
        mill("run", *mill.shout({"sub/a": "t"}))
    finally:
        os.umask(before)
    status = (mill.output / "sub/a.txt").stat()
    assert (stat.S_IMODE(status.st_mode), status.st_gid) == (0o660, group)


class TestFilesAsRecords:
    @pytest.fixture
    def task(self, mill):
        (mill.folder / "in").mkdir()
        self.write = lambda name, text: (mill.folder / "in" / name).write_text(text)
        return ["shout-files", "--folder", "in", "--output", mill.output, "--workers", 1]

    def test_a_record_has_several_files_or_none_and_a_touch_changes_nothing(self, mill, task):
        self.write("a.txt", "x y")
        self.write("b.txt", "")
        assert counts(mill.json("run", *task)) == (2, 2, 0, 2)
        self.write("a.txt", "x y")
        assert mill.json("run", *task)["computed"] == 0
        self.write("a.txt", "x z")
        assert mill.json("run", *task)["computed"] == 1
        assert mill.outputs() == {"x": "X Z", "z": "X Z"}
        (mill.output / "z").unlink()
        assert mill.json("run", *task)["computed"] == 1
        assert "--overwrite" in mill.refuses("run", *task, "--ending", "!")

    def test_two_records_cannot_share_an_output(self, mill, task):
        self.write("a.txt", "x")
        self.write("b.txt", "x y")
        assert counts(mill.json("run", *task, code=1)) == (2, 1, 1, 1)
        assert "belongs to the record" in next(mill.job().failures()).error

    def test_an_unknown_file_is_not_replaced_although_no_scan_could_see_it(self, mill, task):
        self.write("a.txt", "x")
        mill.output.mkdir()
        (mill.output / "x").write_text("mine")
        assert "--overwrite" in mill("run", *task, code=2).out
        assert mill.outputs() == {"x": "mine"}
        mill("run", *task, "--overwrite")
        assert mill.outputs() == {"x": "X"}

    def test_a_file_edited_while_it_is_read_is_computed_again(self, mill, task):
        self.write("a.txt", "gate g")
        run = mill.start("run", *task)
        mill.await_event("at-g")
        self.write("a.txt", "later")
        mill.sign("open-g")
        run.finish()
        assert mill.outputs() == {"later": "LATER"}


class TestGatheredFile:
    def task(self, mill, *lines):
        mill.output.mkdir(exist_ok=True)
        (mill.folder / "in.txt").write_text("".join(f"{line}\n" for line in lines))
        return ["shout-lines", "--input", "in.txt", "--output", mill.output / "all.txt"]

    def test_position_orders_the_file_and_content_decides_reuse(self, any_mill):
        mill = any_mill
        assert counts(mill.json("run", *self.task(mill, "a", "", "b", "a"))) == (4, 4, 0, 4)
        assert mill.tables() == {"all.txt": "A\n\nB\nA\n"}
        task = self.task(mill, "new", "b", "a")
        assert counts(mill.json("run", *task)) == (3, 3, 0, 1)
        (mill.output / "all.txt").unlink()
        assert mill.json("run", *task)["computed"] == 0
        assert mill.tables() == {"all.txt": "NEW\nB\nA\n"}
        (mill.output / "all.txt").write_text("damaged")
        assert mill.json("verify", "--repair")["computed"] == 0
        assert mill.tables() == {"all.txt": "NEW\nB\nA\n"}

    def test_it_is_withheld_while_a_member_is_failed_or_unselected(self, any_mill):
        mill = any_mill
        task = self.task(mill, "a", "b", "raise c")
        assert "withheld" in mill("run", *task, "--end", 2).out
        assert "--allow-partial" in mill("run", *task, code=1).out
        assert mill.tables() == {}
        mill("run", *task, "--allow-partial", code=1)
        assert mill.tables() == {"all.txt": "A\nB\n?\n"}
        assert "finished, with gaps" in mill("status", code=None).out
        mill.sign("mended")
        assert mill.json("retry")["computed"] == 1
        assert mill.tables() == {"all.txt": "A\nB\nRAISE C\n"}

    def test_slices_at_once_finish_an_edited_file(self, any_mill):
        mill = any_mill
        mill("run", *self.task(mill, *range(3000)))
        task = self.task(mill, *(f"a{n}" for n in range(3000)))
        slices = [
            mill.start("run", *task, "--start", n, "--end", n + 1000, "--workers", 1)
            for n in (0, 1000, 2000)
        ]
        assert all("1,000 of 1,000 done" in run.finish().out for run in slices)
        assert mill.tables() == {"all.txt": "".join(f"A{n}\n" for n in range(3000))}

    def test_an_input_edited_during_the_job_gives_no_file_and_exit_1(self, mill):
        run = mill.start("run", *self.task(mill, "gate g"))
        mill.await_event("at-g")
        self.task(mill, "later")
        mill.sign("open-g")
        assert "changed after the job read it" in run.finish(1).out and mill.tables() == {}

    def test_an_empty_input_gives_an_empty_file(self, mill):
        mill("run", *self.task(mill))
        assert mill.tables() == {"all.txt": ""}
