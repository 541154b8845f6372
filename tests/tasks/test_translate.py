import json
import shutil
from pathlib import Path

import ctranslate2
import pandas as pd
import pytest
import tiny_translators
import transformers
from hypothesis import given
from hypothesis import strategies as st
from services import wait_until

from batchmill import api
from batchmill.storage.digests import checksum
from batchmill.tasks import InputError
from batchmill.tasks.ct2.benchmark import Ct2Benchmark
from batchmill.tasks.ct2.convert import Ct2Convert
from batchmill.tasks.ct2.translate import Translate
from batchmill.tasks.models.tokenizing import load_tokenizing

T5, PREFIX = "google-t5/t5-small", "translate English to German: "
PAIRS = {"The house is small.": "Das Haus ist klein.", "The book is good.": "Das Buch ist gut."}
LANGUAGES = {
    "mbart50": ("de_DE", "hi_IN", "hi_IN"),
    "nllb": ("deu_Latn", "fra_Latn", "fra_Latn"),
    "m2m100": ("fr", "de", "__de__"),
    "marian": (None, None, None),
}
SHORT = {"max_output_tokens": 12, "allow_cut": True, "beam_size": 1}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted")
    api.run(Ct2Convert(model=T5, output=folder / "t5"), ledger=folder / "ledger", workers=0)
    return str(folder / "t5")


@pytest.fixture
def mbart(mill, captions):
    return tiny_translators.build("mbart50", mill.folder, list(captions.values()))[0]


def translate(mill, text, source="in.txt", output="out.txt", **options):
    (mill.folder / source).write_text(text)
    return api.run(
        Translate(input=mill.folder / source, output=mill.folder / output, **options), workers=0
    )


@pytest.mark.parametrize("family", LANGUAGES)
def test_each_family_equals_generate(mill, captions, family, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(mill.folder / "cache"))
    texts, (source, target, token) = list(captions.values())[:6], LANGUAGES[family]
    folder, model, tokenizer = tiny_translators.build(family, mill.folder, list(captions.values()))
    languages = {"source_lang": source, "target_lang": target}
    job = translate(
        mill, "\n".join(texts), model=str(folder), quantization="float32", **languages, **SHORT
    )
    assert job.status().exit_code == 0, job.status().why
    if source:
        tokenizer.src_lang = source
    first = tokenizer.convert_tokens_to_ids(token) if token else None
    expected = []
    for text in texts:
        inputs = tokenizer(text, return_tensors="pt")
        ids = model.generate(
            **inputs, forced_bos_token_id=first, forced_eos_token_id=None, max_new_tokens=12
        )
        expected.append(tokenizer.decode(ids[0, 1 + bool(token) :], skip_special_tokens=True))
    assert len(set(expected)) > 1
    assert (mill.folder / "out.txt").read_text().splitlines() == expected


