"""The pure functions that work on whole columns, each beside a loop that says what it should do."""

import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from batchmill.common import chunk_size
from batchmill.scheduler.chains.rows import (
    ONE_ROW,
    Endings,
    ListedRows,
    RowState,
    SectionRows,
    Shape,
    as_objects,
)
from batchmill.scheduler.chains.sections import CHUNKS_PER_SECTION, cut
from batchmill.scheduler.diff.verdicts import InputHashes, RowVerdict, Standing, Stored, compare
from batchmill.storage import cells, hashing
from batchmill.storage.formats.flat_parts import (
    FEWEST_PARTS,
    exact_columns,
    flat_columns,
    pack_columns,
    unpack_columns,
)
from batchmill.storage.hashing import HashIndex, hashes_of, paired

ROWS = st.lists(st.tuples(st.sampled_from("abcdefgh"), st.sampled_from("xy")), max_size=8)


def hashes(rows):
    return [hashes_of([row[field] for row in rows]) for field in (0, 1)]


@given(
    now=ROWS, before=ROWS, results=ROWS, met=ROWS, pending=st.integers(0, 9), intact=st.booleans()
)
def test_a_row_is_taken_by_column_only_where_nothing_is_in_doubt(
    now, before, results, met, pending, intact
):
    def standing(row):
        if row in results:
            return Standing.OWN
        return Standing.DOUBTFUL if row[1] in dict(results).values() else Standing.NONE

    def expected(place, row):
        if [key for key, _ in now + met].count(row[0]) > 1:
            return RowVerdict.UNCLEAR
        if before[place : place + 1] == [row]:
            is_sound = place != pending and (intact or row in results)
            return RowVerdict.UNCHANGED if is_sound else RowVerdict.UNCLEAR
        if row in results:
            return RowVerdict.MOVED
        is_new = place >= len(before) and standing(row) == Standing.NONE
        return RowVerdict.NEW if is_new else RowVerdict.UNCLEAR

    places = np.arange(len(before))
    found = compare(
        InputHashes(np.arange(len(now)), *hashes(now)),
        Stored(places, paired(*hashes(before)), places != pending, places),
        HashIndex([hashes(met)[0]]),
        lambda: np.array(list(map(standing, now))),
        is_output_intact=intact,
    )
    assert found.tolist() == [expected(place, row) for place, row in enumerate(now)]


def test_an_inserted_row_changes_only_its_own_section():
    def sections(keys):
        return {keys[start:stop].tobytes() for start, stop in cut(keys)}

    keys, most = hashes_of(list(map(str, range(500_000)))), CHUNKS_PER_SECTION * chunk_size.ROWS
    edges = cut(keys)
    assert [start for start, _ in edges] + [len(keys)] == [0] + [stop for _, stop in edges]
    assert all(most // 2 <= stop - start <= most for start, stop in edges[:-1])
    for place in (0, 123_456, len(keys)):
        assert len(sections(np.insert(keys, place, 7)) - sections(keys)) == 1
    assert cut(keys[:200_000])[:-1] == [edge for edge in edges if edge[1] < 200_000]


RESULTS = st.sampled_from([ONE_ROW, 0, 1, 3, RowState.WAITING.name, RowState.BLOCKED.name])


def through(rows, number, results):
    counts = [result if isinstance(result, int) else ONE_ROW for result in results]
    states = [RowState[result] if isinstance(result, str) else 0 for result in results]
    ids = [[f"{number}.{p}#{n}" for n in range(c)] or None for p, c in enumerate(counts)]
    ones = np.ones(len(rows), np.uint64)
    endings = Endings(np.array(states, np.uint8), as_objects(results), ones, ones.astype(int))
    shape = Shape(np.array(counts, int), as_objects(ids), np.full(len(rows), False))
    return rows.through(number, "step", endings, shape)


@given(length=st.integers(0, 5), data=st.data())
def test_rows_pass_through_steps_as_in_a_loop_and_come_back_from_the_ledger(length, data):
    rows, expected = (
        SectionRows.of_input(length),
        [(n, None, RowState.READY) for n in range(length)],
    )
    for number in (1, 2):
        results = data.draw(st.lists(RESULTS, min_size=len(rows), max_size=len(rows)))
        made = []
        for place, ((origin, id_, state), result) in enumerate(zip(expected, results, strict=True)):
            if state != RowState.READY or result == ONE_ROW:
                made.append((origin, id_, state))
            elif isinstance(result, str):
                made.append((origin, id_, RowState[result]))
            else:
                pieces = [(origin, f"{number}.{place}#{n}", state) for n in range(result)]
                made += pieces or [(origin, id_, RowState.DROPPED)]
        expected, derived = made, through(rows, number, results)
        rows = ListedRows.unpacked(ListedRows(derived, derived.lineages).packed()).rows
        assert list(zip(rows.origins, rows.ids, rows.states, strict=True)) == expected
        assert all(np.array_equal(rows.links[n], link) for n, link in derived.links.items())
        assert ((rows.lineages == 0) == (rows.states == RowState.WAITING)).all()


CELLS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(max_size=4),
    st.sampled_from(["2020-01-01", "1", "\n", "\0", [1], {"a": 1}, b"x", 2**53 + 1, 2**63, 0.1]),
)
MADE = st.dictionaries(st.sampled_from(["a", "b", "$"]), CELLS, max_size=2)


