"""SQL tables as inputs and outputs. What they hold is read with the drivers alone."""

import csv
import datetime
import decimal
import json
import signal

import pyarrow.parquet
import pytest
import sql_tasks
from databases import Database
from harness import SHORT_LEASE
from services import wait_until
from sql_tasks import length, loud, roll, typed, words

from batchmill import api
from batchmill.common.failpoints import Failpoint
from batchmill.storage.sql.address import SqlTable
from batchmill.tasks import InputError, Join

LOUD = f"{sql_tasks.__file__}:loud"
TEXTS = {f"r{n}": f"text {n}" for n in range(6)}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(mill, monkeypatch):
    monkeypatch.chdir(mill.folder)


def write(texts, name="in.csv"):
    with open(name, "w", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *texts.items()])
    return name


def run(kind, database, texts=None, *, code=0, table="t", **arguments):
    given = {"input": "in.csv" if texts is None else write(texts), "shard_size": 2}
    job = api.run(kind, workers=0, **given | {"output": f"{database.url}#{table}"} | arguments)
    assert job.outcome.exit_code == code, job.outcome.why
    return job


def command_for(database):
    return ["run", LOUD, "--input", write(TEXTS), "--output", f"{database.url}#t", "--workers", 0]


def as_a_loop(texts, end=""):
    return {id_: {"text": text, "loud": text.upper() + end} for id_, text in texts.items()}


def test_a_table_follows_its_input_and_only_changed_rows_are_written(database):
    run(loud, database, TEXTS)
    assert database.rows("t") == as_a_loop(TEXTS)
    database.log_changes("t")
    edited = {"new": "first"} | {k: v for k, v in TEXTS.items() if k != "r4"} | {"r1": "other"}
    job = run(loud, database, edited)
    assert (job.outcome.computed, database.changed()) == (2, ["new", "r1", "r4"])
    assert database.rows("t") == as_a_loop(edited)
    assert job.results().notes[f"rows deleted from {database.url}#t"] == 1
    assert job.outcome.output == f"{database.url}#t"
    run(loud, database)
    assert database.changed() == []
    run(loud, database, edited | {"r2": "bad"}, code=1)
    assert database.changed() == ["r2"]


def test_a_dropped_or_emptied_table_comes_back_with_the_same_random_results(database):
    run(roll, database, TEXTS)
    first = database.rows("t")
    edits = ["UPDATE t SET roll = 0"] * database.is_postgres
    for damage in ["DROP TABLE t", "DELETE FROM t WHERE id = 'r3'", *edits]:
        database(damage)
        assert run(roll, database).outcome.computed == 0
        assert database.rows("t") == first


def test_verify_finds_edits_and_repairs_them_without_computing(mill, database):
    command = ["run", LOUD, "--input", write(TEXTS), "--output", f"{database.url}#t"]
    mill(*command)
    mill("verify")
    database("UPDATE t SET loud = 'x' WHERE id = 'r1'", "UPDATE t SET id = 'mine' WHERE id = 'r2'")
    found = mill("verify", code=1).text
    assert '"r1" has changed' in found and '"r2" is missing' in found
    assert "0 records computed again" in mill("verify", "--repair").text
    assert database.rows("t") == as_a_loop(TEXTS | {"mine": "text 2"})
    database("DROP TABLE t")
    assert "missing" in mill("verify", code=1).text


def test_a_mass_removal_is_asked_about(database):
    run(loud, database, TEXTS)
    with pytest.raises(InputError, match="5 of the input's 6 rows have left"):
        run(loud, database, {"r0": "text 0"})
    assert len(database.rows("t")) == 6
    run(loud, database, prune=True)
    assert database.rows("t") == as_a_loop({"r0": "text 0"})


def test_a_table_of_the_users_needs_adopt_and_keeps_what_is_theirs(database):
    database(
        "CREATE TABLE t (id varchar(9) PRIMARY KEY, note text NOT NULL DEFAULT 'n', loud text)",
        "CREATE INDEX by_note ON t (note)",
        "INSERT INTO t VALUES ('r0', 'mine', 'old'), ('theirs', 'mine', 'stays')",
    )
    with pytest.raises(InputError, match="batchmill did not make it"):
        run(loud, database, TEXTS, overwrite=True)
    run(loud, database, adopt=True)
    job = run(loud, database, keep_columns=["source_id"])
    rows = database.rows("t")
    assert rows["r0"] == {"note": "mine", "loud": "TEXT 0", "source_id": "r0"}
    assert rows["theirs"]["loud"] == "stays" and len(rows) == 7
    assert job.outcome.computed == 0 and 1 in job.results().notes.values()
    database("DROP INDEX by_note")


def test_another_ledger_must_adopt_and_then_deletes_what_the_first_wrote(database, tmp_path):
    run(loud, database, TEXTS)
    other = {"ledger": tmp_path / "other.sqlite", "store": tmp_path / "elsewhere"}
    with pytest.raises(InputError, match="another ledger"):
        run(loud, database, {"r0": "x"}, **other)
    run(loud, database, adopt=True, **other)
    assert database.rows("t") == as_a_loop({"r0": "x"})


