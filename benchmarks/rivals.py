"""What batchmill is measured against: python rivals.py NAME ARGUMENT...

The plain loops are the scripts that it replaces. The tests take them as their reference too.
"""

import json
import os
import sqlite3
import sys
import time
import zlib
from pathlib import Path

CORES = len(os.sched_getaffinity(0))


def _captions(folder):
    return [
        row
        for file in sorted(Path(folder, "jsons").glob("*.json"))
        for row in json.loads(file.read_text())
    ]


def _t5(model):
    from transformers import AutoTokenizer, T5EncoderModel

    return AutoTokenizer.from_pretrained(model), T5EncoderModel.from_pretrained(model).eval()


def t5_plain(folder, output, model):
    import numpy as np
    import torch

    tokenizer, encoder = _t5(model)
    os.makedirs(output, exist_ok=True)
    for row in _captions(folder):
        path = os.path.join(output, f"{row['segment_id']}.npz")
        if not os.path.exists(path):
            with torch.no_grad():
                states = encoder(**tokenizer(row["caption"], return_tensors="pt")).last_hidden_state
            np.savez_compressed(path, states.numpy())


def _t5_batch_saver(output, model):
    import numpy as np
    import torch

    tokenizer, encoder = _t5(model)
    os.makedirs(output, exist_ok=True)

    def save(ids, captions):
        inputs = tokenizer(captions, padding=True, return_tensors="pt")
        with torch.inference_mode():
            states = encoder(**inputs).last_hidden_state.numpy()
        lengths = inputs["attention_mask"].sum(1).tolist()
        for id_, padded, length in zip(ids, states, lengths, strict=True):
            np.savez_compressed(os.path.join(output, f"{id_}.npz"), padded[None, :length])
        return lengths

    return tokenizer, save


def _by_tokens(rows, tokenizer):
    return sorted(rows, key=lambda row: len(tokenizer(row["caption"])["input_ids"]))


def t5_datasets(folder, output, model):
    import datasets

    tokenizer, save = _t5_batch_saver(output, model)
    datasets.Dataset.from_list(_by_tokens(_captions(folder), tokenizer)).map(
        lambda batch: {"tokens": save(batch["segment_id"], batch["caption"])},
        batched=True,
        batch_size=32,
        new_fingerprint="benchmark",  # Else it would hash the model.
    )


def t5_daft(folder, output, model):
    tokenizer, save = _t5_batch_saver(output, model)
    import daft

    savers[0:] = [save]

    @daft.func.batch(return_dtype=daft.DataType.int64(), batch_size=32)
    def encode(ids, captions):
        return sys.modules["__main__"].savers[0](ids.to_pylist(), captions.to_pylist())

    frame = daft.from_pylist(_by_tokens(_captions(folder), tokenizer))
    frame.with_column("tokens", encode(frame["segment_id"], frame["caption"])).collect()


savers = []


def _text_embedder(model):
    import numpy as np
    import torch
    from transformers import AutoModel, AutoTokenizer

    # The Rust tokenizer itself, since transformers' wrapper takes longer than the tokenizing.
    rust = AutoTokenizer.from_pretrained(model).backend_tokenizer
    encoder = AutoModel.from_pretrained(model)
    rust.enable_padding()

    def embed(texts):
        ids = torch.as_tensor(np.array([found.ids for found in rust.encode_batch_fast(texts)]))
        mask = ids != rust.padding["pad_id"]
        with torch.inference_mode():
            states = encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        return ((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)).numpy()

    return embed


def texts_datasets(table, output, model):
    import datasets

    embed = _text_embedder(model)
    datasets.Dataset.from_parquet(table, cache_dir=f"{output}.cache").map(
        lambda batch: {"embedding": embed(batch["text"])},
        batched=True,
        remove_columns="text",
        new_fingerprint="benchmark",
    ).to_parquet(f"{output}/all.parquet")


