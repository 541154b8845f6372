"""read-documents and split-text, and an index that they keep with embed."""

import random
import shutil
from pathlib import Path

import docx
import numpy as np
import pytest
from harness import REPOSITORY
from hypothesis import given
from hypothesis import strategies as st
from reportlab.pdfgen.canvas import Canvas

from batchmill import api
from batchmill.tasks import Embed, InputError, ReadDocuments, SplitText, task
from batchmill.tasks.documents.cutting import Cutter

MINI = "sentence-transformers/all-MiniLM-L6-v2"
PAGE = """<html><head><meta charset="windows-1252"><title>Caf\xe9 guide</title><style>p {}</style>
</head><body><nav>Home</nav><h1>Coffee</h1><p>Grind the <a href="x">beans</a> for a caf\xe9
au lait.</p><script>alert(1)</script></body></html>"""


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(mill, monkeypatch):
    monkeypatch.chdir(mill.folder)


def write_pdf(name, pages, **settings):
    canvas = Canvas(name, **settings)
    canvas.setTitle("Animals")
    for text in pages:
        canvas.drawString(50, 700, text)
        canvas.showPage()
    canvas.save()


@pytest.fixture
def docs():
    (folder := Path("docs")).mkdir()
    write_pdf("docs/animals.pdf", ["Cats sleep all day.", "Penguins live in Antarctica."])
    (folder / "coffee.HTML").write_bytes(PAGE.encode("cp1252"))
    (folder / "note.txt").write_bytes("Remember the milk.\r\n".encode("utf-16"))
    shutil.copy(REPOSITORY / "docs/results.md", folder / "manual.md")
    letter = docx.Document()
    letter.add_heading("Rent", 1)
    letter.add_paragraph("The rent is due on Monday.")
    letter.add_table(1, 1).cell(0, 0).text = "900 euros"
    letter.save("docs/letter.docx")
    return folder


def rows_of(task, code=0, **arguments):
    job = api.run(task, workers=0, **arguments)
    assert job.outcome.exit_code == code, job.outcome.why
    return job, {row["id"]: row for row in job.to_arrow(partial=True).to_pylist()}


def test_each_kind_of_document_gives_its_text_and_a_bad_one_its_cause(docs):
    write_pdf("docs/scan.pdf", [""])
    write_pdf("docs/locked.pdf", ["secret"], encrypt="key")
    (docs / "cut.pdf").write_bytes((docs / "animals.pdf").read_bytes()[:300])
    (docs / "fake.docx").write_text("no zip")
    (docs / "slides.pptx").touch()
    job, rows = rows_of(ReadDocuments(input="docs"), code=1)
    assert {id_: row["title"] for id_, row in rows.items()} == {
        "animals.pdf": "Animals",
        "coffee.HTML": "Café guide",
        "note.txt": "note",
        "manual.md": "Results and their store",
        "letter.docx": "Rent",
    }
    assert rows["animals.pdf"]["text"] == "Cats sleep all day.\fPenguins live in Antarctica.\f"
    assert rows["coffee.HTML"]["text"] == "# Coffee\n\nGrind the beans for a café\nau lait."
    assert "900 euros" in rows["letter.docx"]["text"]
    assert rows["note.txt"]["path"] == str(docs.resolve() / "note.txt")
    causes = {
        "scan.pdf": "OCR",
        "locked.pdf": "encrypted",
        "cut.pdf": "damaged",
        "fake.docx": "DOCX",
    }
    failures = {failure.key: failure.error for failure in job.failures()}
    assert failures.keys() == causes.keys() and all(causes[k] in failures[k] for k in causes)
    assert job.results().notes == {".pptx files skipped": 1} and job.row().timeout == 60


@pytest.mark.parametrize("name", ["manual.md", "note.txt", "animals.pdf", "letter.docx"])
def test_one_file_is_one_document(docs, name):
    assert list(rows_of(ReadDocuments(input=docs / name, output="one.jsonl"))[1]) == [name]


def test_a_renamed_document_has_its_new_path(docs):
    rows_of(reading := ReadDocuments(input="docs", output="texts.parquet"))
    (docs / "note.txt").rename(docs / "memo.txt")
    assert rows_of(reading)[1]["memo.txt"]["path"].endswith("memo.txt")


@task
def size(document: Path):
    return {"size": document.stat().st_size}


def test_a_function_of_a_path_gets_every_file_and_a_pattern_may_match_nothing(docs):
    (docs / "table.csv").write_text("a,b\n1,2\n")
    _, rows = rows_of(size(input="docs", output="sizes.csv"))
    files = list(docs.resolve().iterdir())
    assert list(rows.values()) == [
        {"id": f.name, "path": str(f), "size": str(f.stat().st_size)} for f in sorted(files)
    ]
    job, rows = rows_of(size(input=["docs/*.odt", "docs/*.pdf"], output="some.csv"))
    assert list(rows) == ["animals.pdf"]
    assert job.results().notes == {"patterns that match no file skipped": 1}
    with pytest.raises(InputError, match="No file matches"):
        rows_of(size(input=["absent/*.odt", "docs/*.pdf"], output="none.csv"))