def test_adopting_another_ledgers_table_compares_its_cells(database, tmp_path):
    store = {"store": tmp_path / "store"}
    run(loud, database, TEXTS, **store)
    database("UPDATE t SET loud = 'edited'")
    run(loud, database, adopt=True, ledger=tmp_path / "other.sqlite", **store)
    assert database.rows("t") == as_a_loop(TEXTS)


def test_cells_get_the_types_of_the_database(database):
    run(typed, database, {"a": "four"})
    row = database.rows("t")["a"]
    assert database.vector(row.pop("vector")).tolist() == [4, 4, 4]
    nested = {"place": [0.1, 1e-50], "about": {"tags": ["four"]}}
    others = {
        "price": decimal.Decimal("1.10"),
        "hash": 2**63 + 1,
        "day": datetime.date(2024, 2, 29),
    }
    if not database.is_postgres:
        row |= {name: json.loads(row[name]) for name in nested}
        others = {name: str(cell) for name, cell in others.items()}
    plain = {"text": "four", "is_long": True, "raw": b"\x00\xff", "nothing": None}
    assert row == nested | others | plain
    assert not api.job().verify().damaged


def test_names_and_values_are_never_taken_for_sql(database, tmp_path):
    name, text = 'a"; DROP TABLE x; -- %s :b ?', "'); DROP TABLE x; --\\\t\n"
    (tmp_path / "in.jsonl").write_text(json.dumps({"id": text, "text": text, name: text}))
    database("CREATE TABLE x (n int)")
    run(loud, database, input="in.jsonl", table=name)
    quoted = '"' + name.replace('"', '""') + '"'
    assert database.rows(quoted) == {text: {"text": text, name: text, "loud": text.upper()}}
    api.run(loud, input=f"{database.url}#{name}", output="back.jsonl", workers=0)
    assert json.loads((tmp_path / "back.jsonl").read_text())[name] == text
    (tmp_path / "in.jsonl").write_text(json.dumps({"id": "b", "text": "b", name: "b"}))
    run(loud, database, input="in.jsonl", table=name, prune=True)
    assert list(database.rows(quoted)) == ["b"] and database("SELECT * FROM x") == []


def test_versions_go_back_and_a_trial_leaves_the_table_alone(database, tmp_path):
    output = f"{database.url}#t"
    run(loud, database, TEXTS)
    api.try_sample(loud, input="in.csv", output=output, end="?", workers=0)
    with pytest.raises(InputError, match=f"in {output} were made with another --end"):
        run(loud, database, end="!")
    assert database.rows("t") == as_a_loop(TEXTS)
    run(loud, database, end="!", overwrite=True)
    assert database.rows("t") == as_a_loop(TEXTS, "!")
    assert api.diff(output, 1, 3).changed == 6 and len(api.show(output).rows) == 6
    api.restore(output, 1)
    assert database.rows("t") == as_a_loop(TEXTS)
    assert run(loud, database, store=tmp_path / "shared").outcome.computed == 0
    assert list((tmp_path / "shared").rglob("part-*")) and run(loud, database).outcome.computed == 0


def chain(database, texts):
    pieces = words(input=write(texts), output="pieces.parquet")
    return length(input=pieces, output=f"{database.url}#t", shard_size=2)


def test_a_reader_never_sees_half_a_document(database):
    api.run(chain(database, {"a": "one two three", "b": "four"}), workers=0)
    before, seen = database.rows("t"), []
    assert before["a#2"] == {
        "text": "one two three",
        "word": "three",
        "source_id": "a",
        "length": 5,
    }
    with Failpoint.BEFORE_COMMIT.calling(lambda: seen.append(database.rows("t"))):
        api.run(chain(database, {"a": "uno dos tres cuatro cinco", "b": "four"}), workers=0)
    after = database.rows("t")
    assert len(after) == 6 and len(seen) > 3 and all(rows in (before, after) for rows in seen)


def test_any_step_reaches_a_table_through_join(database):
    step = loud(input=write(TEXTS), output="loud.csv")
    api.run(Join(input=[step], output=f"{database.url}#t"), workers=0)
    assert database.rows("t") == as_a_loop(TEXTS)


@pytest.mark.parametrize("moment", ["BEFORE_SQL_LOCK", "BEFORE_SQL_COMMIT", "BEFORE_COMMIT"])
def test_after_a_kill_the_same_command_makes_the_table_right(mill, database, moment):
    command = command_for(database)
    mill(*command)
    write(edited := TEXTS | {"r1": "other", "new": "row"})
    mill.start(*command, **{f"BATCHMILL_KILL_{moment}": "1"}).finish(-signal.SIGKILL)
    assert database.rows("t") == as_a_loop(TEXTS)
    mill(*command)
    assert database.rows("t") == as_a_loop(edited)


