"""--max-failed leaves failed rows out of every output, and only up to its limit."""

from pathlib import Path

import pytest
import sql_tasks
from chain_tasks import rows_in
from sql_tasks import length, loud, words

from batchmill import api
from batchmill.tasks import InputError

LOUD = f"{sql_tasks.__file__}:loud"


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(mill, monkeypatch):
    monkeypatch.chdir(mill.folder)


def write(*texts):
    Path("in.csv").write_text("id,text\n" + "".join(f"r{n},{t}\n" for n, t in enumerate(texts)))


def ids_in(output):
    return [row["id"] for row in rows_in(Path(output))]


def test_a_table_leaves_out_as_many_failed_rows_as_are_allowed(mill):
    write("a", "bad", "c", "d")
    command = ["run", LOUD, "--input", "in.csv", "--output", "out.jsonl"]
    mill(*command, "--allow-partial", code=1)
    assert ids_in("out.jsonl") == ["r0", "r1", "r2", "r3"]
    assert "left out" in mill(*command, "--max-failed", "25%").out
    assert [row["loud"] for row in rows_in(Path("out.jsonl"))] == ["A", "C", "D"]
    assert "r1" in mill("failures").out
    mill("verify")
    mill(*command, "--max-failed", "24.9%", code=1)
    assert not Path("out.jsonl").exists()
    mill(*command, "--max-failed", 1)
    write("a", "b", "c", "d")
    assert mill.json(*command)["computed"] == 1 and len(ids_in("out.jsonl")) == 4
    assert "1%" in mill.refuses(*command, "--max-failed", "0.01")


@pytest.mark.parametrize("first", ["loud.parquet", "loud", "loud/{id}.json"])
def test_later_steps_never_see_a_row_that_is_left_out(first):
    def run(limit, **settings):
        said = loud(input="in.csv", output=first, max_failed=limit)
        pieces = words(input=said, output="pieces")
        last = length(input=pieces, output="out.parquet")
        return api.run(last, workers=0, **settings).outcome.exit_code

    write("a", "b", "c", "d", "e")
    assert run(1) == 0
    write("a", "bad", "c", "d", "e")
    rest = ["r0#0", "r2#0", "r3#0", "r4#0"]
    assert (run(1), ids_in("out.parquet"), ids_in("pieces")) == (0, rest, rest)
    assert run(None) == 1 and not Path("out.parquet").exists()
    assert (run(None, allow_partial=True), ids_in("out.parquet")) == (1, rest)
    assert (run(None, max_failed=1), ids_in("out.parquet")) == (0, rest)
    write("a", "bad", "bad", "d", "e")
    assert run(1) == 1
    write("a", "b", "c", "d", "e")
    assert (run(1), len(ids_in("out.parquet"))) == (0, 5)


def test_a_preview_goes_on_past_a_row_that_is_left_out():
    write("a", "bad", "c", "d")
    api.run(loud, input="in.csv", output="out.parquet", limit=3, max_failed=1, workers=0)
    assert ids_in("out.parquet") == ["r0", "r2"]
    with pytest.raises(InputError, match="no whole number"):
        loud(input="in.csv", max_failed=-1)
