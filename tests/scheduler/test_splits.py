"""Rows that are split into pieces, alone and in chains, and a row's own result in a chain."""

import json
import random
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from chain_tasks import clean, cut, double, draw, loud, rows_in

from batchmill import api
from batchmill.common import chunk_size
from batchmill.scheduler.chains import step_table
from batchmill.scheduler.chains.join import are_related, related_pairs
from batchmill.tasks import InputError, Join, task


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(mill, monkeypatch):
    monkeypatch.chdir(mill.folder)
    monkeypatch.setattr(chunk_size, "ROWS", 4)


def write(texts, **columns):
    rows = (json.dumps({"id": id_, "text": text, **columns}) for id_, text in texts.items())
    Path("rows.jsonl").write_text("\n".join(rows))


def run(last, code=0):
    job = api.run(last, workers=0)
    assert job.outcome.exit_code == code, (job.outcome.why, list(job.failures()))
    return job


def columns(output, *names):
    return sorted(tuple(row[name] for name in names) for row in rows_in(Path(output)))


@task
def words(text):
    return [{"word": word} for word in text.split()] if " " in text else {"word": text}


@task
def letters(word):
    return [{"letter": letter} for letter in word]


@task
def origin(source_id):
    return {"origin": source_id.upper()}


@pytest.mark.parametrize("output", ["out.parquet", "out.jsonl"])
def test_a_table_names_the_row_that_each_piece_came_from(output):
    write({"a": "p q", "b": "r"})
    run(words(input="rows.jsonl", output=output))
    assert columns(output, "id", "source_id") == [("a#0", "a"), ("a#1", "a"), ("b", "b")]
    write({"a": "p q"}, source_id="the web")
    run(words(input="rows.jsonl", output=output))
    assert columns(output, "id", "source_id") == [("a#0", "the web"), ("a#1", "the web")]


@task
def priced(price: float):
    return {"amount": price}


def test_a_later_step_judges_a_number_by_all_the_rows_that_it_is_shown(monkeypatch):
    monkeypatch.setattr(step_table, "_ROWS_IN_CACHE", 2)
    prices = {"a": "1.200", "b": "7", "c": "3,5", "d": "8", "e": "9"}
    rows = (json.dumps({"id": id_, "text": "", "price": price}) for id_, price in prices.items())
    Path("rows.jsonl").write_text("\n".join(rows))
    run(first := draw(input="rows.jsonl", output="drawn"))
    job = api.run(priced(input=first, output="out.jsonl"), workers=0, max_failed=1)
    assert [(each.key, "may mean" in each.error) for each in job.failures()] == [("a", True)]
    assert columns("out.jsonl", "id", "amount") == [("b", 7), ("c", 3.5), ("d", 8), ("e", 9)]


@task
def credits_some(text):
    return [{"word": word} for word in text.split()] if " " in text else {"source_id": "the web"}


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
@pytest.mark.parametrize("splits_later", [False, True])
def test_a_source_id_that_some_rows_return_leaves_the_others_their_own(suffix, splits_later):
    write({"a": "p q", "b": "r", **{f"c{n}": "s" for n in range(40)}, "d": "t u"})
    first = draw(input="rows.jsonl", output="drawn") if splits_later else "rows.jsonl"
    split = credits_some(input=first, output=f"split.{suffix}")
    run(origin(input=split, output=f"origins.{suffix}"))
    expected = [("a#0", "a"), ("a#1", "a"), ("b", "the web"), ("d#0", "d"), ("d#1", "d")]
    expected = sorted([*expected, *((f"c{n}", "the web") for n in range(40))])
    for output in (f"split.{suffix}", f"origins.{suffix}"):
        assert columns(output, "id", "source_id") == expected
    assert columns(f"origins.{suffix}", "id", "origin") == [(i, s.upper()) for i, s in expected]
    assert not api.job().verify().damaged


@task
def renames_some(text):
    return [{"word": word} for word in text.split()] if " " in text else {"id": 7, "word": text}


@task
def renames(id):
    return {"id": f"new {id}"}


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_a_row_keeps_its_new_id_although_another_is_split(suffix):
    write({"a": "p q", "b": "r"})
    run(draw(input=renames_some(input="rows.jsonl", output=f"1.{suffix}"), output=f"2.{suffix}"))
    for output in (f"1.{suffix}", f"2.{suffix}"):
        assert columns(output, "id", "source_id") == [("7", "b"), ("a#0", "a"), ("a#1", "a")]


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_the_pieces_of_a_row_with_a_new_id_name_the_inputs_row(suffix):
    write({"a": "p q"})
    split = words(input=renames(input="rows.jsonl", output=f"1.{suffix}"), output=f"2.{suffix}")
    run(origin(input=split, output=f"3.{suffix}"))
    assert "source_id" not in rows_in(Path(f"1.{suffix}"))[0]
    for output in (f"2.{suffix}", f"3.{suffix}"):
        assert columns(output, "id", "source_id") == [("new a#0", "a"), ("new a#1", "a")]


