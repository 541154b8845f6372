"""Compressed files, the layouts of JSON, tables without headers, and what is no table at all."""

import bz2
import gzip
import io
import json
import lzma
import math
import tarfile
import zipfile

import openpyxl
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
import random_models
from toy_tasks import ShoutLines

from batchmill import api
from batchmill.tasks import Column, InputError, read_lines, read_table
from batchmill.tasks.encoders.embed import Embed

TEXT, ID = Column("text", "--text-column"), Column("id", "--id-column", required=False)
ROWS = [["A dog.", "a"], ["Rain, then hail.", "b"]]
FRAME = pd.DataFrame(ROWS, columns=["text", "id"])
OBJECTS = FRAME.to_dict("records")


def read(tmp_path, name, content, columns=(TEXT, ID), **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [list(row.values) for row in read_table(tmp_path / name, columns, **options)]


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def workbook(rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return str(random_models.bert(tmp_path_factory.mktemp("bert"), tiny=True))


def embed(mill, bert, name, content, **options):
    (mill.folder / name).write_text(content)
    task = Embed(input=[mill.folder / name], output=mill.output, model=bert, **options)
    job = api.run(task, workers=0)
    return job, sorted(file.name.removesuffix(".npy") for file in mill.output.iterdir())


PACKERS = {
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
}


@pytest.mark.parametrize("packing", [*PACKERS, "zip"])
@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet", "xlsx"])
def test_a_compressed_table_reads_like_a_plain_one(tmp_path, kind, packing):
    content = {
        "csv": FRAME.to_csv(index=False).encode(),
        "jsonl": FRAME.to_json(orient="records", lines=True).encode(),
        "parquet": FRAME.to_parquet(),
        "xlsx": workbook([["text", "id"], *ROWS]),
    }[kind]
    if packing == "zip":
        name, packed = "t.zip", zipped({f"in/t.{kind}": content, "__MACOSX/in/._t": b"\0"})
    else:  # Two streams, as parallel packers write.
        name, packed = (
            f"t.{kind}.{packing}",
            b"".join(map(PACKERS[packing], (content[:9], content[9:]))),
        )
    assert read(tmp_path, name, packed) == ROWS
    with pytest.raises(InputError, match=r"is a damaged|is not a whole"):
        read(tmp_path, name, packed[:-12])


def test_a_binary_file_or_a_whole_archive_is_named_as_one(tmp_path):
    with tarfile.open(fileobj=(tar := io.BytesIO()), mode="w:gz") as archive:
        archive.add(__file__, "t.csv")
    FRAME.to_pickle(pickled := io.BytesIO())
    with pytest.raises(InputError, match="is a binary file") as error:
        read(tmp_path, "t.csv", pickled.getvalue())
    assert "--encoding" not in str(error.value)
    with pytest.raises(InputError, match=r"tar of tables \(such as t.csv\). Unpack it"):
        read(tmp_path, "t.tar.gz", tar.getvalue())
    with pytest.raises(InputError, match=r"archive of 2 files \(a.csv, b.csv\)"):
        read(tmp_path, "t.zip", zipped({"a.csv": "text\nx", "b.csv": "text\ny"}))


@pytest.mark.parametrize("name", ["lines.txt.zst", "table.parquet.gz", "book.xlsx"])
def test_a_bomb_is_refused_under_a_memory_cap(mill, name):
    block = (b"a" * 1023 + b"\n") * (1 << 15)
    if name == "book.xlsx":
        (mill.folder / name).write_bytes(workbook([["segment_id", "caption"]]))
        with (
            zipfile.ZipFile(mill.folder / name, "a", zipfile.ZIP_DEFLATED) as book,
            book.open("xl/sharedStrings.xml", "w") as part,
        ):
            part.writelines([block] * 9)
    elif name.endswith(".gz"):
        (mill.folder / name).write_bytes(gzip.compress(b"PAR1") + gzip.compress(block) * 64)
    else:
        (mill.folder / name).write_bytes(PACKERS["zst"](block) * 64)
    capped = ["sh", "-c", 'ulimit -v 1200000; exec batchmill "$@"', "-"]
    command = ["plan", "t5-encode", "--input", name, "--output", "out"]
    assert (
        "200 times its size"
        in mill.spawn(*capped, *command, OPENBLAS_NUM_THREADS="1").finish(2).err
    )


@pytest.mark.parametrize(
    ("words", "encoding"),
    [
        ("Az erős szél fújja a fákat", "cp1250"),
        ("Żółta łódź płynie", "cp1250"),
        ("Собака лает", "cp1251"),
        ("A naïve café owner’s dog", "cp1252"),  # noqa: RUF001
        ("犬が吠える", "cp932"),
    ],
)
def test_a_code_page_is_guessed_and_the_summary_says_so(mill, words, encoding):
    lines = ["x" * 2**20] * 2 + ["A dog barks behind a fence."] * 300 + [words]
    (mill.folder / "in.txt").write_bytes("\n".join(lines).encode(encoding))
    task = ShoutLines(input=mill.folder / "in.txt", output=mill.output / "out.txt")
    for _ in range(2):  # The second time, the file is not read.
        ((note, count),) = api.run(task, workers=0, end=1).results().notes.items()
        assert f"read as {encoding}" in note and count == 1
    assert list(read_lines(mill.folder / "in.txt")) == lines


def test_a_stray_byte_in_utf8_is_refused_and_not_taken_for_a_code_page(tmp_path):
    content = "text\n“Café” crème\n".encode() + "Müller\n".encode("cp1252")
    with pytest.raises(InputError, match="line 3: the text is not valid UTF-8"):
        read(tmp_path, "t.csv", content)


@pytest.mark.parametrize(
    "document",
    [
        {row["id"]: {"text": row["text"]} for row in OBJECTS},
        {row["id"]: row["text"] for row in OBJECTS},
        {"info": {"v": 1}, "images": [{"id": 9}], "annotations": OBJECTS},
        {"response": {"data": {row["id"]: {"text": row["text"]} for row in OBJECTS}}},
        *(json.loads(FRAME.to_json(orient=way)) for way in ("columns", "split", "table", "index")),
        FRAME.to_dict("list"),
    ],
    ids=range(9),
)
def test_each_layout_of_json_gives_the_rows(tmp_path, document):
    for indent in (None, 1):
        assert read(tmp_path, "t.json", json.dumps(document, indent=indent)) == ROWS


@pytest.mark.parametrize(
    ("name", "document", "words"),
    [
        ("t.json", {"train": OBJECTS, "test": OBJECTS}, r"several places \(train, test\)"),
        ("t.json", {"id": "a", "caption": "A dog."}, "it has: id, caption"),
        ("t.jsonl", {"name": "a", "caption": "A dog."}, "it has: name, caption"),
        ("t.json", {"v": 1, "data": [{"row": {"text": "x"}}]}, "it has: row.text"),
        ("t.json", ROWS, "--columns id,text"),
    ],
)
def test_json_without_one_clear_table_is_refused(tmp_path, name, document, words):
    with pytest.raises(InputError, match=words):
        read(tmp_path, name, json.dumps(document))


def test_a_long_array_streams_and_may_hold_what_only_python_writes(tmp_path, monkeypatch):
    items = [{"id": n, "text": "x" * 1000, "score": n / 3} for n in range(5000)]
    wanted = [TEXT, Column("score", "")]
    expected = [[item["text"], item["score"]] for item in items]
    with monkeypatch.context() as patch:
        patch.setattr("batchmill.storage.inputs.json_values._read_whole", None)
        assert read(tmp_path, "t.json", json.dumps(items), wanted) == expected
        with pytest.raises(InputError, match="after item 4,999: malformed"):
            read(tmp_path, "t.json", json.dumps(items)[:-9], wanted)
    items[4000]["score"] = expected[4000][1] = -math.inf
    assert read(tmp_path, "t.json", json.dumps(items), wanted) == expected


def test_dots_reach_into_objects_and_lists(tmp_path):
    items = [{"id": i, "t": {"en": [text, "more"]}, "a.b": text} for text, i in ROWS]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(items), buffer := io.BytesIO())
    for name, content in {"t.json": json.dumps(items), "t.parquet": buffer.getvalue()}.items():
        for column in ("t.en.0", "a.b"):
            assert read(tmp_path, name, content, [Column(column, ""), ID]) == ROWS
        with pytest.raises(InputError, match=r'no column "t.fr" \(it has: id, t.en'):
            read(tmp_path, name, content, [Column("t.fr", "")])


def test_several_texts_in_a_cell_fail_with_the_flag_that_picks_one(mill, bert):
    content = '{"id": "a", "text": ["one", "two"]}\n'
    job, _ = embed(mill, bert, "t.jsonl", content)
    assert "--text-column text.0" in next(job.failures()).error
    assert embed(mill, bert, "t.jsonl", content, text_column="text.0")[1] == ["a"]


def test_a_decimal_id_is_named_as_it_is_written(mill, bert):
    ids = ["1.1", "1.10", "2.0", "3.20"]
    content = "".join(f'{{"id": {id_}, "text": "{id_}"}}\n' for id_ in ids)
    assert embed(mill, bert, "t.jsonl", content)[1] == ids


@pytest.mark.parametrize(("name", "separator"), [("t.tsv", "\t"), ("t.csv", "|"), ("t.txt", "|")])
def test_a_table_without_a_header_is_refused_until_its_columns_are_named(
    mill, bert, name, separator
):
    content = f'100{separator}"No," he said, twice.\n101{separator}Rain, then hail.\n'
    with pytest.raises(InputError, match="--columns id,text"):
        embed(mill, bert, name, content)
    assert embed(mill, bert, name, content, columns=["id,text"])[1] == ["100", "101"]
    found = read(mill.folder, name, content, names=["id", "text"])
    assert found == [['"No," he said, twice.', "100"], ["Rain, then hail.", "101"]]
    with pytest.raises(InputError, match="names 5 columns"):
        read(mill.folder, name, content, names=[*"abc", "id", "text"])


def test_sheets_and_json_lists_take_named_columns_too(tmp_path):
    for name, content in {"t.xlsx": workbook(ROWS), "t.json": json.dumps(ROWS)}.items():
        assert read(tmp_path, name, content, names=["text", "id"]) == ROWS


@pytest.mark.parametrize(
    "rows",
    [
        [['"Come here.', "a"], ["Rain.", "b"], ['It is 12"', "c"]],
        [['"Come here.', "a"], ["Rain.", "b"]],
        [['"Come here.', 'a"'], ["Rain.", "b"]],
    ],
)
def test_a_stray_quote_among_tabs_swallows_nothing(tmp_path, rows):
    content = "".join("\t".join(row) + "\n" for row in [["text", "id"], *rows])
    with pytest.raises(InputError, match=r"line 2: .*--quotes literal"):
        read(tmp_path, "t.tsv", content)
    assert read(tmp_path, "t.tsv", content, quotes="literal") == rows


def test_quotes_that_could_be_stray_can_be_declared_proper(tmp_path):
    content = 'id\ttext\na\t"one\ntwo\tthree"\n'
    with pytest.raises(InputError, match="--quotes csv"):
        read(tmp_path, "t.tsv", content)
    assert read(tmp_path, "t.tsv", content, quotes="csv") == [["one\ntwo\tthree", "a"]]


@pytest.mark.parametrize("name", ["reads.fq", "reads.txt"])
def test_fastq_gives_its_bases_alone(tmp_path, name):
    content = "@one x\nACGTACGT\n+\n@IIIIIII\n@two\nAC\nGT\n+two\n+G\nAC\n@none\n\n+\n\n"
    assert read(tmp_path, name, content) == [["ACGTACGT", "one x"], ["ACGT", "two"], ["", "none"]]
    with pytest.raises(InputError, match="line 5: a FASTQ record"):
        read(tmp_path, name, content[:44])


@pytest.mark.parametrize("packing", PACKERS)
def test_a_damaged_later_stream_loses_no_row_in_silence(tmp_path, packing):
    first, second = map(PACKERS[packing], (b"text\na\n", b"b\n"))
    with pytest.raises(InputError, match="is a damaged"):
        read(tmp_path, "t.csv", first + b"?" + second[1:])
    if packing == "xz":
        assert read(tmp_path, "t.csv", first + bytes(4) + second, [TEXT]) == [["a"], ["b"]]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("t.csv", "1,hello\n2,text\n3,more\n", "rows above the header"),
        ("t.json", '{"text": "About", "data": [{"text": "a"}]}', "a single record"),
    ],
)
def test_a_reading_that_may_leave_rows_out_is_named(mill, bert, name, content, words):
    (note,) = embed(mill, bert, name, content)[0].results().notes
    assert words in note