def texts_daft(table, output, model):
    savers[0:] = [_text_embedder(model)]
    import daft

    width = savers[0](["a"]).shape[1]

    @daft.func.batch(
        return_dtype=daft.DataType.embedding(daft.DataType.float32(), width), batch_size=1000
    )
    def embed(texts):
        return sys.modules["__main__"].savers[0](texts.to_pylist())

    frame = daft.read_parquet(table)
    frame.select("id", embed(frame["text"]).alias("embedding")).write_parquet(output)


def synced_write(output, files, size):
    """Each file is written from memory and synced."""
    chunk = os.urandom(16 << 20)
    os.makedirs(output)
    for number in range(int(files)):
        with open(f"{output}/{number}", "wb", buffering=0) as file:
            for first in range(0, int(size), len(chunk)):
                file.write(memoryview(chunk)[: int(size) - first])
            os.fsync(file.fileno())


def exists_check(folder, output):
    """What the plain loop does when it resumes a finished job, without its imports and model."""
    for row in _captions(folder):
        assert os.path.exists(os.path.join(output, f"{row['segment_id']}.bin"))


def dna_plain(table, output, tokenizer, only_positive=False, separator=","):
    import pandas as pd
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer)
    frame = pd.read_csv(table, sep=separator)
    rows = []
    for sequence in (frame[frame["label"] == 1] if only_positive else frame)["sequence"]:
        ids = tokenizer(sequence, return_tensors="pt")["input_ids"][0]
        rows.append(" ".join(str(token.item()) for token in ids))
    with open(output, "w") as file:
        json.dump(rows, file)


def dna_datasets(table, output, tokenizer):
    import datasets
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer)

    def tokenize(batch):
        return {"ids": [" ".join(map(str, ids)) for ids in tokenizer(batch["sequence"]).input_ids]}

    rows = datasets.Dataset.from_csv(table, cache_dir=f"{output}.cache").map(
        tokenize, batched=True, num_proc=CORES, new_fingerprint="benchmark"
    )
    Path(output).write_text(json.dumps(rows.data["ids"].to_pylist()))


def _siglip_chunk(files, output, model):
    from PIL import Image
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(model, backend="pil")
    for file in files:
        values = processor(images=Image.open(file).convert("RGB"), return_tensors="np")
        values["pixel_values"].tofile(Path(output, file.name.split(".")[0] + ".bin"))


def siglip_plain(folder, output, model):
    import multiprocessing

    from transformers import AutoImageProcessor  # noqa: F401 - once, before the fork

    os.makedirs(output, exist_ok=True)
    files = sorted(Path(folder).iterdir())
    with multiprocessing.get_context("fork").Pool(CORES) as pool:
        pool.starmap(_siglip_chunk, [(files[n::10], output, model) for n in range(10)], 1)


def siglip_datasets(folder, output, model):
    import datasets
    from transformers import AutoImageProcessor  # noqa: F401 - once, before the fork

    os.makedirs(output, exist_ok=True)
    datasets.Dataset.from_dict({"file": sorted(map(str, Path(folder).iterdir()))}).map(
        lambda batch: _siglip_chunk(map(Path, batch["file"]), output, model),
        batched=True,
        num_proc=CORES,
        new_fingerprint="benchmark",
    )


def translate_plain(source, output, model, prefix):
    import ctranslate2
    from transformers import AutoTokenizer

    tokenizer, translator = AutoTokenizer.from_pretrained(model), ctranslate2.Translator(model)
    with open(output, "w") as file:
        for line in Path(source).read_text().splitlines():
            tokens = tokenizer.convert_ids_to_tokens(tokenizer.encode(prefix + line))
            (result,) = translator.translate_batch([tokens], beam_size=2)
            ids = tokenizer.convert_tokens_to_ids(result.hypotheses[0])
            print(tokenizer.decode(ids, skip_special_tokens=True), file=file)


def translate_bare(source, output, model, prefix, batch_tokens):
    import ctranslate2
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    translator = ctranslate2.Translator(model, inter_threads=CORES, intra_threads=1)
    ids = tokenizer([prefix + line for line in Path(source).read_text().splitlines()])["input_ids"]
    results = translator.translate_batch(
        list(map(tokenizer.convert_ids_to_tokens, ids)),
        beam_size=2,
        batch_type="tokens",
        max_batch_size=int(batch_tokens),
    )
    outputs = [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]
    Path(output).write_text(
        "".join(tokenizer.decode(ids, skip_special_tokens=True) + "\n" for ids in outputs)
    )