def test_a_later_split_gives_a_source_id_to_the_rows_that_have_none():
    @task
    def credits(text):
        return {"source_id": "the web"} if text == "r" else {}

    write({"a": "p q", "b": "r"})
    run(words(input=credits(input="rows.jsonl", output="1.jsonl"), output="2.jsonl"))
    assert columns("2.jsonl", "id", "source_id") == [("a#0", "a"), ("a#1", "a"), ("b", "the web")]


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_a_later_split_spares_a_column_id_that_does_not_name_the_rows(suffix):
    @task
    def sees(id):
        return {"seen": id}

    write({"mine": "pq r"}, key="k")
    first = words(input="rows.jsonl", output=f"1.{suffix}", id_column="key")
    run(sees(input=letters(input=first, output=f"2.{suffix}"), output=f"3.{suffix}"))
    expected = [(key, "mine", "k") for key in ("k#0#0", "k#0#1", "k#1#0")]
    for output in (f"2.{suffix}", f"3.{suffix}"):
        assert columns(output, "key", "id", "source_id") == expected
    assert columns(f"3.{suffix}", "seen") == [("mine",)] * 3


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_rows_beside_a_later_steps_pieces_have_their_ids_too(suffix):
    Path("rows.csv").write_text("key,text\na,p q\nb,r\n")
    first = draw(input="rows.csv", output=f"1.{suffix}", id_column="key")
    run(origin(input=words(input=first, output=f"2.{suffix}"), output=f"3.{suffix}"))
    for output in (f"2.{suffix}", f"3.{suffix}"):
        assert columns(output, "key", "id") == [("a", "a#0"), ("a", "a#1"), ("b", "b")]


@pytest.mark.parametrize("output", ["out", "out/{id}.json"])
@pytest.mark.parametrize(("header", "old_ids"), [("id", ["a", "b"]), ("name", ["1", "2"])])
def test_another_id_column_leaves_no_row_under_its_old_id(output, header, old_ids):
    def ids_after(prune=False, **options):
        job = api.run(draw(input="rows.csv", output=output, **options), workers=0, prune=prune)
        assert job.outcome.exit_code == 0
        files = sorted(file.stem for file in Path("out").glob("*.json"))
        return files or [str(id_) for (id_,) in columns("out", "id")]

    Path("rows.csv").write_text(f"{header},key,text\na,ka,p\nb,kb,q\n")
    assert ids_after() == old_ids
    with pytest.raises(InputError, match="--prune"):
        ids_after(id_column="key")
    assert ids_after(id_column="key", prune=True) == ["ka", "kb"]
    assert ids_after(prune=True) == old_ids


def test_an_inputs_own_source_id_is_kept_even_where_it_is_null():
    write({"a": "p q"}, source_id=None)
    run(words(input="rows.jsonl", output="words", keep_columns=["source_id"]))
    assert columns("words", "id", "source_id") == [("a#0", None), ("a#1", None)]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_split_changes_no_cell_but_the_ids_of_its_pieces(suffix):
    rows = [("a", "1", "p"), ("a", "2", "q"), ("b", "3", "r s")]
    Path("rows.csv").write_text("key,id,text\n" + "\n".join(map(",".join, rows)))
    first = words(input="rows.csv", output=f"words.{suffix}", id_column="key")
    run(draw(input=first, output=f"drawn.{suffix}"))
    expected = [("a", "1", "a"), ("a", "2", "a"), ("b#0", "3", "b"), ("b#1", "3", "b")]
    for output in (f"words.{suffix}", f"drawn.{suffix}"):
        assert columns(output, "key", "id", "source_id") == expected


def test_later_steps_read_and_keep_the_source_id_through_two_splits():
    write({"a": "pq r"})
    first = words(input="rows.jsonl", output="words", keep_columns=["source_id"])
    second = letters(input=first, output="letters.parquet")
    third = origin(input=second, output="origins", keep_columns=["source_id"])
    run(Join(input=[third], output="all.parquet"))
    assert columns("words", "id", "source_id") == [("a#0", "a"), ("a#1", "a")]
    ids = ["a#0#0", "a#0#1", "a#1#0"]
    assert columns("letters.parquet", "id", "source_id") == [(id_, "a") for id_ in ids]
    for output in ("origins", "all.parquet"):
        assert columns(output, "id", "source_id", "origin") == [(id_, "a", "A") for id_ in ids]