@settings(max_examples=500)
@given(usual=MADE, other=MADE | st.lists(MADE, max_size=1), keeps_names=st.booleans())
def test_flat_columns_are_what_the_cells_would_give_or_nothing(usual, other, keeps_names):
    if keeps_names and isinstance(other, dict):
        other = usual | dict(zip(usual, other.values(), strict=False))
    rows = [usual] * FEWEST_PARTS + [other]
    if columns := flat_columns(list(map(cells.dumps, rows))):
        assert list(columns) == list(usual) and other.keys() == usual.keys()
        for name, column in columns.items():
            wanted = pa.array([row[name] for row in rows])
            assert repr(column.to_pylist()) == repr(wanted.to_pylist())


@settings(max_examples=300)
@given(usual=MADE, other=MADE)
def test_exact_columns_give_the_very_cells_or_nothing(usual, other):
    rows = [usual, usual | dict(zip(usual, other.values(), strict=False))]
    if columns := exact_columns(list(map(cells.dumps, rows))):
        assert repr(pa.table(unpack_columns(pack_columns(columns))).to_pylist()) == repr(rows)


def test_plain_cells_become_flat_columns():
    parts = [cells.dumps({"n": n, "x": n / 7, "s": "2020-01-01", "b": True}) for n in range(99)]
    assert pa.table(flat_columns(parts)).to_pylist() == list(map(cells.loads, parts))
    assert exact_columns(parts[1:7]) and not exact_columns([b'{"x":0.5}', b'{"x":1}'])


def test_hashes_that_are_sought_in_order_are_found_as_any_others():
    random = np.random.default_rng(0)
    known = random.integers(0, 40_000, 20_000).astype(np.uint64)  # Many come twice.
    index = HashIndex([known[:15_000]])
    index.add(known[15_000:])
    sought = np.concatenate([known[9_000:], np.arange(500, dtype=np.uint64), known[:5_000]])
    firsts = {hash_: number for number, hash_ in reversed(list(enumerate(known.tolist())))}
    assert index.find(sought).tolist() == [firsts.get(h, -1) for h in sought.tolist()]


def test_hashes_that_the_index_sorts_alike_are_told_apart():
    inverse = pow(int(hashing._ODD_MULTIPLIER), -1, 1 << 64)
    alike = np.array([n * inverse % (1 << 64) for n in (5, 3, 5, 4, 1, 2)], np.uint64)
    assert HashIndex([alike[:5]]).find(alike).tolist() == [0, 1, 0, 3, 4, -1]
