"""A file as people save it reads like a clean one, or is refused with the cause."""

import csv
import gzip
import io
import json
import re

import openpyxl
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from batchmill.storage.inputs import delimited as delimited_module
from batchmill.storage.inputs import json_values, text
from batchmill.storage.inputs.columns import Stretch
from batchmill.storage.inputs.tables import TableFile
from batchmill.tasks import Column, InputError, Record, read_lines, read_table, read_text

COLUMNS = [Column("caption", "--text-column"), Column("clip_id", "--id-column")]
ROWS = [["A café, “busy”.", "007"], ['Two\nlines; "quoted"', "NA"]]
CELLS = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=12).map(
    "x{}".format
)
TABLES = st.lists(st.lists(CELLS, min_size=2, max_size=2), min_size=1, max_size=5)


def read(file, encoding=None):
    return [list(row.values) for row in read_table(file, COLUMNS, encoding)]


def delimited(rows, header=("caption", "clip_id"), **dialect):
    csv.writer(buffer := io.StringIO(), **dialect).writerows([header, *rows])
    return buffer.getvalue()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


@given(
    rows=TABLES,
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    above=st.sampled_from(["", "sep={}\r\n", "Our captions\r\n\r\n", "caption{0}{0}\r\n"]),
    header=st.sampled_from([("caption", "clip_id"), (" Caption ", "CLIP ID")]),
    below=st.sampled_from(["", "\r\n", "{}\r\n"]),
    packed=st.booleans(),
)
def test_any_delimited_table_reads_back(
    folder, rows, separator, quoting, encoding, above, header, below, packed
):
    body = delimited(rows, header, delimiter=separator, quoting=quoting)
    content = (above.format(separator) + body + below.format(separator)).encode(encoding)
    file = folder / ("table.csv" + ".gz" * packed)
    file.write_bytes(gzip.compress(content) if packed else content)
    assert read(file) == rows


@given(rows=TABLES, chunk=st.integers(1, 400), as_lines=st.booleans(), escaped=st.booleans())
def test_any_json_reads_back_whole_or_streamed(folder, rows, chunk, as_lines, escaped):
    items = [
        {"n": 1.5e10, "clip_id": id_, "caption": caption, "more": [None]} for caption, id_ in rows
    ]
    lines = "\r\n".join(json.dumps(item, ensure_ascii=escaped) for item in items)
    (folder / "t.json").write_text(
        lines if as_lines else json.dumps(items, indent=1, ensure_ascii=escaped)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_values, "_SMALL_CHARS", chunk)
        assert read(folder / "t.json") == rows


@given(
    st.lists(st.text("ab \u2028\x85\x0b\x0c\x1cé", max_size=5), min_size=1),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_only_line_breaks_end_a_line(folder, lines, ending):
    (folder / "t.txt").write_bytes("".join(line + ending for line in lines).encode("utf-16"))
    assert list(read_lines(folder / "t.txt")) == lines


def test_parquet_xlsx_and_windows_text_keep_text_as_text(tmp_path):
    pd.DataFrame(ROWS, columns=["Caption", "clip id"]).to_parquet(tmp_path / "t.parquet")
    book = openpyxl.Workbook()
    for row in [["A title"], [], ["caption", "clip_id"], [ROWS[0][0], 7], [], ROWS[1]]:
        book.active.append(row)
    book.active["B4"].number_format = "000"
    book.create_sheet("Notes", 0).append(["Read me"])
    book.save(tmp_path / "t.xlsx")
    (tmp_path / "western.csv").write_bytes(delimited(ROWS).encode("cp1252"))
    (tmp_path / "unicode.txt").write_bytes(delimited(ROWS, delimiter="\t").encode("utf-16"))
    for file in tmp_path.iterdir():
        assert read(file) == ROWS, file


def test_a_named_encoding_overrides_the_guess(tmp_path):
    (tmp_path / "t.csv").write_bytes(delimited([["café", "1"]]).encode("mac_roman"))
    assert read(tmp_path / "t.csv", "mac_roman") == [["café", "1"]]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("t.csv", b"text,clip_id\na,1\n", r"\(it has: text, clip_id\).*--text-column"),
        ("t.csv", b"caption,caption,clip_id\n", "2 columns"),
        ("t.csv", b'caption,clip_id\na,1\n"open,2\nb,3\n', "line 3: a quoted cell"),
        ("t.csv.gz", gzip.compress(b"caption,clip_id\n" * 99)[:-9], "damaged gzip"),
        ("t.json", b'[{"caption": "a", "clip_id": 1},\n{"caption"', "line 2: malformed"),
        ("t.json", b"[" * 200_000, "nested too deeply"),
        ("t.parquet", b"PAR1 cut off", "not a whole Parquet"),
        ("t.xlsx", b"PK\x03\x04 cut off", "not a whole .xlsx"),
        ("t.xls", b"\xd0\xcf\x11\xe0", "Save it as"),
        ("t.fa", b"ACGT\n", "line 1: FASTA"),
    ],
    ids=range(10),
)
def test_what_cannot_be_read_is_refused_with_its_cause(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=words):
        read(tmp_path / name)