@pytest.mark.parametrize("output", ["out.parquet", "shards"])
@pytest.mark.parametrize("comes_later", [False, True])
def test_a_piece_never_gets_the_id_of_another_row(output, comes_later):
    split = words(input="rows.jsonl", output=output, shard_size=2)
    texts = {"a": "p q", "a#2": "free", "b": "whole", "b#0": "free"}
    if comes_later:
        write(texts)
        run(split)
    write(texts | {"a#1": "taken"})
    for _ in range(2):
        assert 'a piece of "a" would get the id "a#1"' in run(split, code=1).outcome.why
    write(texts | {"c": "taken"})
    assert run(split).outcome.computed == 0
    assert columns(output, "id") == [(id_,) for id_ in ["a#0", "a#1", "a#2", "b", "b#0", "c"]]


@pytest.mark.parametrize("output", ["loud", "loud.parquet"])
def test_a_piece_that_only_moves_keeps_its_result(output):
    pieces = cut(input=clean(input="rows.jsonl", output="clean"), output="pieces")
    last = loud(input=pieces, output=output)
    write({"d": "a|b|c|d|e", "e": "f|g"})
    run(last)
    write({"d": "new|a|b|c|d|e", "e": "g"})
    assert run(last).outcome.steps[-1].computed == 1
    of_d = [(f"d#{number}", said) for number, said in enumerate(["NEW", *"ABCDE"])]
    assert columns(output, "id", "loud") == [*of_d, ("e#0", "G")]


def test_a_join_does_not_leave_out_a_column_that_is_called_id():
    write({"a": "one"}, key="k")
    first = clean(input="rows.jsonl", output="clean", id_column="key")
    for output in ("all", "all/{id}.json"):
        with pytest.raises(InputError, match='needs that name for its "key"'):
            run(Join(input=[first], output=output))
    run(Join(input=[first], output="all.parquet"))
    assert columns("all.parquet", "id", "key", "clean") == [("a", "k", "one")]


@task
def saved(piece):
    return {"text": piece.encode()}


@task
def drawn_for(saved: bytes):
    return {"said": saved.decode(), "n": random.getrandbits(60)}


def draws_in(folder):
    return {file.stem: json.loads(file.read_text())["n"] for file in Path(folder).glob("*.json")}


def drawing_files(*, reads_files=False):
    pieces = cut(input=clean(input="rows.jsonl", output="clean"), output="pieces")
    if reads_files:
        return drawn_for(input=saved(input=pieces, output="texts/{id}.txt"), output="n/{id}.json")
    return draw(input=loud(input=pieces, output="loud"), output="n/{id}.json", text_column="loud")


@pytest.mark.parametrize("reads_files", [False, True])
def test_the_file_of_a_piece_that_only_moves_goes_with_it(reads_files):
    last = drawing_files(reads_files=reads_files)
    write({"d": "a|b|c|d|e", "e": "f|g", "f": "g"})
    run(last)
    old = draws_in("n")
    write({"d": "new|a|b|c|d|e", "e": "g", "f": "g", "g": "g"})
    assert run(last).outcome.steps[-1].computed == 2
    new = draws_in("n")
    kept = {f"d#{n + 1}": old[f"d#{n}"] for n in range(5)} | {"e#0": old["e#1"], "f#0": old["f#0"]}
    assert {id_: n for id_, n in new.items() if n in old.values()} == kept
    assert new.keys() - kept.keys() == {"d#0", "g#0"}
    assert not api.job().verify().damaged


def test_later_files_follow_rows_without_ids_to_their_new_numbers():
    last = draw(input=clean(input="rows.jsonl", output="clean"), output="n/{id}.json")
    found = []
    for texts in ("abcdefghij", "Zabcdefghij"):
        Path("rows.jsonl").write_text("".join(f'{{"text": "{text}"}}\n' for text in texts))
        computed = run(last).outcome.steps[-1].computed
        found.append({texts[int(id_) - 1]: n for id_, n in draws_in("n").items()})
    assert computed == 1 and found[0].items() < found[1].items()


def test_a_piece_that_moves_within_a_limit_keeps_its_file_and_takes_none_from_beyond():
    last = drawing_files()
    write({"d": "a|b", "e": "x"})
    run(last)
    old = draws_in("n")
    write({"d": "x|a|b", "e": "x"})
    api.run(last, workers=0, limit=1)
    run(last)
    new = draws_in("n")
    assert new.pop("d#0") not in old.values()
    assert new == {"d#1": old["d#0"], "d#2": old["d#1"], "e#0": old["e#0"]}