def embed_sentence_transformers(folder, output, model):
    import numpy as np
    from sentence_transformers import SentenceTransformer

    os.makedirs(output, exist_ok=True)
    rows = _captions(folder)
    vectors = SentenceTransformer(model).encode([row["caption"] for row in rows])
    for row, vector in zip(rows, vectors, strict=True):
        np.save(os.path.join(output, f"{row['segment_id']}.npy"), vector)


def parity_plain(folder, output, program, export, atol):
    import numpy as np
    import onnxruntime
    from paddle import inference

    config = inference.Config(program, str(Path(program).with_suffix(".pdiparams")))
    config.disable_mkldnn()
    config.switch_ir_optim(False)
    predictor, session = inference.create_predictor(config), onnxruntime.InferenceSession(export)
    for file in sorted(Path(folder).iterdir()):
        case = dict(np.load(file))
        for name in predictor.get_input_names():
            predictor.get_input_handle(name).copy_from_cpu(case[name])
        predictor.run()
        names = predictor.get_output_names()
        originals = [predictor.get_output_handle(name).copy_to_cpu() for name in names]
        pairs = list(zip(session.run(None, case), originals, strict=True))
        report = {
            "agrees": all(np.allclose(a, b, atol=float(atol)) for a, b in pairs),
            "errors": [float(np.abs(a - b).max()) for a, b in pairs],
        }
        Path(output, f"{file.name}.json").write_text(json.dumps(report))


def bare_inserts(folder, ledger):
    """Parse, and insert into a ledger's own table in one transaction."""
    database = sqlite3.connect(ledger)
    database.execute("PRAGMA cache_size = -32768")
    with database:
        database.executemany(
            "INSERT INTO records "
            "(job_id, source_id, key, position, chunk_number, data, digest, outputs) "
            "VALUES (1, 1, ?, ?, ?, ?, '0123456789abcdef', ?)",
            (
                (
                    row["segment_id"],
                    number,
                    number // 8192,
                    row["caption"],
                    row["segment_id"] + ".bin",
                )
                for number, row in enumerate(_captions(folder))
            ),
        )
    database.close()