def test_a_row_with_a_stray_separator_is_flagged_not_misread(tmp_path):
    (tmp_path / "t.csv").write_text("clip_id,caption\n1,rain, then hail\n")
    (row,) = read_table(tmp_path / "t.csv", COLUMNS)
    assert "3 cells" in row.problem


@pytest.mark.parametrize(
    "start", ["t.csv:segment_id,caption\n1,", 't.json:[{"caption": "', "t.txt:"]
)
def test_an_endless_record_is_refused_under_a_memory_cap(mill, start):
    name, _, head = start.partition(":")
    block = gzip.compress(b"a" * text.MAX_RECORD_CHARS, 1)
    (mill.folder / f"{name}.gz").write_bytes(gzip.compress(head.encode()) + block * 24)
    capped = ["sh", "-c", 'ulimit -v 1200000; exec batchmill "$@"', "-"]
    ran = mill.spawn(
        *capped,
        "plan",
        "t5-encode",
        "--input",
        f"{name}.gz",
        "--output",
        "out",
        OPENBLAS_NUM_THREADS="1",
    )
    assert re.search("longer than|times its size", ran.finish(2).err)


@given(
    st.lists(
        st.sampled_from(
            ["a,1", "b c,2", ",3", ",", "", '"q\n,",4', "x,5,6", "caption,clip_id", "y"]
        ),
        max_size=50,
    ),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(1, 30),
    st.integers(0, 60),
)
@example(lines=[], ending="\r\n", size=2, plain=33)  # A block ends between CR and LF.
def test_blocks_hold_the_same_rows(folder, lines, ending, size, plain):
    (folder / "b.csv").write_text(
        ending.join(["caption,clip_id", *["p,0"] * plain, *lines]), newline=""
    )
    found = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited_module, "_BLOCK_CHARS", size)
        for item in TableFile(folder / "b.csv").stretches(COLUMNS):
            is_block = isinstance(item, Stretch)
            rows = (
                enumerate(zip(*item.columns, strict=True), item.first_line)
                if is_block
                else [item[:2]]
            )
            found += [(line, list(values)) for line, values in rows]
    assert found == [row[:2] for row in read_table(folder / "b.csv", COLUMNS)]


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("t.csv", ",text,kind\n0,Hello,text\n1,Bye,image\n", ["Hello", "Bye"]),
        (
            "t.tsv",
            "id\ttext\n1\tWe take audio, text, and video\n",
            ["We take audio, text, and video"],
        ),
        ("t.csv", 'text\nA\n""\n\nB\n', ["A", "", "B"]),
        ("t.txt", "text\nA\n", ["A"]),
        ("t.fasta.txt", ">one\nACGTACGT\nAC\n", ["ACGTACGTAC"]),
    ],
)
def test_data_is_not_taken_for_a_header_nor_a_header_for_data(tmp_path, name, content, texts):
    (tmp_path / name).write_text(content)
    assert [
        row.values[0] for row in read_table(tmp_path / name, [Column("text", "--text-column")])
    ] == texts


def test_a_path_may_be_given_as_text(tmp_path):
    (file := tmp_path / "notes.txt").write_text("a\nb\n")
    assert (read_text(str(file)), list(read_lines(str(file)))) == ("a\nb\n", ["a", "b"])
    assert Record.of_file(str(file)) == Record.of_file(file)