def test_a_late_worker_writes_no_old_rows(mill, database):
    command = command_for(database)
    edited, overtaken = TEXTS | {"r1": "newer"}, []

    def overtake():
        if not overtaken:
            mill("cancel")
            write(edited)
            overtaken.append(mill(*command))

    with Failpoint.BEFORE_SQL_LOCK.calling(overtake):
        run(loud, database, shard_size=2048)
    assert overtaken and database.rows("t") == as_a_loop(edited)


def test_a_password_is_neither_stored_nor_shown_and_workers_need_their_own(cluster, pgvector):
    database, password = Database(pgvector.new_database()), "p@ss#w0rd-of-guest"
    if not database("SELECT 1 FROM pg_roles WHERE rolname = 'guest'"):
        database(f"CREATE USER guest SUPERUSER PASSWORD '{password}'")
    url = database.url.replace("mill@", "guest:p%40ss%23w0rd-of-guest@")
    arguments = [LOUD, "--input", write(TEXTS), "--output", f"{url}#t"]
    cluster("run", *arguments)
    write(edited := TEXTS | {"r1": "other"})
    cluster("enqueue", *arguments)
    lacking = cluster.worker(BATCHMILL_TASKS=LOUD, **SHORT_LEASE)
    assert "PGPASSWORD" in wait_until(lambda: cluster.job().status().faults)[0]
    lacking.kill()
    cluster.worker(BATCHMILL_TASKS=LOUD, PGPASSWORD=password)
    cluster("wait")
    assert database.rows("t") == as_a_loop(edited)
    cluster("report")
    files = [file for file in cluster.folder.rglob("*") if file.is_file()]
    assert not [file for file in files if b"w0rd-of" in file.read_bytes()]


def test_a_table_is_read_with_its_key_and_types(database, tmp_path):
    database(
        "CREATE TABLE s (no bigint PRIMARY KEY, text text, score real, raw bytea)",
        "INSERT INTO s VALUES (9007199254740993, '007', 0.5, NULL), (2, 'two', NULL, NULL)",
    )
    source = f"{database.url}#s"
    table = api.run(loud, input=source, output="out.parquet", workers=0).to_arrow()
    assert table.drop("raw").to_pylist() == [
        {"no": 2, "text": "two", "score": None, "loud": "TWO"},
        {"no": 9007199254740993, "text": "007", "score": 0.5, "loud": "007"},
    ]
    run(roll, database, input=source)
    first = database.rows("t")
    database("INSERT INTO s VALUES (1, 'one', 1, NULL)", "UPDATE s SET score = 3 WHERE no = 2")
    assert api.plan(roll, input=source, output=f"{database.url}#t").to_run == 1
    assert run(roll, database, input=source).outcome.computed == 1
    assert database.rows("t")[2] == first[2] | {"score": 3}
    assert len(list(tmp_path.rglob("rows.snapshots/*/*.parquet"))) == 1
    with pytest.raises(InputError, match="is the input"):
        run(loud, database, input=source, table="s", adopt=True)


def test_a_query_is_an_input_and_changes_nothing(mill, database):
    database(
        "CREATE TABLE s (a int, b text, text text, PRIMARY KEY (a, b))",
        "INSERT INTO s VALUES (1, 'x/y', '100%'), (2, 'z', 'none')",
    )
    query = "SELECT b AS id, text FROM s WHERE text LIKE '%0%' AND b <> ':b';"
    mill("run", LOUD, "--input", database.url, "--query", query, "--output", "q.parquet")
    assert pyarrow.parquet.read_table("q.parquet")["id"].to_pylist() == ["x/y"]
    run(loud, database, input=f"{database.url}#s")
    assert list(database.rows("t")) == ["1/x%2Fy", "2/z"]
    writing = "WITH one AS (SELECT 1) DELETE FROM s RETURNING *"
    mill.refuses("run", LOUD, "--input", database.url, "--query", writing, "--output", "w.csv")
    assert len(database("SELECT * FROM s")) == 2
    missing = mill.refuses("run", LOUD, "--input", f"{database.url}#nothing", "--output", "n.csv")
    assert "There is no table" in missing


@pytest.mark.parametrize(
    "url", ["postgresql://me:se#cret@host/db#t", "postgresql://me:se@cret@host/db#t", "sqlite://#t"]
)
def test_a_malformed_url_is_refused_without_its_password(url):
    with pytest.raises(InputError, match="malformed") as refusal:
        SqlTable.parse(url)
    assert "cret" not in str(refusal.value)


def test_a_table_that_a_query_or_a_view_reads_is_not_written_over(database):
    database("CREATE TABLE t (id int PRIMARY KEY, text text)", "CREATE VIEW v AS SELECT * FROM t")
    for given in [
        {"input": f"{database.url}#v"},
        {"input": database.url, "query": "SELECT * FROM T"},
    ]:
        with pytest.raises(InputError, match="is the input"):
            run(loud, database, adopt=True, **given)


def test_a_preview_of_another_version_deletes_no_row(database):
    run(loud, database, TEXTS)
    run(loud, database, end="!", overwrite=True, limit=1)
    assert database.rows("t") == as_a_loop(TEXTS)
    run(loud, database, end="!", overwrite=True)
    assert database.rows("t") == as_a_loop(TEXTS, "!")
