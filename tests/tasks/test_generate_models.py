"""generate with real models: resident in the worker, and behind llama.cpp."""

import csv
import json
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from llama_server import LlamaServer
from test_generate import in_a_folder_of_its_own, run, table  # noqa: F401

from batchmill.tasks import Generate
from batchmill.tasks.generate.decoding import Answer, Decoder

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "What is the capital of France?",
    "Say hello.",
    "Is the sun hot? Answer with yes or no.",
    "What is 2 + 2?",
    "Which animal barks? Answer in one short sentence, and add nothing else to it.",
    "What is the capital of Japan?",
]
SCHEMA = {
    "properties": {
        "topic": {"enum": ["places", "other"]},
        "difficulty": {"type": "integer", "minimum": 1, "maximum": 5},
        "hint": {"type": "string", "maxLength": 20},
    },
    "required": ["topic", "difficulty", "hint"],
}


@pytest.fixture(autouse=True)
def questions(in_a_folder_of_its_own):  # noqa: F811
    with open("in.csv", "w") as file:
        csv.writer(file).writerows([["text"], *([question] for question in QUESTIONS)])


def generate(output="out.parquet", **options):
    return Generate(input="in.csv", output=output, prompt="{{ text }}", model=SMOL, **options)


def assert_fits_the_schema(rows):
    assert set(rows["topic"]) <= {"places", "other"} and set(rows["difficulty"]) <= {1, 2, 3, 4, 5}
    assert max(map(len, rows["hint"])) <= 20 and len(rows["hint"]) >= len(QUESTIONS)


def test_greedy_answers_and_their_tokens_are_those_of_transformers():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    expected, read, written = [], 0, 0
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        length = prompt["input_ids"].shape[1]
        own = model.generate(**prompt, max_new_tokens=40, do_sample=False)[0, length:]
        is_whole = own[-1] == tokenizer.eos_token_id
        expected.append(tokenizer.decode(own, skip_special_tokens=True) if is_whole else None)
        read, written = read + length, written + len(own)
    job = run(generate(max_tokens=40), code=int(None in expected), allow_partial=True)
    assert table()["answer"] == expected and expected.count(None) < 3
    assert (job.outcome.usage.input_tokens, job.outcome.usage.output_tokens) == (read, written)


def test_sampled_answers_fit_the_schema_and_repeat_with_their_seed_on_the_gpu_queue(sqlite_cluster):
    mill = sqlite_cluster
    run(generate(answer=SCHEMA, samples=2, seed=1))
    assert_fits_the_schema(rows := table())
    assert rows["hint"][::2] != rows["hint"][1::2]
    Path("schema.json").write_text(json.dumps(SCHEMA))
    mill.ready(mill.worker("gpu"))
    mill(
        *("enqueue", "generate", "--input", "in.csv", "--output", "again.parquet", "--wait"),
        *("--prompt", "{{ text }}", "--model", SMOL, "--answer", "schema.json"),
        *("--samples", 2, "--seed", 1),
    )
    assert table("again.parquet") == rows


SMALL = {"vocab_size": 40, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 48, "head_dim": 8}
WINDOWED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", GROUPED),
        ("mistral", GROUPED | {"sliding_window": 6}),
        ("gemma3_text", GROUPED | WINDOWED),
        ("gpt2", {}),
        ("bloom", {}),
    ],
)
def test_answers_that_join_and_leave_a_batch_equal_lone_ones(kind, settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL, **settings, initializer_range=0.5)
    model = transformers.AutoModelForCausalLM.from_config(config).double().eval()
    prompts = [[3, 4, 5, *torch.randint(3, 40, [1 + n * 7 % 30]).tolist()] for n in range(14)]
    answers = [Answer([*p], len(p) + 1 + n * 37 % 90, None) for n, p in enumerate(prompts)]
    decoder = Decoder(model, set())
    decoder._most_tokens = 500  # About four at a time.
    for answer in answers:
        decoder.begin(answer)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer.is_whole.result(60) is False
        with torch.inference_mode():
            logits = model(torch.tensor([answer.tokens[:-1]])).logits[0, len(prompt) - 1 :]
        assert answer.tokens == prompt + logits.argmax(-1).tolist()


def test_llama_cpp_gives_typed_answers_and_its_usage():
    folder = snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with LlamaServer(folder) as server:
        job = run(generate(base_url=server.url, answer=SCHEMA, temperature=0, max_tokens=200))
        assert_fits_the_schema(table())
        assert job.outcome.usage.input_tokens > 30 * len(QUESTIONS)
        job = run(generate("cut.parquet", base_url=server.url, answer=SCHEMA, max_tokens=3), code=1)
        assert ["cut off" in failure.error for failure in job.failures()] == [True] * len(QUESTIONS)
        assert job.outcome.usage.output_tokens == 3 * 3 * len(QUESTIONS)
