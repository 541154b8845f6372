"""batchmill run examples/speech_chain.py:dataset, where demo/audio holds English speech."""

from batchmill.tasks import Join, T5Encode, Transcribe, Translate

heard = Transcribe(input="demo/audio", output="out/text", model="openai/whisper-tiny")
german = Translate(
    input=heard,
    output="out/german.parquet",
    model="google-t5/t5-small",
    prefix="translate English to German: ",
)
states = T5Encode(input=heard, output="out/t5", text_column="text", model="google/flan-t5-small")
dataset = Join(input=[german, states], output="out/train.jsonl")