@pytest.mark.parametrize("cleans_up", [True, False])
def test_t5_is_tokenized_and_decoded_as_by_transformers(converted, tmp_path, cleans_up):
    shutil.copytree(converted, tmp_path, ignore=shutil.ignore_patterns("*.bin"), dirs_exist_ok=True)
    settings = json.loads(Path(converted, "tokenizer_config.json").read_text())
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps(settings | {"clean_up_tokenization_spaces": cleans_up})
    )
    quick, full = load_tokenizing(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    vocabulary = json.loads(Path(converted, "shared_vocabulary.json").read_text())
    words = [" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're", " ", "<pad>", "a"]
    texts = st.lists(st.sampled_from(words) | st.text(max_size=4), max_size=12).map("".join)

    @given(texts, st.lists(st.sampled_from(vocabulary) | st.sampled_from(vocabulary[-130:])))
    def check(text, more):
        pieces = quick.pieces_of(*quick.encode([text]))
        assert pieces == full.convert_ids_to_tokens(full(text)["input_ids"])
        ids = full.convert_tokens_to_ids(pieces + more)
        assert quick.text_of(pieces + more) == full.decode(ids, skip_special_tokens=True)

    check()
    assert quick.end_piece == full.eos_token and "full" not in vars(quick)


def test_a_text_file_comes_out_line_for_line(mill, converted):
    (house, book), german = PAIRS, list(PAIRS.values())
    text = f"{house}\n\n{book.replace(' ', chr(0x2028), 1)}\r\n \n{house}"
    translate(mill, text, model=converted, prefix=PREFIX)
    assert (mill.folder / "out.txt").read_text() == f"{german[0]}\n\n{german[1]}\n\n{german[0]}\n"


def test_a_paragraph_keeps_every_sentence(mill, converted, captions):
    english, german = (
        " ".join(sentence.format(n) for n in range(100, 112))
        for sentence in ("I have {} books.", "Ich habe {} Bücher.")
    )
    text = f'{english}\n\nThe house is small.\n"{english}"'
    job = translate(mill, text, model=converted, prefix=PREFIX)
    *lines, quoted = (mill.folder / "out.txt").read_text().splitlines()
    assert lines == [german, "", "Das Haus ist klein."] and quoted.count("Bücher") == 12
    assert not job.results().notes
    varied = " ".join(f"{text.rstrip('.')}." for text in list(captions.values())[:16])
    whole = translate(
        mill, varied, output="whole.txt", model=converted, prefix=PREFIX, split_sentences=False
    )
    assert any("far shorter" in note for note in whole.results().notes)


@pytest.mark.parametrize(
    "sentences",
    [
        [
            "Mr. Dvořák flew to the U.S. on Jan. 5.",
            'He said "Stop.',
            'Go home."',
            "(Then he left.)",
        ],
        ["She said, 'It's late.", "Go home.'", "The dogs' food is gone."],
        ["1. Open the door.", "Close it! 😀"],
        ["犬が吠える。", "「猫が鳴く。", "鳥が飛ぶ。」", "終わり"],
        ["  one line,\nwrapped  "],
    ],
)
def test_sentences_are_split_where_a_reader_would(sentences):
    from batchmill.tasks.ct2.sentences import join_sentences, split_sentences

    assert split_sentences(join_sentences(sentences), "en") == sentences


@given(
    st.text(' .!?"“”()\n\r\t\u2028\xa0aB1。犬', max_size=40),
    st.sampled_from(["en", "de", "ja", "xx"]),
)
def test_splitting_loses_nothing_but_white_space(text, language):
    from batchmill.tasks.ct2.sentences import split_sentences

    assert "".join("".join(split_sentences(text, language)).split()) == "".join(text.split())


def test_doubtful_translations_are_counted_with_examples(mill, converted):
    job = translate(
        mill,
        "The house is small.\nIt is ¥5.\n😀",
        model=converted,
        allow_cut=True,
        max_output_tokens=30,
    )
    results = job.results()
    (unknown,), (prefix,) = (
        [n for n in results.notes if word in n] for word in ("not know", "--prefix")
    )
    assert (results.notes[unknown], results.notes[prefix]) == (2, 3)
    assert sorted(results.examples[unknown]) == ["line 2", "line 3"]


def test_a_loop_is_told_from_a_text_that_repeats_itself():
    from batchmill.tasks.ct2.doubts import doubts_about

    plain, looping = list("abcdefghijkl"), list("ab" + "cde" * 6)
    assert list(doubts_about(plain, looping, "x")) == ["translations that repeat themselves"]
    assert not [*doubts_about(looping, looping, "x"), *doubts_about(plain, plain, "x")]


def test_types_survive_from_input_to_output(mill, converted, monkeypatch):
    import openpyxl
    import pyarrow.parquet

    monkeypatch.setattr("batchmill.storage.formats.tables._ROWS_PER_CHUNK", 1)
    columns = {
        "id": [1234567890123456789, 1234567890123456790],
        "score": [1, 2.5],
        "ok": [None, True],
        "tags": [[], ["é"]],
        "mixed": [1, "two"],
        "text": list(PAIRS),
    }
    text = "\n".join(
        json.dumps(dict(zip(columns, row, strict=True)))
        for row in zip(*columns.values(), strict=True)
    )
    for name in ("out.parquet", "out.xlsx"):
        translate(mill, text, "in.jsonl", name, model=converted, prefix=PREFIX)
    added = {"mixed": ["1", "two"], "translation": list(PAIRS.values())}
    assert pyarrow.parquet.read_table(mill.folder / "out.parquet").to_pydict() == columns | added
    rows = list(openpyxl.load_workbook(mill.folder / "out.xlsx").active.values)
    assert rows[2][:4] == ("1234567890123456790", 2.5, True, '["é"]')


def test_no_cell_is_lost_to_ragged_rows_or_repeated_names(mill, converted):
    german, out = {"model": converted, "prefix": PREFIX}, mill.folder / "out.csv"
    rows = '{"text": "The book is good."}\n{"n": 1}\n'
    (note,) = translate(mill, rows, "in.jsonl", out.name, **german).results().notes
    assert 'no "text"' in note
    assert out.read_text() == "text,n,translation\nThe book is good.,,Das Buch ist gut.\n,1,\n"
    with pytest.raises(InputError, match="--output-column"):
        translate(mill, rows + '{"translation": "Mine"}', "in.jsonl", out.name, **german)
    translate(mill, "text,n,n\n,1,2\n", "in.csv", "out.jsonl", **german)
    assert (
        json.loads((mill.folder / "out.jsonl").read_text()).items()
        >= {"n": "1", "n.1": "2"}.items()
    )


def test_a_table_follows_the_names_that_its_columns_are_given(mill, converted):
    for first in ("id", "clip"):
        options = {"model": converted, "prefix": PREFIX, "columns": [first, "text"]}
        translate(mill, "7|The house is small.\n", "in.txt", "out.csv", **options)
        assert (mill.folder / "out.csv").read_text().startswith(f"{first},text,translation\n7,")


@pytest.mark.parametrize("suffix", ["csv", "tsv.gz", "jsonl", "json", "parquet", "xlsx"])
def test_a_table_gains_a_column(mill, converted, suffix):
    table = "id;text\n" + "".join(
        f"{id_};{text}\n" for id_, text in zip(["007", "=1+1"], PAIRS, strict=True)
    )
    translate(mill, table, "in.csv", f"out.{suffix}", model=converted, prefix=PREFIX)
    file = mill.folder / f"out.{suffix}"
    frame = {
        "csv": lambda: pd.read_csv(file, dtype=str),
        "tsv.gz": lambda: pd.read_csv(file, dtype=str, sep="\t"),
        "jsonl": lambda: pd.read_json(file, dtype=False, lines=True),
        "json": lambda: pd.read_json(file, dtype=False),
        "parquet": lambda: pd.read_parquet(file),
        "xlsx": lambda: pd.read_excel(file, dtype=str),
    }[suffix]()
    assert frame.to_dict("list") == {
        "id": ["007", "=1+1"],
        "text": [*PAIRS],
        "translation": [*PAIRS.values()],
    }


def test_nothing_is_cut_in_silence(mill, converted):
    text = "Yes.\n" + "word " * 50 + "\nThe house is small and the book is good.\n"
    job = translate(
        mill, text, model=converted, prefix=PREFIX, max_input_tokens=30, max_output_tokens=6
    )
    errors = {failure.key: failure.error for failure in job.failures()}
    assert "--max-input-tokens" in errors["line 2"] and "--max-output-tokens" in errors["line 3"]
    assert not (mill.folder / "out.txt").exists()


def test_a_killed_translation_resumes_and_gives_the_whole_file_in_order(sqlite_cluster, converted):
    mill, numbers = sqlite_cluster, range(100, 260)
    (mill.folder / "in.txt").write_text("".join(f"I have {n} books.\n" for n in numbers))
    task = [
        "translate",
        "--model",
        converted,
        "--input",
        "in.txt",
        "--output",
        "de.txt",
        "--prefix",
        PREFIX,
    ]
    worker = mill.worker("gpu")
    mill("enqueue", *task, "--batch-size", 2)
    wait_until(lambda: mill.job().status().done >= 10)
    worker.kill()
    done = mill.job().status().done
    assert done < 160 and not (mill.folder / "de.txt").exists()
    again = Translate(
        model=converted, input=mill.folder / "in.txt", output=mill.folder / "de.txt", prefix=PREFIX
    )
    assert api.run(again, workers=0).status().computed == 160 - done
    assert (mill.folder / "de.txt").read_text().splitlines() == [
        f"Ich habe {n} Bücher." for n in numbers
    ]


def test_a_conversion_is_repaired_in_a_copy_and_loads_in_both_libraries(mill, mbart):
    before = checksum(mbart)
    mill.output.mkdir()
    job = api.run(Ct2Convert(model=str(mbart), output=mill.output), workers=0)
    assert all(
        key in "".join(job.results().notes) for key in ("tokenizer_class", "normalize_before")
    )
    assert json.loads((mill.output / "config.json").read_text())["decoder_start_token"] == "</s>"
    assert (
        type(transformers.AutoTokenizer.from_pretrained(mill.output)).__name__ == "MBart50Tokenizer"
    )
    other = Ct2Convert(model=str(mbart), output=mill.output, quantization="float32")
    with pytest.raises(api.InputError, match="--overwrite"):
        api.run(other, workers=0)
    assert not api.run(other, workers=0, overwrite=True).verify().damaged
    assert ctranslate2.Translator(str(mill.output)).compute_type == "float32"
    assert checksum(mbart) == before


def test_no_choice_of_paths_damages_the_source_or_a_folder_of_the_users(mill, mbart):
    (mill.folder / "link").symlink_to(mbart)
    mill.sign("precious")
    before = checksum(mbart)
    for output in [
        mbart,
        mbart / "sub",
        mbart / "config.json",
        mbart.parent,
        mill.folder / "link",
        mill.signs,
    ]:
        with pytest.raises(api.InputError, match="--output"):
            api.run(Ct2Convert(model=str(mbart), output=output), workers=0, overwrite=True)
    with pytest.raises(api.InputError, match="--output"):
        translate(mill, "a", output="source/config.json", model=str(mbart))
    assert checksum(mbart) == before and (mill.signs / "precious").exists()


def test_language_codes_are_checked(mill, mbart):
    api.run(Ct2Convert(model=str(mbart), output=mill.output), workers=0)
    options = {"model": str(mill.output), "source_lang": "de_DE", **SHORT}
    assert "hi_IN" in translate(mill, "a", target_lang="hi", **options).status().why
    (mill.output / "tokenizer_config.json").unlink()  # As the original script leaves it.
    assert "--tokenizer" in translate(mill, "a", target_lang="hi_IN", **options).status().why
    assert (
        translate(mill, "a", target_lang="hi_IN", tokenizer=str(mbart), **options).status().done
        == 1
    )


def test_the_benchmark_saves_and_shows_its_comparison(mill, converted):
    files = {"input": mill.folder / "en.txt", "references": mill.folder / "de.txt"}
    files["input"].write_text("\n".join(PAIRS))
    files["references"].write_text("\n".join(PAIRS.values()))
    api.run(
        Ct2Benchmark(model=T5, converted=converted, prefix=PREFIX, output=mill.output, **files),
        workers=0,
    )
    saved = json.loads((mill.output / "benchmark.json").read_text())
    assert saved["source"]["bleu"] == saved["converted"]["bleu"] == 100
    assert saved["converted"]["size_mb"] < saved["source"]["size_mb"] / 3
    shown = mill("wait").out
    assert "sentences/s" in shown and "Das Haus ist klein." in shown


def test_a_marian_model_with_several_targets_needs_one_named(mill, captions, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(mill.folder / "cache"))
    texts = list(captions.values())
    folder, model, tokenizer = tiny_translators.build("marian for several", mill.folder, texts)
    (mill.folder / "in.txt").write_text("\n".join(texts))
    options = {"model": str(folder), "input": mill.folder / "in.txt", "quantization": "float32"}
    options |= {"max_output_tokens": 6, "allow_cut": True, "beam_size": 1, "split_sentences": False}

    def translated(name, **languages):
        task = Translate(**options, **languages, output=mill.folder / name)
        why = api.run(task, workers=0).outcome.why
        return why or task.output.read_text().splitlines()

    def generated(code):
        limits = {"forced_eos_token_id": None, "max_new_tokens": 6}
        inputs = (tokenizer(f"{code} {text}", return_tensors="pt") for text in texts)
        outputs = (model.generate(**each, **limits)[0] for each in inputs)
        return [tokenizer.decode(ids, skip_special_tokens=True) for ids in outputs]

    assert "needs --target-lang, such as fra, spa" in translated("none.txt")
    assert translated("fra.txt", target_lang="fra") == generated(">>fra<<") != generated(">>spa<<")
    assert translated("spa.txt", prefix=">>spa<< ") == generated(">>spa<<")