@pytest.mark.parametrize("output", ["named.parquet", "named", "named/{id}.json"])
@pytest.mark.parametrize("pure", [False, True])
def test_a_function_that_gets_a_path_takes_no_result_of_another_path(output, pure):
    @task(pure=pure)
    def named(saved: Path):
        return {"name": saved.name}

    pieces = cut(input=clean(input="rows.jsonl", output="clean"), output="pieces")
    last = named(input=saved(input=pieces, output="texts/{id}.txt"), output=output)
    for text in ("a|b", "x|a|b|a"):
        write({"d": text})
        run(last)
        files = [(f.stem, json.loads(f.read_text())["name"]) for f in Path().glob("named/*.json")]
        found = sorted(files) or columns(output, "id", "name")
        assert [name for _, name in found] == [f"{id_}.txt" for id_, _ in found]
        assert len(found) == len(text.split("|"))


@pytest.mark.parametrize("appends_again", [False, True])
def test_a_row_that_stays_by_append_keeps_its_file_from_an_equal_one(appends_again):
    last = drawing_files()
    write({"d": "a|b"})
    run(last)
    old = draws_in("n")
    write({"f": "c"})
    api.run(last, workers=0, append=True)
    write({"f": "c", "e": "b"})
    api.run(last, workers=0, append=appends_again)
    assert old.items() < draws_in("n").items() and len(set(draws_in("n").values())) == 4


@pytest.mark.parametrize("between", ["n.parquet", "n"])
def test_rows_with_equal_cells_each_carry_their_own_draw_on(between):
    last = double(input=draw(input="rows.jsonl", output=between), output="double.parquet")
    texts = {f"r{n}": f"prompt {n % 2}" for n in range(14)}
    for new in ({}, {"top": "prompt 1"}):
        write(new | texts)
        assert run(last).outcome.computed == 2 * len(new or texts)
        drawn = columns(between, "id", "n")
        assert len({n for _, n in drawn}) == len(new | texts)
        assert columns("double.parquet", "id", "n", "double") == [(i, n, 2 * n) for i, n in drawn]


def test_a_later_table_has_the_types_of_the_earlier_one():
    @task
    def measure(text):
        return {"hash": 2**63 + len(text), "hashes": [2**63], "none": None, "code": len(text)}

    write({f"r{n}": "x" * n for n in range(1, 7)})
    first = measure(input="rows.jsonl", output="a.parquet", as_text=["code"])
    run(draw(input=first, output="b.parquet"))
    assert pq.read_table("b.parquet").drop_columns("n") == pq.read_table("a.parquet")


def test_the_pairs_of_a_join_are_those_that_comparing_all_would_find():
    pick = random.Random(0)
    for _ in range(200):
        ours, theirs = (
            ["#".join(pick.choices(["1", "2", "12"], k=pick.randint(1, 3))) for _ in range(6)]
            for _ in range(2)
        )
        expected = [(a, b) for a in range(6) for b in range(6) if are_related(ours[a], theirs[b])]
        assert related_pairs(ours, theirs) == expected


@pytest.mark.parametrize("output", ["b", "b/{id}.json"])
def test_append_keeps_what_has_left_the_input_and_not_what_a_step_has_replaced(output):
    @task
    def pieces(text):
        return [{"word": word} for word in text.split()] if text != "one" else {"word": text}

    @task
    def upper(word):
        return {"upper": word.upper()}

    def ids_after(texts):
        write(texts)
        last = upper(input=pieces(input="rows.jsonl", output="a"), output=output)
        assert api.run(last, workers=0, append=True).outcome.exit_code == 0
        files = [file.stem for file in Path("b").glob("*.json")]
        found = sorted(files) or [id_ for (id_,) in columns("b", "id")]
        assert found == [id_ for (id_,) in columns("a", "id")]
        return found

    ids_after({"x": "p q r", "y": "s t", "z": "k l", "w": "one", "w#5": "one"})
    assert ids_after({"x": "new", "y": "", "w": "one"}) == ["w", "w#5", "x#0", "z#0", "z#1"]
    assert ids_after({"z": "one"}) == ["w", "w#5", "x#0", "z"]


@pytest.mark.parametrize("shard_size", [2, 100])
def test_integer_ids_become_text_in_shards_while_there_are_pieces_beside_them(shard_size):
    @task
    def upper(word):
        return {"upper": word.upper()}

    def ids_after(texts):
        write(dict(enumerate(texts)))
        first = words(input="rows.jsonl", output="a", shard_size=shard_size)
        job = run(upper(input=first, output="b", shard_size=shard_size))
        assert not job.verify().damaged
        assert columns("b", "id", "upper") == [
            (i, w.upper()) for i, w in columns("a", "id", "word")
        ]
        return [id_ for (id_,) in columns("b", "id")]

    assert ids_after(["p", "q", "r", "s"]) == [0, 1, 2, 3]
    assert ids_after(["p", "q", "r", "s t"]) == ["0", "1", "2", "3#0", "3#1"]
    assert ids_after(["p", "q", "r", "u"]) == [0, 1, 2, 3]