BITS = [
    "word",
    "Word",
    "猫",
    " ",
    " ",
    ". ",
    "。",
    "\n",
    "\n\n",
    "\n# Head\n",
    "\n- ",
    "\f",
    "\n```\n",
]


@given(st.lists(st.sampled_from(BITS), max_size=120), st.integers(1, 60), st.floats(0, 0.9))
def test_pieces_fit_are_in_order_and_lose_nothing(bits, most, share):
    text, overlap = "".join(bits), int(most * share)
    spans, reached = list(Cutter(text, most, overlap, len).spans()), 0
    for start, end in spans:
        assert 0 < end - start <= most and "\f" not in text[start:end]
        assert reached - overlap <= start and end > reached and not text[reached:start].strip()
        reached = end
    assert not text[reached:].strip()


def pieces_of(text, most, overlap=0):
    return [text[start:end] for start, end in Cutter(text, most, overlap, len).spans()]


def test_cuts_prefer_headings_then_paragraphs_then_sentences():
    text = "# A\n\nOne two.\n\n# B\n\nThree four five.\n\nSix, e.g. seven\neight. Nine ten eleven."
    assert pieces_of(text, 30) == [
        *("# A\n\nOne two.", "# B\n\nThree four five."),
        *("Six, e.g. seven\neight.", "Nine ten eleven."),
    ]
    assert pieces_of("One two three. Four five six.", 21, 6)[1] == "three. Four five six."


def test_an_inserted_paragraph_changes_few_pieces_of_a_long_text():
    drawn = random.Random(0)
    paragraphs = [drawn.randbytes(150).hex() for _ in range(400)]
    before = set(pieces_of("\n\n".join(paragraphs), 800))
    for place in (0, 101, 333):
        edited = [*paragraphs[:place], "x" * 300, *paragraphs[place:]]
        assert len(set(pieces_of("\n\n".join(edited), 800)) - before) <= 12


def test_a_size_in_tokens_holds_for_the_model(docs):
    from transformers import AutoTokenizer

    _, rows = rows_of(
        SplitText(input="docs/*.md", output="p.jsonl", size=64, overlap=8, tokenizer=MINI)
    )
    whole, tokenizer = (docs / "manual.md").read_text(), AutoTokenizer.from_pretrained(MINI)
    lengths = [len(tokenizer(row["text"])["input_ids"]) for row in rows.values()]
    assert 56 <= max(lengths) <= 64
    assert all(whole.startswith(row["text"], row["offset"]) for row in rows.values())


def index(database, table):
    texts = ReadDocuments(input="docs", output=f"{table}-texts")
    pieces = SplitText(input=texts, size=800)
    return Embed(input=pieces, model=MINI, output=f"{database.url}#{table}")


def test_an_index_follows_its_documents(database, docs):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(MINI)
    rows_of(index(database, "pieces"))
    found = database.nearest("pieces", model.encode("Which birds are at the South Pole?"))
    assert found == ("animals.pdf#1", "Penguins live in Antarctica.", 2)
    before = {row["text"] for row in database.rows("pieces").values()}

    long = docs / "manual.md"
    long.write_text(
        long.read_text().replace(
            "\n## What costs", "\n" + "A new line. " * 60 + "\n\n## What costs"
        )
    )
    (docs / "letter.docx").unlink()
    (docs / "tea.md").write_text("# Tea\n\nSteep it.")
    job, _ = rows_of(index(database, "pieces"))
    rows_of(index(database, "fresh"))
    kept, fresh = database.rows("pieces"), database.rows("fresh")
    texts = [row["text"] for row in kept.values()]
    assert job.outcome.own.computed == len(set(texts) - before) <= 4
    vectors = [database.vector(row.pop("embedding")) for row in kept.values()]
    np.testing.assert_allclose(vectors, model.encode(texts), atol=1e-5)
    assert kept == {
        id_: {n: c for n, c in row.items() if n != "embedding"} for id_, row in fresh.items()
    }
    assert kept["tea.md#0"] == {
        "path": str(docs.resolve() / "tea.md"),
        "text": "# Tea\n\nSteep it.",
        "title": "Tea",
        "offset": 0,
        "page": None,
        "source_id": "tea.md",
    }


def test_the_example_runs_on_celery_workers(sqlite_cluster, database, docs):
    example = f"{REPOSITORY}/examples/search_index.py:index"
    sqlite_cluster.worker("cpu,gpu")
    sqlite_cluster("enqueue", example, "--set", f"embed.output={database.url}#pieces", "--wait")
    sources = {row["source_id"] for row in database.rows("pieces").values()}
    assert sources == {file.name for file in docs.iterdir()}
    sqlite_cluster("verify")
