import json
import tracemalloc

import make_samples
import pytest
import rivals
import transformers
from hypothesis import given
from hypothesis import strategies as st

from batchmill import api
from batchmill.tasks import Record
from batchmill.tasks.dna.kmers import DnaTokenizer
from batchmill.tasks.dna.tokenize import DnaTokenize

SEQUENCES = st.lists(
    st.text("ACGT", max_size=20)
    | st.sampled_from([*"NRYacgtn-, \t\n\0é\u2003", "<mask>", "<", "NN"]),
    max_size=8,
).map("".join)


@pytest.fixture
def samples(mill):
    make_samples.dna(mill.folder)
    return mill.folder / "dna/promoters/core", str(mill.folder / "dna-tokenizer")


def tokenize(mill, tokenizer, text, name="in.csv", **options):
    (mill.folder / name).write_text(text)
    output = mill.folder / f"{len(options)}.json"
    job = api.run(
        DnaTokenize(input=[mill.folder / name], output=output, tokenizer=tokenizer, **options),
        workers=0,
    )
    return json.loads(output.read_text()) if output.exists() else None, job


@pytest.mark.parametrize(
    "specials",
    [
        ("<unk>", "<pad>", "<mask>", "<cls>"),
        ("<unk>", "<pad>", "<mask>", "<cls>", "<eos>", "<bos>"),
    ],
)
def test_the_vectorised_tokenizer_equals_transformers(tmp_path, specials):
    folder = make_samples.dna_tokenizer(tmp_path, specials)
    ours, theirs = DnaTokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    ours.encode(["ACGTNxx"])
    assert "_full" not in vars(ours)

    @given(st.lists(SEQUENCES, min_size=1, max_size=6))
    def check(sequences):
        rows = theirs(sequences)["input_ids"]
        encoded = ours.encode(sequences)
        assert (
            b"[%s]" % encoded.json == json.dumps([" ".join(map(str, ids)) for ids in rows]).encode()
        )
        assert encoded.with_unknown == sum(0 in ids for ids in rows)

    check()


@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize("only_positive", [False, True])
def test_the_bytes_equal_the_plain_loops(mill, samples, separator, only_positive):
    tables, tokenizer = samples
    train = tables / "train.csv"
    train.write_text(train.read_text().replace(",", separator), newline="\r\n")
    (tables / "dev.csv").rename(tables / "._dev.csv")
    (tables.parent / "stray.txt").touch()
    task = DnaTokenize(data_dir=tables.parents[1], tokenizer=tokenizer, only_positive=only_positive)
    assert api.run(task, workers=0).status().done == 2
    rivals.dna_plain(train, mill.folder / "plain.json", tokenizer, only_positive, separator)
    name = "train_NT_only_POS.json" if only_positive else "train_NT.json"
    assert (tables / name).read_bytes() == (mill.folder / "plain.json").read_bytes()


def test_it_runs_and_resumes_on_celery_and_says_when_nobody_listens(sqlite_cluster, samples):
    mill, (tables, tokenizer) = sqlite_cluster, samples
    task = ["dna-tokenize", "--data_dir", "dna", "--tokenizer", tokenizer]
    rivals.dna_plain(tables / "dev.csv", tables / "dev_NT.json", tokenizer)
    assert "worker -Q cpu" in mill("enqueue", *task, "--adopt").err + mill("status").out
    mill.worker("other")
    assert mill.json("enqueue", *task, "--queue", "other", "--wait")["computed"] == 2
    assert mill.json("run", *task)["computed"] == 0


def test_case_empty_cells_and_fasta(mill, samples):
    tokenizer, table = samples[1], "sequence,label\nacgtacG,1\n,0\n" + "A" * 6000 + ",1\n"
    rows, job = tokenize(mill, tokenizer, table)
    assert rows[:2] == ["3 726 4103", "3"]
    assert list(job.results().notes.values()) == [1, 1] and "--keep-case" in next(
        iter(job.results().notes)
    )
    assert tokenize(mill, tokenizer, table, keep_case=True)[0][0] == "3 0 4103"
    assert tokenize(mill, tokenizer, ">one\nACG\nTACG\n>none\n", "in.fa")[0] == rows[:2]


def test_a_tokenizer_of_another_kind_is_used_as_it_is(mill):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    ids = transformers.AutoTokenizer.from_pretrained(name)("ACGTT")["input_ids"]
    assert tokenize(mill, name, "sequence\nACGTT\n")[0] == [" ".join(map(str, ids))]


def test_errors_name_the_flag(mill, samples):
    _, job = tokenize(mill, samples[1], "seq,label\nA,1\n")
    assert '"sequence" (it has: seq, label)' in next(job.failures()).error
    _, job = tokenize(mill, samples[1], "sequence,label\nA,yes\n", only_positive=True)
    assert "line 2" in next(job.failures()).error
    with pytest.raises(api.InputError, match="--data-dir"):
        api.run(DnaTokenize(data_dir=mill.signs, tokenizer=samples[1]))


def test_memory_does_not_grow_with_a_table(mill, samples):
    table = mill.folder / "big.csv"
    task = DnaTokenize(input=[table], output=mill.output, tokenizer=samples[1])
    model, peaks = task.load(), []
    for rows in (10_000, 60_000):
        table.write_text("sequence,label\n" + f"{'ACGT' * 75},1\n" * rows)
        tracemalloc.start()
        artifact = next(task.process(model, [Record.of_file(table, outputs=["out"])]))
        assert sum(map(len, artifact.content)) > 200 * rows
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_overlapping_kmers_are_pointed_out_and_a_code_page_is_named(mill, samples):
    text = "sequence\tname\nACGTAC CGTACG GTACGT\tx\nACGTAC TTTTTT GGGGGG\ty\n"
    notes = tokenize(mill, samples[1], text, "in.tsv")[1].results().notes
    assert [count for note, count in notes.items() if "overlapping k-mers" in note] == [1]
    (mill.folder / "old.csv").write_bytes("sequence,name\nACGT,Собака лает\n".encode("cp1251"))
    task = DnaTokenize(input=[mill.folder / "old.csv"], output=mill.output, tokenizer=samples[1])
    assert "cp1251" in str(api.run(task, workers=0).results().notes)


def test_other_names_for_the_columns_give_another_result(mill, samples):
    found = [
        tokenize(mill, samples[1], "AAAAAA,TTTTTT\n", columns=names)[0]
        for names in ("sequence,other", "other,sequence")
    ]
    assert found == [["3 4"], ["3 1369"]]