def disk_rate(folder, size):
    """MB/s of files of one size on this disk, and of deflating on one core, each by itself."""
    import numpy as np
    from isal import isal_zlib

    content = np.random.default_rng(0).normal(0, 0.1, int(size) // 4).astype(np.float32).tobytes()
    os.makedirs(folder)
    count, started = 10_000, time.perf_counter()
    for number in range(count):
        Path(folder, str(number)).write_bytes(content)
    os.sync()
    written = time.perf_counter()
    for _ in range(count):
        isal_zlib.compress(content, 1)
    seconds = {"write": written - started, "deflate": time.perf_counter() - written}
    print(
        json.dumps(
            {
                f"{name}_mb_per_second": round(count * len(content) / s / 1e6)
                for name, s in seconds.items()
            }
        )
    )


def matrix_rate():
    """The best GFLOP/s of three runtimes, at shapes like flan-t5-large's."""
    import numpy as np
    import onnx
    import onnxruntime
    import torch

    rates = {}
    for rows, inner, columns in [(1024, 1024, 2816), (2048, 1024, 1024), (2048, 2048, 2048)]:
        left = np.random.rand(rows, inner).astype(np.float32)
        right = np.random.rand(inner, columns).astype(np.float32)
        model = onnx.parser.parse_model(
            '<ir_version: 9, opset_import: ["": 17]> '
            "g (float[M,K] x) => (float[M,N] y) { y = MatMul(x, w) }"
        )
        model.graph.initializer.append(onnx.numpy_helper.from_array(right, "w"))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = CORES
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        for name, multiply in {
            "onnxruntime": lambda x, _, session=session: session.run(None, {"x": x}),
            "numpy": np.matmul,
            "torch": lambda x, w: torch.from_numpy(x) @ torch.from_numpy(w),
        }.items():
            for _ in range(3):
                started = time.perf_counter()
                for _ in range(5):
                    multiply(left, right)
                rate = 5 * 2 * rows * inner * columns / (time.perf_counter() - started) / 1e9
                rates[name] = max(rates.get(name, 0), rate)
    print(json.dumps(rates))


def words_datasets(table, folder, processes):
    import datasets
    from twenty_microseconds import words

    datasets.disable_progress_bars()
    rows = datasets.Dataset.from_parquet(str(table), cache_dir=f"{folder}/cache")
    rows = rows.map(words, input_columns="text", num_proc=None if int(processes) == 1 else 2)
    rows.to_parquet(f"{folder}/out.parquet")


def count_daft(table, folder):
    import daft

    @daft.func(return_dtype=daft.DataType.int64())
    def count(text):
        return len(text.split())

    frame = daft.read_parquet(str(table))
    frame.with_column("words", count(frame["text"])).write_parquet(f"{folder}/out.parquet")


def three_daft(table, folder):
    import daft

    @daft.func(return_dtype=daft.DataType.int64())
    def words(text):
        return len(text.split())

    @daft.func(return_dtype=daft.DataType.int64())
    def double(words):
        return 2 * words

    @daft.func(return_dtype=daft.DataType.string())
    def label(double, text):
        return "long" if double > 40 else text[:4]

    frame = daft.read_parquet(str(table)).with_column("words", words(daft.col("text")))
    frame = frame.with_column("double", double(daft.col("words")))
    frame = frame.with_column("label", label(daft.col("double"), daft.col("text")))
    frame.write_parquet(f"{folder}/out.parquet")


def speech_faster_whisper(clips, folder, model, threads):
    """One file at a time on all cores, or a file on each."""
    from concurrent.futures import ThreadPoolExecutor

    import pyarrow.parquet
    from faster_whisper import WhisperModel

    threads = int(threads)
    whisper = WhisperModel(
        str(model), compute_type="int8", cpu_threads=os.cpu_count() // threads, num_workers=threads
    )

    def hear(file):
        segments, _ = whisper.transcribe(str(file), condition_on_previous_text=False)
        return "".join(segment.text for segment in segments).strip()

    texts = list(ThreadPoolExecutor(threads).map(hear, sorted(Path(clips).iterdir())))
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), f"{folder}/out.parquet")


def chat_pipeline(model, source, target, batch_size, max_tokens):
    import pyarrow.parquet
    import torch
    import transformers

    texts = pyarrow.parquet.read_table(source)["text"].to_pylist()
    chat = transformers.pipeline("text-generation", model, dtype=torch.float32)
    chat.tokenizer.padding_side = "left"
    order = sorted(range(len(texts)), key=lambda n: len(texts[n]))
    chats = [[{"role": "user", "content": texts[n]}] for n in order]
    greedy = {"do_sample": False, "max_new_tokens": int(max_tokens)}
    replies = chat(chats, batch_size=int(batch_size), **greedy)
    answers = (reply[0]["generated_text"][-1]["content"] for reply in replies)
    Path(target).write_text(
        json.dumps([text for _, text in sorted(zip(order, answers, strict=True))])
    )


def copy_vectors(source, url):
    """A binary COPY, and then the key."""
    import numpy as np
    import psycopg
    import pyarrow.parquet

    numbers, head = np.random.default_rng(0).random(384, np.float32), b"\x01\x80\0\0"
    table = pyarrow.parquet.read_table(source)
    with psycopg.connect(url) as db:
        db.execute("CREATE TABLE bare (id text, text text, vector vector(384))")
        with db.cursor().copy("COPY bare FROM STDIN (FORMAT binary)") as copy:
            copy.set_types(["text", "text", "bytea"])
            for id_, text in zip(table["id"].to_pylist(), table["text"].to_pylist(), strict=True):
                vector = numbers * zlib.crc32(id_.encode())
                copy.write_row((id_, text, head + vector.astype(">f4").tobytes()))
        db.execute("ALTER TABLE bare ADD PRIMARY KEY (id)")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
